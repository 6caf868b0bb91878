"""Sweeps of periodic steps and of SGD, beside one hand-written `jit(vmap(...))`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgd
from benchmarks.contenders import Answer, check_agreement, peer_jit
from benchmarks.timing import measure, milliseconds
from jaxgd import sweep  # by name, or the first call would pay for importing it

HEADER = ("Sweep", "jaxgd", "vmap", "Lead", "First call")
DIM, MAX_STEPS = 32, 10_000
KAPPAS = np.geomspace(2, 1e3, 32)
SCALES = np.linspace(0.005, 1.1, 512)
ROWS, BATCH_SIZES, SEEDS, SGD_STEPS = 5000, [1, 4, 16, 64], 32, 2000


def _short_and_long(kappa: Any, scale: Any) -> Any:
    """Steps of 1 and 3 are stable up to a curvature of 4/3."""
    return jaxgd.periodic([4 / 3 * scale, 4 * scale])


def _silver(kappa: Any, scale: Any) -> Any:
    return jaxgd.silver(1 / kappa / scale, 1 / scale, 16)


def _periodic_with_jaxgd(steps: Callable[..., Any], tol: float) -> Callable[[], Answer]:
    """The whole public call, with its statuses, measured and predicted rates, and Dataset."""

    def method(kappa: Any, scale: Any) -> Any:
        return jaxgd.gd(steps(kappa, scale))

    def call() -> Answer:
        grid = {"kappa": KAPPAS, "scale": SCALES, "dim": DIM}
        options: dict[str, Any] = {"tol": tol, "max_steps": MAX_STEPS, "progress": False}
        runs = sweep(jaxgd.conditioned_quadratic, method, grid, **options)
        status, count, value = (runs[name].values.ravel() for name in ("status", "steps", "value"))
        return Answer(status == jaxgd.Status.CONVERGED, count, value)

    return call


def _periodic_by_hand(steps: Callable[..., Any], tol: float) -> Callable[[], Answer]:
    """As in `contenders`, it tests a gradient as it steps away from it, which is the faster way.

    That last step may be a long one, so the value before it comes from the closed form.
    """

    def one(kappa: Any, scale: Any) -> Answer:
        eigenvalues, sizes = kappa ** jnp.linspace(-1, 0, DIM), steps(kappa, scale).values
        start = jnp.linalg.norm(eigenvalues)

        def step(carry: Any) -> Any:
            count, x, _ = carry
            grad = eigenvalues * x - eigenvalues
            return count + 1, x - sizes[count % len(sizes)] * grad, jnp.linalg.norm(grad)

        def running(carry: Any) -> Any:
            return (carry[0] <= MAX_STEPS) & (carry[2] > tol * start) & (carry[2] < 1e6 * start)

        count, _, norm = jax.lax.while_loop(running, step, (0, jnp.zeros(DIM), start))
        periods, rest = jnp.divmod(count - 1, len(sizes))
        factors = (1 - sizes[:, None] * eigenvalues) ** 2
        opening = jnp.where(jnp.arange(len(sizes))[:, None] < rest, factors, 1).prod(axis=0)
        squares = factors.prod(axis=0) ** periods * opening
        return Answer(norm <= tol * start, count - 1, jnp.sum(eigenvalues * (squares - 1)) / 2)

    axes = jax.device_put([axis.ravel() for axis in np.meshgrid(KAPPAS, SCALES, indexing="ij")])
    compiled = peer_jit(jax.vmap(one))
    return lambda: jax.device_get(compiled(*axes))


def _regression(dim: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """X, y, and step sizes that go past the edge of the full batch."""
    rng = np.random.default_rng(dim)
    X = rng.normal(size=(ROWS, dim)) * np.geomspace(0.3, 1, dim)
    return X, X @ rng.normal(size=dim) + rng.normal(size=ROWS), np.geomspace(0.003, 2.5, 64)


def _sgd_with_jaxgd(dim: int) -> Callable[[], Any]:
    """The whole public call, with its statuses, predictions and Dataset."""
    X, y, sizes = _regression(dim)
    grid = {"batch_size": BATCH_SIZES, "seed": np.arange(SEEDS), "step_size": sizes}

    def problem(batch_size: int, seed: int) -> Any:
        return jaxgd.least_squares(X, y, batch_size=batch_size, seed=seed)

    return lambda: sweep(problem, jaxgd.gd, grid, steps=SGD_STEPS, progress=False).value.values


def _sgd_by_hand(dim: int) -> Callable[[], Any]:
    """It draws jaxgd's rows, all before its loop, and the runs of one seed share them."""
    X, y, sizes = _regression(dim)
    draws = [jaxgd.least_squares(X, y, batch_size=size).batches.drawn for size in BATCH_SIZES]

    def one(drawn: Callable[..., Any], X: Any, y: Any, seed: Any, size: Any) -> Any:
        def step(w: Any, rows: Any) -> Any:
            return w - size / len(rows) * ((X[rows] @ w - y[rows]) @ X[rows]), None

        rows = jax.vmap(drawn, (None, 0))(seed, jnp.arange(SGD_STEPS, dtype=jnp.int32))
        return jnp.mean((X @ jax.lax.scan(step, jnp.zeros(dim), rows)[0] - y) ** 2) / 2

    def whole(X: Any, y: Any, seeds: Any, sizes: Any) -> Any:
        each = (jax.vmap(partial(one, drawn, X, y), (None, 0)) for drawn in draws)
        return jnp.stack([jax.vmap(own, (0, None))(seeds, sizes) for own in each])

    compiled, arguments = (
        peer_jit(whole),
        jax.device_put((X, y, np.arange(SEEDS, dtype=np.uint32), sizes)),
    )
    return lambda: jax.device_get(compiled(*arguments))


