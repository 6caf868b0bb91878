"""Logistic regression."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgd import checks, trees
from jaxgd.krylov import Correction, conjugate_gradients
from jaxgd.oracle import Evaluation
from jaxgd.problems import centring, data
from jaxgd.problems.base import Attainment
from jaxgd.problems.least_squares import features, ridge_weights
from jaxgd.problems.matrices import Dense
from jaxgd.problems.minibatch_regression import MinibatchRegression
from jaxgd.problems.vector import VectorProblem, start_vector
from jaxgd.trees import Scalar, matmul


class Logistic(VectorProblem):
    """See `logistic`."""

    signs: Array
    ridge: Array

    may_lack_minimiser: ClassVar[bool] = True

    def margins(self, x: Array) -> Array:
        return self.signs * self.matrix.times(x)

    @staticmethod
    def row_losses(predictions: Array, signs: Array) -> tuple[Array, Array]:
        """Each row's loss, and its slope in the prediction."""
        margins = signs * predictions
        return jax.nn.softplus(-margins), -signs * jax.nn.sigmoid(-margins)

    def evaluate(self, x: Array) -> Evaluation:
        losses, slopes = self.row_losses(self.matrix.times(x), self.signs)
        grad = self.matrix.transposed_times(slopes / len(slopes)) + self.ridge * x
        return Evaluation(jnp.mean(losses) + jnp.sum(self.ridge * x * x) / 2, grad)

    def _weights(self, x: Array) -> Array:
        margins = self.margins(x)
        return jax.nn.sigmoid(margins) * jax.nn.sigmoid(-margins) / len(margins)

    def hvp(self, x: Array, v: Array) -> Array:
        return (
            self.matrix.transposed_times(self._weights(x) * self.matrix.times(v)) + self.ridge * v
        )

    def hessian(self, x: Array) -> Array:
        return self._hessian(x, x.dtype)

    def rough_hessian(self, x: Array) -> Array:
        return self._hessian(x, np.dtype(np.float32))

    def _hessian(self, x: Array, dtype: np.dtype) -> Array:
        rows = (jnp.sqrt(self._weights(x))[:, None] * self.matrix.dense()).astype(dtype)
        return matmul(rows.T, rows) + jnp.diag(self.ridge.astype(dtype))

    def correction(self, x: Array, grad: Array, radius: Scalar = jnp.inf) -> Correction:
        """A residual r leaves an error of at most ‖r‖/l2, so the solve may stop early."""
        rtol = jnp.where(radius < jnp.inf, self.ridge.min() * radius / (8 * trees.norm(grad)), 0)
        return conjugate_gradients(partial(self.hvp, x), grad, x, radius, rtol, value=self.value(x))

    def hessian_diagonal(self, x: Array) -> Array:
        return self.matrix.column_squares(self._weights(x)) + self.ridge

    def smoothness(self) -> Array:
        """L: the largest eigenvalue of XᵀX/4N plus the ridge, which is the Hessian at zero."""
        return jnp.linalg.eigvalsh(self.hessian(jnp.zeros_like(self.x0)))[-1]

    def attainment(self, x: Array, correction: Callable[[Array], Correction]) -> Attainment:
        """Read from how a Newton step would change the margins.

        If it raises none by as much as 1, the weights it leaves on the rows are positive and
        balance, which rules out separation. If it lowers none, it is a separating direction.
        """
        penalised = jnp.any(self.ridge > 0)
        found = correction(~penalised)
        step, complete = found.vector, found.complete
        gains = -self.margins(step)
        # The first bound is loose when the columns differ in size, the second when the rows do.
        bound = jnp.minimum(trees.norm(step) * self.matrix.row_norms(), gains.max())
        rounding = trees.epsilon(x) ** 0.5 * bound
        separates = jnp.all(gains >= -rounding) & (gains.max() > 0.5)
        escape = jnp.where(separates, -step, jnp.where(jnp.all(self.margins(x) > 0), x, 0))
        likely = penalised | (complete & (gains.max() < 0.5))
        return Attainment(likely, jnp.where(penalised, 0, escape))


def _signs(y: Any, rows: int, dtype: np.dtype) -> Array:
    if checks.is_traced(y):
        y = jnp.asarray(y)
        return data.real_vector("y", jnp.where(y == y.max(), 1, -1), rows, dtype)
    y = np.asarray(y)
    if y.dtype.kind == "f":
        checks.finite("y", y)
    try:
        labels = np.unique(y)
    except TypeError:
        raise ValueError("y has missing labels, or labels of different types") from None
    if len(labels) != 2:
        shown = ", ".join(map(repr, labels[:4].tolist())) + ", ..." * (len(labels) > 4)
        raise ValueError(f"y must have exactly two labels, but it has {len(labels)}: {shown}")
    return data.own_copy(data.real_vector("y", np.where(y == labels[1], 1, -1), rows, dtype))


def logistic(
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
    """The mean cross-entropy of a linear classifier, plus l2‖w‖²/2. It is stable at any margin.

    Without a penalty, data that a plane separates has no minimiser. A run then never converges,
    and its message says why.

    Args:
        X: dense or sparse, a row per sample.
        y: any two labels; the larger is the positive class.
        l2: the ridge penalty.
        intercept: adds a last entry to w, which is not penalised.
        x0: zero by default.
        batch_size: each step sees this many rows. `replace` and `seed` are those of `objective`.

    >>> import jaxgd
    >>> problem = jaxgd.logistic([[1], [1], [1], [1]], ["yes", "yes", "yes", "no"])
    >>> print(f"{jnp.exp(jaxgd.solve(problem).x[0]):.3f}")
    3.000
    """
    dtype = data.common_dtype(X, x0)
    given, X = features(data.dense_if_faster(X), dtype)
    X = data.with_ones(X) if intercept else X
    rows, dim = X.shape
    problem = Logistic(
        x0=start_vector("x0", x0, dim, dtype),
        matrix=data.on_device(X),
        signs=_signs(y, rows, dtype),
        ridge=ridge_weights(l2, dim, dtype, intercept),
        centred=None if centring.is_well_scaled(given) else centring.centred(given, dtype),
        start_given=x0 is not None,
        intercept=bool(intercept),
    )
    if batch_size is None:
        return problem
    X = problem.matrix.values if isinstance(problem.matrix, Dense) else X
    return MinibatchRegression.of(problem, X, problem.signs, batch_size, seed, replace)
