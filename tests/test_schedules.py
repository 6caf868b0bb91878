"""Periodic steps and other schedules, against products of matrices and loops in NumPy."""

import functools

import chex
import jax
import numpy as np
import optax
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import (
    Status,
    assert_contraction,
    conditioned_quadratic,
    gd,
    heavy_ball,
    kernel,
    nesterov,
    periodic,
    predict_rate,
    silver,
    solve,
    sweep,
    theory,
    tracing,
    triple_momentum,
    tuned,
)
from jaxgd.kernel import mapping
from jaxgd.sweeps import plan
from tests import emulation, planted_schedules
from tests.planted_schedules import Planted

slow = pytest.mark.slow
WORKED = [
    pytest.param(gd(periodic([1, 3])), 10, 0.793725, id="1, 3"),
    pytest.param(heavy_ball(periodic([0.8, 1.9]), 0.5), 100, 1.019559, id="heavy ball"),
    pytest.param(gd(silver(1e-3, 1, 16)), 1000, 0.99583, id="silver"),
]


def spectrum_of(kappa, dim=32):
    return np.geomspace(1 / kappa, 1, dim)


def errors(eigenvalues, steps, momenta=(0,), looks_ahead=False):
    """Each mode's error from 1, step after step."""
    error, buffer = np.ones_like(eigenvalues * steps[0]), 0
    for k in range(10**9):
        yield error
        alpha, beta, grad = steps[k % len(steps)], momenta[k % len(momenta)], eigenvalues * error
        buffer = grad + beta * buffer
        error = error - alpha * (grad + beta * buffer if looks_ahead else buffer)


def nesterov_rate(eigenvalue, steps, momenta):
    """From the matrices that act on the error and the buffer."""
    count = np.lcm(len(steps), len(momenta))
    pairs = zip(np.resize(steps, count), np.resize(momenta, count), strict=True)
    matrices = [[[1 - a * (1 + b) * eigenvalue, -a * b * b], [eigenvalue, b]] for a, b in pairs]
    return abs(np.linalg.eigvals(np.linalg.multi_dot(matrices[::-1]))).max() ** (1 / count)


@pytest.mark.parametrize(("method", "kappa", "rate"), WORKED)
def test_worked_rates_are_predicted(method, kappa, rate):
    assert predict_rate(method, spectrum_of(kappa)) == pytest.approx(rate, abs=6e-7)


@pytest.mark.parametrize(
    ("method", "kappa", "rate"),
    [
        pytest.param(*case.values, id=case.id, marks=[slow] * (n < 2))
        for n, case in enumerate(WORKED)
    ],
)
def test_worked_rates_are_measured_and_asserted(method, kappa, rate):
    run = solve(conditioned_quadratic(kappa), method, tol=1e-11)
    assert run.status == (Status.CONVERGED if rate < 1 else Status.DIVERGED)
    assert run.rate == pytest.approx(rate, abs=1e-3 * abs(1 - rate))
    assert assert_contraction(run, expected=rate).rates == 1
    with pytest.raises(AssertionError, match=r"above at_most = 0\.7"):
        assert_contraction(run, at_most=0.7)


def test_a_period_is_not_the_sum_of_its_steps():
    assert predict_rate(gd(3), spectrum_of(10)) > 1
    assert max(predict_rate(heavy_ball(a, 0.5), spectrum_of(100)) for a in (0.8, 1.9)) < 1


@pytest.mark.parametrize("period", [1, 2, 16, 1024])
def test_silver_steps_keep_their_guarantee(period):
    z = 1 / 1e4
    for _ in range(period.bit_length() - 1):
        z *= 1 - z + (1 + (1 - z) ** 2) ** 0.5
    rate = predict_rate(gd(silver(3e-4, 3, period)), 3 * spectrum_of(1e4, 2000))
    assert rate**period == pytest.approx((1 - z) / (1 + z), rel=1e-8)


