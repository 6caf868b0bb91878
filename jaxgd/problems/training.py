"""A loss that changes from step to step: with minibatches, random keys or a model's state."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxgd import checks, trees
from jaxgd.oracle import Evaluation
from jaxgd.problems.pytree import Objective
from jaxgd.trees import Params

_ROWS, _STEP_KEYS, _PASS_KEYS = range(3)  # independent streams of random numbers


def _has_rows(leaf: Any) -> bool:
    return eqx.is_array(leaf) and leaf.ndim > 0


class Training(Objective):
    """See `objective`. As a function it is the mean over all the data, under fixed keys."""

    seed: Array
    state: Any
    batch_size: int | None = eqx.field(static=True)
    takes_key: bool = eqx.field(static=True)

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
        return next(len(leaf) for leaf in jax.tree.leaves(self.args) if _has_rows(leaf))

    @property
    def batches(self) -> int:
        """How many whole ones the data holds."""
        return 1 if self.batch_size is None else self.rows // self.batch_size

    def with_state(self, state: Any) -> Self:
        return dataclasses.replace(self, state=state)

    def _key(self, stream: int, count: Any) -> Array:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), stream), count)

    def _on(self, rows: Any, key: Array) -> Objective:
        """The plain objective of these rows. Its auxiliary output is the next state."""
        given = {"key": key} if self.takes_key else {}
        given |= {} if self.state is None else {"state": self.state}
        args = self.args
        if rows is not None:
            args = jax.tree.map(lambda a: jnp.asarray(a)[rows] if _has_rows(a) else a, args)
        fn = jax.tree_util.Partial(self.fn, **given)
        return Objective(self.x0, fn, args, has_aux=self.state is not None)

    def sample(self, step: Array) -> Objective:
        """What this step sees. It depends on the seed and the step alone."""
        rows = None
        if self.batch_size is not None:
            shape = (self.batch_size,)
            rows = jax.random.randint(self._key(_ROWS, step), shape, 0, self.rows, jnp.int32)
        return self._on(rows, self._key(_STEP_KEYS, step))

    def _fold(self, fn: Callable[[Objective, float], Any], combine: Callable[..., Any]) -> Any:
        """`fn(batch, its share of the rows)`, combined over one pass through the data."""
        if self.batch_size is None:
            return fn(self._on(None, self._key(_PASS_KEYS, 0)), 1.0)
        size, count = self.batch_size, self.batches

        def batch(index: Any, extra: Any = ()) -> Any:
            # Strided, so that data sorted by label still gives batch norm mixed batches.
            rows = index + count * np.arange(size, dtype=np.int32)
            rows = jnp.append(rows, np.asarray(extra, np.int32))
            return fn(self._on(rows, self._key(_PASS_KEYS, index)), len(rows) / self.rows)

        # Rows left over join a whole batch: alone, one row would have no variance to normalise by.
        rest = range(count * size, self.rows)
        if rest:
            first = batch(np.int32(0), rest)
        else:
            first = optax.tree.zeros_like(jax.eval_shape(batch, np.int32(0)))
        indices = jnp.arange(1 if rest else 0, count, dtype=jnp.int32)
        return lax.scan(lambda t, i: (jax.tree.map(combine, t, batch(i)), None), first, indices)[0]

    def _mean(self, fn: Callable[[Objective], Any]) -> Any:
        def weighted(batch: Objective, share: float) -> Any:
            # Summed in bfloat16, the later batches would be lost to rounding.
            wide = jax.tree.map(lambda a: a.astype(np.promote_types(a.dtype, "f4")), fn(batch))
            return trees.scale(share, wide)

        like = jax.eval_shape(lambda: fn(self.sample(jnp.int32(0))))
        return jax.tree.map(lambda a, b: a.astype(b.dtype), self._fold(weighted, jnp.add), like)

    def value(self, x: Params) -> Array:
        return self._mean(lambda batch: batch.value(x))

    def evaluate(self, x: Params) -> Evaluation:
        return self._mean(lambda batch: batch.evaluate(x))

    def hvp(self, x: Params, v: Params) -> Params:
        return self._mean(lambda batch: batch.hvp(x, v))

    def largest_gradient(self, x: Params) -> Array:
        """Over the batches of a pass and the first step's: the norm that noise alone can give."""

        def norm(batch: Objective, _: float = 1) -> Array:
            return trees.norm(batch.evaluate(x).grad)

        return jnp.maximum(self._fold(norm, jnp.maximum), norm(self.sample(jnp.int32(0))))


def as_seed(seed: Any) -> Array:
    """An array, so that a new seed compiles nothing."""
    seed = checks.whole_number("seed", seed, 0)
    return seed.astype(jnp.uint32) if checks.is_traced(seed) else jnp.asarray(np.uint32(seed))
