"""Assertions that a run did what theory says it must."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import chex
import jax
import numpy as np
import xarray as xr

from jaxgd import checks
from jaxgd.methods.base import Method, Recurrence
from jaxgd.problems.base import Modes, Problem
from jaxgd.solver.solution import Solution
from jaxgd.sweeps.dataset import MEASURED, MODE_VARIABLES, RECURRENCE_VARIABLES
from jaxgd.theory.expectation import Expectation, expect

Claim: TypeAlias = float | np.ndarray | xr.DataArray | Callable[..., Any] | None

_NUMBERS_AT_A_TIME = 2**15
_CELLS_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class Checked:
    """How much an assertion looked at.

    Attributes:
        runs: how many it was given.
        checked: how many of them it could check in some way.
        rates: how many had their measured rate checked.
    """

    runs: int
    checked: int
    rates: int

    def __str__(self) -> str:
        return f"checked {self.checked:,} of {self.runs:,} runs, and the rate of {self.rates:,}"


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
    problem: Problem | None = None,
    method: Method | None = None,
) -> Checked:
    """Assert that a sweep or a single run contracted as its eigenvalues predict.

    Every run, a diverging one too, must end on the gradient norm that theory gives for its last
    step, to within rounding. Wherever theory says that the measured rate has settled, that must
    match the predicted rate as well, and a NaN fails.

    Args:
        runs: from `sweep`, whole or in part, or from `solve`.
        expected: the rate you expect: a number, an array, or a function of grid names.
        at_most: likewise, a rate that must not be exceeded. Where a run has not settled, these
            two are held against the prediction that it has just been shown to follow. Where
            there is no theory, they are held against every measured rate.
        rtol: the error allowed in a rate, as a share of its distance from 1.
        problem: for a `Solution` that came out of `jit` or `vmap`, the problem it solved.
        method: likewise, its method.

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
    runs = _as_dataset(runs, problem, method)
    cells = runs["steps"]
    rate, real = _flat(runs["rate"], cells), cells.notnull().values.ravel()  # `where` leaves NaN
    if np.isnan(rate[real]).all():
        _fail(
            "nothing could be checked: "
            + ("every rate is NaN" if real.any() else "there are no runs")
        )

    theory = _expectation(runs, cells)
    predicted = _flat(runs["predicted_rate"], cells) if "predicted_rate" in runs else theory.rate
    verified, settled = np.isfinite(theory.grad_norm_slack), np.isfinite(theory.rate_slack)
    margin = theory.rate_slack + theory.rate_rounding
    grad_norm = _flat(runs["grad_norm"], cells)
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
            follows = verified & ~settled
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

    report = Checked(int(real.sum()), int((verified | measured).sum()), int(measured.sum()))
    if not report.checked:
        _fail(
            "nothing could be checked: theory needs a quadratic problem, a method with a "
            "recurrence and a run that rounding does not swamp. Pass expected= or at_most=, or "
            "problem= and method= for a solution that came out of jit or vmap"
        )
    misses = np.stack([comparison.misses() for comparison in comparisons])
    _assert_within_slack(misses, _failures(comparisons, misses, cells, report))
    return report


def _assert_within_slack(misses: np.ndarray, message: str) -> None:
    worst = float(misses.max())
    chex.assert_scalar_in(worst, 0, 1, custom_message=message, include_default_message=False)


def _fail(message: str) -> None:
    _assert_within_slack(np.array(np.inf), message)


def _slack(chosen: np.ndarray, wanted: np.ndarray, rtol: float, margin: Any) -> np.ndarray:
    return np.where(chosen, rtol * np.abs(1 - wanted) + margin, np.inf)


def _flat(variable: xr.DataArray, cells: xr.DataArray) -> np.ndarray:
    return variable.variable.set_dims(dict(cells.sizes)).values.ravel()


