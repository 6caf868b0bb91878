"""Checks on arguments. Each names the argument and the cause, and lets traced values through."""

import inspect
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

LARGEST_COUNT = 2**31 - 2**10  # leaves an int32 room for a block of steps


def is_traced(*values: Any) -> bool:
    """Whether any of the values is only known when the compiled code runs."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(values))


def parameters(fn: Callable[..., Any]) -> dict[str, bool]:
    """The arguments that a user's function names, and whether it requires each."""
    declared = inspect.signature(fn).parameters.values()
    single = [p for p in declared if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    return {p.name: p.default is p.empty for p in single}


def scalar(name: str, value: Any) -> Any:
    """One real number, as a float, so that a new value never recompiles."""
    if isinstance(value, jax.Array | np.ndarray) and value.ndim:
        raise ValueError(
            f"{name} must be one number, not an array of shape {value.shape}; "
            "use jaxgd.sweep or jax.vmap to try many"
        )
    if is_traced(value):
        return value if jax.dtypes.issubdtype(value.dtype, np.floating) else value.astype(float)
    if not isinstance(value, numbers.Real | jax.Array | np.ndarray) or np.iscomplexobj(
        np.asarray(value)
    ):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    return float(value)


def at_least(name: str, value: Any, least: float, *, strictly: bool = False) -> Any:
    """One finite number that is not below `least`."""
    value = scalar(name, value)
    if not is_traced(value) and not (least <= value < np.inf and (value > least or not strictly)):
        bound = "above" if strictly else "at least"
        raise ValueError(f"{name} must be finite and {bound} {least:g}, not {value!r}")
    return value


def positive(name: str, value: Any) -> Any:
    """One finite number above 0."""
    return at_least(name, value, 0, strictly=True)


def whole_number(name: str, value: Any, least: int, most: int = LARGEST_COUNT) -> Any:
    """One whole number; 1e4 counts as one."""
    if is_traced(value):
        return value
    number = scalar(name, value)
    if not (least <= number <= most and number.is_integer()):
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
    return int(number)


def size(name: str, value: Any) -> int:
    """A whole number from 1 that sets a shape."""
    if is_traced(value):
        raise TypeError(f"{name} sets a shape and cannot be traced")
    return whole_number(name, value, 1)


def fraction(name: str, value: Any) -> Any:
    """One number strictly between 0 and 1."""
    value = scalar(name, value)
    if not is_traced(value) and not 0 < value < 1:
        raise ValueError(f"{name} must be between 0 and 1, both excluded, not {value!r}")
    return value


def finite(name: str, array: Any) -> None:
    """Refuse NaN and infinity, and say where the first one is."""
    if is_traced(array):
        return
    array = np.asarray(array)
    good = np.isfinite(array)
    if not good.all():
        first = tuple(int(i) for i in np.argwhere(~good)[0])
        cause = "NaN" if np.isnan(array[first]) else f"infinite in {array.dtype}"
        raise ValueError(
            f"{name} must be finite, but {name}{list(first)} is {cause} "
            f"({(~good).sum()} of its {good.size} entries are not finite)"
        )


def symmetric(name: str, matrix: Any) -> Any:
    """A square matrix that is symmetric up to rounding, made exactly so."""
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"{name} must be square, but its shape is {matrix.shape}")
    if not is_traced(matrix):
        known = np.asarray(matrix) if isinstance(matrix, jax.Array) else matrix
        gap = abs(known - known.T)
        if gap.max() > np.finfo(known.dtype).eps ** 0.5 * abs(known).max():
            i, j = np.unravel_index(gap.argmax(), known.shape)
            raise ValueError(
                f"{name} must be symmetric, but {name}[{i}, {j}] and {name}[{j}, {i}] "
                f"differ by {gap.max():.3g}"
            )
    return matrix / 2 + matrix.T / 2


def curvature_range(mu: Any, L: Any) -> tuple[Any, Any]:
    """The extreme eigenvalues, 0 < mu ≤ L."""
    mu, L = positive("mu", mu), positive("L", L)
    if not is_traced(mu, L) and mu > L:
        raise ValueError(f"mu must not exceed L, but mu = {mu!r} and L = {L!r}")
    return mu, L
