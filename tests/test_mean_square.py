"""SGD on least squares, against the whole second-moment matrix, which is formed here row by row."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import xarray as xr
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import assert_contraction, gd, heavy_ball, least_squares, nesterov, sweep
from jaxgd.theory import mean_square, moments
from tests import planted_minibatches

slow = pytest.mark.slow
THREE_ROWS = [[1, -1], [1, 0], [1, 1]], [0, 1, 3]
WORKED = {
    1: (1.101021, 0.763763, 0.0166667),
    2: (1.5, 0.707107, 0.00694444),
    8: (1.937671, 0.673440, 0.00155462),
}


def three_rows(batch_size, seed=0):
    return least_squares(*THREE_ROWS, batch_size=batch_size, seed=seed)


def random_data(rows=12, unknowns=3):
    rng = np.random.default_rng(rows)
    return rng.normal(0.5, 1, (rows, unknowns)) * np.geomspace(0.3, 1, unknowns), rng.normal(
        size=rows
    )


class Exact:
    """For the state (error, buffer, 1) of Nesterov's method or heavy ball, started at x = 0."""

    def __init__(self, X, y, ridge, batch_size, alpha, beta, looks_ahead):
        d, self.H = X.shape[1], X.T @ X / len(X) + np.diag(ridge)
        best, eye = np.linalg.solve(self.H, X.T @ y / len(X)), np.eye(2 * d + 1)

        def step(x, target):
            at_best = x * (x @ best - target) + ridge * best
            grad = np.c_[np.outer(x, x) + np.diag(ridge), np.zeros((d, d)), at_best]
            buffer = grad + beta * eye[d:-1]
            direction = grad + beta * buffer if looks_ahead else buffer
            return np.vstack([eye[:d] - alpha * direction, buffer, eye[-1]])

        steps = list(map(step, X, y))
        of_mean = np.kron(*[np.mean(steps, axis=0)] * 2)
        self.T = of_mean + (np.mean([np.kron(M, M) for M in steps], axis=0) - of_mean) / batch_size
        self.start = np.kron(*[np.r_[-best, np.zeros(d), 1]] * 2)
        moving = np.kron(*[np.arange(2 * d + 1) < 2 * d] * 2)
        self.rate = abs(np.linalg.eigvals(self.T[moving][:, moving])).max() ** 0.5

    def gap(self, steps):
        d, moment = len(self.H), np.linalg.matrix_power(self.T, steps) @ self.start
        return np.sum(self.H * moment.reshape(2 * d + 1, -1)[:d, :d]) / 2


@pytest.mark.parametrize("batch_size", WORKED)
def test_worked_values(batch_size):
    found = mean_square(gd(0.5), three_rows(batch_size))
    assert_allclose(
        [found.max_stable_step, found.rate, found.noise_floor], WORKED[batch_size], 4e-6
    )
    assert jaxgd.predict_rate(gd(0.5), three_rows(batch_size)) == found.rate
    past = mean_square(gd(1.001 * found.max_stable_step), three_rows(batch_size))
    assert (past.rate > 1, past.noise_floor) == (True, np.inf)


@pytest.mark.parametrize("is_formed", [True, False])
@pytest.mark.parametrize(
    ("family", "beta", "l2", "batch_size"),
    [
        (heavy_ball, 0, 0.1, 1),
        (heavy_ball, 0.9, 0, 3),
        (nesterov, 0.6, 0.1, 2),
        (nesterov, 0.99, 0, 500),
    ],
)
def test_momentum_and_a_ridge(family, beta, l2, batch_size, is_formed, monkeypatch):
    monkeypatch.setattr(moments, "_MOST_PAIRS_TO_FORM", 100 * is_formed)
    (X, y), ridge = random_data(), l2 * np.r_[1, 1, 1, 0]

    def exact(alpha):
        return Exact(
            np.c_[X, np.ones(len(X))], y, ridge, batch_size, alpha, beta, family is nesterov
        )

    edge = scipy.optimize.brentq(lambda alpha: exact(alpha).rate - 1, 1e-4, 10)
    problem = least_squares(X, y, l2, intercept=True, batch_size=batch_size)
    for alpha in (edge / 20, 0.95 * edge):
        found = mean_square(family(alpha, beta), problem)
        assert_allclose(1 - found.rate, 1 - exact(alpha).rate, rtol=1e-6)
        assert_allclose(
            [found.noise_floor, found.max_stable_step], [exact(alpha).gap(2**20), edge], 1e-6
        )


