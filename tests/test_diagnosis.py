import html
import re
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.datasets import load_breast_cancer

import jaxgd
from jaxgd.diagnosis import curvature, forecasts
from tests.test_assert_contraction import TwoPercentOff

# Every regression has four unknowns, so that the tests share their compilations.
NAMES = ["a", "b", "c", "d"]
*COLUMNS, Y = np.random.default_rng(0).normal(size=(5, 200))
A, B, C, D = COLUMNS
UNEVEN = np.c_[30 * A, B + 3, C + 3, D]


def diagnose(*columns, **options):
    problem = jaxgd.least_squares(np.column_stack(columns), Y, intercept=len(columns) == 3)
    return jaxgd.diagnose(problem, names=NAMES[: len(columns)], **options)


def blamed(report):
    return {finding.kind: set(finding.columns) for finding in report.findings}


def kappa_of(X):
    return np.linalg.cond(X) ** 2


def by_route(report, field, method="gd"):
    return {f.variables: getattr(f, field) for f in report.forecasts if f.method == method}


def test_california(data_folder):
    table = pd.read_csv(data_folder / "california_housing.csv")
    X, y = table[["MedInc", "HouseAge", "AveRooms", "AveBedrms"]], table["MedHouseVal"]
    report = jaxgd.diagnose(jaxgd.least_squares(X, y), names=X.columns, verify=True)
    assert_allclose(report.eigenvalues, [0.043413, 3.04228, 15.82756, 1015.3093], rtol=1e-5)
    assert_allclose([report.kappa, report.max_stable_step], [23_387.04, 1.96984e-3], rtol=3e-6)
    assert_allclose(by_route(report, "kappa")["standardized"], 256.5, atol=0.05)
    assert_allclose(report.kappa_with_intercept, 28.0006, atol=1e-4)
    assert blamed(report) == {
        "scale": {"HouseAge", "AveBedrms"},
        "offset": set(X.columns),
        "collinearity": {"AveRooms", "AveBedrms"},
    }
    assert report.forecasts[0].predicted == 79_295
    assert [f.measured for f in report.forecasts] == [f.predicted for f in report.forecasts]
    assert "28.0" in re.search(r"different\s+model.*?\.\n", str(report), re.DOTALL)[0]


def test_forecasts_match_a_plain_loop_and_the_runs():
    report = diagnose(*UNEVEN.T, verify=True)
    scaled = UNEVEN / np.linalg.norm(UNEVEN, axis=0)
    for route, X in {"as given": UNEVEN, "standardized": scaled, "Jacobi": scaled}.items():
        H, error, steps = X.T @ X, np.linalg.lstsq(X, Y)[0], 0
        goal, (mu, *_, L) = 1e-3 * np.linalg.norm(error), np.linalg.eigvalsh(H)
        while np.linalg.norm(error) > goal:
            error, steps = error - 2 / (L + mu) * H @ error, steps + 1
        assert by_route(report, "predicted")[route] == by_route(report, "measured")[route] == steps
        assert_allclose(by_route(report, "kappa")[route], L / mu)
    assert report.confirmed
    z_scored = (UNEVEN - UNEVEN.mean(axis=0)) / UNEVEN.std(axis=0)
    assert_allclose(report.kappa_with_intercept, kappa_of(np.c_[z_scored, np.ones(200)]))


def test_a_faulty_method_is_not_confirmed(monkeypatch):
    monkeypatch.setattr(forecasts, "_FOR_QUADRATICS", {"heavy_ball": (TwoPercentOff, {})})
    report = diagnose(*UNEVEN.T, verify=True)
    assert report.confirmed is False
    assert "differs" in str(report)


