"""A run's rate, measured on a window of five more steps that leave its result untouched.

A step is clear if it is long enough, beside the rounding of x, to give a good rate. Where the
steps at the stop are not, the window starts from a snapshot taken just before they ceased to be.

Five steps cannot speak for a method whose next step may be of another kind, so one that searches
or counts its steps has no rate, unless it declares a recurrence. A count in an integer is found
when the step is traced, and one in a float when it changes during the window. A rate must also
square with the rest of its run.

Under a periodic schedule each of the five is a whole period. Any other schedule has no rate, but
on a quadratic its window is still taken, for `assert_contraction`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd import trees
from jaxgd.solver.batch import Batch, repeat, unpack
from jaxgd.solver.run import Iterate, Run
from jaxgd.solver.termination import STALL_EPSILONS, STALL_STEPS, Verdict
from jaxgd.status import Status
from jaxgd.theory.linearization import Sources, sources, upstream
from jaxgd.theory.measurement import ACCURACY, WINDOW, Fit, early_sum, fit_rate, inner_products

_PRODUCTS = 3 * WINDOW - 3
SUMMARY = _PRODUCTS + 7
"""How many numbers `summarise` gives."""
_VISIBLE_EPSILONS = 32
_FAR_FALL = 1e-3  # a gradient that has changed by this factor has not been going in circles


def _clear_share(eps: float) -> float:
    return min(eps**0.5, 1e7 * eps)


def least_clear(eps: float, x_norm: Array) -> Array:
    """The length of the shortest clear step. Its square must keep its digits too."""
    limits = jnp.finfo(x_norm.dtype)
    return _clear_share(eps) * x_norm + float(limits.tiny**0.5 / limits.eps)


def is_tiny(eps: float, clarity: Array) -> Array:
    """Whether a step of this clarity, its length over `least_clear`, is near the rounding of x."""
    return ~(clarity > 2 * STALL_EPSILONS * eps / _clear_share(eps))


class Snapshot(NamedTuple):
    """An earlier iterate, packed, and the first step at which another may replace it.

    Attributes:
        early_step_norm: all that is kept of the window from the start.
    """

    packed: dict[str, Array]
    next_step: Array
    early_step_norm: Array

    def is_due(self, steps: Array, before: Array, clarity: Array) -> Array:
        """Whether the clarity of the last two steps says that the next is the last clear one."""
        fading = (before > 1) & (clarity * (clarity / before) ** 2 <= 1)
        return fading & (steps >= self.next_step)


def first_snapshot(batch: Batch, at: Iterate) -> Snapshot | None:
    """A blank snapshot for the first review to fill in; None if there is no rate to measure."""
    if not _is_declared(batch) and (at.trials is not None or _reads_a_counter(batch, at)):
        return None
    blank = {name: jnp.zeros_like(v) for name, v in batch.pack(at).items()}
    early = jnp.full(at.steps.shape, jnp.nan, trees.real_dtype(at.x))
    if batch.run.problem.is_quadratic:  # elsewhere the step is too dear to compile once more
        early = batch.norm(early_sum(_window(batch, at)[1]))
    return Snapshot(blank, at.steps, early)


def _is_declared(batch: Batch) -> bool:
    """Whether the method says how its steps change, so that its state need not be inspected."""
    is_linear = batch.each(lambda run: run.method.is_linear or None) is not None
    period = batch.run.method.repeats_after
    return is_linear or (batch.run.problem.is_quadratic if period is None else period > 1)


def _dependencies(batch: Batch, at: Iterate) -> tuple[list[Sources], range]:
    """For each leaf of x and of the state, those that its next value is computed from; and x's."""
    leaves, shape = jax.tree.flatten((at.x, at.state))

    def step(leaves: list[Any]) -> list[Any]:
        x, state = jax.tree.unflatten(shape, leaves)
        after = batch.each(Run.step, at._replace(x=x, state=state).unevaluated()).iterate
        return jax.tree.leaves((after.x, after.state))

    return sources(step, leaves), range(len(jax.tree.leaves(at.x)))


def _reads_a_counter(batch: Batch, at: Iterate) -> bool:
    """Whether x depends on an integer in the method's state, as under a schedule."""
    leaves = jax.tree.leaves((at.x, at.state))
    counters = {i for i, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.integer)}
    return bool(counters and counters & upstream(*_dependencies(batch, at)))


