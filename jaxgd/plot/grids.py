"""How the axes of a sweep become those of a picture: their order, scales and names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize, SymLogNorm
from matplotlib.ticker import NullLocator

from jaxgd.tuning.selection import settings_on

_LABELS = {
    "step_size": "step size α",
    "kappa": "condition number κ",
    "momentum": "momentum β",
    "learning_rate": "learning rate",
    "weight_decay": "weight decay",
    "batch_size": "batch size",
    "grad_norm": "gradient norm",
    "rate": "measured rate ρ",
    "predicted_rate": "predicted rate ρ",
    "function_evaluations": "function evaluations",
    "gradient_evaluations": "gradient evaluations",
}
_SYMBOLS = {"step_size": "α", "kappa": "κ", "momentum": "β"}
_FEW_TICKS = 8
_WIDE = 20  # the ratio of a metric's ends from which it gets a log scale


def axes_of(runs: Any) -> list[str]:
    if not isinstance(runs, xr.Dataset) or "status" not in runs:
        raise TypeError(f"runs must come from jaxgd.sweep, not be a {type(runs).__name__}")
    return [str(dim) for dim in runs["status"].dims]


def varying(runs: xr.Dataset, argument: str, name: str) -> str:
    """The axis that a grid entry lies along."""
    axes = axes_of(runs)
    if name not in runs.coords or len(runs[name].dims) != 1 or runs[name].dims[0] not in axes:
        names = [own for axis in axes for own in settings_on(runs, axis)]
        raise ValueError(f"{argument}: runs does not vary in {name!r}, only in {names}")
    return str(runs[name].dims[0])


def step_name(runs: xr.Dataset) -> str:
    is_there = "learning_rate" in runs.coords and runs["learning_rate"].ndim
    return "learning_rate" if is_there else "step_size"


def arranged(runs: xr.Dataset, along: str | None) -> tuple[xr.Dataset, str, list[str]]:
    """The runs with their numeric axes in order, the step-size axis, and the other axes."""
    axes, along = axes_of(runs), along or step_name(runs)
    axis = varying(runs, "along", along)
    if not is_numeric(runs[along]):
        raise ValueError(f"along: {along!r} must be an axis of numbers")
    if axis != along:
        runs = runs.swap_dims({axis: along}).drop_vars(axis, errors="ignore")
    others = []
    for other in (name for name in axes if name != axis):
        first, *rest = settings_on(runs, other) or [other]
        if first != other and not rest:  # one entry says more than the number of its trial
            runs, other = runs.swap_dims({other: first}).drop_vars(other, errors="ignore"), first
        others.append(other)
    ordered = [name for name in others if is_numeric(runs[name])]
    return runs.sortby([along, *ordered]), along, others


def is_numeric(values: xr.DataArray) -> bool:
    return values.dtype.kind in "fiu"


def is_plain(runs: xr.Dataset, axis: str) -> bool:
    """Whether an axis is one of numbers, with no other entries paired on it."""
    return is_numeric(runs[axis]) and settings_on(runs, axis) in ([axis], [])


def label(name: Any) -> str:
    return _LABELS.get(name, str(name))


def _number(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{float(f'{value:.3g}'):,g}"


def setting_name(cell: xr.Dataset | xr.DataArray, names: Sequence[str]) -> str:
    """As in "adam, α = 0.1"."""

    def one(name: str) -> str:
        value = cell[name].item()
        if isinstance(value, str):
            return value
        shown = value if isinstance(value, bool) else _number(value)
        return f"{_SYMBOLS.get(name) or label(name)} = {shown}"

    return ", ".join(map(one, names))


def names_along(runs: xr.Dataset, axis: str) -> list[str]:
    names = settings_on(runs, axis) or [axis]
    return [setting_name(runs.isel({axis: i}), names) for i in range(runs.sizes[axis])]


def scale_of(values: np.ndarray) -> dict[str, Any]:
    """The scale on which a setting's values are most evenly spread, as `set_xscale` takes it."""
    values = np.unique(values).astype(float)
    positive = values[values > 0]
    if values[0] < 0 or len(positive) < 2 or positive[-1] < 3 * positive[0]:
        return {"value": "linear"}

    def unevenness(points: np.ndarray) -> float:
        return np.mean(abs((points - points[0]) / np.ptp(points) - np.linspace(0, 1, len(points))))

    if len(values) > 2 and unevenness(values) <= unevenness(np.log(positive)) + 1e-3:
        return {"value": "linear"}
    if values[0] > 0:
        return {"value": "log"}
    decades = np.log10(positive[-1] / positive[0]) / (len(positive) - 1)
    return {"value": "symlog", "linthresh": positive[0], "linscale": 0.9 * decades}


