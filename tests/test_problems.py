import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental import sparse as jax_sparse
from numpy.testing import assert_allclose

import jaxgd
from tests.reference import spd_matrix

FORMS = [np.asarray, np.ndarray.tolist, scipy.sparse.csr_matrix, jax_sparse.BCOO.fromdense]


@pytest.mark.parametrize("form", FORMS)
def test_quadratic(form):
    A, (b, x) = spd_matrix([1, 2, 5]), np.random.default_rng(0).normal(size=(2, 3))
    problem = jaxgd.quadratic(form(A), b)
    assert problem(x) == pytest.approx(x @ A @ x / 2 - b @ x)
    assert_allclose(problem.evaluate(x).grad, A @ x - b)
    assert_allclose(jax.jit(jax.grad(lambda x, p: p(x)))(x, problem), A @ x - b)
    assert_allclose(problem.eigenbasis().modes.eigenvalues, [1, 2, 5])


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("shape", [(5000, 4), (3, 4)])
def test_least_squares_with_ridge_and_intercept(form, shape):
    rng = np.random.default_rng(1)
    X, y, w = rng.normal(size=shape), rng.normal(size=shape[0]), rng.normal(size=5)
    problem = jaxgd.least_squares(form(X), y, l2=0.3, intercept=True)
    design, ridge = np.c_[X, np.ones(len(X))], np.array([0.3] * 4 + [0])
    residual = design @ w - y
    assert problem(w) == pytest.approx(np.mean(residual**2) / 2 + ridge @ w**2 / 2)
    assert_allclose(problem.evaluate(w).grad, residual @ design / len(X) + ridge * w)
    diagonal, vectors, modes = problem.eigenbasis()
    assert_allclose(
        modes.eigenvalues, np.linalg.eigvalsh(design.T @ design / len(X) + np.diag(ridge))
    )
    assert diagonal(w @ vectors) == pytest.approx(problem(w))


@pytest.mark.parametrize("scale", [1.0, 1e-170, 1e170])
@pytest.mark.parametrize("independent", [1, 0.1, 0.01, 1e-6])
def test_tall_data_keeps_its_digits_however_nearly_its_columns_depend(independent, scale):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 1)) + independent * rng.normal(size=(5000, 4))
    y = X @ [1, -2, 3, -4] + rng.normal(size=5000) * independent
    solution = jaxgd.solve(jaxgd.least_squares(X * [scale, 1, 1, 1], y))
    assert_allclose(
        solution.x * np.array([scale, 1, 1, 1]), np.linalg.lstsq(X, y)[0], 1e-13 / independent
    )


def test_least_squares_of_traced_data():
    X, y = np.array([[1.0, 2], [3, 4], [5, 7]]), np.array([1.0, 0, 2])
    gradient = jax.grad(lambda y: jaxgd.least_squares(X, y)(np.ones(2)))(y)
    assert_allclose(gradient, (y - X.sum(axis=1)) / 3)


def test_a_column_of_targets_is_not_broadcast():
    X, y = np.array([[1.0, 2], [3, 4], [5, 7]]), np.array([1.0, 0, 2])
    assert jaxgd.least_squares(X, y[:, None])([1, 2]) == jaxgd.least_squares(X, y)([1, 2])


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize(
    ("spectrum", "eigenvalues"),
    [("geometric", [1, 2, 4, 8]), ("linear", [1, 10 / 3, 17 / 3, 8]), ("two_point", [1, 1, 8, 8])],
)
def test_conditioned_quadratic(spectrum, eigenvalues, seed):
    problem = jaxgd.conditioned_quadratic(8, 4, spectrum=spectrum, seed=seed)
    hessian = jax.hessian(problem)(jnp.zeros(4))
    assert_allclose(8 * np.linalg.eigvalsh(hessian), eigenvalues)
    assert_allclose(problem.evaluate(jnp.ones(4)).grad, 0, atol=1e-15)
    assert (hessian[0, 1] == 0) == (seed is None)


def test_a_problem_keeps_its_data_when_the_caller_reuses_the_array():
    b = np.ones(1024)
    problem = jaxgd.quadratic(b, b)
    b[:] = 0
    assert problem(np.ones(1024)) == -512


def test_float32_data_stays_float32():
    assert jaxgd.quadratic(np.ones(2, np.float32), [1, 2]).x0.dtype == np.float32
    assert jaxgd.quadratic([1, 2], [1, 2]).x0.dtype == np.float64


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jaxgd.least_squares([[1, 2], [np.nan, 3]], [1, 2]), r"X\[1, 0\] is NaN"),
        (lambda: jaxgd.least_squares([[1], [2]], [1, np.inf]), r"y\[1\] is infinite"),
        (lambda: jaxgd.least_squares([[1], [2]], [1, 2, 3]), r"y must have shape \(2,\)"),
        (lambda: jaxgd.least_squares([1, 2], [1, 2]), "X must have a row per sample"),
        (lambda: jaxgd.least_squares(np.zeros((0, 2)), []), "X is empty"),
        (lambda: jaxgd.least_squares([["a"]], [1]), "X must be an array of real numbers"),
        (lambda: jaxgd.least_squares([[1]], [1], l2=-1), "l2 must be finite and at least 0"),
        (lambda: jaxgd.quadratic([[1, 2], [0, 1]], [1, 1]), "A must be symmetric"),
        (lambda: jaxgd.quadratic(scipy.sparse.csr_array([[1, 2], [0, 1]])), "A must be symmetric"),
        (lambda: jaxgd.quadratic(np.ones((2, 3))), "A must be a vector or a square matrix"),
        (lambda: jaxgd.quadratic([1j, 1]), "A must be an array of real numbers"),
        (lambda: jaxgd.quadratic([1, 2], x0=[1]), r"x0 must have shape \(2,\)"),
        (lambda: jaxgd.conditioned_quadratic(0.5), "kappa must be finite and at least 1"),
        (lambda: jaxgd.conditioned_quadratic(2, dim=0), "dim must be a whole number"),
        (lambda: jaxgd.conditioned_quadratic(2, spectrum="flat"), "spectrum must be one of"),
        (lambda: jaxgd.objective(sum, {"name": "a"}), "x0 must hold at least one number"),
        (lambda: jaxgd.objective(sum, 1.0, args=np.ones(3)), "args must be a tuple"),
        (lambda: jaxgd.objective(lambda x: x, np.ones(2))(np.ones(2)), "one real number"),
    ],
)
def test_bad_data_is_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


TRIDIAGONAL = np.array([[2.0, 1, 0], [1, 3, 4], [0, 4, 0]])


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("COO", {"nse": 8}),
        ("CSR", {"nse": 8}),
        ("CSC", {}),
        ("BCSR", {}),
        ("BCOO", {"nse": 8}),
        ("BCOO", {"n_batch": 1}),
        ("BCOO", {"n_dense": 1}),
    ],
)
@pytest.mark.promotes("jax.experimental.sparse", ranks=True)
def test_every_sparse_format_of_jax(layout, options):
    A = getattr(jax_sparse, layout).fromdense(TRIDIAGONAL, **options)
    np.testing.assert_array_equal(jaxgd.quadratic(A).matrix.dense(), TRIDIAGONAL)


def test_a_stack_of_sparse_matrices_is_refused():
    stack = jax_sparse.BCOO((np.ones((2, 1)), np.zeros((2, 1, 2), np.int32)), shape=(2, 3, 3))
    with pytest.raises(ValueError, match=r"A must be one sparse matrix.*\(2, 3, 3\)"):
        jaxgd.quadratic(stack)
