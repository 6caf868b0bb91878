"""The code of one GPU thread: instructions on single numbers, each of which has a register."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

MOST_INSTRUCTIONS = 12_000
"""A longer kernel would take longer to compile than it saves."""

BOOL, INDEX = np.dtype(bool), np.dtype(np.int32)
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_DTYPES = {BOOL, *map(np.dtype, ("i4", "i8", "u4", "u8", "f4", "f8"))}
# Indices are worked out at once, since a register cannot be chosen at run time.
_ON_INTEGERS: dict[str, Any] = COMPARISONS | {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "convert": np.asarray,
}


class Unsupported(NotImplementedError):
    """What a kernel cannot do."""


class Instruction(NamedTuple):
    """Operands and results are registers. Most names are those of JAX's primitives. The rest:

    | Name | Meaning |
    |---|---|
    | thread | the number of this thread in the kernel |
    | load, store | an entry of the array whose number is `detail`, at the first operand |
    | absent | stands for the entries of an array that is too large to load |
    | shuffle | the first operand as another thread of this run has it; the second says which |
    | select | the second operand if the first holds, and else the third |
    | if | `blocks` are the two branches |
    | while | `blocks` are the test and the body, which share their parameters |
    """

    name: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    detail: Any = None
    blocks: tuple["Block", ...] = ()


class Block(NamedTuple):
    parameters: tuple[int, ...]
    instructions: list[Instruction]
    results: tuple[int, ...]


class Code:
    """Takes instructions one by one, and keeps those that are new.

    Attributes:
        lanes: the threads that share a run. A thread's place among them is its lane.
        dtypes: that of each register.
        varies: whether a register may differ between the lanes of a run.
        constants: the values of the registers that are known already.
    """

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.dtypes: list[np.dtype] = []
        self.varies: list[bool] = []
        self.constants: dict[int, Any] = {}
        self.instructions: list[Instruction] = []
        self._known_constants: dict[Any, int] = {}
        self._known: dict[Any, int] = {}
        thread = self.register(INDEX, lanes > 1)
        self.instructions.append(Instruction("thread", (), (thread,)))
        self.run = self.apply("div", thread, self.constant(lanes), varies=False)
        self.lane = self.apply("and", thread, self.constant(lanes - 1))

    def register(self, dtype: Any, varies: bool = False) -> int:
        if dtype not in _DTYPES:
            raise Unsupported(f"numbers of type {dtype}")
        if len(self.dtypes) > 3 * MOST_INSTRUCTIONS:  # pruning will not save it
            raise Unsupported("so long a step")
        self.dtypes.append(dtype)
        self.varies.append(varies)
        return len(self.dtypes) - 1

    def constant(self, value: Any, dtype: Any = INDEX) -> int:
        value = np.asarray(value).astype(dtype)
        key = value.dtype, value.tobytes()
        if key not in self._known_constants:
            self._known_constants[key] = register = self.register(value.dtype)
            self.constants[register] = value[()]
        return self._known_constants[key]

    def apply(
        self,
        name: str,
        *operands: int,
        dtype: Any = None,
        detail: Any = None,
        varies: bool | None = None,
    ) -> int:
        """The register of the result, which by default has the dtype of the last operand."""
        if dtype is None:
            dtype = BOOL if name in COMPARISONS else self.dtypes[operands[-1]]
        if name == "add" and dtype == BOOL:  # a sum of single bits would wrap round
            name = "or"
        key = name, operands, dtype, detail
        if key in self._known:
            return self._known[key]
        constants = self.constants
        if name == "select" and (operands[0] in constants or operands[1] == operands[2]):
            return operands[1 if constants.get(operands[0], True) else 2]
        if name in _ON_INTEGERS and all(operand in constants for operand in operands):
            values = [constants[operand] for operand in operands]
            if values[0].dtype.kind != "f":
                return self.constant(_ON_INTEGERS[name](*values), dtype)
        if varies is None:
            varies = self.lanes > 1 and any(self.varies[operand] for operand in operands)
        self._known[key] = result = self.register(dtype, varies)
        self.instructions.append(Instruction(name, operands, (result,), detail))
        return result

    def store(self, array: int, index: int, value: int) -> None:
        self.instructions.append(Instruction("store", (index, value), (), array))

    def block(self, fill: Callable[[], Sequence[int]], parameters: Sequence[int] = ()) -> Block:
        """The instructions that `fill` gives, and the registers that it returns."""
        with self._scope() as instructions:
            return Block(tuple(parameters), instructions, tuple(fill()))

    @contextlib.contextmanager
    def _scope(self) -> Iterator[list[Instruction]]:
        outer = self.instructions, self._known
        self.instructions, self._known = [], dict(self._known)
        yield self.instructions
        self.instructions, self._known = outer

    def branch(self, condition: int, yes: Block, no: Block) -> list[int]:
        results = [
            self.register(self.dtypes[a], self.varies[a] or self.varies[b])
            for a, b in zip(yes.results, no.results, strict=True)
        ]
        self.instructions.append(Instruction("if", (condition,), tuple(results), None, (yes, no)))
        return results

    def loop(self, first: Sequence[int], test: Block, body: Block) -> list[int]:
        results = [self.register(self.dtypes[r], self.varies[r]) for r in body.parameters]
        blocks = test, body
        self.instructions.append(Instruction("while", tuple(first), tuple(results), None, blocks))
        return results

    def finish(self) -> None:
        """Drop all that no store depends on."""
        needed: set[int] = set()
        self.instructions = _pruned(self.instructions, needed)
        self.constants = {r: value for r, value in self.constants.items() if r in needed}
        if any(each.name == "absent" for each in self.instructions):
            raise Unsupported("so large an array")
        if length(self.instructions) > MOST_INSTRUCTIONS:
            raise Unsupported("so long a step")


def length(instructions: list[Instruction]) -> int:
    inner = (block.instructions for each in instructions for block in each.blocks)
    return len(instructions) + sum(map(length, inner))


def _pruned(instructions: list[Instruction], needed: set[int]) -> list[Instruction]:
    """Those that stores or `needed` registers depend on. Their operands are added to `needed`."""
    kept = []
    for each in reversed(instructions):
        if each.results and needed.isdisjoint(each.results):
            continue
        if each.blocks:
            each = (_pruned_loop if each.name == "while" else _pruned_branch)(each, needed)
        needed.update(each.operands)
        kept.append(each)
    return kept[::-1]


def _pruned_block(block: Block, results: Sequence[int], needed: set[int]) -> Block:
    needed.update(results)
    return Block(block.parameters, _pruned(block.instructions, needed), tuple(results))


def _pruned_branch(branch: Instruction, needed: set[int]) -> Instruction:
    places = [place for place, result in enumerate(branch.results) if result in needed]
    blocks = (_pruned_block(b, _at(b.results, places), needed) for b in branch.blocks)
    return branch._replace(results=_at(branch.results, places), blocks=tuple(blocks))


def _pruned_loop(loop: Instruction, needed: set[int]) -> Instruction:
    """A loop carries what is needed after it, and what its test or the next pass then needs."""
    test, whole = loop.blocks
    test = _pruned_block(test, test.results, needed)
    needed.update(p for p, r in zip(whole.parameters, loop.results, strict=True) if r in needed)
    places: list[int] = []
    body = Block((), [], ())
    while places != (wanted := [i for i, p in enumerate(whole.parameters) if p in needed]):
        places = wanted
        body = _pruned_block(whole, _at(whole.results, places), needed)
    blocks = tuple(b._replace(parameters=_at(whole.parameters, places)) for b in (test, body))
    return Instruction("while", _at(loop.operands, places), _at(loop.results, places), None, blocks)


def _at(registers: Sequence[int], places: Sequence[int]) -> tuple[int, ...]:
    return tuple(registers[place] for place in places)
