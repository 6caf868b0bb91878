"""The GPU kernel, held to XLA. Without a GPU its code is emulated, and lowered for CUDA."""

import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import (
    History,
    Status,
    conditioned_quadratic,
    gd,
    heavy_ball,
    kernel,
    sweep,
    tracing,
    trees,
)
from jaxgd.kernel import arithmetic, mapping
from jaxgd.solver import loop, programs
from jaxgd.solver.batch import Batch, blank_rows
from jaxgd.sweeps import plan
from tests import emulation
from tests.test_contract import METHODS, START, loss

pytestmark = pytest.mark.gpu
ON_A_CARD = kernel.runs_on(jax.devices()[0])
LAUNCH = mapping._launch


@pytest.fixture(autouse=True)
def card(monkeypatch):
    monkeypatch.setattr(plan, "_kernels", tracing.Cache(8))
    if not ON_A_CARD:
        monkeypatch.setattr(kernel, "runs_on", lambda device: True)
        monkeypatch.setattr(mapping, "_launch", emulation.launch)


def both_ways(fn, lanes, *args):
    """`fn` of each run, by the kernel and by XLA. The runs lie along the last axis."""
    found = jax.jit(lambda *args: kernel.map_runs(fn, args[0].shape[-1], lanes, *args))(*args)
    return jax.device_get((found, jax.jit(jax.vmap(fn, -1, -1))(*args)))


def on_floats(a, b):
    unary = [name for name in arithmetic.FUNCTIONS if name != "atan2"]
    unary += ["abs", "sign", "neg", "square", "logistic", "is_finite", "round"]
    binary = ["add", "sub", "mul", "div", "max", "min", "pow", "atan2"]
    return (
        {name: getattr(lax if hasattr(lax, name) else jnp, name)(a) for name in unary}
        | {name: getattr(lax, name)(a, b) for name in [*binary, *arithmetic.COMPARISONS]}
        | {f"power {n}": a**n for n in (-3, 0, 1, 2, 5)}
        | {
            "integer power": lax.pow(a, jnp.clip(b, -9, 9).astype(jnp.int32)),
            "to even": jnp.round(a),
            "clamp": lax.clamp(-jnp.ones_like(a), a, b),
            "extremes": jnp.argmax(jnp.stack([a, b, a])) + 3 * jnp.argmin(jnp.stack([a, b, a])),
            "polynomial": jnp.polyval(jnp.array([2, 1, 3], a.dtype), jnp.clip(a, 0, 1e3)),
            "searched": jnp.searchsorted(jnp.array([-2, 0, 0.5, np.inf, np.nan], a.dtype), a),
            "softplus": jax.nn.softplus(a),
            "flags": ~(a < b) & (a != 0) | (b > 1) ^ (a > 1),
            **{f"as {kind}": a.astype(kind) for kind in ("int32", "uint32", "float32", "bool")},
        }
    )


