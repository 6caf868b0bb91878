"""The one loop behind `solve` and `sweep`: `init`, `advance` as often as needed, and `finalize`."""

import contextlib
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd import capacity, checks, kernel, trees
from jaxgd.methods import optax_states
from jaxgd.solver import blocks, draws, looks, rate
from jaxgd.solver.batch import FEW_LEAVES, Batch
from jaxgd.solver.run import Iterate, Move, Run
from jaxgd.solver.termination import (
    RUNNING,
    UNEVALUATED,
    UNJUDGED,
    Glance,
    Verdict,
    termination,
)
from jaxgd.status import Status
from jaxgd.theory.measurement import WINDOW

NEVER = checks.LARGEST_COUNT + 2 * WINDOW
"""A step that no run reaches."""
_STEPS_PAST_A_GROUP = 8  # a block stops a group of steps, and a small margin, short of an end
_STEPS_BETWEEN_REVIEWS = 32  # at most; a run with an alarm waits that long for its tile
# What a run is doing among the checked steps. In this order, the first two keep the loop going,
# and the last two call for a review. A run is fading when its snapshot is due.
_EVALUATING, _STEPPING, _PAUSED, _ALARMED, _FADING = np.arange(5, dtype=np.int32)


class SolverState(NamedTuple):
    """All there is to a run in flight. Its size is fixed, so it can be saved or change tiles.

    Attributes:
        last: what the loop keeps of the last step: its clarity (see `solver.rate`) or, on
            minibatches, the norm of its batch's gradient.
        snapshot: None if no rate is measured.
        block: the length of the next unchecked block; None if there are no such blocks.
        records: the history, by name.
        looks: None unless it is on minibatches, and to end by `until` alone.
    """

    iterate: Iterate
    verdict: Verdict
    last: Array
    snapshot: rate.Snapshot | None
    block: Array | None
    records: dict[str, Any]
    looks: looks.Looks | None

    def with_status(self, status: Any) -> "SolverState":
        return self._replace(verdict=self.verdict._replace(status=status))


class Request(NamedTuple):
    """What one call of `advance` is to do.

    Attributes:
        limit: the step at which runs pause.
        span: they also pause after this many steps, so that the call ends soon.
        measuring: take the steps with no checks, to measure a rate from them. None if the
            loop is never asked to.
    """

    limit: Any = NEVER
    span: Any = NEVER
    measuring: Any = None


def init(batch: Batch) -> SolverState:
    if batch.layout.lanes and batch.run.options.history is None:
        return batch.apart(init)

    def start(run: Run) -> tuple[Iterate, Verdict, dict[str, Any], looks.Looks | None]:
        at, blank = run.init(cheap_gradient=batch.layout.unroll > 0 and not run.options.until)
        verdict = termination(run).init(at, blank)
        return at, verdict, _blank_records(run, at, verdict), looks.init(run, at)

    at, verdict, records, first_looks = batch.each(start)
    snapshot = rate.first_snapshot(batch, at) if batch.run.measures_rate else None
    unchecked = at.grad is None and not batch.run.is_training
    block = jnp.full_like(at.steps, blocks.first_length(batch)) if unchecked else None
    return SolverState(
        at, verdict, jnp.zeros_like(verdict.low), snapshot, block, records, first_looks
    )


def reopened(state: SolverState, records: int) -> SolverState:
    """The runs that have spent their budget, ready to go on as if it had been larger all along.

    Args:
        state: in NumPy arrays, with the runs on the first axis.
        records: the least number of them that its history is to have room for.
    """

    def enlarged(kept: np.ndarray) -> np.ndarray:
        blank = np.full_like(kept[:, :1], np.nan)
        return np.concatenate([kept, blank.repeat(max(0, records - kept.shape[1]), axis=1)], axis=1)

    status = state.verdict.status
    is_spent = (status == Status.MAX_STEPS) | (status == Status.COMPLETED)
    state = state._replace(records=jax.tree.map(enlarged, state.records))
    return state.with_status(np.where(is_spent, np.int32(UNJUDGED), status))


