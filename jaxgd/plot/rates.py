"""Measured rates over predicted ones."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from jaxgd.plot import grids, style
from jaxgd.status import Status

_MOST_CURVES = 4
_ROUNDING = 30  # a rate within so many epsilons of 1 is that of a run on the edge


def rates(runs: xr.Dataset, ax: Axes | None = None, *, along: str | None = None) -> Axes:
    """The measured contraction 1 − ρ over the predicted one, for up to four curves of a sweep.

    Runs that did not converge have open markers, and those that did not contract lie along the
    lower edge. One whose rate had not settled is left out, as are curves that have mostly such.

    Args:
        runs: from `sweep`.
        ax: new axes by default.
        along: the step-size axis, if it is neither "step_size" nor "learning_rate".
    """
    runs, along, others = grids.arranged(runs, along)
    if len(others) > 1:
        raise ValueError(
            f"runs must have at most one axis besides {along!r}, but it has {others}; "
            "pick values of the others with .sel"
        )
    names = [f"measured, {name}" for other in others for name in grids.names_along(runs, other)]
    names, ax = names or ["measured"], style.axes(ax)
    unsettled = runs["rate"].isnull() & (runs["status"] <= Status.MAX_STEPS)
    rows = np.flatnonzero(unsettled.mean(along) < 0.5)
    rows = rows if len(rows) >= _MOST_CURVES else np.arange(len(names))
    rows = np.unique(rows[np.linspace(0, len(rows) - 1, _MOST_CURVES).round().astype(int)])
    floor = _ROUNDING * np.finfo(runs["rate"].dtype).eps
    handles, theory, endings, shown = [], [], set(), []
    for order, (index, colour) in enumerate(zip(rows, style.COLOURS, strict=False)):
        curve = runs.isel(dict.fromkeys(others, index))
        # Staggered, since curves may coincide.
        stride = max(1, curve.sizes[along] // 32)
        sample = curve.isel({along: slice(stride * (2 * order + 1) // 8, None, stride)})
        x, gap, status = sample[along].values, 1 - sample["rate"].values, sample["status"].values
        dots: dict[str, Any] = {"color": colour, "markersize": 4, "linestyle": ""}
        contracts = (gap > floor) & ~np.isin(status, [Status.DIVERGED, Status.NON_FINITE])
        good = contracts & (status <= Status.COMPLETED)
        handles += ax.plot(x[good], gap[good], marker="o", label=names[index], **dots)
        shown += gap[contracts].tolist()
        for outcome, ending in style.UNCONVERGED.items():
            if (ended := status == outcome).any():
                hollow: dict[str, Any] = dots | {"marker": ending.marker, "mfc": "white"}
                ax.plot(x[ended & contracts], gap[ended & contracts], **hollow)
                below = x[ended & ~contracts & ~(np.isnan(gap) & (outcome == Status.MAX_STEPS))]
                edge = np.full(len(below), 0.02 + 0.03 * order)
                hollow["markersize"] = 6 if outcome >= Status.DIVERGED else 4
                ax.plot(below, edge, transform=ax.get_xaxis_transform(), **hollow)
                endings.add(outcome)
        if "predicted_rate" in runs:
            predicted = 1 - curve["predicted_rate"].broadcast_like(curve[along])
            predicted = predicted.where(predicted > floor)
            theory = ax.plot(curve[along], predicted, label="predicted", **style.THEORY)
    ax.set(yscale="log", ylabel="contraction per step, 1 − ρ")
    if shown:  # the prediction falls to zero at the edge, and must not take the axis with it
        ax.set_ylim(bottom=min(shown) / (3 * (max(shown) / min(shown)) ** 0.1))
        ax.set_ylim(top=min(ax.get_ylim()[1], 2))
    grids.setting_axis(ax, "x", runs[along])
    style.legend(ax, [*handles, *theory, *map(style.ending_key, sorted(endings))])
    return ax
