"""Linear least squares by the singular value decomposition, and whether to trust its answer."""

from typing import Any, NamedTuple

import numpy as np

from jaxgd.problems import data
from jaxgd.problems.quadratic import ROUNDING
from jaxgd.trees import matmul

_SIGNIFICANT = 6  # standard errors
_MOST_ERROR = 1e-2  # that rounding the matrix may cause, as a share of the solution


class Noise(NamedTuple):
    """What is known of the data that a system stands for.

    Attributes:
        columns: the size of the rounding in each column, as the data came.
        rows: how many samples there were.
        floor: half the sum of squares that is not in the system.
    """

    columns: Any
    rows: Any
    floor: Any


class Pseudoinverse(NamedTuple):
    """A system, and the pseudoinverse of its matrix as `right` @ `left`.

    Attributes:
        is_resolved: the precision settles the solution. It does not if the rank is in doubt.
    """

    matrix: Any
    target: Any
    left: Any
    right: Any
    is_resolved: Any

    def error(self, x: Any) -> Any:
        """x less a solution. It comes from the residual, as a gradient loses κ's digits twice."""
        times = _product(self.matrix)
        return times(self.right, times(self.left, times(self.matrix, x) - self.target))


def _product(matrix: Any) -> Any:
    return np.matmul if isinstance(matrix, np.ndarray) else matmul


def pseudoinverse(matrix: Any, target: Any, noise: Noise) -> Pseudoinverse:
    """Factor a system, on the host if its matrix is NumPy's.

    The columns are first scaled to unit length, so that a small unit cannot pass for a lost rank.
    """
    xp, eps = data.array_module(matrix), float(np.finfo(matrix.dtype).eps)
    norms = data.column_norms(matrix)
    units = xp.where(norms > 0, norms, 1)
    left, scales, right = xp.linalg.svd(matrix / units[None, :], full_matrices=False)
    top, blur = scales[0], xp.where(norms > 0, noise.columns / units, 0)
    # Centring makes the rounding of a column with an offset larger than its size suggests.
    rounding = ROUNDING * xp.linalg.norm(right * blur[None, :], axis=1)
    doubtful = xp.maximum(ROUNDING * eps * top, xp.minimum(rounding, _MOST_ERROR**2 * top))
    kept = scales > doubtful
    inverse = xp.where(kept, 1 / xp.where(kept, scales, 1), 0)

    length = data.column_norms(target[:, None])[0]
    length = xp.where(length > 0, length, 1)
    along = _product(matrix)(target / length, left)
    residual = target / length - _product(matrix)(left, xp.where(kept, along, 0))
    misfit = (residual**2).sum() + 2 * noise.floor / length / length
    standard_error = xp.sqrt(misfit / noise.rows)
    # Dependent columns leave a gap in the spectrum, and what they drop explains nothing.
    least = xp.where(kept, scales, top).min()
    has_gap = kept | (least**2 >= doubtful * top)
    explains = abs(along) > _SIGNIFICANT * standard_error + eps**0.5 + rounding
    matters = ~kept & explains & (scales > ROUNDING * eps * top)
    size = xp.maximum(top * xp.linalg.norm(along * inverse), 1)
    kappa = top * inverse.max()
    error = eps * kappa * (1 + kappa * standard_error / size)
    is_resolved = has_gap.all() & ~matters.any() & (error <= _MOST_ERROR)
    right = right.T * inverse[None, :] / units[:, None]
    return Pseudoinverse(matrix, target, left.T, right, is_resolved)
