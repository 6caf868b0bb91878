import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_diabetes
from sklearn.linear_model import ElasticNet, LogisticRegression

import jaxgd
from jaxgd import Status, fista, gd, penalties, proximal, sets, solve

X, Y = load_diabetes(return_X_y=True)
X = 20 * X + 0.1


def scikit(X, y, l1, l2=0, intercept=False):
    options = {"fit_intercept": intercept, "tol": 1e-15, "max_iter": 10**6}
    model = ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), **options).fit(X, y)
    return np.r_[model.coef_, [model.intercept_] * intercept]


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        None,
        fista(),
        jaxgd.lbfgs(),
        gd(jaxgd.backtracking()),
        gd(jaxgd.barzilai_borwein()),
        gd(jaxgd.adaptive()),
        jaxgd.heavy_ball(0.2, 0.5),
    ],
    ids=["default", "fista", "lbfgs", "backtracking", "bb", "adaptive", "heavy_ball"],
)
def test_the_elastic_net_agrees_with_scikit_learn(method):
    problem = jaxgd.least_squares(X, Y, intercept=True)
    for l1, l2 in [(2, 0), (0.1, 0), (5, 0.5), (1e3, 0)]:
        solution = solve(problem, method, penalty=penalties.elastic_net(l1, l2))
        theirs = scikit(X, Y, l1, l2, intercept=True)
        assert solution.status == Status.CONVERGED
        assert_allclose(solution.x, theirs, rtol=1e-6)  # so the zeros are exact
        added = l1 * abs(theirs[:-1]).sum() + l2 * theirs[:-1] @ theirs[:-1] / 2
        assert solution.value == pytest.approx(float(problem(theirs) + added))


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, fista()], ids=["default", "fista"])
def test_a_wide_lasso_at_any_scale(method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 80)) + rng.normal(size=(30, 1))
    y = X[:, :5] @ [3, -2, 1, 1, -1] + rng.normal(size=30)
    for scale in (1, 1e-5, 1e5):
        problem = jaxgd.least_squares(scale * X, scale * y)
        solution = solve(problem, method, penalty=penalties.l1(0.02 * scale**2))
        assert solution.status == Status.CONVERGED
        assert_allclose(solution.x, scikit(X, y, 0.02), atol=1e-8)


def test_a_penalty_gives_separable_data_a_minimiser():
    y = X[:, 0] + X[:, 2] > 0
    solution = solve(jaxgd.logistic(X, y), penalty=penalties.l1(0.01))
    options = {"solver": "liblinear", "fit_intercept": False, "tol": 1e-12, "max_iter": 10**4}
    theirs = LogisticRegression(C=100 / len(y), l1_ratio=1, **options).fit(X, y).coef_[0]
    assert solution.status == Status.CONVERGED
    assert_allclose(solution.x, theirs, atol=1e-6)
    assert solve(jaxgd.logistic(X, y), penalty=penalties.l1(0)).status != Status.CONVERGED


def test_a_penalty_of_ones_own_at_any_scale():
    """The nearest point under a penalty on the norm has a closed form."""

    def run(scale, x0):
        def prox(x, size):
            return x * jnp.maximum(0, 1 - 2 * scale * size / jnp.linalg.norm(x))

        penalty = penalties.custom(lambda x: 2 * scale * jnp.linalg.norm(x), prox)
        return solve(
            lambda x: scale * jnp.sum((x - np.array([3.0, 4])) ** 2), x0=x0, penalty=penalty
        )

    starts = jnp.array([[0.0, 0], [3, 4], [1, 0], [1, 0]])
    solutions = jax.vmap(run)(jnp.array([1, 1, 1e-10, 1e10]), starts)
    assert (solutions.status == Status.CONVERGED).all()
    assert_allclose(solutions.x, np.tile([2.4, 3.2], (4, 1)), rtol=1e-9)


@pytest.mark.parametrize("structured", [True, False])
def test_fista_follows_beck_and_teboulle(structured):
    problem, size = jaxgd.least_squares(X, Y), 0.2
    problem = problem if structured else jaxgd.objective(problem.value, np.zeros(10))
    x, y, t = np.zeros(10), np.zeros(10), 1
    for _ in range(25):
        z = y - size * X.T @ (X @ y - Y) / len(Y)
        before, x = x, np.sign(z) * np.maximum(abs(z) - size, 0)
        last, t = t, (1 + np.sqrt(1 + 4 * t**2)) / 2
        y = x + (last - 1) / t * (x - before)
    method = proximal(fista(size, restart=False), penalties.l1(1))
    assert_allclose(solve(problem, method, steps=25).x, x, rtol=1e-9)


def test_fista_finds_the_scale_of_the_loss(float32):
    for scale in (1e-25, 1e-10, 1e10):
        solution = solve(jaxgd.quadratic([scale, 3 * scale], [scale, scale], x0=[5, 5]), fista())
        assert solution.status == Status.CONVERGED
        assert_allclose(solution.x, [1, 1 / 3], rtol=1e-4)


def test_restarts_take_steps_in_proportion_to_the_root_of_kappa():
    for kappa in (1e2, 1e4):
        solution = solve(jaxgd.conditioned_quadratic(kappa), fista(), tol=1e-10)
        assert (solution.status, int(solution.steps) < 30 * kappa**0.5) == (Status.CONVERGED, True)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: penalties.l1(-1), "weight must be"),
        (lambda: penalties.elastic_net(1, [1, np.nan]), "l2 must be"),
        (lambda: penalties.custom(abs, 1), "prox must be a function"),
        (lambda: proximal(gd(1), 0.1), "penalty must be"),
        (lambda: proximal(jaxgd.newton(), penalties.l1(1)), "wrong point"),
        (lambda: proximal(jaxgd.nesterov(1, 0.5), penalties.l1(1)), "wrong point"),
        (lambda: proximal(optax.adam(1), penalties.l1(1)), "wrong point"),
        (lambda: proximal(jaxgd.lbfgs(), penalties.custom(abs, max)), "wrong point"),
        (lambda: jaxgd.preconditioned(proximal(gd(1), penalties.l1(1))), "wrong point"),
        (lambda: jaxgd.projected(proximal(gd(1), penalties.l1(1)), sets.box()), "wrong point"),
        (lambda: solve(abs, gd(jaxgd.polyak()), x0=1, penalty=penalties.l1(1)), "no penalty"),
        (lambda: solve(abs, gd(jaxgd.doubling()), x0=1, penalty=penalties.l1(1)), "no penalty"),
        (lambda: solve(abs, x0=1, constraint=sets.box(), penalty=penalties.l1(1)), "into the prox"),
        (lambda: solve(abs, x0=1j, penalty=penalties.l1(1)), "real parameters"),
        (lambda: solve(abs, x0=1, penalty=penalties.l1([1, 2])), "weight must fit"),
    ],
)
def test_what_would_be_wrong_is_refused(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
