"""Limited-memory BFGS: free, in a box, or under an ℓ1 penalty."""

import dataclasses
from functools import partial
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from jaxgd import checks, penalties, sets, trees
from jaxgd.methods import secants
from jaxgd.methods.base import Method, Step
from jaxgd.methods.line_search import Wolfe
from jaxgd.methods.step_rules import Ray, StepSize, as_step_size, rule
from jaxgd.oracle import Evaluation, Function, Oracle
from jaxgd.scaling import equilibrate
from jaxgd.trees import Params

_LEAST_WAIT = 30


class Patience(NamedTuple):
    """Counts the steps since the value or the gradient norm last reached a new low.

    Once the gradient is all rounding, steps are noise that may stay far above an ulp of x. The
    loop's test for a stall then never fires, so the method must give up by itself.
    """

    lows: Array  # the least value and the least gradient norm so far
    steps: Array
    record: Array  # the step that last lowered either

    @classmethod
    def start(cls, dtype: Any) -> "Patience":
        return cls(jnp.full(2, jnp.inf, dtype), jnp.int32(0), jnp.int32(0))

    def after(self, value: Array | None, grad_norm: Array) -> "Patience":
        now = jnp.stack(
            [jnp.asarray(jnp.inf if value is None else value, grad_norm.dtype), grad_norm]
        )
        record = jnp.where(
            (now[0] < self.lows[0]) | (now[1] < self.lows[1]), self.steps, self.record
        )
        return Patience(jnp.minimum(now, self.lows), self.steps + 1, record)

    @property
    def has_ended(self) -> Array:
        """A slow run sets records seldom, so the patience grows with the run."""
        return self.steps - self.record > _LEAST_WAIT + self.record // 2


class LBFGSState(NamedTuple):
    x: Array  # the last point and its gradient, flat
    grad: Array
    free: Array  # the entries that no bound held there
    secants: secants.Secants | secants.Matrix
    restart: Array  # the next step begins afresh
    patience: Patience
    step_size: Any


class LBFGS(Method):
    """L-BFGS: x⁺ = x − αHg, where H is the inverse Hessian that the last few steps suggest.

    It needs no tuning, and converges on any smooth, strongly convex function. In a box, or under
    `l1` or `elastic_net`, it is an active-set method: entries that a gradient step would take to
    a bound or to zero go there, and H acts on the others.

    Attributes:
        memory: how many steps are remembered; each takes two vectors like x. With no more
            unknowns than that, the whole matrix is smaller, and the method is plain BFGS.
        step_size: a rule, which starts from its `initial` at every step.

    >>> import jaxgd
    >>> rosenbrock = lambda p: (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2
    >>> print(jaxgd.solve(rosenbrock, jaxgd.lbfgs(), x0=[-1.2, 1]).x.round(3))
    [1. 1.]
    """

    memory: int = eqx.field(default=10, static=True, converter=partial(checks.size, "memory"))
    step_size: StepSize = eqx.field(default_factory=Wolfe, converter=as_step_size)

    has_linear_rate: ClassVar[bool] = False
    own_geometry: ClassVar[bool] = True
    active_set: ClassVar[bool] = True

    def init(self, x: Params, oracle: Oracle) -> LBFGSState:
        flat = trees.flat(x)
        return LBFGSState(
            flat,
            jnp.zeros_like(flat),
            jnp.ones(flat.shape, bool),
            secants.empty(self.memory, flat),
            jnp.asarray(True),
            Patience.start(flat.dtype),
            rule(self.step_size).init(x),
        )

    def step(self, x: Params, state: LBFGSState, oracle: Oracle) -> Step:
        local = oracle if oracle.penalty is None else _in_orthant(x, oracle)
        box = local.constraint
        flat, unravel = trees.ravel_real(x)
        grad, smooth_grad = trees.flat(oracle.grad), trees.flat(local.grad)
        s, y, free = flat - state.x, grad - state.grad, state.free
        if isinstance(oracle.penalty, penalties.ElasticNet):
            y += trees.flat(oracle.penalty.hvp(unravel(s)))
        if isinstance(box, sets.Box):
            y = jnp.where(free | (s != 0), y, 0)
            free_grad = trees.flat(box.stationarity(x, local.grad))
        else:
            free_grad = smooth_grad
        first = lax.cond(
            state.restart, lambda: _first_guess(x, free_grad, oracle, state), lambda: flat
        )
        memory = state.secants.updated(s, y).restarted(first, state.restart)
        if isinstance(box, sets.Box):
            projected = box(unravel(flat - memory.guess * smooth_grad))
            free = box.free_entries(projected, local.grad)
            direction = memory.times(jnp.where(free, smooth_grad, 0))
            direction = jnp.where(free, direction, memory.guess * smooth_grad)
        else:
            direction = memory.times(smooth_grad)
        # A first step that is longer than its entry may leap onto a plateau.
        limit = jnp.where(state.restart & (flat != 0), abs(flat), jnp.inf)
        direction = jnp.clip(direction, -limit, limit)
        # An entry whose step rounds away must not count towards the slope.
        direction = jnp.where(flat - direction == flat, 0, direction)

        ray = Ray(x, unravel(direction), local, armijo=1e-4)
        choice = rule(self.step_size).choose_afresh(ray, state.step_size)
        patience = state.patience.after(local.known_value, trees.max_abs(free_grad))
        # A search that fails or leaves x as it is may be the memory's fault: try once without.
        no_step = choice.has_failed
        no_step |= jnp.all(flat + trees.flat(ray.trial(choice.size)[1]) == flat)
        choice = choice._replace(failed=(no_step & state.restart) | patience.has_ended)
        # Until the memory holds a secant pair, each search's step size rescales the first guess.
        size = jnp.asarray(choice.size, flat.dtype)
        memory = memory.rescaled(jnp.where((memory.pairs > 0) | no_step, 1, size))
        after = LBFGSState(flat, grad, free, memory, no_step, patience, choice.state)
        step = choice.along(ray, after)
        if isinstance(local.known_function, _Penalised) and step.evaluation is not None:
            return step._replace(
                evaluation=local.known_function.add(-1, step.point, step.evaluation)
            )
        return step


