import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Status, gd, solve
from tests import reference


def half_square(x):
    return x**2 / 2


def rosenbrock(p):
    return (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2


def test_each_status_under_vmap_and_jit():
    run = jax.jit(jax.vmap(lambda a: solve(half_square, gd(a), x0=1.0, tol=1e-6, max_steps=100)))
    solutions = run(jnp.array([0.5, 2, 3, jnp.nan, 1e-20]))
    names = ["CONVERGED", "MAX_STEPS", "DIVERGED", "NON_FINITE", "STALLED"]
    assert [Status(int(s)).name for s in solutions.status] == names
    assert solutions.steps[:4].tolist() == [20, 100, 20, 1]  # 2²⁰ is the first power past 10⁶
    assert_allclose(solutions.rate[:4], [0.5, 1, 2, np.nan])
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(solutions))


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"tol": 1 / 8}, 3),
        ({"atol": 1 / 8}, 5),
        ({"tol": 1 / 8, "atol": 1 / 2}, 2),
        ({"tol": 1}, 0),
        ({"tol": 1 / 8, "max_steps": 3}, 3),
        ({"until": {"value": 1 / 8}}, 3),
        ({"until": {"value": 1 / 8}, "tol": 1 / 32}, 5),
    ],
)
def test_convergence_is_at_the_first_step_that_passes(options, steps):
    solution = solve(half_square, gd(0.5), x0=4.0, **options)
    assert (solution.status, solution.steps, solution.x) == (Status.CONVERGED, steps, 4 / 2**steps)


def test_a_zero_loss_is_not_the_optimum():
    solution = solve(lambda x: (x - 2) ** 2 - 9, gd(0.1), x0=5.0)
    assert (solution.status, solution.x) == (Status.CONVERGED, pytest.approx(2, rel=1e-9))


@pytest.mark.parametrize("tol", [None, 1e-3])
def test_slow_progress_is_not_convergence(float32, tol):
    solution = solve(lambda x: (x - 5) ** 2, gd(1e-9), x0=1.0, tol=tol)
    assert solution.status == Status.STALLED
    assert "step is too small" in solution.message


@pytest.mark.parametrize("x0", [np.inf, np.nan])
def test_a_start_that_is_not_finite(x0):
    solution = solve(jnp.arctan, gd(0.1), x0=x0, tol=1e-6)
    assert (solution.status, solution.steps) == (Status.NON_FINITE, 0)


def test_leaving_the_domain_shows_in_the_value_alone():
    solution = solve(lambda x: x - jnp.log(x), gd(10), x0=5.0, tol=1e-6)
    assert (solution.status, solution.steps) == (Status.NON_FINITE, 1)


def test_a_plateau_above_the_start_is_not_convergence():
    solution = solve(lambda x: -jnp.exp(-(x**2)), gd(100), x0=0.5, tol=1e-6)
    assert (solution.status, solution.grad_norm) == (Status.STALLED, 0)


def test_falling_without_bound():
    solution = solve(lambda x: -(x**2), gd(0.1), x0=1.0, max_steps=500)
    assert solution.status == Status.DIVERGED
    assert "without bound" in solution.message


def test_leaving_a_saddle_is_not_divergence():
    solution = solve(lambda x: x**4 / 4 - x**2 / 2, gd(0.3), x0=1e-12)
    assert (solution.status, solution.x) == (Status.CONVERGED, pytest.approx(1))


def test_the_message_gives_the_rate():
    solution = solve(half_square, gd(2.02), x0=1.0, tol=1e-6, max_steps=100)
    assert "growing 1.02× a step" in solution.message
    solution = solve(jaxgd.quadratic([1, 1], [-3, 0], x0=[-2, 0]), gd(1e8), tol=1e-6)
    assert solution.status == Status.DIVERGED
    assert "smaller step" in solution.message


def test_value_and_point_agree_when_the_budget_ends():
    solution = solve(rosenbrock, gd(1e-3), x0=[-1.2, 1], max_steps=40)
    assert solution.status == Status.MAX_STEPS
    assert solution.value == pytest.approx(float(rosenbrock(solution.x)), rel=1e-14)
    assert solution.value < rosenbrock([-1.2, 1])


@pytest.mark.parametrize("tol", [None, 1e-5])
def test_the_scale_of_the_loss_changes_nothing(float32, tol):
    def run(scale):
        problem = jaxgd.objective(lambda x, c: c * jnp.sum((x - 3) ** 2), np.zeros(2), (scale,))
        return solve(problem, gd(0.2 / scale), tol=tol)

    solutions = jax.vmap(run)(jnp.array([1, 1e-10, 1e10, 1e-25, 1e25]))
    assert (solutions.status == Status.CONVERGED).all()
    assert_allclose(solutions.x, 3, rtol=3e-5)
    assert np.ptp(solutions.steps) <= 1


