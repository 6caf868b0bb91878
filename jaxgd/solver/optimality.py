"""The default test: whether a point is as near a minimiser as its precision allows.

The Newton correction estimates the error in each entry. Every comparison is between quantities
that change alike with the unit of an unknown, so no choice of units loosens the test.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgd import trees
from jaxgd.krylov import Correction
from jaxgd.scaling import equilibrate
from jaxgd.solver import probes
from jaxgd.solver.probes import LocalModel, Rounding, Smooth
from jaxgd.solver.run import Iterate, Run
from jaxgd.status import Cause

_DOUBTFUL = 5e-3
"""An entry that rounding leaves in doubt by more than this share of its size is not converged."""
_NOISE_MARGIN = 4
# Beside a singular Hessian, an entry so many times its start may be, or is, bound for infinity.
_GROWN, _RUNAWAY = 10, 1e6


class Optimality(NamedTuple):
    """What the test found.

    Attributes:
        excess: about how many times too large the error is; infinite if that is unknown.
        value_noise: the rounding error of the value, as far as the probes showed it.
    """

    is_minimiser: Array
    excess: Array
    cause: Array
    value_noise: Array


def examine(run: Run, at: Iterate, due: Array, ending: Array, has_risen: Array) -> Optimality:
    """Test the iterate. It costs next to nothing unless `due`.

    Args:
        run: the problem and the method.
        at: with its evaluation.
        due: a boolean scalar.
        ending: the run can go no further, and is let off with fewer digits.
        has_risen: the value is above its start, so its rounding error is wanted.
    """
    eps, function, is_convex = trees.epsilon(at.x), _smooth(run, at), run.problem.is_convex
    # While the run can go on, a correction that is long beside all of x need not be finished.
    radius = trees.norm(eps ** (2 / 3) * abs(trees.flat(at.x)) + eps * abs(trees.flat(run.start)))
    found = run.correction(at, jnp.where(due, jnp.where(ending, jnp.inf, radius), -1))
    overshoot = jnp.where(ending, 0, jnp.linalg.norm(trees.flat(found.vector) / radius))
    due &= ~(overshoot > 1)
    local = _local_model(run, at, function, found, due)

    error, allowed = abs(local.correction), _allowed_error(local, ending)
    is_near = due & found.complete
    is_near &= ending | jnp.all(error <= jnp.maximum(allowed, _plausible_error(local)))
    has_failed = False if at.failed is None else at.failed
    vanishes = due & ending & ~jnp.asarray(found.saddle) & _value_vanishes(local, has_failed)
    if is_convex:
        rounding = probes.usual_rounding(local)
    else:
        wants_noise = has_risen | ~jnp.all(error <= allowed)
        count = jnp.where(wants_noise, probes.FOR_ROUNDING, probes.FOR_FADING)
        count = jnp.where(jnp.any(local.unresolved != 0), probes.FOR_SOFT_SLOPE, count)
        rounding = probes.probe_near(function, local, jnp.where(is_near | vanishes, count, 0))

    # A run that can go no further is let off with half the digits if the value cannot show more.
    unseen = ending & (local.fall <= eps * abs(local.value) + 2 * rounding.value)
    allowed = jnp.maximum(allowed, jnp.where(unseen, eps**0.5 * local.scaling.sizes(local.x), 0))
    accurate = found.complete & (error <= allowed)
    # A kink looks like rounding to the probes, but leaves a far larger gradient.
    stationary = jnp.all(accurate | (abs(local.grad) <= eps**0.4 * local.usual_grad))
    at_floor = is_near & stationary & _is_rounding(local, rounding, accurate)
    settled = jnp.all(accurate | (at_floor & (error <= _plausible_error(local))))
    settled &= abs(jnp.sum(local.grad * local.unresolved)) <= 2 * rounding.soft_slope
    is_minimiser, is_flat = (is_near & settled) | vanishes, jnp.asarray(False)
    if not is_convex:
        wanted = is_minimiser | (due & ending)
        plateau, at_infimum = _level_ground(function, local, found, accurate, wanted)
        at_infimum &= wanted & has_failed
        is_minimiser = (is_minimiser & ~plateau & ~rounding.fades) | at_infimum
        is_flat = plateau | (rounding.fades & stationary)

    # At a saddle at zero, no size of x is left to hold the gradient against.
    is_level = jnp.all(abs(local.grad) <= eps**0.5 * local.travel * local.scaling.scales**2)
    causes = {
        Cause.FLAT: is_flat,
        Cause.SADDLE: found.saddle & (stationary | is_level),
        Cause.ROUNDING: at_floor | (stationary & ~found.complete),
    }
    cause = jnp.select(list(causes.values()), [*map(np.int32, causes)], np.int32(0))
    excess = jnp.where(overshoot > 1, overshoot, jnp.max(jnp.where(accurate, 0, error / allowed)))
    excess = jnp.where(found.complete, excess, jnp.inf)
    return Optimality(is_minimiser, excess, jnp.where(due, cause, 0), rounding.value)


def _smooth(run: Run, at: Iterate) -> Smooth:
    problem, unravel, dtype = run.whole(at), trees.ravel_real(at.x)[1], trees.real_dtype(at.x)

    def change(point: Array) -> tuple[Array, Array]:
        there = problem.evaluate(unravel(point))
        return (there.value - jnp.asarray(at.value)).astype(dtype), trees.flat(there.grad)

    def hvp(point: Array, v: Array) -> Array:
        return trees.flat(problem.hvp(unravel(point), unravel(v)))

    return Smooth(trees.flat(at.grad), change, hvp)


def _local_model(
    run: Run, at: Iterate, function: Smooth, found: Correction, due: Array
) -> LocalModel:
    """In the user's own unknowns, which are not those of a run in an eigenbasis."""
    x, rotation, scaling = trees.flat(at.x), run.problem.rotation, found.scaling
    grad = function.grad if found.grad is None else found.grad
    vectors = [x, trees.flat(run.start), grad, trees.flat(found.vector)]
    if rotation is not None:
        vectors, scaling = [trees.matmul(rotation, vector) for vector in vectors], None

    def hvp(v: Array) -> Array:
        if rotation is None:
            return function.hvp(x, v)
        return trees.matmul(rotation, function.hvp(x, trees.matmul(v, rotation)))

    return LocalModel(
        **dict(zip(("x", "start", "grad", "correction"), vectors, strict=True)),
        value=run.value(at).astype(x.dtype),
        scaling=scaling or equilibrate(hvp, vectors[0], due)[0],
        unresolved=jnp.zeros_like(x) if found.unresolved is None else found.unresolved,
        eps=trees.epsilon(at.x),
    )


