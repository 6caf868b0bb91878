"""The axes and fixed settings of a sweep."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

from jaxgd import capacity

_BYTES_OF_A_CELL = 128  # its results, and the indices that lead to it


class Entry(NamedTuple):
    """An entry of the grid that varies. Paired entries have one axis."""

    axis: str
    labels: np.ndarray  # the coordinate in the Dataset
    values: Any  # what builders are given
    traced: bool


class Runs(NamedTuple):
    """Some cells, and the rows that make them in a table of problems and one of methods."""

    cells: np.ndarray
    problem_rows: np.ndarray
    method_rows: np.ndarray

    def select(self, chosen: Any) -> "Runs":
        return Runs(*(array[chosen] for array in self))

    def of_methods(self, rows: np.ndarray) -> "Runs":
        """Those with one of these methods, whose places among them become their rows."""
        places = np.full(1 + max(self.method_rows.max(), rows.max()), -1, self.method_rows.dtype)
        if len(rows) == len(places):
            return self
        places[rows] = np.arange(len(rows))
        runs = self._replace(method_rows=places[self.method_rows])
        return runs.select(runs.method_rows >= 0)


def as_slice(indices: np.ndarray) -> slice | np.ndarray:
    """Indices that are consecutive as a slice, which selects and stores far faster."""
    is_run = len(indices) and indices[-1] - indices[0] == len(indices) - 1
    if is_run and (indices[1:] > indices[:-1]).all():
        return slice(indices[0], indices[-1] + 1)
    return indices.astype(np.intp, copy=False)  # once, or NumPy would at every use


def require_room(cells: int, bytes_each: int = 0) -> None:
    """Refuse a sweep whose results cannot fit on the host."""
    advice = "use a smaller grid, or keep less of each run (history, metrics, keep_params)"
    needed = cells * (_BYTES_OF_A_CELL + bytes_each)
    capacity.require(needed, f"the results of {cells:,} runs", advice)


def _is_traced(name: str, values: np.ndarray) -> bool:
    return values.dtype.kind == "f" or (name == "seed" and values.dtype.kind in "iu")


def _entry(name: str, axis: str, entry: Any) -> Entry:
    if len(entry) == 0:
        raise ValueError(f"grid[{name!r}] is empty: an axis needs at least one value")
    if isinstance(entry, Mapping):
        labels = np.array(list(entry))
        if labels.ndim != 1 or labels.dtype.kind not in "fiubU":
            raise ValueError(f"grid[{name!r}]: the labels must be strings or numbers")
        return Entry(axis, labels, list(entry.values()), traced=False)
    advice = 'to sweep over arrays or objects, label them: {"a": first, "b": second}'
    try:
        labels = np.array(entry)
    except ValueError:
        raise ValueError(f"grid[{name!r}] is ragged; {advice}") from None
    if labels.ndim != 1:
        raise ValueError(f"grid[{name!r}] must be 1-D, but its shape is {labels.shape}; {advice}")
    if labels.dtype.kind not in "fiub":
        if not all(isinstance(value, str) for value in np.array(entry, object)):
            raise ValueError(
                f"grid[{name!r}] must hold only real numbers or only strings; {advice}"
            )
        labels = labels.astype(str)
    traced = _is_traced(name, labels)
    return Entry(axis, labels, labels if traced else labels.tolist(), traced)


def _is_axis(entry: Any) -> bool:
    if isinstance(entry, Mapping | Sequence) and not isinstance(entry, str):
        return True
    return hasattr(entry, "__array__") and np.ndim(entry) > 0


def _axis_names(varying: Mapping[str, Any]) -> dict[str, str]:
    """Each entry's axis: the dimension that it shares with another, or else its own name."""
    dims = {
        name: str(entry.dims[0]) if isinstance(entry, xr.DataArray) and entry.ndim == 1 else name
        for name, entry in varying.items()
    }
    axes = {name: dim if [*dims.values()].count(dim) > 1 else name for name, dim in dims.items()}
    for name, axis in axes.items():
        if axes.get(axis, axis) != axis:
            raise ValueError(
                f"grid[{name!r}] lies along {axis!r}, but grid[{axis!r}] lies along "
                f"{axes[axis]!r}; rename one of those dimensions"
            )
    return axes