def test_two_periods_combine_and_a_long_one_does_not_overflow():
    steps, momenta, eigenvalues = [0.3, 1.4], [0.9, 0, 0.5], np.linspace(0.01, 3, 9)
    wanted = [nesterov_rate(eigenvalue, steps, momenta) for eigenvalue in eigenvalues]

    def factors(scale):
        method = nesterov(periodic([scale * step for step in steps]), periodic(momenta))
        return theory.mode_factors(method, eigenvalues)

    assert_allclose([factors(1.0), jax.jit(factors)(1.0)], [wanted] * 2, rtol=1e-12)
    for method in (gd(periodic([10.0] * 999)), heavy_ball(periodic([10.0] * 999), 1e-12)):
        assert_allclose(theory.mode_factors(method, [0.099, 1]), [0.01, 9], rtol=1e-7)


def test_the_edge_of_a_period_is_its_first():
    """(1 − λ)(1 − 3λ) is 1 at 4/3, and (1 − λ)(1 − 8λ) is −1 at (9 − √17)/16."""
    edges = [theory.max_stable_curvature(gd(periodic([1, long]))) for long in (3, 8, -1)]
    assert_allclose(edges, [4 / 3, (9 - 17**0.5) / 16, 2**0.5], rtol=1e-9)
    assert theory.max_stable_curvature(gd(periodic([1, -3]))) == 0


@slow
def test_errors_and_forecasts_are_those_of_a_loop():
    eigenvalues, steps, momenta = spectrum_of(50, 5), [0.3, 1.4], [0.9, 0, 0.5]
    method, start = nesterov(periodic(steps), periodic(momenta)), np.arange(1.0, 6)
    loop = errors(eigenvalues, steps, momenta, looks_ahead=True)
    path = start * np.array([next(loop) for _ in range(500)])
    assert_allclose(theory.modal_errors(method, eigenvalues, start, np.arange(500)), path, 1e-9)
    first = np.argmax(np.linalg.norm(path, axis=1) <= 1e-5 * np.linalg.norm(start))
    assert theory.forecast_steps(method, eigenvalues, 1e-5, start) == float(first) > 0
    assert theory.forecast_steps(method, 4 * eigenvalues, 1e-5, start) == np.inf
    regimes = theory.mode_regimes(gd(periodic([1, 3])), [0.1, 0.5, 1, 2])
    assert [theory.Regime(r).name[:3] for r in regimes] == ["MON", "ALT", "ONE", "DIV"]


@slow
@pytest.mark.promotes("optax")
@pytest.mark.parametrize("looks_ahead", [False, True])
def test_scheduled_momentum_takes_the_path_of_optax(looks_ahead):
    def momentum(k):
        return k / (k + 3)

    sizes, problem = optax.linear_schedule(0, 1, 10), conditioned_quadratic(100, dim=4)
    method = (nesterov if looks_ahead else heavy_ball)(sizes, momentum)
    theirs = optax.inject_hyperparams(optax.sgd, "nesterov")(sizes, momentum, looks_ahead)
    ours, theirs = (solve(problem, own, steps=40) for own in (method, theirs))
    assert_allclose(ours.x, theirs.x, rtol=1e-5)
    assert_allclose(
        1 - ours.x, theory.modal_errors(method, spectrum_of(100, 4), np.ones(4), 40), atol=1e-5
    )
    assert np.isnan(ours.rate)
    assert assert_contraction(ours).checked == 1
    with pytest.raises(AssertionError, match="do not contract"):
        assert_contraction(ours, method=type(method)(sizes, lambda k: k / (k + 2.9)))


@pytest.mark.parametrize("kappa", [10, 100])
def test_triple_momentum(kappa):
    method, rho = tuned(triple_momentum, 1 / kappa, 1), 1 - kappa**-0.5
    alpha, gamma = 1 + rho, rho**2 / (1 + rho) / (2 - rho)
    assert_allclose(
        method.recurrence(), [alpha * (1 + gamma), rho**2 / (2 - rho), alpha * gamma, 0]
    )
    run = solve(conditioned_quadratic(kappa), method, tol=1e-9)
    assert assert_contraction(run, expected={10: 0.6838, 100: 0.9}[kappa]).checked == 1


