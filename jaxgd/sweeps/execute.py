"""Drives the compiled loop over many runs, and drops those that have ended.

A chunk is the tiles of one call. Threads take chunks from a queue and advance each by short calls.
Where runs end at steps that nothing foretells, all chunks pause at the same steps, in rounds, and
the runs that go on are packed into fewer tiles.
"""

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxgd import capacity
from jaxgd.solver.loop import NEVER, SolverState
from jaxgd.solver.programs import Programs
from jaxgd.solver.solution import Solution
from jaxgd.status import OUT_OF_STEPS
from jaxgd.sweeps.budgets import Budgets
from jaxgd.sweeps.grid import Runs, as_slice
from jaxgd.sweeps.progress import ProgressBar
from jaxgd.sweeps.states import Latest

SECONDS_BETWEEN_SAVES = 2.0
SECONDS_BETWEEN_STATES = 120.0
_FIRST_ROUND = 64
_FIRST_ROUND_ON_ACCELERATORS = 16  # a round costs little beside a step of their wide tiles
_WORTH_PACKING = 0.85  # of the tiles that are still in use
_BYTES_IN_FLIGHT = 2**28
_VACANT = -1


@dataclasses.dataclass
class Chunk:
    """Runs in the order of `Layout.by_run`.

    Attributes:
        runs: a place that is padding, or whose run has been delivered, has the cell `_VACANT`.
        state: None before the first call, and once all runs are delivered.
        resumes: its runs start from saved states.
        is_saved: it has made no call since its state was last saved.
    """

    runs: Runs
    state: Any = None
    resumes: bool = False
    is_saved: bool = True
    rows: Any = None

    @property
    def in_use(self) -> np.ndarray:
        return self.runs.cells != _VACANT


