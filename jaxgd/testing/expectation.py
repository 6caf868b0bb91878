"""What a correct run must have measured, and by how much rounding may excuse it."""

from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd import trees
from jaxgd.methods.base import Recurrence
from jaxgd.problems.base import Modes
from jaxgd.theory.measurement import WINDOW, Fit, fit_rate
from jaxgd.theory.rates import roots
from jaxgd.theory.trajectory import errors_after, next_state, state_after, weight_at

_SAFETY = 4
SETTLED = 0.1  # the most that a settled measurement may be off by, as a share of |1 − ρ|


class Facts(NamedTuple):
    """What theory is told of a run."""

    modes: Modes
    recurrence: Recurrence
    steps: Any
    rate_step: Any
    shapes: Any  # under a preconditioner the modes are not orthogonal: their directions, as columns


class Expectation(NamedTuple):
    grad_norm: Any
    grad_norm_slack: Any  # infinite if rounding leaves nothing to check
    overflows: Any  # if so, `grad_norm` is only a lower bound
    rate: Any
    rate_rounding: Any  # how far rounding the hyperparameters moves the rate
    rate_slack: Any  # how far off the measured rate may be; infinite if it has not settled


def _geometric_sum(ratio: Array, terms: Array) -> Array:
    log, terms = jnp.log(jnp.maximum(ratio, 1e-300)), terms.astype(ratio.dtype)
    return jnp.where(log == 0, terms, jnp.expm1(terms * log) / jnp.expm1(log))


class _Rounding(NamedTuple):
    per_step: Array  # the norm of the error that one step makes in x
    gathered: Array  # per mode, the sum of its responses to a unit error at every step
    swing: Array  # per mode, how far a response may exceed its factor to the power k


def _rounding(modes: Modes, recurrence: Recurrence, steps: Array) -> _Rounding:
    _, p, discriminant, larger = roots(recurrence, modes.eigenvalues)
    larger = jnp.maximum(larger, 1e-150)
    smaller = abs(p) / larger
    swing = _geometric_sum(smaller / larger, steps + 1)
    swing = jnp.clip(2 * larger / jnp.sqrt(abs(discriminant)), 1, swing)
    gathered = _geometric_sum(larger, steps) * jnp.minimum(
        swing, _geometric_sum(smaller, steps + 1)
    )
    gathered = jnp.where(modes.coupled | (modes.gradient != 0), gathered, 0)
    gain = abs(recurrence.gain) + abs(recurrence.lag)
    reach = jnp.minimum(1 / abs(modes.eigenvalues), gain * gathered)
    x_norm = modes.start_norm + trees.norm(modes.gradient * reach)
    per_step = x_norm + gain * (trees.max_abs(modes.eigenvalues) * x_norm + modes.data_norm)
    return _Rounding(modes.epsilon * per_step, gathered, swing)


def _scaled(start: Array, factor: Array) -> Array:
    return jnp.where(start == 0, 0, start * factor)


def _gradient_norm(run: Facts) -> tuple[Array, ...]:
    modes, recurrence, steps, _, shapes = run
    weighted = modes.gradient * weight_at(recurrence, steps)
    error, change = (
        _scaled(weighted, v) for v in state_after(recurrence, modes.eigenvalues, steps)
    )
    norm, start = trees.norm(error), trees.norm(modes.gradient)
    L = trees.max_abs(modes.eigenvalues)
    per_step, gathered, swing = _rounding(modes, recurrence, steps)
    # Errors the size of the solution's, which pile up; errors in proportion to the run's own
    # distance from it; and those of the last gradient.
    piled_up = per_step * trees.max_abs(modes.eigenvalues * gathered)
    envelope = trees.norm(swing * (abs(error) + swing * abs(change)))
    each_step = modes.epsilon * (1 + abs(recurrence.gain) * L)
    proportional = each_step * (steps + 1).astype(float) * envelope
    slack = _SAFETY * (piled_up + proportional + per_step * L + modes.epsilon * modes.data_norm)
    if shapes is not None:
        to_gradient = jnp.linalg.inv(shapes).T
        norm, start = trees.norm(to_gradient @ error), trees.norm(to_gradient @ modes.gradient)
        slack *= trees.norm(to_gradient)
    ceiling = jnp.minimum(1e12 * start, jnp.where(modes.epsilon > 1e-10, 1e35, 1e300))
    overflows = ~(norm < ceiling)
    telling = (steps > 0) & (start > 0) & (overflows | (slack < jnp.maximum(norm, start) / 2))
    slack = jnp.where(overflows, ceiling / 2, slack)
    return jnp.where(overflows, ceiling, norm), jnp.where(telling, slack, jnp.inf), overflows


