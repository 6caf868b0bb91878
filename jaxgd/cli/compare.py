"""`jaxgd compare`: time methods on one problem, and write a table and a figure."""

import argparse
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from rich.table import Table

import jaxgd
from jaxgd import checks, plot
from jaxgd.cli import problems
from jaxgd.cli.command import Outcome, free_paths
from jaxgd.cli.methods import COMPARED
from jaxgd.diagnosis import Diagnosis, wording
from jaxgd.diagnosis.forecasts import affordable_steps
from jaxgd.diagnosis.report import ruled_table
from jaxgd.plot.style import caption

_MOST_STEPS = 200_000  # by default, and the most that are recorded


class _Result(NamedTuple):
    method: str
    status: str
    steps: int
    gradient_evaluations: int
    function_evaluations: int
    value: float
    grad_norm: float
    seconds: float
    message: str


def _synthetic(options: argparse.Namespace) -> problems.NamedProblem:
    kappa = checks.at_least("--kappa", 1000 if options.kappa is None else options.kappa, 1)
    dim = problems.synthetic_dim(options)
    code = f"jaxgd.conditioned_quadratic({kappa:g}, {dim})"
    source = f"κ = {kappa:g} in {wording.counted(dim, 'unknown')}"
    return problems.NamedProblem(jaxgd.conditioned_quadratic(kappa, dim), source, code)


def _entrants(asked: list[str] | None, found: Diagnosis) -> dict[str, Any]:
    """The methods by name: by default, those with a guarantee on this problem."""
    mu = L = np.nan
    offers = {"nothing"}
    if found.forecasts:
        mu, L = found.forecasts[0].mu, found.forecasts[0].L
        offers |= {"curvature"} if found.accuracy == "estimate" else {"curvature", "quadratic"}
    names = asked or [name for name, entrant in COMPARED.items() if entrant.needs in offers]
    if not found.forecasts and (stuck := [n for n in names if COMPARED[n].needs not in offers]):
        raise ValueError(f"{stuck[0]} needs a minimiser, and none was found; see jaxgd diagnose")
    return {name: COMPARED[name].build(mu, L) for name in names}


def _result(run: xr.Dataset) -> _Result:
    fields: dict[str, Any] = {name: run[name].item() for name in _Result._fields}
    fields["status"] = jaxgd.Status(fields["status"]).name.lower()
    return _Result(**fields)


def _table(results: list[_Result]) -> Table:
    table = ruled_table("method", "status", "steps", "gradients", "loss", "‖g‖", "ms", left=2)
    for r in results:
        cells = (f"{r.steps:,}", f"{r.gradient_evaluations:,}", f"{r.value:#.8g}")
        table.add_row(r.method, r.status, *cells, f"{r.grad_norm:.1e}", f"{1e3 * r.seconds:,.1f}")
    return table


def run(options: argparse.Namespace) -> Outcome:
    tol = checks.at_least("--tol", options.tol, 0)
    named = problems.load(options) or _synthetic(options)
    max_steps = min(_MOST_STEPS, affordable_steps(named.problem))
    if options.max_steps is not None:
        max_steps = checks.whole_number("--max-steps", options.max_steps, 1)
    found = jaxgd.diagnose(named.problem, names=named.features)
    methods = _entrants(options.methods, found)
    (picture,) = free_paths(options.out, "compare", ".png")
    history = jaxgd.History("grad_norm", every=-(-max_steps // _MOST_STEPS))
    goal: dict[str, Any] = {"tol": tol, "max_steps": max_steps, "history": history}
    runs = jaxgd.compare({named.source: named.problem}, methods, **goal).isel(problem=0)
    results = [_result(runs.sel({"method": name})) for name in methods]
    results.sort(key=lambda r: (r.status != "converged", r.steps))

    title = f"{named.title()}, {wording.gradient_goal(tol, max_steps)}"
    figure = Figure(figsize=(8, 5.4), dpi=200, layout="constrained")
    if "history_grad_norm" in runs:  # it is not if every method raised
        plot.curves(runs, figure.subplots())
    caption(figure, title)
    figure.savefig(picture)
    obstacles = [finding.message for finding in found.findings if not finding.columns]
    obstacles += [f"{r.method}: {r.message}" for r in results if r.status == "failed"]
    record = named.record() | {
        "kappa": found.kappa,
        "tol": tol,
        "max_steps": max_steps,
        "results": [result._asdict() for result in results],
        "figure": str(picture),
    }
    return Outcome(
        [f"{title}\n", _table(results), "", *obstacles, f"Wrote {picture}"],
        record,
        None if results[0].status == "converged" else "No method converged",
    )
