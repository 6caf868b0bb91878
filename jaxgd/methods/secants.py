"""The inverse Hessian of L-BFGS, in the compact form of Byrd, Nocedal and Schnabel.

With steps S and changes of gradient Y as rows, oldest first, let R be the upper triangle of SYᵀ.
Each loop of the usual recursion is then one product with R⁻¹. A new pair adds a column to R⁻¹
and the oldest leaves with its row and column, so nothing is ever solved or moved.

The pairs correct a first guess. That is the usual multiple of the identity, unless a diagonal
(Gilbert and Lemaréchal's) has fitted the recent pairs far better, as when units differ widely.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd import trees
from jaxgd.scaling import BADLY_SCALED
from jaxgd.trees import matmul

_SHORT = 32
"""Rows up to this length are handled entry by entry, which XLA fuses, and batches well."""


def _matvec(rows: Array, v: Array) -> Array:
    return jnp.sum(rows * v[None, :], axis=1) if v.size <= _SHORT else matmul(rows, v)


def _vecmat(weights: Array, rows: Array) -> Array:
    short = rows.shape[1] <= _SHORT
    return jnp.sum(weights[:, None] * rows, axis=0) if short else matmul(weights, rows)


def _put(rows: Array, row: Array, slot: Array) -> Array:
    if row.size <= _SHORT:
        return jnp.where(
            jnp.arange(len(rows), dtype=slot.dtype)[:, None] == slot, row[None, :], rows
        )
    return lax.dynamic_update_index_in_dim(rows, row, slot, 0)


class Secants(NamedTuple):
    """The last few pairs of a step and its change of gradient, in slots that are reused in turn."""

    steps: Array
    changes: Array
    inverse: Array  # R⁻¹; zero in the row and column of an empty slot
    curvatures: Array  # the diagonal of R
    multiple: Array  # one candidate for the first guess, as a multiple of the identity
    diagonal: Array  # the other
    first: Array  # the diagonal at the last restart
    advantage: Array  # a running mean of the log of how much better the diagonal fits
    pairs: Array

    @property
    def guess(self) -> Array:
        return jnp.where(self.advantage > 1, self.diagonal, self.multiple)

    def times(self, grad: Array) -> Array:
        """H·grad."""
        first = _matvec(self.inverse, _matvec(self.steps, grad))
        middle = self.guess * (grad - _vecmat(first, self.changes))
        missing = self.curvatures * first - _matvec(self.changes, middle)
        return middle + _vecmat(_vecmat(missing, self.inverse), self.steps)

    def restarted(self, diagonal: Array, due: Array) -> "Secants":
        """With no pairs and this first guess, if `due`."""
        least = diagonal.min()
        advantage = jnp.where(diagonal.max() > BADLY_SCALED * least, 3, 0).astype(least.dtype)
        new: dict[str, Any] = {"inverse": 0, "pairs": 0, "multiple": least, "advantage": advantage}
        new |= {"diagonal": diagonal, "first": diagonal}
        return self._replace(**{k: jnp.where(due, v, getattr(self, k)) for k, v in new.items()})

    def updated(self, s: Array, y: Array) -> "Secants":
        """With the pair, if its curvature is positive."""
        diagonal, eps = self.diagonal, trees.epsilon(s)
        gained, spent = diagonal * y * y, s / diagonal * s
        terms = [s * y, gained, spent, self.multiple * y * y, s / self.multiple * s]
        curvature, gain, cost, plain_gain, plain_cost = jnp.stack(terms).sum(axis=1)
        advantage = jnp.fmin(jnp.log(plain_gain / gain * (plain_cost / cost)), 50)
        good = (curvature > 0) & jnp.isfinite(gain / curvature + cost / curvature)
        # The diagonal of a BFGS update, after rescaling to fit the pair.
        fitted = diagonal * (curvature / (gain * jnp.maximum(1 - spent / cost, eps) + gained))
        # An entry that never moves has nothing to stop its share from drifting out of range.
        fitted = jnp.clip(fitted, self.first * eps**1.5, self.first / eps**1.5)
        fitting = self.multiple * (curvature / plain_gain)

        slot = lax.rem(self.pairs, jnp.int32(len(self.curvatures)))
        new = jnp.arange(len(self.curvatures), dtype=slot.dtype) == slot
        steps, changes = (
            _put(rows, jnp.where(good, row, 0), slot)
            for rows, row in ((self.steps, s), (self.changes, y))
        )
        kept = jnp.where(new[:, None] | new[None, :], 0, self.inverse)
        column = jnp.where(new, 1, -_matvec(kept, _matvec(steps, y))) / curvature
        return Secants(
            steps,
            changes,
            jnp.where(good & new[None, :], column[:, None], kept),
            jnp.where(good & new, curvature, self.curvatures),
            jnp.where(good & (fitting > 0) & (fitting < jnp.inf), fitting, self.multiple),
            jnp.where(good, fitted, diagonal),
            self.first,
            jnp.where(good, 0.9 * self.advantage + 0.1 * advantage, self.advantage),
            self.pairs + jnp.int32(good),
        )

    def rescaled(self, factor: Array) -> "Secants":
        return self._replace(multiple=factor * self.multiple, diagonal=factor * self.diagonal)


def bfgs_update(inverse: Array, s: Array, y: Array) -> Array:
    """The inverse Hessian changed to take y to s, if their curvature is positive."""
    curvature, guess = jnp.sum(s * y), _matvec(inverse, y)
    half = ((1 + jnp.sum(y * guess) / curvature) / 2 * s - guess) / curvature
    half = jnp.where((curvature > 0) & jnp.isfinite(half), half, 0)
    return inverse + jnp.outer(half, s) + jnp.outer(s, half)


class Matrix(NamedTuple):
    """Every pair at once, for so few unknowns that the matrix is smaller than the pairs."""

    inverse: Array
    pairs: Array

    @property
    def guess(self) -> Array:
        return jnp.sum(self.inverse * np.eye(len(self.inverse), dtype=self.inverse.dtype), axis=1)

    def times(self, grad: Array) -> Array:
        return _matvec(self.inverse, grad)

    def restarted(self, diagonal: Array, due: Array) -> "Matrix":
        return trees.where(due, Matrix(jnp.diag(diagonal), jnp.int32(0)), self)

    def updated(self, s: Array, y: Array) -> "Matrix":
        return Matrix(bfgs_update(self.inverse, s, y), self.pairs + jnp.int32(jnp.sum(s * y) > 0))

    def rescaled(self, factor: Array) -> "Matrix":
        return self._replace(inverse=factor * self.inverse)


def empty(memory: int, x: Array) -> Secants | Matrix:
    """Room for `memory` pairs. It must be `restarted` before it is used."""
    if x.size <= memory:
        return Matrix(jnp.zeros((x.size, x.size), x.dtype), jnp.int32(0))
    rows, square = (jnp.zeros((memory, n), x.dtype) for n in (x.size, memory))
    zero = square[0, 0]
    return Secants(rows, rows, square, square[0], zero, rows[0], rows[0], zero, jnp.int32(0))
