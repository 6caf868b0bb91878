"""How runs are cut into tiles for a device, and whether a GPU kernel takes their steps."""

import functools
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgd import capacity, kernel, tracing, trees
from jaxgd.problems.base import Problem
from jaxgd.solver.batch import SOONER_COMPILED, Layout, blank_rows, row_shapes, unzip
from jaxgd.solver.programs import Programs
from jaxgd.solver.run import Iterate, Run
from jaxgd.solver.staging import untraced_code
from jaxgd.tracing.jaxprs import arrays_made, sources

_CPU_OPTIONS = (
    ("xla_cpu_prefer_vector_width", 512),
    # One thread runs a tile, so fewer copies matter more than independent kernels.
    ("xla_cpu_enable_concurrency_optimized_scheduler", False),
    ("xla_cpu_copy_insertion_use_region_analysis", True),
)
_BUSY_CORES_OPTIONS = (("xla_disable_hlo_passes", "cpu-parallel-task-assigner"),)
_COPIES_OF_X = 16  # the iterate, its snapshot and the window of steps
_CPU_CALL_BYTES = 2**23
_CPU_TILE_BYTES = 2**22  # more would fall out of a core's cache
# A CPU has the runs on the last axis up to these sizes, and from this number.
_FEW_UNKNOWNS, _SMALL_ARRAY, _VECTORISED_RUNS = 1024, 512, 24
# An accelerator is busy once a tile's largest array has this many entries, and this many runs.
_ENTRIES_TO_FILL, _RUNS_TO_FILL = 2**23, 256
_WIDEST_FILLING = 8  # in tiles that many times as wide, a launch costs nothing beside its work
_LONG_STEP_BYTES = 2**28  # a step that makes this much outlasts a round trip to the host
_RUNS_TO_SHARE_DATA = 32
_HALF_A_WARP = 16
_KERNEL_TILE_BYTES, _KERNEL_RUNS = 2**31, 2**18
_LANES = (1, 2, 4, 8, 16, 32)
_COST_OF_A_CHECK = 200  # in machine instructions, which each of a run's threads repeats
_REGISTERS = (72, 200, 400)
"""What a thread should hold at most, in order of preference.

It has 255 registers, a step needs some for itself, and what is spilled is read from cache. The
first is for unchecked blocks, whose threads seldom exchange numbers: more threads then cost no
time, and make the code shorter and sooner compiled.
"""
_evaluations, _kernels = tracing.Cache(64), tracing.Cache(64)
_logger = logging.getLogger(__name__)


class Workload(NamedTuple):
    """What some runs that share their code ask of a device.

    Attributes:
        state_bytes: about what each run keeps from call to call, with its own data.
        step_bytes: all the arrays that it makes for one value, as a measure of its work.
        largest_array: the number of entries in the largest of those.
        shared_bytes: the data that all runs read at every step.
        diagonal: the problem is a diagonal quadratic, so a step costs less than a check.
        geometric: the method's `geometric_modes`.
        linear: a step only scales and adds vectors, as far as the method says.
        problems: how many different ones the runs have.
        own_data: each of those has far more data than unknowns.
        draws: each step draws random numbers, which runs with the same seed can share.
        fixed_length: the runs go on to their last step unless they fail.
        lanes: the threads that each needs in a GPU kernel; 0 for XLA's loop.
    """

    runs: int
    unknowns: int
    state_bytes: int
    step_bytes: int
    largest_array: int = 0
    shared_bytes: int = 0
    diagonal: bool = False
    geometric: bool = False
    linear: bool = False
    problems: int = 1
    own_data: bool = False
    draws: bool = False
    fixed_length: bool = False
    lanes: int = 0


class Plan(NamedTuple):
    """`workers` is the number of threads that make calls."""

    layout: Layout
    workers: int


def workload(run: Run, runs: int) -> Workload:
    problem, columns = row_shapes(run.problem), unzip((run.problem, run.metrics))[0]
    problems = len(columns[0]) if columns else 1
    x_bytes, data_bytes = capacity.nbytes(problem.x0), capacity.nbytes(columns) // problems
    all_bytes = capacity.nbytes(trees.number_types(problem))
    arrays = [] if problem.is_diagonal else _arrays_of_one_value(problem)
    return Workload(
        runs=runs,
        unknowns=trees.size(problem.x0),
        state_bytes=_COPIES_OF_X * x_bytes + run.options.recorded_bytes(problem.x0) + data_bytes,
        step_bytes=capacity.nbytes(arrays),
        largest_array=max((array.size for array in arrays), default=0),
        shared_bytes=0 if run.is_training else all_bytes - data_bytes,
        diagonal=problem.is_diagonal,
        geometric=bool(run.method.geometric_modes),
        linear=bool(run.method.rotation_equivariant),
        problems=problems,
        own_data=data_bytes > 8 * x_bytes + 512,
        draws=run.is_training,
        fixed_length=run.options.fixed_length,
    )


