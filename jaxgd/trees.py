"""The pytree helpers that optax does not have."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Params: TypeAlias = Any
"""Any pytree of arrays."""
Scalar: TypeAlias = Array | float
T = TypeVar("T")


class Module(eqx.Module):
    """An Equinox module whose bound methods are plain ones, and not pytrees.

    Making a pytree at every call of a method takes a third of the time of a small solve.
    """

    __getattribute__ = object.__getattribute__


def real_dtype(tree: Params) -> np.dtype:
    """The dtype of a norm of `tree`: that of its widest leaf, and at least float32."""
    dtypes = [jnp.finfo(leaf.dtype).dtype for leaf in jax.tree.leaves(tree)]
    return max([np.dtype(np.float32), *dtypes], key=lambda dtype: dtype.itemsize)


def epsilon(tree: Params) -> float:
    """The machine epsilon of the coarsest leaf."""
    return max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(tree))


def size(tree: Params) -> int:
    """The number of entries in all leaves."""
    return sum(math.prod(np.shape(leaf)) for leaf in jax.tree.leaves(tree))


def scale(factor: Scalar, tree: Params) -> Params:
    """factor · tree, in the tree's own dtypes (optax's version promotes them)."""
    return jax.tree.map(lambda leaf: jnp.asarray(factor, leaf.dtype) * leaf, tree)


def add_scaled(tree: Params, factor: Scalar, other: Params) -> Params:
    """tree + factor · other."""
    return jax.tree.map(jnp.add, tree, scale(factor, other))


def real_parts(tree: Params) -> list[Array]:
    """The leaves as real arrays of one dtype; a complex leaf gives two."""
    parts, dtype = [], real_dtype(tree)
    for leaf in jax.tree.leaves(tree):
        parts += [leaf.real, leaf.imag] if jnp.iscomplexobj(leaf) else [leaf]
    return [as_dtype(part, dtype) for part in parts]


def as_dtype(array: Any, dtype: Any) -> Any:
    """`astype`, without its cost in tracing where there is nothing to convert."""
    return array if getattr(array, "dtype", None) == dtype else jnp.asarray(array).astype(dtype)


def replicated(array: Array) -> Array:
    """A whole copy on every device, which can be reshaped and joined to others."""
    if not is_sharded(array):
        return array
    return jax.sharding.reshard(array, jax.typeof(array).sharding.update(spec=jax.P()))


def sharded_like(array: Array, model: Array) -> Array:
    return jax.sharding.reshard(array, jax.typeof(model).sharding) if is_sharded(model) else array


def real_vectors(tree: Params) -> list[Array]:
    """The `real_parts`, each as one vector."""
    return [jnp.ravel(replicated(part)) for part in real_parts(tree)]


def is_sharded(array: Any) -> bool:
    """Whether its type names a mesh axis, as under explicit sharding."""
    return any(jax.typeof(array).sharding.spec)


def dot(a: Params, b: Params) -> Array:
    """The real inner product."""
    products = (jnp.sum(u * v) for u, v in zip(real_parts(a), real_parts(b), strict=True))
    return functools.reduce(jnp.add, products)


_plain_product = functools.partial(jnp.matmul, precision=jax.lax.Precision.DEFAULT)
_full_product = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


@jax.jit
def _product_by_platform(a: Array, b: Array) -> Array:
    return jax.lax.platform_dependent(a, b, cpu=_plain_product, default=_full_product)


def matmul(a: Any, b: Any) -> Array:
    """a @ b at full precision: a GPU's default of TF32 would falsify a rate.

    Full precision is asked for only where it is not the default. On a CPU, from jax 0.12, the
    request makes a product with a vector six times slower.
    """
    if jax.typeof(a).dtype == np.float64:
        return _plain_product(a, b)
    return _product_by_platform(a, b)


def max_abs(tree: Params) -> Array:
    """The largest magnitude of any entry."""
    largest = [jnp.max(jnp.abs(part), initial=0) for part in real_parts(tree)]
    return functools.reduce(jnp.maximum, largest)


def norm(tree: Params) -> Array:
    """The Euclidean norm, right even where the squares would overflow or underflow."""
    largest = jax.lax.stop_gradient(max_abs(tree))
    limits = jnp.finfo(largest.dtype)
    # XLA multiplies by the reciprocal of `unit`, so neither of the two may be subnormal.
    unit = jnp.clip(largest, limits.tiny, 1 / (2 * limits.tiny))
    scaled = [part / unit for part in real_parts(tree)]
    return unit * jnp.sqrt(dot(scaled, scaled))


def length_ratio(x: Params, direction: Params) -> Array:
    """The multiple of `direction` that is as long as x; a length of zero counts as 1."""
    own, other = (jnp.where(n > 0, n, 1) for n in (norm(x), norm(direction)))
    return own / other


def where(condition: Array, new: Params, old: Params) -> Params:
    """`new` if the scalar condition holds, else `old`; a leaf they share costs nothing."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)


