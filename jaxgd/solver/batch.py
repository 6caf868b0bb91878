"""The runs that share one loop, and how their arrays are laid out.

The engine's loops stand outside `vmap`, which would mask every step and move the runs to the
first axis. Inside the loops, `Batch.each` applies code written for one run to all of them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd import kernel, trees
from jaxgd.solver.run import Run
from jaxgd.tracing.last_axis import vmap_last

FEW_LEAVES = 8
"""Up to here, code for each leaf is cheap to compile."""
_LONGEST_PAIRWISE_SUM = 128

SOONER_COMPILED = (("xla_backend_optimization_level", 1),)
"""Options under which a CPU's small steps run as fast, and take a sixth less time to compile."""


class Layout(NamedTuple):
    """How runs are arranged for a device. It never changes a status or a step count.

    Attributes:
        run_axis: the axis of a tile's arrays that its runs lie along: 0, -1, or None for `solve`.
        width: runs in a tile. They share a loop, which ends when the last of them does.
        tiles: how many a device works through in one call.
        devices: how many share each call.
        unroll: steps that an unchecked block fuses; 0 if every step is checked.
        stride: passes of a loop between two tests of its condition, which cost a GPU a round trip.
        compiler_options: for XLA.
        shares_problem: the runs of a tile have one problem, and so one matrix or one minibatch.
        accelerated: it is for a GPU or a TPU.
        lanes: the threads that a GPU kernel gives to each run; 0 if the loop is XLA's.
    """

    run_axis: int | None = None
    width: int = 1
    tiles: int = 1
    devices: int = 1
    unroll: int = 0
    stride: int = 1
    compiler_options: tuple[tuple[str, Any], ...] = ()
    shares_problem: bool = False
    accelerated: bool = False
    lanes: int = 0

    @property
    def measures_apart(self) -> bool:
        """Whether rates have a program of their own, which keeps their window out of the loop.

        It compiles the step once more, for which a CPU has time only on a diagonal problem.
        """
        return self.accelerated or self.unroll > 0

    @property
    def vectorises_runs(self) -> bool:
        """Whether a CPU's vector instructions take several runs at a time."""
        return self.run_axis == -1 and not self.accelerated

    @property
    def size(self) -> int:
        """Runs in one call."""
        return self.devices * self.tiles * self.width

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an array with one number for each run of a call."""
        tiles = (self.devices * self.tiles,) * (self.size > self.width)
        return () if self.run_axis is None else (*tiles, self.width)

    def by_run(self, array: Any) -> Any:
        """An array of a call, with its runs along a single first axis."""
        if self.run_axis == -1 and array.ndim > len(self.shape):
            array = np.moveaxis(array, -1, len(self.shape) - 1)
        return array.reshape(self.size, *array.shape[len(self.shape) :])

    def tiled(self, array: Any) -> Any:
        """The inverse of `by_run`."""
        array = array.reshape((*self.shape, *array.shape[1:]))
        if self.run_axis == -1 and array.ndim > len(self.shape):
            array = np.moveaxis(array, len(self.shape) - 1, -1)
        return array


class Column(NamedTuple):
    """A leaf that varies between runs, with a row for each setting.

    A pytree with some `Column`s for leaves is a table. Its other leaves are shared by all runs, so
    their data exists once, and runs that share a matrix go through one matrix product.
    """

    rows: Any


def is_column(node: Any) -> bool:
    return isinstance(node, Column)


def unzip(table: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The table's columns, and a function that makes one object from a value for each."""
    nodes, treedef = jax.tree.flatten(table, is_leaf=is_column)

    def assemble(values: list[Any]) -> Any:
        supply = iter(values)
        return jax.tree.unflatten(
            treedef, [next(supply) if is_column(node) else node for node in nodes]
        )

    return [node.rows for node in nodes if is_column(node)], assemble


def row_shapes(table: Any) -> Any:
    """One object of a table, with shapes in place of the leaves that vary."""
    columns, assemble = unzip(table)
    return assemble([jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype) for rows in columns])