def _allowed_error(local: LocalModel, ending: Array) -> Array:
    """For each entry. Its size alone will not do, since that may be all offset."""
    x, eps, travel, sizes = local.x, local.eps, local.travel, local.scaling.sizes(local.x)
    aim = jnp.maximum(eps ** (2 / 3) * abs(x), eps**0.8 * sizes)
    aim = jnp.minimum(aim, jnp.where(travel > 0, eps**0.5 * travel, jnp.inf))
    by_value = jnp.where(local.fall <= eps * abs(local.value), aim, 0)
    # A value that tends to zero can always fall further, so there the entries need more digits.
    by_digits = jnp.where(ending, eps**0.6, eps**0.8) * jnp.minimum(sizes, travel)
    # A solution at zero has no digits, so the start gives the scale. From far enough away every
    # solution looks like zero, so that scale is at most 1.
    at_zero = abs(x - local.correction) <= eps**0.5 * sizes
    # At a degenerate minimum, such as that of x⁴, the correction falls short of zero.
    near_zero = jnp.where(ending, eps**1.2, eps**1.5) * jnp.minimum(abs(x - local.start), 1)
    near_zero = jnp.where(abs(local.correction) > abs(x) / 20, near_zero, 0)
    by_start = jnp.where(at_zero, eps * jnp.minimum(travel, 1), near_zero)
    return functools.reduce(jnp.maximum, [by_value, by_digits, by_start, eps * abs(x)])


