"""Step sizes and momenta that are fixed in advance, and those among them that repeat."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd import checks
from jaxgd.methods.step_rules import Choice, Path, Schedule, StepRule, StepSize, is_constant
from jaxgd.trees import Params, Scalar

LONGEST_PERIOD = 2**16


class Periodic(StepRule):
    """See `periodic`. Its state is its place in the period."""

    values: Any
    period: int = eqx.field(static=True)

    adaptive: ClassVar[bool] = False

    def __call__(self, step: Any) -> Array:
        """The value at a step, so that this serves as an optax schedule."""
        return jnp.asarray(self.values)[step % self.period]

    def init(self, x: Params) -> Array:
        return jnp.int32(0)

    def choose(self, path: Path | None, state: Array) -> Choice:
        value = lax.dynamic_index_in_dim(
            jnp.asarray(self.values), state, keepdims=False, allow_negative_indices=False
        )
        return Choice(value, jnp.where(state == self.period - 1, 0, state + 1))


def periodic(values: Iterable[Scalar]) -> Periodic | Scalar:
    """A `step_size` or a `momentum` that goes through these values again and again.

    Theory covers it as it does a constant, and its rate is measured over whole periods.

    >>> import jaxgd
    >>> method = jaxgd.gd(jaxgd.periodic([1, 3]))
    >>> print(f"{jaxgd.predict_rate(method, jaxgd.conditioned_quadratic(10)):.4f}")
    0.7937
    """
    row: Any = values
    if isinstance(values, str) or not isinstance(values, Iterable) or not getattr(row, "ndim", 1):
        raise TypeError(f"values must be a list or a vector of numbers, not {values!r}")
    if not (isinstance(row, Array | np.ndarray) and jnp.issubdtype(row.dtype, jnp.floating)):
        row = [checks.scalar("each of values", value) for value in row]
    row = jnp.asarray(row) if checks.is_traced(row) else np.array(row, float)
    if row.ndim != 1 or not 1 <= len(row) <= LONGEST_PERIOD:
        raise ValueError(
            f"values must be from 1 to {LONGEST_PERIOD:,} numbers, but its shape is {row.shape}"
        )
    checks.finite("values", row)
    return Periodic(row, len(row)) if len(row) > 1 else checks.scalar("values", row[0])


def silver(mu: Scalar, L: Scalar, period: int) -> Periodic | Scalar:
    """The silver step sizes of Altschuler and Parrilo, for gradient descent.

    On any L-smooth, μ-strongly convex function, a long enough period takes about κ^0.786 steps a
    digit, where the best constant step takes κ and momentum √κ. `period` is a power of two.

    >>> import jaxgd
    >>> print(jaxgd.silver(0.25, 1, 2).values.round(4))
    [1.3333 2.    ]
    """
    (mu, L), period = checks.curvature_range(mu, L), checks.size("period", period)
    if period & (period - 1) or period > LONGEST_PERIOD:
        raise ValueError(f"period must be a power of two up to {LONGEST_PERIOD:,}, not {period}")
    steps = _traced_silver_steps if checks.is_traced(mu, L) else _silver_steps
    return periodic(steps(mu, L, period))


def _silver_steps(mu: Any, L: Any, period: int) -> Any:
    xp, z = jnp if checks.is_traced(mu, L) else np, mu / L

    def size(t: Any) -> Any:
        return xp.stack([(1 / L + t / mu) / (1 + t)])

    steps = size(z)
    while len(steps) < period:
        s = (1 - z) + (1 + (1 - z) ** 2) ** 0.5
        steps, z = xp.concatenate([steps[:-1], size(z / s), steps[:-1], size(z * s)]), z * s
    return steps


_traced_silver_steps = jax.jit(_silver_steps, static_argnums=2)


def as_momentum(momentum: Any) -> StepSize:
    """A number stays a bare leaf; a function of the step becomes a rule."""
    if isinstance(momentum, Periodic | Schedule):
        return momentum
    if isinstance(momentum, StepRule | type):
        raise TypeError(f"momentum must be a number or a schedule, not {momentum!r}")
    return Schedule(momentum) if callable(momentum) else checks.scalar("momentum", momentum)


def _are_scheduled(settings: tuple[StepSize, ...]) -> bool:
    """Whether the settings change, and do so in a way that is known in advance."""
    rules = [setting for setting in settings if not is_constant(setting)]
    return bool(rules) and all(isinstance(rule, Periodic | Schedule) for rule in rules)


def common_period(*settings: StepSize) -> int | None:
    """`Method.repeats_after`, for a method with these settings."""
    if not _are_scheduled(settings):
        return 1
    if any(isinstance(setting, Schedule) for setting in settings):
        return None
    period = math.lcm(*(s.period for s in settings if isinstance(s, Periodic)))
    return period if period <= LONGEST_PERIOD else None


def first_values(count: int, *settings: StepSize) -> list[Any] | None:
    """Each setting at the first `count` steps, along a last axis; None without a schedule."""

    def values(setting: Any) -> Any:
        if isinstance(setting, Schedule):
            return jax.vmap(setting.at)(jnp.arange(count, dtype=jnp.int32)).astype(float)
        if isinstance(setting, Periodic):
            row, period = setting.values, setting.period
            return row if period == count else row[..., np.arange(count) % period]
        xp = jnp if checks.is_traced(setting) else np
        return xp.broadcast_to(xp.asarray(setting)[..., None], (*np.shape(setting), count))

    return list(map(values, settings)) if _are_scheduled(settings) else None