def cast_like(tree: Any, model: Any) -> Any:
    """`tree` with the dtypes of `model`, none of them weak, as a loop needs."""

    def cast(leaf: Any, like: Any) -> Array:
        dtype, own = jax.typeof(like).dtype, jax.typeof(leaf)
        is_cast = isinstance(leaf, Array) and own.dtype == dtype and not own.weak_type
        return leaf if is_cast else jnp.asarray(leaf).astype(dtype)

    return jax.tree.map(cast, tree, model)


def settled(first: Any, later: Any) -> Any:
    """Of a state's leaf before and after a step, the one whose dtype a loop should carry.

    That is `first`, unless it began as a Python number and so has no dtype of its own.
    """
    return later if jax.typeof(first).weak_type else first


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def key_as_data(leaf: Any) -> Any:
    """A PRNG key as its integers, which NumPy can hold; anything else as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def _list_shape(node: Any) -> tuple[int, ...] | None:
    if not isinstance(node, list):
        return () if (isinstance(node, int) or is_number(node)) and not np.ndim(node) else None
    shapes = set(map(_list_shape, node))
    inner = shapes.pop() if len(shapes) == 1 else None
    return None if inner is None else (len(node), *inner)


def spells_array(node: Any) -> bool:
    """Whether this is a list of numbers, or of equal such lists: one array, not a container."""
    return isinstance(node, list) and _list_shape(node) is not None


def as_inexact(leaf: Any) -> Array:
    """A float or complex array. Integers and booleans become floats."""
    leaf = jnp.asarray(leaf)
    return leaf if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf.astype(float)


def as_floats(tree: Any) -> Any:
    """A copy of a user's numbers, as float or complex arrays."""
    with jax.ensure_compile_time_eval():
        return jax.tree.map(lambda leaf: as_inexact(jnp.array(leaf)), tree, is_leaf=spells_array)


def as_pytree(fn: Callable[..., T]) -> Callable[..., T]:
    """A user's function as a `Partial`, which can cross `jax.jit`; see `is_function`."""
    if is_function(fn) or type(fn).__module__.startswith("jaxgd."):
        return fn
    if jax.tree_util.all_leaves([fn]):
        return jax.tree_util.Partial(fn)
    return jax.tree_util.Partial(operator.call, fn)  # a callable pytree keeps its leaves as leaves


def is_function(node: Any) -> bool:
    """Whether a node is a function as `as_pytree` holds it."""
    return isinstance(node, jax.tree_util.Partial)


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


def on_flat(linear: Callable[[Params], Params], x: Params) -> Callable[[Array], Array]:
    """A map between pytrees like x, as one between their `flat` vectors."""
    unravel = ravel_real(x)[1]
    return lambda v: flat(linear(unravel(v)))


def matrix_of(linear: Callable[[Params], Params], x: Params) -> Array:
    """The matrix of a linear map between pytrees like x."""
    vector = flat(x)
    identity = jnp.eye(vector.size, dtype=vector.dtype)
    return jax.lax.map(on_flat(linear, x), identity, batch_size=64).T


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
        return jax.tree.unflatten(treedef, map(sharded_like, shaped, leaves))

    return jnp.concatenate(vectors), unravel


class Constant:
    """A scalar leaf that is compiled in, unless a sweep finds that it varies between runs."""

    __slots__ = ("_identity", "value")

    def __init__(self, value: Any) -> None:
        self.value, self._identity = value, (type(value), float.hex(float(value.real)), value.imag)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._identity == other._identity

    def __repr__(self) -> str:
        return f"Constant({self.value!r})"

    @staticmethod
    def unwrap(leaf: Any) -> Any:
        return leaf.value if isinstance(leaf, Constant) else leaf


class Skeleton(NamedTuple):
    """What a pytree has besides its numbers: the key under which its code is compiled."""

    treedef: Any
    fixed: tuple[tuple[type, Hashable] | None, ...]

    def fill(self, numbers: Iterable[Any]) -> Any:
        """The inverse of `split`."""
        supply = iter(numbers)
        return self.treedef.unflatten([next(supply) if f is None else f[1] for f in self.fixed])


def is_number(leaf: Any) -> bool:
    """Whether a leaf is an array or a float. Python's integers and booleans are structure."""
    return isinstance(leaf, (float, np.ndarray, np.number, complex, jax.ShapeDtypeStruct, Array))


def number_types(tree: Any) -> list[Any]:
    """The shape and dtype of each leaf that `split` would trace, plain numbers included."""
    return [jax.typeof(leaf) for leaf in jax.tree.leaves(tree) if is_number(leaf)]


def split(tree: Any) -> tuple[list[Any], Skeleton]:
    """Separate the leaves to trace from those to compile in."""
    leaves, treedef = jax.tree.flatten(tree)
    traced = [is_number(x) for x in leaves]
    fixed = tuple(None if t else (type(x), x) for x, t in zip(leaves, traced, strict=True))
    return [x for x, t in zip(leaves, traced, strict=True) if t], Skeleton(treedef, fixed)
