"""The Newton correction from Hessian products alone."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxgd import trees
from jaxgd.trees import Params, Scalar


class Correction(NamedTuple):
    """An estimate of H⁻¹g, and whether it is complete. If not, the true one is longer."""

    vector: Params
    complete: Array


class _Search(NamedTuple):
    solution: Params
    residual: Params  # this and the direction are in units of ‖grad‖
    direction: Params
    curvature: Array  # the largest seen
    rows: Params  # lower bounds on the norms of the rows of H
    products: Array
    complete: Array
    going: Array


def conjugate_gradients(
    hvp: Callable[[Params], Params], grad: Params, x_norm: Array, radius: Scalar, rtol: Scalar = 0
) -> Correction:
    """Solve H·δ = grad to `rtol`, or down to the rounding error of the gradient itself.

    Unlike `jax.scipy.sparse.linalg.cg`, it stops at curvature that is not positive and as
    soon as δ, whose length only grows, leaves `radius`. It also says whether it finished.

    The residual must also be at the rounding error of each row of H. Otherwise the noise of a
    stiff unknown would hide a soft one that has no correct digit.
    """
    length = trees.norm(grad)
    unit = jnp.where(length > 0, length, 1)
    start = trees.scale(1 / unit, grad)
    eps, budget = trees.epsilon(grad), 10 * trees.size(grad) + 20

    def refine(search: _Search) -> _Search:
        solution, residual, direction = search[:3]
        product = hvp(direction)
        bend, before = trees.dot(direction, product), trees.dot(residual, residual)
        convex = bend > 0
        step = jnp.where(convex, before / bend, 0)
        solution = trees.add_scaled(solution, step * unit, direction)
        residual = trees.add_scaled(residual, -step, product)
        after = trees.dot(residual, residual)
        squared = trees.dot(direction, direction)
        curvature = jnp.maximum(search.curvature, bend / squared)
        seen = trees.scale(lax.rsqrt(squared), product)
        rows = jax.tree.map(lambda row, new: jnp.maximum(row, abs(new)), search.rows, seen)
        extent = jnp.sqrt(trees.dot(solution, solution))
        floors = trees.scale(eps**0.8 * (x_norm + extent) / unit, rows)
        excess = jax.tree.map(
            lambda left, floor: jnp.maximum(abs(left) - floor, 0), residual, floors
        )
        noise = jnp.clip(eps * curvature * x_norm / unit, eps**0.75, 1e-2)
        complete = convex & (
            (after <= rtol**2) | ((after <= noise**2) & (trees.max_abs(excess) == 0))
        )
        inside = extent <= radius
        going = convex & ~complete & inside & (search.products < budget)
        direction = trees.add_scaled(residual, after / before, direction)
        products = search.products + 1
        return _Search(solution, residual, direction, curvature, rows, products, complete, going)

    zero = optax.tree.zeros_like(start)
    going = (length > 0) & (radius >= 0)
    rows = jax.tree.map(abs, zero)
    first = _Search(
        zero, start, start, jnp.zeros_like(unit), rows, jnp.int32(1), length == 0, going
    )
    last = lax.while_loop(lambda search: search.going, refine, first)
    return Correction(last.solution, last.complete)


class Symmetrised(NamedTuple):
    """The system matrix(w) = target, and the way from w to the answer."""

    matrix: Callable[[Params], Params]
    target: Params
    solution: Callable[[Params], Params]


def through_prox(
    jacobian: Callable[[Params], Params], hvp: Callable[[Params], Params], target: Params
) -> Symmetrised:
    """(I − P + PH)·δ = target, which linearises x − prox(x − g), as a semidefinite system.

    P, the Jacobian of the prox, is symmetric with eigenvalues in [0, 1]. Put δ = held + Pw.
    """
    held = optax.tree.sub(target, jacobian(target))

    def matrix(w: Params) -> Params:
        moving = jacobian(w)
        return jacobian(optax.tree.add(optax.tree.sub(w, moving), hvp(moving)))

    rest = jacobian(optax.tree.sub(optax.tree.add(target, held), hvp(held)))
    return Symmetrised(matrix, rest, lambda w: optax.tree.add(held, jacobian(w)))
