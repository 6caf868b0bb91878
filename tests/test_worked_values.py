"""Values worked by hand, and figures for California Housing recomputed with NumPy."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import Status, theory


def path(problem, step_size, steps):
    history = jaxgd.solve(problem, jaxgd.gd(step_size), steps=steps, history=["x", "value"]).history
    return history["x"], history["value"]


PARABOLA = jaxgd.objective(lambda t: 2 * (t - 3) ** 2, -1.0)


@pytest.mark.parametrize(
    ("step_size", "points"), [(1 / 8, [1, 2, 5 / 2]), (1 / 2, [7, -1, 7]), (3 / 4, [11, -13, 35])]
)
def test_parabola(step_size, points):
    assert path(PARABOLA, step_size, 3)[0].tolist() == [-1, *points]


def test_bowl():
    bowl = jaxgd.objective(lambda p: ((p[0] - 1) ** 2 + 4 * (p[1] + 1) ** 2) / 2, [3, 1])
    points, values = path(bowl, 1 / 4, 2)
    assert points.tolist() == [[3, 1], [5 / 2, -1], [17 / 8, -1]]
    assert values.tolist() == [10, 9 / 8, 81 / 128]
    best = jaxgd.tuned(jaxgd.gd, 1, 4)
    assert (best.step_size, jaxgd.predict_rate(best, [1, 4])) == pytest.approx((2 / 5, 3 / 5))


def test_line_fit():
    X, y = np.array([[1, -1], [1, 0], [1, 1]]), np.array([0, 1, 3])
    fit = jaxgd.least_squares(X, y)
    points, values = path(fit, 1, 2)
    assert_allclose(points[1:], [[4 / 3, 1], [4 / 3, 4 / 3]], rtol=1e-14)
    assert_allclose(values[1:], [1 / 9, 1 / 27], rtol=1e-13)
    limit = jaxgd.solve(fit, jaxgd.gd(1))
    assert_allclose([*limit.x, limit.value], [4 / 3, 3 / 2, 1 / 36], rtol=1e-10)
    scaled = jaxgd.objective(lambda w: 6 * fit(w), np.zeros(2))
    assert_allclose(path(scaled, 1 / 6, 2)[0], points, rtol=1e-14)


def test_diagonal_quadratic():
    problem = jaxgd.quadratic([2, 5], [4, -5], x0=[0, 1])
    assert_allclose(path(problem, 1 / 5, 2)[0][1], [4 / 5, -1])
    assert_allclose(jaxgd.solve(problem, jaxgd.gd(1 / 5)).x, [2, -1], rtol=1e-9)
    assert_allclose(theory.mode_factors(jaxgd.gd(1 / 5), [2, 5]), [3 / 5, 0])


def test_flat_direction_keeps_its_start():
    solution = jaxgd.solve(jaxgd.quadratic([1, 0], [1, 0], x0=[0, 7]), jaxgd.gd(1))
    assert (solution.x.tolist(), solution.steps, solution.status) == ([1, 7], 1, Status.CONVERGED)


@pytest.mark.parametrize(("kappa", "degrees"), [(1, 0), (10, 52.1), (20, 57.7)])
def test_angle_to_the_minimum(kappa, degrees):
    assert round(np.degrees(theory.descent_angle([1, kappa], [2, 1])), 1) == degrees


def test_random_three_by_three():
    rng = np.random.default_rng(160)
    M, b = rng.normal(size=(3, 3)), rng.normal(size=3)
    A = M @ M.T + 0.6 * np.eye(3)
    mu, _, L = np.linalg.eigvalsh(A)
    problem, size = jaxgd.quadratic(A, b), np.linalg.norm(np.linalg.solve(A, b))
    assert round(L / mu, 3) == 13.591

    def solve(step_size, momentum, error):
        method = jaxgd.heavy_ball(step_size, momentum)
        return jaxgd.solve(problem, method, until={"distance": error * size})

    best = 2 / (L + mu)
    assert [solve(best, momentum, 1e-8).steps for momentum in (0, 0.5, 0.8)] == [125, 53, 155]
    assert [solve(step_size, 0, 1e-10).steps for step_size in (best, 1 / L)] == [156, 300]
    assert solve(0.99 * 2 / L, 0, 1e-8).status == Status.CONVERGED
    assert solve(1.01 * 2 / L, 0, 1e-8).status == Status.DIVERGED


def test_steps_per_digit():
    best = jaxgd.tuned(jaxgd.gd, 1, 100)
    assert jaxgd.predict_rate(best, [1, 100]) == pytest.approx(99 / 101)
    assert round(float(theory.forecast_steps(best, [1, 100], 1e-10)) / 10) == 115


@pytest.fixture(scope="module")
def california(data_folder):
    table = pd.read_csv(data_folder / "california_housing.csv")
    return table[["MedInc", "HouseAge", "AveRooms", "AveBedrms"]], table["MedHouseVal"]


def test_california_spectrum_and_edge(california):
    grid = {"step_size": [1.5e-3, 2.8e-3]}
    runs = jaxgd.sweep(jaxgd.least_squares(*california), jaxgd.gd, grid, tol=1e-6)
    eigenvalues = runs.eigenvalues.values
    assert_allclose(eigenvalues, [0.043413, 3.04228, 15.82756, 1015.3093], rtol=1e-5)
    assert round(eigenvalues[-1] / eigenvalues[0], 2) == 23_387.04
    assert theory.max_stable_step(jaxgd.gd(1), eigenvalues[-1]) == pytest.approx(
        1.96984e-3, abs=5e-9
    )
    assert runs.status.values.tolist() == [Status.MAX_STEPS, Status.DIVERGED]
    for rate in (runs.rate, runs.predicted_rate):
        assert (round(float(rate[0]), 6), round(float(rate[1]), 4)) == (0.999935, 1.8429)


def test_california_steps(california):
    X, y = (np.asarray(part) for part in california)
    eigenvalues, vectors = np.linalg.eigh(X.T @ X / len(X))
    w = np.linalg.lstsq(X, y)[0]
    best = jaxgd.tuned(jaxgd.gd, eigenvalues[0], eigenvalues[-1])
    assert theory.forecast_steps(best, eigenvalues, 1e-3) == 80_776
    assert theory.forecast_steps(best, eigenvalues, 1e-3, start=w @ vectors) == 79_295
    until = {"distance": 1e-3 * np.linalg.norm(w)}
    assert jaxgd.solve(jaxgd.least_squares(X, y), best, until=until, max_steps=1e5).steps == 79_295


@pytest.mark.parametrize(("intercept", "loss"), [(False, 0.311754), (True, 0.307928)])
def test_california_optimal_loss(california, intercept, loss):
    solution = jaxgd.solve(jaxgd.least_squares(*california, intercept=intercept))
    assert (solution.status, round(float(solution.value), 6)) == (Status.CONVERGED, loss)


def test_california_standardized(california):
    X, y = (np.asarray(part) for part in california)
    raw, with_intercept = (jaxgd.least_squares(X, y, intercept=i) for i in (False, True))
    assert round(float(jaxgd.spectrum(jaxgd.standardize(raw)).kappa), 1) == 256.5
    assert round(float(jaxgd.spectrum(raw, preconditioner="jacobi").kappa), 1) == 256.5
    problem = jaxgd.standardize(with_intercept)
    spectrum = jaxgd.spectrum(problem)
    assert_allclose(spectrum.eigenvalues, [0.068827, 0.904573, 1, 1.099406, 1.927193], atol=1e-6)
    best = jaxgd.tuned(jaxgd.gd, spectrum.min, spectrum.max)
    assert theory.forecast_steps(best, spectrum.eigenvalues, 1e-3) == 97
    # The intercept is at its optimum after a few steps; the count is for the four slopes.
    size = np.linalg.norm(np.linalg.lstsq((X - X.mean(axis=0)) / X.std(axis=0), y)[0])
    solution = jaxgd.solve(problem, best, until={"distance": 1e-3 * size})
    assert (solution.steps, round(float(solution.value), 5)) == (94, 0.30793)
