"""A single run, driven by the host or, under a caller's `jit`, in one call."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgd import capacity, tracing, trees
from jaxgd.solver import loop, resume
from jaxgd.solver.batch import SOONER_COMPILED, Batch, Layout
from jaxgd.solver.loop import Request, SolverState
from jaxgd.solver.programs import Programs, as_solution, measure, prepared
from jaxgd.solver.run import Run
from jaxgd.solver.solution import Solution

_RUNS_IN_A_TILE, _FEW_BYTES = 8, 2**16


def run_from_host(run: Run, earlier: Solution | None, device: Any) -> Solution:
    """One run, from its start or from an `earlier` end, to its end."""
    size = capacity.nbytes(trees.number_types(run.problem))
    is_small = device.platform == "cpu" and size <= _FEW_BYTES
    programs = Programs(run, Layout(compiler_options=SOONER_COMPILED * is_small), [device])
    advice = "use less data a step, or record less"
    capacity.require(programs.call_bytes, "the run's arrays", advice, device)
    state, going = programs.init(), True
    if earlier is not None:
        state = resume.continued(run, state, jax.device_put(earlier, device))
    while going:
        state, going = programs.advance(None, state, loop.NEVER)
    solution = _with_progress(programs.solution(None, state), state)
    on_host = {name: v for name, v in vars(solution).items() if isinstance(v, np.ndarray)}
    return dataclasses.replace(solution, **jax.device_put(on_host, device))


def _with_progress(solution: Solution, state: SolverState) -> Solution:
    return dataclasses.replace(solution, progress=state._replace(records={}))


@tracing.jit
def run_in_one_call(run: Run, earlier: Solution | None) -> Solution:
    """The same for a caller's `jit`. Compilation drops the rate if the caller ignores it."""
    numbers, skeleton = trees.split((run, earlier))

    def whole(numbers: list[Any]) -> Solution:
        run, earlier = skeleton.fill(numbers)
        batch = Batch(prepared(run), Layout())
        state = loop.init(batch)
        state = state if earlier is None else resume.continued(run, state, earlier)
        state = loop.advance(batch, state, Request())[0]
        solution = as_solution(state, loop.finalize(batch, state), measure(batch, state))
        return _with_progress(solution, state)

    # `custom_vmap` cannot batch a tracer that a user's function hides in its closure.
    if jax.default_backend() != "cpu" or tracing.jit_is_disabled() or tracing.holds_user_code(run):
        return whole(numbers)
    return _in_tiles_under_vmap(jax.jit(whole))(numbers)


def _in_tiles_under_vmap(fn: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Under `vmap` all runs wait for the slowest. A CPU is faster on a few of them at a time."""
    tiled = jax.custom_batching.custom_vmap(fn)

    @tiled.def_vmap
    def _(count: int, is_batched: list[list[bool]], numbers: list[Any]) -> tuple[Any, Any]:
        def one(own: list[Any]) -> Any:
            return fn([shared if a is None else a for a, shared in zip(own, numbers, strict=True)])

        own = [a if mapped else None for a, mapped in zip(numbers, is_batched[0], strict=True)]
        if count <= 4 * _RUNS_IN_A_TILE:
            results = jax.vmap(one)(own)
        else:  # a last tile of another width would be compiled again, so it is filled with copies
            index = np.minimum(np.arange(count + -count % _RUNS_IN_A_TILE), count - 1)
            own = jax.tree.map(lambda a: a[index], own)
            results = lax.map(one, own, batch_size=_RUNS_IN_A_TILE)
            results = jax.tree.map(lambda a: a[:count], results)
        return results, jax.tree.map(lambda _: True, results)

    return tiled
