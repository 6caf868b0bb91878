"""NIST's Statistical Reference Datasets for regression."""

import re

import jax.numpy as jnp
import numpy as np

POWERS = {"Norris": 1, "Pontius": 2, "Wampler1": 5, "Filip": 10, "Longley": 1, "NoInt1": 1}


def _bump(x, height, centre, width):
    return height * jnp.exp(-((x - centre) ** 2) / width**2)


MODELS = {
    "Misra1a": lambda b, x: b[0] * (1 - jnp.exp(-b[1] * x)),
    "Chwirut2": lambda b, x: jnp.exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "Rat42": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)),
    "Gauss1": lambda b, x: b[0] * jnp.exp(-b[1] * x) + _bump(x, *b[2:5]) + _bump(x, *b[5:]),
    "Thurber": lambda b, x: jnp.polyval(b[3::-1], x) / (1 + x * jnp.polyval(b[:3:-1], x)),
}


def read(folder, name):
    """The predictors, the response, and the table of parameters by column."""
    path = folder / "nist" / f"{name}.dat"
    rows = re.findall(r"^\s+[bB]\d+\s+=?([-+.\dE ]+)$", path.read_text(), re.MULTILINE)
    data = np.loadtxt(path, skiprows=60)
    return data[:, 1:], data[:, 0], np.array([row.split() for row in rows], float).T


def digits(x, certified):
    """Of the worst entry."""
    return -np.log10(np.max(abs(np.asarray(x) / certified - 1)) + 1e-17)
