"""The solver states of runs that may go on, held in memory or in a checkpoint's files."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgd.solver.loop import SolverState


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

    def __bool__(self) -> bool:
        return bool(self._saved)

    def add(self, saved: Saved) -> None:
        self._saved.append(saved)

    def drop(self, cells: np.ndarray, up_to: Any) -> None:
        """Forget the states of these cells, up to these steps."""
        if not self._saved or not cells.size:
            return
        order = np.argsort(cells)
        cells, up_to = cells[order], np.broadcast_to(up_to, cells.shape)[order]
        for saved in self._saved:
            place = np.searchsorted(cells, saved.cells).clip(max=cells.size - 1)
            is_old = (cells[place] == saved.cells) & (saved.steps <= up_to[place])
            saved.cells = np.where(is_old, -1, saved.cells)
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
        order = np.argsort(self._source[cells], kind="stable")
        parts = []
        for source in np.unique(self._source[cells]):
            rows = self._row[cells[self._source[cells] == source]]
            parts.append(revive([leaf[rows] for leaf in self._saved[source].load()]))
        places: Any = np.argsort(order)
        return jax.tree.map(lambda *own: np.concatenate(own)[places], *parts)
