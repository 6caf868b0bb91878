"""The Newton correction from Hessian products alone."""

from collections.abc import Callable
from typing import NamedTuple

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
    residual: Params
    direction: Params
    curvature: Array  # the largest seen
    products: Array
    complete: Array
    going: Array


def conjugate_gradients(
    hvp: Callable[[Params], Params], grad: Params, x_norm: Array, radius: Scalar, rtol: Scalar = 0
) -> Correction:
    """Solve H·δ = grad to `rtol`, or down to the rounding error of the gradient itself.

    Unlike `jax.scipy.sparse.linalg.cg`, it stops at curvature that is not positive and as
    soon as δ, whose length only grows, leaves `radius`. It also says whether it finished.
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
        solution = trees.add_scaled(solution, step, direction)
        residual = trees.add_scaled(residual, -step, product)
        after = trees.dot(residual, residual)
        curvature = jnp.maximum(search.curvature, bend / trees.dot(direction, direction))
        noise = jnp.clip(eps * curvature * x_norm / unit, eps**0.75, 1e-2)
        complete = convex & (after <= jnp.maximum(noise, rtol) ** 2)
        inside = jnp.sqrt(trees.dot(solution, solution)) * unit <= radius
        going = convex & ~complete & inside & (search.products < budget)
        direction = trees.add_scaled(residual, after / before, direction)
        products = search.products + 1
        return _Search(solution, residual, direction, curvature, products, complete, going)

    zero = optax.tree.zeros_like(start)
    going = (length > 0) & (radius >= 0)
    first = _Search(zero, start, start, jnp.zeros_like(unit), jnp.int32(1), length == 0, going)
    last = lax.while_loop(lambda search: search.going, refine, first)
    return Correction(trees.scale(unit, last.solution), last.complete)
