"""Any differentiable function of a pytree."""

import dataclasses
import numbers
import sys
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgd import tracing, trees
from jaxgd.oracle import Evaluation, explaining_derivatives
from jaxgd.problems.base import Problem
from jaxgd.trees import Params


class Objective(Problem):
    """See `objective`."""

    fn: Callable[..., Array]
    args: tuple[Any, ...]
    has_aux: bool = eqx.field(default=False, kw_only=True, static=True)

    takes_minimiser: ClassVar[bool] = True

    def auxiliary(self, params: Params) -> Any:
        return self.value_and_aux(params)[1] if self.has_aux else None

    def value(self, x: Params) -> Array:
        return self.value_and_aux(x)[0]

    def value_and_aux(self, x: Params) -> tuple[Array, Any]:
        result = self.fn(self.restore(x), *self.args)
        if self.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("with has_aux=True or a state, fn must return a pair: the value first")
        value, aux = result if self.has_aux else (result, None)
        if isinstance(value, tuple) or jnp.size(value) != 1 or jnp.iscomplexobj(value):
            found = jax.tree.map(lambda leaf: jax.typeof(leaf).str_short(), value)
            hint = "; pass has_aux=True if it returns (value, aux)" * isinstance(value, tuple)
            raise TypeError(f"fn must return one real number, but it returned {found}{hint}")
        value = jnp.reshape(value, ())
        return value if jnp.issubdtype(value.dtype, jnp.floating) else value.astype(float), aux

    def evaluate_with_aux(self, x: Params) -> tuple[Evaluation, Any]:
        with explaining_derivatives():
            (value, aux), grad = jax.value_and_grad(self.value_and_aux, has_aux=True)(x)
        return Evaluation(value, optax.tree.conj(grad)), aux

    def params(self, x: Params) -> Params:
        return eqx.filter(x := as_point(x), _optimised(x))

    @property
    def start(self) -> Params:
        return eqx.filter(self.x0, _optimised(self.x0))

    def restore(self, params: Params) -> Params:
        whole = eqx.combine(params, self.x0)
        return jax.tree.map(lambda v: v.value if isinstance(v, _Setting) else v, whole)

    def traced(self, x: Params = None) -> Problem:
        def loss(problem: Objective, x: Params) -> Any:
            return problem.value_and_aux(x) if self.has_aux else problem.value(x)

        return self._traced(loss, x)

    def _traced(self, output: Callable[[Any, Params], Any], x: Params) -> Self:
        """With the trace of `output(problem, x)` for `fn`."""
        if isinstance(self.fn, tracing.Traced):
            return self
        data, skeleton = trees.split((self.carried, self.args))

        def on_data(x: Params, *data: Any) -> Any:
            carried, args = skeleton.fill(data)
            return output(type(self)(carried, self.fn, args, has_aux=self.has_aux), x)

        x = self.start if x is None else x
        return self._with_loss(tracing.trace_to_differentiate(on_data, x, *data), data)

    @property
    def carried(self) -> Params:
        """The parts of `x0` that are not optimised."""
        return eqx.filter(self.x0, _optimised(self.x0), inverse=True)

    def _with_loss(self, fn: Callable[..., Any], data: list[Any], **changes: Any) -> Self:
        minimiser = None if self.minimiser is None else self.params(self.minimiser)
        changes |= {"x0": self.start, "fn": fn, "args": tuple(data), "minimiser": minimiser}
        return dataclasses.replace(self, **changes)

    def starting_at(self, x0: Params) -> Self:
        return super().starting_at(as_start(x0))


def _optimised(x: Params) -> Any:
    """A filter for the real and complex leaves, less those in NNX variables that are no `Param`."""
    nnx = sys.modules.get("flax.nnx")  # if it has not been imported, x holds none
    if nnx is None:
        return eqx.is_inexact_array

    def is_statistic(node: Any) -> bool:
        return isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param)

    def marked(node: Any) -> Any:
        return jax.tree.map(lambda v: not is_statistic(node) and eqx.is_inexact_array(v), node)

    return jax.tree.map(marked, x, is_leaf=is_statistic)


@dataclasses.dataclass(frozen=True)
class _Setting:
    """Hides a float from all that would trace or optimise it."""

    value: float


def _has(kind: Any, tree: Any) -> bool:
    leaves = filter(eqx.is_array_like, jax.tree.leaves(tree))
    return any(jnp.issubdtype(jnp.result_type(leaf), kind) for leaf in leaves)


def as_point(x: Params) -> Params:
    """Floats become arrays. Integers are left alone, unless they can only be coordinates."""
    if isinstance(x, tuple) and all(isinstance(v, numbers.Number) for v in x):
        x = jax.tree.map(lambda v: v * 1.0, x)
    wanted = jnp.inexact if _has(jnp.inexact, x) else jnp.integer
    has_arrays = any(map(eqx.is_inexact_array, jax.tree.leaves(x)))

    def convert(part: Any) -> Any:
        if not _has(wanted, part):
            return part
        part = trees.as_floats(part) if isinstance(part, list) else part
        return jnp.asarray(part, jnp.result_type(part) if _has(jnp.inexact, part) else float)

    def in_module(leaf: Any) -> Any:
        # As in Equinox, only arrays are weights: weight decay must not shrink a dropout rate.
        return _Setting(leaf) if has_arrays and type(leaf) is float else convert(leaf)

    return jax.tree.map(
        lambda n: jax.tree.map(in_module, n) if isinstance(n, eqx.Module) else convert(n),
        x,
        is_leaf=lambda n: isinstance(n, eqx.Module) or trees.spells_array(n),
    )


def as_start(x0: Params) -> Params:
    x0 = as_point(x0)
    if not any(eqx.is_inexact_array(leaf) and leaf.size for leaf in jax.tree.leaves(x0)):
        raise ValueError(f"x0 must hold at least one number to optimise, but it is {x0!r}")
    return x0
