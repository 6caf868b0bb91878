"""California Housing (Pace and Barry, 1997): what conditioning costs, and a bound on the norm."""

import numpy as np
import pandas as pd
from _figures import data_file, plt, save

import jaxgd

table = pd.read_csv(data_file("california_housing.csv"))
X, y = table[["MedInc", "HouseAge", "AveRooms", "AveBedrms"]], table["MedHouseVal"]
raw = jaxgd.least_squares(X, y)
settings = {
    "raw": (raw, None),
    "Jacobi": (raw, "jacobi"),
    "Jacobi, centred columns": (jaxgd.least_squares(X - X.mean(), y), "jacobi"),
    "z-scored columns": (jaxgd.least_squares((X - X.mean()) / X.std(ddof=0), y), None),
    "standardized, with intercept": (
        jaxgd.standardize(jaxgd.least_squares(X, y, intercept=True)),
        None,
    ),
}
left, right = plt.subplots(1, 2, figsize=(11, 4.2))[1]
steps = {}
for name, (problem, M) in settings.items():
    spectrum = jaxgd.spectrum(problem, preconditioner=M)
    method = jaxgd.tuned(jaxgd.gd, spectrum.min, spectrum.max)
    method = method if M is None else jaxgd.preconditioned(method, M)
    distance = jaxgd.solve(problem, method, steps=100_000, history="distance").history["distance"]
    steps[name] = int(np.argmax(distance <= 1e-3 * distance[0]))
    label = f"{name}: κ = {spectrum.kappa:,.0f}, {steps[name]:,} steps"
    left.loglog(
        np.arange(1, steps[name] + 1), distance[1 : steps[name] + 1] / distance[0], label=label
    )
left.set(xlabel="steps of gradient descent", ylabel="relative error", ylim=(2e-5, 2))
left.legend(loc="lower left")

L = jaxgd.spectrum(raw).max
bounded = jaxgd.sweep(
    raw,
    lambda radius: jaxgd.projected(jaxgd.nesterov(1 / L, 0.98), jaxgd.sets.ball(radius)),
    {"radius": np.linspace(0.02, 1.3, 40)},
    keep_params=True,
    max_steps=100_000,
)
right.plot(bounded.radius, bounded.x, label=list(X))
right.set(xlabel="bound on ‖w‖", ylabel="coefficient")
right.legend()
save("california")
