"""Chebyshev iteration."""

from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
import optax
from jax import Array

from jaxgd import checks, trees
from jaxgd.methods.base import Method, Recurrence, Step
from jaxgd.methods.paths import Ray
from jaxgd.methods.step_rules import Choice
from jaxgd.oracle import Oracle
from jaxgd.trees import Params, Scalar


class ChebyshevState(NamedTuple):
    velocity: Params
    weight: Array  # ω; 0 before the first step


class Chebyshev(Method):
    """Heavy ball with α = 2ω/(L + μ) and β = ω − 1, where ω ← 1/(1 − ω(L − μ)²/4(L + μ)²).

    It opens with one gradient step of 2/(L + μ), and then ω = 2. On a quadratic with eigenvalues
    in [μ, L] the error after k steps is at most 2qᵏ/(1 + q²ᵏ) of the start, with
    q = (√κ − 1)/(√κ + 1). No method with coefficients fixed in advance does better.

    >>> import jaxgd
    >>> print(jaxgd.solve(jaxgd.quadratic([1, 9], x0=[41, 41]), jaxgd.chebyshev(1, 9), steps=1).x)
    [ 32.8 -32.8]
    """

    mu: Scalar
    L: Scalar

    rotation_equivariant: ClassVar[bool] = True
    projects: ClassVar[bool] = True

    def __init__(self, mu: Scalar, L: Scalar) -> None:
        self.mu, self.L = checks.curvature_range(mu, L)

    def init(self, x: Params, oracle: Oracle) -> ChebyshevState:
        return ChebyshevState(optax.tree.zeros_like(x), jnp.zeros((), trees.real_dtype(x)))

    def step(self, x: Params, state: ChebyshevState, oracle: Oracle) -> Step:
        mu, L = (jnp.asarray(end, state.weight.dtype) for end in (self.mu, self.L))
        weight = 1 / (1 - state.weight * ((L - mu) / (L + mu)) ** 2 / 4)
        pull = trees.scale(2 * weight / (L + mu), oracle.grad)
        ray = Ray(x, trees.add_scaled(pull, 1 - weight, state.velocity), oracle)
        state = ChebyshevState(ray.trial(1.0)[1], jnp.where(state.weight == 0, 2, weight))
        return Choice(1.0).along(ray, state)

    def recurrence(self) -> Recurrence:
        total = self.L**0.5 + self.mu**0.5
        return Recurrence(4 / total**2, ((self.L - self.mu) / total**2) ** 2, chebyshev=1.0)

    @classmethod
    def tuned(cls, mu: Scalar, L: Scalar) -> Self:
        return cls(mu, L)


chebyshev = Chebyshev
