import itertools
import shutil
import signal
import threading
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from jax.tree_util import Partial

import jaxgd
from jaxgd import Status, conditioned_quadratic, gd, sweep
from jaxgd.solver import programs
from jaxgd.sweeps import checkpoint, execute
from tests.test_scale import RAGGED, bowls, change_plans, in_processes

SMALL = {"kappa": [2.0, 30.0], "step_size": [0.5, 1.5, 2.5], "dim": 2}


def small(folder, problem=conditioned_quadratic, method=gd, grid=SMALL, **options):
    return sweep(problem, method, grid, checkpoint=folder, **{"tol": 1e-6, **options})


def ragged(folder):
    options = {"tol": 1e-6, "max_steps": 3000, "keep_params": True, "history": 500}
    return sweep(bowls, gd, RAGGED, checkpoint=folder, **options)


def saved_cells(folder):
    return [cell for path in folder.glob("runs-*.npz") for cell in checkpoint._read(path)["cells"]]


@pytest.fixture
def runs_made(monkeypatch):
    """How many runs were made to be saved, at each call."""
    counts, run = [], execute.Executor.run

    def counted(self, runs, *rest):
        counts.extend([runs.cells.size] * self.saving)
        run(self, runs, *rest)

    monkeypatch.setattr(execute.Executor, "run", counted)
    return counts


@pytest.mark.slow
def test_a_sweep_killed_as_it_writes_resumes_with_what_is_left(tmp_path, runs_made):
    script = """
    import os, signal
    from tests.test_checkpoint import ragged
    writes = iter(range(2))
    def die_at_the_third(descriptor):
        if next(writes, None) is None:
            os.ftruncate(descriptor, 100)
            os.kill(os.getpid(), signal.SIGKILL)
    os.fsync = die_at_the_third
    ragged(sys.argv[1])
    """
    assert in_processes(script, [tmp_path]) == [-signal.SIGKILL]
    done = len(saved_cells(tmp_path))
    assert 0 < done < 100
    resumed = ragged(tmp_path)
    assert runs_made == [100 - done]
    assert sorted(saved_cells(tmp_path)) == list(range(100))
    xr.testing.assert_identical(resumed, ragged(tmp_path / "uninterrupted"))


def test_a_finished_sweep_runs_nothing_again(tmp_path, runs_made):
    first, second = small(tmp_path), small(tmp_path)
    assert runs_made == [6]
    xr.testing.assert_identical(first, second)
    xr.testing.assert_identical(first, small(None))


@pytest.fixture
def steps_taken(monkeypatch):
    """Each call's steps, over all its runs."""
    counts, advance = [], programs.Programs.advance

    def counted(self, rows, state, limit):
        before = np.array(state.iterate.steps)
        state, going = advance(self, rows, state, limit)
        counts.append(int((np.asarray(state.iterate.steps) - before).sum()))
        return state, going

    monkeypatch.setattr(programs.Programs, "advance", counted)
    return counts


PROBE = 3


@pytest.mark.parametrize("problem", [conditioned_quadratic, partial(conditioned_quadratic, seed=0)])
def test_a_larger_budget_takes_only_the_further_steps(tmp_path, steps_taken, problem):
    grid = SMALL | {"kappa": [2.0, 300.0], "momentum": 0.25}
    run = partial(small, problem=problem, method=jaxgd.heavy_ball, grid=grid, history=50)
    before = run(tmp_path, max_steps=100)
    steps_taken.clear()
    after = run(tmp_path, max_steps=1500)
    assert sum(steps_taken) == (after.steps - before.steps).sum() + PROBE
    assert {Status.CONVERGED, Status.MAX_STEPS} <= set(after.status.sel(kappa=300).values)
    xr.testing.assert_allclose(after, run(None, max_steps=1500), rtol=1e-9)
    states = [checkpoint._read(path)["cells"] for path in tmp_path.glob("states-*")]
    assert set(np.concatenate(states)) >= set(np.flatnonzero(after.status == Status.MAX_STEPS))
    assert sum(map(len, states)) < before.status.size


def minibatches(seed, batch_size=4):
    rows = np.random.default_rng(0).normal(size=(40, 3))

    def loss(x, rows):
        return jnp.mean((rows @ x - 1) ** 2)

    return jaxgd.objective(loss, np.zeros(3), args=(rows,), batch_size=batch_size, seed=seed)


