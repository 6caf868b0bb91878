"""The curvature of each kind of problem: at its start, at its solution, and column by column."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.linalg import svdvals

from jaxgd import checks, tracing
from jaxgd.diagnosis.extremes import Extremes, extremes
from jaxgd.diagnosis.findings import Columns, Finding
from jaxgd.diagnosis.roots import Root, rank_of, resolution, unit_columns
from jaxgd.problems.base import MAX_EIGENBASIS_DIM, Problem
from jaxgd.problems.data import on_device
from jaxgd.problems.least_squares import LeastSquares, least_squares
from jaxgd.problems.logistic import Logistic
from jaxgd.problems.matrices import Dense, Units
from jaxgd.problems.objective import objective
from jaxgd.problems.quadratic import ConstantHessian
from jaxgd.problems.standardize import standardize
from jaxgd.problems.vector import VectorProblem
from jaxgd.solver.solve import solve
from jaxgd.status import Status

_MOST_DENSE_ENTRIES = 2**26
_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COLUMN = 50_000, 1000
_SEPARABLE = Finding(
    "separable",
    (),
    "The classes are separable, wholly or in part: the loss keeps falling as coefficients "
    "grow, so there is no minimiser to converge to. Add a penalty with l2.",
)


class LocalQuadratic(NamedTuple):
    """The loss near its minimum: ½‖root·(x − x₀) + residual‖², plus a constant."""

    root: Root
    residual: np.ndarray


class Curvature(NamedTuple):
    eigenvalues: np.ndarray  # at the start, increasing; only the two extremes of a large problem
    start: Root | None = None  # of the Hessian there, less any negative curvature; None if large
    local: LocalQuadratic | None = None  # None if no minimiser was found
    columns: Columns | None = None
    units: Units | None = None  # of the standardized variables
    obstacle: Finding | None = None  # why there is no local quadratic
    extremes: Extremes | None = None  # all that is known of a large problem


def in_one_vector(problem: Problem) -> Problem:
    """The same problem, with the numbers that a method works on as its only unknown."""
    if isinstance(problem, VectorProblem):
        centred = None if problem.changes_units else problem.centred
        return dataclasses.replace(
            problem, x0=problem.start, units=None, minimiser=None, centred=centred
        )
    if any(np.iscomplexobj(leaf) for leaf in jax.tree.leaves(problem.start)):
        raise TypeError("problem has complex unknowns; diagnose their real and imaginary parts")
    start, unravel = ravel_pytree(problem.start)
    return objective(lambda x, inner: inner.value(unravel(x)), start, args=(problem,))


def curvature(problem: Problem, names: Sequence[str], may_sample: bool) -> Curvature:
    """`problem` comes from `in_one_vector`."""
    if _is_large(problem):
        ends = extremes(problem, names)
        obstacle = _SEPARABLE if _fits_any_labels(problem) else None
        return Curvature(ends.eigenvalues, obstacle=obstacle, extremes=ends)
    if isinstance(problem, LeastSquares):
        return _of_least_squares(problem, names)
    if isinstance(problem, Logistic):
        return _of_logistic(problem, names, may_sample)
    return _of_function(problem, names)


def _is_large(problem: Problem) -> bool:
    """Whether a decomposition would take too long. That of wide data is as small as its rows."""
    if not isinstance(problem, VectorProblem):
        return problem.x0.size > MAX_EIGENBASIS_DIM
    rows, dim = problem.matrix.shape
    if dim <= MAX_EIGENBASIS_DIM:
        return not isinstance(problem.matrix, Dense) and rows * dim > _MOST_DENSE_ENTRIES
    return not (isinstance(problem, LeastSquares) and _has_few_rows(problem))


def _has_few_rows(problem: LeastSquares | Logistic) -> bool:
    """Whether the Hessian has a root that is quick to decompose. A penalty adds rows to it."""
    rows, dim = problem.matrix.shape
    is_quick = rows * dim <= _MOST_DENSE_ENTRIES and rows * rows * dim <= MAX_EIGENBASIS_DIM**3 * 2
    return rows < dim and is_quick and not _is_penalised(problem)


def _fits_any_labels(problem: Problem) -> bool:
    """Rows that are independent can be given any margins, so a plane separates the classes."""
    if not isinstance(problem, Logistic) or not _has_few_rows(problem):
        return False
    X = unit_columns(np.asarray(problem.matrix.dense(), float))
    return rank_of(svdvals(X), resolution(problem.x0.dtype)) == len(X)


def _is_penalised(problem: LeastSquares | Logistic) -> bool:
    return problem.ridge is not None and bool(np.any(np.asarray(problem.ridge)))


@tracing.jit
def _derivatives(problem: Problem, x: Any) -> tuple[Any, Any]:
    return problem.evaluate(x).grad, problem.hessian(x)


@tracing.jit
def standardized(problem: Any) -> tuple[Problem, Units]:
    """A regression as a problem in its standardized variables, and what those are."""
    standard = standardize(problem)
    return in_one_vector(standard), standard.units


def _standard_units(problem: Any) -> Units:
    return jax.tree.map(lambda part: np.asarray(part, float), standardized(problem)[1])


def _columns(data: LeastSquares, names: Sequence[str]) -> Columns:
    matrix, noise = np.asarray(data.matrix.dense(), float), resolution(data.x0.dtype)
    if not matrix.any():
        raise ValueError("every column of the data is zero, so there is nothing to fit")
    sizes, limit = abs(matrix).max(axis=0), float(np.finfo(data.x0.dtype).max) ** 0.45
    if (extreme := np.flatnonzero((sizes > limit) | ((sizes > 0) & (sizes < 1 / limit)))).size:
        first = int(extreme[0])
        raise ValueError(
            f"column {names[first]!r} has a size of {sizes[first]:.0e}, whose square "
            f"{data.x0.dtype} cannot work with; give it other units"
        )
    ones = matrix[:, -1] if data.intercept else None
    if ones is None and data.ones is not None:
        matrix, ones = np.pad(matrix, [(0, 1), (0, 0)]), np.asarray(data.ones, float)
    return Columns(Root.of(matrix, noise), names, noise, ones, data.intercept)


def _penalised(root: Root, problem: LeastSquares | Logistic) -> Root:
    if not _is_penalised(problem):
        return root
    stacked = np.vstack([root.matrix, np.diag(np.sqrt(np.asarray(problem.ridge, float)))])
    return Root.of(stacked, resolution(problem.x0.dtype))


def _at_start(root: Root) -> Curvature:
    return Curvature(root.eigenvalues(), root)


def _with_negative_curvature(hessian: Any) -> Curvature:
    values, vectors = np.linalg.eigh(np.asarray(hessian, float))
    return Curvature(
        values, Root(np.sqrt(values.clip(0))[:, None] * vectors.T, int(sum(values > 0)))
    )


def _of_least_squares(problem: LeastSquares, names: Sequence[str]) -> Curvature:
    columns = _columns(problem, names)
    root, target = _penalised(columns.root, problem), np.asarray(problem.target, float)
    target = np.pad(target, (0, len(root.matrix) - len(target)))
    local = LocalQuadratic(root, root.matrix @ np.asarray(problem.x0, float) - target)
    return _at_start(root)._replace(local=local, columns=columns, units=_standard_units(problem))


def _of_logistic(problem: Logistic, names: Sequence[str], may_sample: bool) -> Curvature:
    """At zero, where it is greatest, the Hessian is a quarter of that of least squares."""
    X, signs = np.asarray(problem.matrix.dense()), np.asarray(problem.signs)
    data = dataclasses.replace(least_squares(X, signs), intercept=problem.intercept, centred=None)
    columns = _columns(data, names)
    root = _penalised(Root(columns.root.matrix / 2, columns.root.rank), problem)
    local, obstacle = None, None
    count = max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COLUMN * X.shape[1])
    if may_sample and len(X) > 2 * count:
        rows = np.sort(np.random.default_rng(0).choice(len(X), count, replace=False))
        sample: dict[str, Any] = {
            "matrix": on_device(X[rows]),
            "signs": signs[rows],
            "centred": None,
        }
        local, obstacle = _near_logistic_minimum(dataclasses.replace(problem, **sample), root.rank)
    # A sample of full rank that no plane separates shows that none separates the whole.
    if local is None or local.root.rank < root.rank:
        local, obstacle = _near_logistic_minimum(problem, root.rank)
    units = _standard_units(data)
    return _at_start(root)._replace(local=local, columns=columns, units=units, obstacle=obstacle)


def _near_logistic_minimum(
    problem: Logistic, rank: int
) -> tuple[LocalQuadratic | None, Finding | None]:
    """The minimum is found in standardized variables, where the Hessian keeps its digits."""
    local, obstacle = _solved(standardized(problem)[0])
    if local is not None:
        matrix = local.root.out_of_units(_standard_units(problem)).matrix
        local = local._replace(root=Root(matrix, min(local.root.rank, rank)))
    return local, obstacle


def _of_function(problem: Problem, names: Sequence[str]) -> Curvature:
    grad, hessian = _derivatives(problem, problem.x0)
    checks.finite("the gradient at the start", grad)
    checks.finite("the Hessian at the start", hessian)
    root, noise = Root.of_hessian(hessian), resolution(problem.x0.dtype)
    found = _with_negative_curvature(hessian) if root is None else _at_start(root)
    if isinstance(problem, ConstantHessian):
        local, obstacle = _near_quadratic_minimum(root, np.asarray(grad, float), noise)
    else:
        local, obstacle = _solved(problem)
    root = root if local is None else local.root
    columns = Columns(root, names, noise) if root is not None and root.rank else None
    return found._replace(local=local, columns=columns, obstacle=obstacle)


def _near_quadratic_minimum(
    root: Root | None, grad: np.ndarray, noise: float
) -> tuple[LocalQuadratic | None, Finding | None]:
    if root is None:
        message = "The matrix has a negative eigenvalue, so there is no minimum."
        return None, Finding("indefinite", (), message)
    sizes = np.linalg.norm(root.matrix, axis=0)
    grad = grad / np.where(sizes > 0, sizes, 1)
    left, values, right = root.with_unit_columns.decomposed()
    if np.linalg.norm(grad - right.T @ (right @ grad)) > noise**0.5 * np.linalg.norm(grad):
        message = "The loss slopes along a direction with no curvature, so there is no minimum."
        return None, Finding("unbounded", (), message)
    return LocalQuadratic(root, left @ (right @ grad / values)), None


def _solved(problem: Problem) -> tuple[LocalQuadratic | None, Finding | None]:
    solution = solve(problem)
    if solution.separable:
        return None, _SEPARABLE
    if solution.status != Status.CONVERGED:
        message = f"jaxgd.solve found no minimiser to forecast the way to. {solution.message}"
        return None, Finding("unsolved", (), message)
    root = Root.of_hessian(_derivatives(problem, solution.x)[1])
    if root is None:
        message = "Descent comes to rest where the curvature is negative. Start somewhere else."
        return None, Finding("indefinite", (), message)
    return LocalQuadratic(
        root, root.matrix @ (np.asarray(problem.x0, float) - np.asarray(solution.x))
    ), None
