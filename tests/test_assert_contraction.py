import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import jaxgd
from jaxgd import Status, assert_contraction, conditioned_quadratic, gd, heavy_ball, nesterov
from jaxgd.problems.quadratic import Quadratic
from jaxgd.solver import rate as measuring
from tests import planted_faults, reference
from tests.test_rate import CYCLING, SILVER_RATE, lessard, silver


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize("method", [gd, heavy_ball, nesterov])
@pytest.mark.slow
def test_correct_methods_pass_on_the_default_grid(method, x64):
    fixed = {} if method is gd else {"momentum": 0.9}
    edge = jaxgd.theory.max_stable_step(method(1, **fixed), 1)
    grid = {"kappa": np.geomspace(2, 1e4, 64), "step_size": np.linspace(0.005, 1.1, 1024) * edge}
    with jax.enable_x64(x64):
        report = assert_contraction(
            jaxgd.sweep(conditioned_quadratic, method, grid | fixed, tol=1e-6)
        )
    assert report.checked == report.runs == 65_536
    assert report.rates > (30_000 if x64 else 5_000)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize("method", [heavy_ball, nesterov])
def test_correct_methods_pass_at_hostile_settings(method, x64):
    grid = {
        "kappa": np.geomspace(1, 1e6, 7),
        "step_size": np.r_[np.geomspace(1e-4, 1, 20), np.linspace(-0.1, 4.5, 47), 1e3, 1e8, np.nan],
        "momentum": [-0.5, 0, 0.5, 0.99, 1, 1.05],
        "dim": 3,
        "seed": 1,
    }
    with jax.enable_x64(x64):
        runs = jaxgd.sweep(
            conditioned_quadratic, method, grid, tol=1e-13, max_steps=1500, rotate=False
        )
    assert assert_contraction(runs).checked > 0.9 * runs.steps.size


class TwoPercentOff(heavy_ball):
    def step(self, x, state, oracle):
        return heavy_ball(1.02 * self.step_size, self.momentum).step(x, state, oracle)


class FlippedMomentum(heavy_ball):
    def step(self, x, state, oracle):
        return heavy_ball(self.step_size, -self.momentum).step(x, state, oracle)


class Impostor(nesterov):
    def step(self, x, state, oracle):
        return heavy_ball(self.step_size, self.momentum).step(x, state, oracle)


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize("fault", [TwoPercentOff, FlippedMomentum, Impostor])
def test_faulty_methods_are_caught(fault, x64):
    grid = {
        "kappa": np.geomspace(2, 1e3, 8),
        "step_size": np.linspace(0.05, 4, 25),
        "momentum": 0.8,
    }
    with jax.enable_x64(x64):
        runs = jaxgd.sweep(conditioned_quadratic, fault, grid, tol=1e-6)
    with pytest.raises(
        AssertionError, match=r"200 of 200 checked runs.*\n  kappa=.*step_size=.*predicted"
    ):
        assert_contraction(runs)


class Misstep(gd):
    """Gradient descent whose step is too long by a factor, from some step on."""

    factor: float = 1.0
    onset: int = 0

    def init(self, x, oracle):
        return jnp.int32(0)

    def step(self, x, count, oracle):
        size = self.step_size * jnp.where(count >= self.onset, self.factor, 1)
        return jaxgd.Step(-size * oracle.grad, count + 1)


class HighMomentum(heavy_ball):
    def step(self, x, state, oracle):
        return heavy_ball(self.step_size, 1.02 * self.momentum).step(x, state, oracle)


@pytest.mark.parametrize(
    ("kappa", "factor", "onset"), [(10.0, 1.02, 0), (1e3, 2.0, 0), (10.0, 1.02, 20)]
)
def test_a_wrong_step_is_caught_although_the_run_ends_in_rounding(kappa, factor, onset, float32):
    problem = conditioned_quadratic(kappa)
    assert assert_contraction(jaxgd.solve(problem, Misstep(0.9, 1.0, onset))).checked == 1
    with pytest.raises(AssertionError, match="1 of 1 checked runs do not contract"):
        assert_contraction(jaxgd.solve(problem, Misstep(0.9, factor, onset)))


