"""What theory says of a sweep's runs of SGD on least squares.

It is worked out at the end, for all batch sizes at once, and only if that takes a few seconds.
"""

import functools
import hashlib
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl

from jaxgd.methods.base import Recurrence
from jaxgd.solver.batch import unzip
from jaxgd.solver.options import Options
from jaxgd.sweeps.builders import Table, map_rows, on_host
from jaxgd.sweeps.dataset import Results
from jaxgd.sweeps.grid import Grid, Runs
from jaxgd.theory import moments
from jaxgd.theory.minibatches import data_of
from jaxgd.theory.moments import Rows, Settings

FEWEST_SEEDS = 8
"""With fewer, the mean at the last step is not predicted."""
_MOST_OPERATIONS = 2e11
_PAIRS_AT_A_TIME = 2**16  # of modes, in all settings together
_FEW_UNKNOWNS = 32
_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)


class Predictions(NamedTuple):
    """The variables, by their names in the Dataset."""

    predicted_rate: Any
    noise_floor: Any
    optimal_value: Any
    predicted_gap: Any
    gap_spread: Any


class _Data(NamedTuple):
    """One data set. Each list has an entry for each group of the runs on it."""

    arrays: tuple[np.ndarray, ...]
    cells: list[np.ndarray]
    settings: list[np.ndarray]  # rows that differ, each with the fields of `Settings`
    places: list[np.ndarray]  # each cell's among them


class MeanSquares:
    def __init__(self, grid: Grid, options: Options, results: Results) -> None:
        self._grid, self._results, self._data = grid, results, dict[bytes, _Data]()
        self._steps = int(options.max_steps) if options.fixed_length else None
        self._operations = 0.0

    def add(self, runs: Runs, problems: Table, example: Any, recurrence: Recurrence) -> None:
        """`example` is one of the problems, and `recurrence` has an entry for each method."""
        count, seeds = len(problems.positions), len(self._grid.axes.get("seed", ()))
        table = map_rows(lambda p: (data_of(p), p.seed, p.batches.is_whole), problems.tree)
        data, drawn_by, is_whole = on_host(table, count)
        if not (is_whole and len(np.unique(drawn_by)) == seeds >= FEWEST_SEEDS):
            self._steps = None  # their mean value is not that of independent runs on all the rows
        runs = runs.select((recurrence.chebyshev == 0)[runs.method_rows])
        is_shared = not unzip(table[0])[0]
        for row in range(1 if is_shared else count):
            own = runs if is_shared else runs.select(runs.problem_rows == row)
            if self._operations > _MOST_OPERATIONS or not own.cells.size:
                continue
            methods, places = np.unique(own.method_rows, return_inverse=True)
            arrays = tuple(np.ascontiguousarray(array[row]) for array in data)
            key = hashlib.sha1(b"".join(arrays) + repr(arrays[0].shape).encode()).digest()
            known = self._data.setdefault(key, _Data(arrays, [], [], []))
            before = sum(map(len, known.settings))
            sizes = np.full(len(methods), example.batch_size)
            known.settings.append(np.c_[np.transpose(recurrence[:3])[methods], sizes])
            known.cells.append(own.cells)
            known.places.append(places + before)
            self._operations = sum(map(_operations, self._data.values()))

    def record(self) -> None:
        if not self._data or self._operations > _MOST_OPERATIONS:
            return
        cells = np.concatenate([cells for data in self._data.values() for cells in data.cells])
        # On small products the threads of BLAS mostly wait for each other: tenfold, on a busy host.
        is_small = max(data.arrays[0].shape[1] for data in self._data.values()) <= _FEW_UNKNOWNS
        with _thread_pools().limit(limits=1 if is_small else None, user_api="blas"):
            found = np.concatenate([self._predict(data) for data in self._data.values()], axis=1)
        axes = [axis for axis in self._grid.axes if axis != "seed"]
        shared = np.empty((len(found), self._grid.count(axes)))
        shared[:, positions := self._grid.position(cells, axes)] = found
        if not np.array_equal(shared[:, positions], found, equal_nan=True):
            axes = list(self._grid.axes)  # the seed draws the data too
        for name, values in zip(Predictions._fields, found, strict=True):
            if not np.isnan(values).all():
                self._results.put(name, axes, cells, values)

    def _predict(self, data: _Data) -> np.ndarray:
        """The `Predictions` as rows, with an entry for each cell."""
        settings, places = _distinct(data)
        found = np.full((len(Predictions._fields), len(settings)), np.nan)
        if data.arrays[0].any() and np.isfinite(settings).all(axis=1).any():
            rows = Rows(*data.arrays, settings=len(settings))
            finite = np.flatnonzero(np.isfinite(settings).all(axis=1))
            for part in np.array_split(
                finite, min(len(finite), 1 + len(finite) * len(rows.i) // _PAIRS_AT_A_TIME)
            ):
                own = Settings(*settings[part].T[:, :, None])
                found[:, part] = self._of_settings(
                    rows, own, len(part) / len(finite) / len(self._data)
                )
        return found[:, places]

    def _of_settings(self, rows: Rows, settings: Settings, share: float) -> Predictions:
        """They may have this `share` of the operations, of which the shortest walks get theirs."""
        rate = moments.rates(rows, settings)
        floor, gaps = moments.floors(rows, settings, rate), np.full((2, len(rate)), np.nan)
        if self._steps is not None:
            steps = np.minimum(self._steps, moments.steps_to_settle(rows, rate, floor))
            order = np.argsort(np.where(rate < 1, steps, np.inf), kind="stable")
            costs = moments.operations_to_reach(rows, settings, steps[order])
            fits = costs.cumsum(axis=1).min(axis=0) <= share * _MOST_OPERATIONS
            chosen = order[fits & (rate < 1)[order]][::-1]
            if chosen.size:
                gaps[:, chosen] = moments.gaps_after(rows, settings.select(chosen), steps[chosen])
        return Predictions(rate, floor, np.full(len(rate), rows.optimal_value), *gaps)


def _distinct(data: _Data) -> tuple[np.ndarray, np.ndarray]:
    """The settings that differ, and each cell's place among them."""
    settings, places = np.unique(np.concatenate(data.settings), axis=0, return_inverse=True)
    return settings, places.ravel()[np.concatenate(data.places)]


def _operations(data: _Data) -> float:
    count = len(np.unique(np.concatenate(data.settings), axis=0))
    return min(moments.operations(*data.arrays[0].shape, count))
