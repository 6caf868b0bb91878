"""The five things that gradient descent can do to one eigenmode."""

from _figures import plt, save

import jaxgd
from jaxgd.theory import Regime, mode_regimes

errors = {}
axes = plt.subplots(1, 5, figsize=(12, 2.8), sharey=True)[1]
for step_size, ax in zip((0.3, 1, 1.7, 2, 2.1), axes, strict=True):
    method = jaxgd.gd(step_size)
    name = Regime(mode_regimes(method, 1)).name.lower().replace("_", " ")
    errors[name] = jaxgd.solve(jaxgd.quadratic([1], x0=[1]), method, steps=10, history="x").history[
        "x"
    ][:, 0]
    ax.axhline(0, color="0.75", linewidth=0.7)
    ax.plot(errors[name], "o-", markersize=4)
    ax.set(title=f"αλ = {step_size}: {name}", xlabel="step", xticks=[0, 5, 10])
axes[0].set_ylabel("error")
save("regimes")
