"""Certified rates over all L-smooth, μ-strongly convex functions.

A recurrence has the rate ρ if some V, quadratic in (x, x⁻, g, g⁻) and linear in (f, f⁻), is
positive and shrinks by ρ² a step, given the inequalities that such a function obeys between any two
points (Taylor, Van Scoy and Lessard, 2018). Finding V is a semidefinite program. Here L = 1, and
the minimiser and the least value are zero.
"""

import functools
import itertools
import threading
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgd import checks
from jaxgd.methods.base import Recurrence
from jaxgd.theory.linearization import recurrence_of
from jaxgd.theory.periods import Coefficients, one_period

_RESOLUTION = 1e-5  # of a rate, as a share of its distance from 1
_LEAST_RATE = 1e-4
_LONGEST_PERIOD = 16  # the program has an unknown for each pair of its steps
_ROUNDING = 32 * np.finfo(float).eps
_STATE = 4  # x, x⁻, g and g⁻
_V_UNKNOWNS = _STATE * (_STATE + 1) // 2 + 2
_solving = threading.Lock()  # a compiled program holds its parameters and its solution


class _Point(NamedTuple):
    """x and g as combinations of the free vectors, and f of the free values."""

    x: np.ndarray
    g: np.ndarray
    f: np.ndarray


class _Forms(NamedTuple):
    """A quadratic form in the free vectors plus a linear one in the values, for each unknown."""

    matrices: np.ndarray
    values: np.ndarray

    def at(self, unknowns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.tensordot(unknowns, self.matrices, 1), unknowns @ self.values

    def are_positive(self, unknowns: np.ndarray) -> bool:
        """Whether these unknowns make both forms positive, by more than rounding could."""
        matrix, values = self.at(unknowns)
        sizes, value_sizes = _Forms(abs(self.matrices), abs(self.values)).at(abs(unknowns))
        unit = np.sqrt(np.outer(np.diag(sizes), np.diag(sizes))) + np.finfo(float).tiny
        least = np.linalg.eigvalsh(matrix / unit)[0]
        doubt = _ROUNDING * np.linalg.norm(sizes / unit)
        return bool(least > doubt and (values > _ROUNDING * value_sizes).all())


def _points(steps: Sequence[Recurrence], mu: float) -> list[_Point]:
    """x⁻, x, and the iterates that these steps lead to.

    The free vectors are x, x − x⁻ and the gradients less μx, each scaled to its size near the end
    of an accelerated run. That keeps the program well conditioned.
    """
    vectors, values = np.eye(_STATE + len(steps)), np.eye(2 + len(steps))
    points: list[_Point] = []

    def visit(x: np.ndarray) -> None:
        points.append(_Point(x, mu * x + vectors[2 + len(points)], values[len(points)]))

    visit(vectors[0] / mu**0.5 - vectors[1])
    visit(vectors[0] / mu**0.5)
    for gain, momentum, lag, *_ in steps:
        old, now = points[-2:]
        visit(now.x - gain * now.g + lag * old.g + momentum * (now.x - old.x))
    return points


def _inequalities(points: list[_Point], mu: float) -> _Forms:
    """What the function makes non-negative for each pair among these points and the minimiser."""
    minimiser = _Point(*map(np.zeros_like, points[0]))
    matrices, values = [], []
    for a, b in itertools.permutations([*points, minimiser], 2):
        dx, dg = a.x - b.x, a.g - b.g
        slope, excess = np.outer(b.g, dx), dg - mu * dx
        curvature = mu * np.outer(dx, dx) + np.outer(excess, excess) / (1 - mu)
        matrices.append(-(slope + slope.T + curvature) / 2)
        values.append(a.f - b.f)
    return _Forms(np.array(matrices), np.array(values))


def _lyapunov(old: _Point, now: _Point, mu: float) -> _Forms:
    """V at a pair of iterates. Its unknowns are the entries of a symmetric matrix, and two more."""
    state = [mu**0.5 * now.x, now.x - old.x, old.g - mu * old.x, now.g - mu * now.x]
    products = [np.outer(u, v) for u, v in itertools.combinations_with_replacement(state, 2)]
    matrices = np.array([*(p + p.T for p in products), *np.zeros((2, *products[0].shape))])
    return _Forms(matrices, np.vstack([np.zeros((len(products), len(now.f))), old.f, now.f]))


def _conditions(steps: Sequence[Recurrence], mu: float, rate: float) -> tuple[_Forms, _Forms]:
    """V, and rate²ⁿ·V less V after n steps, each less a combination of the inequalities.

    Their unknowns are those of V, then the multipliers of the first, then those of the second.
    """
    start, path = _points([], mu), _points(steps, mu)
    bounds = [_inequalities(points, mu) for points in (start, path)]
    before, after = _lyapunov(path[0], path[1], mu), _lyapunov(path[-2], path[-1], mu)
    factor = rate ** (2 * len(steps))
    decrease = _Forms(*(factor * a - b for a, b in zip(before, after, strict=True)))

    def less(own: _Forms, used: _Forms) -> _Forms:
        parts = [_negated(used) if b is used else _zeros(len(b.values), own) for b in bounds]
        return _Forms(*map(np.concatenate, zip(own, *parts, strict=True)))

    return less(_lyapunov(start[0], start[1], mu), bounds[0]), less(decrease, bounds[1])


def _negated(forms: _Forms) -> _Forms:
    return _Forms(-forms.matrices, -forms.values)


def _zeros(count: int, like: _Forms) -> _Forms:
    return _Forms(*(np.zeros((count, *part.shape[1:])) for part in like))


def _cvxpy() -> Any:
    try:
        import cvxpy  # noqa: PLC0415 (it is optional, and slow to import)
    except ImportError as error:
        raise ImportError(
            'a certified rate needs CVXPY: pip install "jaxgd[worst-case]"'
        ) from error
    return cvxpy


@functools.lru_cache(8)
def _program(*shapes: tuple[int, int, int]) -> tuple[Any, Any, list[Any]]:
    """The widest margin by which forms of these shapes, and of a bounded size, are positive."""
    cvxpy = _cvxpy()
    unknowns, margin = cvxpy.Variable(shapes[0][0]), cvxpy.Variable()
    constraints, parameters, total = [unknowns[_V_UNKNOWNS:] >= 0], [], 0
    for count, vectors, values in shapes:
        parameters += [cvxpy.Parameter((vectors**2, count)), cvxpy.Parameter((values, count))]
        matrix = cvxpy.reshape(parameters[-2] @ unknowns, (vectors, vectors), order="C")
        constraints += [matrix >> margin * np.eye(vectors), parameters[-1] @ unknowns >= margin]
        total += cvxpy.trace(matrix) + cvxpy.sum(parameters[-1] @ unknowns)
    return cvxpy.Problem(cvxpy.Maximize(margin), [*constraints, total <= 1]), unknowns, parameters


def _propose(conditions: Sequence[_Forms]) -> np.ndarray | None:
    """The solver's unknowns, which are not to be trusted."""
    shapes = [(*forms.matrices.shape[:2], forms.values.shape[1]) for forms in conditions]
    program, unknowns, parameters = _program(*shapes)
    columns = [part.reshape(len(part), -1).T for forms in conditions for part in forms]
    sizes = np.linalg.norm(np.vstack(columns), axis=0)
    if not np.isfinite(sizes).all():
        return None
    with _solving, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Solution may be inaccurate")
        for parameter, values in zip(parameters, columns, strict=True):
            parameter.value = values / sizes
        try:
            program.solve(solver="CLARABEL")
        except _cvxpy().SolverError:
            return None
        return None if unknowns.value is None else unknowns.value / sizes


@np.errstate(all="ignore")
def is_certified(steps: Sequence[Recurrence], mu: float, L: float, rate: float = 1.0) -> bool:
    """Whether a proof is found that a method which repeats these steps beats this rate."""
    steps = [Recurrence(L * step.gain, step.momentum, L * step.lag) for step in steps]
    # The inequalities divide by L − μ, and a rate for a wider class holds for this one too.
    conditions = _conditions(steps, min(mu / L, 1 - 1e-6), rate)
    unknowns: Any = _propose(conditions)
    if unknowns is None or not np.isfinite(unknowns).all():
        return False
    unknowns[_V_UNKNOWNS:] = np.maximum(unknowns[_V_UNKNOWNS:], 0)
    return all(forms.are_positive(unknowns) for forms in conditions)


@np.errstate(all="ignore")
def steps_of(closed_form: Recurrence | Coefficients) -> list[Recurrence]:
    """One period in terms of x − x⁻ and g⁻, which a schedule gives in terms of its buffer."""
    if isinstance(closed_form, Recurrence):
        return [Recurrence(*map(float, closed_form))]
    gain, momentum, lag = closed_form
    if len(gain) > _LONGEST_PERIOD:
        raise ValueError(
            f"a rate is certified for a period of at most {_LONGEST_PERIOD} steps, not {len(gain)}"
        )
    carried = gain * momentum - lag  # the share of the old buffer in a step
    kept = carried * np.roll(momentum, 1)
    kept = np.where(kept == 0, 0, kept / np.roll(carried, 1))
    if np.isinf(kept).any():
        raise ValueError("a step of this schedule ignores the momentum that the next one uses")
    return list(map(Recurrence, gain, kept, kept * np.roll(gain, 1) - carried))


def worst_case_rate(method: Any, mu: float, L: float) -> float:
    """A rate ρ that holds on every L-smooth, μ-strongly convex function; NaN if none is below 1.

    The distance to the minimiser is then at most a constant times ρᵏ. CVXPY searches for the proof,
    which is checked without it. Under a preconditioner, μ and L are those of the rescaled function.
    A schedule must repeat within 16 steps, and its rate is per step.

    Raises:
        ValueError: with the reason, if the method is not a linear recurrence in the gradient.
        ImportError: without CVXPY.

    >>> import jaxgd
    >>> print(f"{worst_case_rate(jaxgd.tuned(jaxgd.heavy_ball, 1, 10), 1, 10):.3f}")
    0.860
    """
    mu, L = checks.curvature_range(mu, L)
    closed_form = one_period(method) or recurrence_of(method)
    if checks.is_traced(closed_form, mu, L):
        raise TypeError("worst_case_rate calls a solver on the host, outside jit and vmap")
    steps = steps_of(closed_form)
    if not is_certified(steps, mu, L):
        return np.nan
    low, high = 0.0, 1.0
    while high - low > max(_RESOLUTION * (1 - high), 1e-12) and high > _LEAST_RATE:
        middle = (low + high) / 2
        low, high = (low, middle) if is_certified(steps, mu, L, middle) else (middle, high)
    return high if high < 1 else np.nan
