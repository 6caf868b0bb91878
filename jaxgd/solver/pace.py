"""How the loop is laid out."""

from typing import Literal, NamedTuple


class Blocks(NamedTuple):
    """One gear of coasting.

    Attributes:
        lengths: of the blocks, longest first, each one more than a multiple of `unroll`. They
            share their code, so an accelerator, which wants to know a length, gets one.
        watch: what bounds ‖g‖ within a block: its value at the "ends" if it is log-convex, the
            extremes of its "entries", or its value at all "steps".
        unroll: steps per pass of the innermost loop.
        stride: blocks to run before asking whether any run still goes on.
    """

    lengths: tuple[int, ...]
    watch: Literal["ends", "entries", "steps"]
    unroll: int
    stride: int = 1


class Pace(NamedTuple):
    """The layout for one device and one method. It never changes a status or a step count.

    Attributes:
        blocks: for steps so cheap that the checks are worth putting off, longest first.
        stride: as in `Blocks`, for single steps.
        pairwise: add up vectors by halving. With runs on the last axis, XLA's CPU back end
            vectorises that across runs, and a plain sum not at all.
        measures_rate: false for a method that has no linear rate to measure.
    """

    blocks: tuple[Blocks, ...] = ()
    stride: int = 1
    pairwise: bool = False
    measures_rate: bool = True