@pytest.mark.slow
def test_wrong_momentum_is_caught_in_every_run_under_default_options():
    grid = {"kappa": np.geomspace(2, 1e4, 12)}
    right, wrong = (
        jaxgd.sweep(conditioned_quadratic, lambda kappa, m=m: m.tuned(1 / kappa, 1), grid)
        for m in (heavy_ball, HighMomentum)
    )
    assert assert_contraction(right).checked == 12
    with pytest.raises(AssertionError, match="12 of 12"):
        assert_contraction(wrong)


@pytest.mark.slow
def test_a_wrong_step_or_status_is_caught_on_any_function(float32):
    problem = jaxgd.objective(valley, [-1.2, 1])
    assert assert_contraction(jaxgd.solve(problem, heavy_ball(0.05, 0.5))).checked == 1
    with pytest.raises(AssertionError, match="1 of 1 checked"):
        assert_contraction(jaxgd.solve(problem, TwoPercentOff(0.05, 0.5)))
    short = jaxgd.solve(problem, heavy_ball(0.05, 0.5), max_steps=8)
    with pytest.raises(AssertionError, match="CONVERGED at step 8, with a relative error"):
        assert_contraction(dataclasses.replace(short, status=np.int32(Status.CONVERGED)))


def test_a_run_that_ends_in_rounding_and_kept_nothing_else_is_not_counted(float32):
    runs = jaxgd.sweep(conditioned_quadratic(10.0), gd, {"step_size": [0.9]})
    with pytest.raises(AssertionError, match="nothing could be checked"):
        assert_contraction(runs.drop_vars(["early_step_norm", "late_step_norm"]))


@pytest.mark.slow
def test_planted_faults_are_caught_and_their_twins_pass(request):
    seeds = range(request.config.getoption("seeds"))
    verdicts = {verdict for seed in seeds for _, verdict in planted_faults.verdicts(seed)}
    assert {"passed", "caught"} <= verdicts <= {"passed", "caught", "within rounding"}


