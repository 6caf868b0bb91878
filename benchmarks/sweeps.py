"""Sweeps, beside optax, optimistix and jaxopt."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.contenders import BY_HAND, CONTENDERS, Answer, check_agreement
from benchmarks.timing import measure
from benchmarks.workloads import Sweep

HEADER = ("Sweep", "Library", "Warm", "First call", "Peak memory", "Warm ÷ jaxgd")


def prepare(contender: str, workload: Callable[[], Sweep]) -> Callable[[], Answer]:
    return CONTENDERS[contender](workload())


def rows(workloads: dict[str, Callable[[], Sweep]]) -> Iterator[tuple[str, ...]]:
    for title, workload in workloads.items():
        ours = measure(partial(prepare, "jaxgd", workload))
        for name in CONTENDERS:
            if name == BY_HAND and (workload().kappas is not None or workload().logistic):
                continue
            timing = ours if name == "jaxgd" else measure(partial(prepare, name, workload))
            check_agreement(ours.answer, timing.answer)
            yield (
                title if timing is ours else "",
                name,
                f"{timing.warm * 1e3:,.1f} ms",
                f"{timing.first:.2f} s",
                f"{timing.peak:,.0f} MiB",
                "" if timing is ours else f"{timing.warm / ours.warm:,.1f}×",
            )