def test_data_whose_modes_do_not_mix_or_make_no_noise():
    """A row of one-hot data that is drawn with chance p shrinks its mean square by pα(2 − α)."""
    X = np.repeat(np.diag([1, 2, 0.5, 1.5]), [4, 1, 3, 2], axis=0)
    found = mean_square(gd(0.49), least_squares(X, np.arange(10), batch_size=1))
    pulls, chances = 0.49 * np.array([1, 4, 0.25, 2.25]), np.array([0.4, 0.1, 0.3, 0.2])
    assert_allclose(found.rate**2, np.max(1 - chances * pulls * (2 - pulls)), rtol=1e-9)
    assert_allclose(found.max_stable_step, 2 / 4, rtol=1e-7)
    found = mean_square(gd(0.25), least_squares([[1, 1], [-1, -1]], [2, -2], batch_size=1))
    assert_allclose([found.rate, found.noise_floor, found.max_stable_step], [0.5, 0, 1], atol=1e-7)


@slow
def test_many_unknowns():
    """For the rows ±√d·eᵢ in any basis, one draw shrinks the mean square by α(2 − αd)."""
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(300, 300)))[0] * 300**0.5
    problem = least_squares(np.r_[turn, -turn], np.ones(600), batch_size=1)
    found, alpha = mean_square(gd(1e-3), problem), 1e-3
    wanted = [(1 - alpha * (2 - 300 * alpha)) ** 0.5, 150 * alpha / (2 - 300 * alpha), 2 / 300]
    assert_allclose([found.rate, found.noise_floor, found.max_stable_step], wanted, rtol=1e-7)


def test_triple_momentum_on_wide_data_with_a_repeated_column():
    """Flat directions count for nothing, so the reference works in the span of the rows."""
    X, y = random_data(3, 4)
    X = np.c_[X, X[:, 0]]
    found = mean_square(jaxgd.triple_momentum(0.05, 0.6, 0.6), least_squares(X, y, batch_size=2))
    # A lookahead that equals the momentum is Nesterov's method.
    exact = Exact(X @ np.linalg.svd(X)[2][:3].T, y, np.zeros(3), 2, 0.05, 0.6, True)
    assert_allclose([1 - found.rate, found.noise_floor], [1 - exact.rate, 0], 1e-6, 1e-20)


@slow
def test_optax_has_the_same_figures():
    ours, theirs = (
        mean_square(m, three_rows(2)) for m in (nesterov(0.2, 0.5), optax.sgd(0.2, 0.5, True))
    )
    assert repr(ours) == repr(theirs)


@functools.cache
def sgd_map():
    grid = {"step_size": [0.1, 0.5, 1.3], "batch_size": [1, 8], "seed": np.arange(2000)}
    return sweep(three_rows, gd, grid, steps=25)


def test_a_sweep_carries_the_predictions_and_its_means_meet_them():
    runs = sgd_map()
    assert runs.noise_floor.dims == ("step_size", "batch_size")
    at_half = runs.sel(step_size=0.5)
    wanted = np.transpose([WORKED[1][1:], WORKED[8][1:]])
    assert_allclose([at_half.predicted_rate, at_half.noise_floor], wanted, rtol=4e-6)
    assert_allclose(runs.max_stable_step, [[WORKED[1][0], WORKED[8][0]]] * 3, rtol=4e-6)
    assert_allclose(runs.optimal_value, 1 / 36)
    assert runs.noise_floor.sel(step_size=1.3, batch_size=1) == np.inf
    exact = Exact(*map(np.array, THREE_ROWS), np.zeros(2), 1, 0.1, 0, False)
    assert_allclose(runs.predicted_gap[0, 0], exact.gap(25))
    assert_allclose(at_half.value.mean("seed") - 1 / 36, at_half.noise_floor, rtol=0.1)
    assert assert_contraction(runs).checked == 5 * 2000


def test_the_edge_of_sgd_is_predicted_beside_that_of_the_full_batch():
    grid = {"batch_size": {"one": 1, "all": None}, "step_size": [0.5, 1.0, 2.5]}
    edges = jaxgd.landmarks(jaxgd.sweep(three_rows, jaxgd.gd, grid, steps=1)).predicted_edge
    np.testing.assert_allclose(edges, [1.101021, 2], 1e-6)


def test_a_wrong_mean_fails_on_either_side(tmp_path):
    sgd_map().to_netcdf(tmp_path / "runs.nc")
    runs = xr.load_dataset(tmp_path / "runs.nc").sel(step_size=0.5, batch_size=8)
    for factor in (0.75, 1.25):
        with pytest.raises(
            AssertionError, match=r"1 of 1 checked means.*\n.*batch_size=8: the mean"
        ):
            assert_contraction(runs.assign(predicted_gap=factor * runs.predicted_gap))
    for unchecked in (runs.isel(seed=0), runs.where(runs.value < runs.value.median())):
        with pytest.raises(AssertionError, match="nothing could be checked: on minibatches"):
            assert_contraction(unchecked)


def test_few_seeds_raise_no_false_alarm():
    for first in range(0, 400, 8):
        assert_contraction(sgd_map().isel(seed=slice(first, first + 8)))


