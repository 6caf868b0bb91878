"""Hessians held as a root F, with H = FᵀF, on the host.

Forming H would square the condition number of the data and lose the small eigenvalues, which
are the ones that a diagnosis is about.
"""

from typing import Any, NamedTuple, Self

import numpy as np


def resolution(dtype: Any) -> float:
    """The share of a column that rounding may account for."""
    return max(8 * float(np.finfo(dtype).eps), 1e-13)


def unit_columns(matrix: np.ndarray) -> np.ndarray:
    sizes = np.linalg.norm(matrix, axis=0)
    return matrix / np.where(sizes > 0, sizes, 1)


class Root(NamedTuple):
    matrix: np.ndarray
    rank: int

    @classmethod
    def of(cls, matrix: np.ndarray, noise: float) -> Self:
        """The rank is that of unit columns, so that their units cannot pass for dependence."""
        values = np.linalg.svd(unit_columns(matrix), compute_uv=False)
        return cls(matrix, int(np.sum(values > noise * values[0])))

    @classmethod
    def of_hessian(cls, hessian: Any) -> Self | None:
        """None if the Hessian has a negative eigenvalue."""
        noise = 8 * float(np.finfo(hessian.dtype).eps)
        hessian = np.asarray(hessian, float)
        sizes = np.sqrt(abs(np.diag(hessian)))
        units = np.where(sizes > 0, sizes, 1)
        values, vectors = np.linalg.eigh(hessian / np.outer(units, units))
        curved = abs(values) > noise * values[-1]
        if np.any(values[curved] < 0):
            return None
        return cls(np.sqrt(values * curved)[:, None] * vectors.T * sizes, int(curved.sum()))

    def in_basis(self, basis: np.ndarray) -> Self:
        """For the variables z, where x = basis @ z."""
        return self._replace(matrix=self.matrix @ basis)

    def with_unit_columns(self) -> Self:
        return self._replace(matrix=unit_columns(self.matrix))

    def decomposed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The singular value decomposition, less the flat directions."""
        left, values, right = np.linalg.svd(self.matrix, full_matrices=False)
        kept = slice(min(self.rank, np.count_nonzero(values)))
        return left[:, kept], values[kept], right[kept]

    def eigenvalues(self) -> np.ndarray:
        """Of H, in increasing order."""
        values = np.linalg.svd(self.matrix, compute_uv=False)[: self.rank]
        return np.append(np.zeros(self.matrix.shape[1] - self.rank), values[::-1] ** 2)

    def kappa(self) -> float:
        """Over the directions that are not flat, since descent never moves along the others."""
        return condition_number(self.eigenvalues()[-self.rank :])


def condition_number(eigenvalues: np.ndarray) -> float:
    return float(eigenvalues[-1]) / float(eigenvalues[0]) if eigenvalues[0] > 0 else np.inf