def _window(modes: Modes, recurrence: Recurrence, first: Array) -> Array:
    """The exact steps from which the rate was measured."""
    eigenvalues = jnp.where(modes.eigenvalues == 0, 1e-100, modes.eigenvalues)

    def take(state: tuple[Array, Array], steps: Array) -> tuple[tuple[Array, Array], Array]:
        (error, change), now, before = (
            state,
            weight_at(recurrence, steps),
            weight_at(recurrence, steps - 1),
        )
        step = (before * change + (now - before) * error) / eigenvalues
        return next_state(recurrence, eigenvalues, *state), _scaled(modes.gradient, step)

    return lax.scan(
        take, state_after(recurrence, eigenvalues, first + 1), first + 1 + jnp.arange(WINDOW)
    )[1]


def _rate_slack(run: Facts, rate: Array) -> Array:
    """Fit the exact steps, bare and disturbed by rounding, and see how far that is from `rate`."""
    modes, recurrence, _, first, shapes = run
    window = _window(modes, recurrence, first)
    per_step, gathered, _ = _rounding(modes, recurrence, first + WINDOW)
    if shapes is not None:
        window, per_step = window @ shapes.T, per_step * trees.norm(shapes)
        gathered = jnp.full_like(gathered, gathered.max())
    size, dim = trees.norm(window[0]), window.shape[1]
    noise = per_step + modes.epsilon * size
    typical = noise / 2 * jnp.sqrt((1 + abs(recurrence.gain * modes.eigenvalues) * gathered) / dim)

    def disturbed_fit(shake: Any, sign: Any) -> Fit:
        def total(terms: Array) -> Array:
            jitter = np.random.default_rng(len(terms)).uniform(-2, 2, len(terms))
            return terms.sum(axis=-1) * (1 + sign * jitter * modes.epsilon)

        return fit_rate(window + sign * shake * typical[None, :], total)

    # In opposite pairs, since an error may matter in one direction only.
    shakes = np.random.default_rng(0).uniform(-1.7, 1.7, (2, *window.shape))[[0, 0, 0, 1, 1]]
    fits = jax.vmap(disturbed_fit)(shakes, np.array([0.0, 1, -1, 1, -1]))

    # The run may have believed any estimate that is near enough to being the best. It judged
    # by the rounding of x, whose norm is known here only within bounds.
    exact = jax.tree.map(itemgetter(0), fits)
    left = errors_after(recurrence, modes.eigenvalues, modes.gradient, first)
    travelled = trees.norm(_scaled(modes.gradient - left, 1 / modes.eigenvalues))
    least = modes.epsilon * jnp.nan_to_num(abs(travelled - modes.start_norm), posinf=0) / 2
    least = least if shapes is None else jnp.zeros_like(least)
    levels = (least, modes.epsilon / 2), (noise, 2 * modes.epsilon)
    choices = [exact.best(level, leeway, eps) for level, eps in levels for leeway in (0.5, 2)]
    choices += list(jax.vmap(lambda fit: fit.best(noise, eps=modes.epsilon))(fits))
    return settled_slack(fits, jnp.stack(choices), rate, window, noise, modes.epsilon)


def settled_slack(
    fits: Fit, choices: Array, rate: Array, window: Array, noise: Array, epsilon: Any
) -> Array:
    """How far from `rate` a measurement may be, if any of `fits` may have been made and any
    estimate in `choices` believed. Infinite if that is too far to call it settled."""
    size = trees.norm(window[0])
    errors = abs(jnp.stack(fits.estimates) - rate).max(axis=1)
    slack = _SAFETY * (errors[choices].max() + noise / size)
    widest = 1e140 if window.dtype == np.float64 else 1e16  # leaves room for squares
    limit = jnp.where(epsilon > 1e-10, 1e16, widest)
    usable = (size > 100 * noise) & (trees.max_abs(window) < limit) & (size > 1e5 / limit)
    return jnp.where(usable & (slack < jnp.maximum(SETTLED * abs(1 - rate), 1e-12)), slack, jnp.inf)


def nudged_factors(recurrence: Recurrence, eigenvalues: Array, epsilon: Any) -> tuple[Array, Array]:
    """Each mode's factor, and the most that rounding the hyperparameters can make of it."""
    _, _, discriminant, factors = roots(recurrence, eigenvalues)
    nudge = 16 * epsilon * (1 + abs(recurrence.gain * eigenvalues))
    return factors, factors + nudge / (jnp.sqrt(abs(discriminant)) + jnp.sqrt(nudge))


def _expect(run: Facts) -> Expectation:
    modes, recurrence = run[:2]
    factors, nudged = nudged_factors(recurrence, modes.eigenvalues, modes.epsilon)
    present = modes.gradient != 0
    rate = jnp.max(jnp.where(present, factors, 0))
    rounding = jnp.max(jnp.where(present, nudged, 0)) - rate
    # Rounding may seed an absent mode that then outgrows the rest.
    overtaken = modes.coupled & (jnp.max(factors) > jnp.maximum(rate, 1))
    slack = jnp.where(overtaken, jnp.inf, _rate_slack(run, rate))
    norm, norm_slack, overflows = _gradient_norm(run)
    return Expectation(norm, norm_slack, overflows, rate, rounding, slack)


expect = jax.jit(jax.vmap(_expect))
"""An `Expectation` for each run, from its `Facts`."""