@pytest.mark.parametrize("x64", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_run_that_cycles_fails_the_rate_of_its_hessian(x64):
    with jax.enable_x64(x64):
        run = jaxgd.solve(lessard, CYCLING, x0=3.3, max_steps=300)
        with pytest.raises(AssertionError, match=r"it cycles.*above at_most = 0\.7"):
            assert_contraction(run, at_most=0.7)
        assert_contraction(jaxgd.solve(lessard, CYCLING, x0=0.5, max_steps=300), at_most=0.7)


def test_a_claim_about_a_schedule_is_held_against_its_mean_rate():
    problem = conditioned_quadratic(1e3)
    run = jaxgd.solve(problem, silver(), tol=1e-6)
    with pytest.raises(AssertionError, match=r"mean rate 0\.99.*above at_most = 0\.9"):
        assert_contraction(run, at_most=0.9)
    assert_contraction(run, at_most=SILVER_RATE)
    with pytest.raises(AssertionError, match="nothing that was measured bears on at_most"):
        assert_contraction(jaxgd.solve(problem, silver(), tol=1e-6, max_steps=50), at_most=0.999)


@pytest.mark.slow
def test_documented_rates_pass(float32):
    grid = {"kappa": np.geomspace(2, 1e6, 60)}
    tuned, exact, searched = (
        jaxgd.sweep(conditioned_quadratic, method, grid, tol=1e-5, max_steps=20_000)
        for method in (
            lambda kappa: jaxgd.tuned(heavy_ball, 1 / kappa, 1),
            gd(jaxgd.exact_step()),
            gd(jaxgd.backtracking()),
        )
    )
    root = tuned.kappa**0.5
    assert assert_contraction(tuned, *[(root - 1) / (root + 1)] * 2).checked == 60
    exact, searched = (runs.where(runs.status == Status.CONVERGED) for runs in (exact, searched))
    assert assert_contraction(exact, at_most=lambda kappa: (kappa - 1) / (kappa + 1)).checked > 20
    assert assert_contraction(searched, at_most=1).checked > 20


@functools.cache
def mixed_runs(**options):
    grid = {"kappa": [3.0, 1e3], "step_size": [0.5, 1.0, 2.5], "dim": 2}
    return jaxgd.sweep(conditioned_quadratic, gd, grid, max_steps=200, **options)


@pytest.mark.parametrize("options", [{"tol": 1e-6}, pytest.param({}, marks=pytest.mark.slow)])
@pytest.mark.parametrize("status", [s for s in Status if s <= Status.NON_FINITE])
def test_every_false_status_is_caught(status, options):
    runs = mixed_runs(**options)
    assert assert_contraction(runs).checked == 6
    assert set(runs.status.values.ravel()) == {Status.CONVERGED, Status.MAX_STEPS, Status.DIVERGED}
    false = int((runs.status != status).sum())
    # A run that has converged by the default test has steps as short as a stalled one's.
    count = "[46]" if status == Status.STALLED and not options else false
    with pytest.raises(AssertionError, match=f"{count} of 6 checked"):
        assert_contraction(runs.assign(status=xr.full_like(runs.status, status)))


@pytest.mark.slow
def test_slow_runs_in_single_precision_are_checked_too(float32):
    grid = {"kappa": [10.0, 100.0], "step_size": [0.001, 0.019, 0.3]}
    runs = jaxgd.sweep(lambda kappa: conditioned_quadratic(kappa, seed=0), gd, grid, tol=1e-4)
    assert assert_contraction(runs).checked == 6
    with pytest.raises(AssertionError, match="not CONVERGED, although"):
        assert_contraction(runs.assign(status=xr.full_like(runs.status, Status.STALLED)))
    with pytest.raises(AssertionError, match=": rate"):
        assert_contraction(runs.assign(rate=runs.rate / 2))


@pytest.mark.slow
def test_a_double_root_leaves_no_room_below_it(float32):
    run = jaxgd.solve(conditioned_quadratic(1e6), jaxgd.tuned(heavy_ball, 1e-6, 1), tol=1e-5)
    assert assert_contraction(run, expected=999 / 1001).checked == 1
    with pytest.raises(AssertionError, match="above at_most"):
        assert_contraction(run, at_most=0.997)


def test_a_false_status_of_a_single_run_is_caught():
    run = jaxgd.solve(
        conditioned_quadratic(50, 6, seed=0), heavy_ball(1, 0.8), tol=1e-6, max_steps=20
    )
    with pytest.raises(AssertionError, match="CONVERGED with a gradient norm of"):
        assert_contraction(dataclasses.replace(run, status=np.int32(Status.CONVERGED)))


@pytest.mark.slow
def test_a_faulty_estimator_is_caught(monkeypatch):
    def halved(*arguments, fit_rate=measuring.fit_rate):
        fit = fit_rate(*arguments)
        return fit._replace(rate=fit.rate / 2)

    monkeypatch.setattr(measuring, "fit_rate", halved)
    grid = {"kappa": [3.0, 10.0], "step_size": [0.5, 1.0], "dim": 7}  # nothing else compiles this
    with pytest.raises(AssertionError, match=r"4 of 4.*\n.*: rate"):
        assert_contraction(jaxgd.sweep(conditioned_quadratic, gd, grid, tol=1e-7))


def test_a_faulty_eigendecomposition_is_caught():
    class Halved(Quadratic):
        def diagonalised(self):
            found = super().diagonalised()
            matrix = jax.tree.map(lambda values: values / 2, found.problem.matrix)
            return found._replace(problem=dataclasses.replace(found.problem, matrix=matrix))

    right = conditioned_quadratic(10.0, 2, seed=0)
    runs = jaxgd.sweep(Halved(**vars(right)), gd, {"step_size": [0.5, 1.0]}, tol=1e-6)
    with pytest.raises(AssertionError, match=r"2 of 2.*\n.*misses AV = VΛ"):
        assert_contraction(runs)


@pytest.mark.slow
def test_the_rounding_bound_allows_for_a_rough_eigendecomposition(float32):
    """A GPU's is off by tens of epsilons."""

    class Rough(Quadratic):
        def diagonalised(self):
            found = super().diagonalised()
            matrix = jax.tree.map(lambda values: values * (1 + 2e-5), found.problem.matrix)
            return found._replace(problem=dataclasses.replace(found.problem, matrix=matrix))

    problem = Rough(**vars(conditioned_quadratic(10.0, 6, seed=0)))
    grid = {"step_size": np.linspace(0.05, 4, 40), "momentum": 0.8}
    runs = jaxgd.sweep(problem, heavy_ball, grid, tol=1e-3, rotate=False)
    assert assert_contraction(runs).checked == 40


def test_chexs_keywords_and_switch():
    runs = slow_runs()
    with pytest.raises(
        AssertionError, match=r"^\[Chex\] Assertion assert_contraction failed: 4 of"
    ):
        assert_contraction(runs, at_most=0.5)
    with pytest.raises(KeyError, match=r"\[Chex\] 4 of 4 checked runs.* \[seed 7\]"):
        assert_contraction(
            runs,
            at_most=0.5,
            custom_message="seed {}",
            custom_message_format_vars=[7],
            include_default_message=False,
            exception_type=KeyError,
        )
    chex.disable_asserts()
    try:
        assert assert_contraction(runs.isel(kappa=[]), at_most=0.5).checked == 0
        assert jax.jit(lambda x: jaxgd.assert_smooth(jnp.square, 1, x))(jnp.ones(2)) == 0
    finally:
        chex.enable_asserts()


@pytest.mark.parametrize(
    ("problem", "x64"),
    [
        (lambda: jaxgd.quadratic([1, 4], [1, 4]), False),
        pytest.param(lambda: jaxgd.objective(valley, [-1.2, 1]), True, marks=pytest.mark.slow),
    ],
)
def test_under_chexify(problem, x64):
    def checked(step_size, bound):
        run = jaxgd.solve(problem(), heavy_ball(step_size, 0.5), tol=1e-5)
        return assert_contraction(run, at_most=bound, custom_message="a {note}")

    with jax.enable_x64(x64):
        chexified = chex.chexify(jax.jit(checked), async_check=False)
        assert chexified(0.05, 0.99).checked == 1
        with pytest.raises(AssertionError, match=r"failed: 1 of 1.*at_most = 0\.5.*a \{note\}"):
            chexified(0.05, 0.5)
        with pytest.raises(RuntimeError, match="chexify"):
            jax.eval_shape(lambda: checked(0.05, 0.99))


@functools.cache
def slow_runs():
    grid = {"kappa": [1e3, 1e4], "step_size": [0.5, 1.0], "dim": 2}
    return jaxgd.sweep(conditioned_quadratic, gd, grid, tol=1e-6)


@pytest.mark.parametrize("wrong", [0.999, 0.99991, np.nan])
def test_a_rate_is_judged_by_its_distance_from_one(wrong):
    runs = slow_runs().copy(deep=True)
    runs.rate.loc[1e4, 1.0] = wrong
    with pytest.raises(AssertionError, match=r"1 of 4 .*\n  kappa=10000, step_size=1, dim=2: rate"):
        assert_contraction(runs)


def test_expected_and_at_most():
    runs = slow_runs()
    truth = 1 - runs.step_size / runs.kappa
    for claim in (lambda kappa, step_size: 1 - step_size / kappa, truth, truth.T.values):
        assert assert_contraction(runs, expected=claim, at_most=claim).rates == 4
    assert_contraction(runs, at_most=1)
    with pytest.raises(AssertionError, match="expected"):
        assert_contraction(runs, expected=lambda kappa, step_size: 1 - 1.02 * step_size / kappa)
    with pytest.raises(AssertionError, match="2 of 4"):
        assert_contraction(runs, at_most=lambda kappa: 1 - 1 / kappa)
    with pytest.raises(AssertionError, match="4 of 4"):
        assert_contraction(runs, at_most=np.nan)
    with pytest.raises(ValueError, match="expected takes 'mu'"):
        assert_contraction(runs, expected=lambda mu: mu)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [True, False])
