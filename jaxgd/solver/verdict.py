"""The rules that give a run its status: a cheap screen for every step, then a full review."""

import functools

import jax.numpy as jnp
import optax
from jax import Array

from jaxgd import trees
from jaxgd.solver.job import Job
from jaxgd.solver.run import BLOCK, RUNNING, UNJUDGED, Mark, Reading, Run
from jaxgd.status import Status

DIVERGENCE = 1e6
"""The growth of the gradient norm that counts as divergence."""
UNBOUNDED = 1e20
"""A value this many times below its start, on a growing slope, is falling without bound."""
_MARGIN = 1.0001  # keeps the screen on the safe side of the review's rounding


def headroom(run: Run, grad_norm: Array) -> Array:
    """Positive if a gradient of this norm rules out any stop."""
    return jnp.minimum(grad_norm - run.low, run.high - grad_norm)


def needs_review(job: Job, run: Run, at: Mark) -> Array:
    """False only if the run certainly goes on from this point."""
    here = job.look(at.cursor)
    # With no tolerance to meet, the gradient will do: no constraint leaves more than all of it.
    plain = job.options.fixed_length and job.penalty is None
    length = job.length(here.grad if plain else job.residual(at.cursor))
    alarm = ~(length < run.high) | ((length <= run.low) & _thresholds_met(job, at))
    if not job.problem.gradient_shows_all:
        alarm |= ~jnp.isfinite(here.value) | ~jnp.isfinite(job.length(at.cursor.x))
    return alarm if at.cursor.failed is None else alarm | at.cursor.failed


def _thresholds_met(job: Job, at: Mark) -> Array:
    met = [job.metric(name, *at) <= limit for name, limit in job.options.until.items()]
    return functools.reduce(jnp.logical_and, met, jnp.asarray(True))


def review(job: Job, run: Run) -> Run:
    """Give the run the status of its current point, and set the band for what follows."""
    cursor, steps = run.at
    here = job.look(cursor)
    now = Reading(here.value, trees.norm(job.residual(cursor)))
    first = trees.where(run.status == UNJUDGED, now, run.first)
    x_size = trees.max_abs(cursor.x)

    usual = job.usual_gradient(cursor, first.grad_norm)
    grew = (steps > 0) & (now.grad_norm >= DIVERGENCE * usual)
    overflowed = jnp.isinf(now.grad_norm * x_size)
    bottomless = now.value < -UNBOUNDED * jnp.maximum(1, jnp.abs(first.value))
    diverged = grew & ((now.value > first.value) | overflowed | bottomless)
    diverged |= (steps > 0) & (now.value == -jnp.inf)
    finite = jnp.isfinite(now.value) & jnp.isfinite(now.grad_norm) & jnp.isfinite(x_size)
    stalled = (run.still >= BLOCK) & (not job.options.fixed_length)
    stalled |= False if cursor.failed is None else cursor.failed
    spent = steps >= job.options.max_steps

    live = (run.status < 0) & finite & ~diverged
    if job.options.tests_error:  # one more step, and a gradient that underflows would pass for zero
        stalled |= (now.grad_norm > 0) & (now.grad_norm < 1e5 * jnp.finfo(now.grad_norm.dtype).tiny)
    before, run = run, run._replace(first=first, latest=now)
    converged, low = _convergence(job, run, live, stalled | spent)
    hopeless = run.hopeless
    if hopeless is not None:
        converged, low, hopeless = _veto(job, run, live, converged, low, stalled | spent)
        stalled |= hopeless & ~spent
    out_of_steps = Status.COMPLETED if job.options.fixed_length else Status.MAX_STEPS
    outcomes = {
        Status.DIVERGED: diverged,
        Status.NON_FINITE: ~finite,
        Status.CONVERGED: converged,
        Status.STALLED: stalled,
        out_of_steps: spent,
    }
    status = jnp.int32(RUNNING)
    for outcome, happened in reversed(outcomes.items()):
        status = jnp.where(happened, jnp.int32(outcome), status)
    high = jnp.where(usual > 0, DIVERGENCE * usual / _MARGIN, jnp.inf)
    reviewed = run._replace(status=status, low=low, high=high, hopeless=hopeless)
    return trees.where(before.status < 0, reviewed, before)


