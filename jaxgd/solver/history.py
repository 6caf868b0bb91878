"""Records along a run. The loop is simply advanced from one record to the next."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from rich.filesize import decimal

from jaxgd.capacity import NEGLIGIBLE_BYTES, free_bytes, nbytes
from jaxgd.solver.job import Job
from jaxgd.solver.lanes import Lanes
from jaxgd.solver.loop import advance, has_work
from jaxgd.solver.options import History, Options
from jaxgd.solver.run import Run


def _history(options: Options) -> History:
    return options.history or History()


def _read(job: Job, run: Run) -> dict[str, Any]:
    values = {name: job.metric(name, *run.at) for name in _history(job.options).names}
    return jax.tree.map(
        lambda v: v if jnp.issubdtype(v.dtype, jnp.inexact) else v.astype(float), values
    )


def blank_records(job: Job, run: Run) -> dict[str, Any]:
    """All NaN, which records past a run's end stay."""
    count, record = job.options.records, _read(job, run)
    needed = count * nbytes(record)
    if needed > NEGLIGIBLE_BYTES and needed > (free := free_bytes(jax.local_devices()[0])):
        raise MemoryError(
            f"history: {count:,} records need {decimal(needed)}, and {decimal(free)} is free; "
            "lower max_steps, or record less often with jaxgd.History(..., every=n)"
        )
    return jax.tree.map(lambda v: jnp.full((count, *v.shape), jnp.nan, v.dtype), record)


def advance_recording(
    lanes: Lanes, run: Run, records: dict[str, Any], limit: Array
) -> tuple[Run, dict[str, Any]]:
    """`advance`, with a halt wherever a record is due."""
    every, count = _history(lanes.options).every, lanes.options.records

    def record(carry: tuple[Array, Run, Any]) -> tuple[Array, Run, Any]:
        index, run, records = carry
        due = index * every
        run = advance(lanes, run, jnp.minimum(due, limit))

        def write(job: Job, run: Run, records: Any) -> Any:
            # The last stretch may end between two records.
            slot, inside = jnp.minimum(index, count - 1), index < count

            def put(column: Array, value: Array) -> Array:
                value = jnp.where(inside & (run.at.steps == due), value, column[slot])
                return lax.dynamic_update_index_in_dim(column, value, slot, 0)

            return jax.tree.map(put, records, _read(job, run))

        return index + 1, run, lanes.each(write, run, records)

    first = (jnp.min(run.at.steps) // every, run, records)
    return lax.while_loop(lambda carry: has_work(carry[1], limit), record, first)[1:]
