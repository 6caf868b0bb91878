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
    """The runs share one counter, and one that has ended is masked by a step of zero."""

    def one(eigenvalues: Any, sizes: Any, start: Any, k: Any, x: Any, count: Any) -> Any:
        grad = eigenvalues * x - eigenvalues
        norm = jnp.linalg.norm(grad)
        going = (norm > tol * start) & (norm < 1e6 * start) & (count < MAX_STEPS)
        return x - jnp.where(going, sizes[k % len(sizes)], 0) * grad, count + going, norm, going

    def whole(kappas: Any, scales: Any) -> Answer:
        eigenvalues = kappas[:, None] ** jnp.linspace(-1, 0, DIM)
        sizes, start = jax.vmap(steps)(kappas, scales).values, jnp.linalg.norm(eigenvalues, axis=1)
        advance = partial(jax.vmap(one, (0, 0, 0, None, 0, 0)), eigenvalues, sizes, start)
        first = 0, 0 * eigenvalues, jnp.zeros(len(start), int), start, start > 0
        _, x, count, norm, _ = jax.lax.while_loop(
            lambda carry: carry[-1].any(), lambda c: (c[0] + 1, *advance(*c[:3])), first
        )
        return Answer(norm <= tol * start, count, jnp.sum(eigenvalues * x * (x / 2 - 1), axis=1))

    axes = jax.device_put([axis.ravel() for axis in np.meshgrid(KAPPAS, SCALES, indexing="ij")])
    compiled = peer_jit(whole)
    return lambda: jax.device_get(compiled(*axes))


def prepare(contender: Callable[..., Any], x64: bool, *arguments: Any) -> Callable[[], Any]:
    jax.config.update("jax_enable_x64", x64)
    return contender(*arguments)


_PERIODIC = _periodic_with_jaxgd, _periodic_by_hand, check_agreement
WORKLOADS: dict[str, tuple[Any, ...]] = {
    "κ map 32 × 512, d = 32, two steps": (*_PERIODIC, True, _short_and_long, 1e-6),
    "κ map 32 × 512, d = 32, 16 silver steps": (*_PERIODIC, True, _silver, 1e-6),
    "κ map 32 × 512, d = 32, two steps, float32": (*_PERIODIC, False, _short_and_long, 1e-3),
    "κ map 32 × 512, d = 32, 16 silver steps, float32": (*_PERIODIC, False, _silver, 1e-3),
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
