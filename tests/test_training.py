"""Minibatches, keys and model state. Expected paths come from loops written out here."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import History, Status, gd, objective, solve, sweep
from jaxgd.sweeps import plan
from tests.test_scale import change_plans

RNG = np.random.default_rng(0)
X = RNG.normal(size=(103, 3))
EXACT = X @ [1.0, -2, 0.5]
NOISY = EXACT + RNG.normal(size=103)
SOLUTION = np.linalg.lstsq(X, NOISY)[0]


def squares(w, X, y):
    return jnp.mean((X @ w - y) ** 2) / 2


def rows_and_key(seed, step, rows, batch_size):
    """The recipe in the manual."""
    key = jax.random.key(seed, impl="threefry2x32")
    for_rows, key = (jax.random.fold_in(jax.random.fold_in(key, i), step) for i in (0, 1))
    return jax.random.randint(for_rows, (batch_size,), 0, rows, "int32"), key


def regression(seed=0, y=NOISY, x0=(0.0, 0, 0)):
    return objective(squares, np.array(x0), args=(X, y), batch_size=8, seed=seed)


def with_dropout(w, X, y, rows, *, key, state):
    """Its state is what it was given, so that a test can replay it."""
    keep = jax.random.bernoulli(key, 0.8, X.shape)
    seen = {"rows": rows, "keep": keep, "mean": 0.9 * state["mean"] + 0.1 * jnp.mean(X @ w)}
    return squares(w, jnp.where(keep, X, 0), y), seen


def dropping(seed=0):
    state = {"rows": np.zeros(8, int), "keep": np.zeros((8, 3), bool), "mean": 0.0}
    args = X, NOISY, np.arange(103)
    return objective(
        with_dropout, np.zeros(3), args, batch_size=8, takes_key=True, state=state, seed=seed
    )


SEEN = {name: lambda w, state, name=name: state[name] for name in ("rows", "keep")}


def test_a_sweep_follows_a_plain_loop_and_pairs_its_cells():
    arguments = dropping, lambda learning_rate: optax.sgd(learning_rate, 0.5)
    grid = {"learning_rate": [0.05, 0.2], "seed": [0, 7]}
    options = {"steps": 40, "metrics": SEEN, "history": History("rows", "keep")}
    runs = sweep(*arguments, grid, keep_params=True, **options)
    assert (runs.status == Status.COMPLETED).all()
    assert runs.rate.isnull().all()
    for drawn in (runs.history_rows.values[:, :, 1:], runs.history_keep.values[:, :, 1:]):
        assert_array_equal(drawn[0], drawn[1])
        assert (drawn[0, 0] != drawn[0, 1]).any()
        assert len(np.unique(drawn[0, 0], axis=0)) == 40

    cell = runs.sel(learning_rate=0.2, seed=7)
    w, trace, mean = np.zeros(3), 0, 0
    for rows, keep in zip(
        cell.history_rows[1:].values.astype(int), cell.history_keep[1:].values, strict=True
    ):
        mean, seen = 0.9 * mean + 0.1 * np.mean(X[rows] @ w), X[rows] * keep
        trace = 0.5 * trace + (seen @ w - NOISY[rows]) @ seen / 8
        w = w - 0.2 * trace
    again = jaxgd.solve_cell(*arguments, grid, cell)
    for x, state in ((cell.x, cell["state.mean"]), (again.x, again.state["mean"])):
        assert_allclose([*np.asarray(x), state], [*w, mean], rtol=1e-12)
    with pytest.raises(ValueError, match="one value of 'seed'"):
        jaxgd.solve_cell(*arguments, grid, runs.sel(learning_rate=0.2))


def test_the_value_gradient_and_hessian_are_those_of_all_the_data():
    problem, w = regression(), jnp.array([0.3, 1, -1])
    value, grad = problem.evaluate(w)
    assert_allclose([value, problem(w)], np.mean((X @ w - NOISY) ** 2) / 2)
    assert_allclose(grad, (X @ w - NOISY) @ X / 103)
    found, exact = jaxgd.spectrum(problem), np.linalg.eigvalsh(X.T @ X / 103)
    assert_allclose([found.min, found.max], exact[[0, -1]])


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_noise_is_neither_divergence_nor_convergence(monkeypatch, platform):
    change_plans(monkeypatch, platform, width=3, tiles=2)
    cases = {
        "noisy": (NOISY, np.zeros(3)),
        "from the solution": (NOISY, SOLUTION),
        "exact": (EXACT, np.zeros(3)),
    }
    grid = {"case": cases, "step_size": [0.2, 30.0, np.nan], "seed": [0, 1]}
    runs = sweep(
        lambda case, seed: regression(seed, *case),
        gd,
        grid,
        tol=1e-4,
        max_steps=500,
        keep_params=True,
    )
    stable = runs.isel(step_size=0)
    assert_array_equal(
        stable.status.T, [[Status.MAX_STEPS, Status.MAX_STEPS, Status.CONVERGED]] * 2
    )
    for w in stable.x.sel(case="exact").values:
        assert np.linalg.norm((X @ w - EXACT) @ X) <= 1e-4 * np.linalg.norm(EXACT @ X)
    assert (runs.status.isel(step_size=1) == Status.DIVERGED).all()
    assert (runs.steps.isel(step_size=1) < 10).all()
    assert (runs.status.isel(step_size=2) == Status.NON_FINITE).all()
    assert (runs.steps.isel(step_size=2) <= 2).all()


def test_a_learning_curve_and_an_early_stop_on_a_metric():
    error = {"error": lambda w: jnp.linalg.norm(w - SOLUTION)}
    history = History("value", "x", every=10)
    run = solve(
        regression(), gd(0.02), metrics=error, until={"error": 0.2}, max_steps=1000, history=history
    )
    assert run.status == Status.CONVERGED
    assert np.linalg.norm(run.x - SOLUTION) <= 0.2
    points = np.asarray(run.history["x"][: run.steps // 10 + 1])
    assert_allclose(
        run.history["value"][: len(points)], np.mean((points @ X.T - NOISY) ** 2, 1) / 2
    )
    assert_array_equal(run.x, solve(regression(), gd(0.02), steps=int(run.steps)).x)


@pytest.mark.parametrize("batch_size", [8, 32, 50])
def test_noise_at_a_start_on_the_minimiser_is_not_divergence(batch_size):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(50, 3)), rng.normal(size=50)
    start = np.linalg.lstsq(X, y)[0]
    problem = objective(
        lambda w, X, y: jnp.mean((X @ w - y) ** 2), start, args=(X, y), batch_size=batch_size
    )
    assert solve(problem, gd(0.05), steps=100).status == Status.COMPLETED


def test_a_lucky_key_is_not_convergence():
    def noise(x, *, key):
        return (x - jax.random.normal(key)) ** 2 / 2

    start = objective(noise, 0.0, takes_key=True)
    lucky = start.starting_at(-start.evaluate(start.start).grad)
    assert lucky.evaluate(lucky.start).grad == 0
    assert solve(lucky, gd(0.1), max_steps=100).status == Status.MAX_STEPS
    with pytest.raises(ValueError, match="a small gradient is luck"):
        solve(lucky, gd(0.1), tol=1e-3)


def test_runs_share_their_data_and_their_minibatch(monkeypatch):
    made, programs = [], plan.Programs
    monkeypatch.setattr(plan, "Programs", lambda *a: made.append(programs(*a)) or made[-1])
    change_plans(monkeypatch, width=20)
    rows = jnp.asarray(RNG.normal(size=(4096, 64)))
    problem = objective(squares, np.zeros(64), args=(rows, rows[:, 0]), batch_size=2048)
    sweep(problem, gd, {"step_size": np.linspace(0.1, 1, 40)}, steps=2)
    assert made[0].layout.width >= 16
    assert made[0].call_bytes < 3 * rows.nbytes


def test_the_derivative_of_training_matches_a_finite_difference():
    def loss(step_size):
        return solve(regression(), gd(step_size), steps=10).value

    assert_allclose(jax.grad(loss)(0.1), (loss(0.1 + 1e-6) - loss(0.1 - 1e-6)) / 2e-6, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 104}, "args has 103 rows"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"batch_size": 8, "args": (X, NOISY[:50])}, r"one length, but they have \[50, 103\]"),
        ({"batch_size": 8, "seed": -1}, "seed must be"),
        ({"replace": False}, "needs batch_size"),
        ({"batch_size": 8, "batches": [X]}, "cannot go with batch_size"),
        ({"batches": []}, "batches is empty"),
        ({"batches": [X[:8], X[:9]]}, "shapes of the first"),
        ({"batches": [X[:8], X[:7], X[:8]]}, "shapes of the first"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        objective(squares, np.zeros(3), **{"args": (X, NOISY), **options})


def test_training_can_be_tuned_but_has_no_rate_to_check():
    run = solve(regression(), jaxgd.tune(regression(), gd, steps=100), steps=100)
    assert run.value < 1.05 * np.mean((X @ SOLUTION - NOISY) ** 2) / 2
    with pytest.raises(AssertionError, match="nothing could be checked"):
        jaxgd.assert_contraction(run)


def test_a_row_left_over_is_not_a_batch_of_its_own():
    def normalised(w, x):
        return w * jnp.mean(((x - x.mean()) / x.std()) ** 2)

    assert objective(normalised, 1.0, (np.arange(9.0),), batch_size=4)(3.0) == pytest.approx(3)


def test_a_cell_of_another_grid_is_refused():
    cell = xr.Dataset(coords={"step_size": 1.0, "seed": 2})
    with pytest.raises(ValueError, match="seed = 2, which is not in the grid"):
        jaxgd.solve_cell(regression, gd, {"step_size": [1.0], "seed": 3}, cell)


def test_training_needs_a_method():
    with pytest.raises(TypeError, match="no default method"):
        solve(regression())


def test_a_key_in_the_state_is_kept_as_its_data():
    def loss(w, state):
        return jnp.sum(w**2), jax.random.fold_in(state, 1)

    key = jax.random.key(3)
    problem = jaxgd.objective(loss, [1.0], state=key)
    runs = jaxgd.sweep(problem, jaxgd.gd, {"step_size": [0.1, 0.2]}, steps=1, keep_params=True)
    assert runs.state.values.tolist() == 2 * [
        jax.random.key_data(jax.random.fold_in(key, 1)).tolist()
    ]


@pytest.mark.parametrize(
    ("options", "stop", "judged"),
    [
        ({}, {"steps": 400}, 256),
        ({}, {"until": {"value": 1e-9}, "max_steps": 1000}, 256),
        ({"evaluation_rows": 4000}, {"steps": 400}, 4000),
        ({"evaluation_rows": 10**9}, {"steps": 400}, 20_000),
        ({}, {"tol": 1e-9, "max_steps": 400}, 20_000),
    ],
)
def test_large_data_is_judged_cheaply_on_a_sample_that_all_runs_share(options, stop, judged):
    seen = []

    def loss(w, rows):
        jax.debug.callback(lambda rows: seen.extend(rows.tolist()), rows)
        return jnp.mean((w - rows / 20_000) ** 2)

    samples = []
    for seed, size in ((0, 16), (1, 40)):
        seen.clear()
        rows = (np.arange(20_000.0),)
        run = solve(
            objective(loss, 0.0, rows, batch_size=size, seed=seed, **options), gd(0.01), **stop
        )
        if judged == 256:
            assert len(seen) <= 1.25 * size * int(run.steps)
        samples.append(np.sort(seen[-judged:]))
        assert run.value == pytest.approx(np.mean((run.x - samples[-1] / 20_000) ** 2))
    assert_array_equal(*samples)
    assert len(set(samples[0])) == judged
    assert samples[0].mean() == pytest.approx(10_000, rel=0.001)


@pytest.mark.promotes("optax")
def test_a_wild_batch_that_the_run_survives_changes_no_path(monkeypatch):
    """Clipping saves the run from the one huge row, at which its cheap check raises an alarm."""
    y = np.r_[1e9, np.ones(999)]
    problem = objective(lambda w, y: jnp.mean((w - y) ** 2), 0.0, (np.roll(y, 7),), batch_size=10)

    def method(size):
        return optax.chain(optax.clip(1.0), optax.sgd(size))

    runs = sweep(problem, method, {"size": [0.01, 0.1]}, steps=300, keep_params=True)
    w, wild = np.zeros(2), 0
    for step in range(300):
        rows = np.roll(y, 7)[rows_and_key(0, step, 1000, 10)[0]]
        w, wild = w - [0.01, 0.1] * np.clip(2 * (w - rows.mean()), -1, 1), wild + (rows.max() > 1)
    assert wild > 0
    assert (runs.status == Status.COMPLETED).all()
    assert_allclose(runs.x, w)
