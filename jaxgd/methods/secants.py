"""The inverse Hessian of L-BFGS, in the compact form of Byrd, Nocedal and Schnabel.

With steps S and changes of gradient Y as rows, oldest first, let R be the upper triangle of SYᵀ.
Each loop of the usual recursion is then one product with R⁻¹. A new pair adds a column to R⁻¹
and the oldest leaves with its row and column, so nothing is ever solved or moved.

The pairs correct a first guess. That is the usual multiple of the identity, unless a diagonal
(Gilbert and Lemaréchal's) has fitted the recent pairs far better, as when units differ widely.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd import trees
from jaxgd.trees import matmul

_SHORT = 32
"""Rows up to this length are handled entry by entry, which XLA fuses, and batches well."""


def _along(rows: Array, v: Array) -> Array:
    return jnp.sum(rows * v[None, :], axis=1) if v.size <= _SHORT else matmul(rows, v)


def _mix(weights: Array, rows: Array) -> Array:
    short = rows.shape[1] <= _SHORT
    return jnp.sum(weights[:, None] * rows, axis=0) if short else matmul(weights, rows)


def _put(rows: Array, row: Array, slot: Array) -> Array:
    if row.size <= _SHORT:
        return jnp.where(
            jnp.arange(len(rows), dtype=slot.dtype)[:, None] == slot, row[None, :], rows
        )
    return lax.dynamic_update_index_in_dim(rows, row, slot, 0)


class Secants(NamedTuple):
    steps: Array
    changes: Array
    inverse: Array  # R⁻¹; zero in the row and column of an empty slot
    curvatures: Array  # the diagonal of R
    multiple: Array  # zero until there is a gradient to set it by
    diagonal: Array
    advantage: Array  # a running mean of the log of how much better the diagonal fits
    pairs: Array

    @property
    def guess(self) -> Array:
        return jnp.where(self.advantage > 1, self.diagonal, self.multiple)

    def times(self, grad: Array) -> Array:
        """H·grad."""
        first = _along(self.inverse, _along(self.steps, grad))
        middle = self.guess * (grad - _mix(first, self.changes))
        missing = self.curvatures * first - _along(self.changes, middle)
        return middle + _mix(_mix(missing, self.inverse), self.steps)

    def updated(self, s: Array, y: Array, grad_size: Array) -> "Secants":
        """With the pair, if its curvature is positive. A first step moves no entry beyond 1."""
        diagonal = jnp.where(self.pairs > 0, self.diagonal, self.multiple)
        gained, spent = diagonal * y * y, s * s / diagonal
        terms = [s * y, gained, spent, self.multiple * y * y, s * s / self.multiple]
        curvature, gain, cost, plain_gain, plain_cost = jnp.stack(terms).sum(axis=1)
        advantage = jnp.log(plain_gain / gain * (plain_cost / cost))
        good = (curvature > 0) & jnp.isfinite(advantage + 1 / curvature)
        # The diagonal of a BFGS update, after rescaling to fit the pair.
        fitted = (
            diagonal * curvature / (gain * jnp.maximum(1 - spent / cost, trees.epsilon(s)) + gained)
        )
        # An entry that never moves has nothing to stop its share from drifting out of range.
        fitting, leeway = self.multiple * (curvature / plain_gain), trees.epsilon(s) ** -1.5
        fitted = jnp.clip(fitted, fitting / leeway, fitting * leeway)
        multiple = jnp.where(
            self.multiple > 0, self.multiple, 1 / jnp.where(grad_size > 0, grad_size, 1)
        )

        slot = lax.rem(self.pairs, jnp.int32(len(self.curvatures)))
        new = jnp.arange(len(self.curvatures), dtype=slot.dtype) == slot
        steps, changes = (
            _put(rows, jnp.where(good, row, 0), slot)
            for rows, row in ((self.steps, s), (self.changes, y))
        )
        kept = jnp.where(new[:, None] | new[None, :], 0, self.inverse)
        column = jnp.where(new, 1, -_along(kept, _along(steps, y))) / curvature
        return Secants(
            steps,
            changes,
            jnp.where(good & new[None, :], column[:, None], kept),
            jnp.where(good & new, curvature, self.curvatures),
            jnp.where(good, fitting, multiple),
            jnp.where(good, fitted, diagonal),
            jnp.where(good, 0.9 * self.advantage + 0.1 * advantage, self.advantage),
            self.pairs + jnp.int32(good),
        )

    def after_search(self, size: Array, failed: Array, x: Array, grad: Array) -> "Secants":
        """A failure empties the memory. While it is empty, the searches set the scale."""
        multiple = self.multiple * jnp.where(self.pairs > 0, 1, size).astype(self.multiple.dtype)
        names = {
            "inverse": self.inverse,
            "multiple": multiple,
            "advantage": self.advantage,
            "pairs": self.pairs,
        }
        return self._replace(**{name: jnp.where(failed, 0, a) for name, a in names.items()})


def bfgs_update(inverse: Array, s: Array, y: Array) -> Array:
    """The inverse Hessian changed to take y to s, if their curvature is positive."""
    curvature, guess = jnp.sum(s * y), _along(inverse, y)
    half = ((1 + jnp.sum(y * guess) / curvature) / 2 * s - guess) / curvature
    half = jnp.where((curvature > 0) & jnp.isfinite(half), half, 0)
    return inverse + jnp.outer(half, s) + jnp.outer(s, half)


class Matrix(NamedTuple):
    """Every pair at once, for so few unknowns that the matrix is smaller than the pairs."""

    inverse: Array  # zero until there is a gradient to set its scale by
    pairs: Array

    @property
    def guess(self) -> Array:
        return jnp.sum(self.inverse * np.eye(len(self.inverse), dtype=self.inverse.dtype), axis=1)

    def times(self, grad: Array) -> Array:
        return _along(self.inverse, grad)

    def updated(self, s: Array, y: Array, grad_size: Array) -> "Matrix":
        fit = jnp.sum(s * y) / jnp.sum(y * self.times(y))
        good = (fit > 0) & (fit < jnp.inf)
        factor = jnp.where(good & (self.pairs == 0), fit, 1)
        first = jnp.eye(s.size, dtype=s.dtype) / jnp.where(grad_size > 0, grad_size, 1)
        inverse = jnp.where(self.inverse[0, 0] > 0, bfgs_update(factor * self.inverse, s, y), first)
        return Matrix(inverse, self.pairs + jnp.int32(good))

    def after_search(self, size: Array, failed: Array, x: Array, grad: Array) -> "Matrix":
        """A failure starts afresh in the units of x, lest a step round away in a large entry."""
        factor = jnp.where(self.pairs > 0, 1, size).astype(self.inverse.dtype)
        units = jnp.where(x == 0, 1, abs(x))
        fresh = jnp.diag(units / jnp.max(units * abs(grad)) * units)
        inverse = jnp.where(failed, fresh, factor * self.inverse)
        return Matrix(inverse, jnp.where(failed, 0, self.pairs))


def empty(memory: int, x: Array) -> Secants | Matrix:
    """No pairs, and room for `memory` of them."""
    if x.size <= memory:
        return Matrix(jnp.zeros((x.size, x.size), x.dtype), jnp.int32(0))
    rows, square = (jnp.zeros((memory, n), x.dtype) for n in (x.size, memory))
    return Secants(rows, rows, square, square[0], square[0, 0], rows[0], square[0, 0], jnp.int32(0))
