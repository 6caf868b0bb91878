"""The strong Wolfe search."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxgd import checks, sets, trees
from jaxgd.methods.base import Trials
from jaxgd.methods.line_search import Search, value_noise
from jaxgd.methods.paths import Path, Ray
from jaxgd.methods.step_rules import Choice
from jaxgd.oracle import Evaluation
from jaxgd.trees import Params, Scalar

# Far more than the usual 10⁻⁴, which accepts a leap over the minimum onto a plateau.
_DECREASE = 0.1
_MAX_TRIALS = 30


class _Probe(NamedTuple):
    size: Any
    rise: Any  # of f, since the start of the path
    slope: Any


class _Bracket(NamedTuple):
    ends: Array  # two probes: f falls at the first, and has a minimum before the second
    best: Evaluation  # at the first
    size: Array  # to try next
    trials: Array
    going: Array


class Wolfe(Search):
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
        # Over a step this short f is a parabola, and what it changes by may all cancel.
        short = trees.epsilon(path.x) * trees.dot(path.x, path.x)

        def slope_at(point: Params, grad: Params) -> Array:
            if isinstance(box, sets.Box):
                blocked = box.blocked(point, path.direction)
                grad = jax.tree.map(jnp.where, blocked, optax.tree.zeros_like(grad), grad)
            return -trees.dot(grad, path.direction)

        first_slope = slope_at(path.x, here.grad)
        curvature = jnp.asarray(self.curvature, state.dtype)
        flat, demand = -curvature * first_slope, jnp.minimum(_DECREASE, curvature / 2)

        def narrow(bracket: _Bracket) -> _Bracket:
            size, low = bracket.size, _Probe(*bracket.ends[0])
            point, change = path.trial(size)
            there = trees.cast_like(oracle.function.evaluate(point), here)
            slope, rise = slope_at(point, there.grad), oracle.real(there.value - here.value)
            if box is None:
                linear, ahead, bent = size * first_slope, size * slope, jnp.asarray(False)
                is_short = size**2 * trees.dot(path.direction, path.direction) < short
            else:
                linear, ahead = trees.dot(here.grad, change), trees.dot(there.grad, change)
                bent = slope_at(point, here.grad) != first_slope
                is_short = trees.dot(change, change) < short
            hidden = (abs(rise) <= noise) | (is_short & jnp.isfinite(rise))
            rise = jnp.where(hidden, (linear + ahead) / 2, rise)
            lower = (rise <= demand * linear) & (rise <= low.rise) & jnp.isfinite(slope)
            found = (lower & ((abs(slope) <= flat) | bent)) | (there.value == -jnp.inf)
            falls = found | (lower & (slope < 0))
            replaced = (jnp.arange(2) == 0) == falls
            ends = jnp.where(replaced[:, None], jnp.stack([size, rise, slope]), bracket.ends)
            following = _next_size(_Probe(*ends[0]), _Probe(*ends[1]), first_slope)
            going = ~found & (bracket.trials + 1 < _MAX_TRIALS)
            best = trees.where(falls, there, bracket.best)
            return _Bracket(ends, best, following, bracket.trials + 1, going)

        ends = jnp.array([[0, 0, 0], [jnp.inf, 0, 0]], state.dtype).at[0, 2].set(first_slope)
        first = _Bracket(ends, here, state, jnp.int32(0), first_slope < 0)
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
    # A cubic is slow to retreat from a steep wall.
    share = jnp.where(rise > 0, jnp.minimum(cubic, (cubic + parabola) / 2), cubic)
    share = jnp.where(share > 0, jnp.clip(share, jnp.where(low.size > 0, 0.1, 1e-3), 0.9), 0.1)
    growth = 1 / jnp.clip(1 - low.slope / first_slope, 0.01, 0.25)
    return jnp.where(jnp.isinf(high.size), growth * low.size, low.size + share * width)


wolfe = Wolfe
