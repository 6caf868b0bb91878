"""Convex penalties for `proximal`. Sums run over all leaves of a pytree."""

import abc
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxgd import checks, sets, tracing, trees
from jaxgd.krylov import Correction, newton_correction, through_prox
from jaxgd.trees import Params, Scalar

__all__ = ["Penalty", "custom", "elastic_net", "l1"]


class Penalty(trees.Module):
    """A convex function h with a cheap proximal map. Calling it gives its value."""

    @abc.abstractmethod
    def __call__(self, x: Params) -> Array:
        """h(x)."""

    @abc.abstractmethod
    def prox(self, x: Params, size: Scalar) -> Params:
        """The z that minimises h(z) + ‖z − x‖²/(2·size)."""

    def sparing_intercept(self, x: Array) -> Self:
        """The penalty for a vector whose last entry is an intercept."""
        return self

    def _prox_step(
        self, x: Params, grad: Params
    ) -> tuple[Array, Params, Callable[[Params], Params]]:
        """A step size set by x, not by f; how far that step moves; and the prox's Jacobian."""
        size = trees.length_ratio(x, grad)
        landed, jacobian = jax.linearize(
            lambda z: self.prox(z, size), trees.add_scaled(x, -size, grad)
        )
        return size, optax.tree.sub(x, landed), jacobian

    def stationarity(self, x: Params, grad: Params) -> Params:
        """What the penalty leaves of the gradient. It vanishes at a minimiser of f + h."""
        size, move, _ = self._prox_step(x, grad)
        return trees.scale(1 / size, move)

    def correction(
        self, x: Params, grad: Params, value: Array, hvp: Callable[[Params], Params], radius: Scalar
    ) -> Correction:
        """The Newton correction for the fixed point of a proximal gradient step."""
        size, move, jacobian = self._prox_step(x, grad)
        system = through_prox(jacobian, lambda v: trees.scale(size, hvp(v)), move)
        limit = jnp.where(trees.norm(move) * trees.epsilon(x) ** 0.5 <= radius, jnp.inf, -1)
        found = newton_correction(system.matrix, system.target, x, limit, None)
        vector, pull = system.solution(found.vector), trees.flat(move) / size
        return found._replace(vector=vector, grad=pull, scaling=None)

    def is_open_towards(self, x: Params, direction: Params) -> Array:
        """Whether the penalty never grows from x in this direction."""
        far = trees.add_scaled(
            x, trees.length_ratio(x, direction) / trees.epsilon(x) ** 0.25, direction
        )
        return self(far) <= 2 * self(x)


def _shrink(x: Array, by: Array) -> Array:
    return jnp.where(abs(x) <= by, 0, x - jnp.sign(x) * by)


class ElasticNet(Penalty):
    l1: Any
    l2: Any

    def _map(self, fn: Callable[..., Array], x: Params, *others: Params) -> Params:
        if any(jnp.iscomplexobj(leaf) for leaf in jax.tree.leaves(x)):
            raise TypeError("l1 and elastic_net need real parameters: use penalties.custom")
        weights = (trees.spread("the penalty's weight", w, x) for w in (self.l1, self.l2))
        return jax.tree.map(fn, *weights, x, *others)

    def __call__(self, x: Params) -> Array:
        return trees.dot(x, self._map(lambda l1, l2, x: l1 * jnp.sign(x) + l2 * x / 2, x))

    def prox(self, x: Params, size: Scalar) -> Params:
        def leaf(l1: Array, l2: Array, x: Array) -> Array:
            t = jnp.asarray(size, x.dtype)
            return jnp.where(l1 > 0, _shrink(x, t * l1), x) / (1 + t * l2)

        return self._map(leaf, x)

    def sparing_intercept(self, x: Array) -> Self:
        mask = np.arange(x.size) < x.size - 1
        return jax.tree.map(lambda w: w if jnp.ndim(w) else jnp.where(mask, w, 0), self)

    def slope(self, x: Params, signs: Params) -> Params:
        """The gradient within the orthant that has these signs."""
        return self._map(lambda l1, l2, x, signs: l1 * signs + l2 * x, x, signs)

    def hvp(self, v: Params) -> Params:
        """The Hessian within any orthant, times v."""
        return self._map(lambda l1, l2, v: l2 * v, v)

    def stationarity(self, x: Params, grad: Params) -> Params:
        """The shortest subgradient of f + h."""

        def leaf(l1: Array, l2: Array, x: Array, g: Array) -> Array:
            return jnp.where(x == 0, _shrink(g, l1), g + l1 * jnp.sign(x) + l2 * x)

        return self._map(leaf, x, grad)

    def orthant(self, x: Params, grad: Params) -> tuple[Params, sets.Box]:
        """The signs that x has or is pulled towards, and the box in which they hold."""
        pull = self.stationarity(x, grad)
        signs = jax.tree.map(lambda x, g: jnp.sign(jnp.where(x == 0, -g, x)), x, pull)

        def bound(side: int) -> Params:
            return self._map(
                lambda l1, l2, s: jnp.where((s == side) | (l1 == 0), side * jnp.inf, 0), signs
            )

        return signs, sets.Box(bound(-1), bound(1))

    def correction(
        self, x: Params, grad: Params, value: Array, hvp: Callable[[Params], Params], radius: Scalar
    ) -> Correction:
        signs, box = self.orthant(x, grad)
        pull = optax.tree.add(grad, self.slope(x, signs))
        return box.correction(x, pull, value, lambda v: optax.tree.add(hvp(v), self.hvp(v)), radius)


def _weights(name: str, weights: Any) -> Any:
    weights = float(weights) if isinstance(weights, int | float) else trees.as_floats(weights)
    leaves = [] if checks.is_traced(weights) else map(np.asarray, jax.tree.leaves(weights))
    if not all(np.all((w >= 0) & (w < np.inf)) for w in leaves):
        raise ValueError(f"{name} must be finite and not negative, not {weights}")
    return weights


def l1(weight: Any) -> ElasticNet:
    """weight·‖x‖₁. A number spares a problem's intercept; an array or a pytree is taken as it is.

    >>> print(l1(1).prox(jnp.array([-3.0, 0.5, 2.0]), 1.0))
    [-2.  0.  1.]
    """
    return ElasticNet(_weights("weight", weight), 0.0)


def elastic_net(l1: Any, l2: Any) -> ElasticNet:
    """l1·‖x‖₁ + l2·‖x‖²/2, with weights as for `l1`."""
    return ElasticNet(_weights("l1", l1), _weights("l2", l2))


class Custom(Penalty):
    value_fn: Callable[[Params], Array] = eqx.field(converter=trees.as_pytree)
    prox_fn: Callable[[Params, Scalar], Params] = eqx.field(converter=trees.as_pytree)

    def __call__(self, x: Params) -> Array:
        return jnp.asarray(self.value_fn(x))

    def prox(self, x: Params, size: Scalar) -> Params:
        return trees.cast_like(self.prox_fn(x, size), x)

    def traced(self, x: Params) -> "Custom":
        size = jax.ShapeDtypeStruct((), trees.real_dtype(x))
        return Custom(tracing.trace(self.value_fn, x), tracing.trace(self.prox_fn, x, size))


def custom(value: Callable[[Params], Array], prox: Callable[[Params, Scalar], Params]) -> Penalty:
    """A convex penalty of yours, from `value(x)` and `prox(x, size)`; see `Penalty.prox`."""
    for name, fn in (("value", value), ("prox", prox)):
        if not callable(fn):
            raise TypeError(f"{name} must be a function, not {fn!r}")
    return Custom(value, prox)
