"""Epochs, the user's own batches, and what a run on minibatches reports and spends."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import History, gd, objective, solve, sweep
from tests.test_training import NOISY, X, rows_and_key, squares


@pytest.mark.parametrize(("rows", "size"), [(1, 1), (12, 4), (103, 8), (1000, 1000)])
def test_an_epoch_has_no_row_twice(rows, size):
    problem = objective(jnp.sum, 0.0, (np.arange(rows),), batch_size=size, replace=False, seed=1)
    steps = rows // size
    epochs = jax.jit(jax.vmap(problem.batch))(np.arange(40 * steps))[0].reshape(40, -1)
    assert {len(set(epoch)) for epoch in epochs.tolist()} == {steps * size}
    assert set(epochs.ravel().tolist()) == set(range(rows))
    assert len(np.unique(epochs, axis=0)) == (40 if rows > 1 else 1)


def test_every_order_of_an_epoch_is_as_likely():
    problem = objective(jnp.sum, 0.0, (np.arange(4),), batch_size=4, replace=False)
    orders = jax.jit(jax.vmap(problem.batch))(np.arange(24_000))[0]
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert np.sum((counts - 1000) ** 2 / 1000) < 50  # χ² on 23 degrees of freedom, at 0.1%


def noisy_rows(step, key):
    rows = jax.random.permutation(key, 103)[:8]
    return jnp.asarray(X)[rows], jnp.asarray(NOISY)[rows] + 1 / (1.0 + jnp.float64(step))


def with_noise(w, X, y, *, key):
    return squares(w, X, y + jax.random.normal(key, y.shape))


@pytest.mark.parametrize(
    "source",
    [
        {"args": (X, NOISY), "batch_size": 8},
        pytest.param(
            {"args": (X, NOISY), "batch_size": 8, "replace": False}, marks=pytest.mark.slow
        ),
        pytest.param({"batches": noisy_rows}, marks=pytest.mark.slow),
    ],
    ids=["with replacement", "epochs", "function"],
)
def test_the_manuals_loop_repeats_a_cell_of_a_wide_sweep(source):
    """It is longer than the steps that are drawn at once, and its tiles mix seeds."""

    def problem(seed):
        return objective(with_noise, np.zeros(3), takes_key=True, seed=seed, **source)

    grid = {"step_size": np.linspace(0.01, 0.1, 16), "seed": [0, 5, 7]}
    runs = sweep(problem, gd, grid, steps=70, keep_params=True)
    own, w, grad = problem(5), np.zeros(3), jax.jit(jax.grad(with_noise))
    drawn = jax.jit(lambda step: (own.batch(step), own.key(step)))
    for step in range(70):
        batch, key = drawn(step)
        w = w - 0.1 * grad(w, *batch, key=key)
    assert_allclose(runs.x.sel(seed=5)[-1], w)
    if source.keys() == {"args", "batch_size"}:
        rows, by_recipe = rows_and_key(5, 69, 103, 8)
        assert_array_equal(batch[1], NOISY[rows])
        assert key == by_recipe


def test_a_list_of_batches_is_read_pass_after_pass_less_a_short_last_one():
    batches = [(X[first : first + 10], NOISY[first : first + 10]) for first in range(0, 103, 10)]
    run, w = (
        solve(objective(squares, np.zeros(3), batches=batches), gd(0.05), steps=25),
        np.zeros(3),
    )
    for step in range(25):
        rows, y = batches[step % 10]
        w = w - 0.05 * (rows @ w - y) @ rows / 10
    assert_allclose(run.x, w)
    with pytest.raises(TypeError, match="can be read only once"):
        objective(squares, np.zeros(3), batches=iter(batches))


@pytest.mark.slow
def test_a_cells_start_batches_and_keys_depend_on_its_seed_alone_under_rbg():
    def loss(w, rows, *, key, state):
        return w**2, {"rows": rows, "noise": jax.random.normal(key)}

    def problem(seed):
        start, state = jax.random.normal(jax.random.key(seed)), {"rows": np.arange(8), "noise": 0.0}
        options = {"batch_size": 8, "takes_key": True, "state": state, "seed": seed}
        return objective(loss, start, (np.arange(103),), **options)

    with jax.default_prng_impl("rbg"):
        runs = sweep(problem, gd(0.25), {"seed": [3, 4, 5]}, steps=3, keep_params=True)
        assert_allclose(runs.x, [problem(seed).x0 / 8 for seed in (3, 4, 5)])
    rows, key = rows_and_key(5, 2, 103, 8)
    assert_array_equal(runs["state.rows"][-1], rows)
    assert_allclose(runs["state.noise"][-1], jax.random.normal(key))


@pytest.mark.promotes("optax")
def test_aux_the_batch_loss_and_the_optimizers_state_are_reported():
    def loss(w, X, y):
        return squares(w, X, y), {"error": jnp.mean(abs(X @ w - y))}

    problem = objective(loss, np.zeros(3), (X, NOISY), batch_size=8, has_aux=True)
    own = {"inside": lambda w, opt_state, step: {"trace": opt_state[0].trace, "step": step}}
    history = History("batch_loss", "inside.trace")
    run = solve(problem, optax.sgd(0.1, 0.5), steps=5, metrics=[own, "aux"], history=history)
    w, trace = np.zeros(3), 0
    for step in range(5):
        rows = np.asarray(rows_and_key(0, step, 103, 8)[0])
        errors = X[rows] @ w - NOISY[rows]
        trace = 0.5 * trace + errors @ X[rows] / 8
        w = w - 0.1 * trace
        assert_allclose(run.history["batch_loss"][step + 1], np.mean(errors**2) / 2)
        assert_allclose(run.history["inside.trace"][step + 1], trace)
    assert_allclose([run.aux["error"], run.metrics["aux"]["error"]], np.mean(abs(X @ w - NOISY)))
    assert run.metrics["inside"]["step"] == 5


def test_until_counts_steps_to_a_few_percent():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(512, 4)) / 2
    y, sizes = X @ np.ones(4), [0.01, 0.05, 0.3]
    problem = objective(squares, np.zeros(4), (X, y), batch_size=1)
    options = {"metrics": {"all": lambda w: squares(w, X, y)}, "until": {"all": 1e-6}}
    runs = sweep(problem, gd, {"step_size": sizes}, **options)
    rows = np.asarray(jax.jit(jax.vmap(lambda n: rows_and_key(0, n, 512, 1)[0]))(np.arange(5000)))
    for size, found in zip(sizes, runs.steps.values, strict=True):
        w, steps = np.zeros(4), 0
        while np.mean((X @ w - y) ** 2) / 2 > 1e-6:
            w, steps = w - size * (X[rows[steps]] @ w - y[rows[steps]]) @ X[rows[steps]], steps + 1
        assert steps <= found <= 1.04 * steps
    assert jaxgd.best(runs).step_size == 0.3


def rows_evaluated(y, size, method, **options):
    counts = []

    def loss(w, y):
        jax.debug.callback(lambda _: counts.append(len(y)), w)
        return jnp.mean((w - y) ** 2) / 2

    run = solve(objective(loss, 0.0, (y,), batch_size=size), method, **options)
    return sum(counts) / (size * int(run.steps))


@pytest.mark.parametrize(
    ("rows", "size", "options"),
    [
        (10**6, 8, {"steps": 500, "history": "batch_loss"}),
        (1000, 64, {"steps": 40}),
        (10**6, 1, {"steps": 1200}),
        (10**6, 32, {"until": {"value": 1e-3}, "max_steps": 2000}),
    ],
)
def test_judging_adds_at_most_a_quarter(rows, size, options):
    assert 1 < rows_evaluated(np.linspace(1, 2, rows), size, gd(0.01), **options) <= 1.25


def test_a_tolerance_adds_a_quarter_and_a_pass_at_each_end():
    spent = rows_evaluated(np.linspace(1, 2, 1000), 20, gd(0.01), tol=1e-9, max_steps=900)
    assert 1 < spent <= 1.25 + 2 * 1000 / (20 * 900)


@pytest.mark.promotes("optax")
def test_wild_batches_that_the_run_survives_are_not_each_reviewed():
    """The sample at the start misses the huge rows, which are in most batches."""
    y = np.ones(10_000)
    y[::10] = 1e10
    y[objective(jnp.sum, 0.0, (y,), batch_size=16).sampled().batches.sample] = 1
    y[np.asarray(rows_and_key(0, 0, len(y), 16)[0])] = 1
    assert rows_evaluated(y, 16, optax.chain(optax.clip(1.0), optax.sgd(0.01)), steps=200) <= 1.25


@pytest.mark.promotes("flax", ranks=True)
def test_only_the_params_of_an_nnx_module_are_trained():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.BatchNorm(3, use_running_average=True, param_dtype=float, rngs=nnx.Rngs(0))
    problem = objective(lambda model, X: jnp.mean((model(X) - 1) ** 2), model, (X,), batch_size=8)
    trained = solve(problem, optax.adamw(0.1), steps=5).x
    assert_array_equal([trained.mean[...], trained.var[...]], [np.zeros(3), np.ones(3)])
    assert (trained.bias[...] > 0.3).all()


@pytest.mark.promotes("flax", ranks=True)
def test_nnx_statistics_are_carried_as_a_state_in_a_sweep_over_seeds():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def problem(seed):
        model = nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(seed))
        graph, params, rest = nnx.split(model, nnx.Param, ...)

        def loss(params, X, state):
            model = nnx.merge(graph, params, state, copy=True)
            return jnp.mean(model(X) ** 2), nnx.split(model, nnx.Param, ...)[2]

        return objective(loss, params, (np.float32(X),), batch_size=8, state=rest, seed=seed)

    mean = {"mean": lambda params, state: state["mean"][...]}
    runs = sweep(problem, gd(0.1), {"seed": [0, 1]}, steps=1, metrics=mean)
    expected = [X[rows_and_key(seed, 0, 103, 8)[0]].mean(axis=0) / 2 for seed in (0, 1)]
    assert_allclose(runs["mean"], expected, rtol=1e-5)
