"""What ends a run.

A `Termination` has two parts. Its cheap check looks at every step, and errs only towards alarm.
Its review gives the exact verdict wherever there was an alarm. So statuses are exact to the step.
"""

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxgd import trees
from jaxgd.problems.training import Training
from jaxgd.solver.run import Iterate, Run
from jaxgd.status import Cause, Status
from jaxgd.trees import Params

DIVERGENCE = 1e6
"""The growth of the gradient norm that counts as divergence."""
UNBOUNDED = 1e20
"""A value this many times below its start, on a growing slope, is falling without bound."""
STALL_STEPS = 33
"""How long x must stand still. The number is odd, so that a cycle of two is not a stall."""
STALL_EPSILONS = 2
RUNNING, UNJUDGED, UNEVALUATED = -1, -2, -3
"""The statuses of a run that has not ended. It starts with one of the last two."""

_MARGIN = 1.0001  # keeps the cheap check on the safe side of the review's rounding
_EVALUATIONS_BETWEEN_REVIEWS = 4  # on minibatches a review costs one


class Reading(NamedTuple):
    value: Array
    grad_norm: Array


class Verdict(NamedTuple):
    """What the last review found.

    Attributes:
        low: while ‖g‖ stays strictly between this and `high`, the run cannot have ended.
        anchor: x as one vector, at `anchor_step`. A stall is measured from there. Both are None
            on minibatches.
        separable: the problem has proved to have no minimiser; None if that is not in question.
    """

    status: Array
    first: Reading
    latest: Reading
    low: Array
    high: Array
    anchor: Any
    anchor_step: Any
    separable: Array | None


class Glance(NamedTuple):
    """What the loop finds out about every step.

    Attributes:
        grad_norm: by a sum that may overflow or underflow. On minibatches it is that of the batch,
            and only there does a review get it.
        tiny_step: the step was about as small as the rounding of x. None on minibatches.
        overflow: the value or x is not finite. None if the gradient would show that.
    """

    grad_norm: Any
    tiny_step: Any = None
    overflow: Array | None = None


class Point(NamedTuple):
    """An iterate with its evaluation, ready for a review.

    Attributes:
        x: as one vector.
        residual: the gradient, or what a restriction leaves of it.
        noise: the largest norm that the gradient of a minibatch has there.
    """

    iterate: Iterate
    x: Params
    residual: Params
    noise: Array | float = 0.0


class Outcome(NamedTuple):
    """What a `Goal` makes of a point. `low` is the gradient norm at which to ask it again."""

    converged: Array
    low: Array
    separable: Array | None = None


class Goal:
    """What a run is to reach. This one, for `steps=n`, is never reached."""

    out_of_steps, can_stall = Status.COMPLETED, False

    def __init__(self, run: Run) -> None:
        self.run, self.options = run, run.options

    def thresholds_met(self, at: Iterate) -> Array:
        met = [self.run.metric(name, at) <= limit for name, limit in self.options.until.items()]
        return functools.reduce(jnp.logical_and, met, jnp.asarray(True))

    def is_lost(self, now: Reading) -> Array | bool:
        """Whether the run must stop, since the goal could no longer be told from a failure."""
        return False

    def test(self, at: Iterate, verdict: Verdict, live: Array, ending: Array) -> Outcome:
        """`live` is false for a run that has failed, and `ending` true if it cannot go on."""
        return Outcome(jnp.asarray(False), jnp.full_like(verdict.low, -1))


def _no_higher(at: Iterate, verdict: Verdict) -> Array:
    first, now = verdict.first.value, verdict.latest.value
    return now <= first + 256 * trees.epsilon((at.x, now)) * abs(first)


class Tolerance(Goal):
    """`tol`, `atol` and `until`."""

    out_of_steps, can_stall = Status.MAX_STEPS, True

    def test(self, at: Iterate, verdict: Verdict, live: Array, ending: Array) -> Outcome:
        met, options = self.thresholds_met(at), self.options
        if options.tol is None:
            return Outcome(met, jnp.full_like(verdict.low, jnp.inf))
        tol, atol = (jnp.asarray(limit, verdict.low.dtype) for limit in (options.tol, options.atol))
        threshold = atol + tol * verdict.first.grad_norm
        small = verdict.latest.grad_norm <= threshold
        return Outcome(met & small & _no_higher(at, verdict), threshold * _MARGIN)


