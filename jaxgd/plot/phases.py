"""Phase diagrams: a metric over the step size and one more setting, with what theory predicts."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm, Normalize
from matplotlib.patches import Patch, PathPatch
from matplotlib.path import Path
from matplotlib.patheffects import withStroke
from scipy import ndimage

from jaxgd import checks
from jaxgd.methods.base import Recurrence
from jaxgd.plot import grids, style
from jaxgd.status import Status
from jaxgd.sweeps.dataset import RECURRENCE_VARIABLES
from jaxgd.theory.roots import roots
from jaxgd.theory.worst_case import is_certified
from jaxgd.tuning.landmarks import curvature_range, predictions
from jaxgd.tuning.selection import default_metric, scores, settings_on

_HALO = [withStroke(linewidth=2.2, foreground="white")]
_LINES: dict[str, dict[str, Any]] = {
    "predicted_edge": {"color": "black", "label": "predicted edge of stability"},
    "predicted_best_step": {"color": "#d55e00", "linestyle": "--", "label": "predicted best step"},
    "noise_floor": {"color": "black", "linestyle": ":", "label": "predicted noise floor"},
}
_CERTIFIED = "#cc3399"
_COLOURS = "viridis_r"
_FACETS_IN_A_ROW = 4
_MOST_FLOORS = 4
_FIRST_PROBES = 10  # along each axis, before the certified region's outline is followed


class _Panel(NamedTuple):
    """One diagram. Its `values` and `status` have the axis `other`, if any, and then `along`."""

    runs: xr.Dataset
    values: xr.DataArray
    status: xr.DataArray
    along: str
    other: str | None


def phase_diagram(
    runs: xr.Dataset,
    ax: Axes | Sequence[Axes] | None = None,
    *,
    metric: str | xr.DataArray | None = None,
    along: str | None = None,
    per: str | None = None,
    certified: bool | tuple[float, float] = False,
    norm: Normalize | None = None,
) -> Any:
    """A metric against the step size, with the predicted edge and optimum.

    A sweep over one more axis, such as κ, gives a map; over step sizes alone, a curve; and over
    settings that are paired on one axis, a dot for each trial. If there are more axes, the mean is
    taken over `seed`, and a setting ends as its worst seed does. For least squares on minibatches,
    dotted lines show where the predicted noise floor is a power of ten.

    Args:
        runs: from `sweep`.
        ax: new axes by default; with `per`, one for each of its values.
        metric: a variable's name, or an array over the grid. By default "steps", or "value" for
            runs of a fixed length.
        along: the step-size axis, if it is neither "step_size" nor "learning_rate".
        per: an axis with a diagram for each of its values. They share one scale.
        certified: outline where `theory.worst_case_rate` is below 1: for (μ, L), or if true for
            the extreme eigenvalues of each problem.
        norm: the scale of the metric. By default it leaves out a few values far above the rest.

    Returns:
        The axes; with `per`, an array of them.
    """
    runs, along, others = grids.arranged(runs, along)
    facets = [] if per is None else [grids.varying(runs, "per", per)]
    if facets == [along]:
        raise ValueError(f"per must lie on another axis than {along!r}")
    others = [name for name in others if name not in facets]
    if len(others) > 1:
        runs = runs.squeeze([name for name in others if runs.sizes[name] == 1])
        others = [name for name in others if name in runs.dims]
    is_paired = settings_on(runs, along) != [along]
    over = ["seed"] * ("seed" in others and (len(others) > 1 or is_paired or "noise_floor" in runs))
    others = [name for name in others if name not in over]
    if len(others) > 1:
        raise ValueError(
            f"runs must have at most one axis besides {along!r}, but it has {others}; "
            "draw a diagram for each value of one with per=, and pick values of the rest with .sel"
        )
    if certified and (RECURRENCE_VARIABLES.gain not in runs or "eigenvalues" not in runs):
        raise ValueError("certified needs a sweep of a constant linear method on a quadratic")

    found = scores(runs, default_metric(runs) if metric is None else metric)
    counts_steps = found.name == "steps"
    if counts_steps:
        found = runs["steps"].where(runs["status"] <= Status.COMPLETED).clip(min=1)
    order = *facets, *others, along
    values = found.mean(over, skipna=False).transpose(*order)
    status = runs["status"].max(over).transpose(*order)
    scale: Any = norm or grids.metric_scale(values, whole=counts_steps)
    if norm is None and counts_steps and values.notnull().any():
        scale = LogNorm(scale.vmin, scale.vmax)
    scale.autoscale_None(np.ma.masked_invalid(values.values.ravel()))
    name = "steps to converge" if counts_steps and "fixed_steps" not in runs.attrs else found.name

    titles = grids.names_along(runs, facets[0]) if facets else [""]
    axes, keys, is_coloured = _facets(ax, len(titles)), dict[Any, Any](), False
    for index, (own, title) in enumerate(zip(axes, titles, strict=True)):
        at, across = dict.fromkeys(facets, index), next(iter(others), None)
        panel = _Panel(runs.isel(at), values.isel(at), status.isel(at), along, across)
        handles, is_coloured = _draw(own, panel, scale, name, certified)
        keys |= {handle.get_label(): handle for handle in handles}
        if facets:
            own.set_title(title, parse_math=False)
    beside = list(axes)
    if is_coloured and values.notnull().any():
        ends = "max" if values.max() > scale.vmax else "neither"
        mappable, parent = ScalarMappable(scale, _COLOURS), axes if facets else axes[0]
        bar = axes[0].figure.colorbar(mappable, ax=parent, pad=0.02, extend=ends)
        bar.set_label(grids.label(name or "metric"), parse_math=False)
        beside.append(bar.ax)
    middle = axes[len(axes) // 2 if len(axes) <= _FACETS_IN_A_ROW else -1]
    level = [each for each in beside if each.get_position().y0 < middle.get_position().y1]
    style.legend(middle, list(keys.values()), beside=level)
    return np.array(axes) if facets else axes[0]


def _facets(ax: Any, count: int) -> list[Axes]:
    if ax is not None:
        given = list(np.ravel(ax))
        if len(given) != count:
            raise ValueError(f"ax must hold {count} axes, one for each diagram, not {len(given)}")
        return given
    if count == 1:
        return [style.axes(None)]
    rows = math.ceil(count / _FACETS_IN_A_ROW)
    columns = math.ceil(count / rows)
    figure = style.figure((3.6 * columns + 1, 3.3 * rows + 1.1))
    return [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def _draw(
    ax: Axes, panel: _Panel, scale: Normalize, name: Any, certified: Any
) -> tuple[list[Artist], bool]:
    """The entries for the legend, and whether the metric is drawn as colour."""
    runs, values, _, along, other = panel
    x, handles = grids.setting_axis(ax, "x", runs[along]), list[Artist]()
    paired = [own for own in settings_on(runs, along) if own != along and own != "seed"]
    if other is None and paired and grids.is_numeric(runs[paired[0]]):
        return _trials(ax, panel, runs[paired[0]], scale), True
    if other is None:
        y, rows, place = np.array([0.0, 1.0]), None, ax.get_xaxis_transform()
        label = "completed" if "fixed_steps" in runs.attrs else "converged"
        label = label if values.name == "steps" else "measured"
        handles += ax.plot(runs[along], values, ".-", color=style.COLOURS[0], ms=3, label=label)
        grids.metric_axis(ax, name, scale)
    else:
        (y, rows), place = _rows(ax, runs, other), ax.transData
        if values.notnull().any():
            ax.pcolormesh(x, y, values, norm=scale, cmap=_COLOURS, rasterized=True)
    patches = _endings(ax, x, y, panel, place)
    handles += _predicted(ax, y, rows, panel)
    if certified:
        handles.append(_certified(ax, x, y, _certified_cells(panel, certified), place))
    return handles + patches, other is not None


def _rows(ax: Axes, runs: xr.Dataset, other: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Sets up the vertical axis. Returns the edges of its cells and, if many, their centres."""
    count = runs.sizes[other]
    if grids.is_plain(runs, other):
        return grids.setting_axis(ax, "y", runs[other]), runs[other].values if count > 8 else None
    ax.set_yticks(range(count), grids.names_along(runs, other), parse_math=False)
    ax.set_ylabel(grids.label(other), parse_math=False)
    ax.set_ylim(-0.5, count - 0.5)
    return np.arange(count + 1) - 0.5, None


