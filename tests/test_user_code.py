"""User code is known by what it traces to: it follows today's data, and compiles once."""

import gc
import math
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import Status, gd, solve, sweep, tracing
from jaxgd.solver import programs

TARGET = 0.0
STEP_SIZES = {"step_size": [0.25, 0.5]}


def rebound(monkeypatch, values):
    for value in values:
        monkeypatch.setitem(globals(), "TARGET", value)
        yield value


def towards_target(x):
    return jnp.sum((x - TARGET) ** 2)


@pytest.mark.parametrize(
    "values",
    [(2.0, 3.0), (np.full(2, 2.0), np.full(2, 3.0)), (jnp.full(2, 2.0), jnp.full(2, 3.0))],
    ids=["float", "numpy", "jax"],
)
def test_a_rebound_global_gives_the_new_answer_and_compiles_nothing(
    monkeypatch, compilations, values
):
    for target in rebound(monkeypatch, values):
        compilations.clear()
        problem = jaxgd.objective(towards_target, np.zeros(2))
        alone = solve(problem, gd(0.5), tol=1e-9)
        runs = sweep(problem, gd, STEP_SIZES, tol=1e-9, keep_params=True)
        assert_allclose(np.r_[[alone.x], runs.x], np.broadcast_to(target, (3, 2)), rtol=1e-8)
    assert compilations == []


def test_an_array_changed_in_place_is_read_again():
    target = np.ones(2)
    problem = jaxgd.objective(lambda x: jnp.sum((x - target) ** 2), np.zeros(2))
    for value in (1, 5):
        target[:] = value
        assert_allclose(solve(problem, gd(0.5), tol=1e-9).x, value)


class Scaled(jaxgd.Method):
    def step(self, x, state, oracle):
        return jaxgd.Step(-TARGET * oracle.grad)


class Schedule(eqx.Module):
    def __call__(self, count):
        return TARGET


class Shifted(jaxgd.Problem):
    def value(self, x):
        return (x - TARGET) ** 2


@jax.custom_vjp
def scaled_backwards(x):
    return x


@jax.custom_jvp
def scaled_forwards(x):
    return x


scaled_backwards.defvjp(lambda x: (x, None), lambda _, cotangent: (TARGET * cotangent,))
scaled_forwards.defjvps(lambda tangent, *_: TARGET * tangent)


def schedule(count):
    return TARGET


def one_step(fn=lambda x: -x, method=None, **options):
    return solve(fn, method or gd(1.0), x0=0.0, steps=1, **options)


def in_a_scan(x):
    return -jax.lax.scan(lambda y, _: (TARGET * y, None), x, length=1)[0]


def scaled(v):
    return TARGET * v


def clipped(x, _=None):
    return jnp.minimum(x, TARGET)


def built_with_args(seed):
    return jaxgd.objective(lambda x, t: (x - t[0]) ** 2, 0.0, (np.full(1, TARGET),))


# Each gives the value of the global, through another place where a user's code may be.
READERS = {
    "a scan": lambda: one_step(in_a_scan).x,
    "a custom_vjp": lambda: one_step(lambda x: -scaled_backwards(x)).x,
    "a custom_jvp": lambda: one_step(lambda x: -scaled_forwards(x)).x,
    "a metric": lambda: one_step(metrics={"m": scaled}).metrics["m"],
    "a schedule": lambda: one_step(method=gd(schedule)).x,
    "an optax schedule": lambda: one_step(method=optax.sgd(schedule)).x,
    "a schedule that is a module": lambda: one_step(method=gd(Schedule())).x,
    "a method": lambda: one_step(method=Scaled()).x,
    "a preconditioner": lambda: one_step(method=jaxgd.preconditioned(gd(1.0), scaled)).x,
    "a projection": lambda: one_step(constraint=clipped).x,
    "a prox": lambda: one_step(penalty=jaxgd.penalties.custom(jnp.zeros_like, clipped)).x,
    "an operator": lambda: 1 / solve(jaxgd.quadratic(scaled, [1.0])).x[0],
    "a problem": lambda: solve(Shifted(jnp.zeros(())), gd(0.5), steps=1).x,
    "a spectrum": lambda: jaxgd.spectrum(lambda x: scaled(x) * x / 2, 1.0).max,
    "a builder's args": lambda: sweep(
        built_with_args, gd(0.5), {"seed": [0, 1]}, steps=1, keep_params=True
    ).x[0],
    "a builder's optimizer": lambda: (
        1
        - sweep(
            jaxgd.quadratic([1.0], [1.0]), lambda a: optax.sgd(a * TARGET), {"a": [1.0]}, steps=1
        ).predicted_rate[0]
    ),
}


