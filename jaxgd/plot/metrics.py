"""A sweep's metrics along its runs, and at their ends."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap
from matplotlib.lines import Line2D

from jaxgd.plot import grids, style
from jaxgd.status import Status
from jaxgd.sweeps.dataset import saved_name
from jaxgd.tuning.selection import default_metric, scores, settings_on

_CLOCKS = {"steps": "step", "evaluations": "gradient evaluations", "data": "rows of data seen"}
_MOST_CURVES = 2000
_MOST_LISTED_NUMBERS = 5  # more values of a setting get a colour bar
_BLOWN_UP = Status.DIVERGED, Status.NON_FINITE
_GRADIENT = ListedColormap(colormaps["viridis"](np.linspace(0, 0.9, 256)))  # yellow is too faint


def curves(
    runs: xr.Dataset,
    ax: Axes | None = None,
    *,
    metric: str | None = None,
    against: Literal["steps", "evaluations", "data"] = "steps",
    by: str | None = None,
) -> Axes:
    """A recorded metric along each run of a sweep, of a comparison or of one cell.

    A setting's seeds are drawn as their mean, in a band from the least to the greatest. A marker
    shows how each curve ended. The `sharpness` of an optimizer comes with its threshold, dashed.

    Args:
        runs: from `sweep` or `compare` with a history, whole or in part.
        ax: new axes by default.
        metric: by default "value", or else the first that was recorded.
        against: "evaluations" counts gradients, and "data" the rows in the minibatches.
        by: the setting that gives the colour. By default each of a few curves has its own,
            and more are coloured by their step size.

    >>> import jaxgd
    >>> grid = {"step_size": [0.25, 0.5]}
    >>> runs = jaxgd.sweep(jaxgd.quadratic([2], x0=[1]), jaxgd.gd, grid, steps=2, history=True)
    >>> print(jaxgd.plot.curves(runs).lines[0].get_ydata())
    [1.     0.25   0.0625]
    """
    axes = [name for name in grids.axes_of(runs) if name != "seed" or by == "seed"]
    name = _recorded_name(runs, metric)
    # The last point is at a run's own last step, which may lie between two records.
    records = _clock(runs, against), _with_end(runs, runs[f"history_{name}"], runs.get(name))
    x, y = (_by_curve(runs, each, axes) for each in records)
    if len(y) > _MOST_CURVES:
        raise ValueError(f"runs has {len(y):,} curves, too many to see; pick some with .sel")
    # `Dataset.where` leaves NaN in the cells that it drops, and those have no points to draw.
    status = _by_curve(runs, runs["status"].fillna(Status.COMPLETED), axes).max(axis=1)[:, 0]
    ax = style.axes(ax)
    looks, handles, beside = _looks(ax, runs, axes, by)
    is_own = len(handles) == len(y) and by is None
    lengths = []
    for xs, ys, ending, look in zip(x, y, status, looks, strict=True):
        lengths.append(_curve(ax, xs, ys, Status(ending), look, is_few=len(y) <= 9))
    if is_own:
        for handle, ending in zip(handles, status, strict=True):
            if ending in style.UNCONVERGED:
                handle.set_label(f"{handle.get_label()} ({style.UNCONVERGED[ending].label})")
    else:
        handles += [style.ending_key(s) for s in style.UNCONVERGED if (status == s).any()]

    is_sound = ~np.isin(status, _BLOWN_UP)
    framed = [y[is_sound] if is_sound.any() else y, y[..., 0]]
    if name.endswith(".max") and (edge := f"history_{name[:-4]}.threshold") in runs:
        limits = _by_curve(runs, _with_end(runs, runs[edge], None), axes)
        for xs, ys, look in zip(x, limits, looks, strict=True):
            ax.plot(xs.mean(axis=0), ys.mean(axis=0), "--", linewidth=1, **look)
        handles.append(Line2D([], [], color="#555555", ls="--", lw=1, label="edge of stability"))
        framed, name = [*framed, np.fmin.reduce(limits, axis=-1)], name[:-4]
    scale = grids.metric_scale(np.concatenate([part.ravel() for part in framed]), whole=True)
    grids.metric_axis(ax, name, scale)
    ax.set_xlabel(_CLOCKS[against])
    ends = np.array(lengths)[status <= Status.STALLED]
    if ends.size and ends.max() > 30 * max(ends.min(), 1):
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ax.set_xlim(0, 1.5 * max(lengths))
    style.legend(ax, handles, columns=3, beside=beside)
    return ax


def _recorded_name(runs: xr.Dataset, metric: str | None) -> str:
    dims = {*runs["status"].dims, "iteration"}
    recorded = [str(name) for name, values in runs.data_vars.items() if set(values.dims) == dims]
    names = [name.removeprefix("history_") for name in recorded if name.startswith("history_")]
    if not names:
        raise ValueError("runs has no history of a number; sweep with history=True")
    if metric is None:
        return min(names, key=lambda name: (name != "value", name.endswith("_evaluations")))
    for name in (own := saved_name(metric), f"{own}.max"):
        if name in names:
            return name
    raise ValueError(f"metric: runs has no history of {metric!r}, only of {', '.join(names)}")


def _with_end(runs: xr.Dataset, records: xr.DataArray, end: xr.DataArray | None) -> xr.DataArray:
    """The records of each run up to its end, and then its last value, or NaN if that is unknown."""
    records = records.where(runs["iteration"] <= runs["steps"]).drop_vars("iteration")
    is_new = ~runs["steps"].isin(runs["iteration"])
    end = (runs["steps"] * np.nan if end is None else end).where(is_new)
    return xr.concat([records, end], "iteration", coords="minimal", compat="override")


def _clock(runs: xr.Dataset, against: str) -> xr.DataArray:
    if against not in _CLOCKS:
        raise ValueError(f"against must be one of {', '.join(_CLOCKS)}, not {against!r}")
    steps = _with_end(runs, runs["iteration"].reset_coords(drop=True) * 1.0, runs["steps"])
    if against == "steps":
        return steps
    if against == "data":
        if "batch_size" not in runs.variables:
            raise ValueError('against="data" needs a sweep on minibatches')
        return steps * runs["batch_size"]
    counts = runs.get("gradient_evaluations")
    if "history_gradient_evaluations" in runs:
        return _with_end(runs, runs["history_gradient_evaluations"], counts)
    if counts is None or ((counts != runs["steps"] + 1) & (runs["status"] != Status.FAILED)).any():
        raise ValueError('against="evaluations" needs a history of "gradient_evaluations" too')
    return steps + 1


def _by_curve(runs: xr.Dataset, values: xr.DataArray, axes: list[str]) -> np.ndarray:
    """An array over the curves, their seeds and the records."""
    status = runs["status"]
    seeds = [name for name in status.dims if name not in axes]
    array = values.broadcast_like(status).transpose(*axes, *seeds, ...).values
    count = int(np.prod([runs.sizes[name] for name in axes]))
    return array.reshape(count, status.size // count, -1)


def _looks(
    ax: Axes, runs: xr.Dataset, axes: list[str], by: str | None
) -> tuple[list[dict[str, Any]], list[Artist], list[Axes]]:
    """Each curve's colour, the entries for the legend, and any colour bar."""
    shown = [name for name in axes if runs.sizes[name] > 1]
    is_ordered = len(shown) == 1 and grids.is_plain(runs, shown[0])
    most = _MOST_LISTED_NUMBERS if is_ordered else len(style.COLOURS)
    if by is None and np.prod([runs.sizes[name] for name in axes]) <= most:
        names = itertools.product(*(grids.names_along(runs, name) for name in shown or axes))
        labels = [", ".join(parts) or "measured" for parts in names]
        keys = _keys(labels)
        return [{"color": key.get_color()} for key in keys], list(keys), []
    if by is None:
        settings = [own for name in shown for own in settings_on(runs, name) or [name]]
        by = grids.step_name(runs) if grids.step_name(runs) in settings else settings[-1]
    axis = grids.varying(runs, "by", by)
    values = _by_curve(runs, runs[by], axes)[:, 0, 0]
    distinct, firsts = np.unique(runs[by].values, return_index=True)
    if grids.is_numeric(runs[by]) and len(distinct) > _MOST_LISTED_NUMBERS:
        colours = ScalarMappable(grids.colour_scale(distinct), _GRADIENT)
        bar = ax.figure.colorbar(colours, ax=ax, pad=0.02)
        bar.set_label(grids.label(by), parse_math=False)
        return [{"color": colour} for colour in colours.to_rgba(values)], [], [bar.ax]
    firsts = np.sort(firsts)
    keys = _keys([grids.setting_name(runs.isel({axis: first}), [by]) for first in firsts])
    by_value = dict(zip(runs[by].values[firsts].tolist(), keys, strict=True))
    return [{"color": by_value[value].get_color()} for value in values.tolist()], list(keys), []