def goes_on(status: Any, steps: Any, limit: Any) -> Any:
    """Whether a run has work left before step `limit`. The loop and its host must agree on it."""
    return (status < RUNNING) | ((status == RUNNING) & (steps < limit))


def advance(batch: Batch, state: SolverState, request: Request) -> tuple[SolverState, Array | None]:
    """Take every run to its end or to a pause. If measuring, also return `rate.summarise`."""
    history, start, steps = batch.run.options.history, state.iterate, state.iterate.steps
    if batch.layout.lanes and not history:
        # A GPU kernel takes the whole loop if it can. If it cannot review, it takes the steps.
        with contextlib.suppress(kernel.Unsupported):
            return batch.apart(partial(advance, request=request), state)
    measuring = False if request.measuring is None else request.measuring
    pause = steps + jnp.minimum(request.limit - steps, request.span)

    def is_active(state: SolverState) -> Array:
        return goes_on(state.verdict.status, state.iterate.steps, pause)

    def take_steps(
        batch: Batch, state: SolverState, active: Array, stop: Array, pause: Array, window: Any
    ) -> tuple[dict[str, Any], Array, Array | None]:
        state, end = _unchecked_steps(batch, state, active, stop, pause)
        state, activity, window = _checked_steps(batch, state, active, end, measuring, window)
        changes = {"iterate": state.iterate, "last": state.last, "block": state.block}
        return changes, activity, window

    def stretch(carry: tuple[SolverState, Array | None]) -> tuple[SolverState, Array | None]:
        state, window = carry
        active, steps = is_active(state), state.iterate.steps
        review_at = batch.each(lambda run, steps: termination(run).next_review(steps), steps)
        record_at = _next_record(batch, state, active)
        stop = jnp.where(measuring, pause, jnp.minimum(review_at, record_at))
        if state.looks is not None:  # runs that stop together go on to share their minibatches
            stop = jnp.minimum(stop, jnp.min(jnp.where(active, state.looks.next_step, NEVER)))
        bare = state._replace(records={})
        changes, activity, window = batch.apart(take_steps, bare, active, stop, pause, window)
        state = state._replace(**changes)
        arrived = active & (state.iterate.steps == record_at) & ~jnp.asarray(measuring)
        due = (activity >= _ALARMED) | (active & (state.iterate.steps >= review_at))
        if batch.run.is_training and batch.run.options.records_a_reading:
            due |= arrived
        if state.looks is not None:
            state, met = _look(batch, state, active)
            due |= met
        state = _review(batch, state, due & ~jnp.asarray(measuring), activity == _FADING)
        return (_record(batch, state, arrived, record_at) if history else state), window

    window = None if state.snapshot is None or request.measuring is None else _window(state)
    state, window = lax.while_loop(lambda c: jnp.any(is_active(c[0])), stretch, (state, window))
    if window is None:
        return state, None
    summarise = partial(rate.summarise, batch, start, window[:WINDOW], state.iterate, state.verdict)
    blank = jnp.zeros((rate.SUMMARY, *steps.shape), window.dtype)
    return state, lax.cond(measuring, summarise, lambda: blank)


def _window(state: SolverState) -> Array:
    """A row for each step that a rate is measured from, and one more that all later steps share."""
    return jnp.zeros((WINDOW + 1, *state.verdict.anchor.shape), state.verdict.anchor.dtype)


def _unchecked_steps(
    batch: Batch, state: SolverState, active: Array, stop: Array, pause: Array
) -> tuple[SolverState, Array]:
    """Take any unchecked blocks, and tell at which step the checked steps that follow end."""
    steps = state.iterate.steps
    if state.block is None:
        layout = batch.layout
        if batch.run.is_training:  # all runs pause together, so that they go on in step
            first = jnp.min(jnp.where(active, steps, NEVER))
            end = first + jnp.minimum(draws.length(batch), NEVER - first)
            return state, jnp.minimum(jnp.minimum(stop, pause), end)
        stretch = _STEPS_BETWEEN_REVIEWS // (2 if layout.accelerated else 1)
        stretch = NEVER if layout.width == 1 else stretch
        return state, steps + jnp.minimum(jnp.minimum(stop, pause) - steps, stretch)
    # A pause must not cut a block short: where a step is taken decides how it is rounded.
    ready = active & (state.verdict.status == RUNNING)
    at, last, block = blocks.advance(batch, state, ready, stop, pause)
    checked = ~ready | ~blocks.fits(batch, at.steps, block, stop)
    end = jnp.where(
        checked,
        jnp.minimum(stop, at.steps + blocks.group_length(batch) + _STEPS_PAST_A_GROUP),
        at.steps,
    )
    block = jnp.where(ready & checked, blocks.first_length(batch), block)
    return state._replace(iterate=at, last=last, block=block), end


