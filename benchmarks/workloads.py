"""The sweeps to time. Every contender starts from the same NumPy arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Sweep:
    """One of `kappas`, `matrix` and `table` is the problem."""

    step_sizes: np.ndarray
    momentum: float | None = None
    max_steps: int = 10_000
    kappas: np.ndarray | None = None
    dim: int = 0
    matrix: tuple[Any, ...] = field(default=())  # A, b
    table: tuple[Any, ...] = field(default=())  # X, y
    logistic: bool = False  # y holds signs, and l2 = 1/N
    float32: bool = False


def _steps_past(edge: float, count: int) -> np.ndarray:
    return np.linspace(0.005, 1.1, count) * edge


def kappa_map(kappas: int, steps: int, dim: int, momentum: float | None = None) -> Sweep:
    step_sizes = _steps_past(2 * (1 + (momentum or 0)), steps)
    return Sweep(step_sizes, momentum, kappas=np.geomspace(2, 1e3, kappas), dim=dim)


def dense(dim: int, steps: int) -> Sweep:
    rng = np.random.default_rng(dim)
    rotation = np.linalg.qr(rng.normal(size=(dim, dim)))[0]
    A = rotation * np.geomspace(1e-2, 1, dim) @ rotation.T
    return Sweep(_steps_past(2, steps), dim=dim, matrix=(A, A @ rng.normal(size=dim)))


def least_squares(rows: int, dim: int, steps: int) -> Sweep:
    rng = np.random.default_rng(rows)
    X = rng.normal(size=(rows, dim)) * np.geomspace(0.2, 1, dim)
    y = X @ rng.normal(size=dim) + rng.normal(size=rows)
    edge = 2 / np.linalg.eigvalsh(X.T @ X / rows)[-1]
    return Sweep(_steps_past(edge, steps), max_steps=500, dim=dim, table=(X, y))


def logistic(rows: int, dim: int, steps: int) -> Sweep:
    rng = np.random.default_rng(rows)
    X = rng.normal(size=(rows, dim)) * np.geomspace(0.3, 1, dim)
    y = np.sign(X @ rng.normal(size=dim) / 4 + rng.logistic(size=rows))
    edge = 8 / np.linalg.eigvalsh(X.T @ X / rows)[-1]
    return Sweep(_steps_past(edge, steps), max_steps=2000, dim=dim, table=(X, y), logistic=True)


def _in_float32(workload: Callable[[], Sweep]) -> Sweep:
    return replace(workload(), float32=True)


MAIN: dict[str, Callable[[], Sweep]] = {
    "κ map 32 × 512, d = 32, GD": partial(kappa_map, 32, 512, 32),
    "κ map 32 × 512, d = 32, heavy ball": partial(kappa_map, 32, 512, 32, 0.9),
    "dense d = 128, 2,048 step sizes": partial(dense, 128, 2048),
    "least squares 20,640 × 8, 256 step sizes": partial(least_squares, 20_640, 8, 256),
    "logistic 2,000 × 50, 256 step sizes": partial(logistic, 2000, 50, 256),
}
OTHER_SIZES: dict[str, Callable[[], Sweep]] = {
    "κ map 50 × 700, d = 10, GD": partial(kappa_map, 50, 700, 10),
    "κ map 20 × 300, d = 100, GD": partial(kappa_map, 20, 300, 100),
    "κ map 50 × 700, d = 10, heavy ball": partial(kappa_map, 50, 700, 10, 0.7),
    "κ map 20 × 300, d = 100, heavy ball": partial(kappa_map, 20, 300, 100, 0.8),
    "κ map 16 × 256, d = 24, heavy ball": partial(kappa_map, 16, 256, 24, 0.5),
    "dense d = 50, 1,000 step sizes": partial(dense, 50, 1000),
    "dense d = 300, 500 step sizes": partial(dense, 300, 500),
    "least squares 10,000 × 20, 300 step sizes": partial(least_squares, 10_000, 20, 300),
    "least squares 100,000 × 5, 100 step sizes": partial(least_squares, 100_000, 5, 100),
    "logistic 7,000 × 20, 100 step sizes": partial(logistic, 7000, 20, 100),
}
FLOAT32 = {title: partial(_in_float32, workload) for title, workload in MAIN.items()}
LARGE: dict[str, Callable[[], Sweep]] = {
    "κ map 256 × 4,096, d = 32, GD": partial(kappa_map, 256, 4096, 32),
    "κ map 256 × 4,096, d = 32, heavy ball": partial(kappa_map, 256, 4096, 32, 0.9),
    "dense d = 256, 16,384 step sizes": partial(dense, 256, 16_384),
    "logistic 20,000 × 100, 2,048 step sizes": partial(logistic, 20_000, 100, 2048),
    "logistic 2,000 × 50, 256 step sizes": partial(logistic, 2000, 50, 256),
}