def on_integers(a, b):
    binary = ["add", "sub", "mul", "div", "rem", "max", "min", "bitwise_and", "bitwise_xor"]
    binary += [*arithmetic.SHIFTS, *arithmetic.COMPARISONS]
    found = {name: getattr(lax, name)(a, b) for name in binary}
    found |= {"bits": lax.bitcast_convert_type(a.astype("float32"), "int32")}
    found |= {"not": ~a, "abs": abs(a), "floor": a // b, "modulo": a % b, "sign": lax.sign(a)}
    return found | {kind: a.astype(kind) for kind in ("int64", "uint32", "float32", "bool")}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_of_floats_are_xlas_on_their_whole_domain(dtype):
    rng = np.random.default_rng(0)
    odd = [0, -0.0, 0.5, 2.5, 1, -1, -2, np.inf, -np.inf, np.nan, 1e-5, 1e30, -1e30, 30, -30, 800]
    a, b = (
        np.r_[pairs.ravel(), rng.normal(size=500) * 10 ** rng.uniform(-4, 1, 500)].astype(dtype)
        for pairs in np.meshgrid(odd, odd)
    )
    found, expected = both_ways(on_floats, 1, a, b)
    limits = np.finfo(dtype)
    for name, values in expected.items():
        assert found[name].dtype == values.dtype, name
        assert_allclose(found[name], values, 256 * limits.eps, limits.tiny, err_msg=name)


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_functions_of_integers_are_xlas_on_their_whole_domain(dtype):
    odd = np.array([0, 1, -1, 2, 7, -7, 33, 2**31 - 1, -(2**31)]).astype(dtype)
    found, expected = both_ways(on_integers, 1, *(pairs.ravel() for pairs in np.meshgrid(odd, odd)))
    for name, values in expected.items():
        assert_array_equal(found[name], values, err_msg=name, strict=True)


def on_arrays(x, A, k):
    def halved(carry):
        return carry[0] + 1, carry[1] / 2

    def shrunk(y):
        return lax.while_loop(lambda carry: jnp.sum(carry[1] ** 2) > 1e-3, halved, (k, y))

    cases = [lambda: x[::-1], lambda: x + x.sum(), lambda: jnp.roll(x, 3)]
    return {
        "moves": (x[1:] - x[:-1], x[2::3], jnp.r_[x, A[1], x[0]], A.T, jnp.tile(x, 2), x[:0]),
        "pad": lax.pad(A, x[0], [(1, -1, 1), (-2, 3, 0)]),
        "sums": (A.sum(), A.sum(0), A.sum(1), x.prod(), (-abs(x)).max(), abs(A).min(1)),
        "flags": ((A > 0).all(1), (x > 1).any(), (x > 0).sum(), (A > 0) @ (x > 0)),
        "running": (jnp.cumsum(x), lax.cummax(A, 0, reverse=True)),
        "products": (A @ x, x[:3] @ A, A @ A.T, jnp.einsum("ij,ij->i", A, A), jnp.outer(x, x)),
        "fixed index": (x[jnp.arange(12) * 2 - 13], x.at[np.array([1, 1, 9])].add(x[:3])),
        "divided index": x[(jnp.arange(11) // 2 + 7) % 11],
        "updates": (x.at[k].apply(jnp.sin), x.at[2:5].mul(x[0]), A.at[1, np.array([3, 20])].max(0)),
        "along": (jnp.take_along_axis(A, np.array([[1], [5], [-2]]), 1), jnp.diagonal(A, 1)),
        "index": (
            x[k],
            (2 * x)[k],
            A[k][k],
            x.at[k].get(mode="fill", fill_value=7),
            A[:, k],
            x.at[k].set(0.5),
        ),
        "window": (lax.dynamic_slice(x, [k], [9]), lax.dynamic_update_slice(x, x[:2], [k])),
        "gradient": jax.grad(lambda x: jnp.tanh(A @ x)[k % 3] * x[-1])(x),
        "switch": lax.switch(k, cases),
        "while": (shrunk(x), jax.vmap(shrunk)(x), jax.vmap(shrunk)(A)),
        "scan": lax.scan(lambda y, row: (y * row, y @ row), x, A, reverse=True),
    }


@pytest.mark.parametrize(
    "lanes", [4, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 32))]
)
def test_arrays_loops_and_branches_are_xlas_however_many_threads_share_a_run(lanes):
    rng, k = np.random.default_rng(lanes), np.arange(-14, 15, dtype=np.int32)
    x, A = rng.normal(size=(11, 29)) * np.geomspace(0.01, 10, 29), rng.normal(size=(3, 11, 29))
    found, expected = both_ways(on_arrays, lanes, x, A, k)
    for name in expected:
        for ours, theirs in zip(*map(jax.tree.leaves, (found[name], expected[name])), strict=True):
            assert_allclose(ours, theirs, 1e-11, 1e-13, err_msg=name, strict=True)


@pytest.mark.parametrize(("size", "dtype", "lanes"), [(1, "f8", 1), (4, "f4", 1), (9, "f8", 4)])
def test_eigenvalues_are_lapacks(size, dtype, lanes):
    random = np.random.default_rng(size).normal(size=(3, size, size))
    random, grading = random + random.mT, np.geomspace(1, 1e-8, size)
    graded, rank_one = random[0] * np.outer(grading, grading), np.ones((size, size))
    odd = graded, rank_one, np.diag(grading), np.eye(size), 0 * graded, 1e30 * random[1]
    A = np.array([*random, *odd, 1e-30 * random[2], np.nan * graded], dtype)
    found = both_ways(jnp.linalg.eigh, lanes, np.moveaxis(A, 0, -1))[0]
    values, vectors = (np.moveaxis(part, -1, 0) for part in found)
    assert np.isnan(values[-1]).all()
    for matrix, own, basis in zip(A[:-1], values, vectors, strict=False):
        rounding = 32 * np.finfo(dtype).eps
        assert_allclose(own, np.linalg.eigvalsh(matrix), 0, rounding * abs(matrix).max())
        assert_allclose(matrix @ basis, basis * own, 0, rounding * abs(matrix).max())
        assert_allclose(basis.T @ basis, np.eye(size), 0, rounding)


def assert_loops_agree(*arguments, loop="kernel", rtol=1e-6, **options):
    found, expected = (sweep(*arguments, kernel=k, **options) for k in (True, False))
    assert (found.attrs["loop"], expected.attrs["loop"]) == (loop, "xla")
    assert_array_equal(found.status, expected.status)
    assert_array_equal(found.steps, expected.steps)
    xr.testing.assert_allclose(found, expected, rtol=rtol, atol=1e-11)
    return found


def kappa_map(dim, edge=2, **settings):
    steps = np.linspace(0.03, 1.2, 9) * edge
    return {"kappa": [3.0, 40.0], "step_size": steps, "dim": dim, **settings}


def test_a_map_has_every_status_and_passes_the_assertion():
    runs = assert_loops_agree(conditioned_quadratic, gd, kappa_map(5), tol=1e-6, max_steps=400)
    assert {*runs.status.values.flat} == {Status.CONVERGED, Status.MAX_STEPS, Status.DIVERGED}
    assert jaxgd.assert_contraction(runs).checked == 18


@pytest.fixture
def used(monkeypatch):
    """The numbers of lanes that kernels have been given."""
    used, map_runs = set(), kernel.map_runs
    monkeypatch.setattr(kernel, "map_runs", lambda *a: used.add(a[2]) or map_runs(*a))
    return used


@pytest.mark.slow
@pytest.mark.parametrize(("term", "lanes"), [(jax.nn.softplus, 8), (jnp.negative, 1)])
def test_threads_share_a_run_only_if_its_step_is_long(used, term, lanes):
    problem = jaxgd.objective(lambda x: jnp.sum(term(x) + x**2), np.arange(8.0))
    assert_loops_agree(problem, gd, {"step_size": [0.05, 0.4, 1.5]}, tol=1e-6, keep_params=True)
    assert used == {lanes}


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "seed", "lanes"), [(32, None, 4), (90, 0, 16)])
def test_threads_share_a_run_that_is_too_large_for_one(used, dim, seed, lanes):
    grid = kappa_map(dim, 3.6, momentum=0.8, seed=seed)
    assert_loops_agree(conditioned_quadratic, heavy_ball, grid, tol=1e-6, keep_params=True)
    assert used == {lanes}


