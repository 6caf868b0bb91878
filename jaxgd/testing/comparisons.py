"""Everything that is held against a run: its readings, its status, its rate and the claims."""

import functools
import operator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgd.status import Status
from jaxgd.testing.expectation import Bounded, Expectation
from jaxgd.theory.measurement import ACCURACY, DRIFT
from jaxgd.theory.roots import namespace

_PREDICTED = ", where {wanted:.9g} ± {slack:.2g} is predicted"
_CLAIMS = {"expected": "not the expected {wanted:.9g}", "at_most": "above at_most = {wanted:.9g}"}
_AGAINST_A_CLAIM = {
    "cycle": "it cycles, with steps that neither shrink nor grow; a rate of 1 is ",
    "rate": "rate {found:.9g} at step {step:.0f} is ",
    "asymptote": "it follows a recurrence whose rate {found:.9g} is ",
    "mean": "its steps show no steady rate; the mean rate {found:.9g} up to step {step:.0f} is ",
}
SENTENCES = {
    "modes": "its eigendecomposition misses AV = VΛ by {found:.2g}; rounding allows {wanted:.2g}",
    "start": "gradient norm {found:.9g} at the start" + _PREDICTED,
    "end": "gradient norm {found:.9g} at step {step:.0f}" + _PREDICTED,
    "early": "its first five steps have a weighted sum of length {found:.9g}" + _PREDICTED,
    "late": "its five steps from step {step:.0f} have a length of {found:.9g}" + _PREDICTED,
    "above_tol": "CONVERGED with a gradient norm of {found:.6g}, above the {wanted:.6g} asked for",
    "met_tol": "not CONVERGED, although the gradient norm {found:.6g} is under {wanted:.6g}",
    "far": "CONVERGED at step {step:.0f}, with a relative error of at least {found:.2g} in x",
    "grown": "CONVERGED, although the gradient norm grew from {wanted:.6g} to {found:.6g}",
    "not_grown": "DIVERGED, although the gradient norm only went from {wanted:.6g} to {found:.6g}",
    "not_finite": "its status does not say that the gradient norm is {found} at step {step:.0f}",
    "finite": "NON_FINITE, although the gradient norm is {found:.6g} and the value is finite",
    "moving": "STALLED at step {step:.0f}, with steps {found:.2g} times as long as rounding",
    "budget": "out of steps at step {found:.0f}, although it had {wanted:.0f}",
    "kind": "its status, code {found:.0f}, is not one that the options of the run allow",
    "rate": "rate {found:.9g} at step {step:.0f}" + _PREDICTED,
    "below": "rate {found:.9g} at step {step:.0f}, where its steps shrink by only {wanted:.6g}",
    "predicted_rate": "predicted_rate is {found:.9g}, but the eigenvalues give {wanted:.9g}",
    **{
        f"{name} {basis}": opening + claim
        for name, claim in _CLAIMS.items()
        for basis, opening in _AGAINST_A_CLAIM.items()
    },
    **{
        f"{name} unmeasured": f"nothing that was measured bears on {name}: it has no rate, "
        "it was not shown to follow a recurrence, and it is out of steps or took none"
        for name in _CLAIMS
    },
}
"""What to say of each kind of failure. Of several, the first is said."""

SETTLED = 0.1
"""The most that a settled measurement may be off by, as a share of |1 − ρ|."""


class Runs(NamedTuple):
    """What is known of some runs: an entry for each, or one number for all. NaN is unknown.

    Attributes:
        max_steps: the budget; for a run of fixed length, that is `fixed_steps`.
        by_default: 1 if the default test was to stop the run.
        has_until: 1 if thresholds on metrics had to be met too.
    """

    steps: Any
    status: Any
    value: Any
    grad_norm: Any
    rate: Any
    rate_step: Any
    initial_grad_norm: Any
    early_step_norm: Any
    late_step_norm: Any
    predicted_rate: Any
    tol: Any
    atol: Any
    max_steps: Any
    fixed_steps: Any
    by_default: Any
    has_until: Any
    rtol: Any = 0.0
    expected: Any = None
    at_most: Any = None


class Comparison(NamedTuple):
    """`miss` is the error in units of what is allowed, so that up to 1 passes."""

    miss: Any
    found: Any = np.nan
    wanted: Any = np.nan
    slack: Any = np.nan
    step: Any = np.nan


class Outcome(NamedTuple):
    """The comparisons, by the names in `SENTENCES`, and what they showed of each run."""

    comparisons: dict[str, Comparison]
    follows: Any
    has_rate: Any


def _within(chosen: Any, found: Any, wanted: Bounded, step: Any, above: bool = False) -> Comparison:
    """A NaN fails, unless the slack is not finite. `above` counts only errors upwards."""
    xp, error = namespace(chosen, found, wanted), found - wanted.value
    error = xp.maximum(error, 0) if above else abs(error)
    miss = xp.where(error == 0, 0, xp.where(xp.isnan(error), xp.inf, error / wanted.slack))
    return Comparison(xp.where(chosen & xp.isfinite(wanted.slack), miss, 0), found, *wanted, step)


