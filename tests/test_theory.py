import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import theory
from jaxgd.theory import Regime
from tests import reference

MOMENTUM_KINDS = ["heavy_ball", "nesterov"]
EIGENVALUES = np.array([0.01, 0.2, 0.7, 1.0])


@pytest.mark.parametrize("kind", MOMENTUM_KINDS)
def test_factors_are_the_eigenvalues_of_the_iteration(kind):
    for alpha, beta in np.random.default_rng(0).uniform([-0.5, -0.5], [4.5, 1.2], (200, 2)):
        factors = theory.mode_factors(getattr(jaxgd, kind)(alpha, beta), EIGENVALUES)
        assert_allclose(
            factors, reference.root_moduli(kind, EIGENVALUES, alpha, beta)[:, 0], rtol=1e-10
        )


@pytest.mark.parametrize("kappa", [1, 4, 100, 1e8])
def test_tuned_rates(kappa):
    def gap(constructor, **options):
        method = jaxgd.tuned(constructor, 3, 3 * kappa, **options)
        return 1 - jaxgd.predict_rate(method, [3, 3 * kappa])

    assert gap(jaxgd.gd) == pytest.approx(2 / (kappa + 1), rel=1e-7)
    assert gap(jaxgd.heavy_ball) == pytest.approx(2 / (kappa**0.5 + 1), rel=1e-7)
    assert gap(jaxgd.nesterov) == pytest.approx(2 / (3 * kappa + 1) ** 0.5, rel=1e-7)
    assert gap(jaxgd.nesterov, textbook=True) == pytest.approx(kappa**-0.5, rel=1e-7)


def test_prediction_under_jit_vmap_and_grad():
    def rate(kappa):
        return jaxgd.predict_rate(jaxgd.tuned(jaxgd.heavy_ball, 1, kappa), jnp.array([1, kappa]))

    assert_allclose(jax.jit(jax.vmap(rate))(jnp.array([4.0, 9, 100])), [1 / 3, 1 / 2, 9 / 11])
    assert jax.grad(lambda a: jaxgd.predict_rate(jaxgd.gd(a), [2, 5]))(0.1) == -2


@pytest.mark.parametrize(
    ("kind", "beta"), list(itertools.product(MOMENTUM_KINDS, [-0.3, 0, 0.5, 0.95]))
)
def test_stability_ends_at_the_limit(kind, beta):
    edge = theory.max_stable_step(getattr(jaxgd, kind)(0.1, beta), L=5)
    inside, outside = (
        reference.root_moduli(kind, [5], f * edge, beta).max() for f in (0.999, 1.001)
    )
    assert inside < 1 < outside


def test_nothing_is_stable_uphill_or_without_friction():
    assert theory.max_stable_curvature(jaxgd.gd(-1)) == 0
    assert theory.max_stable_curvature(jaxgd.heavy_ball(1, 1)) == 0


def test_regimes():
    regimes = theory.mode_regimes(jaxgd.gd(0.1), [-1, 0, 5, 10, 15, 20, 25])
    names = ["DIVERGENT", "FLAT", "MONOTONE", "ONE_STEP", "ALTERNATING", "CYCLE", "DIVERGENT"]
    assert [Regime(r).name for r in regimes] == names
    # With β = 1/4 heavy ball oscillates for 1/4 < αλ < 9/4, and is stable up to 5/2.
    regimes = theory.mode_regimes(jaxgd.heavy_ball(1, 0.25), [0.24, 0.26, 2.24, 2.26, 2.5, 2.6])
    names = ["MONOTONE", "OSCILLATING", "OSCILLATING", "ALTERNATING", "CYCLE", "DIVERGENT"]
    assert [Regime(r).name for r in regimes] == names


@pytest.mark.parametrize("kind", MOMENTUM_KINDS)
def test_modal_errors_and_forecast_follow_the_iteration(kind):
    start, method = np.array([1.0, -2, 0, 3]), getattr(jaxgd, kind)(0.9, 0.95)
    walk = reference.iterates(kind, lambda e: EIGENVALUES * e, start, 0.9, 0.95)
    errors = np.array(list(itertools.islice(walk, 900)))
    assert_allclose(
        theory.modal_errors(method, EIGENVALUES, start, np.arange(900)), errors, atol=1e-11
    )
    ratios = np.linalg.norm(errors, axis=1) / np.linalg.norm(start)
    for tol in (2, 0.3, 1e-2, 1e-4, 1e-8):
        assert (
            theory.forecast_steps(method, EIGENVALUES, tol, start) == (ratios <= tol).argmax() * 1.0
        )


def test_forecast_of_slow_and_hopeless_runs():
    assert theory.forecast_steps(jaxgd.gd(1), [1e-8], 0.5) == np.ceil(
        np.log(0.5) / np.log(1 - 1e-8)
    )
    assert theory.forecast_steps(jaxgd.gd(1), [0.5, 3], 1e-3) == np.inf
    assert theory.forecast_steps(jaxgd.gd(1), [0.5, 3], 1e-3, start=[1, 0]) == 10


def test_bounds_are_attained_on_the_extreme_modes():
    problem = jaxgd.quadratic([2, 8])
    assert theory.gap_bounds(3, 2, 8) == (problem([3, 0]), problem([0, 3]))
    assert theory.error_bound(2 * 3, mu=2) == 3
    end = jaxgd.solve(problem, jaxgd.gd(0.2), x0=[3, 0], steps=4).value
    assert theory.gap_after(9, rate=0.6, steps=4) == pytest.approx(end)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxgd.tuned(jaxgd.gd, 2, 1), "mu must not exceed L"),
        (lambda: jaxgd.tuned(jaxgd.gd, 0, 1), "mu must be finite and above 0"),
        (lambda: jaxgd.predict_rate(jaxgd.gd(1), []), "eigenvalues is empty"),
        (lambda: jaxgd.predict_rate(jaxgd.gd(1), [np.nan]), "eigenvalues must be finite"),
        (lambda: jaxgd.predict_rate(jaxgd.gd(optax.linear_schedule(1, 0, 9)), [1]), "no rate"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
