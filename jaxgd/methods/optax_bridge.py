"""Methods as optax transformations, and the reverse."""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgd import trees
from jaxgd.methods.base import Method, Step, Trials
from jaxgd.oracle import Function, Oracle
from jaxgd.trees import Params


class _ValueFn(Function):
    """The user's loss, as a function of the parameters that have a gradient."""

    fn: Callable[..., Array]
    params: Params
    extra: dict[str, Any]

    def value(self, x: Params) -> Array:
        if any(map(_is_masked, jax.tree.leaves(self.params, is_leaf=_is_masked))):
            raise ValueError(
                "this method evaluates the loss at trial points, which needs all the parameters: "
                "it cannot go inside optax.masked or optax.multi_transform"
            )
        # As in optax's line searches, it gets the extra arguments that it names.
        named = inspect.signature(self.fn).parameters if self.extra else {}
        extra = {name: self.extra[name] for name in list(named)[1:] if name in self.extra}
        return self.fn(eqx.combine(x, self.params), **extra)


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def _is_none(node: Any) -> bool:
    return node is None


def _floats(tree: Params) -> Params:
    """The leaves that can be optimised, as arrays, with None for the rest."""

    def keep(leaf: Any) -> Array | None:
        is_float = trees.is_number(leaf) and jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)
        return jnp.asarray(leaf) if is_float else None

    return jax.tree.map(keep, tree)


def _with_zeros(increment: Params, grads: Params) -> Params:
    """An update for every leaf that was given a gradient; adding it leaves integers as they are."""

    def fill(step: Array | None, grad: Any) -> Array | None:
        if step is not None or grad is None:
            return step
        return jnp.zeros(jnp.shape(grad), bool if grad.dtype == jax.dtypes.float0 else grad.dtype)

    return jax.tree.map(fill, increment, grads, is_leaf=_is_none)


def to_optax(method: Method) -> optax.GradientTransformationExtraArgs:
    """See `Method.as_optax`."""

    def init(params: Params) -> Any:
        x = _floats(params)
        if not jax.tree.leaves(x):  # a label of `multi_transform` that no parameter has
            return optax.EmptyState()
        method.check_start(x)
        return method.init(x, Oracle(optax.tree.zeros_like(x)))

    def update(
        updates: Params,
        state: Any,
        params: Params = None,
        *,
        value: Array | None = None,
        value_fn: Callable[..., Array] | None = None,
        **extra: Any,
    ) -> tuple[Params, Any]:
        grad, x, function = _floats(updates), None, None
        if not jax.tree.leaves(grad):
            return _with_zeros(grad, updates), state
        if params is not None:
            x = jax.tree.map(lambda g, p: g if g is None else p, grad, params, is_leaf=_is_none)
        if value_fn is not None:
            if params is None:
                raise ValueError("value_fn needs the parameters: call update(grads, state, params)")
            function = _ValueFn(value_fn, params, extra)
        step = method.step(_floats(x), state, Oracle(grad, value, function))
        if step.point is not None and params is None:
            raise ValueError("this method needs the parameters: call update(grads, state, params)")
        increment = step.increment if step.point is None else step.applied_to(_floats(x))[1]
        return _with_zeros(increment, updates), step.state

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


class FromOptax(Method):
    """Any optax transformation, run as a method."""

    init_fn: Callable[..., Any] = eqx.field(converter=trees.as_pytree)
    update_fn: Callable[..., Any] = eqx.field(converter=trees.as_pytree)

    def init(self, x: Params, oracle: Oracle) -> Any:
        return self.init_fn(x)

    def step(self, x: Params, state: Any, oracle: Oracle) -> Step:
        extra = {"value": oracle.value, "grad": oracle.grad, "value_fn": oracle.function.value}
        increment, state = self.update_fn(oracle.grad, state, x, **extra)
        return Step(increment, state, trials=_line_search_trials(state))


def _line_search_trials(state: Any) -> Trials | None:
    """What the last update spent in optax's line searches, by their own count; None with none."""

    def is_search(node: Any) -> bool:
        kinds = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
        return isinstance(node, kinds)

    def trials(search: Any) -> Trials:
        values = jnp.asarray(search.info.num_linesearch_steps, jnp.int32)
        if isinstance(search, optax.ScaleByZoomLinesearchState):
            return Trials(values, values)
        return Trials(values, int(search.grad is not None))

    spent = [trials(node) for node in jax.tree.leaves(state, is_leaf=is_search) if is_search(node)]
    return jax.tree.map(lambda *counts: sum(counts), *spent) if spent else None


def is_method(candidate: object) -> bool:
    """Whether `as_method` accepts it."""
    return isinstance(candidate, Method | optax.GradientTransformation | optax.MultiSteps)


def as_method(method: Any) -> Method:
    """A jaxgd method as it is, or an optax transformation wrapped as one."""
    if not is_method(method):
        hint = "; call it with its hyperparameters first" if callable(method) else ""
        raise TypeError(
            f"method must be a jaxgd.Method or an optax transformation, not {method!r}{hint}"
        )
    if isinstance(method, optax.MultiSteps):
        method = optax.GradientTransformationExtraArgs(method.init, method.update)
    if isinstance(method, Method):
        return method
    return FromOptax(*optax.with_extra_args_support(method))