def two_steps(short, long):
    return gd(periodic([short, long]))


GRID = {
    "kappa": [3.0, 40.0],
    "short": np.linspace(0.11, 1.9, 8),
    "long": np.linspace(1.03, 9, 12),
    "dim": 6,
}


@functools.cache
def two_step_map():
    return sweep(conditioned_quadratic, two_steps, GRID, tol=1e-6, max_steps=700)


@np.errstate(all="ignore")
def test_a_map_of_two_steps_stops_where_a_loop_does():
    runs = two_step_map()
    kappa, short, long = (
        a.values[..., None] for a in xr.broadcast(*runs.steps.coords.values())[:3]
    )
    eigenvalues = kappa ** np.linspace(-1, 0, 6)
    loop = errors(eigenvalues, [short, long])
    norms = np.array([np.linalg.norm(eigenvalues * next(loop), axis=-1) for _ in range(701)])
    converged, grown = norms <= 1e-6 * norms[0], norms >= 1e6 * norms[0]
    grown[1::2] = False
    ended = converged | grown
    assert_array_equal(runs.steps, np.where(ended.any(axis=0), ended.argmax(axis=0), 700))
    assert_array_equal(runs.status == Status.DIVERGED, grown.any(axis=0) & ~converged.any(axis=0))
    factors = abs((1 - short * eigenvalues) * (1 - long * eigenvalues)) ** 0.5
    assert_allclose(runs.predicted_rate, factors.max(axis=-1))
    report = assert_contraction(runs)
    assert report.checked == runs.steps.size
    assert report.rates > 0.8 * runs.steps.size


def test_a_saved_or_masked_map_is_checked_and_a_wrong_one_fails(tmp_path):
    runs = two_step_map()
    runs.to_netcdf(tmp_path / "runs.nc")
    assert assert_contraction(xr.load_dataset(tmp_path / "runs.nc")) == assert_contraction(runs)
    assert assert_contraction(runs.where(runs.kappa > 5)).checked == runs.steps.size // 2
    for name, message in (
        ("schedule_gain", "192 of 192"),
        ("rate", "rate .* is predicted"),
        ("predicted_rate", "predicted_rate is"),
    ):
        with pytest.raises(AssertionError, match=message):
            assert_contraction(runs.assign({name: 1.02 * runs[name]}))


@slow
def test_new_values_compile_nothing(compilations):
    def method(kappa):
        return gd(silver(1 / kappa, 1, 8))

    for kappas in (np.geomspace(10, 100, 5), np.geomspace(20, 300, 5)):
        compilations.clear()
        runs = sweep(conditioned_quadratic, method, {"kappa": kappas}, tol=1e-10)
    assert not compilations
    wanted = [predict_rate(method(kappa), spectrum_of(kappa)) for kappa in kappas]
    assert_allclose(runs.predicted_rate, wanted, rtol=1e-12)
    assert_allclose(1 - runs.rate, 1 - runs.predicted_rate, rtol=0.01)


@slow
def test_growth_within_a_period_is_no_divergence():
    """Chebyshev's 32 steps, longest first, raise the gradient 1e14-fold on the way."""
    sizes = 1 / (0.505 - 0.495 * np.cos(np.pi * (np.arange(32) + 0.5) / 32))

    def method(scale):
        return gd(periodic(scale * sizes))

    runs = sweep(conditioned_quadratic(100), method, {"scale": [1.0, 1.1]}, tol=1e-4, history=1)
    assert runs.history_grad_norm[0].max() > 1e12
    assert runs.status.values.tolist() == [Status.CONVERGED, Status.DIVERGED]
    assert runs.steps[1] % 32 == 0
    assert assert_contraction(runs).checked == 2


