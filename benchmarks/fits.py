"""NIST's nonlinear fits from both starts, beside the Levenberg–Marquardt of optimistix.

It takes every set that JAXGD_DATA holds. optimistix gets, for each fit, the loosest tolerance
that reaches the digits asked for. Times are those of the fits that both libraries get right.
"""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optimistix

from benchmarks.timing import timed
from jaxgd import Status, nonlinear_least_squares, solve
from tests import nist

HEADER = (
    "Fits",
    "Right, jaxgd / optimistix",
    "Warm, jaxgd / optimistix",
    "Peer ÷ jaxgd: mean, worst",
    "First call, jaxgd / optimistix",
)
DIGITS = {"float64": 6, "float32": 3}
_SECONDS_OF_REPEATS = 0.05


def _ours(residual: Any, start: Any, data: Any, tol: Any) -> Any:
    solution = solve(nonlinear_least_squares(residual, start, data))
    return solution.x, solution.status


def _theirs(residual: Any, start: Any, data: Any, tol: Any) -> Any:
    solver = optimistix.LevenbergMarquardt(tol, tol * 1e-6)
    found = optimistix.least_squares(residual, solver, start, data, max_steps=10_000, throw=False)
    return found.value, Status.CONVERGED.value  # its own verdict is not held against it


def _warm(call: Callable[[], Any]) -> float:
    repeats, began = [], time.perf_counter()
    while len(repeats) < 3 or time.perf_counter() - began < _SECONDS_OF_REPEATS:
        repeats.append(timed(call)[0])
    return min(repeats)


def _time(fit: Any, start: Any, data: Any, certified: Any, tolerances: Any) -> tuple[float, float]:
    """The first and the warm time; the second is NaN if the fit is not right."""
    first, precision = None, start.dtype.name
    for tol in jax.device_put(list(np.array(tolerances, precision))):
        seconds, (x, status) = timed(partial(fit, start, data, tol))
        first = first or seconds
        if nist.digits(x, certified) >= DIGITS[precision] and status == Status.CONVERGED:
            return first, _warm(partial(fit, start, data, tol))
    return first, np.nan


def _race(folder: Path, name: str, precision: str, compiled: bool) -> list[Any]:
    """For each start and library, the first and the warm time."""
    residual, data, starts, certified = nist.nonlinear(folder, name)
    data, starts = jax.tree.map(lambda a: jax.device_put(a.astype(precision)), (data, starts))
    ours, theirs = partial(_ours, residual), partial(_theirs, lambda b, data: residual(b, *data))
    ours, theirs = (jax.jit(ours), jax.jit(theirs)) if compiled else (ours, eqx.filter_jit(theirs))
    tolerances = 10.0 ** -np.arange(2, 15 if precision == "float64" else 8)
    return [
        [
            _time(ours, start, data, certified, [0]),
            _time(theirs, start, data, certified, tolerances),
        ]
        for start in starts
    ]


def rows(only: str = "") -> Iterator[tuple[str, ...]]:
    folder = Path(os.environ["JAXGD_DATA"])
    names = [name for name in nist.MODELS if (folder / "nist" / f"{name}.dat").exists()]
    for precision in DIGITS:
        for compiled in (False, True):
            title = f"{2 * len(names)} in {precision}" + ", under `jit`" * compiled
            if only not in title:
                continue
            with jax.enable_x64(precision == "float64"):
                times = np.array([_race(folder, name, precision, compiled) for name in names])
            jax.clear_caches()
            first, warm = np.median(times[:, 0, :, 0], axis=0), times[..., 1].reshape(-1, 2)
            both = warm[np.isfinite(warm).all(axis=1)]
            ratios, typical = both[:, 1] / both[:, 0], 1e3 * np.median(both, axis=0)
            yield (
                title,
                "{} / {}".format(*np.isfinite(warm).sum(axis=0)),
                "{:.2f} / {:.2f} ms".format(*typical),
                f"{np.exp(np.log(ratios).mean()):.2f}×, {ratios.min():.2f}×",
                "{:.2f} / {:.2f} s".format(*first),
            )
