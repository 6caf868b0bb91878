"""Theory's part in a sweep: it records what to expect, and decides the order of the runs."""

from typing import Any

import jax
import numpy as np

from jaxgd.methods.base import Recurrence
from jaxgd.problems.base import Eigenbasis
from jaxgd.solver.options import Options
from jaxgd.sweeps.builders import Batch, Builder, Deferred, Runs
from jaxgd.sweeps.dataset import MODE_VARIABLES, RECURRENCE_VARIABLES, SHAPES_VARIABLE, Results
from jaxgd.sweeps.tables import map_rows, on_host, unzip
from jaxgd.sweeps.threads import in_parallel
from jaxgd.theory.outlook import Outlook, extremes, outlook
from jaxgd.theory.spectra import modes_under

_RUNS_AT_A_TIME = 2**15


def _recurrence(methods: Batch) -> Recurrence | None:
    """The closed form of every method in the batch, in float64."""
    if isinstance(methods.table, Deferred) or methods.example.recurrence() is None:
        return None
    if unzip(methods.table.preconditioner())[0]:  # each run would have a spectrum of its own
        return None

    def widen(leaf: Any) -> Any:
        return leaf.astype(float, copy=False) if np.ndim(leaf) == 1 else leaf

    stacked = jax.tree.map(widen, on_host(methods.table, methods.size))
    return Recurrence(*(np.broadcast_to(c, methods.size) for c in stacked.recurrence()))


class Predictor:
    def __init__(
        self,
        problems: Builder,
        methods: Builder,
        batches: list[Batch],
        options: Options,
        results: Results,
    ) -> None:
        self._options, self._put, self._grid = options, results.put, problems.grid
        self._recurrences = {batch.start: _recurrence(batch) for batch in batches}
        predictable = [batch.example for batch in batches if self._recurrences[batch.start]]
        plain = [method.preconditioner() is None for method in predictable]
        self.needs_basis = any(plain)
        self._method_axes = methods.axes
        self._mode_axes = problems.axes + ([] if all(plain) else methods.concrete)

    def record(
        self, runs: Runs, problems: Batch, methods: Batch, basis: Eigenbasis | None
    ) -> np.ndarray | None:
        """Record what theory says of the runs; return their rough lengths, if it says anything."""
        recurrence, preconditioner = (
            self._recurrences[methods.start],
            methods.example.preconditioner(),
        )
        if recurrence is None or isinstance(problems.table, Deferred):
            return None
        found: Any = (None if basis is None else basis.modes, None)
        if preconditioner is not None:
            found = map_rows(lambda problem: modes_under(problem, preconditioner), problems.table)
        modes, shapes = on_host(found, problems.size)
        if modes is None:
            return None

        ends, tol = extremes(modes), float(self._options.tol or 1e-8)

        def foresee(first: int) -> Outlook:
            _, problem_rows, method_rows = (a[first : first + _RUNS_AT_A_TIME] for a in runs)
            own = Recurrence(*(column.take(method_rows) for column in recurrence))
            return outlook(ends, problem_rows, own, tol)

        parts = in_parallel(foresee, range(0, runs.cells.size, _RUNS_AT_A_TIME))
        rate, length = map(np.concatenate, zip(*parts, strict=True))
        self._put("predicted_rate", list(self._grid.axes), runs.cells, rate)
        firsts = _one_each(runs, runs.method_rows, methods.size)
        for name, values in zip(RECURRENCE_VARIABLES, recurrence, strict=True):
            self._put(name, self._method_axes, firsts.cells, values[firsts.method_rows])
        firsts = _one_each(runs, runs.problem_rows, problems.size)
        for name, values in zip((*MODE_VARIABLES, SHAPES_VARIABLE), (*modes, shapes), strict=True):
            if values is not None:
                inner = ["unknown", "mode"][3 - values.ndim :]
                self._put(name, self._mode_axes, firsts.cells, values[firsts.problem_rows], inner)
        return np.minimum(length, np.float32(self._options.max_steps))


def _one_each(runs: Runs, rows: np.ndarray, size: int) -> Runs:
    """One run for each of the rows that occur."""
    chosen = np.full(size, -1, rows.dtype)
    chosen[rows] = np.arange(len(rows), dtype=rows.dtype)
    return runs.select(chosen[chosen >= 0])


def longest_first(lengths: np.ndarray) -> np.ndarray:
    """An order, from the leading 16 bits of each float32, which NumPy sorts in linear time."""
    return np.argsort(~(lengths.view(np.uint32) >> 15).astype(np.uint16), kind="stable")
