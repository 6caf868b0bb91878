"""`vmap` for small arrays, which keeps the mapped axis last from one operation to the next.

`jax.vmap` moves that axis to the front whenever a mapped array meets one that is not mapped, as in
`X @ w - y`. A CPU vectorises along the last axis, which is then a few entries long, and a step of
SGD on ten unknowns takes nearly four times as long.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jaxgd.tracing.jaxprs import apply_equation, arrays_made

_ELEMENTWISE = {"add", "add_any", "sub", "mul", "div", "pow", "max", "min", "select_n"}
_ELEMENTWISE |= {"eq", "ne", "lt", "le", "gt", "ge", "and", "or"}


@dataclasses.dataclass(frozen=True)
class _Mapped:
    """An array and its mapped axis: 0, -1, or None if it has none."""

    array: Any
    axis: int | None = None

    def spread(self, shape: tuple[int, ...], axis: int, size: int) -> Any:
        """Broadcast to this shape, with a mapped axis before or after it."""
        array, has_axis = self.array, self.axis is not None
        array = jnp.moveaxis(array, self.axis, axis) if self.axis is not None else array
        own = [place + (axis == 0) for place in range(np.ndim(array) - has_axis)]
        if axis == 0:
            return lax.broadcast_in_dim(array, (size, *shape), [0] * has_axis + own)
        return lax.broadcast_in_dim(array, (*shape, size), own + [len(shape)] * has_axis)


def vmap_last(fn: Callable[..., Any], in_axes: tuple[Any, ...], size: int, *args: Any) -> Any:
    """`jax.vmap(fn, in_axes, -1, axis_size=size)(*args)`, for axes of 0, -1 and None."""

    def marked(axis: int | None, part: Any) -> Any:
        return jax.tree.map(lambda array: _Mapped(array, axis), part)

    def one(given: _Mapped) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(given.array)
        shape = kind.shape[{None: slice(None), 0: slice(1, None), -1: slice(-1)}[given.axis]]
        return jax.ShapeDtypeStruct(shape, kind.dtype, weak_type=kind.weak_type)

    given = jax.tree.map(marked, in_axes, args, is_leaf=lambda axis: axis is None)
    closed, result = jax.make_jaxpr(fn, return_shape=True)(*jax.tree.map(one, given))
    if any(isinstance(kind, jax.ref.AbstractRef) for kind in arrays_made(closed.jaxpr)):
        return jax.vmap(fn, in_axes, -1, axis_size=size)(*args)  # a mutable array cannot be moved
    shapes, structure = jax.tree.flatten(result)
    found = zip(_evaluate(closed, jax.tree.leaves(given), size), shapes, strict=True)
    return jax.tree.unflatten(structure, [own.spread(like.shape, -1, size) for own, like in found])


def _evaluate(closed: Any, inputs: list[_Mapped], size: int) -> list[_Mapped]:
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.constvars, map(_Mapped, closed.consts), strict=True))
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> _Mapped:
        is_literal = isinstance(atom, Literal)
        return _Mapped(np.asarray(atom.val, atom.aval.dtype)) if is_literal else known[atom]

    for equation in jaxpr.eqns:
        results = _apply(jaxpr, equation, list(map(read, equation.invars)), size)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(jaxpr: Any, equation: Any, operands: list[_Mapped], size: int) -> list[_Mapped]:
    """The results have their mapped axis where the largest mapped operand has it."""
    name, mapped = equation.primitive.name, [own for own in operands if own.axis is not None]
    if name == "jit" and mapped:
        return _evaluate(equation.params["jaxpr"], operands, size)
    axis = max(mapped, key=lambda own: own.array.size).axis if mapped else None
    if name in _ELEMENTWISE and axis is not None:
        spread = (own.spread(equation.outvars[0].aval.shape, axis, size) for own in operands)
        return [_Mapped(equation.primitive.bind(*spread, **equation.params), axis)]
    if name == "dot_general" and len(mapped) == 2:  # XLA gives such a product its batch first
        axis = 0
    apply: Callable[..., Any] = functools.partial(apply_equation, jaxpr, equation)
    apply = jax.vmap(apply, tuple(own.axis for own in operands), axis) if mapped else apply
    return [_Mapped(array, axis) for array in apply(*(own.array for own in operands))]