def _keys(labels: Sequence[str]) -> list[Line2D]:
    colours = itertools.cycle(style.COLOURS)
    return [Line2D([], [], color=next(colours), linewidth=2, label=label) for label in labels]


def _curve(
    ax: Axes, x: np.ndarray, y: np.ndarray, status: Status, look: dict[str, Any], is_few: bool
) -> float:
    """The mean of the rows, as far as all of them go. Returns where it ends."""
    kept = np.isfinite(x).all(axis=0) & np.isfinite(y).all(axis=0)
    x, y = x[:, kept].mean(axis=0), y[:, kept]
    ending, is_faint = style.UNCONVERGED.get(status), status == Status.PRUNED and not is_few
    ax.plot(
        x,
        y.mean(axis=0),
        linewidth=1.8 if is_few else 0.6 if is_faint else 1.3,
        alpha=0.55 if is_faint else 1,
        zorder=2 if ending is None else 1.9,
        marker="o" if ending is None else ending.marker,
        markerfacecolor=look["color"] if ending is None else "white",
        markersize=4 if ending is None else 7,
        markevery=[-1] * bool(x.size),
        **look,
    )
    if len(y) > 1 and not is_faint:
        ax.fill_between(x, y.min(axis=0), y.max(axis=0), alpha=0.18, linewidth=0, **look)
    return float(x.max(initial=0))


