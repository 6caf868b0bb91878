"""One run, from start to finish."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import optax

from jaxgd import checks, sets, trees
from jaxgd.methods.base import Method
from jaxgd.methods.modifiers import Projected, Proximal
from jaxgd.methods.optax_bridge import as_method
from jaxgd.penalties import Penalty
from jaxgd.problems.base import Problem
from jaxgd.problems.objective import objective
from jaxgd.solver.defaults import default_method
from jaxgd.solver.derivatives import frozen, with_derivatives
from jaxgd.solver.job import Job
from jaxgd.solver.lanes import SingleLane
from jaxgd.solver.options import HistoryLike, Metrics, parse_options
from jaxgd.solver.pace import Pace
from jaxgd.solver.solution import Solution
from jaxgd.solver.stages import run_to_end
from jaxgd.solver.training import make_job
from jaxgd.trees import Params, Scalar


def solve(
    problem: Problem | Callable[[Params], Any],
    method: Method | optax.GradientTransformation | None = None,
    *,
    x0: Params = None,
    constraint: Callable[[Params], Params] | None = None,
    penalty: Penalty | None = None,
    has_aux: bool = False,
    tol: Scalar | None = None,
    atol: Scalar | None = None,
    max_steps: int | None = None,
    steps: int | None = None,
    metrics: Metrics = None,
    until: Mapping[str, Scalar] | None = None,
    history: HistoryLike = None,
) -> Solution:
    """Minimise a problem. Pure: it works under `jax.jit` and `jax.vmap`, and never raises on a
    run that fails; look at `status` and `message`.

    It is differentiable in both modes. A run with `steps=n` has the derivatives of those steps.
    Any other has those of the minimiser, found implicitly, or NaN if it did not reach one.

    Args:
        problem: a problem, or a plain function if `x0` is given.
        method: a jaxgd method or any optax transformation. By default, the best for the problem.
        x0: the start, in place of the problem's own.
        constraint: one of `jaxgd.sets`; short for `projected(method, constraint)`.
        penalty: one of `jaxgd.penalties`; short for `proximal(method, penalty)`.
        has_aux: the plain function returns `(value, aux)`.
        tol: converge at the first step with ‖g‖ ≤ atol + tol·‖g₀‖. With no `tol`, `atol` or
            `until`, converge when the estimated error in x is negligible.
        atol: see `tol`. Given one of the two, the other is 0.
        max_steps: the budget; 10,000 by default.
        steps: take exactly this many steps, unless the run diverges or meets a NaN.
        metrics: `{name: fn(x)}`, or names of built-in metrics, to report at the end.
        until: `{name: threshold}`; converge when every such metric is at or below its threshold,
            and `tol` is met if it was given.
        history: True, a number of steps between records, names, or a `History`.

    >>> import jaxgd
    >>> solution = jaxgd.solve(jaxgd.quadratic([1, 4], [1, 4]), jaxgd.gd(0.4), tol=1e-3)
    >>> solution.message
    'Converged after 14 steps.'
    >>> print(f"{solution.rate:.3f}")
    0.600
    """
    problem = _as_problem(problem, x0, has_aux)
    if method is None:
        method = default_method(problem, penalty if constraint is None else constraint)
    method = as_method(method if constraint is None else Projected(method, sets.custom(constraint)))
    method = method if penalty is None else Proximal(method, penalty)
    if problem.start_given:
        method.check_start(problem.start)
    options = parse_options(
        tol=tol,
        atol=atol,
        max_steps=max_steps,
        steps=steps,
        metrics=metrics,
        until=until,
        history=history,
    )
    if options.uses("distance"):
        problem = problem.with_minimiser()
    job = make_job(problem, method, options, Pace(measures_rate=method.has_linear_rate))
    if checks.is_traced(steps):  # no length to unroll to: forward mode goes through the loop
        solution = _solve(job)
    else:
        traced = checks.is_traced(job)
        solution = _solve(frozen(job) if traced else job)
        if traced or checks.is_traced(solution):  # a function may close over a tracer
            length = int(options.max_steps) if options.fixed_length else None
            solution = with_derivatives(job, solution, length)
    return dataclasses.replace(solution, x=problem.restore(solution.x), origin=(problem, method))


def _as_problem(problem: Any, x0: Params, has_aux: bool) -> Problem:
    if isinstance(problem, Problem):
        if has_aux:
            raise TypeError("has_aux is for a plain function: pass it to jaxgd.objective instead")
        return problem if x0 is None else problem.starting_at(x0)
    if not callable(problem):
        raise TypeError(f"problem must be a jaxgd problem or a function, not {problem!r}")
    if x0 is None:
        raise TypeError("x0 is needed when problem is a plain function")
    return objective(problem, x0, has_aux=has_aux)


@trees.jit
def _solve(job: Job) -> Solution:
    # Compilation drops a factorisation that the run does not use.
    solution = run_to_end(SingleLane(job._replace(problem=job.problem.factored())))
    return dataclasses.replace(solution, aux=job.problem.auxiliary(solution.x))
