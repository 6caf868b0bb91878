"""Drives the compiled loop over many runs, and drops those that have ended.

A chunk is the tiles of one call. Threads take chunks from a queue and advance each by short calls.
Where runs end at steps that nothing foretells, all chunks pause at the same steps, in rounds, and
the runs that go on are packed into fewer tiles.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd import capacity
from jaxgd.solver.loop import NEVER, SolverState
from jaxgd.solver.programs import Programs
from jaxgd.solver.solution import Solution
from jaxgd.sweeps.grid import Runs, as_slice

SECONDS_BETWEEN_SAVES = 2.0
_FIRST_ROUND = 64
_FIRST_ROUND_ON_ACCELERATORS = 16  # a round costs little beside a step of their wide tiles
_WORTH_PACKING = 0.85  # of the tiles that are still in use
_BYTES_IN_FLIGHT = 2**28
_VACANT = -1


class Chunk(NamedTuple):
    """Runs in the order of `Layout.by_run`. A place that is padding, or whose run has been
    delivered, has the cell `_VACANT`. The state is None before the first call."""

    runs: Runs
    state: Any = None


class Executor:
    """Runs some cells on compiled programs.

    Args:
        deliver: gets runs that have ended and their results, from one thread at a time.
        saving: they are wanted as soon as they end, and when the sweep is interrupted.
    """

    def __init__(
        self,
        programs: Programs,
        workers: int,
        deliver: Callable[[Runs, Solution], None],
        saving: bool = False,
    ) -> None:
        self._programs, self._layout, self._workers = programs, programs.layout, workers
        self._deliver, self._saving = deliver, saving
        self._turn, self._stopped = threading.Lock(), threading.Event()

    def run(self, runs: Runs, is_sorted: bool) -> None:
        """Neighbours in `runs` share a tile. `is_sorted` says that they end at about one step."""
        layout = self._layout
        chunks = list(map(Chunk, self._cut(runs)))
        # In a kernel, runs that have ended make room for others by themselves.
        can_pack = layout.width > 1 and not layout.lanes
        can_pack &= runs.cells.size > self._workers * layout.width
        if not self._saving and (is_sorted or not can_pack):
            self._map(lambda chunk: self._advance(chunk, NEVER), chunks)
            return
        chunks.reverse()  # the shortest runs of a sorted sweep are then saved first
        room = _BYTES_IN_FLIGHT
        if layout.accelerated:
            room = capacity.free_bytes(self._programs.device) // 16
        at_once = max(2 * self._workers, room // self._programs.state_bytes)
        for first in range(0, len(chunks), at_once):
            self._run_in_rounds(chunks[first : first + at_once])

    def _run_in_rounds(self, chunks: list[Chunk]) -> None:
        layout = self._layout
        limit = _FIRST_ROUND_ON_ACCELERATORS if layout.accelerated else _FIRST_ROUND
        while chunks := self._map(lambda chunk: self._advance(chunk, limit), chunks):  # noqa: B023
            ended = [self._ended(chunk) for chunk in chunks]
            going = [(c.runs.cells != _VACANT) & ~e for c, e in zip(chunks, ended, strict=True)]
            in_use = np.reshape(going, (-1, layout.width)).any(axis=1).sum()
            keys = np.concatenate([c.runs.problem_rows for c in chunks]) * layout.shares_problem
            needed = np.ceil(np.bincount(keys[np.concatenate(going)]) / layout.width).sum()
            if needed <= _WORTH_PACKING * in_use or (self._saving and np.any(ended)):
                self._map(self._hand_over, self._packed(chunks, np.concatenate(ended)))
                chunks = self._packed(chunks, np.concatenate(going))
            # A run then idles for at most its own length, and the rounds stay few.
            limit = min(NEVER, limit * (2 if np.any(ended) else 4))

    def _advance(self, chunk: Chunk, limit: int) -> Chunk | None:
        """Take a chunk to step `limit`. None if nothing is left of it."""
        programs, rows, saved_at = self._programs, self._rows(chunk), time.monotonic()
        if chunk.state is None:
            chunk = self._with_state(chunk.runs, programs.init(rows))
        going = True
        while going and not self._stopped.is_set():
            state, going = programs.advance(rows, chunk.state, limit)
            chunk = chunk._replace(state=state)
            if self._saving and going and time.monotonic() > saved_at + SECONDS_BETWEEN_SAVES:
                chunk, saved_at = self._hand_over(chunk) or chunk, time.monotonic()
        is_done = not going and (np.asarray(chunk.state.verdict.status) >= 0).all()
        return self._hand_over(chunk) if is_done or (self._saving and going) else chunk

    def _hand_over(self, chunk: Chunk) -> Chunk | None:
        """Deliver the runs that have ended. None if no others are left."""
        layout, ended = self._layout, self._ended(chunk)
        if ended.any():
            solution = self._programs.solution(self._rows(chunk), chunk.state, layout.tiled(ended))
            chosen = slice(None) if ended.all() else as_slice(np.flatnonzero(ended))
            solution = jax.tree.map(lambda a: layout.by_run(a)[chosen], jax.device_get(solution))
            with self._turn:
                self._deliver(chunk.runs.select(chosen), solution)
        cells = np.where(ended, _VACANT, chunk.runs.cells)
        return (
            None
            if (cells == _VACANT).all()
            else Chunk(chunk.runs._replace(cells=cells), chunk.state)
        )

    def _ended(self, chunk: Chunk) -> np.ndarray:
        return (np.ravel(np.asarray(chunk.state.verdict.status)) >= 0) & (
            chunk.runs.cells != _VACANT
        )

    def _rows(self, chunk: Chunk) -> tuple[np.ndarray, ...]:
        return tuple(
            self._layout.tiled(rows.astype(np.int32, copy=False)) for rows in chunk.runs[1:]
        )

    def _with_state(self, runs: Runs, state: SolverState) -> Chunk:
        """Padding counts as ended, so that a tile of nothing else takes no time."""
        if (vacant := self._layout.tiled(runs.cells == _VACANT)).any():
            state = state.with_status(np.where(vacant, np.int32(0), state.verdict.status))
        return Chunk(runs, state)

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
        states = self._programs.regroup([chunk.state for chunk in chunks], places)
        return list(map(self._with_state, new, states))

    def _map(self, fn: Callable[[Chunk], Chunk | None], chunks: Sequence[Chunk]) -> list[Chunk]:
        """The chunks that are left after `fn`. This thread only waits, so it hears Ctrl-C."""
        pool = capacity.thread_pool(self._workers)
        x64 = jax.enable_x64.value

        def call(chunk: Chunk) -> Chunk | None:
            with jax.enable_x64(x64), jax.debug_nans(False), jax.debug_infs(False):
                return fn(chunk)  # a thread does not inherit the caller's settings

        pending = [pool.submit(call, chunk) for chunk in chunks]
        try:
            return [chunk for future in pending if (chunk := future.result()) is not None]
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
