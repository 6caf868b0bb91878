"""optax's own closures, known by their code and the values in their cells.

Tracing an optimizer takes about a millisecond a leaf, which a warm call cannot afford. optax's
functions read no global that changes, so what they close over says all that a trace would.
"""

import functools
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxgd import trees

_LIBRARIES = ("optax", "jax", "numpy", "builtins")
_DEEPEST = 40  # a closure that nests deeper refers to itself


class _UserCode(Exception):
    """The closure holds something that only a trace can identify."""


@jax.tree_util.register_pytree_node_class
class Closure:
    """A library function whose numbers are leaves. It is put together again to be called."""

    def __init__(self, outline: Hashable, leaves: Sequence[Any]) -> None:
        self.outline, self.leaves = outline, leaves

    def tree_flatten(self) -> tuple[Sequence[Any], Hashable]:
        return self.leaves, self.outline

    @classmethod
    def tree_unflatten(cls, outline: Hashable, leaves: Sequence[Any]) -> "Closure":
        return cls(outline, leaves)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _assemble(self.outline, map(trees.Constant.unwrap, self.leaves))(*args, **kwargs)


def open_closures(tree: Any) -> Any:
    """`tree` with a `Closure` in place of each `Partial` that holds library code alone."""

    def opened(node: Any) -> Any:
        leaves: list[Any] = []
        try:
            return Closure(_outline(node, leaves, 0), leaves) if trees.is_function(node) else node
        except _UserCode:
            return node

    return jax.tree.map(opened, tree, is_leaf=trees.is_function)


def _in_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _is_exported(value: Any) -> bool:
    """Whether a library's module has this very object under its name."""
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", "")
    return _in_library(module) and getattr(sys.modules.get(module or ""), name, None) is value


def _outline(value: Any, leaves: list[Any], depth: int) -> Any:
    """How to make `value` again from its numbers, which are appended to `leaves`."""

    def parts(*values: Any) -> tuple[Hashable, ...]:
        return tuple(_outline(part, leaves, depth + 1) for part in values)

    if depth > _DEEPEST:
        raise _UserCode
    if trees.is_number(value):
        # A scalar stays what it was, so that 1 − β is worked out in Python's double precision.
        leaves.append(trees.Constant(value) if isinstance(value, float | np.number) else value)
        return None
    if value is None or isinstance(value, int | str | np.dtype) or _is_exported(value):
        return _same, (type(value), value), ()
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return _sequence, type(value), parts(*value)
    if type(value) is dict:
        return _dictionary, tuple(value), parts(*value.values())
    if isinstance(value, functools.partial):
        return _partial, None, parts(value.func, value.args, value.keywords)
    if isinstance(value, types.FunctionType) and _in_library(value.__globals__.get("__name__")):
        try:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # a variable that was never assigned
            raise _UserCode from None
        # A code object prints only its bare name, which would not tell two apart in a digest.
        place = value.__code__.co_qualname, value.__code__.co_firstlineno
        code = value.__code__, value.__globals__["__name__"], place
        return _function, code, parts(value.__defaults__, value.__kwdefaults__, *cells)
    raise _UserCode


def _assemble(outline: Any, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    make, detail, parts = outline
    return make(detail, *[_assemble(part, leaves) for part in parts])


def _same(typed: tuple[type, Any]) -> Any:
    return typed[1]


def _sequence(kind: Any, *items: Any) -> Any:
    return getattr(kind, "_make", kind)(items)


def _dictionary(keys: tuple[Any, ...], *values: Any) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


def _partial(_: None, fn: Callable[..., Any], args: Any, keywords: Any) -> Callable[..., Any]:
    return functools.partial(fn, *args, **keywords)


def _function(code: Any, defaults: Any, keyword_defaults: Any, *cells: Any) -> Callable[..., Any]:
    names, closure = vars(sys.modules[code[1]]), tuple(map(types.CellType, cells))
    function = types.FunctionType(code[0], names, None, defaults, closure)
    function.__kwdefaults__ = keyword_defaults
    return function
