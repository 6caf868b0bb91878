import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import Status, levenberg_marquardt, nonlinear_least_squares, solve
from tests import mgh

slow = pytest.mark.slow
T = np.linspace(0, 4, 30)
Y = 3 * np.exp(-0.7 * T) + 0.05 * np.cos(9 * T)


def decay(b, y, xp=jnp):
    return b[0] * xp.exp(-b[1] * T) - y


def scipy_fit(y, **options):
    tight = dict.fromkeys(["xtol", "ftol", "gtol"], 1e-15)
    return scipy.optimize.least_squares(decay, [1, 0.1], "cs", args=(y, np), **tight, **options)


def test_a_fit_agrees_with_scipy():
    solution, theirs = solve(nonlinear_least_squares(decay, [1, 0.1], (Y,))), scipy_fit(Y)
    assert (solution.status, solution.steps < 20) == (Status.CONVERGED, True)
    assert_allclose([*solution.x, solution.value], [*theirs.x, theirs.cost], rtol=1e-8)


@slow
def test_a_fit_in_a_box():
    box = jaxgd.sets.box(upper=[5, 0.5])
    solution = solve(nonlinear_least_squares(decay, [1, 0.1], (Y,)), constraint=box)
    assert solution.status == Status.CONVERGED
    assert_allclose(solution.x, scipy_fit(Y, bounds=(-np.inf, [5, 0.5])).x, rtol=1e-7)


@slow
def test_under_jit_vmap_and_grad():
    def rate(y):
        return solve(nonlinear_least_squares(decay, [1, 0.1], (y,))).x[1]

    ys, nudge = np.stack([Y, 2 * Y + 0.1]), 1e-3 * np.sin(T)
    rates, grads = jax.jit(jax.vmap(jax.value_and_grad(rate)))(ys)
    for y, found, grad in zip(ys, rates, grads, strict=True):
        assert found == pytest.approx(scipy_fit(y).x[1], rel=1e-8)
        difference = (scipy_fit(y + nudge).x[1] - scipy_fit(y - nudge).x[1]) / 2
        assert grad @ nudge == pytest.approx(difference, rel=1e-4)


@slow
def test_in_a_sweep():
    def fit(scale):
        return nonlinear_least_squares(decay, [1, 0.1], (scale * Y,))

    runs = jaxgd.sweep(fit, levenberg_marquardt, {"scale": [1.0, 10.0], "damping": [1e-3, 1.0]})
    assert (runs.status == Status.CONVERGED).all()
    assert_allclose(runs.value / runs.scale**2, scipy_fit(Y).cost, rtol=1e-10)


@slow
@pytest.mark.promotes("real and complex")
def test_pytrees_and_complex_numbers():
    def residual(p):
        return {"root": p["z"] ** 2 + p["n"], "rest": (p["w"] - 1, 2 * (p["w"] - 6))}

    solution = solve(nonlinear_least_squares(residual, {"z": 1 + 1j, "w": 0.0, "n": 4}))
    assert solution.status == Status.CONVERGED
    assert solution.x == {"z": pytest.approx(2j), "w": pytest.approx(5), "n": 4}


@slow
def test_a_large_problem_never_forms_its_jacobian():
    """That would take 80 GB."""
    answer = np.cos(np.arange(100_000.0)) / 4
    units = 10.0 ** np.random.default_rng(0).uniform(-6, 6, answer.size)
    target = mgh.broyden_tridiagonal(answer)[0] + 2 * answer

    def residual(x, units, target):
        return mgh.broyden_tridiagonal(x / units)[0] + 2 * x / units - target

    solution = solve(nonlinear_least_squares(residual, 0 * answer, (units, target)))
    assert solution.status == Status.CONVERGED
    assert_allclose(solution.x / units, answer, atol=1e-9)


@slow
@pytest.mark.parametrize(
    "name", ["freudenstein_roth", "jennrich_sampson", "brown_dennis", "powell_singular"]
)
def test_large_residuals_and_singular_jacobians(name):
    residual, start, _ = mgh.PROBLEMS[name]
    solution = solve(nonlinear_least_squares(residual, np.array(start, float)))
    assert solution.status == Status.CONVERGED
    assert mgh.is_solved(name, 2 * solution.value)


@slow
@pytest.mark.parametrize("start", [[0, 0], [1e-12, 1e-20]])
def test_a_tiny_start_sets_no_scale(float32, start):
    solution = solve(nonlinear_least_squares(mgh.rosenbrock, start))
    assert solution.status == Status.CONVERGED
    assert_allclose(solution.x, 1, rtol=1e-4)


@slow
def test_residuals_from_a_callback():
    @jax.custom_vjp
    def outside(b):
        return jax.pure_callback(lambda b: decay(np.asarray(b), Y, np), Y, b)

    def pull(b, w):
        fall = np.exp(-float(b[1]) * T)
        return np.array([fall, -float(b[0]) * T * fall]) @ np.asarray(w)

    outside.defvjp(lambda b: (outside(b), b), lambda b, w: (jax.pure_callback(pull, b, b, w),))
    solution = solve(nonlinear_least_squares(outside, [1, 0.1]))
    assert solution.status == Status.CONVERGED
    assert_allclose(solution.x, scipy_fit(Y).x, rtol=1e-8)


def test_what_would_be_wrong_is_refused():
    with pytest.raises(TypeError, match="needs the residuals"):
        solve(jnp.square, levenberg_marquardt(), x0=1.0)
    with pytest.raises(TypeError, match="residual must be a function"):
        nonlinear_least_squares(3, [1.0])
    with pytest.raises(ValueError, match="at least one number"):
        solve(nonlinear_least_squares(lambda x: (), [1.0]))
    with pytest.raises(ValueError, match="damping must be"):
        levenberg_marquardt(0)
