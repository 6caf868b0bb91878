"""Nonlinear least squares."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jaxgd import trees
from jaxgd.krylov import Correction, conjugate_gradients
from jaxgd.oracle import MAX_FACTORED_DIM, GaussNewton, central_difference
from jaxgd.problems.base import Problem
from jaxgd.problems.objective import checked_parts
from jaxgd.problems.pytree import Objective, as_point
from jaxgd.scaling import Linear, equilibrate
from jaxgd.trees import Params, Scalar, matmul

_MAX_JACOBIAN_ENTRIES = 2**24
_FORCING = 1e-3  # the share of its residual that an iterative solve leaves


class NonlinearLeastSquares(Objective):
    """See `nonlinear_least_squares`. Here `fn` gives the residuals."""

    def residuals(self, x: Params) -> Array:
        """All of them, as one real vector."""
        parts = jax.tree.map(trees.as_inexact, self.fn(self.restore(x), *self.args))
        if not trees.size(parts):
            raise ValueError(f"residual must return at least one number, but it returned {parts}")
        return trees.flat(parts)

    def value_and_aux(self, x: Params) -> tuple[Array, None]:
        return jnp.sum(self.residuals(x) ** 2) / 2, None

    def traced(self, x: Params = None) -> Problem:
        return self._traced(NonlinearLeastSquares.residuals, x)

    def _products(self, x: Params, free: Array | bool = True) -> tuple[Array, Linear, Linear]:
        """The residuals, v ↦ Jv and w ↦ Jᵀw, in reverse mode only, as a `custom_vjp` needs."""
        flat, unravel = trees.ravel_real(x)

        def of_free(v: Array) -> Array:
            return self.residuals(unravel(jnp.where(free, v, flat))).astype(flat.dtype)

        residuals, pull = jax.vjp(of_free, flat)
        try:
            push = jax.vjp(pull, residuals)[1]
        except (ValueError, NotImplementedError):  # JAX cannot differentiate it twice
            times = sequential_vmap(lambda v: central_difference(of_free, flat, v))
            return residuals, times, lambda w: pull(w)[0]
        return residuals, lambda v: push((v,))[0], lambda w: pull(w)[0]

    def gauss_newton(self, x: Params, free: Array) -> GaussNewton:
        (residuals, times, transposed), flat = self._products(x, free), trees.flat(x)
        if not _can_factor(residuals, flat):
            scales = equilibrate(lambda v: transposed(times(v)), flat, jnp.asarray(True))[0].scales

            def iterate(damping: Array, grad: Array) -> Array:
                def normal(v: Array) -> Array:
                    return transposed(times(v)) + damping * (damping * v)

                return conjugate_gradients(normal, grad, flat, jnp.inf, _FORCING).vector

            return GaussNewton(scales, iterate)
        unit_columns, scales = _jacobian(times, flat)
        units = jnp.where(scales > 0, scales, 1)

        def factor(damping: Array, grad: Array) -> Array:
            # JᵀJ is never formed, since that would square the condition number.
            stacked = jnp.concatenate([unit_columns, jnp.diag(damping / units)])
            root = jnp.linalg.qr(stacked, mode="r")
            return jax.scipy.linalg.cho_solve((root, False), grad / units) / units

        return GaussNewton(scales, factor)

    def correction(self, x: Params, grad: Params, radius: Scalar = jnp.inf) -> Correction:
        """Newton's correction, or Gauss–Newton's where the Hessian is nearly singular.

        The Jacobian's condition number is the square root of the Hessian's, so it resolves twice
        the digits.
        """
        newton, (flat, unravel) = super().correction(x, grad, radius), trees.ravel_real(x)
        if not _can_factor(jax.eval_shape(self.residuals, x), flat):
            return newton

        def by_jacobian() -> tuple[Array, Array]:
            residuals, times, _ = self._products(x)
            unit_columns, scales = _jacobian(times, flat)
            unit_columns = jnp.where(jnp.isfinite(unit_columns), unit_columns, 0)
            left, values, right = jnp.linalg.svd(unit_columns, full_matrices=False)
            full_rank = (values[-1] > 32 * trees.epsilon(x) * values[0]) & (
                len(values) == flat.size
            )
            return matmul(matmul(residuals, left) / values, right) / scales, full_rank

        wanted = newton.is_soft & ~newton.saddle
        vector, usable = lax.cond(wanted, by_jacobian, lambda: (flat, jnp.asarray(False)))
        return newton._replace(
            vector=trees.where(usable, unravel(vector), newton.vector),
            complete=usable | newton.complete,
            is_singular=newton.is_singular & ~usable,
            unresolved=jax.tree.map(lambda v: jnp.where(usable, 0, v), newton.unresolved),
        )


def _can_factor(residuals: Any, x: Array) -> bool:
    return x.size <= MAX_FACTORED_DIM and residuals.size * x.size <= _MAX_JACOBIAN_ENTRIES


def _jacobian(times: Linear, x: Array) -> tuple[Array, Array]:
    """The Jacobian with its columns scaled to unit length, and the lengths that they had."""
    columns = jax.vmap(times)(jnp.eye(x.size, dtype=x.dtype))
    lengths = jax.vmap(trees.norm)(columns)
    return (columns / jnp.where(lengths > 0, lengths, 1)[:, None]).T, lengths


def nonlinear_least_squares(
    residual: Callable[..., Any],
    x0: Params,
    args: tuple[Any, ...] = (),
    *,
    minimiser: Params = None,
) -> NonlinearLeastSquares:
    """The problem ½‖residual(x, *args)‖². Its default method is `levenberg_marquardt()`.

    Args:
        residual: a pure function that returns an array, or any pytree of real or complex arrays.
        x0: any pytree, as for `objective`.
        args: data for `residual`. It is traced, so new data of the same shape compiles nothing.
        minimiser: the solution, if known, for the "distance" metric.

    >>> import jax.numpy as jnp, jaxgd
    >>> t, y = jnp.array([0.0, 1, 2]), jnp.array([8.0, 4, 2])
    >>> fit = jaxgd.nonlinear_least_squares(lambda b: b[0] * b[1] ** t - y, [1, 1])
    >>> print(jaxgd.solve(fit).x.round(3))
    [8.  0.5]
    """
    minimiser = None if minimiser is None else as_point(minimiser)
    parts = checked_parts("residual", residual, x0, args)
    return NonlinearLeastSquares(*parts, minimiser=minimiser)
