"""The default solve of `least_squares` and `logistic`, on columns of any unit and offset."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.special
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import Status, least_squares, logistic, penalties, sets, solve
from tests import nist, regression_cases

slow = pytest.mark.slow
K = np.arange(30.0)
STAMPS, RAMP = (1.7e9 + 128 * K)[:, None], K / 2
LINE = [1 / 256, -1.7e9 / 256]
RNG = np.random.default_rng(3)
Z = RNG.normal(size=(40, 2))
X, Y = Z * [1e-4, 1e3] + [0, 1e8], Z @ [1, -2] + 5 + RNG.normal(size=40)
DESIGN = np.c_[X, np.ones(40)]


def exact_fit(X, y, l2=0.0):
    centred = X - X.mean(axis=0)
    sizes = centred.std(axis=0)
    gram = (centred / sizes).T @ (centred / sizes) / len(y) + np.diag(l2 / sizes**2)
    w = np.linalg.solve(gram, (centred / sizes).T @ (y - y.mean()) / len(y)) / sizes
    return np.append(w, y.mean() - X.mean(axis=0) @ w)


def assert_converged_to(solution, answer, rtol=1e-4):
    assert solution.status == Status.CONVERGED
    assert_allclose(solution.x, answer, rtol)


def traced(X, y):
    return solve(least_squares(X, y, intercept=True))


FORMS = {
    "dense": traced,
    "standardized": lambda X, y: solve(jaxgd.standardize(least_squares(X, y, intercept=True))),
    "own ones": lambda X, y: solve(least_squares(np.c_[X, np.ones(len(y))], y)),
    "sparse": lambda X, y: traced(scipy.sparse.csr_array(X), y),
    "traced": jax.jit(traced),
}


@pytest.mark.parametrize("form", [*list(FORMS)[:-1], pytest.param("traced", marks=slow)])
def test_timestamps(float32, form):
    assert_converged_to(FORMS[form](STAMPS, RAMP), LINE, 1e-6)


@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_digits_that_float32_cannot_hold_are_centred_first(float32, form):
    dates = 20_240_101 + np.arange(30)[:, None]
    solution = FORMS[form](dates, 1e9 + K / 4)
    assert_converged_to(solution, [0.25, 1e9 - 20_240_101 / 4], 1e-6)


def test_an_explicit_method_sees_the_raw_problem():
    step = solve(least_squares(X, Y, intercept=True), jaxgd.gd(1e-20), steps=1).x
    assert_allclose(step, 1e-20 * DESIGN.T @ Y / 40, 1e-9)


@slow
def test_an_explicit_method_that_loses_the_slope_is_not_converged(float32):
    solution = solve(least_squares(STAMPS, RAMP, intercept=True), jaxgd.newton())
    assert solution.status != Status.CONVERGED or solution.x[0] == pytest.approx(1 / 256, 1e-2)


def test_a_ridge_that_dwarfs_a_column_leaves_its_coefficient_exact(float32):
    assert_converged_to(solve(least_squares(X, Y, 1e6, True)), exact_fit(X, Y, 1e6))


def test_results_are_in_the_users_units():
    X, start, weight = Z * [1e-2, 50] + [0, 2000], np.array([3, 0, -1.0]), 0.002
    design = np.c_[X, np.ones(40)]

    def value_and_slope(w):
        residual, weights = design @ w - Y, np.array([weight, weight, 0])
        grad = design.T @ residual / 40
        slope = np.where(w == 0, np.maximum(abs(grad) - weights, 0), grad + weights * np.sign(w))
        return residual @ residual / 80 + weights @ abs(w), np.linalg.norm(slope)

    solution = solve(
        least_squares(X, Y, intercept=True, x0=start),
        penalty=penalties.l1(weight),
        tol=1e-6,
        metrics={"first": lambda w: w[0]},
        history=["x", "value", "grad_norm"],
        max_steps=50,
    )
    path = {name: np.asarray(v[: solution.steps + 1]) for name, v in solution.history.items()}
    values, slopes = np.transpose([value_and_slope(w) for w in path["x"]])
    assert_allclose(path["x"][[0, -1]], [start, solution.x], atol=1e-12)
    assert_allclose([path["value"], path["grad_norm"]], [values, slopes], 1e-6, 1e-8)
    assert solution.metrics["first"] == solution.x[0]
    assert slopes[-1] <= 1e-6 * slopes[0] < slopes[:-1].min()


@pytest.mark.parametrize("run", [lambda f: f, pytest.param(jax.jit, marks=slow)])
def test_a_bound_on_the_intercept(float32, run):
    @run
    def fit(lower):
        return solve(least_squares(STAMPS, RAMP, intercept=True), constraint=sets.box(lower, 1))

    assert_converged_to(fit(-1e7), LINE)
    assert_converged_to(fit(0.0), [STAMPS[:, 0] @ RAMP / (STAMPS**2).sum(), 0])


@slow
@pytest.mark.parametrize("name", ["ball", "l1_ball", "simplex"])
def test_the_other_sets(float32, name):
    """With orthogonal columns each coefficient is a known function of the multiplier."""
    sizes, pulls = np.array([1e-6, 1, 1e6]), np.array([3e-6, 2, 1e6])
    Q = np.linalg.qr(np.random.default_rng(0).normal(size=(16, 3)))[0] * 4

    def fit(multiplier):
        if name == "ball":
            return pulls / (sizes**2 + multiplier)
        return np.maximum(pulls - multiplier, 0) / sizes**2

    answer = fit(1e-6 if name == "ball" else 2e-6)
    constraint = getattr(sets, name)(np.linalg.norm(answer, 2 if name == "ball" else 1))
    solution = solve(least_squares(Q * sizes, Q @ (pulls / sizes)), constraint=constraint)
    assert_converged_to(solution, answer)
    assert solution.value == pytest.approx(np.sum((sizes * answer - pulls / sizes) ** 2) / 2, 1e-4)


@slow
def test_a_set_of_the_users_own(float32):
    def fit(bound):
        problem = least_squares(STAMPS, RAMP, intercept=True)
        return solve(problem, constraint=lambda w: jnp.clip(w, -bound, bound))

    assert_converged_to(fit(1e7), LINE)
    held = fit(1e6)
    assert held.status != Status.CONVERGED or held.x[1] == -1e6


@slow
def test_derivatives_and_vmap_on_timestamps(float32):
    def slope(y):
        return traced(STAMPS, y).x[0]

    centred = STAMPS[:, 0] - STAMPS.mean()
    assert_allclose(jax.jit(jax.grad(slope))(RAMP), centred / (centred @ centred), 1e-4)
    assert_allclose(jax.vmap(slope)(jnp.stack([RAMP, 3 - RAMP])), [1 / 256, -1 / 256], 1e-5)


@slow
def test_logistic_on_raw_california_housing(data_folder, float32):
    table = np.loadtxt(data_folder / "california_housing.csv", delimiter=",", skiprows=1)
    X, y = table[:, :-1], table[:, -1] > 2
    design, z = np.c_[(X - X.mean(axis=0)) / X.std(axis=0), np.ones(len(y))], np.zeros(9)
    for _ in range(15):
        p = scipy.special.expit(design @ z)
        z -= np.linalg.solve(design.T * (p * (1 - p)) @ design, design.T @ (p - y))
    w = z[:-1] / X.std(axis=0)
    assert_converged_to(
        solve(logistic(X, y, intercept=True)), [*w, z[-1] - X.mean(axis=0) @ w], 1e-3
    )


@slow
@pytest.mark.parametrize("name", nist.POWERS)
def test_nist_in_single_precision(data_folder, float32, name):
    X, y, (certified, _) = nist.read(data_folder, name)
    X, intercept = np.hstack([X ** (k + 1) for k in range(nist.POWERS[name])]), name != "NoInt1"
    solution = solve(least_squares(X, y, intercept=intercept))
    assert_converged_to(solution, np.roll(certified, -intercept), 1e-6)
    if name == "Filip":
        for rounded in (X.astype(np.float32), scipy.sparse.csr_array(X)):
            assert traced(rounded, y).status != Status.CONVERGED


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dependent_columns_converge_to_a_modest_solution(float32, dtype):
    X = np.c_[np.add(Z, [100, 2000]), Z.sum(axis=1) + 2100].astype(dtype)
    solution = traced(X, Y)
    assert solution.status == Status.CONVERGED
    fit = exact_fit(Z, Y)
    assert_allclose(solution.x[:2] + solution.x[2], fit[:2], 1e-3)
    assert abs(solution.x[:3]).max() < 3


@slow
@pytest.mark.parametrize("seed", range(2))
def test_generated_cases(seed):
    for case, precision, outcome in regression_cases.outcomes(seed):
        assert outcome == regression_cases.RIGHT, f"{precision}, {case}"
