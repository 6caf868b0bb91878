"""A loss that changes from step to step: with minibatches, random keys or a model's state."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd import checks, tracing, trees
from jaxgd.oracle import Evaluation
from jaxgd.problems.base import Problem
from jaxgd.problems.batches import (
    SAMPLE_KEYS,
    STEP_KEYS,
    Args,
    Batches,
    Rows,
    Source,
    Window,
    key_for,
    rows_of,
    take_rows,
)
from jaxgd.problems.pytree import Objective
from jaxgd.trees import Params

_GLIMPSE_ROWS = 32


class _TracedLoss(eqx.Module):
    """The loss, traced for each number of rows that it will be given."""

    by_rows: dict[int, Callable[..., Any]]
    carried: list[Any]  # the arrays in x that are not optimised

    def __call__(self, x: Params, *data: Any, **given: Any) -> Any:
        return self.by_rows[rows_of(data)](x, self.carried, data, given)


class Extent(NamedTuple):
    """How many of the sample's batches a run is judged on, and the most that any in its tile is."""

    own: Array
    longest: Array


class Training(Objective):
    """See `objective`. As a function it is the mean over the sample, under fixed keys.

    Attributes:
        skips_bad_batches: that mean leaves out the batches on which the loss is not finite.
    """

    seed: Array
    batches: Batches
    state: Any = None
    takes_key: bool = eqx.field(default=False, static=True)
    evaluation_rows: int | None = eqx.field(default=None, static=True)
    skips_bad_batches: bool = eqx.field(default=False, static=True)

    @property
    def batch_size(self) -> int | None:
        return self.batches.size

    @property
    def evaluation_cost(self) -> int:
        """That of the mean over the sample, in steps."""
        return self.batches.count

    @property
    def glimpse(self) -> int:
        """How many of the sample's batches are enough to show the size of a gradient."""
        count = self.batches.count
        if self.batches.is_whole:
            return count
        return min(count, max(2, math.ceil(_GLIMPSE_ROWS / (self.batch_size or _GLIMPSE_ROWS))))

    @property
    def is_deterministic(self) -> bool:
        return not self.takes_key and (self.batches.is_whole or isinstance(self.batches, Rows))

    @property
    def model_state(self) -> Any:
        return jax.tree.map(_as_array, self.state)

    def with_state(self, state: Any) -> Self:
        return dataclasses.replace(self, state=state)

    @property
    def source(self) -> Source | None:
        return self.batches.source if isinstance(self.batches, Window) else None

    def with_window(self, stacked: Args) -> Self:
        """With these batches of its `source`, and no longer the source itself."""
        batches: Any = self.batches
        batches = dataclasses.replace(batches, stacked=stacked, source=None)
        return dataclasses.replace(self, batches=batches)

    def sampled(self) -> Self:
        return dataclasses.replace(self, batches=self.batches.sampled(self.evaluation_rows))

    def batch(self, step: Any) -> Args:
        """The arguments that the loss gets at this step, counted from 0."""
        return self.batches.for_step(self.args, self.seed, step)

    def key(self, step: Any) -> Array:
        """The key that it gets there, if it takes one."""
        return key_for(self.seed, STEP_KEYS, step)

    def drawn(self, step: Array, sharing: int) -> Any:
        """The small part of a step's minibatch that is worth making ahead, for so many runs."""
        return self.batches.drawn(self.seed, step) if isinstance(self.batches, Rows) else None

    def for_step(self, step: Array, drawn: Any = None) -> Problem:
        args = self.batch(step) if drawn is None else take_rows(self.args, drawn)
        return self._on(args, STEP_KEYS, step)

    def _on(self, args: Args, stream: int, count: Any) -> Problem:
        """The plain problem of one batch. `state_and_aux` takes its auxiliary output apart."""
        given = {"key": key_for(self.seed, stream, count)} if self.takes_key else {}
        given |= {} if self.state is None else {"state": self.state}
        has_more = self.has_aux or self.state is not None
        return Objective(self.x0, _Given(self.fn, given), args, has_aux=has_more)

    def state_and_aux(self, more: Any) -> tuple[Any, Any]:
        """From what the loss returns beside its value."""
        if self.state is None or not self.has_aux:
            return (None, more) if self.state is None else (more, None)
        if not (isinstance(more, tuple | list) and len(more) == 2):
            raise TypeError("with has_aux and a state, fn must return (value, (next_state, aux))")
        return more[0], more[1]

    def traced(self, x: Params = None) -> Self:
        if isinstance(self.fn, _TracedLoss):
            return self
        try:
            return self._with_traces(x)
        except (TypeError, ValueError):  # the loss may have the size of a step's batch built in
            if (batches := self.batches.in_whole_batches()) is None:
                raise
        return dataclasses.replace(self, batches=batches)._with_traces(x)

    def _with_traces(self, x: Params) -> Self:
        x, state = self.start if x is None else x, self.model_state
        (carried, outline), (data, skeleton) = trees.split(self.carried), trees.split(self.args)
        given = {"key": jax.eval_shape(lambda: key_for(0, 0, 0))} if self.takes_key else {}
        given |= {} if state is None else {"state": state}
        has_more, batches = self.has_aux or state is not None, self.batches.traced()

        def loss(x: Params, carried: Any, args: Args, given: Any) -> Any:
            own = len(args) - len(data)
            args, fn = (*args[:own], *skeleton.fill(args[own:])), _Given(self.fn, given)
            batch = Objective(outline.fill(carried), fn, args, has_aux=has_more)
            value, more = batch.value_and_aux(x)
            if state is None:
                return (value, more) if has_more else value
            after, aux = self.state_and_aux(more)
            if len({jax.tree.structure(tree) for tree in (after, state)}) > 1:
                raise TypeError("fn must return a state with the structure of the one it is given")
            after = trees.cast_like(after, state)
            return value, (after, aux) if self.has_aux else after

        traces = {
            rows: tracing.trace_to_differentiate(loss, x, carried, args, given)
            for rows, args in batches.shapes(tuple(data)).items()
        }
        return self._with_loss(_TracedLoss(traces, carried), data, state=state, batches=batches)

    def _fold(self, fn: Callable[[Any], Any], extent: Extent | None = None) -> tuple[Any, Any]:
        """Over the sample's batches, the mean of what `fn` gives first and the most of the rest."""
        batches = self.batches

        def read(index: Any, args: Args | None = None) -> Any:
            args = batches.of_sample(self.args, index) if args is None else args
            return fn(self._on(args, SAMPLE_KEYS, index))

        def add(index: Any, totals: Any, args: Args | None = None, weight: float = 1) -> Any:
            mean, most = read(index, args)
            mean = trees.cast_like(mean, totals[0])
            added = trees.add_scaled(totals[0], weight / batches.count, mean)
            more = added, jax.tree.map(jnp.maximum, totals[1], most), totals[2] + weight
            counts = [] if extent is None else [index < extent.own]
            counts += [jnp.isfinite(trees.max_abs(mean))] if self.skips_bad_batches else []
            if not counts:
                return more
            return trees.where(functools.reduce(jnp.logical_and, counts), more, totals)

        if batches.count == 1 and batches.long_batch(self.args) is None:
            return read(np.int32(0))
        like = jax.eval_shape(read, np.int32(0))
        # Summed in bfloat16, the later batches would be lost to rounding.
        totals = jax.tree.map(lambda a: jnp.zeros_like(a, np.promote_types(a.dtype, "f4")), like)
        totals, first = (*totals, jnp.zeros((), trees.real_dtype(totals))), np.int32(0)
        if long := batches.long_batch(self.args):
            totals, first = add(first, totals, *long), np.int32(1)
        last = np.int32(batches.count) if extent is None else extent.longest
        mean, most, weight = lax.fori_loop(first, last, add, totals)
        return trees.cast_like((trees.scale(batches.count / weight, mean), most), like)

    def value(self, x: Params) -> Array:
        return self._fold(lambda batch: (batch.value(x), None))[0]

    def evaluate(self, x: Params) -> Evaluation:
        return self._fold(lambda batch: (batch.evaluate(x), None))[0]

    def hvp(self, x: Params, v: Params) -> Params:
        return self._fold(lambda batch: (batch.hvp(x, v), None))[0]

    def auxiliary(self, params: Params) -> Any:
        """Each number in it is a mean over the sample, and each array is its first batch's."""
        if not self.has_aux:
            return None

        def aux(batch: Any) -> Any:
            return self.state_and_aux(batch.value_and_aux(params)[1])[1]

        def is_one_number(leaf: Any) -> bool:
            return eqx.is_array_like(leaf) and not np.ndim(leaf)

        def numbers(batch: Any) -> tuple[Any, None]:
            return trees.as_floats(tuple(filter(is_one_number, jax.tree.leaves(aux(batch))))), None

        first = aux(self._on(self.batches.of_sample(self.args, np.int32(0)), SAMPLE_KEYS, 0))
        if not any(map(is_one_number, jax.tree.leaves(first))):
            return first
        means = iter(self._fold(numbers)[0])
        return jax.tree.map(lambda leaf: next(means) if is_one_number(leaf) else leaf, first)

    def evaluate_with_noise(self, x: Params, extent: Extent | None) -> tuple[Array, Array, Array]:
        """The value, the gradient as one vector, and the largest norm of a batch's gradient."""

        def read(batch: Problem) -> tuple[Any, Array]:
            value, grad = batch.evaluate(x)
            grad = lax.optimization_barrier(trees.flat(grad))
            return (value, grad), trees.norm(grad)

        (value, grad), noise = self._fold(read, extent)
        if self.batches.count == 1 and (self.takes_key or self.batch_size is not None):
            noise = jnp.fmax(noise, read(self.for_step(jnp.int32(0)))[1])  # one batch shows none
        return value, grad, noise


class _Given(eqx.Module):
    """A loss with its key and its state. Unlike a `Partial`, it hides no leaf of `fn`."""

    fn: Callable[..., Any]
    given: dict[str, Any]

    def __call__(self, *args: Any) -> Any:
        return self.fn(*args, **self.given)


def _as_array(leaf: Any) -> Any:
    return leaf if isinstance(leaf, Array) else np.asarray(leaf, jnp.result_type(leaf))


def as_seed(seed: Any) -> Any:
    """An array, so that a new seed compiles nothing."""
    seed = checks.whole_number("seed", seed, 0)
    return seed.astype(jnp.uint32) if checks.is_traced(seed) else np.asarray(seed, np.uint32)
