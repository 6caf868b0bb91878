"""Loops that take several steps at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxgd.trees import T


def while_going(step: Callable[[Any], Any], carry: Any, stride: int) -> Any:
    """Repeat until no run is going, which `carry[0]` tells. Asking costs a GPU a round trip."""
    strides = step if stride == 1 else partial(repeat, step, times=stride, unroll=1)
    return lax.while_loop(lambda carry: jnp.any(carry[0]), strides, carry)


def repeat(step: Callable[[T], T], carry: T, times: Any, unroll: int) -> T:
    """`times` is a multiple of `unroll`."""

    def unrolled(_: Array, carry: T) -> T:
        return lax.scan(lambda carry, _: (step(carry), None), carry, length=unroll, unroll=True)[0]

    if isinstance(times, int) and times == 0:
        return carry
    return lax.fori_loop(0, times // unroll, unrolled, carry)
