"""Closed convex sets for `projected`. Norms and sums run over all leaves of a pytree."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxgd import checks, tracing, trees
from jaxgd.krylov import Correction, newton_correction
from jaxgd.scaling import pseudorandom
from jaxgd.trees import Params, Scalar

__all__ = ["Constraint", "ball", "box", "custom", "l1_ball", "non_negative", "simplex"]


class Face(NamedTuple):
    """The part of a set's boundary that holds x against the gradient."""

    residual: Params  # what it leaves of the gradient
    along: Callable[[Params], Params]  # projects a direction onto it
    curvature: Scalar = 0  # what it adds to that of f
    bending: Scalar = 0  # if `along` shortens tangents, the curvature that this loss stands for


class Constraint(trees.Module):
    """A closed convex set. Calling it projects."""

    @abc.abstractmethod
    def __call__(self, x: Params) -> Params:
        """The nearest point of the set."""

    def finite_gradient(self, x: Params, grad: Params) -> Params:
        """The gradient, with a finite stand-in wherever an infinite one would do no harm."""
        return grad

    def face(self, x: Params, grad: Params) -> Face:
        """The face at x, found from the projection alone.

        It projects trial steps x − t·g. Their length is set by x, so the scale of f has no effect.
        """
        t, eps = trees.length_ratio(x, grad), trees.epsilon(x)

        def mapping(t: Array) -> Params:
            projected = self(trees.add_scaled(x, -t, grad))
            return trees.scale(1 / t, optax.tree.sub(x, projected))

        # A large blocked entry makes the first step too short to move the others.
        near, far = mapping(t), mapping(t / eps)
        residual = trees.where(trees.norm(near) > 4 * eps * trees.norm(grad), near, far)
        residual = trees.where(trees.max_abs(grad) == 0, grad, residual)
        # Just outside a curved boundary the projection shortens tangents, by its curvature.
        short = t * eps**0.25
        return Face(
            residual, jax.linearize(self, trees.add_scaled(x, -short, grad))[1], 0, 1 / short
        )

    def stationarity(self, x: Params, grad: Params) -> Params:
        """The part of the gradient that the set does not block. It vanishes at a minimiser."""
        return self.face(x, grad).residual

    def correction(
        self, x: Params, grad: Params, value: Array, hvp: Callable[[Params], Params], radius: Scalar
    ) -> Correction:
        """The Newton correction along the face that x lies on."""
        residual, along, curvature, bending = self.face(x, grad)
        # Any curvature will do across the face, but a large one would make the face look flat.
        probe = trees.ravel_real(x)[1](pseudorandom(trees.flat(x), 0))
        sample = along(probe)
        across = trees.norm(along(hvp(sample))) / trees.norm(probe) + curvature
        # On a flat face `along` shortens by rounding alone, which `bending` would blow up.
        shortened = trees.norm(optax.tree.sub(sample, along(sample))) / trees.norm(probe)
        bending = jnp.where(shortened > 64 * trees.epsilon(x), bending, 0)
        across = jnp.where(across > 0, across, 1 / trees.length_ratio(x, residual))

        def reduced(v: Params) -> Params:
            tangent = along(v)
            normal = optax.tree.sub(v, tangent)
            curved = along(trees.add_scaled(hvp(tangent), bending, normal))
            return trees.add_scaled(trees.add_scaled(curved, curvature, tangent), across, normal)

        return newton_correction(reduced, residual, x, radius, None)

    def is_open_towards(self, x: Params, direction: Params) -> Array:
        """Whether the set goes on for ever from x in this direction."""
        far = trees.add_scaled(
            x, trees.length_ratio(x, direction) / trees.epsilon(x) ** 2, direction
        )
        return trees.norm(optax.tree.sub(self(far), far)) <= 1e-4 * trees.norm(far)