def _follows_a_schedule(batch: Batch, start: Iterate, end: Iterate) -> Array:
    """Whether a float that x depends on, and that does not depend on x, changed in the window."""
    before, after = (jax.tree.leaves((at.x, at.state)) for at in (start, end))
    scalars = {
        i
        for i, leaf in enumerate(jax.tree.leaves(start.state), len(jax.tree.leaves(start.x)))
        if leaf.shape == start.steps.shape and jnp.issubdtype(leaf.dtype, jnp.floating)
    }
    changed = jnp.zeros(start.steps.shape, bool)
    if scalars and not _is_declared(batch):
        graph, x = _dependencies(batch, start)
        for i in sorted(scalars & upstream(graph, x)):
            if upstream(graph, [i]).isdisjoint(x):
                changed |= before[i] != after[i]
    return changed


def _window(batch: Batch, start: Iterate, period: int = 1) -> tuple[Iterate, Array]:
    """Where the window from `start` ends, and its flat steps, each the sum of a `period`."""

    def step(at: Iterate, _: None) -> tuple[Iterate, Array]:
        move = batch.each(Run.step, at)
        return move.iterate.unevaluated(), batch.flat(move.change)

    def add_step(carry: tuple[Iterate, Array]) -> tuple[Iterate, Array]:
        at, change = step(carry[0], None)
        return at, carry[1] + change

    def whole_period(at: Iterate, _: None) -> tuple[Iterate, Array]:
        return repeat(add_step, (at, jnp.zeros_like(batch.flat(at.x))), period)

    return lax.scan(step if period == 1 else whole_period, start.unevaluated(), length=WINDOW)


def take_snapshot(batch: Batch, old: Snapshot, at: Iterate, clarity: Array, due: Array) -> Snapshot:
    """Keep the iterate at the start, and where `due` unless the steps have vanished all at once."""
    # Under a schedule a short step may follow a long one.
    fading = due & (clarity > 0.5 * (batch.run.method.repeats_after == 1))
    # A run that hovers at the threshold gets a snapshot only each time that its length doubles.
    wait = jnp.minimum(at.steps, 2**30 - STALL_STEPS) * 2 + STALL_STEPS
    next_step = jnp.where(fading & (clarity < 16), wait, old.next_step)
    packed = batch.where(fading | (at.steps == 0), batch.pack(at), old.packed)
    return old._replace(packed=packed, next_step=next_step)


class _Context(NamedTuple):
    """What the rest of the run says of a window.

    Attributes:
        x_norm: at its start.
        onward: the distance from its end to the run's.
        first_step: the step at which it starts.
        last_step: that at which the run ended.
        fall: the last gradient norm over the first.
        has_landed: 1 if a constraint or a penalty holds the run where it ended.
        is_scheduled: 1 if the method follows a schedule that it has not declared.
    """

    x_norm: Array
    onward: Array
    first_step: Array
    last_step: Array
    fall: Array
    has_landed: Array
    is_scheduled: Array


def summarise(batch: Batch, start: Iterate, steps: Array, end: Iterate, verdict: Verdict) -> Array:
    """A few numbers for each run, from its window of `steps` from `start` to `end`."""
    fall = verdict.latest.grad_norm / verdict.first.grad_norm
    context = _Context(
        batch.norm(start.x),
        batch.norm(verdict.anchor - batch.flat(end.x)),
        start.steps,
        verdict.anchor_step,
        fall,
        (fall <= 8 * trees.epsilon(start.x)) & (batch.run.restriction is not None),
        _follows_a_schedule(batch, start, end),
    )
    rows = jnp.stack([row.astype(steps.dtype) for row in context])
    return jnp.concatenate([*inner_products(steps, batch.total), rows])


