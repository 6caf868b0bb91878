"""What the pictures share."""

import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxgd.status import Status

# Okabe and Ito's palette, less its yellow, and then three of Paul Tol's.
COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"),
    *("#332288", "#999933", "#882255"),
)
THEORY: dict[str, Any] = {"color": "black", "linewidth": 0.8}


class Ending(NamedTuple):
    label: str
    fill: str  # apart in lightness too, for colour-blind readers and for print
    marker: str


UNCONVERGED = {
    Status.MAX_STEPS: Ending("unfinished", "#ececec", "o"),
    Status.STALLED: Ending("stalled", "#f6dcb8", "s"),
    Status.DIVERGED: Ending("diverged", "#9c9c9c", "x"),
    Status.NON_FINITE: Ending("not finite", "#000000", "+"),
}


def axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # noqa: PLC0415 (importing it picks a window system)

    return pyplot.subplots(layout="constrained")[1]


def caption(figure: Figure, title: str) -> None:
    """Plain text. Matplotlib's own wrapping would read a $ in it as mathematics."""
    width = int(11 * figure.get_figwidth())
    lines = (textwrap.fill(line, width) for line in title.splitlines())
    figure.suptitle("\n".join(lines), fontsize=11, parse_math=False)


def legend(ax: Axes, handles: Sequence[Artist], columns: int = 2) -> None:
    """Under the axes. Labels are plain text, even with a $ or a leading underscore."""
    drawn = ax.legend(
        handles,
        ["-"] * len(handles),
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=3.4,
        ncols=columns,
        frameon=False,
    )
    for text, handle in zip(drawn.get_texts(), handles, strict=True):
        text.set(text=handle.get_label(), parse_math=False)