class _Stepping(NamedTuple):
    """The carry of the checked steps. `x` is flat, and only a tree of many leaves has it.

    On minibatches the `clock` is the number of the step that is next, which all runs share.
    """

    iterate: Iterate
    activity: Array
    last: Array
    x: Array | None
    window: Array | None
    row: Any
    clock: Array | None


def _checked_steps(
    batch: Batch, state: SolverState, active: Array, end: Array, measuring: Any, window: Any
) -> tuple[SolverState, Array, Array | None]:
    """Step each run until the cheap check raises an alarm, or up to step `end`."""
    verdict, snapshot, checking = state.verdict, state.snapshot, ~jnp.asarray(measuring)

    def step(loop: _Stepping) -> _Stepping:
        at, move, moved = _take_step(batch, loop.iterate, loop.activity, loop.clock, drawn)
        x = batch.flat(at.x)  # compilation drops this and the change where nothing reads them
        change = batch.flat(move.change) if loop.x is None else x - loop.x
        glance, last = _glance(batch, at, move, x, change)
        alarm = batch.each(lambda run, *a: termination(run).suspects(*a), at, glance, verdict)
        activity = jnp.where(at.steps < end, _STEPPING, _PAUSED)
        activity = jnp.where(alarm & checking, _ALARMED, activity)
        if snapshot is not None:
            fading = snapshot.is_due(at.steps, loop.last, last)
            activity = jnp.where(fading & checking, _FADING, activity)
        waiting = jnp.where(loop.activity == _EVALUATING, _ALARMED, loop.activity)
        activity, last = jnp.where(moved, activity, waiting), jnp.where(moved, last, loop.last)
        clock = None if loop.clock is None else loop.clock + 1
        after = _Stepping(at, activity, last, None if loop.x is None else x, None, None, clock)
        if loop.window is None:
            return after
        window = lax.dynamic_update_index_in_dim(loop.window, change, loop.row, 0)
        return after._replace(window=window, row=jnp.minimum(loop.row + 1, WINDOW))

    at = state.iterate
    activity = jnp.where(active & (at.steps < end), _STEPPING, _PAUSED)
    activity = jnp.where(verdict.status == UNJUDGED, _ALARMED, activity)
    activity = jnp.where(verdict.status == UNEVALUATED, _EVALUATING, activity)
    clock = jnp.min(jnp.where(active, at.steps, NEVER)) if batch.run.is_training else None
    drawn = None if clock is None else draws.ahead(batch, clock)
    x = batch.flat(at.x) if _has_many_leaves(at) and not batch.run.is_training else None
    row = None if window is None else jnp.uint32(0)
    first = _Stepping(at, activity, state.last, x, window, row, clock)
    if clock is not None and batch.layout.vectorises_runs:
        # Asking whether any run goes on would cost a good part of so small a step.
        until = jnp.max(jnp.where(activity == _STEPPING, end, 0))
        loop = lax.while_loop(lambda loop: jnp.asarray(loop.clock) < until, step, first)
    else:
        loop = batch.while_any(lambda loop: loop.activity <= _STEPPING, step, first)
    return state._replace(iterate=loop.iterate, last=loop.last), loop.activity, loop.window


def _has_many_leaves(at: Iterate) -> bool:
    """Then a kernel for each leaf is too dear. A step is measured after it is rounded into x."""
    leaves = jax.tree.leaves(at.x)
    return len(leaves) > FEW_LEAVES and not any(map(trees.is_sharded, leaves))


