"""Finished runs, saved as they come: a folder of files that appear whole or not at all."""

import contextlib
import hashlib
import itertools
import json
import os
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jaxgd.solver.options import Options
from jaxgd.status import Status
from jaxgd.sweeps.dataset import Piece, stopping_rules
from jaxgd.sweeps.grid import Grid
from jaxgd.sweeps.hosts import first_difference

CHECKPOINT_VERSION = 1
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
        with self._locked() if self._locks else contextlib.nullcontext():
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

    def resume(
        self, cells: np.ndarray, code: str, repeat: Callable[[np.ndarray], Piece], eps: float
    ) -> list[Piece]:
        """Turn to some cells that share their code, and read what is saved of them.

        Args:
            code: the digest of their problem, method and metrics.
            repeat: runs cells again. After an upgrade only that can show the sweep to be the same.
            eps: the precision of the runs.
        """
        self._about |= {"batch": int(cells.min()), "code": code}
        known, doubtful = [], []
        missing = np.zeros(1 + max([cells.max(), *(c.max() for *_, c in self._files)]), bool)
        missing[cells] = True
        for path, about, saved in self._files:
            if not missing[saved].any():
                continue
            if "code" not in about or about["environment"] != self._about["environment"]:
                doubtful.append((path, saved))
            elif about["code"] != code:
                raise self._refusal("problem, method or metric")
            else:
                known.append(_read_piece(path, missing[saved]))
                missing[saved] = False
        older = [_read_piece(path, missing[saved]) for path, saved in doubtful]
        if not (older := [piece for piece in older if piece["cells"].size]):
            return known
        sample = _sample(older)
        agrees = _agreement(sample, repeat(sample["cells"]), eps)
        if not agrees.any():
            raise self._refusal("problem, method or metric")
        # If only some agree, chaos cannot be told from a small change, so all are run again.
        return known + older * bool(agrees.all())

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


def _sample(pieces: list[Piece]) -> Piece:
    """Long runs, which a change at any step would reach, from the roughest end to the finest."""
    names = [name for name in pieces[0] if name.partition("/")[0] != "history"]
    names = [name for name in names if pieces[0][name].ndim == 1]
    ends = {name: np.concatenate([piece[name] for piece in pieces]) for name in names}
    long = np.flatnonzero(2 * ends["end/steps"].astype(int) >= ends["end/steps"].max())
    long = long[np.argsort(ends["end/grad_norm"][long])]
    chosen = long[np.unique(np.linspace(0, len(long) - 1, _REPEATED_RUNS).round().astype(int))]
    return {name: values[chosen] for name, values in ends.items()}


def _agreement(saved: Piece, again: Piece, eps: float) -> np.ndarray:
    """For each saved run, whether its repetition ended alike, up to rounding."""
    order = np.argsort(again["cells"])[np.argsort(np.argsort(saved["cells"]))]
    old, new = saved["end/steps"], again["end/steps"][order]
    agrees = (saved["end/status"] == again["end/status"][order]) & (abs(old - new) <= 1)
    rounding = 1000 * eps * again["initial_grad_norm"][order]
    for name in saved.keys() - {"cells", "end/steps", "end/rate", "end/rate_step"}:
        atol = rounding if name == "end/grad_norm" else 0
        close = np.isclose(saved[name], again[name][order], 4 * eps**0.5, atol, equal_nan=True)
        agrees &= close | (old != new) | (saved["end/status"] == Status.NON_FINITE)
    # A run that has reached its rounding error ends there whatever its steps were.
    telling = ~(saved["end/grad_norm"] <= rounding)
    return agrees[telling | ~agrees] if telling.any() else agrees