def sensitivity(
    runs: xr.Dataset,
    ax: Axes | None = None,
    *,
    metric: str | xr.DataArray | None = None,
    maximize: bool = False,
    along: str | None = None,
    per: str | Sequence[str] | None = None,
) -> Axes:
    """A metric at the end of the runs against the learning rate, with a star at each line's best.

    A point is the mean over seeds, in a band from the least to the greatest. Settings that have
    no score, as `best` counts them, are marked along the edge.

    Args:
        runs: from `sweep`.
        ax: new axes by default.
        metric: as for `best`.
        maximize: likewise.
        along: the step-size axis, if it is neither "step_size" nor "learning_rate".
        per: the axes with a line for each of their values, such as the width or the optimizer; all
            by default. Each point takes the best setting of the rest.
    """
    runs, along, others = grids.arranged(runs, along)
    if per is None:
        lines = [name for name in others if name != "seed"]
    else:
        asked = [per] if isinstance(per, str) else per
        lines = list(dict.fromkeys(grids.varying(runs, "per", name) for name in asked))
    if along in lines:
        raise ValueError(f"per must lie on another axis than {along!r}")
    if (count := int(np.prod([runs.sizes[name] for name in lines]))) > 2 * len(style.COLOURS):
        raise ValueError(f"runs makes {count} lines, too many to tell apart; name fewer with per=")
    over = ["seed"] * ("seed" in others and "seed" not in lines)
    found = scores(runs, default_metric(runs) if metric is None else metric)
    cost: Any = (-1 if maximize else 1) * found.mean(over, skipna=False)
    status: Any = runs["status"].max(over)
    if rest := [name for name in others if name not in (*lines, *over)]:
        winners = cost.fillna(np.inf).argmin(rest)
        found, cost, status = found.isel(winners), cost.isel(winners), status.min(rest)
    seeds = found.transpose(*lines, along, ...).values.reshape(count, runs.sizes[along], -1)
    cost, status = (a.transpose(*lines, along).values.reshape(count, -1) for a in (cost, status))

    ax, x, handles, endings = style.axes(ax), runs[along].values, [], set()
    names = itertools.product(*(grids.names_along(runs, name) for name in lines))
    is_paired = settings_on(runs, along) != [along]  # then neighbours differ in other settings too
    for order, parts in enumerate(names):
        colour, y = style.COLOURS[order % len(style.COLOURS)], seeds[order].mean(axis=1)
        dashes = "" if is_paired else "-" if order < len(style.COLOURS) else "--"
        label = ", ".join(parts) or "measured"
        handles += ax.plot(x, y, marker="o", ms=3.5, ls=dashes, color=colour, label=label)
        if over and not is_paired:
            band = seeds[order].min(axis=1), seeds[order].max(axis=1)
            ax.fill_between(x, *band, color=colour, alpha=0.18, linewidth=0)
        if np.isfinite(y).any():
            best = np.nanargmin(cost[order])
            ax.plot(x[best], y[best], "*", ms=13, color=colour, mec="white", mew=0.7, zorder=3)
        for outcome, ending in style.UNCONVERGED.items():
            if (ended := status[order] == outcome).any():
                hollow: Any = {"marker": ending.marker, "ls": "", "color": colour, "mfc": "white"}
                ax.plot(x[ended], y[ended], **hollow)
                lost = x[ended & np.isnan(y)]
                edge = np.full(len(lost), 0.975 - 0.03 * (order % 4))
                ax.plot(lost, edge, transform=ax.get_xaxis_transform(), **hollow)
                endings.add(outcome)
    grids.setting_axis(ax, "x", runs[along])
    scale = grids.metric_scale(seeds.mean(axis=2), whole=maximize)
    grids.metric_axis(ax, found.name, scale, headroom=0.18 if endings else 0.05)
    style.legend(ax, [*handles, *map(style.ending_key, sorted(endings))], columns=3)
    return ax
