"""A sweep's runs, saved as they come: a folder of files that appear whole or not at all."""

import contextlib
import itertools
import json
import os
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import filelock
import numpy as np

from jaxgd.sweeps.dataset import Piece
from jaxgd.sweeps.grid import Grid
from jaxgd.sweeps.hosts import first_difference
from jaxgd.sweeps.identity import Identity, json_digest
from jaxgd.sweeps.states import Saved

CHECKPOINT_VERSION = 2


class _File(NamedTuple):
    """A file of results or of states, with an entry in each array for each of its runs."""

    path: Path
    about: dict[str, Any]
    cells: np.ndarray
    steps: np.ndarray
    budget: np.ndarray

    @property
    def has_states(self) -> bool:
        return "kind" in self.about

    def piece(self, chosen: np.ndarray) -> Piece:
        own = _read(self.path) | {"cells": self.cells, "budget": self.budget}
        return {name: values[chosen] for name, values in own.items() if name != "about"}


class Earlier(NamedTuple):
    """A sweep that the present one extends: a part of its grid, and at most its budget."""

    settings: dict[str, Any]
    places: dict[str, np.ndarray]
    budget: int


class Checkpoint:
    """A folder of saved runs, which one sweep at a time has `opened`.

    A file is used only after `admit` has found it to be of the same problems and methods.

    Args:
        environment: the versions and the device. Within one, equal code has an equal digest.
        locks: false on all but one of the hosts that may share the folder.

    Attributes:
        earlier: the smaller sweeps that have files here.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        grid: Grid,
        settings: dict[str, Any],
        environment: dict[str, str],
        locks: bool = True,
    ) -> None:
        self._folder = Path(folder).expanduser()
        if self._folder.is_file():
            raise ValueError(f"checkpoint must be a folder, but {self._folder} is a file")
        self._grid, self._settings, self._environment = grid, settings, environment
        self._labels = {name: entry.labels.tolist() for name, entry in grid.entries.items()}
        self._grid_file = f"grid-{json_digest(self._labels)[:16]}.json"
        self._locks, self._files, self._admitted = locks, list[_File](), list[_File]()
        self.earlier: list[Earlier] = []

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with (
            self._locked()
            if self._locks and os.access(self._folder, os.W_OK)
            else contextlib.nullcontext()
        ):
            paths = (sorted(self._folder.glob(f"{stem}-*.npz")) for stem in ("runs", "states"))
            self._files = list(map(_open, itertools.chain(*paths)))
            sweeps = {json_digest(file.about["settings"]): file.about for file in self._files}
            self.earlier = [
                self._as_earlier(about)
                for about in sweeps.values()
                if first_difference(self._settings, about["settings"])
            ]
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
        return any("code" not in file.about for file in self._files)

    def _refusal(self, what: str, detail: str = "") -> ValueError:
        return ValueError(
            f"checkpoint: {self._folder} belongs to a different sweep, with another {what}{detail}."
            " Its budget and its axes may grow, but not shrink. Name a new folder, or delete this "
            "one to start again"
        )

    def _as_earlier(self, about: dict[str, Any]) -> Earlier:
        theirs, grid = about["settings"], self._grid
        places = {axis: np.arange(len(labels)) for axis, labels in grid.axes.items()}
        budget = _budget(theirs)
        grown = {"fixed_steps", "max_steps"} & theirs.keys() & self._settings.keys()
        grown = grown if budget <= _budget(self._settings) else set()
        labels = self._labels_of(about)
        details = dict.fromkeys(["fixed_steps", "max_steps"], f", of {budget:,}")
        for axis in grid.axes:
            if set(names := grid.along(axis)) <= labels.keys():
                here = {own: place for place, own in enumerate(grid.labels(names))}
                saved = list(zip(*(labels[n] for n in names), strict=False))
                if lost := next((own for own in saved if own not in here), None):
                    for name, value in zip(names, lost, strict=True):
                        details[f"grid[{name!r}]"] = f", which has {value!r}"
                else:
                    places[axis] = np.array([here[own] for own in saved])
                    grown |= {f"grid[{name!r}]" for name in names}
        if other := first_difference(self._settings | {n: theirs[n] for n in grown}, theirs):
            raise self._refusal(other, details.get(other, ""))
        return Earlier(theirs, places, budget)

    def _labels_of(self, about: dict[str, Any]) -> dict[str, list[Any]]:
        """The values on a saved sweep's axes. Format 1 lacks them, so its axes cannot grow."""
        path = self._folder / about.get("grid", "")
        return json.loads(path.read_bytes()) if path.is_file() else {}

    def admit(
        self, identity: Identity, earlier: Earlier | None = None, numbers: np.ndarray | None = None
    ) -> list[Saved]:
        """Accept the files of a group of runs, or refuse the folder. Returns their states.

        Args:
            earlier: the sweep that the group is of, if not the present one.
            numbers: those that its cells have in the present one.
        """
        cells, settings = identity.group.runs.cells, earlier.settings if earlier else self._settings
        first, exact, doubtful = int(cells.min()), list[_File](), list[_File]()
        missing = np.zeros(self._grid.size if numbers is None else len(numbers), bool)
        missing[cells] = True
        for file in self._files:
            about = file.about
            if about["settings"] != settings or not missing[file.cells].any():
                continue
            is_exact = "code" in about and about["environment"] == self._environment
            if is_exact:
                is_same = about["code"] == identity.group.code
            else:
                is_same = about["batch"] != first or identity.starts_as(about["probe"])
            if not is_same:
                raise self._refusal("problem, method or metric")
            own = np.where(missing[file.cells], file.cells, -1)
            (exact if is_exact else doubtful).append(file._replace(cells=own))
        for file in exact:
            missing[file.cells[(file.cells >= 0) & (not file.has_states)]] = False
        # A state from another environment cannot be checked, and chaos cannot be told from a late
        # change. So such states are left, and if results do not repeat they all are.
        doubtful = [f._replace(cells=np.where(missing[f.cells], f.cells, -1)) for f in doubtful]
        doubtful = [file for file in doubtful if not file.has_states and (file.cells >= 0).any()]
        if doubtful and not identity.repeats([file.piece(file.cells >= 0) for file in doubtful]):
            doubtful = []
        files = exact + doubtful
        if numbers is not None:
            files = [f._replace(cells=np.where(f.cells < 0, -1, numbers[f.cells])) for f in files]
        self._admitted += [file for file in files if not file.has_states]
        return [
            _states_in(f.path, f.cells, f.steps, f.about["kind"]) for f in files if f.has_states
        ]

    def results(self, cells: np.ndarray, budget_of: Callable[[np.ndarray], Any]) -> Iterator[Piece]:
        """The saved runs among these cells that would end as they did under today's budgets."""
        missing = np.zeros(self._grid.size + 1, bool)  # the last is for a cell of -1
        missing[cells] = True
        for file in self._admitted:
            if (chosen := missing[file.cells]).any():
                budget = budget_of(file.cells)
                chosen &= np.where(
                    file.steps < file.budget, file.steps < budget, file.steps == budget
                )
            if chosen.any():
                missing[file.cells[chosen]] = False
                yield file.piece(chosen)

    def save(self, identity: Identity, piece: Piece) -> None:
        self._save("runs", identity.about, piece)

    def save_states(self, identity: Identity, saved: Saved) -> Saved:
        """The same states, as they are from now on read from their file."""
        arrays = {f"leaf/{index}": leaf for index, leaf in enumerate(saved.load())}
        arrays |= {"cells": saved.cells, "end/steps": saved.steps}
        path = self._save("states", identity.about | {"kind": saved.kind}, arrays)
        return _states_in(path, saved.cells, saved.steps, saved.kind)

    def _save(self, prefix: str, about: dict[str, Any], arrays: dict[str, Any]) -> Path:
        if not (path := self._folder / self._grid_file).exists():
            with _written_whole(path) as file:
                file.write(json.dumps(self._labels).encode())
        about = about | {"format_version": CHECKPOINT_VERSION, "grid": self._grid_file}
        about |= {"settings": self._settings, "environment": self._environment}
        stem = f"{prefix}-{arrays['cells'][0]}"
        stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        path = next(p for stem in stems if not (p := self._folder / f"{stem}.npz").exists())
        with _written_whole(path) as file:
            np.savez(file, about=json.dumps(about), **arrays)
        return path


