"""Numbers and names, written for people."""

import decimal
from collections.abc import Sequence

import numpy as np


def rounded(value: float, digits: int, *, up: bool = False) -> float:
    """Towards zero, or away from it. The rounding error of a decomposition tips it neither way."""
    context = decimal.Context(digits, decimal.ROUND_UP if up else decimal.ROUND_DOWN)
    return float(context.create_decimal(f"{value:.14g}"))


def number(value: float, digits: int = 4) -> str:
    if not np.isfinite(value):
        return "–" if np.isnan(value) else "∞"
    if 10 ** (digits - 1) - 0.05 <= abs(value) < 1e7 or value == 0:
        return f"{value:,.0f}"
    if 0.1 <= abs(value) < 1e7:
        return f"{value:#.{digits}g}"
    return np.format_float_scientific(value, digits - 1, unique=False, exp_digits=1)


def ratio(value: float) -> str:
    """A condition number or a factor."""
    return f"{value:.1f}" if value < 999.95 else number(value)


def tolerance(value: float) -> str:
    return np.format_float_scientific(value, trim="-", exp_digits=1)


def gradient_goal(tol: float, max_steps: int) -> str:
    return f"to ‖g‖ ≤ {tolerance(tol)}·‖g₀‖ within {counted(max_steps, 'step')}"


def steps(count: float) -> str:
    return f"{count:,.0f}" if np.isfinite(count) else "over 2e9"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """With control characters spelled out, so that a terminal does not obey them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def listed(names: Sequence[str], most: int = 6) -> str:
    """As in "a, b and c"."""
    shown = list(names)
    if len(shown) > most:
        shown[most - 1 :] = [f"{len(shown) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