OPTIMIZERS = {
    "adam": lambda a: optax.adam(a / 3),
    "clipped adamw": lambda a: optax.chain(optax.clip_by_global_norm(1), optax.adamw(a / 3)),
    "cosine": lambda a: optax.sgd(optax.cosine_decay_schedule(a, 50, 0.5), 0.3),
    "table": lambda a: gd(lambda k: a * jnp.array([1.0, 0.5, 1.5])[k % 3]),
    "long table": lambda a: gd(lambda k: a * jnp.asarray(np.linspace(1, 0.5, 3000))[k]),
}
BY_XLA = ("lagged_newton",)  # it factors a matrix


@pytest.mark.slow
@pytest.mark.promotes("optax")
@pytest.mark.parametrize("name", METHODS | OPTIMIZERS)
def test_the_kernel_and_xla_agree_for_every_method(name):
    make, grid = (METHODS | OPTIMIZERS)[name], {"a": [0.3, 0.4, np.float64(0.35)]}
    options = {"tol": 1e-4, "max_steps": 150, "keep_params": True, "rtol": 1e-5}
    loop = "xla" if name in BY_XLA else "kernel"
    assert_loops_agree(jaxgd.objective(loss, START), lambda a: make(a), grid, loop=loop, **options)


def bowls(shift):
    return jaxgd.objective(lambda x: jnp.sum(jnp.sqrt(1 + (x - shift) ** 2) + jnp.log(x)), [3.0, 4])


