"""Sweeps, beside optax, optimistix and jaxopt."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial

import jax

from benchmarks.contenders import BY_HAND, CONTENDERS, Answer, check_agreement
from benchmarks.limits import share_of_limit
from benchmarks.timing import measure, milliseconds
from benchmarks.workloads import Sweep

PEERS = [name for name in ("optax", "optimistix", "jaxopt") if importlib.util.find_spec(name)]
HEADER = ("Sweep", "jaxgd", *PEERS, "Reduced by hand", "Lead", "First call", "Share of the limit")


def prepare(contender: str, workload: Callable[[], Sweep]) -> Callable[[], Answer]:
    sweep = workload()
    jax.config.update("jax_enable_x64", not sweep.float32)
    return CONTENDERS[contender](sweep)


def rows(
    workloads: dict[str, Callable[[], Sweep]], measure: Callable = measure, only: str = ""
) -> Iterator[tuple[str, ...]]:
    for title, workload in workloads.items():
        if only not in title:
            continue
        sweep = workload()
        names = ["jaxgd", *PEERS, *[BY_HAND] * (sweep.kappas is None and not sweep.logistic)]
        ours, *others = (measure(partial(prepare, name, workload)) for name in names)
        for other in others:
            check_agreement(ours.answer, other.answer)
        peers, by_hand = others[: len(PEERS)], others[len(PEERS) :]
        speed = ours.answer.steps.sum(dtype=float) / ours.warm
        yield (
            title,
            *(milliseconds(timing.warm) for timing in (ours, *peers)),
            "".join(milliseconds(timing.warm) for timing in by_hand),
            f"{min(other.warm for other in others) / ours.warm:.3g}×",
            f"{ours.first:.1f} / {min(other.first for other in others):.1f} s",
            "" if sweep.float32 else share_of_limit(sweep, speed, measure),
        )
