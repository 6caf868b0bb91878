"""Methods as optax transformations, and the reverse."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax import contrib

from jaxgd import trees
from jaxgd.methods.base import Method, Step, Trials
from jaxgd.methods.optax_states import WithSlowWeights, find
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
        # Earlier links of a chain may have changed the updates, and a search needs the slope.
        plain = None if extra.get("grad") is updates else _floats(extra.get("grad"))
        plain = plain if len({jax.tree.structure(tree) for tree in (plain, grad)}) == 1 else None
        oracle = Oracle(grad, value, function, unconditioned_grad=plain)
        step = method.step(_floats(x), state, oracle)
        if step.point is not None and params is None:
            raise ValueError("this method needs the parameters: call update(grads, state, params)")
        increment = step.increment if step.point is None else step.applied_to(_floats(x))[1]
        return _with_zeros(increment, updates), step.state

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


class FromOptax(Method):
    """Any optax transformation, run as a method.

    Attributes:
        named: the extra arguments of its `update`; None if that takes any.
    """

    init_fn: Callable[..., Any] = eqx.field(converter=trees.as_pytree)
    update_fn: Callable[..., Any] = eqx.field(converter=trees.as_pytree)
    named: tuple[str, ...] | None = eqx.field(default=None, static=True)

    def init(self, x: Params, oracle: Oracle) -> Any:
        if isinstance(x, optax.LookaheadParams):
            raise TypeError("x0 must be the plain parameters: the run keeps the slow ones itself")
        with _without_warning("has no attribute `fast`"):
            state = self.init_fn(x)
        if find(state, contrib.DifferentiallyPrivateAggregateState):
            raise ValueError(
                "differentially private aggregation needs the gradient of each example, and a run "
                "has only that of the mean loss; use it in a loop of your own"
            )
        return WithSlowWeights(state, x) if find(state, optax.LookaheadState) else state

    def step(self, x: Params, state: Any, oracle: Oracle) -> Step:
        calls = []

        def grad_fn(params: Params, _: Any = None) -> Params:
            calls.append(params)
            return oracle.function.evaluate(params).grad

        loss = oracle.function.value
        offered = {"value": oracle.value, "grad": oracle.true_grad, "value_fn": loss}
        offered |= {"obj_fn": loss, "grad_fn": grad_fn}
        extra = {name: offered[name] for name in self._extra_names(state) if name in offered}
        if isinstance(state, WithSlowWeights):
            both = optax.LookaheadParams(x, state.slow)
            (increment, slow), after = self.update_fn(oracle.grad, state.state, both, **extra)
            return Step(increment, WithSlowWeights(after, optax.apply_updates(state.slow, slow)))
        increment, state = self.update_fn(oracle.grad, state, x, **extra)
        trials = Trials(len(calls), len(calls)) if calls else _line_search_trials(state)
        return Step(increment, state, trials=trials)

    def _extra_names(self, state: Any) -> tuple[str, ...]:
        """SAM and the line searches refuse the extra arguments that they do not use."""
        if self.named is not None:
            return self.named
        if find(state, contrib.SAMState):
            return ("grad_fn",)
        needs_hessian = find(state, contrib.SophiaState, contrib.HutchinsonState)
        return ("value", "grad", "value_fn", *["obj_fn"] * bool(needs_hessian))


@contextlib.contextmanager
def _without_warning(text: str) -> Iterator[None]:
    def is_wanted(record: logging.LogRecord) -> bool:
        return text not in str(record.msg)

    logger = logging.getLogger("absl")
    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)


def _line_search_trials(state: Any) -> Trials | None:
    """What the last update spent in optax's line searches, by their own count; None with none."""

    def trials(search: Any) -> Trials:
        values = jnp.asarray(search.info.num_linesearch_steps, jnp.int32)
        if isinstance(search, optax.ScaleByZoomLinesearchState):
            return Trials(values, values)
        return Trials(values, int(search.grad is not None))

    kinds = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
    spent = [trials(search) for search in find(state, *kinds)]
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
    init, update = optax.with_extra_args_support(method)
    declared = inspect.signature(update).parameters.values()
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared)
    return FromOptax(init, update, None if takes_any else tuple(p.name for p in declared)[3:])
