import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import Status, gd, preconditioned, projected, sets, solve

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 4)) * [1, 2, 0.5, 1] + [0, 1, 0, 0.3]
Y = X @ [1, -2, 3, 0.1] + RNG.normal(size=40)
FIT, H = jaxgd.least_squares(X, Y), X.T @ X / 40


@pytest.mark.parametrize(
    "inner",
    [
        gd(jaxgd.backtracking()),
        jaxgd.nesterov(0.1, 0.9),
        jaxgd.chebyshev(0.1, 7),
        preconditioned(gd(jaxgd.doubling())),
        optax.sgd(0.1),
    ],
    ids=["backtracking", "nesterov", "chebyshev", "jacobi", "optax"],
)
@pytest.mark.slow
def test_bounded_least_squares_agrees_with_scipy(inner):
    lower, upper = [0, -1, -np.inf, 0.5], 2
    solution = solve(FIT, projected(inner, sets.box(lower, upper)))
    assert solution.status == Status.CONVERGED
    assert_allclose(
        solution.x, scipy.optimize.lsq_linear(X, Y, (lower, upper), "bvls").x, rtol=1e-8
    )


@pytest.mark.slow
@pytest.mark.promotes("optax")
@pytest.mark.parametrize(
    ("constraint", "condition", "bounds"),
    [
        (sets.ball(1.5), ("ineq", lambda w: 2.25 - w @ w), None),
        (
            sets.l1_ball(2),
            ("ineq", lambda w: 2 - np.array([1, -1, 1, -1]) @ w),
            [(0, 9), (-9, 0)] * 2,
        ),
        (sets.simplex(3), ("eq", lambda w: w.sum() - 3), [(0, 9)] * 4),
        (lambda w: w - w.mean(), ("eq", np.sum), None),
    ],
    ids=["ball", "l1_ball", "simplex", "custom"],
)
def test_constrained_optima_agree_with_scipy_at_any_scale(constraint, condition, bounds):
    def run(scale):
        problem = jaxgd.objective(lambda w: scale * FIT(w), np.zeros(4))
        return solve(problem, projected(gd(jaxgd.backtracking()), constraint))

    theirs = scipy.optimize.minimize(
        lambda w: np.mean((X @ w - Y) ** 2) / 2,
        np.zeros(4),
        bounds=bounds,
        constraints=dict(zip(("type", "fun"), condition, strict=True)),
        tol=1e-13,
    )
    solutions = jax.vmap(run)(jnp.array([1, 1e-10, 1e10]))
    assert (solutions.status == Status.CONVERGED).all()
    assert_allclose(solutions.x, np.tile(theirs.x, (3, 1)), atol=1e-5)


def test_a_flat_coordinate_at_a_bound_stays():
    solution = solve(lambda p: 3 * p[1], projected(gd(0.1), sets.box(0, 2)), x0=[1, 0])
    assert (solution.status, solution.steps, solution.x.tolist()) == (Status.CONVERGED, 0, [1, 0])


def test_momentum_does_not_stick_to_a_wall():
    method = projected(jaxgd.heavy_ball(0.01, 0.995), sets.non_negative())
    solution = solve(lambda x: (x - 0.01) ** 2, method, x0=100.0, tol=1e-9)
    assert (solution.status, solution.x) == (Status.CONVERGED, pytest.approx(0.01, rel=1e-4))


@pytest.mark.promotes("optax")
def test_projections_at_extremes(float32):
    large = jnp.array([1e8, 3e8])
    assert sets.simplex()(large).tolist() == [0, 1]
    assert sets.l1_ball()(-large).tolist() == [0, -1]
    assert_allclose(sets.ball(5)(jnp.array([3e30, 4e30])), [3, 4], rtol=1e-6)
    for constraint in (sets.ball(), sets.l1_ball()):
        for jacobian in (jax.jacfwd, jax.jacrev):
            assert_allclose(jacobian(constraint)(jnp.zeros(2)), np.eye(2))


