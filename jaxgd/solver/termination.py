"""What ends a run.

A `Termination` has two parts. Its cheap check looks at every step, and errs only towards alarm.
Its review gives the exact verdict wherever there was an alarm, so no threshold is passed unseen.
"""

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgd import trees
from jaxgd.methods import optax_states
from jaxgd.problems.training import Extent, Training
from jaxgd.solver import looks, optimality
from jaxgd.solver.run import Iterate, Run
from jaxgd.status import Cause, Status
from jaxgd.trees import Params

DIVERGENCE = 1e6
"""The growth of the gradient norm that counts as divergence."""
FAR = 10
"""An entry has gone far once it has moved this many times the largest entry of the start."""
UNBOUNDED = 1e20
"""A value this many times below its start, on a growing slope, is falling without bound."""
STALL_STEPS = 33
"""How long x must stand still. The number is odd, so that a cycle of two is not a stall."""
STALL_EPSILONS = 2
RUNNING, UNJUDGED, UNEVALUATED = -1, -2, -3
"""The statuses of a run that has not ended. It starts with one of the last two, and is unjudged
again when it goes on after an end."""

_MARGIN = 1.0001  # keeps the cheap check on the safe side of the review's rounding
_EVALUATIONS_BETWEEN_REVIEWS = 4  # on minibatches a review costs one
_WILDER = 32


class Reading(NamedTuple):
    value: Array
    grad_norm: Array


class Verdict(NamedTuple):
    """What the last review found.

    Attributes:
        low: while ‖g‖ stays strictly between this and `high`, the run cannot have ended.
        limit: the gradient norm that may show divergence.
        anchor: x as one vector, at `anchor_step`. A stall is measured from there. Both are None
            on minibatches.
        cause: a `Cause`; None if the goal never finds one.
    """

    status: Array
    first: Reading
    latest: Reading
    low: Array
    high: Array
    limit: Array
    anchor: Any
    anchor_step: Any
    cause: Array | None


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
    cause: Array | None = None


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


def _no_higher(at: Iterate, verdict: Verdict, noise: Array | float = 0) -> Array:
    first, now = verdict.first.value, verdict.latest.value
    rounding = 256 * trees.epsilon((at.x, now)) * abs(first)
    return now <= first + rounding + jnp.asarray(8 * noise, now.dtype)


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
    """The default: the test of `solver.optimality`, made now and then as the gradient falls."""

    out_of_steps, can_stall = Status.MAX_STEPS, True

    def is_lost(self, now: Reading) -> Array:
        """One more step, and a gradient that underflows would pass for zero."""
        return (now.grad_norm > 0) & (now.grad_norm < 1e5 * jnp.finfo(now.grad_norm.dtype).tiny)

    def test(self, at: Iterate, verdict: Verdict, live: Array, ending: Array) -> Outcome:
        grad_norm = verdict.latest.grad_norm
        due = live & (ending | (grad_norm <= verdict.low * _MARGIN))
        found = optimality.examine(self.run, at, due, ending, ~_no_higher(at, verdict))
        converged = found.is_minimiser & _no_higher(at, verdict, found.value_noise)
        shrink = jnp.where(found.excess > 1, jnp.clip(1 / found.excess, 1e-3, 0.5), 0.1)
        return Outcome(converged, jnp.where(due, grad_norm * shrink, verdict.low), found.cause)


