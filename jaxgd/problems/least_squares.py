"""Linear least squares."""

import dataclasses
from functools import partial
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd import checks, trees
from jaxgd.krylov import Correction, conjugate_gradients
from jaxgd.oracle import MAX_FACTORED_DIM, Evaluation
from jaxgd.problems import centring, data
from jaxgd.problems.base import MAX_EIGENBASIS_DIM
from jaxgd.problems.centring import Centred
from jaxgd.problems.matrices import Dense, Diagonal
from jaxgd.problems.minibatch_regression import MinibatchRegression
from jaxgd.problems.pseudoinverse import Noise, Pseudoinverse, pseudoinverse
from jaxgd.problems.quadratic import ROUNDING, ConstantHessian, Diagonalised
from jaxgd.problems.vector import start_vector
from jaxgd.trees import Scalar, matmul

_MAX_FILLED_ENTRIES = 2**20  # of a sparse matrix that is made dense to be factored


class LeastSquares(ConstantHessian):
    """½‖matrix·w − target‖² + floor + ½Σ ridge·w². See `least_squares`."""

    target: Array
    floor: Array
    ridge: Array | None
    # Of reduced data: a column of ones in the rows of `matrix`, then the norm of what is left.
    ones: Array | None = eqx.field(default=None, kw_only=True)
    # Rounding has made a column of `matrix` look constant, which would pass for a flat direction.
    hides_a_column: bool = eqx.field(default=False, kw_only=True, static=True)
    factors: Pseudoinverse | None = eqx.field(default=None, kw_only=True)

    def evaluate(self, x: Array) -> Evaluation:
        residual = self.matrix.times(x) - self.target
        value = jnp.sum(residual**2) / 2 + self.floor
        grad = self.matrix.transposed_times(residual)
        if self.ridge is None:
            return Evaluation(value, grad)
        return Evaluation(value + jnp.sum(self.ridge * x * x) / 2, grad + self.ridge * x)

    @staticmethod
    def row_losses(predictions: Array, targets: Array) -> tuple[Array, Array]:
        """Each row's loss, and its slope in the prediction."""
        residuals = predictions - targets
        return residuals**2 / 2, residuals

    def hvp(self, x: Array, v: Array) -> Array:
        product = self.matrix.transposed_times(self.matrix.times(v))
        return product if self.ridge is None else product + self.ridge * v

    def hessian_diagonal(self, x: Array) -> Array:
        squares = self.matrix.column_squares(jnp.ones_like(self.target))
        return squares if self.ridge is None else squares + self.ridge

    def newton_direction(self, x: Array, grad: Array, rtol: Scalar) -> Array:
        return self.correction(x, grad).vector

    def stacked(self) -> tuple[Array, Array]:
        """The same problem as one tall system, the ridge being extra rows."""
        zeros = jnp.zeros_like(self.x0)
        rows = jnp.diag(zeros if self.ridge is None else jnp.sqrt(self.ridge))
        return jnp.concatenate([self.matrix.dense(), rows]), jnp.concatenate([self.target, zeros])

    @property
    def can_factor(self) -> bool:
        rows, dim = self.matrix.shape
        fits = isinstance(self.matrix, Dense) or rows * dim <= _MAX_FILLED_ENTRIES
        return not self.is_diagonal and dim <= MAX_FACTORED_DIM and fits

    def factored(self) -> Self:
        if self.factors is not None or not self.can_factor:
            return self
        noise = Noise(0, self.matrix.shape[0], self.floor)
        return dataclasses.replace(self, factors=pseudoinverse(*self.stacked(), noise))

    def correction(self, x: Array, grad: Array, radius: Scalar = jnp.inf) -> Correction:
        if isinstance(self.matrix, Diagonal):
            scales = self.matrix.values
            vector = jnp.where(scales > 0, (scales * x - self.target) / scales, 0)
            return Correction(vector, jnp.asarray(True))
        if self.factors is not None:
            is_resolved = self.factors.is_resolved & (not self.hides_a_column)
            return Correction(self.factors.error(x), is_resolved)
        if not self.can_factor:
            return conjugate_gradients(partial(self.hvp, x), grad, x, radius, value=self.value(x))
        unwanted = Correction(0 * x, jnp.asarray(False))
        return lax.cond(radius >= 0, lambda: self.factored().correction(x, grad), lambda: unwanted)

    def at_rest(self, modes: Array) -> Self:
        return dataclasses.replace(
            self, target=jnp.where(modes, self.matrix.times(self.x0), self.target)
        )

    def diagonalised(self) -> Diagonalised:
        if isinstance(self.matrix, Diagonal):
            return Diagonalised(
                self, None, trees.max_abs(self.matrix.values) * trees.norm(self.target)
            )
        matrix, target = self.stacked()
        left, scales, right = jnp.linalg.svd(matrix, full_matrices=False)
        left, scales, vectors = left[:, ::-1], scales[::-1], right[::-1].T
        # Columns that cancel are a flat direction; a column that is merely small is not.
        uncancelled = jnp.linalg.norm(matmul(abs(matrix), abs(vectors)), axis=0)
        scales = jnp.where(scales <= ROUNDING * trees.epsilon(scales) * uncancelled, 0, scales)
        reachable = matmul(target, left)
        floor = self.floor + jnp.sum((target - matmul(left, reachable)) ** 2) / 2
        x0, minimiser = self.points_in(vectors)
        diagonal = LeastSquares(x0, Diagonal(scales), reachable, floor, None, minimiser=minimiser)
        return Diagonalised(diagonal, vectors, scales[-1] * trees.norm(target), scales / scales[-1])


