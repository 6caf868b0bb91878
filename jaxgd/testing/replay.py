"""What a correct run must have measured where no formula gives its path.

The rate near a minimiser comes from the Hessian there. Whether a run's last steps can show that
rate depends on its whole past, so the past is replayed from the method's closed form, beside
twins that are shaken by rounding. Where the twins part ways, as in chaos, nothing is claimed.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr
from jax import Array, lax

from jaxgd import checks, tracing, trees
from jaxgd.methods.base import Method, Recurrence, Step
from jaxgd.methods.modifiers import preconditioned
from jaxgd.methods.optax_bridge import as_method, is_method
from jaxgd.oracle import Oracle
from jaxgd.preconditioners import Preconditioner
from jaxgd.problems.base import MAX_EIGENBASIS_DIM, Problem
from jaxgd.problems.quadratic import modes_of
from jaxgd.problems.training import Training
from jaxgd.status import Status
from jaxgd.testing.comparisons import SETTLED
from jaxgd.testing.expectation import (
    NO_THEORY,
    SCHEDULE_EPSILON,
    Bounded,
    Expectation,
    nudged_factors,
    per_step,
)
from jaxgd.testing.records import Record, grid_names, per_cell, steps_to_know
from jaxgd.theory.linearization import Linearized, NoRate
from jaxgd.theory.measurement import WINDOW, early_sum
from jaxgd.theory.periods import Coefficients, first_steps, period_factors
from jaxgd.theory.roots import namespace, roots
from jaxgd.theory.spectra import eigenpairs
from jaxgd.theory.stepping import Position, first_position, next_position
from jaxgd.trees import Params, matmul

_SHAKES = np.array([0, 4, -4, 4, -4])  # epsilons, for the replay and for each twin
_SAFETY = 8


class _ClosedForm(Method):
    """A `Recurrence`, followed to the letter."""

    law: Recurrence

    def init(self, x: Params, oracle: Oracle) -> Any:
        return optax.tree.zeros_like(x), optax.tree.zeros_like(x), jnp.int32(0)

    def step(self, x: Params, state: Any, oracle: Oracle) -> Step:
        (gain, momentum, lag, chebyshev), (change, last_grad, k) = self.law, state
        # Chebyshev's weight ω, over its limit 1 + q².
        power = momentum ** k.astype(momentum.dtype)
        weight = jnp.where(k == 0, 1 / (1 + momentum), (1 + power) / (1 + power * momentum))
        gain = jnp.where(chebyshev == 1, weight * gain, gain)
        momentum = jnp.where(chebyshev == 1, weight * (1 + momentum) - 1, momentum)
        change = trees.add_scaled(trees.scale(momentum, change), -gain, oracle.grad)
        change = trees.add_scaled(change, lag, last_grad)
        return Step(change, (change, oracle.grad, k + 1))


class _ScheduledForm(Method):
    """A `Recurrence` for each step, followed to the letter."""

    law: Coefficients

    def init(self, x: Params, oracle: Oracle) -> Any:
        return optax.tree.zeros_like(x), jnp.int32(0)

    def step(self, x: Params, state: Any, oracle: Oracle) -> Step:
        old, k = state
        gain, momentum, lag = (column[k % len(column)] for column in self.law)
        buffer = trees.add_scaled(oracle.grad, momentum, old)
        return Step(trees.add_scaled(trees.scale(lag, old), -gain, buffer), (buffer, k + 1))


class _Replay(NamedTuple):
    """A row for the replay and one for each twin, except in `apart`."""

    at: Position
    end: Params
    window_start: Params
    early: Array
    late: Array
    apart: Array  # the farthest that a twin has been from the replay, relative to x


def _replay_with_twins(
    problem: Problem, methods: Callable[[Array], Method], steps: Array, first: Array, period: int
) -> _Replay:
    x0, eps = problem.start, trees.epsilon(problem.start)
    shakes = jnp.asarray(eps * _SHAKES, trees.real_dtype(x0))
    start = jax.vmap(lambda shake: first_position(methods(shake), problem, x0))(shakes)
    # Near x = 0 the gradient still rounds as the data does, which the first step stands for.
    unshaken = methods(shakes[0])
    floor = abs(next_position(unshaken, problem, first_position(unshaken, problem, x0))[1])
    unravel = trees.ravel_real(x0)[1]

    def shaken(shake: Array, key: Array, at: Position) -> tuple[Position, Array, Array]:
        ahead, change = next_position(methods(shake), problem, at)
        x = trees.flat(ahead.x)
        x += shake * (abs(x) + floor) * jax.random.uniform(key, x.shape, x.dtype, -1, 1)
        return trees.cast_like(ahead._replace(x=unravel(x)), at), change, x

    def advance(k: Array, replay: _Replay) -> _Replay:
        keys = jax.random.split(jax.random.key(k), len(shakes))
        at, change, x = jax.vmap(shaken)(shakes, keys, replay.at)
        places = jnp.arange(WINDOW, dtype=k.dtype)[None, :, None]
        apart = trees.max_abs(x - x[:1]) / (trees.max_abs(x) + floor.max())
        return _Replay(
            at,
            trees.where(k < steps, at.x, replay.end),
            trees.where(k < first, at.x, replay.window_start),
            jnp.where(places == k, change[:, None, :], replay.early),
            replay.late + jnp.where(places == (k - first) // period, change[:, None, :], 0),
            jnp.where(k < steps, jnp.maximum(replay.apart, apart), replay.apart),
        )

    window = jnp.zeros((len(shakes), WINDOW, floor.size), floor.dtype)
    blank = _Replay(trees.cast_like(start, start), start.x, start.x, window, window, shakes[0])
    return lax.fori_loop(0, jnp.maximum(steps, first + WINDOW * period), advance, blank)


def _flat_gradient(problem: Problem, x: Params) -> Array:
    return trees.flat(problem.evaluate(x).grad)


def _among_twins(vectors: Array, rounding: Array, size: float = 1) -> Bounded:
    """The norm of the replay's vector, over √`size`, and how far its twins' are from it."""
    apart = jax.vmap(trees.norm)(vectors - vectors[:1]).max() / size**0.5
    norm = trees.norm(vectors[0]) / size**0.5
    return Bounded(norm, _SAFETY * (apart + trees.epsilon(vectors) * norm + rounding))


def _rate_error(window: Array, rate: Array) -> tuple[Array, Array]:
    """How far from `rate` the steps shrink: in length or, for a wave, in the area between two."""
    window /= trees.max_abs(window)
    squares = jnp.sum(window * window, axis=1)
    areas = squares[1:-1] - jnp.sum(window[:-2] * window[2:], axis=1)
    plain, wave = (abs(jnp.sqrt(abs(a[1:] / a[:-1])) - rate).max() for a in (squares, areas))
    return jnp.fmin(plain, wave), wave < plain


def _local_rate(
    problem: Problem, x: Params, M: Preconditioner | None, factors: Callable[[Array], Any]
) -> tuple[Array, Array]:
    """The rate at the minimiser near x, and its uncertainty; NaN if x is near none."""
    flat, unravel = trees.ravel_real(x)
    eigenvalues, shapes, _ = eigenpairs(problem, x, M)
    grad, first = (matmul(_flat_gradient(problem, at), shapes) for at in (x, problem.start))
    grad = modes_of(
        eigenvalues, grad, jnp.linalg.solve(shapes, flat), trees.norm(first), 1
    ).gradient
    # A Newton step leads to the minimiser; how far it moves the rate bounds what is left.
    minimiser = unravel(flat - matmul(shapes, jnp.where(grad == 0, 0, grad / eigenvalues)))
    both = jnp.stack([eigenvalues, eigenpairs(problem, minimiser, M)[0]])
    present = (grad != 0)[None, :]
    (here, there), (_, nudged) = (jnp.where(present, f, 0).max(axis=1) for f in factors(both))
    drift = abs(here - there)
    near = present.any() & (drift <= SETTLED * abs(1 - there))
    return jnp.where(near, there, jnp.nan), drift + nudged - there


def _least_distance(problem: Problem, x: Params) -> Array:
    """A lower bound on the Newton step, ‖g‖²/‖Hg‖, relative to x and the start."""
    grad = problem.evaluate(x).grad
    curvature = trees.norm(problem.hvp(x, trees.scale(1 / trees.norm(grad), grad)))
    return trees.norm(grad) / curvature / (trees.norm(x) + trees.norm(problem.start))


class _Ending(NamedTuple):
    steps: Array
    rate_step: Array
    status: Array


def _expect(
    problem: Problem,
    methods: Callable[[Array], Method],
    factors: Callable[[Array], Any] | None,
    ending: _Ending,
    period: int = 1,
) -> Expectation:
    """`factors` is None for a method that has no rate."""
    steps, rate_step, status = ending
    replay = _replay_with_twins(problem, methods, steps, rate_step, period)
    eps = trees.epsilon(problem.start)
    x, last = jax.tree.map(lambda leaf: leaf[0], (replay.window_start, replay.end))
    start, noise = trees.norm(problem.evaluate(problem.start).grad), eps * trees.norm(x)
    early = _among_twins(jax.vmap(early_sum)(replay.early), eps * trees.norm(problem.start))
    late = _among_twins(replay.late, noise, WINDOW)
    end = _among_twins(jax.vmap(partial(_flat_gradient, problem))(replay.end), eps * start)
    together = (steps > 0) & (replay.apart < 1e-2 * eps**0.25)
    late, end = (
        Bounded(value, jnp.where(together, slack, jnp.inf)) for value, slack in (late, end)
    )
    found = NO_THEORY._replace(
        initial_grad_norm=Bounded(start, jnp.inf),
        early_step_norm=early,
        late_step_norm=late,
        grad_norm=end,
        is_telling=100 * end.slack < end.value,
    )
    if factors is None or trees.size(x) > MAX_EIGENBASIS_DIM:
        return found
    rate, rounding = _local_rate(problem, x, methods(jnp.zeros(())).preconditioner(), factors)
    errors, is_wave = jax.vmap(_rate_error, (0, None))(replay.late, rate**period)
    error = jnp.where(together, _SAFETY / 2 * (errors.max() + noise / late.value), jnp.inf)
    error = error if period == 1 else per_step(error, rate, period)
    # A Hessian speaks only for a run that is on its way in. One that cycles may have the same.
    arrived = (status == Status.CONVERGED.value) | (end.value <= end.slack)
    arrived = together & (arrived | (error < SETTLED * abs(1 - rate)))
    predicted = Bounded(jnp.where(arrived, rate, jnp.nan), jnp.nan_to_num(rounding))
    distance = jnp.where(found.is_telling, _least_distance(problem, last), 0)
    return found._replace(
        distance=distance,
        rate=predicted,
        rate_error=error,
        is_wave=is_wave[0],
        period=float(period),
    )


@tracing.jit
def _replay_recurrence(
    problem: Problem, M: Preconditioner | None, law: Recurrence, ending: _Ending
) -> Expectation:
    """The `Expectation` for a run of a method with this closed form and preconditioner."""

    def method(shake: Array) -> Method:
        gain, momentum, lag = (c * (1 + shake) for c in law[:3])
        plain = _ClosedForm(Recurrence(gain, momentum, lag, law.chebyshev))
        return plain if M is None else preconditioned(plain, M)

    def factors(eigenvalues: Array) -> tuple[Array, Array]:
        each = roots(law, eigenvalues)
        return each.larger, nudged_factors(
            each, law.gain * eigenvalues, trees.epsilon(problem.start)
        )

    return _expect(problem, method, factors, ending)


@tracing.jit
def _replay_schedule(
    problem: Problem, M: Preconditioner | None, law: Coefficients, repeats: bool, ending: _Ending
) -> Expectation:
    """The `Expectation` for a run of a method with this schedule and preconditioner."""

    def method(shake: Array) -> Method:
        shake *= 1 if repeats else max(1, SCHEDULE_EPSILON / trees.epsilon(problem.start))
        plain = _ScheduledForm(Coefficients(*(column * (1 + shake) for column in law)))
        return plain if M is None else preconditioned(plain, M)

    def factors(eigenvalues: Array) -> tuple[Array, Array]:
        found, nudge = period_factors(law, eigenvalues), 16 * trees.epsilon(problem.start)
        moved = (period_factors(law, eigenvalues * (1 + side * nudge)) for side in (-1, 1))
        return found, found + nudge + jnp.maximum(*(abs(other - found) for other in moved))

    if not repeats:
        return _expect(problem, method, None, ending)
    return _expect(problem, method, factors, ending, len(law.gain))


@tracing.jit
def _replay_method(problem: Problem, method: Method, ending: _Ending) -> Expectation:
    """The `Expectation` for a linear method that has no `Recurrence`, from its own step."""
    linear = Linearized(method, problem.start)

    def factors(eigenvalues: Array) -> tuple[Array, Array]:
        found = linear.factors(eigenvalues)
        return found, found + trees.epsilon(problem.start) ** 0.5  # what a double root may lose

    return _expect(problem, lambda _: method, factors, ending)


@tracing.jit
def _early_step_norm(problem: Problem, method: Method) -> Array:
    """What a run records only on a quadratic, from the method's own step."""

    def step(at: Position, _: None) -> tuple[Position, Array]:
        ahead, change = next_position(method, problem, at)
        return trees.cast_like(ahead, at), change

    first = first_position(method, problem, problem.start)
    return trees.norm(early_sum(lax.scan(step, trees.cast_like(first, first), length=WINDOW)[1]))


