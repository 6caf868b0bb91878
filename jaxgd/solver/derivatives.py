"""Gives a finished run its derivatives.

The loop itself is never differentiated. Its results borrow the derivatives of a stand-in with the
same values, which compilation drops unless a derivative is taken.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd import trees
from jaxgd.solver.implicit import as_minimiser
from jaxgd.solver.job import Cursor, Job
from jaxgd.solver.solution import Solution
from jaxgd.status import Status

_NEAR = 1e-3
"""How far x may be from the minimiser whose derivative it is given, as a share of its size."""


def frozen(tree: Any) -> Any:
    """`lax.stop_gradient` for a pytree that also holds functions and integers."""
    return jax.tree.map(lambda a: lax.stop_gradient(a) if isinstance(a, Array) else a, tree)


@trees.jit
def with_derivatives(job: Job, solution: Solution, steps: int | None) -> Solution:
    """Those of the `steps` steps that were taken or, without, those of the minimiser."""
    solution = frozen(solution)
    if steps is None:
        x = as_minimiser(job, job.problem.params(job.problem.restore(solution.x)))
        cursor = Cursor(x, None, None, None, None, None)
        stand_in = _results(job, cursor, solution.steps)
        valid = _found_minimiser(frozen(job), frozen(cursor), solution)
    else:
        stand_in, valid = _unrolled(job, steps), solution.status == Status.COMPLETED.value

    def borrow(own: Any, other: Any) -> Any:
        return _borrow(own, other.astype(own.dtype), valid) if eqx.is_inexact_array(own) else own

    changes = {
        name: jax.tree.map(borrow, getattr(solution, name), new) for name, new in stand_in.items()
    }
    return dataclasses.replace(solution, **changes)


def _found_minimiser(job: Job, cursor: Cursor, solution: Solution) -> Array:
    """A threshold on a metric does not show that, and neither does a stall at a small gradient."""
    converged = solution.status == Status.CONVERGED.value
    shown = converged & (job.options.tests_error or job.options.tol is not None)
    unsure = ~shown & (converged | (solution.status == Status.STALLED.value)) & ~solution.separable
    radius = _NEAR * trees.norm(cursor.x) + trees.epsilon(cursor.x) ** 0.5 * trees.norm(job.start)
    error, complete = job.correction(cursor, jnp.where(unsure, radius, -1))
    return shown | (unsure & complete & (trees.norm(error) <= radius))


def _results(job: Job, cursor: Cursor, steps: Array) -> dict[str, Any]:
    """The fields of a `Solution` that depend on the last point."""
    return {
        "x": job.metric("x", cursor, steps),
        "value": job.metric("value", cursor, steps),
        "metrics": {name: job.metric(name, cursor, steps) for name in job.options.reported},
        "aux": job.problem.auxiliary(job.metric("x", cursor, steps)),
    }


def _unrolled(job: Job, steps: int) -> dict[str, Any]:
    history = job.options.history

    def read(cursor: Cursor, step: Array) -> dict[str, Any]:
        return {name: job.metric(name, cursor, step) for name in (history.names if history else ())}

    def move(cursor: Cursor, step: Array) -> tuple[Cursor, dict[str, Any]]:
        return job.move(cursor)[0], read(cursor, step)

    end = jnp.int32(steps)
    cursor, records = lax.scan(move, job.begin(), jnp.arange(steps, dtype=end.dtype))
    results = {**_results(job, cursor, end), "grad_norm": job.metric("grad_norm", cursor, end)}
    if history is None:
        return results
    records = jax.tree.map(
        lambda column, last: jnp.concatenate([column, last[None]])[:: history.every],
        records,
        read(cursor, end),
    )
    return {**results, "history": {**records, "step": jnp.arange(job.options.records)}}


@jax.custom_jvp
def _borrow(own: Array, stand_in: Array, valid: Array) -> Array:
    return own


@_borrow.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    poison = jnp.where(primals[2], 1, jnp.nan).astype(tangents[1].dtype)
    return _borrow(*primals), poison * tangents[1]
