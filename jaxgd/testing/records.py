"""Theory for every run of a Dataset, from what the Dataset itself records."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

from jaxgd import checks
from jaxgd.methods.base import Recurrence
from jaxgd.methods.optax_bridge import as_method
from jaxgd.problems.base import Modes, require_problem
from jaxgd.problems.vector import VectorProblem
from jaxgd.solver.solution import Solution
from jaxgd.sweeps.dataset import (
    DERIVED_VARIABLE,
    MEASURED,
    MODE_VARIABLES,
    RECURRENCE_VARIABLES,
    SHAPES_VARIABLE,
)
from jaxgd.testing.expectation import Expectation, Facts, expect
from jaxgd.theory.linearization import Linearized, NoRate
from jaxgd.theory.spectra import modes_under

_NUMBERS_AT_A_TIME = 2**15


def per_cell(variable: xr.DataArray, cells: xr.DataArray) -> np.ndarray:
    """The variable's value in each cell."""
    return variable.variable.set_dims(dict(cells.sizes)).values.ravel()


def grid_names(argument: str, fn: Callable[..., Any], runs: xr.Dataset | xr.DataArray) -> list[str]:
    """The coordinates that a user's function asks for."""
    named = checks.parameters(fn)
    names = [name for name, required in named.items() if required or name in runs.coords]
    if missing := [name for name in names if name not in runs.coords]:
        raise ValueError(f"{argument} takes {missing[0]!r}, but the grid has {list(runs.coords)}")
    return names


class Record(NamedTuple):
    """Runs as a Dataset, with what only a `Solution` or the caller can add."""

    runs: xr.Dataset
    problem: Any
    method: Any = None
    refusal: str | None = None  # why the method has no rate


def as_record(runs: Any, problem: Any, method: Any) -> Record:
    if isinstance(runs, xr.Dataset):
        if missing := [name for name in ("steps", "grad_norm", "rate") if name not in runs]:
            raise ValueError(f"runs has no {missing[0]!r}: pass a result of jaxgd.sweep")
        return Record(runs, problem, method)
    if not isinstance(runs, Solution):
        raise TypeError(
            f"runs must come from jaxgd.sweep or jaxgd.solve, not {type(runs).__name__}"
        )
    if checks.is_traced(runs):
        raise TypeError("runs is traced: call assert_contraction outside jit and vmap")
    dims = [f"run_{axis}" for axis in range(np.ndim(runs.steps))]
    dataset = xr.Dataset({name: (dims, np.asarray(getattr(runs, name))) for name in MEASURED})
    own_problem, own_method = runs.origin or (None, None)
    problem, method = problem or own_problem, method or own_method
    if problem is None or method is None:
        return Record(dataset, problem)
    problem = require_problem(problem)
    if isinstance(problem, VectorProblem) and problem.x0.ndim > 1:
        raise ValueError("problem must be one problem, not a batch; use jaxgd.sweep for many")
    method = as_method(method)
    dataset[DERIVED_VARIABLE] = method.recurrence() is None
    try:
        recurrence = method.recurrence() or Linearized(method, problem.start).recurrence
    except NoRate as refusal:
        return Record(dataset, problem, refusal=str(refusal))
    for name, values in zip(RECURRENCE_VARIABLES, recurrence, strict=True):
        dataset[name] = (dims, np.broadcast_to(values, np.shape(runs.steps)))
    modes, shapes = modes_under(problem, method.preconditioner())
    if modes is not None:
        for name, values in zip(MODE_VARIABLES, modes, strict=True):
            dataset[name] = (["mode"] * np.ndim(values), np.asarray(values))
        if shapes is not None:
            dataset[SHAPES_VARIABLE] = (["unknown", "mode"], np.asarray(shapes))
    return Record(dataset, problem, method)


class _Lookup:
    """A variable's value in chosen cells, without a copy for every cell."""

    def __init__(self, variable: xr.DataArray, cells: xr.DataArray) -> None:
        inner = [dim for dim in ("unknown", "mode") if dim in variable.dims]
        variable = variable.transpose(..., *inner)
        outer = variable.isel(dict.fromkeys(inner, 0))
        self.rows = per_cell(outer.copy(data=np.arange(outer.size).reshape(outer.shape)), cells)
        self.table = variable.values.reshape(outer.size, *variable.shape[outer.ndim :]).astype(
            float
        )

    def __call__(self, chosen: Any) -> np.ndarray:
        return self.table[self.rows[chosen]]


def expectations(runs: xr.Dataset, cells: xr.DataArray) -> Expectation:
    """In float64, a few thousand modes at a time. Where there is no theory, all is infinite."""
    result = Expectation(*np.full((len(Expectation._fields), cells.size), np.inf))
    if MODE_VARIABLES.error not in runs:
        runs = runs.assign({MODE_VARIABLES.error: 0.0})
    names = [*MODE_VARIABLES, *RECURRENCE_VARIABLES, "steps", "rate_step"]
    if not all(name in runs for name in names):
        return result
    look = {name: _Lookup(runs[name], cells) for name in [*names, SHAPES_VARIABLE] if name in runs}
    known = np.isfinite(np.stack([look[name](...) for name in names[2:]])).all(axis=0)
    shaped = np.zeros_like(known)
    if SHAPES_VARIABLE in look:
        shaped = np.isfinite(look[SHAPES_VARIABLE].table[:, 0, 0])[look[SHAPES_VARIABLE].rows]

    def facts(chosen: np.ndarray) -> Facts:
        # Problems of fewer unknowns are padded with NaN.
        modes = Modes._make(np.nan_to_num(look[name](chosen)) for name in MODE_VARIABLES)
        recurrence = Recurrence._make(look[name](chosen) for name in RECURRENCE_VARIABLES)
        steps, rate_step = (look[name](chosen).astype(np.int64) for name in names[-2:])
        shapes = None
        if shaped[chosen[0]]:
            shapes = look[SHAPES_VARIABLE](chosen)
            shapes = np.where(np.isnan(shapes), np.eye(*shapes.shape[1:]), shapes)
        return Facts(
            modes._replace(coupled=modes.coupled > 0), recurrence, steps, rate_step, shapes
        )

    device = jax.devices("cpu")[0] if jax.default_backend() == "tpu" else None  # it lacks float64
    with jax.enable_x64(True), jax.default_device(device):
        for power, kind in ((1, known & ~shaped), (2, known & shaped)):
            group = np.flatnonzero(kind)
            fitting = max(1, _NUMBERS_AT_A_TIME // runs.sizes["mode"] ** power)
            size = min(fitting, 1 << (len(group) - 1).bit_length())
            for first in range(0, len(group), size):
                chosen = np.resize(group[first : first + size], size)
                for column, values in zip(result, expect(facts(chosen)), strict=True):
                    column[chosen] = values
    return result
