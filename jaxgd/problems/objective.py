"""Any differentiable function of a pytree."""

import numbers
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgd import trees
from jaxgd.problems.base import Problem
from jaxgd.trees import Params


class Objective(Problem):
    """See `objective`."""

    fn: Callable[..., Array]
    args: tuple[Any, ...]
    has_aux: bool = eqx.field(default=False, kw_only=True, static=True)

    def _value_and_aux(self, x: Params) -> tuple[Any, Any]:
        result = self.fn(self.restore(x), *self.args)
        if not self.has_aux:
            return result, None
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("with has_aux=True, fn must return a pair (value, aux)")
        return result[0], result[1]

    def auxiliary(self, params: Params) -> Any:
        return self._value_and_aux(params)[1] if self.has_aux else None

    def value(self, x: Params) -> Array:
        value = self._value_and_aux(x)[0]
        if isinstance(value, tuple) or jnp.size(value) != 1 or jnp.iscomplexobj(value):
            found = jax.tree.map(lambda leaf: jax.typeof(leaf).str_short(), value)
            hint = "; pass has_aux=True if it returns (value, aux)" * isinstance(value, tuple)
            raise TypeError(f"fn must return one real number, but it returned {found}{hint}")
        value = jnp.reshape(value, ())
        return value if jnp.issubdtype(value.dtype, jnp.floating) else value.astype(float)

    def params(self, x: Params) -> Params:
        return eqx.filter(_as_point(x), eqx.is_inexact_array)

    @property
    def start(self) -> Params:
        return eqx.filter(self.x0, eqx.is_inexact_array)

    def restore(self, params: Params) -> Params:
        return eqx.combine(params, self.x0)

    def starting_at(self, x0: Params) -> Self:
        return super().starting_at(_as_start(x0))


def _as_point(x: Params) -> Params:
    """Floats become arrays. Integers are left alone, unless they can only be coordinates."""
    if isinstance(x, list | tuple) and x and all(isinstance(v, numbers.Number) for v in x):
        x = jax.tree.map(lambda v: v * 1.0, x)
        x = np.asarray(x) if isinstance(x, list) else x

    def kind_is(leaf: Any, kind: Any) -> bool:
        return eqx.is_array_like(leaf) and jnp.issubdtype(jnp.result_type(leaf), kind)

    def convert(leaf: Any) -> Any:
        if kind_is(leaf, jnp.inexact):
            return jnp.asarray(leaf, jnp.result_type(leaf))
        return jnp.asarray(leaf, float) if promote and kind_is(leaf, jnp.integer) else leaf

    promote = not any(kind_is(leaf, jnp.inexact) for leaf in jax.tree.leaves(x))
    return jax.tree.map(convert, x)


def _as_start(x0: Params) -> Params:
    x0 = _as_point(x0)
    if not any(eqx.is_inexact_array(leaf) and leaf.size for leaf in jax.tree.leaves(x0)):
        raise ValueError(f"x0 must hold at least one number to optimise, but it is {x0!r}")
    return x0


def objective(
    fn: Callable[..., Any],
    x0: Params,
    args: tuple[Any, ...] = (),
    *,
    has_aux: bool = False,
    minimiser: Params = None,
) -> Objective:
    """The problem of minimising `fn(x, *args)` from `x0`.

    Args:
        fn: a pure function that returns one real number.
        x0: any pytree. Its real and complex leaves are optimised and the others are carried
            along, unless it has only integers, which become floats. A list of numbers is a vector.
        args: data for `fn`. It is traced, so new data of the same shape compiles nothing.
        has_aux: `fn` returns `(value, aux)`, and a `Solution` holds the last `aux`.
        minimiser: the solution, if known, for the "distance" metric.

    >>> import jaxgd
    >>> problem = jaxgd.objective(lambda p, t: (p["w"] - t) ** 2, {"w": 0.0}, args=(3.0,))
    >>> print(problem({"w": 1.0}))
    4.0
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {fn!r}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple such as (data,), not a {type(args).__name__}")
    minimiser = None if minimiser is None else _as_point(minimiser)
    return Objective(
        _as_start(x0), trees.as_pytree(fn), tuple(args), has_aux=bool(has_aux), minimiser=minimiser
    )
