"""Where each step's data comes from, and the sample on which a run is judged.

The sample depends on the data alone. Runs with any seed, budget or batch size can therefore be
compared, and a run that goes on is judged as if it had never stopped.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd import capacity, checks, tracing, trees

Args: TypeAlias = tuple[Any, ...]

SAMPLE_ROWS = 256
ROWS, STEP_KEYS, SAMPLE_KEYS, SAMPLE_DRAWS = range(4)
"""Independent streams of random numbers."""
_MOST_SOURCE_BATCHES = 32  # in a default sample, since the first axis of theirs may not be rows
_WINDOW_BYTES, _LONGEST_WINDOW = 2**24, 256
_SHUFFLE_ROUNDS = 48
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and fall in with no period of the data


def key_for(seed: Any, stream: int, count: Any) -> Array:
    """Always of Threefry: under `vmap`, what `rbg` draws for one key depends on the others."""
    key = jax.random.key(seed, impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(key, stream), count)


def has_rows(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | Array | jax.ShapeDtypeStruct) and leaf.ndim > 0


def rows_of(args: Any) -> int:
    """The length of the first array."""
    return next((leaf.shape[0] for leaf in jax.tree.leaves(args) if has_rows(leaf)), 0)


class Batches(eqx.Module):
    """How the arguments of the loss change from step to step. Here they do not.

    Attributes:
        size: the rows that a step sees.
        count: the batches in the sample.
    """

    size: ClassVar[int | None] = None
    count: ClassVar[int] = 1

    @property
    def is_whole(self) -> bool:
        """Whether the sample is all the data."""
        return True

    def for_step(self, args: Args, seed: Any, step: Any) -> Args:
        return args

    def of_sample(self, args: Args, index: Any) -> Args:
        return args

    def long_batch(self, args: Args) -> tuple[Args, float] | None:
        """The sample's first batch if it is longer than the others, and by what factor."""
        return None

    def shapes(self, args: Args) -> dict[int, Args]:
        """Those of all the arguments that the loss will get, by their number of rows."""
        return {rows_of(args): args}

    def sampled(self, rows: int | None) -> Self:
        """With a sample of so many rows, or the default one, where it had all the data."""
        return self

    def in_whole_batches(self) -> Self | None:
        """With a sample whose batches are all of a step's size; None if that cannot be."""
        return None

    def traced(self) -> Self:
        return self