class UnlessSeparable(Goal):
    """Another goal, which counts only once the problem has shown that it has a minimiser."""

    out_of_steps, can_stall = Status.MAX_STEPS, True

    def __init__(self, goal: Goal) -> None:
        super().__init__(goal.run)
        self._goal = goal

    def is_lost(self, now: Reading) -> Array | bool:
        return self._goal.is_lost(now)

    def test(self, at: Iterate, verdict: Verdict, live: Array, ending: Array) -> Outcome:
        converged, low, cause = self._goal.test(at, verdict, live, ending)
        run, grad_norm = self.run, verdict.latest.grad_norm
        due = live & (converged | ending | (grad_norm <= verdict.low * _MARGIN))
        likely, escape = run.problem.attainment(
            at.x, lambda wanted: run.correction(at, jnp.where(due & wanted, jnp.inf, -1))
        )
        separable = due & (trees.max_abs(escape) > 0)
        if run.restriction is not None:
            separable &= run.restriction.is_open_towards(at.x, escape)
        next_time = jnp.where(due, grad_norm / 1000, verdict.low)
        cause = jnp.where(
            separable, Cause.SEPARABLE.value, jnp.int32(0) if cause is None else cause
        )
        return Outcome(converged & likely & ~separable, jnp.maximum(low, next_time), cause)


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
        cause = jnp.int32(0) if isinstance(self.goal, ErrorEstimate | UnlessSeparable) else None
        status = jnp.int32(UNEVALUATED if blank else UNJUDGED)
        return Verdict(status, unread, unread, zero + jnp.inf, zero, zero, *anchor, cause)

    def next_review(self, steps: Array) -> Array:
        """The step at which a run is reviewed even without an alarm."""
        return jnp.full_like(steps, self.max_steps)

    def suspects(self, at: Iterate, glance: Glance, verdict: Verdict) -> Array:
        """The cheap check: false only if the run certainly goes on from this iterate."""
        alarm = ~(glance.grad_norm < verdict.high)
        alarm |= (glance.grad_norm <= verdict.low) & self.goal.thresholds_met(self.run.scored(at))
        if self._can_stall(at):
            alarm |= glance.tiny_step & _may_anchor(at.steps)
        signs = [sign for sign in (glance.overflow, at.failed) if sign is not None]
        return functools.reduce(jnp.logical_or, signs, alarm)

    def extent(self, at: Iterate) -> Array | None:
        """On how many batches of a sample to review this iterate; None if always on all."""
        return None

    def point(self, at: Iterate, longest: Array | None) -> Point:
        """`longest` is the largest `extent` in the tile."""
        at = self.run.evaluated(self.run.scored(at))
        return Point(at, at.x, self.run.residual(at))

    def review(self, point: Point, glance: Glance, before: Verdict) -> Verdict:
        """Give the run the status of this point, and set the band for the steps that follow.

        A run that ends keeps its band, so that under a larger budget it can be reviewed again.
        """
        at, goal, is_first = point.iterate, self.goal, point.iterate.steps == 0
        now = Reading(self.run.value(at), trees.norm(point.residual))
        first = trees.where(is_first, now, before.first)
        growth = DIVERGENCE * jnp.maximum(now.grad_norm, point.noise)
        limit = jnp.where(is_first, growth, before.limit)
        verdict = before._replace(first=first, latest=now, limit=limit)

        finite = jnp.isfinite(now.value) & jnp.isfinite(now.grad_norm)
        finite &= jnp.isfinite(trees.max_abs(point.x))
        still_for = self._still_for(point, glance, before)
        stalled = (still_for == STALL_STEPS) | goal.is_lost(now)
        stalled |= False if at.failed is None else at.failed
        spent = at.steps >= self.max_steps
        diverged = ~is_first & self._has_diverged(point, glance, verdict, finite, stalled | spent)
        live = (before.status < 0) & finite & ~diverged
        converged, low, cause = goal.test(at, verdict, live, stalled | spent)
        stalled |= False if cause is None else (cause == Cause.SEPARABLE.value) & ~spent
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
        # Growth that proved nothing is looked at again when there is as much more.
        renewed = (now.grad_norm >= limit) & (now.value > first.value)
        renewed = is_first if self._linear_period > 1 else is_first | renewed
        high = jnp.where(renewed, jnp.where(growth > 0, growth / _MARGIN, jnp.inf), before.high)
        low, high = trees.where(status < 0, (low, high), (before.low, before.high))
        verdict = verdict._replace(status=status, low=low, high=high, cause=cause)
        if before.anchor is None:
            return verdict
        # The rate reads the end of a run from its anchor, but a stall that is under way keeps it.
        is_stalling = (still_for > 0) & (still_for < STALL_STEPS)
        moves = ((status >= 0) & ~is_stalling) | _may_anchor(at.steps)
        anchor = trees.where(moves, (point.x, at.steps), (before.anchor, before.anchor_step))
        return verdict._replace(anchor=anchor[0], anchor_step=anchor[1])

    def cause(self, at: Iterate, verdict: Verdict) -> Array:
        """The `Cause` of a run that has ended."""
        found = jnp.int32(Cause.UNKNOWN) if verdict.cause is None else verdict.cause
        failed = False if at.failed is None else at.failed
        found = jnp.where(failed & (found == Cause.UNKNOWN.value), Cause.NO_STEP.value, found)
        return jnp.where(verdict.status == Status.CONVERGED.value, Cause.UNKNOWN.value, found)

    @property
    def _linear_period(self) -> int:
        """The number of steps that make one fixed linear map; 0 if none do."""
        run, period = self.run, self.run.method.repeats_after or 0
        is_linear = run.method.is_linear or (period > 1 and run.restriction is None)
        return period if run.problem.is_quadratic and is_linear else 0

    def _has_diverged(
        self, point: Point, glance: Glance, verdict: Verdict, finite: Array, ending: Array
    ) -> Array:
        """Growth alone proves it only for a linear recurrence, at the end of a period."""
        run, first, now = self.run, verdict.first, verdict.latest
        grew, has_grown = now.grad_norm >= verdict.limit, verdict.high > 2 * verdict.limit
        rose = now.value > first.value
        if period := self._linear_period:
            escaped = grew & rose & (period == 1 or point.iterate.steps % period == 0)
        else:
            # Beside a start near the solution any gradient is huge, so x must have gone far too.
            start = trees.flat(run.start)
            # Only a linear method's steps shrink with x; Adam's are of its learning rate's size.
            size = jnp.maximum(trees.max_abs(start), 0 if run.method.is_linear else 1)
            near = trees.max_abs(point.x - start) < FAR * size
            # A method that counts its steps may follow a schedule, which may yet undo the growth.
            proved = ending & (grew | has_grown) if _counts_steps(point.iterate.state) else grew
            escaped = (proved & rose & ~near) | (has_grown & ~finite & ~near)
        overflowed = jnp.isinf(now.grad_norm * trees.max_abs(point.x))
        overflowed |= jnp.isinf(now.value)
        bottomless = now.value < -UNBOUNDED * jnp.maximum(1, jnp.abs(first.value))
        unexplained = ~finite & self._explodes(glance, verdict)
        return escaped | (grew & (overflowed | bottomless)) | (now.value == -jnp.inf) | unexplained

    def _explodes(self, glance: Glance, before: Verdict) -> Array | bool:
        """Whether what the last step saw explains a point that is not finite."""
        return False

    def _can_stall(self, at: Iterate) -> bool:
        return self.goal.can_stall and not optax_states.may_wait(at.state)

    def _still_for(self, point: Point, glance: Glance, before: Verdict) -> Array:
        """The steps since the anchor if x is still there, and else 0.

        It goes entry by entry, so that a large coordinate cannot hide the progress of a small one.
        """
        if before.anchor is None or not self._can_stall(point.iterate):
            return jnp.int32(0)
        rounding = STALL_EPSILONS * _epsilons(point.iterate.x) * abs(before.anchor)
        still = jnp.all(abs(point.x - before.anchor) <= rounding) & glance.tiny_step
        if self.run.method.repeats_after is None or optax_states.has_schedule(point.iterate.state):
            still &= jnp.any(point.x != trees.flat(self.run.start))  # a warm-up may begin at zero
        return jnp.where(still, point.iterate.steps - before.anchor_step, 0)


