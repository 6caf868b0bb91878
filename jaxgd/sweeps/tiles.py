"""Runs in tiles: the compiled code, and the threads that feed it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd import trees
from jaxgd.solver.job import Job
from jaxgd.solver.options import Options
from jaxgd.solver.pace import Pace
from jaxgd.solver.solution import Solution
from jaxgd.solver.stages import run_to_end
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
        self._columns = [
            [jnp.moveaxis(column[index], 0, plan.run_axis) for column in columns]
            for (columns, _), index in zip(tables, rows, strict=True)
        ]

    def each(self, fn: Callable[..., Any], *args: Any) -> Any:
        def one(values: list[Any], *args: Any) -> Any:
            problem, method = (built(a(v)) for a, v in zip(self._assemblers, values, strict=True))
            return fn(Job(problem, method, self.options, self.pace), *args)

        axis = self._plan.run_axis
        return jax.vmap(one, axis, axis, axis_size=self._plan.width)(self._columns, *args)

    def where(self, condition: Array, new: Any, old: Any) -> Any:
        def select(a: Array, b: Array) -> Array:
            mask = lax.broadcast_in_dim(condition, a.shape, [self._plan.run_axis % a.ndim])
            return a if a is b else lax.select(mask, a, b)

        return jax.tree.map(select, new, old)

    step_where = where

    def per_run(self, stacked: Array) -> Array:
        return stacked.swapaxes(0, 1) if self._plan.run_axis == 0 else stacked


def run_tiles(work: Work, plan: Plan, rows: Array, count: Array) -> Solution:
    """Run the first `count` tiles of `rows`, which is (tile, table, run).

    Every array of the result starts with (tile, run).
    """

    @jax.jit  # traced once, for the shapes and for the loop
    def run_tile(rows: Array) -> Solution:
        solution = run_to_end(_Tile(work, plan, rows))
        history = {name: values for name, values in solution.history.items() if name != "step"}
        x = solution.x if work.keep_params else None
        solution = dataclasses.replace(solution, x=x, history=history, **_LEFT_OUT)
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, plan.run_axis, 0), solution)

    def fill(index: Array, results: Solution) -> Solution:
        put = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
        return jax.tree.map(put, results, run_tile(rows[index]))

    shapes = run_tile.eval_shape(rows[0])
    blank = jax.tree.map(lambda leaf: jnp.zeros((len(rows), *leaf.shape), leaf.dtype), shapes)
    return lax.fori_loop(0, count, fill, blank)


def _run_split(
    numbers: list[Any], rows: Array, count: Array, skeleton: trees.Skeleton, plan: Plan
) -> Solution:
    return run_tiles(skeleton.fill(numbers), plan, rows, count)


@functools.cache
def _jitted(compiler_options: tuple[tuple[str, Any], ...]) -> Any:
    return jax.jit(_run_split, static_argnums=(3, 4), compiler_options=dict(compiler_options))


def _compile(plan: Plan, *args: Any) -> Any:
    """Compile in the calling thread, whose JAX settings the workers do not inherit."""
    try:
        return _jitted(plan.compiler_options).lower(*args, plan).compile()
    except jax.errors.JaxRuntimeError as error:
        # The options only tune for speed, and XLA retires them without notice.
        if "compile option" not in str(error):
            raise
        return _jitted(()).lower(*args, plan).compile()


def _placed(number: Any, device: Any) -> Any:
    there = number.devices() == {device} if isinstance(number, Array) else np.ndim(number) == 0
    return number if there else jax.device_put(number, device)


@functools.cache
def _pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, "jaxgd")


def execute(
    work: Work, plan: Plan, rows: np.ndarray, device: Any
) -> Iterator[tuple[np.ndarray, Solution]]:
    """Run `rows`, which is (table, run), neighbours in one tile.

    Yields the numbers of some runs and their results, on the host, until all are done.
    """
    runs = rows.shape[1]
    tiles = math.ceil(runs / plan.width)
    # The last tile is filled up with copies of its last run.
    members = np.minimum(np.arange(tiles * plan.width), runs - 1).reshape(tiles, plan.width)
    calls = min(tiles, plan.workers * math.ceil(tiles / plan.tiles_per_call / plan.workers))
    numbers, skeleton = trees.split(work)
    numbers = [_placed(number, device) for number in numbers]
    blank = np.zeros((plan.tiles_per_call, 2, plan.width), np.int32)
    compiled = _compile(plan, numbers, blank, np.int32(0), skeleton)
    x64 = jax.enable_x64.value

    def call(first: int) -> tuple[np.ndarray, Solution]:
        chosen = members[first::calls]  # dealt out in turn, so that all calls take equally long
        table_rows = blank.copy()
        table_rows[: len(chosen)] = rows[:, chosen].swapaxes(0, 1)
        with jax.enable_x64(x64):
            results = compiled(numbers, table_rows, np.int32(len(chosen)))
        chosen = chosen.ravel()
        chosen = chosen[: 1 + np.searchsorted(chosen, runs - 1)]

        def flatten(leaf: Array) -> np.ndarray:
            return np.asarray(leaf).reshape(-1, *leaf.shape[2:])[: len(chosen)]

        return chosen, jax.tree.map(flatten, results)

    yield from (map if min(calls, plan.workers) == 1 else _pool(plan.workers).map)(
        call, range(calls)
    )
