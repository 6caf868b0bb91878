"""Networks on scikit-learn's digits, in plain JAX."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxgd


def _loss(layers: Any, images: Any, labels: Any) -> Any:
    for weights, bias in layers[:-1]:
        images = jnp.tanh(images @ weights + bias[None])
    logits = images @ layers[-1][0] + layers[-1][1][None]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def network(*hidden: int, rows: int = 200) -> jaxgd.Problem:
    """Cross-entropy of a tanh network with these hidden widths, on the first `rows` images."""
    rng, (images, labels) = np.random.default_rng(0), load_digits(return_X_y=True)
    layers = [
        (rng.normal(size=(n, m)) / n**0.5, np.zeros(m))
        for n, m in itertools.pairwise([64, *hidden, 10])
    ]
    return jaxgd.objective(_loss, layers, args=(images[:rows] / 16, labels[:rows]))
