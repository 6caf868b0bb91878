"""The worse the conditioning, the more gradient descent zigzags, even with its best step."""

import numpy as np
from _figures import plt, save

import jaxgd

u, v = np.meshgrid(np.linspace(-0.5, 2.5, 200), np.linspace(-1.3, 1.3, 200))
paths = {}
for kappa, ax in zip((1, 10, 20), plt.subplots(1, 3, figsize=(11, 3.6))[1], strict=True):
    problem, best = jaxgd.quadratic([1, kappa], x0=[2, 1]), jaxgd.tuned(jaxgd.gd, 1, kappa)
    run = jaxgd.solve(problem, best, tol=1e-2, max_steps=100, history="x")
    paths[kappa] = run.history["x"][: run.steps + 1]
    ax.contour(u, v, np.sqrt(u**2 + kappa * v**2), 12, colors="0.75", linewidths=0.7)
    ax.plot(*paths[kappa].T, "o-", markersize=3, linewidth=1)
    ax.set(title=f"κ = {kappa}, steps: {run.steps}", aspect="equal", xlabel="x₁", ylabel="x₂")
save("zigzag")