def _as_dataset(runs: Any, problem: Problem | None, method: Method | None) -> xr.Dataset:
    if isinstance(runs, xr.Dataset):
        if missing := [name for name in ("steps", "grad_norm", "rate") if name not in runs]:
            raise ValueError(f"runs has no {missing[0]!r}: pass a result of jaxgd.sweep")
        return runs
    if not isinstance(runs, Solution):
        raise TypeError(
            f"runs must come from jaxgd.sweep or jaxgd.solve, not {type(runs).__name__}"
        )
    if checks.is_traced(runs):
        raise TypeError("runs is traced: call assert_contraction outside jit and vmap")
    dims = [f"run_{axis}" for axis in range(np.ndim(runs.steps))]
    dataset = xr.Dataset({name: (dims, np.asarray(getattr(runs, name))) for name in MEASURED})
    own_problem, own_method = runs.origin or (None, None)
    problem, method = problem or own_problem, method or own_method
    recurrence = method.recurrence() if isinstance(method, Method) else None
    basis = None if problem is None or recurrence is None else problem.eigenbasis()
    if basis is not None and recurrence is not None:
        for name, values in zip(MODE_VARIABLES, basis.modes, strict=True):
            dataset[name] = (["mode"] * np.ndim(values), np.asarray(values))
        for name, values in zip(RECURRENCE_VARIABLES, recurrence, strict=True):
            dataset[name] = (dims, np.broadcast_to(values, np.shape(runs.steps)))
    return dataset


def _expectation(runs: xr.Dataset, cells: xr.DataArray) -> Expectation:
    """Theory for every run, in float64 and a few thousand modes at a time."""
    result = Expectation(*np.full((len(Expectation._fields), cells.size), np.inf))
    if not all(name in runs for name in (*MODE_VARIABLES, *RECURRENCE_VARIABLES, "rate_step")):
        return result
    per_mode = [runs[name].transpose(..., "mode") for name in MODE_VARIABLES[:2]]
    layout = per_mode[0].isel(mode=0)
    rows = _flat(layout.copy(data=np.arange(layout.size).reshape(layout.shape)), cells)
    eigenvalues, gradient = (v.values.reshape(layout.size, -1).astype(float) for v in per_mode)
    scalars = [
        _flat(runs[name], cells).astype(float)
        for name in (*MODE_VARIABLES[2:], *RECURRENCE_VARIABLES)
    ]
    steps, rate_step = (_flat(runs[name], cells) for name in ("steps", "rate_step"))
    known = np.flatnonzero(np.isfinite([*scalars, steps]).all(axis=0))

    size = max(1, min(_NUMBERS_AT_A_TIME // gradient.shape[1], 1 << (len(known) - 1).bit_length()))
    device = jax.devices("cpu")[0] if jax.default_backend() == "tpu" else None  # it lacks float64
    with jax.enable_x64(True), jax.default_device(device):
        for first in range(0, len(known), size):
            chosen = np.resize(known[first : first + size], size)
            # Problems of fewer unknowns are padded with NaN.
            spectrum = [np.nan_to_num(table[rows[chosen]]) for table in (eigenvalues, gradient)]
            modes = Modes._make(spectrum + [column[chosen] for column in scalars[:-3]])
            modes = modes._replace(coupled=modes.coupled > 0)
            recurrence = Recurrence(*(column[chosen] for column in scalars[-3:]))
            counts = (column[chosen].astype(np.int64) for column in (steps, rate_step))
            for column, values in zip(result, expect(modes, recurrence, *counts), strict=True):
                column[chosen] = values
    return result


def _claimed(name: str, claim: Any, runs: xr.Dataset, cells: xr.DataArray) -> np.ndarray:
    if callable(claim):
        parameters = inspect.signature(claim).parameters.values()
        names = [p.name for p in parameters if p.name in runs.coords or p.default is p.empty]
        if missing := [n for n in names if n not in runs.coords]:
            raise ValueError(f"{name} takes {missing[0]!r}, but the grid has {list(runs.coords)}")
        fn = np.vectorize(lambda *values: claim(**dict(zip(names, values, strict=True))), [float])
        claim = xr.apply_ufunc(fn, *(runs[n] for n in names)) if names else claim()
    try:
        if isinstance(claim, xr.DataArray):
            return _flat(xr.align(cells, claim, join="left")[1], cells).astype(float)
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
