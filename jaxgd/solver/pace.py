"""How the loop is laid out."""

from typing import NamedTuple


class Pace(NamedTuple):
    """How the loop is laid out for a device and a method.

    Attributes:
        blocks: for steps so cheap that the checks are worth putting off, the lengths of the
            blocks to coast in, longest first. Each is one more than a multiple of `unroll`.
        ends_only: ‖g‖ is log-convex, so it need only be read at the end of a block.
        unroll: steps per pass of the innermost loop while coasting.
        pairwise: add up vectors by halving. With runs on the last axis, XLA's CPU back end
            vectorises that across runs, and a plain sum not at all.
        measures_rate: false for a method that has no linear rate to measure.
    """

    blocks: tuple[int, ...] = ()
    ends_only: bool = False
    unroll: int = 1
    pairwise: bool = False
    measures_rate: bool = True
