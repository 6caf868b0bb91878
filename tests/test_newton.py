import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer, load_svmlight_file
from sklearn.linear_model import LogisticRegression

import jaxgd
from jaxgd import Status, logistic, newton, solve


def scikit_fit(X, y, l2, intercept):
    model = LogisticRegression(
        C=1 / (l2 * len(y)), fit_intercept=intercept, solver="newton-cholesky", tol=1e-14
    ).fit(X, y)
    return np.r_[model.coef_[0], model.intercept_[: int(intercept)]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "optimum"),
    [
        ("heart_scale", 0.36380296114125),
        ("a1a", 0.32170958888322),
        ("mushrooms", 0.01448586612833),
    ],
)
def test_logistic_optima(data_folder, name, optimum):
    X, y = load_svmlight_file(data_folder / "libsvm" / name)
    solution = solve(logistic(X, y, l2=1 / len(y)), newton(), history="grad_norm", max_steps=30)
    assert (solution.status, solution.value) == (
        Status.CONVERGED,
        pytest.approx(optimum, abs=1e-13),
    )
    assert_allclose(solution.x, scikit_fit(X.toarray(), y, 1 / len(y), False), atol=1e-9)
    default = solve(logistic(X, y, l2=1 / len(y)))
    assert (default.status, default.steps < 25) == (Status.CONVERGED, True)
    assert_allclose(default.x, solution.x, atol=1e-9)
    norms = np.asarray(solution.history["grad_norm"])
    a, b, c = norms[norms > 1e-14][-3:]
    assert np.log(c / b) / np.log(b / a) > 1.7  # the order of convergence


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a1a", "mushrooms"])
def test_real_data_that_is_separable_in_part_or_whole(data_folder, name):
    solution = solve(logistic(*load_svmlight_file(data_folder / "libsvm" / name)))
    assert solution.status != Status.CONVERGED
    assert "separable" in solution.message


@pytest.mark.parametrize(
    "options", [{}, {"tol": 1e-2}, {"method": jaxgd.gd(1), "tol": 1e-2}], ids=str
)
def test_only_separable_data_is_called_so(options):
    def run(X):
        return solve(logistic(X, [0, 1, 1, 0]), **options)

    whole, partly, overlapping = (
        [[-2, 0], [1, 0], [3, 1], [-1, 1]],
        [[1, 0], [1, 0], [0, 1], [2, 0]],
        [[1, 0], [2, 0], [0, 1], [0, 2]],
    )
    solutions = jax.vmap(run)(jnp.array([whole, partly, overlapping], float))
    assert solutions.separable.tolist() == [True, True, False]
    assert (solutions.status == Status.CONVERGED).tolist() == [False, False, True]


@pytest.mark.slow
def test_badly_scaled_features_with_an_intercept():
    X, y = load_breast_cancer(return_X_y=True)
    problem, theirs = logistic(X, y, l2=0.01, intercept=True), scikit_fit(X, y, 0.01, True)
    for form in (problem, jaxgd.standardize(problem)):
        assert_allclose(solve(form).x, theirs, rtol=1e-6)


@pytest.mark.parametrize("l2", [0, 1e-6])
@pytest.mark.slow
def test_a_column_of_timestamps(l2):
    seconds = 60 * np.arange(100.0)[:, None]
    y = seconds[:, 0] + np.random.default_rng(0).normal(0, 2000, 100) > 3000
    solution = solve(logistic(1.7e9 + seconds, y, l2, intercept=True))
    slope = scikit_fit(seconds / 1e3, y, 1e-12, True)[0] / 1e3
    assert (solution.status, solution.x[0]) == (Status.CONVERGED, pytest.approx(slope, rel=1e-4))


def test_the_saddle_of_an_indefinite_quadratic_is_no_solution():
    for A, b in [([1, -1], [1, 0]), ([[1, 2], [2, 1]], [1, 1])]:
        assert solve(jaxgd.quadratic(A, b), max_steps=20).status != Status.CONVERGED


def test_smoothness_and_local_rate():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3)) * [1, 2, 3]
    problem = logistic(X, X[:, 0] + 2 * rng.normal(size=200) > 0)
    L = problem.smoothness()
    assert np.linalg.eigvalsh(X.T @ X)[-1] / 800 == pytest.approx(float(L))
    jaxgd.assert_smooth(problem, L)
    solution = solve(problem, jaxgd.gd(1 / L), tol=1e-7)
    jaxgd.assert_contraction(
        solution, jaxgd.predict_rate(jaxgd.gd(1 / L), problem, at=solution.x), rtol=1e-4
    )


