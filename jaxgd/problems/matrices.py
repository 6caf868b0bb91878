"""Diagonal, dense and sparse matrices behind one interface."""

from typing import Any, TypeAlias

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax


def matmul(a: Any, b: Any) -> Array:
    """a @ b at full precision: a GPU's default of TF32 would falsify a rate."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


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


Matrix: TypeAlias = Diagonal | Dense | Sparse
