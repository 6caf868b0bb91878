"""Theory's part in a sweep: it records what to expect, and decides the order of the runs."""

from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgd import trees
from jaxgd.methods.base import Recurrence
from jaxgd.problems.base import Eigenbasis
from jaxgd.problems.quadratic import ConstantHessian
from jaxgd.solver.options import Options
from jaxgd.sweeps.builders import Batch, Builder, Deferred, Runs, built
from jaxgd.sweeps.dataset import (
    DERIVED_VARIABLE,
    MODE_VARIABLES,
    RECURRENCE_VARIABLES,
    SHAPES_VARIABLE,
    Results,
)
from jaxgd.sweeps.tables import map_rows, on_host, unzip
from jaxgd.sweeps.threads import in_parallel
from jaxgd.theory.linearization import recurrence_or_nan
from jaxgd.theory.outlook import Extremes, extremes, outlook
from jaxgd.theory.spectra import modes_under
from jaxgd.trees import Params

_RUNS_AT_A_TIME = 2**15
_NEIGHBOURS = 16


@trees.jit
def _derive(table: Any, like: Params) -> Recurrence:
    columns, assemble = unzip(table)

    def one(values: list[Any]) -> Recurrence:
        return recurrence_or_nan(built(assemble(values)), like)

    return lax.map(one, columns, batch_size=1024) if columns else one([])


def _recurrence(methods: Batch, like: Params) -> Recurrence | None:
    """The closed form of every method in the batch, in float64; NaN for those that have none."""
    deferred = isinstance(methods.table, Deferred)
    preconditioned = methods.example.preconditioner() is not None
    if preconditioned and (deferred or unzip(methods.table.preconditioner())[0]):
        return None  # each run may have a spectrum of its own
    if deferred or methods.example.recurrence() is None:
        if not methods.example.has_linear_rate:
            return None
        derived = np.array(_derive(methods.table, like), float).reshape(4, -1)
        known = not np.isnan(derived).all()
        return Recurrence(*np.broadcast_to(derived, (4, methods.size))) if known else None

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
        predictable = [batch.example for batch in batches if batch.example.has_linear_rate]
        plain = [method.preconditioner() is None for method in predictable]
        self.needs_basis = any(
            m.preconditioner() is None and m.recurrence() is not None for m in predictable
        )
        self._method_axes = methods.axes
        self._mode_axes = problems.axes + ([] if all(plain) else methods.concrete)

    def record(
        self, runs: Runs, problems: Batch, methods: Batch, basis: Eigenbasis | None
    ) -> np.ndarray | None:
        """Record what theory says of the runs; return their rough lengths, if it says anything."""
        quadratic = isinstance(problems.example, ConstantHessian)
        if not quadratic or isinstance(problems.table, Deferred):
            return None
        recurrence = _recurrence(methods, problems.example.start)
        if recurrence is None:
            return None
        preconditioner = methods.example.preconditioner()
        found: Any = (None if basis is None else basis.modes, None)
        if preconditioner is not None or basis is None:
            found = map_rows(lambda problem: modes_under(problem, preconditioner), problems.table)
        modes, shapes = on_host(found, problems.size)
        if modes is None:
            return None
        self._record_methods(methods, recurrence)
        self._record_modes(runs, (*modes, shapes))
        return self._record_rates(runs, extremes(modes), recurrence)

    def _record_methods(self, methods: Batch, recurrence: Recurrence) -> None:
        cells = self._grid.first_cells(self._method_axes, methods.start + np.arange(methods.size))
        for name, values in zip(RECURRENCE_VARIABLES, recurrence, strict=True):
            self._put(name, self._method_axes, cells, values)
        if methods.example.recurrence() is None:
            self._put(DERIVED_VARIABLE, self._method_axes, cells, ~np.isnan(recurrence.gain))

    def _record_modes(self, runs: Runs, variables: tuple[Any, ...]) -> None:
        every_row = np.arange(runs.problem_rows[-1] + 1, dtype=runs.problem_rows.dtype)
        firsts = runs.select(np.searchsorted(runs.problem_rows, every_row))
        for name, values in zip((*MODE_VARIABLES, SHAPES_VARIABLE), variables, strict=True):
            if values is not None:
                inner = ["unknown", "mode"][3 - values.ndim :]
                self._put(name, self._mode_axes, firsts.cells, values[firsts.problem_rows], inner)

    def _record_rates(self, runs: Runs, ends: Extremes, recurrence: Recurrence) -> np.ndarray:
        lengths, axes = np.empty(runs.cells.size, np.float32), list(self._grid.axes)

        def foresee(first: int) -> None:
            part = slice(first, first + _RUNS_AT_A_TIME)
            cells, problem_rows, method_rows = (rows[part].astype(np.intp) for rows in runs)
            own = Recurrence(*(column.take(method_rows) for column in recurrence))
            rate, length = outlook(ends, problem_rows, own, float(self._options.tol or 1e-8))
            np.minimum(length, np.float32(self._options.max_steps), out=lengths[part])
            self._put("predicted_rate", axes, cells, rate)

        self._put("predicted_rate", axes, runs.cells[:0], np.empty(0))  # before threads share it
        in_parallel(foresee, range(0, runs.cells.size, _RUNS_AT_A_TIME))
        return lengths


def longest_first(lengths: np.ndarray) -> np.ndarray:
    """An order that keeps like neighbours together, which is far quicker to sort and to store."""
    if len(lengths) > _RUNS_AT_A_TIME:
        longest = np.maximum.reduceat(lengths, np.arange(0, len(lengths), _NEIGHBOURS))
        if longest.sum() * _NEIGHBOURS < 1.2 * lengths.sum():
            order = (np.argsort(-longest)[:, None] * _NEIGHBOURS + np.arange(_NEIGHBOURS)).ravel()
            return order[order < len(lengths)] if len(order) > len(lengths) else order
    return np.argsort(-lengths)