def _paired_labels(axis: str, entries: Mapping[str, Any]) -> np.ndarray:
    """The coordinate of an axis that these entries share, which must agree on it."""
    if len({len(entry) for entry in entries.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(entry)}" for name, entry in entries.items())
        raise ValueError(f"grid: entries paired along {axis!r} need one length, but {lengths}")
    given = [e[axis].values for e in entries.values() if axis in getattr(e, "coords", ())]
    given += [entries[axis]] if axis in entries else []
    given = given or [range(len(next(iter(entries.values()))))]
    first, *others = (_entry(axis, axis, labels).labels for labels in given)
    if not all(np.array_equal(first, other) for other in others):
        raise ValueError(
            f"grid: {', '.join(map(repr, entries))} are paired along {axis!r}, but their "
            f"coordinates on it differ; align them, or drop those with .drop_vars({axis!r})"
        )
    return first


class Grid:
    """Cells are numbered in row-major order over the axes, in the order they were written.

    Attributes:
        axes: the labels of each.
        entries: those that vary.
        plain: the fixed entries that a Dataset can hold.
    """

    def __init__(self, entries: Mapping[str, Any]) -> None:
        if not isinstance(entries, Mapping):
            raise TypeError(f"grid must be a dict from names to values, not {entries!r}")
        varying = {name: entry for name, entry in entries.items() if _is_axis(entry)}
        axis_of = _axis_names(varying)
        require_room(math.prod({axis_of[n]: len(entry) for n, entry in varying.items()}.values()))
        self.names = list(entries)
        self.entries: dict[str, Entry] = {}
        self.fixed: dict[str, Any] = {}
        for name, entry in entries.items():
            if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(entry)):
                raise TypeError(f"grid[{name!r}] is traced: sweep runs outside jit and vmap")
            if isinstance(entry, set | frozenset) or hasattr(entry, "__next__"):
                raise TypeError(f"grid[{name!r}] must be a list or an array, not {entry!r}")
            if name in varying:
                self.entries[name] = _entry(name, axis_of[name], entry)
            elif name in axis_of.values():
                raise ValueError(f"grid[{name!r}] is fixed, but other entries lie along it")
            else:
                self.fixed[name] = entry.item() if hasattr(entry, "__array__") else entry
        self.axes: dict[str, np.ndarray] = {}
        for axis in dict.fromkeys(axis_of.values()):
            own = {name: varying[name] for name in self.along(axis)}
            self.axes[axis] = (
                _paired_labels(axis, own) if own.keys() != {axis} else self.entries[axis].labels
            )
        self.plain = {n: v for n, v in self.fixed.items() if isinstance(v, int | float | str)}
        self._index = np.int32 if self.size < 2**31 else np.int64

    @property
    def size(self) -> int:
        return self.count(list(self.axes))

    @property
    def coords(self) -> dict[str, Any]:
        """The coordinates of the grid's Dataset."""
        paired = {name: (e.axis, e.labels) for name, e in self.entries.items() if name != e.axis}
        # NetCDF has no integer beyond 64 bits, so a file gets the digits of one.
        huge = {
            name: xr.Variable((), value, encoding={"dtype": np.array(str(value)).dtype})
            for name, value in self.plain.items()
            if np.array(value).dtype == object
        }
        return self.axes | paired | self.plain | huge

    def along(self, axis: str) -> list[str]:
        """The entries that vary along an axis."""
        return [name for name, entry in self.entries.items() if entry.axis == axis]

    def labels(self, names: Sequence[str]) -> list[tuple[Any, ...]]:
        """For each place on an axis, the labels that these of its entries have there."""
        return list(zip(*(self.entries[name].labels.tolist() for name in names), strict=True))

    def part(self, places: Mapping[str, np.ndarray]) -> tuple["Grid", np.ndarray]:
        """The grid of these places on every axis, and the numbers that its cells have here."""

        def chosen(entry: Entry) -> Entry:
            own = places[entry.axis]
            values = entry.values[own] if entry.traced else [entry.values[i] for i in own]
            return entry._replace(labels=entry.labels[own], values=values)

        part = copy.copy(self)
        part.axes = {axis: labels[places[axis]] for axis, labels in self.axes.items()}
        part.entries = {name: chosen(entry) for name, entry in self.entries.items()}
        return part, self.positions_at({axis: places[axis] for axis in self.axes})

    def positions_at(self, places: Mapping[str, np.ndarray]) -> np.ndarray:
        """All combinations of these places, as positions in the smaller grid of their axes."""
        positions = np.zeros(1, np.intp)
        for axis, own in places.items():
            positions = np.add.outer(positions * len(self.axes[axis]), own).ravel()
        return positions

    def shape(self, names: Sequence[str]) -> tuple[int, ...]:
        return tuple(len(self.axes[name]) for name in names)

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
        return self.positions_by(names, list(self.axes))

    def positions_by(self, names: Sequence[str], others: Sequence[str]) -> np.ndarray:
        """For each of `cells_by(names)`, its `position` in the smaller grid of the `others`."""
        order = [*names, *(name for name in self.axes if name not in names)]
        rest = [name for name in order if name not in others]
        positions = np.arange(self.count(others), dtype=self._index)
        positions = positions.reshape(self.shape(others) + (1,) * len(rest))
        positions = positions.transpose([*map([*others, *rest].index, order)])
        return np.broadcast_to(positions, self.shape(order)).reshape(self.count(names), -1)

    def first_cells(self, names: Sequence[str], positions: np.ndarray) -> np.ndarray:
        """The first cell at each of these positions in the smaller grid of these axes."""
        order, cells = list(self.axes), np.zeros_like(positions)
        for name in reversed(names):
            positions, place = np.divmod(positions, self.count([name]))
            cells += place * self.count(order[order.index(name) + 1 :])
        return cells
