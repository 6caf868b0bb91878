"""Runs a kernel's code in NumPy, with an entry of every register for each thread."""

import jax
import numpy as np
import scipy.special

from jaxgd.kernel.code import COMPARISONS


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


OPERATIONS = COMPARISONS | {
    "add": lambda a, b: a ^ b if a.dtype == bool else a + b,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right_logical": lambda a, b: a.view(f"u{a.itemsize}") >> b.view(f"u{a.itemsize}"),
    "shift_right_arithmetic": lambda a, b: a.view(f"i{a.itemsize}") >> b.view(f"i{a.itemsize}"),
    "select": np.where,
    "convert": np.asarray,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "round": lambda x: (
        np.trunc(x) + np.trunc(2 * (x - np.trunc(x)), where=np.isfinite(x), out=x.copy())
    ),
    "round_to_even": np.rint,
}


def launch(code, runs, inputs, outputs):
    """Stands in for `jaxgd.kernel.mosaic.launch`."""

    @np.errstate(all="ignore")
    def kernel(*inputs):
        results = [np.zeros(out.shape, out.dtype) for out in outputs]
        threads = Threads(code, (runs + 1) * code.lanes, [*map(np.asarray, inputs), *results])
        threads.follow(code.instructions, np.ones(threads.count, bool))
        return results

    return jax.pure_callback(kernel, list(outputs), *inputs)


class Threads:
    """All take every instruction. Those that are not `active` drop the result."""

    def __init__(self, code, count, memory):
        self.code, self.count, self.memory = code, count, memory
        self.values = {r: np.full(count, value) for r, value in code.constants.items()}

    def block(self, block, arguments, active):
        self.values.update(zip(block.parameters, arguments, strict=True))
        self.follow(block.instructions, active)
        return [self.values[register] for register in block.results]

    def decided(self, condition, active):
        by_run = (condition & active).reshape(-1, self.code.lanes)
        assert (by_run == by_run[:, :1]).all(), "the lanes of a run part, and would wait for ever"
        return by_run.ravel()

    def follow(self, instructions, active):
        values = self.values
        for name, operands, results, detail, blocks in instructions:
            operands = [values[register] for register in operands]
            if name == "while":
                values.update(zip(results, self.loop(*blocks, operands, active), strict=True))
            elif name == "if":
                values.update(zip(results, self.branch(*blocks, *operands, active), strict=True))
            elif name == "store":
                self.store(self.memory[detail], *operands)
            elif name == "bitcast":
                values[results[0]] = operands[0].view(self.code.dtypes[results[0]])
            else:
                value = self.value(name, operands, detail)
                values[results[0]] = value.astype(self.code.dtypes[results[0]], copy=False)

    def loop(self, test, body, carry, active):
        while (active := self.decided(self.block(test, carry, active)[0], active)).any():
            after = self.block(body, carry, active)
            carry = [np.where(active, new, old) for new, old in zip(after, carry, strict=True)]
        return carry

    def branch(self, yes, no, condition, active):
        taken = self.decided(condition, active)
        if not taken.any():
            return self.block(no, (), active)
        pairs = zip(self.block(yes, (), taken), self.block(no, (), active & ~taken), strict=True)
        return [np.where(taken, *pair) for pair in pairs]

    def store(self, array, index, value):
        array[index] = value
        assert np.array_equal(array[index], value, equal_nan=True), "two threads race"

    def value(self, name, operands, detail):
        threads = np.arange(self.count) if name in ("thread", "shuffle") else None
        if name == "thread":
            return threads
        if name == "shuffle":
            lanes = self.code.lanes
            return operands[0][threads - threads % lanes + operands[1] % lanes]
        if name == "load":
            assert operands[0].min() >= 0
            return self.memory[detail][operands[0]]
        return (OPERATIONS.get(name) or getattr(np, name))(*operands)
