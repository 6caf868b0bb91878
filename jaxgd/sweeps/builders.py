"""From grid entries to tables of problems and methods. `solver.batch.Column` defines a table."""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd import checks, trees
from jaxgd.solver.batch import Column, is_column, unzip
from jaxgd.sweeps.grid import Grid

_TABLE_BYTES = 2**26
_MOST_CORNERS = 16


class Table(NamedTuple):
    """The objects for some settings of a builder, as one pytree with a row for each."""

    positions: np.ndarray
    tree: Any


def map_rows(fn: Callable[[Any], Any], table: Any) -> Any:
    """The table of `fn(row)`. It runs eagerly, so a new `fn` compiles nothing new."""
    columns, assemble = unzip(table)
    if not columns:
        return fn(table)
    results = []

    def varying(values: list[Any]) -> list[Any]:
        leaves, treedef = jax.tree.flatten(fn(assemble(values)))
        results.append(
            jax.tree.unflatten(treedef, [Column(0) if _is_tracer(x) else x for x in leaves])
        )
        return list(filter(_is_tracer, leaves))

    stacked = jax.vmap(varying)(columns)
    return unzip(results[0])[1]([Column(rows) for rows in stacked])


def _is_tracer(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def on_host(table: Any, count: int) -> Any:
    """Every numeric leaf as a NumPy array with `count` rows; shared ones are not copied."""

    def stacked(node: Any) -> Any:
        if is_column(node):
            return np.asarray(node.rows)
        return np.broadcast_to(node, (count, *np.shape(node))) if trees.is_number(node) else node

    return jax.tree.map(stacked, table, is_leaf=is_column)


def _stack(positions: np.ndarray, objects: Iterator[Any]) -> Iterator[Table]:
    """Objects that were built one by one, in a table for each structure among them."""
    groups: dict[Any, list[tuple[int, list[Any]]]] = {}
    for position, leaves, treedef in (
        (p, *jax.tree.flatten(o)) for p, o in zip(positions, objects, strict=True)
    ):
        values = map(trees.Constant.unwrap, leaves)
        kinds = tuple(jax.typeof(value) if trees.is_number(value) else value for value in values)
        groups.setdefault((treedef, kinds), []).append((position, leaves))

    def merged(*leaves: Any) -> Any:
        values = [trees.Constant.unwrap(leaf) for leaf in leaves]
        if all(value is values[0] for value in values) or not trees.is_number(values[0]):
            return leaves[0]
        if trees.is_key(values[0]):
            return Column(jax.numpy.stack(values))
        rows = np.stack(values).astype(jax.typeof(values[0]).dtype)
        return leaves[0] if (rows == rows[0]).all() else Column(rows)

    for (treedef, _), members in groups.items():
        places, leaves = zip(*members, strict=True)
        yield Table(np.array(places), treedef.unflatten(map(merged, *leaves)))


class Family:
    """The settings of a builder that differ only in traced values, and so share their code.

    Attributes:
        positions: those of the settings, in ascending order.
        example: the object at the least value of every traced axis.
        makes_closures: each object holds new functions, which may close over its settings.
    """

    def __init__(self, builder: "Builder", places: dict[str, np.ndarray]) -> None:
        self._builder, self._places = builder, places
        self._first = {axis: own[0] for axis, own in places.items()}
        self.positions = builder.grid.positions_at(places)
        self.example, self._last = self._corners()
        self.makes_closures = trees.split(self.example)[1] != trees.split(self._last)[1]

    def rows(self, positions: np.ndarray) -> np.ndarray:
        """The places of these positions among the family's."""
        is_all = len(positions) == len(self.positions)
        return np.arange(len(positions)) if is_all else np.searchsorted(self.positions, positions)

    def _build(self, traced: Mapping[str, Any]) -> Any:
        return self._builder.build(self._builder.settings(self._first) | dict(traced))

    def _corners(self) -> tuple[Any, Any]:
        """The objects at the least and the greatest values. Building them validates the axes."""
        builder, entries = self._builder, self._builder.grid.entries
        ends: dict[str, list[int]] = {}  # paired entries have their corners in the same places
        for name in builder.traced:
            axis, values = entries[name].axis, entries[name].values
            own = self._places[axis]
            ends.setdefault(axis, []).extend(own[[values[own].argmin(), values[own].argmax()]])
        # A builder may combine entries, so the mixed corners count too, while they are few.
        corners: Any = itertools.product(*ends.values())
        if math.prod(map(len, ends.values())) > _MOST_CORNERS:
            count = max(map(len, ends.values()))
            corners = zip(*(np.resize(own, count) for own in ends.values()), strict=True)
        built = (builder.at(self._first | dict(zip(ends, own, strict=True))) for own in corners)
        first = next(built)
        return first, functools.reduce(lambda _, later: later, built, first)

    def tables(self, fn: Callable[[Any], Any], most_rows: int = 2**31) -> Iterator[Table]:
        """`fn` of every object. A result that may close over a setting is a table by itself."""
        if not self._builder.traced:
            yield Table(self.positions, fn(self.example))
            return
        rows = min(most_rows, _rows_that_fit(self.example, self._last, len(self.positions)))
        for first in range(0, len(self.positions), rows):
            positions = self.positions[first : first + rows]
            values = self._builder.traced_values(positions)
            columns = {name: Column(_as_traced(column)) for name, column in values.items()}
            tree = None
            # Under `vmap`, what any generator but Threefry draws for a seed depends on the others.
            if "seed" not in values or jax.default_prng_impl.value == "threefry2x32":
                # A builder may need plain numbers. Any other fault is raised again with those.
                with contextlib.suppress(Exception):
                    tree = map_rows(lambda traced: fn(self._build(traced)), columns)
            if tree is not None and not (self.makes_closures and _holds_function(tree)):
                yield Table(positions, tree)
                continue
            each = zip(*(column.tolist() for column in values.values()), strict=True)
            objects = (fn(self._build(dict(zip(values, own, strict=True)))) for own in each)
            yield from _stack(positions, objects)

    @functools.cached_property
    def plain_tables(self) -> list[Table]:
        """The objects themselves, which must not hold closures over their settings."""
        return list(self.tables(lambda built: built))


def _holds_function(tree: Any) -> bool:
    return any(map(trees.is_function, jax.tree.leaves(tree, trees.is_function)))


def _as_traced(values: np.ndarray) -> np.ndarray:
    return values.astype(jax.dtypes.canonicalize_dtype(float if values.dtype.kind == "f" else int))


def _data(tree: Any) -> list[Any]:
    """The arrays in an object, and those that its functions close over."""
    found: list[Any] = []
    for node in jax.tree.leaves(tree, trees.is_function):
        fn: Any = getattr(node, "func", None)
        cells = inspect.getclosurevars(fn).nonlocals if getattr(fn, "__closure__", None) else {}
        found += filter(trees.is_number, jax.tree.leaves((node, list(cells.values()))))
    return found


def _rows_that_fit(low: Any, high: Any, count: int) -> int:
    """How many objects to build at a time, judging by the arrays in which two of them differ."""
    pairs = [(a, b) for a, b in zip(_data(low), _data(high), strict=False) if a is not b]
    if count * sum(getattr(a, "nbytes", 8) for a, _ in pairs) <= _TABLE_BYTES:
        return count
    varying = [a for a, b in pairs if not np.array_equal(*map(trees.key_as_data, (a, b)))]
    return max(1, _TABLE_BYTES // max(1, sum(getattr(a, "nbytes", 8) for a in varying)))


class Builder:
    """A problem or a method, or the function that makes one from the entries it names.

    Its settings are numbered over `axes`, and a setting's number is its position.

    Attributes:
        traced: the entries that it names and that are traced.
        concrete: the axes along which it names any other entry. They come first in `axes`.
    """

    def __init__(
        self, source: Any, check: Callable[[Any], Any], names: list[str], grid: Grid
    ) -> None:
        self._source, self._check, self._names, self.grid = source, check, names, grid
        self._fixed = {name: grid.fixed[name] for name in names if name in grid.fixed}
        self._entries = {name: grid.entries[name] for name in names if name in grid.entries}
        self.traced = [name for name, entry in self._entries.items() if entry.traced]
        self.concrete = list(dict.fromkeys(e.axis for e in self._entries.values() if not e.traced))
        self.axes = list(dict.fromkeys(self.concrete + [e.axis for e in self._entries.values()]))

    def on(self, grid: Grid) -> "Builder":
        """This builder, for a part of its grid."""
        return Builder(self._source, self._check, self._names, grid)

    def build(self, settings: dict[str, Any]) -> Any:
        return self._check(self._source(**self._fixed, **settings))

    def settings(self, places: Mapping[str, Any]) -> dict[str, Any]:
        """The entries at these places along the axes, as plain values."""
        values = {name: entry.values[places[entry.axis]] for name, entry in self._entries.items()}
        return values | {name: values[name].item() for name in self.traced}

    def at(self, places: Mapping[str, Any]) -> Any:
        return self.build(self.settings(places))

    def traced_values(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        places = np.unravel_index(positions, self.grid.shape(self.axes))
        entries = {name: self._entries[name] for name in self.traced}
        return {name: e.values[places[self.axes.index(e.axis)]] for name, e in entries.items()}

    def families(self) -> Iterator[Family]:
        """The families in turn, since each may hold data of its own."""
        for places in itertools.product(*map(self._places_alike, self.axes)):
            yield Family(self, dict(zip(self.axes, places, strict=True)))

    def _places_alike(self, axis: str) -> list[np.ndarray]:
        """The places on an axis, in a set for each value of the concrete entries there."""
        if axis not in self.concrete:
            return [np.arange(len(self.grid.axes[axis]))]
        names = [name for name, e in self._entries.items() if e.axis == axis and not e.traced]
        alike: dict[Any, list[int]] = {}
        for place, labels in enumerate(self.grid.labels(names)):
            alike.setdefault(labels, []).append(place)
        return list(map(np.array, alike.values()))


def _parameters(role: str, fn: Callable[..., Any], grid: Grid) -> tuple[list[str], bool]:
    """The entries that `fn` names, and whether it takes others through `**kwargs`."""
    named = checks.parameters(fn)
    if missing := [name for name, required in named.items() if required and name not in grid.names]:
        advice = "; to minimise a plain function, pass jaxgd.objective(fn, x0)"
        raise ValueError(
            f"the {role} builder needs {', '.join(map(repr, missing))}, but the grid has "
            f"{', '.join(map(repr, grid.names)) or 'no entries'}{advice * (role == 'problem')}"
        )
    parameters = inspect.signature(fn).parameters.values()
    return [n for n in grid.names if n in named], any(p.kind is p.VAR_KEYWORD for p in parameters)


class Role(NamedTuple):
    """One of the things that a sweep builds.

    Attributes:
        claims: an entry that it names does not go to another builder's `**kwargs`.
    """

    name: str
    is_ready: Callable[[Any], bool]
    check: Callable[[Any], Any]
    claims: bool = True


def make_builders(sources: dict[Role, Any], grid: Grid, uses_all: bool = True) -> list[Builder]:
    """Share out the grid's entries. One that nobody names goes to `**kwargs`, or is an error."""
    found: dict[Role, tuple[Any, list[str], bool]] = {}
    for role, source in sources.items():
        if role.is_ready(source) or not callable(source):
            ready = role.check(source)
            found[role] = (lambda ready=ready: ready, [], False)
        else:
            found[role] = (source, *_parameters(role.name, source, grid))
    claimed = {name for role, (_, names, _) in found.items() if role.claims for name in names}
    spare = [name for name in grid.names if name not in claimed]
    unused = [name for name in spare if not any(name in names for _, names, _ in found.values())]
    if unused and uses_all and not any(takes_rest for *_, takes_rest in found.values()):
        takes = {
            r.name: ", ".join(inspect.signature(s).parameters)
            for r, s in sources.items()
            if callable(s) and not r.is_ready(s)
        }
        offers = [f"the {role} builder takes {names}" for role, names in takes.items() if names]
        raise ValueError(
            f"grid entry {unused[0]!r} is not used: "
            + ("; ".join(offers) or "the problem and the method are both ready-made")
        )
    return [
        Builder(source, role.check, list(dict.fromkeys(names + spare * takes_rest)), grid)
        for role, (source, names, takes_rest) in found.items()
    ]
