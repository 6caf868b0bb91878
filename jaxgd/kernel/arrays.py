"""One run's arrays, held in the registers of its threads.

An array is a NumPy array of places, each of which is a register and a lane. To slice, transpose or
join arrays is to do so with their places, which costs the kernel nothing. A long last axis is
spread: its entries go round the lanes in turn. Every lane has all of any other array.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxgd.kernel.code import Code, Unsupported

Places: TypeAlias = np.ndarray
Shape: TypeAlias = tuple[int, ...]

_SHORTEST_SPREAD = 8
_MOST_ENTRIES = 2**16
_PARTIAL_SUMS = 4  # a thread works on these at once


def is_spread(shape: Shape, lanes: int) -> bool:
    return lanes > 1 and len(shape) > 0 and shape[-1] >= _SHORTEST_SPREAD


def share(shape: Shape, lanes: int) -> Shape:
    """The shape of what one thread holds of an array."""
    return (*shape[:-1], math.ceil(shape[-1] / lanes)) if is_spread(shape, lanes) else shape


def require_small(shape: Shape) -> None:
    if math.prod(shape) > _MOST_ENTRIES:
        raise Unsupported(f"an array of shape {shape}")


class Arrays:
    """Operations on places, which add their instructions to `code`."""

    def __init__(self, code: Code) -> None:
        self.code, self._lanes = code, code.lanes

    def constant(self, values: Any, dtype: Any) -> Places:
        require_small(np.shape(values))
        registers = [self.code.constant(value, dtype) for value in np.ravel(values)]
        return np.array(registers, np.int32).reshape(np.shape(values)) * self._lanes

    def known(self, array: Places) -> np.ndarray:
        """Whether each entry is a constant."""
        is_constant = np.vectorize(self.code.constants.__contains__, [bool])
        return is_constant(array // self._lanes)

    def _is_known_index(self, array: Places) -> bool:
        return bool(array.size and self.dtype(array).kind != "f" and self.known(array).all())

    def values(self, array: Places) -> np.ndarray:
        """Those of an array of constants."""
        values = [self.code.constants[place // self._lanes] for place in array.ravel().tolist()]
        return np.array(values).reshape(array.shape)

    def dtype(self, array: Places) -> np.dtype:
        return self.code.dtypes[array.flat[0] // self._lanes]

    def places(self, registers: Sequence[int], shape: Shape) -> Places:
        """The array of which each thread has its `share` in these registers."""
        first = np.array(registers, np.int32).reshape(share(shape, self._lanes)) * self._lanes
        if not is_spread(shape, self._lanes):
            return first
        varies = np.array([self.code.varies[register] for register in registers], bool)
        group, lane = np.divmod(np.arange(shape[-1], dtype=np.int32), self._lanes)
        return first[..., group] + lane * varies.reshape(first.shape)[..., group]

    def registers(self, array: Places) -> list[int]:
        """The inverse of `places`. It fetches the entries that are in the wrong lane."""
        lanes = self._lanes
        if lanes == 1:
            return np.ravel(array).tolist()
        if not is_spread(array.shape, lanes):
            return [self.in_all_lanes(place) for place in np.ravel(array).tolist()]
        rows = array.reshape(-1, array.shape[-1]).tolist()
        return [self._dealt(r[i : i + lanes]) for r in rows for i in range(0, len(r), lanes)]

    def in_all_lanes(self, place: int) -> int:
        code, (register, lane) = self.code, divmod(place, self._lanes)
        if not code.varies[register]:
            return register
        return self._shuffle(register, code.constant(lane))

    def _shuffle(self, register: int, source: int) -> int:
        dtype, varies = self.code.dtypes[register], self.code.varies[source]
        return self.code.apply("shuffle", register, source, dtype=dtype, varies=varies)

    def _rotated(self, register: int, distance: int) -> int:
        """Each lane gets what the lane so many further on has."""
        code = self.code
        if not distance or not code.varies[register]:
            return register
        return self._shuffle(register, code.apply("add", code.lane, code.constant(distance)))

    def _dealt(self, places: list[int]) -> int:
        """A register that has one of these entries in each lane."""
        if len(set(places)) == 1 and (len(places) > 1 or places[0] % self._lanes):
            return self.in_all_lanes(places[0])
        lanes = self._lanes
        sources = [self._rotated(p // lanes, (p - lane) % lanes) for lane, p in enumerate(places)]
        result = sources[0]
        for lane in range(1, len(sources)):
            if sources[lane] != sources[lane - 1]:
                result = self.code.apply("select", self.lane_below(lane), result, sources[lane])
        return result

    def lane_below(self, count: int) -> int:
        return self.code.apply("lt", self.code.lane, self.code.constant(count))

    def map(self, rule: Callable[..., int], *arrays: Places) -> Places:
        """`rule` of one register from each array, for every entry."""
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
        require_small(shape)
        if is_spread(shape, self._lanes) and all(map(self._is_known_index, arrays)):
            # Taken entry by entry, they stay known.
            columns = [np.broadcast_to(a // self._lanes, shape).ravel().tolist() for a in arrays]
            return np.array(list(map(rule, *columns)), np.int32).reshape(shape) * self._lanes
        columns = [self.registers(np.broadcast_to(array, shape)) for array in arrays]
        return self.places(list(map(rule, *columns)), shape)

    def apply(self, name: str, *arrays: Places) -> Places:
        return self.map(functools.partial(self.code.apply, name), *arrays)

    def reduce(self, name: str, array: Places, axes: Sequence[int], identity: Places) -> Places:
        """Combine the entries along these axes by the instruction `name`."""
        shape = tuple(n for axis, n in enumerate(array.shape) if axis not in axes)
        if not array.size:
            return np.broadcast_to(identity, shape)
        across = is_spread(array.shape, self._lanes) and array.ndim - 1 in axes
        within = [axis for axis in axes if not across or axis != array.ndim - 1]
        terms = np.moveaxis(array, within, range(len(within)))
        terms = terms.reshape(-1, *terms.shape[len(within) :])
        rows = np.array([self.registers(np.asarray(term)) for term in terms]).T
        if not across:
            return self.places([self._combined(name, row) for row in rows.tolist()], shape)
        neutral = self.registers(identity)[0]
        groups = rows.reshape(math.prod(shape), -1, len(terms))
        totals = [self._across_lanes(name, own, array.shape[-1], neutral) for own in groups]
        return np.array(totals, np.int32).reshape(shape) * self._lanes

    def _combined(self, name: str, registers: list[int]) -> int:
        combine = functools.partial(functools.reduce, functools.partial(self.code.apply, name))
        chains = _PARTIAL_SUMS if len(registers) >= 4 * _PARTIAL_SUMS else 1
        return combine([combine(registers[chain::chains]) for chain in range(chains)])

    def _across_lanes(self, name: str, groups: np.ndarray, count: int, neutral: int) -> int:
        """The total of `count` spread entries. `groups` has a row of registers for each round."""
        code, lanes = self.code, self._lanes
        last = groups[-1].tolist()
        if count % lanes:
            last = [code.apply("select", self.lane_below(count % lanes), r, neutral) for r in last]
        total = self._combined(name, groups[:-1].ravel().tolist() + last)
        for level in range(lanes.bit_length() - 1):
            total = code.apply(name, total, self._rotated(total, 2**level))
        # Lanes round differently, and they must take the same branches. So all use the first's.
        return self.in_all_lanes(total * lanes)
