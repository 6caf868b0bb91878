"""When a run on minibatches looks at the metrics of `until`, which may cost many steps each.

Far from its thresholds a run looks seldom. As it nears them it looks more often, down to every 2%
to 3% of its steps so far. Looks fall on multiples of powers of two, so a tile's runs share them.
"""

import functools
from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax

from jaxgd import trees
from jaxgd.problems.training import Training
from jaxgd.solver.run import Iterate, Run
from jaxgd.trees import Scalar

_FINEST_SHARE = 32
_MOST_STEPS_BY_COST = 16  # between two looks, for each step that a look costs


class Looks(NamedTuple):
    """The step of the next look, and the metrics at the first, which was at step `since`."""

    next_step: Array
    since: Array
    first: dict[str, Array]


def init(run: Run, at: Iterate) -> Looks | None:
    """None if the run has no thresholds, or is reviewed regularly anyway."""
    if not (run.is_training and run.options.until) or run.options.tol is not None:
        return None
    unread = jnp.full((), jnp.nan, trees.real_dtype(at.x))
    return Looks(at.steps, at.steps, dict.fromkeys(run.options.until, unread))


def finest_spacing(steps: Array) -> Array:
    return _power_of_two(steps // _FINEST_SHARE)


def look(run: Run, at: Iterate, looks: Looks) -> tuple[Looks, Array]:
    """Also tells whether every threshold is met."""
    at, steps, limits = run.scored(at), at.steps, run.options.until
    now = trees.cast_like({name: run.metric(name, at) for name in limits}, looks.first)
    is_first = jnp.isnan(sum(looks.first.values()))
    since, first = trees.where(is_first, (steps, now), (looks.since, looks.first))
    left = functools.reduce(jnp.fmax, (_way_left(first[n], now[n], limits[n]) for n in limits))
    cost = cast(Training, run.problem).evaluation_cost
    longest = jnp.minimum(steps - since, _MOST_STEPS_BY_COST * cost).astype(left.dtype)
    # Progress tends to slow down, so half the steps that it would take so far are a safe wait.
    wait = jnp.fmin(left * (steps - since).astype(left.dtype) / 2, longest).astype(jnp.int32)
    spacing = jnp.maximum(_power_of_two(wait), finest_spacing(steps))
    met = functools.reduce(jnp.logical_and, (now[name] <= limits[name] for name in limits))
    return Looks(steps + spacing - steps % spacing, since, first), met


def _way_left(first: Array, now: Array, limit: Scalar) -> Array:
    """From a metric to its limit, over the way that it has come. Positive ones fall by factors."""
    limit = jnp.asarray(limit, now.dtype)
    left, come = trees.where(
        limit > 0, (jnp.log(now / limit), jnp.log(first / now)), (now - limit, first - now)
    )
    return jnp.where(now <= limit, 0, jnp.where(come > 0, left / come, jnp.inf))


def _power_of_two(count: Array) -> Array:
    """Rounded down, and at least 1."""
    return jnp.int32(2**30) >> (lax.clz(jnp.maximum(count, 1)) - 1)
