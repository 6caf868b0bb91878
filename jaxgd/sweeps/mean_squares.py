"""What theory says of a sweep's runs of SGD on least squares.

It is worked out at the end, for all batch sizes at once, and only if that takes a few seconds.
"""

import functools
import hashlib
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl

from jaxgd.methods.base import Recurrence
from jaxgd.solver.batch import row_shapes, unzip
from jaxgd.sweeps.budgets import Budgets
from jaxgd.sweeps.builders import Table, map_rows, on_host
from jaxgd.sweeps.dataset import Results
from jaxgd.sweeps.grid import Runs
from jaxgd.theory import moments
from jaxgd.theory.minibatches import data_of
from jaxgd.theory.moments import Rows, Settings

FEWEST_SEEDS = 8
"""With fewer seeds, the mean at the last step is not predicted."""
_MOST_OPERATIONS = 2e11
_PAIRS_AT_A_TIME = 2**16  # of modes, in all settings together
_FEW_UNKNOWNS = 32
_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)


class Predictions(NamedTuple):
    """The variables, by their names in the Dataset."""

    predicted_rate: Any
    noise_floor: Any
    max_stable_step: Any
    optimal_value: Any
    predicted_gap: Any
    gap_spread: Any


class _Data(NamedTuple):
    """One data set. Each list has an entry for each group of the runs on it."""

    arrays: tuple[np.ndarray, ...]
    cells: list[np.ndarray]
    settings: list[np.ndarray]  # rows that differ, each with the fields of `Settings` and a budget
    places: list[np.ndarray]  # each cell's among them


class MeanSquares:
    """Gathers the runs group by group, and then records their `Predictions`."""

    def __init__(self, budgets: Budgets, fixed_length: bool, results: Results) -> None:
        self._grid, self._results, self._data = budgets.grid, results, dict[bytes, _Data]()
        self._budgets, self._predicts_gaps = budgets, fixed_length
        self._operations = 0.0

    def add(self, runs: Runs, problems: Table, recurrence: Recurrence) -> None:
        """`recurrence` has an entry for each method."""
        count, seeds = len(problems.positions), len(self._grid.axes.get("seed", ()))
        table = map_rows(lambda p: (data_of(p), p.seed, p.batches.is_whole), problems.tree)
        data, drawn_by, is_whole = on_host(table, count)
        if not (is_whole and len(np.unique(drawn_by)) == seeds >= FEWEST_SEEDS):
            # Their mean value is not that of independent runs on all the rows.
            self._predicts_gaps = False
        runs = runs.select((recurrence.chebyshev == 0)[runs.method_rows])
        is_shared = not unzip(table[0])[0]
        for row in range(1 if is_shared else count):
            own = runs if is_shared else runs.select(runs.problem_rows == row)
            if self._operations > _MOST_OPERATIONS or not own.cells.size:
                continue
            budgets = self._budgets.of(own.cells)
            kinds = own.method_rows.astype(np.int64) << 32 | budgets
            _, firsts, places = np.unique(kinds, return_index=True, return_inverse=True)
            arrays = tuple(np.ascontiguousarray(array[row]) for array in data)
            content = b"".join(array.tobytes() for array in arrays)
            key = hashlib.sha1(content + repr(arrays[0].shape).encode()).digest()
            known = self._data.setdefault(key, _Data(arrays, [], [], []))
            before = sum(map(len, known.settings))
            methods = np.transpose(recurrence[:3])[own.method_rows[firsts]]
            sizes = np.full(len(firsts), row_shapes(problems.tree).batch_size)
            known.settings.append(np.c_[methods, sizes, budgets[firsts]])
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
                own, budgets = Settings(*settings[part].T[:-1, :, None]), settings[part, -1]
                share = len(part) / len(finite) / len(self._data)
                found[:, part] = self._of_settings(rows, own, budgets, share)
        return found[:, places]

    def _of_settings(
        self, rows: Rows, settings: Settings, budgets: np.ndarray, share: float
    ) -> Predictions:
        """The gaps may take this `share` of the operations; those of fewest steps go first."""
        rate = moments.rates(rows, settings)
        floor, gaps = moments.floors(rows, settings, rate), np.full((2, len(rate)), np.nan)
        if self._predicts_gaps:
            steps = np.minimum(budgets, moments.steps_to_settle(rows, rate, floor))
            order = np.argsort(np.where(rate < 1, steps, np.inf), kind="stable")
            costs = moments.operations_to_reach(rows, settings, steps[order])
            fits = costs.cumsum(axis=1).min(axis=0) <= share * _MOST_OPERATIONS
            chosen = order[fits & (rate < 1)[order]][::-1]
            if chosen.size:
                gaps[:, chosen] = moments.gaps_after(rows, settings.select(chosen), steps[chosen])
        least = np.full(len(rate), rows.optimal_value)
        return Predictions(rate, floor, _stable_steps(rows, settings), least, *gaps)


def _stable_steps(rows: Rows, settings: Settings) -> np.ndarray:
    """Settings that differ only in their step size, which is gain − lag, share one edge."""
    gain, momentum, lag, batch_size = (column[:, 0] for column in settings)
    edges, moves = np.full(len(gain), np.nan), gain > lag
    if moves.any():
        lag = (lag[moves] / (gain - lag)[moves]).round(9)
        unit = np.c_[1 + lag, momentum[moves], lag, batch_size[moves]]
        unit, places = np.unique(unit, axis=0, return_inverse=True)
        edges[moves] = moments.stable_scales(rows, Settings(*unit.T[:, :, None]))[places.ravel()]
    return edges


def _distinct(data: _Data) -> tuple[np.ndarray, np.ndarray]:
    """The settings that differ, and each cell's place among them."""
    settings, places = np.unique(np.concatenate(data.settings), axis=0, return_inverse=True)
    return settings, places.ravel()[np.concatenate(data.places)]


def _operations(data: _Data) -> float:
    count = len(np.unique(np.concatenate(data.settings), axis=0))
    return min(moments.operations(data.arrays[0].shape, count))
