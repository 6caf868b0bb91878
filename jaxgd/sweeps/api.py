"""`sweep`, which runs every combination of a grid as `solve` would, and `solve_cell`."""

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray as xr

from jaxgd import checks
from jaxgd.methods.optax_bridge import as_method, is_method
from jaxgd.problems.base import Problem
from jaxgd.solver.options import DEFAULT_MAX_STEPS, HistoryLike, Metrics, Options, parse_options
from jaxgd.solver.solution import Solution
from jaxgd.solver.solve import solve
from jaxgd.sweeps.budgets import Budgets
from jaxgd.sweeps.builders import Role, make_builders
from jaxgd.sweeps.checkpoint import Checkpoint
from jaxgd.sweeps.dataset import BUDGET_VARIABLE, Results, environment, saved_name, stopping_rules
from jaxgd.sweeps.grid import Grid
from jaxgd.sweeps.groups import Pairing
from jaxgd.sweeps.hosts import find_host
from jaxgd.sweeps.identity import json_digest, settings
from jaxgd.sweeps.progress import progress_bar
from jaxgd.sweeps.pruning import Halving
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


def _budget_role(name: str) -> Role:
    return Role(name, lambda _: False, partial(checks.whole_number, name, least=0), claims=False)


def sweep(
    problem: Any,
    method: Any,
    grid: Mapping[str, Any],
    *,
    tol: Scalar | None = None,
    atol: Scalar | None = None,
    max_steps: int | Callable[..., int] | None = None,
    steps: int | Callable[..., int] | None = None,
    metrics: Metrics = None,
    until: Mapping[str, Scalar] | None = None,
    history: HistoryLike = None,
    prune: Halving | None = None,
    keep_params: bool = False,
    rotate: bool = True,
    device: Any = None,
    kernel: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Run a method on a problem for every combination of settings in a grid.

    The options from `tol` to `history` are those of `solve`. `steps` or `max_steps` may also be a
    function of the grid entries that it names, which gives each cell a budget of its own.

    Args:
        problem: a problem, or a function that builds one from the grid entries it names.
        method: likewise, a method or an optax transformation, or a function that builds one.
        grid: a 1-D entry is an axis, a scalar a fixed setting, and a dict an axis of labelled
            objects. Floats and `seed` are traced; everything else is concrete. `DataArray`s on
            one dimension are one axis, on which their values are paired.
        prune: stop the worst runs early, as `halving` says.
        keep_params: also return each run's last point, as `x`, and a model's `state`.
        rotate: run a quadratic in its eigenbasis when the method cannot tell the difference.
        device: "cpu", "gpu" or "tpu" for all such devices, on all hosts; by default those of
            JAX's default kind. A `jax.Device` or a list of them keeps the sweep to those.
        kernel: on a GPU, take the steps of small problems in one kernel. If false, or where the
            kernel cannot, XLA's loop takes them. The result's attribute `loop` says which did.
        checkpoint: a folder in which runs are saved as they go. The same call resumes, and one
            with a larger budget or more values on an axis goes on from them.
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
    if prune is not None and not isinstance(prune, Halving):
        raise TypeError(
            f'prune must be made by jaxgd.halving, as in halving("value"), not {prune!r}'
        )
    cells, host = Grid(grid), find_host(device)
    limit, budget = ("max_steps", max_steps) if steps is None else ("steps", steps)

    def options_for(length: int) -> Options:
        return parse_options(
            tol=tol,
            atol=atol,
            max_steps=length if steps is None else max_steps,
            steps=None if steps is None else length,
            metrics=metrics,
            until=until,
            history=history,
            keep_params=keep_params,
        )

    with contextlib.ExitStack() as stack:
        # A sweep places and compiles its own work, and NaN marks what it has not measured.
        if not jax.sharding.get_abstract_mesh().empty:
            stack.enter_context(jax.set_mesh(None))
        stack.enter_context(jax.default_device(host.devices[0]))
        for setting in (jax.disable_jit, jax.debug_nans, jax.debug_infs):
            stack.enter_context(setting(False))
        budget = DEFAULT_MAX_STEPS if budget is None else budget
        sources = {PROBLEM: problem, METHOD: method, _budget_role(limit): budget}
        problems, methods, lengths = make_builders(sources, cells)
        budgets = Budgets.built_by(lengths)
        options = options_for(budgets.largest)
        if prune is not None:
            prune.check(cells, options)
        results, made_by = Results(cells, options), environment(host.devices[0])
        report = stack.enter_context(progress_bar(cells.size, progress))
        saved = None
        if checkpoint is not None or host.size > 1:
            described = settings(cells, options, bool(jax.enable_x64.value))
            host.agree(
                described | {"budget": json_digest(budgets.steps.tolist()), "prune": repr(prune)}
            )
        if checkpoint is not None:
            saved = Checkpoint(checkpoint, cells, described, made_by, locks=host.rank == 0)
            stack.enter_context(saved.opened())
        # A user's metric needs x in its own basis.
        rotate, sampled = rotate and not options.own_metrics, not (saved and saved.judges_all_data)
        pairing = Pairing(problems, methods, options, rotate, sampled)
        sweeper = Sweeper(pairing, budgets, kernel, host, saved, results, report)
        sweeper.admit_earlier(options_for)
        sweeper.fill_results(prune)
    names = dict.fromkeys(type(family.example).__name__ for family in pairing.families)
    attrs = {"method": ", ".join(names), "rotate": int(rotate)}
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
    cell = cell.rename(
        {saved_name(n): n for n in grid if "/" in n and saved_name(n) in cell.coords}
    )
    places = {
        axis: _place(cell, {name: cells.entries[name].labels for name in cells.along(axis)})
        for axis in cells.axes
    }
    for name, value in cells.plain.items():
        if name in cell.coords:
            _place(cell, {name: np.array([value])})
    # An entry that neither builder names may have set the budget.
    builders = make_builders({PROBLEM: problem, METHOD: method}, cells, BUDGET_VARIABLE not in cell)
    if not options.keys() & {"steps", "max_steps", "tol", "atol", "until"}:
        options |= _stopping_rules(cell)
    return solve(*(builder.at(places) for builder in builders), **options)


def _place(cell: xr.Dataset, entries: Mapping[str, np.ndarray]) -> int:
    """Where the cell is on the axis of these entries."""
    for name in entries:
        if name not in cell.coords or cell[name].size != 1:
            axis = cell[name].dims[0] if name in cell.coords else name
            raise ValueError(
                f"cell must have one value of {name!r}: choose with cell.sel({axis}=...)"
            )
    matches = np.all([labels == cell[name].item() for name, labels in entries.items()], axis=0)
    if not matches.any():
        has = ", ".join(f"{name} = {cell[name].item()!r}" for name in entries)
        raise ValueError(f"cell has {has}, which is not in the grid")
    return int(matches.argmax())


def _stopping_rules(cell: xr.Dataset) -> dict[str, Any]:
    attrs = dict(cell.attrs)
    limit = "fixed_steps" if "fixed_steps" in attrs else "max_steps"
    if limit not in attrs:
        raise ValueError("cell has lost its attributes: say how the run stops, as you told sweep")
    budget = int(cell[BUDGET_VARIABLE].item()) if BUDGET_VARIABLE in cell else attrs[limit]
    if limit == "fixed_steps":
        return {"steps": budget}
    rules = {name: attrs[name] for name in ("tol", "atol") if name in attrs}
    return rules | {"max_steps": budget, "until": json.loads(attrs.get("until", "{}"))}
