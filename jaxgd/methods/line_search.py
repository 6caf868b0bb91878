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
from jaxgd.methods.paths import Path
from jaxgd.methods.step_rules import Choice, StepRule
from jaxgd.oracle import Evaluation, Oracle
from jaxgd.trees import Params, Scalar


def _positive(name: str) -> partial[Scalar]:
    return partial(checks.at_least, name, least=0, strictly=True)


def value_noise(oracle: Oracle) -> Array:
    """The change in f below which it may be rounding."""
    return trees.epsilon((oracle.grad, jnp.asarray(oracle.value))) ** (2 / 3) * abs(oracle.value)


def _here(oracle: Oracle) -> Evaluation:
    return Evaluation(oracle.value, oracle.true_grad)


def _can_search(oracle: Oracle) -> Array:
    return jnp.isfinite(oracle.value) & jnp.isfinite(trees.max_abs(oracle.grad))


def _capped(size: Array) -> Array:
    return jnp.minimum(size, float(jnp.finfo(size.dtype).max) ** 0.9)


class _Search(StepRule):
    initial: Scalar = eqx.field(default=1.0, converter=_positive("initial"))

    def init(self, x: Params) -> Array:
        return jnp.asarray(self.initial).astype(trees.real_dtype(x))


class _Halving(NamedTuple):
    size: Array
    there: Evaluation
    accepted: Array
    contradicted: Array  # the value rose although the gradients promise a fall
    trials: Array


class Backtracking(_Search):
    """Halve α until f⁺ ≤ f − α‖g‖²/2, or its equivalent for a projected or a mirror step.

    Every α ≤ 1/L passes, so L need not be known. A trial outside the domain is rejected.

    Attributes:
        initial: the first trial of the first step.
        growth: each later step first tries this multiple of the last α.

    >>> import jaxgd
    >>> print(jaxgd.solve(lambda x: 3 * x**2, jaxgd.gd(jaxgd.backtracking()), x0=1.0, steps=1).x)
    0.25
    """

    growth: Scalar = eqx.field(default=2.0, converter=partial(checks.at_least, "growth", least=1))

    def choose(self, path: Path, state: Array) -> Choice:
        oracle, here = path.oracle, _here(path.oracle)
        noise, searchable = value_noise(oracle), _can_search(oracle)

        def halve(last: _Halving) -> _Halving:
            size = jnp.where(last.trials > 0, last.size / 2, last.size)
            point, change = path.trial(size)
            there = trees.cast_like(oracle.function.evaluate(point), last.there)
            rise, allowed = there.value - here.value, path.allowance(size, change)
            rounding = 4 * trees.epsilon(there) * abs(here.value)
            by_value = rise <= trees.dot(here.grad, change) + allowed + rounding
            by_gradient = trees.dot(optax.tree.sub(there.grad, here.grad), change) <= 2 * allowed
            visible = ~(abs(rise) <= noise)
            accepted = jnp.where(visible, by_value, by_gradient)
            contradicted = jnp.where(visible, by_gradient & (rise > 0), last.contradicted)
            contradicted &= jnp.isfinite(rise) & ~(visible & accepted)
            return _Halving(size, there, accepted, contradicted, last.trials + 1)

        no = jnp.asarray(False)
        first = _Halving(state, trees.cast_like(here, here), no, no, jnp.int32(0))
        last = lax.while_loop(lambda s: searchable & ~s.accepted & (s.size > 0), halve, first)
        found = last.accepted & ~last.contradicted & (last.size > 0)
        following = _capped(jnp.asarray(self.growth, state.dtype) * last.size)
        return Choice(
            size=jnp.where(found, last.size, 0),
            state=jnp.where(found, following, state),
            failed=~found,
            evaluation=trees.where(found, last.there, first.there),
            trials=Trials(last.trials, last.trials),
        )


class _Bracket(NamedTuple):
    low: Array  # f still falls here
    high: Array  # and no longer here
    best: Evaluation  # at `low`
    trials: Array


class Doubling(_Search):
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
        oracle, here = path.oracle, _here(path.oracle)
        noise, searchable = value_noise(oracle), _can_search(oracle)
        rtol = jnp.maximum(jnp.asarray(self.rtol, state.dtype), 4 * trees.epsilon(state))

        def narrow(bracket: _Bracket) -> _Bracket:
            low, high, best, trials = bracket
            size = jnp.where(jnp.isinf(high), jnp.maximum(2 * low, state), (low + high) / 2)
            point, heading = jax.jvp(lambda s: path.trial(s)[0], (size,), (jnp.ones_like(size),))
            there = trees.cast_like(oracle.function.evaluate(point), best)
            slope = trees.dot(there.grad, trees.scale(size, heading))
            falling = (slope <= 0) & (there.value <= best.value + noise)
            low, best = trees.where(falling, (size, there), (low, best))
            # Level ground, as in a corner of a box, ends the search.
            return _Bracket(low, jnp.where(falling & (slope < 0), high, size), best, trials + 1)

        def wide(bracket: _Bracket) -> Array:
            room = (bracket.high > 0) & (bracket.low < _capped(bracket.high))
            return searchable & room & (bracket.high - bracket.low > rtol * bracket.low)

        zero = jnp.zeros_like(state)
        first = _Bracket(zero, zero + jnp.inf, trees.cast_like(here, here), jnp.int32(0))
        low, _, best, trials = lax.while_loop(wide, narrow, first)
        following = jnp.where(low > 0, _capped(low), state)
        return Choice(low, following, low == 0, best, Trials(trials, trials))


backtracking = Backtracking
doubling = Doubling
