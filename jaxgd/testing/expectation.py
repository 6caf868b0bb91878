"""What a correct run on a quadratic must have measured, and by how much rounding may excuse it.

It is all float64, in NumPy or traced, with the modes along the first axis and runs along the last.
"""

from typing import Any, NamedTuple

from jaxgd.methods.base import Recurrence
from jaxgd.theory.measurement import WINDOW, early_sum
from jaxgd.theory.rates import Roots, namespace, roots
from jaxgd.theory.trajectory import first_state, next_state, state_after, weight_at

_SAFETY = 2  # on bounds that are for the worst case already
_RATE_SAFETY = 3.5


class Bounded(NamedTuple):
    """A predicted value, and how far from it a correct run may be; infinitely, if unknown."""

    value: Any
    slack: Any


class Expectation(NamedTuple):
    """What theory says of each run. The first four are readings that the run recorded too.

    Attributes:
        rate: the asymptotic one, with what rounding the hyperparameters does to it.
        rate_error: how far from that a measurement at `rate_step` may be.
        is_wave: the slowest mode oscillates.
        is_telling: the last step moved the gradient by far more than rounding could.
        is_quadratic: the path has a closed form. Only then is the rest known.
        distance: from the end to the minimiser, relative to x, less what rounding may add.
        last_step: its length over what rounding may add to it.
        mode_error: that of the eigendecomposition, in epsilons.
    """

    initial_grad_norm: Bounded
    early_step_norm: Bounded
    late_step_norm: Bounded
    grad_norm: Bounded
    rate: Bounded
    rate_error: Any
    is_wave: Any = False
    is_telling: Any = False
    is_quadratic: Any = False
    distance: Any = 0.0
    last_step: Any = 0.0
    mode_error: Any = 0.0


UNKNOWN = Bounded(float("nan"), float("inf"))
NO_THEORY = Expectation(UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN, float("inf"))


class ScaledModes(NamedTuple):
    """`Modes` in units that make the largest eigenvalue and gradient 1, so that squares fit.

    Attributes:
        skew: the largest cosine between the directions of two modes.
        to_x: under a preconditioner the modes are not orthogonal, and these are their directions
            as columns. Otherwise None.
        to_gradient: likewise for gradients. Both have a norm of 1.
    """

    eigenvalues: Any
    gradient: Any
    start_norm: Any
    data_norm: Any
    epsilon: Any
    coupled: Any
    error: Any
    curvature_unit: Any
    gradient_unit: Any
    x_unit: Any
    skew: Any
    to_x: Any = None
    to_gradient: Any = None


def _total(terms: Any) -> Any:
    return terms.sum(axis=0)


def _squared_length(vectors: Any, basis: Any = None) -> Any:
    if basis is not None:
        vectors = (basis * vectors[None]).sum(axis=1)
    return _total(vectors * vectors)


class _Path:
    """The exact path of each run, mode by mode."""

    def __init__(self, modes: ScaledModes, recurrence: Recurrence) -> None:
        self.xp, self.modes, self.recurrence = namespace(modes, recurrence), modes, recurrence
        self.by_mode = Recurrence(*(column[None] for column in recurrence))
        self.eigenvalues = self.xp.where(modes.eigenvalues == 0, 1e-100, modes.eigenvalues)
        self.start_error = modes.gradient / self.eigenvalues

    def state(self, steps: Any) -> tuple[Any, Any]:
        """That after `steps` ≥ 1. An absent mode stays absent, however unstable."""
        return self.present(state_after(self.by_mode, self.eigenvalues, steps[None]))

    def present(self, state: tuple[Any, Any]) -> tuple[Any, Any]:
        error, change = (self.xp.where(self.modes.gradient == 0, 0, part) for part in state)
        return error, change

    def weight(self, steps: Any) -> Any:
        return weight_at(self.by_mode, steps[None])

    def steps_from(self, state: tuple[Any, Any], last: Any, count: int) -> list[Any]:
        """The step that led to `state`, which is step number `last`, and those after it."""
        steps, before = [], self.weight(last - 1)
        for ahead in range(count):
            now = self.weight(last + ahead)
            steps.append(self.start_error * (before * state[1] + (now - before) * state[0]))
            state, before = next_state(self.by_mode, self.eigenvalues, *state), now
        return steps

    def step_norm(self, steps: list[Any]) -> Any:
        if self.modes.to_x is None:
            return self.xp.sqrt(_total(sum(step * step for step in steps)) / len(steps))
        return self.xp.sqrt(sum(_squared_length(s, self.modes.to_x) for s in steps) / len(steps))

    def grad_norm(self, gradient: Any) -> Any:
        return self.xp.sqrt(_squared_length(gradient, self.modes.to_gradient))


