"""Sweeps that no algebra shortens, beside a loop over the peer's update under `jit` and `vmap`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks.contenders import Answer, check_agreement
from benchmarks.loops import Call, by_hand, fixed_length, sgd_update, until, with_jaxgd
from benchmarks.timing import measure, milliseconds

HEADER = (
    "Sweep",
    "jaxgd",
    "Peer",
    "Peer ÷ jaxgd",
    "First call, jaxgd / peer",
    "Peak size, jaxgd / peer",
)


def _valley(x: jax.Array) -> jax.Array:
    bends = x[1:] - x[:-1]
    return jnp.sum(jnp.sqrt(1 + bends**2)) + 0.05 * jnp.sum((x - jnp.arange(x.size)) ** 2)


def small_function(ours: bool, runs: int = 4096, dim: int = 6) -> Call:
    x0, sizes = np.linspace(3, -3, dim), np.geomspace(0.005, 0.5, runs)
    if ours:
        return with_jaxgd(jaxgd.objective(_valley, x0), jaxgd.gd, {"step_size": sizes}, tol=1e-6)

    def one(size: jax.Array) -> Answer:
        norm = lambda x, value, grad: jnp.linalg.norm(grad)  # noqa: E731
        return until(_valley, x0, sgd_update(size), norm, lambda start: 1e-6 * start, 10_000)

    return by_hand(one, sizes)


def _mlp_loss(layers: Any, X: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean((jnp.tanh(X @ layers[0] + layers[1]) @ layers[2] - y) ** 2)


def mlp(ours: bool, fixed: bool) -> Call:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(256, 16))
    y = np.tanh(X @ rng.normal(size=(16, 4)) / 4).sum(axis=1)
    layers = [rng.normal(size=(16, 32)) / 4, np.zeros(32), rng.normal(size=32) / 6]
    sizes, loss = np.geomspace(1e-3, 0.15, 128), partial(_mlp_loss, X=X, y=y)
    if ours:
        stop = {"steps": 200} if fixed else {"until": {"value": 0.1}, "max_steps": 1000}
        problem = jaxgd.objective(_mlp_loss, layers, args=(X, y))
        return with_jaxgd(problem, jaxgd.gd, {"step_size": sizes}, **stop)

    def one(size: jax.Array) -> Answer:
        if fixed:
            return fixed_length(optax.sgd(size), loss, layers, 200)
        return until(
            loss, layers, sgd_update(size), lambda x, value, grad: value, lambda _: 0.1, 1000
        )

    return by_hand(one, sizes)


def fixed_map(ours: bool, unroll: int = 8) -> Call:
    kappas, sizes = np.geomspace(2, 1e3, 32), np.linspace(0.01, 1.9, 512)
    if ours:
        grid = {"kappa": kappas, "step_size": sizes}
        return with_jaxgd(jaxgd.conditioned_quadratic, jaxgd.gd, grid, steps=1000)

    def one(kappa: jax.Array, size: jax.Array) -> Answer:
        curvature, update = kappa ** jnp.linspace(-1, 0, 32), sgd_update(size)

        def step(_: Any, x: jax.Array) -> jax.Array:
            return update(x, curvature * x - curvature)

        x = jax.lax.fori_loop(0, 1000, step, jnp.zeros(32), unroll=unroll)
        return Answer(True, 1000, jnp.sum(curvature * x * (x / 2 - 1)))

    return by_hand(one, *(axis.ravel() for axis in np.meshgrid(kappas, sizes, indexing="ij")))


def _system(seed: Any, start: Any) -> tuple[jax.Array, ...]:
    A = jax.random.normal(jax.random.key(seed), (10, 30)) / 10**0.5
    return A, A @ jnp.linspace(0, 0.5, 30), jnp.full(30, start)


def entropic(ours: bool) -> Call:
    seeds, starts = np.arange(32), np.geomspace(1e-6, 0.3, 64)
    if ours:

        def problem(seed: Any, start: Any) -> jaxgd.Problem:
            A, b, x0 = _system(seed, start)
            return jaxgd.linear_system(A, b, x0=x0)

        grid = {"seed": seeds, "start": starts}
        return with_jaxgd(problem, jaxgd.entropic(0.1), grid, until={"value": 1e-8})
    import jaxopt  # noqa: PLC0415 (it is unmaintained, and the other peers run without it)

    def one(seed: jax.Array, start: jax.Array) -> Answer:
        A, b, x0 = _system(seed, start)
        mirror = jaxopt.MirrorDescent.make_projection_grad(lambda y, _: jnp.exp(y), jnp.log)

        def loss(x: jax.Array) -> jax.Array:
            return jnp.sum((A @ x - b) ** 2) / 2

        update = partial(mirror, stepsize=0.1, hyperparams_proj=None)
        return until(loss, x0, update, lambda x, value, grad: value, lambda _: 1e-8, 10_000)

    return by_hand(one, *(axis.ravel() for axis in np.meshgrid(seeds, starts, indexing="ij")))


WORKLOADS: dict[str, Callable[[bool], Call]] = {
    "a function of 6 unknowns, 4,096 step sizes": small_function,
    "the same, 16 step sizes": partial(small_function, runs=16),
    "a function of 8 unknowns, 20 step sizes": partial(small_function, runs=20, dim=8),
    "MLP, 128 step sizes, until the loss is 0.1": partial(mlp, fixed=False),
    "MLP, 128 step sizes, fixed length": partial(mlp, fixed=True),
    "κ map 32 × 512, fixed length": fixed_map,
    "entropic, 32 systems × 64 starts": entropic,
}


def side_by_side(
    workloads: dict[str, Callable[[bool], Call]], only: str
) -> Iterator[tuple[str, ...]]:
    for title, workload in workloads.items():
        if only not in title:
            continue
        ours, peer = (measure(partial(workload, side)) for side in (True, False))
        check_agreement(ours.answer, peer.answer)
        yield (
            title,
            *(milliseconds(timing.warm) for timing in (ours, peer)),
            f"{peer.warm / ours.warm:,.2f}×",
            f"{ours.first:.2f} / {peer.first:.2f} s",
            f"{ours.peak:,.0f} / {peer.peak:,.0f} MiB",
        )


def rows(only: str = "") -> Iterator[tuple[str, ...]]:
    return side_by_side(WORKLOADS, only)