@dataclasses.dataclass
class Executor:
    """Runs some cells on compiled programs. It calls back from one thread at a time.

    Attributes:
        deliver: gets runs that have ended and their results.
        keep: gets the cells and the states of runs that are out of steps, if those are wanted.
        saving: results are wanted as soon as runs end. So are the states of runs in flight, every
            few minutes and when the sweep is interrupted.
    """

    programs: Programs
    workers: int
    budgets: Budgets
    deliver: Callable[[Runs, Solution], None]
    keep: Callable[[np.ndarray, SolverState], None] | None = None
    saving: bool = False
    report: ProgressBar = dataclasses.field(default_factory=ProgressBar)

    def __post_init__(self) -> None:
        self._layout = self.programs.layout
        self._turn, self._stopped = threading.Lock(), threading.Event()
        # A GPU takes calls in order. If chunks interleaved theirs, all would end together, and
        # the device would be idle while their results are stored.
        self._device_turn = threading.Lock() if self._layout.lanes else contextlib.nullcontext()

    def run(self, runs: Runs, is_sorted: bool, saved: Latest | None = None) -> None:
        """Neighbours in `runs` share a tile. `is_sorted` says that they end at about one step."""
        layout, self._saved, chunks = self._layout, saved, []
        self._states_due = time.monotonic() + SECONDS_BETWEEN_STATES if self.saving else math.inf
        # In a kernel, runs that have ended make room for others by themselves.
        can_pack = layout.width > 1 and not layout.lanes
        can_pack &= runs.cells.size > self.workers * layout.width
        if saved is not None:
            steps = saved.steps[runs.cells]
            resumed = np.argsort(steps, kind="stable")[np.count_nonzero(steps == 0) :]
            chunks = [Chunk(own, resumes=True) for own in self._cut(runs.select(resumed))]
            runs = runs.select(steps == 0)
        chunks += map(Chunk, self._cut(runs))
        if not self.saving and self.programs.feed is None and (is_sorted or not can_pack):
            self._advance_all(chunks, NEVER)
            return
        chunks.reverse()  # the shortest runs of a sorted sweep are then saved first
        room = _BYTES_IN_FLIGHT
        if layout.accelerated:
            room = capacity.free_bytes(self.programs.device) // 16
        at_once = max(2 * self.workers, room // self.programs.state_bytes)
        for first in range(0, len(chunks), at_once):
            self._run_in_rounds(chunks[first : first + at_once])

    def _run_in_rounds(self, chunks: list[Chunk]) -> None:
        layout, feed = self._layout, self.programs.feed
        limit = _FIRST_ROUND_ON_ACCELERATORS if layout.accelerated else _FIRST_ROUND
        limit = limit if feed is None else feed.length
        while chunks := self._advance_all(chunks, limit):
            ended = [self._ended(chunk) for chunk in chunks]
            going = [chunk.in_use & ~own for chunk, own in zip(chunks, ended, strict=True)]
            in_use = np.reshape(going, (-1, layout.width)).any(axis=1).sum()
            keys = np.concatenate([c.runs.problem_rows for c in chunks]) * layout.shares_problem
            needed = np.ceil(np.bincount(keys[np.concatenate(going)]) / layout.width).sum()
            if needed <= _WORTH_PACKING * in_use or (self.saving and np.any(ended)):
                self._map(self._hand_over, self._packed(chunks, np.concatenate(ended)))
                chunks, old = self._packed(chunks, np.concatenate(going)), chunks
                for chunk in old:  # the caller may still hold it
                    chunk.state = None
            # A run idles for at most its own length, and the rounds stay few. With batches from
            # the host a round is one window, so that all chunks share a pass through the data.
            more = limit * (1 if np.any(ended) else 3) if feed is None else feed.length
            limit = min(NEVER, limit + more)

    def _advance_all(self, chunks: list[Chunk], limit: int) -> list[Chunk]:
        """Take the chunks to step `limit`. Returns those with runs that are not delivered."""
        going = chunks
        try:
            while going:
                going = self._map(partial(self._advance, limit=limit), going)
                if time.monotonic() > self._states_due:
                    self._save(chunks)
        except KeyboardInterrupt:
            if self.saving:
                self._save(chunks)
            raise
        return [chunk for chunk in chunks if chunk.state is not None]

    def _advance(self, chunk: Chunk, limit: int) -> bool:
        """Whether it has paused short of `limit`, for an interrupt or to be saved."""
        rows = self._rows(chunk)
        with self._device_turn:
            if chunk.state is None:
                first = self._restored(chunk) if chunk.resumes else self.programs.init(rows)
                chunk.state = self._with_vacancies(chunk.runs, first)
            if self._pauses_early(chunk, limit):
                return True
            if np.asarray(chunk.state.verdict.status).min() < 0:
                return False
            found = self._solution(chunk)
        self._hand_over(chunk, found)
        return False

    def _pauses_early(self, chunk: Chunk, limit: int) -> bool:
        """Make calls until the chunk is at `limit`, or must pause."""
        delivered_at = time.monotonic()
        while True:
            chunk.state, going = self.programs.advance(self._rows(chunk), chunk.state, limit)
            chunk.is_saved, now = False, time.monotonic()
            with self._turn:
                self.report.advanced(chunk.state, chunk.in_use)
            if not going or self._stopped.is_set() or now > self._states_due:
                return going
            if self.saving and now > delivered_at + SECONDS_BETWEEN_SAVES:
                self._hand_over(chunk)
                delivered_at = time.monotonic()

    def _save(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            if chunk.state is not None:
                self._hand_over(chunk)
            if chunk.state is not None and not chunk.is_saved:
                self._keep(chunk, chunk.in_use)
                chunk.is_saved = True
        self._states_due = time.monotonic() + SECONDS_BETWEEN_STATES

    def _solution(self, chunk: Chunk) -> Solution:
        ended = self._layout.tiled(self._ended(chunk))
        return self.programs.solution(self._rows(chunk), chunk.state, ended)

    def _hand_over(self, chunk: Chunk, found: Solution | None = None) -> None:
        """Deliver the runs that have ended. `found` is the chunk's `_solution`, if that is made."""
        if (ended := self._ended(chunk)).any():
            chosen = slice(None) if ended.all() else as_slice(np.flatnonzero(ended))
            found = self._on_host(self._solution(chunk) if found is None else found, chosen)
            with self._turn:
                self.deliver(chunk.runs.select(chosen), found)
            if self.keep is not None:
                status = np.ravel(np.asarray(chunk.state.verdict.status))
                self._keep(chunk, ended & np.isin(status, OUT_OF_STEPS))
        if np.array_equal(ended, chunk.in_use):
            cells, chunk.state, chunk.rows = np.broadcast_to(_VACANT, ended.shape), None, None
        else:
            cells = np.where(ended, _VACANT, chunk.runs.cells)
        chunk.runs = chunk.runs._replace(cells=cells)

    def _keep(self, chunk: Chunk, chosen: np.ndarray) -> None:
        if self.keep is not None and chosen.any():
            states = self._on_host(chunk.state, np.flatnonzero(chosen))
            with self._turn:
                self.keep(chunk.runs.cells[chosen], states)

    def _restored(self, chunk: Chunk) -> SolverState:
        assert self._saved is not None
        cells = np.where(chunk.in_use, chunk.runs.cells, chunk.runs.cells.max())
        return jax.tree.map(self._layout.tiled, self._saved.load(cells, self.programs.revived))

    def _on_host(self, tree: Any, chosen: Any) -> Any:
        """Of a call's arrays, a row for each of the chosen runs."""
        return jax.tree.map(lambda a: self._layout.by_run(a)[chosen], jax.device_get(tree))

    def _ended(self, chunk: Chunk) -> np.ndarray:
        return (np.ravel(np.asarray(chunk.state.verdict.status)) >= 0) & chunk.in_use

    def _rows(self, chunk: Chunk) -> tuple[Any, ...]:
        if chunk.rows is None:
            cells, *rows = chunk.runs
            rows += [self.budgets.rows(cells)] if self.budgets.axes else []
            tiled = (self._layout.tiled(own.astype(np.int32, copy=False)) for own in rows)
            chunk.rows = self.programs.placed(tuple(tiled))
        return chunk.rows

    def _with_vacancies(self, runs: Runs, state: SolverState) -> SolverState:
        """Padding counts as ended, so that a tile of nothing else takes no time."""
        if (vacant := self._layout.tiled(runs.cells == _VACANT)).any():
            state = state.with_status(np.where(vacant, np.int32(0), state.verdict.status))
        return state

    def _cut(self, runs: Runs) -> Iterator[Runs]:
        """The runs for each chunk. Where their order can stay as it is, nothing is copied."""
        layout, count = self._layout, runs.cells.size
        whole = 0 if layout.shares_problem or layout.devices > 1 else count - count % layout.size
        for first in range(0, whole, layout.size):
            yield runs.select(slice(first, first + layout.size))
        if whole < count:
            yield from (own for own, _ in self._into_chunks(runs, np.arange(whole, count)))

    def _into_chunks(self, runs: Runs, chosen: np.ndarray) -> Iterator[tuple[Runs, np.ndarray]]:
        """The chosen runs for each chunk, and the places in `runs` that they come from."""
        layout = self._layout
        keys = runs.problem_rows[chosen] if layout.shares_problem else None
        tiles = _into_tiles(chosen, keys, layout.width)
        spare = -len(tiles) % (layout.devices * layout.tiles)
        tiles = np.pad(tiles, ((0, spare), (0, 0)), constant_values=_VACANT)
        # Tiles go round the devices in turn, so that sorted runs balance.
        tiles = tiles.reshape(-1, layout.tiles, layout.devices, layout.width).swapaxes(1, 2)
        for own in tiles.reshape(len(tiles), -1, layout.width):
            places = np.where(own == _VACANT, np.maximum(own[:, :1], 0), own).ravel()
            cells = np.where(own.ravel() == _VACANT, _VACANT, runs.cells[places])
            yield Runs(cells, runs.problem_rows[places], runs.method_rows[places]), places

    def _packed(self, chunks: list[Chunk], chosen: np.ndarray) -> list[Chunk]:
        """The chosen runs of all chunks, in as few new ones as hold them."""
        if not chosen.any():
            return []
        runs = Runs(*map(np.concatenate, zip(*(chunk.runs for chunk in chunks), strict=True)))
        new, places = zip(*self._into_chunks(runs, np.flatnonzero(chosen)), strict=True)
        states = self.programs.regroup([chunk.state for chunk in chunks], places)
        states = map(self._with_vacancies, new, states)
        return [Chunk(own, state, is_saved=False) for own, state in zip(new, states, strict=True)]

    def _map(self, fn: Callable[[Chunk], bool | None], chunks: Sequence[Chunk]) -> list[Chunk]:
        """The chunks for which `fn` is true. This thread only waits, so it hears Ctrl-C."""
        pool = capacity.thread_pool(self.workers)
        x64 = jax.enable_x64.value

        def call(chunk: Chunk) -> bool | None:
            with jax.enable_x64(x64), jax.debug_nans(False), jax.debug_infs(False):
                return fn(chunk)  # a thread does not inherit the caller's settings

        pending = [pool.submit(call, chunk) for chunk in chunks]
        try:
            return [chunk for chunk, future in zip(chunks, pending, strict=True) if future.result()]
        except BaseException:
            self._stopped.set()
            _cancel(pending)
            raise


def _into_tiles(places: np.ndarray, keys: np.ndarray | None, width: int) -> np.ndarray:
    """A row for each tile, filled up with `_VACANT`. With `keys`, those in a tile have one key."""
    if keys is None:
        return np.pad(places, (0, -len(places) % width), constant_values=_VACANT).reshape(-1, width)
    order, counts = (
        np.argsort(keys.astype(np.min_scalar_type(keys.max())), kind="stable"),
        np.bincount(keys),
    )
    padding = -counts % width
    slots = np.arange(len(places)) + np.repeat(np.cumsum(padding) - padding, counts)
    tiles = np.full(((len(places) + padding.sum()) // width, width), _VACANT)
    tiles.flat[slots] = places[order]
    return tiles[np.argsort(tiles[:, 0])]


def _cancel(pending: Iterable[futures.Future]) -> None:
    futures.wait([future for future in pending if not future.cancel()])
