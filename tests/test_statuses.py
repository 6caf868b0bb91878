"""Statuses on problems that mislead: odd units, offsets, plateaus, saddles and singular minima."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.io
import scipy.optimize
import scipy.special
import sklearn.datasets
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import Status, gd, sets, solve
from tests import known_answers, mgh, reference

slow = pytest.mark.slow


def converged(solution):
    assert solution.status == Status.CONVERGED, solution.message
    return np.asarray(solution.x, float)


@slow
@pytest.mark.promotes("the families are written as a user would")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_random_units_and_offsets(request, dtype):
    seeds = range(request.config.getoption("--seeds") * len(known_answers.FAMILIES))
    found = known_answers.counts(seeds, dtype)
    assert not found["false CONVERGED"]
    assert found["right, called a failure"] <= 1 + found["right"] / 100
    assert found["right"] > 0.8 * found.total()


@slow
@pytest.mark.promotes("the families are written as a user would")
def test_a_plateau_beside_which_the_gradient_overflows():
    assert not known_answers.counts([5646], np.float64)["false CONVERGED"]


def two_terms(x, centres, units):
    return jnp.sum(((x - centres) / units) ** 2)


@pytest.mark.parametrize(
    ("centres", "units", "start"),
    [
        ([5000, 0.03], [100, 0.01], [5000, 0.01]),
        ([3e9, 3e-9], [1e9, 1e-9], [0, 0]),
        ([5e6 + 0.25, 0.03], [1, 1e2], [5e6, 0.01]),
    ],
)
def test_each_entry_is_judged_on_its_own_scale(float32, centres, units, start):
    problem = jaxgd.objective(two_terms, start, (np.array(centres), np.array(units, float)))
    assert_allclose(converged(solve(problem)), centres, rtol=1e-6)


@slow
@pytest.mark.parametrize(("size", "as_function"), [(5, False), (100, False), (100, True)])
def test_a_quadratic_in_any_units(float32, size, as_function):
    units = 10 ** np.random.default_rng(0).uniform(-8, 8, size)
    A = reference.spd_matrix(np.geomspace(1e-2, 1, size)) / np.outer(units, units)
    problem = jaxgd.quadratic(jnp.asarray(A).dot if as_function else A, A @ units)
    assert_allclose(converged(solve(problem)), units, rtol=2e-4)


@slow
@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
def test_a_zero_entry_that_only_rounding_couples_to_the_others(float32, unit):
    X = np.linalg.qr(np.random.default_rng(0).normal(size=(30, 3)))[0] / unit
    answer = unit * np.array([1.3, 0, -0.7])
    plain = jaxgd.objective(lambda w, X, y: jnp.sum((X @ w - y) ** 2), [0, 0, 0], (X, X @ answer))
    for problem in (plain, jaxgd.linear_system(X, X @ answer)):
        assert_allclose(converged(solve(problem)), answer, atol=1e-6 * unit)


def peak_misfit(p, t, y):
    return jnp.sum((p[0] * jnp.exp(-(((t - p[1]) / p[2]) ** 2) / 2) + p[3] - y) ** 2)


def peak_problem(centre, start):
    t = np.linspace(-8, 8, 65)
    return jaxgd.objective(
        peak_misfit, start, (centre + t, 0.8 * np.exp(-((t / 1.3) ** 2) / 2) + 0.1)
    )


def test_an_offset_hides_no_error_at_any_budget(float32):
    problem, answer = peak_problem(59_000, [0.5, 58_999, 2, 0]), [0.8, 59_000, 1.3, 0.1]
    assert_allclose(converged(solve(problem)), answer, atol=4e-3)
    for budget in range(30):
        solution = solve(problem, max_steps=budget)
        assert solution.status != Status.CONVERGED or np.allclose(solution.x, answer, 0, 8e-3)


@pytest.mark.parametrize("centre", [100, 550])
def test_a_well_that_no_probe_finds_leaves_the_function_flat(centre):
    solution = solve(lambda x: -jnp.exp(-((x - centre) ** 2)), x0=1.0)
    assert solution.status == Status.STALLED
    assert "flat" in solution.message


def test_a_model_that_has_underflowed_is_flat(float32):
    solution = solve(peak_problem(550, [1, 1, 1, 0]))
    assert solution.status == Status.STALLED
    assert "flat" in solution.message


@slow
def test_a_first_step_does_not_leap_onto_a_plateau(float32):
    t = np.linspace(0, 4e5, 30)
    y = 2e6 * (1 - np.exp(-5e-6 * t))
    solution = solve(lambda p: jnp.sum((p[0] * (1 - jnp.exp(-p[1] * t)) - y) ** 2), x0=[1e6, 1e-5])
    assert_allclose(converged(solution), [2e6, 5e-6], rtol=1e-4)


@slow
@pytest.mark.parametrize("build", [jaxgd.objective, jaxgd.nonlinear_least_squares])
@pytest.mark.parametrize("span", [4e5, 4e-6])
def test_a_start_in_the_wrong_units_is_solved_or_not_converged(float32, build, span):
    def residual(p, t, y):
        misfit = p[0] * jnp.exp(-t / p[1]) + p[2] - y
        return jnp.sum(misfit**2) if build is jaxgd.objective else misfit

    t = np.linspace(0, span, 50)
    solution = solve(build(residual, [1, 1, 1], (t, 3 * np.exp(-4 * t / span) + 0.5)))
    assert solution.status != Status.CONVERGED or np.allclose(
        solution.x, [3, span / 4, 0.5], 1e-3, 0
    )


@slow
def test_a_likelihood_of_large_numbers(float32):
    prices = np.random.default_rng(0).normal(2e5, 3e4, 200)

    def loss(p):
        return jnp.sum(p[1] + ((prices - p[0]) / jnp.exp(p[1])) ** 2 / 2)

    x = converged(solve(loss, x0=[prices.mean(), 1]))
    assert_allclose(x, [prices.mean(), np.log(prices.std())], rtol=1e-4)


@slow
@pytest.mark.parametrize("size", [3, 60])
def test_an_unknown_that_nothing_depends_on_is_no_plateau(size):
    X = np.random.default_rng(0).normal(size=(200, size)) * (np.arange(size) > 0)
    y = X.sum(axis=1) + np.cos(np.arange(200))
    x = converged(solve(lambda w: jnp.sum((X @ w - y) ** 2), x0=np.full(size, 7.0)))
    assert_allclose(x, [7, *np.linalg.lstsq(X[:, 1:], y)[0]], rtol=1e-8)


def one_sided(p, kind):
    shapes = [
        lambda y: jax.nn.relu(y) ** 2,
        lambda y: (jax.nn.sigmoid(-y) - 2) ** 2,
        lambda y: jnp.tanh(y),
        lambda y: -jnp.exp(-(y**2)),
        lambda y: jnp.exp(-(y**2)),
    ]
    return (p[0] - 1) ** 2 + 1 + jax.lax.switch(kind, shapes, p[1])


@slow
@pytest.mark.parametrize("y0", [-1000.0, -30.0, -7.0])
def test_level_ground_is_not_a_minimum(float32, y0):
    for kind in range(5):
        solution = solve(jaxgd.objective(one_sided, [0, y0], (jnp.int32(kind),)))
        found_the_well = kind == 3 and abs(solution.x[1]) < 1e-3
        assert (solution.status == Status.CONVERGED) == found_the_well, kind


@slow
def test_a_function_that_only_fades_has_no_minimum(float32):
    assert solve(lambda x: 1 + jnp.exp(-x), x0=0.0).status == Status.STALLED
    assert solve(lambda x: jax.nn.relu(x) ** 2, x0=1.0).status == Status.CONVERGED


@slow
@pytest.mark.parametrize("x0", [0.0, 1.0, 3.0])
def test_a_degenerate_minimum_is_no_plateau(x0):
    assert converged(solve(lambda x: (x - 1) ** 4, x0=x0)) == pytest.approx(1, abs=1e-8)
    assert solve(lambda x: (x - 1) ** 3, x0=1.0).status == Status.STALLED


@slow
@pytest.mark.parametrize(
    "restriction",
    [
        {"constraint": sets.ball(1)},
        {"constraint": sets.l1_ball(1)},
        {"constraint": sets.box(-1, 1)},
        {"constraint": lambda x: x / jnp.sqrt(jnp.maximum(x @ x, 1))},
        {"penalty": jaxgd.penalties.custom(lambda x: 0 * x.sum(), lambda x, t: x)},
    ],
    ids=["ball", "l1_ball", "box", "custom set", "custom penalty"],
)
def test_a_maximum_is_not_converged_under_any_restriction(restriction):
    def dome(x):
        return -jnp.sum(np.arange(1.0, 4) * x**2)

    solution = solve(dome, x0=np.zeros(3), **restriction)
    assert solution.status == Status.STALLED
    assert "maximum" in solution.message
    if "constraint" in restriction:
        x = converged(solve(dome, x0=[0.1, 0.1, 0.2], **restriction))
        assert x[2] == pytest.approx(1)


@slow
@pytest.mark.promotes("a user's model", ranks=True)
@pytest.mark.parametrize(("dataset", "l2"), [("iris", 1e-2), ("iris", 0.0), ("wine", 1.0)])
def test_softmax_has_a_singular_minimum(float32, dataset, l2):
    """With no penalty one species is separable, and the value levels out at its least."""
    X, labels = getattr(sklearn.datasets, f"load_{dataset}")(return_X_y=True)

    def loss(w, xp=jnp, logsumexp=jax.nn.logsumexp):
        logits = X @ w[3:].reshape(-1, 3) + w[:3]
        fit = logsumexp(logits, axis=1) - logits[np.arange(len(X)), labels]
        return fit.mean() + l2 * xp.sum(w[3:] ** 2) / 2

    start = np.zeros(3 * X.shape[1] + 3)
    x = converged(solve(loss, x0=start))
    exact = (np, scipy.special.logsumexp)
    least = scipy.optimize.minimize(loss, x, exact, jac="3-point", tol=1e-12).fun
    assert loss(x, *exact) == pytest.approx(least, rel=1e-6)


@slow
def test_a_noisy_likelihood_in_a_box(float32):
    t = np.linspace(0, 5, 40)
    y = np.sin(t) + 0.03 * np.random.default_rng(0).normal(size=40)

    def loss(p, xp=jnp):
        K = p[0] ** 2 * xp.exp(-(np.subtract.outer(t, t) ** 2) / (2 * p[1] ** 2))
        root = xp.linalg.cholesky(K + p[2] ** 2 * np.eye(40))
        return xp.sum(xp.linalg.solve(root, y) ** 2) / 2 + xp.log(xp.diag(root)).sum()

    x = converged(solve(loss, x0=[1, 1, 0.1], constraint=sets.box(0.01, 10)))
    theirs = scipy.optimize.minimize(loss, x, (np,), "Nelder-Mead", tol=1e-9)
    assert_allclose(x, theirs.x, rtol=1e-2)


@slow
@pytest.mark.parametrize("shift", [0, 1])
def test_powells_singular_function(shift):
    loss, start = mgh.loss("powell_singular"), np.array([3.0, -1, 0, 1])
    assert_allclose(converged(solve(lambda x: loss(x - shift), x0=start + shift)), shift, atol=1e-5)


@slow
def test_a_stiff_sparse_system(data_folder):
    A = scipy.io.mmread(data_folder / "bcsstk13.mtx.gz", spmatrix=False)
    x = np.random.default_rng(0).uniform(1, 2, A.shape[0])
    assert_allclose(converged(solve(jaxgd.quadratic(A, A @ x))), x, rtol=1e-6)


@pytest.mark.promotes("optax")
@pytest.mark.parametrize("optimizer", [optax.adam, pytest.param(optax.rmsprop, marks=slow)])
def test_leaving_a_fitted_point_is_not_divergence(optimizer):
    A, b = reference.spd_matrix([1, 3, 10]), np.array([1.0, 2, 3])
    fitted = np.linalg.solve(A, b) + 1e-12
    solution = solve(jaxgd.quadratic(A, b, x0=fitted), optimizer(0.1), steps=1000)
    assert solution.status == Status.COMPLETED
    assert_allclose(solution.x, fitted, atol=0.5)


@slow
def test_divergence_does_not_depend_on_the_unit():
    def run(unit):
        return solve(lambda x: (x / unit) ** 2, gd(1.05 * unit**2), x0=unit, steps=200)

    for unit in (1.0, 1e-9, 1e9):
        assert (run(unit).status, run(unit).steps) == (Status.DIVERGED, int(6 / np.log10(1.1)) + 1)


@slow
def test_an_inflection_is_not_a_minimum(float32):
    solution = solve(lambda p: (p[0] - 1) ** 3 + p[1] ** 2 + 1, x0=[1.5, 1])
    assert solution.status != Status.CONVERGED


def test_a_schedule_may_undo_its_growth():
    roots = 0.505 - 0.495 * np.cos(np.pi * (np.arange(32) + 0.5) / 32)

    def run(sizes, steps):
        method = gd(lambda k: jnp.asarray(sizes)[k % 32])
        return solve(jaxgd.conditioned_quadratic(100), method, steps=steps)

    solution = run(1 / roots, 32)
    assert solution.status == Status.COMPLETED
    assert solution.grad_norm / solution.initial_grad_norm < 1 / np.cosh(32 * np.arccosh(101 / 99))
    assert run(np.full(32, 4.0), 32).status == Status.DIVERGED
    assert run(np.full(32, 4.0), 10_000).status == Status.DIVERGED


@slow
@pytest.mark.parametrize("method", [None, gd(jaxgd.backtracking())], ids=["default", "gd"])
def test_entropy_on_the_simplex(method):
    c = np.array([0.0, 1, 3, 6])

    def loss(p):
        return jnp.sum(jax.scipy.special.xlogy(p, p) + c * p)

    solution = solve(loss, method, x0=np.full(4, 0.25), constraint=sets.simplex())
    assert_allclose(converged(solution), scipy.special.softmax(-c), rtol=1e-7)
    at_a_vertex = solve(loss, method, x0=np.eye(4)[0], constraint=sets.simplex())
    assert at_a_vertex.status == Status.NON_FINITE


@slow
@pytest.mark.parametrize(("upper", "y0"), [(0, 0), (None, 0), (None, 1)])
def test_an_infinite_slope_at_a_bound(upper, y0):
    box = sets.box({"x": None, "y": 0}, {"x": None, "y": upper})
    solution = solve(
        lambda p: (p["x"] - 2) ** 2 + jnp.sqrt(p["y"]), x0={"x": 0, "y": y0}, constraint=box
    )
    assert (solution.status, solution.x) == (Status.CONVERGED, {"x": pytest.approx(2), "y": 0})


def test_none_is_no_bound():
    assert sets.box(1, None)(jnp.array([0.0, 1e300])).tolist() == [1, 1e300]
    assert sets.box([None, 0], [1, None])(jnp.array([-5.0, -5])).tolist() == [-5, 0]


@slow
def test_a_gradient_from_a_callback():
    @jax.custom_vjp
    def outside(x):
        return jax.pure_callback(lambda x: scipy.optimize.rosen(np.asarray(x)), x[0], x)

    def backward(x, cotangent):
        return (
            cotangent * jax.pure_callback(lambda x: scipy.optimize.rosen_der(np.asarray(x)), x, x),
        )

    outside.defvjp(lambda x: (outside(x), x), backward)
    assert_allclose(converged(solve(outside, x0=[-1.2, 1, 0])), 1, rtol=1e-8)


@pytest.mark.parametrize(
    ("loss", "remedy"),
    [
        (lambda x: jax.lax.while_loop(lambda v: v < 9, lambda v: 2 * v, x), "lax.scan"),
        (lambda x: jax.pure_callback(np.square, x, x), "custom_vjp"),
    ],
)
def test_a_function_with_no_derivative_names_the_remedy(loss, remedy):
    with pytest.raises(ValueError, match=remedy):
        solve(loss, x0=1.0)


@slow
@pytest.mark.parametrize(
    ("loss", "method", "said", "unsaid"),
    [
        (lambda x: x**2, gd(jaxgd.polyak(0.25)), "f_min", "saddle"),
        (lambda x: (x - 5) ** 2, gd(1e-20), "too small", "Polyak"),
        (lambda x: x**2, gd(1.0), "cycles", "max_steps"),
        (lambda x: x**2, gd(1e-5), "max_steps", "smaller"),
        (lambda x: abs(x - 0.3) + x**2 / 9, None, "smooth", "step is too"),
    ],
)
def test_a_message_names_one_cause(loss, method, said, unsaid):
    message = solve(loss, method, x0=1.0).message
    assert said in message
    assert unsaid not in message