def _arrays_of_one_value(problem: Problem) -> list[Any]:
    numbers, skeleton = trees.split(problem)

    def value(numbers: list[Any]) -> Any:
        function = skeleton.fill(numbers).for_step(jnp.int32(0))
        return function.value(function.start)

    def measure() -> list[Any]:
        return arrays_made(jax.make_jaxpr(value)(numbers).jaxpr)

    return _evaluations.get((skeleton, *map(jax.typeof, numbers)), measure)


def make_plan(platform: str, devices: int, work: Workload, widest: int) -> Plan:
    """The plan for tiles of at most `widest` runs."""
    if work.lanes:
        return _for_kernel(devices, work, widest)
    layout, workers = (
        _for_cpu(devices, work) if platform == "cpu" else _for_accelerator(devices, work)
    )
    width, each = min(layout.width, widest), math.ceil(work.runs / work.problems)
    if (
        work.problems > 1
        and (work.own_data or work.draws)
        and each >= min(width, _RUNS_TO_SHARE_DATA)
    ):
        layout, width = layout._replace(shares_problem=True), min(width, each)
    groups = work.problems if layout.shares_problem else 1
    tiles = groups * math.ceil(work.runs / groups / width)
    return Plan(layout._replace(width=width, devices=min(devices, tiles)), workers)


def compile_plan(
    run: Run, runs: int, devices: Sequence[Any], allow_kernel: bool
) -> tuple[Programs, int]:
    """The programs for these runs, and the number of threads to call them."""
    work = workload(run, runs)
    if allow_kernel and kernel.runs_on(devices[0]) and not run.is_training:
        numbers, skeleton = trees.split(run)
        key = skeleton, *map(jax.typeof, numbers), runs, *devices, untraced_code(run)
        if lanes := _kernels.get(key, lambda: _try_kernel(run, work, devices)):
            work = work._replace(lanes=lanes)
    return _widest_that_fits(run, work, devices)


def _try_kernel(run: Run, work: Workload, devices: Sequence[Any]) -> int:
    """The lanes of kernels that have all compiled and launched, or else 0."""
    try:
        work = work._replace(lanes=_lanes(row_shapes(run), work))
        programs = _widest_that_fits(run, work, devices)[0]
        rows = programs.placed(blank_rows(run, programs.layout))
        state, _ = programs.advance(rows, programs.init(rows), limit=0)
        jax.block_until_ready(programs.solution(rows, state))
    except Exception as error:  # if the fault is the run's own, XLA's loop will raise it again
        _logger.info("XLA's loop runs in place of the GPU kernel: %r", error)
        return 0
    return work.lanes


def _lanes(run: Run, work: Workload) -> int:
    """The fewest threads that can hold a run, and then more while they share out its step well.

    A sweep cannot end before its longest run, whose steps are sooner taken by more threads.
    """
    numbers, skeleton = trees.split(run)

    def step(numbers: list[Any], at: Iterate) -> Iterate:
        run = skeleton.fill(numbers)
        return run.evaluated(run.step(at).iterate)

    first = jax.eval_shape(lambda numbers: skeleton.fill(numbers).init()[0], numbers)
    traced, iterate = jax.make_jaxpr(step, return_shape=True)(numbers, first)
    places = [frozenset([place] * (place < len(numbers))) for place in range(len(traced.in_avals))]
    # A kernel leaves a table in memory if it reads one row at a time.
    read = frozenset[int]().union(*sources(traced.jaxpr, places, except_through="dynamic_slice"))
    arrays, has_blocks = ([traced.in_avals[place] for place in read], iterate), _has_blocks(work)
    limits = _REGISTERS if has_blocks else _REGISTERS[1:]
    fitting = (n for most in limits for n in _LANES if kernel.registers(arrays, n) <= most)
    if (lanes := next(fitting, None)) is None:
        raise kernel.Unsupported("so much state or data for a run")

    @functools.cache
    def cost(lanes: int) -> float:
        try:
            return kernel.cost(traced, lanes) + _COST_OF_A_CHECK
        except kernel.Unsupported:  # with more threads the code may yet be short enough
            return math.inf

    while not has_blocks and lanes < _LANES[-1] and cost(2 * lanes) < 2 / 3 * cost(lanes):
        lanes *= 2
    return lanes


def _has_blocks(work: Workload) -> bool:
    """Whether a kernel takes unchecked blocks of steps."""
    return work.diagonal and work.linear


