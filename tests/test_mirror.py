"""Entropic descent's guarantees, on seeded random systems."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
import scipy.optimize
import scipy.special
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import Status, assert_bregman_decrease, eg_pm, entropic, hadamard, linear_system, solve

SEEDS = range(4)


@functools.cache
def system(seed, support=4):
    rng = np.random.default_rng(seed)
    A, z = rng.normal(size=(10, 25)), np.zeros(25)
    z[:support] = rng.uniform(0.5, 2, support)
    return A, z


def iterates(method, A, z, start=0.01, steps=300):
    problem = linear_system(A, A @ z, x0=np.full(len(z), start))
    return problem, solve(problem, method, steps=steps, history=["x", "value"])


def divergence(z, x):
    return scipy.special.kl_div(z, x).sum()


@pytest.mark.parametrize("method", [entropic, hadamard, eg_pm])
@pytest.mark.slow
def test_the_divergence_falls_at_every_step(method):
    for seed in SEEDS:
        A, z = system(seed)
        z = z * (-1) ** np.arange(25) if method is eg_pm else z
        assert assert_bregman_decrease(*iterates(method(), A, z), z, signed=method is eg_pm) == 300


def test_the_default_step_is_the_capped_polyak_step():
    A, z = system(0)
    x, capped = np.full(25, 0.01), []
    for point in iterates(entropic(), A, z)[1].history["x"][1:12]:
        residual = A @ (x - z)
        g = residual @ A
        sizes = residual @ residual / 2 / (x @ g**2), 1.79 / abs(g).max()
        x, capped = x * np.exp(-min(sizes) * g), [*capped, sizes[1] < sizes[0]]
        assert_allclose(point, x, rtol=1e-10)
    assert len(set(capped)) == 2


def test_a_convex_function_needs_half_the_step():
    z = jnp.array([0.5, 2.0, 1.0])
    problem = jaxgd.objective(lambda x: jnp.sum(jnp.cosh(x - z)), np.full(3, 0.1))
    run = solve(problem, entropic(jaxgd.polyak(3)), steps=20, history="x")
    assert_bregman_decrease(problem, run, z, f_min=3)
    assert_allclose(run.x, z, atol=0.01)


def test_the_best_value_falls_as_one_over_k_and_linearly_to_a_positive_limit():
    for seed in SEEDS:
        A, z = system(seed)
        values = iterates(entropic(), A, z)[1].history["value"]
        R, C = divergence(z, 0.01), np.sum(A**2, axis=0).max()
        assert (
            np.minimum.accumulate(values) <= 4 * R * (R + z.sum()) * C / np.arange(1, 302)
        ).all()
        values = iterates(entropic(), *system(seed, support=25), start=1.0)[1].history["value"]
        assert values[40] < 1e-3 * values[0]
        assert values[160] < 1e-12 * values[0]


def test_only_the_entropic_limit_is_the_nearest_solution():
    for seed in SEEDS:
        A, z = system(seed, support=25)
        drift = {}
        for method in (entropic, hadamard):
            x = iterates(method(), A, z, start=0.5)[1].x
            assert_allclose(A @ x, A @ z, atol=1e-8)
            # Stationarity of D(·, x₀) on the solutions: log(x/x₀) is in the range of Aᵀ.
            drift[method] = np.linalg.norm(np.log(x / 0.5) @ scipy.linalg.null_space(A))
        assert drift[entropic] < 1e-12 < 1e-3 < drift[hadamard]


def test_a_small_start_gives_nearly_the_least_l1_norm():
    for seed in SEEDS:
        A, z = system(seed, support=25)
        least, etas = (
            scipy.optimize.linprog(np.ones(25), A_eq=A, b_eq=A @ z).fun,
            np.array([4.0, 8, 16]),
        )

        def limit(eta, A=A, z=z):
            problem = linear_system(A, A @ z, x0=jnp.full(25, jnp.exp(-eta)))
            return solve(problem, entropic(), until={"value": 1e-14}, max_steps=10**6)

        solutions = jax.vmap(limit)(etas)
        gaps = solutions.x.sum(axis=1) - least
        assert (solutions.status == Status.CONVERGED).all()
        assert 0 < gaps[2] < gaps[1] < gaps[0]
        assert (
            gaps <= least * scipy.special.lambertw(24 / np.e).real / (etas + np.log(least / 25))
        ).all()


def test_a_constant_step_is_unstable_past_the_edge():
    for seed in SEEDS:
        A, z = system(seed, support=25)
        edge = 2 / np.linalg.eigvalsh(A * z @ A.T)[-1]
        problem = linear_system(A, A @ z, x0=z * (1 + 1e-9 * np.cos(np.arange(25))))
        runs = jaxgd.sweep(problem, entropic, {"step_size": [0.98 * edge, 1.02 * edge]}, tol=1e-3)
        assert runs.status[0] == Status.CONVERGED
        assert runs.status.values[1] in (Status.DIVERGED, Status.MAX_STEPS)  # it may end in a cycle
        assert runs.grad_norm[1] > 1e6 * runs.initial_grad_norm[1]


def test_a_weight_that_all_but_dies_recovers(float32):
    optimizer, x = entropic(1.0).as_optax(), jnp.array([0.5])
    state = optimizer.init(x)
    for grad in (20.0, -20.0):
        updates, state = optimizer.update(jnp.array([grad]), state, x)
        x = optax.apply_updates(x, updates)
    assert x[0] == pytest.approx(0.5, rel=1e-5)


@pytest.mark.parametrize("method", [entropic, hadamard, eg_pm])
def test_starts(method):
    problem = linear_system([[1, 2]], [2])
    assert solve(problem, method()).status == Status.CONVERGED
    assert solve(linear_system([[1, 2]], [0]), method()).status == Status.CONVERGED
    for call in (
        lambda: solve(problem, method(), x0=[1, 0]),
        lambda: jaxgd.sweep(problem.starting_at([-1, 1]), method(), {}),
        lambda: method().as_optax().init(jnp.zeros(2)),
    ):
        with pytest.raises(ValueError, match="x0 must be positive"):
            call()


def test_a_tiny_weight_that_should_grow_is_not_convergence():
    solution = solve(linear_system(np.eye(2), [1, 1], x0=[0.5, 1e-30]), entropic(0.5), tol=1e-6)
    assert_allclose(solution.x, 1, rtol=1e-5)
