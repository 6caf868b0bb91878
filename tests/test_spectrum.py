import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import jaxgd
from benchmarks import digits, models
from jaxgd import spectrum
from tests import reference


def assert_brackets(found, least, greatest):
    assert abs(found.min - least) <= found.min_error
    assert abs(found.max - greatest) <= found.max_error


@pytest.mark.parametrize("exact", [None, False])
def test_a_small_network_matches_dense_eigenvalues(exact):
    problem = digits.network(4, rows=60)
    flat, unravel = ravel_pytree(problem.x0)
    truth = np.linalg.eigvalsh(jax.jit(jax.hessian(lambda v: problem(unravel(v))))(flat))[[0, -1]]
    found = spectrum(problem, exact=exact)
    assert found.converged and found.kappa == np.inf and truth[0] < 0
    assert_allclose([found.min, found.max], truth, rtol=1e-9)
    assert_brackets(found, *truth)


@pytest.mark.slow
@pytest.mark.parametrize("exact", [None, False])
@pytest.mark.parametrize("name", ["494_bus", "LFAT5", "bcsstk03", "nos4", "nos6"])
def test_public_matrices(name, exact, data_folder):
    A = scipy.io.mmread(data_folder / "spd" / f"{name}.mtx").tocsr()
    least = 1 / np.linalg.eigvalsh(np.linalg.inv(A.toarray()))[-1]
    greatest = np.linalg.eigvalsh(A.toarray())[-1]
    found = spectrum(jaxgd.quadratic(A), exact=exact)
    assert found.converged
    assert_allclose([found.min, found.max, found.kappa], [least, greatest, greatest / least], 1e-6)
    assert_brackets(found, least, greatest)


SPECTRA = {
    "a multiple of the identity": np.full(500, 2.0),
    "zero": np.zeros(500),
    "two values": np.repeat([1.0, 3.0], 250),
    "singular": np.r_[np.zeros(100), np.linspace(1, 2, 400)],
    "indefinite": np.linspace(-3, 1, 500),
    "negative": -np.geomspace(1, 100, 500),
    "one just above the rest": np.r_[np.ones(499), 1.001],
    "tiny": np.linspace(1, 2, 500) * 1e-25,
    "huge": np.linspace(1, 2, 500) * 1e25,
}


@pytest.mark.parametrize("x64", [True, False])
def test_awkward_spectra(x64):
    with jax.enable_x64(x64):
        for name, eigenvalues in SPECTRA.items():
            found = spectrum(jaxgd.quadratic(eigenvalues), exact=False)
            least, greatest = eigenvalues.min(), eigenvalues.max()
            assert found.converged, name
            assert_brackets(found, least, greatest)
            assert found.max_error <= (1e-6 if x64 else 1e-4) * abs(eigenvalues).max()
            assert found.kappa == pytest.approx(greatest / least if least > 0 else np.inf, 1e-4)


def test_the_bounds_hold_before_convergence():
    problem = jaxgd.quadratic(np.geomspace(1, 1e4, 500))
    for seed in range(50):
        found = spectrum(problem, exact=False, max_products=30, seed=seed)
        assert not found.converged and found.products == 30 and found.min > 1.5
        assert_brackets(found, 1, 1e4)
        assert np.isnan(found.kappa) and found.kappa_bounds[0] < 1e4 < found.kappa_bounds[1]


def test_the_top_alone_does_not_settle_the_condition_number():
    found = spectrum(jaxgd.quadratic(np.geomspace(1, 1e5, 500)), exact=False, which="max")
    assert found.converged and not found.min_converged and np.isnan(found.kappa)


def test_a_singular_matrix_has_no_finite_condition_number():
    for seed in range(5):
        A = reference.spd_matrix([0, 1, 2], seed)
        assert spectrum(jaxgd.quadratic(A, np.ones(3))).kappa == np.inf


@pytest.mark.parametrize("exact", [True, False])
def test_complex_and_other_leaves(exact):
    def loss(p):
        return p["z"].real ** 2 + 4 * p["z"].imag ** 2 + p["n"] * p["w"] ** 2

    x = {"z": 1j, "w": 1.0, "n": 3, "none": None}
    found = spectrum(loss, x, exact=exact)
    assert_allclose([found.min, found.max], [2, 8])
    assert not spectrum(loss, x | {"z": 1j, "n": np.nan}, exact=exact).converged


def test_a_large_preconditioned_matrix():
    size, scales = 3000, scipy.sparse.diags(np.geomspace(1, 1e3, 3000))
    A = scipy.sparse.diags([-1.0, 4.0, -1.0], [-1, 0, 1], (size, size))
    found = spectrum(jaxgd.quadratic(scales @ A @ scales), preconditioner="jacobi", tol=1e-3)
    half_width = np.cos(np.pi / (size + 1)) / 2
    assert found.converged and found.eigenvalues is None and found.max_error < 2e-3
    assert_brackets(found, 1 - half_width, 1 + half_width)


@pytest.mark.slow
def test_a_million_parameters_in_bounded_memory():
    problem = digits.network(1000, 1000, rows=32)
    flat, _ = ravel_pytree(problem.x0)
    top = jax.jit(lambda p: spectrum(p, which="max")).lower(problem).compile()
    assert flat.size > 1e6 and top.memory_analysis().temp_size_in_bytes < 12 * flat.nbytes

    found, truth = top(problem), models.scipy_top_eigenvalue(problem)()
    assert found.converged and found.max == pytest.approx(truth, rel=1e-9)


def test_sharpness_along_the_runs_of_a_sweep():
    problem = jaxgd.objective(lambda x: jnp.sum(x**4) / 12, [1.0, -2.0, 0.5])
    runs = jaxgd.sweep(
        problem,
        jaxgd.gd,
        {"step_size": [0.01, 0.1]},
        steps=4,
        metrics={"sharpness": jaxgd.sharpness(problem)},
        history=["sharpness", "x"],
    )
    assert_allclose(runs.history_sharpness, (runs.history_x.values**2).max(axis=-1))
    assert np.isnan(jaxgd.sharpness(problem, max_products=1)(problem.x0, "ignored state"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"which": "top"}, "which must be one of"),
        ({"max_products": 0}, "max_products must be"),
        ({"tol": -1}, "tol must be"),
        ({"exact": False, "preconditioner": np.eye(2)}, "not diagonal"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        spectrum(jaxgd.quadratic([1, 2]), **options)
