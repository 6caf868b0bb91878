"""Theory's part in a sweep: it records what to expect, and decides the order of the runs."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd import capacity, tracing
from jaxgd.methods.base import Method, Recurrence
from jaxgd.problems.base import Eigenbasis, Modes, Problem
from jaxgd.solver.batch import row_shapes, unzip
from jaxgd.solver.options import Options
from jaxgd.solver.termination import DIVERGENCE
from jaxgd.sweeps.budgets import Budgets
from jaxgd.sweeps.builders import Builder, Family, Table, map_rows, on_host
from jaxgd.sweeps.dataset import (
    DERIVED_VARIABLE,
    MODE_VARIABLES,
    RECURRENCE_VARIABLES,
    SHAPES_VARIABLE,
    Results,
)
from jaxgd.sweeps.grid import Runs, as_slice
from jaxgd.sweeps.mean_squares import MeanSquares
from jaxgd.theory.linearization import recurrence_or_nan
from jaxgd.theory.measurement import WINDOW
from jaxgd.theory.minibatches import obstacle
from jaxgd.theory.periods import Coefficients, first_steps, period_factors
from jaxgd.theory.roots import roots
from jaxgd.theory.spectra import modes_under
from jaxgd.theory.trajectory import Law
from jaxgd.trees import Params

SCHEDULE_VARIABLES = Coefficients("schedule_gain", "schedule_momentum", "schedule_lag")
PERIOD_VARIABLE, SCHEDULE_DIMENSION = "schedule_period", "schedule_step"
# A schedule that never repeats is recorded if methods times steps, and cells times steps, are no
# more than these. `Dataset.where` gives every cell a copy.
_MOST_STEPS_OF_METHODS, _MOST_STEPS_OF_CELLS = 2**20, 2**23
_RUNS_AT_A_TIME = 2**15
_RUNS_AT_A_TIME_ON_A_GPU = 2**18
_METHODS_AT_A_TIME = 1024  # deriving a recurrence takes several trial runs of each
_NEIGHBOURS = 16
_derive = tracing.jit(recurrence_or_nan)


def _shares_preconditioner(family: Family) -> bool:
    """Whether its methods have one preconditioner, and so one spectrum on each problem."""
    own = family.example.preconditioner()
    if own is None:
        return True
    if family.makes_closures and tracing.holds_user_code(own):
        return False
    tables = list(family.tables(lambda method: [method.preconditioner()]))
    return len(tables) == 1 and not unzip(tables[0].tree)[0]


def _in_float64(methods: Method) -> Method:
    """A closed form is worked out in float64, from the hyperparameters as the runs have them."""
    return jax.tree.map(lambda a: a.astype(float) if np.ndim(a) in (1, 2) else a, methods)


def _recurrence(family: Family, like: Params) -> Recurrence | None:
    """The closed form of every method in the family; NaN for those that have none."""
    found = np.empty((len(Recurrence._fields), len(family.positions)))
    derives = family.makes_closures or family.example.recurrence() is None
    derived = partial(family.tables, lambda method: _derive(method, like), _METHODS_AT_A_TIME)
    for positions, tree in derived() if derives else family.plain_tables:
        rows = on_host(tree, len(positions))
        own: Any = rows if derives else _in_float64(rows).recurrence()
        for column, values in zip(found, own, strict=True):
            column[family.rows(positions)] = values
    return None if np.isnan(found).all() else Recurrence(*found)


def _coefficients(family: Family, count: int) -> Coefficients | None:
    """The first steps of every method's schedule, with a column for each method."""
    period, found = family.example.repeats_after, np.empty((3, count, len(family.positions)))

    def own_steps(method: Method) -> Coefficients | None:
        return first_steps(method, count) if method.repeats_after == period else None

    is_plain = period is not None and not family.makes_closures
    for positions, tree in family.plain_tables if is_plain else family.tables(own_steps):
        rows = on_host(tree, len(positions))
        own = own_steps(_in_float64(rows)) if is_plain else jax.tree.map(np.transpose, rows)
        if own is None:
            return None
        found[:, :, family.rows(positions)] = own
    return Coefficients(*found)


