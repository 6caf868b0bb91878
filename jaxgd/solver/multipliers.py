"""The default solve of a badly scaled regression in a ball, an ℓ1 ball or a simplex.

A projection onto these does not survive a change of scale, and FISTA on the raw columns would
never arrive. But each bounds one measure of the coefficients, so the minimiser is that of a
penalised regression, at the multiplier that makes the measure meet its bound. The host finds that
multiplier. The run that the user sees then takes a single step, to the minimiser.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from jaxgd import checks, penalties, sets
from jaxgd.methods.base import Method
from jaxgd.methods.modifiers import Projected, Proximal
from jaxgd.problems.conditioned import Original, Solved, conditioned
from jaxgd.solver.options import Options
from jaxgd.solver.regression import (
    Regression,
    RegressionRun,
    Solver,
    StepToEnd,
    with_evaluations_of,
)
from jaxgd.solver.run import Run
from jaxgd.solver.solution import Solution
from jaxgd.status import Status

_LEAST_MULTIPLIER = 1e-36  # float32 holds it
_STRIDE = 8.0  # of the search for a bracket, in the logarithm of the multiplier


class _Trial(NamedTuple):
    """A penalised fit. `value` is without the penalty."""

    w: np.ndarray
    value: float
    is_certain: bool


class _Path:
    """The minimisers of the regression plus a multiple of the measure that its set bounds."""

    def __init__(
        self, problem: Any, run: Run, choose: Callable[..., Method], solve: Solver
    ) -> None:
        self._problem, self._choose, self._solve = problem, choose, solve
        self._set = cast(Any, run.method.feasible_set())
        self.size, self.trials = float(self._set.size), dict[float, _Trial]()
        options = Options(run.options.max_steps, None, None, {}, {}, (), False, None, 0, True)
        self._run = run._replace(options=options, metrics={})
        self.spent: Solution | None = None

    def measure(self, w: np.ndarray) -> float:
        return float(np.linalg.norm(w, 2 if isinstance(self._set, sets.Ball) else 1))

    def excess(self, position: float) -> float:
        """By what share the fit overshoots its bound, on a scale from -1 to 1."""
        if position not in self.trials:
            self.trials[position] = self._fit(_LEAST_MULTIPLIER * float(np.sinh(position)))
        w, _, is_certain = self.trials[position]
        if position == 0 and not is_certain and not isinstance(self._set, sets.Simplex):
            return 1.0  # with no penalty there may be no minimiser
        return (self.measure(w) - self.size) / (self.measure(w) + self.size)

    def _fit(self, multiplier: float) -> _Trial:
        problem, l2, tilt = self._problem, 0.0, 0.0
        if isinstance(self._set, sets.Ball):
            plain = method = self._choose(problem)
            l2 = multiplier
        elif isinstance(self._set, sets.L1Ball):
            penalty = penalties.ElasticNet(np.full(problem.x0.size, multiplier), 0.0)
            method = Proximal(plain := self._choose(problem, penalty), penalty)
        else:  # the upper bound is never met on the simplex, and keeps any tilt from running away
            box, tilt = sets.Box(0.0, 2 * self.size), multiplier
            method = Projected(plain := self._choose(problem, box), box)
        regression = Regression(problem, self._run._replace(method=method), plain, l2, tilt)
        solution = self.spent = with_evaluations_of(self.spent, regression.solve(self._solve))
        w = np.asarray(solution.x, float)
        added = multiplier * (w @ w / 2 if l2 else abs(w).sum())
        return _Trial(w, float(solution.value) - added, int(solution.status) == Status.CONVERGED)

    def minimiser(self) -> _Trial:
        """It lies between the two trials that are nearest the multiplier on either side.

        That settles a coefficient too sensitive for any multiplier in floats to do so.
        """
        excess, eps = self.excess(0.0), float(np.finfo(self._problem.x0.dtype).eps)
        if excess == 0 or (excess < 0 and not isinstance(self._set, sets.Simplex)):
            return self.trials[0.0]
        assert self.spent is not None
        slope, side = float(self.spent.initial_grad_norm), np.sign(excess)
        slope /= self.size if isinstance(self._set, sets.Ball) else 1
        largest = np.arcsinh(float(np.finfo(self._problem.x0.dtype).max) ** 0.5 / _LEAST_MULTIPLIER)
        far = np.arcsinh(slope / _LEAST_MULTIPLIER)
        while side * self.excess(side * far) > 0:
            if (far := far + _STRIDE) > 2 * largest:
                return self.trials[0.0]._replace(is_certain=False)
        scipy.optimize.brentq(self.excess, 0, side * far, xtol=eps ** (2 / 3), disp=False)
        inner = min(position for position in self.trials if self.excess(position) <= 0)
        outer = max((position for position in self.trials if position < inner), default=inner)
        inside, outside = self.trials[inner], self.trials[outer]
        if self.excess(inner) == 0 or not self.measure(outside.w) > self.size:
            return inside._replace(is_certain=inside.is_certain and self.excess(inner) == 0)

        def between(share: float) -> np.ndarray:
            return inside.w + share * (outside.w - inside.w)

        share = scipy.optimize.brentq(
            lambda share: self.measure(between(share)) - self.size, 0, 1, xtol=1e-300, disp=False
        )
        value = inside.value + share * (outside.value - inside.value)
        return _Trial(between(share), value, inside.is_certain and outside.is_certain)


def solve_in_set(
    problem: Any, run: Run, choose: Callable[..., Method], solve: Solver
) -> Solution | None:
    """None for a run of fixed length, and where there is no host to search from.

    A set of the user's own has no multiplier, so it is solved only if it holds the free minimiser.

    Args:
        problem: a regression, as the user gave it.
        run: that of the problem as it stands.
        choose: the default method for a problem and a restriction.
        solve: makes one run.
    """
    constraint = run.method.feasible_set()
    is_traced = checks.is_traced(jax.device_put(False), problem, run)
    if constraint is None or run.options.fixed_length or is_traced:
        return None
    if not isinstance(constraint, sets.Ball | sets.L1Ball | sets.Simplex):
        method = choose(problem)
        found = Regression(problem, run._replace(method=method), method).solve(solve)
        is_inside = np.array_equal(constraint(jnp.asarray(found.x)), found.x)
        return found if is_inside and int(found.status) == Status.CONVERGED else None
    path = _Path(problem, run, choose, solve)
    w, value, is_certain = path.minimiser()

    free = Regression(problem, run._replace(method=StepToEnd()), StepToEnd())
    change = free.columns.change(free.first_attempt().pivot)
    change = change._replace(faint=np.zeros_like(change.faint))
    start = np.asarray(run.method.start(problem.x0, problem.start_given))
    original = Original(constraint, problem.units, run.problem.minimiser, free.tilt)
    shown = conditioned(problem, change, start, free.ridge, free.tilt, original)
    shown = Solved.of(shown, w, change.means @ w - change.target_mean, value, is_certain)
    last = RegressionRun(*run._replace(problem=shown, method=StepToEnd()))
    return with_evaluations_of(path.spent, last.unwrapped(solve(last)))
