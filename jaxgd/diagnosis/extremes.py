"""The curvature of a problem that is too large to decompose, from Hessian products."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.linalg import lu_factor, lu_solve
from scipy.sparse.linalg import LinearOperator, eigsh, lobpcg

from jaxgd import tracing
from jaxgd.diagnosis.findings import Finding, too_few_rows, uneven_scales
from jaxgd.diagnosis.roots import condition_number
from jaxgd.problems.base import Problem
from jaxgd.problems.matrices import Operator
from jaxgd.problems.vector import VectorProblem
from jaxgd.theory.spectra import spectrum

_WORK = 4 * 10**9  # entries read by one search for eigenvalues: a few seconds' worth
_MOST_FOR_EIGENVALUES = 4096  # unknowns, for which a few dense factorisations are affordable
_TOLERANCE = 1e-4


class Extremes(NamedTuple):
    eigenvalues: np.ndarray  # the least and the greatest
    settled: bool
    findings: list[Finding]
    sizes: np.ndarray | None = None  # the square roots of the Hessian's diagonal
    rescaled: np.ndarray | None = None  # the extremes once those are evened out


def entries(problem: Problem) -> int:
    """How many numbers a gradient or a Hessian product reads, at least."""
    return sum(np.size(leaf) for leaf in jax.tree.leaves(problem))


def extremes(problem: Problem, names: Sequence[str]) -> Extremes:
    """`problem` has one vector of unknowns."""
    rows, dim = problem.matrix.shape if isinstance(problem, VectorProblem) else (0, 0)
    if rows < dim and not np.any(np.asarray(getattr(problem, "ridge", None), float) > 0):
        (_, greatest), settled = _ends(problem, which="max")
        return Extremes(np.array([0, greatest]), settled, [too_few_rows(rows, dim)])
    (ends, settled), sizes, rescaled = _ends(problem), _sizes(problem), None
    if sizes is not None:
        rescaled, is_known = _surest_ends(problem, preconditioner="jacobi")
        if rescaled[0] > 0 and not (settled and ends[0] > 0):
            ends[0], settled = _least_eigenvalue(problem, sizes, rescaled[0])
    if not settled and problem.x0.size <= _MOST_FOR_EIGENVALUES:
        ends, settled = _ends(problem, exact=True)
    message = "The extreme eigenvalues have not settled, so κ may be greater than shown."
    findings = [] if settled else [Finding("unsolved", (), message)]
    if sizes is None or rescaled is None or rescaled[0] <= 0:
        return Extremes(ends, settled, findings)
    findings += uneven_scales(names, sizes, condition_number(ends), condition_number(rescaled))
    return Extremes(ends, settled, findings, sizes, rescaled if is_known else None)


def _budget(problem: Problem) -> int:
    """A product of a small sparse matrix costs far more than its entries."""
    return int(np.clip(_WORK // entries(problem), 300, 20_000))


def _ends(problem: Problem, **options: Any) -> tuple[np.ndarray, bool]:
    """The least and the greatest eigenvalue, and whether they have settled."""
    budget = _budget(problem) if isinstance(problem, VectorProblem) else None
    ends = spectrum(problem, tol=_TOLERANCE, max_products=budget, **options)
    least = min(float(ends.min), 0) if ends.kappa == np.inf else float(ends.min)
    # A method that is tuned for too small an L would diverge.
    greatest = ends.max + ends.max_error if ends.max_error <= _TOLERANCE * ends.max else ends.max
    return np.array([least, greatest], float), bool(ends.converged)


def _surest_ends(problem: Problem, **options: Any) -> tuple[np.ndarray, bool]:
    ends, settled = _ends(problem, **options)
    if settled or problem.x0.size > _MOST_FOR_EIGENVALUES:
        return ends, settled
    return _ends(problem, exact=True, **options)


def _sizes(problem: Problem) -> np.ndarray | None:
    """The roots of the Hessian's diagonal, if that is positive, uneven and cheap to find."""
    if not isinstance(problem, VectorProblem) or isinstance(problem.matrix, Operator):
        return None
    diagonal = np.asarray(_diagonal(problem), float)
    return np.sqrt(diagonal) if 0 < diagonal.min() < 0.98 * diagonal.max() else None


@tracing.jit
def _diagonal(problem: Problem) -> Any:
    return problem.hessian_diagonal(problem.x0)


@tracing.jit
def _hessian(problem: Problem) -> Any:
    return problem.hessian(problem.x0)


@tracing.jit
def _product(problem: Problem, v: Any) -> Any:
    return problem.hvp(problem.x0, v)


def _least_eigenvalue(problem: Problem, sizes: np.ndarray, floor: float) -> tuple[float, bool]:
    """An estimate from above, and whether it has settled.

    With H = DSD, the least eigenvalue of H is one over the greatest θ in D⁻²y = θSy. The sizes D
    put it beyond the reach of Lanczos on H, but do not slow this search. `floor` is S's least.
    """
    weights = (sizes.min() / sizes) ** 2
    start = (weights * np.random.default_rng(0).normal(size=sizes.size))[:, None]
    if sizes.size <= _MOST_FOR_EIGENVALUES:
        factors = lu_factor(np.asarray(_hessian(problem), float) / np.outer(sizes, sizes))
        roots = np.sqrt(weights)
        inverse = LinearOperator(
            2 * sizes.shape, lambda y: roots * lu_solve(factors, roots * y), dtype=float
        )
        (theta,), _ = eigsh(inverse, 1, v0=start.ravel(), tol=_TOLERANCE)
        return float(sizes.min() ** 2 / theta), True

    def rescaled(y: np.ndarray) -> np.ndarray:
        product = _product(problem, (y.ravel() / sizes).astype(problem.x0.dtype))
        return (np.asarray(product, float) / sizes)[:, None]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # the residual below says the same
        (theta,), y = lobpcg(
            lambda y: weights[:, None] * y,
            start,
            rescaled,
            tol=_TOLERANCE / 10,
            maxiter=min(_budget(problem), 1000),
        )
    residual = np.linalg.norm(weights[:, None] * y - theta * rescaled(y))
    return float(sizes.min() ** 2 / theta), bool(residual <= 10 * _TOLERANCE * theta * floor**0.5)
