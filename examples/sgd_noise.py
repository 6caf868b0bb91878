"""SGD's edge of stability and its noise floor over step and batch size, measured and predicted."""

import numpy as np
from _figures import plt, save
from matplotlib.colors import LogNorm

import jaxgd

rng = np.random.default_rng(0)
X = rng.normal(size=(2000, 10)) * np.geomspace(0.5, 1, 10)
y = X @ rng.normal(size=10) + rng.normal(size=2000)


def problem(batch_size: int, seed: int = 0) -> jaxgd.Problem:
    return jaxgd.least_squares(X, y, batch_size=batch_size, seed=seed)


sizes, steps = [1, 2, 4, 8, 16, 32, 64], np.geomspace(0.01, 3, 48)
grid = {"batch_size": sizes, "step_size": steps, "seed": np.arange(64)}
runs = jaxgd.sweep(problem, jaxgd.gd, grid, steps=2000)
print(jaxgd.assert_contraction(runs))
edges = runs.max_stable_step.isel(step_size=0).values
critical = jaxgd.theory.mean_square(jaxgd.gd(0.01), problem(1)).critical_batch_size
gap = (runs.value - runs.optimal_value).mean("seed", skipna=False)
gap = gap.where((runs.status == jaxgd.Status.COMPLETED).all("seed"))

figure, (left, right) = plt.subplots(1, 2, figsize=(10.5, 4.3))
colours = {"norm": LogNorm(1e-3, 1e2), "cmap": "viridis", "rasterized": True}
step_edges = steps[0] * (steps[1] / steps[0]) ** np.arange(-0.5, len(steps))
mesh = left.pcolormesh(step_edges, 2.0 ** np.arange(-0.5, len(sizes)), gap, **colours)
figure.colorbar(mesh, ax=left, extend="both", pad=0.02)
left.plot(edges, sizes, "o-", color="black", markerfacecolor="white", label="predicted edge")
left.axvline(2 / jaxgd.spectrum(jaxgd.least_squares(X, y)).max, color="black", ls=":", label="2/L")
left.axhline(critical, color="white", linestyle="--", label="critical batch size")
left.set(xscale="log", yscale="log", xlabel="step size α", ylabel="batch size", facecolor="0.85")
left.set_yticks(sizes, sizes)
left.tick_params(axis="y", which="minor", left=False)
left.text(1.05, 1, "diverged", ha="center", va="center")
left.legend(loc="upper left", facecolor="0.85", framealpha=1)

for size, marker, colour in zip((1, 4, 16, 64), "os^D", ("C0", "C1", "C4", "C3"), strict=True):
    own = {"batch_size": size}
    right.loglog(
        steps, gap.sel(own), marker, color=colour, markersize=4, label=f"batch size {size}"
    )
    fine = edges[sizes.index(size)] * (1 - np.geomspace(1e-3, 0.2, 8))[::-1]
    near = [jaxgd.theory.mean_square(jaxgd.gd(step), problem(size)).noise_floor for step in fine]
    far = runs.noise_floor.sel(own).sel(step_size=slice(fine[0]))
    right.loglog([*far.step_size, *fine], [*far, *near], color=colour, linewidth=1)
right.plot([], [], color="0.3", linewidth=1, label="predicted floor")
right.set(xlabel="step size α", ylabel="$f - f^*$", ylim=(1e-4, 1e2), title="The noise floor")
left.set_title("Mean $f - f^*$ over 64 seeds, after 2,000 steps")
right.legend(frameon=False, loc="lower right")
save("sgd_noise")
