"""Seeded problems with known answers, in random units and at random offsets.

`python -m tests.known_answers 1000` runs the defaults on a thousand seeds and prints the counts.

Each family is written in natural variables u, of size about 1. The solver sees
x = offset + unit·u. Noise is made orthogonal to the Jacobian at the answer, and convex functions
are tilted, so that the answer is known exactly and owes nothing to any solver.
"""

import collections
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxgd
from tests import reference

T = np.linspace(0, 1, 40)


class Case(NamedTuple):
    answer: np.ndarray
    start: np.ndarray
    data: tuple
    bounds: tuple | None = None
    leverage: float = 4  # by how many times its own rounding an entry may move the others


class Family(NamedTuple):
    draw: Callable
    fn: Callable  # of u and the data: residuals, or one number
    identified: Callable = lambda u: u  # what the function determines


def curve(model, answer, spread, identified=lambda u: u):
    """`model(xp, u, t)` is written for NumPy and for JAX alike."""

    def draw(rng):
        u = np.array(answer) * rng.uniform(0.8, 1.2, len(answer))
        jacobian = np.array([model(np, u + 1e-30j * e, T).imag * 1e30 for e in np.eye(len(u))]).T
        noise = rng.normal(size=len(T)) * rng.choice([0, 1e-4, 1e-2])
        noise -= jacobian @ np.linalg.lstsq(jacobian, noise, rcond=1e-10)[0]
        start = u + np.array(spread) * rng.uniform(-1, 1, len(u))
        return Case(u, start, (T, model(np, u, T) + noise))

    return Family(draw, lambda u, t, y: model(jnp, u, t) - y, identified)


def peak(xp, u, t):
    return u[0] * xp.exp(-(((8 * t - 3 - u[1]) / u[2]) ** 2) / 2) + u[3]


def lost_peak(rng):
    """It starts so far from the data that the model underflows."""
    case = FAMILIES["peak"].draw(rng)
    return case._replace(
        start=case.start + np.eye(4)[1] * rng.choice([-1, 1]) * rng.uniform(12, 100)
    )


def distance_to_a_fit(u, t, y):
    """From far off, a dip at either end of the data is a minimum too. SciPy must confirm it."""
    tight = dict.fromkeys(["xtol", "ftol", "gtol"], 1e-15)
    fit = scipy.optimize.least_squares(lambda u: peak(np, u, t) - y, u, "cs", **tight)
    return np.max(abs(fit.x - u)) if np.linalg.cond(fit.jac) < 1e6 else np.inf


def likelihood(rng):
    sample = rng.normal(1, rng.uniform(0.5, 2), 40)
    answer = np.array([sample.mean(), np.log(sample.std())])
    away = np.array([rng.choice([0, 1]) * rng.normal(), rng.uniform(-8, 3)])
    return Case(answer, answer + away, (sample,))


def negative_log_likelihood(u, sample):
    return jnp.sum(u[1] + ((sample - u[0]) * jnp.exp(-u[1])) ** 2 / 2)


def convex(dim, bounded=False):
    """A quadratic plus softplus terms plus a constant. Some entries of the answer are zero."""

    def draw(rng):
        kappa = 10 ** rng.uniform(0, 3)
        A = reference.spd_matrix(np.geomspace(1 / kappa, 1, dim), rng.integers(2**31))
        B = rng.normal(size=(3, dim)) / dim**0.5
        u = rng.normal(size=dim) * (rng.random(dim) < 0.8)
        tilt, start, bounds = B.T @ (1 / (1 + np.exp(-B @ u))), rng.normal(size=dim), None
        if bounded:
            side = rng.choice([-1, 0, 1], dim)
            tilt += side * rng.uniform(0.1, 1, dim)
            bounds = np.where(side < 0, u, -np.inf), np.where(side > 0, u, u + 9)
        constant = np.array(rng.choice([0.0, 100.0]))
        return Case(
            u, start * rng.choice([0, 1]), (A, B, u, tilt, constant), bounds, 4 + kappa**0.5
        )

    def fn(u, A, B, centre, tilt, constant):
        error = u - centre
        return error @ A @ error / 2 + jnp.sum(jax.nn.softplus(B @ u)) - tilt @ u + constant

    return Family(draw, fn)


