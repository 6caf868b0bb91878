"""The data of a regression, centred before it is rounded to the working precision.

Rounding first would lose a timestamp's seconds, and no later change of variables brings them back.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg
import scipy.sparse
from jax import Array

from jaxgd import checks, trees
from jaxgd.problems import data
from jaxgd.problems.matrices import Dense, Stored

_QR_BLOCK_ENTRIES = 8000
_SAMPLE_ROWS, _ORIGIN_ROWS = 500, 32
_LEAST_EIGENVALUE = 1e-3  # of the Gram matrix of unit columns, which then costs three digits
_SAFE_RANGE = 1e200  # a sum of squares within this factor of 1 has lost nothing to underflow
_UNIT_RANGE = 16  # a column is well scaled if its largest entry is within this factor of 1
_MOST_OFFSET = 4  # and is at most this multiple of its range


class Centred(NamedTuple):
    """The features less their means, and then a column of ones.

    Concrete statistics, and data that QR has reduced, stay on the host in float64.

    Attributes:
        matrix: its rows are weighted like those of the problem's own matrix.
        means: what was subtracted. It is 0 for a sparse column that is mostly zeros.
        spreads: the root mean square of what is left.
        epsilon: the machine epsilon that the features came with.
        rows: how many samples there are.
        target: of least squares, less `target_mean`.
        floor: the part of the loss that the reduction took out.
    """

    matrix: Stored
    means: Any
    spreads: Any
    epsilon: Any
    rows: Any
    target: Any = None
    target_mean: Any = 0.0
    floor: Any = 0.0

    def is_needless(self, intercept: bool) -> bool:
        """Whether the columns are known to be of one size, and nothing to have a large offset."""
        if checks.is_traced(self):
            return False
        means, spreads = np.asarray(self.means), np.asarray(self.spreads)
        sizes = np.append(np.hypot(means, spreads), [1.0] * intercept)
        is_offset = (spreads > 0) & (abs(means) > _MOST_OFFSET * spreads)
        is_alike = (sizes == 0) | (_UNIT_RANGE * sizes >= sizes.max())
        target = np.asarray(0.0 if self.target is None else self.target, float)
        spread = np.sqrt(np.sum(target**2) + 2 * float(self.floor))
        return (
            is_alike.all() and not is_offset.any() and abs(self.target_mean) <= _UNIT_RANGE * spread
        )

    def is_lost_in(self, dtype: np.dtype) -> bool:
        """Whether some column is known to vary by no more than a few dozen ulps of its mean."""
        if checks.is_traced(self.spreads):
            return False
        rounding = 64 * np.finfo(dtype).eps * abs(self.means)
        return bool(np.any((self.spreads > 0) & (self.spreads < rounding)))

    def rounded(self, dtype: np.dtype) -> "Centred":
        """In the working precision."""

        def rounded(leaf: Any) -> Any:
            if not isinstance(leaf, Array):
                return np.asarray(leaf, dtype)
            return trees.as_dtype(leaf, dtype) if leaf.dtype.kind == "f" else leaf

        return jax.tree.map(rounded, self)


def _is_offset(low: Any, high: Any) -> Any:
    return (low < high) & (np.maximum(-low, high) > _MOST_OFFSET * (high - low))


def has_offset(y: Any) -> bool:
    """Whether a vector is far from zero beside its range. A traced one may be."""
    return checks.is_traced(y) or bool(_is_offset(y.min(), y.max()))


def is_well_scaled(X: Any) -> bool:
    """Whether each column appears to be of about unit size, with no offset to speak of."""
    if checks.is_traced(X):
        return False
    if scipy.sparse.issparse(X):
        low, high = X.min(axis=0).toarray(), X.max(axis=0).toarray()
    else:
        sample = X[:: 1 + len(X) // _SAMPLE_ROWS]
        low, high = sample.min(axis=0), sample.max(axis=0)
        for column in np.flatnonzero(low == high):  # the sample shows nothing of its spread
            low[column], high[column] = X[:, column].min(), X[:, column].max()
    sizes = np.maximum(-low, high)
    is_unit = (sizes == 0) | ((sizes >= 1 / _UNIT_RANGE) & (sizes <= _UNIT_RANGE))
    return bool(np.all(is_unit & ~_is_offset(low, high)))


def _less_mean(array: Any) -> tuple[Any, Any]:
    """The array less the mean of its rows, and that mean. A constant leaves exact zeros."""
    first = data.constant(array[:1]) if checks.is_traced(array) else array[:1].astype(float)
    array = array - first
    mean = data.constant(array).mean(axis=0, keepdims=True)
    array -= mean
    return array, (first + mean)[0]


def _sparse_less_mean(X: Any) -> tuple[Any, np.ndarray]:
    """Only columns that are half full are centred. The others' means are below their spread."""
    X = X.tocsc().astype(float)
    is_full = 2 * np.diff(X.indptr) > X.shape[0]
    means = np.zeros(X.shape[1])
    full, means[is_full] = _less_mean(X[:, is_full].toarray())
    joined = scipy.sparse.hstack([scipy.sparse.csc_array(full), X[:, ~is_full]], format="csc")
    return joined[:, np.argsort(np.argsort(~is_full, kind="stable"))], means