class Separable(Constraint):
    """A set that bounds each entry on its own."""

    @abc.abstractmethod
    def blocked(self, x: Params, grad: Params) -> Params:
        """Which entries a bound holds back."""

    def free_entries(self, x: Params, grad: Params) -> Array:
        """Which entries of the flat x are not `blocked`."""
        return trees.flat(trees.cast_like(self.blocked(x, grad), x)) == 0

    def gaps(self, x: Params) -> Params:
        """How far a blocked entry is from its bound."""
        return optax.tree.zeros_like(x)

    def stationarity(self, x: Params, grad: Params) -> Params:
        return jax.tree.map(jnp.where, self.blocked(x, grad), self.gaps(x), grad)

    def correction(
        self, x: Params, grad: Params, value: Array, hvp: Callable[[Params], Params], radius: Scalar
    ) -> Correction:
        blocked, zero = self.blocked(x, grad), optax.tree.zeros_like(x)

        def free(v: Params) -> Params:
            return jax.tree.map(jnp.where, blocked, zero, v)

        found = newton_correction(lambda v: free(hvp(free(v))), free(grad), x, radius, value)
        return found._replace(vector=jax.tree.map(jnp.where, blocked, self.gaps(x), found.vector))


class Box(Separable):
    lower: Any
    upper: Any

    def _bounds(self, x: Params) -> list[Params]:
        return [trees.spread("the box's bounds", bound, x) for bound in (self.lower, self.upper)]

    def __call__(self, x: Params) -> Params:
        return optax.projections.projection_box(x, *self._bounds(x))

    def blocked(self, x: Params, grad: Params) -> Params:
        def at_bound(x: Array, g: Array, lower: Array, upper: Array) -> Array:
            return ((x <= lower) & (g > 0)) | ((x >= upper) & (g < 0)) | (lower == upper)

        return jax.tree.map(at_bound, x, grad, *self._bounds(x))

    def finite_gradient(self, x: Params, grad: Params) -> Params:
        """A blocked entry needs only its sign, so an infinite slope, as of √x at 0, is replaced."""

        def leaf(blocked: Array, g: Array) -> Array:
            least = jnp.finfo(g.dtype).tiny ** 0.5
            return jnp.where(blocked & ~jnp.isfinite(g), jnp.where(g < 0, -least, least), g)

        return jax.tree.map(leaf, self.blocked(x, grad), grad)


def _bound(given: Any, missing: float) -> Any:
    filled = jax.tree.map(lambda b: missing if b is None else b, given, is_leaf=lambda b: b is None)
    return trees.as_floats(filled)


