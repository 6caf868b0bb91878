"""One run: its problem, its method, and the single place where a step is taken."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgd import capacity, tracing, trees
from jaxgd.krylov import Correction
from jaxgd.methods import optax_states
from jaxgd.methods.base import Method, Step, Trials
from jaxgd.methods.modifiers import AveragedState
from jaxgd.oracle import Evaluation, Oracle
from jaxgd.penalties import Penalty
from jaxgd.problems.base import Problem
from jaxgd.problems.training import Training
from jaxgd.sets import Constraint
from jaxgd.solver.metrics import Metric, entry, root
from jaxgd.solver.options import BUILT_IN_METRICS, Options
from jaxgd.tracing.jaxprs import sources
from jaxgd.trees import Params


class Iterate(NamedTuple):
    """All that the next step depends on. Parts that a run does not need are None.

    Attributes:
        state: the method's.
        model: a model's own state, such as the statistics of batch norm.
        value: the value at x, without any penalty; None where it is worked out on demand.
        grad: likewise, the gradient.
        trials: the evaluations so far, beyond one a step.
        failed: the last step found nothing acceptable.
        batch_loss: on minibatches, the loss that the last step saw.
    """

    x: Params
    steps: Array
    state: Any = None
    model: Any = None
    value: Array | None = None
    grad: Params = None
    trials: Trials | None = None
    failed: Array | None = None
    batch_loss: Array | None = None

    def unevaluated(self) -> "Iterate":
        return self._replace(value=None, grad=None)

    @property
    def method_state(self) -> Any:
        """As the user's own loop would hold it."""
        return optax_states.as_in_optax(_show_keys(self.state))


class Move(NamedTuple):
    """One step.

    Attributes:
        iterate: where it leads. It has an evaluation only if the method found one on the way.
        change: the step before it was rounded into x.
        seen: the evaluation that the step was based on.
    """

    iterate: Iterate
    change: Params
    seen: Evaluation


