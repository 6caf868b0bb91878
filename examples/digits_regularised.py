"""Learning rate × weight decay × 5 seeds with dropout and batch norm, picked by validation loss."""

from typing import Any

import jax
import numpy as np
import optax
from _digits import TRAIN, VALIDATION, cross_entropy
from _figures import plt, save
from flax import linen

import jaxgd


class Network(linen.Module):
    @linen.compact
    def __call__(self, images: Any, training: bool) -> Any:
        hidden = linen.Dense(32, use_bias=False)(images)
        hidden = linen.relu(linen.BatchNorm(not training, momentum=0.9)(hidden))
        return linen.Dense(10)(linen.Dropout(0.1, deterministic=not training)(hidden))


def loss(params: Any, images: Any, labels: Any, *, key: Any, state: Any) -> Any:
    variables = {"params": params, **state}
    logits, state = Network().apply(variables, images, True, rngs=key, mutable="batch_stats")
    return cross_entropy(logits, labels), state


def predict(params: Any, state: Any) -> Any:
    return Network().apply({"params": params, **state}, VALIDATION[0], False)


def problem(seed: int) -> jaxgd.Problem:
    state = Network().init(jax.random.key(seed), TRAIN[0][:1], False)
    params = state.pop("params")
    return jaxgd.objective(
        loss, params, TRAIN, batch_size=32, takes_key=True, state=state, seed=seed
    )


def adamw(learning_rate: float, weight_decay: float) -> Any:
    return optax.adamw(learning_rate, weight_decay=weight_decay)


grid = {
    "learning_rate": np.geomspace(3e-4, 1, 8),
    "weight_decay": np.geomspace(1e-3, 3, 6),
    "seed": np.arange(5),
}
metrics = {"validation_loss": lambda *model: cross_entropy(predict(*model), VALIDATION[1])}
runs = jaxgd.sweep(problem, adamw, grid, steps=300, metrics=metrics)
winner = jaxgd.best(runs, "validation_loss")
trained = jaxgd.solve_cell(problem, adamw, grid, winner.sel(seed=0), metrics=metrics)
accuracy = np.mean(predict(trained.x, trained.state).argmax(axis=1) == VALIDATION[1])

mean = runs.validation_loss.mean("seed", skipna=False)
mesh = plt.pcolormesh(mean.values.T, norm="log", vmax=3, cmap="viridis_r")
for axis, name in ((plt.gca().xaxis, "learning_rate"), (plt.gca().yaxis, "weight_decay")):
    axis.set_ticks(np.arange(len(grid[name])) + 0.5, [f"{value:.1g}" for value in grid[name]])
    axis.set_label_text(name.replace("_", " "))
place = [np.searchsorted(grid[name], winner[name]) + 0.5 for name in mean.dims]
plt.annotate(f"best:\n{accuracy:.1%}\naccurate", place, ha="center", va="center")
label = "validation loss, mean of 5 seeds"
plt.colorbar(mesh, extend="max", label=label, ticks=[0.2, 0.5, 1, 2], format="%g").minorticks_off()
save("digits_regularised")
