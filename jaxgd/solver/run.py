"""The state of a run between steps. It has a fixed size, so it can be saved and resumed."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd import trees
from jaxgd.solver.job import Cursor, Job
from jaxgd.trees import Params

BLOCK = 33
"""Steps between two checks for a stall. Odd, so that a cycle of two does not look like one."""

RUNNING, UNJUDGED = -1, -2
"""The statuses of a run that has not ended."""


class Mark(NamedTuple):
    """A point along a run."""

    cursor: Cursor
    steps: Array


class Reading(NamedTuple):
    value: Array
    grad_norm: Array


class Run(NamedTuple):
    at: Mark
    status: Array
    first: Reading
    latest: Reading
    # While ‖g‖ stays strictly between these two, nothing can have happened.
    low: Array
    high: Array
    # x has been within rounding of `anchor` for the last `still` steps.
    anchor: Params
    still: Array
    # The start of the last stretch whose steps were large enough to measure a rate from.
    clear: Mark
    # Whether the problem has proved to have no minimiser; None if that is not in question.
    hopeless: Array | None


def start(job: Job) -> Run:
    cursor = job.begin()
    at = Mark(cursor, jnp.int32(0))
    zero = jnp.zeros((), trees.real_dtype(cursor.x))
    unread = Reading(jnp.zeros_like(job.look(cursor).value), zero)
    doubtful = job.problem.may_lack_minimiser and not job.options.fixed_length
    return Run(
        at=at,
        status=jnp.int32(UNJUDGED),
        first=unread,
        latest=unread,
        low=zero + jnp.inf,
        high=zero,
        anchor=cursor.x,
        still=jnp.int32(0),
        clear=at,
        hopeless=jnp.asarray(False) if doubtful else None,
    )
