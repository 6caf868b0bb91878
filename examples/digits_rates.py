"""1,000 learning rates for each of three optimizers in one call, picked by validation loss."""

from typing import Any

import numpy as np
import optax
from _digits import TRAIN, VALIDATION, cross_entropy, flax_network
from _figures import plt, save

import jaxgd

apply, params = flax_network(8)


def loss(params: Any, images: Any, labels: Any) -> Any:
    return cross_entropy(apply(params, images), labels)


problem = jaxgd.objective(loss, params, args=(TRAIN[0][:100], TRAIN[1][:100]))
optimizers = {
    "gradient descent": jaxgd.gd,
    "heavy ball, β = 0.9": lambda rate: jaxgd.heavy_ball(rate, 0.9),
    "Adam": optax.adam,
}
runs = jaxgd.sweep(
    problem,
    lambda optimizer, step_size: optimizer(step_size),
    {"optimizer": optimizers, "step_size": np.geomspace(1e-3, 30, 1000)},
    steps=30,
    metrics={"validation_loss": lambda params: loss(params, *VALIDATION)},
)
winners = jaxgd.best(runs, "validation_loss", per="optimizer")
edge = 2 / jaxgd.spectrum(problem, which="max", exact=False).max

for name in optimizers:
    curve, winner = runs.sel(optimizer=name), winners.sel(optimizer=name)
    label = f"{name}: best at {float(winner.step_size):.2g}"
    plt.loglog(curve.step_size, curve.validation_loss, ".", markersize=2, label=label)
    plt.plot(winner.step_size, winner.validation_loss, "ko", markerfacecolor="none")
plt.axvline(edge, color="k", linestyle="--", linewidth=1, label="2/L at the start")
plt.gca().set(xlabel="learning rate", ylabel="validation loss after 30 steps", ylim=(0.3, 10))
plt.legend(markerscale=5, loc="upper left")
save("digits_rates")