def blank_rows(run: Run, layout: Layout) -> tuple[np.ndarray, ...]:
    """`rows` for a call whose runs all have the first row of each table."""
    return (np.zeros(layout.shape, np.int32),) * (3 if unzip(run.options)[0] else 2)


class Batch:
    """The one run of `solve`, or one tile of a sweep.

    Args:
        run: for a tile, it is three tables: its problem and metrics, its method, and its options.
        rows: each run's row in those tables. The last may be left out if it has no column.
    """

    def __init__(self, run: Run, layout: Layout, rows: Any = ()) -> None:
        self.run, self.layout, self._axis = run, layout, layout.run_axis
        tables = [unzip((run.problem, run.metrics)), unzip(run.method), unzip(run.options)]
        self._assemblers = [assemble for _, assemble in tables]
        self._rows = [
            [kernel.Rows(column, rows[table]) for column in columns]
            for table, (columns, _) in enumerate(tables)
        ]
        shared = layout.shares_problem, False, False
        taken = [
            [self._take(*column, is_shared) for column in columns]
            for columns, is_shared in zip(self._rows, shared, strict=True)
        ]
        self._columns, self._axes = ([[pair[i] for pair in own] for own in taken] for i in (0, 1))

    def _take(self, column: Array, rows: Array, is_shared: bool) -> tuple[Array, int | None]:
        """The tile's part of a column, and the axis that its runs lie along."""
        if is_shared:
            return lax.dynamic_index_in_dim(column, rows[0], keepdims=False), None
        # Batched matrix products want the runs first, and would transpose them at every step.
        axis = (self._axis or 0) * (column.ndim < 3)
        own = column.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.moveaxis(own, 0, axis), axis

    def _own_run(self, values: list[Any]) -> Run:
        """The run that has these values in the columns of its tables."""
        (problem, metrics), method, options = (
            assemble(own) for assemble, own in zip(self._assemblers, values, strict=True)
        )
        return Run(problem, method, options, metrics)

    def each(self, fn: Callable[..., Any], *args: Any, often: bool = False) -> Any:
        """`fn(run, *args)` for every run. If it is to run `often`, more is spent on tracing it."""
        if self._axis is None:
            return fn(self.run, *args)

        def one(values: list[Any], *args: Any) -> Any:
            return fn(self._own_run(values), *args)

        in_axes = self._axes, *[self._axis] * len(args)
        if often and self.layout.vectorises_runs:
            return vmap_last(one, in_axes, self.layout.width, self._columns, *args)
        return jax.vmap(one, in_axes, self._axis, axis_size=self.layout.width)(self._columns, *args)

    def apart(self, fn: Callable[..., Any], *args: Any) -> Any:
        """`fn(batch, *args)`. In a GPU kernel, each run is a batch of its own."""
        layout = self.layout
        if not layout.lanes:
            return fn(self, *args)

        def alone(values: list[Any], *args: Any) -> Any:
            return fn(Batch(self._own_run(values), Layout(unroll=layout.unroll)), *args)

        return kernel.map_runs(alone, layout.width, layout.lanes, self._rows, *args)

    def where(self, condition: Array, new: Any, old: Any) -> Any:
        """For every run, `new` if its condition holds and `old` if not."""
        masks: dict[Any, Array] = {}

        def select(a: Array, b: Array) -> Array:
            if self._axis is None:
                return jnp.where(condition, a, b)
            if a.shape not in masks:
                masks[a.shape] = lax.broadcast_in_dim(condition, a.shape, [self._axis % a.ndim])
            return lax.select(masks[a.shape], a, b)

        return jax.tree.map(lambda a, b: a if a is b else select(a, b), new, old)

    def join(self, arrays: list[Array]) -> Array:
        """For every run, the entries of all these arrays as one vector."""
        shape = {None: (-1,), 0: (self.layout.width, -1), -1: (-1, self.layout.width)}[self._axis]
        vectors = [trees.replicated(array).reshape(shape) for array in arrays if array.size]
        if len(vectors) == 1:
            return vectors[0]
        joined = jnp.concatenate(vectors, axis=0 if self._axis == -1 else -1)
        if self.layout.accelerated and len(vectors) <= FEW_LEAVES:
            return joined  # a norm then reads the leaves where they are
        # Without the barrier XLA would compile every leaf into each kernel that reads the vector.
        return lax.optimization_barrier(joined)

    def flat(self, tree: Any) -> Array:
        """For every run, all entries as one real vector."""
        return self.join(trees.real_parts(tree))

    def total(self, vectors: Array) -> Array:
        """The sum of each `flat` vector, which may have further axes in front."""
        if self._axis != -1:
            return vectors.sum(axis=-1)
        short = vectors.shape[-2] <= _LONGEST_PAIRWISE_SUM
        return pairwise_sum(vectors) if short else vectors.sum(axis=-2)

    def squared_norm(self, tree: Any) -> Array:
        if any(map(trees.is_sharded, jax.tree.leaves(tree))):
            return self.each(lambda _, tree: trees.dot(tree, tree), tree)
        vector = self.flat(tree)
        return self.total(vector * vector)

    def norm(self, tree: Any) -> Array:
        """A fast norm for cheap checks: too low on underflow, and infinite on overflow."""
        return jnp.sqrt(self.squared_norm(tree))

    def pack(self, tree: Any) -> dict[str, Array]:
        """All leaves in one vector for each dtype, which `unpack` takes apart again."""
        groups: dict[str, list[Array]] = {}
        for leaf in jax.tree.leaves(tree):
            groups.setdefault(leaf.dtype.name, []).extend([leaf] * bool(leaf.size))
        return {dtype: self.join(leaves) for dtype, leaves in groups.items() if leaves}

    def while_any(self, going: Callable[[Any], Array], step: Callable[..., Any], carry: Any) -> Any:
        """Repeat `step` until no run is `going`. Further steps must leave the carry as it is."""
        if self.layout.stride > 1:
            step = functools.partial(repeat, step, times=self.layout.stride)
        return lax.while_loop(lambda carry: jnp.any(going(carry)), step, carry)


