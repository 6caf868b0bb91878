"""The host's cores. NumPy and compiled code both let go of Python's lock."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jaxgd.trees import T


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, "jaxgd")


def in_parallel(fn: Callable[[Any], T], items: Sequence[Any], workers: int = 0) -> list[T]:
    """`fn` of each item, on a thread per core unless `workers` says otherwise."""
    workers, x64 = workers or cores(), jax.enable_x64.value

    def call(item: Any) -> T:
        with jax.enable_x64(x64):  # threads do not inherit it
            return fn(item)

    return list((map if min(len(items), workers) < 2 else _pool(workers).map)(call, items))
