"""Unchecked blocks, for diagonal problems, on which the cheap check costs more than a step.

A block is many steps that only watch the gradient norm. They are kept as far as it provably stayed
within the band in which no run can end. That leaves a few checked steps to find the end itself.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxgd import trees
from jaxgd.methods.gradient import gd
from jaxgd.solver import rate
from jaxgd.solver.batch import Batch, repeat
from jaxgd.solver.run import Iterate, Run
from jaxgd.solver.termination import Verdict, termination
from jaxgd.trees import Params

if TYPE_CHECKING:
    from jaxgd.solver.loop import SolverState

_LONGEST, _GROWTH = 512, 16
_LONGEST_PERIOD = 64  # for `_watch_periods`, which watches two of them in each block


class _Progress(NamedTuple):
    iterate: Iterate
    clarity: Array
    length: Array  # of the next block


class _Block(NamedTuple):
    """Where a block led.

    Attributes:
        change: the step that would follow.
        in_band: no run can have ended on the way.
        slope: of the logarithm of the gradient norm, per step.
        safe: for how many more steps that norm should stay in the band.
    """

    end: Iterate
    change: Params
    in_band: Array
    slope: Array
    safe: Array


def group_length(batch: Batch) -> int:
    """A block is a whole number of groups of steps. Each run has its own number."""
    if period := _descent_period(batch):
        return period * math.ceil(4 / period)
    least = 4 if batch.run.method.geometric_modes else 8
    return max(least, batch.layout.unroll)


def _descent_period(batch: Batch) -> int:
    """That of gradient descent with periodic steps, in a CPU's tile; 0 for any other batch."""
    method, layout = batch.run.method, batch.layout
    period = (method.repeats_after or 1) if type(method) is gd else 1
    return period * (
        1 < period <= _LONGEST_PERIOD and layout.run_axis is not None and not layout.accelerated
    )


def first_length(batch: Batch) -> int:
    return max(32, group_length(batch))


def fits(batch: Batch, steps: Array, length: Array, stop: Array) -> Array:
    """Whether there is room for a block."""
    return jnp.minimum(length, stop - steps) >= group_length(batch)


