"""The inverse Hessian of L-BFGS, in the compact form of Byrd, Nocedal and Schnabel.

With steps S and changes of gradient Y as rows, oldest first, let R be the upper triangle of SYᵀ.
Each loop of the usual recursion is then one product with R⁻¹. A new pair adds a column to R⁻¹
and the oldest leaves with its row and column, so nothing is ever solved or moved.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxgd import trees
from jaxgd.trees import matmul


class Secants(NamedTuple):
    steps: Array
    changes: Array
    inverse: Array  # R⁻¹; zero in the row and column of an empty slot
    bends: Array  # the diagonal of R
    scale: Array  # the diagonal inverse Hessian that the pairs correct; zero at first
    count: Array

    @property
    def is_empty(self) -> Array:
        return self.count == 0

    def times(self, grad: Array) -> Array:
        """H·grad."""
        first = matmul(self.inverse, matmul(self.steps, grad))
        middle = self.scale * (grad - matmul(first, self.changes))
        second = matmul(self.bends * first - matmul(self.changes, middle), self.inverse)
        return middle + matmul(second, self.steps)

    def updated(self, s: Array, y: Array, grad_norm: Array) -> "Secants":
        """With the pair, if its curvature is positive. With no scale yet, a step has length 1."""
        bend, scaled = jnp.sum(s * y), jnp.sum(self.scale * y * y)
        good = (bend > 0) & (scaled > 0) & jnp.isfinite(1 / bend + bend + scaled)
        slot = self.count % len(self.bends)
        new = jnp.arange(len(self.bends)) == slot
        kept = jnp.where(new[:, None], 0, self.inverse)
        column = jnp.where(new, 1, -matmul(kept, jnp.where(new, 0, matmul(self.steps, y)))) / bend
        # The diagonal of a BFGS update, after rescaling to fit the pair (Gilbert and Lemaréchal).
        spent = s * s / self.scale
        left = jnp.maximum(1 - spent / jnp.sum(spent), trees.epsilon(s))
        scale = self.scale * (bend / scaled) / (left + self.scale * y * y / scaled)
        unscaled = jnp.where(grad_norm > 0, 1 / grad_norm, 0)

        def stored(rows: Array, row: Array) -> Array:
            row = jnp.where(good, row, lax.dynamic_index_in_dim(rows, slot, keepdims=False))
            return lax.dynamic_update_index_in_dim(rows, row, slot, 0)

        return Secants(
            stored(self.steps, s),
            stored(self.changes, y),
            jnp.where(good, jnp.where(new[None, :], column[:, None], kept), self.inverse),
            jnp.where(good & new, bend, self.bends),
            jnp.where(good, scale, jnp.where(self.scale > 0, self.scale, unscaled)),
            self.count + good,
        )

    def after_search(self, size: Array, failed: Array) -> "Secants":
        """A failure empties the memory. While it is empty, the searches set the scale."""
        scale = jnp.where(
            self.is_empty, self.scale * jnp.asarray(size, self.scale.dtype), self.scale
        )
        inverse, scale, count = (jnp.where(failed, 0, a) for a in (self.inverse, scale, self.count))
        return self._replace(inverse=inverse, scale=scale, count=count)


def empty(memory: int, x: Array) -> Secants:
    """No pairs, and room for `memory` of them."""
    rows, square = (jnp.zeros((memory, n), x.dtype) for n in (x.size, memory))
    return Secants(rows, rows, square, square[0], jnp.zeros_like(x), jnp.int32(0))
