"""What the device can compute in a second, as measured."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from benchmarks.workloads import Sweep

_SIDE, _CHAIN, _PASSES = 4096, 256, 16


def _products(side: int) -> Callable[[], jax.Array]:
    matrix, product = jax.random.normal(jax.random.key(0), (side, side)), jax.jit(jnp.matmul)
    return lambda: product(matrix, matrix).sum()


def _multiply_adds() -> Callable[[], jax.Array]:
    x = jax.random.uniform(jax.random.key(0), (_SIDE, _SIDE))

    @jax.jit
    def chain(x: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, _CHAIN * _PASSES, lambda _, y: y * x + x, x, unroll=_CHAIN)

    return lambda: chain(x).sum()


@functools.cache
def _limit(entrywise: bool, measure: Callable) -> float:
    if entrywise:
        return 2 * _SIDE**2 * _CHAIN * _PASSES / measure(_multiply_adds).warm
    side = _SIDE // 2 if jax.default_backend() == "cpu" else 2 * _SIDE
    return 2 * side**3 / measure(functools.partial(_products, side)).warm


def share_of_limit(sweep: Sweep, steps_per_second: float, measure: Callable) -> str:
    """Counts the gradient and the update of the steps that runs need, in the eigenbasis."""
    per_step = sweep.dim * (4 if sweep.momentum is None else 6)
    operations = 4 * sweep.table[0].size if sweep.logistic else per_step
    # A GPU has faster units for matrix products alone; a CPU has one kind.
    limit = _limit(not sweep.logistic and jax.default_backend() != "cpu", measure)
    return f"{steps_per_second * operations / limit:.1%} of {limit / 1e9:,.0f} GFLOP/s"
