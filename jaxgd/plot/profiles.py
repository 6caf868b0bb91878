"""Performance profiles of methods over many problems."""

import itertools
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, PercentFormatter

from jaxgd.plot import grids, style
from jaxgd.status import Status
from jaxgd.tuning.selection import scores

_DASHES: tuple[Any, ...] = ("-", "--", "-.", ":", (0, (7, 2)), (0, (4, 1, 1, 1, 1, 1)), (0, (2, 3)))


def performance_profile(
    results: xr.Dataset, ax: Axes | None = None, *, metric: str = "gradient_evaluations"
) -> Axes:
    """For each method, the share of problems that it solves within a factor of the least cost.

    This is Dolan and Moré's profile. A run that did not reach its goal has no finite cost.

    Args:
        results: from `compare`, or any sweep with the axis `method`.
        ax: new axes by default.
        metric: the cost, such as "seconds", "steps" or "function_evaluations".
    """
    axis = grids.varying(results, "results", "method")
    solved = scores(results, metric).where(results["status"] <= Status.COMPLETED)
    costs = solved.transpose(axis, ...).fillna(np.inf).values.reshape(results.sizes[axis], -1)
    if (costs < 0).any():
        raise ValueError(f"metric: a cost cannot be negative, but {metric!r} is")
    with np.errstate(all="ignore"):
        ratios = np.where(costs == 0, 1, costs / costs.min(axis=0))
    end = 2 * ratios[np.isfinite(ratios)].max(initial=1)
    ax, handles = style.axes(ax), []
    looks = zip(itertools.cycle(style.COLOURS), itertools.cycle(_DASHES))
    for name, own, (colour, dashes) in zip(results["method"].values, ratios, looks, strict=False):
        factors = np.unique([1, *own[np.isfinite(own)], end])
        shares = (own <= factors[:, None]).mean(axis=1)
        line: Any = {"color": colour, "linestyle": dashes, "linewidth": 1.8, "label": str(name)}
        handles += ax.step(factors, shares, where="post", **line)
    ax.set_xscale("log", base=10 if end > 64 else 2)
    ax.set(xlim=(1, end), ylim=(-0.02, 1.02), ylabel="problems solved")
    ax.set_xlabel(f"{grids.label(metric)}, as a multiple of the least", parse_math=False)
    ax.xaxis.set_major_formatter(FuncFormatter(lambda factor, _: f"{factor:,g}"))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    style.legend(ax, handles, columns=4)
    return ax
