"""Approximations M of the inverse Hessian."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxgd import checks, trees
from jaxgd.oracle import Function
from jaxgd.scaling import BADLY_SCALED, equilibrate
from jaxgd.trees import Params


class Preconditioner(eqx.Module):
    """A symmetric positive definite M, which `preconditioned` applies to the gradient."""

    is_diagonal: ClassVar[bool] = False

    def fit(self, x: Params, function: Callable[[], Function]) -> Params:
        """What `apply` needs to know of the function at the start."""
        return ()

    @abc.abstractmethod
    def apply(self, fitted: Params, grad: Params) -> Params:
        """M·grad."""

    def matrix(self, x: Params, function: Function) -> Array:
        fitted = self.fit(x, lambda: function)
        return trees.matrix_of(lambda v: self.apply(fitted, v), x)


class Jacobi(Preconditioner):
    """The inverse of the Hessian's diagonal at the start."""

    is_diagonal: ClassVar[bool] = True

    def fit(self, x: Params, function: Callable[[], Function]) -> Params:
        diagonal = function().hessian_diagonal(x)
        largest = trees.max_abs(diagonal)
        # A flat coordinate gets the most cautious of the other scales.
        flat = jnp.where(largest > 0, largest, 1)

        def inverse(h: Array) -> Array:
            size = jnp.maximum(abs(h.real), abs(h.imag))  # a complex entry is two unknowns
            return (1 / jnp.where(size == 0, flat.astype(size.dtype), size)).astype(h.dtype)

        return jax.tree.map(inverse, diagonal)

    def apply(self, fitted: Params, grad: Params) -> Params:
        return optax.tree.mul(fitted, grad)


class Equilibrated(Jacobi):
    """`Jacobi` with the diagonal estimated from a dozen products, and not one for each entry."""

    def fit(self, x: Params, function: Callable[[], Function]) -> Params:
        flat, unravel = trees.ravel_real(x)
        hvp = trees.on_flat(lambda v: function().hvp(x, v), x)
        scaling, _ = equilibrate(hvp, flat, jnp.asarray(True))
        inverse = scaling.divisors**-2
        # The estimate is rough, and would spoil the spectrum of a matrix that is well scaled.
        return unravel(jnp.where(inverse.max() > BADLY_SCALED * inverse.min(), inverse, 1))


class _Diagonal(Preconditioner):
    weights: Params

    is_diagonal: ClassVar[bool] = True

    def apply(self, fitted: Params, grad: Params) -> Params:
        return optax.tree.mul(trees.spread("M", self.weights, grad), grad)


class _Full(Preconditioner):
    values: Array

    def apply(self, fitted: Params, grad: Params) -> Params:
        vector, unravel = ravel_pytree(grad)
        if len(self.values) != vector.size:
            raise ValueError(f"M is {self.values.shape}, but x has {vector.size} entries")
        return unravel(trees.matmul(self.values.astype(vector.dtype), vector))


class _Applied(Preconditioner):
    fn: Callable[[Params], Params]

    def apply(self, fitted: Params, grad: Params) -> Params:
        return self.fn(grad)


def as_preconditioner(M: Any) -> Preconditioner:
    """See `jaxgd.preconditioned`."""
    if isinstance(M, Preconditioner):
        return M
    if isinstance(M, str):
        if M.lower() != "jacobi":
            raise ValueError(f'M must be "jacobi", an array or a function, not {M!r}')
        return Jacobi()
    if callable(M):
        return _Applied(trees.as_pytree(M))
    M = trees.as_floats(M.toarray() if scipy.sparse.issparse(M) else M)
    if getattr(M, "ndim", 0) != 2:
        if not checks.is_traced(M) and not all(
            np.all((w > 0) & (w < np.inf)) for w in jax.tree.leaves(M)
        ):
            raise ValueError("M must be positive and finite")
        return _Diagonal(M)
    checks.finite("M", M)
    M = checks.symmetric("M", M)
    if not checks.is_traced(M) and np.linalg.eigvalsh(M)[0] <= 0:
        raise ValueError("M must be positive definite")
    return _Full(M)
