"""How much memory and how many cores there are, and the refusal of work that cannot fit."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import psutil
from rich.filesize import decimal

T = TypeVar("T")

_NEGLIGIBLE_BYTES = 2**26
"""Up to this size, asking how much memory is free costs more than it can save."""
_CGROUP = Path("/sys/fs/cgroup")
# The files with a container's limit, its use and its statistics, in both versions of cgroups.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


def nbytes(tree: Any) -> int:
    """The size of all arrays in a pytree, or of the arrays that its shapes stand for."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _free_in_container() -> float:
    for names in _CGROUP_FILES:
        try:
            limit, used, statistics = ((_CGROUP / name).read_text() for name in names)
        except OSError:
            continue
        if limit.strip() != "max":
            # The kernel gives up cached files before it kills anything.
            cached = dict(map(str.split, statistics.splitlines())).get("inactive_file", 0)
            return int(limit) - int(used) + int(cached)
    return float("inf")


def free_bytes(device: Any = None) -> int:
    """On a device that has memory of its own, or else on the host."""
    stats = None if device is None else device.memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return int(min(psutil.virtual_memory().available, _free_in_container()))


def require(needed: int, what: str, advice: str, device: Any = None) -> None:
    """Raise a `MemoryError` unless `needed` bytes are free. `what` is a plural."""
    if needed > _NEGLIGIBLE_BYTES and needed > (free := free_bytes(device)):
        where = "" if device is None else f" on {device}"
        raise MemoryError(
            f"{what} need {decimal(needed)}{where}, and {decimal(free)} is free; {advice}"
        )


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def on_cpu() -> contextlib.AbstractContextManager[Any]:
    """Makes a CPU the default device, for work that an accelerator is slow to compile or launch."""
    if getattr(jax.default_device.value, "platform", None) != "cpu":
        with contextlib.suppress(RuntimeError):  # JAX may have been told to leave the CPU out
            return jax.default_device(jax.local_devices(backend="cpu")[0])
    return contextlib.nullcontext()


@functools.cache
def thread_pool(workers: int, purpose: str = "calls") -> ThreadPoolExecutor:
    """Shared threads. They run in parallel, since NumPy and XLA let go of Python's lock.

    Each purpose has its own threads, so that those of one may wait for those of another.
    """
    return ThreadPoolExecutor(workers, f"jaxgd {purpose}")


def in_background(fn: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
    """`fn` of each item, on a thread per core. Reading the results waits for them."""
    return (map if len(items) < 2 else thread_pool(cores(), "arrays").map)(fn, items)


def in_parallel(fn: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """`fn` of each item, on a thread per core."""
    return list(in_background(fn, items))
