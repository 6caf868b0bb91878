"""Whole blocks of steps with no masks, each kept only if the screen saw nothing in it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxgd import trees
from jaxgd.solver.job import Cursor, Job, move
from jaxgd.solver.lanes import Lanes
from jaxgd.solver.pace import Blocks
from jaxgd.solver.rate import least_clear
from jaxgd.solver.run import RUNNING, Mark, Run
from jaxgd.solver.strides import repeat, while_going
from jaxgd.solver.verdict import headroom
from jaxgd.trees import T

STALL_EPSILONS = 2


def travel(job: Job, start: Mark, end: Mark) -> tuple[Array, Array]:
    """Whether x moved beyond rounding from `start` to `end`, and whether by steps of clear size."""
    distance = job.length(optax.tree.sub(end.cursor.x, start.cursor.x))
    size, eps = job.length(end.cursor.x), trees.epsilon(end.cursor.x)
    steps = (end.steps - start.steps).astype(distance.dtype)
    moved = distance > 2 * STALL_EPSILONS * eps * size
    return moved, distance > steps * least_clear(end.cursor.x, size)


def coast(lanes: Lanes, run: Run, limit: Array) -> Run:
    """Take every run to within one short block of whatever may stop it."""
    calm = (run.status == RUNNING) & (headroom(run, run.latest.grad_norm) > 0)

    def in_blocks(gear: Blocks, marks: tuple[Mark, Mark], length: Any) -> tuple[Any, None]:
        def block(carry: tuple[Array, Mark, Mark]) -> tuple[Array, Mark, Mark]:
            going, at, clear = carry
            cursor, least_room = _WATCHES[gear.watch](lanes, run, at.cursor, length, gear.unroll)
            end = Mark(cursor, at.steps + length)
            moved, is_clear = lanes.each(travel, at, end)
            kept = going & (least_room > 0) & (moved | lanes.options.fixed_length)
            going = kept & (end.steps <= limit - length)
            return going, lanes.where(kept, end, at), lanes.where(kept & is_clear, at, clear)

        going = calm & (marks[0].steps <= limit - length)
        return while_going(block, (going, *marks), gear.stride)[1:], None

    marks = run.at, run.clear
    for gear in lanes.pace.blocks:
        if len(gear.lengths) == 1:
            marks, _ = in_blocks(gear, marks, gear.lengths[0])
        else:
            marks, _ = lax.scan(partial(in_blocks, gear), marks, jnp.array(gear.lengths, jnp.int32))
    at, clear = marks
    return run._replace(at=at, clear=clear, still=jnp.where(at.steps > run.at.steps, 0, run.still))


def _gradient_length(job: Job, cursor: Cursor) -> Array:
    return job.length(job.residual(cursor))


def _watched(
    lanes: Lanes, look: Callable[[Cursor, T], T], seen: T, cursor: Cursor, length: Any, unroll: int
) -> tuple[Cursor, T]:
    """Run a block, with a look at every point after its start."""

    def step(carry: tuple[Cursor, T]) -> tuple[Cursor, T]:
        return lanes.each(move, carry[0]), look(*carry)

    end = repeat(step, (lanes.each(move, cursor), seen), length - 1, unroll)
    return end[0], look(*end)


def _watch_steps(lanes: Lanes, run: Run, cursor: Cursor, *shape: Any) -> tuple[Cursor, Array]:
    """Run a block; return its end and the least `headroom` after its start."""

    def look(cursor: Cursor, least: Array) -> Array:
        return jnp.minimum(least, headroom(run, lanes.each(_gradient_length, cursor)))

    return _watched(lanes, look, jnp.full_like(run.low, jnp.inf), cursor, *shape)


def _watch_entries(lanes: Lanes, run: Run, cursor: Cursor, *shape: Any) -> tuple[Cursor, Array]:
    """The same from each entry's extremes: looser, but with no sum to break up fused steps."""

    def look(cursor: Cursor, seen: tuple[Array, Array]) -> tuple[Array, Array]:
        size = abs(lanes.each(Job.residual, cursor))
        return jnp.minimum(seen[0], size), jnp.maximum(seen[1], size)

    unseen = jnp.full_like(cursor.x, jnp.inf), jnp.zeros_like(cursor.x)
    end, extremes = _watched(lanes, look, unseen, cursor, *shape)
    return end, jnp.minimum(*(headroom(run, lanes.each(Job.length, e)) for e in extremes))


def _watch_ends(
    lanes: Lanes, run: Run, cursor: Cursor, length: Any, unroll: int
) -> tuple[Cursor, Array]:
    """The same for a log-convex ‖g‖, which peaks at an end and stays above its last tangent."""
    cursor = repeat(partial(lanes.each, move), cursor, length - 1, unroll)
    end = lanes.each(move, cursor)
    before, last = (lanes.each(_gradient_length, point) for point in (cursor, end))
    fall = jnp.fmin(0, 1 - last / before)  # a gradient of exactly zero gives 0/0
    lowest = last * jnp.exp(jnp.asarray(length, last.dtype) * fall)
    return end, jnp.minimum(headroom(run, lowest), headroom(run, last))


_WATCHES: dict[str, Callable[..., tuple[Cursor, Array]]] = {
    "ends": _watch_ends,
    "entries": _watch_entries,
    "steps": _watch_steps,
}
