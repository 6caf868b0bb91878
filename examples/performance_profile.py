"""Five methods on ten regressions, three of them tuned for each, as a performance profile."""

import itertools

import numpy as np
import optax
from _figures import plt, save

import jaxgd
from jaxgd import plot

rng = np.random.default_rng(0)
problems = {}
for spread, rows in itertools.product([1.5, 4, 10, 30, 100], [12, 40]):
    X = np.zeros((40, 10))  # problems of one shape share their compiled code
    X[:rows] = rng.normal(size=(rows, 10)) * np.geomspace(1, spread, 10)
    y = X @ rng.normal(size=10)
    problems[f"{rows} rows, columns up to {spread}×"] = jaxgd.least_squares(X, y)

methods = {
    "gradient descent": jaxgd.gd,  # a constructor is tuned
    "Nesterov": jaxgd.nesterov,
    "Adam": optax.adam,
    "Barzilai-Borwein": jaxgd.gd(jaxgd.barzilai_borwein()),  # a method is run as given
    "backtracking": jaxgd.gd(jaxgd.backtracking()),
}
results = jaxgd.compare(problems, methods, tol=1e-6, max_steps=1000)
is_solved = results.status == jaxgd.Status.CONVERGED
print(results.gradient_evaluations.where(is_solved).to_pandas().to_string())

figure, ax = plt.subplots(figsize=(6.4, 4.8))
plot.performance_profile(results, ax)
save("performance_profile")
