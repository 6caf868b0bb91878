"""The default solve of a regression, which runs on centred and scaled columns.

The method works on z (see `problems.change`), and all that the user gives or gets is in w. A bound
or an ℓ1 penalty on the pivot's coefficient would couple every entry of z, so it is left out of
the run, and checked afterwards. If the result obeys it, convexity makes that the minimiser. If
not, the run is made again with another pivot or, in the end, none.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxgd import checks, penalties, sets, tracing, trees
from jaxgd.krylov import Correction
from jaxgd.methods.base import Method, Step
from jaxgd.methods.modifiers import Projected, Proximal
from jaxgd.oracle import Oracle
from jaxgd.problems import data
from jaxgd.problems.change import Columns
from jaxgd.problems.conditioned import (
    Coefficients,
    Original,
    Solved,
    conditioned,
    solved_on_host,
)
from jaxgd.solver.autodiff import frozen, with_derivatives
from jaxgd.solver.run import Iterate, Run
from jaxgd.solver.solution import Solution
from jaxgd.status import Cause, Status

Solver = Callable[[Run], Solution]
_COUNTS = "function_evaluations", "gradient_evaluations"


class StepToEnd(Method):
    """Takes a `Solved` problem to its end exactly, which adding a step to x would not."""

    has_linear_rate: ClassVar[bool] = False

    def step(self, x: Array, state: Any, oracle: Oracle) -> Step:
        problem = cast(Solved, oracle.function)
        return Step(point=problem.end.z, failed=problem.has_ended(x))


class RegressionRun(Run):
    """A run on a `Conditioned` problem. Its x is reported as `Coefficients`."""

    problem: Any

    def residual(self, at: Iterate) -> Array:
        (restriction, units, _, tilt), change = self.problem.original, self.problem.change
        grad = self.evaluated(at).grad
        if restriction is not None:
            grad = change.original_gradient(grad) - tilt
            return restriction.stationarity(self.problem.reported(at.x), grad)
        if units is None:
            return change.original_gradient(grad)
        return change.original_gradient(grad, units.means) / units.scales

    def correction(self, at: Iterate, radius: Array) -> Correction:
        """The faint coefficients are left to `_with_faint_settled`.

        The level is often zero at the minimiser, where it has the rounding of the residuals.
        """
        found, change = super().correction(at, radius), self.problem.change
        misfit = jnp.sqrt(2 * abs(self.value(at)))
        rounding = 4 * trees.epsilon(at.x) * (trees.max_abs(at.x) + misfit)
        is_settled = change.faint | (change.pivot & (abs(found.vector) <= rounding))
        return found._replace(vector=jnp.where(is_settled, 0, found.vector))

    def built_in_metric(self, name: str, at: Iterate) -> Any:
        w, (_, units, minimiser, _) = self.problem.reported(at.x), self.problem.original
        if name == "x":
            return Coefficients(w, at.x)
        if name == "distance":
            return trees.norm(w - minimiser if units is None else units.standard(w - minimiser))
        return super().built_in_metric(name, at)

    def gap(self, at: Iterate) -> Array:
        problem = self.problem
        if problem.original.restriction is not None:
            return super().gap(at)  # which refuses
        is_solved = isinstance(problem, Solved)
        error = at.x - (problem.end.z if is_solved else problem.params(problem.original.minimiser))
        return trees.dot(error, problem.hvp(at.x, error)) / 2

    def unwrapped(self, solution: Solution) -> Solution:
        """A solution of this run, with x in the user's units alone."""
        w, faint = solution.x.w, self.problem.change.faint
        if self.options.tests_error and (isinstance(faint, Array) or faint.any()):
            w = _with_faint_settled(self, solution.x, solution.status)
        history = {name: v.w if name == "x" else v for name, v in solution.history.items()}
        return dataclasses.replace(solution, x=w, history=history, progress=None)


@tracing.jit
def _with_faint_settled(run: RegressionRun, x: Coefficients, status: Array) -> Array:
    """The coefficients of a run that has converged, with the faint ones found from the others.

    Their z is far below the rounding of the rest, where no line search can see it.
    """
    prox = Oracle(None, constraint=run.method.feasible_set(), penalty=run.penalty).prox
    change, z = run.problem.change, prox(*run.problem.ridge_step(x.z))
    faint = change.faint & (status == Status.CONVERGED.value)
    moved = change.linear.original(jnp.where(faint, z - x.z, 0))[0]
    return jnp.where(faint, z / change.scales, x.w + moved)


class _Attempt(NamedTuple):
    """One choice of pivot.

    Attributes:
        signs: those that the coefficients are expected to have.
        tried: the pivots so far, in a row for a negative sign and one for a positive.
    """

    pivot: Any
    signs: Any
    tried: Any


class _Search(NamedTuple):
    """`solution` is that of the `last` attempt, and counts the evaluations of them all."""

    last: _Attempt
    solution: Any
    following: _Attempt
    goes_on: Any


