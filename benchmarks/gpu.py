"""Large sweeps on a GPU, beside optax under `jit` and `vmap` with its loops as CUDA graphs."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import networks, workloads
from benchmarks.contenders import CONTENDERS, Answer, optax_loop
from benchmarks.loops import Call, by_hand, with_jaxgd
from benchmarks.timing import measure, measure_here, milliseconds

HEADER = ("Sweep", "jaxgd", "optax", "Lead", "First call, jaxgd / optax", "Same answer")
_BUDGET = 10_000


def kappa_map(ours: bool, momentum: float | None = None, sides: Any = (256, 4096)) -> Call:
    return CONTENDERS["jaxgd" if ours else "optax"](workloads.kappa_map(*sides, 32, momentum))


def _on_a_grid(one: Callable[..., Answer], grid: dict[str, np.ndarray]) -> Call:
    return by_hand(one, *(axis.ravel() for axis in np.meshgrid(*grid.values(), indexing="ij")))


def _until_small(function: Any, x0: jax.Array, optimizer: Any) -> Answer:
    return optax_loop(function, x0, optimizer, jnp.linalg.norm(function(x0)[1]), _BUDGET)


def rosenbrock(x: jax.Array) -> jax.Array:
    return jnp.sum(10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2) / 100


def softplus(x: jax.Array) -> jax.Array:
    return jnp.sum(jax.nn.softplus(x - jnp.arange(x.size) / 4) + 0.01 * x**2)


def own_function(ours: bool, fn: Any, dim: int, longest: float, side: int = 512) -> Call:
    sizes = np.linspace(0.005, 1, side) * longest
    grid = {"momentum": np.linspace(0, 0.99, side), "step_size": sizes}
    if ours:
        return with_jaxgd(jaxgd.objective(fn, np.zeros(dim)), jaxgd.heavy_ball, grid, tol=1e-6)

    def one(momentum: jax.Array, size: jax.Array) -> Answer:
        return _until_small(jax.value_and_grad(fn), jnp.zeros(dim), optax.sgd(size, momentum))

    return _on_a_grid(one, grid)


def adam_map(ours: bool, sides: Any = (128, 1024), dim: int = 16) -> Call:
    jax.config.update("jax_enable_x64", False)
    rates = np.linspace(0.005, 1.1, sides[1]) / 10
    grid = {"kappa": np.geomspace(2, 1e3, sides[0]), "learning_rate": rates}
    if ours:
        return with_jaxgd(jaxgd.conditioned_quadratic, optax.adam, grid | {"dim": dim}, tol=1e-3)

    def one(kappa: jax.Array, rate: jax.Array) -> Answer:
        curvature = kappa ** jnp.linspace(-1, 0, dim)

        def function(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            return jnp.sum(curvature * x * (x / 2 - 1)), curvature * x - curvature

        return _until_small(function, jnp.zeros(dim), optax.adam(rate))

    return _on_a_grid(one, grid)


class Row(NamedTuple):
    """At least the share `same` of the runs must end alike, with values within `tolerance`.

    The rest are chaotic, so that rounding decides how they end.
    """

    workload: Callable[[bool], Call]
    same: float = 0.999
    tolerance: float = 1e-8


_transformer = partial(networks.transformer, width=128, depth=4, runs=32, steps=300, batch=64)
ROWS = {
    "κ map 256 × 4,096, d = 32, GD": Row(kappa_map),
    "κ map 256 × 4,096, d = 32, heavy ball": Row(partial(kappa_map, momentum=0.9)),
    "Rosenbrock in 6, 512 × 512 of heavy ball": Row(
        partial(own_function, fn=rosenbrock, dim=6, longest=3), same=0.95
    ),
    "a softplus loss in 8, likewise": Row(partial(own_function, fn=softplus, dim=8, longest=12)),
    # The peer reads its value a step later, and Adam's last steps are long.
    "κ map 128 × 1,024, d = 16, Adam in float32": Row(adam_map, 0.99, 1e-2),
    "a step size for each of two layers, 256 × 256": Row(
        partial(networks.two_layers, side=256), 0.99, 1e-2
    ),
    "transformer of 70 leaves, width 128, 32 rates": Row(_transformer, 0.9, 2e-2),
    "the same, with its model in `jax.jit`": Row(partial(_transformer, jit=True), 0.9, 2e-2),
}


def share_alike(ours: Answer, theirs: Answer, tolerance: float) -> float:
    """Of all runs, those that both fail, or converge at the same step to the same value."""
    close = np.isclose(ours.value, theirs.value, tolerance, tolerance)
    alike = np.where(theirs.converged, close & (ours.steps == theirs.steps), True)
    if not theirs.converged.any():
        raise AssertionError("no run converged")
    return float(np.mean(alike & (ours.converged == theirs.converged)))


def _checked(share: float, least: float) -> str:
    if share < least:
        raise AssertionError(f"only {share:.2%} of the runs end as optax's do")
    return f"{share:.2%}"


def _beside_optax(row: Row) -> tuple[str, ...]:
    ours, peer = measure(partial(row.workload, True)), measure_here(partial(row.workload, False))
    return (
        *(milliseconds(timing.warm) for timing in (ours, peer)),
        f"{peer.warm / ours.warm:,.2f}×",
        f"{ours.first:.1f} / {peer.first:.1f} s",
        _checked(share_alike(ours.answer, peer.answer, row.tolerance), row.same),
    )


def _assertion_of_a_map() -> Callable[[], float]:
    shape, check = workloads.kappa_map(256, 4096, 32), jaxgd.assert_contraction
    grid = {"kappa": shape.kappas, "step_size": shape.step_sizes}
    runs = jaxgd.sweep(jaxgd.conditioned_quadratic, jaxgd.gd, grid, tol=1e-6, progress=False)
    return lambda: check(runs).checked / runs.steps.size


def _assertion() -> tuple[str, ...]:
    timing = measure(_assertion_of_a_map)
    checked = f"{timing.answer:.2%} checked"
    return milliseconds(timing.warm), "", "", f"{timing.first:.1f} s", checked


def _huge_map(side: int, every: int) -> Callable[[], tuple[Answer, int]]:
    """A sample of the answers, and the most memory that the device has held."""
    whole = kappa_map(True, sides=(side, side))

    def call() -> tuple[Answer, int]:
        sample = (a.reshape(side, side)[::every, ::every].ravel() for a in whole())
        return Answer(*sample), jax.devices()[0].memory_stats()["peak_bytes_in_use"]

    return call


def _hundred_million(side: int = 10_000, every: int = 101) -> tuple[str, ...]:
    """The sample is a map of its own, which optax runs."""
    timing = measure(partial(_huge_map, side, every))
    (sample, peak), count = timing.answer, (side - 1) // every + 1
    peer = measure_here(partial(kappa_map, False, sides=(count, count)))
    same = _checked(share_alike(sample, peer.answer, 1e-8), 0.999)
    warm = f"{milliseconds(timing.warm)}, in {peak / 2**30:.1f} GiB of the device"
    return warm, "", "", f"{timing.first:.1f} s", f"{same} of {count**2:,}"


def rows(only: str = "") -> Iterator[tuple[str, ...]]:
    timers = {title: partial(_beside_optax, row) for title, row in ROWS.items()}
    timers["`assert_contraction` of the first map"] = _assertion
    timers["κ map 10,000 × 10,000, d = 32, GD"] = _hundred_million
    return ((title, *timer()) for title, timer in timers.items() if only in title)
