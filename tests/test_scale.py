"""Plans, rounds, devices, hosts and memory: none of them may change a result."""

import socket
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import History, Status, capacity, conditioned_quadratic, gd, heavy_ball, kernel, sweep
from jaxgd.kernel import mapping
from jaxgd.solver import loop, programs
from jaxgd.solver.batch import Batch, Column
from jaxgd.solver.options import parse_options
from jaxgd.solver.run import Run
from jaxgd.sweeps import execute, plan, predictions, sweeper
from jaxgd.sweeps.hosts import Host
from jaxgd.sweeps.predictions import longest_first
from tests import emulation

MAP = {"kappa": np.geomspace(2, 1e3, 5), "step_size": np.linspace(0.1, 4, 30), "dim": 6}
RAGGED = {"shift": np.linspace(0, 2, 25), "step_size": [0.002, 0.3, 0.03, 30.0]}


def bowl(x, shift):
    return jnp.sum(jnp.cosh(x - shift) * jnp.arange(1.0, 4))


def bowls(shift):
    return jaxgd.objective(bowl, jnp.full(3, -0.5), args=(shift,))


MAKE_PLAN = plan.make_plan


def change_plans(monkeypatch, platform="cpu", workers=2, **changes):
    def make_plan(_, *rest):
        return plan.Plan(MAKE_PLAN(platform, *rest).layout._replace(**changes), workers)

    monkeypatch.setattr(plan, "make_plan", make_plan)


def watch_calls(monkeypatch):
    """For each call of the loop, how many steps its slowest run took in each tile."""
    lengths, advance = [], programs.Programs.advance

    def watched(self, rows, state, limit):
        before = np.array(state.iterate.steps)
        state, going = advance(self, rows, state, limit)
        lengths.append(np.max(state.iterate.steps - before, axis=-1))
        return state, going

    monkeypatch.setattr(programs.Programs, "advance", watched)
    return lengths


def assert_same(found, expected, rtol=1e-6):
    assert_array_equal(found.status, expected.status)
    assert_array_equal(found.steps, expected.steps)
    xr.testing.assert_allclose(found, expected, rtol=rtol)


@pytest.mark.slow
@pytest.mark.parametrize("momentum", [None, 0.9, 0.995])
def test_the_accelerator_plan_gives_the_results_of_the_cpu_plan(monkeypatch, momentum):
    method, grid = (heavy_ball, MAP | {"momentum": momentum}) if momentum else (gd, MAP)
    expected = sweep(conditioned_quadratic, method, grid, tol=1e-6)
    assert expected.steps.max() > 2000
    change_plans(monkeypatch, "gpu")
    assert_same(sweep(conditioned_quadratic, method, grid, tol=1e-6), expected)


def test_rates_predicted_on_the_device_are_those_of_numpy(monkeypatch, float32):
    grid = {"kappa": [1.0, 10.0, 1e4], "step_size": np.linspace(0, 4, 7), "momentum": [0.0, 0.5]}
    arguments = jaxgd.conditioned_quadratic, jaxgd.heavy_ball, grid | {"dim": 2}
    on_host, begin = sweep(*arguments, steps=1), predictions.Predictor.__init__
    gpu, default_device = SimpleNamespace(platform="gpu"), jax.default_device
    monkeypatch.setattr(predictions, "_RUNS_AT_A_TIME_ON_A_GPU", 16)
    monkeypatch.setattr(predictions.Predictor, "__init__", lambda *a: begin(*a[:-1], gpu))
    stand_in = SimpleNamespace(**vars(jax) | {"default_device": lambda _: default_device(None)})
    monkeypatch.setattr(predictions, "jax", stand_in)
    on_device = sweep(*arguments, steps=1)
    assert predictions._compiled_rates._cache_size() == 1
    np.testing.assert_allclose(on_device.predicted_rate, on_host.predicted_rate, rtol=1e-14)


@pytest.mark.slow
def test_the_accelerator_plan_keeps_the_rates_in_float32(monkeypatch, float32):
    change_plans(monkeypatch, "tpu")
    runs = sweep(conditioned_quadratic, heavy_ball, MAP | {"momentum": 0.8}, tol=1e-3)
    assert runs.attrs["dtype"] == "float32"
    assert jaxgd.assert_contraction(runs).checked == 150


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.slow
def test_rounds_drop_finished_runs_and_change_nothing(monkeypatch, platform):
    options = {"tol": 1e-6, "keep_params": True, "history": History("value", every=50)}
    change_plans(monkeypatch, width=100, tiles=1)
    expected = sweep(bowls, gd, RAGGED, max_steps=3000, **options)
    assert {Status.CONVERGED, Status.MAX_STEPS, Status.DIVERGED} <= set(expected.status.values.flat)

    lengths = watch_calls(monkeypatch)
    monkeypatch.setattr(programs, "_BYTES_TO_FETCH", 0)
    change_plans(monkeypatch, platform, width=8, tiles=4)
    assert_same(sweep(bowls, gd, RAGGED, max_steps=3000, **options), expected)
    assert 8 * np.sum(lengths) < 2 * expected.steps.sum() < 100 * 3000