def colour_scale(values: np.ndarray) -> Normalize:
    """`scale_of`, for colours."""
    scale, ends = scale_of(values), {"vmin": values.min(), "vmax": values.max()}
    kind: Any = {"linear": Normalize, "log": LogNorm, "symlog": SymLogNorm}[scale.pop("value")]
    return kind(**scale, **ends)


def setting_axis(ax: Axes, side: str, setting: xr.DataArray) -> np.ndarray:
    """Gives the "x" or "y" axis to a numeric setting, and returns the edges of its sorted cells."""
    axis, values = getattr(ax, f"{side}axis"), np.sort(setting.values)
    scale = scale_of(values)
    getattr(ax, f"set_{side}scale")(**scale)
    axis.set_label_text(label(setting.name), parse_math=False)
    distinct = np.unique(values)
    if len(distinct) <= _FEW_TICKS:
        axis.set_ticks(distinct, [_number(value) for value in distinct.tolist()])
        axis.set_minor_locator(NullLocator())
    elif scale["value"] == "linear":
        ax.ticklabel_format(axis=side, scilimits=(-2, 4), useMathText=True)  # type: ignore[arg-type]
    if len(distinct) == 1:
        edges = values[0] + (abs(values[0]) or 1) * np.linspace(-0.5, 0.5, len(values) + 1)
    else:
        warp = axis.get_transform()
        padded = np.pad(warp.transform(values.astype(float)), 1, "reflect", reflect_type="odd")
        edges = warp.inverted().transform((padded[1:] + padded[:-1]) / 2)
    if values[0] > 0 >= edges[0]:  # a positive setting has no place below zero
        edges[0] = values[0] / 2
    getattr(ax, f"set_{side}lim")(edges[0], edges[-1])
    return edges


def is_wide(positive: np.ndarray) -> bool:
    """Whether these values of a metric call for a log scale."""
    return bool(positive.size and positive.max() >= _WIDE * positive.min())


def metric_scale(values: Any, *, whole: bool = False) -> Normalize:
    """The range in which to show a metric. Unless `whole`, it leaves out values far above the rest.

    A few runs that are about to blow up would otherwise flatten all the others.
    """
    values = np.asarray(values, float)
    values = values[np.isfinite(values)]
    if not values.size:
        return Normalize(0, 1)
    positive = values[values > 0]
    is_log = values.min() >= 0 and len(positive) > 0.9 * len(values)
    kept = np.log(positive) if is_log else values
    low, high = np.quantile(kept, [0.25, 0.75])
    if not whole and high > low:
        kept = kept[kept <= high + 3 * (high - low)]
    if not is_log:
        return Normalize(kept.min(), kept.max())
    least, most = positive.min(), positive[np.log(positive) <= kept.max()].max()
    return LogNorm(least, most) if is_wide(np.r_[least, most]) else Normalize(values.min(), most)


def metric_axis(ax: Axes, name: Any, scale: Any, headroom: float = 0.05) -> None:
    """Gives the vertical axis to a metric, in the range of `metric_scale`.

    An axis that is shared with another picture keeps that one's range in view too.
    """
    is_log, (low, high) = isinstance(scale, LogNorm), (scale.vmin, scale.vmax)
    others = (other for other in ax.get_shared_y_axes().get_siblings(ax) if other is not ax)
    ends = list(ax.get_ylim()) if any(other.has_data() for other in others) else []
    if ends:
        is_log = (is_log or ax.get_yscale() == "log") and min(low, *ends) > 0
    if high > low:
        shown = (LogNorm if is_log else Normalize)(low, high)
        ends += [float(shown.inverse(-0.05)), float(shown.inverse(1 + headroom))]
    ax.set_yscale("log" if is_log else "linear")
    ax.set_ylabel(label(name or "metric"), parse_math=False)
    if ends:
        ax.set_ylim(min(ends), max(ends))