def advance(
    batch: Batch, state: "SolverState", ready: Array, stop: Array, pause: Array
) -> tuple[Iterate, Array, Array]:
    """Take blocks while any fits. Returns the iterates, their clarity and their next lengths."""
    assert state.block is not None
    eps, can_stall = trees.epsilon(state.iterate.x), termination(batch.run).goal.can_stall
    watch = _watch_ends if batch.run.method.geometric_modes else _watch_steps
    watch = _watch_periods if _descent_period(batch) else watch

    def is_going(progress: _Progress) -> Array:
        steps = progress.iterate.steps
        return ready & (steps < pause) & fits(batch, steps, progress.length, stop)

    def take_block(progress: _Progress) -> _Progress:
        start, going = progress.iterate, is_going(progress)
        length = jnp.where(going, jnp.minimum(progress.length, stop - start.steps), 0)
        end, change, kept, slope, safe = watch(batch, start, length, state.verdict)
        clarity = batch.norm(change) / rate.least_clear(eps, batch.norm(end.x))
        if state.snapshot is not None:  # the last clear steps are checked, for the snapshot's sake
            watched = (progress.clarity > 1) | (start.steps == 0)
            watched &= end.steps >= state.snapshot.next_step
            room = jnp.log(clarity) + 3 * jnp.minimum(slope, 0)
            kept &= ~watched | (room > 0)
            safe = jnp.where(watched & (slope < 0), jnp.minimum(safe, room / -slope), safe)
        if can_stall:
            kept &= ~rate.is_tiny(eps, clarity)
        longest = jnp.minimum(_GROWTH * progress.length, _LONGEST).astype(safe.dtype)
        length = jnp.where(kept, jnp.fmin(safe, longest).astype(jnp.int32), length // 4)
        at, clarity = batch.where(going & kept, (end, clarity), (start, progress.clarity))
        return _Progress(at, clarity, jnp.where(going, length, progress.length))

    first = _Progress(state.iterate, state.last, state.block)
    return lax.while_loop(lambda progress: jnp.any(is_going(progress)), take_block, first)


def _step(batch: Batch, at: Iterate) -> Iterate:
    """The count of steps is left to the caller, since it would be a kernel of its own."""
    return batch.each(Run.step, at).iterate._replace(steps=at.steps)


def _grad_norm(batch: Batch, at: Iterate) -> Array:
    return batch.norm(batch.each(Run.residual, at))


def _watch_steps(batch: Batch, start: Iterate, length: Array, band: Verdict) -> _Block:
    """With momentum the gradient norm may dip at any step. A run halts before a group that does."""
    size = group_length(batch)
    # Squares spare each step a root. A sum of them that underflows says nothing.
    least = jnp.maximum(band.low**2, jnp.finfo(band.low.dtype).tiny)
    low, high = jnp.where(band.low < 0, -1, least), band.high**2

    def step(carry: tuple[Iterate, Array]) -> tuple[Iterate, Array]:
        at = _step(batch, carry[0])
        square = batch.squared_norm(batch.each(Run.residual, at))
        return at, jnp.where((square > low) & (square < high), carry[1], -1)

    def group(carry: tuple[Iterate, Array]) -> tuple[Iterate, Array]:
        at, left = repeat(step, carry, size, batch.layout.unroll)
        at = batch.where(left >= size, at._replace(steps=at.steps + size), carry[0])
        return at, jnp.where(carry[1] >= size, left - size, carry[1])

    # The steps that are left turn negative outside the band. As floats they fuse with the norm.
    first = _grad_norm(batch, start)
    left = length.astype(first.dtype)
    end, left = batch.while_any(lambda carry: carry[1] >= size, group, (start, left))
    slope = jnp.log(_grad_norm(batch, end) / first) / (end.steps - start.steps).astype(left.dtype)
    safe = jnp.where(left < 0, jnp.zeros_like(left), jnp.inf)
    return _Block(end, batch.each(Run.step, end).change, end.steps > start.steps, slope, safe)


def _watch_ends(batch: Batch, start: Iterate, length: Array, band: Verdict) -> _Block:
    """For a method whose gradient norm is log-convex in the step, so that its ends tell all.

    That norm peaks at an end of the block, and stays above its tangent at the last step.
    """
    size = group_length(batch)
    groups = lax.div(length, jnp.int32(size))
    group = partial(repeat, partial(_step, batch), times=size, unroll=batch.layout.unroll)
    end = _unwatched(batch, group, start, groups)._replace(steps=start.steps + groups * size)
    ahead, last = batch.each(Run.step, end), _grad_norm(batch, end)
    slope = jnp.log(_grad_norm(batch, ahead.iterate) / last)
    in_band, safe = _by_tangent(last, slope, length, band.low, band.high)
    return _Block(end, ahead.change, in_band, slope, safe)


def _watch_periods(batch: Batch, start: Iterate, length: Array, band: Verdict) -> _Block:
    """Likewise for gradient descent with periodic steps, at each place in the period."""
    size = group_length(batch)
    groups = lax.div(length, jnp.int32(size))

    def upcoming(run: Any, at: Iterate) -> Array:
        return run.method.step_size(at.state + jnp.arange(size, dtype=at.state.dtype))

    # Looked up once, since a gather at every step would cost more than the step.
    sizes = jnp.moveaxis(batch.each(upcoming, start), batch.layout.run_axis or 0, -1)

    def step(run: Run, at: Iterate, alpha: Array) -> Iterate:
        return at._replace(x=run._replace(method=gd(alpha)).step(at._replace(state=())).iterate.x)

    def group(at: Iterate) -> Iterate:
        return lax.scan(lambda *a: (batch.each(step, *a), None), at, sizes, unroll=4)[0]

    def watched(at: Iterate, alpha: Array) -> tuple[Iterate, Array]:
        at = batch.each(step, at, alpha)
        return at, _grad_norm(batch, at)

    end, last = lax.scan(watched, _unwatched(batch, group, start, groups - 1), sizes)
    slope = jnp.log(lax.scan(watched, end, sizes)[1] / last) / size
    in_band, safe = _by_tangent(last, slope, length[None], band.low[None], band.high[None])
    end = end._replace(steps=start.steps + groups * size)
    change = batch.each(Run.step, end).change
    return _Block(end, change, in_band.all(axis=0), slope[-1], safe.min(axis=0))


def _unwatched(
    batch: Batch, group: Callable[[Iterate], Iterate], start: Iterate, groups: Array
) -> Iterate:
    """Each run after its own number of groups, with the count of steps left as it was."""
    most = jnp.max(groups)

    def masked(carry: tuple[Array, Iterate]) -> tuple[Array, Iterate]:
        count, old = carry
        return count + 1, batch.where(count < groups, group(old)._replace(steps=old.steps), old)

    return batch.while_any(lambda carry: carry[0] < most, masked, (jnp.int32(0), start))[1]


def _by_tangent(
    last: Array, slope: Array, length: Array, low: Array, high: Array
) -> tuple[Array, Array]:
    """`_Block.in_band` and `safe`, for a log-convex norm that ends with this value and slope."""
    # Each room is the logarithm of how far the norm may still move.
    fall, rise = jnp.where(low < 0, jnp.inf, jnp.log(last / low)), jnp.log(high / last)
    in_band = (fall > jnp.fmax(slope, 0) * length.astype(last.dtype)) & (rise > 0)
    return in_band, jnp.where(slope < 0, fall, rise) / abs(slope)