def test_a_tight_bound_at_a_double_root(x64):
    def textbook(kappa):
        return jaxgd.tuned(nesterov, 1 / kappa, 1, textbook=True)

    with jax.enable_x64(x64):
        runs = jaxgd.sweep(
            conditioned_quadratic, textbook, {"kappa": np.geomspace(2, 1e4, 40)}, tol=1e-4
        )
    assert_contraction(runs, at_most=lambda kappa: 1 - kappa**-0.5)
    with pytest.raises(AssertionError):
        assert_contraction(runs, at_most=lambda kappa: 1 - 1.2 * kappa**-0.5)


def test_the_check_survives_selection_and_netcdf(tmp_path):
    slow_runs().to_netcdf(tmp_path / "runs.nc")
    runs = xr.load_dataset(tmp_path / "runs.nc")
    parts = [
        runs,
        runs.transpose(),
        runs.sel(kappa=1e3),
        runs.isel(kappa=0, step_size=1),
        runs.where(runs.kappa > 2e3),
    ]
    assert [assert_contraction(part).rates for part in parts] == [4, 4, 2, 1, 2]


def test_it_cannot_pass_on_nothing():
    runs = slow_runs()
    no_theory = runs[["steps", "status", "grad_norm", "rate"]]
    for empty in (runs.isel(kappa=[]), runs.where(runs.kappa < 0), no_theory):
        with pytest.raises(AssertionError, match="nothing could be checked"):
            assert_contraction(empty)


