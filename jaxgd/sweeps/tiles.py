"""Runs in tiles: the code that is compiled for a sweep."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd import trees
from jaxgd.solver import stages
from jaxgd.solver.lanes import Lanes
from jaxgd.solver.options import Options
from jaxgd.solver.pace import Pace
from jaxgd.solver.solution import Solution
from jaxgd.solver.training import make_job
from jaxgd.sweeps.builders import built
from jaxgd.sweeps.plan import Plan
from jaxgd.sweeps.tables import unzip

_LEFT_OUT: dict[str, Any] = dict.fromkeys(
    ["initial_grad_norm", "separable", "function_evaluations", "gradient_evaluations"]
)


class Work(NamedTuple):
    """What the tiles of one batch share. `problems` and `methods` are tables."""

    problems: Any
    methods: Any
    options: Options
    keep_params: bool


class _Tile:
    """The `Lanes` of one tile, given each run's row in the two tables."""

    def __init__(self, work: Work, plan: Plan, rows: Array) -> None:
        self.options: Options = work.options
        self.pace: Pace = plan.pace
        self._plan = plan
        tables = [unzip(work.problems), unzip(work.methods)]
        self._assemblers = [assemble for _, assemble in tables]
        # Batched matrix products want the runs first, and would transpose them at every step.
        self._axes = [[plan.run_axis * (c.ndim < 3) for c in columns] for columns, _ in tables]
        self._columns = [
            [jnp.moveaxis(c[index], 0, axis) for c, axis in zip(columns, axes, strict=True)]
            for (columns, _), index, axes in zip(tables, rows, self._axes, strict=True)
        ]

    def each(self, fn: Callable[..., Any], *args: Any) -> Any:
        def one(values: list[Any], *args: Any) -> Any:
            trees.in_tile.set(True)
            problem, method = (built(a(v)) for a, v in zip(self._assemblers, values, strict=True))
            return fn(make_job(problem, method, self.options, self.pace), *args)

        axis = self._plan.run_axis
        in_axes = self._axes, *[axis] * len(args)
        batched = jax.vmap(one, in_axes, axis, axis_size=self._plan.width)
        return contextvars.copy_context().run(batched, self._columns, *args)

    def where(self, condition: Array, new: Any, old: Any) -> Any:
        def select(a: Array, b: Array) -> Array:
            mask = lax.broadcast_in_dim(condition, a.shape, [self._plan.run_axis % a.ndim])
            return a if a is b else lax.select(mask, a, b)

        return jax.tree.map(select, new, old)

    step_where = where

    def per_run(self, stacked: Array) -> Array:
        return stacked.swapaxes(0, 1) if self._plan.run_axis == 0 else stacked


class Call(NamedTuple):
    """The tiles that one device works through in one go.

    Attributes:
        rows: (tile, table, run): each run's row in the two tables.
        slots: (tile, run): each run's place in the pool, if there is one.
        count: (1,): how many of the tiles are in use.
        limit: (1,): the step at which to pause.
    """

    rows: Any
    slots: Any
    count: Any
    limit: Any


Stage: TypeAlias = Callable[[Lanes, Any, Array], Any]
"""Takes a tile's runs, their `Progress` from the pool, and a step limit."""


def _wanted(solution: Solution, work: Work) -> Solution:
    history = {name: values for name, values in solution.history.items() if name != "step"}
    x, state = (solution.x, solution.state) if work.keep_params else (None, None)
    state = jax.tree.map(trees.key_as_data, state)
    return dataclasses.replace(solution, x=x, state=state, history=history, **_LEFT_OUT)


def whole(lanes: Lanes, _: None, limit: Array) -> Solution:
    return stages.run_to_end(lanes)


def begin(lanes: Lanes, _: None, limit: Array) -> stages.Progress:
    return stages.begin(lanes)


def conclude(lanes: Lanes, progress: stages.Progress, limit: Array) -> Solution:
    return stages.conclude(lanes, progress)


proceed = stages.proceed


def run_tiles(stage: Stage, work: Work, plan: Plan, call: Call, pool: Any = None) -> Any:
    """Put each tile through a stage. The arrays of `pool` and the result start with (tile, run)."""

    @jax.jit  # traced once, for the shapes and for the loop
    def run_tile(index: Array) -> Any:
        def take(leaf: Array) -> Array:
            runs = leaf.reshape(len(leaf) * plan.width, *leaf.shape[2:])[call.slots[index]]
            return jnp.moveaxis(runs, 0, plan.run_axis)

        result = stage(_Tile(work, plan, call.rows[index]), jax.tree.map(take, pool), call.limit[0])
        result = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, plan.run_axis, 0), result)
        return _wanted(result, work) if isinstance(result, Solution) else result

    if plan.runs_per_call == plan.width:  # no loop to compile
        return jax.tree.map(lambda leaf: leaf[None], run_tile(np.int32(0)))

    def fill(index: Array, results: Any) -> Any:
        put = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
        return jax.tree.map(put, results, run_tile(index))

    shapes = run_tile.eval_shape(np.int32(0))
    blank = jax.tree.map(lambda leaf: jnp.zeros((len(call.rows), *leaf.shape), leaf.dtype), shapes)
    return lax.fori_loop(np.int32(0), call.count[0], fill, blank)
