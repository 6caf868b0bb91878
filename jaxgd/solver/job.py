"""One run's problem, method and options, and the single place where a step is taken."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxgd import trees
from jaxgd.krylov import Correction
from jaxgd.methods.base import Method, Step, Trials
from jaxgd.oracle import Evaluation, MissingValue, Oracle
from jaxgd.penalties import Penalty
from jaxgd.problems.base import Problem
from jaxgd.sets import Constraint
from jaxgd.solver.options import Options
from jaxgd.solver.pace import Pace
from jaxgd.trees import Params


class Cursor(NamedTuple):
    """All that the next step depends on. Parts that a run does not need are None."""

    x: Params
    state: Any
    # Each is left out when working it out on demand is cheaper than carrying it.
    value: Array | None
    grad: Params
    extra: Trials | None  # evaluations beyond one a step
    failed: Array | None


def _pairwise_sum(terms: Array) -> Array:
    if 16 < terms.shape[-1] < 32:  # XLA fuses these lengths badly: let two halves of 16 overlap
        fresh = np.broadcast_to(np.arange(16) >= 32 - terms.shape[-1], (*terms.shape[:-1], 16))
        terms = terms[..., :16] + terms[..., -16:] * fresh.astype(terms.dtype)
    odd_ones = []
    while (count := terms.shape[-1]) > 1:
        half = count // 2
        odd_ones += [terms[..., -1]] if count % 2 else []
        terms = terms[..., :half] + terms[..., half : 2 * half]
    return sum(odd_ones, terms.sum(axis=-1))


class Job(NamedTuple):
    problem: Problem
    method: Method
    options: Options
    pace: Pace

    @property
    def start(self) -> Params:
        return self.method.start(self.problem.start, self.problem.start_given)

    @property
    def penalty(self) -> Penalty | None:
        penalty = self.method.added_penalty()
        return None if penalty is None else self.problem.adapt(penalty)

    @property
    def restriction(self) -> Constraint | Penalty | None:
        """The constraint or the penalty, if there is one."""
        return self.method.feasible_set() or self.penalty

    @property
    def total(self) -> Callable[[Array], Array]:
        """The sum along the last axis."""
        return _pairwise_sum if self.pace.pairwise else partial(jnp.sum, axis=-1)

    def length(self, tree: Params) -> Array:
        """A fast norm, too low on underflow and infinite on overflow: safe to screen with."""
        return jnp.sqrt(trees.dot(tree, tree, self.total if self.pace.pairwise else None))

    def _step(self, x: Params, state: Any, grad: Params, value: Array | None) -> Step:
        step = self.method.step(x, state, Oracle(grad, value, self.problem))
        if not isinstance(step, Step) or (step.increment is None) == (step.point is None):
            raise TypeError(
                f"{type(self.method).__name__}.step must return a jaxgd.Step "
                "with either an increment or a point"
            )
        return step

    def _step_without_value(self, x: Params, state: Any, grad: Params) -> Step | None:
        try:
            return self._step(x, state, grad, None)
        except MissingValue:  # caught inside the trace, which would otherwise keep its tracers
            return None

    def begin(self) -> Cursor:
        if self.problem.changes_units and self.restriction is not None:
            raise ValueError(
                "a constraint or a penalty would bind the standardized variables, not your "
                "coefficients; use the original problem"
            )
        x = self.start
        here = self.problem.evaluate(x)
        state = self.method.init(x, Oracle(here.grad, here.value, self.problem))
        step = jax.eval_shape(self._step_without_value, x, state, here.grad)
        if reads_value := step is None:
            step = jax.eval_shape(self._step, x, state, here.grad, here.value)
        here = trees.cast_like(here, here)
        carries_grad = step.evaluation is not None or not self.pace.blocks
        reads_value |= "value" in self.options.until or not self.problem.gradient_shows_all
        carries_value = carries_grad and reads_value
        return Cursor(
            x=x,
            state=jax.tree.map(_settle_dtype, state, step.state),
            value=here.value if carries_value else None,
            grad=here.grad if carries_grad else None,
            extra=None if step.trials is None else Trials(jnp.int32(0), jnp.int32(0)),
            failed=None if step.failed is None or self.options.fixed_length else jnp.asarray(False),
        )

    def look(self, cursor: Cursor) -> Evaluation:
        """The value, with any penalty, and the gradient. Compilation drops what is not used."""
        here, penalty = self._smooth_part(cursor), self.penalty
        if penalty is None:
            return here
        return here._replace(value=here.value + penalty(cursor.x).astype(here.value.dtype))

    def _smooth_part(self, cursor: Cursor) -> Evaluation:
        if cursor.value is not None:
            return Evaluation(cursor.value, cursor.grad)
        here = self.problem.evaluate(cursor.x)
        return here if cursor.grad is None else here._replace(grad=cursor.grad)

    def residual(self, cursor: Cursor) -> Params:
        """What must vanish at a solution: the gradient, or what a restriction leaves of it."""
        restriction, grad = self.restriction, self._smooth_part(cursor).grad
        return grad if restriction is None else restriction.stationarity(cursor.x, grad)

    def correction(self, cursor: Cursor, radius: Array) -> Correction:
        restriction, x, grad = self.restriction, cursor.x, self._smooth_part(cursor).grad
        if restriction is None:
            return self.problem.correction(x, grad, radius)
        return restriction.correction(x, grad, partial(self.problem.hvp, x), radius)

    def usual_gradient(self, cursor: Cursor, first: Array) -> Array:
        """The norm against which growth is judged, given that of the first gradient."""
        return first

    def model_state(self, cursor: Cursor) -> Any:
        return None

    def move(self, cursor: Cursor) -> tuple[Cursor, Params]:
        """The cursor one step on, and that step before it was rounded into x."""
        return self.move_by(cursor, self._smooth_part(cursor))

    def move_by(self, cursor: Cursor, here: Evaluation) -> tuple[Cursor, Params]:
        step = self._step(cursor.x, cursor.state, here.grad, here.value)
        if step.point is None:
            change = trees.cast_like(step.increment, cursor.x)
            x = optax.tree.add(cursor.x, change)
        else:
            x = trees.cast_like(step.point, cursor.x)
            change = optax.tree.sub(x, cursor.x)
        ahead = cursor._replace(x=x, state=step.state)
        if cursor.grad is not None:
            value, grad = step.evaluation or self.problem.evaluate(x)
            ahead = ahead._replace(grad=grad, value=None if cursor.value is None else value)
        if cursor.extra is not None:
            saved = int(step.evaluation is not None and cursor.grad is not None)
            extra = jax.tree.map(lambda n, more: n + more - saved, cursor.extra, step.trials)
            ahead = ahead._replace(extra=extra)
        if cursor.failed is not None:
            ahead = ahead._replace(failed=step.failed)
        return trees.cast_like(ahead, cursor), change

    def metric(self, name: str, cursor: Cursor, steps: Array) -> Any:
        extra = cursor.extra or Trials()
        match name:
            case "x":
                return self.problem.reported(cursor.x)
            case "value":
                return self.look(cursor).value
            case "grad_norm":
                return trees.norm(self.residual(cursor))
            case "distance":
                minimiser = self.problem.params(self.problem.minimiser)
                return trees.norm(optax.tree.sub(cursor.x, minimiser))
            case "function_evaluations":
                return steps + 1 + extra.values
            case "gradient_evaluations":
                return steps + 1 + extra.gradients
        value = jnp.asarray(
            self.options.own_metrics[name](self.problem.restore(self.problem.reported(cursor.x)))
        )
        if name in self.options.until and value.ndim:
            raise ValueError(f"until: the metric {name!r} must be one number, not {value.shape}")
        return value


def move(job: Job, cursor: Cursor) -> Cursor:
    return job.move(cursor)[0]


def _settle_dtype(first: Any, later: jax.ShapeDtypeStruct) -> Array:
    """A state keeps the dtype it starts with; a bare Python number takes that of its successor."""
    first = first if isinstance(first, Array) else jnp.asarray(first)
    return first.astype(later.dtype) if first.weak_type else first
