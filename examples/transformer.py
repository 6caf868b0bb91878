"""Learning rate × weight decay × seed for a transformer: prune, then train the winner further."""

from typing import Any

import jax
import numpy as np
import optax
from _figures import save
from _transformer import HELD_OUT, TRAIN, init, loss
from matplotlib import pyplot as plt

import jaxgd

jax.config.update("jax_enable_x64", False)


def problem(seed: Any) -> Any:
    return jaxgd.objective(loss, init(seed), args=(TRAIN,), batch_size=16, seed=seed)


def adamw(peak: float, decay: float) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(0, peak, 10, 200, end_value=peak / 10)
    return optax.adamw(schedule, weight_decay=decay)


grid = {"peak": np.geomspace(1e-3, 0.3, 6), "decay": [0.01, 0.1, 1.0], "seed": [0, 1]}
metrics = {"held_out": lambda params: loss(params, HELD_OUT)}
options = {"metrics": metrics, "history": jaxgd.History("held_out", every=10)}
runs = jaxgd.sweep(problem, adamw, grid, steps=200, prune=jaxgd.halving("held_out"), **options)
cell = jaxgd.best(runs, "held_out").sel(seed=0)
winner = jaxgd.solve_cell(problem, adamw, grid, cell, **options)
longer = jaxgd.solve(*winner.origin, steps=600, resume=winner, **options)
print(f"peak {cell.peak:.2g}, decay {cell.decay:.2g}: held out {longer.metrics['held_out']:.3f}")

_, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2))
jaxgd.plot.curves(runs, left, metric="held_out", by="peak").set_title("The pruned sweep")
jaxgd.plot.convergence({"continued": longer, "in the sweep": winner}, right, metric="held_out")
right.set_title("Its winner")
save("transformer")
