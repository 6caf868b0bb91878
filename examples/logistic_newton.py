"""Newton's method doubles its digits at each step, on three sets from LIBSVM (Chang and Lin)."""

from _figures import data_file, plt, save
from sklearn.datasets import load_svmlight_file

import jaxgd

ax = plt.subplots(figsize=(7, 4.5))[1]
optima = {}
for name in ("heart_scale", "a1a", "mushrooms"):
    X, y = load_svmlight_file(data_file(f"libsvm/{name}"))
    run = jaxgd.solve(
        jaxgd.logistic(X, y, l2=1 / len(y)), jaxgd.newton(), max_steps=20, history=True
    )
    optima[name] = float(run.value)
    ax.semilogy(run.history["grad_norm"], "o-", label=f"{name}: f* = {run.value:.12f}")
ax.set(xlabel="Newton steps", ylabel="gradient norm")
ax.legend()
save("logistic_newton")

unpenalised = jaxgd.solve(jaxgd.logistic(X, y))
print("mushrooms without a penalty:", unpenalised.message)