def _first_guess(x: Params, grad: Array, oracle: Oracle, state: LBFGSState) -> Array:
    """A diagonal inverse Hessian in the units of x. Where there is no curvature, x sets them."""
    flat = trees.flat(x)
    sizes = jnp.where(flat == 0, 1, abs(flat))
    largest = jnp.max(sizes * abs(grad))
    guess = sizes / jnp.where(largest > 0, largest, 1) * sizes
    if oracle.known_function is not None:
        hvp = trees.on_flat(partial(oracle.function.hvp, x), x)
        scaling, _ = equilibrate(hvp, flat, state.restart)
        curved = 1 / scaling.scales / scaling.scales
        guess = jnp.where((curved > 0) & (curved < jnp.inf), curved, guess)
    # Where the function is all but flat, its curvature may be what misled the last search.
    limited = (state.patience.steps > 0) & (flat != 0) & (grad != 0)
    guess = jnp.where(limited, jnp.minimum(guess, abs(flat / grad)), guess)
    # A search can lengthen a step only if that moves some entry, so it is made at least an ulp.
    ulps = jnp.max(jnp.where(grad == 0, 0, abs(guess * grad / flat))) / trees.epsilon(x)
    return guess / jnp.where((ulps > 0) & (ulps < 1), ulps, 1)


class _Penalised(Function):
    """f plus its penalty, which is smooth within one orthant."""

    function: Function
    penalty: penalties.ElasticNet
    signs: Params

    def add(self, times: int, x: Params, to: Evaluation) -> Evaluation:
        slope = self.penalty.slope(x, self.signs)
        value = to.value + times * self.penalty(x).astype(to.value.dtype)
        return Evaluation(value, trees.add_scaled(to.grad, times, slope))

    def value(self, x: Params) -> Array:
        value = self.function.value(x)
        return value + self.penalty(x).astype(value.dtype)

    def evaluate(self, x: Params) -> Evaluation:
        return self.add(1, x, self.function.evaluate(x))


def _in_orthant(x: Params, oracle: Oracle) -> Oracle:
    """The penalised problem as a smooth one in a box: the orthant that x is in or heads for."""
    assert isinstance(oracle.penalty, penalties.ElasticNet)
    signs, box = oracle.penalty.orthant(x, oracle.grad)
    penalised = _Penalised(oracle.function, oracle.penalty, signs)
    value, grad = penalised.add(1, x, oracle.here)
    return dataclasses.replace(
        oracle, grad=grad, known_value=value, known_function=penalised, constraint=box, penalty=None
    )


lbfgs = LBFGS
