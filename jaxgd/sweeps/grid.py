"""The axes and fixed settings of a sweep."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np


class Axis(NamedTuple):
    labels: np.ndarray  # the coordinate in the Dataset
    values: Any  # what builders are given
    traced: bool


def _is_traced(name: str, values: np.ndarray) -> bool:
    return values.dtype.kind == "f" or (name == "seed" and values.dtype.kind in "iu")


def _axis(name: str, entry: Any) -> Axis:
    if len(entry) == 0:
        raise ValueError(f"grid[{name!r}] is empty: an axis needs at least one value")
    if isinstance(entry, Mapping):
        labels = np.array(list(entry))
        if labels.ndim != 1 or labels.dtype.kind not in "fiubU":
            raise ValueError(f"grid[{name!r}]: the labels must be strings or numbers")
        return Axis(labels, list(entry.values()), traced=False)
    advice = 'to sweep over arrays or objects, label them: {"a": first, "b": second}'
    try:
        labels = np.array(entry)
    except ValueError:
        raise ValueError(f"grid[{name!r}] is ragged; {advice}") from None
    if labels.ndim != 1:
        raise ValueError(f"grid[{name!r}] must be 1-D, but its shape is {labels.shape}; {advice}")
    if labels.dtype.kind not in "fiub":
        if not all(isinstance(value, str) for value in entry):
            raise ValueError(
                f"grid[{name!r}] must hold only real numbers or only strings; {advice}"
            )
        labels = labels.astype(str)
    traced = _is_traced(name, labels)
    return Axis(labels, labels if traced else labels.tolist(), traced)


def _is_axis(entry: Any) -> bool:
    if isinstance(entry, Mapping | Sequence) and not isinstance(entry, str):
        return True
    return hasattr(entry, "__array__") and np.ndim(entry) > 0


class Grid:
    """Cells are numbered in row-major order over the axes, in the order they were written."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        if not isinstance(entries, Mapping):
            raise TypeError(f"grid must be a dict from names to values, not {entries!r}")
        self.names = list(entries)
        self.axes: dict[str, Axis] = {}
        self.fixed: dict[str, Any] = {}
        for name, entry in entries.items():
            if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(entry)):
                raise TypeError(f"grid[{name!r}] is traced: sweep runs outside jit and vmap")
            if isinstance(entry, set | frozenset) or hasattr(entry, "__next__"):
                raise TypeError(f"grid[{name!r}] must be a list or an array, not {entry!r}")
            if _is_axis(entry):
                self.axes[name] = _axis(name, entry)
            else:
                self.fixed[name] = entry.item() if hasattr(entry, "__array__") else entry
        self.size = self.count(list(self.axes))
        self.plain = {n: v for n, v in self.fixed.items() if isinstance(v, int | float | str)}
        self._index = np.int32 if self.size < 2**31 else np.int64

    def shape(self, names: Sequence[str]) -> tuple[int, ...]:
        return tuple(len(self.axes[name].labels) for name in names)

    def count(self, names: Sequence[str]) -> int:
        return math.prod(self.shape(names))

    def position(self, cells: np.ndarray, names: Sequence[str]) -> np.ndarray:
        """Where the cells fall in the smaller grid that has only these axes, in this order."""
        order, position = list(self.axes), np.zeros_like(cells)
        for name in names:
            length, stride = self.count([name]), self.count(order[order.index(name) + 1 :])
            position = position * length + cells // stride % length
        return position

    def cells_by(self, names: Sequence[str]) -> np.ndarray:
        """All cells, with a row for each position in the smaller grid of these axes."""
        order = list(self.axes)
        cells = np.arange(self.size, dtype=self._index).reshape(self.shape(order))
        cells = np.moveaxis(cells, [order.index(name) for name in names], range(len(names)))
        return cells.reshape(self.count(names), -1)

    def positions(self, names: Sequence[str]) -> np.ndarray:
        """The `position` of every cell."""
        rest = [name for name in self.axes if name not in names]
        positions = np.arange(self.count(names), dtype=self._index).repeat(self.count(rest))
        order = [*names, *rest]
        return (
            positions.reshape(self.shape(order)).transpose([*map(order.index, self.axes)]).ravel()
        )
