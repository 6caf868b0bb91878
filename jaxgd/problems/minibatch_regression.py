"""Least squares and logistic regression on minibatches."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jaxgd import capacity, trees
from jaxgd.krylov import Correction
from jaxgd.oracle import Evaluation
from jaxgd.penalties import Penalty
from jaxgd.problems import data
from jaxgd.problems.base import Attainment, Problem
from jaxgd.problems.batches import Args, Rows, take_rows
from jaxgd.problems.matrices import Dense, Matrix, Rescaled, Sparse
from jaxgd.problems.training import Extent, Training, as_seed
from jaxgd.trees import Scalar, matmul

_NOISE_ROWS = 32
_MOST_GRAM_DIM = 32


class PaddedRows(NamedTuple):
    """A sparse matrix whose rows are padded with zeros to one length, so that any can be drawn."""

    values: Array
    columns: Array

    @classmethod
    def of(cls, matrix: Any) -> "PaddedRows":
        matrix = scipy.sparse.csr_array(matrix)
        lengths = np.diff(matrix.indptr)
        shape = len(lengths), max(1, int(lengths.max()))
        needed = 2 * shape[0] * shape[1] * (matrix.dtype.itemsize + 4)
        capacity.require(needed, "X, padded to its longest row", "leave out batch_size")
        is_entry = np.arange(shape[1])[None, :] < lengths[:, None]
        values, columns = np.zeros(shape, matrix.dtype), np.zeros(shape, np.int32)
        values[is_entry], columns[is_entry] = matrix.data, matrix.indices
        return cls(data.own_copy(values), data.own_copy(columns))


class _Moments(NamedTuple):
    """A minibatch of least squares: the numbers of its rows, XᵀX/b and Xᵀy/b."""

    rows: Array
    gram: Array
    target: Array


class MinibatchRegression(Training):
    """See `least_squares` and `logistic`. Its `args` are the rows of the data and their targets.

    Attributes:
        full_batch: the same regression on all the rows at once.
        is_reduced: that takes no longer with more rows, so it needs no sample.
    """

    full_batch: Any = eqx.field(kw_only=True)
    is_reduced: bool = eqx.field(kw_only=True, static=True)

    takes_minimiser: ClassVar[bool] = False

    @classmethod
    def of(
        cls, full_batch: Any, X: Any, targets: Array, batch_size: int, seed: int, replace: bool
    ) -> "MinibatchRegression":
        """X has any column of ones already."""
        return cls(
            x0=full_batch.x0,
            fn=None,  # type: ignore[arg-type]
            args=(PaddedRows.of(X) if scipy.sparse.issparse(X) else data.own_copy(X), targets),
            seed=as_seed(seed),
            batches=Rows.of(batch_size, X.shape[0], replace),
            start_given=full_batch.start_given,
            full_batch=full_batch,
            is_reduced=full_batch.matrix.shape[0] < X.shape[0],
        )

    @property
    def features(self) -> Array:
        """A dense row for each sample, in the variables that are optimised."""
        return self._matrix(self.args[0]).dense()

    @property
    def targets(self) -> Array:
        return self.args[1]

    @property
    def ridge(self) -> Array:
        return self.full_batch.ridge

    def _matrix(self, rows: Any) -> Matrix:
        if not isinstance(rows, PaddedRows):
            return Dense(rows)
        (count, length), units = rows.values.shape, self.full_batch.units
        places = jnp.repeat(jnp.arange(count, dtype=jnp.int32), length)
        matrix = Sparse(rows.values.ravel(), places, rows.columns.ravel(), (count, self.x0.size))
        return matrix if units is None else Rescaled(matrix, units)

    def in_units_of(self, standard: Any) -> Self:
        """With this standardized form of `full_batch`."""
        rows, targets = self.args
        if not isinstance(rows, PaddedRows):
            rows = Rescaled(Dense(rows), standard.units).dense()
        return dataclasses.replace(self, args=(rows, targets), full_batch=standard)

    def _on(self, args: Args, stream: int, count: Any) -> Problem:
        full = self.full_batch
        return _Batch(self.x0, self._matrix(args[0]), args[1], full.ridge, full.row_losses)

    def drawn(self, step: Array, sharing: int) -> Any:
        """Runs that share a minibatch of few features take a step sooner from its moments."""
        rows, dim = super().drawn(step, sharing), self.x0.size
        is_worth_it = dim <= min(_MOST_GRAM_DIM, 2 * sharing) and sharing > 1
        if not (is_worth_it and self.is_reduced):
            return rows
        X, y = take_rows(self.args, rows)
        return _Moments(rows, matmul(X.T, X) / len(y), matmul(y, X) / len(y))

    def for_step(self, step: Array, drawn: Any = None) -> Problem:
        if not isinstance(drawn, _Moments):
            return super().for_step(step, drawn)
        batch: Any = super().for_step(step, drawn.rows)
        return dataclasses.replace(batch, moments=drawn)

    def sampled(self) -> Self:
        return self if self.is_reduced else super().sampled()

    def traced(self, x: Any = None) -> Self:
        return dataclasses.replace(self, full_batch=self.full_batch.traced())

    @property
    def evaluation_cost(self) -> int:
        return 0 if self.is_reduced else super().evaluation_cost

    @property
    def _judged(self) -> Any:
        return self.full_batch if self.batches.is_whole else super()

    def value(self, x: Array) -> Array:
        return self._judged.value(x)

    def evaluate(self, x: Array) -> Evaluation:
        return self._judged.evaluate(x)

    def hvp(self, x: Array, v: Array) -> Array:
        return self._judged.hvp(x, v)

    def evaluate_with_noise(self, x: Array, extent: Extent | None) -> tuple[Array, Array, Array]:
        if not self.batches.is_whole:
            return super().evaluate_with_noise(x, extent)

        def noise(row: Args) -> Array:
            return trees.norm(self._on(row, 0, 0).evaluate(x).grad)

        chosen = np.unique(np.linspace(0, len(self.targets) - 1, _NOISE_ROWS).astype(np.int32))
        rows = take_rows(self.args, chosen[:, None])
        return *self.evaluate(x), jax.vmap(noise)(rows).max()

    def correction(self, x: Array, grad: Array, radius: Scalar = jnp.inf) -> Correction:
        return self.full_batch.correction(x, grad, radius)

    @property
    def may_lack_minimiser(self) -> bool:  # type: ignore[override]
        return self.full_batch.may_lack_minimiser

    def attainment(self, x: Array, correction: Callable[[Array], Correction]) -> Attainment:
        return self.full_batch.attainment(x, correction)

    def with_minimiser(self) -> Self:
        full_batch = self.full_batch.with_minimiser()
        return dataclasses.replace(self, full_batch=full_batch, minimiser=full_batch.minimiser)

    def gap(self, x: Array) -> Array:
        return self.full_batch.gap(x)

    def adapt(self, penalty: Penalty) -> Penalty:
        return self.full_batch.adapt(penalty)

    def params(self, x: Any) -> Array:
        return self.full_batch.params(x)

    @property
    def start(self) -> Array:
        return self.full_batch.start

    @property
    def changes_units(self) -> bool:
        return self.full_batch.changes_units

    def reported(self, params: Array) -> Array:
        return self.full_batch.reported(params)

    def starting_at(self, x0: Any) -> Self:
        full_batch = self.full_batch.starting_at(x0)
        return dataclasses.replace(self, x0=full_batch.x0, full_batch=full_batch, start_given=True)


class _Batch(Problem):
    """The mean loss of some rows, plus the ridge.

    Attributes:
        row_losses: from predictions and targets to each row's loss and its slope.
    """

    matrix: Matrix
    targets: Array
    ridge: Array
    row_losses: Callable[[Array, Array], tuple[Array, Array]] = eqx.field(static=True)
    moments: _Moments | None = None

    def value(self, x: Array) -> Array:
        return self.evaluate(x).value

    def evaluate(self, x: Array) -> Evaluation:
        losses, slopes = self.row_losses(self.matrix.times(x), self.targets)
        value = jnp.mean(losses) + jnp.sum(self.ridge * x * x) / 2
        if self.moments is None:
            grad = self.matrix.transposed_times(slopes / len(slopes))
        else:  # XLA fuses this sum into the step, where a product would be a kernel of its own
            grad = sum(self.moments.gram[i] * x[i] for i in range(x.size)) - self.moments.target
        return Evaluation(value, grad + self.ridge * x)
