"""Newton's method doubles its digits at each step, on three sets from LIBSVM (Chang and Lin)."""

from _figures import data_file, plt, save
from sklearn.datasets import load_svmlight_file

import jaxgd

runs, optima = {}, {}
for name in ("heart_scale", "a1a", "mushrooms"):
    X, y = load_svmlight_file(data_file(f"libsvm/{name}"))
    problem = jaxgd.logistic(X, y, l2=1 / len(y))
    run = jaxgd.solve(problem, jaxgd.newton(), max_steps=20, history=True)
    runs[f"{name}: f* = {run.value:.6f}"], optima[name] = run, float(run.value)
jaxgd.plot.convergence(runs, plt.subplots(figsize=(9, 5))[1])
save("logistic_newton")

unpenalised = jaxgd.solve(jaxgd.logistic(X, y))
print("mushrooms without a penalty:", unpenalised.message)