def _trials(ax: Axes, panel: _Panel, second: xr.DataArray, scale: Normalize) -> list[Artist]:
    grids.setting_axis(ax, "y", second)
    x, y, status = panel.runs[panel.along].values, second.values, panel.status.values
    ax.scatter(x, y, c=panel.values, norm=scale, cmap=_COLOURS, clip_on=False)
    handles: list[Artist] = []
    for outcome, (label, _, marker) in style.UNCONVERGED.items():
        if (ended := status == outcome).any():
            look: Any = {"color": "#555555", "mfc": "none", "ms": 7, "ls": "", "clip_on": False}
            handles += ax.plot(x[ended], y[ended], marker=marker, label=label, **look)
    return handles


def _endings(ax: Axes, x: np.ndarray, y: np.ndarray, panel: _Panel, place: Any) -> list[Artist]:
    """Shades the cells of runs that did not converge, or hatches them if they have a colour."""
    status = np.atleast_2d(panel.status)
    has_colour = np.atleast_2d(panel.values.notnull()) & (panel.other is not None)
    patches: list[Artist] = []
    for outcome, (label, fill, _) in style.UNCONVERGED.items():
        if (blank := (status == outcome) & ~has_colour).any():
            cells, colours = np.where(blank, 1, np.nan), ListedColormap([fill])
            ax.pcolormesh(x, y, cells, cmap=colours, transform=place, rasterized=True)
            patches.append(Patch(facecolor=fill, edgecolor="#555555", linewidth=0.5, label=label))
        if (coloured := (status == outcome) & has_colour).any():
            hatch = "////" if outcome == Status.MAX_STEPS else "...."
            look: Any = {"fill": False, "hatch": hatch, "linewidth": 0, "label": label}
            ax.add_artist(PathPatch(_area(x, y, coloured), edgecolor=(1, 1, 1, 0.6), **look))
            patches.append(Patch(edgecolor="#555555", **look))
    if panel.other is not None and ((status <= Status.COMPLETED) & ~has_colour).any():
        patches.append(Patch(fill=False, edgecolor="#555555", linewidth=0.5, label="not measured"))
    return patches


