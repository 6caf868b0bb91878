"""Notices the rounding floor, where steps are noise that may stay far above an ulp of x."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

_LEAST_WAIT = 30


class Patience(NamedTuple):
    lows: Array  # the least value and the least gradient norm so far
    steps: Array
    record: Array  # the step that last lowered either

    @classmethod
    def start(cls, dtype: Any) -> "Patience":
        return cls(jnp.full(2, jnp.inf, dtype), jnp.int32(0), jnp.int32(0))

    def after(self, value: Array | None, grad_norm: Array) -> "Patience":
        now = jnp.stack(
            [jnp.asarray(jnp.inf if value is None else value, grad_norm.dtype), grad_norm]
        )
        record = jnp.where(
            (now[0] < self.lows[0]) | (now[1] < self.lows[1]), self.steps, self.record
        )
        return Patience(jnp.minimum(now, self.lows), self.steps + 1, record)

    @property
    def has_ended(self) -> Array:
        """A slow run sets records seldom, so the patience grows with the run."""
        return self.steps - self.record > _LEAST_WAIT + self.record // 2
