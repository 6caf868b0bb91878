"""The time of one step of each method, beside the same method in optax or jaxopt."""

import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxopt
import numpy as np
import optax

import jaxgd
from jaxgd import gd, projected, sets

HEADER = (
    "Method",
    "`solve`",
    "`as_optax()`",
    "Peer",
    "Its step",
    "Peer ÷ `solve`",
    "Peer ÷ `as_optax()`",
)
STEPS = 2000
_CHECKED_STEPS = 25  # adaptive steps are chaotic, so rounding soon parts two right paths
_REPEATS = 25

Run = Callable[[Any, int], jax.Array]  # from a problem and a number of steps to the last point


class Entry(NamedTuple):
    method: Any
    peer: str = "none"
    run_peer: Run | None = None
    steps: int = STEPS


def _problem() -> Any:
    """A consistent system, so that Polyak's step and mirror descent apply too."""
    rng = np.random.default_rng(0)
    A = rng.normal(size=(200, 100)) * np.geomspace(1e-2, 1, 100) / 20
    return jaxgd.linear_system(A, A @ rng.uniform(0.5, 1.5, 100), x0=np.full(100, 0.01))


def _optax_loop(optimizer: Any, project: Any = None) -> Run:
    optimizer = optax.with_extra_args_support(optimizer)

    def run(problem: Any, steps: int) -> jax.Array:
        def step(_: int, carry: Any) -> Any:
            x, state = carry
            value, grad = problem.evaluate(x)
            update, state = optimizer.update(
                grad, state, x, value=value, grad=grad, value_fn=problem
            )
            return x + update if project is None else project(x + update), state

        return jax.lax.fori_loop(0, steps, step, (problem.x0, optimizer.init(problem.x0)))[0]

    return jax.jit(run, static_argnums=1)


def _jaxopt_run(solver: Any, *arguments: Any, **options: Any) -> Run:
    def run(problem: Any, steps: int) -> jax.Array:
        fixed = {"maxiter": steps, "tol": -1, "implicit_diff": False, "unroll": False}
        return solver(problem, **fixed, **options).run(problem.x0, *arguments).params

    return jax.jit(run, static_argnums=1)


def _entries() -> dict[str, Entry]:
    schedule, projections = optax.cosine_decay_schedule(1.0, STEPS), optax.projections

    def sgd(method: Any, *arguments: Any, **options: Any) -> Entry:
        return Entry(method, "optax", _optax_loop(optax.sgd(*arguments, **options)))

    def constrained(constraint: Any, project: Any) -> Entry:
        return Entry(
            projected(gd(1), constraint), "optax", _optax_loop(optax.sgd(1), project=project)
        )

    def searching(problem: Any, **options: Any) -> Any:
        return jaxopt.GradientDescent(
            problem.evaluate, value_and_grad=True, acceleration=False, maxls=60, **options
        )

    def mirror(problem: Any, **options: Any) -> Any:
        step = jaxopt.MirrorDescent.make_projection_grad(lambda y, _: jnp.exp(y), jnp.log)
        return jaxopt.MirrorDescent(problem, step, **options)

    return {
        "gd": sgd(gd(1), 1),
        "heavy_ball": sgd(jaxgd.heavy_ball(0.1, 0.9), 0.1, 0.9),
        "nesterov": sgd(jaxgd.nesterov(0.1, 0.9), 0.1, 0.9, nesterov=True),
        "schedule": sgd(gd(schedule), schedule),
        "polyak": Entry(gd(jaxgd.polyak()), "optax", _optax_loop(optax.polyak_sgd(1e30))),
        "backtracking": Entry(gd(jaxgd.backtracking()), "jaxopt", _jaxopt_run(searching)),
        "box": constrained(sets.box(0, 1), lambda x: projections.projection_box(x, 0, 1)),
        "ball": constrained(sets.ball(5), lambda x: projections.projection_l2_ball(x, 5)),
        "l1_ball": constrained(sets.l1_ball(9), lambda x: projections.projection_l1_ball(x, 9)),
        "simplex": constrained(sets.simplex(), projections.projection_simplex),
        "entropic, constant step": Entry(
            jaxgd.entropic(0.5), "jaxopt", _jaxopt_run(mirror, None, stepsize=0.5)
        ),
        "entropic": Entry(jaxgd.entropic()),
        "hadamard": Entry(jaxgd.hadamard()),
        "eg_pm": Entry(jaxgd.eg_pm()),
        "doubling": Entry(gd(jaxgd.doubling()), steps=200),
        "exact_step": Entry(gd(jaxgd.exact_step())),
        "chebyshev": Entry(jaxgd.chebyshev(1e-5, 1)),
        "jacobi": Entry(jaxgd.preconditioned(gd(0.1))),
        "averaged": Entry(jaxgd.averaged(gd(1))),
        "newton": Entry(jaxgd.newton(), steps=10),
    }


def _race(runs: list[Run], problem: Any, steps: int) -> list[float]:
    """The least time of each, taking turns so that a busy moment hits all alike."""
    best = [np.inf] * len(runs)
    for _ in range(_REPEATS):
        for index, run in enumerate(runs):
            began = time.perf_counter()
            run(problem, steps).block_until_ready()
            best[index] = min(best[index], time.perf_counter() - began)
    return best


def rows() -> Iterator[tuple[str, ...]]:
    warnings.simplefilter("ignore", DeprecationWarning)
    jax.config.update("jax_enable_x64", True)
    problem = _problem()
    for name, (method, peer, run_peer, steps) in _entries().items():
        runs: list[Run] = [
            lambda p, n, method=method: jaxgd.solve(p, method, steps=n).x,
            _optax_loop(method.as_optax()),
            *([] if run_peer is None else [run_peer]),
        ]
        *answers, theirs = (run(problem, min(steps, _CHECKED_STEPS)) for run in runs)
        for answer in answers:
            np.testing.assert_allclose(answer, theirs, rtol=1e-6, atol=1e-9, err_msg=name)
        times = _race(runs, problem, steps)
        shown = [f"{seconds / steps * 1e6:,.1f} µs" for seconds in times]
        ratios = [f"{theirs / ours:.2f}×" for theirs in times[2:] for ours in times[:2]]
        yield name, *shown[:2], peer, *([*shown[2:], *ratios] or [""] * 3)
