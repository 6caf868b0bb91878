"""Large sweeps beside the peers, and as a share of what the device can compute."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp

from benchmarks.contenders import check_agreement
from benchmarks.sweeps import prepare
from benchmarks.timing import measure
from benchmarks.workloads import LARGE, Sweep

PEERS = [name for name in ("optax", "optimistix", "jaxopt") if importlib.util.find_spec(name)]
HEADER = ("Sweep", "jaxgd", *PEERS, "Lead", "First call, jaxgd / optax", "Share of the limit")

_SIDE, _CHAIN, _PASSES = 4096, 256, 16


def _products() -> Callable[[], jax.Array]:
    matrix = jax.random.normal(jax.random.key(0), (2 * _SIDE, 2 * _SIDE))
    return partial(jax.jit(jnp.matmul), matrix, matrix)


def _multiply_adds() -> Callable[[], jax.Array]:
    x = jax.random.uniform(jax.random.key(0), (_SIDE, _SIDE))

    def chain(x: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, _CHAIN * _PASSES, lambda _, y: y * x + x, x, unroll=_CHAIN)

    return partial(jax.jit(chain), x)


def _summed(make: Callable[[], Callable[[], jax.Array]]) -> Callable[[], jax.Array]:
    call = make()
    return lambda: call().sum()


def _operations(sweep: Sweep) -> int:
    """Of one step's update and gradient, a dense quadratic being in its eigenbasis."""
    if sweep.logistic:
        return 4 * sweep.table[0].size
    return sweep.dim * (4 if sweep.momentum is None else 6)


def rows() -> Iterator[tuple[str, ...]]:
    products = 2 * (2 * _SIDE) ** 3 / measure(partial(_summed, _products)).warm
    entrywise = 2 * _SIDE**2 * _CHAIN * _PASSES / measure(partial(_summed, _multiply_adds)).warm
    for title, workload in LARGE.items():
        ours = measure(partial(prepare, "jaxgd", workload))
        peers = [measure(partial(prepare, name, workload)) for name in PEERS]
        for peer in peers:
            check_agreement(ours.answer, peer.answer)
        sweep = workload()
        limit = products if sweep.logistic else entrywise
        achieved = float(ours.answer.steps.sum()) * _operations(sweep) / ours.warm
        yield (
            title,
            *(f"{timing.warm * 1e3:,.1f} ms" for timing in (ours, *peers)),
            f"{min(peer.warm for peer in peers) / ours.warm:,.1f}×",
            f"{ours.first:.1f} / {peers[0].first:.1f} s",
            f"{achieved / limit:.1%} of {limit / 1e12:.1f} TFLOP/s",
        )
