"""A finished run's rate, measured on a few more steps that leave its result untouched."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxgd import trees
from jaxgd.solver.job import Job
from jaxgd.solver.lanes import Lanes
from jaxgd.solver.run import BLOCK, Mark, Run
from jaxgd.status import Status
from jaxgd.theory.measurement import WINDOW, fit_rate

_VISIBLE_EPSILONS = 32


def clear_step(eps: float, x_norm: Array) -> Array:
    """The length of a step that keeps enough digits beside x to give a good rate."""
    return min(eps**-0.5, 1e7) * eps * x_norm


class Measurement(NamedTuple):
    rate: Array
    step: Array  # where the window began
    size: Array  # of its first step
    wanted: Array  # whether another attempt is due


class _Walk(NamedTuple):
    at: Mark
    window: tuple[Array, ...]
    sizes: tuple[Array, ...]
    first: Array
    going: Array


def measure(lanes: Lanes, run: Run) -> Measurement:
    """Measure at the stop or, if the steps there are lost in rounding, where they last were not."""

    def attempt(carry: tuple[Array, Measurement]) -> tuple[Array, Measurement]:
        again, best = carry
        walk = lanes.each(lambda job, *args: _set_out(job, *args, again), run, best)
        walk = lax.while_loop(lambda w: jnp.any(w.going), lambda w: lanes.each(_step, w, run), walk)
        return again + 1, lanes.each(lambda job, *args: _judge(job, *args, again), walk, run, best)

    unknown = jnp.full_like(run.latest.grad_norm, jnp.nan)
    first = Measurement(unknown, run.at.steps, unknown, run.status != Status.NON_FINITE.value)
    return lax.while_loop(lambda c: jnp.any(c[1].wanted), attempt, (jnp.int32(0), first))[1]


def _flat(tree: trees.Params) -> Array:
    return jnp.concatenate(trees.real_vectors(tree))


def _set_out(_: Job, run: Run, best: Measurement, again: Array) -> _Walk:
    at = trees.where(again > 0, run.clear, run.at)
    blank, zero = jnp.zeros_like(_flat(at.cursor.x)), jnp.zeros_like(best.size)
    return _Walk(at, (blank,) * WINDOW, (zero,) * WINDOW, at.steps, best.wanted)


def _step(job: Job, walk: _Walk, run: Run) -> _Walk:
    """Slide the window on while the step that would come first in it is still clear."""
    cursor, change = job.move(walk.at.cursor)
    steps = walk.at.steps + 1
    window = (*walk.window[1:], _flat(change))
    sizes = (*walk.sizes[1:], jnp.sqrt(job.squared_norm(change)))
    clear = sizes[1] > clear_step(trees.epsilon(change), jnp.sqrt(job.squared_norm(cursor.x)))
    room = steps - WINDOW < jnp.minimum(run.at.steps, walk.first + 2 * BLOCK)
    going = (steps < walk.first + WINDOW) | (clear & room)
    ahead = _Walk(Mark(cursor, steps), window, sizes, walk.first, going)
    return trees.where(walk.going, ahead, walk) if job.pace.masked else ahead


def _judge(_: Job, walk: _Walk, run: Run, best: Measurement, again: Array) -> Measurement:
    eps, size = trees.epsilon(run.at.cursor.x), trees.norm(walk.window[0])
    x_norm = trees.norm(trees.where(again > 0, run.clear.cursor.x, run.at.cursor.x))
    rate = fit_rate(jnp.stack(walk.window), eps * x_norm)
    begin = walk.at.steps - WINDOW
    visible = size > _VISIBLE_EPSILONS * eps * x_norm

    # A slow run takes small steps all along; if their ratios agree, they are good enough.
    ratios = jnp.stack(walk.sizes[1:]) / jnp.stack(walk.sizes[:-1])
    steady = (abs(1 - rate) < 0.01) & (trees.max_abs(ratios - rate) < 0.05 * abs(1 - rate))
    good_at_stop = (size > clear_step(eps, x_norm)) | (visible & steady)
    # An earlier rate says nothing of a run that went on moving long after it should have stopped.
    decay = rate ** (run.at.steps - begin).astype(rate.dtype)
    outlived = (best.size > 4 * _VISIBLE_EPSILONS * eps * x_norm) & (best.size > 1e3 * size * decay)
    good = jnp.where(again > 0, visible & ~outlived, good_at_stop)
    found = Measurement(jnp.where(good, rate, jnp.nan), begin, size, ~good & (again == 0))
    return trees.where(best.wanted, found, best)
