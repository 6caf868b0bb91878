"""What `step_size` may be: a number or an optax schedule."""

from typing import Any, TypeAlias

import equinox as eqx
import jax.numpy as jnp
import optax

from jaxgd import checks
from jaxgd.trees import Scalar


class Schedule(eqx.Module):
    """An optax schedule, kept out of the leaves so that its method can cross `jax.jit`."""

    at: optax.Schedule = eqx.field(static=True)


StepSize: TypeAlias = Scalar | Schedule


def as_step_size(step_size: Any) -> StepSize:
    if isinstance(step_size, Schedule):
        return step_size
    return Schedule(step_size) if callable(step_size) else checks.scalar("step_size", step_size)


def is_constant(step_size: StepSize) -> bool:
    return not isinstance(step_size, Schedule)


def init(step_size: StepSize) -> Any:
    """A schedule counts steps; a constant needs no state."""
    return () if is_constant(step_size) else jnp.int32(0)


def choose(step_size: StepSize, state: Any) -> tuple[Any, Any]:
    """This step's size and the next state."""
    if isinstance(step_size, Schedule):
        return step_size.at(state), optax.safe_increment(state)
    return step_size, state
