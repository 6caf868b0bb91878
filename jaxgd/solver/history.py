"""Records along a run. The loop is simply advanced from one record to the next."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd.solver.job import Job
from jaxgd.solver.lanes import Lanes
from jaxgd.solver.loop import advance
from jaxgd.solver.options import History
from jaxgd.solver.run import Run


def advance_recording(lanes: Lanes, run: Run, history: History) -> tuple[Run, dict[str, Any]]:
    """Take every run to its end. Records past a run's end are NaN."""
    options = lanes.options

    def read(job: Job, run: Run) -> dict[str, Any]:
        values = {name: job.metric(name, *run.at) for name in history.names}
        return jax.tree.map(
            lambda v: v if jnp.issubdtype(v.dtype, jnp.inexact) else v.astype(float), values
        )

    def blank(job: Job, run: Run) -> dict[str, Any]:
        return jax.tree.map(
            lambda v: jnp.full((options.records, *v.shape), jnp.nan, v.dtype), read(job, run)
        )

    def record(carry: tuple[Array, Run, Any]) -> tuple[Array, Run, Any]:
        index, run, records = carry
        due = index * history.every
        run = advance(lanes, run, jnp.minimum(due, options.max_steps))

        def write(job: Job, run: Run, records: Any) -> Any:
            # The last stretch may end between two records.
            slot, inside = jnp.minimum(index, options.records - 1), index < options.records

            def put(column: Array, value: Array) -> Array:
                value = jnp.where(inside & (run.at.steps == due), value, column[slot])
                return lax.dynamic_update_index_in_dim(column, value, slot, 0)

            return jax.tree.map(put, records, read(job, run))

        return index + 1, run, lanes.each(write, run, records)

    first = (jnp.int32(0), run, lanes.each(blank, run))
    _, run, records = lax.while_loop(lambda carry: jnp.any(carry[1].status < 0), record, first)
    return run, records
