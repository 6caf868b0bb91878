"""Step rules that try points along the path.

Close to a minimum, differences of f drown in rounding long before the gradient does. The searches
then judge by the gradient, so they reach the same accuracy as a fixed step.
"""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxgd import checks, sets, trees
from jaxgd.methods.base import Trials
from jaxgd.methods.step_rules import Choice, Path, Ray, StepRule
from jaxgd.oracle import Evaluation, Oracle
from jaxgd.trees import Params, Scalar


def optional_size(initial: Scalar | None) -> Scalar | None:
    return None if initial is None else checks.positive("initial", initial)


def value_noise(oracle: Oracle) -> Array:
    """The change in f below which it may be rounding."""
    return oracle.real(trees.epsilon(oracle.here) ** (2 / 3) * abs(oracle.value))


def _can_search(oracle: Oracle) -> Array:
    return jnp.isfinite(oracle.value) & jnp.isfinite(trees.max_abs(oracle.grad))


def _capped(size: Array) -> Array:
    """A step size kept well short of overflow, so that it can still be doubled."""
    return jnp.minimum(size, float(jnp.finfo(size.dtype).max) ** 0.9)


class LineSearch(StepRule):
    initial: Scalar = eqx.field(default=1.0, converter=partial(checks.positive, "initial"))

    def init(self, x: Params) -> Array:
        return jnp.asarray(0 if self.initial is None else self.initial).astype(trees.real_dtype(x))


class _Halving(NamedTuple):
    size: Array  # of the last trial
    visible: Array  # f changed there by more than rounding
    accepted: Array
    trials: Array


class Backtracking(LineSearch):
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
        # A projection lands on the edge of the domain, where x·log x has a value but no gradient.
        on_edges = oracle.is_restricted and not oracle.function.gradient_shows_all
        if self.initial is None:
            extent = 1 + trees.norm(path.x) if isinstance(path, Ray) else 1
            state = jnp.where(state > 0, state, _capped(extent / trees.norm(grad)))

        def by_value(last: _Halving) -> _Halving:
            point, change = path.trial(last.size / 2)
            value, slopes = (
                oracle.evaluate(point) if on_edges else (oracle.function.value(point), 0.0)
            )
            rise = oracle.real(value - oracle.value)
            rise = (
                jnp.where(jnp.isfinite(trees.max_abs(slopes)), rise, jnp.inf) if on_edges else rise
            )
            linear, allowance = trees.dot(grad, change), path.allowance(last.size / 2, change)
            # Under a restriction f keeps its slope, which says nothing of the curvature.
            seen = jnp.maximum(abs(rise - linear), allowance) if oracle.is_restricted else abs(rise)
            accepted = rise <= linear + allowance + rounding
            return _Halving(last.size / 2, ~(seen <= noise), accepted, last.trials + 1)

        def by_gradient(last: _Halving) -> _Halving:
            point, change = path.trial(last.size / 2)
            curvature = trees.dot(optax.tree.sub(oracle.evaluate(point).grad, grad), change)
            accepted = curvature <= 2 * path.allowance(last.size / 2, change)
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
            trials=Trials(valued.trials + last.trials, int(on_edges) * valued.trials + last.trials),
        )


class _Bracket(NamedTuple):
    low: Array  # f still falls here
    high: Array  # and no longer here
    best: Evaluation  # at `low`
    trials: Array


class Doubling(LineSearch):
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

    rtol: Scalar = eqx.field(default=1e-3, converter=partial(checks.positive, "rtol"))

    def choose(self, path: Path, state: Array) -> Choice:
        if path.oracle.penalty is not None:
            raise ValueError("doubling takes no penalty: use backtracking()")
        oracle = path.oracle
        noise, searchable = value_noise(oracle), _can_search(oracle)
        rtol = jnp.maximum(jnp.asarray(self.rtol, state.dtype), 4 * trees.epsilon(state))

        def narrow(bracket: _Bracket) -> _Bracket:
            low, high, best, trials = bracket
            size = jnp.where(jnp.isinf(high), jnp.maximum(2 * low, state), (low + high) / 2)
            point, tangent = jax.jvp(lambda s: path.trial(s)[0], (size,), (jnp.ones_like(size),))
            there = oracle.evaluate(point)
            slope = trees.dot(there.grad, trees.scale(size, tangent))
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


# The usual Armijo constant, 10⁻⁴, would accept a leap over the minimum onto a plateau.
_ARMIJO = 0.1
_MAX_TRIALS = 30


class _Probe(NamedTuple):
    size: Any
    rise: Any  # of f, since the start of the path
    slope: Any


class _Zoom(NamedTuple):
    ends: Array  # two probes: f falls at the first, and has a minimum before the second
    best: Evaluation  # at the first
    size: Array  # to try next
    trials: Array
    going: Array


