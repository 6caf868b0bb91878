"""A method stepped by hand, away from the solver: on any function, or on a test quadratic."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgd import trees
from jaxgd.methods.base import Method
from jaxgd.oracle import Evaluation, Function, Oracle
from jaxgd.trees import Params


class Position(NamedTuple):
    x: Params
    state: Any


def _oracle(function: Function, x: Params) -> Oracle:
    value, grad = function.evaluate(x)
    return Oracle(grad, value, function)


def first_position(method: Method, function: Function, x: Params) -> Position:
    return Position(x, method.init(x, _oracle(function, x)))


def next_position(method: Method, function: Function, at: Position) -> tuple[Position, Array]:
    """The next position, and the step to it as a flat vector, before it is rounded into x."""
    step = method.step(*at, _oracle(function, at.x))
    x, change = step.applied_to(at.x)
    return Position(x, step.state), trees.flat(change)


class ModalQuadratic(Function):
    """Σ curvature·x²/2 + slope·x over the entries of x, each of which stands for an eigenmode."""

    curvature: Params
    slope: Any = 0.0

    def value(self, x: Params) -> Array:
        return self.evaluate(x).value

    def evaluate(self, x: Params) -> Evaluation:
        return _evaluate(self.curvature, self.slope, x)

    def hvp(self, x: Params, v: Params) -> Params:
        return jax.tree.map(jnp.multiply, self.curvature, v)

    def hessian(self, x: Params) -> Array:
        raise ValueError("it reads the Hessian's entries, which the eigenvalues do not determine")

    hessian_diagonal = hessian


@jax.jit
def _evaluate(curvature: Params, slope: Array, x: Params) -> Evaluation:
    grad = jax.tree.map(lambda c, leaf: c * leaf + slope, curvature, x)
    return Evaluation(trees.dot(x, jax.tree.map(lambda g: (g + slope) / 2, grad)), grad)