@contextlib.contextmanager
def _written_whole(path: Path) -> Iterator[IO[bytes]]:
    draft = path.with_suffix(f".{os.getpid()}.partial")  # hosts may share the folder
    with draft.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _budget(settings: dict[str, Any]) -> int:
    return settings["fixed_steps" if "fixed_steps" in settings else "max_steps"]


def _open(path: Path) -> _File:
    about = json.loads(_read(path, ["about"])["about"].item())
    if about["format_version"] > CHECKPOINT_VERSION:
        raise ValueError(f"checkpoint: {path} was written by a newer jaxgd; upgrade")
    has_budgets = about["format_version"] > 1 and "kind" not in about
    own = _read(path, ["cells", "end/steps", *["budget"] * has_budgets])
    budget = own.get("budget", np.full_like(own["end/steps"], _budget(about["settings"])))
    return _File(path, about, own["cells"], own["end/steps"], budget)


def _states_in(path: Path, cells: np.ndarray, steps: np.ndarray, kind: str) -> Saved:
    def load() -> list[np.ndarray]:
        return [leaf for name, leaf in _read(path).items() if name.startswith("leaf/")]

    def discard() -> None:
        with contextlib.suppress(OSError):  # the folder may be read-only
            path.unlink()

    return Saved(cells, steps, kind, load, discard)


def _read(path: Path, names: list[str] | None = None) -> Piece:
    try:
        with np.load(path) as archive:
            return {name: archive[name] for name in names or archive}
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        raise ValueError(
            f"checkpoint: {path} is damaged ({error}); delete that file to run its cells again"
        ) from None