class Regression:
    """The runs that the default solve of one regression may make.

    Args:
        problem: as the user gave it.
        run: that of the problem as it stands.
        method: the run's, without its box or elastic net.
        l2: a further ridge on every coefficient.
        tilt: a further slope, likewise.
    """

    def __init__(
        self, problem: Any, run: Run, method: Method, l2: float = 0, tilt: float = 0
    ) -> None:
        self.problem, self.run, self.method, dtype = problem, run, method, problem.x0.dtype
        with jax.ensure_compile_time_eval():
            self.restriction = restriction = run.restriction
        terms: list[Any] = [-np.inf, np.inf, 0, l2, tilt]
        if isinstance(restriction, sets.Box):
            terms[:2] = restriction.lower, restriction.upper
        elif isinstance(restriction, penalties.ElasticNet):
            terms[2:4] = restriction.l1, restriction.l2
        self.lower, self.upper, self.l1, more, self.tilt = (_spread(t, problem.x0) for t in terms)
        scales = 1 if problem.units is None else data.cast(problem.units.scales, dtype)
        self.ridge = data.cast(problem.ridge, dtype) * scales**2 + more
        self.columns = Columns.of(problem.centred, self.ridge, dtype)
        x0 = data.cast(problem.x0, dtype)
        self.start = data.array_module(x0, self.lower, self.upper).clip(x0, self.lower, self.upper)

    def first_attempt(self) -> _Attempt:
        nowhere = np.zeros((2, self.start.size), bool)
        return self._attempt(~nowhere[0], self.start, nowhere)

    def _attempt(self, is_free: Any, w: Any, tried: Any) -> _Attempt:
        xp = data.array_module(w, self.l1, self.columns)
        rows = xp.stack([w < 0, w >= 0]) | (self.l1 == 0)[None, :]
        pivot = self.columns.pivot_among(is_free & ~(tried & rows).any(axis=0))
        signs = xp.where(w < 0, -1, 1).astype(w.dtype)
        return _Attempt(pivot, signs, tried | (rows & pivot[None, :]))

    def run_for(self, attempt: _Attempt) -> RegressionRun:
        restriction, method, change = (
            self.restriction,
            self.method,
            self.columns.change(attempt.pivot),
        )
        xp = data.array_module(change, attempt, self.lower, self.upper, self.l1)
        pivot, scales = change.pivot, change.scales
        tilt = xp.where(pivot, attempt.signs * self.l1, 0)
        if isinstance(restriction, sets.Box):
            lower = xp.where(pivot, -np.inf, self.lower * scales)
            method = Projected(
                method, sets.Box(lower, xp.where(pivot, np.inf, self.upper * scales))
            )
            restriction = sets.Box(self.lower, self.upper)
        elif restriction is not None:
            weights = xp.where(pivot, 0, self.l1 / scales)
            method = Proximal(method, penalties.ElasticNet(weights, 0.0))
            restriction = penalties.ElasticNet(self.l1, 0.0)
        original = Original(restriction, self.problem.units, self.run.problem.minimiser, tilt)
        problem = conditioned(
            self.problem, change, self.start, self.ridge, self.tilt + tilt, original
        )
        if restriction is None:
            problem = solved_on_host(self.problem, problem)
        if isinstance(problem, Solved):
            method = StepToEnd()
            if original.minimiser is not None and self.problem.minimiser is None:
                original = original._replace(minimiser=problem.end.w)
                problem = dataclasses.replace(problem, original=original)
        return RegressionRun(*self.run._replace(problem=problem, method=method))

    def _try_next(self, solve: Solver, search: _Search) -> _Search:
        attempt = search.following
        solution = with_evaluations_of(search.solution, solve(self.run_for(attempt)))
        solution = dataclasses.replace(solution, progress=None)
        w = data.cast(data.constant(solution.x.w), self.start.dtype)
        is_inside, is_free = (
            (w >= self.lower) & (w <= self.upper),
            (w > self.lower) & (w < self.upper),
        )
        obeys = is_inside & ((self.l1 == 0) | (w * attempt.signs >= 0))
        following = self._attempt(is_free & ((self.l1 == 0) | (w != 0)), w, attempt.tried)
        return _Search(attempt, solution, following, (attempt.pivot & ~obeys).any())

    def solve(self, solve: Solver) -> Solution:
        first = self.first_attempt()
        if self.restriction is None:
            run = self.run_for(first)
            return run.unwrapped(solve(run))
        search = _Search(first, None, first, np.True_)
        if not checks.is_traced(jax.device_put(False), self.problem, self.run):
            while search.goes_on:
                search = self._try_next(solve, search)
            return self.run_for(search.last).unwrapped(search.solution)

        try_next = partial(
            Regression(*frozen((self.problem, self.run, self.method)))._try_next, solve
        )
        blank = optax.tree.zeros_like(jax.eval_shape(lambda: try_next(search).solution))
        search = lax.while_loop(lambda s: s.goes_on, try_next, search._replace(solution=blank))
        run = self.run_for(frozen(search.last))
        if run.options.fixed_length:
            return run.unwrapped(solve(run))
        return run.unwrapped(with_derivatives(run, search.solution, None))


def doubted(problem: Any, run: Run, solution: Solution) -> Solution:
    """A solution found on the raw columns, which is not `CONVERGED` if they hide a direction."""
    if not run.options.tests_error:
        return solution
    blurred = Columns.of(problem.centred, problem.ridge, problem.x0.dtype).are_blurred()
    doubtful = blurred & (solution.status == Status.CONVERGED.value)
    return dataclasses.replace(
        solution,
        status=jnp.where(doubtful, Status.STALLED.value, solution.status),
        cause=jnp.where(doubtful, Cause.ROUNDING.value, solution.cause),
    )


def _spread(weights: Any, x: Array) -> Any:
    """With an entry for each coefficient, and on the host unless they are traced."""
    is_array = isinstance(weights, Array | np.ndarray | float | int)
    if not (is_array and np.shape(weights) in ((), x.shape)):
        return trees.spread("the bounds or the penalty's weights", weights, x)
    weights = data.cast(weights, x.dtype)
    return data.array_module(weights).broadcast_to(weights, x.shape)


def with_evaluations_of(earlier: Solution | None, solution: Solution) -> Solution:
    """The solution, with the evaluations of an earlier one added to its own."""
    if earlier is None:
        return solution
    counts: dict[str, Any] = {
        name: sum(data.cast(getattr(s, name), np.dtype(np.int32)) for s in (earlier, solution))
        for name in _COUNTS
    }
    return dataclasses.replace(solution, **counts)
