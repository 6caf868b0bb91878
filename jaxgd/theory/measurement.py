"""The contraction factor of a few consecutive steps, from the steps alone.

A ratio of norms will not do: with complex roots it swings by tens of percent. Instead a
two-term recurrence r² − s·r + p is fitted, using inner products only, so that the result does
not depend on the basis. Every estimate is tested on steps that could have contradicted it.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd.theory.roots import larger_root

WINDOW = 5
"""How many steps a measurement takes."""
ACCURACY = 0.04
"""The most by which a window may contradict its rate ρ, as a share of |1 − ρ|."""
DRIFT = 0.03
"""The most that a rate may change in a step, as a share of |1 − ρ|².

While slow modes are still mixed, 1 − ρ falls about as 1/k, and so changes by its own square.
"""


class Fit(NamedTuple):
    """What a window shows.

    Attributes:
        rate: NaN if the steps follow no recurrence, if it is still drifting, or if rounding hides
            it. It is exactly 1 only for a cycle.
        is_straight: the steps all point the same way and shrink by `rate` each.
        reach: otherwise, a bound on how much further such steps can lead.
    """

    rate: Array
    is_straight: Array
    reach: Array


def inner_products(d: Array, total: Callable[[Array], Array]) -> tuple[Array, Array, Array]:
    """The products of each step with itself, with the next, and with the one after that."""
    return total(d * d), total(d[:-1] * d[1:]), total(d[:-2] * d[2:])


def early_sum(steps: Iterable[Any]) -> Any:
    """The first steps of a run added up, each with half the weight of the one before.

    Its norm grows with the step size and with the momentum in every mode, so errors in them
    cannot cancel, as they do in the distance travelled once a mode has arrived.
    """
    return sum(step / 2**place for place, step in enumerate(steps))


def _furthest(values: Iterable[Array], centre: Array) -> Array:
    return functools.reduce(jnp.maximum, (abs(value - centre) for value in values))


def fit_rate(products: tuple[Array, Array, Array], noise: Any) -> Fit:
    """Fit the `inner_products` of `WINDOW` steps x₊ − x, each uncertain by `noise` in norm.

    Any further axes that the products have are runs.
    """
    unit = products[0][0] + products[0][-1]
    scale, eps = 1 / unit, jnp.finfo(unit.dtype).eps
    same, next_door, two_apart = ([scale * product for product in row] for row in products)
    # Inner products of the early, the middle and the late three steps, each taken as one vector.
    ee, mm = sum(same[:-2]), sum(same[1:-1])
    em, ml = sum(next_door[:-1]), sum(next_door[1:])
    energy = jnp.maximum(ee, mm)
    blur = noise * jnp.sqrt(energy * scale) + eps * energy

    # One mode, or many with nearly one factor: the lengths form a geometric sequence. The phase
    # of a slow wave looks the same, except that its ratios fall by about |1 − ρ|² a step.
    ratio = jnp.sqrt(mm / ee)
    faded = jnp.minimum((100 * noise) ** 2 * scale, same[0] / 100)  # such a step says nothing
    ratios = [
        jnp.where(before <= faded, ratio, jnp.sqrt(after / before))
        for before, after in itertools.pairwise(same)
    ]
    gap, fall = abs(1 - ratio), (ratios[0] + ratios[1] - ratios[2] - ratios[3]) / 4
    ratio_error = jnp.where(fall <= gap**2 / 2 + blur / energy, _furthest(ratios, ratio), jnp.inf)

    # Of each mode, Q = ‖d₊‖² − d·d₊₊ is multiplied by p at every step, whatever its phase;
    # then d₊₊ + p·d = s·d₊ gives s.
    q = [square - product for square, product in zip(same[1:], two_apart, strict=False)]
    # An exact line search turns by a right angle, so s = 0, and only fading modes say otherwise.
    zigzags = sum(map(abs, next_door)) < 1e-6 * energy + 8 * blur

    def root(first: int, count: int) -> Array:
        p = q[first + 1] / q[first]
        early, middle, late = (sum(same[first + i :][:count]) for i in range(3))
        squares = late + 2 * p * sum(two_apart[first:][:count]) + p**2 * early
        s = jnp.where(zigzags & (p < 0), 0, jnp.sqrt(jnp.maximum(squares, 0) / middle))
        return larger_root(s, p, s**2 - 4 * p)

    two_term, halves = root(0, 3), (root(0, 2), root(1, 2))
    two_term_error = jnp.where(abs(q[0]) > 8 * blur, _furthest(halves, two_term), jnp.inf)

    # Q vanishes when every mode is a single geometric sequence. Two Lanczos steps then tell
    # the slowest from its neighbours.
    def ritz_value(first: int, count: int) -> tuple[Array, Any]:
        ee, mm, em, ml = (
            sum(row[first + i :][:count]) for row in (same, next_door) for i in range(2)
        )
        mean = em / ee
        spread = mm - mean * em
        other = (ml - mean * (mm + sum(two_apart[first:][:count])) + mean**2 * em) / spread
        other *= 1 - 8 * eps * mm / spread  # it must not win by rounding alone
        return (abs(mean + other) + jnp.sqrt((mean - other) ** 2 + 4 * spread / ee)) / 2, spread

    lanczos, spread = ritz_value(0, 3)
    is_one_term = (sum(map(abs, q)) < 1e-3 * spread + 8 * blur) & (spread > 1000 * blur)

    def share(estimate: Array, error: Array) -> Array:
        return jnp.nan_to_num(error / (ACCURACY * abs(1 - estimate) + 16 * eps), nan=jnp.inf)

    ratio_share, two_term_share = share(ratio, ratio_error), share(two_term, two_term_error)
    rate = jnp.where(ratio_share <= 1, ratio, jnp.nan)
    rate = jnp.where(is_one_term, lanczos, jnp.where(two_term_share <= 1, two_term, rate))

    # The rate has settled if its own estimate stands still, or is that of ratios which do.
    allowed = DRIFT * (1 - rate) ** 2 + 2 * eps
    jitter = sum(
        abs(a - 2 * b + c) for a, b, c in zip(ratios, ratios[1:], ratios[2:], strict=False)
    )
    ratio_drift = ratio_error / 1.5 - jnp.minimum(2 * jitter, 2 * blur / energy)
    own_drift = jnp.where(
        is_one_term,
        abs(ritz_value(0, 2)[0] - ritz_value(1, 2)[0]) / 2,
        jnp.where(two_term_share <= 1, 2 * two_term_error - 2 * blur / abs(q[0]), jnp.inf),
    )
    has_settled = (own_drift <= allowed) | (
        (ratio_drift <= allowed) & (abs(rate - ratio) < gap / 10)
    )
    rate = jnp.where(has_settled | (abs(rate - 1) <= 8 * eps), rate, jnp.nan)
    is_aligned = (em > 0) & (em**2 > 0.99 * ee * mm) & (abs(rate - ratio) < gap / 2 + 16 * eps)
    is_wave = (two_term_share <= 1) & (abs(rate**2 - q[1] / q[0]) <= 4 * eps)
    # Aligned steps that keep their length may only be shrinking too slowly to tell.
    level = jnp.where(is_aligned & ~is_wave, jnp.nan, 1)

    # A slow wave that is about to turn has short steps and far to go: (d₊ − p·d)/(1 − s + p).
    p = rate**2
    pushed = abs(same[-1] - 2 * p * next_door[-1] + p**2 * same[-2])
    of_wave = jnp.sqrt(pushed * unit) / abs(1 - (ml + p * em) / mm + p)
    reach = jnp.sqrt(products[0].max(axis=0)) / (1 - rate) + jnp.nan_to_num(of_wave)
    return Fit(jnp.where(abs(rate - 1) <= 8 * eps, level, rate), is_aligned & ~is_wave, reach)
