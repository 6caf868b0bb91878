"""What a Dataset or a `Solution` records, as flat arrays with an entry for each run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

from jaxgd import checks
from jaxgd.methods.base import Method, Recurrence
from jaxgd.methods.optax_bridge import as_method
from jaxgd.problems.base import Modes, require_problem
from jaxgd.problems.vector import VectorProblem
from jaxgd.solver.solution import Solution
from jaxgd.sweeps.dataset import (
    BUDGET_VARIABLE,
    DERIVED_VARIABLE,
    MEASURED,
    MODE_VARIABLES,
    RECURRENCE_VARIABLES,
    SHAPES_VARIABLE,
)
from jaxgd.sweeps.predictions import PERIOD_VARIABLE, SCHEDULE_DIMENSION, SCHEDULE_VARIABLES
from jaxgd.testing.comparisons import Runs
from jaxgd.theory.linearization import Linearized, NoRate
from jaxgd.theory.measurement import WINDOW
from jaxgd.theory.periods import Coefficients, first_steps
from jaxgd.theory.roots import namespace
from jaxgd.theory.spectra import modes_under

_RULES = ("tol", "atol", "max_steps", "fixed_steps")
_INNER = ("unknown", "mode", SCHEDULE_DIMENSION)
_LONGEST_WALK = 2**14  # steps of a schedule, beyond which a compiled replay is quicker


class Quadratics(NamedTuple):
    """The problems of some runs, as tables with a row for each problem.

    Attributes:
        shapes: under a preconditioner, the directions of the modes as columns.
        rows: each run's.
    """

    modes: Modes
    shapes: Any
    rows: Any


class Schedules(NamedTuple):
    """The schedules of some runs, as tables with an entry for each method along the last axis.

    Attributes:
        periods: infinite for one that never repeats, and NaN for a method without a schedule.
        rows: each run's.
    """

    coefficients: Coefficients
    periods: Any
    rows: Any


class Record(NamedTuple):
    """Runs, with what only a `Solution` or the caller can add.

    Attributes:
        cells: their shape and their coordinates.
        derived: for each run, whether its recurrence comes from the method's own step.
        refusal: why the method has no rate.
    """

    cells: xr.DataArray
    runs: Runs
    problem: Any
    method: Any = None
    recurrence: Recurrence | None = None
    quadratics: Quadratics | None = None
    schedules: Schedules | None = None
    derived: Any = False
    refusal: str | None = None


def per_cell(variable: xr.DataArray | xr.Variable, cells: xr.DataArray) -> np.ndarray:
    """The variable's value in each cell."""
    variable = variable.variable if isinstance(variable, xr.DataArray) else variable
    return variable.set_dims(dict(cells.sizes)).values.ravel()


def column_of(runs: xr.Dataset, cells: xr.DataArray, name: str) -> Any:
    """A result or an option of a sweep, for each cell or as one number for all. NaN is unknown.

    Sweeps that were joined along one of their options have it as a coordinate.
    """
    if name in runs.data_vars or (name in runs.coords and runs[name].dtype.kind in "fi"):
        found = per_cell(runs[name], cells)
    else:
        found = np.asarray(runs.attrs.get(name, np.nan), float)
    if name in ("max_steps", "fixed_steps") and BUDGET_VARIABLE in runs:  # `found` is the largest
        own = per_cell(runs[BUDGET_VARIABLE], cells)
        return np.where(np.isnan(found + own), found, own)
    return found


def cell_name(cells: xr.DataArray, place: Any) -> str:
    """The coordinates of the cell at this place among them all."""

    def shown(label: Any) -> str:
        return f"{label:.6g}" if isinstance(label, float) else repr(label)

    coords = cells[np.unravel_index(place, cells.shape)].coords
    return ", ".join(f"{n}={shown(label.item())}" for n, label in coords.items()) or f"run {place}"


def grid_names(
    argument: str, fn: Callable[..., Any], cells: xr.DataArray, skip: int = 0
) -> list[str]:
    """The coordinates that a user's function asks for, after its first `skip` arguments."""
    named = dict(list(checks.parameters(fn).items())[skip:])
    names = [name for name, required in named.items() if required or name in cells.coords]
    if missing := [name for name in names if name not in cells.coords]:
        raise ValueError(f"{argument} takes {missing[0]!r}, but the grid has {list(cells.coords)}")
    return names


def as_record(runs: Any, problem: Any, method: Any) -> Record:
    if isinstance(runs, xr.Dataset):
        return _from_dataset(runs, problem, method)
    if isinstance(runs, Solution):
        return _from_solution(runs, problem, method)
    raise TypeError(f"runs must come from jaxgd.sweep or jaxgd.solve, not {type(runs).__name__}")