class Run(NamedTuple):
    """A problem and a method, with what `solver.staging` has made of the user's functions."""

    problem: Problem
    method: Method
    options: Options
    metrics: dict[str, Metric]

    @property
    def is_training(self) -> bool:
        return isinstance(self.problem, Training)

    @property
    def measures_rate(self) -> bool:
        return self.method.has_linear_rate and not self.is_training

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

    def init(self, cheap_gradient: bool = False) -> tuple[Iterate, bool]:
        """The first iterate, and whether its evaluation is still to be filled in.

        The loop can do that at its own step site, which spares compiling the gradient twice.

        Args:
            cheap_gradient: do not carry the gradient, unless the method needs that.
        """
        x, steps = self.start, jnp.int32(0)
        problem = self.problem.for_step(steps)
        here = self._usable(x, problem.evaluate(x))
        state = self.method.init(x, Oracle(here.grad, here.value, problem))
        state = jax.tree.map(jnp.asarray, state)
        advice = "use a method with less state, or fewer unknowns"
        capacity.require(capacity.nbytes(state), "the method's arrays", advice)
        step, reads_value = _preview(self.method, problem, x, state, here)
        state = _hide_keys(trees.cast_like(state, jax.tree.map(trees.settled, state, step.state)))
        searches = step.trials is not None or step.evaluation is not None
        first = Iterate(x, steps, state, trials=Trials(steps, steps) if searches else None)
        if self.restriction is not None and self.scored(first) is not first:
            raise ValueError(
                "a schedule-free optimizer or lookahead keeps a second set of weights, which the "
                "constraint would not bind; write the constraint as a change of variables"
            )
        if self.is_training:
            unseen = jnp.full_like(here.value, jnp.nan) if self.options.uses("batch_loss") else None
            model = _hide_keys(self.problem.model_state)
            return first._replace(model=model, batch_loss=unseen), False
        if step.failed is not None and not self.options.fixed_length:
            first = first._replace(failed=jnp.asarray(False))
        if cheap_gradient and not searches and first.failed is None:
            return first, False
        blank = not (searches or reads_value)
        value, grad = optax.tree.zeros_like(here) if blank else here
        reads_value |= "value" in self.options.until or not self.problem.gradient_shows_all
        return first._replace(value=value if reads_value else None, grad=grad), blank

    def step(self, at: Iterate, clock: Array | None = None, drawn: Any = None) -> Move:
        """One step. Runs that share a `clock`, the number of the step, share their minibatch.

        Args:
            drawn: what `Training.drawn` has made ahead of that minibatch, if anything.
        """
        problem, model = self.whole(at), None
        if isinstance(training := problem, Training):
            problem = training.for_step(at.steps if clock is None else clock, drawn)
            seen, more = problem.evaluate_with_aux(at.x)
            model = training.state_and_aux(more)[0]
        else:
            seen = self._smooth_part(at)
        step = _method_step(self.method, problem, at.x, _show_keys(at.state), seen)
        x, change = step.applied_to(at.x)
        state, model = _hide_keys((step.state, model))
        batch_loss = None if at.batch_loss is None else seen.value
        after = Iterate(x, at.steps + 1, state, model, batch_loss=batch_loss)
        if found := step.evaluation is not None and at.grad is not None:
            value, grad = step.evaluation
            after = after._replace(value=None if at.value is None else value, grad=grad)
        if at.trials is not None:
            made = step.trials or Trials(int(found), int(found))
            after = after._replace(
                trials=jax.tree.map(lambda a, b: a + b - int(found), at.trials, made)
            )
        if at.failed is not None:
            after = after._replace(failed=step.failed)
        return Move(trees.cast_like(after, at if found else at.unevaluated()), change, seen)

    def model_state(self, at: Iterate) -> Any:
        return _show_keys(at.model)

    def whole(self, at: Iterate) -> Problem:
        """The problem, with the state that its model has at this iterate."""
        problem: Any = self.problem
        if self.is_training and optax_states.skips_bad_gradients(at.state):
            problem = dataclasses.replace(problem, skips_bad_batches=True)
        return problem if at.model is None else problem.with_state(self.model_state(at))

    def scored(self, at: Iterate) -> Iterate:
        """The iterate as it is judged and reported. Some optimizers step from other weights."""
        is_averaged = optax_states.find(at.state, AveragedState)
        x = None if is_averaged else optax_states.result_at(at.x, at.state)
        return at if x is None else at.unevaluated()._replace(x=x)

    def _smooth_part(self, at: Iterate) -> Evaluation:
        if at.value is not None:
            return Evaluation(at.value, at.grad)
        here = self.whole(at).evaluate(at.x)  # compilation drops the parts that are not used
        here = self._usable(at.x, here)
        return here if at.grad is None else here._replace(grad=at.grad)

    def _usable(self, x: Params, here: Evaluation) -> Evaluation:
        constraint = self.method.feasible_set()
        if constraint is not None and not self.problem.gradient_shows_all:
            here = here._replace(grad=constraint.finite_gradient(x, here.grad))
        return trees.cast_like(here, here)

    def evaluated(self, at: Iterate) -> Iterate:
        """The iterate with both its value and its gradient."""
        value, grad = self._smooth_part(at)
        return at._replace(value=value, grad=grad)

    def value(self, at: Iterate) -> Array:
        """The value with any penalty."""
        value, penalty = self._smooth_part(at).value, self.penalty
        return value if penalty is None else value + penalty(at.x).astype(value.dtype)

    def residual(self, at: Iterate) -> Params:
        """What must vanish at a solution: the gradient, or what a restriction leaves of it."""
        restriction, grad = self.restriction, self._smooth_part(at).grad
        if restriction is None:
            return grad
        # A restriction would take an entry that is NaN for one that it blocks.
        left = restriction.stationarity(at.x, grad)
        return jax.tree.map(lambda g, left: jnp.where(jnp.isnan(g), g, left), grad, left)

    def correction(self, at: Iterate, radius: Array) -> Correction:
        """The Newton correction, which may be given up once it is longer than `radius`."""
        problem, grad = self.whole(at), self._smooth_part(at).grad
        if not problem.is_deterministic:
            return Correction(optax.tree.zeros_like(at.x), jnp.asarray(False))
        if self.restriction is None:
            return problem.correction(at.x, grad, radius)
        hvp = partial(problem.hvp, at.x)
        return self.restriction.correction(at.x, grad, self.value(at), hvp, radius)

    def metric(self, name: str, at: Iterate) -> Any:
        """At a `scored` iterate. The name may pick one entry of a metric that has several."""
        if own := root(name, self.metrics):
            result = self.metrics[own].fn(*self.metric_arguments(self.metrics[own], at))
        else:
            own = root(name, BUILT_IN_METRICS) or name
            result = self.built_in_metric(own, at)
        result = entry(result, name, own)
        if name in self.options.until and jax.tree.map(jnp.shape, result) != ():
            raise ValueError(
                f"until: the metric {name!r} must be one number, not "
                f"{jax.tree.map(jnp.shape, result)}"
            )
        return result

    def metric_arguments(self, metric: Metric, at: Iterate) -> tuple[Any, ...]:
        offered = {"opt_state": at.method_state, "step": at.steps, "problem": self.whole(at)}
        offered["optimizer"] = self.method
        return metric.arguments(self.problem.reported(at.x), self.model_state(at), **offered)

    def built_in_metric(self, name: str, at: Iterate) -> Any:
        problem, trials = self.whole(at), at.trials or Trials()
        match name:
            case "x":
                return problem.reported(at.x)
            case "batch_loss" if at.batch_loss is not None:
                return at.batch_loss
            case "value" | "batch_loss":
                return self.value(at)
            case "grad_norm":
                return trees.norm(self.residual(at))
            case "distance":
                return trees.norm(optax.tree.sub(at.x, problem.params(problem.minimiser)))
            case "gap":
                return self.gap(at)
            case "aux":
                if (aux := problem.auxiliary(problem.reported(at.x))) is None:
                    raise ValueError('the metric "aux" needs an objective with has_aux=True')
                return jax.tree.map(jnp.asarray, aux)
            case "function_evaluations":
                return at.steps + 1 + trials.values
        return at.steps + 1 + trials.gradients

    def gap(self, at: Iterate) -> Array:
        """f − f*, with any penalty in both."""
        problem, penalty = self.whole(at), self.penalty
        if self.restriction is not None and not problem.takes_minimiser:
            raise ValueError(
                'the metric "gap" needs the minimum, which a constraint or a penalty moves: write '
                "the problem as a jaxgd.objective with minimiser="
            )
        gap = problem.gap(at.x)
        if penalty is None:
            return gap
        return gap + (penalty(at.x) - penalty(problem.params(problem.minimiser))).astype(gap.dtype)


