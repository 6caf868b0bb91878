"""The natural scale of each unknown, from products with the Hessian."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Linear = Callable[[Array], Array]
EarlyExit = Callable[[Array, Array], Array]
"""Given a vector and its product with the Hessian, whether to make no more products."""

BADLY_SCALED = 1e3
"""Curvatures that differ by more than this factor are put down to the units of the unknowns."""
# The first products of `equilibrate` each halve the error in the logarithm of a scale. The next
# ones are averaged. The last two estimate |H||x|, since one alone may cancel in some row.
_HALVINGS, _AVERAGED = 6, 4
_PRODUCTS = _HALVINGS + _AVERAGED + 2


class Scaling(NamedTuple):
    """The scale of each unknown, as flat vectors. Rescaling an unknown rescales its entries.

    Attributes:
        scales: about the square roots of the Hessian's diagonal; 0 where it has none.
        terms: about |H||x|, whose rounding is that of the gradient.
    """

    scales: Array
    terms: Array

    @property
    def divisors(self) -> Array:
        return jnp.where(self.scales > 0, self.scales, 1)

    def sizes(self, x: Array) -> Array:
        """The size of each entry, or of the others whose rounding reaches it."""
        return jnp.maximum(abs(x), self.terms / self.divisors / self.divisors)


def pseudorandom(like: Array, seed: Array | int) -> Array:
    """Numbers of either sign and of sizes from ½ to 1, in no pattern that a problem would share."""
    index = jnp.arange(1, like.size + 1, dtype=jnp.uint32)
    mixed = (index + jnp.asarray(seed, jnp.uint32) * jnp.uint32(40503)) * jnp.uint32(2654435761)
    share = ((mixed ^ (mixed >> 15)) * jnp.uint32(2246822519)).astype(like.dtype) / 2.0**32
    return jnp.where(share < 0.5, share - 1, share)


def _never(v: Array, product: Array) -> Array:
    return jnp.asarray(False)


def hessian_columns(
    hvp: Linear, x: Array, wanted: Array, gives_up: EarlyExit = _never
) -> tuple[Array, Array]:
    """The Hessian as a matrix, and whether it is finished. See `equilibrate`."""

    def add(last: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        matrix, column, _ = last
        own = jnp.arange(x.size, dtype=column.dtype) == column
        product = hvp(own.astype(x.dtype))
        matrix = jnp.where(own[:, None], product[None, :], matrix)
        return matrix, column + 1, ~gives_up(own.astype(x.dtype), product)

    first = jnp.zeros((x.size, x.size), x.dtype), jnp.int32(0), wanted
    matrix, _, finished = lax.while_loop(lambda last: last[2] & (last[1] < x.size), add, first)
    return matrix, finished


def scaling_of(hessian: Array, x: Array) -> Scaling:
    """The exact `Scaling`, from the Hessian as a matrix."""
    sizes = abs(hessian)
    diagonal = jnp.sum(sizes, axis=0, where=np.eye(x.size, dtype=bool))
    return Scaling(jnp.sqrt(diagonal), jnp.sum(sizes * abs(x)[:, None], axis=0))


class _State(NamedTuple):
    scales: Array
    terms: Array
    seen: Array  # the rows that are not zero
    products: Array
    going: Array


def equilibrate(
    hvp: Linear, x: Array, wanted: Array, gives_up: EarlyExit = _never
) -> tuple[Scaling, Array]:
    """The `Scaling` at x, and whether it is finished.

    A few unknowns take a product each. More take the stochastic equilibration of Bradley and
    Murray, which is exact for a diagonal Hessian.

    Args:
        hvp: on flat vectors.
        x: flat.
        wanted: if false, no product is made.
        gives_up: sees each vector with its product, and ends the work by returning true.
    """
    if x.size <= _PRODUCTS:
        hessian, finished = hessian_columns(hvp, x, wanted, gives_up)
        return scaling_of(hessian, x), finished

    def measure(last: _State) -> _State:
        signs, sizing = pseudorandom(x, last.products), last.products >= _HALVINGS + _AVERAGED
        probe = signs * jnp.where(sizing, x, 1 / last.scales)
        product = hvp(probe)
        weight = 1 / jnp.maximum(last.products - _HALVINGS + 2, 1).astype(x.dtype)
        excess = jnp.hypot(jnp.sqrt(1 - weight), jnp.sqrt(weight) * product / signs / last.scales)
        return _State(
            jnp.where(sizing | (excess == 0), last.scales, last.scales * jnp.sqrt(excess)),
            jnp.where(sizing, jnp.maximum(last.terms, abs(product)), last.terms),
            last.seen | (product != 0),
            last.products + 1,
            ~gives_up(probe, product),
        )

    zero = jnp.zeros_like(x)
    first = _State(zero + 1, zero, zero != 0, jnp.int32(0), wanted)
    last = lax.while_loop(lambda last: last.going & (last.products < _PRODUCTS), measure, first)
    return Scaling(jnp.where(last.seen, last.scales, 0), last.terms), last.going
