"""What problems share whose unknown is one vector and whose data is one matrix."""

import dataclasses
from typing import Any, ClassVar, Self

import equinox as eqx
import numpy as np
from jax import Array

from jaxgd.penalties import Penalty
from jaxgd.problems import data
from jaxgd.problems.base import Problem
from jaxgd.problems.centring import Centred
from jaxgd.problems.matrices import Matrix, Units


def start_vector(name: str, x: Any, dim: int, dtype: np.dtype) -> Array:
    """Zero by default. A start that is not finite is a status, not an error."""
    x = np.zeros(dim, dtype) if x is None else x
    return data.own_copy(data.real_vector(name, x, dim, dtype, finite=False))


class VectorProblem(Problem):
    """A problem in one vector, defined by one matrix.

    Attributes:
        intercept: the last column of the data is all ones.
        units: the change of variables that `standardize` made, if any.
        centred: a regression's data for its default solve; None if it can do without.
    """

    matrix: Matrix
    intercept: bool = eqx.field(default=False, kw_only=True, static=True)
    units: Units | None = eqx.field(default=None, kw_only=True)
    centred: Centred | None = eqx.field(default=None, kw_only=True, repr=False)

    gradient_shows_all: ClassVar[bool] = True

    def value(self, x: Array) -> Array:
        return self.evaluate(x).value

    def traced(self, x: Any = None) -> Self:
        return self if self.centred is None else dataclasses.replace(self, centred=None)

    def adapt(self, penalty: Penalty) -> Penalty:
        return penalty.sparing_intercept(self.x0) if self.intercept else penalty

    def params(self, x: Any) -> Array:
        x = start_vector("x", x, self.x0.size, self.x0.dtype)
        return x if self.units is None else self.units.standard(x)

    @property
    def start(self) -> Array:
        return self.x0 if self.units is None else self.units.standard(self.x0)

    @property
    def changes_units(self) -> bool:
        return self.units is not None

    def reported(self, params: Array) -> Array:
        return params if self.units is None else self.units.original(params)

    def starting_at(self, x0: Any) -> Self:
        return super().starting_at(start_vector("x0", x0, self.x0.size, self.x0.dtype))
