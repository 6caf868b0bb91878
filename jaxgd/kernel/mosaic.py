"""All that touches Mosaic GPU, which JAX calls unstable. It compiles and launches a kernel."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mosaic
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, memref, nvvm, scf

from jaxgd.kernel.arithmetic import FUNCTIONS, SHIFTS
from jaxgd.kernel.code import BOOL, COMPARISONS, Block, Code, Instruction

_THREADS_IN_A_BLOCK = 64  # few, since a block keeps its registers until its last run has ended
_WARP = 32
# MLIR's operation for floats, for signed integers, and for unsigned ones and flags.
_ARITHMETIC = {
    **{name: (f"{name}f", f"{name}i", f"{name}i") for name in ("add", "sub", "mul")},
    **{name: (f"{name}f", f"{name}si", f"{name}ui") for name in ("div", "rem")},
    **{name: (f"{name}imumf", f"{name}si", f"{name}ui") for name in ("max", "min")},
    **{name: (f"{name}i",) * 3 for name in ("and", "or", "xor")},
    **{name: (name,) * 3 for name in ("select", "bitcast")},
    **{name: (own,) * 3 for name, own in zip(SHIFTS, ("shli", "shrui", "shrsi"), strict=True)},
}
_MATH = {name: name for name in (*FUNCTIONS, "round")}
_MATH |= {"abs": "absf", "pow": "powf", "round_to_even": "roundeven"}


def launch(code: Code, runs: int, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
    """Run the code on these vectors. `outputs` has the shapes of those that it returns."""

    def runs_in_threads(_: Any, *references: Any) -> None:
        _Writer(code, references).write(Block((), code.instructions, ()))

    with mlir.make_ir_context(), ir.Location.unknown():
        kernel = mosaic.as_gpu_kernel(
            runs_in_threads,
            grid=(math.ceil(runs * code.lanes / _THREADS_IN_A_BLOCK), 1, 1),
            block=(_THREADS_IN_A_BLOCK, 1, 1),
            in_shape=tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in inputs),
            out_shape=tuple(outputs),
            smem_scratch_shape=(),
        )
    return kernel(*inputs)


class _Writer:
    """Writes instructions as MLIR."""

    def __init__(self, code: Code, references: Sequence[Any]) -> None:
        self._code, self._references = code, references
        self._types = {dtype: _type(dtype) for dtype in {*code.dtypes}}
        self._fused = {"fastmath": ir.Attribute.parse("#arith.fastmath<contract>")}
        self._values = {register: _constant(value) for register, value in code.constants.items()}

    def write(self, block: Block, arguments: Sequence[Any] = ()) -> list[Any]:
        values = self._values
        values.update(zip(block.parameters, arguments, strict=True))
        for each in block.instructions:
            operands = [values[register] for register in each.operands]
            types = [self._types[self._code.dtypes[register]] for register in each.results]
            if each.blocks:
                write = self._loop if each.name == "while" else self._branch
                values.update(zip(each.results, write(each, operands, types), strict=True))
            elif each.name == "store":
                memref.store(operands[1], self._references[each.detail], [_index(operands[0])])
            else:
                values[each.results[0]] = self._value(each, operands, types[0])
        return [values[register] for register in block.results]

    def _loop(self, loop: Instruction, first: list[Any], types: list[Any]) -> Any:
        operation = scf.WhileOp(types, first)
        test, body = (region.blocks.append(*types) for region in operation.regions)
        with ir.InsertionPoint(test):
            scf.condition(self.write(loop.blocks[0], test.arguments)[0], list(test.arguments))
        with ir.InsertionPoint(body):
            scf.yield_(self.write(loop.blocks[1], body.arguments))
        return operation.results

    def _branch(self, branch: Instruction, condition: list[Any], types: list[Any]) -> Any:
        operation = ir.Operation.create("scf.if", types, condition, regions=2)
        for region, block in zip(operation.regions, branch.blocks, strict=True):
            with ir.InsertionPoint(region.blocks.append()):
                scf.yield_(self.write(block))
        return operation.results

    def _value(self, each: Instruction, operands: list[Any], result: Any) -> Any:
        name = each.name
        if name == "thread":
            block, own = gpu.block_id(gpu.Dimension.x), gpu.thread_id(gpu.Dimension.x)
            first = arith.muli(block, _index(_constant(np.int32(_THREADS_IN_A_BLOCK))))
            return arith.index_cast(result, arith.addi(first, own))
        dtype = self._code.dtypes[each.operands[0]]
        if name in _ARITHMETIC:
            operation = _ARITHMETIC[name][{"f": 0, "i": 1}.get(dtype.kind, 2)]
            flags = self._fused if operation in ("addf", "subf", "mulf") else None
            return ir.Operation.create(f"arith.{operation}", [result], operands, flags).result
        if name in _MATH:
            return ir.Operation.create(f"math.{_MATH[name]}", [result], operands).result
        if name in COMPARISONS:
            return _compare(name, dtype.kind, *operands)
        if name == "load":
            return memref.load(self._references[each.detail], [_index(operands[0])])
        if name == "shuffle":
            return _shuffle(operands[0], operands[1], dtype, self._code.lanes)
        if name == "convert":
            return _convert(operands[0], dtype, self._code.dtypes[each.results[0]])
        assert name == "neg"
        if dtype.kind == "f":
            return arith.negf(operands[0])
        return arith.subi(_constant(dtype.type(0)), operands[0])


def _type(dtype: np.dtype) -> Any:
    if dtype.kind == "f":
        return ir.F64Type.get() if dtype.itemsize == 8 else ir.F32Type.get()
    return ir.IntegerType.get_signless(1 if dtype == BOOL else 8 * dtype.itemsize)


def _constant(value: Any) -> Any:
    number = value if value.dtype.kind == "f" else value.view(f"i{value.itemsize}")
    return mosaic.c(number.item(), _type(value.dtype))


def _index(value: Any) -> Any:
    return arith.index_cast(ir.IndexType.get(), value)


def _compare(name: str, kind: str, a: Any, b: Any) -> Any:
    if kind == "f":  # of NaN, only "not equal" holds
        return arith.cmpf(arith.CmpFPredicate["UNE" if name == "ne" else f"O{name.upper()}"], a, b)
    sign = "" if name in ("eq", "ne") else "s" if kind == "i" else "u"
    return arith.cmpi(arith.CmpIPredicate[sign + name], a, b)


def _convert(value: Any, old: np.dtype, new: np.dtype) -> Any:
    if old.kind == new.kind == "f":
        name = "extf" if new.itemsize > old.itemsize else "truncf"
    elif old.kind == "f":
        name = "fptosi" if new.kind == "i" else "fptoui"
    elif new.kind == "f":
        name = "sitofp" if old.kind == "i" else "uitofp"
    elif new.itemsize > old.itemsize:
        name = "extsi" if old.kind == "i" else "extui"
    else:
        name = "trunci" if new.itemsize < old.itemsize else "bitcast"
    return ir.Operation.create(f"arith.{name}", [_type(new)], [value]).result


def _shuffle(value: Any, source: Any, dtype: np.dtype, lanes: int) -> Any:
    """Only the lanes of this run take part, as other runs may be elsewhere in the code."""
    word, long = np.dtype(np.uint32), np.dtype(np.uint64)
    thread = arith.index_cast(_type(word), gpu.thread_id(gpu.Dimension.x))
    first = arith.andi(thread, _constant(np.uint32(_WARP - lanes)))
    members = arith.shli(_constant(np.uint32(2**lanes - 1)), first)
    segments = _constant(np.uint32((_WARP - lanes) << 8 | _WARP - 1))

    def fetch(bits: Any) -> Any:
        return nvvm.shfl_sync(members, bits, source, segments, nvvm.ShflKind.idx)

    if dtype == BOOL:
        return _convert(fetch(_convert(value, BOOL, word)), word, BOOL)
    if dtype.itemsize == 4:
        return arith.bitcast(value.type, fetch(arith.bitcast(_type(word), value)))
    bits, half = arith.bitcast(_type(long), value), _constant(np.uint64(32))
    low, high = (
        _convert(fetch(_convert(part, long, word)), word, long)
        for part in (bits, arith.shrui(bits, half))
    )
    return arith.bitcast(value.type, arith.ori(low, arith.shli(high, half)))
