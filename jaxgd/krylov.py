"""The Newton correction from Hessian products alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxgd import trees
from jaxgd.scaling import EarlyExit, Scaling, equilibrate, hessian_columns, pseudorandom, scaling_of
from jaxgd.trees import Params, Scalar

_MAX_DENSE_DIM = 48
_SOFT = 2 / 3  # a curvature under ε to this power, beside the largest, may be that of a symmetry
_RESOLVED = 4  # epsilons; a curvature under this is rounding
_SADDLE_PRODUCTS = 10  # spent searching for negative curvature


class Correction(NamedTuple):
    """An estimate of H⁻¹g, which is one of x − x*.

    Attributes:
        complete: the solve has finished. If not, the way to any minimiser is longer than `vector`.
        saddle: H has a direction of negative curvature.
        grad: the flat g, if it is not simply the gradient.
        scaling: that of H, if the solve needed it.
        unresolved: a flat direction whose curvature is lost in rounding, or zero. The vector is
            complete only if the slope along it is rounding too.
        is_soft: H has a direction whose curvature is near its rounding.
        is_singular: the vector leaves such a direction out.
    """

    vector: Params
    complete: Array
    saddle: Any = False
    grad: Array | None = None
    scaling: Scaling | None = None
    unresolved: Array | None = None
    is_soft: Any = False
    is_singular: Any = False


def newton_correction(
    hvp: Callable[[Params], Params], grad: Params, x: Params, radius: Scalar, value: Scalar | None
) -> Correction:
    """H⁻¹·grad for a function that need not be convex. See `conjugate_gradients`."""
    (vector, unravel), point = trees.ravel_real(grad), trees.flat(x)
    if vector.size > _MAX_DENSE_DIM:
        return conjugate_gradients(hvp, grad, x, radius, value=value, refuse_saddle=True)
    eps, wanted = trees.epsilon(grad), jnp.asarray(radius >= 0)
    hessian, finished = hessian_columns(
        trees.on_flat(hvp, grad), point, wanted, _exceeds_radius(radius, vector)
    )
    scaling = scaling_of(hessian, point)
    scales, is_empty = scaling.divisors, scaling.scales == 0
    identity = jnp.eye(vector.size, dtype=vector.dtype)
    scaled = hessian / scales[:, None] / scales[None, :] + jnp.where(is_empty[None, :], identity, 0)
    finished &= jnp.all(jnp.isfinite(scaled))
    curvatures, modes = jnp.linalg.eigh(jnp.where(finished, scaled, identity))
    shares, slopes = curvatures / curvatures[-1], trees.matmul(vector / scales, modes)

    soft, resolved = shares <= eps**_SOFT, shares > _RESOLVED * eps
    x_norm, slope = jnp.sqrt(jnp.sum(jnp.stack([point * scaling.scales, slopes]) ** 2, axis=1))
    rounding, is_harmless = _null_slope(value, x_norm, eps)
    # Beside a curved valley of minima a null direction has some curvature, but next to no slope.
    valley_curvature = 2 * slope / jnp.where(x_norm > 0, x_norm, 1)
    curved = shares > _RESOLVED * eps + valley_curvature
    singular, level, explained = jnp.stack(
        [
            ~soft | (abs(slopes) <= jnp.where(curved, rounding / 64, rounding)),
            resolved | (abs(slopes) <= rounding),
            ~is_empty | (vector == 0),
        ]
    ).all(axis=1)
    doubtful = ~singular & ~resolved[0] & ~(level & is_harmless)
    steps = jnp.where(jnp.where(singular, ~soft, resolved), slopes / curvatures, 0)
    saddle = _is_negative(curvatures[0] / jnp.maximum(curvatures[-1], -curvatures[0]), eps)
    saddle |= finished & jnp.any(is_empty[None, :] & (hessian != 0))
    complete = finished & explained & ~saddle & (~doubtful | ~jnp.any(soft[1:2]))
    solution = jnp.where(is_empty, 0, trees.matmul(modes, steps) / scales)
    unresolved = jnp.where(doubtful, modes[:, 0] / scales, 0)
    kind = soft[0], soft[0] & (singular | ~resolved[0])
    return Correction(unravel(solution), complete, saddle, vector, scaling, unresolved, *kind)


def _exceeds_radius(radius: Scalar, grad: Array) -> EarlyExit:
    """A test that one Hessian product proves the correction δ to be longer than `radius`.

    Since g·v = δ·Hv, |g·v|/‖Hv‖₁ bounds δ from below. Most far points then cost a single product.
    """

    def exceeds(v: Array, product: Array) -> Array:
        slope, length = jnp.stack([grad * v, abs(product)]).sum(axis=1)
        return (length > 0) & (abs(slope) > radius * length)

    return exceeds


def _null_slope(value: Scalar | None, x_norm: Array, eps: float) -> tuple[Array, Array]:
    """The scaled slope that rounding gives a direction in which the function is constant.

    Also whether such a slope is harmless, as over the length of x it changes the value little.
    If not, it may be that of a valley that only flattens out. Such a valley has soft directions
    of all degrees, while a symmetry leaves a gap.
    """
    summed = x_norm if value is None else jnp.sqrt(2 * jnp.abs(value)).astype(x_norm.dtype)
    return 2 * eps * summed, 2 * eps**0.5 * x_norm <= summed


def _is_negative(share: Array, eps: float) -> Array:
    """Whether a curvature, as a share of the largest, is negative beyond doubt.

    The margin is wide, since points beside a curved valley of minima have a little of it too.
    """
    return share < -4 * eps**0.5


class _State(NamedTuple):
    """In variables that give H a unit diagonal, and g a unit length."""

    solution: Array
    residual: Array
    direction: Array
    best: Array  # the solution with the least residual, stacked on that residual
    least: Array  # the norm of that residual
    curvature: Array  # the largest seen
    products: Array
    searches_left: Array  # products left in the search for a saddle, which follows the solve
    softened: Array  # the solve has gone along a soft direction, so H has no clear null space
    complete: Array
    saddle: Array
    going: Array


def conjugate_gradients(
    hvp: Callable[[Params], Params],
    grad: Params,
    x: Params,
    radius: Scalar,
    rtol: Scalar = 0,
    *,
    value: Scalar | None = None,
    refuse_saddle: bool = False,
) -> Correction:
    """Solve H·δ = grad, in variables whose units do not depend on those of x.

    Unlike `jax.scipy.sparse.linalg.cg`, it stops at curvature that is not positive and as
    soon as δ leaves `radius`. It also says whether it finished. Where H is singular, it has
    finished if what it cannot explain of the gradient is rounding.

    Args:
        hvp: v ↦ Hv.
        grad: like x.
        x: the point, which sizes the rounding error of the gradient.
        radius: negative to do nothing at all.
        rtol: by default the solve goes on until no soft direction can hide a large error.
        value: of the function, which sizes the rounding along a singular direction.
        refuse_saddle: a symmetric start can keep the gradient clear of every way down from a
            saddle, so go on from an arbitrary vector to look for one.
    """
    (vector, unravel), point, eps = trees.ravel_real(grad), trees.flat(x), trees.epsilon(grad)
    product_of = trees.on_flat(hvp, grad)
    scaling, going = equilibrate(
        product_of, point, jnp.asarray(radius >= 0), _exceeds_radius(radius, vector)
    )
    scales = scaling.divisors
    length, x_norm = trees.norm(vector / scales), trees.norm(point * scaling.scales)
    unit = jnp.where(length > 0, length, 1)
    # A direction of curvature ε could hide an error of 1% of x behind this residual.
    tolerance = jnp.maximum(rtol, jnp.clip(eps * x_norm / unit / 100, eps**0.75, 1e-2))
    null_slope, is_harmless = _null_slope(value, x_norm, eps)
    rounding = vector.size**0.5 * null_slope / unit
    budget, searches = 10 * vector.size + 20, min(vector.size, _SADDLE_PRODUCTS) * refuse_saddle

    def refine(last: _State) -> _State:
        searching, direction = last.searches_left > 0, last.direction
        product = product_of(direction / scales) / scales
        squares = [direction * product, direction**2, last.residual**2]
        form, squared, before = jnp.stack(squares).sum(axis=1)
        share = form / (last.curvature * squared)
        singular = ~(share > eps**_SOFT) & (is_harmless | ~last.softened) & (last.least <= rounding)
        moves = (share > _RESOLVED * eps) & (searching | ~singular)
        step = jnp.where(moves, before / form, 0)
        solution = last.solution + jnp.where(searching, 0, step) * direction
        residual = last.residual - jnp.where(moves, step * product, 0)
        lengths = jnp.stack([residual**2, (solution * unit / scales) ** 2]).sum(axis=1)
        after, extent = jnp.sqrt(lengths)

        better = ~searching & (after < last.least)
        best = jnp.where(better, jnp.stack([solution, residual]), last.best)
        solved = ~searching & (singular | (after <= tolerance))
        saddle = _is_negative(share, eps)
        solving = ~searching & ~solved & moves & (last.products < budget) & ~(extent > radius)
        searches_left = jnp.where(
            searching, jnp.where(moves, last.searches_left - 1, 0), jnp.where(solved, searches, 0)
        )
        direction = residual + after**2 / before * direction
        if refuse_saddle:
            arbitrary = jnp.where(scaling.scales > 0, pseudorandom(point, 0), 0)
            residual, direction = trees.where(solved, (arbitrary,) * 2, (residual, direction))
        return _State(
            *(solution, residual, direction, best, jnp.where(better, after, last.least)),
            *(jnp.fmax(last.curvature, form / squared), last.products + 1, searches_left),
            softened=last.softened | (share <= eps**_SOFT),
            complete=(solved | searching) & ~saddle,
            saddle=saddle,
            going=(solving | (searches_left > 0)) & ~saddle,
        )

    zero, start, no = jnp.zeros_like(vector), vector / scales / unit, jnp.asarray(False)
    vectors = zero, start, start, jnp.stack([zero, start])
    counts = jnp.int32(0), jnp.int32(0)
    first = _State(*vectors, length / unit, jnp.ones_like(unit), *counts, no, no, no, going)
    last = lax.while_loop(lambda last: last.going, refine, first)
    # A Jacobi step on the residual shows any entry whose share of the gradient is too small to see.
    best = last.best[0] + jnp.where(rtol > 0, 0, last.best[1])
    solution = jnp.where(last.complete, best, last.solution) * unit / scales
    return Correction(
        unravel(solution), last.complete, last.saddle, vector, scaling, None, *[last.softened] * 2
    )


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