@slow
def test_the_mean_on_the_way_with_momentum_and_a_swept_ridge():
    X, y = random_data()

    def problem(l2, seed):
        return least_squares(X, y, l2, batch_size=2, seed=seed)

    grid = {"l2": [0.0, 0.3], "seed": np.arange(500), "step_size": 0.05, "momentum": 0.7}
    runs = sweep(problem, nesterov, grid, steps=9)
    wanted = [Exact(X, y, np.full(3, l2), 2, 0.05, 0.7, True).gap(9) for l2 in grid["l2"]]
    assert_allclose(runs.predicted_gap, wanted, rtol=1e-9)
    edge = runs.max_stable_step[1].item()
    assert_allclose(Exact(X, y, np.full(3, 0.3), 2, edge, 0.7, True).rate, 1, rtol=1e-7)
    assert assert_contraction(runs).checked == 1000
    assert runs.batch_size.shape == () and runs.batch_size == 2


@slow
def test_paired_settings_with_their_own_budgets_are_checked_after_pruning():
    def problem(half, seed):
        return three_rows(2 * half, seed)

    steps, halves = [0.02, 0.1, 0.3, 0.5], [1, 1, 4, 4]
    grid = {
        "step_size": xr.DataArray(steps, dims="trial"),
        "half": xr.DataArray(halves, dims="trial"),
        "seed": np.arange(1000),
    }
    prune = jaxgd.halving("value", keep=0.75, rungs=[0.5])
    runs = sweep(problem, gd, grid, steps=lambda half: 24 // half, prune=prune)
    assert runs.batch_size.values.tolist() == [2, 2, 8, 8]
    wanted = [
        Exact(*map(np.array, THREE_ROWS), np.zeros(2), 2 * half, step, 0, False).gap(24 // half)
        for step, half in zip(steps, halves, strict=True)
    ]
    assert_allclose(runs.predicted_gap, wanted)
    assert (runs.status[0] == jaxgd.Status.PRUNED).all()
    assert assert_contraction(runs).checked == 3000
    with pytest.raises(AssertionError, match="3 of 3 checked means"):
        assert_contraction(runs.assign(predicted_gap=runs.predicted_gap / 1.5))


@slow
@pytest.mark.parametrize("seed", [1, 4])
def test_planted_faults_fail_and_their_twins_pass(seed):
    found = dict(planted_minibatches.verdicts(seed))
    assert (found["none"], found["step doubled"], found["step halved"]) == (
        "passed",
        "caught",
        "caught",
    )


@slow
def test_a_diagnosis_gives_the_edge_of_sgd_and_the_batch_size_worth_having():
    X, y = random_data(60, 6)
    X -= X.mean(axis=0)
    report = jaxgd.diagnose(problem := least_squares(X, y, batch_size=1))

    def rate(batch_size, alpha):
        return Exact(X, y, np.zeros(6), batch_size, alpha, 0, False).rate

    assert_allclose(rate(1, report.max_stable_step), 1, atol=1e-7)
    size, half = report.critical_batch_size, 1 / report.max_eigenvalue
    assert rate(size, half) < 1 < rate(size - 1, half)
    assert "for batches of 1" in repr(report)
    assert eval(report.code, {"jaxgd": jaxgd, "problem": problem}).status == jaxgd.Status.CONVERGED


@slow
def test_other_noisy_problems_get_a_caveat_or_no_number():
    def loss(w, X, y):
        return jnp.mean((jnp.tanh(X @ w) - y / 9) ** 2)

    noisy = jaxgd.objective(loss, np.zeros(3), args=random_data(), batch_size=2)
    assert "minibatches need less" in " ".join(repr(jaxgd.diagnose(noisy)).split())
    with pytest.raises(ValueError, match="the noise of minibatches"):
        jaxgd.predict_rate(gd(0.1), noisy, at=np.zeros(3))
    assert "elsewhere" in jaxgd.diagnose(lambda x: jnp.cosh(x), x0=1.0).step_caveat


@pytest.mark.parametrize(
    ("method", "problem", "message"),
    [
        (gd(0.1), lambda: least_squares(*THREE_ROWS), "batch_size="),
        (gd(0.1), lambda: least_squares(*THREE_ROWS, batch_size=1, replace=False), "replacement"),
        (
            gd(0.1),
            lambda: least_squares(np.ones((2, 1001)), [0, 1], batch_size=1),
            "1,000 unknowns",
        ),
        (gd(jaxgd.periodic([1, 2])), lambda: three_rows(1), "constant coefficients"),
        (jaxgd.chebyshev(1, 2), lambda: three_rows(1), "Chebyshev"),
        (gd(-1), lambda: three_rows(1), "above 0"),
    ],
)
def test_what_has_no_prediction_is_refused(method, problem, message):
    with pytest.raises(ValueError, match=message):
        mean_square(method, problem())
