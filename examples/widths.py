"""The best learning rate carries over from a narrow network to a wide one, if it is scaled right.

Under the maximal update parametrisation (μP; Yang and Hu), Adam's rate in the hidden and output
layers falls as 1/width. With one rate for all layers, the best one moves with the width.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from _digits import TRAIN, cross_entropy
from _figures import plt, save

import jaxgd
from jaxgd import plot

WIDTHS = [32, 128, 512]


def loss(weights: Any, images: Any, labels: Any) -> Any:
    hidden = jnp.tanh(jnp.tanh(images @ weights["input"]) @ weights["hidden"])
    return cross_entropy(hidden @ weights["output"], labels)


def network(width: int) -> Any:
    rng = np.random.default_rng(0)
    weights = {
        "input": rng.normal(size=(64, width)) / 64**0.5,
        "hidden": rng.normal(size=(width, width)) / width**0.5,
        "output": np.zeros((width, 10)),
    }
    data = TRAIN[0].astype(np.float32), TRAIN[1]
    weights = optax.tree.cast(weights, np.float32)
    return jaxgd.objective(loss, weights, args=data, batch_size=32, evaluation_rows=512)


def adam(learning_rate: float, power: float, width: int) -> Any:
    narrower = optax.scale((WIDTHS[0] / width) ** power)
    scaled = optax.masked(narrower, {"input": False, "hidden": True, "output": True})
    return optax.chain(optax.adam(optax.linear_schedule(learning_rate, 0, 50)), scaled)


grid = {"power": [0.0, 1.0], "width": WIDTHS, "learning_rate": 2.0 ** np.arange(-9, 0)}
runs = jaxgd.sweep(network, adam, grid, steps=50)
best = jaxgd.best(runs, per=["power", "width"]).learning_rate
print(best.to_pandas())

figure, axes = plt.subplots(1, 2, figsize=(9, 4.2), sharey=True)
for ax, power, title in zip(axes, (0, 1), ("One rate for all layers", "μP"), strict=True):
    plot.sensitivity(runs.sel(power=power), ax).set(title=title, ylabel="loss after 50 steps")
save("widths")
