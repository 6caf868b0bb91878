"""What the function does around a point, which its derivatives there cannot tell.

Near probes measure rounding error. Far probes tell a plateau from a minimum. All vectors are flat.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxgd.scaling import Scaling, pseudorandom

# Near probes lie at x less these multiples of the correction, and then a few ulps from x.
_STRIDES, _JITTERS = (0, 16, 1, -1, 2, -2), 6
FOR_FADING, FOR_ROUNDING, FOR_SOFT_SLOPE = 2, len(_STRIDES), len(_STRIDES) + _JITTERS
"""How many near probes it takes to show each thing."""

# Far probes nudge entries by this share of their size, and then scale them by random powers of ten.
_NUDGE, _DECADES = 1e-2, 10
_TO_START, _ONWARD, _FIRST_NUDGE, _FIRST_DRAW = 0, 1, 2, 6
# Probes past the first few test convexity. Half of those move one entry, level or not.
_FEW_PROBES, _MANY_PROBES = 64, 256


class LocalModel(NamedTuple):
    """A point with its quadratic model.

    Attributes:
        value: with any penalty.
        grad: as far as a restriction leaves it.
        unresolved: see `Correction`.
        eps: the machine epsilon.
    """

    x: Array
    start: Array
    value: Array
    grad: Array
    correction: Array
    scaling: Scaling
    unresolved: Array
    eps: float

    @property
    def fall(self) -> Array:
        """By how much the model says that the value can still fall."""
        return abs(jnp.sum(self.grad * self.correction)) / 2

    @property
    def spread(self) -> Array:
        """How far each entry must move for its curvature to match the whole value."""
        return jnp.sqrt(2 * abs(self.value)) / self.scaling.divisors

    @property
    def travel(self) -> Array:
        """The longest way that any entry has come, in the unit of each."""
        own = abs(self.x - self.start)
        return jnp.maximum(own, jnp.max(own * self.scaling.scales) / self.scaling.divisors)

    @property
    def usual_grad(self) -> Array:
        """The size of the terms that sum to each entry of the gradient."""
        return self.scaling.terms + self.spread * self.scaling.scales * self.scaling.scales


class Smooth(NamedTuple):
    """The function without any restriction.

    Attributes:
        grad: at x.
        change: a point ↦ the value there less that at x, and the gradient there.
        hvp: a point and a vector ↦ their Hessian product.
    """

    grad: Array
    change: Callable[[Array], tuple[Array, Array]]
    hvp: Callable[[Array, Array], Array]


class Rounding(NamedTuple):
    """The largest error seen in each quantity.

    Attributes:
        slope: along the correction.
        soft_slope: along the unresolved direction.
        fades: no minimum lies along the correction, but a plateau or an inflection.
    """

    grad: Array
    slope: Array
    value: Array
    soft_slope: Array
    fades: Array


def usual_rounding(local: LocalModel) -> Rounding:
    """The rounding of a quadratic or a regression. Its terms are known, so it needs no probes."""
    grad, zero = local.eps * local.usual_grad, jnp.zeros_like(local.value)
    misfit = local.spread * local.scaling.scales**2
    terms = jnp.stack([grad * local.correction, local.eps * misfit * local.x])
    slope, value = abs(terms).sum(axis=1)
    return Rounding(grad, slope, value, zero, jnp.asarray(False))


def probe_near(function: Smooth, local: LocalModel, count: Array) -> Rounding:
    """Hold the function against its model. What its Hessian cannot explain is rounding."""
    x, direction = local.x, local.correction
    # The entries of the correction that do not lead may be second-order effects of those that do.
    lengths = abs(direction) * local.scaling.scales
    leads = lengths > local.eps**0.5 * lengths.max()
    strides = jnp.array(_STRIDES + (0,) * _JITTERS, x.dtype)

    def probe(last: tuple[Array, Array, Rounding]) -> tuple[Array, Array, Rounding]:
        done, first, found = last
        stride, jitters = strides[done], done >= FOR_ROUNDING
        point = x - jnp.where(
            jitters, 4 * local.eps * pseudorandom(x, done) * x, stride * direction
        )
        (rise, grad), product = function.change(point), function.hvp(point, direction)
        first = jnp.where(done == 0, product, first)

        hessian_change, grad_error = (
            stride * (product - first),
            grad - function.grad + stride * product,
        )
        terms = [
            direction * vector for vector in (hessian_change, grad_error, function.grad, product)
        ]
        slope_change, slope_error, slope, curvature, soft = jnp.stack(
            [*terms, local.unresolved * grad_error]
        ).sum(axis=1)
        steady = (abs(stride) <= 2) & (stride != 0) & (abs(slope_change) <= local.fall / 2)
        unmodelled = rise - stride * (stride * curvature / 2 - slope)

        def larger(old: Array, error: Array, explained: Array) -> Array:
            return jnp.fmax(old, jnp.where(steady, abs(error) - abs(explained), 0))

        faded = (abs(product) < abs(first) / 16) & (abs(grad) < abs(function.grad) / 16)
        # Past an inflection the curvature turns round, and the slope does not.
        own = leads & (abs(first) > local.scaling.scales**2 * abs(direction) / 2)
        faded |= own & (product / first < -4) & (abs(grad) > 16 * abs(function.grad))
        faded &= (jnp.sign(grad) * jnp.sign(function.grad) >= 0) & (local.grad != 0)
        found = Rounding(
            larger(found.grad, grad_error, hessian_change),
            larger(found.slope, slope_error, slope_change),
            larger(found.value, unmodelled, slope_change),
            jnp.fmax(found.soft_slope, jnp.where(jitters, abs(soft), 0)),
            found.fades | ((stride > 2) & jnp.any(faded)),
        )
        return done + 1, first, found

    zero = jnp.zeros_like(x)
    first = jnp.int32(0), zero, Rounding(zero, zero[0], zero[0], zero[0], jnp.asarray(False))
    return lax.while_loop(lambda last: last[0] < count, probe, first)[2]


class Surroundings(NamedTuple):
    """What far probes found of the entries in which the function is level.

    Attributes:
        has_flattened: at the start their slopes were far too steep for today's curvature,
            and what they still promise is nothing beside the fall since.
        goes_on: the value stays level when the entries that have grown are doubled.
        is_strict: a nudge either way meets a rising slope in each, as in x⁴.
        matters: the function depends on them somewhere.
        looks_convex: no probe contradicts convexity, or finds the value still falling.
    """

    has_flattened: Array
    goes_on: Array
    is_strict: Array
    matters: Array
    looks_convex: Array


def _far_point(x: Array, sizes: Array, seed: Array) -> Array:
    """x with entries scaled by random powers of ten.

    A third of them stay as they are. A peak that has underflowed shows again if only its width
    grows, but not if its centre moves away as well.
    """
    kind, power = pseudorandom(x, seed), pseudorandom(x, seed + _MANY_PROBES)
    factor = 10 ** (_DECADES * (2 * power - jnp.sign(power)))
    return jnp.where(abs(kind) < 2 / 3, x, jnp.where(kind < -5 / 6, -factor, factor) * sizes)


def probe_far(
    function: Smooth, local: LocalModel, level: Array, grown: Array, wanted: Array
) -> Surroundings:
    """Move the entries that are `level`, and double those that have `grown`."""
    x, sizes = local.x, jnp.where(local.x == 0, 1, local.x)
    rounding = local.eps**0.5 * abs(local.value)
    # Over ten decades a logarithm falls by far more than its slope gives over one size.
    left = jnp.sum(jnp.where(level, abs(function.grad * sizes), 0))
    within_reach = 4 * jnp.sum(abs(function.grad * sizes)) + 64 * local.eps * abs(local.value)
    modelled = abs(function.grad) + local.scaling.scales**2 * abs(x - local.start)

    def probe(last: tuple[Array, Surroundings]) -> tuple[Array, Surroundings]:
        done, found = last
        draws, nudges = done >= _FIRST_DRAW, (done >= _FIRST_NUDGE) & (done < _FIRST_DRAW)
        nudged = x + jnp.where(done % 2 == 0, _NUDGE, -_NUDGE) * pseudorandom(x, done // 2) * sizes
        alone = jnp.arange(x.size, dtype=done.dtype) == done // 2 % x.size
        chosen = jnp.where((done >= _FEW_PROBES) & (done % 2 == 0), alone, level)
        far = _far_point(
            x, jnp.where((done % 4 < 2) | (local.start == 0), sizes, local.start), done
        )
        point = jnp.where(chosen, jnp.where(draws, far, nudged), x)
        point = jnp.where(done == _ONWARD, jnp.where(grown, 2 * x, x), point)
        point = jnp.where(done == _TO_START, local.start, point)
        move, (rise, grad) = point - x, function.change(point)

        slopes = jnp.where(move[None, :] == 0, 0, jnp.stack([function.grad * move, grad * move]))
        here, there = slopes.sum(axis=1)
        # A convex function lies above its tangents, both at x and at the probe.
        gap = jnp.minimum(rise - here, there - rise) + local.eps**0.5 * abs(slopes).sum()
        seen = (done >= _FIRST_NUDGE) & (abs(rise) > rounding) & jnp.isfinite(rise)
        seen |= jnp.any(level & (grad != 0) & jnp.isfinite(grad))
        steep = jnp.any(level & (abs(grad) > 100 * modelled)) & (rise > 1e4 * left)
        rising = jnp.all(~level | (jnp.sign(grad) * move > 0))
        return done + 1, Surroundings(
            found.has_flattened | ((done == _TO_START) & steep),
            found.goes_on | ((done == _ONWARD) & jnp.any(grown) & (rise <= rounding)),
            found.is_strict & (~nudges | rising),
            found.matters | seen,
            found.looks_convex & ~(gap < -rounding) & ~(rise < -within_reach),
        )

    def going(last: tuple[Array, Surroundings]) -> Array:
        done, found = last
        in_doubt = found.matters & found.looks_convex & (found.has_flattened | ~found.is_strict)
        count = jnp.where(in_doubt, _MANY_PROBES, _FEW_PROBES)
        count = jnp.where(jnp.any(level), count, _FIRST_NUDGE)
        return wanted & jnp.any(level | grown) & (done < count)

    no = jnp.asarray(False)
    return lax.while_loop(going, probe, (jnp.int32(0), Surroundings(no, no, ~no, no, ~no)))[1]
