"""Makes a `Run` whose code depends on no Python object of the user's.

Each of the user's functions is traced once, at every call of `solve` or `sweep`. Its jaxpr then
stands in for it, so equal code is compiled once, and results follow whatever data it reads today.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxgd import penalties, sets, tracing, trees
from jaxgd.methods.base import Method, Step
from jaxgd.methods.step_rules import Schedule
from jaxgd.oracle import Evaluation, Oracle
from jaxgd.problems.base import Problem
from jaxgd.solver.batch import row_shapes
from jaxgd.solver.metrics import Metric
from jaxgd.solver.options import Options
from jaxgd.solver.run import Iterate, Run
from jaxgd.trees import Params

_HOLDERS = Schedule, sets.Custom, penalties.Custom  # of functions whose arguments are known


def stage_problem(
    problem: Problem, options: Options, sampled: bool = True
) -> tuple[Problem, dict[str, Metric]]:
    """The problem and the user's metrics, as a `Run` holds them.

    A run on minibatches is judged on a sample of the data if `sampled`, unless it is to converge
    on its gradient, which is a claim about all the data. A metric that names the optimizer's state
    is left for `stage_metrics` to trace.
    """
    if not problem.is_deterministic and options.tol is not None:
        raise ValueError(
            "under random keys or on batches of your own a small gradient is luck, so tol and atol "
            "cannot show convergence; use steps, or until"
        )
    if any(options.uses(name) and name not in options.own_metrics for name in ("distance", "gap")):
        problem = problem.with_minimiser()
    if sampled and options.tol is None and not options.tests_error:
        problem = problem.sampled()
    staged = problem if tracing.jit_is_disabled() else problem.traced()

    def as_metric(fn: Any) -> Metric:
        metric = Metric.of(fn, problem, staged)
        if {"optimizer", "opt_state"} & set(metric.wants):
            return metric
        offered = {"step": jax.ShapeDtypeStruct((), jnp.int32), "problem": staged}
        return _traced(metric, metric.arguments(_shapes(staged.x0), staged.model_state, **offered))

    return staged, {name: as_metric(fn) for name, fn in options.own_metrics.items()}


def stage_metrics(run: Run) -> Run:
    """With the metrics traced that had to wait for the method. The run may hold tables."""
    waiting = [name for name, metric in run.metrics.items() if trees.is_function(metric.fn)]
    if not waiting:
        return run

    def arguments(run: Run) -> dict[str, Any]:
        at = run.init()[0]
        return {name: run.metric_arguments(run.metrics[name], at) for name in waiting}

    shapes = eqx.filter_eval_shape(arguments, row_shapes(run))
    traced = {name: _traced(run.metrics[name], shapes[name]) for name in waiting}
    return run._replace(metrics=run.metrics | traced)


def _traced(metric: Metric, arguments: tuple[Any, ...]) -> Metric:
    if tracing.jit_is_disabled():
        return metric
    return dataclasses.replace(metric, fn=tracing.trace(metric.fn, *arguments))


def stage_method(method: Method, problem: Problem) -> Method:
    """The method as a `Run` holds it. `problem` is staged, and only its shapes matter."""
    restricted = method.feasible_set() is not None or method.added_penalty() is not None
    if problem.changes_units and restricted:
        raise ValueError(
            "a constraint or a penalty would bind the standardized variables, not your "
            "coefficients; use the original problem"
        )
    if tracing.jit_is_disabled() or not tracing.holds_user_code(method):
        return method
    x = _shapes(problem.x0)

    def is_holder(node: Any) -> bool:
        return isinstance(node, _HOLDERS)

    def traced(node: Any) -> Any:
        return node.traced(x) if is_holder(node) else node

    method = tracing.open_closures(jax.tree.map(traced, method, is_leaf=is_holder))
    return _trace_whole(method, problem) if tracing.holds_user_code(method) else method


def _shapes(tree: Any) -> Any:
    def shape(leaf: Any) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(leaf)
        sharding = kind.sharding if trees.is_sharded(leaf) else None
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding)

    return jax.tree.map(shape, tree)


class TracedMethod(Method):
    """A method of the user's own, or an optax transformation with a function of theirs in it."""

    traced_start: tracing.Traced
    traced_init: tracing.Traced
    traced_step: tracing.Traced
    constraint: sets.Constraint | None
    penalty: penalties.Penalty | None
    geometric_modes: bool = eqx.field(static=True)  # type: ignore[misc]
    has_linear_rate: bool = eqx.field(static=True)  # type: ignore[misc]
    has_recurrence: bool = eqx.field(static=True)
    period: int | None = eqx.field(static=True)

    @property
    def repeats_after(self) -> int | None:
        return self.period

    @property
    def is_linear(self) -> bool:
        return self.has_recurrence

    def feasible_set(self) -> sets.Constraint | None:
        return self.constraint

    def added_penalty(self) -> penalties.Penalty | None:
        return self.penalty

    def start(self, x: Params, given: bool) -> Params:
        return self.traced_start(x)

    def init(self, x: Params, oracle: Oracle) -> Any:
        return self.traced_init(oracle.function, x, oracle.here)

    def step(self, x: Params, state: Any, oracle: Oracle) -> Step:
        return self.traced_step(oracle.function, x, state, oracle.here)


def _trace_whole(method: Method, problem: Problem) -> TracedMethod:
    def first_function(problem: Problem) -> tuple[Problem, Any]:
        function = problem.for_step(jnp.int32(0))
        return function, function.value(function.start)

    def init(function: Problem, x: Params, here: Evaluation) -> Any:
        return jax.tree.map(jnp.asarray, method.init(x, Oracle(here.grad, here.value, function)))

    def step(function: Problem, x: Params, state: Any, here: Evaluation) -> Step:
        return method.checked_step(x, state, Oracle(here.grad, here.value, function))

    start = tracing.trace(lambda x: method.start(x, problem.start_given), _shapes(problem.x0))
    x, (function, value) = start.shapes, tracing.trace(first_function, problem).shapes
    here = Evaluation(_shapes(value), x)
    first = tracing.trace(init, function, x, here)
    later = tracing.trace(step, function, x, first.shapes, here)
    state = jax.tree.map(trees.settled, first.shapes, later.shapes.state)
    if jax.tree.leaves(_shapes(state)) != jax.tree.leaves(_shapes(first.shapes)):
        later = tracing.trace(step, function, x, state, here)
    return TracedMethod(
        traced_start=start,
        traced_init=first,
        traced_step=later,
        constraint=method.feasible_set(),
        penalty=method.added_penalty(),
        geometric_modes=bool(method.geometric_modes),
        has_linear_rate=bool(method.has_linear_rate),
        has_recurrence=method.is_linear,
        period=method.repeats_after,
    )


def untraced_code(run: Run) -> str | None:
    """A digest of what the user's code that could not be staged does today, if there is any.

    That is a subclass of `Problem`, `Constraint` or `Penalty`, or a loss whose custom derivative
    closes over its arguments. It is compiled as it stands, with its data in the code.
    """
    parts = run.problem, run.method.feasible_set(), run.method.added_penalty()
    if not tracing.holds_user_code(parts):
        return None

    def probe(run: Run) -> Any:
        at = Iterate(run.start, jnp.int32(0))
        return run.value(at), run.residual(at)

    return tracing.digest(tracing.trace(probe, row_shapes(run)))