def _never(happened: Any, found: Any = np.nan, wanted: Any = np.nan, step: Any = 0) -> Comparison:
    return Comparison(namespace(happened).where(happened, np.inf, 0), found, wanted, step=step)


def compare(runs: Runs, theory: Expectation) -> Outcome:
    """Hold the runs against theory, their own options and the claims."""
    xp = namespace(runs, theory)
    limits = jnp.finfo(runs.grad_norm.dtype)
    runs = Runs(*(column if column is None else xp.asarray(column, float) for column in runs))
    comparisons, follows, has_window = _readings(runs, theory, limits)
    unknown = xp.isnan(runs.initial_grad_norm)
    first = xp.where(unknown, theory.initial_grad_norm.value, runs.initial_grad_norm)
    runs = runs._replace(initial_grad_norm=first)
    comparisons |= _statuses(runs, theory, float(limits.eps))
    rates, has_rate = _rates(runs, theory, has_window | unknown)
    by_theory = follows & xp.isfinite(theory.rate.value)
    for name in _CLAIMS:
        if getattr(runs, name) is not None:
            rates |= _claim(name, runs, theory, by_theory, float(limits.eps))
            has_rate |= ~by_theory & ~(_ended(runs, Status.PRUNED) & xp.isnan(runs.rate))
    is_run = ~xp.isnan(runs.steps)  # `Dataset.where` leaves NaN in the cells that it drops
    comparisons = {
        name: c._replace(miss=xp.where(is_run, c.miss, 0))
        for name, c in (comparisons | rates).items()
    }
    return Outcome(comparisons, follows & is_run, has_rate & is_run)


def _readings(
    runs: Runs, theory: Expectation, limits: Any
) -> tuple[dict[str, Comparison], Any, Any]:
    """The norms along the path; whether any would show an error of 1%; whether the late would."""
    xp, start = namespace(runs, theory), theory.initial_grad_norm.value

    def of_steps(found: Any, wanted: Bounded, step: Any) -> tuple[Comparison, Any]:
        """The run squared its steps, so only half of its range of numbers is left."""
        slack = wanted.slack + float(limits.tiny) ** 0.5 * 100
        chosen = ~xp.isnan(found) & (wanted.value + slack < float(limits.max) ** 0.5 / 100)
        is_sharp = chosen & (100 * slack < wanted.value)
        return _within(chosen, found, Bounded(wanted.value, slack), step), is_sharp

    early, early_tells = of_steps(runs.early_step_norm, theory.early_step_norm, 0)
    late, late_tells = of_steps(runs.late_step_norm, theory.late_step_norm, runs.rate_step)
    # A gradient that is due to overflow need only have done so, or come near.
    ceiling = xp.minimum(1e12 * start, float(limits.max) / 1e4)
    value, slack = theory.grad_norm
    overflows = theory.is_telling & ~(value < ceiling)
    slack = xp.where(slack < xp.maximum(value, start) / 2, slack, xp.inf)
    wanted = Bounded(xp.where(overflows, ceiling, value), xp.where(overflows, ceiling / 2, slack))
    found = xp.where(overflows, xp.fmin(runs.grad_norm, ceiling), runs.grad_norm)
    first = runs.initial_grad_norm
    comparisons = {
        "modes": _never(theory.mode_error.value > theory.mode_error.slack, *theory.mode_error),
        "start": _within(xp.isfinite(first), first, theory.initial_grad_norm, 0),
        "end": _within(start > 0, found, wanted, runs.steps),
        "early": early,
        "late": late,
    }
    return comparisons, early_tells | late_tells | (theory.is_telling & (start > 0)), late_tells


def _ended(runs: Runs, *statuses: Status) -> Any:
    return functools.reduce(operator.or_, (runs.status == status.value for status in statuses))