def _take_step(
    batch: Batch, old: Iterate, activity: Array, clock: Any, drawn: draws.Drawn | None
) -> tuple[Iterate, Move, Array]:
    """The step site. It returns the next iterates, the move, and which runs made it."""
    going = activity == _STEPPING
    if drawn is not None:
        going &= old.steps == clock  # a run that a false alarm held back catches up first
        move = draws.step(batch, old, clock, drawn)
    else:
        move = batch.each(Run.step, old)
    at = move.iterate
    # A single run needs no mask, unless the loop has its first gradient to find.
    if batch.layout.run_axis is not None or (old.trials is None and old.grad is not None):
        at = batch.where(going, at, old.unevaluated() if at.grad is None else old)
    if at.grad is None and old.grad is not None:
        at = batch.each(Run.evaluated, at)
        at = at._replace(value=None) if old.value is None else at
        # Without this mask, XLA may carry the gradients transposed.
        if batch.layout.run_axis == -1 and not _has_many_leaves(at):
            at = at._replace(grad=batch.where(activity <= _STEPPING, at.grad, old.grad))
    return at, move, going


def _glance(batch: Batch, at: Iterate, move: Move, x: Array, change: Array) -> tuple[Glance, Array]:
    """What the cheap check needs, and `SolverState.last`. x and the change are flat."""
    run = batch.run
    if run.is_training:
        grad_norm = batch.norm(move.seen.grad)
        if optax_states.skips_bad_gradients(at.state):
            is_skipped = ~jnp.isfinite(grad_norm) & jnp.isfinite(batch.norm(x))
            grad_norm = jnp.where(is_skipped, 0, grad_norm)
        return Glance(grad_norm), grad_norm
    # With no tolerance to meet the gradient will do, since no constraint leaves more than that.
    plain = run.options.fixed_length and run.method.added_penalty() is None
    here = batch.each(Run.evaluated, at if plain else batch.each(Run.scored, at))
    residual = here.grad if plain else batch.each(lambda run, at: run.residual(at), here)
    grad_norm = batch.norm(residual)
    if any(map(trees.is_sharded, jax.tree.leaves(at.x))):  # a flat vector is a copy on each device
        x, change = at.x, move.change
    eps, x_norm = trees.epsilon(at.x), batch.norm(x)
    clarity = batch.norm(change) / rate.least_clear(eps, x_norm)
    glance = Glance(grad_norm, rate.is_tiny(eps, clarity))
    if run.problem.gradient_shows_all:
        return glance, clarity
    finite = jnp.isfinite(batch.each(Run.value, here)) & jnp.isfinite(x_norm)
    return glance._replace(overflow=~finite), clarity


def _look(batch: Batch, state: SolverState, active: Array) -> tuple[SolverState, Array]:
    """Look at the metrics of `until` where that is due, and tell which runs have met them."""
    assert state.looks is not None
    due = active & (state.iterate.steps >= state.looks.next_step)
    unchanged = state.looks, jnp.zeros_like(due)

    def look() -> tuple[looks.Looks, Array]:
        return batch.where(due, batch.each(looks.look, state.iterate, state.looks), unchanged)

    after, met = lax.cond(jnp.any(due), look, lambda: unchanged)
    return state._replace(looks=after), met


def _review(batch: Batch, state: SolverState, due: Array, fading: Array) -> SolverState:
    def review() -> tuple[Verdict, rate.Snapshot | None]:
        at, snapshot = state.iterate, state.snapshot
        extent = batch.each(lambda run, at: termination(run).extent(at), at)
        longest = None if extent is None else jnp.max(jnp.where(due, extent, 0))
        point = batch.each(lambda run, at: termination(run).point(at, longest), at)
        point = point._replace(x=batch.flat(point.x), residual=batch.flat(point.residual))
        glance = Glance(None, rate.is_tiny(trees.epsilon(at.x), state.last))
        glance = Glance(state.last) if batch.run.is_training else glance
        before = state.with_status(jnp.where(due, state.verdict.status, 0)).verdict
        verdict = batch.each(lambda run, *a: termination(run).review(*a), point, glance, before)
        if snapshot is not None:
            snapshot = rate.take_snapshot(batch, snapshot, at, state.last, fading)
        return batch.where(due, verdict, state.verdict), snapshot

    verdict, snapshot = lax.cond(jnp.any(due), review, lambda: (state.verdict, state.snapshot))
    return state._replace(verdict=verdict, snapshot=snapshot)


