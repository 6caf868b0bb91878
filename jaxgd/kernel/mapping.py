"""`vmap` as one GPU kernel."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgd.kernel.arrays import Places, is_spread, require_small, share
from jaxgd.kernel.code import Code, Unsupported
from jaxgd.kernel.translate import Translator

_LARGEST_ARGUMENT = 512  # registers of a thread


class Rows(NamedTuple):
    """An argument of which run i has `table[rows[i]]`."""

    table: Array
    rows: Array


def runs_on(device: Any) -> bool:
    """Whether this is a card that Mosaic GPU compiles for: NVIDIA's, from Ampere on."""
    generation = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "gpu" and generation.isdigit() and int(generation) >= 8


def registers(tree: Any, lanes: int) -> int:
    """How many registers of 32 bits each of a run's threads needs for these arrays."""
    return sum(
        math.prod(share(leaf.shape, lanes)) * math.ceil(leaf.dtype.itemsize / 4)
        for leaf in jax.tree.leaves(tree)
    )


def map_runs(fn: Callable[..., Any], runs: int, lanes: int, *args: Any) -> Any:
    """`jax.vmap(fn, -1, -1)(*args)`, with `lanes` threads for each run.

    Unlike under `vmap`, a run leaves a loop when its own test says so, and takes only its own
    branch. The arrays that `fn` closes over are shared by all runs.

    Raises:
        Unsupported: if `fn` is too large, or uses an operation that a kernel does not have.
    """
    leaves, structure = jax.tree.flatten(args, lambda node: isinstance(node, Rows))
    shapes = [
        jax.ShapeDtypeStruct(leaf.table.shape[1:], leaf.table.dtype)
        if isinstance(leaf, Rows)
        else jax.ShapeDtypeStruct(leaf.shape[:-1], leaf.dtype)
        for leaf in leaves
    ]
    closed, result = jax.make_jaxpr(fn, return_shape=True)(*jax.tree.unflatten(structure, shapes))
    memory = _Memory(Code(lanes), runs)
    outputs = memory.evaluate(closed, list(map(memory.load, leaves)))
    kinds = jax.tree.leaves(result)
    vectors = iter(memory.run(outputs, [kind.dtype for kind in kinds]))
    return jax.tree.map(
        lambda kind: (next(vectors) if kind.size else jnp.zeros(0, kind.dtype)).reshape(
            *kind.shape, runs
        ),
        result,
    )


def _launch(code: Code, runs: int, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
    from jaxgd.kernel import mosaic  # noqa: PLC0415 (it is slow to import, and may fail to)

    return mosaic.launch(code, runs, inputs, outputs)


class _Memory(Translator):
    """Moves a run's arrays between the device's memory and its registers."""

    def __init__(self, code: Code, runs: int) -> None:
        super().__init__(code)
        self._runs, self._inputs = runs, list[Array]()
        # The spare threads of the last block repeat the last run.
        self._run = code.apply("min", code.run, code.constant(runs - 1))

    def shared(self, array: Any) -> Places:
        if isinstance(array, jax.core.Tracer):
            return self._load(array, array.shape, self.code.constant(0), 1)
        return super().shared(array)

    def load(self, leaf: Any) -> Places:
        if not isinstance(leaf, Rows):
            return self._load(leaf, leaf.shape[:-1], self._run, self._runs)
        code, shape = self.code, leaf.table.shape[1:]
        (row,) = self.registers(self.load(leaf.rows.astype(np.int32)))
        first = code.apply("mul", row, code.constant(math.prod(shape)))
        return self._load(leaf.table, shape, first, 1)

    def _load(self, array: Array, shape: tuple[int, ...], first: int, stride: int) -> Places:
        if registers(jax.ShapeDtypeStruct(shape, array.dtype), self.code.lanes) > _LARGEST_ARGUMENT:
            absent = self.code.apply("absent", dtype=array.dtype)  # harmless unless it is read
            return np.broadcast_to(np.int32(absent * self.code.lanes), shape)
        number = len(self._inputs)
        self._inputs += [array.ravel()] * bool(array.size)
        load = functools.partial(self.code.apply, "load", dtype=array.dtype, detail=number)
        return self.places([load(at) for at, _ in self._addresses(shape, first, stride)], shape)

    def _addresses(self, shape: Any, first: int, stride: int) -> list[tuple[int, int]]:
        """For each register of an array, where its entry lies, and how many lanes have one."""
        require_small(shape)
        if math.prod(shape) * stride >= 2**31:
            raise Unsupported("so many runs at a time")
        code, lanes, found = self.code, self.code.lanes, []
        entries = np.arange(math.prod(shape)).reshape(shape)
        spread = is_spread(shape, lanes)
        for entry in (entries[..., ::lanes] if spread else entries).ravel().tolist():
            count, base = lanes, first
            if spread:
                count = min(lanes, shape[-1] - entry % shape[-1])
                lane = code.apply("min", code.lane, code.constant(count - 1))
                base = code.apply("add", first, code.apply("mul", lane, code.constant(stride)))
            found.append((code.apply("add", base, code.constant(entry * stride)), count))
        return found

    def run(self, outputs: list[Places], dtypes: list[Any]) -> Sequence[Array]:
        """Launch the kernel. It returns a vector for each output that is not empty."""
        code, shapes = self.code, list[Any]()
        for array, dtype in zip(outputs, dtypes, strict=True):
            number = len(self._inputs) + len(shapes)
            shapes += [jax.ShapeDtypeStruct((array.size * self._runs,), dtype)] * bool(array.size)
            addresses = self._addresses(array.shape, self._run, self._runs)
            for (address, count), value in zip(addresses, self.registers(array), strict=True):
                if count < code.lanes:  # the lanes past the end write the last entry again
                    last = self.in_all_lanes(value * code.lanes + count - 1)
                    value = code.apply("select", self.lane_below(count), value, last)
                code.store(number, address, value)
        code.finish()
        return _launch(code, self._runs, self._inputs, shapes)
