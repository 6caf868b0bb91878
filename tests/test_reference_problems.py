"""`solve` with its defaults, on problems whose answers others have published."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose

import jaxgd
from benchmarks import solver_workloads, solvers
from jaxgd import Status, solve
from tests import mgh, nist

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", nist.POWERS)
def test_nist_linear(data_folder, name):
    X, y, (certified, _) = nist.read(data_folder, name)
    X, intercept = np.hstack([X ** (k + 1) for k in range(nist.POWERS[name])]), name != "NoInt1"
    solution = solve(jaxgd.least_squares(X, y, intercept=intercept))
    assert solution.status == Status.CONVERGED
    assert nist.digits(np.roll(solution.x, intercept), certified) > (6 if name == "Filip" else 8)


@pytest.mark.promotes("the models are written as a user would")
@pytest.mark.parametrize("name", nist.MODELS)
@pytest.mark.parametrize("x64", [True, False], ids=["float64", "float32"])
def test_nist_nonlinear_from_both_starts(data_folder, name, x64):
    if not (data_folder / "nist" / f"{name}.dat").exists():
        pytest.skip(f"the folder of reference data lacks {name}")
    residual, data, starts, certified = nist.nonlinear(data_folder, name)

    def loss(b, *data):
        return jnp.sum(residual(b, *data) ** 2)

    for build, fn in [(jaxgd.nonlinear_least_squares, residual), (jaxgd.objective, loss)]:
        with jax.enable_x64(x64):
            for number, start in enumerate(starts, 1):
                solution = solve(build(fn, start, data))
                if solution.status == Status.CONVERGED:
                    assert nist.digits(solution.x, certified) > (6 if x64 else 2.5)
                else:
                    assert f"{name} {number}" in nist.BEYOND_REACH[fn is residual, x64]
            # Early on, the stiffest parameter's gradient is noise while the others are wrong.
            for budget in range(1, 60):
                solution = solve(build(fn, starts[0], data), max_steps=budget)
                is_right = nist.digits(solution.x, certified) > (4 if x64 else 2)
                assert solution.status != Status.CONVERGED or is_right


def test_filip_by_other_routes_is_solved_or_not_called_converged(data_folder):
    x, y, (certified, _) = nist.read(data_folder, "Filip")
    X = x ** np.arange(11)
    assert nist.digits(solve(jaxgd.least_squares(scipy.sparse.csr_array(X), y)).x, certified) > 6
    solution = solve(jaxgd.least_squares(X, y), constraint=jaxgd.sets.box(-1e9, 1e9))
    assert solution.status != Status.CONVERGED or nist.digits(solution.x, certified) > 4


@pytest.mark.parametrize("name", ["nos6", "LFAT5", "494_bus", "bcsstk03", "nos4"])
@pytest.mark.parametrize("method", [None, jaxgd.cg()], ids=["default", "cg"])
def test_positive_definite_systems(data_folder, name, method):
    A = scipy.io.mmread(data_folder / "spd" / f"{name}.mtx", spmatrix=False)
    x = np.random.default_rng(0).uniform(1, 2, A.shape[0])
    solution = solve(jaxgd.quadratic(A, A @ x), method)
    assert solution.status == Status.CONVERGED
    assert_allclose(solution.x, x, rtol=1e-7)


@pytest.mark.parametrize("name", mgh.PROBLEMS)
def test_more_garbow_hillstrom(name):
    solution = solve(mgh.loss(name), x0=np.array(mgh.PROBLEMS[name][1], float))
    assert solution.status == Status.CONVERGED
    assert mgh.is_solved(name, solution.value)
    if name in mgh.MINIMISERS:
        assert_allclose(solution.x, mgh.MINIMISERS[name], rtol=1e-6)


def test_bounded_rosenbrock_agrees_with_scipy():
    lower, upper = np.full(20, -2.0), np.where(np.arange(20) % 3, 2, 0.7)
    loss = mgh.loss("extended_rosenbrock")
    theirs = scipy.optimize.minimize(
        jax.jit(jax.value_and_grad(loss)),
        np.zeros(20),
        jac=True,
        bounds=scipy.optimize.Bounds(lower, upper),
        tol=1e-15,
    )
    solution = solve(loss, x0=np.zeros(20), constraint=jaxgd.sets.box(lower, upper))
    assert solution.status == Status.CONVERGED
    assert_allclose(solution.x, theirs.x, atol=1e-6)


def test_the_benchmark_holds_every_library_to_one_accuracy():
    answer, contenders = solver_workloads.lasso(60, 30, 0.5)
    for contender in contenders.values():
        assert solvers.race(contender, answer()).error <= 1e-6
    assert solvers.race(contenders["jaxgd"], 1.00001 * answer()) is None
