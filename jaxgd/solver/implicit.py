"""The derivative of a minimiser with respect to its problem, from the optimality condition.

A minimiser is a fixed point of x ↦ prox(x − t∇f(x), t) for any t > 0. Differentiating that
gives one linear system, whatever method found the point and however many steps it took.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd import trees
from jaxgd.krylov import conjugate_gradients, through_prox
from jaxgd.oracle import Oracle, downhill_solve
from jaxgd.solver.job import Job
from jaxgd.trees import Params

_MAX_DENSE_DIM = 64
Linear = Callable[[Array], Array]


class _Condition(NamedTuple):
    """Functions of flat vectors. All that they close over is among their leaves."""

    grad: Callable[[Array], Array]
    prox: Callable[[Array, Array], Array]


def as_minimiser(job: Job, x: Params) -> Params:
    """x itself, but moving with the problem, the constraint and the penalty as a minimiser does."""
    flat, unravel = trees.ravel_real(lax.stop_gradient(x))
    prox = Oracle(None, constraint=job.method.feasible_set(), penalty=job.penalty).prox
    condition = _Condition(
        eqx.filter_closure_convert(
            lambda v: trees.flat(job.problem.evaluate(unravel(v)).grad), flat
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
    least = trees.epsilon(x) ** 0.75 * trees.reach(x, grad)
    return jnp.maximum(trees.reach(probe, hvp(probe)), least)


def _solve(matrix: Linear, target: Array) -> Array:
    if target.size <= _MAX_DENSE_DIM:
        return downhill_solve(trees.matrix_of(matrix, target), target, jnp.ones((), target.dtype))
    found = conjugate_gradients(matrix, target, jnp.zeros_like(target), jnp.inf)
    return jnp.where(found.complete, found.vector, jnp.nan)
