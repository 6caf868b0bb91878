"""Theory and every comparison for many runs at a time: in NumPy if they are few, else compiled."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd import capacity
from jaxgd.methods.base import Recurrence
from jaxgd.testing.comparisons import SENTENCES, Comparison, Outcome, Runs, compare
from jaxgd.testing.expectation import NO_THEORY, Expectation, expect
from jaxgd.testing.paths import Frame, Scaled
from jaxgd.testing.records import Quadratics, Schedules
from jaxgd.testing.schedules import expect_scheduled
from jaxgd.theory.roots import namespace

# In modes times runs. A CPU's call stays in its cache, and NumPy does one sooner than it compiles.
_CPU_CALL, _ACCELERATOR_CALL = 2**15, 2**22


class Evidence(NamedTuple):
    """All that is known of some runs, with an entry for each or one number for all.

    Attributes:
        rows: each run's problem among the `Scaled`; None if there are no quadratics.
        replayed: what to expect of the runs that have no `recurrence`.
    """

    runs: Runs
    recurrence: Recurrence | None
    rows: Any
    replayed: Expectation = NO_THEORY

    def select(self, chosen: Any) -> "Evidence":
        return jax.tree.map(lambda column: column[chosen] if np.ndim(column) else column, self)


class Screened(NamedTuple):
    """For each run: its largest `Comparison.miss`, and the rest of its `Outcome`."""

    miss: Any
    follows: Any
    has_rate: Any


@np.errstate(all="ignore")
def scaled_modes(quadratics: Quadratics | None) -> Scaled | None:
    """The tables in float64, with the problems along their last axis."""
    if quadratics is None:
        return None
    modes, shapes = jax.tree.map(partial(np.asarray, dtype=float), quadratics[:2])
    # A problem of fewer unknowns than the others is padded with NaN.
    eigenvalues, gradient = (np.nan_to_num(rows.T) for rows in modes[:2])
    L, G = (np.where(top > 0, top, 1) for top in (abs(eigenvalues).max(0), abs(gradient).max(0)))
    modes = modes._replace(
        eigenvalues=eigenvalues / L,
        gradient=gradient / G,
        start_norm=modes.start_norm * (L / G),
        data_norm=modes.data_norm / G,
    )
    if shapes is None:
        return Scaled(modes, Frame(L, G, G / L, skew=np.zeros_like(L)))
    shapes = np.where(np.isnan(shapes), np.eye(*shapes.shape[1:]), shapes)
    bases = shapes, np.linalg.inv(shapes).swapaxes(1, 2)
    norms = [np.linalg.norm(basis, 2, axis=(1, 2)) for basis in bases]
    to_x, to_gradient = (np.moveaxis(b, 0, -1) / n for b, n in zip(bases, norms, strict=True))
    directions = shapes / np.linalg.norm(shapes, axis=1, keepdims=True)
    cosines = np.triu(directions.swapaxes(1, 2) @ directions, 1)
    skew = abs(cosines).max(axis=(1, 2))
    return Scaled(modes, Frame(L, norms[1] * G, norms[0] * G / L, skew, to_x, to_gradient))


def with_schedules(
    table: Scaled | None, schedules: Schedules | None, evidence: Evidence
) -> Evidence:
    """The evidence, with what to expect of the runs that follow a schedule on a quadratic."""
    if table is None or schedules is None:
        return evidence
    runs, count = evidence.runs, len(evidence.runs.steps)
    expected = jax.tree.map(lambda c: np.array(np.broadcast_to(c, count)), evidence.replayed)
    for chosen, own in expect_scheduled(
        table, evidence.rows, schedules, runs.steps, runs.rate_step
    ):
        for column, values in zip(*map(jax.tree.leaves, (expected, own)), strict=True):
            column[chosen] = values
    return evidence._replace(replayed=expected)


@np.errstate(all="ignore")
def _outcome(table: Scaled | None, evidence: Evidence) -> Outcome:
    xp, (runs, recurrence, rows, replayed) = namespace(evidence), evidence
    theory = jax.tree.map(lambda column: xp.broadcast_to(column, runs.steps.shape), replayed)
    if table is not None and recurrence is not None:
        problems = jax.tree.map(lambda column: xp.take(column, rows, -1, mode="clip"), table)
        recurrence = Recurrence(*(xp.asarray(column, float) for column in recurrence))
        steps = (xp.nan_to_num(count).astype(np.int32) for count in (runs.steps, runs.rate_step))
        is_known = xp.isfinite(sum(recurrence) + problems.modes.epsilon)
        theory = jax.tree.map(
            partial(xp.where, is_known), expect(problems, recurrence, *steps), theory
        )
    return compare(runs, theory)


def _screen(table: Scaled | None, evidence: Evidence) -> Screened:
    xp, (comparisons, *shown) = namespace(evidence), _outcome(table, evidence)
    miss = xp.stack([comparison.miss for comparison in comparisons.values()]).max(axis=0)
    return Screened(xp.minimum(miss, 1e30).astype(np.float32), *shown)


_compiled_screen = jax.jit(_screen)


def screen(table: Scaled | None, evidence: Evidence, compiles: bool = True) -> Screened:
    """Judge every run. A TPU lacks float64, so there the CPU does it."""
    count, on_gpu = len(evidence.runs.steps), jax.default_backend() == "gpu"
    each = 1 if table is None else table.entries_each
    compiles &= table is not None and evidence.recurrence is not None and count * each > _CPU_CALL
    size = max(1, (_ACCELERATOR_CALL if compiles and on_gpu else _CPU_CALL) // each)
    size = min(size, 1 << (count - 1).bit_length())
    if compiles:
        with jax.enable_x64(True):
            table = jax.device_put(table, jax.local_devices(backend=None if on_gpu else "cpu")[0])

    def part(first: int) -> Screened:
        if not compiles:
            return _screen(table, evidence.select(slice(first, first + size)))
        # The last call is filled up with copies, so that all have one shape.
        chosen: Any = slice(first, first + size)
        chosen = chosen if first + size <= count else np.arange(first, first + size) % count
        with jax.enable_x64(True), jax.debug_nans(False), jax.debug_infs(False):
            return jax.device_get(_compiled_screen(table, evidence.select(chosen)))

    parts = [part(0), *capacity.in_parallel(part, range(size, count, size))]
    return Screened(*(np.concatenate(column)[:count] for column in zip(*parts, strict=True)))


def first_failure(table: Scaled | None, evidence: Evidence, run: int) -> tuple[str, Comparison]:
    """The name of the first comparison that a run fails, or else of its worst, and its numbers."""
    found = _outcome(table, evidence.select([run])).comparisons
    name = max((n for n in SENTENCES if n in found), key=lambda n: min(found[n].miss[0], 1))
    return name, Comparison(*(np.ravel(number).astype(float)[0] for number in found[name]))
