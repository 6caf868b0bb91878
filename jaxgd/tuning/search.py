"""From a problem and a method's constructor to a ready method."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from jaxgd import checks, trees
from jaxgd.methods.optax_bridge import as_method
from jaxgd.preconditioners import Preconditioner
from jaxgd.problems.base import Problem, require_problem
from jaxgd.problems.quadratic import ConstantHessian
from jaxgd.solver.options import DEFAULT_MAX_STEPS
from jaxgd.solver.solution import Solution
from jaxgd.solver.solve import solve
from jaxgd.status import Status
from jaxgd.sweeps.api import sweep
from jaxgd.sweeps.dataset import MEASURED, Piece, as_piece, saved_name
from jaxgd.theory.measurement import WINDOW
from jaxgd.theory.spectra import Spectrum, spectrum
from jaxgd.tuning.search_space import SearchSpace
from jaxgd.tuning.selection import scores, worst_allowed

COUNTS = ("function_evaluations", "gradient_evaluations")
_DEFAULT_TOL = 1e-6
_FIRST_BUDGET = 50
_RESOLUTION = 0.004  # the final spacing of step sizes, relative
_MOST_SLIDES = 6
_PATIENCE = 2  # for trials that are made one at a time, over both step size and momentum
_HESSIAN_PRODUCT = 2  # gradients
_FEW_UNKNOWNS = 32  # their Hessian is decomposed sooner than Lanczos's method is compiled

# The winner is checked at these multiples of its step, and may take this many times longer there.
_NEIGHBOURS = 1 + np.array([-1, -0.5, -0.2, 0, 0.2, 0.5, 1, 2, 4, 6, 9, 12, 16, 20]) / 100
_SLACK = 3
_MARGIN, _RAGGED_MARGIN = 1.01, 1.2
_MOST_RETREATS = 6


class Tuning(NamedTuple):
    """The outcome of `search`.

    Attributes:
        method: ready to use.
        settings: what its constructor was given; empty for a closed form.
        score: its steps to converge, or its metric; None for a closed form, which runs nothing.
        gradient_evaluations: what all the trial runs took, and two for each Hessian product.
    """

    method: Any
    settings: dict[str, float]
    score: float | None
    gradient_evaluations: int


class _Window(NamedTuple):
    """Evenly spaced trials of a logarithm."""

    centre: float
    spacing: float
    size: int
    ceiling: float = np.inf

    @property
    def points(self) -> np.ndarray:
        offsets = self.spacing * (np.arange(self.size) - (self.size - 1) / 2)
        return np.minimum(self.centre + offsets, self.ceiling)

    def is_end(self, point: float) -> bool:
        inside = self.points[0] < point < self.points[-1]
        return self.size > 1 and not inside and point < self.ceiling

    def closer(self, point: float) -> "_Window":
        """A window that reaches past the neighbours of `point`, since scores can be jagged."""
        return self._replace(centre=point, spacing=3 * self.spacing / (self.size + 1))


class _Sweeps:
    """Sweeps of one size, so that they share their compiled code, and the best run so far."""

    def __init__(
        self, problem: Problem, space: SearchSpace, L: float, metric: Any, sign: int, options: Any
    ) -> None:
        self._problem, self._metric, self._sign, self._options = problem, metric, sign, options
        self._space, reach = space, space.reach()

        def settings(share: Any, friction: Any) -> tuple[Any, Any]:
            return share * reach(1 - friction) / L, 1 - friction

        self.settings = settings
        self._build = lambda share, friction: space.build(*settings(share, friction))
        self._limit = self._budget = options.pop("max_steps", None)
        if self._limit is not None and metric == "steps":
            self._budget = min(_FIRST_BUDGET, self._limit)
        self.cost, self.evaluations = np.inf, 0
        self.point: list[float] = []
        self.nearest: list[float] = []  # the most promising point, whether it qualifies or not

    def _sweep(self, shares: Any, frictions: Any, budget: Any, **options: Any) -> xr.Dataset:
        grid = {"share": shares, "friction": frictions}
        options = {"metrics": ["gradient_evaluations"], "progress": False} | self._options | options
        runs = sweep(self._problem, self._build, grid, max_steps=budget, **options)
        self.evaluations += int(
            (runs.get("gradient_evaluations", runs["steps"] + 1) + WINDOW).sum()
        )
        return runs

    def run(self, windows: list[_Window]) -> list[float] | None:
        """Try the windows, and return the most promising point so far; None if all blew up."""
        runs = self._sweep(np.exp(windows[0].points), np.exp(windows[1].points), self._budget)

        def least(cost: xr.DataArray) -> list[float]:
            place = np.unravel_index(np.nanargmin(cost.values), cost.shape)
            return [float(w.points[i]) for w, i in zip(windows, place, strict=True)]

        cost = self._sign * scores(runs, self._metric)
        if cost.min() < self.cost:
            self.cost, self.point = float(cost.min()), least(cost)
            if self._metric == "steps":  # a run that takes longer has lost
                self._budget = int(self.cost)
        value = scores(runs, "value")
        found = self.point or (None if value.isnull().all() else least(value))
        self.nearest = found or self.nearest or [float(w.points[0]) for w in windows]
        return found

    def leave_a_margin(self) -> None:
        """Shorten the winning step until its neighbours converge too, in the problem's own basis.

        Near the edge of stability a run may converge by luck, which other rounding takes away.
        Successes beyond a failure show such luck, and call for a wider margin. If no step has a
        margin, the fastest that converged wins.
        """
        (share, friction), budget = np.exp(self.point), _SLACK * int(self.cost) + _FIRST_BUDGET
        self.cost, self.point = np.inf, []
        for _ in range(_MOST_RETREATS):
            shares, budget = share * _NEIGHBOURS, min(budget, self._limit)
            runs = self._sweep(shares, np.array([friction]), budget, rotate=False)
            steps = scores(runs, "steps").fillna(np.inf).values.ravel()
            failed = np.isinf(steps)
            first = int(failed.argmax())
            margin = _MARGIN if failed[first:].all() else _RAGGED_MARGIN
            is_safe = not failed[margin >= _NEIGHBOURS].any()
            is_safe = is_safe and self._converges_alone(share, friction)
            best = int(abs(_NEIGHBOURS - 1).argmin() if is_safe else steps.argmin())
            if is_safe or steps[best] < self.cost:
                self.cost, self.point = float(steps[best]), list(np.log([shares[best], friction]))
            if is_safe:
                return
            share = shares[max(first - 1, 0)] / (margin if first else _RAGGED_MARGIN)

    def _converges_alone(self, share: float, friction: float) -> bool:
        """Whether it converges under `solve` too, whose rounding a nonlinear method may amplify."""
        method = self._build(float(share), float(friction))
        if as_method(method).recurrence() is not None:
            return True
        goal = {name: self._options.get(name) for name in ("tol", "atol", "until", "metrics")}
        solution = solve(self._problem, method, max_steps=self._limit, **goal)
        self.evaluations += int(solution.gradient_evaluations)
        return int(solution.status) == Status.CONVERGED

    def lengthen(self) -> bool:
        """Allow more steps, if no run has converged yet and the user's budget has room."""
        if self.point or self._budget == self._limit:
            return False
        self._budget = min(3 * self._budget, self._limit)
        return True


