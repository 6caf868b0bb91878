"""Gradient methods in plain NumPy, from their textbook two-point forms."""

import numpy as np

from jaxgd import Status


def iterates(kind, gradient, x0, alpha, beta=0.0):
    x = before = np.asarray(x0, float)
    while True:
        y = x + beta * (x - before)
        yield y if kind == "nesterov" else x
        before, x = x, y - alpha * gradient(y if kind == "nesterov" else x)


def run(kind, A, b, alpha, beta=0.0, tol=1e-6, max_steps=10_000):
    """The status, the step and the point at which a run from zero must stop."""
    for step, x in enumerate(iterates(kind, lambda x: A @ x - b, 0 * b, alpha, beta)):
        ratio = np.linalg.norm(A @ x - b) / np.linalg.norm(b)
        if ratio <= tol:
            return Status.CONVERGED, step, x
        if ratio >= 1e6:
            return Status.DIVERGED, step, x
        if step == max_steps:
            return Status.MAX_STEPS, step, x
    raise AssertionError


def root_moduli(kind, eigenvalues, alpha, beta=0.0):
    """A row per mode, the larger first, from the eigenvalues of its companion matrix."""
    rows = []
    for shrink in 1 - alpha * np.asarray(eigenvalues, float):
        top = (
            [(1 + beta) * shrink, -beta * shrink] if kind == "nesterov" else [shrink + beta, -beta]
        )
        rows.append(sorted(abs(np.linalg.eigvals([top, [1, 0]])), reverse=True))
    return np.array(rows)


def spd_matrix(eigenvalues, seed=0):
    size = len(eigenvalues)
    rotation = np.linalg.qr(np.random.default_rng(seed).normal(size=(size, size)))[0]
    return rotation * np.asarray(eigenvalues) @ rotation.T
