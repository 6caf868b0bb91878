import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.io
import scipy.sparse
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy.integrate import quad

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


HESSIAN = reference.spd_matrix([0.5, 1, 2, 7, 30], 0)


def bowl(p):
    """`unused` has no gradient, so its second moment stays zero."""
    x = jnp.concatenate([p["a"].ravel(), p["b"]])
    return x @ HESSIAN @ x / 2


def trained(optimizer, steps=5):
    params = {"a": jnp.array([[1.0, -2], [3, 1]]), "b": jnp.ones(1), "unused": jnp.ones(2)}

    def step(_, carry):
        updates, state = optimizer.update(jax.grad(bowl)(carry[0]), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params)))


def top_eigenvalue(state, divisor):
    roots = divisor(ravel_pytree(optax.tree.get(state, "nu"))[0][:5]) ** -0.5
    return np.linalg.eigvalsh(HESSIAN * np.outer(roots, roots))[-1]


def adams(b1=0.9, b2=0.999, eps=1e-8):
    return lambda nu: (1 - b1**5) * (np.sqrt(nu / (1 - b2**5)) + eps)


slow = functools.partial(pytest.param, marks=pytest.mark.slow)
DECAYING = optax.linear_schedule(0.1, 0.0, 5)  # the fifth step takes 0.02


@pytest.mark.promotes("optax")
@pytest.mark.parametrize(
    ("optimizer", "divisor", "threshold"),
    [
        (optax.adam(0.01), adams(), 3800),
        slow(optax.adamw(0.1, 0.8, 0.95, 0.01, weight_decay=0.1), adams(0.8, 0.95, 0.01), 180),
        slow(optax.chain(optax.clip_by_global_norm(1), optax.adam(DECAYING)), adams(), 1900),
        slow(optax.inject_hyperparams(optax.adam)(DECAYING, b2=0.9), adams(b2=0.9), 1900),
        slow(optax.rmsprop(0.01), lambda nu: np.sqrt(nu + 1e-8), 200),
        slow(optax.rmsprop(0.01, momentum=0.5), lambda nu: np.sqrt(nu + 1e-8), 300),
        slow(optax.adamax(0.01), lambda nu: (1 - 0.9**5) * nu, 3800),
    ],
)
def test_the_preconditioner_of_an_optimizer(optimizer, divisor, threshold):
    params, state = trained(optimizer)
    found = spectrum(bowl, params, optimizer=optimizer, opt_state=state)
    assert found.max == pytest.approx(top_eigenvalue(state, divisor), 1e-5)
    assert found.threshold == pytest.approx(threshold, 1e-5)


@pytest.mark.slow
@pytest.mark.promotes("optax")
@pytest.mark.parametrize("schedule", [lambda rate: rate, lambda rate: lambda k: rate / (1 + k)])
def test_preconditioned_sharpness_in_a_sweep_and_in_a_loop(schedule):
    def build(learning_rate):
        return optax.adam(schedule(learning_rate))

    problem, rates = jaxgd.objective(bowl, trained(build(0.1), 0)[0]), [0.01, 0.3]
    options = {"metrics": {"top": jaxgd.sharpness(preconditioned=True)}, "history": "top"}
    runs = jaxgd.sweep(problem, build, {"learning_rate": rates}, steps=5, **options)
    assert runs["history_top.max"].isel(iteration=0).isnull().all()
    for rate, top, threshold in zip(rates, runs["top.max"], runs["top.threshold"], strict=True):
        params, state = trained(build(rate))
        last = schedule(rate)(4) if callable(schedule(rate)) else rate
        assert_allclose([top, threshold], [top_eigenvalue(state, adams()), 38 / last], 1e-5)
    metric = jaxgd.sharpness(problem, preconditioned=True)
    own = metric(params, optimizer=build(rate), opt_state=state)
    assert_allclose([own["max"], own["threshold"]], [top, threshold])


@pytest.mark.slow
@pytest.mark.promotes("optax")
def test_a_momentum_in_bfloat16(float32):
    params, state = trained(optimizer := optax.adam(0.01, mu_dtype=jnp.bfloat16))
    found = spectrum(bowl, params, optimizer=optimizer, opt_state=state)
    assert_allclose([found.max, found.threshold], [top_eigenvalue(state, adams()), 3800], 0.01)


@pytest.mark.slow
@pytest.mark.promotes("optax")
def test_adams_spectrum_by_lanczos_under_jit_in_float32(float32):
    optimizer = optax.adam(0.01)
    params, state = trained(optimizer)
    given = {"optimizer": optimizer, "opt_state": state}
    found = jax.jit(lambda x: spectrum(bowl, x, exact=False, which="max", **given))(params)
    density = jaxgd.spectral_density(bowl, params, steps=7, **given)
    for top, threshold in ((found.max, found.threshold), (density.nodes.max(), density.threshold)):
        assert_allclose([top, threshold], [top_eigenvalue(state, adams()), 3800], 1e-3)


@pytest.mark.slow
@pytest.mark.promotes("optax")
@pytest.mark.parametrize(
    ("optimizer", "steps", "message"),
    [
        (optax.adam(0.1), 0, "no step yet"),
        (optax.lamb(0.1), 5, "not a rescaled gradient"),
        (optax.lion(0.1), 5, "not a rescaled gradient"),
        (optax.adafactor(0.1), 5, "not a rescaled gradient"),
        (optax.adabelief(0.1), 5, "ScaleByBeliefState"),
        (optax.MultiSteps(optax.adam(0.1), 2), 5, "MultiStepsState"),
        (optax.contrib.schedule_free_adamw(0.1), 1, "ScheduleFreeState"),
        (optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1)), 2, "SAMState"),
    ],
)
def test_optimizers_without_a_preconditioner_are_refused(optimizer, steps, message):
    params, state = trained(optimizer, steps)
    with pytest.raises(ValueError, match=message):
        spectrum(bowl, params, optimizer=optimizer, opt_state=state)


def test_the_density_of_a_matrix_too_large_to_decompose():
    size = 20_000
    A = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (size, size))
    eigenvalues = 2 - 2 * np.cos(np.arange(1, size + 1) * np.pi / (size + 1))
    density = jaxgd.spectral_density(jaxgd.quadratic(A), steps=40, probes=4)
    assert density.unknowns == size and density.nodes.shape == (4, 40)
    for fn in (jnp.square, jnp.exp, lambda v: jax.nn.sigmoid(10 * (v - 3))):
        assert density.mean(fn) == pytest.approx(float(fn(eigenvalues).mean()), 0.02)
    few = jaxgd.spectral_density(jaxgd.quadratic([1.0, 1, 1, 5]), steps=40, probes=4)
    assert few.mean(jnp.square) == pytest.approx(7)


@pytest.mark.parametrize("kappa", [1.0, 9.0, 1e4])
def test_marchenko_pastur_and_power_law_spectra(kappa):
    def eigenvalues(kind, kappa=kappa):
        return jaxgd.conditioned_quadratic(kappa, 9, spectrum=kind).matrix.values

    assert_allclose(
        eigenvalues("power_law")[::-1], np.arange(1, 10) ** -(np.log(kappa) / np.log(9))
    )
    found, low = np.asarray(eigenvalues("marchenko_pastur")), 1 / kappa
    assert_allclose(found[[0, -1]], [low, 1])
    assert_allclose(jax.jit(eigenvalues, static_argnums=0)("marchenko_pastur", kappa), found)
    masses = [quad(lambda v: np.sqrt((1 - v) * (v - low)) / v, low, end)[0] for end in found]
    assert_allclose(masses, masses[-1] * np.linspace(0, 1, 9), atol=1e-6)
