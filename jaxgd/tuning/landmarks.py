"""The best step size and the edge of stability in a sweep, as found and as predicted."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from jaxgd.methods.base import Recurrence
from jaxgd.status import Status
from jaxgd.sweeps.dataset import RECURRENCE_VARIABLES
from jaxgd.theory.roots import roots, stable_curvature

STEP_NAMES = ("step_size", "learning_rate")
_NAMES = ("best_step", "best_rate", "edge")


def landmarks(runs: xr.Dataset, along: str = "step_size") -> xr.Dataset:
    """Read the landmarks of a sweep's step-size axis, for each setting of its other axes.

    Returns:
        `best_step`, `best_rate` and `edge`, from the measured rates alone, and NaN where the
        grid does not show them. Where theory applies and the axis is the step size, also
        `predicted_best_step`, `predicted_best_rate` and `predicted_edge`; under a schedule or
        on minibatches these are read from the predicted rates on the grid. If a range of steps
        shares the best rate, as with heavy ball, the best step is the middle of it. If no
        rate inside the edge has settled, it is the step under which the gradient fell fastest.
    """
    if along not in runs["rate"].dims:
        raise ValueError(f"along: the sweep has no axis {along!r}, only {runs['rate'].dims}")
    runs = runs.sortby(along)
    rate = runs["rate"].where(runs["status"] != Status.NON_FINITE)
    marks = _read(_found, rate, along)
    if "initial_grad_norm" in runs:  # the first release did not record it
        mean_rate = (runs["grad_norm"] / runs["initial_grad_norm"]) ** (1 / runs["steps"])
        by_gradient = _read(_found, mean_rate, along)["best_step"].where(marks["edge"].notnull())
        marks["best_step"] = marks["best_step"].fillna(by_gradient)
    return marks.assign(predictions(runs, along))


def predictions(runs: xr.Dataset, along: str) -> dict[str, xr.DataArray]:
    """The predicted landmarks of runs that are sorted `along`, if there are any."""
    if "predicted_rate" not in runs or along not in runs["predicted_rate"].dims:
        return {}
    if RECURRENCE_VARIABLES.gain not in runs:
        marks = _from_predicted_rates(runs, along)
    elif _is_step_size(runs, along):
        marks = _in_closed_form(runs, along)
        if runs[RECURRENCE_VARIABLES.gain].isnull().any() or "max_stable_step" in runs:
            marks = marks.fillna(_from_predicted_rates(runs, along))
    else:
        return {}
    return {f"predicted_{name}": marks[name] for name in _NAMES}


def _from_predicted_rates(runs: xr.Dataset, along: str) -> xr.Dataset:
    marks = _read(_crossed, runs["predicted_rate"], along)
    if "max_stable_step" in runs and along in STEP_NAMES:  # unless a builder has rescaled it
        exact = runs["max_stable_step"].broadcast_like(runs["predicted_rate"]).max(along)
        agrees = (runs[along] < exact) == (runs["predicted_rate"] < 1)
        marks["edge"] = exact.where(agrees.all(along), marks["edge"])
    return marks


def _read(fn: Callable[..., Any], rates: xr.DataArray, along: str) -> xr.Dataset:
    dims: Any = {"input_core_dims": [[along]] * 2, "output_core_dims": [[]] * 3}
    marks = xr.apply_ufunc(fn, rates[along], rates, vectorize=True, **dims)
    return xr.Dataset(dict(zip(_NAMES, marks, strict=True)))


def _in_closed_form(runs: xr.Dataset, along: str) -> xr.Dataset:
    last = runs.isel({along: int(np.nanargmax(runs[along].values))})
    gain, momentum, lag = (last[name] for name in RECURRENCE_VARIABLES[:3])
    inputs = xr.broadcast(gain / last[along], momentum, lag / last[along], *curvature_range(last))
    marks = xr.apply_ufunc(predicted_landmarks, *inputs, output_core_dims=[[]] * 3)
    return xr.Dataset(dict(zip(_NAMES, marks, strict=True))).drop_vars(along)


def curvature_range(runs: xr.Dataset) -> tuple[xr.DataArray, xr.DataArray]:
    """The least and the greatest eigenvalue among the modes that are present in the start."""
    present = runs["eigenvalues"].where(runs["modal_gradient"] != 0)
    return present.min("mode"), present.max("mode")


def _crossed(steps: np.ndarray, rates: np.ndarray) -> tuple[float, float, float]:
    """The landmarks of exact rates. The edge is the first, as a schedule may have several."""
    best_step, best_rate, _ = _found(steps, rates)
    for place in np.flatnonzero((rates[:-1] < 1) & (rates[1:] >= 1))[:1]:
        near = slice(place, place + 2)
        return best_step, best_rate, float(np.interp(1, rates[near], steps[near]))
    return best_step, best_rate, np.nan


def _is_step_size(runs: xr.Dataset, along: str) -> bool:
    """Whether the axis scales the step and changes nothing else."""
    gain, momentum, lag = (runs[name] for name in RECURRENCE_VARIABLES[:3])
    moving = runs[along].where(runs[along] != 0)
    for constant in (gain / moving, momentum + 0 * moving, lag / moving):
        if (constant.max(along) - constant.min(along) > 1e-5 * abs(constant).max(along)).any():
            return False
    return along not in runs["eigenvalues"].dims


def _found(steps: np.ndarray, rates: np.ndarray) -> tuple[float, float, float]:
    stable, edge = np.flatnonzero(rates < 1), _edge(steps, rates)
    if not stable.size:
        return np.nan, np.nan, edge
    best = rates[stable].min()
    ties = steps[rates <= best + 30 * np.finfo(rates.dtype).eps ** 0.5 * (1 - best)]
    return (ties[0] + ties[-1]) / 2, best, edge


def _edge(steps: np.ndarray, rates: np.ndarray) -> float:
    """The edge, found by following the rate back to 1 from where it rises smoothly beyond.

    Runs on either side of it may have no rate, since theirs had not settled.
    """
    inside = np.flatnonzero(rates < 1).max(initial=0)
    beyond = inside + np.flatnonzero(rates[inside:] >= 1)[:2]
    if len(beyond) < 2 or beyond[0] == 0:
        return np.nan
    (a, b), (rate_a, rate_b) = steps[beyond], rates[beyond]
    slope = (rate_b - rate_a) / (b - a)
    edge = a - (rate_a - 1) / slope if slope > 0 else a
    return max(edge, steps[inside]) if rates[inside] < 1 or edge > steps[0] else np.nan


def predicted_landmarks(
    gain: np.ndarray, momentum: np.ndarray, lag: np.ndarray, mu: np.ndarray, L: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The best step, its rate and the edge. `gain` and `lag` are those of a unit step."""

    def rate(step: np.ndarray) -> np.ndarray:
        recurrence = Recurrence(gain * step, momentum, lag * step)
        return np.maximum(roots(recurrence, mu).larger, roots(recurrence, L).larger)

    edge = stable_curvature(Recurrence(gain, momentum, lag)) / L
    edge = np.where(edge > 0, edge, np.nan)
    # The rate falls, may stay level, and rises: find where it stops falling and starts rising.
    nudge = np.clip(1e-14 * L / mu, 1e-6, 0.1)
    left = _bisect(lambda step: rate(step * (1 + nudge)) >= rate(step), edge)
    right = _bisect(lambda step: rate(step) > rate(step * (1 - nudge)), edge)
    best = (left + right) / 2
    return best, rate(best), edge


def _bisect(holds: Callable[[np.ndarray], np.ndarray], high: np.ndarray) -> np.ndarray:
    low = np.zeros_like(high)
    for _ in range(50):
        middle = (low + high) / 2
        above = holds(middle)
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return high
