"""Where a sweep runs: the devices of this process, and its share among several processes."""

import io
import json
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

_GOLDEN = np.uint32(2654435769)  # 2³²/φ: its multiples spread evenly along any axis of a grid


class Host(NamedTuple):
    """This process, as number `rank` of `size`."""

    devices: tuple[Any, ...]
    rank: int = 0
    size: int = 1

    def owns(self, cells: np.ndarray) -> np.ndarray:
        scattered = (cells.astype(np.uint32) * _GOLDEN).astype(np.int64)
        return (scattered * self.size) >> 32 == self.rank

    def exchange(self, arrays: dict[str, Any]) -> list[dict[str, np.ndarray]]:
        """Every host's arrays. All hosts must call it."""
        np.savez(stream := io.BytesIO(), **arrays)
        own = np.frombuffer(stream.getbuffer(), np.uint8)
        lengths = multihost_utils.process_allgather(np.array(divmod(len(own), 2**30), np.int32))
        lengths = lengths.astype(np.int64) @ [2**30, 1]
        everyone = multihost_utils.process_allgather(np.pad(own, (0, lengths.max() - len(own))))
        return [dict(np.load(io.BytesIO(b[:n]))) for b, n in zip(everyone, lengths, strict=True)]

    def agree(self, ours: dict[str, Any]) -> None:
        """Raise unless every host has the same JSON values. All hosts must call it."""
        everyone = self.exchange({"json": json.dumps(ours)}) if self.size > 1 else []
        for rank, theirs in enumerate(everyone):
            if name := first_difference(ours, json.loads(theirs["json"].item())):
                raise ValueError(
                    f"every host must ask for the same sweep, but host {rank} has another {name}; "
                    "to sweep on one host alone, pass device=jax.local_devices()"
                )


def first_difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    names = ours | theirs
    return next((n for n in names if json.dumps(ours.get(n)) != json.dumps(theirs.get(n))), None)


def find_host(device: Any) -> Host:
    """Given a platform's name or None, all its devices on all hosts; given devices, only those."""
    device = (jax.default_device.value or jax.default_backend()) if device is None else device
    if isinstance(device, str):
        try:
            devices = jax.local_devices(backend=device)
        except RuntimeError:
            raise ValueError(
                f"device: JAX finds no {device!r} here; its default is {jax.default_backend()!r}"
            ) from None
        return Host(tuple(devices), jax.process_index(), jax.process_count())
    chosen = tuple(device) if isinstance(device, list | tuple) else (device,)
    local = all(
        isinstance(d, jax.Device) and d.process_index == jax.process_index() for d in chosen
    )
    if not local or len({d.platform for d in chosen}) != 1:
        raise ValueError(
            'device must be "cpu", "gpu" or "tpu", or devices of this process and of one kind, '
            f"not {device!r}"
        )
    return Host(tuple(dict.fromkeys(chosen)))
