"""`solve`: one run from start to finish, and the method that it picks by default."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxgd import checks, penalties, sets, tracing
from jaxgd.methods.base import Method
from jaxgd.methods.conjugate import ConjugateGradients
from jaxgd.methods.fista import Fista
from jaxgd.methods.lbfgs import LBFGS
from jaxgd.methods.marquardt import LevenbergMarquardt
from jaxgd.methods.modifiers import Preconditioned, Projected, Proximal
from jaxgd.methods.newton import LaggedNewton, Newton
from jaxgd.methods.optax_bridge import as_method
from jaxgd.oracle import MAX_FACTORED_DIM
from jaxgd.penalties import Penalty
from jaxgd.preconditioners import Equilibrated, Jacobi
from jaxgd.problems.base import Problem
from jaxgd.problems.least_squares import LeastSquares
from jaxgd.problems.logistic import Logistic
from jaxgd.problems.matrices import Operator
from jaxgd.problems.nonlinear import NonlinearLeastSquares
from jaxgd.problems.objective import as_problem
from jaxgd.problems.quadratic import Quadratic
from jaxgd.problems.training import Training
from jaxgd.problems.vector import VectorProblem
from jaxgd.solver import resume as resuming
from jaxgd.solver.autodiff import frozen, with_derivatives
from jaxgd.solver.multipliers import solve_in_set
from jaxgd.solver.options import HistoryLike, Metrics, parse_options
from jaxgd.solver.regression import Regression, doubted
from jaxgd.solver.run import Run
from jaxgd.solver.single import run_from_host, run_in_one_call
from jaxgd.solver.solution import Solution
from jaxgd.solver.staging import stage_method, stage_metrics, stage_problem
from jaxgd.trees import Params, Scalar

# Methods are immutable, and building one takes longer than a small solve.
_LBFGS, _FISTA, _NEWTON, _CG = LBFGS(), Fista(), Newton(), ConjugateGradients()
_JACOBI_CG, _LAGGED_NEWTON = Preconditioned(_CG, Jacobi()), LaggedNewton()
_EQUILIBRATED_CG = Preconditioned(_CG, Equilibrated())
_MARQUARDT = LevenbergMarquardt()


def default_method(problem: Problem, restriction: object = None) -> Method:
    """The best method for a problem, which is yet to be given its constraint or penalty."""
    if isinstance(problem, Training):
        raise TypeError("training has no default method: pass one, such as optax.adam(1e-3)")
    if isinstance(problem, NonlinearLeastSquares) and isinstance(restriction, sets.Box | None):
        return _MARQUARDT
    if restriction is not None:
        return _LBFGS if isinstance(restriction, sets.Box | penalties.ElasticNet) else _FISTA
    if isinstance(problem, Logistic) and problem.x0.size <= MAX_FACTORED_DIM:
        # With no ridge the data may be separable, and it takes exact Newton steps to prove that.
        ridged = not checks.is_traced(problem.ridge) and np.asarray(problem.ridge).any()
        return _LAGGED_NEWTON if ridged else _NEWTON
    if isinstance(problem, Quadratic):
        if isinstance(problem.matrix, Operator):
            return _EQUILIBRATED_CG
        if not problem.is_diagonal and problem.x0.size > MAX_FACTORED_DIM:
            return _JACOBI_CG
    return _NEWTON if isinstance(problem, VectorProblem) else _LBFGS


def solve(
    problem: Problem | Callable[[Params], Any],
    method: Method | optax.GradientTransformation | None = None,
    *,
    x0: Params = None,
    constraint: Any = None,
    penalty: Penalty | None = None,
    has_aux: bool = False,
    tol: Scalar | None = None,
    atol: Scalar | None = None,
    max_steps: int | None = None,
    steps: int | None = None,
    metrics: Metrics = None,
    until: Mapping[str, Scalar] | None = None,
    history: HistoryLike = None,
    resume: Solution | None = None,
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
        metrics: `{name: fn(x)}`, names of built-in metrics, or a list of both, to report at the
            end. `fn` may return a dict, and may also name `optimizer`, `opt_state`, `step` and
            `problem`.
        until: `{name: threshold}`; converge when every such metric is at or below its threshold,
            and `tol` is met if it was given.
        history: True, a number of steps between records, names, or a `History`.
        resume: an earlier `Solution` of this problem and method, to go on from. `steps`,
            `max_steps` and the history count from its start.

    >>> import jaxgd
    >>> solution = jaxgd.solve(jaxgd.quadratic([1, 4], [1, 4]), jaxgd.gd(0.4), tol=1e-3)
    >>> solution.message
    'Converged after 14 steps.'
    >>> print(f"{solution.rate:.3f}")
    0.600
    """
    problem = as_problem(problem, x0, has_aux)
    default = None
    if method is None:
        method = default = default_method(problem, penalty if constraint is None else constraint)
    method = as_method(method if constraint is None else Projected(method, constraint))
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
    if resume is not None:
        resuming.check(resume, options.max_steps)
    staged, own_metrics = stage_problem(problem, options)
    run = Run(staged, method, options.without_functions(), own_metrics)
    with jax.debug_nans(False), jax.debug_infs(False):  # NaN marks what a run has not measured
        if default is None or (resume is not None and resume.progress is not None):
            solution = _solve_as_given(run, resume)
        else:
            solution = _by_default(problem, run, default, resume)
    if jax.debug_nans.value and not checks.is_traced(solution):
        staged.evaluate(staged.params(solution.x))  # raises where the function itself makes one
    x = problem.restore(solution.x)
    return dataclasses.replace(solution, x=x, origin=(problem, method), options=options)


