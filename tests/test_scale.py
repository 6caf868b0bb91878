"""Plans, rounds, devices, hosts and memory: none of them may change a result."""

import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import History, Status, conditioned_quadratic, gd, heavy_ball, sweep
from jaxgd.solver.options import parse_options
from jaxgd.sweeps import batches, memory, plan, programs, rounds, tiles
from jaxgd.sweeps.hosts import Host
from jaxgd.sweeps.predictions import longest_first
from jaxgd.sweeps.tables import Column

pytestmark = pytest.mark.slow

MAP = {"kappa": np.geomspace(2, 1e3, 5), "step_size": np.linspace(0.1, 4, 30), "dim": 6}
RAGGED = {"shift": np.linspace(0, 2, 25), "step_size": [0.002, 0.3, 0.03, 30.0]}


def bowl(x, shift):
    return jnp.sum(jnp.cosh(x - shift) * jnp.arange(1.0, 4))


def bowls(shift):
    return jaxgd.objective(bowl, jnp.full(3, -0.5), args=(shift,))


def change_plans(monkeypatch, platform="cpu", **changes):
    def make_plan(_, *rest):
        return plan.make_plan(platform, *rest)._replace(**changes)

    monkeypatch.setattr(batches, "make_plan", make_plan)


def assert_same(found, expected, rtol=1e-6):
    assert_array_equal(found.status, expected.status)
    assert_array_equal(found.steps, expected.steps)
    xr.testing.assert_allclose(found, expected, rtol=rtol)


@pytest.mark.parametrize("momentum", [None, 0.9, 0.995])
def test_the_accelerator_plan_gives_the_results_of_the_cpu_plan(monkeypatch, momentum):
    method, grid = (heavy_ball, MAP | {"momentum": momentum}) if momentum else (gd, MAP)
    expected = sweep(conditioned_quadratic, method, grid, tol=1e-6)
    assert expected.steps.max() > 2000
    change_plans(monkeypatch, "gpu")
    assert_same(sweep(conditioned_quadratic, method, grid, tol=1e-6), expected)


def test_the_accelerator_plan_keeps_the_rates_in_float32(monkeypatch, float32):
    change_plans(monkeypatch, "tpu")
    runs = sweep(conditioned_quadratic, heavy_ball, MAP | {"momentum": 0.8}, tol=1e-3)
    assert runs.attrs["dtype"] == "float32"
    assert jaxgd.assert_contraction(runs).checked == 150


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_rounds_drop_finished_runs_and_change_nothing(monkeypatch, platform):
    options = {"tol": 1e-6, "keep_params": True, "history": History("value", every=50)}
    change_plans(monkeypatch, width=100, tiles_per_call=1, in_rounds=False)
    expected = sweep(bowls, gd, RAGGED, max_steps=3000, **options)
    assert {Status.CONVERGED, Status.MAX_STEPS, Status.DIVERGED} <= set(expected.status.values.flat)

    sizes, run = [], programs.Programs.run

    def watched(self, stage, hand, *rest):
        sizes.extend([hand[0].cells.size] * (stage is tiles.proceed))
        return run(self, stage, hand, *rest)

    monkeypatch.setattr(programs.Programs, "run", watched)
    change_plans(monkeypatch, platform, width=8, tiles_per_call=16, workers=1, in_rounds=True)
    assert_same(sweep(bowls, gd, RAGGED, max_steps=3000, **options), expected)
    assert (sizes[0], sizes[-1]) == (100, np.sum(expected.steps > 2500))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("seed", [None, 0], ids=["diagonal", "dense"])
def test_every_stage_lowers_for_accelerators_in_full_float32(float32, platform, seed):
    problem = conditioned_quadratic(10, 8, seed=seed)
    unset = dict.fromkeys(["atol", "max_steps", "steps", "metrics", "until", "history"])
    methods = jax.tree.map(lambda _: Column(jnp.ones(64)), heavy_ball(1, 0.5))
    work = tiles.Work(problem, methods, parse_options(tol=1e-3, **unset), False)
    demand = plan.Demand(64, problem.x0, heavy_ball(1, 0.5), problem.is_diagonal)
    chosen = plan.make_plan(platform, 1, 2**34, demand)

    def run(call):
        pool = None
        for stage in (tiles.begin, tiles.proceed, tiles.conclude):
            pool = tiles.run_tiles(stage, work, chosen, call, pool)
        return pool.rate

    call = tiles.Call(*(jnp.ones(shape, int) for shape in [(1, 2, 64), (1, 64), 1, 1]))
    code = jax.export.export(jax.jit(run), platforms=[platform])(call).mlir_module()
    products = [line for line in code.splitlines() if "stablehlo.dot_general" in line]
    assert bool(products) == (seed is not None)
    assert all("HIGHEST" in line for line in products)
    assert "f64" not in code


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_tiles_follow_the_memory_and_not_the_grid(platform):
    def planned(runs, free):
        demand = plan.Demand(runs, np.zeros(32), gd(1), False, step_bytes=2**20)
        return plan.make_plan(platform, 1, free, demand)

    assert planned(10**6, 2**40) == planned(10**8, 2**40)
    assert 1 <= planned(10**6, 2**26).width < 16 <= planned(10**6, 2**40).width


