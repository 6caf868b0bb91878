"""The time to one accuracy: `solve` with its defaults, and each peer at its loosest tolerance."""

import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks.solver_workloads import WORKLOADS, Contender
from benchmarks.timing import measure

HEADER = ("Workload", "Library", "Error", "First call", "Warm", "First ÷ jaxgd", "Warm ÷ jaxgd")
ACCURACY = 1e-6
"""‖x − x*‖/‖x*‖, for the worst solve of a batch."""


def error(x: Any, answer: np.ndarray) -> float:
    return np.max(np.linalg.norm(x - answer, axis=-1) / np.linalg.norm(answer, axis=-1))


def loosest_tolerance(contender: Contender, answer: np.ndarray) -> float | None:
    """To half a decade; None if the contender never gets there."""
    tolerances = map(float, 10 ** -np.arange(2, 14.5, 0.5))
    return next((tol for tol in tolerances if error(contender(tol), answer) <= ACCURACY), None)


def _prepare(workload: str, library: str, tol: float) -> Callable[[], Any]:
    warnings.simplefilter("ignore")
    return partial(WORKLOADS[workload]().contenders[library], tol)


def rows() -> Iterator[tuple[str, ...]]:
    warnings.simplefilter("ignore")
    jax.config.update("jax_enable_x64", True)
    for name, build in WORKLOADS.items():
        if "logistic" in name and "JAXGD_DATA" not in os.environ:
            yield name, "skipped: JAXGD_DATA is not set", *[""] * 5
            continue
        (answer, contenders), ours = build(), None
        for library, contender in contenders.items():
            tol = loosest_tolerance(contender, answer)
            if tol is None:
                assert not library.startswith("jaxgd"), f"jaxgd misses the answer of {name}"
                yield name, library, "not reached", *[""] * 4
                continue
            timing = measure(partial(_prepare, name, library, tol))
            ours = ours or timing
            yield (
                name,
                library,
                f"{error(timing.answer, answer):.0e}",
                f"{timing.first:.2f} s",
                f"{timing.warm * 1e3:,.2f} ms",
                f"{timing.first / ours.first:.2f}×",
                f"{timing.warm / ours.warm:.2f}×",
            )