def features(X: Any, dtype: np.dtype) -> tuple[Any, Any]:
    """X checked: with all the digits that it came with, and in the working precision."""
    X = data.real_matrix("X", X, data.given_dtype(X, dtype), finite=False)
    if X.ndim != 2:
        raise ValueError(f"X must have a row per sample and a column per feature, not {X.shape}")
    return X, data.real_matrix("X", X, dtype)


def ridge_weights(l2: Scalar, dim: int, dtype: np.dtype, intercept: bool) -> Array:
    """The penalty on each unknown."""
    penalised = (np.arange(dim) < dim - intercept).astype(dtype)
    return data.own_copy(data.real_array("l2", checks.at_least("l2", l2, 0), dtype) * penalised)


def least_squares(
    X: Any,
    y: Any,
    l2: Scalar = 0,
    intercept: bool = False,
    *,
    x0: Any = None,
    batch_size: int | None = None,
    replace: bool = True,
    seed: int = 0,
) -> Any:
    """The problem ‖Xw − y‖²/2N + l2‖w‖²/2, for N rows.

    Tall dense data is reduced to d × d by QR, once, so a step costs the same for any N.
    Wide, sparse and traced data is used as it is.

    Args:
        X: dense or sparse, a row per sample.
        y: the targets.
        l2: the ridge penalty.
        intercept: adds a last entry to w, which is not penalised.
        x0: zero by default.
        batch_size: each step sees this many rows. `replace` and `seed` are those of `objective`.

    >>> import jaxgd
    >>> print(f"{jaxgd.least_squares([[1], [2]], [1, 4])([1.0]):.3f}")
    1.000
    """
    dtype = data.common_dtype(X, y, x0)
    given, X = features(X, dtype)
    rows, dim = X.shape[0], X.shape[1] + bool(intercept)
    given_y = data.real_vector("y", y, rows, data.given_dtype(y, dtype), finite=False)
    y = data.real_vector("y", given_y, rows, dtype)
    floor, ones, reducible = 0.0, None, dim < rows and dim <= MAX_EIGENBASIS_DIM
    each_row, each_target = X, y
    centred: Centred | None
    if isinstance(X, np.ndarray) and isinstance(y, np.ndarray) and reducible:
        centred = centring.reduced(given, given_y)
        factor = centring.uncentred_factor(centred, bool(intercept))
        X, y, floor = factor[:dim, :dim], factor[:dim, dim], factor[dim, dim] ** 2 / 2
        ones = np.append(factor[:dim, -1], np.linalg.norm(factor[dim:, -1]))
    else:
        is_plain = centring.is_well_scaled(given) and not centring.has_offset(given_y)
        centred = None if is_plain else centring.centred(given, dtype, given_y)
        X, y = (data.with_ones(X) if intercept else X) / rows**0.5, y / rows**0.5
    problem = LeastSquares(
        matrix=data.on_device(X.astype(dtype)),
        x0=start_vector("x0", x0, dim, dtype),
        target=data.own_copy(y.astype(dtype)),
        floor=data.own_copy(np.asarray(floor, dtype)),
        centred=centred,
        hides_a_column=bool(intercept) and centred is not None and centred.is_lost_in(dtype),
        ridge=ridge_weights(l2, dim, dtype, intercept),
        start_given=x0 is not None,
        intercept=bool(intercept),
        ones=None if ones is None else jnp.asarray(ones.astype(dtype)),
    )
    if batch_size is None:
        return problem
    each_row = data.with_ones(each_row) if intercept else each_row
    targets = data.own_copy(each_target)
    return MinibatchRegression.of(problem, each_row, targets, batch_size, seed, replace)


def linear_system(A: Any, b: Any, *, x0: Any = None) -> LeastSquares:
    """The problem ½‖Ax − b‖², for a system that has a solution, so that the optimal value is 0.

    Args:
        A: dense or sparse, of any shape.
        b: the right-hand side.
        x0: zero by default; a multiplicative method picks a small positive start instead.

    >>> import jaxgd
    >>> print(jaxgd.linear_system([[1, 2]], [3])([0, 0]))
    4.5
    """
    dtype = data.common_dtype(A, b, x0)
    A = data.real_matrix("A", A, dtype)
    if A.ndim != 2:
        raise ValueError(f"A must be a matrix, but its shape is {A.shape}")
    return LeastSquares(
        x0=start_vector("x0", x0, A.shape[1], dtype),
        matrix=data.on_device(A),
        target=data.own_copy(data.real_vector("b", b, A.shape[0], dtype)),
        floor=jnp.zeros((), dtype),
        ridge=None,
        start_given=x0 is not None,
    )
