"""The solver states of runs that may go on, held in memory or in a checkpoint's files."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgd.solver.loop import SolverState

_PASSES = 32  # over the states, at most, while each is dropped once


@dataclasses.dataclass
class Saved:
    """The states of some runs, whose leaves have a row for each.

    Attributes:
        cells: -1 where a later state, or the run's end, has made this one useless.
        kind: states of one kind have the same structure and meaning.
        load: gives the leaves.
        discard: frees the room that they take.
    """

    cells: np.ndarray
    steps: np.ndarray
    kind: str
    load: Callable[[], list[np.ndarray]]
    discard: Callable[[], None] = lambda: None


class States:
    """All the saved states of a sweep of `size` cells."""

    def __init__(self, size: int) -> None:
        self._size, self._saved = size, list[Saved]()
        self._useless, self._dropped = np.zeros(size, np.int32), 0

    def __bool__(self) -> bool:
        return bool(self._saved)

    def add(self, saved: Saved) -> None:
        self._saved.append(saved)

    def drop(self, cells: np.ndarray, up_to: Any) -> None:
        """The states of these cells, up to these steps, are of no more use."""
        if self._saved and cells.size:
            self._useless[cells] = np.maximum(self._useless[cells], up_to)
            self._dropped += cells.size
            # A pass over all states for each chunk would take the square of a large sweep's size.
            if _PASSES * self._dropped >= sum(saved.cells.size for saved in self._saved):
                self.discard_dropped()

    def discard_dropped(self) -> None:
        self._dropped = 0
        for saved in self._saved:
            saved.cells = np.where(saved.steps <= self._useless[saved.cells], -1, saved.cells)
            if (saved.cells < 0).all():
                saved.discard()
        self._saved = [saved for saved in self._saved if (saved.cells >= 0).any()]

    def latest(self, kind: str, budget_of: Callable[[np.ndarray], np.ndarray]) -> "Latest | None":
        """Each cell's furthest state of this kind that is short of its budget."""
        if not (own := [saved for saved in self._saved if saved.kind == kind]):
            return None
        blank: Any = np.zeros((3, self._size), np.int32)
        steps, source, row = blank
        for index, saved in enumerate(own):
            rows = np.flatnonzero((saved.cells >= 0) & (saved.steps < budget_of(saved.cells)))
            rows = rows[saved.steps[rows] > steps[saved.cells[rows]]]
            cells = saved.cells[rows]
            steps[cells], source[cells], row[cells] = saved.steps[rows], index, rows
        return Latest(steps, own, source, row)


@dataclasses.dataclass
class Latest:
    """Where each cell's state is. Its `steps` is 0 if it has none."""

    steps: np.ndarray
    _saved: list[Saved]
    _source: np.ndarray
    _row: np.ndarray

    def load(self, cells: np.ndarray, revive: Callable[[list[Any]], SolverState]) -> SolverState:
        """The states of these cells, in this order. `revive` makes them from saved leaves."""
        sources, rows = self._source[cells], self._row[cells]
        parts, places = [], np.argsort(np.argsort(sources, kind="stable"))
        for source in np.unique(sources):
            own = rows[sources == source]
            parts.append(revive([leaf[own] for leaf in self._saved[source].load()]))
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[places], *parts)
