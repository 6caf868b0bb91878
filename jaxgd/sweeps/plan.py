"""How a batch of runs is cut up for a device. Every device runs the same engine."""

import os
from typing import Any, NamedTuple

from jaxgd import trees
from jaxgd.methods.base import Method
from jaxgd.solver.pace import Pace
from jaxgd.trees import Params

_CPU_OPTIONS = (
    ("xla_cpu_prefer_vector_width", 512),
    # One thread runs a tile, so fewer copies matter more than independent kernels.
    ("xla_cpu_enable_concurrency_optimized_scheduler", False),
    ("xla_cpu_copy_insertion_use_region_analysis", True),
)
_CPU_TILE_BYTES = 2**28
_ACCELERATOR_TILE_BYTES = 2**31
_COPIES_OF_X = 24  # the state, the marks of a run, the window of steps and their temporaries
_SMALL = 1024  # unknowns; up to here, runs go on the last axis


class Plan(NamedTuple):
    """The shape of the work on one device.

    Attributes:
        width: runs in a tile. They share a loop, which ends when the last of them does.
        tiles_per_call: tiles run by one call of the compiled code.
        workers: threads making those calls.
        run_axis: where the runs lie in every array of a tile, 0 or -1.
    """

    width: int
    tiles_per_call: int
    workers: int
    run_axis: int
    pace: Pace
    compiler_options: tuple[tuple[str, Any], ...]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def make_plan(
    platform: str, x0: Params, cheap: bool, method: Method, runs: int, own_bytes: int
) -> Plan:
    """Plan `runs` runs that share their compiled code.

    Args:
        cheap: the problem is a diagonal quadratic.
        own_bytes: what each run holds besides its working state: data and records.
    """
    dim, itemsize = trees.size(x0), trees.real_dtype(x0).itemsize
    run_bytes = own_bytes + _COPIES_OF_X * dim * itemsize
    ends_only = cheap and method.geometric_modes
    pace = Pace(ends_only=ends_only, measures_rate=method.has_linear_rate)
    run_axis = -1 if dim <= _SMALL else 0
    if platform != "cpu":
        # Launches and round trips are the cost: few wide tiles, many steps to a launch.
        width = max(1, min(runs, _ACCELERATOR_TILE_BYTES // run_bytes))
        pace = pace._replace(blocks=(129,) * cheap, unroll=16)
        return Plan(width, 1, 1, run_axis, pace, ())
    # A tile should fit the L1 cache. XLA vectorises 32 runs at a time, and the 8 more keep
    # the arrays from lying a multiple of 4 KiB apart, which stalls their loads.
    width = 8 + 32 * min(4, max(1, 32 // dim))
    width = max(1, min(width, runs, _CPU_TILE_BYTES // run_bytes))
    blocks, unroll = ((257, 33), 4) if ends_only else ((33,), 1)
    pace = pace._replace(blocks=blocks * cheap, unroll=unroll, pairwise=run_axis == -1)
    tiles_per_call = max(1, min(32, _CPU_TILE_BYTES // 16 // (width * run_bytes))) if cheap else 1
    return Plan(width, tiles_per_call, _cores(), run_axis, pace, _CPU_OPTIONS)
