import shutil
import signal
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from jax.tree_util import Partial

import jaxgd
from jaxgd import conditioned_quadratic, gd, sweep
from jaxgd.sweeps import batches, checkpoint, identity
from tests.test_scale import RAGGED, bowls, in_processes

pytestmark = pytest.mark.slow

SMALL = {"kappa": [2.0, 30.0], "step_size": [0.5, 1.5, 2.5], "dim": 2}


def small(folder, problem=conditioned_quadratic, method=gd, grid=SMALL, **options):
    return sweep(problem, method, grid, checkpoint=folder, **{"tol": 1e-6, **options})


def ragged(folder):
    options = {"tol": 1e-6, "max_steps": 3000, "keep_params": True, "history": 500}
    return sweep(bowls, gd, RAGGED, checkpoint=folder, **options)


def saved_cells(folder):
    return [cell for path in folder.glob("*.npz") for cell in checkpoint._read(path)["cells"]]


@pytest.fixture
def runs_made(monkeypatch):
    counts, execute = [], batches.execute

    def counted(programs, runs, order, *rest):
        counts.append(len(order))
        execute(programs, runs, order, *rest)

    monkeypatch.setattr(batches, "execute", counted)
    return counts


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


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"tol": 1e-5}, "tol"),
        ({"max_steps": 50}, "max_steps"),
        ({"keep_params": True}, "keep_params"),
        ({"grid": SMALL | {"step_size": [0.5, 1.5, 2.6]}}, r"grid\['step_size'\]"),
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


def test_a_checkpoint_of_format_1_opens_under_other_versions(tmp_path, monkeypatch, runs_made):
    folder = shutil.copytree(Path(__file__).with_name("checkpoint_1"), tmp_path / "copy")
    monkeypatch.setattr(identity.jaxgd, "__version__", "later")
    resumed = small(folder)
    assert runs_made == []
    xr.testing.assert_allclose(resumed, small(None))
    with pytest.raises(ValueError, match="different sweep"):
        small(folder, method=lambda step_size: gd(step_size / 2))


def test_a_damaged_or_newer_file_is_named(tmp_path, monkeypatch):
    small(tmp_path)
    path = next(tmp_path.iterdir())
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
