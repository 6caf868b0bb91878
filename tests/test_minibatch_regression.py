"""`least_squares` and `logistic` on minibatches, and the metric "gap"."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.special
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import Status, gd, least_squares, logistic, solve, sweep
from tests.test_training import rows_and_key

RNG = np.random.default_rng(1)
X = RNG.normal(size=(300, 3)) * (RNG.random((300, 3)) < 0.7) + [0, 0, 3]
Y = X @ [1.0, -2, 0.5] + RNG.normal(size=300)
ONES, RIDGE = np.c_[X, np.ones(300)], np.array([0.1, 0.1, 0.1, 0])
LABELS = Y > 1


def plain_sgd(slopes, rows, step_size, size, seed, steps=20):
    w = np.zeros(4)
    for step in range(steps):
        chosen = np.asarray(rows_and_key(seed, step, 300, size)[0])
        w = w - step_size * (slopes(rows[chosen] @ w, chosen) @ rows[chosen] / size + RIDGE * w)
    return w


def squares(w):
    return np.mean((ONES @ w - Y) ** 2) / 2 + RIDGE @ w**2 / 2


def test_a_sweep_of_least_squares_follows_a_plain_loop_and_reports_on_all_rows():
    grid = {"step_size": [0.01, 0.05], "batch_size": [1, 400], "seed": [0, 3]}
    runs = sweep(
        lambda batch_size, seed: least_squares(X, Y, 0.1, True, batch_size=batch_size, seed=seed),
        gd,
        grid,
        steps=20,
        metrics=["gap"],
        keep_params=True,
    )
    best = np.linalg.solve(ONES.T @ ONES / 300 + np.diag(RIDGE), Y @ ONES / 300)
    for cell in ((0.01, 1, 3), (0.05, 400, 0)):
        w = plain_sgd(lambda found, rows: found - Y[rows], ONES, *cell)
        run = runs.sel(dict(zip(grid, cell, strict=True)))
        assert_allclose(run.x, w)
        assert_allclose([run.value, run.gap], [squares(w), squares(w) - squares(best)])


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_logistic_follows_a_plain_loop(form):
    problem = logistic(form(X), LABELS, 0.1, True, batch_size=8, seed=2)
    w = plain_sgd(lambda found, rows: scipy.special.expit(found) - LABELS[rows], ONES, 0.3, 8, 2)
    assert_allclose(solve(problem, gd(0.3), steps=20).x, w)
    assert_allclose(problem.features, ONES)
    losses = np.logaddexp(0, np.where(LABELS, -1, 1) * (ONES @ w))
    assert_allclose(problem(w), losses.mean() + RIDGE @ w**2 / 2)


@pytest.mark.slow
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_standardized_minibatches_step_in_the_new_variables(form):
    problem = jaxgd.standardize(least_squares(form(X), Y, intercept=True, batch_size=8))
    rows, z = np.c_[(X - X.mean(axis=0)) / X.std(axis=0), np.ones(300)], np.zeros(4)
    for step in range(5):
        chosen = np.asarray(rows_and_key(0, step, 300, 8)[0])
        z = z - 0.2 * (rows[chosen] @ z - Y[chosen]) @ rows[chosen] / 8
    assert_allclose(ONES @ np.asarray(solve(problem, gd(0.2), steps=5).x), rows @ z)


@pytest.mark.slow
def test_separable_data_does_not_converge_on_minibatches_either():
    problem = logistic([[1.0], [2], [-1], [-3]], [1, 1, 0, 0], batch_size=2)
    run = solve(problem, gd(5.0), tol=1e-2, max_steps=2000)
    assert run.status != Status.CONVERGED
    assert run.separable


def test_the_gap_of_a_quadratic_keeps_its_digits_far_below_the_rounding_of_the_value():
    problem = jaxgd.quadratic([1, 4], [1024, 4096])
    run = solve(problem, gd(0.25), steps=64, history=jaxgd.History("gap", every=32))
    errors = 1024 * 0.75 ** np.array([32, 64])
    assert_allclose(run.history["gap"], [2.5 * 1024**2, *errors**2 / 2], rtol=1e-6)
    assert run.history["gap"][-1] < np.spacing(abs(run.value))


@pytest.mark.slow
def test_the_gap_elsewhere():
    problem = jaxgd.objective(lambda x: (x - 3) ** 2 / 2 + 7, 0.0, minimiser=2.0)
    run = solve(problem, gd(0.5), penalty=jaxgd.penalties.l1(1), steps=1, metrics=["gap"])
    assert run.metrics["gap"] == pytest.approx((2 + 1) - (0.5 + 2))
    fit = solve(least_squares(X * 1000, Y, intercept=True), history="gap", max_steps=2)
    least = np.linalg.lstsq(ONES, Y)[1][0]
    assert_allclose(fit.history["gap"][:2], [(Y @ Y - least) / 600, 0], atol=1e-12)
    with pytest.raises(ValueError, match="a constraint or a penalty moves"):
        solve(jaxgd.quadratic([1], [3]), gd(1), constraint=jaxgd.sets.box(0, 1), metrics=["gap"])
    with pytest.raises(ValueError, match="needs a known solution"):
        solve(logistic(X, LABELS), metrics=["gap"])
    own = solve(logistic(X, LABELS), gd(1), steps=0, metrics={"gap": lambda w: jnp.sum(w) + 5})
    assert own.metrics["gap"] == 5
