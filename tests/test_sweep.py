import io
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Status, conditioned_quadratic, gd, heavy_ball, sweep
from jaxgd.solver.batch import pairwise_sum
from jaxgd.sweeps import builders, progress
from tests import reference

KINDS = {"gd": {}, "heavy_ball": {"momentum": 0.8}, "nesterov": {"momentum": 0.8}}
STEP_SIZES = np.linspace(0.02, 3.9, 50)


@pytest.mark.parametrize("rotate", [True, False])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_every_cell_stops_where_numpy_does(kind, rotate):
    A, b = reference.spd_matrix([0.02, 0.3, 1]), np.array([1.0, -2, 0.5])
    grid = {"step_size": STEP_SIZES, **KINDS[kind]}
    options = {"tol": 1e-6, "max_steps": 1000}
    runs = sweep(
        jaxgd.quadratic(A, b),
        getattr(jaxgd, kind),
        grid,
        keep_params=True,
        rotate=rotate,
        **options,
    )
    ends = [
        reference.run(kind, A, b, alpha, *KINDS[kind].values(), **options) for alpha in STEP_SIZES
    ]
    status, steps, x = map(np.array, zip(*ends, strict=True))
    assert len(set(status)) == 3
    assert_array_equal(runs.status, status)
    assert_array_equal(runs.steps, steps)
    assert_allclose(runs.x, x, rtol=1e-8)
    assert_allclose(runs.value, np.sum(x @ A * x, axis=1) / 2 - x @ b, rtol=1e-8)
    assert_allclose(runs.grad_norm, np.linalg.norm(x @ A - b, axis=1), rtol=1e-6)


def test_the_fast_sum_is_a_sum_at_every_length():
    for length in range(1, 70):
        terms = np.arange(1.0, 2 * length + 1).reshape(length, 2)
        assert_array_equal(jax.jit(pairwise_sum)(terms), terms.sum(axis=0))


def test_a_dip_between_two_looks_is_not_missed():
    """In one dimension momentum passes near zero; a tiny unstable mode turns descent around."""
    A, b, steps = np.array([0.01]), np.array([1.0]), np.linspace(0.1, 3, 50)
    runs = sweep(
        jaxgd.quadratic(A, b), heavy_ball, {"step_size": steps, "momentum": 0.98}, tol=1e-3
    )
    assert_array_equal(
        runs.steps, [reference.run("heavy_ball", A[:, None], b, a, 0.98, 1e-3)[1] for a in steps]
    )

    A, b, steps = np.array([0.1, 1, 1]), np.array([1, 1e-9, 0]), np.linspace(2.01, 2.4, 50)
    runs = sweep(jaxgd.quadratic(A, b), gd, {"step_size": steps}, tol=1e-6)
    assert set(runs.status.values) == {Status.CONVERGED, Status.DIVERGED}
    assert_array_equal(runs.steps, [reference.run("gd", np.diag(A), b, a)[1] for a in steps])


@pytest.mark.parametrize("kind", KINDS)
def test_rates_have_four_digits_where_the_slowest_mode_is_separated(kind):
    eigenvalues = [0.1, 0.45, 1]
    problem = jaxgd.quadratic(reference.spd_matrix(eigenvalues), [1, -2, 0.5])
    grid = {"step_size": STEP_SIZES, **KINDS[kind]}
    runs = sweep(problem, getattr(jaxgd, kind), grid, tol=1e-12, max_steps=1000, keep_params=True)
    checked = []
    for alpha, rate, predicted, step in zip(
        STEP_SIZES, runs.rate, runs.predicted_rate, runs.rate_step, strict=True
    ):
        moduli = reference.root_moduli(kind, eigenvalues, alpha, *KINDS[kind].values())
        true = moduli.max()
        assert predicted == pytest.approx(true, rel=1e-10)
        if (moduli[moduli < true - 1e-9].max(initial=0) / true) ** int(step) < 1e-3:
            assert rate == pytest.approx(true, rel=5e-5)
            checked.append(true)
    assert len(checked) >= 40
    assert min(checked) < 1 < max(checked)