def test_runs_that_diverge_stop_costing_time_at_a_fixed_length(monkeypatch):
    lengths = watch_calls(monkeypatch)
    change_plans(monkeypatch, width=8, tiles=4)
    runs = sweep(bowls, gd, RAGGED | {"step_size": [0.002, 30.0]}, steps=3000)
    assert (
        runs.status == xr.DataArray([Status.COMPLETED, Status.DIVERGED], dims="step_size")
    ).all()
    assert np.sum(lengths) < 0.6 * 7 * 3000  # each of the seven tiles starts with both kinds


@pytest.mark.parametrize(
    ("problem", "grid"),
    [(conditioned_quadratic, MAP | {"momentum": 0.9}), (bowls, RAGGED | {"momentum": 0.2})],
    ids=["in blocks", "checked"],
)
@pytest.mark.slow
def test_the_length_of_a_call_changes_no_bit(monkeypatch, problem, grid):
    options = {"tol": 1e-12, "max_steps": 700, "keep_params": True}
    expected = sweep(problem, heavy_ball, grid, **options)
    lengths = watch_calls(monkeypatch)
    monkeypatch.setattr(programs, "SECONDS_A_CALL", 0)
    xr.testing.assert_identical(sweep(problem, heavy_ball, grid, **options), expected)
    assert len(lengths) > 10


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("seed", [None, 0], ids=["diagonal", "dense"])
def test_the_loop_lowers_for_accelerators_in_full_float32(float32, platform, seed):
    problem = conditioned_quadratic(10, 8, seed=seed)
    unset = dict.fromkeys(["atol", "max_steps", "steps", "metrics", "until", "history"])
    methods = jax.tree.map(lambda _: Column(jnp.ones(64)), heavy_ball(1, 0.5))
    run = Run(problem, methods, parse_options(tol=1e-3, **unset), {})
    layout = plan.make_plan(platform, 1, plan.workload(run, 64), 64).layout

    def whole(rows, request):
        batch = Batch(run, layout, rows)
        state, summary = loop.advance(batch, loop.init(batch), request)
        return summary, loop.finalize(batch, state), state.verdict.status

    arguments = jnp.ones((2, 64), int), loop.Request(1, 1, False)
    code = jax.export.export(jax.jit(whole), platforms=[platform])(*arguments).mlir_module()
    products = [line for line in code.splitlines() if "stablehlo.dot_general" in line]
    assert bool(products) == (seed is not None)
    assert all("HIGHEST" in line for line in products)
    assert "f64" not in code


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_tiles_do_not_grow_with_the_grid(platform):
    def planned(runs):
        return plan.make_plan(platform, 1, plan.Workload(runs, 32, 4096, 2**12), 2**20)

    assert planned(10**6) == planned(10**8)


@pytest.mark.parametrize(("free", "least", "most"), [(2**29, 32, 32), (2**26, 4, 16)])
def test_tiles_are_as_wide_as_their_real_memory_allows(monkeypatch, free, least, most):
    """A run makes some 25 arrays of 2 MB on its way to a value, and needs only a few at a time."""

    def loss(x):
        rows = jnp.outer(x, x)
        for _ in range(8):
            rows = jax.lax.stop_gradient(jnp.sin(rows) + 1)
        return jnp.sum(rows @ x)

    widths = []
    monkeypatch.setattr(capacity, "free_bytes", lambda device=None: free)
    monkeypatch.setattr(sweeper, "Executor", lambda p, *_: sys.exit(widths.append(p.layout.width)))
    change_plans(monkeypatch, "tpu", workers=1)
    with pytest.raises(SystemExit):
        sweep(jaxgd.objective(loss, np.ones(500)), gd, {"step_size": np.ones(32)}, steps=1)
    assert least <= widths[0] <= most


@pytest.mark.parametrize("keys", [None, np.arange(50) % 3])
def test_every_run_gets_one_place_and_a_tile_one_problem(keys):
    tiles = execute._into_tiles(np.arange(50), keys, 4)
    assert sorted(tiles[tiles >= 0]) == list(range(50))
    assert len(tiles) == (13 if keys is None else 14)
    assert (np.diff(tiles[:, 0]) > 0).all()
    assert keys is None or all(len(set(keys[tile[tile >= 0]])) == 1 for tile in tiles)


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
        sweep(
            conditioned_quadratic,
            gd,
            kappas,
            steps=lambda kappa: 100 if kappa < 50 else 200,
            prune=jaxgd.halving("value", per="kappa"),
            **options,
        ),
    )


