"""What the pictures share."""

import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib import rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from jaxgd.status import Status

# Okabe and Ito's palette, less its yellow, and then three of Paul Tol's.
COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"),
    *("#332288", "#999933", "#882255"),
)
THEORY: dict[str, Any] = {"color": "black", "linewidth": 0.8}
_SMALLEST_FONT = 2
_LEGEND_GAP = 3.4  # font sizes, for the ticks and the label of the axis


class Ending(NamedTuple):
    label: str
    fill: str  # apart in lightness too, for colour-blind readers and for print
    marker: str


UNCONVERGED = {
    Status.MAX_STEPS: Ending("unfinished", "#ececec", "o"),
    Status.STALLED: Ending("stalled", "#f6dcb8", "s"),
    Status.DIVERGED: Ending("diverged", "#9c9c9c", "x"),
    Status.NON_FINITE: Ending("not finite", "#000000", "+"),
    Status.PRUNED: Ending("pruned", "#d3dff0", "|"),
    Status.FAILED: Ending("failed", "#5c2a2a", "v"),
}


def ending_key(status: Status) -> Line2D:
    """The entry in a legend for the marker of an ending."""
    label, _, marker = UNCONVERGED[status]
    return Line2D([], [], ls="", marker=marker, color="#555555", mfc="white", label=label)


def figure(inches: tuple[float, float] | None = None) -> Figure:
    from matplotlib import pyplot  # noqa: PLC0415 (importing it picks a window system)

    return pyplot.figure(figsize=inches, layout="constrained")


def axes(ax: Axes | None) -> Axes:
    return figure().add_subplot() if ax is None else ax


def caption(figure: Figure, title: str) -> None:
    """Plain text. Matplotlib's own wrapping would read a $ in it as mathematics."""
    width = int(11 * figure.get_figwidth())
    lines = (textwrap.fill(line, width) for line in title.splitlines())
    figure.suptitle("\n".join(lines), fontsize=11, parse_math=False)


def legend(
    ax: Axes, handles: Sequence[Artist], columns: int = 2, beside: Sequence[Axes] = ()
) -> None:
    """A legend under the axes, no wider than their place in the figure, and never outside it.

    Whatever else has been drawn on them with a label is listed too.

    Args:
        beside: axes that must keep the same height, such as a colour bar's.
    """
    labels = {handle.get_label() for handle in handles}
    others = {h.get_label(): h for h in ax.get_legend_handles_labels()[0]}
    handles = [*handles, *(handle for label, handle in others.items() if label not in labels)]
    if not handles:
        return
    place = _place(ax)
    room = min(1.15 * place.width, place.x0 + place.x1, 2 - place.x0 - place.x1)
    room *= ax.figure.bbox.width
    drawn = _legend(ax, handles, columns)
    while (width := drawn.get_window_extent().width) > room and columns > 1:
        columns -= 1
        drawn = _legend(ax, handles, columns)
    while width > room and (size := drawn.prop.get_size()) > _SMALLEST_FONT:
        drawn = _legend(ax, handles, 1, max(0.97 * size * room / width, _SMALLEST_FONT))
        width = drawn.get_window_extent().width
    if ax.figure.figure.get_layout_engine() is None:
        _make_room([ax, *beside], drawn, place)


def _legend(ax: Axes, handles: Sequence[Artist], columns: int, size: float | None = None) -> Legend:
    """Labels are plain text, even with a $ or a leading underscore."""
    usual = FontProperties(size=rcParams["legend.fontsize"]).get_size()
    drawn = ax.legend(
        handles,
        ["-"] * len(handles),
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=_LEGEND_GAP * usual / (size or usual),
        ncols=columns,
        frameon=False,
        fontsize=size,
    )
    for text, handle in zip(drawn.get_texts(), handles, strict=True):
        text.set(text=handle.get_label(), parse_math=False)
    return drawn


def _place(ax: Axes) -> Bbox:
    """The part of the figure that the axes were given."""
    spec = ax.get_subplotspec()
    parent: Any = ax.figure  # a subfigure will do, though matplotlib's annotation asks for a figure
    return ax.get_position(original=True) if spec is None else spec.get_position(parent)


def _make_room(shortened: Sequence[Axes], drawn: Legend, place: Bbox) -> None:
    """Raise the lower edge of the axes, which is what a layout engine would do."""
    ax, to_figure = shortened[0], shortened[0].figure.transSubfigure.inverted()
    spec = ax.get_subplotspec()
    is_lowest = spec is None or spec.get_topmost_subplotspec().is_last_row()
    box = drawn.get_window_extent().transformed(to_figure)
    depth = ax.get_position().y0 - box.y0
    bottom = min(depth + 0.01 if is_lowest else place.y0 + box.height, place.y1 - place.height / 4)
    for each in shortened:
        old = each.get_position(original=True)
        each.set_position(Bbox.from_extents(old.x0, max(old.y0, bottom), old.x1, old.y1))
        each.set_in_layout(True)  # so that a later `tight_layout` still counts them