def _built(name: str, source: Any, cells: xr.DataArray, chosen: Any) -> Iterator[tuple[Any, Any]]:
    """Each problem or method that `source` is or builds, with those `chosen` that ran with it."""
    if isinstance(source, Problem) or is_method(source):
        yield source, chosen
        return
    if not callable(source):
        raise TypeError(f"{name} must be what was given to jaxgd.sweep, not {source!r}")
    labels = {key: per_cell(cells[key], cells) for key in grid_names(name, source, cells)}
    groups: dict[tuple[Any, ...], list[int]] = {}
    for cell in chosen:
        groups.setdefault(tuple(v[cell].item() for v in labels.values()), []).append(cell)
    for values, group in groups.items():
        yield source(**dict(zip(labels, values, strict=True))), group


def _law(problem: Problem, method: Method, steps: Any) -> tuple[Recurrence | Coefficients, bool]:
    """The closed form for runs of so many steps, and whether the method declares it."""
    if method.repeats_after != 1 and (count := steps_to_know(method, steps)) is not None:
        count = count if method.repeats_after else 1 << count.bit_length()
        if (coefficients := first_steps(method, count)) is not None:
            return coefficients, True
    declared = method.recurrence()
    return declared or Linearized(method, problem.start).recurrence, declared is not None


