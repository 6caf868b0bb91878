"""The accelerated proximal gradient method."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgd import trees
from jaxgd.methods.base import Method, Step, Trials
from jaxgd.methods.line_search import Backtracking
from jaxgd.methods.step_rules import Ray, StepSize, as_step_size, rule
from jaxgd.oracle import Evaluation, Oracle
from jaxgd.trees import Params


class FistaState(NamedTuple):
    x: Params  # the last point and its gradient
    grad: Params
    t: Array  # 0 before the first step, and after a restart
    step_size: Any


class Fista(Method):
    """FISTA: y = x + (t⁻ − 1)/t·(x − x⁻), then x⁺ = prox(y − α∇f(y)), where t² − t = (t⁻)².

    With α = 1/L and no restart, the gap on a convex function is at most 2L‖x₀ − x*‖²/(k + 1)².
    Restarting whenever a step turns against the momentum (O'Donoghue and Candès) takes about √κ
    steps a digit without knowing κ. The parameters and the stopping test are those at x, which
    is feasible and sparse; y costs a second gradient, except on a quadratic.

    Attributes:
        step_size: backtracking by default.
        restart: false gives the method of Beck and Teboulle.

    >>> import jaxgd
    >>> method = jaxgd.proximal(jaxgd.fista(), jaxgd.penalties.l1(1))
    >>> print(jaxgd.solve(jaxgd.quadratic([1, 2], [0.5, 5]), method).x.round(3))
    [0. 2.]
    """

    step_size: StepSize = eqx.field(
        default_factory=lambda: Backtracking(None, growth=1.1), converter=as_step_size
    )
    restart: bool = eqx.field(default=True, static=True, kw_only=True)

    has_linear_rate: ClassVar[bool] = False
    projects: ClassVar[bool] = True
    takes_penalty: ClassVar[bool] = True

    @property
    def rotation_equivariant(self) -> bool:  # type: ignore[override]
        return not (self.restart or rule(self.step_size).adaptive)

    def init(self, x: Params, oracle: Oracle) -> FistaState:
        t = jnp.zeros((), trees.real_dtype(x))
        return FistaState(x, optax.tree.zeros_like(x), t, rule(self.step_size).init(x))

    def step(self, x: Params, state: FistaState, oracle: Oracle) -> Step:
        if oracle.unconditioned_grad is not None:
            raise ValueError("fista takes no preconditioner: use nesterov, or standardize the data")
        t = (1 + jnp.sqrt(1 + 4 * state.t**2)) / 2
        momentum = jnp.maximum(state.t - 1, 0) / t
        extrapolation = trees.scale(momentum, optax.tree.sub(x, state.x))
        y, here = optax.tree.add(x, extrapolation), oracle.here
        if oracle.function.is_quadratic:
            grad_change = trees.scale(momentum, optax.tree.sub(here.grad, state.grad))
            rise = trees.dot(trees.add_scaled(here.grad, 0.5, grad_change), extrapolation)
            there = Evaluation(
                here.value + rise.astype(here.value.dtype), optax.tree.add(here.grad, grad_change)
            )
        else:
            there = oracle.function.evaluate(y)
        inside = jnp.isfinite(there.value) & jnp.isfinite(trees.max_abs(there.grad))
        y, there = trees.where(inside, (y, there), (x, here))

        at_y = dataclasses.replace(oracle, grad=there.grad, known_value=there.value)
        ray = Ray(y, there.grad, at_y, along_gradient=True)
        choice = rule(self.step_size).choose(ray, state.step_size)
        point, change = ray.trial(choice.size)
        turned = self.restart & (trees.dot(change, optax.tree.sub(point, x)) < 0)
        more = int(not oracle.function.is_quadratic)
        choice = choice._replace(trials=jax.tree.map(lambda n: n + more, choice.trials or Trials()))
        t = jnp.where(turned | ~inside, 0, t)
        return choice.as_step(FistaState(x, here.grad, t, choice.state), point=point)


fista = Fista
