"""The time to one accuracy: `solve` with its defaults, and each peer at its loosest tolerance."""

import multiprocessing
import os
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.solver_workloads import WORKLOADS, Contender

HEADER = (
    "Workload",
    "jaxgd's defaults",
    "jaxgd with `atol`",
    "Fastest peer",
    "Peer ÷ jaxgd, defaults / `atol`",
    "First call, jaxgd / quickest JAX peer",
)
ACCURACY = 1e-6
"""‖x − x*‖/‖x*‖, for the worst solve of a batch."""
_TOLERANCES = (10 ** -np.arange(2, 14.5, 0.5)).tolist()
_SECONDS_OF_REPEATS = 0.2
_JAX_PEERS = "optax", "jaxopt", "optimistix"


class Result(NamedTuple):
    error: float
    first: float  # seconds, compilation included
    warm: float  # seconds, the least of the repeats


def error(x: Any, answer: np.ndarray) -> float:
    return np.max(np.linalg.norm(x - answer, axis=-1) / np.linalg.norm(answer, axis=-1))


def race(contender: Contender, answer: np.ndarray) -> Result | None:
    """At the loosest tolerance that will do, to half a decade; None if there is none."""

    def run(tol: float) -> tuple[float, float]:
        began = time.perf_counter()
        x = jax.block_until_ready(contender(tol))
        return time.perf_counter() - began, error(np.asarray(x), answer)

    # The search compiles, so what a first call costs extra is taken before it.
    extra = run(_TOLERANCES[0])[0]
    extra -= run(_TOLERANCES[0])[0]
    for tol in _TOLERANCES:
        seconds, missed = run(tol)
        if missed <= ACCURACY:
            repeats = [seconds, run(tol)[0]]
            while sum(repeats) < _SECONDS_OF_REPEATS:
                repeats.append(run(tol)[0])
            return Result(missed, max(extra, 0) + min(repeats), min(repeats))
    return None


def set_up() -> None:
    warnings.simplefilter("ignore")
    jax.config.update("jax_enable_x64", True)
    jax.block_until_ready(jax.numpy.zeros(1) + 1)  # starts the back end for everyone alike


def _race(workload: str, library: str, answer: np.ndarray) -> Result | None:
    return race(WORKLOADS[workload]().contenders[library], answer)


def rows(only: str = "") -> Iterator[tuple[str, ...]]:
    set_up()
    # Each contender gets a new process, forked from one that has only done the imports.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    for name, build in WORKLOADS.items():
        if only not in name:
            continue
        if "logistic" in name and "JAXGD_DATA" not in os.environ:
            yield name, "skipped: JAXGD_DATA is not set", *[""] * 4
            continue
        workload, results = build(), {}
        answer = workload.answer()
        for library in workload.contenders:
            with ProcessPoolExecutor(1, context, set_up) as process:
                if result := process.submit(_race, name, library, answer).result():
                    results[library] = result
        ours = results.pop("jaxgd"), results.pop("jaxgd, atol")
        fastest = min(results, key=lambda library: results[library].warm)
        compiled = [r.first for library, r in results.items() if library.startswith(_JAX_PEERS)]
        yield (
            name,
            *(f"{result.warm * 1e3:,.2f} ms" for result in ours),
            f"{results[fastest].warm * 1e3:,.2f} ms, {fastest}",
            " / ".join(f"{results[fastest].warm / result.warm:.2f}×" for result in ours),
            f"{ours[0].first:.1f} / {min(compiled):.1f} s",
        )
