"""`jaxgd sweep`: sweep step sizes, verify the runs, and write a table, a figure and the data."""

import argparse
import dataclasses
import itertools
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr
from rich.console import Console

import jaxgd
from jaxgd import checks
from jaxgd.cli import problems
from jaxgd.solver.options import DEFAULT_MAX_STEPS
from jaxgd.sweeps.sweep import find_device

FAILED_CHECK = 1
_METHODS = {
    "gd": (jaxgd.gd, "Gradient descent"),
    "heavy_ball": (jaxgd.heavy_ball, "Heavy ball"),
    "nesterov": (jaxgd.nesterov, "Nesterov"),
}
_MOST_RUNS = 2**24
_EXAMPLES = """\
examples:
  jaxgd sweep
  jaxgd sweep --method heavy_ball --momentum 0.8 --kappa 10 1e3 32
  jaxgd sweep --matrix stiffness.mtx
  jaxgd sweep --data housing.csv --target price --features rooms age

exit status: 0 verified, 1 the runs disagree with theory, 2 bad input
"""


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "sweep",
        help="sweep step sizes and condition numbers",
        description="Sweep step sizes, check every run against theory, and draw the result.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=run)
    span: dict[str, Any] = {"nargs": 3, "type": float, "metavar": ("FROM", "TO", "COUNT")}
    add = parser.add_argument
    add("--method", type=lambda name: name.replace("-", "_"), choices=_METHODS, default="gd")
    add("--momentum", type=float, help="for heavy_ball and nesterov (default: 0.9)")
    add("--step-size", **span, help="evenly spaced (default: 1,024 up to 1.1 × the predicted edge)")
    add("--kappa", **span, help="condition numbers, geometrically spaced (default: 2 1e4 64)")
    add("--dim", type=int, help="unknowns in each quadratic (default: 32)")
    add(
        "--tol",
        type=float,
        default=1e-6,
        help="of the gradient norm, relative to its start (default: 1e-6)",
    )
    add(
        "--max-steps",
        type=float,
        metavar="N",
        help="default: 10,000, or more if your problem needs it",
    )
    add("--device", choices=["cpu", "gpu", "tpu"], help="default: JAX's")
    add("--dtype", choices=["float32", "float64"], help="default: float64, except on a TPU")
    add("--out", type=Path, default=Path("results"), metavar="FOLDER", help="default: results")
    problems.add_options(parser)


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
    dim = 32 if options.dim is None else checks.whole_number("--dim", options.dim, 1, 2**20)
    grid = {
        "kappa": _span("--kappa", options.kappa or [2, 1e4, 64], np.geomspace, 1),
        "step_size": _step_sizes(options, jaxgd.theory.max_stable_step(unit_method, 1)),
    }
    if grid["kappa"].size * grid["step_size"].size > _MOST_RUNS:
        raise ValueError(f"--kappa and --step-size make more than {_MOST_RUNS:,} runs")
    description = f"quadratics in {dim} unknowns"
    return _Setup(jaxgd.conditioned_quadratic, {**grid, "dim": dim}, DEFAULT_MAX_STEPS, description)


def _own(options: argparse.Namespace, unit_method: Any, named: problems.NamedProblem) -> _Setup:
    if options.kappa is not None or options.dim is not None:
        raise ValueError("--kappa and --dim do not apply to your own problem")
    basis: Any = named.problem.eigenbasis()
    eigenvalues, gradient = (np.asarray(column, float) for column in basis.modes[:2])
    if eigenvalues.min() < -8 * float(basis.modes.epsilon) * eigenvalues.max():
        raise ValueError(
            f"{named.description} has the eigenvalue {eigenvalues.min():.3g}, so no step size "
            "converges; it must be positive semidefinite"
        )
    if not gradient.any():
        raise ValueError(
            f"{named.description}: the gradient is zero at the start, so there is nothing to run"
        )
    edge = jaxgd.theory.max_stable_step(unit_method, eigenvalues.max())
    # Enough for a good part of the range to converge, within a few seconds of work.
    method = dataclasses.replace(unit_method, step_size=0.2 * edge)
    needed = float(jaxgd.theory.forecast_steps(method, eigenvalues, options.tol, gradient))
    budget = max(DEFAULT_MAX_STEPS, int(min(needed, 10**7 / max(len(gradient), 10))))
    return _Setup(
        named.problem, {"step_size": _step_sizes(options, edge)}, budget, named.description
    )


def _sweep(options: argparse.Namespace, device: Any) -> tuple[xr.Dataset, str]:
    constructor, title = _METHODS[options.method]
    fixed = {}
    if options.method != "gd":
        fixed["momentum"] = 0.9 if options.momentum is None else options.momentum
        if not 0 <= fixed["momentum"] < 1:
            raise ValueError(f"--momentum must be from 0 to below 1, not {options.momentum:g}")
        title += f" with β = {fixed['momentum']:g}"
    elif options.momentum is not None:
        raise ValueError("--momentum needs --method heavy_ball or nesterov")
    checks.at_least("--tol", options.tol, 0)
    unit_method, named = constructor(1.0, **fixed), problems.load(options)
    setup = _synthetic(options, unit_method) if named is None else _own(options, unit_method, named)
    max_steps = setup.max_steps if options.max_steps is None else options.max_steps
    max_steps = checks.whole_number("--max-steps", max_steps, 1)
    options.out.mkdir(parents=True, exist_ok=True)
    runs = jaxgd.sweep(
        setup.problem,
        constructor,
        setup.grid | fixed,
        tol=options.tol,
        max_steps=max_steps,
        device=device,
    )
    return runs, f"{title} on {setup.description}"


def _free_paths(folder: Path) -> tuple[Path, Path]:
    """Where to write. Earlier results are never overwritten."""
    for number in itertools.count(1):
        data = folder / ("sweep.nc" if number == 1 else f"sweep-{number}.nc")
        picture = data.with_suffix(".png")
        if not data.exists() and not picture.exists():
            break
    return picture, data


def run(options: argparse.Namespace) -> int:
    from jaxgd.cli.report import summary_figure, summary_table  # noqa: PLC0415 (slow for --help)

    device = find_device(options.device)
    dtype = options.dtype or ("float32" if device.platform == "tpu" else "float64")
    began = time.perf_counter()
    with jax.enable_x64(dtype == "float64"):
        runs, title = _sweep(options, device)
    seconds = time.perf_counter() - began

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    tol = np.format_float_scientific(options.tol, trim="-", exp_digits=1)
    limits = f"to ‖g‖ ≤ {tol}·‖g₀‖ within {runs.attrs['max_steps']:,} steps"
    statuses, counts = np.unique(runs["status"], return_counts=True)
    outcomes = (
        f"{n:,} {jaxgd.Status(s).name.lower()}" for s, n in zip(statuses, counts, strict=True)
    )
    console.print(f"{title},\n{limits}")
    where = f"{seconds:.1f} s ({device.platform}, {dtype})"
    console.print(f"{runs['status'].size:,} runs in {where}: {', '.join(outcomes)}\n")
    console.print(summary_table(runs), soft_wrap=False)

    picture, data = _free_paths(options.out)
    runs.to_netcdf(data, engine="scipy")
    summary_figure(runs, f"{title},\n{limits}").savefig(picture)
    console.print(f"\nWrote {picture} and {data}")
    try:
        console.print(f"Verified against the eigenvalues: {jaxgd.assert_contraction(runs)}")
    except AssertionError as failure:
        print(f"Verification failed: {failure}", file=sys.stderr)
        return FAILED_CHECK
    return 0
