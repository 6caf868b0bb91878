"""`compare` on eight methods and ten problems, in a new process."""

import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
import optax

import jaxgd
from tests import mgh

HEADER = ("Task", "Whole call", "CPU time", "Final runs", "Converged", "Failed")
FUNCTIONS = ("rosenbrock", "beale", "bard", "wood", "trigonometric", "broyden_tridiagonal")
METHODS = {
    "gd": jaxgd.gd,
    "heavy ball": jaxgd.heavy_ball,
    "Nesterov": jaxgd.nesterov,
    "Adam": optax.adam,
    "RMSprop": optax.rmsprop,
    "backtracking": jaxgd.gd(jaxgd.backtracking()),
    "L-BFGS": jaxgd.lbfgs(),
    "optax's L-BFGS": optax.lbfgs(),
}


def problems() -> dict[str, Any]:
    """No two have the same code and shapes, so none shares a compilation with another."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 20)) * np.geomspace(1, 10, 20)
    y = X @ rng.normal(size=20) / 10 + rng.normal(size=200)
    return {name: jaxgd.objective(mgh.loss(name), mgh.PROBLEMS[name][1]) for name in FUNCTIONS} | {
        "diagonal quadratic": jaxgd.conditioned_quadratic(1e3),
        "dense quadratic": jaxgd.conditioned_quadratic(100, 50, seed=0),
        "least squares": jaxgd.least_squares(X, y),
        "logistic": jaxgd.logistic(X, y > 0, l2=0.01),
    }


def _row() -> tuple[str, ...]:
    jax.config.update("jax_enable_x64", True)
    given, began, cpu = problems(), time.perf_counter(), time.process_time()
    found = jaxgd.compare(given, METHODS, progress=False)
    seconds = time.perf_counter() - began, time.process_time() - cpu, float(found.seconds.sum())
    ended = (found.status == status for status in (jaxgd.Status.CONVERGED, jaxgd.Status.FAILED))
    task = f"{len(METHODS)} methods, 5 of them tuned, on {len(given)} problems"
    return task, *(f"{s:.1f} s" for s in seconds), *(str(int(runs.sum())) for runs in ended)


def rows() -> Iterator[tuple[str, ...]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield process.submit(_row).result()
