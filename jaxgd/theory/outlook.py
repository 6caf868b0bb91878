"""What theory expects of many runs at once, worked out on the host before they start."""

from typing import NamedTuple

import numpy as np

from jaxgd.methods.base import Recurrence
from jaxgd.problems.base import Modes
from jaxgd.theory.rates import roots


class Outlook(NamedTuple):
    rate: np.ndarray  # asymptotic, over the modes present; NaN if there is none
    length: np.ndarray  # a rough number of steps, good for sorting


@np.errstate(all="ignore")
def outlook(modes: Modes, problem_rows: np.ndarray, recurrence: Recurrence, tol: float) -> Outlook:
    """`modes` has a row per problem, and `recurrence` an entry per run.

    The recurrences with a factor below any bound form a triangle in (s, p), and (s, p) is
    affine in λ. So the slowest mode is always one of the two extremes.
    """
    present = modes.gradient != 0
    least = np.where(present, modes.eigenvalues, np.inf).argmin(axis=1)
    greatest = np.where(present, modes.eigenvalues, -np.inf).argmax(axis=1)
    ends = np.arange(len(present)), np.stack([least, greatest])
    eigenvalues = np.where(present[ends], modes.eigenvalues[ends], np.nan).astype(float)
    share = np.log(np.abs(modes.gradient[ends]) / np.abs(modes.gradient).max(axis=1))

    factors = roots(recurrence, eigenvalues[:, problem_rows]).larger
    rate, share, decay = factors.max(axis=0), share[:, problem_rows], np.log(factors)
    shrinking = ((np.log(tol) - share) / decay).max(axis=0)
    growing = np.where(decay > 0, (np.log(1e6) - share) / decay, np.inf).min(axis=0)
    return Outlook(rate, np.nan_to_num(np.where(rate < 1, shrinking, growing)))
