"""Damped Newton."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jaxgd import trees
from jaxgd.methods.base import Method, Step
from jaxgd.methods.line_search import Backtracking, value_noise
from jaxgd.methods.paths import Ray
from jaxgd.methods.step_rules import StepSize, as_step_size, rule
from jaxgd.oracle import Oracle
from jaxgd.trees import Params


class NewtonState(NamedTuple):
    first_grad_norm: Array
    decrement: Array  # gᵀH⁻¹g at the last step
    step_size: Any


class Newton(Method):
    """Newton's method, x⁺ = x − αH⁻¹g, with α halved from 1 until f falls by αgᵀH⁻¹g/4.

    It converges quadratically near a minimiser with a positive definite Hessian; on the logistic
    loss it is IRLS. Negative curvature is taken as positive, so saddles repel, and flat
    directions get a gradient step. Large problems use conjugate gradients on Hessian products.

    Attributes:
        step_size: replaces the damping; 1.0 gives the undamped method.

    >>> import jaxgd
    >>> print(jaxgd.solve(jaxgd.quadratic([2, 5], [4, -5]), jaxgd.newton()).x)
    [ 2. -1.]
    """

    step_size: StepSize = eqx.field(default_factory=Backtracking, converter=as_step_size)

    has_linear_rate: ClassVar[bool] = False
    own_geometry: ClassVar[bool] = True

    def init(self, x: Params, oracle: Oracle) -> NewtonState:
        zero = jnp.zeros((), trees.real_dtype(x))
        return NewtonState(zero, zero + jnp.inf, rule(self.step_size).init(x))

    def step(self, x: Params, state: NewtonState, oracle: Oracle) -> Step:
        length, sizes = trees.norm(oracle.grad), rule(self.step_size)
        first = jnp.where(state.first_grad_norm > 0, state.first_grad_norm, length)
        # An iterative solve need only keep pace with the gradient to converge quadratically.
        direction = oracle.function.newton_direction(
            x, oracle.grad, jnp.minimum(0.1, length / first)
        )
        ray = Ray(x, direction, oracle, demand=0.25)
        choice = sizes.choose(ray, sizes.init(x) if sizes.adaptive else state.step_size)

        # At the rounding floor the steps are noise, which may stay far above an ulp of x.
        decrement = trees.dot(oracle.grad, direction)
        stuck = (decrement >= state.decrement) & (decrement <= value_noise(oracle))
        return choice.or_failed(stuck).along(ray, NewtonState(first, decrement, choice.state))


newton = Newton