def test_sorted_runs_are_dealt_once_each_and_evenly():
    chosen = plan.Plan(10, 4, 2, 0, None, devices=4)
    hands = rounds.deal(chosen, 1995)
    assert all(hand.shape[1] <= 4 for hand in hands)
    by_device = np.concatenate(hands, axis=1)
    assert_array_equal(np.sort(by_device.ravel()), np.arange(200))
    lengths = (200 - by_device).sum(axis=1)
    assert_allclose(lengths, np.mean(lengths), rtol=0.01)


@pytest.mark.parametrize("period", [3, 5000])
def test_a_long_order_names_every_run_once_and_wastes_little(period):
    lengths = 1000 / (1 + np.arange(40_001, dtype=np.float32) % period / period * 9)
    order = longest_first(lengths)
    assert_array_equal(np.sort(order), np.arange(40_001))
    assert lengths[order[:40_000]].reshape(-1, 400).max(axis=1).mean() < 1.1 * lengths.mean()


@pytest.mark.parametrize("hosts", [2, 3, 8])
def test_hosts_share_every_slice_of_a_grid_evenly(hosts):
    cells = np.arange(2400 * hosts).reshape(-1, hosts)
    owned = np.stack([Host((), rank, hosts).owns(cells) for rank in range(hosts)])
    assert (owned.sum(axis=0) == 1).all()
    assert_allclose(owned.sum(axis=1), 2400 / hosts, rtol=0.05)


def in_processes(script, *argument_lists):
    preamble = "import sys, jax, jaxgd; jax.config.update('jax_enable_x64', True)\n"
    command = [sys.executable, "-c", preamble + textwrap.dedent(script)]
    root = Path(__file__).parents[1]
    processes = [subprocess.Popen([*command, *map(str, a)], cwd=root) for a in argument_lists]
    try:
        return [process.wait(400) for process in processes]
    finally:
        for process in processes:
            process.kill()


def two_sweeps(**options):
    kappas = MAP | {"kappa": np.geomspace(2, 1e3, 23)}
    many = RAGGED | {"shift": np.linspace(0, 2, 5000)}
    return (
        sweep(conditioned_quadratic, gd, kappas, tol=1e-6, **options),
        sweep(bowls, gd, many, tol=1e-6, max_steps=200, keep_params=True, **options),
    )


SAVE_BOTH = """
    from tests.test_scale import two_sweeps
    for index, runs in enumerate(two_sweeps()):
        runs.to_netcdf(f"{sys.argv[1]}{index}.nc")
"""


def test_four_devices_give_the_results_of_one(tmp_path):
    script = "\n    jax.config.update('jax_num_cpu_devices', 4)" + SAVE_BOTH
    assert in_processes(script, [tmp_path / "runs"]) == [0]
    for index, expected in enumerate(two_sweeps()):
        found = xr.load_dataset(tmp_path / f"runs{index}.nc")
        assert (found.attrs["devices"], expected.attrs["devices"]) == (4, 1)
        assert_same(found, expected)


def test_two_hosts_each_get_the_whole_result(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    start = f"""
    import pytest
    rank = int(sys.argv[2])
    only_here = dict(coordinator_bind_address={address!r}, cluster_detection_method="deactivate")
    jax.distributed.initialize({address!r}, 2, rank, **only_here)
    with pytest.raises(ValueError, match=f"host {{1 - rank}} has another problem, method"):
        jaxgd.sweep(jaxgd.conditioned_quadratic(2 + rank), jaxgd.gd, {{"step_size": [1.0]}})
    """
    assert in_processes(start + SAVE_BOTH, [tmp_path / "a", 0], [tmp_path / "b", 1]) == [0, 0]
    for index, expected in enumerate(two_sweeps()):
        first, second = (xr.load_dataset(tmp_path / f"{host}{index}.nc") for host in "ab")
        assert first.attrs["hosts"] == 2
        xr.testing.assert_identical(first, second)
        assert_same(first, expected)


@pytest.mark.parametrize(
    ("entries", "options", "size"),
    [
        ({"kappa": np.full(10**6, 2.0), "step_size": np.ones(10**6)}, {}, "128.0 TB"),
        ({"dim": [2, 10**6]}, {"history": "x"}, "24.0 TB"),
    ],
)
def test_results_that_cannot_fit_are_refused_before_anything_runs(
    monkeypatch, entries, options, size
):
    monkeypatch.setattr(batches, "Programs", None)
    with pytest.raises(MemoryError, match=f"runs need {size}"):
        sweep(conditioned_quadratic, gd, MAP | entries, **options)


def test_a_step_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device=None: 10**8)
    problem = jaxgd.objective(lambda x: jnp.sum(jnp.tanh(jnp.outer(x, x)) @ x), jnp.ones(10**4))
    with pytest.raises(MemoryError, match=r"the runs need [\d.]+ [MG]B on .*100.0 MB is free"):
        sweep(problem, gd, {"step_size": [0.1]}, steps=1)


def test_a_result_says_what_made_it():
    attrs = sweep(conditioned_quadratic, gd, MAP, tol=1e-6).attrs
    made = {"jaxgd_version": jaxgd.__version__, "jax_version": jax.__version__}
    made |= {"optax_version": optax.__version__, "device": jax.devices()[0].device_kind}
    assert attrs.items() >= (made | {"dtype": "float64", "tol": 1e-6, "max_steps": 10_000}).items()


@pytest.mark.parametrize("device", ["abacus", 0, []])
def test_a_bad_device_is_named(device):
    with pytest.raises(ValueError, match="device"):
        sweep(conditioned_quadratic, gd, MAP, device=device)
