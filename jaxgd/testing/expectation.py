"""What a correct run on a quadratic must have measured, and by how much it may be off."""

from functools import partial
from typing import Any, NamedTuple

from jaxgd.methods.base import Recurrence
from jaxgd.problems.base import Modes
from jaxgd.testing.paths import ExactPath, Frame, Rounding, Scaled, length, step_norm
from jaxgd.theory.measurement import WINDOW, early_sum
from jaxgd.theory.roots import Roots, namespace, roots
from jaxgd.theory.trajectory import next_state

SCHEDULE_EPSILON = 2**-22
"""The error of a schedule's values. optax works them out in float32, even for a run in float64."""
_SAFETY = 3.5  # on the error of a rate, which is worked out to first order


class Bounded(NamedTuple):
    """A predicted value, and how far from it a correct run may be; infinitely, if unknown."""

    value: Any
    slack: Any


UNKNOWN = Bounded(float("nan"), float("inf"))


class Expectation(NamedTuple):
    """What theory says of each run. The first four are readings that the run recorded too.

    Attributes:
        rate: the asymptotic one, with what rounding the hyperparameters does to it.
        rate_error: how far from that a measurement at `rate_step` may be.
        is_wave: the slowest mode oscillates.
        is_telling: the last step moved the gradient by far more than rounding could.
        distance: a lower bound on that from the end to the minimiser, relative to x.
        is_quadratic: the path has a closed form. Only then is the rest known.
        last_step: its length over what rounding may add to it.
        mode_error: that of the eigendecomposition, and the most that it may be.
        least_rate: the least that rounding the hyperparameters can make of the rate.
        step_ratio: that of the lengths of two steps at `rate_step`. It is NaN under momentum,
            and otherwise a lower bound on the rate.
        period: how many steps each of the five that the rate is measured from stands for.
    """

    initial_grad_norm: Bounded
    early_step_norm: Bounded
    late_step_norm: Bounded
    grad_norm: Bounded
    rate: Bounded
    rate_error: Any
    is_wave: Any = False
    is_telling: Any = False
    distance: Any = 0.0
    is_quadratic: Any = False
    last_step: Any = 0.0
    mode_error: Bounded = UNKNOWN
    least_rate: Any = float("nan")
    step_ratio: Any = float("nan")
    period: Any = 1.0


NO_THEORY = Expectation(UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN, float("inf"))


def nudged_factors(each: Roots, pull: Any, epsilon: Any) -> Any:
    """The most that rounding the hyperparameters can make of each mode's factor."""
    xp, nudge = namespace(each), 16 * epsilon * (1 + abs(pull))
    return each.larger + nudge / (xp.sqrt(abs(each.discriminant)) + xp.sqrt(nudge))


def in_units(modes: Modes, unit: Any, value: Any, slack: Any) -> Bounded:
    """A norm in the run's own units. It also has the rounding of its own sum."""
    summing = (8 + len(modes.eigenvalues) ** 0.5) * modes.epsilon
    return Bounded(unit * value, unit * (slack + summing * value))


def decomposition_error(modes: Modes) -> Bounded:
    """A GPU decomposes by Jacobi rotations, which lose about two epsilons for each unknown."""
    rotations = modes.coupled * len(modes.eigenvalues)
    return Bounded(modes.error, 50 * (20 + rotations) * modes.epsilon)


def per_step(error: Any, rate: Any, period: int) -> Any:
    """The most that an error in the factor of a whole period can do to the rate."""
    least = rate**period - error
    return namespace(least).where(least > 0, rate - abs(least) ** (1 / period), float("inf"))


def _in_x(frame: Frame, window: list[Any]) -> list[Any]:
    """Each mode's part of the steps, by its length in x."""
    lengths = 1 if frame.to_x is None else namespace(frame).sqrt((frame.to_x**2).sum(axis=0))
    return [lengths * step for step in window]