SAVE_BOTH = """
    from tests.test_scale import two_sweeps
    for index, runs in enumerate(two_sweeps()):
        runs.to_netcdf(f"{sys.argv[1]}{index}.nc")
"""


@pytest.mark.slow
def test_four_devices_give_the_results_of_one(tmp_path):
    script = "\n    jax.config.update('jax_num_cpu_devices', 4)" + SAVE_BOTH
    assert in_processes(script, [tmp_path / "runs"]) == [0]
    for index, expected in enumerate(two_sweeps()):
        found = xr.load_dataset(tmp_path / f"runs{index}.nc")
        assert (found.attrs["devices"], expected.attrs["devices"]) == (4, 1)
        assert_same(found, expected)


@pytest.mark.slow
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
    monkeypatch.setattr(plan, "Programs", None)
    with pytest.raises(MemoryError, match=f"runs need {size}"):
        sweep(conditioned_quadratic, gd, MAP | entries, **options)


def test_a_step_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(capacity, "free_bytes", lambda device=None: 10**8)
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


@pytest.mark.parametrize(
    "call",
    [
        lambda: conditioned_quadratic(10.0, dim=1_000_000, seed=0),
        lambda: conditioned_quadratic(10.0, dim=2e9),
        lambda: sweep(conditioned_quadratic, gd(1), {"kappa": 2.0, "seed": range(10**9)}),
        lambda: jaxgd.solve(jnp.sum, jaxgd.lbfgs(10**6), x0=np.ones(10**5)),
    ],
)
def test_what_cannot_fit_is_refused_before_it_is_made(monkeypatch, call):
    monkeypatch.setattr(capacity, "free_bytes", lambda device=None: 2**34)
    with pytest.raises(MemoryError, match=r"need [\d.]+ [GT]B, and 17.2 GB is free"):
        call()


@pytest.mark.parametrize(
    "names",
    [
        ("memory.max", "memory.current"),
        ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
    ],
)
def test_a_containers_limit_counts(monkeypatch, tmp_path, names):
    limit, used = (tmp_path / name for name in names)
    limit.parent.mkdir(exist_ok=True)
    limit.write_text("500000000\n")
    used.write_text("450000000\n")
    limit.with_name("memory.stat").write_text("anon 400000000\ninactive_file 30000000\n")
    monkeypatch.setattr(capacity, "_CGROUP", tmp_path)
    with pytest.raises(MemoryError, match=r"80\.0 MB is free"):
        conditioned_quadratic(10.0, dim=3000, seed=0)


def in_kernels():
    """Run in a process with two devices."""
    kernel.runs_on, mapping._launch = lambda device: True, emulation.launch
    found, expected = (
        sweep(bowls, gd, RAGGED, tol=1e-6, max_steps=60, kernel=allowed)
        for allowed in (True, False)
    )
    assert (found.attrs["loop"], found.attrs["devices"]) == ("kernel", 2)
    assert_same(found, expected)


def on_a_mesh():
    """Run in a process with two devices."""
    X = np.random.default_rng(0).normal(size=(16, 4))
    y, mesh = X @ np.arange(4.0), jax.make_mesh((2,), ("rows",))

    def loss(w, X, y):
        return jnp.mean((jnp.sum(X * w[None], axis=1) - y) ** 2)

    def minibatches(*data):
        return jaxgd.objective(loss, np.zeros(4), data, batch_size=4)

    grid = {"step_size": [0.05, 0.1]}
    expected = jaxgd.solve(minibatches(X, y), gd(0.1), steps=20).x
    with jax.set_mesh(mesh):
        data, start = jax.device_put(((X, y), np.zeros(4)), jax.P("rows"))
        assert_allclose(jaxgd.solve(minibatches(*data), gd(0.1), steps=20).x, expected)
        runs = sweep(minibatches(*data), gd, grid, steps=20, keep_params=True)
        assert_allclose(runs.x[1], expected)
        assert sweep(conditioned_quadratic, gd, MAP, tol=1e-3).attrs["devices"] == 2
        for method in (jaxgd.lbfgs(), jaxgd.lbfgs(2), gd(0.4), optax.sgd(lambda _: 0.4)):
            found = jaxgd.solve(lambda w: jnp.sum(jnp.cosh(w - 1)), method, x0=start)
            assert found.status == Status.CONVERGED
            assert found.x.sharding.is_equivalent_to(start.sharding, 1)
            assert_allclose(found.x, 1)


@pytest.mark.slow
def test_sharded_arrays_and_a_mesh_of_the_callers():
    script = """
    jax.config.update("jax_num_cpu_devices", 2)
    from tests.test_scale import in_kernels, on_a_mesh
    on_a_mesh()
    in_kernels()
    """
    assert in_processes(script, []) == [0]
