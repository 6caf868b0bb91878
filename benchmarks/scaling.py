"""Time and memory at ten times the runs."""

from collections.abc import Iterator
from functools import partial

from benchmarks.sweeps import prepare
from benchmarks.timing import measure
from benchmarks.workloads import kappa_map

HEADER = ("κ map, d = 64, GD", "Warm", "Size of the process at its peak")


def rows() -> Iterator[tuple[str, ...]]:
    for kappas in (100, 1000):
        timing = measure(partial(prepare, "jaxgd", partial(kappa_map, kappas, 2000, 64)))
        size = timing.before + timing.peak
        yield f"{kappas * 2000:,} runs", f"{timing.warm:.2f} s", f"{size:,.0f} MiB"
