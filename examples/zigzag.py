"""The worse the conditioning, the more gradient descent zigzags, even with its best step."""

from _figures import plt, save

import jaxgd

paths = {}
axes = plt.subplots(1, 3, figsize=(11, 4))[1]
for kappa, ax in zip((1, 10, 20), axes, strict=True):
    problem, best = jaxgd.quadratic([1, kappa], x0=[2, 1]), jaxgd.tuned(jaxgd.gd, 1, kappa)
    run = jaxgd.solve(problem, best, tol=1e-2, max_steps=100, history="x")
    paths[kappa] = run.history["x"][: run.steps + 1]
    jaxgd.plot.paths({f"steps: {run.steps}": run}, ax).set_title(f"κ = {kappa}")
save("zigzag")