class ErrorEstimate(Goal):
    """The default: the Newton correction is negligible beside x.

    A run aims for two thirds of the digits, and is let off with half when it can go no further.
    A solution at zero has no digits, so there x₀ gives the scale. From far enough away every
    solution looks like zero, so that scale is at most 1.
    """

    out_of_steps, can_stall = Status.MAX_STEPS, True

    def is_lost(self, now: Reading) -> Array:
        """One more step, and a gradient that underflows would pass for zero."""
        return (now.grad_norm > 0) & (now.grad_norm < 1e5 * jnp.finfo(now.grad_norm.dtype).tiny)

    def test(self, at: Iterate, verdict: Verdict, live: Array, ending: Array) -> Outcome:
        grad_norm, x, eps = verdict.latest.grad_norm, at.x, trees.epsilon(at.x)
        due = live & _no_higher(at, verdict) & (ending | (grad_norm <= verdict.low * _MARGIN))
        x_norm, start_norm = trees.norm(x), jnp.minimum(trees.norm(self.run.start), 1)
        allowed = jnp.where(ending, eps ** (1 / 2), eps ** (2 / 3)) * x_norm
        widest = allowed + jnp.where(ending, eps ** (2 / 3), eps) * start_norm
        correction = self.run.correction(at, jnp.where(due, widest, -1))
        error = trees.norm(correction.vector)
        at_zero = trees.norm(optax.tree.sub(x, correction.vector)) <= eps ** (2 / 3) * error
        # A gradient that is all rounding gives a correction that does not point at zero.
        at_zero |= ending & (x_norm + error <= 16 * eps * start_norm)
        # At a degenerate minimum, such as that of x⁴, the correction falls short of zero.
        towards_zero = (error > x_norm / 20) & (
            x_norm <= jnp.where(ending, eps**1.2, eps**1.5) * start_norm
        )
        allowed = jnp.where(at_zero | towards_zero | (error > widest), widest, allowed)
        shrink = jnp.where(error > allowed, jnp.clip(allowed / error, 1e-4, 0.5), 0.1)
        converged = due & correction.complete & (error <= allowed)
        return Outcome(converged, jnp.where(due, grad_norm * shrink, verdict.low))


class UnlessSeparable(Goal):
    """Another goal, which counts only once the problem has shown that it has a minimiser."""

    out_of_steps, can_stall = Status.MAX_STEPS, True

    def __init__(self, goal: Goal) -> None:
        super().__init__(goal.run)
        self._goal = goal

    def is_lost(self, now: Reading) -> Array | bool:
        return self._goal.is_lost(now)

    def test(self, at: Iterate, verdict: Verdict, live: Array, ending: Array) -> Outcome:
        converged, low, _ = self._goal.test(at, verdict, live, ending)
        run, grad_norm = self.run, verdict.latest.grad_norm
        due = live & (converged | ending | (grad_norm <= verdict.low * _MARGIN))
        likely, escape = run.problem.attainment(
            at.x, lambda wanted: run.correction(at, jnp.where(due & wanted, jnp.inf, -1))
        )
        separable = due & (trees.max_abs(escape) > 0)
        if run.restriction is not None:
            separable &= run.restriction.is_open_towards(at.x, escape)
        next_time = jnp.where(due, grad_norm / 1000, verdict.low)
        return Outcome(converged & likely & ~separable, jnp.maximum(low, next_time), separable)


