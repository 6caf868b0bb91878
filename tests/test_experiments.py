"""Paired axes, a budget for each cell, pruning, and batches from the host."""

import threading
from functools import partial

import numpy as np
import optax
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Status, conditioned_quadratic, gd, halving, heavy_ball, kernel, sweep
from jaxgd.kernel import mapping
from jaxgd.problems import batches
from tests import emulation
from tests.test_checkpoint import PROBE, minibatches, steps_taken  # noqa: F401
from tests.test_scale import assert_same, change_plans

# The error of gradient descent on it shrinks by 1 − α a step.
PARABOLA = jaxgd.quadratic([1.0], [1.0])


def trials(*values, **coords):
    return xr.DataArray(list(values), dims="trial", coords=coords)


def test_entries_on_one_dimension_are_paired_whatever_their_kinds():
    grid = {
        "kappa": trials(2.0, 10.0, 10.0, 5.0),
        "momentum": [0.0, 0.5],
        "step_size": trials(0.5, 1.0, 1.5, 0.25),
        "dim": trials(2, 3, 2, 3),
    }
    runs = sweep(conditioned_quadratic, heavy_ball, grid, steps=7, keep_params=True)
    assert runs.steps.sizes == {"trial": 4, "momentum": 2}
    assert runs.step_size.dims == runs.dim.dims == ("trial",)
    for trial, momentum in np.ndindex(4, 2):
        cell = runs.isel(trial=trial, momentum=momentum)
        curvature = cell.kappa.item() ** np.linspace(-1, 0, cell.dim.item())
        error = before = -np.ones_like(curvature)
        for _ in range(7):
            step = (
                cell.momentum.item() * (error - before) - cell.step_size.item() * curvature * error
            )
            error, before = error + step, error
        assert_allclose(np.sort(cell.x.dropna("x_dim0")), np.sort(1 + error), rtol=1e-12)
    assert jaxgd.assert_contraction(runs).checked == 8
    again = jaxgd.solve_cell(
        conditioned_quadratic, heavy_ball, grid, runs.sel(trial=2, momentum=0.5)
    )
    assert_allclose(again.x, runs.x.sel(trial=2, momentum=0.5)[:2])


def test_a_paired_axis_has_its_coordinate_and_only_its_own_pairs_are_built():
    def method(low, high):
        return jaxgd.tuned(gd, low, high)

    grid = {"low": trials(1.0, 3.0, trial=["a", "b"]), "high": trials(2.0, 5.0)}
    runs = sweep(PARABOLA, method, grid, steps=1, keep_params=True)
    assert_allclose(runs.x.sel(trial=["b", "a"]).squeeze(), [2 / 8, 2 / 3])
    along_low = {"low": [1.0, 3.0], "high": xr.DataArray([2.0, 5.0], dims="low")}
    assert sweep(PARABOLA, method, along_low, steps=1).high.sel(low=3) == 5
    assert sweep(PARABOLA, gd, {"step_size": trials(0.5, 1.0)}, steps=1).steps.dims == (
        "step_size",
    )


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"step_size": trials(0.1, 0.2), "momentum": trials(0.5)}, "need one length"),
        ({"step_size": trials(0.1, trial=[1]), "momentum": trials(0.5, trial=[2])}, "differ"),
        ({"step_size": trials(0.1), "momentum": trials(0.5), "trial": 1}, "is fixed"),
    ],
)
def test_entries_that_do_not_pair_up_are_refused(grid, message):
    with pytest.raises(ValueError, match=message):
        sweep(PARABOLA, heavy_ball, grid)