def _widest_that_fits(run: Run, work: Workload, devices: Sequence[Any]) -> tuple[Programs, int]:
    """The first width is a hopeful guess. The compiler then says how much memory it takes."""
    runs, device = work.runs, devices[0]
    free = (
        capacity.free_bytes(device)
        if runs * (work.state_bytes + work.step_bytes) > 2**24
        else 2**32
    )
    widest = _power_of_two(free / 4 / (work.state_bytes + 4 * work.largest_array))
    while True:
        layout, workers = make_plan(device.platform, len(devices), work, widest)
        programs = Programs(run, layout, devices)
        needed = programs.call_bytes * min(workers, math.ceil(runs / layout.size))
        if needed <= free / 2:
            return programs, workers
        if layout.width == 1:
            advice = "use less data a step, or record less"
            capacity.require(programs.call_bytes, "the runs", advice, device)
            return programs, 1
        widest = _power_of_two(layout.width * free / 2 / needed)


def _power_of_two(number: float) -> int:
    """Rounded down, so that a little more or less, of runs or of memory, compiles nothing new."""
    return 2 ** math.floor(math.log2(max(number, 1)))


def _for_cpu(devices: int, work: Workload) -> Plan:
    """A thread for each core, on tiles that stay in its cache."""
    workers = max(1, capacity.cores() // devices)
    share = math.ceil(work.runs / devices / workers)
    small_arrays = work.unknowns <= _FEW_UNKNOWNS and work.largest_array <= _SMALL_ARRAY
    if small_arrays and work.runs / devices >= _VECTORISED_RUNS:
        # XLA vectorises 32 runs at a time. Arrays that lie a multiple of 4 KiB apart stall each
        # other's loads, which 8 more runs prevent. Drawing a minibatch is paid once a tile.
        spare = 8 * (work.diagonal or work.unknowns >= 16)
        most = (
            _CPU_TILE_BYTES // work.step_bytes // 32 if work.draws else min(4, 32 // work.unknowns)
        )
        run_axis, width = -1, spare + 32 * max(1, min(most, math.ceil((share - spare) / 32)))
    else:  # a step is vectorised by itself, so fewer runs need wait for each other
        room = max(_CPU_TILE_BYTES, 8 * work.shared_bytes)  # a tile reads that data only once
        fitting = _power_of_two(room / max(work.step_bytes, work.state_bytes))
        run_axis, width = 0, min(fitting if work.draws else 16, fitting, share)
    # Each thread should get several calls, so that all finish together.
    run_bytes = work.state_bytes + work.step_bytes * (2 if run_axis == 0 else 1)
    tiles = min(32, _CPU_CALL_BYTES / width / run_bytes, share / width / 2)
    options: tuple[Any, ...] = _CPU_OPTIONS + SOONER_COMPILED * work.diagonal
    options += _BUSY_CORES_OPTIONS * (work.runs > width * (workers * devices - 1))
    unroll = (4 if work.geometric else 1) * work.diagonal
    return Plan(Layout(run_axis, width, _power_of_two(tiles), 1, unroll, 1, options), workers)


def _for_kernel(devices: int, work: Workload, widest: int) -> Plan:
    """The host stores one chunk's results while the device works on the next."""
    widest = min(widest, _KERNEL_RUNS, _power_of_two(_KERNEL_TILE_BYTES / work.state_bytes))
    width = min(widest, _power_of_two(2 * math.ceil(work.runs / devices) - 1))  # padding is free
    # Within the steps that are fused, momentum's norm and its next step share one gradient.
    unroll = (1 if work.geometric else 4) * _has_blocks(work)
    devices = min(devices, math.ceil(work.runs / width))
    layout = Layout(-1, width, 1, devices, unroll, accelerated=True, lanes=work.lanes)
    return Plan(layout, workers=3)


def _for_accelerator(devices: int, work: Workload) -> Plan:
    """Tiles that fill the device and no wider, so that the runs that end can be dropped."""
    filling = _power_of_two(_ENTRIES_TO_FILL / max(work.largest_array, work.unknowns))
    width, share = max(filling, _RUNS_TO_FILL), math.ceil(work.runs / devices)
    if work.fixed_length:  # no few slow runs keep a tile going, so four tiles are enough
        width = max(width, min(_power_of_two(share / 4), _WIDEST_FILLING * filling))
    if (tiles := math.ceil(share / width)) < 4:  # a last tile of mostly padding would count
        width = math.ceil(share / tiles)
    layout = Layout(
        run_axis=-1 if work.unknowns < _HALF_A_WARP else 0,
        width=width,
        unroll=8 * work.diagonal,
        stride=1 if width * work.step_bytes > _LONG_STEP_BYTES else 8,
        accelerated=True,
    )
    return Plan(layout, workers=1)