def test_float32_rates_are_measured_above_the_rounding_floor(float32):
    grid = {"step_size": np.array([0.5, 1, 1.5]), "curvature": np.array([0.1, 1e-4])}
    runs = sweep(
        lambda curvature: jaxgd.quadratic([curvature, 1], [curvature, 1]), gd, grid, tol=1e-7
    )
    assert runs.rate.dtype == np.float32
    assert_allclose(1 - runs.rate, runs.step_size * runs.curvature, rtol=0.02)


def test_one_bad_run_never_affects_another():
    grid = {"step_size": [0.5, 2, 3, np.nan, np.inf, 0]}
    for problem in (jaxgd.quadratic([1], x0=[1]), jaxgd.objective(lambda x: x**2 / 2, 1.0)):
        runs = sweep(problem, gd, grid, tol=1e-6, max_steps=500)
        names = ["CONVERGED", "MAX_STEPS", "DIVERGED", "NON_FINITE", "DIVERGED", "STALLED"]
        assert [Status(s).name for s in runs.status.values] == names
        assert runs.steps.values[:5].tolist() == [20, 500, 20, 1, 1]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"steps": 70},
        {"until": {"distance": 1e-3}},
        {"tol": 1e-4, "history": jaxgd.History("x", "value", every=40), "max_steps": 300},
    ],
    ids=str,
)
def test_each_cell_is_what_solve_gives(options):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 3)), rng.normal(size=30)
    grid = {"l2": [0.0, 0.5], "step_size": [0.01, 0.7, 4.0], "momentum": 0.6}
    runs = sweep(
        lambda l2: jaxgd.least_squares(X, y, l2), heavy_ball, grid, keep_params=True, **options
    )
    for l2, alpha in np.ndindex(2, 3):
        cell = runs.isel(l2=l2, step_size=alpha)
        solution = jaxgd.solve(
            jaxgd.least_squares(X, y, grid["l2"][l2]),
            heavy_ball(grid["step_size"][alpha], 0.6),
            **options,
        )
        assert (cell.status, cell.steps) == (solution.status, solution.steps)
        for name in ("x", "value", "rate"):
            assert_allclose(cell[name], getattr(solution, name), rtol=1e-6)
        for name in solution.history.keys() - {"step"}:
            assert_allclose(cell[f"history_{name}"], solution.history[name], rtol=1e-8)


def test_kinds_of_grid_entries():
    grid = {
        "family": {"plain": gd, "heavy": heavy_ball},
        "kappa": [4.0, 9.0],
        "dim": [2, 3],
        "spectrum": "linear",
        "seed": [0, 1],
    }

    def best(family, kappa):
        return jaxgd.tuned(family, 1 / kappa, 1)

    runs = sweep(conditioned_quadratic, best, grid, tol=1e-6, keep_params=True)
    assert runs.steps.dims == ("family", "kappa", "dim", "seed")
    assert runs.spectrum == "linear"
    assert_allclose(runs.predicted_rate.isel(dim=1, seed=1), [[3 / 5, 4 / 5], [1 / 3, 1 / 2]])
    assert_allclose(
        runs.x.sel(family="heavy", kappa=9, seed=0), [[1, 1, np.nan], [1, 1, 1]], rtol=1e-4
    )
    assert jaxgd.assert_contraction(runs).checked == 16


@pytest.mark.promotes("optax")
def test_optax_on_a_pytree_with_a_metric(compilations):
    def loss(p, target):
        return jnp.sum((p["w"] - target) ** 2) + p["b"] ** 2

    start, metrics = {"w": jnp.zeros(2), "b": jnp.ones(())}, {"total": lambda p: p["w"].sum()}
    for rates, target in (([0.3, 0.2], 2.0), ([0.01, 0.1], 1.0)):
        compilations.clear()
        problem = jaxgd.objective(loss, start, (target,))
        runs = sweep(
            problem,
            optax.adam,
            {"learning_rate": rates},
            steps=20,
            keep_params=True,
            metrics=metrics,
        )
    assert compilations == []
    optimizer, p = optax.adam(0.1), start
    state = optimizer.init(p)
    for _ in range(20):
        update, state = optimizer.update(jax.grad(loss)(p, 1.0), state)
        p = optax.apply_updates(p, update)
    assert_allclose(
        [*runs["x.w"][1], runs["x.b"][1], runs.total[1]], [*p["w"], p["b"], sum(p["w"])]
    )
    assert "predicted_rate" not in runs