def _check_values(ours: np.ndarray, theirs: np.ndarray) -> None:
    """The same runs blow up, and the others end at the same value.

    jaxgd stops a run whose gradient has grown a millionfold. One in a thousand may come back.
    """
    came_back = (theirs < 10) & (ours > 1e10)
    settled, blown = (theirs < 10) & ~came_back, ~(theirs < 1e20)
    if settled.mean() < 0.5 or came_back.mean() > 1e-3 or (ours[blown] < 1e3).any():
        raise AssertionError(f"{settled.sum()} runs settled, against {(ours < 10).sum()}")
    np.testing.assert_allclose(ours[settled], theirs[settled], 1e-2 if ours.itemsize == 4 else 1e-8)


def prepare(contender: Callable[..., Any], x64: bool, *arguments: Any) -> Callable[[], Any]:
    jax.config.update("jax_enable_x64", x64)
    return contender(*arguments)


_PERIODIC = _periodic_with_jaxgd, _periodic_by_hand, check_agreement
_SGD = _sgd_with_jaxgd, _sgd_by_hand, _check_values
WORKLOADS: dict[str, tuple[Any, ...]] = {
    "κ map 32 × 512, d = 32, two steps": (*_PERIODIC, True, _short_and_long, 1e-6),
    "κ map 32 × 512, d = 32, 16 silver steps": (*_PERIODIC, True, _silver, 1e-6),
    "κ map 32 × 512, d = 32, two steps, float32": (*_PERIODIC, False, _short_and_long, 1e-3),
    "κ map 32 × 512, d = 32, 16 silver steps, float32": (*_PERIODIC, False, _silver, 1e-3),
    "SGD map 64 × 4 × 32 seeds, 5,000 × 10": (*_SGD, True, 10),
    "SGD map 64 × 4 × 32 seeds, 5,000 × 10, float32": (*_SGD, False, 10),
}


def rows(only: str = "") -> Iterator[tuple[str, ...]]:
    for title, (with_jaxgd, by_hand, check, *arguments) in WORKLOADS.items():
        if only not in title:
            continue
        ours, theirs = (measure(partial(prepare, own, *arguments)) for own in (with_jaxgd, by_hand))
        check(ours.answer, theirs.answer)
        yield (
            title,
            *(milliseconds(timing.warm) for timing in (ours, theirs)),
            f"{theirs.warm / ours.warm:,.1f}×",
            f"{ours.first:.1f} / {theirs.first:.1f} s",
        )
