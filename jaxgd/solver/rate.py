"""A run's rate, measured on a window of five more steps that leave its result untouched.

A step is clear if it is long enough, beside the rounding of x, to give a good rate. Where the
steps at the stop are not, the window starts from a snapshot taken just before they ceased to be.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxgd import trees
from jaxgd.solver.batch import Batch, unpack
from jaxgd.solver.run import Iterate, Run
from jaxgd.solver.termination import STALL_EPSILONS, STALL_STEPS, Verdict
from jaxgd.status import Status
from jaxgd.theory.measurement import WINDOW, fit_products, inner_products

SUMMARY = 3 * WINDOW - 1
"""How many numbers `summarise` gives."""
_VISIBLE_EPSILONS = 32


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
    """The first review fills it in. None if the method has no rate to measure."""
    blank = {name: jnp.zeros_like(v) for name, v in batch.pack(at).items()}
    early = jnp.full(at.steps.shape, jnp.nan, trees.real_dtype(at.x))
    if batch.run.problem.is_quadratic:  # elsewhere the step is too dear to compile once more
        squares = _window(batch, at, lambda step: batch.total(step * step))[1]
        early = jnp.sqrt(squares.mean(axis=0))
    return Snapshot(blank, at.steps, early)


def _window(
    batch: Batch, start: Iterate, keep: Callable[[Array], Array] = lambda step: step
) -> tuple[Iterate, Array]:
    """Where the window from `start` ends, and what to `keep` of each flat step."""

    def step(at: Iterate, _: None) -> tuple[Iterate, Array]:
        move = batch.each(Run.step, at)
        return move.iterate.unevaluated(), keep(batch.flat(move.change))

    return lax.scan(step, start.unevaluated(), length=WINDOW)


def take_snapshot(batch: Batch, old: Snapshot, at: Iterate, clarity: Array, due: Array) -> Snapshot:
    """At the start, and where `due` unless the steps have dropped out of sight all at once."""
    fading = due & (clarity > 0.5)
    # A run that hovers at the threshold gets a snapshot only each time that its length doubles.
    wait = jnp.minimum(at.steps, 2**30 - STALL_STEPS) * 2 + STALL_STEPS
    next_step = jnp.where(fading & (clarity < 16), wait, old.next_step)
    packed = batch.where(fading | (at.steps == 0), batch.pack(at), old.packed)
    return old._replace(packed=packed, next_step=next_step)


def summarise(batch: Batch, start: Iterate, steps: Array, end: Iterate, verdict: Verdict) -> Array:
    """A few numbers for each run, from its window of `steps` from `start` to `end`."""
    x = batch.flat(end.x)
    onward = jnp.where(verdict.anchor_step > end.steps, batch.norm(verdict.anchor - x), 0)
    lengths = jnp.stack([batch.norm(start.x), onward])
    return jnp.concatenate([*inner_products(steps, batch.total), lengths])


def judge(summary: Array, rewound: Any, eps: float) -> tuple[Array, Array, Array]:
    """Each run's rate or NaN, its `late_step_norm`, and whether to leave it at that.

    `rewound` says that the window began at the snapshot.
    """
    *products, (x_norm, onward) = jnp.split(summary, [WINDOW, 2 * WINDOW - 1, 3 * WINDOW - 3])
    fit = fit_products((products[0], products[1], products[2]))
    rate, lengths = lax.select_n(fit.best(eps * x_norm), *fit.estimates), fit.lengths
    gap, clear = abs(1 - rate), least_clear(eps, x_norm)
    visible = lengths[0] > _VISIBLE_EPSILONS * eps * x_norm

    # A slow run takes small steps all along; if their ratios agree, they are good enough.
    drift = sum(abs(after / before - rate) for before, after in itertools.pairwise(lengths))
    steady = (gap < 0.01) & (drift < 0.1 * gap)
    # An earlier rate says nothing of a run that went much further than that rate can take it.
    outlived = (rate < 1) & (onward > 100 * (lengths[-2] + lengths[-1]) / gap**2 + clear)
    good = visible & jnp.where(rewound, ~outlived, (lengths[0] > clear) | steady)
    return jnp.where(good, rate, jnp.nan), jnp.sqrt(products[0].mean(axis=0)), good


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

    def attempt(last: _Attempt) -> _Attempt:
        assert snapshot is not None
        earlier = unpack(batch.layout._replace(tiles=1, devices=1), snapshot.packed, stop)
        start = trees.where(last.rewound, earlier, stop)
        end, steps = _window(batch, start)
        summary = summarise(batch, start, steps, end, verdict)
        rate, step_norm, is_final = judge(summary, last.rewound, trees.epsilon(stop.x))
        found = batch.where(last.wanted, Measured(rate, start.steps, step_norm), last.found)
        return _Attempt(jnp.asarray(True), last.wanted & ~is_final & ~last.rewound, found)

    wanted = (verdict.status >= 0) & (verdict.status != Status.NON_FINITE.value)
    blank = jnp.full_like(verdict.low, jnp.nan)
    first = _Attempt(jnp.asarray(False), wanted, Measured(blank, stop.steps, blank))
    if snapshot is None:
        return first.found
    return lax.while_loop(lambda last: jnp.any(last.wanted), attempt, first).found
