"""How a batch of runs is cut up for a device. Every device runs the same engine."""

import math
from typing import Any, NamedTuple

from jaxgd import trees
from jaxgd.methods.base import Method
from jaxgd.solver.pace import Blocks, Pace
from jaxgd.solver.run import BLOCK
from jaxgd.sweeps.threads import cores
from jaxgd.trees import Params

_CPU_OPTIONS = (
    ("xla_cpu_prefer_vector_width", 512),
    # One thread runs a tile, so fewer copies matter more than independent kernels.
    ("xla_cpu_enable_concurrency_optimized_scheduler", False),
    ("xla_cpu_copy_insertion_use_region_analysis", True),
)
_CPU_TILE_BYTES = 2**28
_COPIES_OF_X = 24  # the state, the marks of a run, the window of steps and their temporaries
_HEAVY_BYTES = 2**16  # made by one run in one step
_SMALL = 1024  # unknowns; up to here, runs go on the last axis

# Each gear replays the block that the one before threw away, in one round trip.
_GEOMETRIC_GEARS = (
    Blocks((257,), "ends", 64),
    Blocks((33,), "ends", 32, 8),
    Blocks((5,), "ends", 4, 7),
)
_GEARS = (Blocks((257,), "entries", 32), Blocks((33,), "steps", 16, 8), Blocks((5,), "steps", 4, 7))
_FULL_BYTES = 2**30  # of work in a tile; a wider one runs no faster per run
_HALF_A_WARP = 16
_GPU_OPTIONS = (("xla_gpu_enable_triton_gemm", False),)


class Demand(NamedTuple):
    """What a batch of runs asks of a device.

    Attributes:
        cheap: the problem is a diagonal quadratic.
        own_bytes: what each run keeps besides its working state: data and records.
        step_bytes: what it makes and drops within a step.
        ragged: the runs end at different steps, and nothing foretells which.
        saved: finished runs are wanted as soon as they end.
    """

    runs: int
    x0: Params
    method: Method
    cheap: bool
    own_bytes: int = 0
    step_bytes: int = 0
    ragged: bool = False
    saved: bool = False

    @property
    def kept_bytes(self) -> int:
        return (
            self.own_bytes + _COPIES_OF_X * trees.size(self.x0) * trees.real_dtype(self.x0).itemsize
        )

    @property
    def run_bytes(self) -> int:
        return self.kept_bytes + self.step_bytes


class Plan(NamedTuple):
    """The shape of the work.

    Attributes:
        width: runs in a tile. They share a loop, which ends when the last of them does.
        tiles_per_call: the most tiles that a device runs in one call of the compiled code.
        workers: threads making those calls.
        run_axis: where the runs lie in every array of a tile, 0 or -1.
        devices: how many share each call.
        in_rounds: pause now and then to pack the unfinished runs into fewer tiles.
    """

    width: int
    tiles_per_call: int
    workers: int
    run_axis: int
    pace: Pace
    compiler_options: tuple[tuple[str, Any], ...] = ()
    devices: int = 1
    in_rounds: bool = False

    @property
    def runs_per_call(self) -> int:
        return self.devices * self.tiles_per_call * self.width


def make_plan(platform: str, devices: int, free_bytes: int, demand: Demand) -> Plan:
    """Plan runs that share their compiled code, for devices with so much memory each."""
    plan = _for_cpu(devices, demand) if platform == "cpu" else _for_accelerator(platform, demand)
    budget = free_bytes // (4 * plan.workers)
    width = min(plan.width, math.ceil(demand.runs / devices))
    width = max(1, min(width, _power_of_two(budget / demand.run_bytes, math.floor)))
    tiles = math.ceil(demand.runs / width)
    plan = plan._replace(width=width, devices=min(devices, tiles))
    per_call = tiles / plan.devices / plan.workers
    # Rounds take twice as long to compile, and a CPU's narrow tiles waste little without them.
    if demand.ragged and (demand.saved or per_call > (16 if platform == "cpu" else 1)):
        fitting = _power_of_two(budget / (width * demand.kept_bytes), math.floor)
        tiles_per_call = min(_power_of_two(per_call, math.ceil), fitting, 256)
        return plan._replace(tiles_per_call=tiles_per_call, in_rounds=True)
    return plan


def _power_of_two(number: float, rounding: Any) -> int:
    """So that a little more or less, of runs or of free memory, compiles nothing new."""
    return 2 ** rounding(math.log2(max(number, 1)))


def _for_cpu(devices: int, demand: Demand) -> Plan:
    # A tile should fit the L1 cache. XLA vectorises 32 runs at a time, and the 8 more keep
    # the arrays from lying a multiple of 4 KiB apart, which stalls their loads.
    width = 8 + 32 * min(4, max(1, 32 // trees.size(demand.x0)))
    workers, heavy = max(1, cores() // devices), demand.step_bytes > _HEAVY_BYTES
    if heavy:  # a step is long enough to be vectorised by itself, so wait for fewer runs
        width = min(16, math.ceil(demand.runs / devices / workers))
    width = max(1, min(width, _CPU_TILE_BYTES // demand.run_bytes))
    geometric = demand.method.geometric_modes
    run_axis = 0 if heavy or trees.size(demand.x0) > _SMALL else -1
    gear = Blocks((257, 33), "ends", 4) if geometric else Blocks((33,), "steps", 1)
    pace = Pace((gear,) * demand.cheap, 1, run_axis == -1, demand.method.has_linear_rate)
    fitting = _CPU_TILE_BYTES // 16 // (width * demand.run_bytes)
    several = not heavy and demand.runs > 2 * workers * width
    tiles_per_call = max(1, min(fitting, 32 if demand.cheap else 4 * several))
    return Plan(width, tiles_per_call, workers, run_axis, pace, _CPU_OPTIONS)


def _for_accelerator(platform: str, demand: Demand) -> Plan:
    """Launches and round trips are the cost: wide tiles, and many steps to each of them."""
    width = _power_of_two(_FULL_BYTES / demand.run_bytes, math.floor)
    gears = _GEOMETRIC_GEARS if demand.method.geometric_modes else _GEARS
    pace = Pace(gears, stride=5) if demand.cheap else Pace(stride=BLOCK)
    pace = pace._replace(measures_rate=demand.method.has_linear_rate)
    run_axis = -1 if trees.size(demand.x0) < _HALF_A_WARP else 0
    # With cheap steps the host's part is as long as the device's, and threads overlap the two.
    return Plan(
        width, 1, 3 if demand.cheap else 1, run_axis, pace, _GPU_OPTIONS * (platform == "gpu")
    )
