import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import Status, backtracking, doubling, exact_step, gd, polyak, solve
from tests import reference
from tests.test_solve import rosenbrock

SEARCHES = [backtracking, doubling]
A, B = reference.spd_matrix([1, 4, 30]), np.array([1.0, 2, 3])


def test_backtracking_follows_its_rule_and_counts_its_trials():
    problem, x, size, trials = jaxgd.quadratic(A, B), np.zeros(3), 0.5, 0
    for _ in range(12):
        g, size, trials = A @ x - B, 2 * size, trials + 1
        while problem(x - size * g) > problem(x) - size * g @ g / 2:
            size, trials = size / 2, trials + 1
        x = x - size * g
    solution = solve(problem, gd(backtracking()), steps=12)
    assert_allclose(solution.x, x, rtol=1e-12)
    assert (solution.function_evaluations, solution.gradient_evaluations) == (13 + trials, 13)


@pytest.mark.parametrize(
    ("rule", "rtol"), [(exact_step(), 1e-13), (doubling(1e-5, rtol=1e-6), 2e-6)]
)
def test_the_lowest_point_along_the_gradient(rule, rtol):
    assert_allclose(
        solve(jaxgd.quadratic(A, B), gd(rule), steps=1).x, B @ B / (B @ A @ B) * B, rtol=rtol
    )


@pytest.mark.parametrize("search", SEARCHES)
def test_a_search_backs_off_from_the_edge_of_the_domain(search):
    solution = solve(lambda x: x - jnp.log(x), gd(search(10)), x0=5.0)
    assert (solution.status, solution.x) == (Status.CONVERGED, pytest.approx(1, rel=1e-9))


@pytest.mark.slow
@pytest.mark.parametrize("method", [gd(backtracking()), gd(doubling()), jaxgd.newton()], ids=repr)
def test_rosenbrock_at_any_scale_and_offset(method):
    def run(scale, offset):
        problem = jaxgd.objective(lambda p: scale * (rosenbrock(p) + offset), [-1.2, 1])
        return solve(problem, method, max_steps=100_000)

    solutions = jax.vmap(run)(jnp.array([1, 1e-10, 1e10, 1]), jnp.array([0, 0, 0, 1e4]))
    assert (solutions.status == Status.CONVERGED).all()
    assert_allclose(solutions.x, 1, rtol=1e-9)


def test_a_search_that_cannot_descend_stalls():
    def lying(x):
        return 2 * jax.lax.stop_gradient(x**2) - x**2

    solution = solve(lying, gd(backtracking()), x0=1.0, tol=1e-6)
    assert (solution.status, solution.x) == (Status.STALLED, 1)


@pytest.mark.parametrize("search", SEARCHES)
def test_a_search_on_a_slope_without_end_diverges(search):
    assert solve(lambda x: -(x**2), gd(search()), x0=1.0, tol=1e-6).status == Status.DIVERGED


def test_polyak_never_goes_uphill_or_divides_by_zero():
    def after(x0, f_min):
        return solve(lambda x: x**2, gd(polyak(f_min)), x0=x0, steps=1).x

    assert jax.vmap(after)(jnp.array([1.0, 0, 0, 1]), jnp.array([2.0, 0, -1, 0])).tolist() == [
        1,
        0,
        0,
        0.5,
    ]


def test_chebyshev_is_the_polynomial():
    eigenvalues, (mu, L) = np.array([1.0, 2, 7, 25]), (1, 25)
    points = solve(
        jaxgd.quadratic(eigenvalues, x0=np.ones(4)), jaxgd.chebyshev(mu, L), steps=20, history="x"
    ).history["x"]
    T = np.polynomial.Chebyshev.basis
    exact = [
        T(k)((L + mu - 2 * eigenvalues) / (L - mu)) / T(k)((L + mu) / (L - mu)) for k in range(21)
    ]
    assert_allclose(points, exact, atol=1e-14)
    assert_allclose(
        jaxgd.theory.modal_errors(jaxgd.chebyshev(mu, L), eigenvalues, np.ones(4), np.arange(21)),
        exact,
        atol=1e-14,
    )
    q = (2 / 3) ** np.arange(21)
    assert_allclose(abs(points).max(axis=1), 2 * q / (1 + q**2), rtol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [True, False])
def test_chebyshev_sweeps_pass_the_assertion_even_with_wrong_bounds(x64):
    grid = {
        "kappa": np.geomspace(1, 1e4, 9),
        "mu": np.geomspace(1e-4, 0.8, 8),
        "L": [0.8, 1, 1.5],
        "dim": 4,
    }
    with jax.enable_x64(x64):
        runs = jaxgd.sweep(jaxgd.conditioned_quadratic, jaxgd.chebyshev, grid, tol=1e-5)
    assert jaxgd.assert_contraction(runs).checked == 216
    assert solve(jaxgd.quadratic([3, 3], [3, 6]), jaxgd.chebyshev(3, 3), tol=1e-9).steps == 1
