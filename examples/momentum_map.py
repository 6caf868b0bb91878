"""Measured rates over step size and momentum on one mode, and where it starts to oscillate."""

import numpy as np
from _figures import plt, save

import jaxgd

beta = np.linspace(0.005, 0.995, 100)
grid = {"momentum": beta, "step_size": np.linspace(0.01, 4, 200)}
# For each method: the step sizes between which the roots are complex, and the edge of stability.
curves = {
    jaxgd.heavy_ball: ((1 - beta**0.5) ** 2, (1 + beta**0.5) ** 2, 2 * (1 + beta)),
    jaxgd.nesterov: (((1 - beta) / (1 + beta)) ** 2, beta**0, 2 * (1 + beta) / (1 + 2 * beta)),
}
figure, axes = plt.subplots(1, 2, figsize=(10, 4.4), sharey=True)
maps = {}
for (method, (first, last, edge)), title, ax in zip(
    curves.items(), ("Heavy ball", "Nesterov"), axes, strict=True
):
    runs = maps[method] = jaxgd.sweep(jaxgd.quadratic([1], x0=[1]), method, grid, tol=1e-6)
    mesh = ax.pcolormesh(
        runs.step_size, beta, runs.rate.where(runs.rate < 1), vmin=0, vmax=1, cmap="viridis_r"
    )
    ax.plot(first, beta, "w--", last, beta, "w--")
    ax.plot(edge, beta, "k")
    ax.set(title=title, xlabel="αλ", facecolor="0.8")
axes[0].set_ylabel("momentum β")
figure.colorbar(mesh, ax=axes, label="measured rate ρ")
figure.suptitle("Between the dashed lines the error oscillates; in the grey it grows")
save("momentum_map")
