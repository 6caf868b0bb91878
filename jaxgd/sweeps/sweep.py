"""Every combination of a grid, each run as `solve` would run it."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import xarray as xr

from jaxgd.methods.optax_bridge import as_method, is_method
from jaxgd.problems.base import Problem
from jaxgd.solver.options import HistoryLike, Metrics, parse_options
from jaxgd.sweeps.batches import Sweeper
from jaxgd.sweeps.builders import Role, make_builders
from jaxgd.sweeps.grid import Grid
from jaxgd.sweeps.hosts import find_host
from jaxgd.sweeps.ledger import Ledger
from jaxgd.sweeps.memory import check_results
from jaxgd.sweeps.progress import progress_bar
from jaxgd.trees import Scalar


def _as_problem(problem: Any) -> Problem:
    if not isinstance(problem, Problem):
        raise TypeError(
            "problem must be a jaxgd problem or a function that builds one, but it gave "
            f"{problem!r}; to minimise a plain function, pass jaxgd.objective(fn, x0)"
        )
    return problem


_PROBLEM = Role("problem", lambda source: isinstance(source, Problem), _as_problem)
_SOLVED_PROBLEM = _PROBLEM._replace(check=lambda problem: _as_problem(problem).with_minimiser())
_METHOD = Role("method", is_method, as_method)


def find_device(device: Any) -> Any:
    return find_host(device).devices[0]


def sweep(
    problem: Any,
    method: Any,
    grid: Mapping[str, Any],
    *,
    tol: Scalar | None = None,
    atol: Scalar | None = None,
    max_steps: int | None = None,
    steps: int | None = None,
    metrics: Metrics = None,
    until: Mapping[str, Scalar] | None = None,
    history: HistoryLike = None,
    keep_params: bool = False,
    rotate: bool = True,
    device: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Run a method on a problem for every combination of settings in a grid.

    The options from `tol` to `history` are those of `solve`.

    Args:
        problem: a problem, or a function that builds one from the grid entries it names.
        method: likewise, a method or an optax transformation, or a function that builds one.
        grid: a 1-D entry is an axis, a scalar a fixed setting, and a dict an axis of labelled
            objects. Floats and `seed` are traced; everything else is concrete.
        keep_params: also return each run's last point, as `x`.
        rotate: run a quadratic in its eigenbasis when the method cannot tell the difference.
        device: "cpu", "gpu" or "tpu" for all such devices, on all hosts; by default those of
            JAX's default kind. A `jax.Device` or a list of them keeps the sweep to those.
        checkpoint: a folder in which runs are saved as they finish. The same call resumes.
        progress: show a bar when a sweep takes long, on a terminal or in a notebook.

    Returns:
        `steps`, `status`, `value`, `grad_norm`, `rate` and, where theory applies,
        `predicted_rate` and all that `assert_contraction` needs.

    Raises:
        MemoryError: before it runs, with the size it would need, if it cannot fit.

    >>> import jaxgd
    >>> grid = {"kappa": [2.0, 10.0], "step_size": [0.5, 1.5, 2.5], "dim": 2}
    >>> runs = jaxgd.sweep(jaxgd.conditioned_quadratic, jaxgd.gd, grid, tol=1e-3)
    >>> runs.steps.values.tolist()
    [[22, 10, 35], [90, 29, 35]]
    """
    options = parse_options(
        tol=tol,
        atol=atol,
        max_steps=max_steps,
        steps=steps,
        metrics=metrics,
        until=until,
        history=history,
    )
    cells, host = Grid(grid), find_host(device)
    check_results(cells.size)
    problem_role = _SOLVED_PROBLEM if options.uses("distance") else _PROBLEM
    with jax.default_device(host.devices[0]), progress_bar(cells.size, progress) as report:
        problems, methods = make_builders({problem_role: problem, _METHOD: method}, cells)
        ledger = Ledger(cells, options, keep_params, host, checkpoint, report)
        return Sweeper(problems, methods, ledger, rotate).run()