class _Solves(_Sweeps):
    """The same trials one after another, in the code that `solve` then runs the winner with."""

    def __init__(self, *arguments: Any, solver: Callable[..., Solution]) -> None:
        super().__init__(*arguments)
        self._solve = solver
        self._ended: dict[tuple[float, float], Piece] = {}  # a larger budget would change nothing

    def _sweep(self, shares: Any, frictions: Any, budget: Any, **_: Any) -> xr.Dataset:
        names = dict.fromkeys(["status", "value", saved_name(self._metric)])
        found = {name: np.full((len(shares), len(frictions)), np.nan) for name in names}
        patience = _PATIENCE if len(frictions) > 1 else len(shares)
        for column, friction in enumerate(frictions):
            for place, row in self._outwards(*self.settings(shares, friction), budget, patience):
                for name in names:
                    found[name][place, column] = row[f"end/{name}"].item()
        return xr.Dataset({name: (("share", "friction"), v) for name, v in found.items()})

    def _outwards(
        self, steps: Any, momentum: float, budget: int | None, patience: int
    ) -> Iterator[tuple[int, Piece]]:
        """Trials down and then up from the middle step, until `patience` in a row are no better."""
        middle, least = len(steps) // 2, (np.inf, np.inf)
        for places in range(middle - 1, -1, -1), range(middle, len(steps)):
            misses = 0
            for place in places:
                yield place, (row := self._trial(steps[place], momentum, budget))
                cost = self._rank(row)
                is_descending_from_failure = place < middle and np.isinf(least[1])
                misses = 0 if cost < least or is_descending_from_failure else misses + 1
                least = min(cost, least)
                if misses == patience:
                    break

    def _rank(self, row: Piece) -> tuple[float, float]:
        """The cost of a trial, and for those that do not qualify, the value that they reached."""
        name, status = saved_name(self._metric), row["end/status"].item()
        if (score := row.get(f"end/{name}")) is None or score.size != 1:
            raise ValueError(f"metric: a run has no single number {name!r}")
        cost = self._sign * score.item() if status <= worst_allowed(name) else np.inf
        value = row["end/value"].item() if status <= Status.STALLED else np.inf
        return (np.inf if np.isnan(cost) else cost), value

    def _trial(self, step: float, momentum: float, budget: int | None) -> Piece:
        if (key := (float(step), float(momentum))) in self._ended:
            return self._ended[key]
        method = _build_with_arrays(self._space, *key)
        run = self._solve(self._problem, method, max_steps=budget, **self._options)
        row = as_row(run)
        self.evaluations += row["end/gradient_evaluations"].item() + WINDOW
        if row["end/status"] != Status.MAX_STEPS:
            self._ended[key] = row
        return row

    def _converges_alone(self, share: float, friction: float) -> bool:
        return True


