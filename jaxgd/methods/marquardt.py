"""The Levenberg–Marquardt method."""

from functools import partial
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from jaxgd import checks, sets, trees
from jaxgd.methods.base import Method, Step, Trials
from jaxgd.oracle import Evaluation, Oracle
from jaxgd.trees import Params, Scalar

_CAUTION = 30  # with the first damping, this keeps an entry's step within its own size
_IDLE_STEPS = 6  # the method gives up after so many idle steps, each with less damping
_LEAST_DAMPING, _MOST_DAMPING = 1e-30, 1e30


class MarquardtState(NamedTuple):
    damping: Array
    sizes: Array  # the largest that each entry has been
    idle: Array  # steps that were lost in rounding, since the value last changed visibly


class _Trial(NamedTuple):
    point: Array
    there: Evaluation
    damping: Array  # for the next trial
    growth: Array  # of the damping, if that one fails
    idle: Array
    accepted: Array
    trials: Array


class LevenbergMarquardt(Method):
    """Damped Gauss–Newton steps for `nonlinear_least_squares`: (JᵀJ + λD²)(x − x⁺) = Jᵀr.

    λ falls after a step that the linear model predicted well, and rises until a step lowers the
    value (Nielsen's rule). D holds the lengths of J's columns, so the units of the unknowns do
    not matter. It is raised where a step would be long beside its unknown, so that none leaps onto
    a plateau. Past 512 unknowns, or 2²⁴ entries of J, conjugate gradients use only products with J.
    In a box, the entries that a bound holds are left out of the step.

    Attributes:
        damping: the first λ.

    >>> import jax.numpy as jnp, jaxgd
    >>> valley = lambda p: (1 - p[0], 10 * (p[1] - p[0] ** 2))
    >>> fit = jaxgd.nonlinear_least_squares(valley, [-1.2, 1])
    >>> print(jaxgd.solve(fit, jaxgd.levenberg_marquardt()).x.round(3))
    [1. 1.]
    """

    damping: Scalar = eqx.field(default=1e-3, converter=partial(checks.positive, "damping"))

    has_linear_rate: ClassVar[bool] = False
    own_geometry: ClassVar[bool] = True
    active_set: ClassVar[bool] = True

    def init(self, x: Params, oracle: Oracle) -> MarquardtState:
        flat = trees.flat(x)
        return MarquardtState(jnp.asarray(self.damping, flat.dtype), abs(flat), jnp.int32(0))

    def step(self, x: Params, state: MarquardtState, oracle: Oracle) -> Step:
        if oracle.penalty is not None:
            raise ValueError("levenberg_marquardt takes no penalty: use lbfgs() or fista()")
        (flat, unravel), here, eps = trees.ravel_real(x), oracle.here, trees.epsilon(x)
        box, grad, free = oracle.constraint, trees.flat(here.grad), jnp.ones(flat.shape, bool)
        if isinstance(box, sets.Box):
            free = box.free_entries(x, here.grad)
        model, grad = oracle.function.gauss_newton(x, free), jnp.where(free, grad, 0)

        # `misfit` is the norm of the residuals, and `fit` about that of J·x.
        misfit, fit = jnp.sqrt(2 * oracle.real(here.value)), trees.norm(model.scales * flat)
        sizes = jnp.maximum(state.sizes, abs(flat))
        # An entry that is held back only by being tiny gets more room once the others have settled.
        tiny = (state.idle > 0) & (model.scales * sizes < eps**0.5 * misfit)
        sizes = jnp.where(tiny, sizes / eps**0.25, sizes)
        weights = jnp.maximum(model.scales, jnp.where(sizes > 0, _CAUTION * misfit / sizes, 0))
        # Without this least damping, rounding would move x far along a singular direction.
        least = jnp.sqrt(eps * (100 * misfit / (fit + misfit) + 1e-3)) * model.scales
        floor = (eps * fit) ** 2 + (eps * misfit) ** 2
        noise = floor + eps * misfit * (fit / 4 + 4 * misfit)

        def attempt(last: _Trial) -> _Trial:
            damping = jnp.hypot(jnp.sqrt(last.damping) * weights, least)
            step = model.solve(jnp.where(model.scales > 0, damping, 1), grad)
            point = oracle.prox(unravel(flat - step), 1)
            there = oracle.evaluate(point)
            change, slopes = trees.flat(point) - flat, trees.flat(there.grad)
            terms = [grad * step, (damping * step) ** 2, (grad + slopes) * change]
            slope, damped, by_slopes = jnp.stack(terms).sum(axis=1) / 2
            predicted, rise = slope + damped, oracle.real(there.value - here.value)
            hidden = abs(rise) <= noise
            ratio = -jnp.where(hidden, by_slopes, rise) / predicted
            # A step that is lost in rounding cannot be judged. It is accepted and the damping cut,
            # since the damping may be what made it so short.
            idle = hidden & (predicted <= floor)
            accepted = (idle | (ratio > 1e-3)) & jnp.isfinite(by_slopes)
            moves = accepted & ~(idle & (rise > 4 * eps * misfit**2))
            factor = jnp.maximum(1 / 3, 1 - (2 * jnp.minimum(ratio, 1) - 1) ** 3)
            factor = jnp.where(accepted, jnp.where(idle, eps ** (1 / 3), factor), last.growth)
            return _Trial(
                jnp.where(moves, trees.flat(point), flat),
                trees.where(moves, there, here),
                jnp.maximum(last.damping * factor, _LEAST_DAMPING),
                2 * last.growth,
                jnp.where(hidden, state.idle + jnp.int32(idle), 0),
                accepted,
                last.trials + 1,
            )

        def going(last: _Trial) -> Array:
            return ~last.accepted & (last.damping < _MOST_DAMPING) & (misfit > 0)

        two, no = jnp.full_like(misfit, 2), jnp.asarray(False)
        first = _Trial(flat, here, state.damping, two, state.idle, no, jnp.int32(0))
        last = lax.while_loop(going, attempt, first)
        return Step(
            point=unravel(last.point),
            state=MarquardtState(
                jnp.where(last.accepted, last.damping, state.damping), sizes, last.idle
            ),
            failed=~last.accepted | (last.idle >= _IDLE_STEPS),
            evaluation=last.there,
            trials=Trials(last.trials, last.trials),
        )


levenberg_marquardt = LevenbergMarquardt
