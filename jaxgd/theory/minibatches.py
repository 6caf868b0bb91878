"""What SGD does on least squares, in the mean square."""

import functools
from typing import Any, TypeGuard, cast

import numpy as np

from jaxgd import checks
from jaxgd.methods.base import Recurrence
from jaxgd.methods.optax_bridge import as_method
from jaxgd.problems.base import Problem, require_problem
from jaxgd.problems.batches import Batches
from jaxgd.problems.batches import Rows as DrawnRows
from jaxgd.problems.least_squares import LeastSquares
from jaxgd.problems.minibatch_regression import MinibatchRegression
from jaxgd.problems.training import Training
from jaxgd.theory import moments
from jaxgd.theory.linearization import recurrence_of
from jaxgd.theory.moments import Rows, Settings

MOST_UNKNOWNS, MOST_ENTRIES = 1000, 2**26


def is_noisy(problem: Problem) -> TypeGuard[Training]:
    """Whether each step sees a loss that is drawn at random."""
    return isinstance(problem, Training) and (
        problem.takes_key or type(problem.batches) is not Batches
    )


def obstacle(problem: Problem) -> str | None:
    """Why there is no theory of SGD on this problem, if there is none."""
    if not (
        isinstance(problem, MinibatchRegression) and isinstance(problem.full_batch, LeastSquares)
    ):
        return "the problem must be jaxgd.least_squares(..., batch_size=...)"
    if not cast(DrawnRows, problem.batches).replace:
        return "the rows of a batch must be drawn with replacement"
    rows, unknowns = len(problem.targets), problem.x0.size
    if unknowns > MOST_UNKNOWNS or rows * unknowns > MOST_ENTRIES:
        return (
            f"the data may have up to {MOST_UNKNOWNS:,} unknowns and {MOST_ENTRIES:,} entries, "
            f"but it is {rows:,} × {unknowns:,}"
        )
    return None


def data_of(problem: Any) -> tuple[Any, ...]:
    """What `Rows` is made from."""
    return problem.features, problem.targets, problem.ridge, problem.start


class MeanSquare:
    """See `mean_square`. Each figure is worked out when it is first read."""

    def __init__(
        self, rows: Rows, recurrence: Recurrence, step_size: float, batch_size: int
    ) -> None:
        self._rows, self._step_size = rows, step_size
        self._settings = Settings(*np.array([*recurrence[:3], batch_size], float)[:, None, None])

    @functools.cached_property
    def rate(self) -> float:
        """By how much the root-mean-square error shrinks per step, until it nears its floor."""
        return float(moments.rates(self._rows, self._settings)[0])

    @functools.cached_property
    def noise_floor(self) -> float:
        """The limit of E f − f*. It is infinite unless `rate` is under 1."""
        return float(moments.floors(self._rows, self._settings, np.array([self.rate]))[0])

    @functools.cached_property
    def max_stable_step(self) -> float:
        """The step size at which `rate` reaches 1, with the method's other settings kept."""
        return self._step_size * float(moments.stable_scales(self._rows, self._settings)[0])

    @functools.cached_property
    def critical_batch_size(self) -> float:
        """The batch size at which `max_stable_step` is half that of the full batch.

        Below it the step can grow about in proportion to the batch. Beyond it no batch, however
        large, can double the step.
        """
        return moments.critical_batch_size(self._rows, self._settings)

    def __repr__(self) -> str:
        names = "rate", "noise_floor", "max_stable_step"
        return f"MeanSquare({', '.join(f'{name}={getattr(self, name):.6g}' for name in names)})"


def mean_square(method: Any, problem: Problem) -> MeanSquare:
    """The exact `rate`, `noise_floor` and `max_stable_step` of SGD on least squares.

    They are those of the mean square over the draws of the batches. Near the edge rare runs carry
    that mean, so typical runs converge a little past it.

    Args:
        method: one with a constant `Recurrence`, such as `gd`, `heavy_ball` or `optax.sgd`.
        problem: from `least_squares` with a `batch_size`, of up to 1,000 unknowns.

    >>> import jaxgd
    >>> problem = jaxgd.least_squares([[1, -1], [1, 0], [1, 1]], [0, 1, 3], batch_size=2)
    >>> found = jaxgd.theory.mean_square(jaxgd.gd(0.5), problem)
    >>> print(f"{found.rate:.4f} {found.noise_floor:.4f} {found.max_stable_step:.4f}")
    0.7071 0.0069 1.5000
    """
    problem, method = require_problem(problem), as_method(method)
    if checks.is_traced(problem, method):
        raise TypeError("mean_square works outside jit and vmap; a sweep predicts many settings")
    if reason := obstacle(problem):
        raise ValueError(f"no mean square can be predicted: {reason}")
    recurrence = recurrence_of(method)
    checks.finite("the method's coefficients", recurrence)
    if recurrence.chebyshev or method.preconditioner() is not None:
        raise ValueError(
            "no mean square can be predicted for Chebyshev's changing steps or under a "
            "preconditioner; jaxgd.standardize rescales the data"
        )
    step_size = getattr(method, "step_size", recurrence.gain - recurrence.lag)
    if step_size <= 0:
        raise ValueError(f"the step size must be above 0, not {step_size:g}")
    rows = Rows(*map(np.asarray, data_of(problem)))
    return MeanSquare(rows, recurrence, float(step_size), cast(Any, problem).batch_size)