def _area(x: np.ndarray, y: np.ndarray, cells: np.ndarray) -> Path:
    """A rectangle for each stretch of these cells along a row."""
    rows, ends = np.nonzero(np.diff(cells, prepend=False, append=False))
    left, right, low, high = x[ends[::2]], x[ends[1::2]], y[rows[::2]], y[rows[::2] + 1]
    corners = np.array([[left, low], [right, low], [right, high], [left, high]])
    return Path.make_compound_path_from_polys(corners.transpose(2, 0, 1))


def _certified(ax: Axes, x: np.ndarray, y: np.ndarray, cells: np.ndarray, place: Any) -> Artist:
    """An outline, and a hatch that shows which side of it is meant."""
    look: Any = {"fill": False, "hatch": 2 * "\\", "edgecolor": _CERTIFIED}
    ax.add_artist(PathPatch(_area(x, y, cells), linewidth=0, alpha=0.45, transform=place, **look))
    ax.plot(*_outline(x, y, cells), color=_CERTIFIED, lw=1.3, path_effects=_HALO, transform=place)
    return Patch(label="certified to converge", **look)


def _outline(x: np.ndarray, y: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """The borders between these cells and the others, as one line with gaps."""
    rows, columns = np.nonzero(np.diff(cells, axis=1))
    upright = [[x[columns + 1], y[rows]], [x[columns + 1], y[rows + 1]]]
    rows, columns = np.nonzero(np.diff(cells, axis=0))
    level = [[x[columns], y[rows + 1]], [x[columns + 1], y[rows + 1]]]
    strokes = np.concatenate([upright, level], axis=2)
    strokes = np.pad(strokes, ((0, 1), (0, 0), (0, 0)), constant_values=np.nan)
    return strokes.transpose(1, 2, 0).reshape(2, -1)


def _line(name: str) -> dict[str, Any]:
    return {"linewidth": 1.3, "path_effects": _HALO, **_LINES[name]}


def _predicted(ax: Axes, y: np.ndarray, rows: np.ndarray | None, panel: _Panel) -> list[Artist]:
    runs, _, _, along, other = panel
    runs = runs.isel(seed=0) if "seed" in runs.dims and other != "seed" else runs
    marks, handles = predictions(runs, along), list[Artist]()

    def trace(mark: xr.DataArray, name: str) -> Artist:
        if other is None:
            return ax.axvline(float(mark), **_line(name))
        at, heights = mark.broadcast_like(runs[other]).values, rows
        if heights is None:  # a stroke across each row
            at, heights = at.repeat(3), np.c_[y[:-1], y[1:], np.full(len(at), np.nan)].ravel()
        return ax.plot(at, heights, **_line(name))[0]

    is_noisy = "noise_floor" in runs and along in runs["noise_floor"].dims
    if is_noisy:  # the step with the best rate has a high floor, and is not the one to take
        marks["predicted_best_step"] = _least_predicted_gap(runs, along)
    for name in ("predicted_edge", "predicted_best_step"):
        if name not in marks or marks[name].isnull().all():
            continue
        if rows is None or RECURRENCE_VARIABLES.gain in runs or name != "predicted_edge":
            handles.append(trace(marks[name], name))
        else:  # a schedule can be stable in islands past its first edge
            rate = runs["predicted_rate"].broadcast_like(panel.status).transpose(other, along)
            contours = ax.contour(runs[along], rows, rate.clip(max=2), [1.0])
            points = np.vstack([np.vstack([line, [np.nan] * 2]) for line in contours.allsegs[0]])
            contours.remove()
            handles += ax.plot(*points.T, **_line(name))
    if is_noisy and other is None and panel.values.name in ("value", "gap"):
        least = runs["optimal_value"] if panel.values.name == "value" else 0
        handles += ax.plot(runs[along], least + runs["noise_floor"], **_line("noise_floor"))
    elif is_noisy:
        floors = _floor_steps(runs["noise_floor"], along)
        lines = [trace(steps, "noise_floor") for steps in floors.values()]
        handles += lines[:1]
        for level, steps in floors.items():
            at = np.ravel(steps if other is None else steps.broadcast_like(runs[other]))
            place = ax.get_xaxis_transform() if other is None else ax.transData
            text: Any = {"ha": "right", "va": "bottom", "rotation": 90, "path_effects": _HALO}
            for row in np.flatnonzero(np.isfinite(at))[: None if rows is None else 1]:
                ax.text(at[row], y[row], f" {level:g}", transform=place, fontsize="small", **text)
    return handles


def _least_predicted_gap(runs: xr.Dataset, along: str) -> xr.DataArray:
    """The step size at which runs on minibatches are expected to end lowest."""
    return runs.get("predicted_gap", np.nan * runs["noise_floor"]).idxmin(along)


def _floor_steps(floors: xr.DataArray, along: str) -> dict[float, xr.DataArray]:
    """For a few powers of ten, the step sizes at which the noise floor reaches them."""
    is_drawn = (floors > 0) & np.isfinite(floors) & (floors[along] > 0)
    logarithms: Any = np.log10(floors.where(is_drawn))
    if logarithms.isnull().all():
        return {}

    def reaching(own: np.ndarray, power: float) -> float:
        steps, own = floors[along].values[np.isfinite(own)], own[np.isfinite(own)]
        if not own.size:
            return np.nan
        return np.exp(np.interp(power, np.maximum.accumulate(own), np.log(steps), np.nan, np.nan))

    found, dims = dict[Any, Any](), [[along], []]
    for power in np.arange(np.ceil(logarithms.min().item()), logarithms.max().item()):
        steps = xr.apply_ufunc(reaching, logarithms, power, input_core_dims=dims, vectorize=True)
        if steps.notnull().any() and len(found) < _MOST_FLOORS:
            found[10.0**power] = steps
    return found


def _certified_cells(panel: _Panel, certified: Any) -> np.ndarray:
    runs = panel.runs
    runs = runs.isel(seed=0) if "seed" in runs.dims and panel.other != "seed" else runs
    ends = curvature_range(runs) if certified is True else checks.curvature_range(*certified)
    inputs = (*(runs[name] for name in RECURRENCE_VARIABLES[:3]), *map(xr.DataArray, ends))
    cells = [each.broadcast_like(panel.status).transpose(*panel.status.dims) for each in inputs]
    gain, momentum, lag, mu, L = np.atleast_2d(*cells)
    with np.errstate(all="ignore"):  # quadratics are among the functions, and cost nothing to try
        factors = (roots(Recurrence(gain, momentum, lag), end).larger for end in (mu, L))
        possible = (np.maximum(*factors) < 1) & (mu > 0)

    def holds(cell: tuple[int, int]) -> bool:
        steps = [Recurrence(gain[cell], momentum[cell], lag[cell])]
        return bool(possible[cell]) and is_certified(steps, mu[cell], L[cell])

    return _region(holds, possible)


def _region(holds: Callable[[tuple[int, int]], bool], possible: np.ndarray) -> np.ndarray:
    """Where `holds`, from probes on a coarse lattice and on both sides of every border they show.

    A cell that is not probed is taken to be like the nearest one that is.
    """
    found, is_probed = np.zeros_like(possible), ~possible
    wanted = np.zeros_like(possible)
    wanted[np.ix_(*(np.linspace(0, n - 1, _FIRST_PROBES).astype(int) for n in found.shape))] = True
    wanted |= _borders(possible) & (np.indices(found.shape).sum(axis=0) % 4 == 0)
    while True:
        for cell in zip(*np.nonzero(wanted & ~is_probed), strict=True):
            found[cell] = holds(cell)
        is_probed |= wanted
        nearest = ndimage.distance_transform_edt(~is_probed, None, False, True)
        region = found[tuple(nearest)]
        if not (wanted := _borders(region) & ~is_probed).any():
            return region


def _borders(cells: np.ndarray) -> np.ndarray:
    """The cells with a neighbour of the other kind."""
    return ndimage.binary_dilation(cells) & ~ndimage.binary_erosion(cells, border_value=1)