@pytest.mark.promotes("optax")
def test_more_values_on_any_axis_and_a_larger_budget_reuse_all_that_is_saved(tmp_path, steps_taken):
    def train(rates, seeds, steps, folder=tmp_path, decay=0.9):
        steps_taken.clear()
        grid = {"learning_rate": rates, "seed": seeds}
        method = partial(optax.adam, b1=decay)
        return sweep(minibatches, method, grid, steps=steps, keep_params=True, checkpoint=folder)

    train([0.1, 0.01], [1], 20)
    grown = train([0.01, 0.03, 0.1], [0, 1], 30)
    assert sum(steps_taken) == 6 * 30 - 2 * 20 + PROBE
    xr.testing.assert_allclose(grown, train([0.01, 0.03, 0.1], [0, 1], 30, None), rtol=1e-12)
    train([0.3, 0.01, 0.03, 0.1], [0, 1], 30)
    assert sum(steps_taken) == 2 * 30 + PROBE
    with pytest.raises(ValueError, match="another problem, method"):
        train([0.3, 0.01, 0.03, 0.1, 1.0], [0, 1], 40, decay=0.8)


@pytest.mark.promotes("optax")
@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_runs_in_flight_go_on_after_an_interrupt_or_a_crash(
    tmp_path, monkeypatch, steps_taken, error
):
    def train(folder):
        grid = {"learning_rate": [0.1, 0.01], "seed": 0}
        return sweep(minibatches, optax.adam, grid, steps=200, history=50, checkpoint=folder)

    advance = programs.Programs.advance

    def failing(self, rows, state, limit):
        if np.max(state.iterate.steps) >= 64:
            raise error
        return advance(self, rows, state, limit)

    change_plans(monkeypatch, width=2, tiles=1)
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(programs.Programs, "advance", failing)
        if error is RuntimeError:
            patch.setattr(execute, "SECONDS_BETWEEN_STATES", 0)
        train(tmp_path)
    steps_taken.clear()
    resumed = train(tmp_path)
    assert sum(steps_taken) == 2 * (200 - 64) + PROBE
    assert len(list(tmp_path.glob("states-*"))) == 1
    xr.testing.assert_identical(resumed, train(None))


def test_a_checkpoint_of_format_1_takes_a_larger_budget(tmp_path, runs_made):
    folder = shutil.copytree(Path(__file__).with_name("checkpoint_1"), tmp_path / "copy")
    assert (small(folder, max_steps=20_000).steps == small(None).steps).all()
    assert runs_made == []


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"tol": 1e-5}, "tol"),
        ({"max_steps": 50}, "max_steps"),
        ({"keep_params": True}, "keep_params"),
        ({"grid": SMALL | {"step_size": [0.5, 1.5, 2.6]}}, r"grid\['step_size'\], which has 2.5"),
        ({"grid": SMALL | {"dim": 3}}, r"grid\['dim'\]"),
        ({"grid": dict(reversed(SMALL.items()))}, "order of the axes"),
        ({"method": lambda step_size: gd(step_size / 2)}, "problem, method"),
        ({"problem": lambda kappa, dim: conditioned_quadratic(kappa + 1e-9, dim)}, "problem"),
    ],
)
def test_the_checkpoint_of_another_sweep_is_refused_and_kept(tmp_path, change, named):
    small(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=f"different sweep, with another {named}"):
        small(tmp_path, **change)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


@pytest.mark.promotes("optax")
def test_data_in_a_closure_and_a_late_change_of_schedule_are_noticed(tmp_path):
    def train(last_row=1.0, drop_at=50):
        rows = jnp.ones(5000).at[-1].set(last_row)
        problem = jaxgd.objective(lambda x: jnp.mean((x - rows) ** 2), 0.0)

        def method(step):
            return optax.sgd(optax.piecewise_constant_schedule(step, {drop_at: 0.1}))

        return sweep(problem, method, {"step": [0.01, 0.1]}, steps=100, checkpoint=tmp_path)

    xr.testing.assert_identical(train(), train())
    for change in ({"last_row": 1 + 1e-9}, {"drop_at": 51}):
        with pytest.raises(ValueError, match="different sweep"):
            train(**change)


def test_new_data_for_a_metric_is_noticed(tmp_path):
    def against(target):
        return small(tmp_path, metrics={"held_out": Partial(jnp.vdot, np.full(2, target))})

    against(1.0)
    with pytest.raises(ValueError, match="different sweep"):
        against(2.0)


def test_a_checkpoint_of_format_1_opens_under_other_versions(tmp_path, runs_made):
    folder = shutil.copytree(Path(__file__).with_name("checkpoint_1"), tmp_path / "copy")
    resumed = small(folder)
    assert runs_made == []
    assert [path.name for path in folder.iterdir()] == ["runs-3.npz"]
    assert {"steps", "status", "value", "grad_norm", "rate", "rate_step"} < set(resumed)
    xr.testing.assert_allclose(resumed, small(None)[list(resumed)])
    with pytest.raises(ValueError, match="different sweep"):
        small(folder, method=lambda step_size: gd(step_size / 2))