def test_each_cell_has_the_budget_that_its_entries_give():
    grid = {"step_size": [0.5, 0.25, 0.125], "time": [1, 2]}

    def budget(step_size, time):
        return time / step_size

    runs = sweep(PARABOLA, gd, grid, steps=budget, history="grad_norm")
    steps = xr.DataArray([[2, 4], [4, 8], [8, 16]], dims=runs.steps.dims)
    assert (runs.steps == steps).all()
    assert (runs.step_budget == steps).all()
    assert (runs.status == Status.COMPLETED).all()
    assert_allclose(runs.grad_norm, (1 - runs.step_size) ** steps)
    assert (runs.history_grad_norm.count("iteration") == steps + 1).all()
    assert jaxgd.solve_cell(PARABOLA, gd, grid, runs.sel(step_size=0.25, time=2)).steps == 8
    rest = sweep(PARABOLA, lambda **given: gd(given["step_size"]), grid, steps=budget)
    assert_allclose(rest.grad_norm, runs.grad_norm)
    capped = sweep(PARABOLA, gd, grid, tol=0.3, max_steps=budget)
    assert_array_equal(capped.steps, [[2, 2], [4, 5], [8, 10]])
    assert_array_equal(capped.status.sel(time=1), [0, 2, 2])
    with pytest.raises(ValueError, match=r"steps must be a whole number.*0\.5"):
        sweep(PARABOLA, gd, {"step_size": [0.5]}, steps=lambda step_size: step_size)


def test_each_rung_keeps_the_best_third_and_no_step_is_taken_twice(steps_taken, compilations):  # noqa: F811
    sizes = np.random.default_rng(0).permutation(np.linspace(0.01, 0.27, 27))
    options = {
        "steps": 72,
        "history": "grad_norm",
        "prune": halving("grad_norm", rungs=[1 / 8, 0.5]),
    }
    runs = sweep(PARABOLA, gd, {"step_size": sizes}, **options).sortby("step_size")
    assert_array_equal(runs.steps, [9] * 18 + [36] * 6 + [72] * 3)
    assert_array_equal(runs.status, [Status.PRUNED] * 24 + [Status.COMPLETED] * 3)
    assert sum(steps_taken) == runs.steps.sum()
    assert compilations.count("jit(advance)") == 1
    expected = ((1 - runs.step_size) ** runs.iteration).where(runs.iteration <= runs.steps)
    assert_allclose(runs.history_grad_norm, expected, atol=1e-15)
    assert_allclose(runs.grad_norm, (1 - runs.step_size) ** runs.steps, atol=1e-15)


def test_settings_compete_across_methods_but_not_along_per_and_failures_stay_as_they_are():
    def method(scale, step_size):
        return gd(scale * step_size)

    grid = {"scale": [1, 2], "step_size": [0.1, 0.3, 1e8]}
    options = {"steps": lambda scale: 40 // scale}
    together = sweep(PARABOLA, method, grid, prune=halving("grad_norm", 1 / 6), **options)
    assert_array_equal(together.status, [[6, 6, 4], [6, 1, 4]])
    prune = halving("grad_norm", maximize=True, per="scale")
    apart = sweep(PARABOLA, method, grid, prune=prune, **options)
    assert_array_equal(apart.status, [[1, 6, 4], [1, 6, 4]])
    assert_array_equal(apart.steps[:, :2], [[40, 4], [20, 2]])
    grid = {"scale": trials(2, 1, 1, 2), "step_size": trials(0.2, 0.1, 0.15, 0.3)}
    paired = sweep(PARABOLA, method, grid, prune=halving("grad_norm", per="scale"), **options)
    assert_array_equal(paired.status, [6, 6, 1, 1])


@pytest.mark.promotes("optax")
def test_seeds_are_pruned_together_and_survivors_train_as_if_never_paused(tmp_path, steps_taken):  # noqa: F811
    def train(rates=(1e-4, 0.05, 1e-3), **options):
        steps_taken.clear()
        grid = {"seed": [0, 1], "learning_rate": list(rates)}
        return sweep(minibatches, optax.adam, grid, steps=80, keep_params=True, **options)

    pruned = train(prune=halving("value"))
    assert_array_equal(pruned.steps, [[8, 80, 8]] * 2)
    xr.testing.assert_allclose(
        pruned.isel(learning_rate=1), train().isel(learning_rate=1), rtol=1e-12
    )
    for taken in (pruned.steps.sum(), 0):
        xr.testing.assert_identical(train(prune=halving("value"), checkpoint=tmp_path), pruned)
        assert sum(steps_taken) == taken + PROBE
    # With a fourth setting two pass the first rung, of which one was pruned before.
    grown = train((1e-4, 0.05, 1e-3, 1e-5), prune=halving("value"), checkpoint=tmp_path)
    assert_array_equal(grown.steps, [[8, 80, 20, 8]] * 2)
    assert sum(steps_taken) == 2 * (8 + 12) + PROBE


@pytest.mark.parametrize(
    ("prune", "error", "message"),
    [
        (lambda: halving("loss"), ValueError, "no 'loss', only value, grad_norm"),
        (lambda: halving("value", per="width"), ValueError, "not among the axes"),
        (lambda: halving("value", 3), ValueError, "keep must be between 0 and 1"),
        (lambda: halving("value", rungs=[100]), ValueError, "share of the budget"),
        (lambda: halving(len), TypeError, "name of one of"),
        (lambda: True, TypeError, "made by jaxgd.halving"),
    ],
)
def test_bad_pruning_is_refused(prune, error, message):
    with pytest.raises(error, match=message):
        sweep(PARABOLA, gd, {"step_size": [0.5]}, prune=prune())


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["xla", "kernel"])
def test_an_accelerator_prunes_and_goes_on_as_a_cpu_does(monkeypatch, tmp_path, loop):
    def pruned(steps, **options):
        grid = {"kappa": [30.0, 100.0], "step_size": np.linspace(0.1, 2.4, 9), "momentum": 0.1}
        options |= {"steps": lambda kappa: steps + kappa, "prune": halving("value", per="kappa")}
        return sweep(conditioned_quadratic, heavy_ball, grid | {"dim": 4}, **options)

    expected = pruned(40)
    change_plans(monkeypatch, "gpu")
    if loop == "kernel":
        monkeypatch.setattr(kernel, "runs_on", lambda device: True)
        monkeypatch.setattr(mapping, "_launch", emulation.launch)
    pruned(10, checkpoint=tmp_path)
    found = pruned(40, checkpoint=tmp_path)
    assert found.attrs["loop"] == loop
    assert_same(found, expected)


