"""From grid entries to tables of problems and methods."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import trees
from jaxgd.sweeps.grid import Grid
from jaxgd.sweeps.tables import Column, map_rows

_TABLE_BYTES = 2**26


class Deferred(eqx.Module):
    """A call to make inside the compiled run, because its result closes over the settings."""

    fn: Callable[..., Any] = eqx.field(static=True)
    check: Callable[[Any], Any] = eqx.field(static=True)
    settings: dict[str, Any]

    def __call__(self) -> Any:
        return self.check(self.fn(**self.settings))


def built(item: Any) -> Any:
    return item() if isinstance(item, Deferred) else item


class Batch(NamedTuple):
    """Consecutive settings of one builder, whose objects have one structure."""

    start: int
    size: int
    table: Any
    example: Any  # one of the objects, with concrete values


class Runs(NamedTuple):
    """Some cells, and the rows of two batches that make them."""

    cells: np.ndarray
    problem_rows: np.ndarray
    method_rows: np.ndarray

    def select(self, chosen: np.ndarray) -> "Runs":
        return self if chosen.dtype == bool and chosen.all() else Runs(*(a[chosen] for a in self))


def _parameters(role: str, fn: Callable[..., Any], grid: Grid) -> tuple[list[str], bool]:
    """The entries that `fn` names, and whether it takes others through `**kwargs`."""
    parameters = inspect.signature(fn).parameters.values()
    single = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    if missing := [p.name for p in single if p.default is p.empty and p.name not in grid.names]:
        advice = "; to minimise a plain function, pass jaxgd.objective(fn, x0)"
        raise ValueError(
            f"the {role} builder needs {', '.join(map(repr, missing))}, but the grid has "
            f"{', '.join(map(repr, grid.names)) or 'no entries'}{advice * (role == 'problem')}"
        )
    named = {p.name for p in single}
    return [n for n in grid.names if n in named], any(p.kind is p.VAR_KEYWORD for p in parameters)


class Builder:
    """A problem or a method, or the function that makes one from the entries it names.

    Its settings are numbered over `axes`, which lists the concrete ones first: settings that
    differ only in traced values are then consecutive.
    """

    def __init__(
        self, source: Any, check: Callable[[Any], Any], names: list[str], grid: Grid
    ) -> None:
        self.source, self.check, self.grid = source, check, grid
        self.fixed = {name: grid.fixed[name] for name in names if name in grid.fixed}
        self.concrete = [n for n in names if n in grid.axes and not grid.axes[n].traced]
        self.traced = [n for n in names if n in grid.axes and grid.axes[n].traced]
        self.axes = self.concrete + self.traced
        self.named = bool(names)

    def _call(self, settings: dict[str, Any]) -> Any:
        return self.check(self.source(**settings))

    def _values(self, names: list[str], position: Any) -> dict[str, Any]:
        places = np.unravel_index(position, self.grid.shape(names)) if names else ()
        return {n: self.grid.axes[n].values[i] for n, i in zip(names, places, strict=True)}

    def _corners(self, settings: dict[str, Any]) -> list[Any]:
        """The objects at the least and the greatest values. Building them validates the axes."""
        values = {name: self.grid.axes[name].values for name in self.traced}
        ends = [(v.min().item(), v.max().item()) for v in values.values()]
        # A builder may combine entries, so the mixed corners count too, while they are few.
        corners = (
            list(itertools.product(*ends)) if len(ends) <= 4 else list(zip(*ends, strict=True))
        )

        def build(corner: tuple[Any, ...]) -> Any:
            return self._call(settings | dict(zip(values, corner, strict=True)))

        for corner in corners[1:-1]:
            build(corner)
        return [build(corners[0]), build(corners[-1])]

    def batches(self, admit: Callable[[Any], None] = lambda _: None) -> Iterator[Batch]:
        """Show `admit` an object of every structure, then build the tables one at a time."""
        if not self.named:
            example = self._call({})
            admit(example)
            yield Batch(0, 1, example, example)
            return
        count, positions = self.grid.count(self.traced), range(self.grid.count(self.concrete))
        groups = [self.fixed | self._values(self.concrete, position) for position in positions]
        for settings in groups[1:]:
            admit(self._corners(settings)[0])
        for group, settings in enumerate(groups):
            low, high = self._corners(settings)
            admit(low)
            # Two results differ in their static parts when these are fresh closures.
            defer = trees.split(low)[1] != trees.split(high)[1]
            rows = count if defer else _rows_that_fit(low, high, count)
            for first in range(0, count, rows):
                span = np.arange(first, min(first + rows, count))
                table = self._table(settings, span, defer) if self.traced or defer else low
                yield Batch(group * count + first, len(span), table, low)

    def _table(self, settings: dict[str, Any], span: np.ndarray, defer: bool) -> Any:
        values = self._values(self.traced, span)
        dtypes = {name: float if v.dtype.kind == "f" else int for name, v in values.items()}
        columns = {name: Column(jnp.asarray(v.astype(dtypes[name]))) for name, v in values.items()}
        if defer:
            return Deferred(self.source, self.check, settings | columns)
        try:
            return map_rows(lambda traced: self._call(settings | traced), columns)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            error.add_note(
                f"The grid entries {self.traced} are traced, so a builder must use jax.numpy on "
                "them. To get plain values instead, label them: {v: v for v in values}."
            )
            raise


def _rows_that_fit(low: Any, high: Any, count: int) -> int:
    """How many objects to build at a time, judging by the leaves in which two of them differ."""
    pairs = list(zip(trees.split(low)[0], trees.split(high)[0], strict=True))
    if count * sum(getattr(a, "nbytes", 8) for a, _ in pairs) <= _TABLE_BYTES:
        return count
    varying = [a for a, b in pairs if a is not b and not jnp.array_equal(a, b)]
    return max(1, _TABLE_BYTES // max(1, sum(getattr(a, "nbytes", 8) for a in varying)))


class Role(NamedTuple):
    """One of the two things that a sweep builds."""

    name: str
    is_ready: Callable[[Any], bool]
    check: Callable[[Any], Any]


def make_builders(sources: dict[Role, Any], grid: Grid) -> list[Builder]:
    """Share out the grid's entries. One that nobody names goes to `**kwargs`, or is an error."""
    found: dict[Role, tuple[Any, list[str], bool]] = {}
    for role, source in sources.items():
        if role.is_ready(source) or not callable(source):
            ready = role.check(source)
            found[role] = (lambda ready=ready: ready, [], False)
        else:
            found[role] = (source, *_parameters(role.name, source, grid))
    claimed = {name for _, names, _ in found.values() for name in names}
    spare = [name for name in grid.names if name not in claimed]
    if spare and not any(takes_rest for *_, takes_rest in found.values()):
        takes = {
            r.name: ", ".join(inspect.signature(s).parameters)
            for r, s in sources.items()
            if callable(s) and not r.is_ready(s)
        }
        offers = [f"the {role} builder takes {names}" for role, names in takes.items() if names]
        raise ValueError(
            f"grid entry {spare[0]!r} is not used: "
            + ("; ".join(offers) or "the problem and the method are both ready-made")
        )
    return [
        Builder(source, role.check, names + spare * takes_rest, grid)
        for role, (source, names, takes_rest) in found.items()
    ]
