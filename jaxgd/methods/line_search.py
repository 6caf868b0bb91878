"""Step rules that try points along the path.

Close to a minimum, differences of f drown in rounding long before the gradient does. Both
searches then judge by the gradient, so they reach the same accuracy as a fixed step.
"""

from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxgd import checks, trees
from jaxgd.methods.base import Trials
from jaxgd.methods.paths import Path, Ray
from jaxgd.methods.step_rules import Choice, StepRule
from jaxgd.oracle import Evaluation, Oracle
from jaxgd.trees import Params, Scalar


def _positive(name: str) -> partial[Scalar]:
    return partial(checks.at_least, name, least=0, strictly=True)


def optional_size(initial: Scalar | None) -> Scalar | None:
    return None if initial is None else _positive("initial")(initial)


def value_noise(oracle: Oracle) -> Array:
    """The change in f below which it may be rounding."""
    return oracle.real(trees.epsilon(oracle.here) ** (2 / 3) * abs(oracle.value))


def _can_search(oracle: Oracle) -> Array:
    return jnp.isfinite(oracle.value) & jnp.isfinite(trees.max_abs(oracle.grad))


def _capped(size: Array) -> Array:
    return jnp.minimum(size, float(jnp.finfo(size.dtype).max) ** 0.9)


class Search(StepRule):
    initial: Scalar = eqx.field(default=1.0, converter=_positive("initial"))

    def init(self, x: Params) -> Array:
        return jnp.asarray(0 if self.initial is None else self.initial).astype(trees.real_dtype(x))


class _Halving(NamedTuple):
    size: Array  # of the last trial
    visible: Array  # f changed there by more than rounding
    accepted: Array
    trials: Array


class Backtracking(Search):
    """Halve α until f⁺ ≤ f − α‖g‖²/2, or its equivalent for a projected or a mirror step.

    Every α ≤ 1/L passes, so L need not be known. A trial outside the domain is rejected.

    Attributes:
        initial: the first trial of the first step; None for a step about as long as x.
        growth: each later step first tries this multiple of the last α.

    >>> import jaxgd
    >>> print(jaxgd.solve(lambda x: 3 * x**2, jaxgd.gd(jaxgd.backtracking()), x0=1.0, steps=1).x)
    0.25
    """

    initial: Scalar | None = eqx.field(default=1.0, converter=optional_size)  # type: ignore[assignment]
    growth: Scalar = eqx.field(default=2.0, converter=partial(checks.at_least, "growth", least=1))

    def choose(self, path: Path, state: Array) -> Choice:
        oracle, grad = path.oracle, path.oracle.true_grad
        noise, searchable = value_noise(oracle), _can_search(oracle)
        rounding = oracle.real(4 * trees.epsilon(oracle.here) * abs(oracle.value))
        if self.initial is None:
            extent = 1 + trees.norm(path.x) if isinstance(path, Ray) else 1
            state = jnp.where(state > 0, state, _capped(extent / trees.norm(grad)))

        def by_value(last: _Halving) -> _Halving:
            point, change = path.trial(last.size / 2)
            rise = oracle.real(oracle.function.value(point) - oracle.value)
            linear, allowance = trees.dot(grad, change), path.allowance(last.size / 2, change)
            # Against a wall or a penalty f keeps its slope, which says nothing of the curvature.
            seen = jnp.maximum(abs(rise - linear), allowance) if oracle.is_restricted else abs(rise)
            accepted = rise <= linear + allowance + rounding
            return _Halving(last.size / 2, ~(seen <= noise), accepted, last.trials + 1)

        def by_gradient(last: _Halving) -> _Halving:
            point, change = path.trial(last.size / 2)
            bend = trees.dot(optax.tree.sub(oracle.function.evaluate(point).grad, grad), change)
            accepted = bend <= 2 * path.allowance(last.size / 2, change)
            return _Halving(last.size / 2, last.visible, accepted, last.trials + 1)

        def undecided(last: _Halving) -> Array:
            return searchable & ~last.accepted & (last.size > 0)

        def at_the_floor(valued: _Halving) -> _Halving:
            # The gradient takes over from the last trial that the value refused. If it would
            # have passed that one, the two contradict each other and neither can be trusted.
            refused = valued.trials > 1
            size = jnp.where(refused, 4 * valued.size, 2 * valued.size)
            last = _Halving(size, valued.visible, valued.visible, jnp.int32(0))
            last = lax.while_loop(undecided, by_gradient, last)
            return last._replace(accepted=last.accepted & ~(refused & (last.trials == 1)))

        first = _Halving(2 * state, jnp.asarray(True), jnp.asarray(False), jnp.int32(0))
        valued = lax.while_loop(lambda last: undecided(last) & last.visible, by_value, first)
        last = lax.cond(
            valued.visible, lambda v: v._replace(trials=0 * v.trials), at_the_floor, valued
        )
        size = jnp.where(last.accepted, last.size, 0)
        following = jnp.where(size > 0, _capped(jnp.asarray(self.growth, size.dtype) * size), state)
        return Choice(
            size,
            following,
            failed=size == 0,
            trials=Trials(valued.trials + last.trials, last.trials),
        )