def _veto(
    job: Job, run: Run, live: Array, converged: Array, low: Array, ending: Array
) -> tuple[Array, Array, Array]:
    """Ask the problem whether it has a minimiser: at a stop, and as the gradient falls."""
    cursor, grad_norm = run.at.cursor, run.latest.grad_norm
    due = live & (converged | ending | (grad_norm <= run.low * _MARGIN))
    likely, escape = job.problem.attainment(
        cursor.x, lambda wanted: job.correction(cursor, jnp.where(due & wanted, jnp.inf, -1))
    )
    hopeless = due & (trees.max_abs(escape) > 0)
    if job.restriction is not None:
        hopeless &= job.restriction.is_open_towards(cursor.x, escape)
    next_time = jnp.where(due, grad_norm / 1000, run.low)
    return converged & likely & ~hopeless, jnp.maximum(low, next_time), hopeless


def _convergence(job: Job, run: Run, live: Array, ending: Array) -> tuple[Array, Array]:
    """Whether the run has converged, and the gradient norm at which to ask again."""
    options, first, now = job.options, run.first, run.latest
    if options.fixed_length:
        return jnp.asarray(False), jnp.full_like(run.low, -1)
    met = _thresholds_met(job, run.at)
    rounding = 256 * trees.epsilon((run.at.cursor.x, now.value)) * abs(first.value)
    no_higher = now.value <= first.value + rounding
    if options.tests_error:
        due = live & no_higher & (ending | (now.grad_norm <= run.low * _MARGIN))
        converged, ask_again = _error_test(job, run, due, ending)
        return converged, jnp.where(due, ask_again, run.low)
    if options.tol is None:
        return met, run.low
    tol, atol = (jnp.asarray(limit, run.low.dtype) for limit in (options.tol, options.atol))
    threshold = atol + tol * first.grad_norm
    return met & no_higher & (now.grad_norm <= threshold), threshold * _MARGIN


def _error_test(job: Job, run: Run, due: Array, ending: Array) -> tuple[Array, Array]:
    """The default test: the Newton correction is negligible beside x.

    A run aims for two thirds of the digits, and is let off with half when it can go no further.
    A solution at zero has no digits, so there x₀ gives the scale. From far enough away every
    solution looks like zero, so that scale is at most 1.
    """
    x, eps = run.at.cursor.x, trees.epsilon(run.at.cursor.x)
    x_norm, start_norm = trees.norm(x), jnp.minimum(trees.norm(job.start), 1)
    allowed = jnp.where(ending, eps ** (1 / 2), eps ** (2 / 3)) * x_norm
    widest = allowed + jnp.where(ending, eps ** (2 / 3), eps) * start_norm
    correction = job.correction(run.at.cursor, jnp.where(due, widest, -1))
    error = trees.norm(correction.vector)
    at_zero = trees.norm(optax.tree.sub(x, correction.vector)) <= eps ** (2 / 3) * error
    at_zero |= ending & (x_norm + error <= 16 * eps * start_norm)  # a noisy gradient points nowhere
    # At a degenerate minimum, such as that of x⁴, the correction falls short of zero.
    towards_zero = (error > x_norm / 20) & (
        x_norm <= jnp.where(ending, eps**1.2, eps**1.5) * start_norm
    )
    allowed = jnp.where(at_zero | towards_zero | (error > widest), widest, allowed)
    converged = due & correction.complete & (error <= allowed)
    shrink = jnp.where(error > allowed, jnp.clip(allowed / error, 1e-4, 0.5), 0.1)
    return converged, run.latest.grad_norm * shrink
