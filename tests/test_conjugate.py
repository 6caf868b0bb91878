import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse.linalg
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import Status, cg, solve
from tests import reference


@pytest.mark.parametrize("jacobi", [False, True])
def test_the_iterates_are_scipys(jacobi):
    A, b, path = reference.spd_matrix(np.linspace(1, 50, 20)), np.arange(20.0), []
    M = np.diag(1 / np.diag(A)) if jacobi else None
    scipy.sparse.linalg.cg(A, b, M=M, maxiter=8, callback=lambda x: path.append(x.copy()))
    method = jaxgd.preconditioned(cg()) if jacobi else cg()
    solution = solve(jaxgd.quadratic(A, b), method, steps=8, history="x")
    assert_allclose(solution.history["x"][1:], path, rtol=1e-9)


def test_a_matrix_known_by_its_products():
    """The second difference of k(n + 1 − k)/2 is −1."""

    def laplacian(v):
        return 2 * v - jnp.pad(v[1:], (0, 1)) - jnp.pad(v[:-1], (1, 0))

    solution, k = solve(jaxgd.quadratic(laplacian, np.ones(1000))), np.arange(1, 1001)
    assert (solution.status, solution.steps <= 500) == (Status.CONVERGED, True)
    assert_allclose(solution.x, k * (1001 - k) / 2, rtol=1e-9)
    with pytest.raises(ValueError, match="A must return a vector of shape"):
        solve(jaxgd.quadratic(jnp.sum, np.ones(3)))


def test_what_it_cannot_reach_is_a_stall():
    for lowest in (1e-3, -1):
        A = reference.spd_matrix(np.linspace(lowest, 1, 20))
        solution = solve(jaxgd.quadratic(A, np.ones(20)), cg(), tol=1e-30)
        assert (solution.status, solution.steps < 2000) == (Status.STALLED, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "x64"),
    [(jaxgd.cg(), False), (jaxgd.gd(jaxgd.barzilai_borwein()), True), (jaxgd.fista(), False)],
    ids=["cg", "barzilai_borwein", "fista"],
)
def test_a_method_that_amplifies_rounding_ends_in_a_sweep_as_under_solve(method, x64):
    columns = np.random.default_rng(0).normal(size=(200, 2))
    with jax.enable_x64(x64):
        problem = jaxgd.least_squares(columns @ [[1e7, 0], [5e6, 1]], columns @ [1, 3])
        cell, alone = (
            jaxgd.sweep(problem, method, {}, max_steps=500),
            jaxgd.solve(problem, method, max_steps=500),
        )
    assert not method.rotation_equivariant
    assert int(cell.status) == int(alone.status)
