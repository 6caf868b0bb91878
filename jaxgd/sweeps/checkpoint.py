"""Finished runs, saved as they come: a folder of files that appear whole or not at all."""

import contextlib
import hashlib
import itertools
import json
import os
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

from jaxgd.solver.options import Options
from jaxgd.sweeps.dataset import Piece, stopping_rules
from jaxgd.sweeps.grid import Grid
from jaxgd.sweeps.hosts import first_difference

CHECKPOINT_VERSION = 1
PROBE_STEPS = 3
_REPEATED_RUNS = 8


def settings(grid: Grid, options: Options, x64: bool) -> dict[str, Any]:
    """All of a sweep that can be written down, as JSON values."""

    def digest(labels: np.ndarray) -> str:
        text = json.dumps(labels.tolist()).encode()
        return hashlib.sha256(f"uint8({len(text)},)".encode() + text).hexdigest()

    axes = {name: digest(axis.labels) for name, axis in grid.axes.items()}
    history = options.history
    return stopping_rules(options) | {
        **{f"grid[{name!r}]": entry for name, entry in (axes | grid.plain).items()},
        "order of the axes": list(grid.axes),
        "metrics": sorted(options.reported),
        "history": None if history is None else [history.every, *sorted(history.names)],
        "keep_params": options.keep_params,
        "x64": x64,
    }


class Identity(NamedTuple):
    """What tells some runs of one sweep from those of another, beyond their `settings`.

    Attributes:
        code: a digest of their problem, method and metrics. It changes with the environment.
        probe: the metrics of one run at its start and after three steps, which do not.
        repeat: makes the runs of some cells again, in that order.
        eps: their precision.
    """

    code: str
    probe: list[float]
    repeat: Callable[[np.ndarray], Piece]
    eps: float

    def _is_close(self, old: Any, new: Any, atol: Any = 0) -> bool:
        return np.allclose(old, new, 4 * self.eps**0.5, atol, equal_nan=True)

    def starts_as(self, probe: list[float]) -> bool:
        if len(probe) != len(self.probe):
            return False
        known = np.isfinite(probe) & np.isfinite(self.probe)
        return self._is_close(np.array(probe)[known], np.array(self.probe)[known])

    def repeats(self, pieces: list[Piece]) -> bool:
        """Whether some of the longest saved runs, which any change would reach, come out again."""
        shared = set(pieces[0]).intersection(*pieces)  # an older release saved fewer variables
        saved = {name: np.concatenate([piece[name] for piece in pieces]) for name in shared}
        long = np.flatnonzero(saved["end/steps"] >= saved["end/steps"].max() / 2)
        long = long[np.argsort(saved["end/grad_norm"][long])]
        chosen = long[np.unique(np.linspace(0, len(long) - 1, _REPEATED_RUNS).round().astype(int))]
        again = self.repeat(saved["cells"][chosen])
        rounding = 1000 * self.eps * again["end/initial_grad_norm"]
        # A run that has come down to its rounding error ends there whatever its steps were.
        if np.all(again["end/grad_norm"] <= rounding):
            return False
        names = saved.keys() - {"end/rate", "end/rate_step", "end/late_step_norm"}
        return all(
            self._is_close(old, new, floor if name.endswith("/grad_norm") else 0)
            if old.dtype.kind in "fc"
            else np.array_equal(old, new)
            for name in names
            for old, new, floor in zip(saved[name][chosen], again[name], rounding, strict=True)
        )


class Checkpoint:
    """A folder of saved runs, which one sweep at a time has `opened`.

    Args:
        environment: the versions and the device. Within one, equal code has an equal digest.
        locks: false on all but one of the hosts that may share the folder.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        settings: dict[str, Any],
        environment: dict[str, str],
        locks: bool = True,
    ) -> None:
        self._folder = Path(folder).expanduser()
        if self._folder.is_file():
            raise ValueError(f"checkpoint must be a folder, but {self._folder} is a file")
        self._locks, self._files = locks, list[tuple[Path, dict[str, Any], np.ndarray]]()
        self._about: dict[str, Any] = {"format_version": CHECKPOINT_VERSION}
        self._about |= {"settings": settings, "environment": environment}

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with (
            self._locked()
            if self._locks and os.access(self._folder, os.W_OK)
            else contextlib.nullcontext()
        ):
            for path in sorted(self._folder.glob("runs-*.npz")):
                contents = _read(path, ["about", "cells"])
                about = json.loads(contents["about"].item())
                if about["format_version"] > CHECKPOINT_VERSION:
                    raise ValueError(f"checkpoint: {path} was written by a newer jaxgd; upgrade")
                if name := first_difference(self._about["settings"], about["settings"]):
                    raise self._refusal(name)
                self._files.append((path, about, contents["cells"]))
            yield

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        lock = filelock.FileLock(self._folder / "in-use.lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(
                f"checkpoint: {self._folder} is in use by a sweep that is still running. "
                "Name another folder, or wait for that sweep to end"
            ) from None
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows deletes it on release
                os.unlink(lock.lock_file)
            lock.release()

    @property
    def judges_all_data(self) -> bool:
        """Whether jaxgd 0.1 began it, which judged minibatch runs on all their data."""
        return any("code" not in about for _, about, _ in self._files)

    def _refusal(self, what: str) -> ValueError:
        return ValueError(
            f"checkpoint: {self._folder} belongs to a different sweep, with another {what}. "
            "Name a new folder, or delete this one to start again"
        )

    def resume(self, cells: np.ndarray, identity: Identity) -> list[Piece]:
        """Turn to some cells that share their code, and read what is saved of them."""
        first = int(cells.min())
        self._about |= {"batch": first, "code": identity.code, "probe": identity.probe}
        known, doubtful = [], []
        missing = np.zeros(1 + max([cells.max(), *(c.max() for *_, c in self._files)]), bool)
        missing[cells] = True
        for path, about, saved in self._files:
            if not missing[saved].any():
                continue
            is_exact = "code" in about and about["environment"] == self._about["environment"]
            if is_exact:
                is_same = about["code"] == identity.code
            else:
                is_same = about["batch"] != first or identity.starts_as(about["probe"])
            if not is_same:
                raise self._refusal("problem, method or metric")
            if is_exact:
                known.append(_read_piece(path, missing[saved]))
                missing[saved] = False
            else:
                doubtful.append((path, saved))
        older = [_read_piece(path, missing[saved]) for path, saved in doubtful]
        older = [piece for piece in older if piece["cells"].size]
        # Chaos cannot be told from a late change, so runs that do not repeat are all made again.
        return known + older if older and identity.repeats(older) else known

    def save(self, piece: Piece) -> None:
        stem = f"runs-{piece['cells'][0]}"
        stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        path = next(p for stem in stems if not (p := self._folder / f"{stem}.npz").exists())
        draft = path.with_suffix(".partial")
        with draft.open("wb") as file:
            np.savez(file, about=json.dumps(self._about), **piece)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def _read(path: Path, names: list[str] | None = None) -> Piece:
    try:
        with np.load(path) as archive:
            return {name: archive[name] for name in names or archive}
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        raise ValueError(
            f"checkpoint: {path} is damaged ({error}); delete that file to run its cells again"
        ) from None


def _read_piece(path: Path, chosen: np.ndarray) -> Piece:
    return {name: values[chosen] for name, values in _read(path).items() if name != "about"}