def repeat(step: Callable[[Any], Any], carry: Any, times: int, unroll: int = 1) -> Any:
    return lax.scan(lambda carry, _: (step(carry), None), carry, length=times, unroll=unroll)[0]


def unpack(layout: Layout, packed: dict[str, Any], like: Any) -> Any:
    """The pytree that `Batch.pack` was given, for a whole call. NumPy arrays compile nothing."""
    starts = dict.fromkeys(packed, 0)
    last = layout.run_axis == -1

    def take(leaf: Any) -> Any:
        if not leaf.size:
            return leaf
        first = starts[leaf.dtype.name]
        starts[leaf.dtype.name] = end = first + leaf.size // math.prod(layout.shape)
        entries = packed[leaf.dtype.name][(..., slice(first, end), *[slice(None)] * last)]
        return trees.sharded_like(entries.reshape(leaf.shape), leaf)

    return jax.tree.map(take, like)


def pairwise_sum(terms: Array) -> Array:
    """The sum along the last axis but one, by halving.

    XLA's CPU back end vectorises this across the runs on the last axis, and a plain sum not at all.
    """
    if 16 < (count := terms.shape[-2]) < 32:  # XLA fuses these lengths badly: overlap two halves
        fresh = (np.arange(16) >= 32 - count).astype(terms.dtype)
        fresh = np.broadcast_to(fresh[:, None], (*terms.shape[:-2], 16, 1))
        terms = terms[..., :16, :] + terms[..., -16:, :] * fresh
    odd_ones = []
    while (count := terms.shape[-2]) > 1:
        half = count // 2
        odd_ones += [lax.index_in_dim(terms, count - 1, -2, keepdims=False)] * (count % 2)
        first, second = (lax.slice_in_dim(terms, i, i + half, axis=-2) for i in (0, half))
        terms = first + second
    return functools.reduce(jnp.add, odd_ones, terms.sum(axis=-2))
