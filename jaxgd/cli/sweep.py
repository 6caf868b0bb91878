"""`jaxgd sweep`: sweep step sizes, verify the runs, and write a table, a figure and the data."""

import argparse
import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from rich.table import Table

import jaxgd
from jaxgd import checks, plot
from jaxgd.cli import problems
from jaxgd.cli.command import Outcome, free_paths
from jaxgd.cli.methods import SWEPT
from jaxgd.diagnosis.report import ruled_table
from jaxgd.diagnosis.wording import gradient_goal, number, ratio
from jaxgd.plot.style import caption
from jaxgd.problems.base import MAX_EIGENBASIS_DIM
from jaxgd.solver.options import DEFAULT_MAX_STEPS
from jaxgd.tuning.landmarks import curvature_range, landmarks

_ROWS = 6


def _rate(value: float) -> str:
    """A rate, with enough decimals to show its distance from 1."""
    if not value < 1:
        return "–"
    decimals = 2 - int(np.floor(np.log10(1 - value)))
    return f"{value:.{max(4, decimals)}f}" if decimals < 8 else f"1-{number(1 - value)}"


def summary_rows(runs: xr.Dataset) -> list[dict[str, float]]:
    """The landmarks for each κ."""
    marks = landmarks(runs)
    mu, L = curvature_range(runs)
    columns = {"kappa": L / mu, **marks.data_vars}
    rows = zip(*(np.ravel(column).tolist() for column in columns.values()), strict=True)
    return [dict(zip(map(str, columns), row, strict=True)) for row in rows]


def summary_table(rows: list[dict[str, float]]) -> Table:
    columns = {"best_step": number, "best_rate": _rate, "edge": number}
    kinds = {"": "found", "predicted_": "predicted"}
    headings = (f"{name.replace('_', ' ')}\n{kind}" for name in columns for kind in kinds.values())
    table = ruled_table("κ", *headings)
    for index in np.unique(np.linspace(0, len(rows) - 1, _ROWS).round().astype(int)):
        row = rows[index]
        cells = (show(row[prefix + name]) for name, show in columns.items() for prefix in kinds)
        table.add_row(ratio(row["kappa"]), *cells)
    return table


def summary_figure(runs: xr.Dataset, title: str) -> Figure:
    figure = Figure(figsize=(10, 4.6), dpi=200, layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[1.15, 1], gridspec_kw={"wspace": 0.06})
    runs = runs.squeeze("kappa") if runs.sizes.get("kappa") == 1 else runs
    plot.phase_diagram(runs, left)
    plot.rates(runs, right)
    caption(figure, title)
    return figure


_MOST_RUNS = 2**24


class _Setup(NamedTuple):
    problem: Any
    grid: dict[str, Any]
    max_steps: int
    description: str


def _span(flag: str, given: list[float], spacing: Any, least: float) -> np.ndarray:
    first, last = (checks.at_least(flag, end, least) for end in given[:2])
    count = checks.whole_number(f"{flag} COUNT", given[2], 1, _MOST_RUNS)
    if first > last or (first == last) != (count == 1):
        raise ValueError(f"{flag}: FROM must be below TO, or equal to it with a COUNT of 1")
    return spacing(first, last, count)


def _step_sizes(options: argparse.Namespace, edge: float) -> np.ndarray:
    if options.step_size is not None:
        return _span("--step-size", options.step_size, np.linspace, 0)
    return np.linspace(0.005, 1.1, 1024) * edge


def _synthetic(options: argparse.Namespace, unit_method: Any) -> _Setup:
    dim = problems.synthetic_dim(options)
    grid = {
        "kappa": _span("--kappa", options.kappa or [2, 1e4, 64], np.geomspace, 1),
        "step_size": _step_sizes(options, jaxgd.theory.max_stable_step(unit_method, 1)),
    }
    if grid["kappa"].size * grid["step_size"].size > _MOST_RUNS:
        raise ValueError(f"--kappa and --step-size make more than {_MOST_RUNS:,} runs")
    description = f"quadratics in {dim} unknowns"
    return _Setup(jaxgd.conditioned_quadratic, {**grid, "dim": dim}, DEFAULT_MAX_STEPS, description)