def test_a_damaged_or_newer_file_is_named(tmp_path, monkeypatch):
    small(tmp_path)
    path = next(tmp_path.glob("runs-*"))
    with pytest.raises(ValueError, match="must be a folder"):
        small(path)
    with monkeypatch.context() as older:
        older.setattr(checkpoint, "CHECKPOINT_VERSION", 0)
        with pytest.raises(ValueError, match="newer jaxgd"):
            small(tmp_path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        small(tmp_path)
    path.unlink()
    assert np.isfinite(small(tmp_path).value).all()


def test_ctrl_c_is_heard_and_the_runs_that_ended_are_saved(tmp_path, monkeypatch, request):
    """A step size of 2 cycles for ever. The signal comes as those runs go on alone."""
    grid = {"kappa": np.geomspace(2, 20, 8), "step_size": [0.5, 1.0, 2.0] * 40, "dim": 2}
    advance, calls = programs.Programs.advance, itertools.count()

    def interrupting(self, rows, state, limit):
        if np.max(state.iterate.steps) > 1000 and next(calls) == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return advance(self, rows, state, limit)

    change_plans(monkeypatch, width=40, tiles=32)
    monkeypatch.setattr(execute, "_FIRST_ROUND", 10**9)
    monkeypatch.setattr(execute, "SECONDS_BETWEEN_SAVES", np.inf)
    monkeypatch.setattr(programs.Programs, "advance", interrupting)
    # A process that a shell starts in the background ignores the signal.
    request.addfinalizer(partial(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        small(tmp_path, grid=grid, max_steps=10**9)
    assert len(saved_cells(tmp_path)) == 640
    assert all(cell % 3 != 2 for cell in saved_cells(tmp_path))
    assert not (tmp_path / "in-use.lock").exists()


@pytest.mark.promotes("optax")
@pytest.mark.parametrize(("kappa", "boundary"), [(100, 500), (100, 11), (1.1, 500)])
def test_after_an_upgrade_a_late_change_is_noticed(tmp_path, monkeypatch, kappa, boundary):
    """At the least κ every run comes down to its rounding error, and only its history differs."""

    def train(drop_at, folder=tmp_path):
        def method(step):
            return optax.sgd(optax.piecewise_constant_schedule(step, {drop_at: 0.5}))

        problem, grid = conditioned_quadratic(kappa, 4), {"step": np.geomspace(0.2, 0.5, 12)}
        return sweep(problem, method, grid, steps=600, history=20, checkpoint=folder)

    train(10)
    monkeypatch.setattr(jaxgd, "__version__", "later")
    xr.testing.assert_identical(train(boundary), train(boundary, None))


@pytest.mark.promotes("optax")
def test_two_of_optaxs_closures_with_the_same_values_are_told_apart(tmp_path):
    def clipped_by(clip):
        return lambda step_size: optax.chain(clip(0.1), optax.sgd(step_size))

    small(tmp_path, method=clipped_by(optax.clip))
    with pytest.raises(ValueError, match="different sweep"):
        small(tmp_path, method=clipped_by(optax.clip_by_global_norm))


def test_after_an_upgrade_a_change_to_some_cells_has_all_run_again(tmp_path, monkeypatch):
    def capped(most):
        return lambda step_size: gd(jnp.minimum(step_size, most))

    options = {"grid": SMALL | {"step_size": [0.1, 0.2, 0.3]}, "tol": None, "steps": 20}
    small(tmp_path, method=capped(1.0), **options)
    monkeypatch.setattr(jaxgd, "__version__", "later")
    expected = small(None, method=capped(0.25), **options)
    for _ in range(2):
        xr.testing.assert_identical(small(tmp_path, method=capped(0.25), **options), expected)


def sharp(folder):
    problem = jaxgd.objective(lambda x: jnp.sum(jax.nn.relu(x) ** 4), np.ones(40))
    metrics = {"sharpness": jaxgd.sharpness(problem)}
    grid = {"learning_rate": [0.01, 0.1]}
    return sweep(problem, optax.adam, grid, steps=5, metrics=metrics, checkpoint=folder)


@pytest.mark.slow
@pytest.mark.promotes("optax")
def test_another_process_knows_the_sweep_whatever_it_ran_before(tmp_path, runs_made):
    script = """
    from tests.test_checkpoint import sharp
    sharp(None), sharp(sys.argv[1])
    """
    assert in_processes(script, [tmp_path]) == [0]
    assert sharp(tmp_path).sharpness.notnull().all()
    assert runs_made == []


def test_a_folder_serves_one_sweep_at_a_time_and_may_be_in_the_home_folder(tmp_path, monkeypatch):
    def meanwhile(step_size):
        with pytest.raises(ValueError, match="in use by a sweep"):
            small("~/runs", tol=1e-3)
        return gd(step_size)

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    small("~/runs", method=meanwhile)
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert len(saved_cells(tmp_path / "runs")) == 6