def _from_dataset(runs: xr.Dataset, problem: Any, method: Any) -> Record:
    if missing := [name for name in ("steps", "grad_norm", "rate") if name not in runs]:
        raise ValueError(f"runs has no {missing[0]!r}: pass a result of jaxgd.sweep")
    cells = runs["steps"]
    column = partial(column_of, runs, cells)
    columns = {name: column(name) for name in (*MEASURED, "predicted_rate", *_RULES)}
    by_default = "max_steps" in runs.attrs and not {"tol", "atol", "until"} & set(runs.attrs)
    columns |= {
        "by_default": np.float64(by_default),
        "has_until": np.float64("until" in runs.attrs),
    }
    record = Record(cells, Runs(**columns), problem, method)
    if not {*MODE_VARIABLES[:-1], "rate_step"} <= set(runs):
        return record
    if {*RECURRENCE_VARIABLES} <= set(runs):
        record = record._replace(recurrence=Recurrence._make(map(column, RECURRENCE_VARIABLES)))
    if {*SCHEDULE_VARIABLES, PERIOD_VARIABLE} <= set(runs):
        tables, rows = _tables(runs, cells, (*SCHEDULE_VARIABLES, PERIOD_VARIABLE))
        coefficients = Coefficients(*(tables[name].T for name in SCHEDULE_VARIABLES))
        record = record._replace(schedules=Schedules(coefficients, tables[PERIOD_VARIABLE], rows))
    tables, rows = _tables(runs, cells, (*MODE_VARIABLES, SHAPES_VARIABLE))
    # The first release did not record the modes' error.
    tables.setdefault(MODE_VARIABLES.error, np.zeros(len(tables[MODE_VARIABLES.epsilon])))
    modes = Modes._make(tables[name] for name in MODE_VARIABLES)
    return record._replace(
        quadratics=Quadratics(modes, tables.get(SHAPES_VARIABLE), rows),
        derived=column(DERIVED_VARIABLE) == 1,
    )


def _tables(
    runs: xr.Dataset, cells: xr.DataArray, names: Sequence[str]
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Those of these variables that there are, as tables with the same rows; and each run's row."""
    names = [name for name in names if name in runs]
    outer = {d: n for d, n in cells.sizes.items() if any(d in runs[name].dims for name in names)}
    count = int(np.prod(list(outer.values())))

    def table(name: str) -> np.ndarray:
        inner = {dim: runs.sizes[dim] for dim in _INNER if dim in runs[name].dims}
        return runs[name].variable.set_dims(outer | inner).values.reshape(count, *inner.values())

    rows = xr.Variable(list(outer), np.arange(count, dtype=np.int32).reshape(list(outer.values())))
    return {name: table(name) for name in names}, per_cell(rows, cells)


def steps_to_know(method: Method, *counts: Any) -> int | None:
    """How many steps of a schedule speak for runs that got this far; None if that is traced."""
    if method.repeats_after is not None:
        return method.repeats_after
    return None if checks.is_traced(counts) else int(np.nanmax(counts, initial=0)) + WINDOW


def _own_schedule(method: Method, solution: Solution) -> Schedules | None:
    furthest: Any = solution.steps
    if checks.is_traced(furthest) and solution.options is not None:
        furthest = solution.options.max_steps
    count, period = steps_to_know(method, furthest), method.repeats_after or np.inf
    if count is None or (period == np.inf and count > _LONGEST_WALK):
        return None
    # A power of two, so that runs of any length share a few compilations.
    coefficients = first_steps(method, count if period < np.inf else 1 << count.bit_length())
    if coefficients is None:
        return None
    size = np.size(solution.steps)
    coefficients = Coefficients(*(column.reshape(len(column), -1) for column in coefficients))
    methods = coefficients.gain.shape[1]  # more than one if it came out of `vmap`
    return Schedules(coefficients, np.full(methods, float(period)), np.arange(size) % methods)


def _from_solution(solution: Solution, problem: Any, method: Any) -> Record:
    shape = np.shape(solution.steps)
    cells = xr.DataArray(np.zeros(shape), dims=[f"run_{axis}" for axis in range(len(shape))])

    def column(values: Any) -> Any:
        return namespace(values).broadcast_to(values, shape).ravel()

    rules: dict[str, Any] = dict.fromkeys(
        (*_RULES, "by_default", "has_until", "predicted_rate"), np.nan
    )
    if (options := solution.options) is not None:
        rules["fixed_steps" if options.fixed_length else "max_steps"] = options.max_steps
        rules |= {"by_default": float(options.tests_error), "has_until": float(bool(options.until))}
        rules |= {} if options.tol is None else {"tol": options.tol, "atol": options.atol}
    columns = {name: getattr(solution, name) for name in MEASURED} | rules
    own_problem, own_method = solution.origin or (None, None)
    problem, method = problem or own_problem, method or own_method
    record = Record(cells, Runs(**{name: column(v) for name, v in columns.items()}), problem)
    if problem is None or method is None:
        return record
    problem, method = require_problem(problem), as_method(method)
    if isinstance(problem, VectorProblem) and problem.x0.ndim > 1:
        raise ValueError("problem must be one problem, not a batch; use jaxgd.sweep for many")
    record = record._replace(method=method)
    if method.repeats_after != 1:
        record = record._replace(schedules=_own_schedule(method, solution))
    else:
        try:
            recurrence = method.recurrence() or Linearized(method, problem.start).recurrence
        except NoRate as refusal:
            return record._replace(method=None, refusal=str(refusal))
        recurrence = Recurrence._make(map(column, recurrence))
        record = record._replace(recurrence=recurrence, derived=method.recurrence() is None)
    modes, shapes = modes_under(problem, method.preconditioner())
    if modes is None:
        return record
    modes, shapes = jax.tree.map(lambda a: namespace(a).asarray(a)[None], (modes, shapes))
    return record._replace(quadratics=Quadratics(modes, shapes, np.zeros(cells.size, np.int32)))
