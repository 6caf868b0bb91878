"""The one loop behind `solve` and `sweep`.

    coast   whole blocks with no masks, each kept only if the screen saw nothing in it
    creep   up to a block of single steps, each run halting where the screen sees something
    review  the exact verdict at that point; after a false alarm the run goes round again

A block that coasting throws away is thus replayed, and every status is exact to the step.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxgd import trees
from jaxgd.solver.job import Cursor, Job
from jaxgd.solver.lanes import Lanes
from jaxgd.solver.rate import least_clear
from jaxgd.solver.run import BLOCK, RUNNING, UNJUDGED, Mark, Run
from jaxgd.solver.verdict import headroom, needs_review, review
from jaxgd.trees import Params, T

_STALL_EPSILONS = 2


def advance(lanes: Lanes, run: Run, limit: Array) -> Run:
    """Take every run on to step `limit`, or to its end if that comes first."""

    def unfinished(run: Run) -> Array:
        return jnp.any((run.status == UNJUDGED) | _may_step(run, limit))

    def go_round(run: Run) -> Run:
        cursor = run.at.cursor
        plain = cursor.grad is None and cursor.failed is None and not lanes.options.until
        if lanes.pace.blocks and plain:
            run = _coast(lanes, run, limit)
        return lanes.each(review, _creep(lanes, run, limit))

    return lax.while_loop(unfinished, go_round, run)


def _may_step(run: Run, limit: Array) -> Array:
    return (run.status == RUNNING) & (run.at.steps < limit)


def _travel(job: Job, start: Mark, end: Mark) -> tuple[Array, Array]:
    """Whether x moved beyond rounding from `start` to `end`, and whether by steps of clear size."""
    distance = job.length(optax.tree.sub(end.cursor.x, start.cursor.x))
    size, eps = job.length(end.cursor.x), trees.epsilon(end.cursor.x)
    steps = (end.steps - start.steps).astype(distance.dtype)
    moved = distance > 2 * _STALL_EPSILONS * eps * size
    return moved, distance > steps * least_clear(end.cursor.x, size)


def _coast(lanes: Lanes, run: Run, limit: Array) -> Run:
    watch = _watch_ends if lanes.pace.ends_only else _watch_every_step
    calm = (run.status == RUNNING) & (headroom(run, run.latest.grad_norm) > 0)

    def in_blocks_of(marks: tuple[Mark, Mark], length: Any) -> tuple[tuple[Mark, Mark], None]:
        def block(carry: tuple[Array, Mark, Mark]) -> tuple[Array, Mark, Mark]:
            going, at, clear = carry
            cursor, least_room = watch(lanes, run, at.cursor, length)
            end = Mark(cursor, at.steps + length)
            moved, is_clear = lanes.each(_travel, at, end)
            kept = going & (least_room > 0) & (moved | lanes.options.fixed_length)
            going = kept & (end.steps <= limit - length)
            return going, lanes.where(kept, end, at), lanes.where(kept & is_clear, at, clear)

        going = calm & (marks[0].steps <= limit - length)
        return lax.while_loop(lambda carry: jnp.any(carry[0]), block, (going, *marks))[1:], None

    lengths, marks = lanes.pace.blocks, (run.at, run.clear)
    if len(lengths) == 1:  # an accelerator needs to know the length as it compiles
        (at, clear), _ = in_blocks_of(marks, lengths[0])
    else:
        (at, clear), _ = lax.scan(in_blocks_of, marks, jnp.array(lengths, jnp.int32))
    return run._replace(at=at, clear=clear, still=jnp.where(at.steps > run.at.steps, 0, run.still))


def _gradient_length(job: Job, cursor: Cursor) -> Array:
    return job.length(job.residual(cursor))


def _move(job: Job, cursor: Cursor) -> Cursor:
    return job.move(cursor)[0]


def _repeat(step: Callable[[T], T], carry: T, times: Any, unroll: int) -> T:
    def unrolled(_: Array, carry: T) -> T:
        return lax.scan(lambda carry, _: (step(carry), None), carry, length=unroll, unroll=True)[0]

    return lax.fori_loop(0, times // unroll, unrolled, carry)


def _watch_every_step(lanes: Lanes, run: Run, cursor: Cursor, length: Any) -> tuple[Cursor, Array]:
    """Run a block; return its end and the least `headroom` after its start."""

    def look(cursor: Cursor, least: Array) -> Array:
        return jnp.minimum(least, headroom(run, lanes.each(_gradient_length, cursor)))

    def step(carry: tuple[Cursor, Array]) -> tuple[Cursor, Array]:
        return lanes.each(_move, carry[0]), look(*carry)

    start = lanes.each(_move, cursor), jnp.full_like(run.low, jnp.inf)
    end = _repeat(step, start, length - 1, lanes.pace.unroll)
    return end[0], look(*end)


def _watch_ends(lanes: Lanes, run: Run, cursor: Cursor, length: Any) -> tuple[Cursor, Array]:
    """The same for a log-convex ‖g‖, which peaks at an end and stays above its last tangent."""
    cursor = _repeat(partial(lanes.each, _move), cursor, length - 1, lanes.pace.unroll)
    end = lanes.each(_move, cursor)
    before, last = (lanes.each(_gradient_length, point) for point in (cursor, end))
    lowest = last * jnp.exp(jnp.asarray(length, last.dtype) * jnp.minimum(0, 1 - last / before))
    return end, jnp.minimum(headroom(run, lowest), headroom(run, last))


class _Leg(NamedTuple):
    at: Mark
    moved: Array
    going: Array


def _creep(lanes: Lanes, run: Run, limit: Array) -> Run:
    anchor = lanes.where(run.still == 0, run.at.cursor.x, run.anchor)
    end = jnp.minimum(limit, run.at.steps + BLOCK)

    def step(leg: _Leg) -> _Leg:
        at = Mark(lanes.each(_move, leg.at.cursor), leg.at.steps + 1)
        at = lanes.step_where(leg.going, at, leg.at)
        moved = leg.moved | lanes.each(_has_left, anchor, at.cursor.x)
        return _Leg(at, moved, leg.going & (at.steps < end) & ~lanes.each(needs_review, run, at))

    going = _may_step(run, limit)
    leg = lax.while_loop(
        lambda leg: jnp.any(leg.going), step, _Leg(run.at, jnp.zeros_like(going), going)
    )
    still = jnp.where(leg.moved, 0, run.still + leg.at.steps - run.at.steps)
    clear = lanes.where(lanes.each(_travel, run.at, leg.at)[1], run.at, run.clear)
    return run._replace(at=leg.at, anchor=anchor, still=still, clear=clear)


def _has_left(job: Job, anchor: Params, x: Params) -> Array:
    """Entry by entry, so that a large coordinate cannot hide the progress of a small one."""

    def excess(old: Array, new: Array) -> Array:
        rounding = _STALL_EPSILONS * trees.epsilon(old) * jnp.abs(old)
        return jnp.maximum(jnp.abs(new - old) - rounding, 0)

    if job.options.fixed_length:
        return jnp.asarray(True)
    excesses = trees.real_vectors(jax.tree.map(excess, anchor, x))
    return jnp.asarray(sum(map(job.total, excesses))) > 0
