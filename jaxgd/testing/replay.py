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

from jaxgd import tracing, trees
from jaxgd.methods.base import Method, Recurrence, Step
from jaxgd.methods.modifiers import preconditioned
from jaxgd.methods.optax_bridge import as_method, is_method
from jaxgd.oracle import Oracle
from jaxgd.preconditioners import Preconditioner
from jaxgd.problems.base import MAX_EIGENBASIS_DIM, Problem
from jaxgd.problems.quadratic import modes_of
from jaxgd.problems.training import Training
from jaxgd.sweeps.dataset import RECURRENCE_VARIABLES
from jaxgd.testing.expectation import SETTLED, Expectation, nudged_factors, settled_slack
from jaxgd.testing.records import Record, grid_names, per_cell
from jaxgd.theory.linearization import Linearized, NoRate
from jaxgd.theory.measurement import WINDOW, Fit, fit_rate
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


class _Replay(NamedTuple):
    """A row for the replay and one for each twin, except in `apart`."""

    at: Position
    end: Params
    window_start: Params
    window: Array
    apart: Array  # the farthest that a twin has been from the replay, relative to x


def _replay_with_twins(
    problem: Problem, methods: Callable[[Array], Method], steps: Array, first: Array
) -> _Replay:
    x0, eps = problem.start, trees.epsilon(problem.start)
    shakes = jnp.asarray(eps * _SHAKES, trees.real_dtype(x0))
    start = jax.vmap(lambda shake: first_position(methods(shake), problem, x0))(shakes)
    # Near x = 0 the gradient still rounds as the data does, which the first step stands for.
    floor = abs(
        next_position(methods(shakes[0]), problem, first_position(methods(shakes[0]), problem, x0))[
            1
        ]
    )
    unravel = trees.ravel_real(x0)[1]

    def shaken(shake: Array, key: Array, at: Position) -> tuple[Position, Array, Array]:
        ahead, change = next_position(methods(shake), problem, at)
        x = trees.flat(ahead.x)
        x += shake * (abs(x) + floor) * jax.random.uniform(key, x.shape, x.dtype, -1, 1)
        return trees.cast_like(ahead._replace(x=unravel(x)), at), change, x

    def advance(k: Array, replay: _Replay) -> _Replay:
        keys = jax.random.split(jax.random.key(k), len(shakes))
        at, change, x = jax.vmap(shaken)(shakes, keys, replay.at)
        due = jnp.arange(WINDOW, dtype=k.dtype)[None, :, None] == k - first
        apart = trees.max_abs(x - x[:1]) / (trees.max_abs(x) + floor.max())
        return _Replay(
            at,
            trees.where(k < steps, at.x, replay.end),
            trees.where(k < first, at.x, replay.window_start),
            jnp.where(due, change[:, None, :], replay.window),
            jnp.where(k < steps, jnp.maximum(replay.apart, apart), replay.apart),
        )

    window = jnp.zeros((len(shakes), WINDOW, floor.size), floor.dtype)
    blank = _Replay(trees.cast_like(start, start), start.x, start.x, window, shakes[0])
    return lax.fori_loop(0, jnp.maximum(steps, first + WINDOW), advance, blank)


def _flat_gradient(problem: Problem, x: Params) -> Array:
    return trees.flat(problem.evaluate(x).grad)


def _gradient_norm(problem: Problem, replay: _Replay, steps: Array) -> tuple[Array, Array]:
    grads = jax.vmap(partial(_flat_gradient, problem))(replay.end)
    norm, start = trees.norm(grads[0]), trees.norm(problem.evaluate(problem.start).grad)
    eps = trees.epsilon(problem.start)
    slack = _SAFETY * (jax.vmap(trees.norm)(grads - grads[:1]).max() + eps * (norm + start))
    together = replay.apart < 1e-2 * eps**0.25
    telling = (steps > 0) & together & (slack < jnp.maximum(norm, start) / 2)
    return norm, jnp.where(telling, slack, jnp.inf)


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