def _own(options: argparse.Namespace, unit_method: Any, named: problems.NamedProblem) -> _Setup:
    basis = named.problem.eigenbasis()
    if basis is None:
        raise ValueError(
            f"{named.source} is too large to find every eigenvalue; the limit is "
            f"{MAX_EIGENBASIS_DIM:,} unknowns. jaxgd.sweep in Python runs it, unverified"
        )
    eigenvalues, gradient = (np.asarray(column, float) for column in basis.modes[:2])
    if eigenvalues.min() < -8 * float(basis.modes.epsilon) * eigenvalues.max():
        raise ValueError(
            f"{named.source} has the eigenvalue {eigenvalues.min():.3g}, so no step size "
            "converges; it must be positive semidefinite"
        )
    if not gradient.any():
        raise ValueError(
            f"{named.source}: the gradient is zero at the start, so there is nothing to run"
        )
    edge = jaxgd.theory.max_stable_step(unit_method, eigenvalues.max())
    # Enough for a good part of the range to converge, within a few seconds of work.
    method = dataclasses.replace(unit_method, step_size=0.2 * edge)
    needed = float(jaxgd.theory.forecast_steps(method, eigenvalues, options.tol, gradient))
    budget = max(DEFAULT_MAX_STEPS, int(min(needed, 10**7 / max(len(gradient), 10))))
    return _Setup(named.problem, {"step_size": _step_sizes(options, edge)}, budget, named.title())


def _method(options: argparse.Namespace) -> tuple[Any, dict[str, float], str]:
    """The method's constructor, its fixed settings and its title."""
    constructor, title = getattr(jaxgd, options.method), SWEPT[options.method]
    fixed = {}
    if options.method != "gd":
        fixed["momentum"] = 0.9 if options.momentum is None else options.momentum
        if not 0 <= fixed["momentum"] < 1:
            raise ValueError(f"--momentum must be from 0 to below 1, not {options.momentum:g}")
        title += f" with β = {fixed['momentum']:g}"
    elif options.momentum is not None:
        raise ValueError("--momentum needs --method heavy_ball or nesterov")
    return constructor, fixed, title


def _verified(runs: xr.Dataset) -> tuple[bool, str]:
    try:
        return True, f"Verified against the eigenvalues: {jaxgd.assert_contraction(runs)}"
    except AssertionError as failure:
        return False, f"Verification failed: {failure}"


def run(options: argparse.Namespace) -> Outcome:
    constructor, fixed, method = _method(options)
    tol = checks.at_least("--tol", options.tol, 0)
    unit_method, named = constructor(1.0, **fixed), problems.load(options)
    setup = _synthetic(options, unit_method) if named is None else _own(options, unit_method, named)
    max_steps = setup.max_steps if options.max_steps is None else options.max_steps
    max_steps = checks.whole_number("--max-steps", max_steps, 1)
    picture, data = free_paths(options.out, "sweep", ".png", ".nc")
    began = time.perf_counter()
    runs = jaxgd.sweep(
        setup.problem,
        constructor,
        setup.grid | fixed,
        tol=tol,
        max_steps=max_steps,
        device=options.device,
    )
    seconds = time.perf_counter() - began

    title = f"{method} on {setup.description}, {gradient_goal(tol, max_steps)}"
    runs.to_netcdf(data)
    with ThreadPoolExecutor(1) as background:  # the check is XLA's work, and the figure Python's
        verifying = background.submit(_verified, runs)
        summary_figure(runs, title).savefig(picture, pil_kwargs={"compress_level": 2})
        rows, (verified, verdict) = summary_rows(runs), verifying.result()
    statuses, counts = np.unique(runs["status"], return_counts=True)
    outcomes = {jaxgd.Status(s).name.lower(): int(n) for s, n in zip(statuses, counts, strict=True)}
    tally = (
        f"{counts.sum():,} runs in {seconds:.1f} s ({options.device}, {options.dtype}): "
        + ", ".join(f"{count:,} {name}" for name, count in outcomes.items())
    )
    record = ({"source": setup.description} if named is None else named.record()) | {
        "method": options.method,
        **fixed,
        "tol": tol,
        "max_steps": max_steps,
        "seconds": seconds,
        "statuses": outcomes,
        "landmarks": rows,
        "verified": verified,
        "figure": str(picture),
        "dataset": str(data),
    }
    report: list[Any] = [title, f"{tally}\n", summary_table(rows), f"\nWrote {picture} and {data}"]
    return Outcome(report + [verdict] * verified, record, None if verified else verdict)
