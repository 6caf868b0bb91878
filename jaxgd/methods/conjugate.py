"""Conjugate gradients."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxgd import trees
from jaxgd.methods.base import Method, Step
from jaxgd.oracle import Oracle
from jaxgd.trees import Params

_MAX_RESTARTS = 8


class ConjugateState(NamedTuple):
    residual: Params  # the gradient, as the recurrence has it
    direction: Params
    length: Array  # √(rᵀMr) at the last step
    least: Array  # the least gradient norm at a restart
    futile: Array  # restarts since then


class ConjugateGradients(Method):
    """Conjugate gradients for a quadratic: d = g + βd⁻, then x⁺ = x − αd, with the exact α.

    It ends in as many steps as there are distinct eigenvalues, and the error in the energy norm
    is at most 2((√κ − 1)/(√κ + 1))ᵏ of the first. `preconditioned(cg(), M)` is preconditioned CG.

    The directions come from the usual recurrence for g, which rounding lets shrink after the true
    g has stopped. So the run is judged by the true one, at the cost of a second product a step,
    and restarts from it when the two part.

    >>> import jaxgd
    >>> print(jaxgd.solve(jaxgd.quadratic([1, 1, 9, 9], [1, 2, 3, 4]), jaxgd.cg(), tol=1e-5).steps)
    2
    """

    has_linear_rate: ClassVar[bool] = False
    # Its path depends on the rounding of every product, which an eigenbasis would change.
    rotation_equivariant: ClassVar[bool] = False

    def init(self, x: Params, oracle: Oracle) -> ConjugateState:
        zero, unknown = optax.tree.zeros_like(x), jnp.full((), jnp.inf, trees.real_dtype(x))
        return ConjugateState(zero, zero, unknown, unknown, jnp.int32(0))

    def step(self, x: Params, state: ConjugateState, oracle: Oracle) -> Step:
        if oracle.constraint is not None:
            raise ValueError("a projection spoils conjugate directions: use lbfgs() with a box")
        grad, norm = oracle.true_grad, trees.norm(oracle.true_grad)
        restart = trees.norm(optax.tree.sub(grad, state.residual)) >= norm / 2
        residual = trees.where(restart, grad, state.residual)
        futile = jnp.where(restart & (norm < state.least), 0, state.futile + jnp.int32(restart))
        least = jnp.where(restart, jnp.minimum(norm, state.least), state.least)

        # Inner products are taken in units of ‖g‖ and ‖d‖, so that none overflows.
        scaled, unit = oracle.precondition(residual), jnp.where(norm > 0, norm, 1)
        length = jnp.sqrt(trees.dot(trees.scale(1 / unit, residual), scaled)) * jnp.sqrt(unit)
        beta = jnp.where(restart, 0, (length / state.length) ** 2)
        direction = trees.add_scaled(scaled, beta, state.direction)
        extent = jnp.where(norm > 0, trees.norm(direction), 1)
        unit_direction = trees.scale(1 / extent, direction)
        product = oracle.function.hvp(x, unit_direction)
        curvature = trees.dot(unit_direction, product)
        distance = jnp.where(curvature > 0, length / extent * length / curvature, 0)
        residual = trees.add_scaled(residual, -distance, product)
        return Step(
            increment=trees.scale(-distance, unit_direction),
            state=ConjugateState(residual, direction, length, least, futile),
            failed=(distance == 0) | (futile > _MAX_RESTARTS),
        )


cg = ConjugateGradients