BOWLS = bowls, gd, {"shift": [5.0, 6.0], "step_size": [1e-20, 0.02, 0.9, 60.0]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"steps": 70, "history": History("x", "value", every=16)},
        {"until": {"size": 3.5}, "metrics": {"size": lambda x: 12 - x.sum()}, "max_steps": 90},
    ],
    ids=["with a history", "on a metric"],
)
def test_runs_stop_and_are_recorded_as_by_xla(options):
    runs = assert_loops_agree(*BOWLS, rtol=1e-4, **options)
    assert len({*runs.status.values.flat}) >= 2


@pytest.mark.slow
def test_long_periods_and_a_budget_for_each_cell_run_in_the_kernel():
    def method(size):
        return gd(jaxgd.periodic(size * np.tile([0.4, 1.0, 0.7], 200)))

    grid = {"kappa": [3.0, 40.0], "size": [0.3, 1.0, 1.9], "dim": 4}
    options = {"tol": 1e-6, "max_steps": lambda kappa: int(20 * kappa**0.5)}
    runs = assert_loops_agree(conditioned_quadratic, method, grid, **options)
    assert {*runs.steps.max("size").values} == {34, 126}
    # At κ = 3 one period takes the error to rounding, which then must not pass for a rate.
    assert runs.rate.sel(kappa=3).isnull().all()
    assert_allclose(runs.rate.sel(kappa=40), runs.predicted_rate.sel(kappa=40), 1e-5)


@pytest.mark.slow
def test_pruned_runs_pause_and_go_on_in_the_kernel():
    def method(L):
        return jaxgd.tuned(jaxgd.triple_momentum, 0.02, L)

    grid = {"kappa": 50.0, "dim": 10, "L": np.geomspace(0.5, 40, 9)}
    options = {"tol": 1e-6, "max_steps": 180, "prune": jaxgd.halving("value")}
    runs = assert_loops_agree(conditioned_quadratic, method, grid, **options)
    assert {Status.CONVERGED, Status.PRUNED, Status.DIVERGED} <= {*runs.status.values.flat}


@pytest.mark.slow
def test_silver_steps_run_in_the_kernel_and_pass_the_assertion():
    grid = {"kappa": [3.0, 40.0], "dim": 10, "L": [0.7, 1.0, 2.0]}
    method = lambda L: gd(jaxgd.silver(0.025, L, 8))  # noqa: E731
    runs = assert_loops_agree(conditioned_quadratic, method, grid, tol=1e-6, max_steps=300)
    assert jaxgd.assert_contraction(runs).checked == 6


@pytest.mark.slow
def test_the_default_test_of_a_small_function_is_made_in_the_kernel(monkeypatch):
    """Were it not, the kernel would return to XLA at each review."""
    translated, map_runs = [], kernel.map_runs

    def recorded(*arguments):
        translated.append(False)
        found, translated[-1] = map_runs(*arguments), True
        return found

    monkeypatch.setattr(kernel, "map_runs", recorded)
    runs = assert_loops_agree(*BOWLS, rtol=1e-4, max_steps=200)
    assert translated == [True] * 3
    assert Status.CONVERGED in runs.status


@pytest.mark.slow
def test_the_kernel_takes_the_steps_where_a_review_is_too_large_for_it():
    """The default test rotates x back, by a matrix of 1,600 entries."""
    grid = {"kappa": 3.0, "step_size": [0.9, 1.3, 2.5], "dim": 40, "seed": 0}
    runs = assert_loops_agree(conditioned_quadratic, gd, grid, rtol=1e-3)
    assert runs.status.values.tolist() == [Status.CONVERGED, Status.CONVERGED, Status.DIVERGED]


def test_an_argument_that_is_too_large_counts_only_if_it_is_read():
    x, large = np.arange(3.0), np.ones((600, 3))
    assert_array_equal(both_ways(lambda x, _: 2 * x, 1, x, large)[0], [0, 2, 4])
    with pytest.raises(kernel.Unsupported, match="so large an array"):
        both_ways(lambda x, large: x + large.sum(), 1, x, large)


def test_a_long_table_is_read_from_memory_a_row_at_a_time():
    k, table = np.array([-1, 5, 4000, 9999]), np.random.default_rng(0).normal(size=(5000, 9, 4))
    assert_array_equal(*both_ways(lambda k, table: table[k], 4, k, table))


