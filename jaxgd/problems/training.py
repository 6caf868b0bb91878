"""A loss that changes from step to step: with minibatches, random keys or a model's state."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd import checks, tracing, trees
from jaxgd.oracle import Evaluation
from jaxgd.problems.pytree import Objective
from jaxgd.trees import Params

_ROWS, _STEP_KEYS, _PASS_KEYS = range(3)  # independent streams of random numbers
_FEW_ROWS = 256  # so many are judged whole
_LEAST_ROWS = 128  # in a sample
_SAMPLE_ROWS, _SAMPLE_BATCHES = 1024, 32  # a default sample holds at most the larger of these
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and fall in with no period of the data


def _has_rows(leaf: Any) -> bool:
    return eqx.is_array(leaf) and leaf.ndim > 0


def _rows_of(args: Any) -> int:
    return next((len(leaf) for leaf in jax.tree.leaves(args) if _has_rows(leaf)), 0)


class _TracedLoss(eqx.Module):
    """The loss, traced for each number of rows that it will be given."""

    by_rows: dict[int, Callable[..., Any]]
    carried: list[Any]  # the arrays in x that are not optimised

    def __call__(self, x: Params, *data: Any, **given: Any) -> Any:
        return self.by_rows[_rows_of(data)](x, self.carried, data, given)


class Sample(eqx.Module):
    """The rows on which a run is judged: the first `count` batches of `rows`."""

    rows: Any
    count: Any


class Training(Objective):
    """See `objective`. As a function it is the mean over `sample`, under fixed keys.

    Attributes:
        sample: None for all the data.
    """

    seed: Array
    state: Any
    batch_size: int | None = eqx.field(static=True)
    takes_key: bool = eqx.field(static=True)
    evaluation_rows: int | None = eqx.field(static=True)
    sample: Sample | None = None

    def __check_init__(self) -> None:
        lengths = sorted({len(leaf) for leaf in jax.tree.leaves(self.args) if _has_rows(leaf)})
        if self.batch_size is not None and len(lengths) != 1:
            raise ValueError(
                "batch_size cuts every array in args along its first axis, so they need one "
                f"length, but they have {lengths or 'none'}; close over those that are not data"
            )
        if self.batch_size is not None and self.batch_size > lengths[0]:
            raise ValueError(f"batch_size is {self.batch_size}, but args has {lengths[0]} rows")

    @property
    def rows(self) -> int:
        return _rows_of(self.args)

    @property
    def batches(self) -> Any:
        """How many batches one evaluation takes."""
        if self.sample is not None:
            return self.sample.count
        return 1 if self.batch_size is None else self.rows // self.batch_size

    @property
    def is_deterministic(self) -> bool:
        return not self.takes_key

    @property
    def model_state(self) -> Any:
        return jax.tree.map(_as_array, self.state)

    def with_state(self, state: Any) -> Self:
        return dataclasses.replace(self, state=state)

    def sampled_for(self, steps: Any) -> Self:
        """With a sample on which judging a run's start and end costs little beside its steps."""
        size = self.batch_size
        if size is None:
            return self
        if self.evaluation_rows is not None:
            count = most = max(2, math.ceil(self.evaluation_rows / size))
            whole = most * size >= self.rows
        else:
            most = max(_SAMPLE_BATCHES, _SAMPLE_ROWS // size)
            steps = 16 * most if checks.is_traced(steps) else int(steps)
            count = min(max(steps // 32, math.ceil(_LEAST_ROWS / size), 2), most)
            whole = self.rows <= _FEW_ROWS or self.batches <= max(steps // 8, count)
        if whole:
            return self
        rows = (np.arange(most * size) * _GOLDEN % 1 * self.rows).astype(np.int32)
        return dataclasses.replace(self, sample=Sample(rows.reshape(most, size), np.int32(count)))

    def traced(self, x: Params = None) -> Self:
        if isinstance(self.fn, _TracedLoss):
            return self
        x, state = self.start if x is None else x, self.model_state
        (carried, outline), (data, skeleton) = trees.split(self.carried), trees.split(self.args)
        given = {"key": jax.eval_shape(jax.random.key, 0)} if self.takes_key else {}
        given |= {} if state is None else {"state": state}

        def loss(x: Params, carried: Any, data: Any, given: Any) -> Any:
            fn, has_state = jax.tree_util.Partial(self.fn, **given), state is not None
            batch = Objective(outline.fill(carried), fn, skeleton.fill(data), has_aux=has_state)
            value, after = batch.value_and_aux(x)
            if len({jax.tree.structure(tree) for tree in (after, state)}) > 1:
                raise TypeError("fn must return a state with the structure of the one it is given")
            return (value, trees.cast_like(after, state)) if has_state else value

        def cut(leaf: Any, rows: int) -> Any:
            if self.batch_size is None or not _has_rows(leaf):
                return leaf
            return jax.eval_shape(_take, leaf, np.zeros(rows, np.int32))

        size = self.batch_size or self.rows
        rest = 0 if self.batch_size is None or self.sample is not None else self.rows % size
        traces = {
            rows: tracing.trace_to_differentiate(
                loss, x, carried, tuple(cut(leaf, rows) for leaf in data), given
            )
            for rows in {size, size + rest}
        }
        return self._with_loss(_TracedLoss(traces, carried), data, state=state)

    def _key(self, stream: int, count: Any) -> Array:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), stream), count)

    def _on(self, rows: Any, key: Array) -> Objective:
        """The plain objective of these rows. Its auxiliary output is the next state."""
        given = {"key": key} if self.takes_key else {}
        given |= {} if self.state is None else {"state": self.state}
        args = self.args
        if rows is not None:
            args = jax.tree.map(lambda a: _take(a, rows) if _has_rows(a) else a, args)
        return Objective(self.x0, _Given(self.fn, given), args, has_aux=self.state is not None)

    def for_step(self, step: Array) -> Objective:
        """What this step sees. It depends on the seed and the step alone."""
        rows = None
        if self.batch_size is not None:
            shape = (self.batch_size,)
            rows = jax.random.randint(self._key(_ROWS, step), shape, 0, self.rows, jnp.int32)
        return self._on(rows, self._key(_STEP_KEYS, step))

    def _fold(self, fn: Callable[[Objective], Any]) -> tuple[Any, Any]:
        """Over the sample's batches, the mean of what `fn` gives first and the most of the rest."""
        if self.batch_size is None:
            return fn(self._on(None, self._key(_PASS_KEYS, 0)))
        size, count, sample = self.batch_size, self.batches, self.sample
        like = jax.eval_shape(lambda: fn(self.for_step(jnp.int32(0))))

        def add(totals: Any, index: Any, extra: Any = ()) -> Any:
            if sample is None:
                # Strided, so that data sorted by label still gives batch norm mixed batches.
                rows = index + count * np.arange(size, dtype=np.int32)
                rows = jnp.append(rows, np.asarray(extra, np.int32))
                share = len(rows) / self.rows
            else:
                rows, share = jnp.asarray(sample.rows)[index], 1 / count.astype(float)
            mean, most = fn(self._on(rows, self._key(_PASS_KEYS, index)))
            mean = trees.add_scaled(totals[0], share, trees.cast_like(mean, totals[0]))
            return mean, jax.tree.map(jnp.maximum, totals[1], most)

        def add_if_due(index: Array, totals: Any) -> Any:
            return lax.cond(index < count, add, lambda totals, _: totals, totals, index)

        # Summed in bfloat16, the later batches would be lost to rounding.
        totals = jax.tree.map(lambda a: jnp.zeros_like(a, np.promote_types(a.dtype, "f4")), like)
        if sample is not None:  # a loop of a fixed length has a derivative in reverse mode
            totals = lax.fori_loop(np.int32(0), np.int32(len(sample.rows)), add_if_due, totals)
        else:
            # Rows left over join a whole batch: one row alone has no variance to normalise by.
            rest = range(count * size, self.rows)
            totals = add(totals, np.int32(0), rest) if rest else totals
            first = np.int32(bool(rest))
            totals = lax.fori_loop(first, np.int32(count), lambda i, t: add(t, i), totals)
        return trees.cast_like(totals, like)

    def value(self, x: Params) -> Array:
        return self._fold(lambda batch: (batch.value(x), None))[0]

    def evaluate(self, x: Params) -> Evaluation:
        return self._fold(lambda batch: (batch.evaluate(x), None))[0]

    def hvp(self, x: Params, v: Params) -> Params:
        return self._fold(lambda batch: (batch.hvp(x, v), None))[0]

    def evaluate_with_noise(self, x: Params) -> tuple[Array, Array, Array]:
        """The value, the gradient as one vector, and the largest norm of a batch's gradient."""

        def read(batch: Objective) -> tuple[Any, Array]:
            value, grad = batch.evaluate(x)
            grad = lax.optimization_barrier(trees.flat(grad))
            return (value, grad), trees.norm(grad)

        (value, grad), noise = self._fold(read)
        draws = self.takes_key or self.batch_size is not None
        if draws and self.sample is None and self.batches == 1:  # one batch shows no noise
            noise = jnp.maximum(noise, read(self.for_step(jnp.int32(0)))[1])
        return value, grad, noise


class _Given(eqx.Module):
    """A loss with its key and its state. Unlike a `Partial`, it hides no leaf of `fn`."""

    fn: Callable[..., Any]
    given: dict[str, Any]

    def __call__(self, *args: Any) -> Any:
        return self.fn(*args, **self.given)


def _take(array: Any, rows: Any) -> Array:
    array = jnp.asarray(array)
    if not trees.is_sharded(array):
        return array[rows]
    sharding = jax.typeof(array).sharding
    if len(rows) % sharding.mesh.size:  # a batch that the devices cannot share is copied to each
        sharding = sharding.update(spec=jax.P(None, *sharding.spec[1:]))
    return array.at[rows].get(out_sharding=sharding)


def _as_array(leaf: Any) -> Any:
    return leaf if isinstance(leaf, Array) else np.asarray(leaf, jnp.result_type(leaf))


def as_seed(seed: Any) -> Any:
    """An array, so that a new seed compiles nothing."""
    seed = checks.whole_number("seed", seed, 0)
    return seed.astype(jnp.uint32) if checks.is_traced(seed) else np.asarray(seed, np.uint32)
