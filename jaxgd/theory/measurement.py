"""The contraction factor of a few consecutive steps, from the steps alone.

A ratio of norms will not do: with complex roots it swings by tens of percent. Instead a
two-term recurrence r² − s·r + p is fitted, using inner products only, so that the result does
not depend on the basis.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd.theory.rates import larger_root

WINDOW = 5
"""How many steps a measurement takes."""

_row_sums = partial(jnp.sum, axis=-1)


class Fit(NamedTuple):
    """Three estimates of a rate, from the plainest to the most refined, and their evidence."""

    estimates: list[Array]
    lengths: list[Array]  # of the steps
    unit: Array  # a squared length, in which the rest is given
    energy: Array
    q: list[Array]
    spread: Any

    def best(self, noise: Array, leeway: Array | float = 1, eps: Any = None) -> Array:
        """Which estimate to believe, if each step is uncertain by `noise` in norm.

        `eps` is the precision of the sums, to judge as a run in another dtype would.
        """
        q, eps = self.q, jnp.finfo(self.energy.dtype).eps if eps is None else eps
        blur = noise * jnp.sqrt(self.energy / self.unit) + eps * self.energy
        geometric = abs(q[2] * q[0] - q[1] ** 2) <= 0.2 * leeway * q[1] ** 2
        two_term = (abs(q[0]) > 8 * blur) & geometric
        one_term = sum(map(abs, q)) < 1e-3 * leeway * self.spread + 8 * blur
        return jnp.where(one_term & (self.spread > 1000 * blur), 2, two_term.astype(int))


def fit_rate(d: Array, total: Callable[[Array], Array] = _row_sums) -> Fit:
    """Fit `WINDOW` rows x₊ − x. `total` sums each row."""
    return fit_products(inner_products(d, total))


def inner_products(d: Array, total: Callable[[Array], Array]) -> tuple[Array, Array, Array]:
    """Of each step with itself, with the next, and with the one after that."""
    return total(d * d), total(d[:-1] * d[1:]), total(d[:-2] * d[2:])


def fit_products(products: tuple[Array, Array, Array]) -> Fit:
    """`fit_rate` from the `inner_products`. Any further axes that they have are runs."""
    unit = products[0][0] + products[0][-1]
    scale = 1 / unit
    same, next_door, two_apart = ([scale * product for product in row] for row in products)
    # Inner products of the early, the middle and the late three steps, each taken as one vector.
    ee, mm, ll = sum(same[:-2]), sum(same[1:-1]), sum(same[2:])
    em, ml, el = sum(next_door[:-1]), sum(next_door[1:]), sum(two_apart)

    # Of each mode, Q = ‖d₊‖² − d·d₊₊ is multiplied by p at every step, whatever its phase;
    # then d₊₊ + p·d = s·d₊ gives s.
    q = [square - product for square, product in zip(same[1:], two_apart, strict=False)]
    p = q[1] / q[0]
    s = jnp.sqrt(jnp.maximum(ll + 2 * p * el + p**2 * ee, 0) / mm)

    # Q vanishes when every mode is a single geometric sequence. Two Lanczos steps then tell
    # the slowest from its neighbours.
    mean = em / ee
    spread = mm - mean * em
    other = (ml - mean * (mm + el) + mean**2 * em) / spread
    other *= 1 - 8 * jnp.finfo(unit.dtype).eps * mm / spread  # it must not win by rounding alone
    lanczos = (abs(mean + other) + jnp.sqrt((mean - other) ** 2 + 4 * spread / ee)) / 2

    estimates = [jnp.sqrt(mm / ee), larger_root(s, p, s**2 - 4 * p), lanczos]
    lengths = list(jnp.sqrt(products[0]))
    return Fit(estimates, lengths, unit, jnp.maximum(ee, mm), q, spread)
