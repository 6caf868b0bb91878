import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import penalties, sets, solve
from tests import reference

RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 4)) + 0.5
Y = X @ [1, -2, 3, 0] + RNG.normal(size=30) / 10
H = X.T @ X / 30
MODES = pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])


def inverse_on(free):
    inverse = np.zeros((4, 4))
    inverse[np.ix_(free, free)] = np.linalg.inv(H[np.ix_(free, free)])
    return inverse


@MODES
def test_ridge_regression(jacobian):
    def fit(y, l2):
        solution = solve(jaxgd.least_squares(X, y, l2))
        return solution.x, solution.value

    (by_y, by_l2), (_, value_by_l2) = jax.jit(jacobian(fit, (0, 1)))(Y, 0.1)
    inverse = np.linalg.inv(H + 0.1 * np.eye(4))
    w = inverse @ X.T @ Y / 30
    assert_allclose(by_y, inverse @ X.T / 30, atol=1e-12)
    assert_allclose(by_l2, -inverse @ w)
    assert_allclose(value_by_l2, w @ w / 2)


@pytest.mark.slow
@MODES
def test_a_box(jacobian):
    def fit(y, upper):
        w = solve(jaxgd.least_squares(X, y), constraint=sets.box(-1, upper)).x
        return w, w

    (by_y, by_upper), w = jacobian(fit, (0, 1), has_aux=True)(Y, 2.0)
    assert w[1:3].tolist() == [-1, 2]
    inverse = inverse_on([0, 3])
    assert_allclose(by_y, inverse @ X.T / 30, atol=1e-12)
    assert_allclose(by_upper, np.eye(4)[2] - inverse @ H[2], atol=1e-12)


@MODES
@pytest.mark.slow
def test_the_lasso(jacobian):
    def fit(y, weight):
        w = solve(jaxgd.least_squares(X, y), penalty=penalties.l1(weight)).x
        return w, w

    (by_y, by_weight), w = jacobian(fit, (0, 1), has_aux=True)(Y, 0.3)
    assert np.sign(w).tolist() == [1, -1, 1, 0]
    inverse = inverse_on([0, 1, 2])
    assert_allclose(by_y, inverse @ X.T / 30, atol=1e-12)
    assert_allclose(by_weight, -inverse @ np.sign(w), atol=1e-12)


def root(t):
    """log t, as the minimiser of a function that closes over t."""
    return solve(lambda p: jnp.exp(p["w"]) - t * p["w"], x0={"w": 0.0, "n": 3}).x["w"]


def test_a_closure_to_second_order():
    assert_allclose(jax.grad(jax.jit(jax.grad(root)))(2.0), -1 / 4)


def test_a_curved_constraint_and_a_large_problem():
    target = np.linspace(1, 2, 100)

    def nearest(t):
        return solve(lambda x: jnp.sum((x - t) ** 2), x0=np.zeros(100), constraint=sets.ball()).x[0]

    unit = target / np.linalg.norm(target)
    expected = (np.eye(100)[0] - unit[0] * unit) / np.linalg.norm(target)
    assert_allclose(jax.grad(nearest)(target), expected, atol=1e-10)


def test_a_run_that_missed_has_no_derivative():
    """The budget ends; a threshold is met far from the minimiser; one is met close to it."""

    def fit(b, budget, threshold):
        options = {"max_steps": budget, "until": {"grad_norm": threshold}}
        return solve(jaxgd.quadratic([4.0], b[None]), jaxgd.gd(0.1), **options).x[0]

    budgets, thresholds = jnp.array([3, 300, 300]), jnp.array([1e-6, 0.5, 1e-6])
    slopes = jax.vmap(jax.grad(fit))(jnp.ones(3), budgets, thresholds)
    assert_allclose(slopes, [np.nan, np.nan, 1 / 4])


@MODES
@pytest.mark.parametrize("make", [jaxgd.gd, optax.sgd])
def test_a_fixed_length_is_unrolled(jacobian, make):
    def run(alpha, x0):
        history = jaxgd.History("x", every=2)
        solution = solve(lambda x: x**2 / 2, make(alpha), x0=x0, steps=5, history=history)
        return solution.x, solution.history["x"]

    (by_alpha, by_start), (path, _) = jacobian(run, (0, 1))(0.25, 3.0)
    assert_allclose([by_alpha, by_start], [-15 * 0.75**4, 0.75**5])
    assert_allclose(path, [0, -6 * 0.75, -12 * 0.75**3])


def test_unrolled_momentum_agrees_with_differences_of_plain_numpy():
    b = X.T @ Y / 30

    def theirs(beta):
        walk = reference.iterates("nesterov", lambda x: H @ x - b, np.zeros(4), 0.2, beta)
        x = [next(walk) for _ in range(21)][-1]
        return x @ H @ x / 2 - b @ x

    ours = jax.grad(lambda m: solve(jaxgd.quadratic(H, b), jaxgd.nesterov(0.2, m), steps=20).value)
    assert_allclose(ours(0.3), (theirs(0.3 + 1e-5) - theirs(0.3 - 1e-5)) / 2e-5, rtol=1e-6)