def _statuses(runs: Runs, theory: Expectation, eps: float) -> dict[str, Comparison]:
    """Each status against its definition, on the numbers that the run and theory give."""
    xp, first, last = namespace(runs, theory), runs.initial_grad_norm, runs.grad_norm
    converged, completed = _ended(runs, Status.CONVERGED), _ended(runs, Status.COMPLETED)
    spent, stalled = _ended(runs, Status.MAX_STEPS), _ended(runs, Status.STALLED)
    diverged, non_finite = _ended(runs, Status.DIVERGED), _ended(runs, Status.NON_FINITE)
    pruned = _ended(runs, Status.PRUNED)
    is_finite = xp.isfinite(last) & xp.isfinite(runs.value)
    most_first = first + xp.nan_to_num(theory.initial_grad_norm.slack, posinf=0)
    threshold, budget = runs.atol + runs.tol * most_first, xp.fmin(runs.max_steps, runs.fixed_steps)
    has_met_tol = theory.is_quadratic & (runs.has_until == 0)
    has_met_tol &= last < 0.999 * (runs.atol + runs.tol * first)
    is_far = (runs.by_default == 1) & (theory.distance > 30 * eps**0.5)
    has_grown = theory.is_quadratic & (theory.distance > 0) & (last > 1e5 * first)
    has_goal = converged | spent | stalled
    of_other_kind = xp.where(
        has_goal, runs.fixed_steps, xp.where(completed, runs.max_steps, xp.nan)
    )
    return {
        "above_tol": _never(converged & (last > 1.001 * threshold), last, threshold),
        "met_tol": _never((spent | stalled | pruned) & has_met_tol, last, threshold, runs.steps),
        "far": _never(converged & is_far, theory.distance, step=runs.steps),
        "grown": _never(converged & has_grown, last, first),
        "not_grown": _never(diverged & is_finite & (last <= first), last, first),
        "not_finite": _never(
            (has_goal | completed | pruned) & ~xp.isfinite(last), last, step=runs.steps
        ),
        "finite": _never(non_finite & theory.is_quadratic & is_finite, last),
        "moving": _never(stalled & (theory.last_step > 4), theory.last_step, step=runs.steps),
        "budget": _never((spent | completed) & (runs.steps < budget), runs.steps, budget),
        "kind": _never(~xp.isnan(of_other_kind) | (pruned & (runs.steps >= budget)), runs.status),
    }


def _rates(runs: Runs, theory: Expectation, has_window: Any) -> tuple[dict[str, Comparison], Any]:
    """The measured rate against the predicted one, and whether it has settled enough for that."""
    xp, (rate, rounding) = namespace(runs, theory), theory.rate
    gap, fall = abs(1 - rate), runs.grad_norm / runs.initial_grad_norm
    settled = theory.rate_error < SETTLED * gap
    # A rate is withheld unless the whole run bears it out, so only then is a NaN a fault.
    factor = rate**theory.period  # the fit is of whole periods
    error, room = theory.rate_error * theory.period * factor / rate, abs(1 - factor)
    # Beside a real root the drift is of the second order in the other modes' distance.
    steady = xp.where(theory.is_wave, 1, 8) * DRIFT * room
    is_plain = (error < xp.minimum(ACCURACY, steady) * room / 4) & (factor > 0.1)
    is_plain &= (runs.rate_step == runs.steps) | (~theory.is_wave & (rate < 1))
    is_plain &= xp.where(rate < 1, fall < xp.maximum(rate ** (runs.steps / 2), 1e-4), fall > 1e4)
    settled &= (is_plain & has_window) | ~xp.isnan(runs.rate)
    wanted = Bounded(rate, runs.rtol * gap + theory.rate_error + rounding)
    is_low = (runs.rate < xp.minimum(theory.step_ratio, 1) - 0.1) & (runs.rate > 0)
    recorded = runs.predicted_rate
    return {
        "rate": _within(settled, runs.rate, wanted, runs.rate_step),
        "below": _never(is_low, runs.rate, theory.step_ratio, runs.rate_step),
        "predicted_rate": _within(xp.isfinite(recorded) & (rate > 0), recorded, theory.rate, 0),
    }, settled


def _claim(
    name: str, runs: Runs, theory: Expectation, by_theory: Any, eps: float
) -> dict[str, Comparison]:
    """A claim against the recurrence that a run was shown to follow, or else against its measured
    rate, or else against the mean rate at which its gradient fell."""
    xp, claim, (rate, slack) = namespace(runs, theory), getattr(runs, name), theory.rate
    # Rounding may raise a double root a long way, but cannot lower the rate as far.
    slack = xp.where(rate > claim, xp.fmin(slack, rate - theory.least_rate), slack)
    gap = xp.nan_to_num(abs(1 - claim))

    def held(chosen: Any, found: Any, margin: Any, step: Any) -> Comparison:
        wanted = Bounded(claim, runs.rtol * gap + margin)
        return _within(chosen, found, wanted, step, above=name == "at_most")

    noise = 8 * eps + xp.minimum(ACCURACY * gap, eps**0.5)
    measured = ~by_theory & ~xp.isnan(runs.rate)
    mean = (runs.grad_norm / runs.initial_grad_norm) ** (1 / runs.steps)
    by_mean = ~by_theory & ~measured & (runs.steps > 0) & ~xp.isnan(mean)
    # A run that is still going may have stopped contracting long ago, so its mean can only fail.
    ended_well = _ended(runs, Status.CONVERGED, Status.COMPLETED, Status.STALLED)
    is_excused = (by_mean & ended_well) | _ended(runs, Status.PRUNED)
    return {
        f"{name} cycle": held(measured & (runs.rate == 1), runs.rate, noise, runs.rate_step),
        f"{name} rate": held(measured, runs.rate, noise, runs.rate_step),
        f"{name} asymptote": held(by_theory, rate, slack, runs.steps),
        f"{name} mean": held(by_mean, mean, noise, runs.steps),
        f"{name} unmeasured": _never(~by_theory & ~measured & ~is_excused),
    }