def _plausible_error(local: LocalModel) -> Array:
    """The most that each entry may be off if its gradient is all rounding."""
    own = jnp.maximum(_DOUBTFUL * abs(local.x), local.eps ** (2 / 3) * local.spread)
    return jnp.maximum(own, local.eps**0.5 * local.scaling.sizes(local.x))


def _is_rounding(local: LocalModel, rounding: Rounding, accurate: Array) -> Array:
    """Whether the gradient is no more than the rounding of x and of the function explain."""
    eps, scaling = local.eps, local.scaling
    noisy = abs(local.grad) <= _NOISE_MARGIN * rounding.grad + eps * scaling.terms
    slope_noise = _NOISE_MARGIN * rounding.slope + jnp.sum((eps * local.x * scaling.scales) ** 2)
    return jnp.all(accurate | noisy) & (2 * local.fall <= slope_noise)


def _value_vanishes(local: LocalModel, has_failed: Array | bool) -> Array:
    """Whether value and gradient are those of a sum of squares that is zero but for rounding."""
    scales = local.scaling.scales
    # Rounding may reach an entry that the Hessian does not couple. A failed search vouches for it.
    others = jnp.where(has_failed, jnp.max(abs(local.x) * scales) / local.scaling.divisors, 0)
    sizes = jnp.minimum(local.travel, jnp.maximum(others, 1))
    sizes = jnp.maximum(local.scaling.sizes(local.x), sizes)
    small = (local.spread <= 4 * local.eps * sizes) | (scales == 0)
    return jnp.all(small & (abs(local.grad) <= 2 * scales * local.spread * scales))


def _level_ground(
    function: Smooth, local: LocalModel, found: Correction, accurate: Array, wanted: Array
) -> tuple[Array, Array]:
    """Whether x is on a plateau, and whether it is where a convex function has levelled out.

    A convex function has nothing lower beyond level ground, so there the value is its least.
    """
    x, eps, travel = local.x, local.eps, abs(local.x - local.start)
    underflow = float(jnp.finfo(x.dtype).tiny / jnp.finfo(x.dtype).eps)
    empty = (local.scaling.scales < underflow**0.5) & (abs(function.grad) < underflow)
    stationary = accurate | (abs(local.grad) <= eps ** (2 / 3) * local.usual_grad)
    sizes = jnp.maximum(abs(x), abs(local.start))
    # Over its whole size, such an entry changes the value by next to nothing.
    effect = sizes * (abs(function.grad) + local.scaling.scales**2 * sizes)
    idle = ~accurate & (sizes > 0) & (effect <= eps**0.5 * abs(local.value))
    grown = (abs(x) > _GROWN * abs(local.start)) & (local.start != 0) & found.is_singular
    rests = jnp.all(stationary | idle | empty)
    far = probes.probe_far(function, local, empty | idle, grown, wanted)

    # Where a slope has underflowed, nothing is left to show that the value cannot fall.
    has_vanished = far.looks_convex & (local.value == 0) & jnp.any(travel > 0)
    is_bounded = far.is_strict | has_vanished
    is_convex = far.looks_convex & ~jnp.all(empty | idle)
    runs_away = far.goes_on | jnp.any(grown & (abs(x) > _RUNAWAY * abs(local.start)))
    plateau = runs_away | (jnp.any(empty) & (far.matters | jnp.all(empty)) & ~is_bounded)
    plateau |= jnp.any(idle) & rests & (~far.looks_convex | far.has_flattened) & ~far.is_strict
    left = jnp.sum(jnp.where(idle, abs(local.grad) * sizes, 0))
    at_infimum = jnp.any(idle) & rests & far.has_flattened & is_convex & ~runs_away
    return plateau, at_infimum & (left <= eps**0.5 * abs(local.value))