def test_a_box_takes_a_pytree_of_bounds():
    clipped = sets.box({"a": 0, "b": [-1, 1]}, 2)({"a": jnp.array([-3.0, 3]), "b": jnp.zeros(2)})
    assert (clipped["a"].tolist(), clipped["b"].tolist()) == ([0, 2], [0, 1])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: projected(jaxgd.newton(), sets.box(0, 1)), "wrong point"),
        (lambda: projected(jaxgd.entropic(), sets.simplex()), "wrong point"),
        (lambda: projected(optax.adam(1), sets.ball()), "wrong point"),
        (lambda: projected(preconditioned(gd(1), H), sets.box(0, 1)), "wrong point"),
        (lambda: preconditioned(projected(gd(1), sets.ball())), "wrong point"),
        (lambda: preconditioned(jaxgd.newton()), "already"),
        (lambda: preconditioned(gd(1), [1, -1]), "M must be positive"),
        (lambda: preconditioned(gd(1), -H), "M must be positive definite"),
        (lambda: sets.box(1, 0), "lower must not exceed upper"),
        (lambda: sets.ball(0), "radius must be"),
        (lambda: solve(FIT, projected(gd(1), sets.box([0, 0], 1))), "bounds must fit"),
    ],
)
def test_what_would_be_wrong_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_predictions_use_the_preconditioned_spectrum():
    M = np.linalg.inv(H + np.eye(4))
    kinds = {"none": None, "jacobi": "jacobi", "matrix": M, "function": lambda g: M @ g}
    matrices = [np.eye(4), np.diag(1 / np.diag(H)), M, M]

    def method(kind, step_size):
        inner = jaxgd.heavy_ball(step_size, 0.1)
        return inner if kind is None else preconditioned(inner, kind)

    runs = jaxgd.sweep(FIT, method, {"kind": kinds, "step_size": np.linspace(0.1, 3, 12)}, tol=1e-8)
    spectra = [np.sort(np.linalg.eigvals(matrix @ H).real) for matrix in matrices]
    assert_allclose(runs.eigenvalues, spectra)
    report = jaxgd.assert_contraction(runs)
    assert (report.checked, report.rates > 35) == (48, True)
    assert jaxgd.predict_rate(preconditioned(gd(0.5)), FIT) == pytest.approx(
        1 - 0.5 * spectra[1][0]
    )
    wrong = runs.sel(kind="jacobi")
    with pytest.raises(AssertionError, match="12 of 12"):
        jaxgd.assert_contraction(wrong.assign(recurrence_gain=1.02 * wrong.recurrence_gain))


@pytest.mark.slow
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("intercept", [True, False])
def test_standardization_is_only_a_change_of_variables(form, intercept):
    raw = X * [1, 1e3, 1e-3, 1] + [5, 0, 0, 0]
    design = np.c_[raw, np.ones(40)] if intercept else raw
    ridge = np.diag([1e-7] * 4 + [0] * intercept)
    w = np.linalg.solve(design.T @ design / 40 + ridge, design.T @ Y / 40)
    plain = jaxgd.least_squares(form(raw), Y, 1e-7, intercept)
    problem = jaxgd.standardize(plain)
    assert problem(w) == pytest.approx(float(plain(w)))
    runs = jaxgd.sweep(problem, gd, {"step_size": [0.5]}, keep_params=True, metrics=["distance"])
    assert_allclose(runs.x[0], w, rtol=1e-7)
    assert runs.distance < 1e-8
    centred = raw - raw.mean(axis=0) * intercept
    scales = np.mean(centred**2, axis=0) ** 0.5
    hessian = (centred.T @ centred / 40 + ridge[:4, :4]) / np.outer(scales, scales)
    assert_allclose(runs.eigenvalues, sorted([*np.linalg.eigvalsh(hessian)] + [1] * intercept))


def test_the_average_leaves_out_the_last_iterate():
    method = jaxgd.averaged(projected(gd(0.75), sets.box(0.5, 9)))
    solution = solve(lambda x: x**2 / 2, method, x0=16.0, steps=4)
    assert solution.x == pytest.approx(np.mean([9, 2.25, 0.5625, 0.5]))


@pytest.mark.promotes("optax")
@pytest.mark.parametrize(
    "simplex", [sets.simplex(), sets.simplex().__call__], ids=["own", "custom"]
)
def test_a_large_blocked_gradient_hides_nothing(float32, simplex):
    solution = solve(jaxgd.quadratic([1, 1, 1], [0.3, 0.7, -1e7]), projected(gd(0.1), simplex))
    assert solution.status == Status.CONVERGED
    assert_allclose(solution.x, [0.3, 0.7, 0], atol=1e-4)


@pytest.mark.promotes("optax")
@pytest.mark.parametrize("constraint", [sets.ball(100), sets.l1_ball(1e3)], ids=repr)
def test_a_slack_constraint_changes_nothing(float32, constraint):
    problem = jaxgd.quadratic([1, 10], [1, 10])
    free, held = (solve(problem, method) for method in (gd(0.1), projected(gd(0.1), constraint)))
    assert (held.status, held.steps) == (Status.CONVERGED, pytest.approx(int(free.steps), rel=0.1))


def test_a_constraint_on_standardized_variables_is_refused():
    with pytest.raises(ValueError, match="standardized variables"):
        solve(jaxgd.standardize(FIT), projected(gd(1), sets.box(0, 1)))


def test_an_average_through_optax_is_feasible():
    optimizer, x = jaxgd.averaged(projected(gd(0.1), sets.box(0, 0.5))).as_optax(), jnp.array(5.0)
    update, _ = optimizer.update(x, optimizer.init(x), x, value_fn=jnp.square)
    assert x + update == 0.5
