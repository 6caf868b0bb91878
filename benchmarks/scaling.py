"""Time and memory at ten times the work, along each way in which a sweep can grow."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxgd
from benchmarks import workloads
from benchmarks.contenders import with_jaxgd
from benchmarks.timing import measure, milliseconds

HEADER = ("Ten times the", "From", "Warm", "Growth", "First call", "Peak size of the process")
Call = Callable[[], Any]


def _fixed(problem: Any, runs: int, steps: int) -> Call:
    grid = {"step_size": np.geomspace(1e-5, 1e-3, runs)}

    def call() -> None:
        runs = jaxgd.sweep(problem, jaxgd.gd, grid, steps=steps, progress=False)
        assert (runs.status.values == jaxgd.Status.COMPLETED).all(), "a run ended early"

    return call


def _runs(times: int) -> Call:
    return with_jaxgd(workloads.kappa_map(100 * times, 2000, 64))


def _steps(times: int) -> Call:
    return _fixed(jaxgd.conditioned_quadratic(100), 4096, 5000 * times)


def _dimension(times: int) -> Call:
    return _fixed(jaxgd.conditioned_quadratic(100, dim=300 * times), 1024, 2000)


def _rows(times: int) -> Call:
    return _fixed(jaxgd.logistic(*workloads.logistic(3000 * times, 30, 1).table), 64, 200)


def _sum_over_leaves(leaves: list[Any]) -> Any:
    return sum(jnp.sum(jnp.cosh(leaf - 1)) for leaf in leaves)


def _leaves(times: int) -> Call:
    return _fixed(jaxgd.objective(_sum_over_leaves, list(np.zeros((5 * times, 8)))), 256, 500)


GROWTHS = {
    "runs": ("200,000 on a κ map, d = 64", _runs),
    "steps": ("5,000, with 4,096 runs", _steps),
    "dimension": ("300, with 1,024 runs", _dimension),
    "rows": ("3,000 × 30, logistic", _rows),
    "leaves": ("5 of 8 entries", _leaves),
}


def rows() -> Iterator[tuple[str, ...]]:
    for name, (start, prepare) in GROWTHS.items():
        small, large = (measure(partial(prepare, times)) for times in (1, 10))
        yield (
            name,
            start,
            f"{milliseconds(small.warm)} → {milliseconds(large.warm)}",
            f"{large.warm / small.warm:.1f}×",
            f"{small.first:.1f} → {large.first:.1f} s",
            f"{small.peak:,.0f} → {large.peak:,.0f} MiB",
        )