@tracing.jit  # so that the step is traced once, for `_preview` and for the loop
def _method_step(method: Method, problem: Problem, x: Params, state: Any, here: Evaluation) -> Step:
    return method.checked_step(x, state, Oracle(here.grad, here.value, problem))


def _preview(
    method: Method, problem: Problem, x: Params, state: Any, here: Evaluation
) -> tuple[Step, bool]:
    """The shapes in a step, and whether it reads the value."""
    numbers, skeleton = trees.split((method, problem, x, state, here.grad))

    def step(value: Array, numbers: list[Any]) -> Step:
        *arguments, grad = skeleton.fill(numbers)
        return _method_step(*arguments, Evaluation(value, grad))

    with jax.disable_jit(False):
        traced, shapes = jax.make_jaxpr(step, return_shape=True)(here.value, numbers)
    given = [frozenset([0]), *[frozenset[int]()] * len(numbers)]
    return shapes, any(sources(traced.jaxpr, given))


@jax.tree_util.register_pytree_node_class
class _KeyData(NamedTuple("_KeyData", [("data", Any), ("impl", Any)])):
    """A PRNG key as plain integers, so that a state can be masked, packed and held by NumPy."""

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return [self.data], self.impl

    @classmethod
    def tree_unflatten(cls, impl: Any, leaves: list[Any]) -> "_KeyData":
        return cls(leaves[0], impl)


def _hide_keys(tree: Any) -> Any:
    def hide(leaf: Any) -> Any:
        if not trees.is_key(leaf):
            return leaf
        return _KeyData(jax.random.key_data(leaf), jax.random.key_impl(leaf))

    return jax.tree.map(hide, tree)


def _show_keys(tree: Any) -> Any:
    def is_hidden(node: Any) -> bool:
        return isinstance(node, _KeyData)

    def show(node: Any) -> Any:
        return jax.random.wrap_key_data(node.data, impl=node.impl) if is_hidden(node) else node

    return jax.tree.map(show, tree, is_leaf=is_hidden)
