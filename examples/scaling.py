"""Steps grow as κ for gradient descent and as √κ with momentum, whatever the dimension."""

import numpy as np
from _figures import plt, save

import jaxgd

families = {
    "gradient descent": jaxgd.gd,
    "heavy ball": jaxgd.heavy_ball,
    "Chebyshev": jaxgd.chebyshev,
}
runs = jaxgd.sweep(
    jaxgd.conditioned_quadratic,
    lambda family, kappa: jaxgd.tuned(family, 1 / kappa, 1),
    {"family": families, "kappa": np.geomspace(10, 1e4, 10), "dim": [4, 400]},
    tol=1e-10,
    max_steps=10**6,
)
slopes = {}
ax = plt.subplots(figsize=(6.5, 4.5))[1]
for name in families:
    small, large = runs.steps.sel(family=name).T
    slopes[name] = np.polyfit(np.log(runs.kappa), np.log(small), 1)[0]
    (line,) = ax.loglog(runs.kappa, small, label=f"{name}, slope {slopes[name]:.2f}")
    ax.loglog(runs.kappa, large, "o", color=line.get_color())
ax.set(xlabel="condition number κ", ylabel="steps to 1e-10", title="lines: 4 unknowns; dots: 400")
ax.legend()
save("scaling")