def centred(X: Any, dtype: np.dtype, y: Any = None) -> Centred:
    """With a target y the rows are divided by √N, as least squares has them."""
    rows, epsilon = X.shape[0], float(np.finfo(X.dtype).eps)
    if scipy.sparse.issparse(X):
        X, means = _sparse_less_mean(X)
        spreads = np.sqrt(X.power(2).sum(axis=0) / rows)
    else:
        X, means = _less_mean(X)
        spreads = data.column_norms(data.constant(X)) / rows**0.5
    X = data.with_ones(X)
    if y is None:
        return Centred(data.on_device(X.astype(dtype)), means, spreads, epsilon, float(rows))
    y, mean = _less_mean(y)
    matrix, target = ((part / rows**0.5).astype(dtype) for part in (X, y))
    return Centred(
        data.on_device(matrix), means, spreads, epsilon, float(rows), data.own_copy(target), mean
    )


def reduced(X: np.ndarray, y: np.ndarray) -> Centred:
    """`centred`, with QR taking tall data down to a row for each column."""
    (rows, features), sample = X.shape, slice(None, None, 1 + len(X) // _ORIGIN_ROWS)
    origin = _less_mean(np.column_stack([X[sample], y[sample]]))[1]
    parts = np.broadcast_to(1.0, (rows, 1)), X, y[:, None]
    factor = _cholesky_factor(parts, np.append(0, origin))
    factor = _householder_factor(parts, np.append(0, origin)) if factor is None else factor
    factor = np.pad(factor / rows**0.5, [(0, features + 2 - len(factor)), (0, 0)])
    means, spread = origin + factor[0, 1:] / factor[0, 0], factor[1:-1, 1:-1]
    return Centred(
        matrix=Dense(scipy.linalg.block_diag(spread, 1.0)),
        means=means[:-1],
        spreads=data.column_norms(spread),
        epsilon=float(np.finfo(X.dtype).eps),
        rows=float(rows),
        target=np.append(factor[1:-1, -1], 0),
        target_mean=means[-1],
        floor=factor[-1, -1] ** 2 / 2,
    )


def uncentred_factor(found: Centred, intercept: bool) -> np.ndarray:
    """From `reduced` data, R of the QR decomposition of [X, any intercept, y, ones] over √N."""
    features = len(found.means)
    dim = features + intercept
    triangle = np.zeros((dim + 2, dim + 2))
    triangle[:features, :features] = found.matrix.values[:-1, :-1]
    triangle[:features, dim], triangle[dim, dim] = found.target[:-1], np.sqrt(2 * found.floor)
    means = np.concatenate([found.means, [1.0] * intercept, [found.target_mean, 1]])
    return scipy.linalg.lapack.dtpqrt(0, min(dim + 2, 32), triangle, means[None, :])[0]


def _blocks(parts: tuple[np.ndarray, ...], origin: Any) -> Iterator[np.ndarray]:
    """The parts side by side, less a row `origin`, in float64 and in pieces that stay in cache."""
    columns = sum(part.shape[1] for part in parts)
    rows = max(_QR_BLOCK_ENTRIES // columns, 8 * columns)
    for first in range(0, len(parts[0]), rows):
        pieces = [part[first : first + rows] for part in parts]
        block = np.concatenate(pieces, 1, out=np.empty((len(pieces[0]), columns), order="F"))
        block -= origin
        yield block


def _cholesky_factor(parts: tuple[np.ndarray, ...], origin: Any) -> np.ndarray | None:
    """R of the QR decomposition of `_blocks`, from their Gram matrix, which is far quicker.

    That squares the condition number, so the result is None unless the columns are far from
    dependent.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        gram: Any = sum(scipy.linalg.blas.dsyrk(1, b, trans=1) for b in _blocks(parts, origin))
    squares = np.diag(gram)
    if not np.all((squares > _SAFE_RANGE**-1) & (squares < _SAFE_RANGE)):
        return None
    if scipy.linalg.lapack.dpotrf(gram - _LEAST_EIGENVALUE * np.diag(squares))[1]:
        return None
    return scipy.linalg.lapack.dpotrf(gram)[0]


def _householder_factor(parts: tuple[np.ndarray, ...], origin: Any = 0) -> np.ndarray:
    """R of the QR decomposition of `_blocks`, for any columns.

    The blocks are joined in a tree, since rounding that builds up along a million rows would hide
    a dependent column.
    """
    factors = []
    for block in _blocks(parts, origin):
        packed = scipy.linalg.lapack.dgeqrf(block, lwork=64 * block.shape[1], overwrite_a=True)[0]
        factors.append(np.triu(packed[: block.shape[1]]))
    return factors[0] if len(factors) == 1 else _householder_factor((np.vstack(factors),))