@pytest.mark.parametrize("X", [UNEVEN[:, :3], np.c_[A + 1e9, B, np.full(200, 0.1)]])
def test_the_line_of_code_fits_the_same_model(X):
    problem = jaxgd.least_squares(X, Y, intercept=True)
    solution = eval(jaxgd.diagnose(problem).code, {"jaxgd": jaxgd, "problem": problem})
    assert solution.status == jaxgd.Status.CONVERGED
    varying = (X - X[0])[:, np.ptp(X, axis=0) > 0]
    expected = np.linalg.lstsq(np.c_[varying, np.ones(200)], Y)[0]
    assert_allclose(solution.x[:2], expected[:2], rtol=1e-4)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ((A, B, C, D), {}),
        ((A, 100 * B, C, D / 100), {"scale": {"b", "d"}}),
        (((A + 20) / 20, B, C), {"offset": {"a"}}),
        ((A, B, A + C / 10, D), {"collinearity": {"a", "c"}}),
        ((A, B, A - B, D), {"rank": {"a", "b", "c"}}),
        ((A > 0, A <= 0, C), {"rank": {"a", "b", "the intercept"}}),
        ((A, np.full(200, 0.7), C), {"constant": {"b"}}),
        ((A, B, 0 * C, D), {"constant": {"c"}}),
    ],
)
def test_the_columns_to_blame(columns, expected):
    report = diagnose(*columns)
    assert blamed(report) == expected
    deficient = bool({"rank", "constant"} & set(expected))
    assert (report.rank, report.kappa == np.inf) == (4 - deficient, deficient)


def test_units_do_not_pass_for_rank_deficiency():
    report = diagnose(1e9 * A, B, 1e-9 * C, D)
    assert (report.rank, set(blamed(report))) == (4, {"scale", "precision"})
    assert_allclose(by_route(report, "kappa")["standardized"], 1, atol=0.8)


def test_a_constant_is_seen_through_a_million_rows():
    x = np.random.default_rng(0).normal(size=(10**6, 3))
    report = jaxgd.diagnose(
        jaxgd.least_squares(x * [1, 1, 0] + [0, 0, 0.1], x[:, 2], intercept=True)
    )
    assert blamed(report) == {"constant": {"x[2]"}}
    assert_allclose(by_route(report, "kappa")["standardized"], 1, atol=0.01)


def test_a_constant_is_not_taken_for_a_spread_of_rounding():
    X = np.c_[np.arange(5000), np.full(5000, 0.1)]
    standard = jaxgd.standardize(jaxgd.logistic(X, X[:, 0] % 2, intercept=True))
    assert not standard.matrix.values[:, 1].any()


def test_a_flat_direction_does_not_slow_the_forecast():
    assert diagnose(A, A, C, D, verify=True).confirmed


@pytest.mark.parametrize(
    ("diagonal", "b", "kind"), [([1, -1], [1, 1], "indefinite"), ([1, 0], [1, 1], "unbounded")]
)
def test_no_advice_without_a_minimum(diagonal, b, kind):
    report = jaxgd.diagnose(jaxgd.quadratic(diagonal, b))
    assert (report.findings[0].kind, report.forecasts, report.code) == (kind, (), None)


def test_a_large_problem_gets_bounds():
    report = jaxgd.diagnose(jaxgd.conditioned_quadratic(100, 3000), tol=0.1)
    assert (report.accuracy, report.eigenvalues) == ("bound", None)
    assert report.forecasts[0].predicted == np.ceil(np.log(0.1) / np.log(99 / 101))


@pytest.mark.parametrize("l2", [0, 0.5])
def test_far_more_columns_than_rows(l2):
    X = np.random.default_rng(0).normal(size=(20, 3000))
    report = jaxgd.diagnose(jaxgd.least_squares(X, Y[:20], l2))
    eigenvalues = np.linalg.eigvalsh(X @ X.T / 20)
    kappa = (eigenvalues[-1] + l2) / (l2 or eigenvalues[0])
    assert_allclose(by_route(report, "kappa")["as given"], kappa, rtol=1e-3)
    assert (report.rank, [*blamed(report)]) == ((None, []) if l2 else (20, ["rank"]))


def test_wide_classes_are_separable_unless_rows_clash():
    X = np.random.default_rng(0).normal(size=(3, 2100))
    assert jaxgd.diagnose(jaxgd.logistic(X, [0, 1, 1])).separable
    assert not jaxgd.diagnose(jaxgd.logistic(X[[0, 0, 0]], [0, 1, 1])).separable


