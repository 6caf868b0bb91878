import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import jaxgd
from benchmarks import models
from jaxgd import Status, best, tune
from jaxgd.tuning import search
from tests import reference


def table():
    """The first rate wins in every seed but one, where it fails."""
    dims = ("kappa", "rate", "seed")
    value = np.array([[[0, 0], [1, 9], [4, 4]], [[0, 0], [1, 2], [4, 4]]], float)
    status = np.full(value.shape, Status.CONVERGED)
    status[:, 0, 1] = Status.DIVERGED
    variables = {"value": value, "steps": value.astype(int), "status": status}
    coords = {"kappa": [2.0, 10.0], "rate": [0.1, 0.2, 0.3], "seed": [0, 1]}
    return xr.Dataset({name: (dims, v) for name, v in variables.items()}, coords)


def test_best_averages_over_seeds():
    runs = table()
    xr.testing.assert_identical(best(runs, "value"), runs.sel(kappa=10, rate=0.2))
    xr.testing.assert_identical(best(runs, "value", maximize=True), runs.sel(kappa=2, rate=0.2))
    assert_array_equal(best(runs, per="kappa").rate, [0.3, 0.2])
    assert_array_equal(best(runs, per=["kappa", "seed"]).rate, [[0.1, 0.3], [0.1, 0.2]])
    assert best(runs, over=["kappa", "seed"]).rate == 0.2
    assert best(runs.sel(seed=0), abs(runs.value.sel(seed=0) - 5)).rate == 0.3


def test_what_disqualifies_a_setting():
    runs = table().sel(kappa=10)
    runs.status.loc[0.2, 0] = Status.MAX_STEPS
    assert best(runs, "steps").rate == 0.3 and best(runs, "value").rate == 0.2
    assert best(runs.assign_attrs(fixed_steps=9)).rate == 0.2
    for bad in (np.nan, -np.inf):
        runs.value.loc[0.2, 0] = bad
        assert best(runs, "value").rate == 0.3
    with pytest.raises(ValueError, match=r"no setting qualifies.*1 CONVERGED, 1 DIVERGED"):
        best(runs.sel(rate=[0.1]))


def test_a_run_that_gave_up_does_not_win_by_its_cost():
    runs = table().sel(kappa=10, seed=0).rename(steps="gradient_evaluations", value="val.loss")
    runs.status.loc[0.1] = Status.STALLED
    assert best(runs, "gradient_evaluations").rate == 0.2 and best(runs, "val/loss").rate == 0.1


