"""Problems with a known answer, and how each library is asked to solve them.

A contender takes a tolerance and returns x. It starts from the data as a user would hold it, so
jaxgd's time includes building its problem. The JAX peers get dense data already on the device.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxopt
import numpy as np
import optax
import optimistix
import scipy.optimize
import scipy.special
from sklearn import datasets, linear_model

import jaxgd
from benchmarks.contenders import peer_jit
from jaxgd import solve, sweep  # by name, or the first call would pay for importing them

Contender = Callable[[float], Any]
_BUDGET = 100_000
_JAXOPT = {"maxiter": _BUDGET, "implicit_diff": False, "unroll": False}


class Workload(NamedTuple):
    answer: Callable[[], np.ndarray]
    contenders: dict[str, Contender]


def _optax(fn: Any, x0: Any, tol: Any, *args: Any) -> Any:
    optimizer, loss = optax.lbfgs(), lambda x: fn(x, *args)

    def step(carry: Any) -> Any:
        x, state = carry
        value, grad = optax.value_and_grad_from_state(loss)(x, state=state)
        update, state = optimizer.update(grad, state, x, value=value, grad=grad, value_fn=loss)
        return x + update, state

    def going(carry: Any) -> Any:
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < _BUDGET // 10) & (optax.tree.norm(grad) > tol))

    return jax.lax.while_loop(going, step, (x0, optimizer.init(x0)))[0]


def _jaxopt(fn: Any, x0: Any, tol: Any, *args: Any) -> Any:
    return jaxopt.LBFGS(fn, tol=tol, **{**_JAXOPT, "maxiter": _BUDGET // 10}).run(x0, *args).params


def _optimistix(kind: Any, fn: Any, x0: Any, tol: Any, *args: Any) -> Any:
    solver, options = kind(tol, tol), {"max_steps": _BUDGET // 10, "throw": False}
    return optimistix.minimise(lambda x, data: fn(x, *data), solver, x0, args, **options).value


JAX_LBFGS = {
    "optax": _optax,
    "jaxopt": _jaxopt,
    "optimistix": partial(_optimistix, optimistix.LBFGS),
    "optimistix BFGS": partial(_optimistix, optimistix.BFGS),
}


def _jax_peers(fn: Any, x0: Any, *args: Any) -> dict[str, Contender]:
    x0, args = jax.device_put((x0, args))
    compiled = {name: jax.jit(partial(run, fn)) for name, run in JAX_LBFGS.items()}
    return {name: lambda tol, run=run: run(x0, tol, *args) for name, run in compiled.items()}


def _scipy(value_and_grad: Any, x0: np.ndarray, tol: float) -> np.ndarray:
    options = {"gtol": tol, "ftol": 0, "maxiter": _BUDGET, "maxfun": _BUDGET}
    return scipy.optimize.minimize(
        value_and_grad, x0, jac=True, method="L-BFGS-B", options=options
    ).x


def _libsvm(name: str) -> tuple[Any, np.ndarray]:
    X, y = datasets.load_svmlight_file(Path(os.environ["JAXGD_DATA"]) / "libsvm" / name)
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    return X, np.where(y == y.max(), 1.0, -1.0)


def logistic_loss(w: Any, X: Any, y: Any) -> Any:
    return jnp.mean(jax.nn.softplus(-y * (X @ w))) + w @ w / (2 * len(y))


def logistic(name: str) -> Workload:
    """l2 = 1/N and no intercept."""
    X, y = _libsvm(name)
    zero = np.zeros(X.shape[1])

    def scikit(solver: str, data: Any, tol: float) -> np.ndarray:
        options = {"solver": solver, "tol": tol, "max_iter": _BUDGET, "fit_intercept": False}
        return linear_model.LogisticRegression(**options).fit(data, y).coef_[0]

    def by_hand(w: np.ndarray) -> tuple[float, np.ndarray]:
        margins = y * (X @ w)
        value = np.logaddexp(0, -margins).sum() + w @ w / 2
        return value / len(y), (w - X.T @ (y * scipy.special.expit(-margins))) / len(y)

    contenders = {
        "jaxgd": lambda _: solve(jaxgd.logistic(X, y, l2=1 / len(y))).x,
        "jaxgd, atol": lambda tol: solve(jaxgd.logistic(X, y, l2=1 / len(y)), atol=tol).x,
        **_jax_peers(logistic_loss, zero, X.toarray(), y),
        "SciPy": partial(_scipy, by_hand, zero),
        "scikit-learn newton-cholesky, dense": partial(scikit, "newton-cholesky", X.toarray()),
    }
    for solver in ("liblinear", "newton-cholesky", "newton-cg"):
        contenders[f"scikit-learn {solver}"] = partial(scikit, solver, X)
    return Workload(partial(scikit, "newton-cholesky", X, 1e-15), contenders)


def lasso(rows: int, columns: int, correlation: float) -> Workload:
    """Gaussian features, each correlated with its neighbour; the weight is 1% of the largest."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    for j in range(1, columns):
        X[:, j] = correlation * X[:, j - 1] + (1 - correlation**2) ** 0.5 * X[:, j]
    w = rng.normal(size=columns) * (rng.uniform(size=columns) < 20 / columns)
    y = X @ w + rng.normal(size=rows)
    weight, on_device = abs(X.T @ y).max() / rows / 100, jax.device_put((X, y))

    def scikit(precompute: bool, tol: float) -> np.ndarray:
        options = {"tol": tol, "max_iter": _BUDGET, "precompute": precompute}
        return linear_model.Lasso(weight, fit_intercept=False, **options).fit(X, y).coef_

    @jax.jit
    def fista(tol: Any, X: Any, y: Any) -> Any:
        solver = jaxopt.ProximalGradient(
            lambda w: jnp.mean((X @ w - y) ** 2) / 2, jaxopt.prox.prox_lasso, tol=tol, **_JAXOPT
        )
        return solver.run(jnp.zeros(columns), weight).params

    penalty = jaxgd.penalties.l1(weight)
    contenders = {
        "jaxgd": lambda _: solve(jaxgd.least_squares(X, y), penalty=penalty).x,
        "jaxgd, atol": lambda tol: solve(jaxgd.least_squares(X, y), penalty=penalty, atol=tol).x,
        "jaxopt": lambda tol: fista(tol, *on_device),
        "scikit-learn": partial(scikit, False),
        "scikit-learn, Gram": partial(scikit, True),
    }
    return Workload(partial(scikit, False, 1e-15), contenders)


