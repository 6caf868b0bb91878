"""Entropic descent: Polyak's step against every constant one, and the pull towards small ‖x‖₁."""

import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.special
from _figures import plt, save

import jaxgd

rng = np.random.default_rng(0)
A, sparse = rng.normal(size=(20, 50)), np.r_[rng.uniform(0.5, 2, 4), np.zeros(46)]
problem, goal = (
    jaxgd.linear_system(A, A @ sparse),
    {"until": {"value": 1e-10}, "max_steps": 200_000},
)
first, left, right = plt.subplots(1, 3, figsize=(14, 4.2))[1]

# The value jumps about, but the divergence from the solution falls at every step.
run = jaxgd.solve(problem, jaxgd.entropic(), steps=500, history=["x", "value"])
jaxgd.assert_bregman_decrease(problem, run, sparse)
divergence = scipy.special.kl_div(sparse, np.asarray(run.history["x"])).sum(axis=1)
R, k = divergence[0], np.arange(1, 502)
first.loglog(k, divergence, label="D(z, x)")
first.loglog(k, run.history["value"], linewidth=0.7, label="f")
first.loglog(
    k,
    4 * R * (R + sparse.sum()) * np.sum(A**2, axis=0).max() / k,
    "--",
    label="bound on the least f",
)
first.set(xlabel="steps + 1", title="Polyak's step")
first.legend()

runs = jaxgd.sweep(problem, jaxgd.entropic, {"step_size": np.geomspace(1e-3, 0.1, 40)}, **goal)
constant = runs.steps.where(runs.status == jaxgd.Status.CONVERGED)
left.loglog(runs.step_size, constant, "ko", markersize=4, label="constant step")
adaptive = {
    "Polyak": jaxgd.entropic(),
    "Hadamard+": jaxgd.hadamard(),
    "backtracking": jaxgd.entropic(jaxgd.backtracking()),
}
steps = {name: int(jaxgd.solve(problem, method, **goal).steps) for name, method in adaptive.items()}
for name, count in steps.items():
    left.plot(runs.step_size[[0, -1]], [count] * 2, label=f"{name}: {count:,}")
left.set(
    xlabel="step size",
    ylabel="steps to f ≤ 1e-10",
    title=f"Best constant step: {int(constant.min()):,} steps",
)
left.legend()

b = A @ rng.uniform(0, 1, 50)
least = scipy.optimize.linprog(np.ones(50), A_eq=A, b_eq=b).fun
limits = jaxgd.sweep(
    lambda start: jaxgd.linear_system(A, b, x0=jnp.full(50, start)),
    jaxgd.entropic(),
    {"start": np.geomspace(1e-10, 1e-1, 10)},
    metrics={"l1": jnp.sum},
    **goal,
)
gaps = limits.l1 / least - 1
right.loglog(limits.start, gaps, "o-")
right.set(
    xlabel="every entry of x₀",
    ylabel="‖x‖₁ above the least, relative",
    title="Against a linear program",
)
save("entropic")
