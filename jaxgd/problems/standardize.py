"""Standardization as a change of variables."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxgd import trees
from jaxgd.problems.least_squares import LeastSquares
from jaxgd.problems.logistic import Logistic
from jaxgd.problems.matrices import Dense, Rescaled, Units
from jaxgd.problems.minibatch_regression import MinibatchRegression

P = TypeVar("P", LeastSquares, Logistic, MinibatchRegression)


def standardize(problem: P) -> P:
    """The same regression, optimised in variables that give every column unit size.

    The model, the penalty and the optimal loss do not change. Columns are centred only if there
    is an intercept to absorb the shift; without one that would be a different model. `x0` and
    the results are in the original units, while step sizes, gradients, eigenvalues and distances
    are in the new ones.

    >>> import jaxgd
    >>> problem = jaxgd.least_squares([[1000], [2000], [3000]], [3, 5, 7], intercept=True)
    >>> print(jaxgd.solve(jaxgd.standardize(problem), jaxgd.gd(1), steps=1).x.round(3))
    [0.002 1.   ]
    """
    if isinstance(problem, MinibatchRegression):
        is_done = problem.changes_units
        return problem if is_done else problem.in_units_of(standardize(problem.full_batch))
    if not isinstance(problem, LeastSquares | Logistic):
        raise TypeError(
            f"problem must come from least_squares or logistic, not {type(problem).__name__}"
        )
    if problem.units is not None:
        return problem
    changes: dict[str, Any] = {}
    matrix: Any = problem.matrix
    taken = jnp.zeros_like(problem.x0)
    if problem.intercept and problem.centred is not None:  # it has digits that `matrix` has lost
        centred = jax.tree.map(jnp.asarray, problem.centred.rounded(taken.dtype))
        matrix, taken = centred.matrix, taken.at[:-1].set(centred.means)
        if isinstance(problem, LeastSquares):
            level = matrix.times(jnp.zeros_like(taken).at[-1].set(centred.target_mean))
            changes = {
                "target": centred.target + level,
                "floor": centred.floor,
                "hides_a_column": False,
            }
    rows, ones = matrix.shape[0], jnp.ones_like(problem.x0)
    # Least squares has divided its rows by √N already.
    weights = jnp.full(rows, 1 / rows if isinstance(problem, Logistic) else 1, ones.dtype)

    def rescaled(units: Units) -> Any:
        lazy = Rescaled(matrix, units)
        return Dense(lazy.dense()) if isinstance(matrix, Dense) else lazy

    means = jnp.zeros_like(ones)
    if problem.intercept:
        shares = weights * matrix.times(means.at[-1].set(1))
        for _ in range(2):  # the rounding of one long sum would pass for a constant's spread
            means += rescaled(Units(ones, means)).transposed_times(shares).at[-1].set(0)
    scales = jnp.sqrt(rescaled(Units(ones, means)).column_squares(weights))
    constant = scales <= 64 * trees.epsilon(ones) * abs(means)
    units = Units(jnp.where(constant, jnp.maximum(abs(means + taken), 1), scales), means)
    ridge = None if problem.ridge is None else problem.ridge / units.scales**2
    standard = rescaled(units)
    if isinstance(standard, Dense):  # what centring leaves of a constant column is rounding
        standard = Dense(jnp.where(constant[None, :], 0, standard.values))
    changes |= {"matrix": standard, "ridge": ridge, "units": units._replace(means=means + taken)}
    return dataclasses.replace(problem, **changes)