def _replay(problem: Problem, method: Method, law: Any, ending: _Ending) -> Expectation:
    if isinstance(law, Coefficients):
        law = Coefficients(*(jnp.asarray(c, trees.real_dtype(problem.start)) for c in law))
        repeats = method.repeats_after is not None
        return _replay_schedule(problem, method.preconditioner(), law, repeats, ending)
    if checks.is_traced(law):
        law = [jnp.asarray(c, trees.real_dtype(problem.start)) for c in law]
    elif np.isnan(law := list(map(float, law))).any():
        return _replay_method(problem, method, ending)
    return _replay_recurrence(problem, method.preconditioner(), Recurrence(*law), ending)


def _lacking(record: Record) -> np.ndarray:
    """The runs that have no closed form."""
    runs, quadratics, schedules = record.runs, record.quadratics, record.schedules
    if checks.is_traced(runs, quadratics, record.recurrence, schedules):
        is_known = quadratics is not None and (record.recurrence or schedules) is not None
        return np.arange(0 if is_known else record.cells.size)
    lacks = np.isfinite(runs.steps + runs.rate_step)
    if quadratics is not None:
        epsilon = quadratics.modes.epsilon[quadratics.rows]
        if record.recurrence is not None:
            lacks &= np.isnan(record.recurrence.gain + epsilon)
        if schedules is not None:
            lacks &= np.isnan(schedules.periods[schedules.rows] + epsilon)
    return np.flatnonzero(lacks)