class Termination:
    """A goal, and the failures that any run may meet on the way to it."""

    def __init__(self, run: Run, goal: Goal) -> None:
        self.run, self.goal, self.max_steps = run, goal, run.options.max_steps

    def init(self, at: Iterate, blank: bool) -> Verdict:
        """Before the first review. `blank` says that the iterate has no evaluation yet."""
        zero = jnp.zeros((), trees.real_dtype(at.x))
        value = jax.eval_shape(self.run.value, at) if at.value is None else at.value
        unread = Reading(jnp.zeros((), value.dtype), zero)
        anchor: tuple[Any, Any] = None, None
        if not self.run.is_training:
            size = sum(part.size for part in trees.real_parts(at.x))
            anchor = jnp.zeros(size, zero.dtype), at.steps
        separable = jnp.asarray(False) if isinstance(self.goal, UnlessSeparable) else None
        status = jnp.int32(UNEVALUATED if blank else UNJUDGED)
        return Verdict(status, unread, unread, zero + jnp.inf, zero, *anchor, separable)

    def next_review(self, steps: Array) -> Array:
        """The step at which a run is reviewed even without an alarm."""
        return jnp.full_like(steps, self.max_steps)

    def suspects(self, at: Iterate, glance: Glance, verdict: Verdict) -> Array:
        """The cheap check: false only if the run certainly goes on from this iterate."""
        alarm = ~(glance.grad_norm < verdict.high)
        alarm |= (glance.grad_norm <= verdict.low) & self.goal.thresholds_met(at)
        if self.goal.can_stall:
            alarm |= glance.tiny_step & _may_anchor(at.steps)
        signs = [sign for sign in (glance.overflow, at.failed) if sign is not None]
        return functools.reduce(jnp.logical_or, signs, alarm)

    def look(self, at: Iterate) -> Point:
        at = self.run.evaluated(at)
        return Point(at, at.x, self.run.residual(at))

    def review(self, point: Point, glance: Glance, before: Verdict) -> Verdict:
        """Give the run the status of this point, and set the band for the steps that follow."""
        at, goal, is_first = point.iterate, self.goal, before.status != RUNNING
        now = Reading(self.run.value(at), trees.norm(point.residual))
        first = trees.where(is_first, now, before.first)
        usual = jnp.maximum(now.grad_norm, point.noise)
        high = jnp.where(usual > 0, DIVERGENCE * usual, jnp.inf)
        high = jnp.where(is_first, high, before.high * _MARGIN)
        verdict = before._replace(first=first, latest=now)

        x_size = trees.max_abs(point.x)
        finite = jnp.isfinite(now.value) & jnp.isfinite(now.grad_norm) & jnp.isfinite(x_size)
        overflowed = jnp.isinf(now.grad_norm * x_size)
        bottomless = now.value < -UNBOUNDED * jnp.maximum(1, jnp.abs(first.value))
        grew = now.grad_norm >= self._divergent_norm(verdict, high)
        diverged = grew & ((now.value > first.value) | overflowed | bottomless)
        diverged |= (now.value == -jnp.inf) | (~finite & self._explodes(glance, before))
        diverged &= ~is_first

        stalled = self._stands_still(point, glance, before) | goal.is_lost(now)
        stalled |= False if at.failed is None else at.failed
        spent = at.steps >= self.max_steps
        live = (before.status < 0) & finite & ~diverged
        converged, low, separable = goal.test(at, verdict, live, stalled | spent)
        stalled |= False if separable is None else separable & ~spent
        outcomes = {
            Status.DIVERGED: diverged,
            Status.NON_FINITE: ~finite,
            Status.CONVERGED: converged,
            Status.STALLED: stalled,
            goal.out_of_steps: spent,
        }
        status = jnp.int32(RUNNING)
        for outcome, happened in reversed(outcomes.items()):
            status = jnp.where(happened, jnp.int32(outcome), status)
        high = jnp.where(is_first, high / _MARGIN, before.high)
        verdict = verdict._replace(status=status, low=low, high=high, separable=separable)
        if before.anchor is None:
            return verdict
        moves = (status >= 0) | _may_anchor(at.steps)
        anchor = trees.where(moves, (point.x, at.steps), (before.anchor, before.anchor_step))
        return verdict._replace(anchor=anchor[0], anchor_step=anchor[1])

    def cause(self, at: Iterate, verdict: Verdict) -> Array:
        """The `Cause` of a run that has ended."""
        separable = False if verdict.separable is None else verdict.separable
        return jnp.where(separable, jnp.int32(Cause.SEPARABLE), jnp.int32(Cause.UNKNOWN))

    def _divergent_norm(self, verdict: Verdict, high: Array) -> Array:
        return DIVERGENCE * verdict.first.grad_norm

    def _explodes(self, glance: Glance, before: Verdict) -> Array | bool:
        """Whether what the last step saw explains a point that is not finite."""
        return False

    def _stands_still(self, point: Point, glance: Glance, before: Verdict) -> Array:
        """Entry by entry, so that a large coordinate cannot hide the progress of a small one."""
        if before.anchor is None or not self.goal.can_stall:
            return jnp.asarray(False)
        rounding = STALL_EPSILONS * _epsilons(point.iterate.x) * abs(before.anchor)
        still = jnp.all(abs(point.x - before.anchor) <= rounding)
        return still & glance.tiny_step & (point.iterate.steps - STALL_STEPS == before.anchor_step)


class MinibatchTermination(Termination):
    """A run on a changing loss is judged on its problem's sample, so that noise passes for
    neither divergence nor convergence. The cheap check only watches for a wild minibatch."""

    def next_review(self, steps: Array) -> Array:
        if self.run.options.fixed_length:
            return super().next_review(steps)
        period = _EVALUATIONS_BETWEEN_REVIEWS * cast(Training, self.run.problem).batches
        period = jnp.maximum(jnp.int32(period), STALL_STEPS)
        return jnp.minimum(steps + period - steps % period, self.max_steps)

    def suspects(self, at: Iterate, glance: Glance, verdict: Verdict) -> Array:
        return ~(glance.grad_norm < verdict.high)

    def look(self, at: Iterate) -> Point:
        value, grad, noise = cast(Training, self.run.whole(at)).evaluate_with_noise(at.x)
        at = at._replace(value=value, grad=trees.ravel_real(at.x)[1](grad))
        return Point(
            at, at.x, grad if self.run.restriction is None else self.run.residual(at), noise
        )

    def _divergent_norm(self, verdict: Verdict, high: Array) -> Array:
        return high

    def _explodes(self, glance: Glance, before: Verdict) -> Array:
        return glance.grad_norm >= before.high


def termination(run: Run) -> Termination:
    """The one place where the options that stop a run are read."""
    options, goal = run.options, Goal(run)
    if not options.fixed_length:
        goal = ErrorEstimate(run) if options.tests_error else Tolerance(run)
        goal = UnlessSeparable(goal) if run.problem.may_lack_minimiser else goal
    return (MinibatchTermination if run.is_training else Termination)(run, goal)


def _may_anchor(steps: Array) -> Array:
    return jax.lax.rem(steps, jnp.int32(STALL_STEPS)) == 0


def _epsilons(x: Params) -> np.ndarray:
    """The machine epsilon of each entry of the flat x, or the one that they all share."""
    leaves = jax.tree.leaves(x)
    values = np.array([trees.epsilon(leaf) for leaf in leaves], trees.real_dtype(x))
    sizes = [leaf.size * (1 + jnp.iscomplexobj(leaf)) for leaf in leaves]
    return np.repeat(values, sizes) if np.ptp(values) else values[0]
