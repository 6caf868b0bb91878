"""Diagonal, dense and sparse matrices behind one interface."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxgd.oracle import diagonal_of
from jaxgd.trees import matmul, matrix_of


class Diagonal(eqx.Module):
    values: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape * 2

    def times(self, x: Array) -> Array:
        return self.values * x

    def transposed_times(self, x: Array) -> Array:
        return self.values * x

    def dense(self) -> Array:
        return jnp.diag(self.values)

    def diagonal(self) -> Array:
        return self.values

    def column_squares(self, weights: Array) -> Array:
        """The weighted sum of squares of each column."""
        return weights * self.values**2

    def row_norms(self) -> Array:
        return jnp.abs(self.values)


class Dense(eqx.Module):
    values: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def times(self, x: Array) -> Array:
        return matmul(self.values, x)

    def transposed_times(self, x: Array) -> Array:
        return matmul(x, self.values)

    def dense(self) -> Array:
        return self.values

    def diagonal(self) -> Array:
        return jnp.diag(self.values)

    def column_squares(self, weights: Array) -> Array:
        return matmul(weights, self.values**2)

    def row_norms(self) -> Array:
        return jnp.linalg.norm(self.values, axis=1)


class Sparse(eqx.Module):
    """Coordinate format."""

    values: Array
    rows: Array
    columns: Array
    shape: tuple[int, ...] = eqx.field(static=True)

    def times(self, x: Array) -> Array:
        return jnp.zeros(self.shape[0], x.dtype).at[self.rows].add(self.values * x[self.columns])

    def transposed_times(self, x: Array) -> Array:
        return jnp.zeros(self.shape[1], x.dtype).at[self.columns].add(self.values * x[self.rows])

    def dense(self) -> Array:
        return jnp.zeros(self.shape, self.values.dtype).at[self.rows, self.columns].add(self.values)

    def diagonal(self) -> Array:
        entries = jnp.where(self.rows == self.columns, self.values, 0)
        return jnp.zeros(self.shape[0], entries.dtype).at[self.rows].add(entries)

    def _squared(self) -> "Sparse":
        return Sparse(self.values**2, self.rows, self.columns, self.shape)

    def column_squares(self, weights: Array) -> Array:
        return self._squared().transposed_times(weights)

    def row_norms(self) -> Array:
        return jnp.sqrt(self._squared().times(jnp.ones(self.shape[1], self.values.dtype)))


class Operator(eqx.Module):
    """A symmetric matrix that is known by its products alone."""

    fn: Callable[[Array], Array]
    zeros: Array  # like the vectors that it takes

    @property
    def shape(self) -> tuple[int, ...]:
        return self.zeros.shape * 2

    def times(self, x: Array) -> Array:
        product = jnp.asarray(self.fn(x))
        if product.shape != x.shape:
            raise ValueError(f"A must return a vector of shape {x.shape}, not {product.shape}")
        return product.astype(x.dtype)

    def dense(self) -> Array:
        return matrix_of(self.times, self.zeros)

    def diagonal(self) -> Array:
        return diagonal_of(self.times, self.zeros)


Stored: TypeAlias = Diagonal | Dense | Sparse


class Units(NamedTuple):
    """Each column less its mean, over its scale. The last coefficient absorbs the means."""

    scales: Array
    means: Array

    def original(self, z: Array) -> Array:
        w = z / self.scales
        return w.at[-1].add(-jnp.sum(self.means * w))

    def standard(self, w: Array) -> Array:
        return w.at[-1].add(jnp.sum(self.means * w)) * self.scales

    def of_row(self, row: Array) -> Array:
        return (row - self.means * row[-1]) / self.scales


class Rescaled(eqx.Module):
    """A matrix in other `Units`, without the fill-in that centring a sparse one would cause."""

    inner: Stored
    units: Units

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inner.shape

    def times(self, x: Array) -> Array:
        return self.inner.times(self.units.original(x))

    def transposed_times(self, x: Array) -> Array:
        return self.units.of_row(self.inner.transposed_times(x))

    def dense(self) -> Array:
        return jax.vmap(self.units.of_row)(self.inner.dense())

    def column_squares(self, weights: Array) -> Array:
        scales, means = self.units
        last = self.inner.times(jnp.zeros_like(means).at[-1].set(1))
        cross = self.inner.transposed_times(weights * last)
        squares = self.inner.column_squares(weights) - 2 * means * cross + means**2 * cross[-1]
        return jnp.maximum(squares, 0) / scales**2

    def row_norms(self) -> Array:
        """An upper bound."""
        scales, means = self.units
        return self.inner.row_norms() / scales.min() + jnp.linalg.norm(means / scales)


Matrix: TypeAlias = Stored | Rescaled
