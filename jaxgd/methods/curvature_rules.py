"""Step rules that read the curvature from the last two gradients, and so need no L."""

from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxgd import checks, trees
from jaxgd.methods.base import Trials
from jaxgd.methods.line_search import optional_size, value_noise
from jaxgd.methods.step_rules import Choice, Path, Ray, StepRule
from jaxgd.oracle import Evaluation
from jaxgd.trees import Params, Scalar


class LastStep(NamedTuple):
    change: Params
    grad: Params  # where it began
    size: Array  # zero before the first step
    past: Array  # what else the rule remembers


def _no_step(x: Params, past: Array) -> LastStep:
    zero = optax.tree.zeros_like(x)
    return LastStep(zero, zero, jnp.zeros((), past.dtype), past)


def _gradient_ray(path: Path, name: str) -> Ray:
    if not isinstance(path, Ray) or not path.along_gradient:
        raise ValueError(f"{name} measures the curvature along gradient steps: use it with gd")
    return path


def _probing_size(ray: Ray) -> Array:
    """A first step that is short beside x, yet long enough to show the curvature."""
    extent, length = 0 if ray.x is None else trees.norm(ray.x), trees.norm(ray.direction)
    share = trees.epsilon(ray.direction) ** (1 / 3)
    distance = share * jnp.where(extent > 0, jnp.maximum(extent, share), 1)
    return distance / jnp.where(length > 0, length, 1)


class AdaptiveStep(StepRule):
    """Malitsky and Mishchenko's step: α = min(√(1 + α⁻/α⁻⁻)·α⁻, ‖x − x⁻‖/2‖g − g⁻‖).

    Gradient descent with it converges on any convex function whose gradient is locally
    Lipschitz. It never evaluates f, so it cannot back away from the edge of a domain.

    Attributes:
        initial: the first α; by default one that moves x by a small share of its size.

    >>> import jaxgd
    >>> print(jaxgd.solve(lambda x: x**2, jaxgd.gd(jaxgd.adaptive(0.125)), x0=4.0, steps=2).x)
    1.5
    """

    initial: Scalar | None = eqx.field(default=None, converter=optional_size)

    def init(self, x: Params) -> LastStep:
        return _no_step(x, jnp.zeros((), trees.real_dtype(x)))

    def choose(self, path: Path, state: LastStep) -> Choice:
        ray = _gradient_ray(path, "adaptive")
        grad_change = trees.norm(optax.tree.sub(ray.direction, state.grad))
        local = trees.norm(state.change) / (2 * jnp.where(grad_change > 0, grad_change, 1))
        # The second step may grow freely, unless f has been linear so far.
        free = jnp.where(grad_change > 0, local, 2 * state.size)
        grown = jnp.sqrt(1 + state.size / jnp.where(state.past > 0, state.past, 1)) * state.size
        size = jnp.where(state.past > 0, jnp.minimum(grown, free), free)
        first = _probing_size(ray) if self.initial is None else ray.oracle.real(self.initial)
        size = jnp.where(size > 0, size, first)
        return Choice(size, LastStep(ray.trial(size)[1], ray.direction, size, state.size))


class _Trial(NamedTuple):
    size: Array
    evaluation: Evaluation
    accepted: Array
    trials: Array


class BarzilaiBorwein(StepRule):
    """The secant step α = sᵀs/sᵀy, for the last step s and the change y that it made in g.

    It owes its speed to letting f rise. As a safeguard (Raydan's), α is halved until f is below
    the highest of its last `window` values, so it converges on any smooth function with bounded
    level sets. Where the curvature is not positive it tries four times the last α.

    >>> import jaxgd
    >>> method = jaxgd.gd(jaxgd.barzilai_borwein())
    >>> print(f"{jaxgd.solve(lambda x: 7 * (x - 3) ** 2, method, x0=1.0, steps=2).x:.2f}")
    3.00
    """

    window: int = eqx.field(default=10, static=True, converter=partial(checks.size, "window"))

    def init(self, x: Params) -> LastStep:
        return _no_step(x, jnp.full(self.window, -jnp.inf, trees.real_dtype(x)))

    def choose(self, path: Path, state: LastStep) -> Choice:
        ray, oracle = _gradient_ray(path, "barzilai_borwein"), path.oracle
        here = oracle.here

        def penalised(x: Params, value: Array) -> Array:
            return oracle.real(value) + oracle.real(oracle.penalty(x) if oracle.penalty else 0)

        curvature = trees.dot(state.change, optax.tree.sub(ray.direction, state.grad))
        size = jnp.where(
            curvature > 0, trees.dot(state.change, state.change) / curvature, 4 * state.size
        )
        size = jnp.where((size > 0) & (size < jnp.inf), size, _probing_size(ray))
        values = jnp.append(state.past[1:], penalised(ray.x, here.value))
        ceiling = values.max() + value_noise(oracle)

        def halve(last: _Trial) -> _Trial:
            point, change = ray.trial(last.size / 2)
            there = trees.cast_like(oracle.function.evaluate(point), here)
            wanted = 2e-4 * trees.dot(change, change) / last.size
            if oracle.unconditioned_grad is not None:
                wanted = -1e-4 * trees.dot(here.grad, change)
            accepted = penalised(point, there.value) <= ceiling - wanted
            return _Trial(last.size / 2, there, accepted, last.trials + 1)

        def undecided(last: _Trial) -> Array:
            return ~last.accepted & (last.size > 0) & jnp.isfinite(ceiling + last.size)

        first = _Trial(2 * size, here, jnp.asarray(False), jnp.int32(0))
        last = lax.while_loop(undecided, halve, first)
        size, there = trees.where(last.accepted, last[:2], (0 * size, first.evaluation))
        # What rounding took from the step changed no gradient, so the secant must leave it out.
        point = lax.optimization_barrier(ray.trial(size)[0])
        taken = LastStep(optax.tree.sub(point, ray.x), ray.direction, size, values)
        return Choice(size, taken, ~last.accepted, there, Trials(last.trials, last.trials))


adaptive = AdaptiveStep
barzilai_borwein = BarzilaiBorwein
