"""Each example runs, draws its figure, and shows what it says it shows."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxgd
from jaxgd.theory import Regime

pytestmark = pytest.mark.slow
FOLDER = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(FOLDER)

    def run(name):
        names = runpy.run_path(str(FOLDER / f"{name}.py"))
        assert (tmp_path / "results" / f"{name}.png").stat().st_size > 10_000
        return SimpleNamespace(**names)

    return run


def test_zigzag(run):
    paths = run("zigzag").paths
    assert paths[1].tolist() == [[2, 1], [0, 0]]
    for kappa in (10, 20):
        rate, k = (kappa - 1) / (kappa + 1), np.arange(len(paths[kappa]))
        assert_allclose(paths[kappa], np.c_[2 * rate**k, (-rate) ** k])


def test_regimes(run):
    errors = run("regimes").errors
    factors = {"monotone": 0.7, "one step": 0, "alternating": -0.7, "cycle": -1, "divergent": -1.1}
    for name, factor in factors.items():
        assert_allclose(errors[name], factor ** np.arange(11))


def test_scaling(run):
    example = run("scaling")
    assert_allclose(list(example.slopes.values()), [1, 0.5, 0.5], atol=0.04)
    assert (example.runs.steps.sel(dim=400) <= 1.02 * example.runs.steps.sel(dim=4)).all()
    jaxgd.assert_contraction(example.runs)


def test_momentum_map(run):
    example = run("momentum_map")
    for method, (first, last, edge) in example.curves.items():
        runs = example.maps[method]
        alpha = runs.step_size.values
        jaxgd.assert_contraction(runs)
        for row in range(0, 100, 9):
            regimes = jaxgd.theory.mode_regimes(method(1, example.beta[row]), alpha)
            assert (
                (regimes == Regime.OSCILLATING) == ((first[row] < alpha) & (alpha < last[row]))
            ).all()
            clear = abs(alpha - edge[row]) > 1e-6
            assert ((runs.rate[row] < 1) == (alpha < edge[row]))[clear].all()


def test_line_search(run):
    fixed, halving, doubling = run("line_search").runs.values()
    assert max(int(halving.steps), int(doubling.steps)) < 0.6 * int(fixed.steps)
    assert fixed.gradient_evaluations == fixed.steps + 1 < doubling.gradient_evaluations
    assert halving.function_evaluations > 2 * halving.steps


def test_california(run, data_folder):
    example = run("california")
    X, y = np.asarray(example.X), np.asarray(example.y)
    raw, jacobi, centred, z_scored, standardized = example.steps.values()
    assert (raw, z_scored) == (79_295, 94)
    assert standardized <= 97  # the bound for κ = 28
    for data, steps in ((X, jacobi), (X - X.mean(axis=0), centred)):
        scaled = data.T @ data / np.sum(data**2, axis=0)[:, None]
        mu, *_, L = np.sort(np.linalg.eigvals(scaled).real)
        step, w = np.eye(4) - 2 * scaled / (L + mu), np.linalg.lstsq(data, y)[0]
        errors = [np.linalg.norm(np.linalg.matrix_power(step, k) @ w) for k in range(1000)]
        assert steps == np.argmax(errors <= 1e-3 * errors[0])
    assert (example.bounded.status == jaxgd.Status.CONVERGED).all()

    def ridge(l2):
        return np.linalg.solve(X.T @ X + l2 * np.eye(4), X.T @ y)

    for radius, w in zip(example.bounded.radius.values, example.bounded.x, strict=True):
        l2 = 0
        if np.linalg.norm(ridge(0)) > radius:
            l2 = scipy.optimize.brentq(lambda l2, r=radius: np.linalg.norm(ridge(l2)) - r, 0, 1e10)
        assert_allclose(w, ridge(l2), atol=1e-7)


def test_logistic_newton(run, data_folder):
    example = run("logistic_newton")
    assert_allclose(
        list(example.optima.values()), [0.36380296114125, 0.32170958888322, 0.01448586612833]
    )
    assert "separable" in example.unpenalised.message


def test_entropic(run):
    example = run("entropic")
    assert 5 * example.steps["Polyak"] <= example.constant.min()
    assert 0 < example.constant.argmin("step_size") < 39
    assert (example.limits.status == jaxgd.Status.CONVERGED).all()
    assert example.gaps[0] > 0
    assert (np.diff(example.gaps) > 0).all()


@pytest.mark.promotes("flax")
def test_digits_models(run):
    accuracy = run("digits_models").accuracy
    assert accuracy["Flax"] > 0.95 and accuracy["Equinox"] > 0.95


@pytest.mark.promotes("flax")
def test_digits_rates(run):
    example = run("digits_rates")
    runs, winners = example.runs, example.winners
    assert runs.steps.shape == (3, 1000)
    assert_allclose(winners.validation_loss, np.nanmin(runs.validation_loss, axis=1))
    assert (winners.validation_loss < np.log(10) / 3).all()
    assert 1 / 3 < winners.step_size.sel(optimizer="gradient descent") / float(example.edge) < 3


@pytest.mark.promotes("flax")
def test_digits_regularised(run):
    example = run("digits_regularised")
    losses = example.runs.validation_loss.values
    assert losses.shape == (8, 6, 5)
    assert_allclose(example.winner.validation_loss.mean(), np.nanmin(losses.mean(axis=2)))
    again = example.trained.metrics["validation_loss"]
    assert_allclose(again, example.winner.validation_loss[0], rtol=1e-3)
    assert example.accuracy > 0.95


def test_own_method(run):
    example = run("own_method")
    assert example.report.checked == example.report.self_derived == 1600
    # The edge is where −1 is a root: αλ = 2(1 + β)/(1 + β − 2νβ), with ν the blend.
    L = np.linalg.norm(example.images, 2) ** 2 / len(example.images) + example.runs.l2
    marks = jaxgd.landmarks(example.runs)
    assert_allclose(marks.predicted_edge * L, 3.8 / 0.64)
    assert_allclose(marks.edge * L, 3.8 / 0.64, rtol=0.01)


@pytest.mark.promotes("flax")
def test_sharpness(run):
    runs = run("sharpness").runs
    share = runs.history_sharpness * runs.step_size / 2
    assert share.notnull().all() and (share.isel(iteration=0) < 0.3).all()
    assert_allclose(share.isel(iteration=slice(-10, None)), 1, atol=0.15)


@pytest.mark.promotes("flax", ranks=True)
def test_transformer(run, request):
    request.addfinalizer(lambda: jax.config.update("jax_enable_x64", True))
    example = run("transformer")
    assert len((FOLDER / "transformer.py").read_text().splitlines()) < 40
    steps, counts = np.unique(example.runs.steps, return_counts=True)
    assert (steps.tolist(), counts.tolist()) == ([20, 50, 200], [24, 8, 4])
    curve = example.longer.history["held_out"]
    assert_allclose(curve[:21], example.cell.history_held_out, rtol=0.02)
    assert curve[-1] < curve[20] < np.log(27)


def test_silver_steps(run):
    example = run("silver_steps")
    constant, short, long, nesterov = example.slopes.values()
    silver_ratio = 1 + 2**0.5
    assert_allclose(
        [constant, long, nesterov], [1, np.log(2) / np.log(silver_ratio), 0.5], atol=0.1
    )
    assert long < short <= constant + 0.01


def test_sgd_noise(run):
    example = run("sgd_noise")
    runs = example.runs
    is_inside = runs.step_size < runs.max_stable_step
    assert example.gap.notnull().where(is_inside, True).all()
    ratios = (example.gap / runs.noise_floor).where(runs.step_size < runs.max_stable_step / 2)
    assert ratios.count() > 100
    assert 0.6 < ratios.min() < ratios.max() < 1.5
    assert_allclose(ratios.mean(), 1, atol=0.05)


@pytest.mark.promotes("optax")
def test_widths(run):
    best = run("widths").best
    assert (np.diff(best.sel(power=0)) < 0).all() and best[0, 0] >= 8 * best[0, -1]
    assert (best.sel(power=1) == best[0, 0]).all()


def test_worst_case(run):
    example = run("worst_case")
    runs, cycles, hatched = example.runs, example.cycles, example.ax.patches[-1]
    cells = np.stack(np.meshgrid(runs.step_size, runs.momentum), axis=-1).reshape(-1, 2)
    certified = hatched.get_path().contains_points(cells).reshape(cycles.shape)
    assert not (certified & cycles).any()
    assert (certified[0] == (runs.step_size < 1.99)).all()  # gradient descent
    assert cycles.sel(step_size=25 / 9, momentum=4 / 9, method="nearest")


@pytest.mark.promotes("optax")
def test_performance_profile(run):
    example = run("performance_profile")
    results = example.results
    assert (results.status != jaxgd.Status.FAILED).all()
    solved = example.is_solved.sum("problem")
    assert solved.loc["gradient descent"] < solved.loc["Nesterov"]
    assert_allclose([line.get_ydata()[-1] for line in example.ax.lines], solved / 10)