def test_logistic_at_any_margin(float32):
    value, grad = logistic([[1], [1]], [0, 1]).evaluate(jnp.array([1e30]))
    assert (value, grad[0]) == (pytest.approx(5e29), 0.5)
    assert logistic([[1], [-1]], [1, 0])([60]) == pytest.approx(np.exp(-60), rel=1e-5, abs=0)


@pytest.mark.parametrize("y", [[0, 1, 2], [1, 1, 1]])
def test_labels_must_be_two(y):
    with pytest.raises(ValueError, match="y must have exactly two labels"):
        logistic(np.ones((3, 1)), y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "x0", "x"),
    [
        (lambda p: p[0] ** 2 + (p[1] ** 2 - 1) ** 2, [1, 0.01], [0, 1]),
        (lambda p: (p[0] + p[1] - 2) ** 2, [0, 0], [1, 1]),
        (lambda p: jnp.logaddexp(p[0] - 1, 1 - p[0]) + 0 * p[1], [30, 7], [1, 7]),
        (lambda x: x**1.5 - 3 * x, 0.0, 4),
        (lambda z: abs(z - (2 + 3j)) ** 2, 0j, 2 + 3j),
    ],
    ids=["saddle", "singular", "nearly linear", "infinite curvature", "complex"],
)
def test_newton_is_safe(fn, x0, x):
    solution = solve(fn, newton(), x0=x0, max_steps=50)
    assert solution.status == Status.CONVERGED
    assert_allclose(solution.x, x, atol=1e-9)


def test_newton_without_a_matrix():
    """The Hessian would take 80 GB."""
    target = jnp.linspace(1, 2, 100_000)
    solution = solve(lambda x: jnp.sum(jnp.exp(x) - target * x), newton(), x0=jnp.zeros(100_000))
    assert (solution.status, solution.steps < 10) == (Status.CONVERGED, True)
    assert_allclose(solution.x, np.log(target), atol=1e-9)


def test_wide_sparse_least_squares():
    rng = np.random.default_rng(0)
    X, y = scipy.sparse.random_array((200, 100_000), density=1e-3, rng=rng), rng.normal(size=200)
    solution = solve(jaxgd.least_squares(X, y, l2=0.1))
    assert solution.status == Status.CONVERGED
    assert_allclose(
        solution.x, X.T @ np.linalg.solve((X @ X.T).toarray() + 20 * np.eye(200), y), atol=1e-10
    )


def test_newton_stops_at_the_rounding_floor(data_folder):
    A = scipy.io.mmread(data_folder / "spd" / "LFAT5.mtx", spmatrix=False)
    solution = solve(jaxgd.quadratic(A, A @ np.ones(14)))
    assert (solution.status, solution.steps < 10) == (Status.CONVERGED, True)
    assert_allclose(solution.x, 1, rtol=1e-7)


def test_a_fit_that_the_normal_equations_would_lose():
    t = np.linspace(0, 1, 50)
    X, w = np.vander(t, 11) * 10.0 ** np.arange(11), 10.0 ** -np.arange(11)
    solution = solve(jaxgd.least_squares(X, X @ w))
    assert (solution.status, solution.steps < 10) == (Status.CONVERGED, True)
    assert_allclose(solution.x, w, rtol=1e-6)


def test_separable_data_has_a_minimiser_only_in_a_set_that_stops_it():
    def run(upper):
        method = jaxgd.projected(jaxgd.gd(jaxgd.backtracking()), jaxgd.sets.box(0, upper))
        return solve(logistic([[-2], [1], [3]], [0, 1, 1]), method, tol=1e-6)

    solutions = jax.vmap(run)(jnp.array([np.inf, 20]))
    assert solutions.separable.tolist() == [True, False]
    assert (solutions.status[1], solutions.x[1, 0]) == (Status.CONVERGED, 20)


def test_a_degenerate_minimum_at_zero(float32):
    assert solve(lambda x: jnp.sum(x**4), newton(), x0=[1, 2]).status == Status.CONVERGED
