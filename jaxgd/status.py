"""How a run can end."""

import enum


class Status(enum.IntEnum):
    """Why a run stopped."""

    CONVERGED = 0
    """The convergence test was met, with the value no higher than at the start."""
    COMPLETED = 1
    """A run of fixed length reached its end."""
    MAX_STEPS = 2
    """The budget ran out."""
    STALLED = 3
    """The steps shrank to the rounding error of x, or the method reported a failure."""
    DIVERGED = 4
    """The run left its start for good as the gradient grew, or the value fell without bound."""
    NON_FINITE = 5
    """A NaN or an infinity appeared that divergence does not explain."""
    PRUNED = 6
    """A sweep with `prune=` stopped the run, since others were doing better."""
    FAILED = 7
    """In `compare` only: the method could not be run on the problem, and `message` says why."""


OUT_OF_STEPS = Status.COMPLETED, Status.MAX_STEPS
"""How runs end that could go on under a larger budget."""


class Cause(enum.IntEnum):
    """What a run that has not converged found to stand in its way."""

    UNKNOWN = 0
    NO_STEP = 1
    """The method found no acceptable step."""
    SEPARABLE = 2
    """The data is separable, so there is no minimiser."""
    FLAT = 3
    """The function has gone flat in some unknown."""
    SADDLE = 4
    """The function curves downwards in some direction."""
    ROUNDING = 5
    """The gradient is all rounding error, and still leaves x in doubt."""
