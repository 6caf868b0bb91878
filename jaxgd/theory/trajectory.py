"""The exact state of every eigenmode after any number of steps."""

from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd import checks, tracing, trees
from jaxgd.methods.base import Method, Recurrence
from jaxgd.methods.optax_bridge import as_method
from jaxgd.theory.linearization import recurrence_of
from jaxgd.theory.periods import (
    Coefficients,
    Transition,
    first_steps,
    first_transitions,
    one_period,
    period_factors,
    repeated,
)
from jaxgd.theory.rates import as_eigenvalues
from jaxgd.theory.roots import namespace, roots

Law: TypeAlias = Recurrence | Coefficients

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
    """The error and its change after any step but the first."""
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


class _ConstantModes:
    """Each mode's error from a start of 1: at any step, or walked from the `first` step on."""

    def __init__(self, recurrence: Recurrence, eigenvalues: Array) -> None:
        self._law, self._eigenvalues = recurrence, eigenvalues
        self.factors = roots(recurrence, eigenvalues).larger
        self.is_geometric = (recurrence.momentum == 0) & (recurrence.lag == 0)
        self.first = first_state(recurrence, eigenvalues)

    def after(self, steps: Array) -> Array:
        state = state_after(self._law, self._eigenvalues, steps)
        return jnp.where(steps == 0, 1, self.error(state, steps))

    def following(self, state: Any, steps: Array) -> Any:
        return next_state(self._law, self._eigenvalues, *state)

    def error(self, state: Any, steps: Array) -> Array:
        return weight_at(self._law, steps) * state[0]


class _PeriodicModes:
    """What `_ConstantModes` gives, under a period."""

    def __init__(self, period: Coefficients, eigenvalues: Array) -> None:
        self._law, self._eigenvalues, self._count = period, eigenvalues, len(period.gain)
        self.factors, self.is_geometric = period_factors(period, eigenvalues), False
        self._whole, self._parts = first_transitions(period, eigenvalues)
        self._then = partial(Transition.then, eigenvalues=eigenvalues)
        self.first = self._part(1) if self._count > 1 else self._whole

    def _part(self, steps: Any) -> Transition:
        return jax.tree.map(lambda rows: rows[steps], self._parts)

    def after(self, steps: Array) -> Array:
        periods = repeated(self._then, self._part(0), self._whole, steps // self._count)
        return self._then(periods, self._part(steps % self._count)).g_g

    def following(self, state: Any, steps: Array) -> Any:
        step = (column[steps % self._count] for column in self._law)
        return self._then(state, Transition.of_step(step, self._eigenvalues))

    def error(self, state: Any, steps: Array) -> Array:
        return state.g_g


def _modes(law: Law, eigenvalues: Array) -> _ConstantModes | _PeriodicModes:
    if isinstance(law, Coefficients):
        return _PeriodicModes(law, eigenvalues)
    return _ConstantModes(law, eigenvalues)


@jax.jit
def _errors_at(law: Law, eigenvalues: Array, start: Array, steps: Array) -> Array:
    """An absent mode stays absent, however unstable."""
    factors = jax.vmap(_modes(law, eigenvalues).after)(steps)
    return jnp.where(start[None] == 0, 0, start[None] * factors)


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
    law = one_period(method) or _up_to(method, steps) or recurrence_of(method)
    errors = _errors_at(law, *_modal_start(eigenvalues, start), steps.ravel())
    return errors.reshape(*steps.shape, -1)


def _up_to(method: Any, steps: Array) -> Coefficients | None:
    """A schedule that never repeats, as a period that is longer than all these steps."""
    method = as_method(method)
    if method.repeats_after is not None or checks.is_traced(steps):
        return None
    count = checks.whole_number("steps", np.max(steps, initial=0), 0, _LONGEST_WALK) + 1
    return first_steps(method, count)


def forecast_steps(method: Method, eigenvalues: Any, tol: Any, start: Any = None) -> Array:
    """The first step at which the error is at most `tol` times what it was at the start.

    Args:
        method: one with a `Recurrence`, constant or periodic.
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
    return _forecast(one_period(method) or recurrence_of(method), *modes, tol, worst)


@tracing.jit
def _forecast(law: Law, eigenvalues: Array, start: Array, tol: Array, worst: bool) -> Array:
    modes, measure = _modes(law, eigenvalues), trees.max_abs if worst else trees.norm

    def reached(errors: Array) -> Array:
        return measure(jnp.where(start == 0, 0, errors)) <= tol * measure(start)

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = low + (high - low) // 2
        good = reached(start * modes.after(middle))
        return jnp.where(good, low, middle), jnp.where(good, middle, high)

    bracket = (jnp.int32(0), jnp.int32(_LONGEST_FORECAST))
    crossing = lax.fori_loop(0, 31, halve, bracket)[1]

    # Bisection finds some crossing, but the error may dip below the tolerance sooner.
    def searching(carry: Any) -> Array:
        steps, error = carry[0], modes.error(carry[1], carry[0])
        size = jnp.max if worst else jnp.sum
        # One plain sum shows that most steps are neither near the tolerance nor growing.
        is_far = (size((unit_start * error) ** 2) > 1.01 * tol**2) & ~growth.any()
        goes_on = lax.cond(is_far, lambda _: jnp.asarray(True), undecided, error)
        return (steps < jnp.minimum(crossing, longest)) & goes_on

    def undecided(error: Array) -> Array:
        growing = measure(jnp.where(growth, start * error, 0)) > 1e6 * measure(start)
        return ~reached(start * error) & ~growing

    def walk(carry: Any) -> Any:
        return carry[0] + 1, modes.following(carry[1], carry[0])

    growth, unit_start = (start != 0) & (modes.factors > 1), start / measure(start)
    longest = jnp.where(modes.is_geometric & ~growth.any(), 0, _LONGEST_WALK)
    steps, state = lax.while_loop(searching, walk, (jnp.int32(1), modes.first))
    error = modes.error(state, steps)
    steps = jnp.where(reached(start), 0, jnp.where(reached(start * error), steps, crossing))
    return jnp.where(steps == _LONGEST_FORECAST, jnp.inf, steps.astype(float))
