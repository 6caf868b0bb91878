"""Schedules on a quadratic. Each step multiplies a mode by a 2×2 matrix, and so does a period.

Concrete input is worked in NumPy float64, and traced input in JAX.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.methods.base import Method
from jaxgd.methods.optax_bridge import as_method
from jaxgd.theory.roots import Roots, larger_root, namespace

_STEPS_BETWEEN_RESCALINGS = 8  # float64 has room for the product of so many float32 factors


class Coefficients(NamedTuple):
    """The `Recurrence` of each step of a schedule, along the first axis. They then repeat."""

    gain: Any
    momentum: Any
    lag: Any


def first_steps(method: Method, count: int) -> Coefficients | None:
    """The first steps of a method's schedule; None unless it declares their closed form."""
    if (recurrences := method.recurrences(count)) is None:
        return None
    xp = namespace(recurrences)
    columns = xp.broadcast_arrays(*(xp.asarray(column, float) for column in recurrences[:3]))
    return Coefficients(*(xp.moveaxis(column, -1, 0) for column in columns))


def one_period(method: Any) -> Coefficients | None:
    """The steps of one period; None unless the method has a schedule that repeats."""
    method = as_method(method)
    period = method.repeats_after
    return None if period is None or period == 1 else first_steps(method, period)


class Transition(NamedTuple):
    """What some consecutive steps do to a mode with gradient g and buffer t.

    They move x by x_g·g + x_t·t, and leave the gradient g_g·g + λ·x_t·t and the buffer
    t_g·g + t_t·t. The move is kept apart since g_g = 1 + λ·x_g loses it for a small λ.
    """

    g_g: Any = 1.0
    x_g: Any = 0.0
    x_t: Any = 0.0
    t_g: Any = 0.0
    t_t: Any = 1.0

    @classmethod
    def of_step(cls, step: Any, eigenvalues: Any) -> Self:
        gain, momentum, lag = step
        return cls(1 - gain * eigenvalues, -gain, lag - gain * momentum, 1.0, momentum)

    def then(self, later: "Transition", eigenvalues: Any) -> "Transition":
        pushed = later.x_t * self.t_g
        return Transition(
            later.g_g * self.g_g + eigenvalues * pushed,
            self.x_g + later.x_g * self.g_g + pushed,
            later.g_g * self.x_t + later.x_t * self.t_t,
            later.t_g * self.g_g + later.t_t * self.t_g,
            later.t_g * eigenvalues * self.x_t + later.t_t * self.t_t,
        )

    def roots(self, eigenvalues: Any) -> Roots:
        """The roots of the two-term recurrence that the mode obeys when this is repeated."""
        crossed = eigenvalues * self.x_t * self.t_g
        s, p = self.g_g + self.t_t, self.g_g * self.t_t - crossed
        discriminant = (self.g_g - self.t_t) ** 2 + 4 * crossed
        return Roots(s, p, discriminant, larger_root(s, p, discriminant))


def _no_steps(like: Any) -> Transition:
    return Transition(*(namespace(like).full_like(like, entry) for entry in Transition()))


@np.errstate(all="ignore")
def period_factors(period: Coefficients, eigenvalues: Any) -> Any:
    """By how much each mode shrinks per step, in the long run.

    A long period's product would overflow, so its size is taken out of it as it grows.
    """
    xp, count = namespace(period, eigenvalues), len(period.gain)
    if xp is np and not (period.momentum.any() or period.lag.any()):  # gradient descent
        logarithm: Any = 0.0
        for first in range(0, count, _STEPS_BETWEEN_RESCALINGS):
            gains = period.gain[first : first + _STEPS_BETWEEN_RESCALINGS]
            product = 1 - gains[0] * eigenvalues
            for gain in gains[1:]:
                product *= 1 - gain * eigenvalues
            logarithm += np.log(abs(product))
        return np.exp(logarithm / count)

    def with_step(carry: tuple[Transition, Any], step: Any, rescales: bool = True) -> Any:
        product = carry[0].then(Transition.of_step(step, eigenvalues), eigenvalues)
        if not rescales:
            return product, carry[1]
        size = abs(product.g_g) + abs(product.t_g) + abs(product.t_t)
        size = xp.where(size > 0, size, 1)
        return Transition(*(entry / size for entry in product)), carry[1] + xp.log(size)

    zeros = xp.zeros_like(period.gain[0] * eigenvalues)
    if xp is jnp:
        carry = _no_steps(zeros), zeros
        carry = lax.scan(lambda carry, step: (with_step(carry, step), None), carry, period)[0]
    else:
        carry = Transition(), zeros
        for place, step in enumerate(zip(*period, strict=True), 1):
            carry = with_step(carry, step, place % _STEPS_BETWEEN_RESCALINGS == 0)
    return carry[0].roots(eigenvalues).larger ** (1 / count) * xp.exp(carry[1] / count)


def first_transitions(period: Coefficients, eigenvalues: Any) -> tuple[Transition, Transition]:
    """The transition of a whole period, and those of its first 0, 1, … steps along a first axis."""

    def with_step(product: Transition, step: Any) -> tuple[Transition, Transition]:
        return product.then(Transition.of_step(step, eigenvalues), eigenvalues), product

    eigenvalues = jnp.asarray(eigenvalues)
    return lax.scan(with_step, _no_steps(jnp.asarray(eigenvalues, float)), period)


def repeated(then: Callable[[Any, Any], Any], nothing: Any, once: Any, times: Any) -> Any:
    """`once` joined to itself by `then`, by squaring. `times` may differ along the last axis."""
    xp = namespace(once, times)

    def with_next_bit(carry: Any) -> Any:
        left, power, total = carry
        longer, is_set = then(total, power), left & 1 == 1
        total = jax.tree.map(lambda new, old: xp.where(is_set, new, old), longer, total)
        return left >> 1, then(power, power), total

    carry = times, once, nothing
    while xp is np and np.any(carry[0] > 0):
        carry = with_next_bit(carry)
    return (carry if xp is np else lax.while_loop(lambda c: c[0] > 0, with_next_bit, carry))[2]