class MinibatchTermination(Termination):
    """A run on a changing loss is judged on its problem's sample, so that noise passes for
    neither divergence nor convergence. The cheap check only watches for a wild minibatch."""

    def next_review(self, steps: Array) -> Array:
        """Under `until` alone, `solver.looks` calls for a review once the thresholds are met."""
        if not _needs_small_gradient(self.run):
            return super().next_review(steps)
        cost = _EVALUATIONS_BETWEEN_REVIEWS * cast(Training, self.run.problem).evaluation_cost
        period = max(cost, STALL_STEPS) if cost else looks.finest_spacing(steps)
        return jnp.minimum(steps + period - steps % period, self.max_steps)

    def suspects(self, at: Iterate, glance: Glance, verdict: Verdict) -> Array:
        return ~(glance.grad_norm < verdict.high)

    def extent(self, at: Iterate) -> Array | None:
        """The start of a run of fixed length only sets the scale of divergence."""
        problem, options = cast(Training, self.run.problem), self.run.options
        count = problem.batches.count
        if problem.glimpse == count or not options.fixed_length or options.records_a_reading:
            return None
        if optax_states.skips_bad_gradients(at.state):  # a few batches might all be bad ones
            return None
        return jnp.where((at.steps == 0) & (self.max_steps > 0), jnp.int32(problem.glimpse), count)

    def point(self, at: Iterate, longest: Array | None) -> Point:
        at, own = self.run.scored(at), self.extent(at)
        extent = None if own is None or longest is None else Extent(own, longest)
        value, grad, noise = cast(Training, self.run.whole(at)).evaluate_with_noise(at.x, extent)
        at = at._replace(value=value, grad=trees.ravel_real(at.x)[1](grad))
        return Point(
            at, at.x, grad if self.run.restriction is None else self.run.residual(at), noise
        )

    def review(self, point: Point, glance: Glance, before: Verdict) -> Verdict:
        """After a false alarm it takes a wilder minibatch to raise the next, so there are few."""
        verdict = super().review(point, glance, before)
        wilder = _WILDER * glance.grad_norm
        was_false = (verdict.status < 0) & (glance.grad_norm >= verdict.high) & (wilder < jnp.inf)
        return verdict._replace(high=jnp.where(was_false, wilder, verdict.high))

    def _explodes(self, glance: Glance, before: Verdict) -> Array:
        return glance.grad_norm >= before.high


def termination(run: Run) -> Termination:
    """The one place where the options that stop a run are read."""
    options, goal = run.options, Goal(run)
    if not options.fixed_length:
        goal = ErrorEstimate(run) if options.tests_error else Tolerance(run)
        if run.problem.may_lack_minimiser and (_needs_small_gradient(run) or not run.is_training):
            goal = UnlessSeparable(goal)
    return (MinibatchTermination if run.is_training else Termination)(run, goal)


def _needs_small_gradient(run: Run) -> bool:
    return run.options.tol is not None or run.options.tests_error


def _counts_steps(state: Any) -> bool:
    return any(jnp.issubdtype(leaf.dtype, jnp.signedinteger) for leaf in jax.tree.leaves(state))


def _may_anchor(steps: Array) -> Array:
    return jax.lax.rem(steps, jnp.int32(STALL_STEPS)) == 0


def _epsilons(x: Params) -> np.ndarray:
    """The machine epsilon of each entry of the flat x, or the one that they all share."""
    leaves = jax.tree.leaves(x)
    values = np.array([trees.epsilon(leaf) for leaf in leaves], trees.real_dtype(x))
    sizes = [leaf.size * (1 + jnp.iscomplexobj(leaf)) for leaf in leaves]
    return np.repeat(values, sizes) if np.ptp(values) else values[0]