def _build_with_arrays(space: SearchSpace, step: float, momentum: float) -> Any:
    """`solve` compiles the floats in an optax transformation into its code, but not the arrays."""
    return space.build(jnp.asarray(float(step)), jnp.asarray(float(momentum)))


def as_row(run: Solution) -> Piece:
    """A single run as a sweep stores it, with its counts of evaluations and without its point."""
    counts = {name: getattr(run, name) for name in COUNTS}
    history = {name: records for name, records in run.history.items() if name != "step"}
    kept = {name: getattr(run, name) for name in MEASURED} | {"history": history}
    kept = jax.tree.map(lambda a: np.asarray(a)[None], kept | {"metrics": run.metrics | counts})
    cell = np.zeros(1, int)
    return as_piece(cell, cell, dataclasses.replace(run, x=None, state=None, **kept))


def _zoom(trials: _Sweeps, windows: list[_Window]) -> None:
    slides = _MOST_SLIDES
    while True:
        step, friction = windows
        point = trials.run(windows) or [step.points[0] - step.spacing * 6, friction.centre]
        pairs = list(zip(windows, point, strict=True))
        slide = slides > 0 and any(w.is_end(p) for w, p in pairs)
        if trials.lengthen() or slide:
            windows = [w._replace(centre=p) if w.is_end(p) else w for w, p in pairs]
            slides -= slide
        elif step.spacing > (_RESOLUTION if trials.point else 0.1):
            windows, slides = [w.closer(p) for w, p in pairs], 0
        else:
            return


def search(
    problem: Problem,
    constructor: Callable[..., Any],
    *,
    metric: str | None = None,
    maximize: bool = False,
    **options: Any,
) -> Tuning:
    """`tune`, with the settings that it found, their score, and what finding them cost."""
    space = SearchSpace(constructor, require_problem(problem))
    options = {name: value for name, value in options.items() if value is not None}
    wants_formula = isinstance(problem, ConstantHessian) and not _has_goal(options) and not metric
    found, L = _curvatures(problem, space.preconditioner(), wants_formula)
    spent = _HESSIAN_PRODUCT * int(found.products)
    mu = _least_curvature(found) if wants_formula else 0
    if mu > 0 and (method := space.closed_form(mu, L + float(found.max_error))) is not None:
        return Tuning(method, {}, None, spent)

    options = with_default_goal(options)
    metric = metric or ("value" if "steps" in options else "steps")
    step, momentum, score, cost = _by_trials(_Sweeps, problem, space, L, metric, maximize, options)
    if np.isnan(score):
        raise ValueError(
            f"no step size that was tried gives a run that qualifies by {metric}: raise "
            "max_steps, loosen the tolerance, or ask for the least value after steps="
        )
    return Tuning(space.chosen(step, momentum), space.settings(step, momentum), score, spent + cost)


def search_by_solving(
    problem: Problem,
    space: SearchSpace,
    metric: str | None,
    maximize: bool,
    options: dict[str, Any],
    solver: Callable[..., Solution],
) -> Tuning:
    """`search` with a goal, by calls of `solver`, so that running the winner compiles nothing.

    If no run qualifies, the score is NaN and the method is the one that came nearest.
    """
    found, L = _curvatures(problem, space.preconditioner(), precise=False)
    metric = metric or ("value" if "steps" in options else "steps")
    kind = functools.partial(_Solves, solver=solver)
    step, momentum, score, cost = _by_trials(kind, problem, space, L, metric, maximize, options)
    method = _build_with_arrays(space, step, momentum)
    spent = _HESSIAN_PRODUCT * int(found.products)
    return Tuning(method, space.settings(step, momentum), score, spent + cost)