def _of_run(law: Any, axes: int, run: int) -> Any:
    """One run's closed form out of a batch, whose own `axes` come first."""
    return jax.tree.map(lambda column: column.reshape(*column.shape[:axes], -1)[..., run], law)


def _put(column: Any, size: int, values: dict[int, Any]) -> Any:
    """A column with an entry for each run, some of them replaced."""
    xp, places = namespace(column, values), np.array(list(values), int)
    whole = xp.array(xp.broadcast_to(column, size))
    if xp is jnp:
        return whole.at[places].set(
            jnp.array([jnp.asarray(v, whole.dtype) for v in values.values()])
        )
    whole[places] = list(values.values())
    return whole


def with_replays(record: Record) -> tuple[Record, Expectation]:
    """What to expect of the runs that have no closed form. The record says why if some are left."""
    runs, cells, refusal = record.runs, record.cells, record.refusal
    if record.problem is None or record.method is None:
        return record, NO_THEORY
    found: dict[int, Expectation] = {}
    early: dict[int, Any] = {}
    derived: dict[int, bool] = {}
    columns = runs.steps, runs.rate_step, runs.status
    xp = namespace(columns)
    endings = [
        xp.broadcast_to(xp.nan_to_num(c, nan=-1), cells.size).astype(np.int32) for c in columns
    ]
    for problem, group in _built("problem", record.problem, cells, _lacking(record)):
        if isinstance(problem, Training):
            refusal = "a loss that changes from step to step has no rate"
            continue
        problem = problem.traced()
        for source, chosen in _built("method", record.method, cells, group):
            method = as_method(source)
            if not len(chosen):
                continue
            try:
                law, is_declared = _law(problem, method, endings[0][np.asarray(chosen)])
            except NoRate as error:
                refusal = str(error)
                continue
            axes = int(isinstance(law, Coefficients))  # any more are a batch, with a method a run
            is_one = max(map(np.ndim, law)) == axes
            if is_declared and is_one and not problem.is_quadratic:
                early |= dict.fromkeys(chosen, _early_step_norm(problem, method))
            for run in chosen:
                own = law if is_one else _of_run(law if axes else record.recurrence, axes, run)
                found[run] = _replay(problem, method, own, _Ending(*(c[run] for c in endings)))
                derived[run] = not is_declared
    if not found:
        return record._replace(refusal=refusal), NO_THEORY

    def gathered(blank: Any, *values: Any) -> Any:
        return _put(blank, cells.size, dict(zip(found, values, strict=True)))

    record = record._replace(
        runs=runs._replace(early_step_norm=_put(runs.early_step_norm, cells.size, early)),
        derived=_put(record.derived, cells.size, derived),
        refusal=refusal,
    )
    return record, jax.tree.map(gathered, NO_THEORY, *found.values())
