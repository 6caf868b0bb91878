"""The extreme eigenvalues of a symmetric operator, and their density, from three vectors of memory.

The Ritz values lie inside the spectrum. A small residual would only show that *some* eigenvalue
is near one, so the outer bounds come from the Lanczos polynomials instead: an eigenvalue at t
holds at most 1/Σpⱼ(t)² of the start's weight, and a random start gives each about 1/n. Neither
side needs the basis to stay orthogonal.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd import trees
from jaxgd.trees import Scalar

RISK = 1e-4
"""The chance that a random start hides an extreme eigenvalue well enough to falsify its bound."""

_SECTIONS = 8


class Ends(NamedTuple):
    """Each array holds the least eigenvalue's entry, then the greatest's."""

    values: Array
    errors: Array
    converged: Array


class _Walk(NamedTuple):
    products: Array
    previous: Array
    vector: Array
    diagonal: Array
    coupling: Array  # entry k joins vectors k − 1 and k


def _start(vector: Array, max_products: int) -> _Walk:
    entries = jnp.zeros(max_products + 1, vector.dtype)
    unit = vector / trees.norm(vector)
    return _Walk(jnp.int32(0), jnp.zeros_like(vector), unit, entries, entries)


def _extend(product: Callable[[Array], Array], walk: _Walk) -> _Walk:
    k, previous, vector, diagonal, coupling = walk
    rest = product(vector) - coupling[k] * previous
    along = jnp.sum(rest * vector)
    rest -= along * vector
    length = trees.norm(rest)
    following = rest / jnp.where(length > 0, length, 1)
    return _Walk(
        k + 1, vector, following, diagonal.at[k].set(along), coupling.at[k + 1].set(length)
    )


def quadrature(product: Callable[[Array], Array], start: Array, steps: int) -> tuple[Array, Array]:
    """The nodes and weights of Gauss's rule for the eigenvalues, weighted as they are in `start`.

    Rounding may repeat a node, and its copies then share its weight.
    """
    walk = lax.fori_loop(0, steps, lambda _, walk: _extend(product, walk), _start(start, steps))
    beside = jnp.diag(walk.coupling[1:steps], 1)
    nodes, vectors = jnp.linalg.eigh(jnp.diag(walk.diagonal[:steps]) + beside + beside.T)
    return nodes, vectors[0] ** 2


def extremes(
    product: Callable[[Array], Array],
    start: Array,
    epsilon: float,
    tol: Scalar,
    max_products: int,
    wanted: tuple[bool, bool],
) -> tuple[Ends, Array]:
    """The `Ends` once the `wanted` ones have converged, and the number of products taken.

    `start` must be drawn from a normal distribution. `epsilon` is the precision of `product`.
    """

    extend = partial(_extend, product)

    def alive(walk: _Walk) -> Array:
        return (walk.products == 0) | (walk.coupling[walk.products] > 0)

    def stretch(carry: tuple[_Walk, Ends]) -> tuple[_Walk, Ends]:
        # A look costs as much as the walk is long, so looks grow rarer.
        done = carry[0].products
        goal = jnp.minimum(done + 2 + done // 10, max_products)
        walk = lax.while_loop(lambda w: (w.products < goal) & alive(w), extend, carry[0])
        return walk, _ends(walk, epsilon, tol)

    def unfinished(carry: tuple[_Walk, Ends]) -> Array:
        walk, ends = carry
        lacking = jnp.any(np.array(wanted) & ~ends.converged)
        return lacking & alive(walk) & (walk.products < max_products)

    first, pair = _start(start, max_products), jnp.zeros(2, start.dtype)
    walk, ends = lax.while_loop(unfinished, stretch, (first, Ends(pair, pair, jnp.zeros(2, bool))))
    return ends, walk.products


def _ends(walk: _Walk, epsilon: float, tol: Scalar) -> Ends:
    count, dtype = walk.products, walk.diagonal.dtype
    size = jnp.max(abs(walk.diagonal) + walk.coupling)
    unit = jnp.where(size > 0, size, 1)
    diagonal, coupling = walk.diagonal / unit, walk.coupling / unit

    def threshold(sign: Any, mass: Any) -> Array:
        return _least_beyond(sign * diagonal, coupling, count, mass)

    signs = np.array([-1, 1], dtype)
    masses = np.repeat(np.array([0, 2 * walk.vector.size / np.pi / RISK**2], dtype), 2)
    inner, outer = size * jax.vmap(threshold)(np.tile(signs, 2), masses).reshape(2, 2)
    # Rounding repeats a converged Ritz value, and its copies creep outwards.
    steps = count.astype(dtype)
    rounding = (4 * epsilon + jnp.finfo(dtype).eps * (steps**0.5 + steps / 8)) * abs(inner).max()
    reach = outer - inner
    converged = reach <= jnp.maximum(tol * abs(inner) - rounding, rounding)
    return Ends(inner * signs, reach + rounding, converged)


def _least_beyond(diagonal: Array, coupling: Array, count: Array, mass: Array) -> Array:
    """The least t above every Ritz value with Σpⱼ(t)² ≥ mass; infinite if it is far out."""

    def beyond(t: Array) -> Array:
        def row(j: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            pivot, polynomial, total = carry
            # The pivots of t − T are all positive just when t is above its eigenvalues.
            pivot = jnp.where(pivot > 0, t - diagonal[j] - coupling[j] ** 2 / pivot, -1)
            polynomial *= pivot / coupling[j + 1]
            return pivot, polynomial, total + polynomial**2

        pivot, _, total = lax.fori_loop(0, count, row, (jnp.ones_like(t),) * 3)
        return (pivot > 0) & (total >= mass)

    def narrow(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, width = bracket[0], bracket[1] / _SECTIONS
        short = ~beyond(low + width * np.arange(1, _SECTIONS, dtype=low.dtype))
        return low + width * jnp.sum(short, dtype=low.dtype), width

    rounds = (jnp.finfo(diagonal.dtype).nmant + 6) // 3
    edge = jnp.asarray(4, diagonal.dtype)  # twice what the scaled entries allow
    low, _ = lax.fori_loop(0, rounds, narrow, (-edge, 2 * edge))
    return jnp.where(low > 3, jnp.inf, low)