class Wolfe(LineSearch):
    """Find α with f⁺ ≤ f + α·slope/10 and |slope⁺| ≤ curvature·|slope|, by cubic interpolation.

    Where rounding hides the change in f, it is worked out from the slopes at both ends, so the
    search reaches the accuracy of the gradient. A trial outside the domain is rejected. In a box,
    enough decrease suffices once the step has met a bound.

    Attributes:
        initial: the first trial of the first step; later steps start from the last α.
        curvature: between 0 and 1; smaller is more exact.

    >>> import jaxgd
    >>> print(f"{jaxgd.solve(lambda x: 3 * x**2, jaxgd.gd(jaxgd.wolfe()), x0=1.0).value:.9f}")
    0.000000000
    """

    curvature: Scalar = eqx.field(default=0.9, converter=partial(checks.fraction, "curvature"))

    def choose(self, path: Path, state: Array) -> Choice:
        oracle, box = path.oracle, path.oracle.constraint
        if not isinstance(path, Ray) or oracle.penalty or not isinstance(box, sets.Box | None):
            raise ValueError("wolfe needs a straight path or a box: use backtracking()")
        here, noise = oracle.here, value_noise(oracle)
        eps, x, direction = trees.epsilon(path.x), trees.flat(path.x), trees.flat(path.direction)

        def free_part(point: Params, grad: Params) -> Params:
            if not isinstance(box, sets.Box):
                return grad
            blocked = box.blocked(point, path.direction)
            return jax.tree.map(jnp.where, blocked, optax.tree.zeros_like(grad), grad)

        def slope_at(point: Params, grad: Params) -> Array:
            return -trees.dot(free_part(point, grad), path.direction)

        # `relative_change` bounds by what share of itself a step of size 1 changes any entry.
        shares, grad = (
            jnp.where(direction == 0, 0, direction / x),
            trees.flat(free_part(path.x, here.grad)),
        )
        terms = [-grad * direction, abs(shares), abs(grad * x), abs(grad * direction)]
        first_slope, relative_change, extent, length = jnp.stack(terms).sum(axis=1)
        curvature = jnp.asarray(self.curvature, state.dtype)
        flat, armijo = -curvature * first_slope, jnp.minimum(_ARMIJO, curvature / 2)

        def narrow(bracket: _Zoom) -> _Zoom:
            size, low = bracket.size, _Probe(*bracket.ends[0])
            point, change = path.trial(size)
            there = oracle.evaluate(point)
            slope, rise = slope_at(point, there.grad), oracle.real(there.value - here.value)
            if box is None:
                linear, ahead, at_bound = size * first_slope, size * slope, jnp.asarray(False)
            else:
                linear, ahead = trees.dot(here.grad, change), trees.dot(there.grad, change)
                at_bound = jnp.any(trees.flat(free_part(point, here.grad)) != grad)
            # Over a short step the change in f may be all rounding, and the slopes give it better.
            # But a long step looks short if x has a large offset, so the first three trials
            # believe a change in f that is large.
            is_short = size * length < eps**0.5 * extent
            limit = jnp.where(bracket.trials < 3, eps**0.25 * oracle.real(abs(here.value)), jnp.inf)
            hidden = (abs(rise) <= noise) | (is_short & (abs(rise) < limit))
            rise = jnp.where(hidden, (linear + ahead) / 2, rise)
            lower = (rise <= armijo * linear) & (rise <= low.rise) & jnp.isfinite(slope)
            found = (lower & ((abs(slope) <= flat) | at_bound)) | (there.value == -jnp.inf)
            falls = found | (lower & (slope < 0))
            replaced = (jnp.arange(2) == 0) == falls
            ends = jnp.where(replaced[:, None], jnp.stack([size, rise, slope]), bracket.ends)
            following = _next_size(_Probe(*ends[0]), _Probe(*ends[1]), first_slope)
            going = ~found & (bracket.trials + 1 < _MAX_TRIALS)
            going &= (ends[1, 0] - ends[0, 0]) * relative_change > eps
            best = trees.where(falls, there, bracket.best)
            return _Zoom(ends, best, following, bracket.trials + 1, going)

        ends = jnp.array([[0, 0, 0], [jnp.inf, 0, 0]], state.dtype).at[0, 2].set(first_slope)
        first = _Zoom(ends, here, state, jnp.int32(0), first_slope < 0)
        last = lax.while_loop(lambda bracket: bracket.going, narrow, first)
        size, trials = last.ends[0, 0], Trials(last.trials, last.trials)
        return Choice(size, jnp.where(size > 0, size, state), size == 0, last.best, trials)


def _next_size(low: _Probe, high: _Probe, first_slope: Array) -> Array:
    """The minimum of a cubic through both ends or, with no upper end yet, a secant step."""
    width = high.size - low.size
    # In units of the width and of the slope at `low`, so that nothing overflows.
    rise, slope = (high.rise - low.rise) / (width * -low.slope), high.slope / -low.slope
    square, cube = 3 * rise + 2 - slope, slope - 1 - 2 * rise
    cubic, parabola = 1 / (square + jnp.sqrt(square**2 + 3 * cube)), 0.5 / (rise + 1)
    # Where f has risen steeply, the cubic alone would shorten the step too slowly.
    share = jnp.where(rise > 0, jnp.minimum(cubic, (cubic + parabola) / 2), cubic)
    share = jnp.where(share > 0, jnp.clip(share, jnp.where(low.size > 0, 0.1, 1e-3), 0.9), 0.1)
    growth = 1 / jnp.clip(1 - low.slope / first_slope, 0.01, 0.25)
    return jnp.where(jnp.isinf(high.size), growth * low.size, low.size + share * width)


wolfe = Wolfe
