"""Gives a finished run its derivatives.

The loop itself is never differentiated. Its results take the derivatives of a stand-in with the
same values, which compilation drops unless a derivative is taken. For `steps=n` the stand-in is
those steps in a scan. Otherwise it is the minimiser, as a fixed point of x ↦ prox(x − t∇f(x), t)
for any t > 0. Differentiating that gives one linear system, whatever method found the point.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd import tracing, trees
from jaxgd.krylov import conjugate_gradients, through_prox
from jaxgd.oracle import Oracle, downhill_solve
from jaxgd.scaling import Linear
from jaxgd.solver import resume
from jaxgd.solver.run import Iterate, Run
from jaxgd.solver.solution import Solution
from jaxgd.status import Status
from jaxgd.trees import Params

_MAX_DENSE_DIM = 64
_NEAR = 1e-3
"""How far x may be from the minimiser whose derivative it is given, as a share of its size."""


def frozen(tree: Any) -> Any:
    """`lax.stop_gradient` for a pytree that also holds functions and integers."""
    return jax.tree.map(lambda a: lax.stop_gradient(a) if isinstance(a, Array) else a, tree)


@tracing.jit
def with_derivatives(
    run: Run, solution: Solution, steps: int | None, earlier: Solution | None = None
) -> Solution:
    """The solution with the derivatives of its `steps`, or if that is None, of the minimiser."""
    solution = frozen(solution)
    progress = solution.progress
    if steps is None:
        x = _as_minimiser(run, run.problem.params(run.problem.restore(solution.x)))
        last = Iterate(x, solution.steps) if progress is None else progress.iterate
        at = last.unevaluated()._replace(x=x)
        stand_in = _results(run, at)
        valid = _found_minimiser(frozen(run), frozen(at), solution)
    else:
        at, stand_in = _unrolled(run, steps, earlier)
        valid = solution.status == Status.COMPLETED.value

    def with_tangent(own: Any, other: Any) -> Any:
        return (
            _with_tangent_of(own, other.astype(own.dtype), valid)
            if eqx.is_inexact_array(own)
            else own
        )

    changes = {
        name: jax.tree.map(with_tangent, getattr(solution, name), new)
        for name, new in stand_in.items()
    }
    if progress is not None:  # a run that goes on from here inherits the derivatives
        parts = jax.tree.map(with_tangent, *map(_stepped_from, (progress.iterate, at)))
        changes["progress"] = progress._replace(iterate=progress.iterate._replace(**parts))
    return dataclasses.replace(solution, **changes)


def _stepped_from(at: Iterate) -> dict[str, Any]:
    return {"x": at.x, "state": at.state, "model": at.model}


def _found_minimiser(run: Run, at: Iterate, solution: Solution) -> Array:
    """Whether the run has ended at a minimiser, so that it may have the minimiser's derivatives.

    Neither `until` nor a stall shows that, so after those the Newton correction decides.
    """
    converged = solution.status == Status.CONVERGED.value
    shown = converged & (run.options.tests_error or run.options.tol is not None)
    unsure = ~shown & (converged | (solution.status == Status.STALLED.value)) & ~solution.separable
    radius = _NEAR * trees.norm(at.x) + trees.epsilon(at.x) ** 0.5 * trees.norm(run.start)
    error, complete, *_ = run.correction(at, jnp.where(unsure, radius, -1))
    return shown | (unsure & complete & (trees.norm(error) <= radius))


def _results(run: Run, at: Iterate) -> dict[str, Any]:
    """The fields of a `Solution` that depend on the last point."""
    return {
        "x": run.metric("x", at),
        "value": run.metric("value", at),
        "metrics": {name: run.metric(name, at) for name in run.options.reported},
        "aux": run.whole(at).auxiliary(run.metric("x", at)),
    }


def _unrolled(run: Run, steps: int, earlier: Solution | None) -> tuple[Iterate, dict[str, Any]]:
    """The last iterate, and the fields of its `Solution`."""
    history, start = run.options.history, run.init()[0].unevaluated()
    if earlier is not None:
        start = start._replace(steps=earlier.steps, **_stepped_from(earlier.progress.iterate))

    def read(at: Iterate) -> dict[str, Any]:
        at = run.scored(at)
        return {name: run.metric(name, at) for name in (history.names if history else ())}

    def step(at: Iterate, number: Array) -> tuple[Iterate, dict[str, Any]]:
        after = run.step(at).iterate
        return after if earlier is None else trees.where(number < at.steps, at, after), read(at)

    at, records = lax.scan(step, start, jnp.arange(steps, dtype=jnp.int32))
    end = run.scored(at)
    results = {**_results(run, end), "grad_norm": run.metric("grad_norm", end)}
    if history is None:
        return at, results
    records = jax.tree.map(
        lambda column, last: jnp.concatenate([column, last[None]])[:: history.every],
        records,
        read(at),
    )
    if earlier is not None:
        records = {
            name: resume.joined(run, earlier.history, name, later, before=earlier.steps)
            for name, later in records.items()
        }
    return at, {**results, "history": {**records, "step": jnp.arange(run.options.records)}}


@jax.custom_jvp
def _with_tangent_of(own: Array, stand_in: Array, valid: Array) -> Array:
    """`own`, with the derivative of `stand_in` if `valid`, and else with NaN for a derivative."""
    return own


@_with_tangent_of.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    one_or_nan = jnp.where(primals[2], 1, jnp.nan).astype(tangents[1].dtype)
    return _with_tangent_of(*primals), one_or_nan * tangents[1]


class _Condition(NamedTuple):
    """The parts of the optimality condition, on flat vectors. Their data is among their leaves."""

    grad: Callable[[Array], Array]
    prox: Callable[[Array, Array], Array]


def _as_minimiser(run: Run, x: Params) -> Params:
    """x itself, but moving with the problem, the constraint and the penalty as a minimiser does."""
    flat, unravel = trees.ravel_real(lax.stop_gradient(x))
    prox = Oracle(None, constraint=run.method.feasible_set(), penalty=run.penalty).prox
    condition = _Condition(
        eqx.filter_closure_convert(
            lambda v: trees.flat(run.problem.evaluate(unravel(v)).grad), flat
        ),
        eqx.filter_closure_convert(lambda v, t: trees.flat(prox(unravel(v), t)), flat, flat[0]),
    )
    return unravel(_fixed_point(condition, flat))


@eqx.filter_custom_jvp
def _fixed_point(condition: _Condition, x: Array) -> Array:
    return x


@_fixed_point.def_jvp
def _(primals: tuple[_Condition, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    condition, x = primals[0], _fixed_point(*primals)
    grad, hvp = jax.linearize(condition.grad, x)
    size = lax.stop_gradient(_step_size(x, grad, hvp))
    jacobian = jax.linearize(lambda v: condition.prox(v, size), x - size * grad)[1]
    drift = eqx.filter_jvp(
        lambda moved: moved.prox(x - size * moved.grad(x), size), (condition,), (tangents[0],)
    )[1]
    if drift is None:
        return x, jnp.zeros_like(x)
    system = through_prox(jacobian, lambda v: size * hvp(v), drift)
    found = lax.custom_linear_solve(system.matrix, system.target, _solve, symmetric=True)
    return x, system.solution(found)


def _step_size(x: Array, grad: Array, hvp: Linear) -> Array:
    """About 1/L, but long enough that a blocked entry visibly crosses its bound."""
    probe = jnp.cos(jnp.arange(x.size, dtype=x.dtype))
    least = trees.epsilon(x) ** 0.75 * trees.length_ratio(x, grad)
    return jnp.maximum(trees.length_ratio(probe, hvp(probe)), least)


def _solve(matrix: Linear, target: Array) -> Array:
    if target.size <= _MAX_DENSE_DIM:
        return downhill_solve(trees.matrix_of(matrix, target), target, jnp.ones((), target.dtype))
    found = conjugate_gradients(matrix, target, jnp.zeros_like(target), jnp.inf)
    return jnp.where(found.complete, found.vector, jnp.nan)
