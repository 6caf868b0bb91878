"""Heavy ball for κ = 25: its rate on quadratics, where it is certified, and where it cycles.

The function that it cycles on has curvature 25, but 1 between x = 1 and x = 2 (Lessard, Recht and
Packard, 2016). It lies in the same class as the quadratic, and so no cycling run can be certified.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from _figures import plt, save

import jaxgd
from jaxgd import plot

MU = 1 / 25
LAP = 2520  # a multiple of every period up to 10
grid = {"momentum": np.linspace(0, 0.98, 50), "step_size": np.linspace(0.05, 4, 80)}
quadratic = jaxgd.quadratic([MU, 1], x0=[1, 1])
runs = jaxgd.sweep(quadratic, jaxgd.heavy_ball, grid, steps=600)


def piecewise(x: Any) -> Any:
    return (x**2 - (1 - MU) * (jnp.maximum(x - 1, 0) ** 2 - jnp.maximum(x - 2, 0) ** 2)) / 2


def from_start(start: float) -> Any:
    return jaxgd.objective(piecewise, start)


starts = {"start": np.geomspace(2.2, 40, 16) * (-1) ** np.arange(16)}
laps = {"steps": 2 * LAP, "history": jaxgd.History("x", every=LAP)}
x = jaxgd.sweep(from_start, jaxgd.heavy_ball, grid | starts, **laps).history_x
returns = (abs(x[..., 2] - x[..., 1]) < 1e-6) & (abs(x[..., 2]) > 0.01)
cycles = returns.any("start") & (runs.predicted_rate < 0.9999)
rows, columns = np.nonzero(cycles.values)

figure, ax = plt.subplots(figsize=(6.8, 5.6))
tuned = jaxgd.tuned(jaxgd.heavy_ball, MU, 1)
dots = {"color": "white", "mec": "black", "mew": 0.3, "ms": 2.8, "label": "a run cycles"}
ax.plot(runs.step_size[columns], runs.momentum[rows], "o", **dots)
ax.plot(
    tuned.step_size,
    tuned.momentum,
    "*",
    color="w",
    mec="k",
    ms=13,
    zorder=3,
    label="Polyak's tuning",
)
plot.phase_diagram(runs, ax, metric="rate", certified=True)
ax.set_xlabel("step size αL")
figure.axes[1].set_ylabel("measured rate ρ on a quadratic")
save("worst_case")
