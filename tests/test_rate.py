"""A measured rate is right or NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd import Status, conditioned_quadratic, gd, heavy_ball, solve, sweep

slow = pytest.mark.slow
CYCLING = jaxgd.tuned(heavy_ball, 1, 25)
SILVER_RATE = 0.99583


def lessard(x):
    """The function on which Lessard, Recht and Packard show that tuned heavy ball cycles."""
    beyond_one = jnp.where(x < 2, x**2 / 2 + 24 * x - 12, 12.5 * x**2 - 24 * x + 36)
    return jnp.where(x < 1, 12.5 * x**2, beyond_one)


def silver(kappa=1e3):
    """Altschuler and Parrilo's steps for L = 1, with a period of 16."""

    def size(t):
        return (1 + kappa * t) / (1 + t)

    z = 1 / kappa
    sizes = [size(z)]
    for _ in range(4):
        s = 1 - z + (1 + (1 - z) ** 2) ** 0.5
        sizes, z = [*sizes[:-1], size(z / s), *sizes[:-1], size(z * s)], z * s
    return gd(lambda step: jnp.asarray(sizes)[step % 16])


def test_a_cycle_has_a_rate_of_exactly_one():
    run = solve(lessard, CYCLING, x0=3.3, max_steps=300)
    assert (run.status, run.rate) == (Status.MAX_STEPS, 1)


@pytest.mark.promotes("optax")
@pytest.mark.parametrize(
    "method",
    [
        pytest.param(silver(), id="silver"),
        pytest.param(gd(lambda step: jnp.where(step % 50 == 0, 20, 1.0)), id="rare", marks=slow),
        pytest.param(gd(jaxgd.backtracking()), id="backtracking", marks=slow),
        pytest.param(optax.lbfgs(), id="lbfgs", marks=slow),
        pytest.param(optax.adam(0.01), id="adam", marks=slow),
    ],
)
def test_five_steps_do_not_speak_for_a_method_that_counts_or_searches(method):
    assert np.isnan(solve(conditioned_quadratic(1e3), method, tol=1e-6).rate)


@slow
@pytest.mark.promotes("optax")
def test_a_counter_that_the_step_ignores_does_not_matter():
    method = optax.inject_hyperparams(optax.sgd)(0.2)
    assert solve(jaxgd.quadratic([1, 4], [1, 4]), method, tol=1e-6).rate == pytest.approx(0.8)


@pytest.mark.parametrize("options", [{}, pytest.param({"steps": 100}, marks=slow)])
def test_a_run_that_lands_in_a_corner_has_a_rate_of_zero(options):
    run = solve(
        jaxgd.quadratic([1, 2], [5, 9]), gd(0.02), constraint=jaxgd.sets.box(-1, 1), **options
    )
    assert (run.x.tolist(), run.rate) == ([1, 1], 0)


@slow
@pytest.mark.parametrize("x64", [True, False])
def test_chaos_and_long_cycles_never_seem_to_contract(x64):
    def bumpy(x):
        return jnp.sum(jnp.logaddexp(x, -x * jnp.array([1, 0.5, 0.2])) + jnp.sin(3 * x) / 10)

    grid = {"step_size": np.geomspace(0.5, 15, 500), "momentum": [0, 0.8]}
    with jax.enable_x64(x64):
        runs = sweep(
            jaxgd.objective(bumpy, [2.0, -3, 4]), heavy_ball, grid, tol=1e-4, max_steps=2000
        )
    rates = runs.rate.values[runs.status == Status.MAX_STEPS]
    assert len(rates) > 500 and (rates == 1).sum() > 20
    assert not (abs(rates - 1) > 0.01).any()


@slow
def test_an_early_window_is_not_taken_for_the_end_of_clustered_modes(float32):
    """The steps fade into rounding while faster modes still make up most of them."""
    grid = {"kappa": np.geomspace(2, 300, 8), "step_size": np.linspace(0.2, 1.8, 20)}
    runs = sweep(conditioned_quadratic, gd, grid, max_steps=50_000)
    truth = np.maximum(1 - runs.step_size / runs.kappa, runs.step_size - 1)
    assert runs.rate.count() > 45
    assert (abs(runs.rate - truth) / (1 - truth)).max() < 0.1


def test_an_exact_line_search_from_its_worst_start():
    run = solve(jaxgd.quadratic([1, 9], x0=[9, 1]), gd(jaxgd.exact_step()), tol=1e-6)
    assert run.rate == pytest.approx(0.8, rel=1e-9)


@pytest.mark.parametrize("momentum", [0, pytest.param(0.9, marks=slow)])
def test_a_run_that_stops_among_slow_modes_has_no_rate(momentum):
    """At κ = 3,000 the steps at the stop shrink several times faster than the slowest mode."""
    kappas, step = np.array([3, 30, 3000.0]), 1 if momentum == 0 else 0.1
    grid = {"kappa": kappas, "step_size": step, "momentum": momentum}
    runs = sweep(conditioned_quadratic, jaxgd.nesterov, grid, tol=1e-3)
    assert (runs.status == Status.CONVERGED).all() and runs.rate[-1].isnull()
    runs = sweep(conditioned_quadratic, jaxgd.nesterov, grid, tol=1e-10, max_steps=10**5)
    keep = 1 - step / kappas
    truth = [abs(np.roots([1, -(1 + momentum) * k, momentum * k])).max() for k in keep]
    np.testing.assert_allclose(1 - runs.rate, 1 - np.array(truth), rtol=0.1)


@slow
def test_steps_that_cancel_over_a_period_do_not_pass_for_faded(float32):
    def method(step_size):
        return gd(jaxgd.periodic([step_size, 3 * step_size]))

    sizes = np.array([1.2, 1.29, 1.3224])
    runs = sweep(conditioned_quadratic(2), method, {"step_size": sizes}, tol=1e-3)
    truth = ((1 - sizes) * (1 - 3 * sizes)) ** 0.5
    assert not (abs(runs.rate - truth) > 0.1 * (1 - truth)).any()


@slow
def test_an_exact_line_search_has_its_limit_or_no_rate():
    eigenvalues = grad = np.geomspace(1e-3, 1, 32)
    for _ in range(10_000):
        grad = grad / np.linalg.norm(grad)
        for _ in range(2):
            grad = grad - eigenvalues * grad * (grad @ grad) / (grad @ (eigenvalues * grad))
    truth = np.linalg.norm(grad) ** 0.5
    early, late = (
        solve(conditioned_quadratic(1e3), gd(jaxgd.exact_step()), tol=tol).rate
        for tol in (1e-3, 1e-9)
    )
    assert np.isnan(early)
    assert 1 - late == pytest.approx(1 - truth, rel=0.05)


@slow
@pytest.mark.parametrize(("decay", "rate"), [(0.999, np.nan), (1.0, 0.8)])
def test_a_schedule_that_is_held_in_a_float_has_no_rate(decay, rate):
    def update(grad, size, params=None):
        return -size * grad, decay * size

    method = optax.GradientTransformation(lambda params: jnp.asarray(0.2), update)
    run = solve(jaxgd.quadratic([1, 4], [1, 4]), method, tol=1e-6)
    np.testing.assert_allclose(run.rate, rate)


@slow
def test_the_edge_is_found_although_no_stable_run_has_settled():
    grid = {"step_size": np.linspace(0.5, 2.3, 10)}
    runs = sweep(conditioned_quadratic(1e6), gd, grid, tol=1e-3)
    assert not (runs.rate < 1).any()
    assert jaxgd.landmarks(runs).edge == pytest.approx(2)
