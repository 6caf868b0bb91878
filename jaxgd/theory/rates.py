"""Asymptotic rates and stability. Each eigenmode obeys r² − s·r + p = 0.

Concrete input is worked in NumPy float64, whatever JAX's precision; traced input in JAX.
"""

import enum
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgd import checks
from jaxgd.methods.base import Method
from jaxgd.methods.optax_bridge import as_method
from jaxgd.methods.schedules import Periodic
from jaxgd.problems.base import Problem
from jaxgd.problems.quadratic import ConstantHessian
from jaxgd.theory.linearization import Linearized, NoRate, declared_recurrence, recurrence_of
from jaxgd.theory.minibatches import is_noisy, mean_square, obstacle
from jaxgd.theory.periods import Coefficients, first_transitions, one_period, period_factors
from jaxgd.theory.roots import namespace, roots, stable_curvature
from jaxgd.theory.spectra import spectrum
from jaxgd.trees import Params, Scalar

_EDGE_SAMPLES = 2**12


def as_eigenvalues(eigenvalues: Any) -> Any:
    eigenvalues = namespace(eigenvalues).asarray(eigenvalues, float)
    if eigenvalues.size == 0:
        raise ValueError("eigenvalues is empty")
    checks.finite("eigenvalues", eigenvalues)
    return eigenvalues


def mode_factors(method: Any, eigenvalues: Any, *, like: Params = None) -> Any:
    """By how much each eigenmode shrinks per step, in the long run.

    `like` gives parameters to a method that needs a certain structure, such as a masked one.
    """
    eigenvalues = as_eigenvalues(eigenvalues)
    if (recurrence := declared_recurrence(method)) is not None:
        return roots(recurrence, eigenvalues).larger
    if (period := one_period(method)) is not None:
        return period_factors(period, eigenvalues)
    linear = Linearized(method, like)
    recurrence = linear.recurrence
    factors, fits = roots(recurrence, eigenvalues).larger, ~jnp.isnan(recurrence.gain)
    if not checks.is_traced(fits) and fits:
        return factors
    general = linear.factors(eigenvalues)
    return namespace(factors, general).where(fits, factors, general)[()]


def predict_rate(method: Any, eigenvalues: Any, *, at: Params = None) -> Any:
    """The asymptotic contraction factor ρ on a quadratic with these Hessian eigenvalues.

    Works under `jit`, `vmap` and `grad`. For an optax transformation, or a method that declares
    no `recurrence`, the prediction is derived from its own step.

    Given a problem in place of the eigenvalues, it takes those of its Hessian, with the method's
    preconditioner. At a minimiser `at` of a function that is not quadratic, that is the local rate.
    For least squares on minibatches it is the rate of `mean_square`.

    Raises:
        ValueError: with the reason, if there is no fixed linear rate, as for Adam or a
            schedule that is not `periodic`.

    >>> import jaxgd, optax
    >>> print(f"{jaxgd.predict_rate(jaxgd.gd(0.4), [1, 4]):.3f}")
    0.600
    >>> print(f"{jaxgd.predict_rate(optax.sgd(0.4, momentum=0.25), [1, 4]):.3f}")
    0.500
    """
    if not isinstance(eigenvalues, Problem):
        return mode_factors(method, eigenvalues).max()
    problem, method = eigenvalues, as_method(method)
    if is_noisy(problem):
        if (reason := obstacle(problem)) is None:
            return np.float64(mean_square(method, problem).rate)
        raise NoRate(
            "the noise of minibatches or random keys can make a step diverge that is stable "
            f"without it, and for a prediction {reason}. For the rate without noise, pass the "
            "eigenvalues that jaxgd.spectrum gives"
        )
    mode_factors(method, 1.0, like=problem.start)  # refuse before paying for a spectrum
    if at is None and not isinstance(problem, ConstantHessian):
        raise ValueError("at is needed: the rate depends on the Hessian at the minimiser")
    found = spectrum(problem, at, preconditioner=method.preconditioner())
    if not checks.is_traced(found) and not found.converged:
        raise ValueError(
            f"the Hessian's spectrum did not converge: its ends are {found.min:.3g} ± "
            f"{found.min_error:.1g} and {found.max:.3g} ± {found.max_error:.1g}"
        )
    if found.eigenvalues is None and method.repeats_after != 1:
        raise ValueError(
            "under a period any mode may be the slowest, and only the ends of this spectrum are "
            "known: pass all its eigenvalues, or a fine grid between the ends for an upper bound"
        )
    ends = jnp.where(found.converged, jnp.stack([found.min, found.max]), jnp.nan)
    eigenvalues = ends if found.eigenvalues is None else found.eigenvalues
    return mode_factors(method, eigenvalues, like=problem.start).max()


def tuned(constructor: Any, mu: Scalar, L: Scalar, **options: Any) -> Any:
    """The method with the best rate on eigenvalues in [mu, L]. Works under `jit` and `vmap`.

    >>> import jaxgd
    >>> jaxgd.tuned(jaxgd.heavy_ball, 1, 9)
    HeavyBall(step_size=0.25, momentum=0.25)
    """
    if not (isinstance(constructor, type) and issubclass(constructor, Method)):
        raise TypeError(f"constructor must be a method such as jaxgd.gd, not {constructor!r}")
    return constructor.tuned(*checks.curvature_range(mu, L), **options)