@pytest.mark.slow
def test_chunks_short_calls_and_checkpoints_change_no_bit(monkeypatch, tmp_path):
    arguments = conditioned_quadratic, heavy_ball, kappa_map(3, momentum=0.5)
    expected = sweep(*arguments, tol=1e-6, max_steps=200)
    monkeypatch.setattr(plan, "_KERNEL_RUNS", 4)
    monkeypatch.setattr(programs, "SECONDS_A_CALL", 0)
    for folder in (None, tmp_path, tmp_path):
        found = sweep(*arguments, tol=1e-6, max_steps=200, checkpoint=folder)
        xr.testing.assert_identical(found, expected)
    assert expected.attrs["loop"] == "kernel"


@pytest.mark.slow
def test_a_kernel_that_fails_leaves_the_sweep_to_xla_and_is_not_tried_again(monkeypatch, caplog):
    def broken(*_):
        raise ImportError("Mosaic GPU has moved")

    monkeypatch.setattr(mapping, "_launch", broken)
    with caplog.at_level(logging.INFO, "jaxgd"):
        runs = [sweep(conditioned_quadratic, gd, kappa_map(2), steps=3) for _ in range(2)]
    assert [each.attrs["loop"] for each in runs] == ["xla", "xla"]
    assert sum("has moved" in message for message in caplog.messages) == 1


@pytest.mark.slow
def test_the_last_kernel_of_a_sweep_may_fail_as_it_is_launched(monkeypatch):
    def refuse(*_):
        raise RuntimeError("too many resources requested for launch")

    def broken(code, runs, inputs, outputs):
        return jax.pure_callback(refuse, list(outputs), *inputs)

    launches = iter([mapping._launch, mapping._launch, broken])
    monkeypatch.setattr(mapping, "_launch", lambda *args: next(launches)(*args))
    runs = sweep(conditioned_quadratic, gd, kappa_map(1, kappa=1.0), steps=3)
    assert (runs.attrs["loop"], list(launches)) == ("xla", [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (lambda: conditioned_quadratic(3.0, 20_000), "so much state"),
        (lambda: jaxgd.objective(lambda x: jnp.sort(x)[0] ** 2, [1.0, 2]), "operation sort"),
        (lambda: jaxgd.objective(lambda z: abs(z - 1j) ** 2, 1 + 0j), "complex128"),
    ],
)
def test_what_a_kernel_cannot_take_is_left_to_xla(caplog, problem, reason):
    with caplog.at_level(logging.INFO, "jaxgd"):
        runs = sweep(problem(), gd, {"step_size": [0.1, 0.2]}, steps=3)
    assert runs.attrs["loop"] == "xla"
    assert reason in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("method", [gd, heavy_ball])
def test_a_map_lowers_for_cuda_as_three_kernels(monkeypatch, method):
    """Nothing but the kernels may do arithmetic, or XLA would have code of its own to compile."""
    texts = []

    def lower(run, layout, devices):
        def whole(numbers, rows):
            batch = Batch(skeleton.fill(numbers), layout, rows)
            return programs.measure(batch, loop.advance(batch, loop.init(batch), loop.Request())[0])

        numbers, skeleton = trees.split(run)
        traced = jax.jit(whole).trace(numbers, blank_rows(run, layout))
        texts.append(traced.lower(lowering_platforms=("cuda",)).as_text())
        raise KeyboardInterrupt

    monkeypatch.setattr(mapping, "_launch", LAUNCH)
    monkeypatch.setattr(plan, "Programs", lower)
    settings = {"momentum": 0.5} if method is heavy_ball else {}
    with pytest.raises(KeyboardInterrupt):
        sweep(conditioned_quadratic, method, kappa_map(32, **settings), tol=1e-6)
    assert texts[0].count("custom_call @mosaic_gpu") == 3
    assert {*re.findall(r"stablehlo\.(\w+)", texts[0])} <= {"custom_call", "reshape", "constant"}


@pytest.mark.parametrize("lanes", [1, 4])
def test_every_instruction_lowers_for_cuda(monkeypatch, lanes):
    def everything(x, A, k):
        found = on_floats(x[0], x[1]), on_integers(k, k + 1), on_floats(*x[:2].astype("f4"))
        return found if lanes == 1 else (x.astype("f4").sum(), (x > 0).any(), on_arrays(x, A, k))

    monkeypatch.setattr(mapping, "_launch", LAUNCH)
    arguments = np.ones((11, 5)), np.ones((3, 11, 5)), np.ones(5, np.int32)
    program = jax.jit(lambda *args: kernel.map_runs(everything, 5, lanes, *args))
    assert "mosaic_gpu" in program.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
