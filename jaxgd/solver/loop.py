"""The one loop behind `solve` and `sweep`.

    coast   whole blocks with no masks, each kept only if the screen saw nothing in it
    creep   up to a block of single steps, each run halting where the screen sees something
    review  the exact verdict at that point; after a false alarm the run goes round again

A block that coasting throws away is thus replayed, and every status is exact to the step.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxgd import trees
from jaxgd.solver.job import Cursor, Job
from jaxgd.solver.lanes import Lanes
from jaxgd.solver.rate import clear_step
from jaxgd.solver.run import BLOCK, RUNNING, UNJUDGED, Mark, Run
from jaxgd.solver.verdict import in_band, needs_review, review
from jaxgd.trees import Params

_STALL_EPSILONS = 2


def advance(lanes: Lanes, run: Run, limit: Array) -> Run:
    """Take every run on to step `limit`, or to its end if that comes first."""

    def unfinished(run: Run) -> Array:
        return jnp.any((run.status == UNJUDGED) | _may_step(run, limit))

    def go_round(run: Run) -> Run:
        cursor = run.at.cursor
        plain = cursor.evaluation is None and cursor.failed is None and not lanes.options.until
        if lanes.pace.coast and plain:
            run = _coast(lanes, run, limit)
        return lanes.each(review, _creep(lanes, run, limit))

    return lax.while_loop(unfinished, go_round, run)


def _may_step(run: Run, limit: Array) -> Array:
    return (run.status == RUNNING) & (run.at.steps < limit)


def _travel(job: Job, start: Mark, end: Mark) -> tuple[Array, Array]:
    """Whether x moved beyond rounding from `start` to `end`, and whether by steps of clear size."""
    distance = jnp.sqrt(job.squared_norm(optax.tree.sub(end.cursor.x, start.cursor.x)))
    x_norm, eps = jnp.sqrt(job.squared_norm(end.cursor.x)), trees.epsilon(end.cursor.x)
    steps = (end.steps - start.steps).astype(distance.dtype)
    moved = distance > 2 * _STALL_EPSILONS * eps * x_norm
    return moved, distance > steps * clear_step(eps, x_norm)


def _coast(lanes: Lanes, run: Run, limit: Array) -> Run:
    def has_room(steps: Array) -> Array:
        return steps <= limit - BLOCK

    def settle(job: Job, carry: Any, run: Run, cursor: Cursor, least: Array, most: Array) -> Any:
        going, at, clear = carry
        end = Mark(cursor, at.steps + BLOCK)
        moved, is_clear = _travel(job, at, end)
        kept = going & in_band(run, least, most) & (moved | job.options.fixed_length)
        clear = trees.where(kept & is_clear, at, clear)
        return kept & has_room(end.steps), trees.where(kept, end, at), clear

    def block(carry: Any) -> Any:
        watch = _watch_ends if lanes.pace.ends_only else _watch_every_step
        return lanes.each(settle, carry, run, *watch(lanes, carry[1].cursor))

    squared = run.latest.grad_norm**2
    going = (run.status == RUNNING) & has_room(run.at.steps) & in_band(run, squared, squared)
    _, at, clear = lax.while_loop(lambda c: jnp.any(c[0]), block, (going, run.at, run.clear))
    still = jnp.where(at.steps > run.at.steps, 0, run.still)
    return run._replace(at=at, clear=clear, still=still)


def _squared_gradient(job: Job, cursor: Cursor) -> Array:
    return job.squared_norm(job.look(cursor).grad)


def _move(job: Job, cursor: Cursor) -> Cursor:
    return job.move(cursor)[0]


def _watch_every_step(lanes: Lanes, cursor: Cursor) -> tuple[Cursor, Array, Array]:
    """Run a block; return its end and the least and greatest ‖g‖² in it."""

    def step(carry: Any, _: None) -> Any:
        cursor, least, most = carry
        squared = lanes.each(_squared_gradient, cursor)
        ends = jnp.minimum(least, squared), jnp.maximum(most, squared)
        return (lanes.each(_move, cursor), *ends), None

    zero = jnp.zeros_like(lanes.each(_squared_gradient, cursor))
    start = (cursor, zero + jnp.inf, zero)
    (cursor, least, most), _ = lax.scan(step, start, length=BLOCK, unroll=lanes.pace.unroll)
    last = lanes.each(_squared_gradient, cursor)
    return cursor, jnp.minimum(least, last), jnp.maximum(most, last)


def _watch_ends(lanes: Lanes, cursor: Cursor) -> tuple[Cursor, Array, Array]:
    """The same for a log-convex ‖g‖², which peaks at an end and stays above its last tangent."""
    step = lambda cursor, _: (lanes.each(_move, cursor), None)  # noqa: E731
    cursor, _ = lax.scan(step, cursor, length=BLOCK - 1, unroll=lanes.pace.unroll)
    end = lanes.each(_move, cursor)
    before, last = (lanes.each(_squared_gradient, point) for point in (cursor, end))
    return end, last * jnp.minimum(1, before / last) ** BLOCK, last


class _Leg(NamedTuple):
    at: Mark
    moved: Array
    going: Array


def _creep(lanes: Lanes, run: Run, limit: Array) -> Run:
    def drop_anchor(_: Job, run: Run) -> Run:
        return run._replace(anchor=trees.where(run.still == 0, run.at.cursor.x, run.anchor))

    def step(job: Job, leg: _Leg, run: Run) -> _Leg:
        at = Mark(_move(job, leg.at.cursor), leg.at.steps + 1)
        moved = leg.moved | _has_left(job, run.anchor, at.cursor.x)
        room = (at.steps < limit) & (at.steps < run.at.steps + BLOCK)
        ahead = _Leg(at, moved, room & ~needs_review(job, run, at))
        return trees.where(leg.going, ahead, leg) if job.pace.masked else ahead

    def settle(job: Job, leg: _Leg, run: Run) -> Run:
        still = jnp.where(leg.moved, 0, run.still + leg.at.steps - run.at.steps)
        clear = trees.where(_travel(job, run.at, leg.at)[1], run.at, run.clear)
        return run._replace(at=leg.at, still=still, clear=clear)

    run = lanes.each(drop_anchor, run)
    going = _may_step(run, limit)
    first = _Leg(run.at, jnp.zeros_like(going), going)
    leg = lax.while_loop(
        lambda leg: jnp.any(leg.going), lambda leg: lanes.each(step, leg, run), first
    )
    return lanes.each(settle, leg, run)


def _has_left(job: Job, anchor: Params, x: Params) -> Array:
    """Entry by entry, so that a large coordinate cannot hide the progress of a small one."""

    def excess(old: Array, new: Array) -> Array:
        rounding = _STALL_EPSILONS * trees.epsilon(old) * jnp.abs(old)
        return jnp.maximum(jnp.abs(new - old) - rounding, 0)

    if job.options.fixed_length:
        return jnp.asarray(True)
    return sum(map(job.total, trees.real_vectors(jax.tree.map(excess, anchor, x)))) > 0