class _Rounding:
    """Bounds on what rounding does to a path of so many steps.

    Each step errs by some epsilons of x and of the gradient, in whatever order its operations are
    done and whether or not they are fused. Every mode answers such an error as it does its start.
    """

    def __init__(self, path: _Path, each: Roots, steps: Any) -> None:
        xp, modes, (gain, _, lag, chebyshev) = path.xp, path.modes, path.recurrence
        self.xp, self.half_trace, self.count = xp, each.s / 2, steps.astype(float) + 1
        count, larger = self.count[None], xp.maximum(each.larger, 1e-150)
        reached = (modes.coupled[None] > 0) | (modes.gradient != 0)

        def summed(root: Any) -> Any:
            """A bound on Σ rootʲ, short of any growth."""
            return 1 / xp.maximum(abs(1 - root), 1 / count)

        # The swing is how far a mode's answer may exceed its factor to the power k.
        width = xp.sqrt(abs(each.discriminant))
        self.swing = xp.clip(2 * larger / xp.maximum(width, 1e-150), 1, count)
        of_smaller = summed(abs(each.p) / larger)
        in_x = xp.where(reached, summed(larger) * xp.minimum(self.swing, of_smaller), 0)
        from_one = xp.where(each.discriminant > 0, abs(1 - xp.sign(each.s) * larger), 0)
        from_one = xp.maximum(from_one, xp.where(each.discriminant > 0, 0, 1 - larger + width))
        self.in_gradient = (abs(modes.eigenvalues) * in_x).max(axis=0)
        self.in_step = xp.where(reached, of_smaller + abs(from_one) * in_x, 0).max(axis=0)
        self.slowest = xp.where(reached, larger, 0).max(axis=0)
        self.widest, self.modes = self.swing.max(axis=0), modes

        # An error in the eigendecomposition acts as rounding does.
        self.epsilon = modes.epsilon + xp.where(modes.coupled > 0, modes.error, 0)
        self.pull = abs(gain) + abs(lag)
        travel = xp.minimum(abs(path.start_error), self.pull[None] * in_x * abs(modes.gradient))
        self.x_norm = modes.start_norm + xp.sqrt(_squared_length(travel))
        # Chebyshev's steps are predicted as differences of errors, which cancel in float64.
        cancelled = 1e-15 * xp.sqrt(_squared_length(path.start_error))
        self.of_prediction = xp.where(chebyshev == 1, cancelled, 0)

    def of_a_step(self, steps: Any) -> tuple[Any, Any]:
        """The errors that one step makes in x and in the gradient, as they are so many later.

        That of the eigendecomposition is made once, and fades with the modes.
        """
        xp, modes, count = self.xp, self.modes, steps.astype(float)
        decay = self.slowest**count
        fading = xp.minimum((count + 1) * self.widest * decay, 1)
        epsilon = (modes.epsilon + (self.epsilon - modes.epsilon) * fading) * xp.maximum(decay, 1)
        in_gradient = epsilon * (self.x_norm + modes.data_norm)
        return epsilon * self.x_norm + self.pull * in_gradient, in_gradient

    def of_early_steps(self, norm: Any) -> Any:
        start_norm, growth = self.modes.start_norm, self.xp.maximum(self.slowest / 2, 1)
        at_start = start_norm + self.pull * (start_norm + self.modes.data_norm)
        made = at_start * growth ** (WINDOW - 1) + norm
        return _SAFETY * (self.epsilon * (2 + self.pull) * made + self.of_prediction)

    def _in_proportion(self, now: Any, following: Any, steps: Any) -> Any:
        """The part that scales with the run's own distance from the minimiser."""
        envelope = abs(now) + self.swing * abs(following - self.half_trace * now)
        size = self.xp.sqrt(_squared_length(self.swing * envelope))
        return self.epsilon * (1 + self.pull) * (steps.astype(float) + 1) * size

    def of_steps(self, window: list[Any], last: Any) -> Any:
        piled_up = self.of_a_step(last)[0] * self.in_step
        in_proportion = self._in_proportion(window[-2], window[-1], last)
        return _SAFETY * (piled_up + in_proportion + self.of_prediction)

    def of_gradients(self, now: Any, following: Any, steps: Any) -> Any:
        in_x, in_gradient = self.of_a_step(steps)
        piled_up = in_x * (1 + self.in_gradient) + in_gradient
        return _SAFETY * (piled_up + self._in_proportion(now, following, steps))


def nudged_factors(each: Roots, pull: Any, epsilon: Any) -> Any:
    """The most that rounding the hyperparameters can make of each mode's factor."""
    xp, nudge = namespace(each), 16 * epsilon * (1 + abs(pull))
    return each.larger + nudge / (xp.sqrt(abs(each.discriminant)) + xp.sqrt(nudge))


