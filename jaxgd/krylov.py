"""The Newton correction from Hessian products alone."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxgd import trees
from jaxgd.trees import Params, Scalar

_GAUGES = 2  # products that size the rounding of the gradient; one alone may cancel in some row
_ROUNDING = 32  # epsilons
_LOOKS = 10  # products spent looking for negative curvature


class Correction(NamedTuple):
    """An estimate of H⁻¹g, and whether it is complete. If not, it falls short of any minimiser."""

    vector: Params
    complete: Array


class _State(NamedTuple):
    solution: Array
    residual: Array  # this and the direction are in units of ‖grad‖
    direction: Array
    rows: Array  # lower bounds on the norms of the rows of H
    terms: Array  # about |H||x|, whose rounding is that of the gradient
    curvature: Array  # the largest seen
    products: Array
    looks_left: Array  # counts down once the solve is complete
    complete: Array
    going: Array


def _scatter(like: Array, seed: Array | int) -> Array:
    """Numbers of either sign and of sizes from ½ to 1, in no pattern that a problem would share."""
    index = jnp.arange(1, like.size + 1, dtype=jnp.uint32)
    mixed = index * (index + jnp.asarray(seed, jnp.uint32)) * jnp.uint32(2654435761)
    share = mixed.astype(like.dtype) / 2.0**32
    return jnp.where(share < 0.5, share - 1, share)


def conjugate_gradients(
    hvp: Callable[[Params], Params],
    grad: Params,
    x: Params,
    radius: Scalar,
    rtol: Scalar = 0,
    *,
    refuse_saddle: bool = False,
) -> Correction:
    """Solve H·δ = grad to `rtol`, or down to the rounding error of the gradient at x.

    Unlike `jax.scipy.sparse.linalg.cg`, it stops at curvature that is not positive and as
    soon as δ, whose length only grows, leaves `radius`. It also says whether it finished.

    Rounding is judged entry by entry, from two products with x in mixed signs. Otherwise the
    noise of a stiff or a large unknown would hide a soft one that has no correct digit.

    A symmetric start can keep the gradient clear of every way down from a saddle. With
    `refuse_saddle` the search goes on from an arbitrary vector, to look for one. All three
    stages share a loop, so that the product is compiled once.
    """
    (vector, unravel), point, length = trees.ravel_real(grad), trees.flat(x), trees.norm(grad)
    unit, x_norm = jnp.where(length > 0, length, 1), trees.norm(x)
    eps, budget = trees.epsilon(grad), 10 * vector.size + 20
    looks = min(vector.size, _LOOKS) * refuse_saddle

    def refine(state: _State) -> _State:
        looking = state.looks_left > 0
        gauging = (state.products < 0) & ~looking
        mixed = point * _scatter(point, state.products + _GAUGES)
        direction = jnp.where(gauging, mixed, state.direction)
        product = trees.flat(hvp(unravel(direction)))
        squares = [direction * product, direction**2, state.residual**2]
        form, squared, before = jnp.stack(squares).sum(axis=1)
        convex = (form > 0) & ~gauging
        step = jnp.where(convex, before / form, 0)
        solution = state.solution + jnp.where(looking, 0, step * unit) * direction
        residual = state.residual - jnp.where(convex, step * product, 0)
        after, extent = jnp.sqrt(jnp.stack([residual**2, solution**2]).sum(axis=1))

        curvature = jnp.maximum(state.curvature, jnp.where(convex, form / squared, 0))
        rows = jnp.maximum(state.rows, jnp.where(convex, abs(product) * lax.rsqrt(squared), 0))
        terms = jnp.maximum(state.terms, jnp.where(gauging, abs(product), 0))
        floors = (_ROUNDING * eps * terms + eps**0.8 * extent * rows) / unit
        noise = jnp.clip(eps * curvature * x_norm / unit, eps**0.75, 1e-2)
        at_floor = (after <= noise) & jnp.all(abs(residual) <= floors)
        solved = ~looking & ((length == 0) | (convex & ((after <= rtol) | at_floor)))
        saddle = form < -(eps ** (1 / 3)) * curvature * squared

        inside = extent <= radius
        looks_left = jnp.where(solved, looks, jnp.where(convex, state.looks_left - 1, 0))
        solving = ~solved & ~looking & (convex | gauging) & (state.products < budget)
        direction = jnp.where(gauging, residual, residual + after**2 / before * direction)
        if refuse_saddle:
            residual, direction = trees.where(
                solved, (_scatter(point, 0),) * 2, (residual, direction)
            )
        return _State(
            *(solution, residual, direction, rows, terms, curvature, state.products + 1),
            looks_left,
            complete=solved | (looking & ~saddle),
            going=inside & (solving | (looks_left > 0)),
        )

    zero, start, going = jnp.zeros_like(vector), vector / unit, jnp.asarray(radius >= 0)
    # A loose tolerance is met long before rounding matters.
    counts = jnp.where(rtol > 1e-3, 0, jnp.int32(-_GAUGES)), jnp.int32(0)
    first = _State(zero, start, start, zero, zero, 0 * unit, *counts, length == 0, going)
    last = lax.while_loop(lambda state: state.going, refine, first)
    return Correction(unravel(last.solution), last.complete)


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
