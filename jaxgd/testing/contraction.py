"""Measured contraction against the prediction from eigenvalues."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xarray as xr

from jaxgd import checks
from jaxgd.problems.base import Problem
from jaxgd.solver.solution import Solution
from jaxgd.sweeps.dataset import DERIVED_VARIABLE
from jaxgd.testing.failure import assert_within_slack, fail_as_empty
from jaxgd.testing.records import as_record, expectations, grid_names, per_cell
from jaxgd.testing.replay import add_replays

Claim: TypeAlias = float | np.ndarray | xr.DataArray | Callable[..., Any] | None

_CELLS_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class Checked:
    """How much an assertion looked at.

    Attributes:
        runs: how many it was given.
        checked: how many of them it could check in some way.
        rates: how many had their measured rate checked.
        self_derived: how many were held against a prediction derived from the method's own step.
            That cannot show a fault in the step; `expected` and `at_most` can.
    """

    runs: int
    checked: int
    rates: int
    self_derived: int = 0

    def __str__(self) -> str:
        text = f"checked {self.checked:,} of {self.runs:,} runs, and the rate of {self.rates:,}"
        if self.self_derived:
            text += f"; for {self.self_derived:,} the prediction is self-derived, from the step"
        return text


class _Comparison(NamedTuple):
    """One entry per run. A run with infinite slack is left out."""

    quantity: str
    found: np.ndarray
    source: str
    wanted: np.ndarray
    slack: np.ndarray
    one_sided: bool = False

    @np.errstate(all="ignore")
    def misses(self) -> np.ndarray:
        """The error in units of the slack, so that up to 1 passes. NaN does not."""
        error = self.found - self.wanted
        error = np.maximum(error, 0) if self.one_sided else np.abs(error)
        miss = np.nan_to_num(np.where(error == 0, 0, error / self.slack), nan=np.inf, posinf=np.inf)
        return np.where(self.slack == np.inf, 0, miss)


def assert_contraction(
    runs: xr.Dataset | Solution,
    expected: Claim = None,
    at_most: Claim = None,
    *,
    rtol: float = 0.01,
    problem: Problem | Callable[..., Problem] | None = None,
    method: Any = None,
) -> Checked:
    """Assert that a sweep or a single run contracted as its eigenvalues predict.

    Every run, a diverging one too, must end on the gradient norm that theory gives for its last
    step, to within rounding. Wherever theory says that the measured rate has settled, that must
    match the predicted rate as well, and a NaN fails. If the problem is not quadratic, the rate is
    that of the Hessian at the minimiser which the run has come near.

    Args:
        runs: from `sweep`, whole or in part, or from `solve`.
        expected: the rate you expect: a number, an array, or a function of grid names.
        at_most: likewise, a rate that must not be exceeded. Where a run has not settled, these
            two are held against the prediction that it has just been shown to follow. Where
            there is no theory, they are held against every measured rate.
        rtol: the error allowed in a rate, as a share of its distance from 1.
        problem: for a `Solution` that came out of `jit` or `vmap`, the problem it solved. For a
            sweep on a problem that is not quadratic, that problem or its builder.
        method: likewise, the method or its builder.

    Returns:
        How many runs were checked.

    Raises:
        AssertionError: naming the worst runs, or saying that nothing could be checked.

    >>> import jaxgd
    >>> solution = jaxgd.solve(jaxgd.quadratic([1, 4], [1, 4]), jaxgd.gd(0.4), tol=1e-2)
    >>> print(jaxgd.assert_contraction(solution, expected=0.6))
    checked 1 of 1 runs, and the rate of 1
    """
    rtol = checks.at_least("rtol", rtol, 0)
    record = as_record(runs, problem, method)
    runs = record.runs
    cells = runs["steps"]
    rate, real = per_cell(runs["rate"], cells), cells.notnull().values.ravel()  # `where` leaves NaN
    if np.isnan(rate[real]).all():
        fail_as_empty("every rate is NaN" if real.any() else "there are no runs")

    theory = expectations(runs, cells)
    on_record = theory.rate != np.inf
    derived = per_cell(runs.get(DERIVED_VARIABLE, xr.DataArray(False)), cells) == 1
    refusal = add_replays(theory, derived, record)
    predicted = theory.rate
    if "predicted_rate" in runs:
        predicted = np.where(on_record, per_cell(runs["predicted_rate"], cells), predicted)
    verified, settled = np.isfinite(theory.grad_norm_slack), np.isfinite(theory.rate_slack)
    margin = theory.rate_slack + theory.rate_rounding
    grad_norm = per_cell(runs["grad_norm"], cells)
    grad_norm = np.where(theory.overflows == 1, np.fmin(grad_norm, theory.grad_norm), grad_norm)
    comparisons = [
        _Comparison(
            "gradient norm", grad_norm, "predicted", theory.grad_norm, theory.grad_norm_slack
        ),
        _Comparison("rate", rate, "predicted", predicted, _slack(settled, predicted, rtol, margin)),
    ]
    measured = settled.copy()
    for name, claim in (("expected", expected), ("at_most", at_most)):
        if claim is not None:
            wanted = _claimed(name, claim, runs, cells)
            follows = verified & ~settled & (on_record | np.isfinite(predicted))
            direct = real & ~follows
            floor = 8 * np.finfo(np.float32 if runs["rate"].dtype == np.float32 else float).eps
            for quantity, found, slack in (
                ("rate", rate, _slack(direct, wanted, rtol, np.where(settled, margin, floor))),
                ("asymptotic rate", predicted, _slack(follows, wanted, rtol, theory.rate_rounding)),
            ):
                comparisons.append(
                    _Comparison(quantity, found, name, wanted, slack, name == "at_most")
                )
            measured |= direct

    counted = (real, verified | measured, measured, (verified | settled) & derived)
    report = Checked(*(int(mask.sum()) for mask in counted))
    if not report.checked:
        fail_as_empty(
            f"{refusal}. Pass expected= or at_most=, to check the measured rate"
            if refusal
            else "theory needs a linear method and a run that neither rounding nor chaos swamps. "
            "Pass problem= and method= for a sweep on a problem that is not quadratic, or for a "
            "solution that came out of jit or vmap; or else pass expected= or at_most="
        )
    misses = np.stack([comparison.misses() for comparison in comparisons])
    assert_within_slack(misses, _failures(comparisons, misses, cells, report))
    return report


def _slack(chosen: np.ndarray, wanted: np.ndarray, rtol: float, margin: Any) -> np.ndarray:
    return np.where(chosen, rtol * np.abs(1 - wanted) + margin, np.inf)


def _claimed(name: str, claim: Any, runs: xr.Dataset, cells: xr.DataArray) -> np.ndarray:
    if callable(claim):
        names = grid_names(name, claim, runs)
        fn = np.vectorize(lambda *values: claim(**dict(zip(names, values, strict=True))), [float])
        claim = xr.apply_ufunc(fn, *(runs[n] for n in names)) if names else claim()
    try:
        if isinstance(claim, xr.DataArray):
            return per_cell(xr.align(cells, claim, join="left")[1], cells).astype(float)
        return np.broadcast_to(np.asarray(claim, float), cells.shape).ravel()
    except ValueError as error:
        raise ValueError(f"{name} does not fit the runs, {dict(cells.sizes)}: {error}") from None


def _failures(
    comparisons: list[_Comparison], misses: np.ndarray, cells: xr.DataArray, report: Checked
) -> str:
    worst = misses.max(axis=0)
    failed = np.flatnonzero(worst > 1)
    lines = [f"{len(failed):,} of {report.checked:,} checked runs do not contract as they should:"]
    for cell in failed[np.argsort(-worst[failed], kind="stable")[:_CELLS_SHOWN]]:
        c = comparisons[misses[:, cell].argmax()]
        run = cells[np.unravel_index(cell, cells.shape)]
        labels = [f"{name}={_shown(label.item())}" for name, label in run.coords.items()]
        lines.append(
            f"  {', '.join(labels) or f'run {cell}'}: {c.quantity} {c.found[cell]:.9g} at step "
            f"{int(run)}, {c.source} {c.wanted[cell]:.9g} ± {c.slack[cell]:.2g}"
        )
    return "\n".join(lines)


def _shown(label: Any) -> str:
    return f"{label:.6g}" if isinstance(label, float) else repr(label)
