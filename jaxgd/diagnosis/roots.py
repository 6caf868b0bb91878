"""Hessians held as a root F, with H = FᵀF, on the host.

Forming H would square the condition number of the data and lose the small eigenvalues, which
are the ones that a diagnosis is about.
"""

from functools import cached_property
from typing import Any, Self

import numpy as np

from jaxgd.problems.matrices import Units


def resolution(dtype: Any) -> float:
    """The share of a column that rounding may account for."""
    return max(8 * float(np.finfo(dtype).eps), 1e-13)


def unit_columns(matrix: np.ndarray) -> np.ndarray:
    sizes = np.linalg.norm(matrix, axis=0)
    return matrix / np.where(sizes > 0, sizes, 1)


def rank_of(values: np.ndarray, noise: float) -> int:
    """The rank, from decreasing singular values."""
    return int(np.sum(values > noise * values[0]))


class Root:
    """A root F. Its decompositions are most of the work of a diagnosis, so each is made once."""

    def __init__(self, matrix: np.ndarray, rank: int) -> None:
        self.matrix, self.rank = matrix, rank

    @classmethod
    def of(cls, matrix: np.ndarray, noise: float) -> Self:
        """The rank is that of unit columns, so that their units cannot pass for dependence."""
        root = cls(matrix, min(matrix.shape))
        root.rank = root.with_unit_columns.rank = rank_of(root.with_unit_columns._svd[1], noise)
        return root

    @classmethod
    def of_hessian(cls, hessian: Any) -> Self | None:
        """The root of a Hessian; None if that has a negative eigenvalue."""
        noise = 8 * float(np.finfo(hessian.dtype).eps)
        hessian = np.asarray(hessian, float)
        sizes = np.sqrt(abs(np.diag(hessian)))
        units = np.where(sizes > 0, sizes, 1)
        values, vectors = np.linalg.eigh(hessian / np.outer(units, units))
        curved = abs(values) > noise * values[-1]
        if np.any(values[curved] < 0):
            return None
        values, right = np.sqrt(abs(values) * curved)[::-1], vectors.T[::-1] * (sizes > 0)
        unit = Root(values[:, None] * right, int(curved.sum()))
        root = cls(unit.matrix * sizes, unit.rank)
        unit._svd, root.with_unit_columns = (np.eye(len(values)), values, right), unit
        return root

    def in_units(self, units: Units) -> "Root":
        """The root in the variables z, where x = units.original(z)."""
        scales, means = units
        return Root((self.matrix - np.outer(self.matrix[:, -1], means)) / scales, self.rank)

    def out_of_units(self, units: Units) -> "Root":
        """The inverse of `in_units`."""
        scaled = self.matrix * units.scales
        return Root(scaled + np.outer(scaled[:, -1], units.means), self.rank)

    @cached_property
    def with_unit_columns(self) -> "Root":
        return Root(unit_columns(self.matrix), self.rank)

    @cached_property
    def _svd(self) -> Any:
        return np.linalg.svd(self.matrix, full_matrices=False)

    def decomposed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The singular value decomposition, less the flat directions."""
        left, values, right = self._svd
        kept = slice(min(self.rank, np.count_nonzero(values)))
        return left[:, kept], values[kept], right[kept]

    def eigenvalues(self) -> np.ndarray:
        """The eigenvalues of H, in increasing order."""
        values = self._svd[1][: self.rank]
        return np.append(np.zeros(self.matrix.shape[1] - len(values)), values[::-1] ** 2)

    def kappa(self) -> float:
        """κ over the directions that are not flat, since descent never moves along the others."""
        return condition_number(self.eigenvalues()[-self.rank :])


def condition_number(eigenvalues: np.ndarray) -> float:
    return float(eigenvalues[-1]) / float(eigenvalues[0]) if eigenvalues[0] > 0 else np.inf
