"""What a method may ask about the function it minimises."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgd import trees
from jaxgd.krylov import Correction, conjugate_gradients, newton_correction
from jaxgd.penalties import Penalty
from jaxgd.sets import Constraint
from jaxgd.trees import Params, Scalar

MAX_FACTORED_DIM = 512
"""Beyond this many unknowns, linear systems are solved from matrix products alone."""


class Evaluation(NamedTuple):
    """The value and the gradient at one point."""

    value: Array
    grad: Params


class GaussNewton(NamedTuple):
    """The Jacobian J of a sum of squares at one point, as a method uses it, on flat vectors.

    Attributes:
        scales: the lengths of its columns.
        solve: (d, g) ↦ (JᵀJ + diag(d²))⁻¹g.
    """

    scales: Array
    solve: Callable[[Array, Array], Array]


_REMEDIES = {
    "while_loop": (
        "a while_loop in the function has no reverse-mode derivative: use lax.scan, or "
        "lax.fori_loop with fixed bounds, or give the loop a jax.custom_vjp"
    ),
    "callbacks do not support": (
        "a callback in the function has no derivative: give it one with jax.custom_vjp"
    ),
}


@contextlib.contextmanager
def explaining_derivatives() -> Iterator[None]:
    """Names the remedy when JAX cannot differentiate a user's function."""
    try:
        yield
    except ValueError as error:
        for sign, remedy in _REMEDIES.items():
            if sign in str(error):
                raise ValueError(remedy) from error
        raise


def _value_and_grad(fn: Callable[[Params], Array], x: Params) -> Evaluation:
    with explaining_derivatives():
        value, grad = jax.value_and_grad(fn)(x)
    # For complex parameters JAX returns the conjugate of the direction of ascent.
    return Evaluation(value, optax.tree.conj(grad))


def central_difference(fn: Callable[[Params], Params], x: Params, v: Params) -> Params:
    """The derivative of `fn` at x along v, from its values on either side.

    The step changes no entry by more than ∛ε of its size. A tiny entry takes the others' size.
    """
    sizes, lengths, share = abs(trees.flat(x)), abs(trees.flat(v)), trees.epsilon(x) ** (1 / 3)
    sizes = jnp.maximum(sizes, share * jnp.where(sizes.max() > 0, sizes.max(), 1))
    size = jnp.where(lengths.max() > 0, share / jnp.max(lengths / sizes), 1)
    ahead, behind = (fn(trees.add_scaled(x, side * size, v)) for side in (1, -1))
    return trees.scale(0.5 / size, optax.tree.sub(ahead, behind))


class Function(trees.Module):
    """A real function of a pytree. Subclasses with known structure replace the derivatives.

    Attributes:
        is_quadratic: the gradient is affine.
        gradient_shows_all: the gradient is finite wherever x is, and while ‖g‖² is finite, so are
            x and the value. The loop then need watch nothing else for an overflow.
    """

    is_quadratic: ClassVar[bool] = False
    gradient_shows_all: ClassVar[bool] = False

    def adapt(self, penalty: Penalty) -> Penalty:
        """A penalty as it applies to this function's unknowns."""
        return penalty

    def factored(self) -> Self:
        """The same function with any factorisation that every step would repeat done once."""
        return self

    @abc.abstractmethod
    def value(self, x: Params) -> Array:
        """f(x)."""

    def evaluate(self, x: Params) -> Evaluation:
        """f(x) and ∇f(x)."""
        return _value_and_grad(self.value, x)

    def hvp(self, x: Params, v: Params) -> Params:
        """∇²f(x)·v, in reverse mode only, so that `custom_vjp` functions have one too.

        A gradient that JAX cannot differentiate, such as one from a callback, is differenced.
        """
        try:
            return _value_and_grad(lambda y: trees.dot(self.evaluate(y).grad, v), x).grad
        except (ValueError, NotImplementedError):
            return central_difference(lambda y: self.evaluate(y).grad, x, v)

    def correction(self, x: Params, grad: Params, radius: Scalar = jnp.inf) -> Correction:
        """The Newton correction ∇²f(x)⁻¹·grad, which estimates x − x*.

        The search may give up once the correction is known to be longer than `radius`.
        """
        return newton_correction(partial(self.hvp, x), grad, x, radius, self.value(x))

    def gauss_newton(self, x: Params, free: Array) -> GaussNewton:
        """The linear model of the residuals, in the entries of the flat x that are `free`."""
        raise TypeError(
            "this method needs the residuals: build the problem with nonlinear_least_squares"
        )

    def hessian(self, x: Params) -> Array:
        """∇²f(x) as a matrix, over the entries of `trees.ravel_real`."""
        return trees.matrix_of(lambda v: self.hvp(x, v), x)

    def rough_hessian(self, x: Params) -> Array:
        """`hessian`, in single precision where that is faster."""
        return self.hessian(x)

    def hessian_diagonal(self, x: Params) -> Params:
        """The diagonal of ∇²f(x). Without known structure it takes a product per entry."""
        return diagonal_of(lambda v: self.hvp(x, v), x)

    def newton_direction(self, x: Params, grad: Params, rtol: Scalar) -> Params:
        """∇²f(x)⁻¹·grad, made to lead downhill. An iterative solve may stop at `rtol`."""
        length = trees.norm(grad)
        # With no curvature to go by, try a step as long as x.
        flat_step = jnp.where(length > 0, (1 + trees.norm(x)) / length, 0)
        if trees.size(x) > MAX_FACTORED_DIM:
            found = conjugate_gradients(lambda v: self.hvp(x, v), grad, x, jnp.inf, rtol).vector
        else:
            vector, unravel = trees.ravel_real(grad)
            found = unravel(downhill_solve(self.hessian(x), vector, flat_step))
        size = trees.max_abs(found)
        return trees.where((size > 0) & (size < jnp.inf), found, trees.scale(flat_step, grad))


