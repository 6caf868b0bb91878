"""How many steps each method will take in each set of variables, and the run that confirms it."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxgd import capacity, trees
from jaxgd.diagnosis.curvature import Curvature, standardized
from jaxgd.diagnosis.extremes import entries
from jaxgd.diagnosis.roots import Root
from jaxgd.diagnosis.wording import rounded
from jaxgd.methods.gradient import gd
from jaxgd.methods.modifiers import preconditioned
from jaxgd.methods.momentum import chebyshev, heavy_ball, nesterov
from jaxgd.problems.base import Problem
from jaxgd.solver.options import DEFAULT_MAX_STEPS
from jaxgd.solver.solve import solve
from jaxgd.status import Status
from jaxgd.sweeps.hosts import find_host
from jaxgd.theory import forecast_steps, predict_rate, tuned


class Reparametrisation(NamedTuple):
    """Descent on the problem, standardized if so named, in its variables divided by `scales`."""

    name: Literal["as given", "standardized", "Jacobi"]
    scales: np.ndarray
    eigenvalues: np.ndarray  # at the solution, increasing, less the flat directions
    L: float  # the greatest curvature, at the start or at the solution
    modal_errors: np.ndarray | None = None  # of the start, along each eigenvector
    error: np.ndarray | None = None  # the start less the nearest minimiser

    @property
    def mu(self) -> float:
        return float(self.eigenvalues[0])


def reparametrisations(found: Curvature, unknowns: int) -> Iterator[Reparametrisation]:
    """The sets of variables, those as given first. There are none without a minimum to go to."""
    ones, start, local = np.ones(unknowns), found.start, found.local
    if (ends := found.extremes) is not None:
        if ends.settled and ends.eigenvalues[0] > 0:
            yield Reparametrisation("as given", ones, ends.eigenvalues, float(ends.eigenvalues[-1]))
        if ends.sizes is not None and ends.rescaled is not None and ends.rescaled[0] > 0:
            yield Reparametrisation(
                "Jacobi", 1 / ends.sizes, ends.rescaled, float(ends.rescaled[-1])
            )
    if start is None or local is None or not local.root.rank:
        return

    def variables(
        name: Any, scales: np.ndarray, change: Callable[[Root], Root]
    ) -> Reparametrisation:
        left, values, right = change(local.root).decomposed()
        errors, L = local.residual @ left / values, float(values[0] ** 2)
        if start is not local.root:
            L = max(L, float(change(start).eigenvalues()[-1]))
        return Reparametrisation(
            name, scales, values[::-1] ** 2, L, errors[::-1], scales * (errors @ right)
        )

    yield variables("as given", ones, lambda root: root)
    if (units := found.units) is not None:
        yield variables("standardized", ones, lambda root: root.in_units(units))
    if found.eigenvalues[0] >= 0 and start.rank:  # else the diagonal at the start is no guide
        sizes = np.linalg.norm(start.matrix, axis=0)
        scales = 1 / np.where(sizes > 0, sizes, sizes.max())

        def rescaled(root: Root) -> Root:
            return (
                root.with_unit_columns if root is start else Root(root.matrix * scales, root.rank)
            )

        yield variables("Jacobi", scales, rescaled)


Accuracy: TypeAlias = Literal["exact", "bound", "estimate"]

_FOR_QUADRATICS: dict[str, tuple[Any, dict[str, Any]]] = {
    "gd": (gd, {}),
    "heavy_ball": (heavy_ball, {}),
    "chebyshev": (chebyshev, {}),
}
# Tuned heavy ball and Chebyshev may cycle on any other function.
_FOR_OTHERS = {"gd": (gd, {}), "nesterov": (nesterov, {"textbook": True})}
_STEPS_OFF_CPU = 50_000  # an accelerator takes tens of microseconds over even the least step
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
    steps = max(200, 2 * 10**9 // max(entries(problem), 1000))
    return steps if find_host(None).devices[0].platform == "cpu" else min(steps, _STEPS_OFF_CPU)


def forecasts(
    problem: Problem, variables: Reparametrisation, accuracy: Accuracy, tol: float, verify: bool
) -> Iterator[Forecast]:
    if verify and variables.name == "standardized":
        problem = standardized(problem)[0]
    if verify and variables.error is None:
        variables = variables._replace(error=np.asarray(problem.x0 - solve(problem).x))
    methods = _FOR_OTHERS if accuracy == "estimate" else _FOR_QUADRATICS
    for name, (constructor, options) in methods.items():
        method = tuned(constructor, variables.mu, variables.L, **options)
        # A forecast may walk through a million steps, and a GPU would launch a kernel for each.
        with jax.enable_x64(True), capacity.on_cpu():
            predicted = float(
                forecast_steps(
                    jax.device_get(method), variables.eigenvalues, tol, variables.modal_errors
                )
            )
        code = _code(variables, name, options, float(predict_rate(method, variables.eigenvalues)))
        measured = agrees = None
        if verify and predicted <= affordable_steps(problem):
            budget = (10 if accuracy == "estimate" else 2) * int(predicted) + 100
            measured = _measure(problem, variables, method, tol, budget)
            excess = measured - predicted if accuracy == "bound" else abs(measured - predicted)
            agrees = None if accuracy == "estimate" else excess <= 1 + _SLACK * predicted
        kappa = variables.L / variables.mu
        yield Forecast(
            variables.name,
            name,
            variables.mu,
            variables.L,
            kappa,
            predicted,
            code,
            measured,
            agrees,
        )


def _distance(minimiser: Any, weights: Any, x: Any) -> Array:
    return trees.norm((x - minimiser) * weights)


def _measure(
    problem: Problem, variables: Reparametrisation, method: Any, tol: float, budget: int
) -> float:
    """A change of variables is run as a preconditioner, so that each method compiles once."""
    start = np.asarray(problem.x0)
    minimiser, scales = (v.astype(start.dtype) for v in (start - variables.error, variables.scales))
    solution = solve(
        problem,
        preconditioned(method, scales**2),
        metrics={"error": Partial(_distance, minimiser, 1 / scales)},
        until={"error": tol * float(_distance(minimiser, 1 / scales, start))},
        max_steps=budget,
    )
    return float(solution.steps) if solution.status == Status.CONVERGED else np.inf


def _code(variables: Reparametrisation, name: str, options: dict[str, Any], rate: float) -> str:
    # Rounded outwards: an L that is a little too small would diverge.
    mu, L = rounded(variables.mu, 3), rounded(variables.L, 3, up=True)
    settings = "".join(f", {key}={value}" for key, value in options.items())
    method = f"jaxgd.tuned(jaxgd.{name}, {mu:g}, {L:g}{settings})"
    if name == "chebyshev":
        method = f"jaxgd.chebyshev({mu:g}, {L:g})"
    if variables.name == "Jacobi":
        method = f'jaxgd.preconditioned({method}, "jacobi")'
    problem = "jaxgd.standardize(problem)" if variables.name == "standardized" else "problem"
    needed = min(50 / max(1 - rate, 1e-9), 2e9)  # twenty digits' worth
    budget = f", max_steps={rounded(needed, 1, up=True):_.0f}"
    return f"jaxgd.solve({problem}, {method}{budget * (needed > DEFAULT_MAX_STEPS)})"
