"""Deals runs out to threads and devices, and drops the finished ones between rounds."""

import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from jaxgd.solver.run import BLOCK
from jaxgd.solver.solution import Solution
from jaxgd.sweeps import tiles
from jaxgd.sweeps.plan import Plan
from jaxgd.sweeps.programs import Programs
from jaxgd.sweeps.threads import in_parallel

_Hand: TypeAlias = list[np.ndarray]  # for each device, the numbers of its runs
_Finished: TypeAlias = Iterator[tuple[np.ndarray, Solution]]


def stages_of(plan: Plan) -> list[tiles.Stage]:
    return [tiles.begin, tiles.proceed, tiles.conclude] if plan.in_rounds else [tiles.whole]


def execute(
    programs: Programs,
    rows: np.ndarray,
    max_steps: int,
    deliver: Callable[[np.ndarray, Solution], None],
) -> None:
    """Run `rows`, which is (table, run), neighbours in one tile.

    `deliver` is given the numbers of some runs and their results, one thread at a time.
    """
    plan, turn, abandoned = programs.plan, threading.Lock(), threading.Event()

    def play(hand: _Hand) -> None:
        if plan.in_rounds:
            finished = _in_rounds(programs, rows, hand, max_steps, abandoned)
        else:
            finished = _results(programs, tiles.whole, rows, hand)
        for runs, solution in finished:
            with turn:
                deliver(runs, solution)

    try:
        in_parallel(play, deal(plan, rows.shape[1]), plan.workers)
    finally:
        abandoned.set()


def deal(plan: Plan, runs: int) -> list[_Hand]:
    """Tiles go round the devices in turn, there and back, so that sorted runs balance."""
    count = math.ceil(runs / plan.width)
    turns = math.ceil(count / plan.devices)
    calls = min(turns, plan.workers * math.ceil(turns / plan.tiles_per_call / plan.workers))
    numbers = np.arange(turns * plan.devices).reshape(turns, plan.devices)
    numbers[1::2] = numbers[1::2, ::-1].copy()

    def members(own: np.ndarray) -> np.ndarray:
        places = (own[:, None] * plan.width + np.arange(plan.width)).ravel()
        return places[: np.searchsorted(places, runs)]

    return [[members(own) for own in numbers[first::calls].T] for first in range(calls)]


def _results(
    programs: Programs, stage: tiles.Stage, rows: np.ndarray, hand: _Hand, *source: Any
) -> _Finished:
    solutions = programs.run(stage, [rows[:, runs] for runs in hand], *source)
    fetched = programs.fetch(solutions, [len(runs) for runs in hand])
    return ((runs, solution) for runs, solution in zip(hand, fetched, strict=True) if len(runs))


def _in_rounds(
    programs: Programs, rows: np.ndarray, hand: _Hand, max_steps: int, abandoned: threading.Event
) -> _Finished:
    """Each round packs the runs that go on into fewer tiles, of the one compiled shape."""
    pool = programs.run(tiles.begin, [rows[:, runs] for runs in hand])
    slots, limit = [np.arange(len(runs)) for runs in hand], 0
    while any(map(len, hand)) and not abandoned.is_set():
        # A run then idles for at most half its own length, and the rounds stay few.
        limit = min(max_steps, limit + BLOCK * max(2, limit // (2 * BLOCK)))
        pool = programs.run(tiles.proceed, [rows[:, runs] for runs in hand], slots, pool, limit)
        statuses = programs.fetch(pool.run.status, [len(runs) for runs in hand])
        ended = [np.flatnonzero(status >= 0) for status in statuses]
        if any(map(len, ended)):
            done = [runs[chosen] for runs, chosen in zip(hand, ended, strict=True)]
            yield from _results(programs, tiles.conclude, rows, done, ended, pool)
        slots = [np.flatnonzero(status < 0) for status in statuses]
        hand = [runs[chosen] for runs, chosen in zip(hand, slots, strict=True)]
