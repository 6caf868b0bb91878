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
import psutil

_SECONDS_OF_REPEATS = 1.5
_SECONDS_OF_ONE_REPEAT = 5


class Timing(NamedTuple):
    first: float  # seconds, compilation included
    warm: float  # seconds, the least of the repeats
    peak: float  # MiB above the process's size before the first call
    before: float  # MiB, that size
    answer: Any


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    answer = jax.block_until_ready(call())
    return time.perf_counter() - began, answer


def _measure(prepare: Callable[[], Callable[[], Any]]) -> Timing:
    warnings.simplefilter("ignore", DeprecationWarning)
    jax.config.update("jax_enable_x64", True)
    jax.block_until_ready(jax.numpy.zeros(1) + 1)  # starts the back end for everyone alike
    call = prepare()
    before = psutil.Process().memory_info().rss
    first, answer = _timed(call)
    repeats = [_timed(call)[0] for _ in range(1 if first > _SECONDS_OF_ONE_REPEAT else 2)]
    while sum(repeats) < _SECONDS_OF_REPEATS:
        repeats.append(_timed(call)[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    return Timing(first, min(repeats), (peak - before) / 2**20, before / 2**20, answer)


def measure(prepare: Callable[[], Callable[[], Any]]) -> Timing:
    """`prepare`, which must be picklable, returns the call to time."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, prepare).result()