class Rows(Batches):
    """Rows of every array in `args`.

    Attributes:
        total: how many they have.
        replace: they are drawn with replacement, and not in shuffled epochs.
        sample: the numbers of its rows; None for all.
    """

    size: int = eqx.field(static=True)  # type: ignore[misc]
    total: int = eqx.field(static=True)
    replace: bool = eqx.field(static=True)
    sample: Any = None

    @classmethod
    def of(cls, batch_size: Any, total: int, replace: bool) -> "Rows":
        size = checks.size("batch_size", batch_size)
        if size > total and not replace:
            raise ValueError(f"batch_size is {size}, but an epoch has only {total} rows")
        return cls(size, total, bool(replace))

    @property
    def is_whole(self) -> bool:
        return self.sample is None

    @property
    def _judged(self) -> int:
        return self.total if self.sample is None else len(self.sample)

    @property
    def _judged_at_once(self) -> int:
        """A size near a step's that divides the sample, which spares compiling a second one."""
        most = min(self.size, self._judged // (1 if self.is_whole else 2))
        return next((n for n in range(most, most // 2, -1) if self._judged % n == 0), most)

    @property
    def count(self) -> int:  # type: ignore[override]
        return self._judged // self._judged_at_once

    def drawn(self, seed: Any, step: Any) -> Array:
        """The numbers of the rows that a step sees."""
        if self.replace:
            key = key_for(seed, ROWS, step)
            return jax.random.randint(key, (self.size,), 0, self.total, jnp.int32)
        epoch, place = jnp.divmod(jnp.int32(step), self.total // self.size)
        places = place * self.size + np.arange(self.size, dtype=np.int32)
        return _shuffled(key_for(seed, ROWS, epoch), places, self.total)

    def for_step(self, args: Args, seed: Any, step: Any) -> Args:
        return take_rows(args, self.drawn(seed, step))

    def _at(self, args: Args, places: Any) -> Args:
        return take_rows(args, places if self.sample is None else jnp.asarray(self.sample)[places])

    def _places(self, index: Any) -> Any:
        """Strided, so that data sorted by label still gives batch norm mixed batches."""
        return index + self.count * np.arange(self._judged_at_once, dtype=np.int32)

    def of_sample(self, args: Args, index: Any) -> Args:
        return self._at(args, self._places(index))

    def long_batch(self, args: Args) -> tuple[Args, float] | None:
        """Rows left over join a whole batch: one row alone has no variance to normalise by."""
        rest = np.arange(self.count * self._judged_at_once, self._judged, dtype=np.int32)
        places = np.append(self._places(np.int32(0)), rest)
        return (self._at(args, places), len(places) / self._judged_at_once) if rest.size else None

    def shapes(self, args: Args) -> dict[int, Args]:
        usual = self._judged_at_once
        sizes = {self.size, usual, usual + self._judged % usual}
        return {n: jax.eval_shape(take_rows, args, np.zeros(n, np.int32)) for n in sizes}

    def sampled(self, rows: int | None) -> Self:
        """One row from each of so many equal stretches of the data."""
        rows = max(2, rows or SAMPLE_ROWS)
        if rows >= self.total:
            return dataclasses.replace(self, sample=None)
        bounds = np.arange(rows + 1, dtype=np.int64) * self.total // rows
        within = np.arange(rows) * _GOLDEN % 1 * np.diff(bounds)
        return dataclasses.replace(self, sample=(bounds[:-1] + within.astype(int)).astype(np.int32))

    def in_whole_batches(self) -> Self | None:
        rows = self.size * max(2, math.ceil(self._judged / self.size))
        return None if self.is_whole or rows == self._judged else self.sampled(rows)


def take_rows(args: Args, rows: Any) -> Args:
    def take(array: Any) -> Array:
        array = jnp.asarray(array)
        if not trees.is_sharded(array):
            return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
        sharding = jax.typeof(array).sharding
        if len(rows) % sharding.mesh.size:  # a batch that the devices cannot share is copied
            sharding = sharding.update(spec=jax.P(None, *sharding.spec[1:]))
        return array.at[rows].get(out_sharding=sharding)

    return jax.tree.map(lambda leaf: take(leaf) if has_rows(leaf) else leaf, args)


def _shuffled(key: Array, places: Array, total: int) -> Array:
    """Where a random permutation of range(total) takes some places, at a cost free of `total`.

    This is the swap-or-not shuffle. Each round pairs off all places, and tosses a coin for each
    pair to swap it or not.
    """
    pivots, salts = jax.random.bits(key, (2, _SHUFFLE_ROUNDS), jnp.uint32)
    pivots, size = pivots % np.uint32(total), np.uint32(total)

    def swap_or_not(own: Array, chance: tuple[Array, Array]) -> tuple[Array, None]:
        other = chance[0] - own + jnp.where(own > chance[0], size, np.uint32(0))
        coin = jnp.maximum(own, other) ^ chance[1]
        for factor in np.array([0x85EBCA6B, 0xC2B2AE35], np.uint32):  # MurmurHash3's mixing
            coin = (coin ^ (coin >> 16)) * factor
        return jnp.where(coin >> 31 == 1, other, own), None

    return lax.scan(swap_or_not, places.astype(jnp.uint32), (pivots, salts))[0].astype(jnp.int32)


class _FromSource(Batches):
    """The user's own batches. They come before `args`, which stay as they are."""

    size: int | None = eqx.field(static=True)  # type: ignore[misc]
    count: int = eqx.field(static=True)  # type: ignore[misc]

    @property
    def is_whole(self) -> bool:
        return False

    def shapes(self, args: Args) -> dict[int, Args]:
        batch = jax.eval_shape(lambda: self.of_sample((), np.int32(0)))
        return super().shapes((*batch, *args))


def _size_and_count(batch: Args, evaluation_rows: int | None) -> tuple[int | None, int]:
    size = rows_of(batch)
    count = math.ceil((evaluation_rows or SAMPLE_ROWS) / max(size, 1))
    return size or None, max(2, count if evaluation_rows else min(count, _MOST_SOURCE_BATCHES))


def _as_args(batch: Any) -> Args:
    """A tuple or a list is the arguments, and anything else is the only one."""
    return tuple(batch) if type(batch) in (tuple, list) else (batch,)


def _draw(source: Callable[..., Any], step: Any, key: Array) -> Args:
    return jax.tree.map(jnp.asarray, _as_args(source(step, key)))


def _step_and_key() -> tuple[Any, Any]:
    return jax.ShapeDtypeStruct((), np.int32), jax.eval_shape(lambda: key_for(0, 0, 0))


class Drawn(_FromSource):
    """What a pure function makes of the step and a key. The sample has the same keys for all."""

    draw: Callable[..., Args]

    @classmethod
    def of(cls, source: Callable[..., Any], evaluation_rows: int | None) -> "Drawn":
        draw = jax.tree_util.Partial(_draw, trees.as_pytree(source))
        batch = jax.eval_shape(lambda *given: draw(*given), *_step_and_key())
        return cls(*_size_and_count(batch, evaluation_rows), draw)

    def for_step(self, args: Args, seed: Any, step: Any) -> Args:
        return *self.draw(jnp.int32(step), key_for(seed, ROWS, step)), *args

    def of_sample(self, args: Args, index: Any) -> Args:
        return *self.draw(jnp.int32(index), key_for(0, SAMPLE_DRAWS, index)), *args

    def traced(self) -> Self:
        return dataclasses.replace(self, draw=tracing.trace(self.draw, *_step_and_key()))


class Source:
    """A re-iterable of batches on the host, read pass after pass.

    It is a leaf that compares by the identity of the iterable, and that a digest cannot see.
    """

    def __init__(self, iterable: Iterable[Any]) -> None:
        if isinstance(iterable, Iterator):
            raise TypeError(
                "batches is an iterator, which can be read only once, but every run needs it from "
                "the start: pass a list, a data loader, or any object whose __iter__ starts anew"
            )
        self._iterable, first = iterable, next(iter(iterable), None)
        if first is None:
            raise ValueError("batches is empty")
        self.first = self._on_host(first)
        fitting = _WINDOW_BYTES // max(1, capacity.nbytes(self.first))
        self.length = min(max(1, fitting), _LONGEST_WINDOW)

    def __hash__(self) -> int:
        return id(self._iterable)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Source) and self._iterable is other._iterable

    def __repr__(self) -> str:
        return "Source()"

    @staticmethod
    def _on_host(batch: Any) -> Args:
        def copied(leaf: Any) -> np.ndarray:  # a loader may fill one buffer again and again
            array = np.asarray(leaf)
            if array.dtype.kind in "OSU":
                raise TypeError(f"batches must hold arrays of numbers, but one holds {leaf!r}")
            return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))

        return jax.tree.map(copied, _as_args(batch))

    def _one_pass(self) -> Iterator[Args]:
        """A last batch with fewer rows is left out, since a step is compiled for one shape."""
        wanted, short = jax.tree.map(np.shape, self.first), None
        for batch in map(self._on_host, self._iterable):
            shapes = jax.tree.map(np.shape, batch)
            if short is not None or (shapes != wanted and rows_of(batch) >= rows_of(self.first)):
                raise ValueError(
                    f"batches must all have the shapes of the first, {wanted}, but one has "
                    f"{short or shapes}; pad them"
                )
            if shapes == wanted:
                yield batch
            else:
                short = shapes

    def batches(self) -> Iterator[Args]:
        """That of each step, without end."""
        while True:
            batch = None
            for batch in self._one_pass():
                yield batch
            if batch is None:
                raise ValueError("batches came up empty when read again: it must be re-iterable")

    def stacked(self, batches: Iterable[Args]) -> Args:
        def stack(first: np.ndarray, *leaves: np.ndarray) -> np.ndarray:
            return np.stack(leaves, dtype=first.dtype)

        return jax.tree.map(stack, self.first, *batches)

    def windows(self, step: int = 0) -> Iterator[Args]:
        """`length` batches at a time, from the window that holds this step."""
        batches = itertools.islice(self.batches(), step - step % self.length, None)
        while True:
            yield self.stacked(itertools.islice(batches, self.length))


class Window(_FromSource):
    """Batches from the host. Step k reads row k mod `length`, and the host swaps them in time.

    Attributes:
        stacked: `length` batches along a new first axis.
        sample: the first `count` batches of the source, likewise.
        source: None once the host has begun to feed the run.
    """

    length: int = eqx.field(static=True)
    stacked: Args
    sample: Args
    source: Source | None

    @classmethod
    def of(cls, iterable: Iterable[Any], evaluation_rows: int | None) -> "Window":
        source = Source(iterable)
        size, count = _size_and_count(source.first, evaluation_rows)
        first = list(itertools.islice(source.batches(), max(count, source.length)))
        stacked, sample = (source.stacked(first[:n]) for n in (source.length, count))
        return cls(size, count, source.length, stacked, sample, source)

    def for_step(self, args: Args, seed: Any, step: Any) -> Args:
        return *_row(self.stacked, step % self.length), *args

    def of_sample(self, args: Args, index: Any) -> Args:
        return *_row(self.sample, index), *args


def _row(stacked: Args, index: Any) -> Args:
    return jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, index, 0, False), stacked)
