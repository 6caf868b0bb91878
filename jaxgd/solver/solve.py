"""One run, from start to finish."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import optax

from jaxgd import trees
from jaxgd.methods.base import Method
from jaxgd.methods.newton import Newton
from jaxgd.methods.optax_bridge import as_method
from jaxgd.problems.base import Problem
from jaxgd.problems.objective import objective
from jaxgd.problems.vector import VectorProblem
from jaxgd.solver.job import Job
from jaxgd.solver.lanes import SingleLane
from jaxgd.solver.options import HistoryLike, Metrics, parse_options
from jaxgd.solver.pace import Pace
from jaxgd.solver.solution import Solution
from jaxgd.solver.stages import run_to_end
from jaxgd.trees import Params, Scalar

_LBFGS = optax.lbfgs()  # made once, since each one has its own compiled code


def _default_method(problem: Problem) -> Any:
    return Newton() if isinstance(problem, VectorProblem) else _LBFGS


def solve(
    problem: Problem | Callable[[Params], Any],
    method: Method | optax.GradientTransformation | None = None,
    *,
    x0: Params = None,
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

    Args:
        problem: a problem, or a plain function if `x0` is given.
        method: a jaxgd method or any optax transformation. By default, the best for the problem.
        x0: the start, in place of the problem's own.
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
    if isinstance(problem, Problem):
        problem = problem if x0 is None else problem.starting_at(x0)
    elif not callable(problem):
        raise TypeError(f"problem must be a jaxgd problem or a function, not {problem!r}")
    elif x0 is None:
        raise TypeError("x0 is needed when problem is a plain function")
    else:
        problem = objective(problem, x0)
    method = as_method(_default_method(problem) if method is None else method)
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
    solution = _solve(Job(problem, method, options, Pace(measures_rate=method.has_linear_rate)))
    return dataclasses.replace(solution, x=problem.restore(solution.x), origin=(problem, method))


@trees.jit
def _solve(job: Job) -> Solution:
    return run_to_end(SingleLane(job))