def test_a_group_without_a_winner():
    winners = best(table(), "value", per="rate")
    assert_array_equal(winners.kappa, [np.nan, 10, 2])
    assert_array_equal(winners.value.mean("seed"), [np.nan, 1.5, 4])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: best(table(), "loss"), "no 'loss', only value, steps"),
        (lambda: best(table(), per="width"), "per: 'width' is not among"),
        (lambda: best(table(), table().value.expand_dims("iteration")), "one number a run"),
        (lambda: best(table().isel(rate=[])), "there are no runs"),
        (lambda: tune(jaxgd.quadratic([1]), jaxgd.gd(1)), "without calling it"),
        (lambda: tune(jnp.cosh, jaxgd.gd), "must be a jaxgd problem"),
        (lambda: tune(jaxgd.quadratic([1]), lambda a, b: None), "needs a, b"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_closed_forms():
    problem = jaxgd.least_squares(np.diag([1.0, 3, 0]) * 3**0.5, np.ones(3))  # 1, 9 and a flat one
    assert jax.tree.leaves(tune(problem, jaxgd.chebyshev)) == pytest.approx([1, 9])
    found = search(problem, jaxgd.heavy_ball)
    assert jax.tree.leaves(found.method) == pytest.approx([0.25, 0.25])
    assert found.gradient_evaluations == 0
    assert jaxgd.predict_rate(tune(problem, optax.sgd), [1, 9]) == pytest.approx(0.8, 1e-5)
    jacobi = tune(jaxgd.quadratic([[4, 1], [1, 100]]), lambda a: jaxgd.preconditioned(jaxgd.gd(a)))
    assert jacobi.method.step_size == pytest.approx(1, 1e-5)


def test_a_tolerance_gets_the_fewest_steps_for_one_compilation(compilations):
    A, b = np.diag([0.02, 0.3, 1]), np.array([0.02, 0.3, 1])
    found = search(jaxgd.quadratic(np.diag(A), b), jaxgd.gd, tol=1e-4)
    assert sum("run" in name for name in compilations) <= 1
    fewest = min(reference.run("gd", A, b, a, tol=1e-4)[1] for a in np.linspace(1.8, 1.99, 100))
    assert reference.run("gd", A, b, found.method.step_size, tol=1e-4)[1] == found.score
    assert found.score <= fewest + 1


@pytest.mark.slow
def test_every_gradient_is_counted():
    calls = []

    @jax.custom_vjp
    def counted(x):
        return x

    def backward(_, cotangent):
        jax.debug.callback(lambda _: calls.append(1), cotangent)
        return (cotangent,)

    counted.defvjp(lambda x: (x, None), backward)
    problem = jaxgd.objective(lambda x: jnp.sum(jnp.hypot(1, counted(x))), [1.0, 2.0])
    found = search(problem, jaxgd.gd, steps=40)
    assert found.gradient_evaluations == pytest.approx(len(calls), rel=0.05)


@pytest.mark.slow
@pytest.mark.promotes("optax")
@pytest.mark.parametrize("name", models.TUNING_TASKS)
def test_as_good_as_a_full_grid_for_a_tenth_of_its_gradients(name):
    ours, grid = models.tune_against_grid(name)
    assert ours.score <= 1.05 * grid.score
    assert ours.gradient_evaluations <= grid.gradient_evaluations / 10


def test_far_from_the_predicted_edge():
    problem = jaxgd.objective(lambda x: jnp.sum(jnp.hypot(1, x)), [30.0])  # nearly flat here
    assert search(problem, jaxgd.gd, tol=1e-6).score < 35
    with pytest.raises(ValueError, match="no step size that was tried"):
        tune(problem, jaxgd.gd, tol=1e-9, max_steps=1)


def test_momentum_is_tuned_too():
    weights = np.geomspace(0.01, 1, 5)
    problem = jaxgd.objective(lambda x: weights @ jnp.cosh(x), np.full(5, 0.1))
    steps = functools.partial(jaxgd.solve, problem, tol=1e-6)
    by_theory = steps(jaxgd.tuned(jaxgd.nesterov, 0.01, 1.01)).steps
    assert steps(tune(problem, jaxgd.nesterov)).steps <= by_theory


def test_a_metric_to_maximise():
    problem, metrics = jaxgd.quadratic([1.0], [1.0]), {"nearness": lambda x: -abs(x[0] - 0.75)}
    method = tune(problem, jaxgd.gd, steps=1, metrics=metrics, metric="nearness", maximize=True)
    assert method.step_size == pytest.approx(0.75, 0.003)


@pytest.mark.slow
@pytest.mark.promotes("optax")
@pytest.mark.parametrize("x64", [False, True])
def test_the_winner_converges_under_solve_with_a_margin(x64):
    goal = {"tol": 1e-6, "max_steps": 2000}
    with jax.enable_x64(x64):
        problem = jaxgd.conditioned_quadratic(1e4, seed=0)
        found = search(problem, optax.adam, **goal)
        assert jaxgd.solve(problem, found.method, **goal).status == jaxgd.Status.CONVERGED
        nearby = found.settings["learning_rate"] * np.linspace(0.97, 1.03, 16)
        runs = jaxgd.sweep(problem, optax.adam, {"learning_rate": nearby}, **goal)
    assert (runs.status == jaxgd.Status.CONVERGED).all()
    assert found.score < 1500


def test_an_optax_transformation_shows_what_was_chosen():
    method = tune(jaxgd.quadratic([1, 9], [1, 1]), optax.sgd)
    assert repr(method) == "sgd(learning_rate=0.2)"
    assert method.settings == {"learning_rate": pytest.approx(0.2)}
    chained = optax.chain(optax.clip(2.0), method)
    assert chained.update(3.0, chained.init(0.0))[0] == pytest.approx(-0.4)


def test_best_passes_over_pruned_runs_on_a_paired_axis():
    runs = table().sel(kappa=10, drop=True).rename_dims(rate="trial").drop_indexes("rate")
    runs = runs.assign_coords(trial=[0, 1, 2], width=("trial", [8, 16, 16]))
    runs.status[0] = Status.PRUNED
    assert (best(runs, "value").rate, best(runs, "value").width) == (0.2, 16)
    winners = best(runs, "value", per="width")
    assert_array_equal(winners.width, [8, 16])
    assert_array_equal(winners.rate, [np.nan, 0.2])
    assert_array_equal(winners.value.mean("seed"), [np.nan, 1.5])
