"""One run's problem, method and options, and the single place where a step is taken."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgd import trees
from jaxgd.methods.base import Method, Step, Trials
from jaxgd.oracle import Evaluation, Oracle
from jaxgd.problems.base import Problem
from jaxgd.solver.options import Options
from jaxgd.trees import Params


class Pace(NamedTuple):
    """How the loop is laid out for a device. It changes the speed, never the result.

    Attributes:
        blocks: for steps so cheap that the checks are worth putting off, the lengths of the
            blocks to coast in, longest first. Each is one more than a multiple of `unroll`.
        ends_only: ‖g‖ is log-convex, so it need only be read at the end of a block.
        unroll: steps per pass of the innermost loop while coasting.
        pairwise: add up vectors by halving. With runs on the last axis, XLA's CPU back end
            vectorises that across runs, and a plain sum not at all.
    """

    blocks: tuple[int, ...] = ()
    ends_only: bool = False
    unroll: int = 1
    pairwise: bool = False


class Cursor(NamedTuple):
    """All that the next step depends on. Parts that a run does not need are None."""

    x: Params
    state: Any
    evaluation: Evaluation | None  # left out when recomputing it is cheaper than carrying it
    extra: Trials | None  # evaluations beyond one a step
    failed: Array | None


def _pairwise_sum(terms: Array) -> Array:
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
    def total(self) -> Callable[[Array], Array]:
        """The sum along the last axis."""
        return _pairwise_sum if self.pace.pairwise else partial(jnp.sum, axis=-1)

    def length(self, tree: Params) -> Array:
        """A fast norm, too low on underflow and infinite on overflow: safe to screen with."""
        return jnp.sqrt(trees.dot(tree, tree, self.total))

    def _step(self, x: Params, state: Any, here: Evaluation) -> Step:
        step = self.method.step(x, state, Oracle(here.grad, here.value, self.problem))
        if not isinstance(step, Step) or (step.increment is None) == (step.point is None):
            raise TypeError(
                f"{type(self.method).__name__}.step must return a jaxgd.Step "
                "with either an increment or a point"
            )
        return step

    def begin(self) -> Cursor:
        x = self.problem.start
        here = self.problem.evaluate(x)
        state = self.method.init(x, Oracle(here.grad, here.value, self.problem))
        step = jax.eval_shape(self._step, x, state, here)
        held = step.evaluation is not None or not self.pace.blocks
        return Cursor(
            x=x,
            state=jax.tree.map(_settle_dtype, state, step.state),
            evaluation=_cast_like(here, here) if held else None,
            extra=None if step.trials is None else Trials(jnp.int32(0), jnp.int32(0)),
            failed=None if step.failed is None else jnp.asarray(False),
        )

    def look(self, cursor: Cursor) -> Evaluation:
        return self.problem.evaluate(cursor.x) if cursor.evaluation is None else cursor.evaluation

    def move(self, cursor: Cursor) -> tuple[Cursor, Params]:
        """The cursor one step on, and that step before it was rounded into x."""
        step = self._step(cursor.x, cursor.state, self.look(cursor))
        if step.point is None:
            change = _cast_like(step.increment, cursor.x)
            x = optax.tree.add(cursor.x, change)
        else:
            x = _cast_like(step.point, cursor.x)
            change = optax.tree.sub(x, cursor.x)
        evaluation, extra = step.evaluation, None
        if evaluation is None and cursor.evaluation is not None:
            evaluation = self.problem.evaluate(x)
        if step.trials is not None:
            saved = int(step.evaluation is not None)
            extra = jax.tree.map(lambda n, more: n + more - saved, cursor.extra, step.trials)
        return _cast_like(Cursor(x, step.state, evaluation, extra, step.failed), cursor), change

    def metric(self, name: str, cursor: Cursor, steps: Array) -> Any:
        extra = cursor.extra or Trials()
        match name:
            case "x":
                return cursor.x
            case "value":
                return self.look(cursor).value
            case "grad_norm":
                return trees.norm(self.look(cursor).grad)
            case "distance":
                minimiser = self.problem.params(self.problem.minimiser)
                return trees.norm(optax.tree.sub(cursor.x, minimiser))
            case "function_evaluations":
                return steps + 1 + extra.values
            case "gradient_evaluations":
                return steps + 1 + extra.gradients
        value = jnp.asarray(self.options.own_metrics[name](self.problem.restore(cursor.x)))
        if name in self.options.until and value.ndim:
            raise ValueError(f"until: the metric {name!r} must be one number, not {value.shape}")
        return value


def _cast_like(tree: Any, model: Any) -> Any:
    def cast(leaf: Any, like: Array) -> Array:
        return leaf if _is_key(like) else jnp.asarray(leaf).astype(like.dtype)

    return jax.tree.map(cast, tree, model)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _settle_dtype(first: Any, later: jax.ShapeDtypeStruct) -> Array:
    """A state keeps the dtype it starts with; a bare Python number takes that of its successor."""
    first = first if isinstance(first, Array) else jnp.asarray(first)
    return first.astype(later.dtype) if first.weak_type else first
