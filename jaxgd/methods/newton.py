"""Newton's method, with a new Hessian at every step or only now and then."""

from functools import partial
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array, lax

from jaxgd import checks, trees
from jaxgd.methods.base import Method, Step
from jaxgd.methods.lbfgs import Patience
from jaxgd.methods.line_search import Backtracking, Wolfe, value_noise
from jaxgd.methods.secants import bfgs_update
from jaxgd.methods.step_rules import Ray, StepSize, as_step_size, rule
from jaxgd.oracle import Oracle
from jaxgd.trees import Params, matmul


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
        length = trees.norm(oracle.grad)
        first = jnp.where(state.first_grad_norm > 0, state.first_grad_norm, length)
        # An iterative solve need only keep pace with the gradient to converge quadratically.
        direction = oracle.function.newton_direction(
            x, oracle.grad, jnp.minimum(0.1, length / first)
        )
        ray = Ray(x, direction, oracle, armijo=0.25)
        choice = rule(self.step_size).choose_afresh(ray, state.step_size)

        # Once the gradient is all rounding, steps are noise that may stay far above an ulp of x.
        decrement = trees.dot(oracle.grad, direction)
        stuck = (decrement >= state.decrement) & (decrement <= value_noise(oracle))
        return choice.or_failed(stuck).along(ray, NewtonState(first, decrement, choice.state))


newton = Newton


class LaggedState(NamedTuple):
    x: Array  # the last point and its gradient, flat
    grad: Array
    inverse: Array
    due: Array  # the step that takes the next Hessian
    patience: Patience
    step_size: Any


class LaggedNewton(Method):
    """BFGS whose matrix is replaced by the inverse Hessian now and then, ever more seldom.

    It is for convex functions of up to a few hundred unknowns. The updates mend what a Hessian
    gets wrong, so one in single precision will do.

    Attributes:
        lag: the step that takes the first Hessian; the others are at twice the last, plus one.
        step_size: a rule, which starts from its `initial` at every step.

    >>> import jaxgd
    >>> print(jaxgd.solve(jaxgd.quadratic([2, 5], [4, -5]), jaxgd.lagged_newton()).x.round(3))
    [ 2. -1.]
    """

    lag: int = eqx.field(
        default=2, static=True, converter=partial(checks.whole_number, "lag", least=0)
    )
    step_size: StepSize = eqx.field(
        default_factory=lambda: Wolfe(curvature=0.5), converter=as_step_size
    )

    has_linear_rate: ClassVar[bool] = False
    own_geometry: ClassVar[bool] = True

    def init(self, x: Params, oracle: Oracle) -> LaggedState:
        flat, sizes = trees.flat(x), rule(self.step_size).init(x)
        identity, patience = jnp.eye(flat.size, dtype=flat.dtype), Patience.start(flat.dtype)
        return LaggedState(
            flat, jnp.zeros_like(flat), identity, jnp.int32(self.lag), patience, sizes
        )

    def step(self, x: Params, state: LaggedState, oracle: Oracle) -> Step:
        flat, unravel = trees.ravel_real(x)
        grad = trees.flat(oracle.grad)
        fresh = state.patience.steps == state.due
        inverse = lax.cond(
            fresh,
            lambda: _inverse(oracle.function.rough_hessian(x), state.inverse),
            lambda: bfgs_update(state.inverse, flat - state.x, grad - state.grad),
        )
        ray = Ray(x, unravel(matmul(inverse, grad)), oracle, armijo=1e-4)
        choice = rule(self.step_size).choose_afresh(ray, state.step_size)
        patience = state.patience.after(oracle.known_value, trees.max_abs(grad))
        # A failed search may be the fault of the updates, so it is tried once more without.
        no_step = choice.has_failed
        due = jnp.where(no_step, patience.steps, jnp.where(fresh, 2 * state.due + 1, state.due))
        choice = choice._replace(failed=(no_step & fresh) | patience.has_ended)
        return choice.along(ray, LaggedState(flat, grad, inverse, due, patience, choice.state))


def _inverse(hessian: Array, fallback: Array) -> Array:
    """The inverse of a Hessian, or `fallback` if it is not positive definite.

    It is scaled to a unit diagonal and shifted by more than its rounding, before it is factored.
    """
    diagonal, identity = jnp.diag(hessian), jnp.eye(len(hessian), dtype=hessian.dtype)
    scales = jnp.where(diagonal > 0, diagonal, diagonal.max()) ** -0.5
    shift = 8 * len(hessian) ** 0.5 * trees.epsilon(hessian)
    scaled = scales[:, None] * hessian * scales[None, :] + shift * identity
    factor = lax.linalg.cholesky(scaled, symmetrize_input=False)
    root = jax.scipy.linalg.solve_triangular(factor, jnp.diag(scales), lower=True)
    root = root.astype(fallback.dtype)
    return jnp.where(jnp.isfinite(root[-1, -1]), matmul(root.T, root), fallback)


lagged_newton = LaggedNewton
