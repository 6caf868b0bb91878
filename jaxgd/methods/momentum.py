"""Methods with momentum: heavy ball, Nesterov's method, triple momentum and Chebyshev iteration.

The first three keep optax's buffer, so that schedules agree with it.
"""

import abc
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self, cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxgd import checks, trees
from jaxgd.methods.base import Method, Recurrence, Step
from jaxgd.methods.schedules import as_momentum, common_period, first_values
from jaxgd.methods.step_rules import Choice, Ray, StepSize, as_step_size, is_constant, rule
from jaxgd.oracle import Oracle
from jaxgd.trees import Params, Scalar


class MomentumState(NamedTuple):
    trace: Params
    step_size: Any
    momentum: Any = ()


class _Momentum(Method):
    step_size: StepSize = eqx.field(converter=as_step_size)
    momentum: StepSize = eqx.field(converter=as_momentum)

    @abc.abstractmethod
    def _direction(self, grad: Params, trace: Params, old_trace: Params, beta: Scalar) -> Params:
        """What the step size multiplies."""

    @abc.abstractmethod
    def _closed_form(self, alpha: Any, beta: Any) -> Recurrence: ...

    def recurrence(self) -> Recurrence | None:
        settings = self.step_size, self.momentum
        return self._closed_form(*settings) if all(map(is_constant, settings)) else None

    def recurrences(self, count: int) -> Recurrence | None:
        values = first_values(count, self.step_size, self.momentum)
        return None if values is None else self._closed_form(*values)

    @property
    def repeats_after(self) -> int | None:
        return common_period(self.step_size, self.momentum)

    def init(self, x: Params, oracle: Oracle) -> MomentumState:
        rules = rule(self.step_size), rule(self.momentum)
        return MomentumState(optax.tree.zeros_like(x), *(own.init(x) for own in rules))

    def step(self, x: Params, state: MomentumState, oracle: Oracle) -> Step:
        sizes, momenta = rule(self.step_size), cast(Any, rule(self.momentum))
        momentum = momenta.choose(None, state.momentum)
        trace = trees.add_scaled(oracle.grad, momentum.size, state.trace)
        direction = self._direction(oracle.grad, trace, state.trace, momentum.size)
        if sizes.adaptive:
            if oracle.is_restricted:
                raise ValueError(
                    "projected or proximal momentum needs a number or a schedule for step_size; "
                    "fista() finds its own"
                )
            # A rule that looks at f needs a way downhill: restart when momentum is not one.
            downhill = (
                trees.dot(oracle.true_grad, direction)
                > trees.dot(oracle.true_grad, oracle.grad) / 10
            )
            direction, trace = trees.where(downhill, (direction, trace), (oracle.grad,) * 2)
        ray = Ray(x, direction, oracle)
        choice = sizes.choose(ray, state.step_size)
        if oracle.is_restricted:
            # Momentum into a wall is lost, or it would hold x there long after the gradient turns.
            lost = trees.add_scaled(ray.trial(choice.size)[1], choice.size, direction)
            trace = trees.add_scaled(
                trace, jnp.where(choice.size == 0, 0, -jnp.reciprocal(choice.size)), lost
            )
        return choice.along(ray, MomentumState(trace, choice.state, momentum.state))


class HeavyBall(_Momentum):
    """Gradient descent with inertia: x⁺ = x − α∇f(x) + β(x − x⁻).

    On a quadratic it is stable for α < 2(1 + β)/L and, tuned, contracts by (√κ − 1)/(√κ + 1).

    >>> import jaxgd
    >>> print(jaxgd.solve(lambda x: x**2 / 2, jaxgd.heavy_ball(0.5, 0.25), x0=1.0, steps=2).x)
    0.125
    """

    rotation_equivariant: ClassVar[bool] = True
    projects: ClassVar[bool] = True
    takes_penalty: ClassVar[bool] = True

    def _direction(self, grad: Params, trace: Params, old_trace: Params, beta: Scalar) -> Params:
        return trace

    def _closed_form(self, alpha: Any, beta: Any) -> Recurrence:
        return Recurrence(alpha, beta)

    @classmethod
    def tuned(cls, mu: Scalar, L: Scalar) -> Self:
        total = L**0.5 + mu**0.5
        return cls(4 / total**2, ((L**0.5 - mu**0.5) / total) ** 2)


class Nesterov(_Momentum):
    """Momentum that looks ahead: y = x + β(x − x⁻), then x⁺ = y − α∇f(y).

    The parameters, the gradient and the stopping test are those at y, as in
    `optax.sgd(nesterov=True)`. On a quadratic it is stable for α < 2(1 + β)/((1 + 2β)L) and,
    tuned, contracts by 1 − 2/√(3κ + 1).

    >>> import jaxgd
    >>> print(jaxgd.solve(lambda x: x**2 / 2, jaxgd.nesterov(0.5, 0.25), x0=1.0, steps=1).x)
    0.375
    """

    rotation_equivariant: ClassVar[bool] = True
    projects: ClassVar[bool] = True

    def _direction(self, grad: Params, trace: Params, old_trace: Params, beta: Scalar) -> Params:
        return trees.add_scaled(grad, beta, trace)

    def _closed_form(self, alpha: Any, beta: Any) -> Recurrence:
        return Recurrence((1 + beta) * alpha, beta, beta * alpha)

    @classmethod
    def tuned(cls, mu: Scalar, L: Scalar, *, textbook: bool = False) -> Self:
        """`textbook` gives α = 1/L: slower, but safe on any smooth, strongly convex function."""
        if textbook:
            return cls(1 / L, (L**0.5 - mu**0.5) / (L**0.5 + mu**0.5))
        root = (3 * L / mu + 1) ** 0.5
        return cls(4 / (3 * L + mu), (root - 2) / (root + 2))


class TripleMomentum(_Momentum):
    """y = x + γ(x − x⁻), then x⁺ = x + β(x − x⁻) − α∇f(y), where γ is `lookahead`.

    Tuned as by Van Scoy, Freeman and Lynch, it contracts by 1 − 1/√κ on every L-smooth,
    μ-strongly convex function. As with `nesterov`, the parameters are those at y.

    >>> import jaxgd
    >>> print(f"{jaxgd.predict_rate(jaxgd.tuned(jaxgd.triple_momentum, 1, 100), [1, 100]):.3f}")
    0.900
    """

    lookahead: Scalar = eqx.field(converter=partial(checks.scalar, "lookahead"))

    rotation_equivariant: ClassVar[bool] = True

    def _direction(self, grad: Params, trace: Params, old_trace: Params, beta: Scalar) -> Params:
        return trees.add_scaled(trace, self.lookahead, optax.tree.sub(trace, old_trace))

    def _closed_form(self, alpha: Any, beta: Any) -> Recurrence:
        gamma: Any = self.lookahead
        if np.ndim(alpha) > np.ndim(gamma):  # a schedule's steps lie along the last axis
            gamma = (gamma if checks.is_traced(gamma) else np.asarray(gamma))[..., None]
        return Recurrence(alpha * (1 + gamma), beta, alpha * gamma)

    @classmethod
    def tuned(cls, mu: Scalar, L: Scalar) -> Self:
        """The best guarantee for functions that need not be quadratic."""
        rho = 1 - (mu / L) ** 0.5
        return cls((1 + rho) / L, rho**2 / (2 - rho), rho**2 / ((1 + rho) * (2 - rho)))


heavy_ball = HeavyBall
nesterov = Nesterov
triple_momentum = TripleMomentum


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
