"""Runs on a loss that changes from step to step.

Steps see one sample each, but a run is judged on all the data, so that noise passes for neither
divergence nor convergence. All runs of a tile step by one clock, so those with the same seed
share their minibatch and their random numbers.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxgd import trees
from jaxgd.krylov import Correction
from jaxgd.methods.base import Method
from jaxgd.oracle import Evaluation
from jaxgd.problems.base import Problem
from jaxgd.problems.training import Training
from jaxgd.solver.job import Cursor, Job
from jaxgd.solver.lanes import Lanes
from jaxgd.solver.options import Options
from jaxgd.solver.pace import Pace
from jaxgd.solver.run import BLOCK, RUNNING, UNJUDGED, Mark, Run
from jaxgd.solver.strides import while_going
from jaxgd.solver.verdict import review
from jaxgd.status import Status
from jaxgd.trees import Params

_PASSES_BETWEEN_REVIEWS = 4  # a review costs one
_NEVER = 2**31 - 1


class Trained(NamedTuple):
    """What a training run has for the state of its `Cursor`."""

    method: Any
    model: Any
    clock: Array  # the number of the next step
    noise: Array  # the largest norm of a batch's gradient at the start
    latest: Array  # the norm of the last batch's gradient; NaN if its value was


class TrainingJob(Job):
    __slots__ = ()
    problem: Training

    def _on(self, problem: Problem) -> Job:
        return Job(problem, *self[1:])

    def _whole(self, cursor: Cursor) -> Job:
        return self._on(self.problem.with_state(self.model_state(cursor)))

    def model_state(self, cursor: Cursor) -> Any:
        return self.problem.state if cursor.state is None else cursor.state.model

    def usual_gradient(self, cursor: Cursor, first: Array) -> Array:
        return jnp.maximum(first, cursor.state.noise)

    def begin(self) -> Cursor:
        if self.problem.takes_key and self.options.tol is not None:
            raise ValueError(
                "under random keys a small gradient is luck, so tol and atol cannot show "
                "convergence; use steps, or until with a metric of yours"
            )
        clock = jnp.int32(0)
        cursor = self._on(self.problem.sample(clock)).begin()
        noise, model = self.problem.largest_gradient(cursor.x), self.problem.state
        state = Trained(cursor.state, trees.cast_like(model, model), clock, noise, 0 * noise)
        return cursor._replace(state=state, value=None, grad=None, failed=None)

    def _smooth_part(self, cursor: Cursor) -> Evaluation:
        return self._whole(cursor)._smooth_part(cursor)

    def correction(self, cursor: Cursor, radius: Array) -> Correction:
        if self.problem.takes_key:
            return Correction(optax.tree.zeros_like(cursor.x), jnp.asarray(False))
        return self._whole(cursor).correction(cursor, radius)

    def move(self, cursor: Cursor) -> tuple[Cursor, Params]:
        state = cursor.state
        sample = self.problem.with_state(state.model).sample(state.clock)
        (value, model), grad = jax.value_and_grad(sample.value_and_aux, has_aux=True)(cursor.x)
        here = Evaluation(value, optax.tree.conj(grad))
        ahead, change = self._on(sample).move_by(cursor._replace(state=state.method), here)
        if len({jax.tree.structure(tree) for tree in (model, state.model)}) > 1:
            raise TypeError("fn must return a state with the structure of the one it is given")
        latest = jnp.where(jnp.isnan(value), jnp.nan, self.length(grad))
        following = Trained(ahead.state, model, state.clock + 1, state.noise, latest)
        return ahead._replace(state=trees.cast_like(following, state)), change

    def metric(self, name: str, cursor: Cursor, steps: Array) -> Any:
        job, model = self._whole(cursor), self.model_state(cursor)
        if model is not None:
            own = {n: _given(fn, model) for n, fn in self.options.own_metrics.items()}
            job = job._replace(options=dataclasses.replace(self.options, own_metrics=own))
        return job.metric(name, cursor, steps)


def _given(metric: Callable[..., Any], model: Any) -> Callable[[Params], Any]:
    return lambda x: metric(x, model)


def make_job(problem: Problem, method: Method, options: Options, pace: Pace) -> Job:
    """The kind of `Job` that the problem needs."""
    return (TrainingJob if isinstance(problem, Training) else Job)(problem, method, options, pace)


def is_training(run: Run) -> bool:
    return isinstance(run.at.cursor.state, Trained)


def train_and_review(lanes: Lanes, run: Run, limit: Array) -> Run:
    """One round of `advance`. A pause is no reason for a review, which costs a whole pass."""
    run, alarmed = _train(lanes, run, limit)
    due = alarmed | (run.status == UNJUDGED) | (run.at.steps >= lanes.options.max_steps)
    due = (run.status < 0) & (due | (lanes.each(_next_review, run.at.steps - 1) == run.at.steps))
    return lax.cond(
        jnp.any(due), lambda: lanes.where(due, lanes.each(_review, run), run), lambda: run
    )


def _next_review(job: TrainingJob, steps: Array) -> Array:
    if job.options.fixed_length:
        return jnp.full_like(steps, _NEVER)
    period = max(BLOCK, _PASSES_BETWEEN_REVIEWS * job.problem.batches)
    return (steps // period + 1) * period


def _train(lanes: Lanes, run: Run, limit: Array) -> tuple[Run, Array]:
    """Step on to the next review. Also tells which runs halted before it, on a wild gradient."""
    end = jnp.minimum(limit, lanes.each(_next_review, run.at.steps))

    def step(carry: tuple[Array, Array, Mark, Array]) -> tuple[Array, Array, Mark, Array]:
        going, alarmed, at, clock = carry

        def move(job: Job, cursor: Cursor) -> Cursor:
            return job.move(cursor._replace(state=cursor.state._replace(clock=clock)))[0]

        # A run that a false alarm held back catches up before the others go on.
        now = going & (at.steps == clock)
        at = lanes.step_where(now, Mark(lanes.each(move, at.cursor), at.steps + 1), at)
        alarmed |= now & ~(at.cursor.state.latest < run.high)
        return going & ~alarmed & (at.steps < end), alarmed, at, clock + 1

    going = (run.status == RUNNING) & (run.at.steps < end)
    clock = jnp.min(jnp.where(going, run.at.steps, _NEVER))
    _, alarmed, at, _ = while_going(step, (going, going & False, run.at, clock), lanes.pace.stride)
    return run._replace(at=at), alarmed


def _review(job: Job, run: Run) -> Run:
    cursor = run.at.cursor
    value, grad = job._smooth_part(cursor)  # one pass over the data serves the whole review
    seen = Mark(cursor._replace(value=value, grad=grad), run.at.steps)
    reviewed = review(job, run._replace(at=seen))
    # The step that followed a wild gradient may have overflowed.
    explained = (reviewed.status == Status.NON_FINITE.value) & (cursor.state.latest >= run.high)
    explained &= run.status == RUNNING
    status = jnp.where(explained, jnp.int32(Status.DIVERGED), reviewed.status)
    return reviewed._replace(at=run.at, status=status)
