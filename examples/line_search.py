"""A line search needs no L and takes fewer steps than 1/L does, but each step costs more."""

import numpy as np
from _figures import plt, save

import jaxgd

problem = jaxgd.conditioned_quadratic(100, dim=20, x0=np.linspace(-3, 3, 20))
rules = {"fixed 1/L": 1.0, "backtracking": jaxgd.backtracking(), "doubling": jaxgd.doubling()}
left, right = plt.subplots(1, 2, figsize=(10, 4), sharey=True)[1]
runs = {}
for name, rule in rules.items():
    runs[name] = jaxgd.solve(
        problem, jaxgd.gd(rule), tol=1e-8, history=["grad_norm", "function_evaluations"]
    )
    history = runs[name].history
    left.semilogy(history["step"], history["grad_norm"], label=name)
    right.semilogy(history["function_evaluations"], history["grad_norm"])
left.set(xlabel="steps", ylabel="gradient norm")
right.set(xlabel="evaluations of f")
left.legend()
save("line_search")