class Loader:
    """Batch k holds the number k, and a pass has 23."""

    def __init__(self):
        self.read, self.threads = 0, set()

    def __iter__(self):
        for k in range(23):
            self.read += 1
            self.threads.add(threading.current_thread())
            yield (np.full(4, float(k)),)


@pytest.mark.promotes("optax")
def test_batches_from_the_host_reach_each_step_in_one_pass_for_all_runs(monkeypatch, tmp_path):
    """The gradient is −k, so x adds up the batches, each weighted by its step."""

    def method(size):
        return optax.sgd(lambda step: size * (step + 1))

    def total(steps):
        return sum((step + 1) * (step % 23) for step in range(steps))

    monkeypatch.setattr(batches, "_LONGEST_WINDOW", 10)
    change_plans(monkeypatch, width=2, tiles=1)
    loader, sizes = Loader(), np.arange(1.0, 10)
    problem = jaxgd.objective(lambda x, batch: -x * batch.mean(), 0.0, batches=loader)
    train = partial(sweep, problem, method, {"size": sizes}, keep_params=True)
    loader.read, loader.threads = 0, set()
    assert_array_equal(train(steps=57).x, sizes * total(57))
    assert loader.read == 60
    assert threading.current_thread() not in loader.threads
    train(steps=25, checkpoint=tmp_path)
    assert_array_equal(train(steps=57, checkpoint=tmp_path).x, sizes * total(57))
    pruned = train(steps=120, prune=halving("value"))
    assert_array_equal(pruned.x, sizes * [total(steps) for steps in [12] * 6 + [30] * 2 + [120]])
    first = jaxgd.solve(problem, method(1.0), steps=25)
    assert jaxgd.solve(problem, method(1.0), steps=57, resume=first).x == total(57)


@pytest.mark.promotes("optax")
def test_an_error_in_a_loader_is_raised_as_it_is(monkeypatch):
    class Failing(Loader):
        def __iter__(self):
            for batch in super().__iter__():
                if self.read > 60:
                    raise OSError("the disk is gone")
                yield batch

    monkeypatch.setattr(batches, "_LONGEST_WINDOW", 10)
    problem = jaxgd.objective(lambda x, batch: -x * batch.mean(), 0.0, batches=Failing())
    with pytest.raises(OSError, match="the disk is gone"):
        sweep(problem, optax.sgd, {"learning_rate": [0.1, 0.2]}, steps=100)