def box(lower: Any = None, upper: Any = None) -> Box:
    """lower ≤ x ≤ upper. Each bound is a number, an array, or a pytree like x; None is no bound.

    >>> print(box(0, 2)(jnp.array([-1.0, 1.0, 3.0])))
    [0. 1. 2.]
    """
    lower, upper = _bound(lower, -np.inf), _bound(upper, np.inf)
    if not checks.is_traced(lower, upper):
        lows, highs = jax.tree.leaves(lower), jax.tree.leaves(upper)
        count = max(len(lows), len(highs))
        pairs = zip(lows * (count // len(lows)), highs * (count // len(highs)), strict=False)
        if not all(np.all(np.less_equal(low, high)) for low, high in pairs):
            raise ValueError("lower must not exceed upper, and neither may be NaN")
    return Box(lower, upper)


def non_negative() -> Box:
    """x ≥ 0."""
    return box(lower=0)


class _Sized(Constraint):
    size: Scalar

    def _extent(self, x: Params) -> Array:
        return jnp.asarray(self.size, trees.real_dtype(x))

    def _is_reached(self, x: Params, norm: Array) -> Array:
        return norm >= self._extent(x) * (1 - 64 * trees.epsilon(x))


def _flat_face(x: Params, residual: Array, free: Array, normal: Array) -> Face:
    """The face on which only the `free` entries move, and only across `normal`."""
    unravel = ravel_pytree(x)[1]

    def along(direction: Params) -> Params:
        v = jnp.where(free, ravel_pytree(direction)[0], 0)
        return unravel(v - normal * jnp.sum(normal * v) / jnp.maximum(jnp.sum(normal**2), 1))

    return Face(unravel(residual), along)


class Ball(_Sized):
    def __call__(self, x: Params) -> Params:
        # optax's version overflows in the squares, and takes the derivative of a norm at zero.
        radius = self._extent(x)
        unit = jax.lax.stop_gradient(jnp.maximum(trees.max_abs(x), radius))
        small = trees.scale(1 / unit, x)
        squared = jnp.maximum(trees.dot(small, small), (radius / unit) ** 2)
        return trees.where(
            squared > (radius / unit) ** 2, trees.scale(radius * jax.lax.rsqrt(squared), small), x
        )

    def face(self, x: Params, grad: Params) -> Face:
        length = trees.norm(x)
        normal = trees.scale(jnp.where(self._is_reached(x, length), 1 / length, 0), x)
        multiplier = jnp.maximum(-trees.dot(grad, normal), 0)

        def along(v: Params) -> Params:
            return trees.add_scaled(v, jnp.where(multiplier > 0, -trees.dot(v, normal), 0), normal)

        return Face(trees.add_scaled(grad, multiplier, normal), along, multiplier / self._extent(x))


def _onto_simplex(vector: Array, total: Scalar) -> Array:
    # A shift does not change the projection. Without it, large entries would round the total away.
    total = jnp.asarray(total, vector.dtype)
    shifted = jnp.maximum(vector - jax.lax.stop_gradient(vector.max()), -2 * total)
    # optax's version has a float64 derivative for float32 input.
    counts = jnp.arange(1, vector.size + 1).astype(vector.dtype)
    level = jnp.max((jnp.cumsum(jnp.sort(shifted)[::-1]) - total) / counts)
    return jax.nn.relu(shifted - level)


class Simplex(_Sized):
    def __call__(self, x: Params) -> Params:
        vector, unravel = ravel_pytree(x)
        return unravel(_onto_simplex(vector, self.size))

    def face(self, x: Params, grad: Params) -> Face:
        support, g = ravel_pytree(x)[0] > 0, ravel_pytree(grad)[0]
        g = g - jnp.mean(g, where=support)
        free = support | (g < 0)
        return _flat_face(x, jnp.where(free, g, 0), free, free.astype(g.dtype))


class L1Ball(_Sized):
    def __call__(self, x: Params) -> Params:
        vector, unravel = ravel_pytree(x)
        on_surface = jnp.sign(vector) * _onto_simplex(abs(vector), self.size)
        return unravel(jnp.where(abs(vector).sum() > self._extent(x), on_surface, vector))

    def face(self, x: Params, grad: Params) -> Face:
        vector, g = ravel_pytree(x)[0], ravel_pytree(grad)[0]
        signs = jnp.sign(jnp.where(vector == 0, -g, vector))
        multiplier = jnp.maximum(-jnp.mean(g * signs, where=vector != 0), 0)
        multiplier = jnp.where(self._is_reached(x, abs(vector).sum()), multiplier, 0)
        free = (vector != 0) | (abs(g) >= multiplier)
        normal = jnp.where(free & (multiplier > 0), signs, 0)
        return _flat_face(x, jnp.where(free, g + multiplier * signs, 0), free, normal)


def ball(radius: Scalar = 1.0) -> Ball:
    """‖x‖₂ ≤ radius."""
    return Ball(checks.positive("radius", radius))


def l1_ball(radius: Scalar = 1.0) -> L1Ball:
    """‖x‖₁ ≤ radius."""
    return L1Ball(checks.positive("radius", radius))


def simplex(total: Scalar = 1.0) -> Simplex:
    """x ≥ 0 with Σx = total."""
    return Simplex(checks.positive("total", total))


class Custom(Constraint):
    projection: Callable[[Params], Params] = eqx.field(converter=trees.as_pytree)

    def __call__(self, x: Params) -> Params:
        return self.projection(x)

    def traced(self, x: Params) -> "Custom":
        return Custom(tracing.trace(self.projection, x))


def custom(projection: Callable[[Params], Params]) -> Constraint:
    """The set that a function of yours projects onto, in the Euclidean norm."""
    if isinstance(projection, Constraint):
        return projection
    if not callable(projection):
        raise TypeError(f"constraint must be one of jaxgd.sets or a function, not {projection!r}")
    return Custom(projection)