def _next_record(batch: Batch, state: SolverState, active: Array) -> Array:
    """The next step at which any run is to be recorded. Runs that are past it wait."""
    history, steps = batch.run.options.history, state.iterate.steps
    if history is None:
        return jnp.int32(NEVER)
    ahead = history.every - steps % history.every
    ahead = jnp.where(state.verdict.status < RUNNING, ahead % history.every, ahead)
    due = steps + jnp.minimum(ahead, NEVER - steps)
    return jnp.min(jnp.where(active, due, NEVER))


def _read(run: Run, at: Iterate, verdict: Verdict, names: Any, reviewed: bool) -> dict[str, Any]:
    """The metrics, of which a `reviewed` iterate has two already."""
    at, known = run.scored(at), verdict.latest._asdict() if reviewed else {}
    if at.batch_loss is not None:  # at the start no step has seen a batch
        at = at._replace(batch_loss=jnp.where(at.steps == 0, verdict.first.value, at.batch_loss))
    return {name: known[name] if name in known else run.metric(name, at) for name in names}


def _read_record(run: Run, at: Iterate, verdict: Verdict) -> dict[str, Any]:
    """In floats, since the records past a run's end are NaN."""
    assert run.options.history is not None
    values = _read(run, at, verdict, run.options.history.names, run.is_training)
    return jax.tree.map(
        lambda v: v if jnp.issubdtype(v.dtype, jnp.inexact) else v.astype(float), values
    )


def _blank_records(run: Run, at: Iterate, verdict: Verdict) -> dict[str, Any]:
    if run.options.history is None:
        return {}
    count, record = run.options.records, jax.eval_shape(partial(_read_record, run), at, verdict)
    advice = "lower max_steps, or record less often with jaxgd.History(..., every=n)"
    needed, device = count * capacity.nbytes(record), jax.local_devices()[0]
    capacity.require(needed, f"history: {count:,} records", advice, device)
    return jax.tree.map(lambda v: jnp.full((count, *v.shape), jnp.nan, v.dtype), record)


def _record(batch: Batch, state: SolverState, arrived: Array, step: Array) -> SolverState:
    assert batch.run.options.history is not None
    slot, axis = step // batch.run.options.history.every, int(batch.layout.run_axis == 0)
    old = jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, slot, axis, False), state.records)

    def read() -> dict[str, Any]:
        return batch.where(arrived, batch.each(_read_record, state.iterate, state.verdict), old)

    put = partial(lax.dynamic_update_index_in_dim, index=slot, axis=axis)
    new = lax.cond(jnp.any(arrived), read, lambda: old)
    return state._replace(records=jax.tree.map(put, state.records, new))


def finalize(batch: Batch, state: SolverState) -> dict[str, Any]:
    """The fields of a `Solution` that are not in the state, as far as the options want them."""

    def fields(run: Run, at: Iterate, verdict: Verdict) -> dict[str, Any]:
        options = run.options
        found: dict[str, Any] = {
            "metrics": _read(run, at, verdict, options.reported, reviewed=True)
        }
        if options.keep_params:
            found |= {"x": run.metric("x", run.scored(at)), "state": run.model_state(at)}
        if batch.layout.run_axis is not None:
            return jax.tree.map(trees.key_as_data, found)
        found |= _read(run, at, verdict, ("function_evaluations", "gradient_evaluations"), False)
        found["cause"] = termination(run).cause(at, verdict)
        found["aux"] = run.whole(at).auxiliary(found["x"])
        every = 1 if options.history is None else options.history.every
        return found | {"due": jnp.arange(options.records) * every}

    return batch.each(fields, state.iterate, state.verdict)
