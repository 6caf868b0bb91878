"""A finished run's rate, measured on a few more steps that leave its result untouched."""

import itertools
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxgd import trees
from jaxgd.solver.job import Cursor, Job, move
from jaxgd.solver.lanes import Lanes
from jaxgd.solver.run import Mark, Run
from jaxgd.solver.strides import repeat, while_going
from jaxgd.status import Status
from jaxgd.theory.measurement import WINDOW, fit_rate
from jaxgd.trees import Params

_VISIBLE_EPSILONS = 32
_STRIDES = np.array([25, 5, 1], np.int32)


def least_clear(x: Params, x_norm: Array) -> Array:
    """The least length of a step from x that keeps enough digits, squared too, for a good rate."""
    eps, limits = trees.epsilon(x), jnp.finfo(x_norm.dtype)
    return min(eps**0.5, 1e7 * eps) * x_norm + float(limits.tiny**0.5 / limits.eps)


class Measurement(NamedTuple):
    rate: Array
    step: Array  # where the window began
    wanted: Array  # whether another attempt is due


def measure(lanes: Lanes, run: Run) -> Measurement:
    """Measure at the stop or, if the steps there are lost in rounding, where they last were not."""

    def take_step(job: Job, cursor: Cursor) -> tuple[Cursor, Array]:
        cursor, change = job.move(cursor)
        return cursor, trees.flat(change)

    def attempt(carry: tuple[Array, Measurement]) -> tuple[Array, Measurement]:
        again, best = carry
        at = _last_clear(lanes, run, best.wanted & again)
        window = lax.scan(lambda here, _: lanes.each(take_step, here), at.cursor, length=WINDOW)[1]
        window = lanes.per_run(window)
        found = lanes.each(partial(_judge, again=again), window, at, run)
        return jnp.asarray(True), lanes.where(best.wanted, found, best)

    unknown = jnp.full_like(run.latest.grad_norm, jnp.nan)
    first = Measurement(unknown, run.at.steps, run.status != Status.NON_FINITE.value)
    if not lanes.pace.measures_rate:
        return first
    return lax.while_loop(lambda c: jnp.any(c[1].wanted), attempt, (jnp.asarray(False), first))[1]


def _last_clear(lanes: Lanes, run: Run, wanted: Array) -> Mark:
    """Where `wanted`, the last point after `run.clear` to take a clear step; elsewhere the stop."""

    def probe(job: Job, cursor: Cursor) -> tuple[Cursor, Array]:
        ahead, change = job.move(cursor)
        return ahead, job.length(change) > least_clear(change, job.length(cursor.x))

    def walk(start: Mark, stride: Any) -> tuple[Mark, None]:
        def step(carry: tuple[Array, Mark, Mark]) -> tuple[Array, Mark, Mark]:
            going, found, at = carry
            cursor, is_clear = lanes.each(probe, at.cursor)
            cursor = repeat(partial(lanes.each, move), cursor, stride - 1, unroll=4)
            going, ahead = going & is_clear, Mark(cursor, at.steps + stride)
            return going & (ahead.steps <= run.at.steps), lanes.where(going, at, found), ahead

        return while_going(step, (wanted, start, start), 1)[1], None

    start = lanes.where(wanted, run.clear, run.at)
    # Steps that shrink steadily cannot dip between two probes, so close in with long strides.
    steady = any(gear.watch == "ends" for gear in lanes.pace.blocks)
    return (lax.scan(walk, start, _STRIDES) if steady else walk(start, 1))[0]


def _judge(job: Job, steps: Array, at: Mark, run: Run, again: Array) -> Measurement:
    eps, x_norm = trees.epsilon(at.cursor.x), job.length(at.cursor.x)
    fit = fit_rate(steps, job.total)
    rate, lengths = lax.select_n(fit.best(eps * x_norm), *fit.estimates), fit.lengths
    gap, clear = abs(1 - rate), least_clear(at.cursor.x, x_norm)
    visible = lengths[0] > _VISIBLE_EPSILONS * eps * x_norm

    # A slow run takes small steps all along; if their ratios agree, they are good enough.
    drift = sum(abs(after / before - rate) for before, after in itertools.pairwise(lengths))
    steady = (gap < 0.01) & (drift < 0.1 * gap)
    # An earlier rate says nothing of a run that went much further than that rate can take it.
    onward = trees.flat(optax.tree.sub(run.at.cursor.x, at.cursor.x)) - sum(steps)
    reach = 100 * (lengths[-2] + lengths[-1]) / gap**2 + clear
    outlived = (run.at.steps > at.steps + WINDOW) & (rate < 1) & (job.length(onward) > reach)
    good = visible & jnp.where(again, ~outlived, (lengths[0] > clear) | steady)
    return Measurement(jnp.where(good, rate, jnp.nan), at.steps, ~good & ~again)
