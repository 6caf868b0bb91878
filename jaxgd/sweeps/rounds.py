"""Deals runs out to threads and devices, and drops the finished ones between rounds."""

import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from jaxgd.solver.run import BLOCK
from jaxgd.solver.solution import Solution
from jaxgd.sweeps import tiles
from jaxgd.sweeps.builders import Runs
from jaxgd.sweeps.plan import Plan
from jaxgd.sweeps.programs import Programs
from jaxgd.sweeps.threads import in_parallel

_Hand: TypeAlias = list[Runs]  # those of each device
_Finished: TypeAlias = Iterator[tuple[Runs, Solution]]


def stages_of(plan: Plan) -> list[tiles.Stage]:
    return [tiles.begin, tiles.proceed, tiles.conclude] if plan.in_rounds else [tiles.whole]


def execute(
    programs: Programs,
    runs: Runs,
    order: np.ndarray,
    max_steps: int,
    deliver: Callable[[Runs, Solution], None],
) -> None:
    """Run those that `order` names, neighbours in one tile. `deliver` gets one call at a time."""
    plan, turn, abandoned = programs.plan, threading.Lock(), threading.Event()

    def members(tiles: np.ndarray) -> Runs:
        parts = [order[tile * plan.width : (tile + 1) * plan.width] for tile in tiles.tolist()]
        return runs.select(np.concatenate(parts))

    def play(dealt: np.ndarray) -> None:
        hand = [members(own) for own in dealt]
        if plan.in_rounds:
            finished = _in_rounds(programs, hand, max_steps, abandoned)
        else:
            finished = _results(programs, tiles.whole, hand)
        for ended, solution in finished:
            with turn:
                deliver(ended, solution)

    try:
        in_parallel(play, deal(plan, len(order)), plan.workers)
    finally:
        abandoned.set()


def deal(plan: Plan, runs: int) -> list[np.ndarray]:
    """For each call, a row of tiles per device; the last few may be empty.

    Tiles go round the devices in turn, there and back, so that sorted runs balance.
    """
    turns = math.ceil(math.ceil(runs / plan.width) / plan.devices)
    calls = min(turns, plan.workers * math.ceil(turns / plan.tiles_per_call / plan.workers))
    numbers = np.arange(turns * plan.devices).reshape(turns, plan.devices)
    numbers[1::2] = numbers[1::2, ::-1].copy()
    return [numbers[first::calls].T for first in range(calls)]


def _sizes(hand: _Hand) -> list[int]:
    return [runs.cells.size for runs in hand]


def _chosen(hand: _Hand, places: list[np.ndarray]) -> _Hand:
    return [runs.select(own) for runs, own in zip(hand, places, strict=True)]


def _results(programs: Programs, stage: tiles.Stage, hand: _Hand, *source: Any) -> _Finished:
    solutions = programs.fetch(programs.run(stage, hand, *source), _sizes(hand))
    return (pair for pair in zip(hand, solutions, strict=True) if pair[0].cells.size)


def _in_rounds(
    programs: Programs, hand: _Hand, max_steps: int, abandoned: threading.Event
) -> _Finished:
    """Each round packs the runs that go on into fewer tiles, of the one compiled shape."""
    pool = programs.run(tiles.begin, hand)
    slots, limit = [np.arange(size) for size in _sizes(hand)], 0
    while any(_sizes(hand)) and not abandoned.is_set():
        # A run then idles for at most half its own length, and the rounds stay few.
        limit = min(max_steps, limit + BLOCK * max(2, limit // (2 * BLOCK)))
        pool = programs.run(tiles.proceed, hand, slots, pool, limit)
        statuses = programs.fetch(pool.run.status, _sizes(hand))
        ended = [np.flatnonzero(status >= 0) for status in statuses]
        if any(map(len, ended)):
            yield from _results(programs, tiles.conclude, _chosen(hand, ended), ended, pool)
        slots = [np.flatnonzero(status < 0) for status in statuses]
        hand = _chosen(hand, slots)