def separate(rng):
    """Terms that share nothing, with weights as far apart as those of any units."""
    u = rng.normal(size=4)
    return Case(
        u, np.where(rng.random(4) < 0.3, u, rng.normal(size=4)), (u, 10 ** rng.uniform(-2, 2, 4))
    )


FAMILIES = {
    "peak": curve(peak, [1, 1, 1, 0.3], [0.5, 0.8, 0.4, 0.3]),
    "lost peak": Family(lost_peak, lambda u, t, y: peak(jnp, u, t) - y, lambda u: abs(u)),
    "saturation": curve(lambda xp, u, t: u[0] * (1 - xp.exp(-3 * u[1] * t)), [1, 1], [0.7, 0.7]),
    "sigmoid": curve(
        lambda xp, u, t: u[0] / (1 + xp.exp(4 * u[1] - 9 * u[2] * t)), [1, 1, 1], [0.6, 0.4, 0.4]
    ),
    "redundant": curve(
        lambda xp, u, t: u[0] * u[1] * xp.exp(-2 * u[2] * t) + (u[3] + u[4]) * xp.sin(9 * t),
        [1, 1, 1, 1, 1],
        [0.4, 0.4, 0.4, 0.5, 0.5],
        lambda u: np.array([u[0] * u[1], u[2], u[3] + u[4]]),
    ),
    "likelihood": Family(likelihood, negative_log_likelihood),
    "separate": Family(separate, lambda u, centre, weights: weights * (u - centre)),
    "convex 6": convex(6),
    "convex 30": convex(30),
    "convex 80": convex(80),
    "box 8": convex(8, bounded=True),
}


def _residuals(fn):
    return lambda x, offset, unit, *data: fn((x - offset) / unit, *data)


def _total(fn):
    def total(*arguments):
        found = _residuals(fn)(*arguments)
        return jnp.sum(found**2) if found.ndim else found

    return total


def outcome(status, is_right):
    if status == jaxgd.Status.CONVERGED:
        return "right" if is_right else "false CONVERGED"
    return "right, called a failure" if is_right else "failed, and said so"


def run(seed, dtype):
    """The name, the outcome and the solution, for each default that suits this seed's problem."""
    rng, name = np.random.default_rng(seed), list(FAMILIES)[seed % len(FAMILIES)]
    family = FAMILIES[name]
    case, single = family.draw(rng), dtype == np.float32
    dim = len(case.answer)
    unit = (10 ** rng.uniform(-9, 9, dim)).astype(dtype)
    offset = rng.choice([0, 0, -1, 1], dim) * unit * 10 ** rng.uniform(0, 4 if single else 9, dim)
    offset = offset.astype(dtype)
    args = offset, unit, *(part.astype(dtype) for part in case.data)

    def placed(u):
        return (offset + unit * u).astype(dtype)

    grain = np.max(np.spacing(abs(placed(case.answer))) / unit)
    box = None if case.bounds is None else jaxgd.sets.box(*map(placed, case.bounds))
    problems = {name: jaxgd.objective(_total(family.fn), placed(case.start), args)}
    if jax.eval_shape(family.fn, case.answer.astype(dtype), *args[2:]).ndim:
        fit = jaxgd.nonlinear_least_squares(_residuals(family.fn), placed(case.start), args)
        problems[f"{name}, as residuals"] = fit
    for label, problem in problems.items():
        solution = jaxgd.solve(problem, constraint=box)
        u = (np.asarray(solution.x, float) - offset) / unit
        error = np.max(abs(family.identified(u) - family.identified(case.answer)))
        if name == "lost peak" and solution.status == jaxgd.Status.CONVERGED:
            error = distance_to_a_fit(u, *case.data)
        is_right = error <= (3e-3 if single else 1e-6) + case.leverage * grain
        yield label, outcome(solution.status, is_right), solution, error


def counts(seeds, dtype, show=lambda *_: None):
    found = collections.Counter()
    with jax.enable_x64(dtype == np.float64):
        for seed in seeds:
            for label, result, solution, error in run(seed, dtype):
                found[result] += 1
                if result != "right" and not (result.startswith("failed") and "lost" in label):
                    show(f"  seed {seed}, {label}: {result} ({error:.1e}). {solution.message}")
    return found


if __name__ == "__main__":
    count, first = (int(word) for word in [*sys.argv[1:], 0][:2])
    for precision in (np.float32, np.float64):
        print(precision.__name__, dict(counts(range(first, first + count), precision, print)))