def diagonal_of(linear: Callable[[Params], Params], x: Params) -> Params:
    """The diagonal of a linear map between pytrees like x, without holding its matrix."""
    vector, unravel = trees.ravel_real(x)

    def entry(index: Array) -> Array:
        unit = unravel(jnp.zeros_like(vector).at[index].set(1))
        return trees.dot(unit, linear(unit))

    return unravel(jax.lax.map(entry, jnp.arange(vector.size), batch_size=64))


def downhill_solve(hessian: Array, grad: Array, flat_step: Array) -> Array:
    """|H|⁻¹·grad, where |H| has the magnitudes of H's eigenvalues.

    H is first scaled to a unit diagonal, so that an unknown in small units is not taken for a flat
    direction. If all of H is zero, the result is `flat_step`·grad.
    """
    entries, eps = jnp.abs(hessian), trees.epsilon(grad)
    rows, sizes = entries.max(axis=1), jnp.diag(entries)
    # In an indefinite matrix a diagonal entry may be too small to say anything of the unit.
    outweighed = eps**0.25 * entries > jnp.outer(jnp.sqrt(sizes), jnp.sqrt(sizes))
    sizes = jnp.where(outweighed.any(axis=1), jnp.maximum(sizes, eps**0.5 * rows), sizes)
    scales = (
        jnp.where(rows > 0, sizes, jnp.where(rows.max() > 0, rows.max(), 1 / flat_step)) ** -0.5
    )
    eigenvalues, vectors = jnp.linalg.eigh(scales[:, None] * hessian * scales[None, :])
    curvature, top = jnp.abs(eigenvalues), jnp.maximum(jnp.abs(eigenvalues).max(), 1)
    curvature = jnp.where(curvature > 16 * eps * top, curvature, top)
    along = jnp.sum(vectors * (scales * grad)[:, None], axis=0) / curvature
    return scales * jnp.sum(vectors * along[None, :], axis=1)


@dataclass(frozen=True)
class Oracle:
    """A method's view of the problem at the current point.

    Attributes:
        grad: the gradient there.
        value: the value there.
        function: for trial points (`value`, `evaluate`) and curvature (`hvp`, `hessian`).
        constraint: the projection that a method with `projects = True` must apply, or None.
        penalty: one whose prox a method with `takes_penalty = True` must apply, or None.
        precondition: v ↦ Mv, which has been applied to `grad` already.
        true_grad: the gradient before any preconditioner.
    """

    grad: Params
    known_value: Array | None = None
    known_function: Function | None = None
    constraint: Callable[[Params], Params] | None = None
    unconditioned_grad: Params = None
    penalty: Penalty | None = None
    precondition: Callable[[Params], Params] = lambda v: v

    @property
    def is_restricted(self) -> bool:
        return self.constraint is not None or self.penalty is not None

    def prox(self, x: Params, size: Scalar) -> Params:
        """Where the constraint or the penalty takes x, after a step of this size."""
        if self.penalty is not None:
            return self.penalty.prox(x, size)
        return x if self.constraint is None else self.constraint(x)

    def evaluate(self, x: Params) -> Evaluation:
        """At a trial point, in the dtypes of `here`."""
        value, grad = self.function.evaluate(x)
        if isinstance(self.constraint, Constraint):
            grad = self.constraint.finite_gradient(x, grad)
        return trees.cast_like(Evaluation(value, grad), self.here)

    def real(self, number: Scalar) -> Array:
        """In the dtype of step sizes and inner products, which a value need not have."""
        return jnp.asarray(number).astype(trees.real_dtype(self.grad))

    @property
    def here(self) -> Evaluation:
        """The value and the true gradient, with no weak dtype, as a loop needs."""
        here = Evaluation(self.value, self.true_grad)
        return trees.cast_like(here, here)

    @property
    def true_grad(self) -> Params:
        return self.grad if self.unconditioned_grad is None else self.unconditioned_grad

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
