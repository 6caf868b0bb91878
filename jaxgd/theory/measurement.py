"""The contraction factor of a few consecutive steps, from the steps alone.

A ratio of norms will not do: with complex roots it swings by tens of percent. Instead a
two-term recurrence r² − s·r + p is fitted, using inner products only, so that the result does
not depend on the basis.
"""

import jax.numpy as jnp
from jax import Array

from jaxgd import trees
from jaxgd.theory.rates import larger_root

WINDOW = 5
"""How many steps a measurement takes."""


def fit_rate(steps: Array, noise: Array) -> Array:
    """The rate of `steps`, which has `WINDOW` rows x₊ − x, each uncertain by `noise` in norm."""
    unit = trees.max_abs(steps)
    steps, noise = steps / unit, noise / unit
    early, middle, late = steps[:-2], steps[1:-1], steps[2:]
    size = jnp.sum(early**2)
    blur = noise * jnp.sqrt(size) + trees.epsilon(steps) * size

    # Of each mode, Q = ‖middle‖² − early·late is multiplied by p at every step, whatever its
    # phase. It vanishes when every mode is a single geometric sequence.
    q = jnp.sum(middle**2 - early * late, axis=1)
    p = q[1] / q[0]
    steady = jnp.abs(q[2] - p * q[1]) <= 0.2 * jnp.abs(p * q[1])
    two_term = (jnp.abs(q[0]) > 8 * blur) & steady
    s = jnp.sqrt(jnp.sum((late + p * early) ** 2) / jnp.sum(middle**2))
    blended = jnp.where(
        two_term,
        larger_root(s, p, s**2 - 4 * p),
        jnp.sqrt(jnp.sum(middle**2) / size),
    )

    # Without Q, two Lanczos steps tell the slowest mode from its neighbours.
    ratio = jnp.sum(early * middle) / size
    rest, rest_next = middle - ratio * early, late - ratio * middle
    spread = jnp.sum(rest**2)
    other = jnp.sum(rest * rest_next) / spread
    ritz = (jnp.abs(ratio + other) + jnp.sqrt((ratio - other) ** 2 + 4 * spread / size)) / 2
    resolved = (spread > 1000 * blur) & (jnp.sum(jnp.abs(q)) < 1e-3 * spread + 8 * blur)
    return jnp.where(resolved, ritz, blended)
