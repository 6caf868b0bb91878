"""The one loop behind `solve` and `sweep`.

    coast   whole blocks with no masks, each kept only if the screen saw nothing in it
    creep   up to a block of single steps, each run halting where the screen sees something
    review  the exact verdict at that point; after a false alarm the run goes round again

A block that coasting throws away is thus replayed, and every status is exact to the step.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd import trees
from jaxgd.solver.coast import STALL_EPSILONS, coast, travel
from jaxgd.solver.job import Job, move
from jaxgd.solver.lanes import Lanes
from jaxgd.solver.run import BLOCK, RUNNING, UNJUDGED, Mark, Run
from jaxgd.solver.strides import while_going
from jaxgd.solver.training import is_training, train_and_review
from jaxgd.solver.verdict import needs_review, review
from jaxgd.trees import Params


def advance(lanes: Lanes, run: Run, limit: Array) -> Run:
    """Take every run on to step `limit`, or to its end if that comes first."""

    def go_round(run: Run) -> Run:
        if is_training(run):
            return train_and_review(lanes, run, limit)
        cursor = run.at.cursor
        plain = cursor.grad is None and cursor.failed is None and not lanes.options.until
        if lanes.pace.blocks and plain:
            run = coast(lanes, run, limit)
        return lanes.each(review, _creep(lanes, run, limit))

    return lax.while_loop(partial(has_work, limit=limit), go_round, run)


def has_work(run: Run, limit: Array) -> Array:
    return jnp.any((run.status == UNJUDGED) | _may_step(run, limit))


def _may_step(run: Run, limit: Array) -> Array:
    return (run.status == RUNNING) & (run.at.steps < limit)


class _Leg(NamedTuple):
    going: Array
    at: Mark
    moved: Array


def _creep(lanes: Lanes, run: Run, limit: Array) -> Run:
    anchor = lanes.where(run.still == 0, run.at.cursor.x, run.anchor)
    end = jnp.minimum(limit, run.at.steps + BLOCK)

    def step(leg: _Leg) -> _Leg:
        at = Mark(lanes.each(move, leg.at.cursor), leg.at.steps + 1)
        at = lanes.step_where(leg.going, at, leg.at)
        moved = leg.moved | lanes.each(_has_left, anchor, at.cursor.x)
        return _Leg(leg.going & (at.steps < end) & ~lanes.each(needs_review, run, at), at, moved)

    going = _may_step(run, limit)
    leg = while_going(step, _Leg(going, run.at, jnp.zeros_like(going)), lanes.pace.stride)
    still = jnp.where(leg.moved, 0, run.still + leg.at.steps - run.at.steps)
    clear = lanes.where(lanes.each(travel, run.at, leg.at)[1], run.at, run.clear)
    return run._replace(at=leg.at, anchor=anchor, still=still, clear=clear)


def _has_left(job: Job, anchor: Params, x: Params) -> Array:
    """Entry by entry, so that a large coordinate cannot hide the progress of a small one."""

    def excess(old: Array, new: Array) -> Array:
        rounding = STALL_EPSILONS * trees.epsilon(old) * jnp.abs(old)
        return jnp.maximum(jnp.abs(new - old) - rounding, 0)

    if job.options.fixed_length:
        return jnp.asarray(True)
    excesses = trees.real_vectors(jax.tree.map(excess, anchor, x))
    return jnp.asarray(sum(map(job.total, excesses))) > 0
