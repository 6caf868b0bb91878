"""Each assertion passes where its guarantee holds and fails where it does not."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd import gd, solve

BOWL = jaxgd.quadratic([1, 10], [1, 10])


def test_descent_lemma():
    run = solve(BOWL, optax.sgd(0.15), tol=1e-12, history="x")
    assert jaxgd.assert_descent_lemma(BOWL, run, L=10) == run.steps
    assert jaxgd.assert_descent_lemma(BOWL, run.history["x"][:5], L=10, step_size=0.15) == 4
    with pytest.raises(AssertionError, match=r"L = 9\.5 fails at .* worst is step 0"):
        jaxgd.assert_descent_lemma(BOWL, run, L=9.5)
    with pytest.raises(AssertionError, match="descent lemma"):
        jaxgd.assert_descent_lemma(BOWL, run, L=10, step_size=0.1)
    with pytest.raises(AssertionError, match="fails at 1 of 1"):
        jaxgd.assert_descent_lemma(BOWL, [[0, 0], [np.nan, 0]], L=10)
    with pytest.raises(AssertionError, match="nothing could be checked"):
        jaxgd.assert_descent_lemma(BOWL, [[0, 0]], L=10)


def test_descent_lemma_far_from_the_origin(float32):
    def bowl(x):
        return jnp.sum(jnp.array([1.0, 10]) * (x - 1000) ** 2) / 2

    run = solve(bowl, gd(0.1), x0=[1001, 1001], steps=200, history="x")
    assert jaxgd.assert_descent_lemma(bowl, run, L=10, step_size=0.1) == 200
    with pytest.raises(AssertionError, match="descent lemma"):
        jaxgd.assert_descent_lemma(bowl, run, L=1)


def test_smoothness():
    hidden = jaxgd.quadratic(np.r_[np.ones(499), 2])
    assert jaxgd.assert_smooth(hidden, 2) == 63
    with pytest.raises(AssertionError, match="curvature"):
        jaxgd.assert_smooth(hidden, 1.99)
    with pytest.raises(AssertionError, match="pair"):
        jaxgd.assert_smooth(jaxgd.objective(jnp.abs, 0.0), 100, points=[-1e-3, 1e-3])


@pytest.mark.parametrize("constraint", [jaxgd.sets.ball(2), jaxgd.sets.box()])
def test_average_gap(constraint):
    centre = np.array([1.0, -1, 0.5, 0])
    problem = jaxgd.objective(lambda x: jnp.abs(x - centre).sum(), np.zeros(4))
    R, G = 1.5, 2

    def average(step_size, T):
        return solve(problem, jaxgd.averaged(jaxgd.projected(gd(step_size), constraint)), steps=T)

    for T in (1, 10, 100, 10_000):
        jaxgd.assert_average_gap(problem, average(jaxgd.horizon_step(R, G, T), T), 0, R, G)
    with pytest.raises(AssertionError, match="RG/√T fails"):
        jaxgd.assert_average_gap(problem, average(1e-4, 10_000), 0, R, G)


def test_bregman_decrease():
    A, z = np.array([[1.0, 2, 0], [0, 1, 1]]), np.array([1.0, 1, 1])
    problem = jaxgd.linear_system(A, A @ z, x0=[0.9, 0.8, 1.1])

    def run(scale):
        return solve(problem, jaxgd.entropic(jaxgd.polyak(0, scale)), steps=10, history="x")

    jaxgd.assert_bregman_decrease(problem, run(2), z)
    for scale in (0.2, 8):
        with pytest.raises(AssertionError, match="αf fails"):
            jaxgd.assert_bregman_decrease(problem, run(scale), z)


@pytest.mark.slow
def test_each_assertion_under_chexify():
    A, z = np.array([[1.0, 2, 0], [0, 1, 1]]), np.ones(3)
    system = jaxgd.linear_system(A, A @ z, x0=[0.9, 0.8, 1.1])

    def descent(L):
        run = solve(BOWL, gd(0.15), tol=1e-3, max_steps=100, history="x")
        return jaxgd.assert_descent_lemma(BOWL, run, L), run.steps

    def average(R):
        run = solve(BOWL, jaxgd.averaged(gd(0.01)), steps=9)
        return jaxgd.assert_average_gap(BOWL, run, -5.5, R, 10), 1

    def bregman(scale):
        run = solve(system, jaxgd.entropic(jaxgd.polyak(0, scale)), steps=10, history="x")
        return jaxgd.assert_bregman_decrease(system, run, z), 10

    for check, right, wrong, message in (
        (descent, 10.0, 9.5, r"the descent lemma with L = 9\.5 fails at .* worst is step 0"),
        (lambda L: (jaxgd.assert_smooth(BOWL, L), 63), 10.0, 9.0, "curvature ≤ 9 fails"),
        (average, 1.5, 0.1, "f − f"),
        (bregman, 2.0, 8.0, r"D\(z"),
    ):
        chexified = chex.chexify(jax.jit(check), async_check=False)
        count, wanted = chexified(right)
        assert int(count) == int(wanted)
        with pytest.raises(AssertionError, match=f"failed: {message}"):
            chexified(wrong)


def test_a_bound_holds_where_it_is_tight_and_fails_just_below():
    """Under gd(1/2), the gap of x²/2 from 4 is 8/4ᵏ."""
    run = jaxgd.solve(jaxgd.quadratic([1], x0=[4]), jaxgd.gd(0.5), steps=9, history="gap")
    assert (
        jaxgd.assert_bound(run, lambda k: 8 / 4**k)
        == jaxgd.assert_bound(run, lambda k: 2 / k)
        == 10
    )
    with pytest.raises(
        AssertionError, match=r"1 of 10 steps; worst is step 3, with 0\.125 above 0\.124"
    ):
        jaxgd.assert_bound(run, lambda k: np.where(k == 3, 0.124, 8))
    with pytest.raises(AssertionError, match="10 of 10"):
        jaxgd.assert_bound(run, np.nan)
    with pytest.raises(ValueError, match="record it with history='distance'"):
        jaxgd.assert_bound(run, 1, "distance")


def test_a_run_that_diverges_between_records_breaks_the_bound():
    problem, history = jaxgd.quadratic([1], x0=[4]), jaxgd.History("gap", every=100)
    runs = jaxgd.sweep(problem, jaxgd.gd, {"step_size": [0.5, 3.0]}, steps=200, history=history)
    assert jaxgd.assert_bound(runs.sel(step_size=0.5), 8) == 3
    assert jaxgd.assert_bound(runs.sel(iteration=[0]), 8) == 2
    for diverged in runs, jaxgd.solve(problem, jaxgd.gd(3.0), steps=200, history=history):
        with pytest.raises(AssertionError, match="1 of the runs blew up between two records"):
            jaxgd.assert_bound(diverged, 8)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [True, False])
def test_accelerated_gaps_keep_their_bound_on_a_thousand_problems(x64):
    """Each has L = 1, and starts √8 from its minimiser. Without momentum the bound is broken."""

    def run(method):
        grid = {"kappa": np.geomspace(1, 1e6, 1000), "dim": 8}
        with jax.enable_x64(x64):
            return jaxgd.sweep(jaxgd.conditioned_quadratic, method, grid, steps=400, history="gap")

    def bound(k):
        return 2 * 8 / (k + 1) ** 2

    assert jaxgd.assert_bound(run(jaxgd.nesterov(1, lambda k: k / (k + 3))), bound) == 401_000
    plain = run(jaxgd.gd(1))
    assert jaxgd.assert_bound(plain, lambda k, kappa: 4 * (1 - 1 / kappa) ** (2 * k)) == 401_000
    with pytest.raises(AssertionError, match=r"worst is step \d+ of kappa="):
        jaxgd.assert_bound(plain, bound)
