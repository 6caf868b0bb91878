"""How many steps each method will take, the code that runs it, and the run that confirms it."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxgd import trees
from jaxgd.diagnosis.routes import Route
from jaxgd.diagnosis.survey import standardized
from jaxgd.diagnosis.wording import rounded
from jaxgd.methods.chebyshev import chebyshev
from jaxgd.methods.gradient import gd
from jaxgd.methods.modifiers import preconditioned
from jaxgd.methods.momentum import heavy_ball, nesterov
from jaxgd.problems.base import Problem
from jaxgd.solver.options import DEFAULT_MAX_STEPS
from jaxgd.solver.solve import solve
from jaxgd.status import Status
from jaxgd.theory import forecast_steps, predict_rate, tuned

Accuracy: TypeAlias = Literal["exact", "bound", "estimate"]

_FOR_QUADRATICS: dict[str, tuple[Any, dict[str, Any]]] = {
    "gd": (gd, {}),
    "heavy_ball": (heavy_ball, {}),
    "chebyshev": (chebyshev, {}),
}
# Tuned heavy ball and Chebyshev may cycle on any other function.
_FOR_OTHERS = {"gd": (gd, {}), "nesterov": (nesterov, {"textbook": True})}
_SLACK = 0.02  # what rounding may do to a long run


class Forecast(NamedTuple):
    """One method, tuned for eigenvalues in [mu, L], in one set of variables.

    Attributes:
        variables: "as given", "standardized" or "Jacobi". All three fit the same model.
        predicted: steps to the tolerance; infinite beyond 2³¹.
        code: a line that solves the problem this way, to full accuracy.
        measured: steps that the run took. Infinite if it did not get there, and None if it was
            not run.
        agrees: whether the run confirms the forecast. None for an estimate, or without a run.
    """

    variables: str
    method: str
    mu: float
    L: float
    kappa: float
    predicted: float
    code: str
    measured: float | None = None
    agrees: bool | None = None


def affordable_steps(problem: Problem) -> int:
    """About as many as take a few seconds."""
    entries = sum(np.size(leaf) for leaf in jax.tree.leaves(problem))
    return max(200, 2 * 10**9 // max(entries, 1000))


def forecasts(
    problem: Problem, route: Route, accuracy: Accuracy, tol: float, verify: bool
) -> Iterator[Forecast]:
    if verify and route.name == "standardized":
        problem = standardized(problem)[0]
    if verify and route.error is None:
        route = route._replace(error=np.asarray(problem.x0 - solve(problem).x))
    methods = _FOR_OTHERS if accuracy == "estimate" else _FOR_QUADRATICS
    for name, (constructor, options) in methods.items():
        method = tuned(constructor, route.mu, route.L, **options)
        with jax.enable_x64(True):
            predicted = float(forecast_steps(method, route.eigenvalues, tol, route.modal_errors))
        code = _code(route, name, options, float(predict_rate(method, route.eigenvalues)))
        measured = agrees = None
        if verify and predicted <= affordable_steps(problem):
            budget = (10 if accuracy == "estimate" else 2) * int(predicted) + 100
            measured = _measure(problem, route, method, tol, budget)
            excess = measured - predicted if accuracy == "bound" else abs(measured - predicted)
            agrees = None if accuracy == "estimate" else excess <= 1 + _SLACK * predicted
        kappa = route.L / route.mu
        yield Forecast(
            route.name, name, route.mu, route.L, kappa, predicted, code, measured, agrees
        )


def _distance(minimiser: Any, weights: Any, x: Any) -> Array:
    return trees.norm((x - minimiser) * weights)


def _measure(problem: Problem, route: Route, method: Any, tol: float, budget: int) -> float:
    """Every route is run as a preconditioned one, so that each method compiles once."""
    start = np.asarray(problem.x0)
    minimiser, scales = (v.astype(start.dtype) for v in (start - route.error, route.scales))
    solution = solve(
        problem,
        preconditioned(method, scales**2),
        metrics={"error": Partial(_distance, minimiser, 1 / scales)},
        until={"error": tol * float(_distance(minimiser, 1 / scales, start))},
        max_steps=budget,
    )
    return float(solution.steps) if solution.status == Status.CONVERGED else np.inf


def _code(route: Route, name: str, options: dict[str, Any], rate: float) -> str:
    # Rounded outwards: an L that is a little too small would diverge.
    mu, L = rounded(route.mu, 3), rounded(route.L, 3, up=True)
    settings = "".join(f", {key}={value}" for key, value in options.items())
    method = f"jaxgd.tuned(jaxgd.{name}, {mu:g}, {L:g}{settings})"
    if name == "chebyshev":
        method = f"jaxgd.chebyshev({mu:g}, {L:g})"
    if route.name == "Jacobi":
        method = f'jaxgd.preconditioned({method}, "jacobi")'
    problem = "jaxgd.standardize(problem)" if route.name == "standardized" else "problem"
    needed = min(50 / max(1 - rate, 1e-9), 2e9)  # twenty digits' worth
    budget = f", max_steps={rounded(needed, 1, up=True):_.0f}"
    return f"jaxgd.solve({problem}, {method}{budget * (needed > DEFAULT_MAX_STEPS)})"
