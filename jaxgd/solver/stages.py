"""The stages of a run: begin, proceed and conclude."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd.solver.history import advance_recording, blank_records
from jaxgd.solver.job import Job
from jaxgd.solver.lanes import Lanes
from jaxgd.solver.loop import advance
from jaxgd.solver.rate import Measurement, measure
from jaxgd.solver.run import Run, start
from jaxgd.solver.solution import Solution


class Progress(NamedTuple):
    """All there is to a run in flight. It has a fixed size, so runs can change tiles."""

    run: Run
    records: dict[str, Any]


def begin(lanes: Lanes) -> Progress:
    run = lanes.each(start)
    return Progress(run, {} if lanes.options.history is None else lanes.each(blank_records, run))


def proceed(lanes: Lanes, progress: Progress, limit: Array) -> Progress:
    """Take every run on to step `limit`, or to its end if that comes first."""
    if lanes.options.history is None:
        return progress._replace(run=advance(lanes, progress.run, limit))
    return Progress(*advance_recording(lanes, *progress, limit))


def conclude(lanes: Lanes, progress: Progress) -> Solution:
    run, records = progress
    return lanes.each(_finish, run, measure(lanes, run), records)


def run_to_end(lanes: Lanes) -> Solution:
    return conclude(lanes, proceed(lanes, begin(lanes), lanes.options.max_steps))


def _finish(job: Job, run: Run, measured: Measurement, records: dict[str, Any]) -> Solution:
    options = job.options
    if options.history is not None:
        records = {"step": jnp.arange(options.records) * options.history.every, **records}
    return Solution(
        x=job.metric("x", *run.at),
        value=run.latest.value,
        grad_norm=run.latest.grad_norm,
        steps=run.at.steps,
        status=run.status,
        rate=measured.rate,
        rate_step=measured.step,
        initial_grad_norm=run.first.grad_norm,
        function_evaluations=job.metric("function_evaluations", *run.at),
        gradient_evaluations=job.metric("gradient_evaluations", *run.at),
        separable=jnp.asarray(False) if run.hopeless is None else run.hopeless,
        metrics={name: job.metric(name, *run.at) for name in options.reported},
        history=records,
    )