def _rate_error(
    each: Roots, is_slowest: Any, window: list[Any], noise: Any, skew: Any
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
    first, second, third = window[:3]
    energy, is_wave = first**2 + second**2 + third**2, (discriminant <= 0) & (p > 0)
    total, other_p, is_real = _total(energy), abs(each.p - p[None]), each.discriminant > 0
    noise, q = noise / xp.sqrt(total / 3), second**2 - first * third
    # Whichever modes hold Q = d₊² − d·d₊₊ decide the p that the steps show.
    shown_p = _total(q * each.p) / _total(q)
    width = xp.fmin(
        xp.sqrt(abs(discriminant)), xp.where(is_wave, xp.inf, abs(rate - shown_p / rate))
    )

    def of_root(error: Any) -> Any:
        """Near a double root, an error in s or p has a square root's effect."""
        return error * rate / (width + xp.sqrt(error) + 1e-150)

    distances = abs(abs(each.s) - s[None]) + other_p
    crossed = skew * xp.sqrt(_total(energy * distances**2) / total)
    # Beside a real root, the errors that a close neighbour makes in s and in p mostly cancel.
    neighbours = abs(rate[None] - abs(each.s) + each.p / rate[None])
    distances = xp.where(is_wave[None], distances * is_real.astype(float), distances)
    distances = xp.where(~is_wave[None] & is_real & (each.p * p[None] > 0), neighbours, distances)
    others = _total(energy * distances) / total + crossed
    # A real root needs its partner to have died away, and a wave needs the others to share its p.
    partners = xp.where(is_real, abs(second) - each.larger * abs(first), 0)
    partners = xp.where(each.larger > (rate - abs(1 - rate))[None], partners, 0)
    of_partners = noise + xp.sqrt(3 * _squared_length(partners) / total)
    of_p = (_total(abs(q) * other_p) + noise * total) / abs(_total(q)) / rate
    return _RATE_SAFETY * (of_root(others + noise) + xp.where(is_wave, of_p, of_partners)), is_wave


def expect(modes: ScaledModes, recurrence: Recurrence, steps: Any, rate_step: Any) -> Expectation:
    """The `Expectation` for runs that ended at `steps`, and were measured at `rate_step`."""
    xp, (gain, momentum, lag, chebyshev) = namespace(modes, recurrence), recurrence
    unit = modes.curvature_unit
    path = _Path(modes, Recurrence(gain * unit, momentum, lag * unit, chebyshev))
    each, present = roots(path.by_mode, modes.eigenvalues), modes.gradient != 0
    rounding = _Rounding(path, each, xp.maximum(steps, rate_step + WINDOW))

    opening = path.present(first_state(path.by_mode, path.eigenvalues))
    early = path.step_norm([early_sum(path.steps_from(opening, xp.ones_like(steps), WINDOW))])
    window = path.steps_from(path.state(rate_step + 1), rate_step + 1, WINDOW)
    late_slack = rounding.of_steps(window, rate_step + WINDOW)

    state = path.state(steps)
    gradient, following = (
        modes.gradient * path.weight(steps) * part[0]
        for part in (state, next_state(path.by_mode, path.eigenvalues, *state))
    )
    start, end = path.grad_norm(modes.gradient), path.grad_norm(gradient)
    end_slack = rounding.of_gradients(gradient, following, steps)
    last_step = path.steps_from(state, steps, 1)[0]
    last_change = path.grad_norm(last_step * modes.eigenvalues)
    surely_left = xp.maximum(abs(gradient) - end_slack[None], 0) / path.eigenvalues

    factors = xp.where(present, each.larger, 0)
    nudged = nudged_factors(each, path.by_mode.gain * modes.eigenvalues, rounding.epsilon[None])
    rate = factors.max(axis=0)
    noise = rounding.of_a_step(rate_step)[0] * xp.sqrt(rounding.in_step)
    noise += rounding.epsilon * path.step_norm(window)
    lengths = 1 if modes.to_x is None else xp.sqrt((modes.to_x**2).sum(axis=0))
    in_x = [lengths * step for step in window]
    error, is_wave = _rate_error(each, present & (factors >= rate[None]), in_x, noise, modes.skew)
    error += xp.where(
        chebyshev == 1, _RATE_SAFETY * rate * abs(momentum) ** rate_step.astype(float), 0
    )

    def scaled(unit: Any, value: Any, slack: Any) -> Bounded:
        """A norm also has the rounding of its own sum."""
        summing = (8 + len(modes.eigenvalues) ** 0.5) * modes.epsilon
        return Bounded(unit * value, unit * (slack + summing * value))

    start_slack = _SAFETY * 4 * rounding.epsilon * (start + modes.start_norm + modes.data_norm)
    return Expectation(
        scaled(modes.gradient_unit, start, start_slack),
        scaled(modes.x_unit, early, rounding.of_early_steps(early)),
        scaled(modes.x_unit, path.step_norm(window), late_slack),
        scaled(modes.gradient_unit, end, xp.where(steps > 0, end_slack, xp.inf)),
        Bounded(rate, xp.where(present, nudged, 0).max(axis=0) - rate),
        error,
        is_wave,
        is_telling=(steps > 0) & ~(100 * end_slack >= xp.maximum(end, last_change)),
        is_quadratic=True,
        distance=xp.where(steps > 0, xp.sqrt(_squared_length(surely_left)) / rounding.x_norm, 0),
        last_step=xp.sqrt(_squared_length(last_step)) / late_slack,
        mode_error=modes.error / modes.epsilon,
    )
