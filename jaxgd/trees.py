"""The pytree helpers that optax does not have."""

import contextvars
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Params: TypeAlias = Any
"""Any pytree of arrays."""
Scalar: TypeAlias = Array | float
T = TypeVar("T")


def real_dtype(tree: Params) -> np.dtype:
    """The dtype of a norm of `tree`: that of its widest leaf, and at least float32."""
    dtypes = [jnp.finfo(leaf.dtype).dtype for leaf in jax.tree.leaves(tree)]
    return max([np.dtype(np.float32), *dtypes], key=lambda dtype: dtype.itemsize)


def epsilon(tree: Params) -> float:
    """The machine epsilon of the coarsest leaf."""
    return max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(tree))


def size(tree: Params) -> int:
    """The number of entries in all leaves."""
    return sum(int(np.size(leaf)) for leaf in jax.tree.leaves(tree))


def scale(factor: Scalar, tree: Params) -> Params:
    """factor · tree, in the tree's own dtypes (optax's version promotes them)."""
    return jax.tree.map(lambda leaf: jnp.asarray(factor, leaf.dtype) * leaf, tree)


def add_scaled(tree: Params, factor: Scalar, other: Params) -> Params:
    """tree + factor · other."""
    return jax.tree.map(jnp.add, tree, scale(factor, other))


def real_vectors(tree: Params) -> list[Array]:
    """The entries as flat real arrays of one dtype; a complex leaf gives two."""
    parts = []
    for leaf in jax.tree.leaves(tree):
        parts += [leaf.real, leaf.imag] if jnp.iscomplexobj(leaf) else [leaf]
    return [jnp.ravel(part).astype(real_dtype(tree)) for part in parts]


def dot(a: Params, b: Params, total: Callable[[Array], Array] | None = None) -> Array:
    """The real inner product; `total` adds up one vector."""

    def inner(u: Array, v: Array) -> Array:
        # At these lengths XLA's CPU back end makes three kernels of a sum, and one of a product.
        sharded = any(any(jax.typeof(vector).sharding.spec) for vector in (u, v))
        if total is None and 32 < u.size <= 4096 and not (sharded or in_tile.get()):
            return matmul(u, v)
        return (total or jnp.sum)(u * v)

    return functools.reduce(jnp.add, map(inner, real_vectors(a), real_vectors(b)))


in_tile = contextvars.ContextVar("in_tile", default=False)
"""True while a sweep traces many runs at once. It picks the faster of two equal formulas."""

_plain_product = functools.partial(jnp.matmul, precision=jax.lax.Precision.DEFAULT)
_full_product = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


@jax.jit
def _product_by_platform(a: Array, b: Array) -> Array:
    return jax.lax.platform_dependent(a, b, cpu=_plain_product, default=_full_product)


def matmul(a: Any, b: Any) -> Array:
    """a @ b at full precision: a GPU's default of TF32 would falsify a rate.

    A CPU has that anyway, as has float64, and from jax 0.12 asking for it makes a CPU's product
    with a vector six times slower. Under `vmap` the choice by platform would cost a transpose.
    """
    if jax.typeof(a).dtype == np.float64:
        return _plain_product(a, b)
    return (_full_product if in_tile.get() else _product_by_platform)(a, b)


def max_abs(tree: Params) -> Array:
    """The largest magnitude of any entry."""
    largest = [jnp.max(jnp.abs(vector), initial=0) for vector in real_vectors(tree)]
    return functools.reduce(jnp.maximum, largest)


def norm(tree: Params) -> Array:
    """The Euclidean norm, right even where the squares would overflow or underflow."""
    largest = jax.lax.stop_gradient(max_abs(tree))
    limits = jnp.finfo(largest.dtype)
    # XLA multiplies by the reciprocal, which must not be subnormal either.
    unit = jnp.clip(largest, limits.tiny, 1 / (2 * limits.tiny))
    scaled = [vector / unit for vector in real_vectors(tree)]
    return unit * jnp.sqrt(dot(scaled, scaled))


def reach(x: Params, direction: Params) -> Array:
    """The multiple of `direction` that is as long as x; a length of zero counts as 1."""
    own, other = (jnp.where(n > 0, n, 1) for n in (norm(x), norm(direction)))
    return own / other


