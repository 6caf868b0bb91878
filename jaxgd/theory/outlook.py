"""What theory expects of many runs at once, worked out on the host before they start."""

from typing import NamedTuple

import numpy as np

from jaxgd.methods.base import Recurrence
from jaxgd.problems.base import Modes
from jaxgd.theory.rates import roots


class Outlook(NamedTuple):
    rate: np.ndarray  # asymptotic, over the modes present; NaN if there is none
    length: np.ndarray  # a rough number of steps, good for sorting


class Extremes(NamedTuple):
    """The least and the greatest mode present, as two rows with an entry per problem.

    The recurrences with a factor below any bound form a triangle in (s, p), and (s, p) is
    affine in λ. So the slowest mode is always one of these two.
    """

    eigenvalues: np.ndarray
    log_share: np.ndarray  # of the starting gradient


@np.errstate(all="ignore")
def extremes(modes: Modes) -> Extremes:
    """`modes` has a row per problem."""
    present = modes.gradient != 0
    least = np.where(present, modes.eigenvalues, np.inf).argmin(axis=1)
    greatest = np.where(present, modes.eigenvalues, -np.inf).argmax(axis=1)
    ends = np.arange(len(present)), np.stack([least, greatest])
    share = np.abs(modes.gradient[ends]) / np.abs(modes.gradient).max(axis=1)
    eigenvalues = np.where(present[ends], modes.eigenvalues[ends], np.nan)
    return Extremes(eigenvalues.astype(float), np.log(share).astype(np.float32))


@np.errstate(all="ignore")
def outlook(
    ends: Extremes, problem_rows: np.ndarray, recurrence: Recurrence, tol: float
) -> Outlook:
    """`problem_rows` and `recurrence` have an entry per run."""
    eigenvalues, share = (rows.take(problem_rows, axis=1) for rows in ends)
    factors = roots(recurrence, eigenvalues).larger
    rate, decay = np.maximum(*factors), np.log(factors.astype(np.float32))
    shrinking = np.maximum(*((np.log(np.float32(tol)) - share) / np.minimum(decay, -1e-9)))
    growing = np.minimum(*((np.log(np.float32(1e6)) - share) / np.maximum(decay, 1e-9)))
    return Outlook(rate, np.fmax(np.where(rate < 1, shrinking, growing), 0))