class _Bracket(NamedTuple):
    low: Array  # f still falls here
    high: Array  # and no longer here
    best: Evaluation  # at `low`
    trials: Array


class Doubling(Search):
    """Double α while f falls, then bisect: a line search for the lowest point on the path.

    The slope at a trial says on which side of it that point lies, so the bracket cannot miss it.

    Attributes:
        initial: the first trial of the first step; later steps start from the last α.
        rtol: the width of the final bracket, as a share of α.

    >>> import jaxgd
    >>> method = jaxgd.gd(jaxgd.doubling())
    >>> print(f"{jaxgd.solve(lambda x: (x - 5) ** 2 / 100, method, x0=0.0, steps=1).x:.1f}")
    5.0
    """

    rtol: Scalar = eqx.field(default=1e-3, converter=_positive("rtol"))

    def choose(self, path: Path, state: Array) -> Choice:
        if path.oracle.penalty is not None:
            raise ValueError("doubling takes no penalty: use backtracking()")
        oracle = path.oracle
        noise, searchable = value_noise(oracle), _can_search(oracle)
        rtol = jnp.maximum(jnp.asarray(self.rtol, state.dtype), 4 * trees.epsilon(state))

        def narrow(bracket: _Bracket) -> _Bracket:
            low, high, best, trials = bracket
            size = jnp.where(jnp.isinf(high), jnp.maximum(2 * low, state), (low + high) / 2)
            point, heading = jax.jvp(lambda s: path.trial(s)[0], (size,), (jnp.ones_like(size),))
            there = trees.cast_like(oracle.function.evaluate(point), best)
            slope = trees.dot(there.grad, trees.scale(size, heading))
            falling = (slope <= 0) & (oracle.real(there.value - best.value) <= noise)
            low, best = trees.where(falling, (size, there), (low, best))
            # Level ground, as in a corner of a box, ends the search.
            return _Bracket(low, jnp.where(falling & (slope < 0), high, size), best, trials + 1)

        def wide(bracket: _Bracket) -> Array:
            room = (bracket.high > 0) & (bracket.low < _capped(bracket.high))
            return searchable & room & (bracket.high - bracket.low > rtol * bracket.low)

        zero = jnp.zeros_like(state)
        first = _Bracket(zero, zero + jnp.inf, oracle.here, jnp.int32(0))
        low, _, best, trials = lax.while_loop(wide, narrow, first)
        following = jnp.where(low > 0, _capped(low), state)
        return Choice(low, following, low == 0, best, Trials(trials, trials))


backtracking = Backtracking
doubling = Doubling
