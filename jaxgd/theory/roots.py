"""The roots of r² − s·r + p, the recurrence that each eigenmode obeys."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgd import checks
from jaxgd.methods.base import Recurrence


def namespace(*values: Any) -> Any:
    return jnp if checks.is_traced(*values) else np


class Roots(NamedTuple):
    """The two roots of one mode."""

    s: Any  # their sum
    p: Any  # their product
    discriminant: Any  # negative if they are complex
    larger: Any  # in modulus: the mode's factor


@np.errstate(all="ignore")
def roots(recurrence: Recurrence, eigenvalues: Any) -> Roots:
    xp = namespace(recurrence, eigenvalues)
    gain, momentum, lag = (xp.asarray(number, float) for number in recurrence[:3])
    pull, drag = gain * eigenvalues, lag * eigenvalues
    s, p = 1 + momentum - pull, momentum - drag
    if xp is np and not p.any():  # gradient descent, at a tenth of the cost
        return Roots(s, p, s**2, abs(s))
    # Two forms of s² − 4p: the second keeps its digits when both roots are near 1.
    rest = 1 - momentum + pull
    discriminant = xp.where(s < 1, s**2 - 4 * p, rest**2 - 4 * (pull - drag))
    # Tuned momentum has a double root, where a square root would magnify rounding.
    rounding = 8 * xp.finfo(s.dtype).eps * xp.minimum(abs(s), abs(rest)) * (2 + abs(pull))
    discriminant = xp.where((p > 0) & (abs(discriminant) < rounding), 0, discriminant)
    return Roots(s, p, discriminant, larger_root(s, p, discriminant))


def larger_root(s: Any, p: Any, discriminant: Any) -> Any:
    """The larger modulus of the roots of r² − s·r + p."""
    xp = namespace(s, p)
    real, paired = discriminant > 0, (discriminant <= 0) & (p > 0)
    root = xp.sqrt(xp.where(real, discriminant, xp.where(paired, p, 1)))
    return xp.where(paired, root, xp.where(p == 0, abs(s), (abs(s) + xp.where(real, root, 0)) / 2))


def stable_curvature(recurrence: Recurrence) -> Any:
    gain, momentum, lag, _ = recurrence
    xp = namespace(recurrence)
    # Stable means 1 − s + p > 0, 1 + s + p > 0 and p < 1.
    stable = (gain > lag) & (gain > -lag) & (abs(momentum) < 1)
    edge = 2 * (1 + momentum) / xp.where(stable, gain + lag, 1)
    edge = xp.minimum(edge, xp.where(lag < 0, (momentum - 1) / xp.where(lag < 0, lag, 1), xp.inf))
    return xp.where(stable, edge, 0)[()]