def window_error(
    frame: Frame, each: Roots, is_slowest: Any, window: list[Any], noise: Any
) -> tuple[Any, Any]:
    """How far these steps may mislead about the slowest mode, and whether that is a wave.

    No estimator is asked. A mode misleads by its share of the steps, times the distance of its
    recurrence from the slowest one's.
    """
    xp = namespace(each, window)
    s, p, discriminant, rate = (
        xp.where(is_slowest, part, -xp.inf).max(axis=0)
        for part in (abs(each.s), each.p, each.discriminant, each.larger)
    )
    first, second, third = _in_x(frame, window[:3])
    energy, is_wave = first**2 + second**2 + third**2, (discriminant <= 0) & (p > 0)
    total, other_p, is_real = energy.sum(axis=0), abs(each.p - p[None]), each.discriminant > 0
    noise, q = noise / xp.sqrt(total / 3), second**2 - first * third
    # Whichever modes hold Q = d₊² − d·d₊₊ decide the p that the steps show.
    shown_p = (q * each.p).sum(axis=0) / q.sum(axis=0)
    width = xp.fmin(
        xp.sqrt(abs(discriminant)), xp.where(is_wave, xp.inf, abs(rate - shown_p / rate))
    )

    def of_root(error: Any) -> Any:
        """Near a double root, an error in s or p has a square root's effect."""
        return error * rate / (width + xp.sqrt(error) + 1e-150)

    distances = abs(abs(each.s) - s[None]) + other_p
    crossed = frame.skew * xp.sqrt((energy * distances**2).sum(axis=0) / total)
    # Beside a real root, the errors that a close neighbour makes in s and in p mostly cancel.
    neighbours = abs(rate[None] - abs(each.s) + each.p / rate[None])
    distances = xp.where(is_wave[None], distances * is_real.astype(float), distances)
    distances = xp.where(~is_wave[None] & is_real & (each.p * p[None] > 0), neighbours, distances)
    others = (energy * distances).sum(axis=0) / total + crossed
    # A real root needs its partner to have died away, and a wave needs the others to share its p.
    partners = xp.where(is_real, abs(second) - each.larger * abs(first), 0)
    partners = xp.where(each.larger > (rate - abs(1 - rate))[None], partners, 0)
    of_partners = noise + length(partners) / xp.sqrt(total / 3)
    of_p = ((abs(q) * other_p).sum(axis=0) + noise * total) / abs(q.sum(axis=0)) / rate
    return _SAFETY * (of_root(others + noise) + xp.where(is_wave, of_p, of_partners)), is_wave


def expect(problems: Scaled, recurrence: Recurrence, steps: Any, rate_step: Any) -> Expectation:
    """The `Expectation` for runs that ended at `steps`, and were measured at `rate_step`."""
    modes, frame = problems
    xp, (gain, momentum, lag, chebyshev) = namespace(modes, recurrence), recurrence
    unit = frame.curvature_unit
    path = ExactPath(modes, Recurrence(gain * unit, momentum, lag * unit, chebyshev))
    each, present = roots(path.by_mode, modes.eigenvalues), modes.gradient != 0
    rounding = Rounding(path, each, xp.maximum(steps, rate_step + WINDOW))

    early = step_norm(
        frame, [early_sum(path.steps_from(path.state(), xp.ones_like(steps), WINDOW))]
    )
    window = path.steps_from(path.state(rate_step + 1), rate_step + 1, WINDOW)
    late_slack = rounding.of_steps(window, rate_step + WINDOW)

    state = path.state(steps)
    gradient, following = (
        modes.gradient * path.weight(steps) * part[0]
        for part in (state, next_state(path.by_mode, path.eigenvalues, *state))
    )
    grad_norm = partial(length, basis=frame.to_gradient)
    start, end = grad_norm(modes.gradient), grad_norm(gradient)
    end_slack = rounding.of_gradients(gradient, following, steps)
    last_step = path.steps_from(state, steps, 1)[0]
    last_change = grad_norm(last_step * modes.eigenvalues)
    surely_left = xp.maximum(abs(gradient) - end_slack[None], 0) / path.eigenvalues

    factors = xp.where(present, each.larger, 0)
    nudged = nudged_factors(each, path.by_mode.gain * modes.eigenvalues, rounding.epsilon[None])
    # The roots multiply to p, so the larger is never under its square root.
    lowered = xp.maximum(2 * factors - nudged, xp.sqrt(abs(each.p)) - 16 * rounding.epsilon[None])
    rate = factors.max(axis=0)
    noise = rounding.of_a_step(rate_step)[0] * xp.sqrt(rounding.in_step)
    noise += rounding.epsilon * step_norm(frame, window)
    error, is_wave = window_error(frame, each, present & (factors >= rate[None]), window, noise)
    unsettled_weights = _SAFETY * rate * abs(momentum) ** rate_step.astype(float)
    error += xp.where(chebyshev == 1, unsettled_weights, 0)

    scaled, in_x = partial(in_units, modes), _in_x(frame, window[:2])
    return Expectation(
        scaled(frame.gradient_unit, start, rounding.of_first_gradient(start)),
        scaled(frame.x_unit, early, rounding.of_early_steps(early)),
        scaled(frame.x_unit, step_norm(frame, window), late_slack),
        scaled(frame.gradient_unit, end, xp.where(steps > 0, end_slack, xp.inf)),
        Bounded(rate, xp.where(present, nudged, 0).max(axis=0) - rate),
        error,
        is_wave,
        is_telling=(steps > 0) & ~(100 * end_slack >= xp.maximum(end, last_change)),
        is_quadratic=True,
        distance=xp.where(steps > 0, length(surely_left) / rounding.x_norm, 0),
        last_step=length(last_step) / late_slack,
        mode_error=decomposition_error(modes),
        step_ratio=xp.where(momentum == 0, length(in_x[1]) / length(in_x[0]), xp.nan),
        least_rate=xp.where(present, lowered, 0).max(axis=0),
    )
