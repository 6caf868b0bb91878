"""Guarantees checked on a run's iterates, whichever optimizer made them.

`problem` may be a plain function. `iterates` is a `Solution` recorded with `history="x"`, or
a pytree like x whose leaves have one more axis in front.
Each assertion returns how many inequalities it checked, and follows chex's conventions.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr
from jax import Array
from jax.scipy.special import kl_div

from jaxgd import checks, trees
from jaxgd.methods.mirror import DEFAULT_START, MAX_EXPONENT
from jaxgd.problems.base import Problem
from jaxgd.problems.objective import objective
from jaxgd.solver.solution import Solution
from jaxgd.status import Status
from jaxgd.testing.failure import Finding, assertion, escaped, nothing_checked
from jaxgd.testing.records import cell_name, grid_names
from jaxgd.theory.roots import namespace
from jaxgd.trees import Params

ProblemLike: TypeAlias = Problem | Callable[[Params], Any]

Result: TypeAlias = tuple[Any, list[Finding]]

_ROUNDING = 64  # epsilons, of the terms of an inequality
_POWER_STEPS = 100


def _check(
    claim: str,
    unit: str,
    sides: Any,
    real: Any = True,
    label: Callable[[Any], Any] = lambda place: place,
    **numbers: Any,
) -> Result:
    """Whether left ≤ right + rounding in each `real` entry. `numbers` fill in the claim."""
    xp = namespace(sides, real)
    left, right, rounding, real = (xp.ravel(a) for a in xp.broadcast_arrays(*sides, real))
    count = xp.sum(real)
    findings = [nothing_checked(count == 0, f"there is no {unit}")]
    if left.size:
        with np.errstate(all="ignore"):
            misses = xp.nan_to_num((left - right) / rounding, nan=np.inf)
        misses = xp.where(real & ~(left <= right), misses, 0)
        worst, failures = misses.argmax(), xp.sum(misses > 1)
        sentence = (
            f"{claim} fails at {{failures:,}} of {{count:,}} {unit}s; worst is {unit} {{worst}}, "
            "with {left:.9g} above {right:.9g}"
        )
        numbers |= {"failures": failures, "count": count, "worst": label(worst)}
        numbers |= {"left": left[worst], "right": right[worst]}
        findings.append(Finding(failures > 0, sentence, numbers))
    return count if xp is jnp else int(count), findings


def _as_problem(problem: ProblemLike, points: Any, *, stacked: bool = True) -> Problem:
    """A plain function takes the shape of x from the points."""
    if isinstance(problem, Problem):
        return problem
    if isinstance(points, Solution):
        return objective(problem, points.x)
    if points is None:
        raise ValueError("a plain function needs points; or pass jaxgd.objective(fn, x0)")
    points = trees.as_floats(points)
    return objective(problem, jax.tree.map(lambda leaf: leaf[0], points) if stacked else points)


def _points(problem: Problem, iterates: Any, consecutive: bool = True) -> tuple[Params, Any]:
    """The points, and which are real: a history goes on past the end of its run."""
    if not isinstance(iterates, Solution):
        points = jax.vmap(problem.params)(trees.as_floats(iterates))
        return points, np.ones(len(jax.tree.leaves(points)[0]), bool)
    history, options = iterates.history, iterates.options
    if checks.is_traced(history):
        has_gaps = bool(options and options.history and options.history.every != 1)
    else:
        has_gaps = bool(np.any(np.diff(history.get("step", [0])) != 1))
    if "x" not in history or (consecutive and has_gaps):
        raise ValueError('iterates must be recorded at every step: solve with history="x"')
    real = history["step"].astype(np.int32) <= iterates.steps
    count = len(real) if checks.is_traced(real) else int(np.sum(real))
    return _points(problem, jax.tree.map(lambda leaf: leaf[:count], history["x"]))[0], real[:count]


def _each_step(fn: Callable[..., Any], points: Params, *per_step: Any) -> Any:
    before, after = (
        jax.tree.map(lambda leaf, s=s: leaf[s], points) for s in (np.s_[:-1], np.s_[1:])
    )
    count = len(jax.tree.leaves(before)[0])
    columns = [jnp.broadcast_to(jnp.asarray(values), count) for values in per_step]
    return jax.jit(jax.vmap(fn))(before, after, *columns)


@assertion(when_disabled=0)
def assert_descent_lemma(
    problem: ProblemLike, iterates: Any, L: float, step_size: Any = None
) -> Result:
    """Assert f(x⁺) ≤ f(x) + gᵀ(x⁺ − x) + L‖x⁺ − x‖²/2 at every step.

    With `step_size`, a number or one per step, assert what follows for gradient descent instead:
    f(x⁺) ≤ f(x) − α(1 − αL/2)‖g‖².
    """
    problem = _as_problem(problem, iterates)
    L = checks.at_least("L", L, 0)

    def sides(x: Params, following: Params, alpha: Array) -> tuple[Array, ...]:
        value, grad = problem.evaluate(x)
        (after, grad_after), taken = problem.evaluate(following), optax.tree.sub(following, x)
        change = taken if step_size is None else trees.scale(-alpha, grad)
        bound = trees.dot(grad, change) + L * trees.dot(change, change) / 2
        eps, x_norm = _ROUNDING * trees.epsilon(x), trees.norm(x)
        # A value may be the difference of terms as large as L‖x‖². Within that much rounding,
        # the gradients give the change in f more exactly.
        rise, estimate = after - value, trees.dot(optax.tree.add(grad, grad_after), taken) / 2
        blurred = abs(rise - estimate) <= eps * L * x_norm**2
        rise = jnp.where(blurred, jnp.minimum(rise, estimate), rise)
        terms = abs(value) + x_norm * (trees.norm(grad) + L * (trees.norm(taken) + eps * x_norm))
        return rise, bound, eps * terms

    points, real = _points(problem, iterates)
    found = _each_step(sides, points, 0.0 if step_size is None else step_size)
    return _check("the descent lemma with L = {L:g}", "step", found, real[1:], L=L)


@assertion(when_disabled=0)
def assert_smooth(problem: ProblemLike, L: float, points: Any = None, *, seed: int = 0) -> Result:
    """Assert that no curvature exceeds L, which makes the gradient L-Lipschitz.

    Power iteration finds the greatest curvature at each of `points`, which are given as iterates
    are: by default the start and 31 random points near and far. The gradients of neighbours in
    that list are compared too, which shows a kink between them. This can refute L, not prove it.
    """
    problem = _as_problem(problem, points)
    L = checks.at_least("L", L, 0)
    start, unravel = trees.ravel_real(problem.start)
    rng = np.random.default_rng(seed)
    if points is None:
        radii = np.r_[0, np.geomspace(1e-2, 10, 31)][:, None]
        offsets = (radii * rng.normal(size=(32, start.size))).astype(start.dtype)
        points = jax.vmap(unravel)(start[None] + offsets * (1 + trees.max_abs(start)))
        real = jnp.isfinite(jax.vmap(problem.value)(points))
        order = jnp.argsort(~real, stable=True)  # so that the points in the domain are neighbours
        points, real = jax.tree.map(lambda leaf: leaf[order], (points, real))
    else:
        points, real = _points(problem, points, consecutive=False)
    probe, eps = (
        unravel(jnp.asarray(rng.normal(size=start.size), start.dtype)),
        trees.epsilon(points),
    )

    def steepest(x: Params) -> Array:
        def power(_: int, v: Params) -> Params:
            length = trees.norm(v)
            return problem.hvp(x, trees.scale(1 / jnp.where(length > 0, length, 1), v))

        return trees.norm(jax.lax.fori_loop(0, _POWER_STEPS, power, probe))

    def secant(x: Params, y: Params) -> tuple[Array, ...]:
        g, h = problem.evaluate(x).grad, problem.evaluate(y).grad
        terms = trees.norm(g) + trees.norm(h) + L * (trees.norm(x) + trees.norm(y))
        return (
            trees.norm(optax.tree.sub(g, h)),
            L * trees.norm(optax.tree.sub(x, y)),
            _ROUNDING * eps * terms,
        )

    curvatures = jax.jit(jax.vmap(steepest))(points), L, _ROUNDING * eps * L
    count, findings = _check("curvature ≤ {L:g}", "point", curvatures, real, L=L)
    claim = "‖g(x) − g(y)‖ ≤ {L:g}·‖x − y‖"
    pairs, (_, *failures) = _check(claim, "pair", _each_step(secant, points), real[1:], L=L)
    return count + pairs, findings + failures


@assertion(when_disabled=0)
def assert_average_gap(
    problem: ProblemLike,
    average: Solution | Params,
    f_min: float,
    R: float,
    G: float,
    T: int | None = None,
) -> Result:
    """Assert f(x̄) − f* ≤ RG/√T for the mean x̄ of T iterates, as a point or as a `Solution`."""
    problem = _as_problem(problem, average, stacked=False)
    if isinstance(average, Solution):
        average, T = average.x, average.steps if T is None else T
    if T is None:
        raise ValueError("T, the number of iterates in the mean, is needed with a bare point")
    bound = (
        checks.at_least("R", R, 0)
        * checks.at_least("G", G, 0)
        / namespace(T).asarray(checks.whole_number("T", T, 1), float) ** 0.5
    )
    value = problem(average)
    rounding = _ROUNDING * trees.epsilon(value) * abs(value)
    return _check("f − f* ≤ RG/√T", "mean", (value - f_min, bound, rounding))


class _Curves(NamedTuple):
    """Histories of a metric, with the records along the last axis.

    Attributes:
        at: the step of each record.
        steps: where each run ended.
        status: how it ended.
        value: its last value.
        settings: the grid's coordinates that a bound asks for, by name.
        label: from a place among all the records to its name.
    """

    values: Any
    at: Any
    steps: Any
    status: Any
    value: Any
    settings: dict[str, Any]
    label: Callable[[Any], Any]


def _curves(runs: Any, metric: str, bound: Any) -> _Curves:
    if not isinstance(runs, Solution | xr.Dataset):
        raise TypeError(
            f"runs must come from jaxgd.solve or jaxgd.sweep, not {type(runs).__name__}"
        )
    if not (metric in runs.history if isinstance(runs, Solution) else f"history_{metric}" in runs):
        raise ValueError(f"runs has no history of {metric!r}: record it with history={metric!r}")
    if isinstance(runs, Solution):
        values, at = runs.history[metric], runs.history["step"]
        if np.shape(values) != np.shape(at):
            raise ValueError(f"the metric {metric!r} must be one number a step")
        ends = runs.steps, runs.status, runs.value
        return _Curves(values, at, *ends, {}, lambda place: at.ravel()[place])
    cells, at = runs["steps"], np.atleast_1d(runs["iteration"])

    def by_cell(variable: xr.DataArray, **inner: int) -> np.ndarray:
        return variable.variable.set_dims({**cells.sizes, **inner}).values

    def label(place: Any) -> str:
        return f"{at[place % len(at)]} of {cell_name(cells, place // len(at))}"

    names = grid_names("bound", bound, cells, skip=1) if callable(bound) else []
    settings = {name: by_cell(cells[name], iteration=1) for name in names}
    values = by_cell(runs[f"history_{metric}"], iteration=len(at))
    status, value = by_cell(runs["status"]), by_cell(runs["value"])
    return _Curves(values, at, cells.values, status, value, settings, label)


@assertion(when_disabled=0)
def assert_bound(
    runs: Solution | xr.Dataset, bound: Any, metric: str = "gap", *, atol: float = 0.0
) -> Result:
    """Assert that a recorded metric is at or under a curve at every step.

    A run that blew up between two records fails, since its history does not show that.

    Args:
        runs: from `solve` or `sweep`, with a history of the metric.
        bound: a function of an array of steps and, for a sweep, of any grid names that it takes
            next. Or else a number, or one for each record.
        metric: f − f* by default.
        atol: what the metric may be off by, beyond the rounding of its first record.

    >>> import jaxgd
    >>> problem = jaxgd.conditioned_quadratic(100, dim=4)  # L = 1 and ‖x₀ − x*‖² = 4
    >>> run = jaxgd.solve(problem, jaxgd.fista(1, restart=False), steps=50, history="gap")
    >>> jaxgd.assert_bound(run, lambda k: 2 * 4 / (k + 1) ** 2)
    51
    """
    values, at, steps, status, value, settings, label = _curves(runs, metric, bound)
    xp, atol = namespace(values, at), checks.at_least("atol", atol, 0)
    eps, values, at = trees.epsilon(values), xp.asarray(values, float), xp.asarray(at, float)
    # A bound such as 1/k is infinite at the start.
    with np.errstate(divide="ignore", over="ignore"):
        curve = bound(at, **settings) if callable(bound) else bound
    xp = namespace(values, curve)
    try:
        curve = xp.broadcast_to(xp.asarray(curve, float), values.shape)
    except ValueError as error:
        raise ValueError(f"bound does not fit the history of {metric!r}: {error}") from None
    size = abs(values[..., :1])
    if metric in ("gap", "value"):  # a gap may be the difference of two values
        size += xp.fmin(abs(xp.asarray(value, float)[..., None]), size / (_ROUNDING * eps) ** 0.5)
    last = xp.asarray(steps, float)[..., None]
    sides = values, curve, atol + _ROUNDING * eps * size
    count, findings = _check(f"the bound on {escaped(metric)}", "step", sides, at <= last, label)
    blew_up = xp.isin(xp.asarray(status), xp.asarray([Status.DIVERGED, Status.NON_FINITE]))
    unseen = xp.sum(blew_up & (at != last).all(axis=-1) & (at > last).any(axis=-1))
    sentence = "{unseen:,} of the runs blew up between two records, where no bound was checked"
    return count, [*findings, Finding(unseen > 0, sentence, {"unseen": unseen})]


@assertion(when_disabled=0)
def assert_bregman_decrease(
    problem: ProblemLike,
    iterates: Any,
    solution: Params,
    *,
    f_min: float | None = None,
    step_size: Any = None,
    signed: bool = False,
) -> Result:
    """Assert D(z, x⁺) ≤ D(z, x) − αf at every step, for the relative entropy D.

    Args:
        problem: a `linear_system`, unless `f_min` is given.
        iterates: positive, unless `signed`.
        solution: any z ≥ 0 that solves the problem.
        f_min: for any smooth convex function; (f − f*)/2 then stands for f.
        step_size: α, as a number or one per step. By default min(f/‖g‖²ₓ, 1.79/‖g‖∞).
        signed: the iterates are u − v from `eg_pm`, and z may have either sign.
    """
    problem = _as_problem(problem, iterates)
    (points, real), z = _points(problem, iterates), trees.flat(problem.params(solution))
    if not signed and not checks.is_traced(z) and (np.asarray(z) < 0).any():
        raise ValueError("solution must not be negative; pass signed=True for eg_pm")
    first = trees.flat(jax.tree.map(lambda leaf: leaf[0], points))
    product = jnp.where(first == 0, DEFAULT_START**2, 2 * first**2)  # u·v never changes

    def weights(x: Params) -> tuple[Array, Array]:
        """The weights, and those that they are heading for."""
        vector = trees.flat(x)
        if not signed:
            return vector[None], z[None]
        larger = (abs(vector) + jnp.sqrt(vector**2 + 4 * product)) / 2
        pair = jnp.stack([larger, product / larger])
        return jnp.where(vector[None] >= 0, pair, pair[::-1]), jnp.maximum(jnp.stack([z, -z]), 0)

    def sides(x: Params, following: Params, alpha: Array) -> tuple[Array, ...]:
        value, grad = problem.evaluate(x)
        gap, g = value if f_min is None else (value - f_min) / 2, trees.flat(grad)
        (now, target), (then, _) = weights(x), weights(following)
        if step_size is None:
            alpha = jnp.minimum(gap / jnp.sum(now.sum(axis=0) * g**2), MAX_EXPONENT / abs(g).max())
            alpha = jnp.where((gap > 0) & (abs(g).max() > 0), alpha, 0)
        before = kl_div(target, now).sum()
        rounding = _ROUNDING * trees.epsilon(x) * (before + now.sum() + target.sum())
        return kl_div(target, then).sum(), before - alpha * gap, rounding

    found = _each_step(sides, points, 0.0 if step_size is None else step_size)
    return _check("D(z, x⁺) ≤ D(z, x) − αf", "step", found, real[1:])
