import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import Status, adaptive, barzilai_borwein, gd, solve
from tests import mgh


def test_adaptive_steps_follow_the_paper():
    gradient, size, ratio = scipy.optimize.rosen_der, 1e-4, np.inf
    before = np.array([-1.2, 1])
    x = before - size * gradient(before)
    for _ in range(19):
        local = np.linalg.norm(x - before) / np.linalg.norm(gradient(x) - gradient(before)) / 2
        last, size = size, min(np.sqrt(1 + ratio) * size, local)
        before, x, ratio = x, x - size * gradient(x), size / last
    solution = solve(mgh.loss("rosenbrock"), gd(adaptive(1e-4)), x0=[-1.2, 1], steps=20)
    assert_allclose(solution.x, x, rtol=1e-7)


def test_barzilai_borwein_takes_secant_steps_and_lets_the_value_rise():
    eigenvalues = np.geomspace(1, 100, 8)
    problem = jaxgd.quadratic(eigenvalues, x0=1 / eigenvalues**0.5)
    history = solve(problem, gd(barzilai_borwein()), steps=25, history=["x", "value"]).history
    s, x = np.diff(history["x"], axis=0), np.asarray(history["x"])
    secant = np.sum(s * s, axis=1) / np.sum(s * eigenvalues * s, axis=1)
    halvings = np.log2(secant[:-1] * -(eigenvalues * x[1:-1])[:, 0] / s[1:, 0])
    assert_allclose(halvings, halvings.round(), atol=1e-7)
    assert np.mean(halvings < 0.5) > 0.8
    assert (np.diff(history["value"]) > 0).any()


@pytest.mark.parametrize("rule", [adaptive(), barzilai_borwein()], ids=["adaptive", "bb"])
def test_no_smoothness_constant_is_needed(rule):
    """Far from its minimum the function is nearly linear, which throws a bare secant step."""

    def run(scale):
        def loss(x):
            return scale * jnp.sum(jnp.sqrt(1 + (np.array([1.0, 5]) * (x - 2)) ** 2))

        return solve(loss, gd(rule), x0=[30, -20])

    solutions = jax.vmap(run)(jnp.array([1, 1e-10, 1e10]))
    assert (solutions.status == Status.CONVERGED).all()
    assert_allclose(solutions.x, 2, rtol=1e-9)
    with pytest.raises(ValueError, match="use it with gd"):
        solve(jnp.square, jaxgd.heavy_ball(rule, 0.5), x0=1.0)
