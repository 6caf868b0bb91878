"""`diagnose`: from a problem to its report."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxgd import checks, trees
from jaxgd.diagnosis.curvature import curvature, in_one_vector
from jaxgd.diagnosis.findings import Finding
from jaxgd.diagnosis.forecasts import (
    Accuracy,
    Forecast,
    Reparametrisation,
    forecasts,
    reparametrisations,
)
from jaxgd.diagnosis.noise import with_noise
from jaxgd.diagnosis.report import Diagnosis
from jaxgd.diagnosis.roots import condition_number
from jaxgd.diagnosis.wording import ratio
from jaxgd.problems.base import Problem
from jaxgd.problems.least_squares import LeastSquares
from jaxgd.problems.logistic import Logistic
from jaxgd.problems.minibatch_regression import MinibatchRegression
from jaxgd.problems.objective import as_problem
from jaxgd.problems.quadratic import ConstantHessian
from jaxgd.theory.minibatches import is_noisy
from jaxgd.trees import Params

_LOCAL = "at the curvature found; elsewhere it may take far less"


def diagnose(
    problem: Problem | Callable[[Params], Any],
    *,
    x0: Params = None,
    names: Sequence[str] | None = None,
    tol: float = 1e-3,
    verify: bool = False,
) -> Diagnosis:
    """Say why descent is slow on a problem, how long each method will take, and what to run.

    A problem that is not quadratic is solved first, since the curvature at its minimiser sets
    the rate. Beyond 2,048 unknowns only the extreme eigenvalues are used, unless the data has
    fewer rows than that. On minibatches of least squares it also gives SGD's stable step and
    the batch size that is worth having.

    Args:
        problem: a problem, or a plain function if `x0` is given.
        x0: the start, in place of the problem's own.
        names: of the columns or unknowns, such as a DataFrame's `columns`; not the intercept.
        tol: forecasts are of the steps that cut the distance to the solution to this share.
        verify: also run each forecast that takes no more than a few seconds.

    >>> import jaxgd
    >>> report = jaxgd.diagnose(jaxgd.quadratic([1, 100], [1, 100]), names=["u", "v"])
    >>> print(f"{report.kappa:.0f}", report.forecasts[0].predicted, report.findings[0].columns)
    100 346.0 ('v', 'u')
    """
    problem = as_problem(problem, x0)
    if checks.is_traced(problem):
        raise TypeError("problem is traced: call diagnose outside jit and vmap")
    whole = problem.full_batch if isinstance(problem, MinibatchRegression) else problem
    report = _without_noise(whole, names, checks.fraction("tol", tol), verify)
    return with_noise(report, problem) if is_noisy(problem) else report


def _without_noise(
    problem: Problem, names: Sequence[str] | None, tol: float, verify: bool
) -> Diagnosis:
    flat = in_one_vector(problem)
    checks.finite("x0", flat.x0)
    found = curvature(flat, _names(problem, names), may_sample=not verify)
    choices = list(reparametrisations(found, flat.x0.size))
    large, quadratic = found.start is None, isinstance(problem, ConstantHessian)
    accuracy: Accuracy = ("bound" if large else "exact") if quadratic else "estimate"
    expected = tuple(
        f for choice in choices for f in forecasts(flat, choice, accuracy, tol, verify)
    )

    eigenvalues, columns = found.eigenvalues, found.columns
    findings = [*filter(None, [found.obstacle]), *([] if columns is None else columns.findings())]
    findings += [] if found.extremes is None else found.extremes.findings
    given = next((choice for choice in choices if choice.name == "as given"), None)
    L = given.L if given else float(eigenvalues[-1])
    lacks_intercept = columns is not None and not columns.intercept
    return Diagnosis(
        model=model_name(problem),
        unknowns=flat.x0.size,
        kappa=condition_number(eigenvalues),
        min_eigenvalue=float(eigenvalues[0]),
        max_eigenvalue=float(eigenvalues[-1]),
        eigenvalues=None if large else eigenvalues,
        rank=None if large else int(np.count_nonzero(eigenvalues)),
        kappa_at_solution=None if quadratic or found.local is None else found.local.root.kappa(),
        kappa_with_intercept=columns.kappa_centred if columns and lacks_intercept else None,
        max_stable_step=2 / L if L > 0 else None,
        best_step=2 / (L + given.mu) if given else None,
        findings=(*findings, *_precision(flat, choices)),
        tol=tol,
        accuracy=accuracy,
        forecasts=expected,
        code=_advice(expected),
        verify=verify,
        step_caveat=None if quadratic or isinstance(problem, Logistic) else _LOCAL,
    )


def model_name(problem: Problem) -> str:
    """What is being minimised, in words."""
    if not isinstance(problem, LeastSquares | Logistic):
        return "quadratic" if isinstance(problem, ConstantHessian) else "loss"
    if problem.ridge is None:
        return "linear system"
    name = "logistic regression" if isinstance(problem, Logistic) else "least squares"
    name += " with an intercept" if problem.intercept else " without an intercept"
    name += ", penalised" * bool(np.any(np.asarray(problem.ridge)))
    return name + ", standardized" * problem.changes_units


def _names(problem: Problem, names: Sequence[str] | None) -> list[str]:
    extra = ["the intercept"] * getattr(problem, "intercept", False)
    count = trees.size(problem.start) - len(extra)
    if names is None:
        names = [
            f"x{jax.tree_util.keystr(path)}{list(index) or ''}"
            for path, leaf in jax.tree.leaves_with_path(problem.start)
            for index in np.ndindex(leaf.shape)
        ][:count]
    if isinstance(names, str) or len(names) != count:
        raise ValueError(f"names must be a list of {count:,}, one for each column or unknown")
    return [*map(str, names), *extra]


def _precision(problem: Problem, choices: list[Reparametrisation]) -> Iterator[Finding]:
    dtype = problem.x0.dtype
    if choices and (kappa := choices[0].L / choices[0].mu) * np.finfo(dtype).eps > 0.01:
        message = f"At κ = {ratio(kappa)}, {dtype} rounds away the slow part of a gradient step."
        if dtype != np.float64:
            message += ' Use float64: jax.config.update("jax_enable_x64", True).'
        yield Finding("precision", (), message)


def _advice(expected: Sequence[Forecast]) -> str | None:
    """The fastest method, in the first variables that are nearly the best conditioned.

    Counts in different variables measure different distances, so κ decides between them.
    """
    sound = [f for f in expected if np.isfinite(f.predicted) and f.measured != np.inf]
    if not sound:
        return "jaxgd.solve(problem)" if expected else None
    least = min(f.kappa for f in sound)
    variables = next(f.variables for f in sound if f.kappa <= 1.5 * least)
    return min((f for f in sound if f.variables == variables), key=lambda f: f.predicted).code
