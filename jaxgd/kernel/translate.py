"""From the jaxpr of one run to the code of its threads."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jax.lax import GatherDimensionNumbers
from numpy.lib.stride_tricks import sliding_window_view

from jaxgd.kernel import arithmetic, jacobi
from jaxgd.kernel.arrays import Arrays, Places, Shape, is_spread, require_small, share
from jaxgd.kernel.code import BOOL, INDEX, Unsupported

_Function = Callable[[list[Places]], list[Places]]

# For each call, the parameter that holds its jaxpr.
_CALLS = dict.fromkeys(("jit", "checkpoint", "remat2"), "jaxpr")
_CALLS |= dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr")
_IDENTITIES = ("copy", "device_put", "name", "optimization_barrier", "real", "stop_gradient")
# The instruction that combines two entries, and the entry that changes nothing.
_REDUCTIONS = {
    "sum": ("add", 0),
    "prod": ("mul", 1),
    "max": ("max", -np.inf),
    "min": ("min", np.inf),
    "and": ("and", -1),
    "or": ("or", 0),
}


def _broadcast(a: Places, shape: Any, broadcast_dimensions: Any, **_: Any) -> Places:
    lengths = dict(zip(broadcast_dimensions, a.shape, strict=True))
    return np.broadcast_to(a.reshape([lengths.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(a: Places, start_indices: Any, limit_indices: Any, strides: Any) -> Places:
    return a[tuple(map(slice, start_indices, limit_indices, strides or [1] * a.ndim))]


def _pad(a: Places, fill: Places, padding_config: Any) -> Places:
    for axis, (low, high, interior) in enumerate(padding_config):
        a = np.insert(a, np.arange(1, a.shape[axis]).repeat(interior), fill, axis)
        a = np.insert(a, [0] * max(low, 0) + [a.shape[axis]] * max(high, 0), fill, axis)
        a = a.take(range(max(-low, 0), a.shape[axis] + min(high, 0)), axis)
    return a


# These only move entries, so NumPy can do the same with their places.
_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *a, dimension: np.concatenate(a, dimension),
    "pad": _pad,
    "reshape": lambda a, new_sizes, dimensions, **_: a.transpose(
        dimensions or range(a.ndim)
    ).reshape(new_sizes),
    "rev": lambda a, dimensions: np.flip(a, dimensions),
    "slice": _slice,
    "split": lambda a, sizes, axis: np.split(a, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda a, dimensions: a.squeeze(dimensions),
    "stack": lambda *a, axis: np.stack(a, axis),
    "tile": lambda a, reps: np.tile(a, reps),
    "transpose": lambda a, permutation: a.transpose(permutation),
    "unstack": lambda a, axis: list(np.moveaxis(a, axis, 0)),
}


def _window(shape: Any, starts: Any, sizes: Any) -> tuple[slice, ...]:
    firsts = np.clip(np.array(starts, np.int64), 0, np.subtract(shape, sizes))
    return tuple(map(slice, firsts, firsts + sizes))


def _updated(a: Places, update: Places, starts: Any) -> Places:
    a = a.copy()
    a[_window(a.shape, starts, update.shape)] = update
    return a


def _gathered(a: Places, indices: np.ndarray, numbers: Any, sizes: Shape, fill: Any) -> Places:
    """`lax.gather`. A window that leaves `a` is all `fill`, or is moved back if that is None."""
    batch = indices.shape[:-1]
    starts = np.zeros((*batch, a.ndim), np.int64)
    starts[..., list(numbers.start_index_map)] = indices
    counts = np.indices(batch)[list(numbers.start_indices_batching_dims)]
    starts[..., list(numbers.operand_batching_dims)] = np.moveaxis(counts, 0, -1)
    within = np.clip(starts, 0, np.subtract(a.shape, sizes))
    windows = sliding_window_view(a, sizes)[tuple(np.moveaxis(within, -1, 0))]
    if fill is not None:
        fits = (starts == within).all(axis=-1)
        windows = np.where(fits.reshape(batch + (1,) * a.ndim), windows, fill)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = np.squeeze(windows, tuple(len(batch) + axis for axis in dropped))
    return np.moveaxis(windows, range(len(batch), windows.ndim), numbers.offset_dims)


class Translator(Arrays):
    """Evaluates jaxprs on places. Loops and branches stay, so each run follows its own path."""

    def shared(self, array: Any) -> Places:
        """An array that a jaxpr closes over."""
        return self.constant(array, jax.typeof(array).dtype)

    def evaluate(self, closed: Any, arguments: Sequence[Places]) -> list[Places]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        known.update(zip(jaxpr.constvars, map(self.shared, constants), strict=True))

        def read(atom: Any) -> Places:
            is_literal = isinstance(atom, Literal)
            return self.constant(atom.val, atom.aval.dtype) if is_literal else known[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, list(map(read, equation.invars)))
            results = results if isinstance(results, list) else [results]
            for variable, result in zip(equation.outvars, map(np.asarray, results), strict=True):
                # A later JAX may give an operation a parameter that its rule does not know.
                dtype = self.dtype(result) if result.size else variable.aval.dtype
                if (result.shape, dtype) != (variable.aval.shape, variable.aval.dtype):
                    raise Unsupported(f"this form of the operation {equation.primitive.name}")
                known[variable] = result
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, operands: list[Places]) -> Places | list[Places]:
        name, parameters = equation.primitive.name, equation.params
        for variable in equation.outvars:
            require_small(variable.aval.shape)
        if name in arithmetic.RULES:
            rule = functools.partial(arithmetic.RULES[name], self.code, **parameters)
            return self.map(rule, *operands)
        if name in _MOVES:
            return _MOVES[name](*operands, **parameters)
        if name in _IDENTITIES:
            return operands
        if name in _CALLS:
            return self.evaluate(parameters[_CALLS[name]], operands)
        if (kind := name.removeprefix("reduce_")) in _REDUCTIONS:
            return self._reduce(kind, operands[0], parameters["axes"], _dtype(equation))
        if (kind := name.removeprefix("cum")) in _REDUCTIONS:
            return self._accumulate(_REDUCTIONS[kind][0], operands[0], **parameters)
        # Any other operation has a method named after it, or none.
        if method := getattr(self, f"_on_{name.replace('-', '_')}", None):
            return method(operands, equation)
        raise Unsupported(f"the operation {name}")

    def _reduce(self, kind: str, array: Places, axes: Sequence[int], dtype: np.dtype) -> Places:
        name, identity = _REDUCTIONS[kind]
        if dtype.kind != "f" and np.isinf(identity):
            ends = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            identity = ends[identity > 0]
        return self.reduce(name, array, axes, self.constant(identity, dtype))

    def _accumulate(self, name: str, array: Places, axis: int, reverse: bool) -> Places:
        if not array.size:
            return array
        order = slice(None, None, -1 if reverse else 1)
        totals = list(map(np.asarray, np.moveaxis(array, axis, 0)[order]))
        for index in range(1, len(totals)):
            totals[index] = self.apply(name, totals[index - 1], totals[index])
        return np.stack(totals[order], axis)

    def _on_iota(self, _: list[Places], equation: Any) -> Places:
        shape, axis = equation.params["shape"], equation.params["dimension"]
        return _broadcast(self.constant(np.arange(shape[axis]), _dtype(equation)), shape, [axis])

    def _on_empty(self, _: list[Places], equation: Any) -> Places:
        return np.broadcast_to(self.constant(0, _dtype(equation)), equation.params["shape"])

    def _expanded(self, fn: Any, operands: list[Places], equation: Any) -> list[Places]:
        """The equation as a function of simpler operations."""
        return self.evaluate(jax.make_jaxpr(fn)(*(a.aval for a in equation.invars)), operands)

    def _on_call_hi_primitive(self, operands: list[Places], equation: Any) -> list[Places]:
        expand = functools.partial(equation.primitive.to_lojax, **equation.params)
        return self._expanded(expand, operands, equation)

    def _on_eigh(self, operands: list[Places], equation: Any) -> list[Places]:
        matrix = operands[0] if equation.params["lower"] else operands[0].swapaxes(-1, -2)
        eigh = jnp.vectorize(jacobi.eigh, signature="(n,n)->(n,n),(n)")
        return self._expanded(eigh, [matrix], equation)

    def _first_extreme(self, operands: list[Places], equation: Any, better: str) -> Places:
        """The index of the first entry that no other is `better` than, or of the first NaN."""
        rows = list(map(np.asarray, np.moveaxis(operands[0], equation.params["axes"][0], 0)))
        best, index = rows[0], np.broadcast_to(self.constant(0, _dtype(equation)), rows[0].shape)
        for number, row in enumerate(rows[1:], 1):
            wins = self.apply("or", self.apply(better, row, best), self.apply("ne", row, row))
            wins = self.apply("and", wins, self.apply("eq", best, best))
            best = self.apply("select", wins, row, best)
            index = self.apply("select", wins, self.constant(number, _dtype(equation)), index)
        return index

    _on_argmax = functools.partialmethod(_first_extreme, better="gt")
    _on_argmin = functools.partialmethod(_first_extreme, better="lt")

    def _on_platform_index(self, _: list[Places], equation: Any) -> Places:
        suits = [names is None or "cuda" in names for names in equation.params["platforms"]]
        return self.constant(suits.index(True), INDEX)

    def _on_dot_general(self, operands: list[Places], equation: Any) -> Places:
        convert = functools.partial(arithmetic.RULES["convert_element_type"], self.code)
        contracted, batched = equation.params["dimension_numbers"]
        dtype, factors, free_shapes = _dtype(equation), [], []
        for array, summed, batch in zip(operands, contracted, batched, strict=True):
            free = [axis for axis in range(array.ndim) if axis not in (*summed, *batch)]
            groups = [[array.shape[axis] for axis in axes] for axes in (batch, free, summed)]
            array = self.map(functools.partial(convert, new_dtype=dtype), array)
            moved = array.transpose(*batch, *free, *summed)
            factors.append(moved.reshape(list(map(math.prod, groups))))
            free_shapes += groups[1]
        pairs = np.broadcast_arrays(factors[0][:, :, None], factors[1][:, None])
        # The products are made in the lanes that have their factors already.
        axis, shape = 3, (*groups[0], *free_shapes)
        if not all(a.ndim - 1 in axes for a, axes in zip(operands, contracted, strict=True)):
            axis, pairs = 0, tuple(np.moveaxis(a, 3, 0).reshape(a.shape[3], *shape) for a in pairs)
        return self._reduce("sum", self.apply("mul", *pairs), [axis], dtype).reshape(shape)

    def _indexed(
        self, move: Callable[[np.ndarray], Places], indices: Places, longest: int
    ) -> Places:
        """`move` at the values of the indices. If one is unknown, every case of it is made."""
        unknown = np.unique(indices[~self.known(indices)])
        if not unknown.size:
            return move(self.values(indices))
        if unknown.size > 1:
            raise Unsupported("several indices that are computed at run time")
        index, dtype = unknown.reshape(()), self.dtype(unknown)
        result = None
        for value in range(-(dtype.kind == "i"), longest + 1):  # all beyond act as the two ends
            case = self.constant(value, dtype)
            moved = move(self.values(np.where(indices == index, case, indices)))
            reached = self.apply("ge", index, case)
            result = moved if result is None else self.apply("select", reached, moved, result)
        assert result is not None
        return result

    def _on_dynamic_slice(self, operands: list[Places], equation: Any) -> Places:
        (a, *starts), sizes = operands, equation.params["slice_sizes"]
        room = max(np.subtract(a.shape, sizes), default=0)
        return self._indexed(lambda at: a[_window(a.shape, at, sizes)], np.array(starts), room)

    def _on_dynamic_update_slice(self, operands: list[Places], _: Any) -> Places:
        a, update, *starts = operands
        room = max(np.subtract(a.shape, update.shape), default=0)
        return self._indexed(functools.partial(_updated, a, update), np.array(starts), room)

    def _on_gather(self, operands: list[Places], equation: Any) -> Places:
        (a, indices), how = operands, equation.params
        fill = None
        if how["mode"].name in ("FILL_OR_DROP", "ONE_HOT"):
            fill = self.constant(how["fill_value"] or 0, _dtype(equation))
        window = how["dimension_numbers"], how["slice_sizes"], fill
        return self._indexed(lambda at: _gathered(a, at, *window), indices, max(a.shape))

    def _on_scatter(self, operands: list[Places], equation: Any) -> Places:
        """Each update goes to the entry that the matching `gather` would read."""
        (a, indices, updates), how = operands, equation.params
        numbers, combine = how["dimension_numbers"], how["update_jaxpr"]
        window = iter(updates.shape[axis] for axis in numbers.update_window_dims)
        dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        sizes = tuple(1 if axis in dropped else next(window) for axis in range(a.ndim))
        entries, numbers = np.arange(a.size).reshape(a.shape), GatherDimensionNumbers(*numbers)
        outside = None if how["mode"].name == "CLIP" else -1
        if how["update_consts"]:
            raise Unsupported("an update by a function that closes over an array")

        def scatter(at: np.ndarray) -> Places:
            targets, result = _gathered(entries, at, numbers, sizes, outside), a.flatten()
            for target, update in zip(targets.flat, updates.flat, strict=True):
                if target >= 0:
                    pair = [np.asarray(result[target]), np.asarray(update)]
                    result[target] = update if combine is None else self.evaluate(combine, pair)[0]
            return result.reshape(a.shape)

        return self._indexed(scatter, indices, max(a.shape))

    _on_scatter_add = _on_scatter_sub = _on_scatter_mul = _on_scatter
    _on_scatter_max = _on_scatter_min = _on_scatter

    def _held(self, arrays: Sequence[Places]) -> list[int]:
        return [register for array in arrays for register in self.registers(array)]

    def _split(self, registers: Sequence[int], shapes: Sequence[Any]) -> list[Places]:
        """The inverse of `_held`."""
        ends = np.cumsum([0, *(math.prod(share(shape, self.code.lanes)) for shape in shapes)])
        return [self.places(registers[ends[i] : ends[i + 1]], s) for i, s in enumerate(shapes)]

    def _on_cond(self, operands: list[Places], equation: Any) -> list[Places]:
        (index, *arguments), branches = operands, equation.params["branches"]
        if self.known(index):
            return self.evaluate(branches[int(self.values(index))], arguments)

        def up_to(number: int) -> list[int]:
            def own() -> list[int]:
                return self._held(self.evaluate(branches[number], arguments))

            if number == 0:
                return own()
            (reached,) = self._held([self.apply("ge", index, self.constant(number, INDEX))])
            blocks = self.code.block(own), self.code.block(lambda: up_to(number - 1))
            return self.code.branch(reached, *blocks)

        return self._split(up_to(len(branches) - 1), [out.shape for out in branches[0].out_avals])

    def _loop(self, test: _Function, body: _Function, first: list[Places]) -> list[Places]:
        code, shapes = self.code, [array.shape for array in first]
        held = [self.registers(array) for array in first]
        parameters = [
            code.register(code.dtypes[register], is_spread(shape, code.lanes))
            for registers, shape in zip(held, shapes, strict=True)
            for register in registers
        ]
        carry = self._split(parameters, shapes)
        blocks = (
            code.block(lambda: self._held(test(carry)), parameters),
            code.block(lambda: self._held(body(carry)), parameters),
        )
        return self._split(code.loop([r for own in held for r in own], *blocks), shapes)

    def _on_while(self, operands: list[Places], equation: Any) -> list[Places]:
        """Under `vmap` the test gives an array, and the rows that fail it keep their values."""
        test, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
        first = equation.params["cond_nconsts"]
        second = first + equation.params["body_nconsts"]
        axes = range(test.out_avals[0].ndim)

        def going(carry: list[Places]) -> Places:
            return self.evaluate(test, operands[:first] + carry)[0]

        def step(carry: list[Places]) -> list[Places]:
            after = self.evaluate(body, operands[first:second] + carry)
            if not axes:
                return after
            mask = going(carry)
            return [
                self.apply("select", _broadcast(mask, old.shape, axes), new, old)
                for new, old in zip(after, carry, strict=True)
            ]

        return self._loop(
            lambda carry: [self._reduce("or", going(carry), axes, BOOL)], step, operands[second:]
        )

    def _on_scan(self, operands: list[Places], equation: Any) -> list[Places]:
        """Its inputs and outputs are carried as queues, which move up by one at each pass."""
        step, length = equation.params["jaxpr"], equation.params["length"]
        # What is queued has one more axis than it has in the step.
        queued = sum(a.ndim > b.ndim for a, b in zip(operands, step.in_avals, strict=True))
        results = (variable.aval for variable in equation.outvars)
        carried = sum(a.ndim == b.ndim for a, b in zip(results, step.out_avals, strict=True))
        fixed = len(operands) - queued - carried
        order = slice(None, None, -1 if equation.params["reverse"] else 1)
        inputs = [a[order] for a in operands[fixed + carried :]]
        outputs = [
            np.broadcast_to(self.constant(0, kind.dtype), (length, *kind.shape))
            for kind in step.out_avals[carried:]
        ]

        def body(carry: list[Places]) -> list[Places]:
            count, state, queues = carry[0], carry[1 : 1 + carried], carry[1 + carried :]
            heads = [np.asarray(queue[0]) for queue in queues[:queued]]
            results = self.evaluate(step, operands[:fixed] + state + heads)
            tails = zip(queues, heads + results[carried:], strict=True)
            moved = [np.concatenate([queue[1:], tail[None]]) for queue, tail in tails]
            return [self.apply("add", count, self.constant(1, INDEX)), *results[:carried], *moved]

        def unrolled(carry: list[Places]) -> list[Places]:
            for _ in range(math.gcd(length, int(equation.params["unroll"]))):
                carry = body(carry)
            return carry

        def test(carry: list[Places]) -> list[Places]:
            return [self.apply("lt", carry[0], self.constant(length, INDEX))]

        first = [self.constant(0, INDEX), *operands[fixed : fixed + carried], *inputs, *outputs]
        last = self._loop(test, unrolled, first) if length else first
        return last[1 : 1 + carried] + [queue[order] for queue in last[1 + carried + queued :]]


def _dtype(equation: Any) -> np.dtype:
    return equation.outvars[0].aval.dtype