def shifted_rosenbrock(x: Any, shift: Any) -> Any:
    x = x - shift
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def rosenbrock(dim: int) -> Workload:
    """The chained form as a plain function, from zero."""
    zero = np.zeros(dim)
    x0, shift = jax.device_put((zero, 0.0))

    def by_hand(x: np.ndarray) -> tuple[float, np.ndarray]:
        return scipy.optimize.rosen(x), scipy.optimize.rosen_der(x)

    contenders = {
        "jaxgd": lambda _: solve(jaxgd.objective(shifted_rosenbrock, x0, (shift,))).x,
        "jaxgd, atol": lambda tol: (
            solve(jaxgd.objective(shifted_rosenbrock, x0, (shift,)), atol=tol).x
        ),
        **_jax_peers(shifted_rosenbrock, zero, 0.0),
        "SciPy": partial(_scipy, by_hand, zero),
    }
    return Workload(partial(np.ones, dim), contenders)


def plain_logistic(name: str) -> Workload:
    """The same loss as `logistic`, with jaxgd too given only the function."""
    answer, contenders = logistic(name)
    X, y = _libsvm(name)
    problem = jaxgd.objective(logistic_loss, np.zeros(X.shape[1]), jax.device_put((X.toarray(), y)))
    ours = {
        "jaxgd": lambda _: solve(problem).x,
        "jaxgd, atol": lambda tol: solve(problem, atol=tol).x,
    }
    return Workload(answer, {**ours, **{name: contenders[name] for name in JAX_LBFGS}})


def many_solves(count: int, dim: int) -> Workload:
    """Rosenbrock's function from zero, with its minimiser moved for each solve."""
    shifts, zero = np.linspace(-0.5, 1, count), jnp.zeros(dim)

    def build(shift: Any) -> Any:
        return jaxgd.objective(shifted_rosenbrock, zero, (shift,))

    def ours(**options: Any) -> np.ndarray:
        return sweep(build, jaxgd.lbfgs(), {"shift": shifts}, keep_params=True, **options).x.values

    contenders = {"jaxgd": lambda _: ours(), "jaxgd, atol": lambda tol: ours(atol=tol)}
    for name, run in JAX_LBFGS.items():
        batched = peer_jit(jax.vmap(partial(run, shifted_rosenbrock, zero), (None, 0)))
        contenders[f"{name}, vmapped"] = lambda tol, batched=batched: batched(tol, shifts)
    return Workload(lambda: np.add.outer(shifts, np.ones(dim)), contenders)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    **{
        f"logistic, {name}": partial(logistic, name) for name in ("heart_scale", "a1a", "mushrooms")
    },
    "lasso, 2,000 × 100, independent": partial(lasso, 2000, 100, 0),
    "lasso, 2,000 × 100, correlated": partial(lasso, 2000, 100, 0.9),
    "lasso, 200 × 1,000, correlated": partial(lasso, 200, 1000, 0.9),
    "function, Rosenbrock in 100": partial(rosenbrock, 100),
    "function, logistic a1a": partial(plain_logistic, "a1a"),
    "1,000 × Rosenbrock in 3": partial(many_solves, 1000, 3),
}