def max_stable_curvature(method: Method) -> Any:
    """The eigenvalue from which a mode no longer shrinks: 2/α for gradient descent.

    It is 0 for a method that shrinks none, as with a negative step or a momentum of 1. Under a
    period it is the least such eigenvalue, and some greater ones may shrink again.
    """
    period = one_period(method)
    return stable_curvature(recurrence_of(method)) if period is None else _first_unstable(period)


def _first_unstable(period: Coefficients) -> Any:
    """The first of a fine grid of curvatures that does not shrink, in ever narrower ranges."""
    xp, count = namespace(period), len(period.gain)
    # By Markov's inequality, no polynomial of this degree and slope stays bounded for longer.
    slope = abs(period.gain - period.lag).sum()
    low, high = 0.0, 8 * count**2 / xp.where(slope > 0, slope, 1)
    places = xp.concatenate([xp.zeros(1), xp.geomspace(1e-3 / count**2, 1, _EDGE_SAMPLES)])
    for _ in range(5):
        curvatures = low + (high - low) * places
        shrinks = period_factors(period, curvatures[1:-1]) < 1
        last = xp.argmin(xp.append(shrinks, False))
        low, high = curvatures[last], curvatures[last + 1]
        places = xp.linspace(0, 1, _EDGE_SAMPLES)
    return low


def max_stable_step(method: Any, L: Scalar) -> Any:
    """The step size from which `method`, its other settings kept, fails on curvature L.

    >>> import jaxgd
    >>> print(jaxgd.theory.max_stable_step(jaxgd.heavy_ball(1, 0.5), L=4))
    0.75
    """
    L = checks.positive("L", L)
    if not hasattr(method, "step_size") or isinstance(method.step_size, Periodic):
        raise TypeError(
            "method has no single step_size; its own steps are stable up to "
            "max_stable_curvature(method)"
        )
    return max_stable_curvature(method) * method.step_size / L


class Regime(enum.IntEnum):
    """How one eigenmode behaves in the long run."""

    MONOTONE = 0
    """It shrinks and keeps its sign."""
    ONE_STEP = 1
    """The first step removes it."""
    ALTERNATING = 2
    """It shrinks and changes sign at every step."""
    CYCLE = 3
    """It keeps moving and neither shrinks nor grows."""
    DIVERGENT = 4
    """It grows."""
    OSCILLATING = 5
    """It shrinks as a damped wave: the roots are complex."""
    FLAT = 6
    """It stays where it started: the eigenvalue or the step is zero."""


def mode_regimes(method: Method, eigenvalues: Any) -> Any:
    """The `Regime` of each eigenmode, as an array of integers. A period counts as one step.

    >>> import jaxgd
    >>> [Regime(r).name for r in mode_regimes(jaxgd.gd(1), [0.5, 1, 1.5, 2, 3])]
    ['MONOTONE', 'ONE_STEP', 'ALTERNATING', 'CYCLE', 'DIVERGENT']
    """
    law, eigenvalues = one_period(method) or recurrence_of(method), as_eigenvalues(eigenvalues)
    xp, pull = namespace(law, eigenvalues), np.sum(law.gain) * eigenvalues
    if isinstance(law, Coefficients):
        s, _, discriminant, factor = first_transitions(law, eigenvalues)[0].roots(eigenvalues)
    else:
        s, _, discriminant, factor = roots(law, eigenvalues)
    rounding = 4 * xp.finfo(s.dtype).eps
    cases = {
        Regime.FLAT: pull == 0,
        Regime.CYCLE: (abs(factor - 1) <= rounding) & ((s < 0) | (discriminant < 0)),
        Regime.DIVERGENT: (factor > 1) | (pull < 0),
        Regime.ONE_STEP: (abs(s) <= rounding) & (factor <= rounding**0.5),
        Regime.OSCILLATING: discriminant < 0,
        Regime.ALTERNATING: s < 0,
    }
    return xp.select(list(cases.values()), [int(r) for r in cases], int(Regime.MONOTONE))[()]


def gap_bounds(error_norm: Any, mu: Scalar, L: Scalar) -> tuple[Any, Any]:
    """The least and greatest gap at a given distance from the minimiser: μ‖e‖²/2 and L‖e‖²/2."""
    mu, L = checks.curvature_range(mu, L)
    return mu * error_norm**2 / 2, L * error_norm**2 / 2


def error_bound(grad_norm: Any, mu: Scalar) -> Any:
    """A certificate: the distance to the minimiser is at most ‖g‖/μ."""
    return grad_norm / checks.positive("mu", mu)


def gap_after(gap: Any, rate: Any, steps: Any) -> Any:
    """The most that gradient descent with contraction factor `rate` leaves of a gap."""
    return gap * rate ** (2 * steps)


def descent_angle(eigenvalues: Any, error: Any) -> Any:
    """The angle in radians between −g and the way to the minimiser, given the modal errors."""
    xp = namespace(eigenvalues, error)
    error = xp.asarray(error, float)
    grad = as_eigenvalues(eigenvalues) * error
    grad, error = grad / xp.linalg.norm(grad), error / xp.linalg.norm(error)
    return 2 * xp.arctan2(xp.linalg.norm(grad - error), xp.linalg.norm(grad + error))
