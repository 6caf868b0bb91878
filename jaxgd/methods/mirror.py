"""Multiplicative updates: entropic mirror descent and its relatives.

After Malitsky and Posch, arXiv 2505.02614. The state holds the logarithms of the weights, since
a weight that rounds to zero would never recover.
"""

import abc
import functools
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxgd import checks, trees
from jaxgd.methods.base import Method, Step
from jaxgd.methods.step_rules import Path, Polyak, StepSize, as_step_size, rule
from jaxgd.oracle import Oracle
from jaxgd.sets import Separable
from jaxgd.trees import Params, Scalar

DEFAULT_START = 1e-4
MAX_EXPONENT = 1.79
"""eᵗ ≤ 1 + t + t² holds up to here."""


class MirrorState(NamedTuple):
    logs: tuple[Params, ...]  # of x; or of u and v, for x = u − v
    step_size: Any


class _Orthant(Separable):
    """x ≥ 0, approached from inside. Its stationarity measure is min(x, g)."""

    def __call__(self, x: Params) -> Params:
        return optax.projections.projection_non_negative(x)

    def blocked(self, x: Params, grad: Params) -> Params:
        return jax.tree.map(jnp.less, x, grad)

    def gaps(self, x: Params) -> Params:
        return x


def _exp(logs: Any) -> Any:
    return jax.tree.map(jnp.exp, logs)


def _signed_sum(logs: tuple[Params, ...]) -> Params:
    return functools.reduce(optax.tree.sub, _exp(logs))


@dataclass(frozen=True)
class _MirrorPath(Path):
    method: "_Mirror"
    logs: tuple[Params, ...]
    oracle: Oracle

    def shifts(self, size: Scalar) -> tuple[Params, ...]:
        scaled_grads = (
            trees.scale(sign * size, self.oracle.grad) for sign in (1, -1)[: len(self.logs)]
        )
        return tuple(
            jax.tree.map(self.method.log_factor, scaled_grad) for scaled_grad in scaled_grads
        )

    def logs_after(self, size: Scalar) -> tuple[Params, ...]:
        return optax.tree.add(self.logs, self.shifts(size))

    def trial(self, size: Scalar) -> tuple[Params, Params]:
        point = _signed_sum(self.logs_after(size))
        return point, optax.tree.sub(point, _signed_sum(self.logs))

    def allowance(self, size: Array, change: Params) -> Array:
        terms = jax.tree.map(lambda s: s * jnp.exp(s) - jnp.expm1(s), self.shifts(size))
        return trees.dot(_exp(self.logs), terms) / size

    def polyak_size(self, gap: Array) -> Array:
        largest = trees.max_abs(self.oracle.grad)
        squares = jax.tree.map(jnp.square, trees.scale(1 / largest, self.oracle.grad))
        weighted = trees.dot(functools.reduce(optax.tree.add, _exp(self.logs)), squares)
        size = jnp.minimum(gap / largest / (2 * weighted), MAX_EXPONENT) / largest
        return jnp.where((largest > 0) & (gap > 0), size, 0)


class _Mirror(Method):
    # On ½‖Ax − b‖² the step may be twice that for a general convex function.
    step_size: StepSize = eqx.field(default_factory=lambda: Polyak(0, 2), converter=as_step_size)

    own_geometry: ClassVar[bool] = True

    @staticmethod
    @abc.abstractmethod
    def log_factor(scaled_grad: Array) -> Array:
        """The logarithm of what a weight is multiplied by, given α times its gradient."""

    def check_start(self, x: Params) -> None:
        if not checks.is_traced(x) and any(
            np.any(leaf <= 0) for leaf in jax.tree.leaves(jax.device_get(x))
        ):
            raise ValueError(
                f"x0 must be positive for {type(self).__name__}, which only multiplies it; "
                f"small entries such as {DEFAULT_START:g} favour a sparse solution"
            )

    def start(self, x: Params, given: bool) -> Params:
        if not given:
            return optax.tree.full_like(x, DEFAULT_START)
        return jax.tree.map(lambda leaf: jnp.where(leaf > 0, leaf, jnp.nan), x)

    def feasible_set(self) -> Separable | None:
        return _Orthant()

    def weights(self, x: Params) -> tuple[Params, ...]:
        return (x,)

    def init(self, x: Params, oracle: Oracle) -> MirrorState:
        return MirrorState(jax.tree.map(jnp.log, self.weights(x)), rule(self.step_size).init(x))

    def step(self, x: Params, state: MirrorState, oracle: Oracle) -> Step:
        path = _MirrorPath(self, state.logs, oracle)
        choice = rule(self.step_size).choose(path, state.step_size)
        logs = path.logs_after(choice.size)
        return choice.as_step(MirrorState(logs, choice.state), point=_signed_sum(logs))


class Entropic(_Mirror):
    """Entropic mirror descent on x ≥ 0: x⁺ = x∘exp(−αg).

    The default step, α = min(f/‖g‖²ₓ, 1.79/‖g‖∞) with ‖g‖²ₓ = Σxᵢgᵢ², is for a `linear_system`
    with a solution z ≥ 0. Then D(z, x⁺) ≤ D(z, x) − αf, and the limit is the solution nearest to
    x₀ in relative entropy: from a small start, nearly that of least ℓ1 norm. For any other smooth
    convex function pass `polyak(f_min)`, which here takes (f − f*)/2 in place of f.

    >>> import jaxgd
    >>> solution = jaxgd.solve(jaxgd.linear_system([[1, 2]], [2]), jaxgd.entropic())
    >>> print(solution.x.round(2))
    [0.01 1.  ]
    """

    @staticmethod
    def log_factor(scaled_grad: Array) -> Array:
        return -scaled_grad


class Hadamard(_Mirror):
    """Hadamard descent+: x⁺ = x∘(1 − αg + α²g²), with the steps of `entropic`.

    D(z, x) falls by as much, but the limit need not be the solution nearest to x₀.
    """

    @staticmethod
    def log_factor(scaled_grad: Array) -> Array:
        return jnp.log1p(scaled_grad * (scaled_grad - 1))


class EGPlusMinus(Entropic):
    """EG± for signed x = u − v: u⁺ = u∘exp(−αg), v⁺ = v∘exp(αg).

    This is `entropic` on (u, v), with its steps and guarantees. A given x₀ must be positive, and
    is split as u = 2x₀, v = x₀; with none, u = v = 1e-4.

    >>> import jaxgd
    >>> solution = jaxgd.solve(jaxgd.linear_system([[1, 2]], [-2]), jaxgd.eg_pm())
    >>> print(solution.x.round(2))
    [-0.01 -1.  ]
    """

    def start(self, x: Params, given: bool) -> Params:
        return super().start(x, given) if given else x

    def feasible_set(self) -> None:
        return None

    def weights(self, x: Params) -> tuple[Params, ...]:
        v = jax.tree.map(lambda leaf: jnp.where(leaf == 0, DEFAULT_START, leaf), x)
        return optax.tree.add(x, v), v


entropic = Entropic
hadamard = Hadamard
eg_pm = EGPlusMinus
