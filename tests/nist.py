"""NIST's Statistical Reference Datasets for regression."""

import re

import jax.numpy as jnp
import numpy as np

POWERS = {"Norris": 1, "Pontius": 2, "Wampler1": 5, "Filip": 10, "Longley": 1, "NoInt1": 1}


def _bump(x, height, centre, width):
    return height * jnp.exp(-((x - centre) ** 2) / width**2)


def _saturation(b, x):
    return b[0] * (1 - jnp.exp(-b[1] * x))


def _chwirut(b, x):
    return jnp.exp(-b[0] * x) / (b[1] + b[2] * x)


def _gauss(b, x):
    return b[0] * jnp.exp(-b[1] * x) + _bump(x, *b[2:5]) + _bump(x, *b[5:])


def _lanczos(b, x):
    return sum(b[i] * jnp.exp(-b[i + 1] * x) for i in (0, 2, 4))


def _rational(b, x):
    top = len(b) // 2 + 1
    return sum(b[i] * x**i for i in range(top)) / (
        1 + sum(b[top + i] * x ** (i + 1) for i in range(top - 1))
    )


def _cycle(x, period, cosine, sine):
    return cosine * jnp.cos(2 * np.pi * x / period) + sine * jnp.sin(2 * np.pi * x / period)


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _saturation,
    "Chwirut1": _chwirut,
    "Chwirut2": _chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": lambda b, x: b[0] + _cycle(x, 12, *b[1:3]) + _cycle(x, *b[3:6]) + _cycle(x, *b[6:]),
    "Eckerle4": lambda b, x: b[0] / b[1] * jnp.exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "Gauss1": _gauss,
    "Gauss2": _gauss,
    "Gauss3": _gauss,
    "Hahn1": _rational,
    "Kirby2": _rational,
    "Lanczos1": _lanczos,
    "Lanczos2": _lanczos,
    "Lanczos3": _lanczos,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * jnp.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * jnp.exp(-x * b[3]) + b[2] * jnp.exp(-x * b[4]),
    "Misra1a": _saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[:, 0] * jnp.exp(-b[2] * x[:, 1]),
    "Rat42": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / np.pi,
    "Thurber": _rational,
}

_BENNETT = {"Bennett5 1", "Bennett5 2"}
_LANCZOS = {f"Lanczos{i} {start}" for i in (1, 2, 3) for start in (1, 2)}
BEYOND_REACH = {
    (True, True): set(),
    (True, False): _BENNETT,
    (False, True): {"MGH10 1"},
    (False, False): {"MGH10 1", "MGH17 1", *_BENNETT, *_LANCZOS},
}
"""The fits that may fail, by whether the solver has the residuals, and whether it has float64."""


def read(folder, name):
    """The predictors, the response, and the table of parameters by column."""
    path = folder / "nist" / f"{name}.dat"
    rows = re.findall(r"^\s+[bB]\d+\s+=?([-+.\dE ]+)$", path.read_text(), re.MULTILINE)
    data = np.loadtxt(path, skiprows=60)
    return data[:, 1:], data[:, 0], np.array([row.split() for row in rows], float).T


def nonlinear(folder, name):
    """The residual as a function of (b, x, y), its data, both starts and the certified values."""
    X, y, (*starts, certified, _) = read(folder, name)
    data = (X, np.log(y)) if name == "Nelson" else (X[:, 0], y)
    return lambda b, x, y: MODELS[name](b, x) - y, data, starts, certified


def digits(x, certified):
    """Of the worst entry."""
    return -np.log10(np.max(abs(np.asarray(x) / certified - 1)) + 1e-17)
