"""What only a GPU can show. `make gpu-check` runs it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Status, gd, heavy_ball, sweep
from tests import reference

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX has no GPU here"),
]


def assert_same_on_the_cpu(*arguments, **options):
    ours, theirs = (sweep(*arguments, device=device, **options) for device in ("gpu", "cpu"))
    assert ours.attrs["device"] != theirs.attrs["device"]
    assert_array_equal(ours.status, theirs.status)
    assert_array_equal(ours.steps, theirs.steps)
    converged = theirs.status.values == Status.CONVERGED
    assert converged.any()
    assert_allclose(ours.value.values[converged], theirs.value.values[converged], rtol=1e-9)
    return ours


@pytest.mark.parametrize("momentum", [None, 0.8])
def test_a_map_agrees_with_the_cpu_and_its_rates_have_four_digits(momentum):
    kappa, alpha = np.geomspace(4, 300, 16), np.linspace(0.013, 3.9, 300)
    grid = {"kappa": kappa, "step_size": alpha, "dim": 2}
    grid |= {"momentum": momentum} if momentum else {}
    method = heavy_ball if momentum else gd
    runs = assert_same_on_the_cpu(jaxgd.conditioned_quadratic, method, grid, tol=1e-6)
    assert jaxgd.assert_contraction(runs).checked == runs.steps.size

    beta = momentum or 0
    s = 1 + beta - np.stack([np.outer(1 / kappa, alpha), np.outer(kappa**0, alpha)])
    factors = np.max([abs(s + sign * np.sqrt(s**2 - 4 * beta + 0j)) / 2 for sign in (1, -1)], 0)
    rate = factors.max(axis=0)
    separated = (factors.min(axis=0) / rate) ** runs.rate_step.values < 1e-6
    assert separated.sum() > 1000
    assert_allclose(runs.rate.values[separated], rate[separated], rtol=1e-4)


def test_float32_products_keep_their_digits(float32):
    """With TF32, the last gradient would be a thousand roundings away from the prediction."""
    A = reference.spd_matrix(np.geomspace(0.05, 1, 64))
    grid = {"step_size": np.linspace(0.1, 2.2, 256)}
    runs = sweep(jaxgd.quadratic(A, A.sum(axis=1)), gd, grid, tol=1e-4, rotate=False)
    assert runs.attrs["dtype"] == "float32"
    assert_array_equal(runs.status == Status.CONVERGED, grid["step_size"] < 2)
    assert jaxgd.assert_contraction(runs).checked == 256


def test_a_logistic_sweep_in_rounds_agrees_with_the_cpu_and_resumes(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 10))
    problem = jaxgd.logistic(X, X.sum(axis=1) + rng.logistic(size=500) > 0, l2=1e-3)
    arguments = problem, gd, {"step_size": np.geomspace(0.05, 5, 100)}
    runs = assert_same_on_the_cpu(*arguments, tol=1e-6)
    first, second = (sweep(*arguments, tol=1e-6, checkpoint=tmp_path) for _ in range(2))
    assert_array_equal(first.steps, runs.steps)
    assert first.identical(second)


@pytest.mark.promotes("optax")
def test_an_optax_optimizer_on_a_pytree_agrees_with_the_cpu():
    def loss(p):
        return jnp.sum(jnp.cosh(p["w"] - 1)) + (p["b"] + 2) ** 2

    problem = jaxgd.objective(loss, {"w": jnp.zeros((3, 2)), "b": 0.0})
    grid = {"learning_rate": np.geomspace(0.01, 0.3, 20)}
    assert_same_on_the_cpu(problem, optax.adam, grid, tol=1e-5)
