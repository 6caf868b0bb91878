"""A run that goes on equals one that had the larger budget from the start."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import History, Status, gd, solve
from jaxgd.solver import loop
from jaxgd.solver.termination import UNJUDGED
from tests.test_training import SOLUTION, dropping, regression

slow = pytest.mark.slow
BOWL = jaxgd.quadratic([[3, 1], [1, 1]], [1, 2])
ROSENBROCK = jaxgd.objective(lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2, [-1.2, 1])
NEAR = {"metrics": {"error": lambda w: jnp.linalg.norm(w - SOLUTION)}, "until": {"error": 0.2}}
CURVES = History("x", "value", "batch_loss", every=4)


def assert_same(found, expected):
    for name, value in vars(expected).items():
        if name not in ("progress", "origin", "options"):
            jax.tree.map(lambda a, b, n=name: assert_array_equal(a, b, n), vars(found)[name], value)


@pytest.mark.promotes("optax")
@pytest.mark.parametrize(
    ("problem", "method", "budget", "options", "status"),
    [
        (dropping(), optax.adam(0.1), "steps", {"history": CURVES}, "COMPLETED"),
        (BOWL, jaxgd.heavy_ball(0.3, 0.2), "max_steps", {"tol": 1e-9}, "CONVERGED"),
        pytest.param(ROSENBROCK, None, "max_steps", {"history": 3}, "CONVERGED", marks=slow),
        pytest.param(regression(), gd(0.02), "max_steps", NEAR, "CONVERGED", marks=slow),
        pytest.param(BOWL, gd(0.7), "max_steps", {"tol": 1e-9}, "DIVERGED", marks=slow),
        pytest.param(BOWL, gd(1e-20), "max_steps", {"x0": [1, 1], "tol": 0}, "STALLED", marks=slow),
    ],
)
def test_it_is_exact_wherever_the_run_was_stopped(problem, method, budget, options, status):
    whole = solve(problem, method, **{budget: 300}, **options)
    assert whole.status == Status[status]
    run = None
    for end in (10, 300, 300) if "history" in options else (0, 7, 7, 16, 300, 300):
        run = solve(problem, method, **{budget: end}, **options, resume=run)
    assert_same(run, whole)


@slow
def test_the_goal_and_the_step_size_may_change():
    path = solve(BOWL, gd(0.3), tol=1e-10)
    run = solve(BOWL, gd(0.3), steps=5)
    for options in ({"until": {"value": -2.0}}, {"tol": 1e-3}, {"tol": 1e-10}):
        run = solve(BOWL, gd(0.3), resume=run, **options)
    assert (run.steps, run.status) == (path.steps, Status.CONVERGED)
    assert_array_equal(run.x, path.x)
    assert run.rate == pytest.approx(1 - 0.3 * (2 - 2**0.5), rel=1e-3)
    assert_allclose(solve(BOWL, gd(0.3), resume=solve(BOWL, gd(0.3), steps=5)).x, [-0.5, 2.5])
    first = solve(BOWL, gd(0.25), steps=1, history="x")
    second = solve(BOWL, gd(0.5), steps=2, history=History("x", "value"), resume=first)
    assert_allclose(second.history["x"], [[0, 0], [0.25, 0.5], [0.125, 1.125]])
    assert_allclose(second.history["value"], [np.nan, -0.90625, -1.578125])


@slow
@pytest.mark.promotes("optax")
def test_under_jit_and_vmap_and_with_derivatives():
    def train(size, steps, resume=None):
        method = optax.sgd(size, 0.5)
        return solve(regression(), method, steps=steps, history=CURVES, resume=resume)

    sizes = jnp.array([0.05, 0.2])
    half = jax.jit(jax.vmap(lambda size: train(size, 6)))(sizes)
    runs = jax.jit(jax.vmap(lambda size, half: train(size, 12, half)))(sizes, half)
    whole = train(0.2, 12)
    assert_allclose(runs.x[1], whole.x)
    assert_allclose(runs.history["value"][1], whole.history["value"])
    slope = jax.grad(lambda size: train(size, 12, train(size, 6)).history["value"].sum())(0.2)
    ahead, behind = (train(0.2 + h, 12).history["value"].sum() for h in (1e-6, -1e-6))
    assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-6)


@slow
@pytest.mark.promotes("optax")
def test_after_pickle_or_orbax(tmp_path):
    import orbax.checkpoint  # noqa: PLC0415 (it is slow to import)

    def train(steps, resume=None):
        method = optax.noisy_sgd(0.05, key=1)
        return solve(dropping(), method, steps=steps, history=CURVES, resume=resume)

    half, whole = train(10), train(20)
    with orbax.checkpoint.StandardCheckpointer() as saver:
        saver.save(tmp_path / "run", half)
        saver.wait_until_finished()
        restored = saver.restore(tmp_path / "run", jax.eval_shape(lambda: train(10)))
    for saved in (pickle.loads(pickle.dumps(half)), restored):
        assert_same(train(20, saved), whole)


@slow
def test_the_default_solve_of_a_regression():
    problem = jaxgd.logistic([[2001], [2002], [2003], [2004]], [0, 1, 0, 1], intercept=True)
    early = solve(problem, max_steps=1)
    assert_same(solve(problem, resume=early), solve(problem))
    with pytest.raises(ValueError, match="a regression's default solve"):
        solve(problem, gd(0.1), resume=early)


def test_a_mismatch_is_named():
    method, other = jaxgd.heavy_ball(0.3, 0.2), jaxgd.quadratic([[3, 1], [1, 1]], [1, 5])
    run = solve(BOWL, method, tol=1e-9)
    for problem, options, message in (
        (BOWL, {"max_steps": 3}, "count from the first start"),
        (other, {}, "of another problem"),
        (BOWL, {"resume": jax.tree.map(lambda a: a[None], run)}, "many runs"),
        (regression(), {}, r"its x is .*float64\[2\], where .*float64\[3\]"),
    ):
        with pytest.raises(ValueError, match=message):
            solve(problem, method, **{"tol": 1e-9, "resume": run} | options)
    with pytest.raises(TypeError, match="must be a Solution"):
        solve(BOWL, method, resume=run.x)


@slow
def test_under_jit_a_changed_problem_is_solved_and_not_taken_for_converged():
    run = solve(BOWL, gd(0.3), tol=1e-9)
    other = jaxgd.quadratic([[3, 1], [1, 1]], [1, 5])
    assert_allclose(jax.jit(lambda: solve(other, gd(0.3), tol=1e-9, resume=run).x)(), [-2, 7])


@slow
def test_a_longer_step_ends_a_stall():
    options = {"x0": [1, 1], "tol": 1e-9}
    stalled = solve(BOWL, gd(1e-20), **options)
    run = solve(BOWL, gd(0.3), resume=stalled, **options)
    assert (stalled.status, run.status) == (Status.STALLED, Status.CONVERGED)
    assert_allclose(run.x, [-0.5, 2.5])


@slow
def test_a_point_outside_a_new_constraint_is_not_taken_for_its_solution():
    def within(bound, earlier=None):
        box = jaxgd.sets.box(-bound, bound)
        return solve(BOWL, gd(0.3), constraint=box, tol=1e-9, resume=earlier)

    loose = within(9.0)
    with pytest.raises(ValueError, match="of another problem"):
        within(1.0, loose)
    assert_allclose(jax.jit(lambda: within(1.0, loose).x)(), [0, 1], atol=1e-8)


def test_only_runs_that_spent_their_budget_are_reopened():
    state = solve(BOWL, jaxgd.heavy_ball(0.3, 0.2), tol=1e-9).progress
    statuses = np.array([-1, *range(6)], np.int32)
    state = state._replace(records={"x": np.ones((7, 2, 3))}).with_status(statuses)
    after = loop.reopened(state, 4)
    assert after.verdict.status.tolist() == [-1, 0, UNJUDGED, UNJUDGED, 3, 4, 5]
    assert_array_equal(after.records["x"][0, :, 0], [1, 1, np.nan, np.nan])
    assert loop.reopened(state, 1).records["x"].shape == (7, 2, 3)