def test_an_unreachable_tolerance_names_x64(float32):
    solution = solve(jaxgd.conditioned_quadratic(30, seed=0), gd(1), tol=1e-12)
    assert solution.status in (Status.STALLED, Status.MAX_STEPS)
    assert "x64" in solution.message


@pytest.mark.parametrize("form", [np.array, np.diag])
def test_by_default_a_small_gradient_is_not_enough(form):
    """After one step ‖g‖/‖g₀‖ = 1e-9, and the second coordinate has no correct digit."""
    problem = jaxgd.quadratic(form([1, 1e-9]), [1, 1e-9])
    assert solve(problem, gd(1), max_steps=200).status == Status.MAX_STEPS


def test_a_distant_start_does_not_loosen_the_default_test(float32):
    solution = solve(lambda x: (x - 1) ** 2, gd(0.1), x0=1e8)
    assert (solution.status, solution.x) == (Status.CONVERGED, pytest.approx(1, rel=3e-5))


def test_a_gradient_that_underflows_is_not_convergence(float32):
    assert solve(lambda x: jnp.exp(-x), jaxgd.newton(), x0=0.0).status == Status.STALLED


def test_a_start_at_the_solution_converges_at_once():
    A, b = reference.spd_matrix([1, 10, 100]), np.array([1.0, 2, 3])
    solution = solve(jaxgd.quadratic(A, b), gd(0.01), x0=np.linalg.solve(A, b))
    assert (solution.status, solution.steps) == (Status.CONVERGED, 0)


def test_the_default_method_needs_no_tuning():
    solution = solve(rosenbrock, x0=[-1.2, 1])
    assert solution.status == Status.CONVERGED
    assert_allclose(solution.x, 1, rtol=1e-8)


def test_complex_parameters():
    solution = solve(lambda z: abs(z - (2 + 3j)) ** 2, gd(0.25), x0=0j, tol=1e-10)
    assert (solution.x, solution.rate) == (pytest.approx(2 + 3j), pytest.approx(0.5))


def test_leaves_that_are_not_floats():
    solution = solve(lambda p: p["w"] ** 2, gd(0.25), x0={"w": 2.0, "n": 3, "b": None})
    assert solution.status == Status.CONVERGED
    assert solution.x == {"w": pytest.approx(0, abs=1e-12), "n": 3, "b": None}
    assert solve(half_square, gd(0.5), x0=3, steps=1).x == 1.5


@pytest.mark.parametrize("x64", [True, False])
def test_dtypes_survive_the_loop(x64):
    with jax.enable_x64(x64):
        x0 = {"a": jnp.ones(3, jnp.bfloat16), "b": jnp.ones((), jnp.float32)}
        solution = solve(
            lambda p: jnp.sum(p["a"].astype(jnp.float32) ** 2) + p["b"] ** 2,
            jaxgd.nesterov(jnp.asarray(0.1), 0.5),
            x0=x0,
            tol=0.05,
        )
    assert solution.status == Status.CONVERGED
    assert (solution.x["a"].dtype, solution.x["b"].dtype) == (jnp.bfloat16, jnp.float32)


def test_a_fixed_length_runs_past_convergence():
    solution = solve(half_square, gd(1), x0=1.0, steps=100)
    assert (solution.status, solution.steps, solution.rate) == (Status.COMPLETED, 100, 0)
    assert (solution.function_evaluations, solution.gradient_evaluations) == (101, 101)


@pytest.mark.parametrize(("tol", "recorded"), [(1e-30, 5), (1e-2, 2)])
def test_history_is_thinned_and_ends_with_the_run(tol, recorded):
    history = jaxgd.History("x", "value", "grad_norm", "twice", every=4)
    metrics = {"twice": lambda x: 2 * x}
    solution = solve(
        half_square, gd(0.5), x0=1.0, tol=tol, max_steps=18, history=history, metrics=metrics
    )
    x = np.where(np.arange(5) < recorded, 16.0 ** -np.arange(5), np.nan)
    assert solution.history["step"].tolist() == [0, 4, 8, 12, 16]
    for name, values in {"x": x, "value": x**2 / 2, "grad_norm": x, "twice": 2 * x}.items():
        assert_array_equal(solution.history[name], values)
    assert solution.steps == (18 if recorded == 5 else 7)
    assert solution.metrics == {"twice": 2 * solution.x}


