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