def test_a_builder_whose_function_closes_over_the_grid():
    def problem(centre):
        return jaxgd.objective(lambda x: (x - centre) ** 2, 0.0)

    runs = sweep(problem, gd(0.25), {"centre": [1.0, -3.0]}, tol=1e-9, keep_params=True)
    assert_allclose(runs.x, [1, -3])


@pytest.mark.slow
def test_a_builder_may_seed_numpy_and_take_a_size_from_floats():
    def curvatures(seed, dim):
        return np.random.default_rng(seed).uniform(1, 2, int(dim))

    def problem(seed, dim):
        return jaxgd.quadratic(curvatures(seed, dim), np.ones(int(dim)))

    runs = sweep(problem, gd(0.5), {"seed": [3, 4], "dim": [2.0]}, steps=1)
    expected = [[np.linalg.norm(1 - curvatures(seed, 2) / 2)] for seed in (3, 4)]
    assert_allclose(runs.grad_norm, expected)


def test_a_method_that_is_not_equivariant_is_not_rotated():
    class Clipped(gd):
        def step(self, x, state, oracle):
            return jaxgd.Step(-self.step_size * jnp.clip(oracle.grad, -0.1, 0.1), state)

    def problem(kappa):
        return conditioned_quadratic(kappa, 12, seed=0)

    grid = {"kappa": [3.0, 5.0], "step_size": np.linspace(0.1, 1, 40)}
    runs = sweep(problem, Clipped, grid, steps=5, keep_params=True)
    assert_allclose(runs.x[1, -1], jaxgd.solve(problem(5), Clipped(1), steps=5).x)


def test_a_sparse_problem_too_large_for_theory():
    size = 3000
    A = scipy.sparse.diags_array([-1.0, 4, -1], offsets=[-1, 0, 1], shape=(size, size))
    runs = sweep(
        jaxgd.quadratic(A, A @ np.ones(size)),
        gd,
        {"step_size": [0.25, 1]},
        tol=1e-9,
        keep_params=True,
    )
    assert runs.status.values.tolist() == [Status.CONVERGED, Status.DIVERGED]
    assert_allclose(runs.x[0], 1, rtol=1e-7)


def test_predictions_cover_only_the_modes_present():
    runs = sweep(jaxgd.quadratic([0, 1, 5], [0, 1, 0]), gd, {"step_size": [0.5]}, tol=1e-6)
    assert (runs.predicted_rate.item(), runs.rate.item()) == pytest.approx((0.5, 0.5))
    singular = jaxgd.least_squares([[1, 1], [2, 2], [3, 3]], [1, 0, 1])
    runs = sweep(singular, gd(3 / 56), {})
    assert (runs.status, runs.predicted_rate) == (Status.CONVERGED, pytest.approx(0.5))


def test_a_small_column_is_not_a_flat_direction(float32):
    u, v = np.random.default_rng(0).normal(size=(2, 200))
    runs = sweep(jaxgd.least_squares(np.c_[2e6 * u, v], u + 3 * v), gd(2.5e-13), {}, max_steps=200)
    assert runs.status != Status.CONVERGED
    assert 1 - runs.predicted_rate < 1e-12


def test_rotation_does_not_seed_an_absent_mode():
    A, b = 2 * np.eye(8) - np.eye(8, k=1) - np.eye(8, k=-1), np.ones(8)
    runs = sweep(jaxgd.quadratic(A, b), gd(0.55), {}, tol=1e-6)
    top = np.linalg.eigvalsh(A)[-2]  # the stiffest mode is antisymmetric, and b is symmetric
    assert (runs.status, runs.predicted_rate) == (Status.CONVERGED, pytest.approx(0.55 * top - 1))


