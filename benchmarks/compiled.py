"""`solve` under `jit` and `vmap`, beside each peer's L-BFGS, at the same accuracy in x."""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks import workloads
from benchmarks.solver_workloads import JAX_LBFGS, logistic_loss, shifted_rosenbrock
from benchmarks.solvers import Result, race, set_up
from jaxgd import objective, solve

HEADER = ("Workload", "jaxgd", "jaxopt", "optimistix", "Peer ÷ jaxgd", "First call, jaxgd / peer")


def _jaxgd(fn: Any, x0: Any, tol: Any, *args: Any) -> Any:
    return solve(objective(fn, x0, args), atol=tol).x


_SOLVERS = {"jaxgd": _jaxgd} | {name: run for name, run in JAX_LBFGS.items() if name != "optax"}


def _rosenbrock(dim: int, count: int | None = None) -> tuple[Any, ...]:
    shifts = np.zeros(()) if count is None else np.linspace(-0.5, 1, count)
    return shifted_rosenbrock, np.zeros(dim), (shifts,), np.add.outer(shifts, np.ones(dim))


def _logistic(rows: int, dim: int) -> tuple[Any, ...]:
    X, y = workloads.logistic(rows, dim, 1).table
    w = np.zeros(dim)
    for _ in range(30):  # Newton's method gives the answer
        slopes = 1 / (1 + np.exp(y * (X @ w)))
        hessian = X.T * (slopes * (1 - slopes)) @ X + np.eye(dim)
        w -= np.linalg.solve(hessian, w - (y * slopes) @ X)
    return logistic_loss, np.zeros(dim), (X, y), w


WORKLOADS: dict[str, Callable[[], tuple[Any, ...]]] = {
    "one solve, Rosenbrock in 2": partial(_rosenbrock, 2),
    "one solve, Rosenbrock in 100": partial(_rosenbrock, 100),
    "one solve, logistic 2,000 × 50": partial(_logistic, 2000, 50),
    "1,000 solves, Rosenbrock in 3": partial(_rosenbrock, 3, 1000),
    "1,000 solves, Rosenbrock in 20": partial(_rosenbrock, 20, 1000),
}


def _race(title: str, library: str) -> Result | None:
    fn, x0, args, answer = WORKLOADS[title]()
    run, (x0, args) = partial(_SOLVERS[library], fn), jax.device_put((x0, args))
    compiled = jax.jit(jax.vmap(run, (None, None, 0)) if answer.ndim > 1 else run)
    return race(lambda tol: compiled(x0, tol, *args), answer)


def rows(only: str = "") -> Iterator[tuple[str, ...]]:
    for title in filter(lambda title: only in title, WORKLOADS):
        results = {}
        for library in _SOLVERS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_up) as process:
                results[library] = process.submit(_race, title, library).result()
        ours = results.pop("jaxgd")
        assert ours is not None, f"jaxgd misses the answer of {title}"
        reached = {name: result for name, result in results.items() if result is not None}
        best = {
            peer: min((r.warm for name, r in reached.items() if peer in name), default=np.nan)
            for peer in ("jaxopt", "optimistix")
        }
        fastest = min(reached.values(), key=lambda result: result.warm)
        yield (
            title,
            *(f"{seconds * 1e3:,.3f} ms" for seconds in (ours.warm, *best.values())),
            f"{fastest.warm / ours.warm:.2f}×",
            f"{ours.first:.2f} / {fastest.first:.2f} s",
        )