def where(condition: Array, new: Params, old: Params) -> Params:
    """`new` if the scalar condition holds, else `old`; a leaf they share costs nothing."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)


def cast_like(tree: Any, model: Any) -> Any:
    """`tree` with the dtypes of `model`, none of them weak, as a loop needs."""

    def cast(leaf: Any, like: Any) -> Array:
        dtype = jax.typeof(like).dtype
        return (
            leaf if jnp.issubdtype(dtype, jax.dtypes.prng_key) else jnp.asarray(leaf).astype(dtype)
        )

    return jax.tree.map(cast, tree, model)


def key_as_data(leaf: Any) -> Any:
    """A PRNG key as its integers, which NumPy can hold; anything else as it is."""
    is_key = isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else leaf


def _list_shape(node: Any) -> tuple[int, ...] | None:
    if not isinstance(node, list):
        return () if (isinstance(node, int) or is_number(node)) and not np.ndim(node) else None
    shapes = set(map(_list_shape, node))
    inner = shapes.pop() if len(shapes) == 1 else None
    return None if inner is None else (len(node), *inner)


def spells_array(node: Any) -> bool:
    """Whether this is a list of numbers, or of equal such lists: one array, not a container."""
    return isinstance(node, list) and _list_shape(node) is not None


def as_floats(tree: Any) -> Any:
    """A user's numbers as float or complex arrays."""

    def convert(leaf: Any) -> Array:
        leaf = jnp.array(leaf)
        return leaf if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf.astype(float)

    with jax.ensure_compile_time_eval():
        return jax.tree.map(convert, tree, is_leaf=spells_array)


def as_pytree(fn: Callable[..., T]) -> Callable[..., T]:
    """A function as a pytree without leaves, so that it can cross `jax.jit`."""
    return jax.tree_util.Partial(fn) if jax.tree_util.all_leaves([fn]) else fn


def spread(name: str, values: Any, x: Params) -> Params:
    """`values` with the structure, shapes and dtypes of x, of which it may be a prefix."""

    def fit(value: Array, part: Params) -> Params:
        return jax.tree.map(
            lambda leaf: jnp.broadcast_to(value, leaf.shape).astype(leaf.dtype), part
        )

    try:
        return jax.tree.map(fit, values, x)
    except ValueError as error:
        raise ValueError(f"{name} must fit the structure and shapes of x: {error}") from None


def matrix_of(linear: Callable[[Params], Params], x: Params) -> Array:
    """The matrix of a linear map between pytrees like x."""
    vector, unravel = ravel_real(x)
    identity = jnp.eye(vector.size, dtype=vector.dtype)
    return jax.lax.map(lambda e: flat(linear(unravel(e))), identity, batch_size=64).T


def flat(tree: Params) -> Array:
    """All entries as one real vector."""
    return jnp.concatenate(real_vectors(tree))


def ravel_real(tree: Params) -> tuple[Array, Callable[[Array], Params]]:
    """All entries as one real vector, and the way back."""
    leaves, treedef = jax.tree.flatten(tree)
    vectors = real_vectors(tree)

    def unravel(vector: Array) -> Params:
        parts = iter(jnp.split(vector, np.cumsum([v.size for v in vectors])[:-1]))
        joined = [
            jax.lax.complex(next(parts), next(parts)) if jnp.iscomplexobj(x) else next(parts)
            for x in leaves
        ]
        shaped = [v.reshape(x.shape).astype(x.dtype) for v, x in zip(joined, leaves, strict=True)]
        return jax.tree.unflatten(treedef, shaped)

    return jnp.concatenate(vectors), unravel


class Skeleton(NamedTuple):
    """What a pytree has besides its numbers: the key under which its code is compiled."""

    treedef: Any
    fixed: tuple[tuple[type, Hashable] | None, ...]

    def fill(self, numbers: list[Any]) -> Any:
        """The inverse of `split`."""
        supply = iter(numbers)
        return self.treedef.unflatten([next(supply) if f is None else f[1] for f in self.fixed])


def is_number(leaf: Any) -> bool:
    """Whether a leaf is an array or a float. Python's integers and booleans are structure."""
    return isinstance(leaf, (float, np.ndarray, Array, np.number, complex))


def split(tree: Any) -> tuple[list[Any], Skeleton]:
    """Separate the leaves to trace from those to compile in."""
    leaves, treedef = jax.tree.flatten(tree)
    traced = [is_number(x) for x in leaves]
    fixed = tuple(None if t else (type(x), x) for x, t in zip(leaves, traced, strict=True))
    return [x for x, t in zip(leaves, traced, strict=True) if t], Skeleton(treedef, fixed)


def jit(fn: Callable[..., T]) -> Callable[..., T]:
    """`jax.jit` for arguments that mix numbers with functions, integers and strings."""

    @functools.partial(jax.jit, static_argnums=1)
    def compiled(numbers: list[Any], skeleton: Skeleton) -> T:
        return fn(*skeleton.fill(numbers))

    return functools.wraps(fn)(lambda *args: compiled(*split(args)))
