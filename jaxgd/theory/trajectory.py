"""The exact state of every eigenmode after any number of steps."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd import checks, tracing, trees
from jaxgd.methods.base import Method, Recurrence
from jaxgd.theory.rates import as_eigenvalues, namespace, recurrence_of, roots

_LONGEST_WALK = 2**20
_LONGEST_FORECAST = 2**31 - 1


def first_state(recurrence: Recurrence, eigenvalues: Array) -> tuple[Array, Array]:
    """The error after one step from a unit error, and the change that led to it."""
    change = -recurrence.gain * eigenvalues
    opening = (change + recurrence.momentum - 1) / 2
    change = namespace(change).where(recurrence.chebyshev == 1, opening, change)
    return 1 + change, change


def weight_at(recurrence: Recurrence, steps: Array) -> Array:
    """What turns a state into an error.

    Chebyshev's error is Tₖ(t)/Tₖ(σ). Times qᵏ, the numerator obeys the limiting recurrence and
    the denominator is (1 + q²ᵏ)/2.
    """
    xp = namespace(recurrence, steps)
    momentum = xp.asarray(recurrence.momentum, float)
    return xp.where(recurrence.chebyshev == 1, 2 / (1 + momentum ** steps.astype(float)), 1)


def next_state(
    recurrence: Recurrence, eigenvalues: Array, error: Array, change: Array
) -> tuple[Array, Array]:
    """Any step but the first."""
    gain, momentum, lag, _ = recurrence
    change = (momentum - lag * eigenvalues) * change - (gain - lag) * eigenvalues * error
    return error + change, change


def state_after(recurrence: Recurrence, eigenvalues: Array, steps: Array) -> tuple[Array, Array]:
    """`first_state` moved on to step `steps` ≥ 1, by a 2×2 matrix power per mode.

    The matrix is h·I + N, where N has no trace. Then N² = D·I, so every power is a·I + b·N.
    """
    xp, (gain, momentum, lag, _) = namespace(recurrence, eigenvalues, steps), recurrence
    pull, kept = (gain - lag) * eigenvalues, momentum - lag * eigenvalues
    h, n = (1 - pull + kept) / 2, (1 - pull - kept) / 2
    D, exponent = n * n - pull * kept, xp.maximum(steps - 1, 0)

    def with_next_bit(carry: Any) -> Any:
        place, (a, b) = carry
        a, b = a * a + D * b * b, 2 * a * b
        is_set = (exponent >> (place - 1)) & 1 == 1
        return place - 1, (xp.where(is_set, a * h + D * b, a), xp.where(is_set, a + b * h, b))

    bits = xp.sum(exponent.max() >> xp.arange(31, dtype=exponent.dtype) > 0).astype(exponent.dtype)
    carry = bits, (xp.ones_like(D), xp.zeros_like(D))
    while xp is np and carry[0] > 0:
        carry = with_next_bit(carry)
    _, (a, b) = carry if xp is np else lax.while_loop(lambda c: c[0] > 0, with_next_bit, carry)
    error, change = first_state(recurrence, eigenvalues)
    return a * error + b * (n * error + kept * change), a * change - b * (pull * error + n * change)


def errors_after(recurrence: Recurrence, eigenvalues: Array, start: Array, steps: Array) -> Array:
    """Each mode of `start` after `steps` steps. An absent mode stays absent, however unstable."""
    factor = weight_at(recurrence, steps) * state_after(recurrence, eigenvalues, steps)[0]
    factor = jnp.where(steps == 0, 1, factor)
    return jnp.where(start == 0, 0, start * factor)


_errors_at = jax.jit(jax.vmap(errors_after, (None, None, None, 0)))


def _modal_start(eigenvalues: Any, start: Any) -> tuple[Array, Array]:
    eigenvalues = jnp.atleast_1d(as_eigenvalues(eigenvalues))
    start = jnp.atleast_1d(jnp.asarray(start, float))
    if eigenvalues.ndim != 1 or start.shape != eigenvalues.shape:
        raise ValueError(
            "start must have one entry per eigenvalue, but the shapes are "
            f"{start.shape} and {eigenvalues.shape}"
        )
    return eigenvalues, start


def modal_errors(method: Method, eigenvalues: Any, start: Any, steps: Any) -> Array:
    """The error along each eigenvector after `steps` steps, given the errors at the `start`.

    `steps` may be an array; the modes are then the last axis of the result. Gradients along
    the eigenvectors evolve in the same way.

    >>> import jaxgd
    >>> print(jaxgd.theory.modal_errors(jaxgd.gd(0.25), [1, 2], [4, 4], steps=2))
    [2.25 1.  ]
    """
    steps = jnp.asarray(steps)
    if not jnp.issubdtype(steps.dtype, jnp.integer) or (
        not checks.is_traced(steps) and np.any(np.asarray(steps) < 0)
    ):
        raise ValueError(f"steps must be whole numbers from 0, not {steps}")
    errors = _errors_at(recurrence_of(method), *_modal_start(eigenvalues, start), steps.ravel())
    return errors.reshape(*steps.shape, -1)


def forecast_steps(method: Method, eigenvalues: Any, tol: Any, start: Any = None) -> Array:
    """The first step at which the error is at most `tol` times what it was at the start.

    Args:
        method: one with a `Recurrence`.
        eigenvalues: of the Hessian.
        tol: the reduction wanted.
        start: the starting error along each eigenvector, or the starting gradient to forecast
            the gradient norm. Without it the forecast is for the worst start.

    Returns:
        A whole number as a float; infinity for a run that needs over 2³¹ steps or never gets
        there. Past a million steps, an earlier dip of an oscillating error may be missed.

    >>> import jaxgd
    >>> print(jaxgd.theory.forecast_steps(jaxgd.tuned(jaxgd.gd, 1, 100), [1, 100], tol=0.1))
    116.0
    """
    tol = checks.at_least("tol", tol, 0)
    worst = start is None
    modes = _modal_start(
        eigenvalues, jnp.ones(jnp.shape(jnp.asarray(eigenvalues))) if worst else start
    )
    return _forecast(recurrence_of(method), *modes, tol, worst)


@tracing.jit
def _forecast(
    recurrence: Recurrence, eigenvalues: Array, start: Array, tol: Array, worst: bool
) -> Array:
    measure = trees.max_abs if worst else trees.norm

    def reached(errors: Array) -> Array:
        return measure(jnp.where(start == 0, 0, errors)) <= tol * measure(start)

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = low + (high - low) // 2
        good = reached(errors_after(recurrence, eigenvalues, start, middle))
        return jnp.where(good, low, middle), jnp.where(good, middle, high)

    bracket = (jnp.int32(0), jnp.int32(_LONGEST_FORECAST))
    crossing = lax.fori_loop(0, 31, halve, bracket)[1]

    # Bisection finds some crossing, but the error may dip below the tolerance sooner.
    def searching(carry: Any) -> Array:
        steps, (error, _) = carry
        error *= weight_at(recurrence, steps)
        growing = measure(jnp.where(growth, start * error, 0)) > 1e6 * measure(start)
        return (steps < jnp.minimum(crossing, longest)) & ~reached(start * error) & ~growing

    def walk(carry: Any) -> Any:
        return carry[0] + 1, next_state(recurrence, eigenvalues, *carry[1])

    growth = (start != 0) & (roots(recurrence, eigenvalues).larger > 1)
    monotone = (recurrence.momentum == 0) & (recurrence.lag == 0) & ~growth.any()
    longest = jnp.where(monotone, 0, _LONGEST_WALK)
    first = (jnp.int32(1), first_state(recurrence, eigenvalues))
    steps, (error, _) = lax.while_loop(searching, walk, first)
    error *= weight_at(recurrence, steps)
    steps = jnp.where(reached(start), 0, jnp.where(reached(start * error), steps, crossing))
    return jnp.where(steps == _LONGEST_FORECAST, jnp.inf, steps.astype(float))
