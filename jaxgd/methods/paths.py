"""Where a step of each size would lead. A method offers a path, and a step rule picks the size."""

import abc
from dataclasses import dataclass

import jax.numpy as jnp
import optax
from jax import Array

from jaxgd import trees
from jaxgd.oracle import Oracle
from jaxgd.trees import Params, Scalar


class Path(abc.ABC):
    oracle: Oracle

    @abc.abstractmethod
    def trial(self, size: Scalar) -> tuple[Params, Params]:
        """The point that this step size gives, and the change that leads to it."""

    @abc.abstractmethod
    def allowance(self, size: Array, change: Params) -> Array:
        """By how much f may exceed its linear model there: D(x⁺, x)/α in the method's geometry."""

    @abc.abstractmethod
    def polyak_size(self, gap: Array) -> Array:
        """The step size that suits a convex function this far above its minimum."""


@dataclass(frozen=True)
class Ray(Path):
    """x − α·direction, followed by the oracle's projection or prox.

    Attributes:
        demand: the share of the decrease of the linear model that a step must achieve.
    """

    x: Params
    direction: Params
    oracle: Oracle
    demand: float = 0.5

    def trial(self, size: Scalar) -> tuple[Params, Params]:
        change = trees.scale(-size, self.direction)
        if self.x is None:  # optax's `update` was given no parameters
            return None, change
        point = optax.tree.add(self.x, change)
        if not self.oracle.is_restricted:
            return point, change
        point = self.oracle.prox(point, size)
        return point, optax.tree.sub(point, self.x)

    def allowance(self, size: Array, change: Params) -> Array:
        if self.oracle.is_restricted and self.direction is self.oracle.true_grad:
            return trees.dot(change, change) / (2 * size)
        return (self.demand - 1) * trees.dot(self.oracle.true_grad, change)

    def polyak_size(self, gap: Array) -> Array:
        if self.oracle.penalty is not None:
            raise ValueError("polyak takes no penalty: use backtracking()")
        slope = trees.dot(self.oracle.true_grad, self.direction)
        return jnp.where(slope > 0, gap / slope, 0)
