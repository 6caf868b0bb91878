"""Time and memory of one call, in a process of its own so that nothing is cached or left over."""

import multiprocessing
import resource
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax

_SECONDS_OF_REPEATS = 1.5
_SECONDS_OF_ONE_REPEAT = 5


class Timing(NamedTuple):
    first: float  # seconds, compilation included
    warm: float  # seconds, the least of the repeats
    peak: float  # MiB, the size of the process
    answer: Any


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{int(seconds < 0.1)}f} ms"


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    answer = jax.block_until_ready(call())
    return time.perf_counter() - began, answer


def measure_here(prepare: Callable[[], Callable[[], Any]]) -> Timing:
    """In this process, whose earlier calls then count towards `peak`."""
    warnings.simplefilter("ignore", DeprecationWarning)
    jax.config.update("jax_enable_x64", True)
    jax.block_until_ready(jax.numpy.zeros(1) + 1)  # starts the back end for everyone alike
    call = prepare()
    first, answer = timed(call)
    repeats = [timed(call)[0] for _ in range(1 if first > _SECONDS_OF_ONE_REPEAT else 2)]
    while sum(repeats) < _SECONDS_OF_REPEATS:
        repeats.append(timed(call)[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    return Timing(first, min(repeats), peak / 2**20, answer)


def measure(prepare: Callable[[], Callable[[], Any]]) -> Timing:
    """`prepare`, which must be picklable, returns the call to time."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure_here, prepare).result()