@pytest.mark.parametrize("size", [2100, 4200])
def test_a_large_matrix_that_is_badly_scaled(size):
    # Pairs of unknowns with [[a², ab/2], [ab/2, b²]] have known eigenvalues, and rescaled κ = 3.
    sizes = np.geomspace(1, 1e7, size)
    a, b = sizes.reshape(2, -1)
    A = scipy.sparse.diags_array([a * b / 2, sizes**2, a * b / 2], offsets=[-len(a), 0, len(a)])
    greater = (a**2 + b**2 + np.hypot(a**2 - b**2, a * b)) / 2
    report = jaxgd.diagnose(jaxgd.quadratic(A, np.ones(size)))
    assert_allclose(report.kappa, greater.max() / (0.75 * (a * b) ** 2 / greater).min(), rtol=1e-3)
    assert {"x[0]", f"x[{size - 1}]"} <= blamed(report)["scale"]
    assert_allclose(by_route(report, "kappa")["Jacobi"], 3, rtol=1e-3)
    assert "jacobi" in report.code


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.diags_array])
@pytest.mark.parametrize("size", [4, 2100])
def test_a_positive_diagonal_is_not_singular(form, size):
    diagonal = np.geomspace(1, 2e13, size)
    report = jaxgd.diagnose(jaxgd.quadratic(form(diagonal), diagonal))
    assert_allclose(report.kappa, 2e13, rtol=1e-3)
    assert "scale" in blamed(report)


def test_an_accelerator_is_not_given_a_long_run(monkeypatch):
    problem = jaxgd.quadratic([1, 1e5], [1, 1])
    gpu = SimpleNamespace(devices=[SimpleNamespace(platform="gpu")])
    assert forecasts.affordable_steps(problem) > 10**6
    monkeypatch.setattr(forecasts, "find_host", lambda _: gpu)
    assert forecasts.affordable_steps(problem) <= 10**5


def test_logistic(monkeypatch):
    X, y = load_breast_cancer(return_X_y=True)
    X, design = X[:, :3], np.c_[X[:, :3], np.ones(len(y))]
    w = np.zeros(4)
    for _ in range(20):  # IRLS
        p = expit(design @ w)
        w -= np.linalg.solve(design.T * (p * (1 - p)) @ design, design.T @ (p - y))
    report = jaxgd.diagnose(jaxgd.logistic(X, y, intercept=True))
    assert_allclose(report.kappa, kappa_of(design))
    assert_allclose(report.max_stable_step, 8 * len(y) / np.linalg.norm(design, 2) ** 2)
    assert_allclose(report.kappa_at_solution, kappa_of(design * np.sqrt(p - p * p)[:, None]), 1e-6)
    assert (report.separable, report.accuracy) == (False, "estimate")

    report = jaxgd.diagnose(jaxgd.logistic(X, X[:, 0] > 14, intercept=True))
    assert (report.separable, report.code) == (True, None)

    # A sample that misses the one row on the wrong side is separable, but the data is not.
    monkeypatch.setattr(curvature, "_SAMPLE_ROWS", 8)
    monkeypatch.setattr(curvature, "_SAMPLE_ROWS_PER_COLUMN", 1)
    labels = (X[:, 0] > 14) ^ (np.arange(len(y)) == np.argsort(X[:, 0])[450])
    assert not jaxgd.diagnose(jaxgd.logistic(X, labels, intercept=True)).separable


def test_any_loss():
    def loss(p):
        return jnp.cosh(p["w"][0] - 1) + jnp.cosh(p["w"][1]) + 100 * (p["b"] - 1) ** 2

    report = jaxgd.diagnose(loss, x0={"w": jnp.zeros(2), "b": 0.0, "n": 3})
    assert_allclose(report.eigenvalues, [1, np.cosh(1), 200])
    assert_allclose(report.kappa_at_solution, 200)
    assert report.findings[0].columns[0] == "x['b']"


def test_names_stay_text():
    names = ["<script>x</script>", "[bold red]:smile:{}", "\x1b[2J", "d"]
    report = jaxgd.diagnose(jaxgd.least_squares(np.c_[A, B, A + B, D], Y), names=names)
    assert all(name in str(report) for name in (*names[:2], r"\x1b[2J"))
    assert "<script>" not in report._repr_html_()
    assert names[0] in html.unescape(report._repr_html_())


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (UNEVEN, {"names": ["a"]}, "names must be a list of 4"),
        (UNEVEN, {"tol": 1}, "tol must be between 0 and 1"),
        (UNEVEN, {"x0": [np.nan] * 4}, "x0 must be finite"),
        (UNEVEN * [1, 1e200, 1, 1], {"names": NAMES}, "column 'b' has a size of"),
        (0 * UNEVEN, {}, "every column of the data is zero"),
    ],
)
def test_bad_input(X, options, message):
    with pytest.raises(ValueError, match=message):
        jaxgd.diagnose(jaxgd.least_squares(X, Y), **options)
