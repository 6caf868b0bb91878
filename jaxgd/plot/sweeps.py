"""Pictures of a sweep."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke

from jaxgd.plot import style
from jaxgd.status import Status
from jaxgd.tuning.landmarks import landmarks

_LABELS = {"step_size": "step size α", "kappa": "condition number κ", "momentum": "momentum β"}
_MOST_CURVES = 4
_HALO = [withStroke(linewidth=2.2, foreground="white")]
_LANDMARKS: dict[str, dict[str, Any]] = {
    "predicted_edge": {"color": "black", "label": "predicted edge of stability"},
    "predicted_best_step": {"color": "#d55e00", "linestyle": "--", "label": "predicted best step"},
}


def _arranged(runs: xr.Dataset, along: str | None) -> tuple[xr.Dataset, str, str | None]:
    """The runs with their numeric axes in order, the step-size axis, and the other one if any."""
    if not isinstance(runs, xr.Dataset):
        raise TypeError(f"runs must come from jaxgd.sweep, not be a {type(runs).__name__}")
    dims = [str(dim) for dim in runs["steps"].dims]
    along = along or ("learning_rate" if "learning_rate" in dims else "step_size")
    if along not in dims or len(dims) > 2:
        raise ValueError(
            f"runs must have the axis {along!r} and at most one more, but it has {dims}; "
            "name the step-size axis with along=, and pick values of the others with .sel"
        )
    runs = runs.sortby([dim for dim in dims if _is_numeric(runs[dim])])
    return runs, along, next((dim for dim in dims if dim != along), None)


def _is_numeric(axis: xr.DataArray) -> bool:
    return axis.dtype.kind in "fiu"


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


def _row_axis(ax: Axes, axis: xr.DataArray) -> np.ndarray:
    """Sets up the vertical axis, and returns where each row lies on it."""
    ax.set_ylabel(_LABELS.get(str(axis.name), str(axis.name)), parse_math=False)
    if _is_numeric(axis):
        ax.set_yscale("log" if _is_geometric(axis.values) else "linear")
        return axis.values
    ax.set_yticks(range(axis.size), [str(label) for label in axis.values], parse_math=False)
    return np.arange(axis.size)


def _shade_unconverged(
    ax: Axes, x: np.ndarray, y: np.ndarray, status: np.ndarray, place: Any
) -> list[Artist]:
    patches: list[Artist] = []
    for outcome, (label, fill, _) in style.UNCONVERGED.items():
        if (status == outcome).any():
            cells = np.atleast_2d(np.where(status == outcome, 1, np.nan))
            colours = ListedColormap([fill])
            ax.pcolormesh(x, y, cells, cmap=colours, transform=place, rasterized=True)
            patches.append(Patch(facecolor=fill, edgecolor="#555555", linewidth=0.5, label=label))
    return patches


def phase_diagram(runs: xr.Dataset, ax: Axes | None = None, *, along: str | None = None) -> Axes:
    """Steps to converge against the step size, with the predicted edge and optimum.

    A sweep over one more axis, such as κ, gives a map; over step sizes alone, a curve.

    Args:
        runs: from `sweep`.
        ax: new axes by default.
        along: the step-size axis, if it is neither "step_size" nor "learning_rate".
    """
    (runs, along, other), ax = _arranged(runs, along), style.axes(ax)
    marks, handles = landmarks(runs, along), []
    steps = runs["steps"].where(runs["status"] <= Status.COMPLETED).clip(min=1)
    x = _cell_edges(runs[along].values)
    success = "completed" if "fixed_steps" in runs.attrs else "converged"
    label = "steps to converge" if success == "converged" else "steps"
    if other is None:
        y, place, top = np.array([0, 1]), ax.get_xaxis_transform(), float(runs["steps"].max())
        handles += ax.plot(runs[along], steps, ".-", color=style.COLOURS[0], ms=3, label=success)
        limits = float(steps.fillna(top).clip(min=1).min()) / 2, 1.5 * max(top, 1)
        ax.set(yscale="log", ylabel=label, ylim=limits)
    else:
        rows = _row_axis(ax, runs[other])
        y, place = _cell_edges(rows), ax.transData
        if steps.notnull().any():
            values = steps.transpose(other, along)
            mesh = ax.pcolormesh(x, y, values, norm=LogNorm(), cmap="viridis_r", rasterized=True)
            ax.figure.colorbar(mesh, ax=ax, label=label, pad=0.02)

    patches = _shade_unconverged(ax, x, y, runs["status"].transpose(..., along).values, place)
    for name in filter(marks.__contains__, _LANDMARKS):
        line = {"linewidth": 1.3, "path_effects": _HALO, **_LANDMARKS[name]}
        if other is None:
            handles.append(ax.axvline(float(marks[name]), **line))
            continue
        at = marks[name].broadcast_like(runs[other]).values
        if _is_numeric(runs[other]) and len(rows) > 8:
            handles += ax.plot(at, rows, **line)
        else:  # a stroke across each row
            heights = np.c_[y[:-1], y[1:], np.full(len(rows), np.nan)]
            handles += ax.plot(at.repeat(3), heights.ravel(), **line)
    _step_axis(ax, runs, along)
    style.legend(ax, [*handles, *patches])
    return ax


def _curve_name(axis: xr.DataArray) -> str:
    if not _is_numeric(axis):
        return str(axis.item())
    symbol = _LABELS[axis.name].split()[-1] if axis.name in _LABELS else axis.name
    return f"{symbol} = {float(f'{axis.item():.3g}'):,g}"


def rates(runs: xr.Dataset, ax: Axes | None = None, *, along: str | None = None) -> Axes:
    """The measured contraction 1 − ρ over the predicted one, for up to four curves of a sweep.

    Runs that did not converge have open markers, and those that did not contract lie along the
    lower edge.

    Args:
        runs: from `sweep`.
        ax: new axes by default.
        along: the step-size axis, if it is neither "step_size" nor "learning_rate".
    """
    (runs, along, other), ax = _arranged(runs, along), style.axes(ax)
    count = 1 if other is None else runs.sizes[other]
    rows = np.unique(np.linspace(0, count - 1, _MOST_CURVES).round().astype(int))
    handles, theory, endings = [], [], {}
    for order, (index, colour) in enumerate(zip(rows, style.COLOURS, strict=False)):
        curve = runs if other is None else runs.isel({other: index})
        # Staggered, since curves may coincide.
        stride = max(1, curve.sizes[along] // 32)
        sample = curve.isel({along: slice(stride * (2 * order + 1) // 8, None, stride)})
        x, gap, status = sample[along].values, 1 - sample["rate"].values, sample["status"].values
        label = "measured" if other is None else f"measured, {_curve_name(curve[other])}"
        dots: dict[str, Any] = {"color": colour, "markersize": 4, "linestyle": ""}
        good = (status <= Status.COMPLETED) & (gap > 0)
        handles += ax.plot(x[good], gap[good], marker="o", label=label, **dots)
        for outcome, ending in style.UNCONVERGED.items():
            if (ended := status == outcome).any():
                hollow: dict[str, Any] = dots | {
                    "marker": ending.marker,
                    "markerfacecolor": "white",
                }
                above = ended & (gap > 0) & (outcome < Status.DIVERGED)
                ax.plot(x[above], gap[above], **hollow)
                edge = np.full(np.sum(ended & ~above), 0.02 + 0.03 * order)
                hollow["markersize"] = 6 if outcome >= Status.DIVERGED else 4
                ax.plot(x[ended & ~above], edge, transform=ax.get_xaxis_transform(), **hollow)
                hollow |= {"color": "#555555", "label": ending.label}
                endings[outcome] = Line2D([], [], **hollow)
        if "predicted_rate" in runs:
            predicted = (1 - curve["predicted_rate"]).where(curve["predicted_rate"] < 1)
            theory = ax.plot(curve[along], predicted, label="predicted", **style.THEORY)
    ax.set(yscale="log", ylabel="contraction per step, 1 − ρ")
    _step_axis(ax, runs, along)
    style.legend(ax, [*handles, *theory, *endings.values()])
    return ax
