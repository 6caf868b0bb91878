"""scikit-learn's 8×8 digits, split once, and a small network for them."""

from typing import Any

import jax
import optax
from flax import linen
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

_images, _labels = load_digits(return_X_y=True)
_parts = train_test_split(_images / 16, _labels, test_size=0.25, random_state=0)
TRAIN, VALIDATION = tuple(_parts[::2]), tuple(_parts[1::2])


def cross_entropy(logits: Any, labels: Any) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def flax_network(width: int) -> tuple[Any, Any]:
    """The function from parameters and images to logits, and its first parameters."""
    model = linen.Sequential([linen.Dense(width), linen.tanh, linen.Dense(10)])
    return model.apply, optax.tree.cast(model.init(jax.random.key(0), TRAIN[0]), float)
