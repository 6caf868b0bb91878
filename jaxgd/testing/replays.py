"""Theory for runs whose eigenvalues are not on record: the problem and the method are needed."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import xarray as xr

from jaxgd.methods.base import Method, Recurrence
from jaxgd.methods.optax_bridge import as_method, is_method
from jaxgd.problems.base import Problem
from jaxgd.problems.training import Training
from jaxgd.sweeps.dataset import RECURRENCE_VARIABLES
from jaxgd.testing.records import Record, flat, grid_names
from jaxgd.theory.expectation import Expectation
from jaxgd.theory.linearization import Linearized, NoRate
from jaxgd.theory.replay import replay_method, replay_recurrence


def _built(name: str, source: Any, cells: xr.DataArray, chosen: Any) -> Iterator[tuple[Any, Any]]:
    """Each problem or method that `source` is or builds, with those `chosen` that ran with it."""
    if isinstance(source, Problem) or is_method(source):
        yield source, chosen
        return
    if not callable(source):
        raise TypeError(f"{name} must be what was given to jaxgd.sweep, not {source!r}")
    labels = {key: flat(cells[key], cells) for key in grid_names(name, source, cells)}
    groups: dict[tuple[Any, ...], list[int]] = {}
    for cell in chosen:
        groups.setdefault(tuple(v[cell].item() for v in labels.values()), []).append(cell)
    for values, group in groups.items():
        yield source(**dict(zip(labels, values, strict=True))), group


def _replay(problem: Problem, method: Method, law: Any, lengths: np.ndarray) -> Expectation:
    if np.isnan(law).any():
        return replay_method(problem, method, *lengths)
    law = Recurrence(*map(float, law))
    return replay_recurrence(problem, method.preconditioner(), law, *lengths)


def add_replays(theory: Expectation, derived: np.ndarray, record: Record) -> str | None:
    """Fill in the runs that `theory` lacks, and mark those `derived`. Says why if it left some."""
    runs, cells, refusal = record.runs, record.runs["steps"], record.refusal
    if record.problem is None or record.method is None or "rate_step" not in runs:
        return refusal
    lengths = np.stack([flat(runs[name], cells) for name in ("steps", "rate_step")], axis=1)
    lacking = np.flatnonzero(np.isfinite(lengths).all(axis=1) & (theory.rate == np.inf))
    laws = [flat(runs[name], cells) for name in RECURRENCE_VARIABLES if name in runs]
    for problem, group in _built("problem", record.problem, cells, lacking):
        if isinstance(problem, Training):
            refusal = "a loss that changes from step to step has no rate"
            continue
        for source, chosen in _built("method", record.method, cells, group):
            method = as_method(source)
            for cell in chosen:
                law: Any = [column[cell] for column in laws]
                if not law or np.isnan(law).any():
                    try:
                        law = method.recurrence() or Linearized(method, problem.start).recurrence
                    except NoRate as error:
                        refusal = str(error)
                        break
                found = _replay(problem, method, law, lengths[cell].astype(np.int32))
                for column, value in zip(theory, jax.device_get(found), strict=True):
                    column[cell] = value
                derived[cell] = method.recurrence() is None
    return refusal
