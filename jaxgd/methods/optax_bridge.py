"""Methods as optax transformations, and the reverse."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import optax
from jax import Array

from jaxgd.methods.base import Method, Step
from jaxgd.oracle import Function, Oracle
from jaxgd.trees import Params


class _ValueFn(Function):
    fn: Callable[[Params], Array]

    def value(self, x: Params) -> Array:
        return self.fn(x)


def to_optax(method: Method) -> optax.GradientTransformationExtraArgs:
    """See `Method.as_optax`."""

    def init(params: Params) -> Any:
        method.check_start(params)
        return method.init(params, Oracle(optax.tree.zeros_like(params)))

    def update(
        updates: Params,
        state: Any,
        params: Params = None,
        *,
        value: Array | None = None,
        value_fn: Callable[[Params], Array] | None = None,
        **_: Any,
    ) -> tuple[Params, Any]:
        function = None
        if value_fn is not None:
            if params is None:
                raise ValueError("value_fn needs the parameters: call update(grads, state, params)")
            function = _ValueFn(value_fn)
        step = method.step(params, state, Oracle(updates, value, function))
        if step.point is None:
            return step.increment, step.state
        if params is None:
            raise ValueError("this method needs the parameters: call update(grads, state, params)")
        return optax.tree.sub(step.point, params), step.state

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


class FromOptax(Method):
    """Any optax transformation, run as a method."""

    transformation: optax.GradientTransformation = eqx.field(static=True)

    def init(self, x: Params, oracle: Oracle) -> Any:
        return self.transformation.init(x)

    def step(self, x: Params, state: Any, oracle: Oracle) -> Step:
        update = optax.with_extra_args_support(self.transformation).update
        extra = {"value": oracle.value, "grad": oracle.grad, "value_fn": oracle.function.value}
        return Step(*update(oracle.grad, state, x, **extra))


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
    return method if isinstance(method, Method) else FromOptax(method)
