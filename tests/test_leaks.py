"""No entry point lets a tracer escape. The check turns off JAX's caches, so it is not run on the
whole suite."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd import gd, heavy_ball, solve, sweep

pytestmark = pytest.mark.slow
X, Y = np.array([[1.0, -1], [1, 0], [1, 2], [2, 1]]), np.array([0.0, 1, 0, 1])


@pytest.fixture(autouse=True)
def leak_check():
    jax.config.update("jax_check_tracer_leaks", True)  # globally, for the threads of a sweep
    yield
    jax.config.update("jax_check_tracer_leaks", False)


def loss(w, X, y):
    return jnp.mean(jnp.cosh(X @ w - y))


def test_the_check_is_on():
    kept = []
    with pytest.raises(Exception, match="Leaked"):
        jax.jit(kept.append)(1.0)


@pytest.mark.xfail(
    jax.__version_info__ >= (0, 11),
    reason="Equinox's closure conversion keeps its constants",
    run=False,
)
def test_implicit_derivatives():
    def fitted(l2):
        return solve(jaxgd.logistic(X, Y, l2), constraint=jaxgd.sets.box(-1, 1)).x.sum()

    jax.eval_shape(jax.vmap(jax.grad(fitted)), np.array([0.1, 0.2]))


def test_the_other_traced_entry_points():
    def unrolled(step_size):
        return solve(lambda w: loss(w, X, Y), gd(step_size), x0=[0, 0], steps=3, history=True).value

    def updated(step_size):
        optimizer, w = gd(jaxgd.backtracking(step_size)).as_optax(), jnp.zeros(2)
        value, grad = jax.value_and_grad(loss)(w, X, Y)
        extra = {"value": value, "value_fn": lambda w: loss(w, X, Y)}
        return optimizer.update(grad, optimizer.init(w), w, **extra)

    def predicted(step_size):
        ends = jaxgd.spectrum(jaxgd.least_squares(X * step_size, Y), exact=False)
        return jaxgd.predict_rate(optax.sgd(step_size), jnp.stack(ends[:2]))

    for fn in (jax.grad(unrolled), updated, predicted):
        jax.eval_shape(jax.vmap(fn), np.array([0.1, 0.2]))


def test_sweeps_and_what_reads_them(tmp_path):
    grid = {"kappa": [2.0, 5.0], "step_size": [0.5, 1.0], "momentum": 0.5, "dim": 2, "seed": 0}
    runs = sweep(jaxgd.conditioned_quadratic, heavy_ball, grid, tol=1e-6, checkpoint=tmp_path)
    jaxgd.assert_contraction(runs)
    run = jaxgd.solve_cell(jaxgd.conditioned_quadratic, heavy_ball, grid, jaxgd.best(runs))
    jaxgd.assert_smooth(run.origin[0], 1)


def test_training_and_tuning():
    def noisy(w, X, y, key, state):
        return loss(w + jax.random.normal(key) / 100, X, y), state + 1

    def problem(seed):
        options = {"batch_size": 2, "takes_key": True, "state": 0, "seed": seed}
        return jaxgd.objective(noisy, [0, 0], (X, Y), **options)

    metrics = {"sharpness": jaxgd.sharpness(problem(0))}
    sweep(problem, optax.sgd, {"seed": [0, 1], "learning_rate": 0.1}, steps=3, metrics=metrics)
    jaxgd.tune(jaxgd.least_squares(X, Y), optax.sgd)


def test_diagnosis_and_replays():
    problem = jaxgd.objective(loss, [0, 0], (X, Y))
    solve(problem)
    jaxgd.assert_contraction(solve(problem, gd(0.1), tol=1e-6))
    jaxgd.diagnose(jaxgd.least_squares(X, Y))
