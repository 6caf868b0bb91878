"""On models: a training step beside optax, `spectrum` beside SciPy, and `tune` beside searches."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
import scipy.sparse.linalg
from flax import linen
from flax.training.train_state import TrainState
from jax.flatten_util import ravel_pytree
from sklearn import datasets

import jaxgd
from benchmarks import digits

HEADER = ("Task", "jaxgd", "Peer", "Its result", "Peer ÷ jaxgd")
Row = tuple[str, ...]


def _race(calls: list[Callable[[], Any]], repeats: int) -> list[float]:
    """The least time of each, taking turns so that a busy moment hits all alike."""
    times = np.empty((repeats + 1, len(calls)))
    for repeat, index in np.ndindex(times.shape):
        began = time.perf_counter()
        jax.block_until_ready(calls[index]())
        times[repeat, index] = time.perf_counter() - began
    return list(times[1:].min(axis=0))


def _timed(task: str, peer: str, ours: float, theirs: float) -> Row:
    return task, f"{ours * 1e3:,.1f} ms", peer, f"{theirs * 1e3:,.1f} ms", f"{theirs / ours:.2f}×"


def large_model(optimizer: Any) -> tuple[TrainState, tuple[Any, Any]]:
    """10 million float32 parameters, and a batch so small that the update's cost shows."""
    layers = [linen.Dense(3130), linen.tanh, linen.Dense(3130), linen.tanh, linen.Dense(10)]
    model, (images, labels) = linen.Sequential(layers), datasets.load_digits(return_X_y=True)
    batch = jnp.float32(images[:8] / 16), jnp.asarray(labels[:8])
    params = model.init(jax.random.key(0), batch[0])
    return TrainState.create(apply_fn=model.apply, params=params, tx=optimizer), batch


class _Trainer:
    def __init__(self, optimizer: Any) -> None:
        self.state, self.batch = large_model(optimizer)

    def __call__(self) -> TrainState:
        self.state = train_step(self.state, *self.batch)
        return self.state


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state: TrainState, images: Any, labels: Any) -> TrainState:
    def loss(params: Any) -> Any:
        logits = state.apply_fn(params, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return state.apply_gradients(grads=jax.grad(loss)(state.params))


STEP_PAIRS = {
    "gd": (jaxgd.gd(1e-3), optax.sgd(1e-3)),
    "heavy_ball": (jaxgd.heavy_ball(1e-3, 0.9), optax.sgd(1e-3, 0.9)),
    "nesterov": (jaxgd.nesterov(1e-3, 0.9), optax.sgd(1e-3, 0.9, nesterov=True)),
}


def _step_rows() -> Iterator[Row]:
    for name, (method, peer) in STEP_PAIRS.items():
        ours, theirs = _Trainer(method.as_optax()), _Trainer(peer)
        times = _race([ours, theirs], 50)
        assert optax.tree.allclose(ours.state.params, theirs.state.params, atol=1e-6), name
        yield _timed(f"a step of `{name}`, 10 million float32 parameters", "`optax.sgd`", *times)


def scipy_top_eigenvalue(problem: jaxgd.Problem) -> Callable[[], float]:
    """ARPACK on compiled Hessian products, to the same tolerance as `spectrum`."""
    flat, unravel = ravel_pytree(problem.x0)
    gradient = jax.grad(lambda v: problem(unravel(v)))
    product = functools.partial(jax.jit(lambda x, v: jax.jvp(gradient, (x,), (v,))[1]), flat)
    H = scipy.sparse.linalg.LinearOperator((flat.size,) * 2, product, dtype=float)
    return lambda: scipy.sparse.linalg.eigsh(H, 1, which="LA", tol=1e-6)[0][0]


def _spectrum_rows() -> Iterator[Row]:
    for problem in (digits.network(64, 64, rows=500), digits.network(1000, 1000, rows=100)):
        calls = [
            lambda p=problem: jaxgd.spectrum(p, which="max").max,
            scipy_top_eigenvalue(problem),
        ]
        np.testing.assert_allclose(calls[0](), calls[1](), rtol=1e-6)
        task = f"top eigenvalue, {optax.tree.size(problem.x0):,} parameters"
        yield _timed(task, "SciPy's `eigsh`", *_race(calls, 3))


def _logistic() -> jaxgd.Problem:
    X, y = datasets.load_breast_cancer(return_X_y=True)
    return jaxgd.logistic((X - X.mean(axis=0)) / X.std(axis=0), y, l2=0.01)


TUNING_TASKS = {
    "least squares, Nesterov, steps to 1e-6": (
        lambda: jaxgd.least_squares(*datasets.load_diabetes(return_X_y=True)),
        functools.partial(jaxgd.nesterov, momentum=0.9),
        {"tol": 1e-6, "max_steps": 1000},
    ),
    "logistic, GD, steps to 1e-6": (_logistic, jaxgd.gd, {"tol": 1e-6, "max_steps": 500}),
    "network, Adam, loss after 100 steps": (
        lambda: digits.network(8, rows=100),
        optax.adam,
        {"steps": 100},
    ),
}
_RANGE = (1e-3, 1e3)  # of step sizes, for the peers


class Found(NamedTuple):
    score: float
    gradient_evaluations: int


def _score(run: Any, goal: dict[str, Any]) -> float:
    if "steps" in goal:
        return float(np.nan_to_num(run.value, nan=np.inf))
    return float(run.steps if run.status == jaxgd.Status.CONVERGED else 2 * goal["max_steps"])


def tune_against_grid(name: str) -> tuple[Found, Found]:
    """`tune`, scored by a fresh run of its method, and the best of 1,000 step sizes."""
    build, constructor, goal = TUNING_TASKS[name]
    problem = build()
    found = jaxgd.tuning.search(problem, constructor, **goal)
    ours = _score(jaxgd.solve(problem, found.method, **goal), goal)
    grid = {"size": np.geomspace(*_RANGE, 1000)}
    runs = jaxgd.sweep(problem, lambda size: constructor(size), grid, **goal)
    theirs = min(_score(runs.isel(size=index), goal) for index in range(1000))
    return Found(ours, found.gradient_evaluations), Found(theirs, int((runs.steps + 1).sum()))


def _brent(name: str) -> Found:
    build, constructor, goal = TUNING_TASKS[name]
    problem, spent = build(), []
    solve = jax.jit(lambda size: jaxgd.solve(problem, constructor(size), **goal))

    def score(exponent: float) -> float:
        run = solve(np.exp(exponent))
        spent.append(int(run.steps) + 1)
        return _score(run, goal)

    least = scipy.optimize.minimize_scalar(score, bounds=np.log(_RANGE), options={"xatol": 0.004})
    return Found(least.fun, sum(spent))


def _tuning_rows() -> Iterator[Row]:
    for name in TUNING_TASKS:
        ours, grid = tune_against_grid(name)
        for peer, theirs in (("a grid of 1,000", grid), ("SciPy's Brent search", _brent(name))):
            cells = [f"{score:.4g} for {cost:,} gradients" for score, cost in (ours, theirs)]
            ratio = f"{theirs.score / ours.score:.2f}× for {theirs[1] / ours[1]:.2g}× the gradients"
            yield f"`tune`: {name}", cells[0], peer, cells[1], ratio


def rows() -> Iterator[Row]:
    jax.config.update("jax_enable_x64", True)
    yield from _step_rows()
    yield from _spectrum_rows()
    yield from _tuning_rows()