def test_single_runs():
    problem = conditioned_quadratic(50, 6, seed=0)
    assert assert_contraction(jaxgd.solve(problem, heavy_ball(1, 0.8), tol=1e-6)).rates == 1
    with pytest.raises(AssertionError, match="gradient norm"):
        assert_contraction(jaxgd.solve(problem, TwoPercentOff(1, 0.8), tol=1e-6))
    methods = jax.vmap(gd)(jnp.array([0.5, 1.9, 2.5]))
    solutions = jax.vmap(lambda method: jaxgd.solve(problem, method, tol=1e-6))(methods)
    assert assert_contraction(solutions, problem=problem, method=methods).checked == 3


def test_a_claim_about_a_function_without_theory():
    solution = jaxgd.solve(jnp.cosh, gd(0.3), x0=1.0, tol=1e-6)
    assert_contraction(solution, expected=0.7)
    with pytest.raises(AssertionError, match=r"rate 0\.7"):
        assert_contraction(solution, at_most=0.68)


@pytest.mark.parametrize("x64", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_sweep_of_a_foreign_optimizer(x64):
    grid = {
        "kappa": np.geomspace(2, 1e4, 8),
        "learning_rate": np.linspace(0.01, 2, 40),
        "momentum": [0, 0.3, 0.9, 0.99],
        "nesterov": True,
    }
    with jax.enable_x64(x64):
        runs = jaxgd.sweep(conditioned_quadratic, optax.sgd, grid, tol=1e-6)
    report = assert_contraction(runs)
    assert report.checked == report.self_derived == 1280 and "self-derived" in str(report)
    truth = reference.root_moduli("nesterov", [1 / 2, 1], 2, 0.9).max()
    assert runs.predicted_rate[0, -1, 2] == pytest.approx(truth, 1e-6)


@pytest.mark.promotes("optax")
def test_single_runs_of_foreign_optimizers():
    problem = jaxgd.quadratic([1, 4], [1, 4])
    run = jaxgd.solve(problem, optax.sgd(0.1), tol=1e-6)
    assert assert_contraction(run, expected=0.9) == jaxgd.testing.Checked(1, 1, 1, 1)
    with pytest.raises(AssertionError, match="expected"):
        assert_contraction(run, expected=0.89)
    with pytest.raises(AssertionError, match="gradient norm"):
        assert_contraction(run, method=optax.sgd(0.102))
    with pytest.raises(AssertionError, match=r"nothing could be checked: no rate.*not linear"):
        assert_contraction(run, method=optax.adam(0.1))


@pytest.mark.slow
def test_a_linear_optimizer_with_no_two_term_form():
    decayed = optax.chain(optax.add_decayed_weights(1.0), optax.sgd(0.1))
    run = jaxgd.solve(jaxgd.quadratic([1, 4], [1, 4]), decayed, steps=40)
    assert assert_contraction(run, expected=0.8).rates == 1
    with pytest.raises(AssertionError, match="expected"):
        assert_contraction(run, expected=0.9)


def valley(x):
    """At its minimiser (1, 1) the Hessian is [[10, −4], [−4, 2]]."""
    return (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


VALLEY, AT_THE_BOTTOM = jaxgd.objective(valley, [-1.2, 1]), 6 + np.array([-1, 1]) * 32**0.5


def test_the_rate_near_a_minimiser():
    run = jaxgd.solve(VALLEY, heavy_ball(0.05, 0.5), tol=1e-6)
    rate = reference.root_moduli("heavy_ball", AT_THE_BOTTOM, 0.05, 0.5).max()
    assert assert_contraction(run, expected=rate, rtol=1e-3).rates == 1
    with pytest.raises(AssertionError, match=": rate"):
        assert_contraction(dataclasses.replace(run, rate=rate + 0.001))
    for wrong in (heavy_ball(0.051, 0.5), heavy_ball(0.1, 0.5), heavy_ball(0.05, 0.49)):
        with pytest.raises(AssertionError, match="1 of 1 checked"):
            assert_contraction(run, method=wrong)
    early = jaxgd.solve(VALLEY, heavy_ball(0.05, 0.5), tol=0.1)
    assert assert_contraction(early) == jaxgd.testing.Checked(runs=1, checked=1, rates=0)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [True, False])
def test_sweeps_on_a_function_that_is_not_quadratic(x64):
    def bumpy(x):
        return jnp.sum(jnp.logaddexp(x, -x * jnp.array([1, 0.5, 0.2])) + jnp.sin(3 * x) / 10)

    # Up to steps that are chaotic or diverge.
    grid = {"step_size": np.geomspace(0.05, 8, 30), "momentum": [0, 0.5, 0.9]}
    with jax.enable_x64(x64):
        problem = jaxgd.objective(bumpy, [2.0, -3, 4])
        for method in (heavy_ball, nesterov):
            runs = jaxgd.sweep(problem, method, grid, tol=1e-4, max_steps=500)
            report = assert_contraction(runs, problem=problem, method=method)
            assert report.checked > 45 and report.rates > 0
        with pytest.raises(AssertionError, match="Pass problem= and method="):
            assert_contraction(runs)
        runs = jaxgd.sweep(problem, TwoPercentOff, grid, tol=1e-4, max_steps=500)
        with pytest.raises(AssertionError, match=r"\d\d of \d\d checked"):
            assert_contraction(runs, problem=problem, method=TwoPercentOff)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        lambda size: optax.sgd(size, 0.5),
        lambda size: jaxgd.chebyshev(0.05 / size, 1 / size),
        lambda size: jaxgd.preconditioned(nesterov(size / 4, 0.5), "jacobi"),
    ],
    ids=["optax", "chebyshev", "preconditioned"],
)
def test_logistic_regression_from_builders(method):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(50, 3)) * [1, 0.5, 0.3], rng.integers(2, size=50)

    def problem(l2):
        return jaxgd.logistic(X, y, l2=l2)

    runs = jaxgd.sweep(problem, method, {"l2": [0.0, 0.01], "size": [0.5, 1.0]}, tol=1e-9)
    report = assert_contraction(runs, problem=problem, method=method)
    assert report.checked == 4 and report.rates >= 2
    with pytest.raises(AssertionError, match="4 of 4"):
        assert_contraction(runs, problem=problem, method=lambda size: method(1.02 * size))


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["steps", "max_steps"])
def test_paired_settings_with_their_own_budgets_are_checked_after_pruning(limit):
    grid = {
        "kappa": [30.0, 100.0],
        "step_size": xr.DataArray([0.1, 0.3, 1.0, 1.5], dims="trial"),
        "momentum": xr.DataArray([0.1, 0.0, 0.3, 0.2], dims="trial"),
        "dim": 4,
    }
    options = {
        limit: lambda kappa: kappa,
        "prune": jaxgd.halving("value", 0.5, rungs=[0.5], per="kappa"),
    }
    options |= {} if limit == "steps" else {"tol": 1e-9}
    runs = jaxgd.sweep(jaxgd.conditioned_quadratic, jaxgd.heavy_ball, grid, **options)
    assert runs.steps.values.tolist() == [[15, 15, 30, 30], [50, 50, 100, 100]]
    assert (
        assert_contraction(runs, at_most=lambda kappa, step_size: 1 - step_size / kappa).checked
        == 8
    )
    with pytest.raises(AssertionError, match=r"4 of 8(.|\n)*although it had"):
        assert_contraction(runs.assign(step_budget=runs.step_budget + 1))
    with pytest.raises(AssertionError, match=r"4 of 8(.|\n)*step_size=1.5.*code 6"):
        assert_contraction(runs.assign(status=0 * runs.status + jaxgd.Status.PRUNED))
