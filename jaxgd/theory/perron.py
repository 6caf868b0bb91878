"""Arnoldi's method for many operators at once that keep matrices positive semidefinite.

The spectral radius of such an operator is an eigenvalue, its Perron root. It is all NumPy, and
arrays have a row for each operator.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

Operator: TypeAlias = Callable[[np.ndarray], np.ndarray]

_LARGEST_BASIS, _STEPS_BETWEEN_TESTS = 96, 4
_MOST_RESTARTS, _MOST_TRIALS, _SQUARINGS = 20, 100, 20


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("sp,sp->s", a, b)[:, None]


def _unit(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    norms = np.sqrt(_dots(vectors, vectors))
    return vectors / np.where(norms > 0, norms, 1), norms


def _arnoldi(
    operator: Operator, start: np.ndarray, weights: Operator, tol: float
) -> tuple[np.ndarray, np.ndarray]:
    """A combination of the Krylov basis, and its residual.

    `weights` finds it from the operator's matrix in that basis, in which `start` is the first axis.
    """
    most = min(_LARGEST_BASIS, start.shape[1])
    basis, matrix = _unit(start)[0][:, None], np.zeros((len(start), 0, 0))
    while True:
        size, grown = matrix.shape[2], min(matrix.shape[2] + _STEPS_BETWEEN_TESTS, most)
        basis = np.pad(basis, [(0, 0), (0, grown - size), (0, 0)])
        matrix = np.pad(matrix, [(0, 0), (0, grown + 1 - matrix.shape[1]), (0, grown - size)])
        for k in range(size, grown):
            vector, known = operator(basis[:, k]), basis[:, : k + 1]
            for _ in range(2):  # once leaves rounding along the basis
                along = known @ vector[:, :, None]
                matrix[:, : k + 1, k] += along[..., 0]
                vector -= (along.mT @ known)[:, 0]
            vector *= _dots(vector, vector) > 1e-28 * _dots(matrix[..., k], matrix[..., k])
            basis[:, k + 1], matrix[:, k + 1, k : k + 1] = _unit(vector)
        found = weights(matrix[:, :-1])
        residual = abs(matrix[:, -1, -1] * found[:, -1])
        if grown == most or not np.any(residual > tol):
            return (found[:, None] @ basis[:, :-1])[:, 0], residual


def weighted(weights: np.ndarray, operator: Operator) -> Operator:
    return lambda x: weights * operator(x)


def solve_shifted(operator: Operator, right: np.ndarray) -> np.ndarray:
    """The x with x = operator(x) + right, for a spectral radius under 1; NaN if it is not found."""

    def weights(matrix: np.ndarray) -> np.ndarray:
        identity = np.eye(matrix.shape[-1])
        return np.linalg.solve(identity - matrix, identity[None, :, :1])[..., 0]

    found, residual = _arnoldi(operator, right, weights, 1e-9)
    return np.where(residual[:, None] < 1e-4, found * _unit(right)[1], np.nan)


def _perron_weights(matrix: np.ndarray) -> np.ndarray:
    """The eigenvector over its eigenvalue, so that the residual is a relative one.

    It is a column of a high power, which takes a tenth of the time of `eig`. The shift puts the
    Perron root ahead of any negative one of its size.
    """
    power = matrix + abs(matrix[:, :1, :1]) / 2 * np.eye(matrix.shape[-1])
    for _ in range(_SQUARINGS // 2):
        power = _unit(power.reshape(len(power), -1))[0].reshape(power.shape)
        power = np.linalg.matrix_power(power, 4)
    vectors = _unit(power[:, :, 0])[0]
    return vectors / np.fmax(_unit((matrix @ vectors[..., None])[..., 0])[1], 1e-30)


def perron_vector(operator: Operator, start: np.ndarray) -> np.ndarray:
    """The eigenvector of the spectral radius, of unit length and on the side of `start`."""
    found = _arnoldi(operator, start, _perron_weights, 1e-5)[0]
    return _unit(found * np.sign(_dots(found, start)))[0]


def _crossing(rising: Operator, count: int, ends: tuple[float, float]) -> np.ndarray:
    """Where functions pass zero, or else the end that is nearest. It is the Illinois method."""
    a, b = (np.full((count, 1), float(end)) for end in ends)
    at_a, at_b = rising(a), rising(b)
    b, at_b = np.where(at_a >= 0, a, b), np.where((at_a >= 0) | (at_b <= 0), 0, at_b)
    for _ in range(_MOST_TRIALS):
        going = (abs(at_b) > 1e-9) & (abs(b - a) > 1e-9)
        if not going.any():
            break
        c = np.where(going, b - at_b * (b - a) / (at_b - at_a), b)
        at_c = np.where(going, rising(c), 0)
        passed = at_c * at_b < 0
        a, at_a, b, at_b = np.where(passed, b, a), np.where(passed, at_b, at_a / 2), c, at_c
    return b


def _log_quotient(weights: Operator, squares: np.ndarray, places: np.ndarray) -> np.ndarray:
    return np.log(np.fmin(np.fmax(_dots(weights(places), squares), 1e-100), 1e100))


def unit_radius(
    weights: Callable[[np.ndarray], Operator],
    symmetric: Operator,
    start: np.ndarray,
    ends: tuple[float, float],
) -> np.ndarray:
    """The place between the `ends` at which x ↦ K·symmetric(x) has a spectral radius of 1.

    `weights(rows)(places)` gives the vector K of those rows. The radius must rise with the place.
    If x is the eigenvector, symmetric(x) is the left one. Their Rayleigh quotient then gives the
    next place, with an error of the second order.
    """
    vectors, places = start.copy(), np.full((len(start), 1), np.inf)
    going = np.arange(len(start))
    for _ in range(_MOST_RESTARTS):
        own, left = weights(going), symmetric(vectors[going])
        squares = left**2 / _dots(left, vectors[going])
        found = _crossing(partial(_log_quotient, own, squares), len(going), ends)
        moved = abs(found - places[going])[:, 0] > 1e-4
        places[going], going = found, going[moved]
        if not going.size:
            break
        K = weights(going)(places[going])
        # Some of the start is kept, in case the operator has parts that do not mix.
        first = _unit(K * left[moved])[0] + _unit(start[going])[0] / 100
        vectors[going] = perron_vector(weighted(K, symmetric), first)
    return places
