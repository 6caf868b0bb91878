"""What a method may ask about the function it minimises."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgd import trees
from jaxgd.krylov import Correction, conjugate_gradients
from jaxgd.trees import Params, Scalar


class Evaluation(NamedTuple):
    """The value and the gradient at one point."""

    value: Array
    grad: Params


def _value_and_grad(fn: Callable[[Params], Array], x: Params) -> Evaluation:
    value, grad = jax.value_and_grad(fn)(x)
    # For complex parameters JAX returns the conjugate of the direction of ascent.
    return Evaluation(value, optax.tree.conj(grad))


class Function(eqx.Module):
    """A real function of a pytree. Subclasses with known structure replace the derivatives."""

    @abc.abstractmethod
    def value(self, x: Params) -> Array:
        """f(x)."""

    def evaluate(self, x: Params) -> Evaluation:
        """f(x) and ∇f(x)."""
        return _value_and_grad(self.value, x)

    def hvp(self, x: Params, v: Params) -> Params:
        """∇²f(x)·v, in reverse mode only, so that `custom_vjp` functions have one too."""
        return _value_and_grad(lambda y: trees.dot(self.evaluate(y).grad, v), x).grad

    def correction(self, x: Params, grad: Params, radius: Scalar = jnp.inf) -> Correction:
        """The Newton correction ∇²f(x)⁻¹·grad, which estimates x − x*.

        The search may give up once the correction is known to be longer than `radius`.
        """
        return conjugate_gradients(lambda v: self.hvp(x, v), grad, trees.norm(x), radius)


@dataclass(frozen=True)
class Oracle:
    """A method's view of the problem at the current point.

    Attributes:
        grad: the gradient there.
        value: the value there.
        function: for trial points (`value`, `evaluate`) and curvature (`hvp`, `correction`).
    """

    grad: Params
    known_value: Array | None = None
    known_function: Function | None = None

    @property
    def value(self) -> Array:
        if self.known_value is None:
            raise ValueError(
                "this method needs the loss: call update(grads, state, params, value=loss)"
            )
        return self.known_value

    @property
    def function(self) -> Function:
        if self.known_function is None:
            raise ValueError(
                "this method evaluates the loss at trial points: call "
                "update(grads, state, params, value=loss, value_fn=loss_fn)"
            )
        return self.known_function
