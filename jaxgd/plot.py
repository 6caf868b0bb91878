"""Pictures of a sweep. Each function draws on matplotlib axes and returns them."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke

from jaxgd.status import Status
from jaxgd.tuning import landmarks

_LABELS = {"step_size": "step size α", "kappa": "condition number κ", "momentum": "momentum β"}
# Apart in lightness too, for colour-blind readers and for print.
_UNCONVERGED = {
    Status.MAX_STEPS: ("unfinished", "#ececec"),
    Status.STALLED: ("stalled", "#f6dcb8"),
    Status.DIVERGED: ("diverged", "#9c9c9c"),
    Status.NON_FINITE: ("not finite", "#000000"),
}
_CURVE_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")
_HALO = [withStroke(linewidth=2.2, foreground="white")]
_EDGE: dict[str, Any] = {"color": "black", "linewidth": 1.3, "label": "predicted edge of stability"}
_OPTIMUM: dict[str, Any] = {
    "color": "#d55e00",
    "linewidth": 1.3,
    "linestyle": "--",
    "label": "predicted best step",
}


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # noqa: PLC0415 (importing it picks a window system)

    return pyplot.subplots(layout="constrained")[1]


def _other_axis(runs: xr.Dataset, along: str) -> str | None:
    dims = [str(dim) for dim in runs["steps"].dims]
    if along not in dims or len(dims) > 2:
        raise ValueError(
            f"runs must have the axis {along!r} and at most one more, but it has {dims}; "
            "name the step-size axis with along=, and pick values of the others with .sel"
        )
    return next((dim for dim in dims if dim != along), None)


def _is_geometric(values: np.ndarray) -> bool:
    return len(values) > 2 and values[0] > 0 and np.median(values) < 0.35 * values[-1]


def _cell_edges(values: np.ndarray) -> np.ndarray:
    if _is_geometric(values):
        return np.exp(_midpoints(np.log(values)))
    return _midpoints(values) if len(values) > 1 else values[0] + np.array([-0.5, 0.5])


def _midpoints(values: np.ndarray) -> np.ndarray:
    padded = np.pad(values.astype(float), 1, "reflect", reflect_type="odd")
    return (padded[1:] + padded[:-1]) / 2


def _step_axis(ax: Axes, runs: xr.Dataset, along: str) -> None:
    steps = runs[along].values
    ax.set_xlabel(_LABELS.get(along, along), parse_math=False)
    if _is_geometric(steps):
        ax.set_xscale("log")
    else:
        ax.ticklabel_format(axis="x", scilimits=(-2, 4), useMathText=True)
    ax.set_xlim(*_cell_edges(steps)[[0, -1]])


def _legend(ax: Axes, extra: list[Patch]) -> None:
    handles = ax.get_legend_handles_labels()[0] + extra
    legend = ax.legend(
        handles=handles, loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=2, frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


def phase_diagram(runs: xr.Dataset, ax: Axes | None = None, *, along: str = "step_size") -> Axes:
    """Steps to converge against the step size, with the predicted edge and optimum.

    A sweep over one more axis, such as κ, gives a map; over step sizes alone, a curve.
    """
    other, ax = _other_axis(runs, along), _axes(ax)
    runs = runs.sortby(list(runs["steps"].dims))
    marks = landmarks(runs, along)
    steps = runs["steps"].where(runs["status"] <= Status.COMPLETED).clip(min=1)
    status, x = runs["status"].transpose(..., along).values, _cell_edges(runs[along].values)
    if other is None:
        y, place = np.array([0, 1]), ax.get_xaxis_transform()
        ax.plot(runs[along], steps, color=_CURVE_COLOURS[0], linewidth=2, label="converged")
        top = float(runs["steps"].max())
        ax.set(
            yscale="log",
            ylabel="steps to converge",
            ylim=(float(steps.fillna(top).min()) / 2, 1.5 * top),
        )
    else:
        y, place = _cell_edges(runs[other].values), ax.transData
        ax.set_ylabel(_LABELS.get(other, other), parse_math=False)
        ax.set_yscale("log" if _is_geometric(runs[other].values) else "linear")
        if steps.notnull().any():
            values = steps.transpose(other, along)
            mesh = ax.pcolormesh(x, y, values, norm=LogNorm(), cmap="viridis_r", rasterized=True)
            ax.figure.colorbar(mesh, ax=ax, label="steps to converge", pad=0.02)

    patches = []
    for outcome, (label, colour) in _UNCONVERGED.items():
        if (status == outcome).any():
            cells = np.atleast_2d(np.where(status == outcome, 1, np.nan))
            ax.pcolormesh(
                x, y, cells, cmap=ListedColormap([colour]), transform=place, rasterized=True
            )
            patches.append(Patch(facecolor=colour, edgecolor="#555555", linewidth=0.5, label=label))
    for name, style in (("predicted_edge", _EDGE), ("predicted_best_step", _OPTIMUM)):
        if name in marks and other is None:
            ax.axvline(float(marks[name]), path_effects=_HALO, **style)
        elif name in marks:
            ax.plot(marks[name], runs[other], path_effects=_HALO, **style)
    _step_axis(ax, runs, along)
    _legend(ax, patches)
    return ax


def rates(runs: xr.Dataset, ax: Axes | None = None, *, along: str = "step_size") -> Axes:
    """The measured contraction 1 − ρ over the predicted one, for up to four curves of a sweep."""
    other, ax = _other_axis(runs, along), _axes(ax)
    runs = runs.sortby(list(runs["steps"].dims))
    count = 1 if other is None else runs.sizes[other]
    rows = np.unique(np.linspace(0, count - 1, len(_CURVE_COLOURS)).round().astype(int))
    for order, (index, colour) in enumerate(zip(rows, _CURVE_COLOURS, strict=False)):
        curve = runs if other is None else runs.isel({other: index})
        label = "measured"
        if other is not None:
            value = curve[other].item()
            shown = f"{float(f'{value:.3g}'):,g}"
            label = f"measured, {_LABELS.get(other, other).split()[-1]} = {shown}"
        # Staggered, since curves may coincide.
        stride = max(1, curve.sizes[along] // 32)
        sample = curve.isel({along: slice(stride * (2 * order + 1) // 8, None, stride)})
        gap, ended = (
            (1 - sample["rate"]).where(sample["rate"] < 1),
            sample["status"] != Status.MAX_STEPS,
        )
        dots: dict[str, Any] = {"color": colour, "marker": "o", "markersize": 4, "linestyle": ""}
        ax.plot(sample[along], gap.where(ended), label=label, **dots)
        ax.plot(sample[along], gap.where(~ended), markerfacecolor="white", **dots)
        if "predicted_rate" in runs:
            gap = (1 - curve["predicted_rate"]).where(curve["predicted_rate"] < 1)
            ax.plot(
                curve[along],
                gap,
                "k",
                linewidth=0.8,
                label="predicted" if index == rows[-1] else None,
            )
    if (runs["status"] == Status.MAX_STEPS).any():
        ax.plot(
            [],
            [],
            "o",
            color="#555555",
            markersize=4,
            markerfacecolor="white",
            label="unfinished run",
        )
    ax.set(yscale="log", ylabel="contraction per step, 1 − ρ")
    _step_axis(ax, runs, along)
    _legend(ax, [])
    return ax
