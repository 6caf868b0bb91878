"""`vmap` as one GPU kernel."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgd.kernel.arithmetic import FUNCTIONS, RULES
from jaxgd.kernel.arrays import Places, Shape, is_spread, require_small, share
from jaxgd.kernel.code import INDEX, Code, Instruction, Unsupported
from jaxgd.kernel.translate import Translator

_MOST_REGISTERS = 512  # of a thread, for one argument
# Rounded from an H100's machine code. In float64 they are four times as long.
_COSTS_IN_FLOAT32 = dict.fromkeys((*FUNCTIONS, "pow"), 20) | {"shuffle": 2}
_COSTS_IN_FLOAT32 |= dict.fromkeys(("div", "sqrt", "rsqrt"), 6)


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
    vectors = iter(memory.launch(memory.store(outputs, [kind.dtype for kind in kinds])))
    return jax.tree.map(
        lambda kind: (next(vectors) if kind.size else jnp.zeros(0, kind.dtype)).reshape(
            *kind.shape, runs
        ),
        result,
    )


def cost(closed: Any, lanes: int) -> int:
    """About how many machine instructions of arithmetic a jaxpr gives each of a run's threads."""
    memory = _Memory(Code(lanes), 1)
    arguments = [jax.ShapeDtypeStruct((*a.shape, 1), a.dtype) for a in closed.in_avals]
    outputs = memory.evaluate(closed, list(map(memory.load, arguments)))
    memory.store(outputs, [a.dtype for a in closed.out_avals])

    def total(instructions: list[Instruction]) -> int:
        return sum(sum(total(b.instructions) for b in i.blocks) + own(i) for i in instructions)

    def own(each: Instruction) -> int:
        if each.blocks or each.name in ("load", "store"):
            return 0
        dtype = memory.code.dtypes[each.results[0]]
        weight = _COSTS_IN_FLOAT32.get(each.name)
        return (dtype.kind == "f") * (1 if weight is None else weight * (dtype.itemsize // 4) ** 2)

    return total(memory.code.instructions)


def _require_addresses(entries: int) -> None:
    if entries > np.iinfo(INDEX).max:
        raise Unsupported("so many runs at a time")


def _launch(code: Code, runs: int, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
    from jaxgd.kernel import mosaic  # noqa: PLC0415 (it is slow to import, and may fail to)

    return mosaic.launch(code, runs, inputs, outputs)


class _Source(NamedTuple):
    """Where a run's array lies in `array`. Holding its `places` keeps their `id` in use."""

    array: Array
    first: int
    stride: int
    places: Places


class _Memory(Translator):
    """Moves a run's arrays between the device's memory and its registers."""

    def __init__(self, code: Code, runs: int) -> None:
        super().__init__(code)
        self._runs = runs
        self._inputs: dict[int, tuple[int, Array]] = {}  # each with its number, by its `id`
        self._sources: dict[int, _Source] = {}  # by the `id` of the places that were loaded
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

    def _load(self, array: Array, shape: Shape, first: int, stride: int) -> Places:
        code = self.code
        if (
            not 0
            < registers(jax.ShapeDtypeStruct(shape, array.dtype), code.lanes)
            <= _MOST_REGISTERS
        ):
            absent = code.apply("absent", dtype=array.dtype)  # harmless unless it is read
            places = np.broadcast_to(np.int32(absent * code.lanes), shape)
        else:
            _require_addresses(array.size)
            number, _ = self._inputs.setdefault(id(array), (len(self._inputs), array))
            load = functools.partial(code.apply, "load", dtype=array.dtype, detail=number)
            addresses = self._addresses(shape, first, stride)
            places = self.places([load(address) for address, _ in addresses], shape)
        self._sources[id(places)] = _Source(array, first, stride, places)
        return places

    def _on_dynamic_slice(self, operands: list[Places], equation: Any) -> Places:
        """Rows of an argument are read from memory, so a table of any length takes no registers."""
        (a, *starts), sizes, code = operands, equation.params["slice_sizes"], self.code
        source = self._sources.get(id(a))
        if source is None or not starts or sizes[1:] != a.shape[1:]:
            return super()._on_dynamic_slice(operands, equation)
        (start,), dtype = self.registers(starts[0]), self.dtype(starts[0])
        low, high = (code.constant(end, dtype) for end in (0, len(a) - sizes[0]))
        row = RULES["convert_element_type"](code, RULES["clamp"](code, low, start, high), INDEX)
        offset = code.apply("mul", row, code.constant(math.prod(sizes[1:]) * source.stride))
        first = code.apply("add", source.first, offset)
        return self._load(source.array, sizes, first, source.stride)

    def _addresses(self, shape: Shape, first: int, stride: int) -> list[tuple[int, int]]:
        """For each register of an array, where its entry lies, and how many lanes have one."""
        require_small(shape)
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

    def store(self, outputs: list[Places], dtypes: list[Any]) -> list[Any]:
        """End the code. Returns the shape of a vector for each output that is not empty."""
        code, shapes = self.code, list[Any]()
        for array, dtype in zip(outputs, dtypes, strict=True):
            _require_addresses(array.size * self._runs)
            number = len(self._inputs) + len(shapes)
            shapes += [jax.ShapeDtypeStruct((array.size * self._runs,), dtype)] * bool(array.size)
            addresses = self._addresses(array.shape, self._run, self._runs)
            for (address, count), value in zip(addresses, self.registers(array), strict=True):
                if count < code.lanes:  # the lanes past the end write the last entry again
                    last = self.in_all_lanes(value * code.lanes + count - 1)
                    value = code.apply("select", self.lane_below(count), value, last)
                code.store(number, address, value)
        code.finish()
        return shapes

    def launch(self, shapes: list[Any]) -> Sequence[Array]:
        inputs = [array.ravel() for _, array in self._inputs.values()]
        return _launch(self.code, self._runs, inputs, shapes)
