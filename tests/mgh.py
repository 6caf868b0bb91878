"""Sums of squares from Moré, Garbow and Hillstrom, "Testing unconstrained optimization software".

Each entry has the residuals, the standard start, and the published values of the minima.
"""

import jax.numpy as jnp
import numpy as np

BARD = [0.14, 0.18, 0.22, 0.25, 0.29, 0.32, 0.35, 0.39, 0.37, 0.58, 0.73, 0.96, 1.34, 2.1, 4.39]
KOWALIK = [0.1957, 0.1947, 0.1735, 0.16, 0.0844, 0.0627, 0.0456, 0.0342, 0.0323, 0.0235, 0.0246]


def count(n):
    return np.arange(1.0, n + 1)


def rosenbrock(x):
    return 10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]


def freudenstein_roth(x):
    a, b = x
    return a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b


def powell_badly_scaled(x):
    return 1e4 * x[0] * x[1] - 1, jnp.exp(-x).sum() - 1.0001


def brown_badly_scaled(x):
    return x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2


def beale(x):
    return 1.5 - x[0] * (1 - x[1]), 2.25 - x[0] * (1 - x[1] ** 2), 2.625 - x[0] * (1 - x[1] ** 3)


def jennrich_sampson(x):
    i = count(10)
    return (2 + 2 * i - jnp.exp(i * x[0]) - jnp.exp(i * x[1]),)


def helical_valley(x):
    turn = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + jnp.where(x[0] < 0, 0.5, 0)
    return 10 * (x[2] - 10 * turn), 10 * (jnp.hypot(x[0], x[1]) - 1), x[2]


def bard(x):
    u = count(15)
    return (np.array(BARD) - x[0] - u / ((16 - u) * x[1] + np.minimum(u, 16 - u) * x[2]),)


def box_3d(x):
    t = count(10) / 10
    return (jnp.exp(-t * x[0]) - jnp.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t)),)


def powell_singular(x):
    a, b, c, d = x
    return a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2


def wood(x):
    a, b, c, d = x
    valleys = 10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c
    return *valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5


def kowalik_osborne(x):
    u = np.array([4, 2, 1, 0.5, 0.25, 0.167, 0.125, 0.1, 0.0833, 0.0714, 0.0625])
    return (np.array(KOWALIK) - x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3]),)


def brown_dennis(x):
    t = count(20) / 5
    return ((x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2,)


def watson(x):
    powers = np.vander(count(29) / 29, len(x), increasing=True)
    slope = powers[:, :-1] @ (count(len(x) - 1) * x[1:])
    return slope - (powers @ x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1


def penalty_1(x):
    return 1e-5**0.5 * (x - 1), x @ x - 0.25


def variably_dimensioned(x):
    total = count(len(x)) @ (x - 1)
    return x - 1, total, total**2


def trigonometric(x):
    return (len(x) - jnp.cos(x).sum() + count(len(x)) * (1 - jnp.cos(x)) - jnp.sin(x),)


def broyden_tridiagonal(x):
    padded = jnp.pad(x, 1)
    return ((3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1,)


PROBLEMS = {
    "rosenbrock": (rosenbrock, [-1.2, 1], [0]),
    "freudenstein_roth": (freudenstein_roth, [0.5, -2], [0, 48.9842]),
    "powell_badly_scaled": (powell_badly_scaled, [0, 1], [0]),
    "brown_badly_scaled": (brown_badly_scaled, [1, 1], [0]),
    "beale": (beale, [1, 1], [0]),
    "jennrich_sampson": (jennrich_sampson, [0.3, 0.4], [124.362]),
    "helical_valley": (helical_valley, [-1, 0, 0], [0]),
    "bard": (bard, [1, 1, 1], [8.21487e-3]),
    "box_3d": (box_3d, [0, 10, 20], [0]),
    "powell_singular": (powell_singular, [3, -1, 0, 1], [0]),
    "wood": (wood, [-3, -1, -3, -1], [0]),
    "kowalik_osborne": (kowalik_osborne, [0.25, 0.39, 0.415, 0.39], [3.07505e-4]),
    "brown_dennis": (brown_dennis, [25, 5, -5, -1], [85822.2]),
    "watson": (watson, np.zeros(9), [1.39976e-6]),
    "extended_rosenbrock": (rosenbrock, np.tile([-1.2, 1], 50), [0]),
    "penalty_1": (penalty_1, count(10), [7.08765e-5]),
    "variably_dimensioned": (variably_dimensioned, 1 - count(10) / 10, [0]),
    "trigonometric": (trigonometric, np.full(10, 0.1), [0, 2.79506e-5]),
    "broyden_tridiagonal": (broyden_tridiagonal, np.full(30, -1), [0]),
}
MINIMISERS = {"powell_badly_scaled": [1.098159e-5, 9.106147], "brown_badly_scaled": [1e6, 2e-6]}


def loss(name):
    return lambda x: sum(jnp.sum(part**2) for part in PROBLEMS[name][0](x))


def is_solved(name, value):
    return any(abs(value - least) <= 1e-5 * least + 1e-10 for least in PROBLEMS[name][2])
