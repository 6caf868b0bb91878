"""`sweep`, which runs every combination of a grid as `solve` would, and `solve_cell`."""

import contextlib
import json
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import xarray as xr

from jaxgd.methods.optax_bridge import as_method, is_method
from jaxgd.problems.base import Problem
from jaxgd.solver.options import HistoryLike, Metrics, parse_options
from jaxgd.solver.solution import Solution
from jaxgd.solver.solve import solve
from jaxgd.sweeps.builders import Role, make_builders
from jaxgd.sweeps.checkpoint import Checkpoint, settings
from jaxgd.sweeps.dataset import Results, environment, stopping_rules
from jaxgd.sweeps.grid import Grid
from jaxgd.sweeps.hosts import find_host
from jaxgd.sweeps.progress import progress_bar
from jaxgd.sweeps.sweeper import Sweeper
from jaxgd.trees import Scalar


def _as_problem(problem: Any) -> Problem:
    if not isinstance(problem, Problem):
        raise TypeError(
            "problem must be a jaxgd problem or a function that builds one, but it gave "
            f"{problem!r}; to minimise a plain function, pass jaxgd.objective(fn, x0)"
        )
    return problem


PROBLEM = Role("problem", lambda source: isinstance(source, Problem), _as_problem)
METHOD = Role("method", is_method, as_method)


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
    kernel: bool = True,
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
        keep_params: also return each run's last point, as `x`, and a model's `state`.
        rotate: run a quadratic in its eigenbasis when the method cannot tell the difference.
        device: "cpu", "gpu" or "tpu" for all such devices, on all hosts; by default those of
            JAX's default kind. A `jax.Device` or a list of them keeps the sweep to those.
        kernel: on a GPU, take the steps of small problems in one kernel. If false, or where the
            kernel cannot, XLA's loop takes them. The result's attribute `loop` says which did.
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
        keep_params=keep_params,
    )
    cells, host = Grid(grid), find_host(device)
    results, made_by = Results(cells, options), environment(host.devices[0])
    rotate = rotate and not options.own_metrics  # a user's metric needs x in its own basis
    with contextlib.ExitStack() as stack:
        # A sweep places and compiles its own work, and NaN marks what it has not measured.
        if not jax.sharding.get_abstract_mesh().empty:
            stack.enter_context(jax.set_mesh(None))
        stack.enter_context(jax.default_device(host.devices[0]))
        for setting in (jax.disable_jit, jax.debug_nans, jax.debug_infs):
            stack.enter_context(setting(False))
        report = stack.enter_context(progress_bar(cells.size, progress))
        problems, methods = make_builders({PROBLEM: problem, METHOD: method}, cells)
        saved = None
        if checkpoint is not None or host.size > 1:
            host.agree(described := settings(cells, options, bool(jax.enable_x64.value)))
        if checkpoint is not None:
            saved = Checkpoint(checkpoint, described, made_by, locks=host.rank == 0)
            stack.enter_context(saved.opened())
        sweeper = Sweeper(problems, methods, options, rotate, kernel, host, saved, results, report)
        attrs = {"method": ", ".join(sweeper.fill_results()), "rotate": int(rotate)}
    loop = ", ".join(sorted(sweeper.loops))
    places = {"devices": len(host.devices), "hosts": host.size, "loop": loop}
    return results.dataset(attrs | stopping_rules(options) | made_by | places)


def solve_cell(
    problem: Any, method: Any, grid: Mapping[str, Any], cell: xr.Dataset, **options: Any
) -> Solution:
    """Run one cell of a sweep again, to get its parameters and its model's state.

    Args:
        problem: as given to `sweep`.
        method: likewise.
        grid: likewise.
        cell: one cell of the result, such as `best(runs, "loss").sel(seed=0)`.
        options: for `solve`. The run stops as the sweep's did, unless they say how.

    >>> import jaxgd
    >>> sweep = jaxgd.quadratic([1, 2], [4, 8]), jaxgd.gd, {"step_size": [0.25, 0.5]}
    >>> runs = jaxgd.sweep(*sweep, steps=1)
    >>> print(jaxgd.solve_cell(*sweep, runs.sel(step_size=0.5)).x)
    [2. 4.]
    """
    cells = Grid(grid)
    places = {name: _place(cell, name, axis.labels) for name, axis in cells.axes.items()}
    for name, value in cells.plain.items():
        if name in cell.coords:
            _place(cell, name, np.array([value]))
    builders = make_builders({PROBLEM: problem, METHOD: method}, cells)
    if not options.keys() & {"steps", "max_steps", "tol", "atol", "until"}:
        options |= _stopping_rules(cell.attrs)
    return solve(*(builder.at(places) for builder in builders), **options)


def _place(cell: xr.Dataset, name: str, labels: np.ndarray) -> int:
    if name not in cell.coords or cell[name].size != 1:
        raise ValueError(f"cell must have one value of {name!r}: choose with cell.sel({name}=...)")
    places = np.flatnonzero(labels == cell[name].item())
    if not places.size:
        raise ValueError(f"cell has {name} = {cell[name].item()!r}, which is not in the grid")
    return int(places[0])


def _stopping_rules(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    if "fixed_steps" in attrs:
        return {"steps": attrs["fixed_steps"]}
    if "max_steps" not in attrs:
        raise ValueError("cell has lost its attributes: say how the run stops, as you told sweep")
    rules = {name: attrs[name] for name in ("max_steps", "tol", "atol") if name in attrs}
    return rules | {"until": json.loads(attrs.get("until", "{}"))}
