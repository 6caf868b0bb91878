"""A run's rate, measured on a window of five more steps that leave its result untouched.

A step is clear if it is long enough, beside the rounding of x, to give a good rate. Where the
steps at the stop are not, the window starts from a snapshot taken just before they ceased to be.
"""

import itertools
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
    """An earlier iterate, packed, and the first step at which another may replace it."""

    packed: dict[str, Array]
    next_step: Array

    def is_due(self, steps: Array, before: Array, clarity: Array) -> Array:
        """Whether the clarity of the last two steps says that the next is the last clear one."""
        fading = (before > 1) & (clarity * (clarity / before) ** 2 <= 1)
        return fading & (steps >= self.next_step)


def blank_snapshot(batch: Batch, at: Iterate) -> Snapshot:
    return Snapshot({name: jnp.zeros_like(v) for name, v in batch.pack(at).items()}, at.steps)


def take_snapshot(batch: Batch, old: Snapshot, at: Iterate, clarity: Array, due: Array) -> Snapshot:
    """At the start, and where `due` unless the steps have dropped out of sight all at once."""
    fading = due & (clarity > 0.5)
    # A run that hovers at the threshold gets a snapshot only each time that its length doubles.
    wait = jnp.minimum(at.steps, 2**30 - STALL_STEPS) * 2 + STALL_STEPS
    next_step = jnp.where(fading & (clarity < 16), wait, old.next_step)
    return Snapshot(batch.where(fading | (at.steps == 0), batch.pack(at), old.packed), next_step)


def summarise(batch: Batch, start: Iterate, steps: Array, end: Iterate, verdict: Verdict) -> Array:
    """A few numbers for each run, from its window of `steps` from `start` to `end`."""
    x = batch.flat(end.x)
    onward = jnp.where(verdict.anchor_step > end.steps, batch.norm(verdict.anchor - x), 0)
    lengths = jnp.stack([batch.norm(start.x), onward])
    return jnp.concatenate([*inner_products(steps, batch.total), lengths])


def judge(summary: Array, rewound: Any, eps: float) -> Array:
    """The rate of each run, or NaN. `rewound` says that the window began at the snapshot."""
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
    return jnp.where(good, rate, jnp.nan)


class _Attempt(NamedTuple):
    rewound: Array
    wanted: Array
    rate: Array
    step: Array


def measure(
    batch: Batch, stop: Iterate, verdict: Verdict, snapshot: Snapshot | None
) -> tuple[Array, Array]:
    """The rates of the runs that have ended, and the steps at which they were measured.

    This compiles the step once more. Where that is slow, `Programs` has the loop take the steps.
    """

    def step(at: Iterate, _: None) -> tuple[Iterate, Array]:
        move = batch.each(Run.step, at)
        return move.iterate.unevaluated(), batch.flat(move.change)

    def attempt(last: _Attempt) -> _Attempt:
        assert snapshot is not None
        earlier = unpack(batch.layout._replace(tiles=1, devices=1), snapshot.packed, stop)
        start = trees.where(last.rewound, earlier, stop).unevaluated()
        end, steps = lax.scan(step, start, length=WINDOW)
        summary = summarise(batch, start, steps, end, verdict)
        found = judge(summary, last.rewound, trees.epsilon(stop.x))
        found, step_found = batch.where(last.wanted, (found, start.steps), last[2:])
        again = last.wanted & jnp.isnan(found) & ~last.rewound
        return _Attempt(jnp.asarray(True), again, found, step_found)

    wanted = (verdict.status >= 0) & (verdict.status != Status.NON_FINITE.value)
    first = _Attempt(jnp.asarray(False), wanted, jnp.full_like(verdict.low, jnp.nan), stop.steps)
    if snapshot is None:
        return first[2:]
    return lax.while_loop(lambda last: jnp.any(last.wanted), attempt, first)[2:]
