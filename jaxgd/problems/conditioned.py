"""A regression as a problem in the variables of a `ChangeOfVariables`."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self, cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgd import checks, penalties, sets
from jaxgd.krylov import Correction, conjugate_gradients
from jaxgd.oracle import MAX_FACTORED_DIM, Evaluation
from jaxgd.problems import data
from jaxgd.problems.base import Attainment, Problem
from jaxgd.problems.change import ChangeOfVariables, Columns
from jaxgd.problems.least_squares import LeastSquares
from jaxgd.problems.logistic import Logistic
from jaxgd.problems.matrices import Units
from jaxgd.problems.pseudoinverse import Noise, Pseudoinverse, pseudoinverse
from jaxgd.trees import Scalar, matmul


class Coefficients(NamedTuple):
    """A point in both variables. z cannot be had back from w, whose rounding moves the level."""

    w: Any
    z: Any


class Original(NamedTuple):
    """What a run needs of the user's problem to report in its units.

    Attributes:
        restriction: any constraint or penalty, on w.
        units: those that `standardize` gave gradients and distances.
        tilt: the part of the problem's tilt that stands for `restriction`.
    """

    restriction: sets.Constraint | penalties.ElasticNet | None
    units: Units | None
    minimiser: Array | None
    tilt: Any


class Conditioned(Problem):
    """A regression in z: its loss, plus ½Σ ridge·w² + tilt·w.

    Attributes:
        loss: a function of the centred features' coefficients and of the level.
    """

    loss: LeastSquares | Logistic
    change: ChangeOfVariables
    ridge: Array
    tilt: Array
    original: Original

    gradient_shows_all: ClassVar[bool] = True

    @property
    def is_convex(self) -> bool:
        return True

    def _lifted(self, z: Any, change: ChangeOfVariables) -> Any:
        """The unknowns of `loss`. An intercept is not among them, as it is part of the level."""
        w, level = change.original(z)
        return data.array_module(w).append(w[: self.loss.x0.size - 1], level)

    def _pulled_back(self, grad: Any, by_coefficient: Any = 0) -> Any:
        """Gradients of `loss`, a row each, plus any in w, as gradients in z."""
        level = grad[..., -1:]
        own = data.array_module(grad).concatenate([grad[..., :-1], 0 * level], axis=-1)
        return self.change.pulled_back(own[..., : self.x0.size] + by_coefficient, level)

    def value(self, x: Array) -> Array:
        return self.evaluate(x).value

    def evaluate(self, x: Array) -> Evaluation:
        (value, grad), w = (
            self.loss.evaluate(self._lifted(x, self.change)),
            self.change.original(x)[0],
        )
        value += jnp.sum((self.ridge * w / 2 + self.tilt) * w)
        return Evaluation(value, self._pulled_back(grad, self.ridge * w + self.tilt))

    def hvp(self, x: Array, v: Array) -> Array:
        linear = self.change.linear
        product = self.loss.hvp(self._lifted(x, self.change), self._lifted(v, linear))
        return self._pulled_back(product, self.ridge * linear.original(v)[0])

    def _ridge_rows(self) -> Any:
        """The ridge's share of the Hessian in z is this matrix's transpose times itself."""
        xp = data.array_module(self.ridge, self.change)
        return self.change.pulled_back(xp.diag(xp.sqrt(self.ridge)), 0)

    def ridge_step(self, x: Array) -> tuple[Array, Array]:
        """For the faint entries: the z at which the ridge balances the rest, and the step size."""
        faint = self.change.faint
        rest = dataclasses.replace(self, ridge=jnp.where(faint, 0, self.ridge))
        size = jnp.where(faint, self.change.scales, 0) ** 2 / jnp.where(faint, self.ridge, 1)
        return -size * rest.evaluate(x).grad, size

    def params(self, x: Any) -> Array:
        return x.z if isinstance(x, Coefficients) else self.change.standard(x)

    def reported(self, params: Array) -> Array:
        return self.change.original(params)[0]


class ConditionedLogistic(Conditioned):
    loss: Logistic

    may_lack_minimiser: ClassVar[bool] = True

    def hessian(self, x: Array) -> Array:
        hessian = self.loss.hessian(self._lifted(x, self.change))
        ridge = self._ridge_rows()
        return self._pulled_back(self._pulled_back(hessian).T) + matmul(ridge.T, ridge)

    def attainment(self, x: Array, correction: Callable[[Array], Correction]) -> Attainment:
        def lifted(wanted: Array) -> Correction:
            found = correction(wanted)
            return found._replace(vector=self._lifted(found.vector, self.change))

        loss = dataclasses.replace(self.loss, ridge=self.ridge)
        likely, escape = loss.attainment(self._lifted(x, self.change), lifted)
        escape = jnp.where(self.change.pivot, escape[-1], escape[: x.size] * self.change.scales)
        is_tilted = jnp.sum(self.tilt * self.change.original(escape)[0]) != 0
        return Attainment(likely, jnp.where(is_tilted, 0, escape))


class ConditionedSquares(Conditioned):
    """Its `factors` leave out the tilt, which only a restricted run has."""

    loss: LeastSquares
    noise: Noise = eqx.field(kw_only=True)
    factors: Pseudoinverse | None = eqx.field(default=None, kw_only=True)

    is_quadratic: ClassVar[bool] = True

    def factored(self) -> Self:
        if self.factors is not None or not self.loss.can_factor:
            return self
        xp, zero = (
            data.array_module(self.loss.matrix, self.change),
            np.zeros(self.x0.size, self.x0.dtype),
        )
        matrix = self.loss.matrix.dense()
        target = self.loss.target - (matrix * self._lifted(zero, self.change)[None, :]).sum(axis=1)
        matrix = xp.vstack([self._pulled_back(matrix), self._ridge_rows()])
        target = xp.append(target, -xp.sqrt(self.ridge) * self.change.original(zero)[0])
        return dataclasses.replace(self, factors=pseudoinverse(matrix, target, self.noise))

    def correction(self, x: Array, grad: Array, radius: Scalar = jnp.inf) -> Correction:
        factors = self.factored().factors
        if factors is None:
            return super().correction(x, grad, radius)
        return Correction(factors.error(x), factors.is_resolved)

    def newton_direction(self, x: Array, grad: Array, rtol: Scalar) -> Array:
        if self.loss.can_factor:
            return self.correction(x, grad).vector
        return conjugate_gradients(
            partial(self.hvp, x), grad, x, jnp.inf, value=self.value(x)
        ).vector


class Solved(Conditioned):
    """A regression whose minimiser has been found on the host.

    Attributes:
        end: that point. Its coefficients were uncentred before they were rounded.
        least: the value there.
        is_certain: false if it may be wrong.
    """

    end: Coefficients
    least: Any
    is_certain: Any

    @classmethod
    def of(cls, problem: Conditioned, w: Any, level: Any, least: Any, is_certain: Any) -> "Solved":
        dtype, change = problem.x0.dtype, problem.change
        with np.errstate(over="ignore"):
            z = np.where(change.pivot, level, w * change.scales)
            w, z, least = (np.asarray(part, dtype) for part in (w, z, least))
        parts = problem.x0, problem.loss, change, problem.ridge, problem.tilt, problem.original
        return cls(*parts, Coefficients(w, z), least, is_certain & np.isfinite(w).all())

    def has_ended(self, x: Array) -> Array:
        return jnp.all(x == self.end.z)

    def evaluate(self, x: Array) -> Evaluation:
        value, grad = super().evaluate(x)
        return Evaluation(jnp.where(self.has_ended(x), self.least, value), grad)

    def reported(self, params: Array) -> Array:
        return jnp.where(self.has_ended(params), self.end.w, super().reported(params))

    def correction(self, x: Array, grad: Array, radius: Scalar = jnp.inf) -> Correction:
        return Correction(x - self.end.z, self.is_certain & self.has_ended(x))


def conditioned(
    problem: LeastSquares | Logistic, change: ChangeOfVariables, start: Any, *rest: Any
) -> Conditioned:
    """`rest` is the ridge, the tilt and the `Original`. The arrays may have any precision."""
    assert problem.centred is not None
    centred, x0 = problem.centred.rounded(start.dtype), change.standard(start)
    origin: Any = np.zeros(len(centred.means) + 1, start.dtype)
    if isinstance(problem, Logistic):
        loss = Logistic(origin, centred.matrix, problem.signs, origin)
        return ConditionedLogistic(x0, loss, change, *rest)
    squares = LeastSquares(origin, centred.matrix, centred.target, centred.floor, None)
    xp = data.array_module(change)
    offsets = xp.where(change.pivot, 0, change.means / change.scales)
    noise = Noise(centred.epsilon * xp.hypot(offsets, 1), centred.rows, centred.floor)
    return ConditionedSquares(x0, squares, change, *rest, noise=noise)


def solved_on_host(problem: LeastSquares | Logistic, found: Conditioned) -> Conditioned:
    """Reduced least squares, solved in float64 whatever the precision. Any other is left alone."""
    assert problem.centred is not None
    is_reduced = isinstance(problem.centred.target, np.ndarray)
    if not is_reduced or checks.is_traced(found) or found.x0.size >= MAX_FACTORED_DIM:
        return found
    ridge, z = np.asarray(found.ridge, float), np.asarray(problem.x0, float)
    change = Columns.of(problem.centred, ridge, z.dtype).change(found.change.pivot)
    exact = cast(ConditionedSquares, conditioned(problem, change, z, ridge, None, None)).factored()
    factors, z = cast(Pseudoinverse, exact.factors), exact.x0
    for _ in range(3):  # refinement removes the rounding of a distant start
        z = z - factors.error(z)
    least = problem.centred.floor + np.sum((factors.matrix @ z - factors.target) ** 2) / 2
    return Solved.of(found, *change.original(z), least, factors.is_resolved)