class Predictor:
    """Records predictions. On a CPU it also gives the lengths of runs, to sort them by.

    An accelerator drops the runs that have ended instead, and rates are predicted as they go on.
    """

    def __init__(
        self,
        problems: Builder,
        methods: Builder,
        families: list[Family],
        options: Options,
        budgets: Budgets,
        results: Results,
        device: Any,
    ) -> None:
        self._device, self._pending = device, list[Iterator[None]]()
        self._sorts = device.platform == "cpu"
        self._options, self._put, self._grid = options, results.put, problems.grid
        predictable = [family.example for family in families if family.example.has_linear_rate]
        plain = [method.preconditioner() is None for method in predictable]
        self.needs_basis = any(
            m.preconditioner() is None and (m.is_linear or m.repeats_after not in (1, None))
            for m in predictable
        )
        self._mean_squares = MeanSquares(budgets, options.fixed_length, results)
        self._recurrences: dict[tuple[Any, ...], Recurrence | None] = {}
        self._problem_axes, self._method_axes = problems.axes, methods.axes
        self._batch_sizes = np.full(self._grid.count(problems.axes), np.nan)
        self._mode_axes = problems.axes + ([] if all(plain) else methods.concrete)

    def record(
        self,
        runs: Runs,
        example: Problem,
        problems: Table,
        family: Family,
        basis: Eigenbasis | None,
    ) -> np.ndarray | None:
        """Record what theory says of the runs; return their rough lengths, if there are any."""
        if example.batch_size is not None:
            self._batch_sizes[problems.positions] = row_shapes(problems.tree).batch_size
        if obstacle(example) is None:
            self._add_mean_squares(runs, example, problems, family)
        with capacity.on_cpu():
            law = self._law(family, example) if example.is_quadratic else None
        if law is None:
            return None
        preconditioner = family.example.preconditioner()
        found: Any = (None if basis is None else basis.modes, None)
        if preconditioner is not None or basis is None:
            found = map_rows(lambda problem: modes_under(problem, preconditioner), problems.tree)
        modes, shapes = on_host(found, len(problems.positions))
        if modes is None:
            return None
        self._record_methods(family, law)
        self._record_modes(runs, (*modes, shapes))
        if family.example.repeats_after is None:
            return None
        candidates = _extremes(modes) if isinstance(law, Recurrence) else _present(modes)
        return self._record_rates(runs, candidates, law, modes.epsilon[0])

    def wait(self) -> None:
        """Wait until all predictions are recorded."""
        self._wait_for_rates()
        self._mean_squares.record()
        self._record_batch_sizes()

    def _wait_for_rates(self) -> None:
        while self._pending:
            list(self._pending.pop())

    def _record_batch_sizes(self) -> None:
        """Record them along the axes that change them, unless the name is taken."""
        sizes, grid = self._batch_sizes, self._grid
        if np.isnan(sizes).all() or "batch_size" in {
            *grid.names,
            *grid.axes,
            *self._options.reported,
        }:
            return
        cube = np.nan_to_num(sizes).reshape(grid.shape(self._problem_axes))
        axes = [axis for n, axis in enumerate(self._problem_axes) if np.ptp(cube, axis=n).any()]
        cells = grid.first_cells(self._problem_axes, np.arange(sizes.size))
        sizes = sizes if np.isnan(sizes).any() else sizes.astype(np.int32)
        self._put("batch_size", axes, cells, sizes)

    def _add_mean_squares(
        self, runs: Runs, example: Problem, problems: Table, family: Family
    ) -> None:
        method, key = family.example, (family, example.start.shape, example.start.dtype)
        if method.has_linear_rate and method.repeats_after == 1 and method.preconditioner() is None:
            if key not in self._recurrences:  # deriving one is slow, and each batch size needs it
                self._recurrences[key] = _recurrence(family, example.start)
            if (recurrence := self._recurrences[key]) is not None:
                self._mean_squares.add(runs, problems, recurrence)

    def _law(self, family: Family, example: Problem) -> Law | None:
        period = family.example.repeats_after
        if not family.example.has_linear_rate or not _shares_preconditioner(family):
            return None
        if period is not None:
            return (
                _recurrence(family, example.start) if period == 1 else _coefficients(family, period)
            )
        count = int(self._options.max_steps) + WINDOW
        fits = count * self._grid.count(self._method_axes) <= _MOST_STEPS_OF_METHODS
        fits &= count * self._grid.size <= _MOST_STEPS_OF_CELLS
        return _coefficients(family, count) if fits else None

    def _record_methods(self, family: Family, law: Law) -> None:
        cells = self._grid.first_cells(self._method_axes, family.positions)

        def put(name: str, values: np.ndarray, *inner: str) -> None:
            self._put(name, self._method_axes, cells, values, inner)

        if isinstance(law, Coefficients):
            put(PERIOD_VARIABLE, np.full(len(cells), family.example.repeats_after or np.inf, float))
            for name, values in zip(SCHEDULE_VARIABLES, law, strict=True):
                put(name, values.T, SCHEDULE_DIMENSION)
            return
        for name, values in zip(RECURRENCE_VARIABLES, law, strict=True):
            put(name, values)
        if family.example.recurrence() is None:
            put(DERIVED_VARIABLE, ~np.isnan(law.gain))

    def _record_modes(self, runs: Runs, variables: tuple[Any, ...]) -> None:
        rows = runs.problem_rows  # they are in order
        firsts = runs.select(np.searchsorted(rows, np.arange(rows[-1] + 1, dtype=rows.dtype)))
        for name, values in zip((*MODE_VARIABLES, SHAPES_VARIABLE), variables, strict=True):
            if values is not None:
                inner = ["unknown", "mode"][3 - values.ndim :]
                self._put(name, self._mode_axes, firsts.cells, values[firsts.problem_rows], inner)

    def _record_rates(
        self, runs: Runs, modes: "_Candidates", law: Law, eps: float
    ) -> np.ndarray | None:
        lengths = np.empty(runs.cells.size, np.float32) if self._sorts else None
        axes, budget = list(self._grid.axes), np.float32(self._options.max_steps)
        # A run of fixed length still halts once, where its steps fade into rounding.
        tol = float(self._options.tol or (1e-8 if eps < 1e-10 else 1e-3))

        # A TPU has no float64, and for fewer runs a GPU would take longer to compile.
        on_gpu = self._device.platform == "gpu" and runs.cells.size > _RUNS_AT_A_TIME_ON_A_GPU
        count = _RUNS_AT_A_TIME_ON_A_GPU if on_gpu else _RUNS_AT_A_TIME
        count = max(1, 2 * count // len(modes.eigenvalues))

        def predict_on_gpu(first: int) -> None:
            first = min(first, runs.cells.size - count)  # a shorter last part would compile again
            cells, *rows = runs.select(slice(first, first + count))
            with jax.enable_x64(True), jax.default_device(self._device), jax.debug_nans(False):
                rate = np.asarray(_compiled_rates(law, modes.eigenvalues, *rows))
            self._put("predicted_rate", axes, as_slice(cells), rate)

        def predict(first: int) -> None:
            part = slice(first, first + count)
            problem_rows, method_rows = (rows[part].astype(np.intp) for rows in runs[1:])
            factors = _factors(law, modes.eigenvalues, problem_rows, method_rows)
            rate = factors.max(axis=0)
            self._put("predicted_rate", axes, as_slice(runs.cells[part]), rate)
            if lengths is not None:
                share = modes.log_share.take(problem_rows, axis=1)
                np.minimum(_rough_length(factors, share, tol), budget, out=lengths[part])
                if self._options.fixed_length:  # those that diverge end first
                    lengths[part] += budget * (rate < 1)

        self._put("predicted_rate", axes, runs.cells[:0], np.empty(0))  # before threads share it
        parts = range(0, runs.cells.size, count)
        self._pending.append(capacity.in_background(predict_on_gpu if on_gpu else predict, parts))
        if self._sorts:
            self._wait_for_rates()
        return lengths


def _factors(law: Law, eigenvalues: Any, problem_rows: Any, method_rows: Any) -> Any:
    """The factors of each run's `_Candidates`, in NumPy or in JAX."""
    own = [column.take(method_rows, axis=-1)[..., None, :] for column in law]
    eigenvalues = eigenvalues.take(problem_rows, axis=1)
    if isinstance(law, Coefficients):
        return period_factors(Coefficients(*own), eigenvalues)
    return roots(Recurrence(*own), eigenvalues).larger


@jax.jit
def _compiled_rates(*tables_and_rows: Any) -> Any:
    return _factors(*tables_and_rows).max(axis=0)


class _Candidates(NamedTuple):
    """The modes that may be the slowest, as rows with an entry per problem."""

    eigenvalues: np.ndarray
    log_share: np.ndarray  # of the starting gradient


@np.errstate(all="ignore")
def _chosen(modes: Modes, places: np.ndarray) -> _Candidates:
    """`modes` has a row per problem, and `places` a column."""
    at = np.arange(len(modes.gradient)), places
    share = np.abs(modes.gradient[at]) / np.abs(modes.gradient).max(axis=1)
    eigenvalues = np.where(modes.gradient[at] != 0, modes.eigenvalues[at], np.nan)
    return _Candidates(eigenvalues.astype(float), np.log(share).astype(np.float32))


def _extremes(modes: Modes) -> _Candidates:
    """The least and the greatest mode present.

    The recurrences with a factor below any bound form a triangle in (s, p), and (s, p) is
    affine in λ. So under constant coefficients the slowest mode is always one of these two.
    """
    present = modes.gradient != 0
    least = np.where(present, modes.eigenvalues, np.inf).argmin(axis=1)
    greatest = np.where(present, modes.eigenvalues, -np.inf).argmax(axis=1)
    return _chosen(modes, np.stack([least, greatest]))


def _present(modes: Modes) -> _Candidates:
    """Under a period any mode may be the slowest. One that is present stands in for the absent."""
    present = (modes.gradient != 0).T
    return _chosen(modes, np.where(present, np.arange(len(present))[:, None], present.argmax(0)))


@np.errstate(all="ignore")
def _rough_length(factors: np.ndarray, share: np.ndarray, tol: float) -> np.ndarray:
    """A number of steps that is good for sorting, from the factors of each run's `_Candidates`."""
    decay = np.log(factors.astype(np.float32))
    shrinking = ((np.log(np.float32(tol)) - share) / np.minimum(decay, -1e-9)).max(axis=0)
    growing = ((np.log(np.float32(DIVERGENCE)) - share) / np.maximum(decay, 1e-9)).min(axis=0)
    return np.fmax(np.where(factors.max(axis=0) < 1, shrinking, growing), 0)


def longest_first(lengths: np.ndarray) -> np.ndarray:
    """An order that keeps like neighbours together, which is far quicker to sort and to store."""
    if len(lengths) > _RUNS_AT_A_TIME:
        longest = np.maximum.reduceat(lengths, np.arange(0, len(lengths), _NEIGHBOURS))
        if longest.sum() * _NEIGHBOURS < 1.2 * lengths.sum():
            order = (np.argsort(-longest)[:, None] * _NEIGHBOURS + np.arange(_NEIGHBOURS)).ravel()
            return order[order < len(lengths)] if len(order) > len(lengths) else order
    return np.argsort(-lengths)