def test_landmarks_predict_only_along_a_step_size():
    grid = {"root": np.linspace(0.1, 2, 200)}
    runs = sweep(conditioned_quadratic(10, 2), lambda root: gd(root**2), grid, tol=1e-6)
    marks = jaxgd.landmarks(runs, "root")
    assert marks.edge == pytest.approx(2**0.5, rel=1e-3)
    assert "predicted_edge" not in marks


def test_a_bad_combination_of_entries_is_refused():
    with pytest.raises(ValueError, match="kappa must be"):
        sweep(lambda mu, L: conditioned_quadratic(L / mu), gd(1), {"mu": [1.0, 10], "L": [2.0, 20]})


def kappa_map(top=100.0, **options):
    grid = {"kappa": np.geomspace(2, top, 5), "step_size": np.linspace(0.1, 4, 30), "dim": 6}
    method = lambda step_size: heavy_ball(step_size, top / 200)  # noqa: E731
    return sweep(conditioned_quadratic, method, grid, **{"tol": 1e-6, **options})


def test_new_values_and_new_lambdas_compile_nothing(compilations):
    first = kappa_map()
    compilations.clear()
    second = kappa_map(50.0, tol=1e-3, max_steps=77)
    assert compilations == []
    assert (first.recurrence_momentum[0], second.recurrence_momentum[0]) == (0.5, 0.25)


@pytest.mark.slow
def test_small_tables_change_nothing(monkeypatch):
    expected = kappa_map()
    monkeypatch.setattr(builders, "_TABLE_BYTES", 100)
    xr.testing.assert_allclose(kappa_map(), expected, rtol=1e-6)


def test_results_of_format_1_still_open_and_verify():
    saved = xr.load_dataset(Path(__file__).with_name("format_1.nc"))
    assert saved.attrs["format_version"] == 1
    assert jaxgd.assert_contraction(saved).checked == 150
    xr.testing.assert_allclose(saved, kappa_map()[list(saved)], rtol=1e-6)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_only(monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    least = kappa_map().value.min().item()
    assert ("150/150" in stream.getvalue()) == terminal
    assert (f"best value {least:.6g}" in stream.getvalue()) == terminal


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"kappa": []}, r"grid\['kappa'\] is empty"),
        ({"kappa": [2.0, 0.5]}, "kappa must be finite and at least 1, not 0.5"),
        ({"kappa": [2.0, np.nan]}, "kappa must be finite"),
        ({"dim": [4, 0]}, "dim must be a whole number"),
        ({"kappa": np.ones((2, 2))}, r"grid\['kappa'\] must be 1-D"),
        ({"kappa": [1, "two"]}, "only real numbers or only strings"),
        ({"stepsize": [1.0]}, "grid entry 'stepsize' is not used"),
        ({"step_size": None}, "the method builder needs 'step_size'"),
    ],
)
def test_a_bad_grid_is_named(entries, message):
    grid = {
        k: v for k, v in ({"kappa": [2.0], "step_size": [1.0]} | entries).items() if v is not None
    }
    with pytest.raises(ValueError, match=message):
        sweep(conditioned_quadratic, gd, grid)


def test_a_grid_name_may_not_hide_a_result():
    with pytest.raises(ValueError, match="already has a 'rate'"):
        sweep(conditioned_quadratic(2), lambda rate: gd(rate), {"rate": [0.1]})


def test_a_fixed_length_run_that_reaches_the_floor_has_its_rate_from_before():
    problem, sizes = jaxgd.quadratic([1.0, 0.5], [1.0, 0.5]), np.linspace(0.05, 0.9, 18)
    runs = sweep(problem, gd, {"step_size": sizes}, steps=1000)
    singles = [jaxgd.solve(problem, gd(size), steps=1000) for size in sizes]
    assert (runs.status == Status.COMPLETED).all()
    assert runs.rate_step.values.tolist() == [single.rate_step for single in singles]
    assert_allclose(runs.rate, 1 - sizes / 2, rtol=1e-5)
