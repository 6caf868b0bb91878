"""The minibatches of many steps, drawn at once.

For a small model, drawing one step's rows takes longer than the step. Drawing those of 64 steps
takes hardly longer than that.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd.solver.batch import Batch, is_column, unzip
from jaxgd.solver.run import Iterate, Move, Run

_STEPS, _MOST_ROWS = 64, 2**16


class Drawn(NamedTuple):
    """`Training.drawn` of each step from `first`, for all of a tile's runs or for each."""

    first: Array
    parts: Any
    is_shared: bool


def _has_one_seed(batch: Batch) -> bool:
    problem: Any = batch.run.problem
    return batch.layout.shares_problem or not is_column(problem.seed)


def length(batch: Batch) -> int:
    """For how many steps at a time. A record in the history cuts them short."""
    history, seeds = batch.run.options.history, 1 if _has_one_seed(batch) else batch.layout.width
    fitting = _MOST_ROWS // seeds // (batch.run.problem.batch_size or 1)
    return max(1, min(_STEPS, fitting, _STEPS if history is None else history.every))


def ahead(batch: Batch, first: Array) -> Drawn:
    problem: Any = batch.run.problem
    axis, steps = batch.layout.run_axis, first + jnp.arange(length(batch), dtype=first.dtype)
    has_one_problem = batch.layout.shares_problem or not unzip(problem.args)[0]
    sharing = batch.layout.width if has_one_problem and _has_one_seed(batch) else 1
    parts = batch.each(lambda run: jax.vmap(partial(run.problem.drawn, sharing=sharing))(steps))
    if axis is None or not _has_one_seed(batch):
        return Drawn(first, parts, is_shared=False)
    parts = jax.tree.map(lambda a: lax.index_in_dim(a, 0, axis % a.ndim, keepdims=False), parts)
    return Drawn(first, parts, is_shared=True)


def step(batch: Batch, at: Iterate, clock: Array, drawn: Drawn) -> Move:
    """Each run's step on the minibatch of step `clock`."""
    take = partial(lax.dynamic_index_in_dim, index=clock - drawn.first, keepdims=False)

    def on_parts(run: Run, at: Iterate, parts: Any = drawn.parts) -> Move:
        return run.step(at, clock, jax.tree.map(take, parts))

    return batch.each(on_parts, at, *[] if drawn.is_shared else [drawn.parts], often=True)