def _has_goal(options: dict[str, Any]) -> bool:
    return bool(options.keys() & {"tol", "atol", "until", "steps"})


def with_default_goal(options: dict[str, Any]) -> dict[str, Any]:
    """The options with a budget, unless the length is fixed, and `tol` if there is no goal."""
    if "steps" in options:
        return options
    limit = checks.whole_number("max_steps", options.get("max_steps", DEFAULT_MAX_STEPS), 0)
    return options | {"max_steps": limit} | ({} if _has_goal(options) else {"tol": _DEFAULT_TOL})


def _by_trials(
    kind: Callable[..., _Sweeps],
    problem: Problem,
    space: SearchSpace,
    L: float,
    metric: str,
    maximize: bool,
    options: dict[str, Any],
) -> tuple[float, float, float, int]:
    """The step, the momentum, their score or NaN, and the gradients that the trials took."""
    space.require_a_step()
    trials = kind(problem, space, L or 1.0, metric, -1 if maximize else 1, dict(options))
    friction = _Window(np.log(0.1), np.log(2.5), 6, 0) if space.has_momentum else _Window(0, 1, 1)
    _zoom(trials, [_Window(0.0, 0.4, 14), friction])
    if trials.point and metric == "steps" and "steps" not in options and trials.cost > 0:
        trials.leave_a_margin()
    if metric == "steps" and trials.cost == 0:  # the start meets the goal: any step ties
        trials.point = [np.log(0.5), friction.centre]
    step, momentum = map(float, trials.settings(*np.exp(trials.point or trials.nearest)))
    score = (-trials.cost if maximize else trials.cost) if trials.point else np.nan
    return step, momentum, score, trials.evaluations


def _curvatures(
    problem: Problem, M: Preconditioner | None, precise: bool
) -> tuple[Spectrum, float]:
    """The spectrum at the start, and the greatest magnitude in it."""
    if precise or isinstance(problem, ConstantHessian):
        found = spectrum(problem, preconditioner=M, which="both" if precise else "max")
    else:
        is_whole = trees.size(problem.start) <= _FEW_UNKNOWNS or not (M is None or M.is_diagonal)
        exact = None if is_whole else False
        found = spectrum(problem, preconditioner=M, which="max", exact=exact, tol=0.2)
    if not np.isfinite(L := float(max(found.max, -found.min))):
        raise ValueError("the Hessian at the start is not finite: check x0 and the data")
    return found, L


def _least_curvature(found: Spectrum) -> float:
    """The least eigenvalue that is not zero, since flat directions need no step; 0 if unknown."""
    eigenvalues = np.asarray([found.min] if found.eigenvalues is None else found.eigenvalues)
    curved = eigenvalues[abs(eigenvalues) > found.min_error]
    return float(curved[0]) if found.converged and curved.size else 0.0


def tune(
    problem: Problem,
    constructor: Callable[..., Any],
    *,
    metric: str | None = None,
    maximize: bool = False,
    **options: Any,
) -> Any:
    """The method that `constructor` makes with the best step size for this problem.

    On a quadratic, given no goal, it is the one with the best asymptotic rate, in closed form.
    Otherwise small sweeps start around the edge of stability that the Hessian at the start
    predicts, and close in on the best run. A trial ends as soon as it diverges or falls behind.
    The step with the fewest steps to converge is then shortened until it has a margin.
    The method prints as what was chosen, and an optax transformation has that as `settings`.

    Args:
        problem: any problem.
        constructor: takes a step size, as `jaxgd.gd` and `optax.adam` do. If it also needs a
            `momentum`, that is tuned too.
        metric: what to minimise: "steps" by default, or "value" if `steps` is given.
        maximize: prefer the greatest.
        **options: the goal, as for `sweep`: `tol` (1e-6 by default), `atol`, `until` and
            `max_steps`, or `steps`; and `metrics` or `device`.

    >>> import jaxgd
    >>> jaxgd.tune(jaxgd.quadratic([1, 9], [1, 1]), jaxgd.heavy_ball)
    HeavyBall(step_size=0.25, momentum=0.25)
    """
    return search(problem, constructor, metric=metric, maximize=maximize, **options).method