def test_a_cycle_is_no_stall_even_if_only_seen_at_one_phase():
    solution = solve(half_square, gd(2), x0=1.0, tol=1e-6, max_steps=200, history=2)
    assert solution.status == Status.MAX_STEPS


@pytest.mark.promotes("optax")
@pytest.mark.parametrize("kind", ["heavy_ball", "nesterov"])
def test_momentum_follows_its_formula_and_optax(kind):
    A, b = reference.spd_matrix([0.1, 0.5, 1]), np.array([1.0, 2, 3])

    def path(method):
        return solve(jaxgd.quadratic(A, b), method, steps=30, history="x").history["x"]

    walk = reference.iterates(kind, lambda x: A @ x - b, np.zeros(3), 0.7, 0.8)
    assert_allclose(
        path(getattr(jaxgd, kind)(0.7, 0.8)), list(itertools.islice(walk, 31)), rtol=1e-12
    )
    schedule = optax.cosine_decay_schedule(0.7, 25)
    theirs = optax.sgd(schedule, 0.8, nesterov=kind == "nesterov")
    assert_allclose(path(getattr(jaxgd, kind)(schedule, 0.8)), path(theirs), rtol=1e-12)


def test_a_method_may_fail_count_trials_and_hand_back_its_evaluation():
    class HalveThrice(jaxgd.Method):
        def init(self, x, oracle):
            return 0

        def step(self, x, count, oracle):
            evaluation, trials = oracle.function.evaluate(x / 2), jaxgd.Trials(3, 1)
            return jaxgd.Step(None, count + 1, x / 2, count == 2, evaluation, trials)

    solution = solve(half_square, HalveThrice(), x0=8.0, tol=1e-6)
    assert (solution.status, solution.x, solution.value) == (Status.STALLED, 1, 0.5)
    assert (solution.function_evaluations, solution.gradient_evaluations) == (10, 4)


def test_new_numbers_compile_nothing(compilations):
    for alpha, tol, budget, b in [(0.1, 1e-3, 50, 1.0), (1, 1e-7, 900, 2.0)]:
        compilations.clear()
        solve(jaxgd.quadratic([1, 0.5], [b, b]), gd(alpha), tol=tol, max_steps=budget)
    assert compilations == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x0": None}, "x0 is needed"),
        ({"method": gd}, "call it with its hyperparameters"),
        ({"tol": -1}, "tol must be"),
        ({"max_steps": 2.5}, "max_steps must be a whole number"),
        ({"steps": 5, "tol": 1e-3}, "steps fixes the length"),
        ({"until": {"loss": 1}}, "until: there is no metric 'loss'"),
        ({"metrics": ["distance"]}, "needs a known solution"),
        ({"history": "iterates"}, "history: there is no metric"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve(half_square, **{"method": gd(0.1), "x0": 1.0, **options})


def test_a_solution_is_not_taken_for_zero_from_far_away(float32):
    solution = solve(lambda x: jnp.sum((x - 1) ** 2 * jnp.array([1.0, 30.0])), x0=[1e18, 3])
    assert solution.status == Status.CONVERGED
    assert_allclose(solution.x, 1, rtol=1e-3)


def test_a_zero_solution_is_found_through_a_noisy_gradient():
    rng = np.random.default_rng(0)
    centred = (rows := rng.normal(size=(40, 4))) - rows.mean(axis=0)
    solution = solve(lambda x: jnp.mean((x[None] - centred) ** 2), x0=rng.normal(size=4))
    assert solution.status == Status.CONVERGED
    assert_allclose(solution.x, 0, atol=1e-15)


def test_many_solves_under_vmap_each_get_their_own_answer():
    """More than fit one tile, no whole number of tiles, and a second `vmap` around the first."""
    sizes, starts = np.linspace(0.1, 0.9, 75), np.array([1.0, 3.0])

    def run(size, start):
        return solve(half_square, gd(size), x0=start, atol=1e-3)

    solutions = jax.vmap(jax.vmap(run, (0, None)), (None, 0))(sizes, starts)
    steps = np.ceil(np.log(1e-3 / starts)[:, None] / np.log(1 - sizes))
    assert_allclose(solutions.x, starts[:, None] * (1 - sizes) ** np.asarray(solutions.steps))
    assert_allclose(solutions.steps[:, :-1], steps[:, :-1])
    assert_allclose(solutions.rate, [1 - sizes] * 2)
