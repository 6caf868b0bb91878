"""A bounded store for compiled code, and the `jit` that uses it."""

import collections
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxgd import trees
from jaxgd.tracing.closures import open_closures
from jaxgd.tracing.jaxprs import trace
from jaxgd.trees import T


class Cache:
    """Keeps the entries used last. Dropping one unmaps its machine code."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            entry = self._entries.pop(key, None)
        entry = make() if entry is None else entry
        with self._lock:
            self._entries[key] = entry
            while len(self._entries) > self._size:
                self._entries.popitem(last=False)
        return entry


@functools.lru_cache(256)
def _is_user_subclass(kind: type) -> bool:
    ours = [base.__module__.startswith("jaxgd.") for base in kind.__mro__]
    return issubclass(kind, eqx.Module) and any(ours) and not ours[0]


def _is_user_code(node: Any) -> bool:
    return trees.is_function(node) or _is_user_subclass(type(node))  # type: ignore[arg-type]


def holds_user_code(tree: Any) -> bool:
    """Whether a function or a subclass of the user's is in it, which may read any global."""
    nodes = jax.tree.leaves(tree, is_leaf=_is_user_code)
    return any(_is_user_code(node) or callable(node) for node in nodes)


def jit_is_disabled() -> bool:
    config: Any = jax.config  # older releases of JAX do not declare the attribute
    return bool(config.jax_disable_jit)


_jitted = Cache(128)


def jit(fn: Callable[..., T]) -> Callable[..., T]:
    """`jax.jit` for arguments that mix numbers with functions, integers and strings.

    If they hold user code, `fn` is traced at every call, and only the compilation is spared.
    """

    def specialise(skeleton: trees.Skeleton) -> Callable[[list[Any]], T]:
        def on_numbers(numbers: list[Any]) -> T:
            return fn(*skeleton.fill(numbers))

        on_numbers.__name__ = fn.__name__
        return jax.jit(on_numbers)

    @functools.wraps(fn)
    def call(*args: Any) -> T:
        if jit_is_disabled():
            return fn(*args)
        if holds_user_code(args) and holds_user_code(args := open_closures(args)):
            return trace(lambda *args: jax.tree.map(jnp.asarray, fn(*args)), *args)(*args)
        numbers, skeleton = trees.split(args)
        return _jitted.get((fn, skeleton), lambda: specialise(skeleton))(numbers)

    return call
