"""The winning setting of a sweep."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from jaxgd.status import Status
from jaxgd.sweeps.dataset import saved_name

# A run that gave up is cheap, and must not win for that.
_WORST_ALLOWED: dict[Hashable, Status] = {
    "steps": Status.CONVERGED,
    "function_evaluations": Status.COMPLETED,
    "gradient_evaluations": Status.COMPLETED,
    "seconds": Status.COMPLETED,
}


def worst_allowed(metric: Hashable) -> Status:
    """The worst status with which a run is still ranked by this metric."""
    return _WORST_ALLOWED.get(metric, Status.STALLED)


def default_metric(runs: xr.Dataset) -> str:
    return "value" if "fixed_steps" in runs.attrs else "steps"


def scores(runs: xr.Dataset, metric: str | xr.DataArray) -> xr.DataArray:
    """The metric in every run, and NaN in those that failed or were pruned."""
    status = runs["status"]
    if isinstance(metric, str):
        metric = saved_name(metric)
        if metric not in runs.data_vars:
            choices = [str(name) for name, v in runs.data_vars.items() if v.dims == status.dims]
            raise ValueError(f"metric: runs has no {metric!r}, only {', '.join(choices)}")
        metric = runs[metric]
    if extra := [dim for dim in metric.dims if dim not in status.dims]:
        raise ValueError(f"metric must be one number a run, but it varies along {extra[0]!r}")
    return metric.where((status <= worst_allowed(metric.name)) & np.isfinite(metric))


def best(
    runs: xr.Dataset,
    metric: str | xr.DataArray | None = None,
    *,
    maximize: bool = False,
    per: str | Sequence[str] = (),
    over: str | Sequence[str] | None = None,
) -> xr.Dataset:
    """The runs of the setting with the best mean over seeds.

    One failed seed disqualifies a setting. A run has failed if it diverged, met a NaN or has a
    metric that is not finite; and for a count of steps or evaluations, unless it reached its goal.
    A pruned run counts as one that failed.

    Args:
        runs: from `sweep`, whole or in part.
        metric: a variable's name, or an array over the grid. By default "steps", or "value" for
            runs of a fixed length.
        maximize: prefer the greatest, as for an accuracy.
        per: axes to keep, with a winner for each of their values; NaN where there is none.
            An entry that is paired with others on one axis becomes an axis of its own.
        over: the axes to average over, which are kept too; `seed` by default.

    Returns:
        That selection from `runs`. The winning settings are its coordinates; a tie goes to the
        first in the grid.

    >>> import jaxgd
    >>> grid = {"kappa": [2.0, 10.0], "step_size": [0.5, 1.25, 1.75, 2.5], "dim": 2}
    >>> runs = jaxgd.sweep(jaxgd.conditioned_quadratic, jaxgd.gd, grid, tol=1e-3)
    >>> print(jaxgd.best(runs, per="kappa").step_size.values)
    [1.25 1.75]
    """
    if not isinstance(runs, xr.Dataset) or "status" not in runs:
        raise TypeError("runs must be a result of jaxgd.sweep, with its status")
    axes = [str(dim) for dim in runs["status"].dims]
    paired = [name for axis in axes for name in settings_on(runs, axis) if name != axis]
    per = _axes("per", per, axes + paired)
    over = [n for n in axes if n == "seed" and n not in per] if over is None else over
    over = _axes("over", over, [name for name in axes if name not in per])
    contest = [name for name in axes if name not in (*per, *over)]

    found = scores(runs, default_metric(runs) if metric is None else metric)
    cost = (-1 if maximize else 1) * found.mean(over, skipna=False)
    for name in [name for name in per if name in paired and runs[name].dims[0] in contest]:
        own = runs[name].variable
        labels = xr.DataArray(values := pd.unique(own.values), {name: values}, name)
        cost, runs = cost.drop_vars(name).where(labels == own), runs.drop_vars(name)
    if cost.isnull().all():
        codes, counts = np.unique(runs["status"].fillna(-1), return_counts=True)
        ended = [f"{n} {Status(c).name}" for c, n in zip(codes, counts, strict=True) if c >= 0]
        raise ValueError(
            f"no setting qualifies by {found.name or 'this metric'}: each has a run that failed "
            f"({', '.join(ended) or 'there are no runs'})"
        )
    winners = runs.isel(cost.fillna(np.inf).argmin(contest)) if contest else runs
    qualified = cost.notnull().any(contest)
    if qualified.all():
        return winners
    chosen = [name for axis in contest for name in settings_on(runs, axis, index=True)]
    return winners.where(qualified).assign_coords(
        {name: winners[name].variable.where(qualified.variable) for name in chosen}
    )


def settings_on(runs: xr.Dataset, axis: str, index: bool = False) -> list[str]:
    """The grid entries on an axis: those that are paired on it, or else the axis itself.

    With `index`, the axis's own labels count beside paired entries too.
    """
    names = [str(name) for name, values in runs.coords.items() if values.dims == (axis,)]
    return names if index else [name for name in names if name != axis] or names


def _axes(argument: str, names: str | Sequence[str], axes: list[str]) -> list[str]:
    names = list(map(saved_name, [names] if isinstance(names, str) else names))
    if unknown := [name for name in names if name not in axes]:
        raise ValueError(f"{argument}: {unknown[0]!r} is not among the axes {axes}")
    return names
