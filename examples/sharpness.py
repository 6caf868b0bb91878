"""Under full-batch gradient descent the sharpness rises until it reaches 2/α, and stays near it."""

from typing import Any

import jax
import jax.numpy as jnp
from _digits import TRAIN, flax_network
from _figures import plt, save

import jaxgd

apply, params = flax_network(16)


def squared_error(params: Any, images: Any, labels: Any) -> Any:
    return jnp.sum((apply(params, images) - jax.nn.one_hot(labels, 10)) ** 2, axis=1).mean() / 2


small = jax.tree.map(lambda leaf: leaf / 10, params)
problem = jaxgd.objective(squared_error, small, args=(TRAIN[0][:200], TRAIN[1][:200]))
runs = jaxgd.sweep(
    problem,
    jaxgd.gd,
    {"step_size": [0.16, 0.2, 0.26]},
    steps=1200,
    metrics={"sharpness": jaxgd.sharpness(problem)},
    history=jaxgd.History("value", "sharpness", every=20),
)

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4))
for alpha in runs.step_size.values:
    run = runs.sel(step_size=alpha)
    (line,) = left.plot(run.iteration, run.history_sharpness, label=f"α = {alpha}")
    left.axhline(2 / alpha, color=line.get_color(), linestyle="--", linewidth=1)
    right.semilogy(run.iteration, run.history_value)
left.set(xlabel="step", ylabel="greatest Hessian eigenvalue", title="Sharpness, and 2/α dashed")
right.set(xlabel="step", ylabel="training loss", title="The loss still falls")
left.legend()
save("sharpness")