def _expect(
    problem: Problem,
    methods: Callable[[Array], Method],
    factors: Callable[[Array], Any],
    steps: Array,
    rate_step: Array,
) -> Expectation:
    replay, eps = (
        _replay_with_twins(problem, methods, steps, rate_step),
        trees.epsilon(problem.start),
    )
    norm, norm_slack = _gradient_norm(problem, replay, steps)
    x = jax.tree.map(lambda leaf: leaf[0], replay.window_start)
    if trees.size(x) > MAX_EIGENBASIS_DIM:
        return Expectation(norm, norm_slack, False, jnp.nan, 0.0, jnp.inf)
    rate, rounding = _local_rate(problem, x, methods(jnp.zeros(())).preconditioner(), factors)
    fits, noise = jax.vmap(fit_rate)(replay.window), eps * trees.norm(x)
    choices = jnp.stack([jax.vmap(Fit.best, (0, None, None))(fits, noise, k) for k in (0.5, 2)])
    slack = settled_slack(fits, choices, rate, replay.window[0], noise, eps)
    slack = jnp.where(jnp.isfinite(norm_slack), slack, jnp.inf)
    return Expectation(norm, norm_slack, False, rate, jnp.nan_to_num(rounding), slack)


@tracing.jit
def replay_recurrence(
    problem: Problem, M: Preconditioner | None, law: Recurrence, steps: Array, rate_step: Array
) -> Expectation:
    """The `Expectation` for a run of a method with this closed form and preconditioner."""

    def method(shake: Array) -> Method:
        gain, momentum, lag = (c * (1 + shake) for c in law[:3])
        plain = _ClosedForm(Recurrence(gain, momentum, lag, law.chebyshev))
        return plain if M is None else preconditioned(plain, M)

    factors = partial(nudged_factors, law, epsilon=trees.epsilon(problem.start))
    return _expect(problem, method, factors, steps, rate_step)


@tracing.jit
def replay_method(problem: Problem, method: Method, steps: Array, rate_step: Array) -> Expectation:
    """The `Expectation` for a linear method that has no `Recurrence`, from its own step."""
    linear = Linearized(method, problem.start)

    def factors(eigenvalues: Array) -> tuple[Array, Array]:
        found = linear.factors(eigenvalues)
        return found, found + trees.epsilon(problem.start) ** 0.5  # what a double root may lose

    return _expect(problem, lambda _: method, factors, steps, rate_step)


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


def _replay(problem: Problem, method: Method, law: Any, lengths: np.ndarray) -> Expectation:
    if np.isnan(law).any():
        return replay_method(problem, method, *lengths)
    law = Recurrence(*map(float, law))
    return replay_recurrence(problem, method.preconditioner(), law, *lengths)


def add_replays(theory: Expectation, derived: np.ndarray, record: Record) -> str | None:
    """Fill in the runs that `theory` lacks, and mark those `derived`. Says why if it left some."""
    runs, cells, refusal = record.runs, record.runs["steps"], record.refusal
    if record.problem is None or record.method is None or "rate_step" not in runs:
        return refusal
    lengths = np.stack([per_cell(runs[name], cells) for name in ("steps", "rate_step")], axis=1)
    lacking = np.flatnonzero(np.isfinite(lengths).all(axis=1) & (theory.rate == np.inf))
    laws = [per_cell(runs[name], cells) for name in RECURRENCE_VARIABLES if name in runs]
    for problem, group in _built("problem", record.problem, cells, lacking):
        if isinstance(problem, Training):
            refusal = "a loss that changes from step to step has no rate"
            continue
        problem = problem.traced()
        for source, chosen in _built("method", record.method, cells, group):
            method = as_method(source)
            for cell in chosen:
                law: Any = [column[cell] for column in laws]
                if not law or np.isnan(law).any():
                    try:
                        law = method.recurrence() or Linearized(method, problem.start).recurrence
                    except NoRate as error:
                        refusal = str(error)
                        break
                found = _replay(problem, method, law, lengths[cell].astype(np.int32))
                for column, value in zip(theory, jax.device_get(found), strict=True):
                    column[cell] = value
                derived[cell] = method.recurrence() is None
    return refusal
