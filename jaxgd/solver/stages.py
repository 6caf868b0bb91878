"""The stages of a run: start, advance and finish."""

from typing import Any

import jax.numpy as jnp

from jaxgd.solver.history import advance_recording
from jaxgd.solver.job import Job
from jaxgd.solver.lanes import Lanes
from jaxgd.solver.loop import advance
from jaxgd.solver.rate import Measurement, measure
from jaxgd.solver.run import Run, start
from jaxgd.solver.solution import Solution


def run_to_end(lanes: Lanes) -> Solution:
    """Start, advance and finish every run."""
    options = lanes.options
    records: dict[str, Any] = {}
    run = lanes.each(start)
    if options.history is None:
        run = advance(lanes, run, options.max_steps)
    else:
        run, records = advance_recording(lanes, run, options.history)
    return lanes.each(_finish, run, measure(lanes, run), records)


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
