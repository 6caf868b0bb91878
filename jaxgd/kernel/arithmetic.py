"""JAX's entrywise primitives on single numbers, each with XLA's result on its whole domain."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgd.kernel.code import BOOL, COMPARISONS, Code, Unsupported

FUNCTIONS = (
    *("sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "floor", "ceil"),
)
"""Those that CUDA's library has, as it has them for XLA."""
SHIFTS = ("shift_left", "shift_right_logical", "shift_right_arithmetic")
_DIRECT = (*FUNCTIONS, *COMPARISONS, "sub", "mul", "max", "min", "and", "or", "xor", "neg")


def _like(code: Code, value: Any, x: int) -> int:
    return code.constant(value, code.dtypes[x])


def _add(code: Code, a: int, b: int) -> int:
    """Like XLA, it drops a term that is zero, as Python's `sum` begins with."""
    if code.constants.get(a) == 0:
        return b
    return a if code.constants.get(b) == 0 else code.apply("add", a, b)


def _multiply_add(code: Code, a: int, b: int, c: int) -> int:
    return _add(code, code.apply("mul", a, b), c)


def _abs(code: Code, x: int) -> int:
    if code.dtypes[x].kind == "f":
        return code.apply("abs", x)
    return code.apply("max", x, code.apply("neg", x))


def _sign(code: Code, x: int) -> int:
    """Zeros and NaN stay as they are."""
    zero = _like(code, 0, x)
    rest = code.apply("select", code.apply("lt", x, zero), _like(code, -1, x), x)
    return code.apply("select", code.apply("gt", x, zero), _like(code, 1, x), rest)


def _logistic(code: Code, x: int, **_: Any) -> int:
    one = _like(code, 1, x)
    return code.apply("div", one, code.apply("add", one, code.apply("exp", code.apply("neg", x))))


def _integer_pow(code: Code, x: int, y: int) -> int:
    if y < 0:
        return code.apply("div", _like(code, 1, x), _integer_pow(code, x, -y))
    if y < 2:
        return x if y else _like(code, 1, x)
    half = _integer_pow(code, code.apply("mul", x, x), y // 2)
    return code.apply("mul", x, half) if y % 2 else half


def _pow(code: Code, x: int, y: int) -> int:
    if code.constants.get(y) in (1, 2, 3):
        return _integer_pow(code, x, int(code.constants[y]))
    return code.apply("pow", x, _convert(code, y, code.dtypes[x]))


def _polynomial(code: Code, x: int, *coefficients: int, **_: Any) -> int:
    """By Horner's rule. The constant term comes first."""
    result = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = _multiply_add(code, result, x, coefficient)
    return result


def _divide(name: str, code: Code, a: int, b: int) -> int:
    """`div` or `rem`. A division of integers by 0 or −1 may be undefined on the device."""
    if code.dtypes[a].kind == "f":
        if name == "rem":
            raise Unsupported("the remainder of floats")
        return code.apply(name, a, b)
    by_zero = code.apply("eq", b, _like(code, 0, a))
    by_minus_one = code.apply("eq", b, _like(code, -(code.dtypes[a].kind == "i"), a))
    safe = code.apply("select", code.apply("or", by_zero, by_minus_one), _like(code, 1, a), b)
    result = code.apply(name, a, safe)
    if name == "div":
        result = code.apply("select", by_minus_one, code.apply("neg", a), result)
    return code.apply("select", by_zero, _like(code, -1, a) if name == "div" else a, result)


def _convert(code: Code, x: int, new_dtype: Any, **_: Any) -> int:
    old, new = code.dtypes[x], np.dtype(new_dtype)
    if old == new:
        return x
    if new == BOOL:
        return code.apply("ne", x, _like(code, 0, x))
    result = code.apply("convert", x, dtype=new)
    if old.kind == "f" and new.kind != "f":  # XLA saturates, and takes NaN for zero
        limits = np.iinfo(new)
        for test, limit in (("le", limits.min), ("ge", limits.max)):
            beyond = code.apply(test, x, _like(code, limit, x))
            result = code.apply("select", beyond, code.constant(limit, new), result)
        result = code.apply("select", code.apply("eq", x, x), result, code.constant(0, new))
    return result


def _shift(name: str, code: Code, x: int, count: int) -> int:
    """A shift by all the bits, or by more, is undefined on the device."""
    bits = 8 * code.dtypes[x].itemsize
    within = code.apply("eq", code.apply("and", count, _like(code, -bits, x)), _like(code, 0, x))
    result = code.apply(name, x, code.apply("select", within, count, _like(code, bits - 1, x)))
    is_signed = name == "shift_right_arithmetic"
    return result if is_signed else code.apply("select", within, result, _like(code, 0, x))


def _bitcast(code: Code, x: int, new_dtype: Any) -> int:
    if np.dtype(new_dtype).itemsize != code.dtypes[x].itemsize:
        raise Unsupported("a bitcast to another width")
    return code.apply("bitcast", x, dtype=np.dtype(new_dtype))


def _in_total_order(name: str, code: Code, a: int, b: int) -> int:
    """The comparison that `searchsorted` makes, in which −0 < 0 and a NaN lies beyond ∞."""

    def rank(x: int) -> int:
        if code.dtypes[x].kind != "f":
            return x
        bits = _bitcast(code, x, f"i{code.dtypes[x].itemsize}")
        flipped = code.apply("xor", bits, _like(code, np.iinfo(code.dtypes[bits]).max, bits))
        return code.apply("select", code.apply("lt", bits, _like(code, 0, bits)), flipped, bits)

    return code.apply(name, rank(a), rank(b))


def _select_n(code: Code, which: int, *cases: int) -> int:
    if code.dtypes[which] == BOOL:
        return code.apply("select", which, cases[-1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        reached = code.apply("ge", which, _like(code, number, which))
        result = code.apply("select", reached, case, result)
    return result


def _direct(name: str, code: Code, *operands: int, **_: Any) -> int:
    return code.apply(name, *operands)


RULES: dict[str, Callable[..., int]] = {name: functools.partial(_direct, name) for name in _DIRECT}
"""For each primitive, `rule(code, *registers, **parameters)` gives the register of the result."""
RULES |= {name: functools.partial(_shift, name) for name in SHIFTS}
RULES |= {f"{name}_to": functools.partial(_in_total_order, name) for name in ("eq", "lt", "le")}
RULES |= {
    "abs": _abs,
    "add": _add,
    "add_any": _add,
    "bitcast_convert_type": _bitcast,
    "clamp": lambda code, low, x, high: code.apply("min", code.apply("max", x, low), high),
    "convert_element_type": _convert,
    "div": functools.partial(_divide, "div"),
    "fmuladd": _multiply_add,
    "integer_pow": _integer_pow,
    "is_finite": lambda code, x: code.apply("lt", _abs(code, x), _like(code, np.inf, x)),
    "logistic": _logistic,
    "not": lambda code, x: code.apply("xor", x, _like(code, -1, x)),
    "one_minus_square": lambda code, x: code.apply(
        "mul", *(code.apply(name, _like(code, 1, x), x) for name in ("add", "sub"))
    ),
    "polynomial": _polynomial,
    "pow": _pow,
    "rem": functools.partial(_divide, "rem"),
    "round": lambda code, x, rounding_method: code.apply(
        "round_to_even" if rounding_method else "round", x
    ),
    "select_n": _select_n,
    "sign": _sign,
    "square": lambda code, x: code.apply("mul", x, x),
}