def judge(summary: Array, rewound: Any, eps: float, period: int = 1) -> tuple[Array, Array, Array]:
    """Each run's rate or NaN, its `late_step_norm`, and whether no earlier window need be tried.

    `rewound` says that the window began at the snapshot.
    """
    squares, next_door, two_apart, rest = jnp.split(summary, [WINDOW, 2 * WINDOW - 1, _PRODUCTS])
    run, lengths = _Context(*rest), jnp.sqrt(squares)
    run = run._replace(first_step=run.first_step / period, last_step=run.last_step / period)
    fit = fit_rate((squares, next_door, two_apart), eps * period**0.5 * run.x_norm)
    rate, clear = fit.rate, least_clear(eps, run.x_norm)
    is_clear = lengths[0] > clear

    # A slow run takes small steps all along. If their ratios agree, they are good enough.
    drift = abs(lengths[1:] / lengths[:-1] - rate[None]).sum(axis=0)
    steady = (abs(1 - rate) < 0.01) & (drift < 0.1 * abs(1 - rate))
    good = jnp.where(
        rewound,
        _leads_to_the_end(fit, lengths[-1], run, clear, period),
        (is_clear | steady) & ((rate == 1) | _explains_the_fall(rate, run)),
    )
    good &= (lengths[0] > _VISIBLE_EPSILONS * eps * run.x_norm) & (run.is_scheduled == 0)
    if period > 1:  # a ratio that is only rounding is near 0, but its root need not be
        good &= lengths[1] > _VISIBLE_EPSILONS * eps * period**0.5 * run.x_norm

    # Steps that end all at once, at a corner of the feasible set, leave no snapshot of fading.
    last = lengths[-1]
    is_abrupt = jnp.where(run.first_step > 0, last == 0, is_clear & ((last == 0) | (last > clear)))
    rate = jnp.where(rewound & (run.has_landed == 1) & is_abrupt, 0, jnp.where(good, rate, jnp.nan))
    rate = rate if period == 1 else rate ** (1 / period)
    return rate, jnp.sqrt(squares.mean(axis=0)), good | is_clear


def _leads_to_the_end(
    fit: Fit, last_length: Array, run: _Context, clear: Array, period: int
) -> Array:
    """Whether the run went on from an earlier window about as far as that rate would take it."""
    rate, left = fit.rate, run.last_step - run.first_step - WINDOW
    straight = last_length * rate * (1 - rate**left) / (1 - rate)
    if period > 1:  # the run may have ended anywhere in a period
        clear += 2 * last_length * rate**left
    near = abs(run.onward - straight) <= ACCURACY * straight + clear
    within = (rate < 1) & (run.onward <= 1.25 * fit.reach + clear)
    return (left <= 0) | jnp.where(fit.is_straight, near, within)


def _explains_the_fall(rate: Array, run: _Context) -> Array:
    """False for a short stretch of a long cycle or of chaos, which has no bearing on the whole."""
    half_way = rate ** (run.last_step / 2)
    fell = run.fall <= jnp.maximum(4 * half_way / (1 - rate), _FAR_FALL)
    return jnp.where(rate < 1, fell, run.fall >= jnp.minimum(half_way / 10, 1 / _FAR_FALL))


class Measured(NamedTuple):
    """The fields of a `Solution` that come from the window."""

    rate: Any
    rate_step: Any
    late_step_norm: Any


class _Attempt(NamedTuple):
    rewound: Array
    wanted: Array
    found: Measured


def measure(batch: Batch, stop: Iterate, verdict: Verdict, snapshot: Snapshot | None) -> Measured:
    """Measure the runs that have ended.

    This compiles the step once more. Where that is slow, `Programs` has the loop take the steps.
    """
    period = batch.run.method.repeats_after

    def attempt(last: _Attempt) -> _Attempt:
        assert snapshot is not None
        earlier = unpack(batch.layout._replace(tiles=1, devices=1), snapshot.packed, stop)
        start = trees.where(last.rewound, earlier, stop)
        end, steps = _window(batch, start, period or 1)
        summary = summarise(batch, start, steps, end, verdict)
        rate, step_norm, is_final = judge(summary, last.rewound, trees.epsilon(stop.x), period or 1)
        rate = blank if period is None else rate
        if (period or 1) > 1:
            # Clear steps may all but cancel over a period. The start cannot then speak for the end.
            is_final |= earlier.steps == 0
        found = batch.where(last.wanted, Measured(rate, start.steps, step_norm), last.found)
        return _Attempt(jnp.asarray(True), last.wanted & ~is_final & ~last.rewound, found)

    wanted = (verdict.status >= 0) & (verdict.status != Status.NON_FINITE.value)
    blank = jnp.full_like(verdict.low, jnp.nan)
    first = _Attempt(jnp.asarray(False), wanted, Measured(blank, stop.steps, blank))
    if snapshot is None:
        return first.found
    return lax.while_loop(lambda last: jnp.any(last.wanted), attempt, first).found