def _by_default(problem: Problem, run: Run, method: Method, earlier: Solution | None) -> Solution:
    """`method` is the run's, without its constraint or penalty.

    A regression in other variables may take several runs. To resume it, they are made again.
    """
    if not isinstance(problem, LeastSquares | Logistic) or problem.centred is None:
        return _solve_as_given(run, earlier)
    restriction = run.method.feasible_set() or run.method.added_penalty()
    if (
        restriction is not None
        and problem.units is None
        and problem.centred.is_needless(problem.intercept)
    ):
        return _solve_as_given(run, earlier)
    if isinstance(restriction, sets.Box | penalties.ElasticNet | None):
        return Regression(problem, run, method).solve(_solve)
    found = solve_in_set(problem, run, default_method, _solve)
    found = found or doubted(problem, run, _solve_as_given(run, None))
    return dataclasses.replace(found, progress=None)


def _solve_as_given(run: Run, earlier: Solution | None) -> Solution:
    return _solve(run._replace(method=stage_method(run.method, run.problem)), earlier)


def _solve(run: Run, earlier: Solution | None = None) -> Solution:
    run = stage_metrics(run)
    arrays = [leaf for leaf in jax.tree.leaves((run, earlier)) if isinstance(leaf, jax.Array)]
    here = jax.device_put(np.False_)  # a tracer under `jit`, and else on the default device
    # A loss that could not be staged may hide a tracer in its closure.
    if not (checks.is_traced(here, arrays) or tracing.holds_user_code(run.problem)):
        devices = {device for array in arrays if array.committed for device in array.devices()}
        on_mesh = len(devices) > 1 or not jax.sharding.get_abstract_mesh().empty
        if not (on_mesh or tracing.jit_is_disabled()):
            return run_from_host(run, earlier, *(devices or here.devices()))
    if run.problem.source is not None:
        raise ValueError(
            "the host hands over its batches between calls of compiled code, so this run cannot "
            "go under jit, vmap, grad, disable_jit or a mesh; make batches a function "
            "(step, key) -> batch, or put the data in args and use batch_size"
        )
    length = run.options.max_steps if run.options.fixed_length else None
    if checks.is_traced(length):  # with no length to unroll to, forward mode passes the loop
        return run_in_one_call(run, earlier)
    given = run, earlier
    solution = run_in_one_call(*(frozen(given) if checks.is_traced(arrays) else given))
    if not checks.is_traced(arrays, solution):
        return solution
    return with_derivatives(run, solution, None if length is None else int(length), earlier)
