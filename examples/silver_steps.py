"""Silver steps have no momentum, yet their cost grows more slowly with κ than a constant step's."""

import numpy as np
from _figures import plt, save

import jaxgd

PERIOD, TOL = 1024, 1e-8
kappas = np.geomspace(10, 1e4, 13)
methods = {
    "gradient descent, best step": lambda kappa: jaxgd.tuned(jaxgd.gd, 1 / kappa, 1),
    "silver steps, period 16": lambda kappa: jaxgd.gd(jaxgd.silver(1 / kappa, 1, 16)),
    f"silver steps, period {PERIOD:,}": lambda kappa: jaxgd.gd(jaxgd.silver(1 / kappa, 1, PERIOD)),
    "Nesterov, textbook": lambda kappa: jaxgd.tuned(jaxgd.nesterov, 1 / kappa, 1, textbook=True),
}
runs = jaxgd.sweep(
    jaxgd.conditioned_quadratic,
    lambda make, kappa: make(kappa),
    {"make": methods, "kappa": kappas},
    tol=TOL,
    max_steps=200_000,
)
print(jaxgd.assert_contraction(runs))

figure, ax = plt.subplots(figsize=(6.4, 4.6))
slopes = {}
for (name, make), marker in zip(methods.items(), "os^D", strict=True):
    forecast = []
    for kappa in kappas:
        eigenvalues = np.geomspace(1 / kappa, 1, 32)  # the starting gradient has these entries too
        forecast.append(jaxgd.theory.forecast_steps(make(kappa), eigenvalues, TOL, eigenvalues))
    steps = runs.steps.sel(make=name)
    slopes[name] = np.polyfit(np.log(kappas[6:]), np.log(steps[6:]), 1)[0]
    (dots,) = ax.loglog(kappas, steps, marker, markersize=5, label=name)
    ax.loglog(kappas, forecast, color=dots.get_color(), linewidth=1)
    power = rf"$\kappa^{{{slopes[name]:.2f}}}$"
    ax.annotate(power, (kappas[-1], steps[-1]), (7, -3), textcoords="offset points", fontsize=11)
    print(f"{name}: the steps grow as κ^{slopes[name]:.2f}")
ax.plot([], [], color="0.3", linewidth=1, label="predicted")
ax.set(
    xlabel="condition number κ", ylabel=r"steps to $\|g\| \leq 10^{-8}\,\|g_0\|$", xlim=(8, 2.4e4)
)
ax.legend(frameon=False)
save("silver_steps")