@slow
@pytest.mark.promotes("optax")
def test_constants_periods_and_other_schedules_share_a_sweep():
    methods = {
        "constant": lambda a: heavy_ball(a, 0.5),
        "periodic": lambda a: jaxgd.preconditioned(
            nesterov(a, periodic([0.1, 0.5, 0.9])), "jacobi"
        ),
        "warm-up": lambda a: gd(optax.warmup_cosine_decay_schedule(0, a, 10, 60)),
    }
    grid = {"make": methods, "a": [0.1, 0.4]}
    runs = sweep(conditioned_quadratic(30, 4, seed=0), lambda make, a: make(a), grid, steps=60)
    assert runs.predicted_rate.notnull().values.all(axis=1).tolist() == [True, True, False]
    assert assert_contraction(runs).checked == 6
    with pytest.raises(AssertionError, match="4 of 6"):
        assert_contraction(runs.assign(schedule_gain=1.001 * runs.schedule_gain))


@slow
def test_a_period_is_checked_near_a_minimiser_of_any_function():
    valley = jaxgd.objective(lambda x: (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2, [-1.2, 1])
    method = nesterov(periodic([0.03, 0.07]), 0.5)
    rate = max(nesterov_rate(6 + side * 32**0.5, [0.03, 0.07], [0.5]) for side in (-1, 1))
    assert predict_rate(method, valley, at=[1, 1]) == pytest.approx(rate)
    run = solve(valley, method, tol=1e-8)
    assert assert_contraction(run, expected=rate).rates == 1
    with pytest.raises(AssertionError, match="do not contract"):
        assert_contraction(run, method=nesterov(periodic([0.03, 0.071]), 0.5))


@slow
def test_a_period_is_checked_under_jit():
    @functools.partial(chex.chexify, async_check=False)
    @jax.jit
    def check(long):
        method = Planted(two_steps(1, long), two_steps(1, 3))
        return assert_contraction(solve(conditioned_quadratic(10, 4), method, tol=1e-6))

    assert check(3.0).rates == 1
    with pytest.raises(AssertionError, match="do not contract"):
        check(3.05)


@slow
@pytest.mark.gpu
def test_the_gpu_kernel_takes_periodic_steps(monkeypatch):
    def method(long):
        return heavy_ball(periodic([0.5, 1, long]), 0.1)

    grid = {"kappa": 5.0, "long": [1.5, 3.0, 40.0], "dim": 4}
    wanted = sweep(conditioned_quadratic, method, grid, tol=1e-5, kernel=False)
    monkeypatch.setattr(plan, "_kernels", tracing.Cache(8))
    if not kernel.runs_on(jax.devices()[0]):
        monkeypatch.setattr(kernel, "runs_on", lambda device: True)
        monkeypatch.setattr(mapping, "_launch", emulation.launch)
    runs = sweep(conditioned_quadratic, method, grid, tol=1e-5)
    assert runs.loop == "kernel"
    assert_array_equal([runs.steps, runs.status], [wanted.steps, wanted.status])
    assert_allclose(runs.rate, wanted.rate, rtol=1e-6)
    assert assert_contraction(runs).checked == 3


@slow
@pytest.mark.parametrize("kind", [0, 1, 3])
def test_planted_faults_fail_and_their_twins_pass(kind):
    counts = planted_schedules.tally(planted_schedules.KINDS[kind], range(12))
    assert counts["none", "passed"] == counts["steps off by 2%", "caught"] == 12
    assert counts["a step late", "caught"] == 12


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: periodic([]), "from 1 to"),
        (lambda: periodic(0.5), "a list or a vector"),
        (lambda: periodic([1, np.nan]), "must be finite"),
        (lambda: periodic(np.ones((2, 2))), "its shape is"),
        (lambda: silver(0.1, 1, 12), "a power of two"),
        (lambda: silver(2, 1, 4), "mu must not exceed L"),
        (lambda: heavy_ball(0.1, jaxgd.backtracking()), "a number or a schedule"),
        (lambda: theory.max_stable_step(two_steps(1, 3), 1), "max_stable_curvature"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