@pytest.mark.promotes("optax")
@pytest.mark.parametrize("place", READERS)
def test_every_function_of_the_users_is_read_anew(monkeypatch, place):
    for value in rebound(monkeypatch, (0.25, 0.5)):
        assert float(READERS[place]()) == pytest.approx(value)


@pytest.mark.promotes("optax")
def test_fresh_functions_compile_nothing(compilations):
    for shift in (1.5, 2.5):
        compilations.clear()
        loss = lambda x, shift=shift: jnp.sum(jax.nn.softplus(x - shift) + x**2)  # noqa: E731
        solve(loss, optax.adam(0.1), x0=np.zeros(3), steps=3, metrics={"m": lambda x: x[0]})
        builder = lambda size: optax.sgd(lambda count: size / (count + 1))  # noqa: E731
        sweep(jaxgd.objective(loss, np.zeros(3)), builder, {"size": [0.1, 0.2]}, steps=3)
    assert compilations == []


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it counts Linux's mappings")
def test_compiled_code_is_freed(monkeypatch):
    def mappings_after(powers):
        for power in powers:
            solve(lambda x, power=power: x**power, gd(0.01), x0=1.0, steps=1)
        gc.collect()
        return Path("/proc/self/maps").read_bytes().count(b"\n")

    monkeypatch.setattr(programs, "_compiled", tracing.Cache(2))
    start, full, later = (mappings_after(powers) for powers in ([], [2, 3], range(4, 10)))
    assert later - full < full - start


@pytest.mark.promotes("optax")
def test_a_builder_that_needs_plain_numbers_runs_in_one_compilation(compilations):
    def method(peak):
        return optax.sgd(optax.warmup_cosine_decay_schedule(0, peak, 2, 6))

    peaks, problem = [0.1, 0.2, 0.4], jaxgd.objective(lambda x: x**2 / 2, 1.0)
    runs = sweep(problem, method, {"peak": peaks}, steps=4, keep_params=True)
    assert sum("advance" in name for name in compilations) == 1
    shares = np.array([0, 0.5, 1, (1 + np.cos(np.pi / 4)) / 2])
    assert_allclose(runs.x, np.prod(1 - np.outer(peaks, shares), axis=1), rtol=1e-6)


def test_a_builder_may_branch_on_its_values():
    def problem(shift):
        if shift < 0:
            return jaxgd.objective(lambda x: (x + 1) ** 2, 0.0)
        return jaxgd.objective(lambda x: (x - math.sqrt(shift)) ** 2 + abs(x) * 0, 0.0)

    grid = {"shift": [4.0, -1.0, 9.0], "size": [0.25, 0.5]}
    runs = sweep(problem, lambda size: gd(float(size)), grid, tol=1e-9, keep_params=True)
    assert_allclose(runs.x.T, [[2, -1, 3]] * 2, rtol=1e-8)


def test_debugging_modes():
    problem = jaxgd.objective(lambda x: jnp.sum((x - 1) ** 2), np.zeros(2))
    with jax.debug_nans(True):
        assert solve(problem, history=True, max_steps=9).status == Status.CONVERGED
        assert (sweep(problem, gd, STEP_SIZES, tol=1e-3).status == Status.CONVERGED).all()
        with pytest.raises(FloatingPointError, match="log"):
            solve(lambda x: x - jnp.log(x), gd(10), x0=5.0, tol=1e-6)
    seen = []
    with jax.disable_jit():
        assert (sweep(problem, gd, STEP_SIZES, tol=1e-3).status == Status.CONVERGED).all()
        watched = {"seen": lambda x: seen.append(x) or x}
        assert solve(lambda x: x**2, gd(0.25), x0=1.0, steps=2, metrics=watched).x == 0.25
    assert float(seen[-1]) == 0.25


def with_scaled_gradient(x, scale):
    """x²/2, with a gradient from a rule that closes over an argument."""

    @jax.custom_vjp
    def same(x):
        return x

    same.defvjp(lambda x: (x, None), lambda _, cotangent: (scale * cotangent,))
    return same(x) ** 2 / 2


def test_a_custom_derivative_may_close_over_data_and_swept_values():
    def in_args(scale):
        return jaxgd.objective(with_scaled_gradient, 1.0, (scale,))

    def in_closure(scale):
        return jaxgd.objective(lambda x: with_scaled_gradient(x, scale), 1.0)

    scales = np.array([0.25, 0.5])
    for build in (in_args, in_closure):

        def end(scale, build=build):
            return solve(build(scale), gd(1.0), steps=2).x

        runs = sweep(build, gd(1.0), {"scale": scales}, steps=2, keep_params=True)
        for found in (runs.x, list(map(end, scales)), jax.jit(jax.vmap(end))(scales)):
            assert_allclose(found, (1 - scales) ** 2)
