"""One cell of a sweep, run again for all that the sweep did not keep."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from jaxgd.solver.solution import Solution
from jaxgd.solver.solve import solve
from jaxgd.sweeps.builders import make_builders
from jaxgd.sweeps.grid import Grid
from jaxgd.sweeps.sweep import METHOD, PROBLEM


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
