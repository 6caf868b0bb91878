"""`as_optax()` wherever an optax transformation is expected, beside `optax.sgd`."""

import functools
import os
import subprocess
import sys

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from flax.training.train_state import TrainState

import jaxgd
from benchmarks import models

PAIRS = {
    "gd": (lambda rate: jaxgd.gd(rate).as_optax(), lambda rate: optax.sgd(rate)),
    "heavy_ball": (
        lambda rate: jaxgd.heavy_ball(rate, 0.9).as_optax(),
        lambda rate: optax.sgd(rate, 0.9),
    ),
    "nesterov": (
        lambda rate: jaxgd.nesterov(rate, 0.9).as_optax(),
        lambda rate: optax.sgd(rate, 0.9, nesterov=True),
    ),
}
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(32, 5)), RNG.normal(size=(32, 2))
PARAMS = {"w": RNG.normal(size=(5, 2)), "b": np.zeros(2), "unused": None}
assert_same = functools.partial(chex.assert_trees_all_close, rtol=0, atol=1e-10)


def loss(p):
    return jnp.mean((jnp.tanh(X @ p["w"] + p["b"][None]) - Y) ** 2)


@functools.partial(jax.jit, static_argnums=0)
def train(optimizer, params, state=None):
    def step(_, carry):
        params, state = carry
        value, grads = jax.value_and_grad(loss, allow_int=True)(params)
        updates, state = optimizer.update(grads, state, params, value=value, value_fn=loss)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, 12, step, (params, state or optimizer.init(params)))


def multi_steps(build):
    outer = optax.MultiSteps(build(0.1), 3)
    return optax.GradientTransformationExtraArgs(outer.init, outer.update)


WRAPPERS = {
    "chain": lambda build: optax.chain(optax.clip(0.05), build(0.1), optax.scale(2)),
    "inject_hyperparams": lambda build: optax.inject_hyperparams(build)(
        optax.linear_schedule(0.3, 0.01, 10)
    ),
    "MultiSteps": multi_steps,
    "multi_transform": lambda build: optax.multi_transform(
        {"fast": build(0.3), "slow": build(0.01), "spare": build(1.0)},
        {"w": "fast", "b": "slow", "unused": None},
    ),
}


@pytest.mark.promotes("optax")
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_inside_optax_wrappers(wrap):
    ours, theirs = (train(wrap(build), PARAMS)[0] for build in PAIRS["nesterov"])
    assert_same(ours, theirs)
    assert loss(ours) < loss(PARAMS)


@pytest.mark.promotes("optax")
@pytest.mark.parametrize("wrap", list(WRAPPERS.values())[:3], ids=list(WRAPPERS)[:3])
def test_wrappers_pass_the_loss_on(wrap):
    optimizer = wrap(lambda rate: jaxgd.gd(jaxgd.polyak(0, scale=rate)).as_optax())
    assert loss(train(optimizer, PARAMS)[0]) < loss(PARAMS)


@pytest.mark.promotes("flax")
@pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)
def test_a_flax_model_follows_sgd_with_no_more_state(pair):
    model = linen.Sequential([linen.Dense(8), linen.tanh, linen.Dense(2)])
    params = optax.tree.cast(jax.jit(model.init)(jax.random.key(0), X), float)

    def step(state, _):
        grads = jax.grad(lambda p: jnp.mean((state.apply_fn(p, X) - Y) ** 2))(state.params)
        return state.apply_gradients(grads=grads), state.params

    starts = [TrainState.create(apply_fn=model.apply, params=params, tx=b(0.05)) for b in pair]
    (ours, our_path), (theirs, their_path) = (jax.lax.scan(step, s, length=200) for s in starts)
    assert_same(our_path, their_path)
    assert optax.tree.size(ours.opt_state) == optax.tree.size(theirs.opt_state)
    assert optax.tree.norm(optax.tree.sub(ours.params, params)) > 0.5


@pytest.mark.promotes("flax")
@pytest.mark.parametrize("name", models.STEP_PAIRS)
def test_a_large_step_compiles_to_no_more_work_than_sgd(name):
    def cost(optimizer):
        state, batch = jax.eval_shape(lambda: models.large_model(optimizer))
        assert sum(leaf.size for leaf in jax.tree.leaves(state.params)) > 1e7
        compiled = models.train_step.lower(state, *batch).compile()
        work, memory = compiled.cost_analysis(), compiled.memory_analysis()
        sizes = memory.temp_size_in_bytes, memory.argument_size_in_bytes
        return np.array([work["flops"], work["bytes accessed"], *sizes])

    method, peer = models.STEP_PAIRS[name]
    assert (cost(method.as_optax()) <= 1.001 * cost(peer)).all()


@pytest.mark.promotes("flax")
def test_flax_nnx():
    try:
        from flax import nnx  # noqa: PLC0415
    except (ImportError, AttributeError) as error:
        pytest.skip(f"flax.nnx does not import on jax {jax.__version__}: {error}")

    @nnx.jit
    def step(model, optimizer):
        value, grads = nnx.value_and_grad(lambda m: jnp.mean((m(X) - Y) ** 2))(model)
        optimizer.update(model, grads, value=value)

    def trained(tx):
        model = nnx.Linear(5, 2, param_dtype=float, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for _ in range(10):
            step(model, optimizer)
        return model.kernel[...]

    assert_same(*(trained(build(0.1)) for build in PAIRS["heavy_ball"]))
    polyak = jaxgd.gd(jaxgd.polyak()).as_optax()
    assert_same(trained(polyak), trained(optax.polyak_sgd(1e9)))


def test_equinox():
    def error(model):
        return jnp.mean((jax.vmap(model)(X) - Y) ** 2)

    @eqx.filter_jit
    def step(model, state, tx):
        value, grads = eqx.filter_value_and_grad(error)(model)
        updates, state = tx.update(grads, state, model, value=value, value_fn=error)
        return eqx.apply_updates(model, updates), state

    def trained(tx):
        model = eqx.nn.MLP(5, 2, 8, 1, key=jax.random.key(0))
        state = tx.init(eqx.filter(model, eqx.is_array))
        for _ in range(10):
            model, state = step(model, state, tx)
        return model

    ours, theirs = (trained(build(0.01)) for build in PAIRS["nesterov"])
    assert_same(*eqx.filter((ours, theirs), eqx.is_array))
    assert error(trained(jaxgd.gd(jaxgd.backtracking()).as_optax())) < error(ours)


METHODS = {
    "gd": jaxgd.gd(jnp.float32(0.125)),
    "heavy_ball": jaxgd.heavy_ball(optax.cosine_decay_schedule(0.1, 20), 0.9),
    "backtracking": jaxgd.nesterov(jaxgd.backtracking(), 0.5),
    "chebyshev": jaxgd.chebyshev(0.1, 4),
    "projected": jaxgd.projected(jaxgd.gd(0.1), jaxgd.sets.box(-3, 3)),
    "averaged": jaxgd.averaged(jaxgd.gd(0.3)),
}


@pytest.mark.promotes("optax")
@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_bfloat16_and_integer_leaves(method):
    params = optax.tree.cast(PARAMS, jnp.bfloat16) | {"n": np.int32(2**30 + 1), "on": np.True_}
    params = jax.tree.map(jnp.asarray, params)
    after, _ = train(method.as_optax(), params)  # the loop refuses a state that changes dtype
    chex.assert_trees_all_equal_dtypes(after, params)
    assert after["n"] == 2**30 + 1 and after["on"] and loss(after) < loss(params)


@pytest.mark.promotes("optax")
@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_training_resumes_from_an_orbax_checkpoint(method, tmp_path):
    import orbax.checkpoint as ocp  # noqa: PLC0415 (slow to import)

    optimizer = method.as_optax()
    params, state = train(optimizer, PARAMS)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", {"params": params, "state": state})
        checkpointer.wait_until_finished()
        blank = {"params": optax.tree.zeros_like(params), "state": optimizer.init(params)}
        restored = checkpointer.restore(tmp_path / "saved", blank)
    chex.assert_trees_all_equal(train(optimizer, **restored), train(optimizer, params, state))


def follow_sgd_when_sharded():
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("rows",), axis_types=(kind,))
        sharding = jax.NamedSharding(mesh, jax.P("rows"))
        whole = np.linspace(1, 2, 48, dtype=np.float32).reshape(8, 6)

        def quartic(p):
            return jnp.sum(p**4) / 40

        def run(tx, p):
            @jax.jit
            def step(p, state):
                value, grads = jax.value_and_grad(quartic)(p)
                updates, state = tx.update(grads, state, p, value=value, value_fn=quartic)
                return optax.apply_updates(p, updates), state

            return step(*step(p, tx.init(p)))

        cases = [(ours(0.1), theirs(0.1)) for ours, theirs in PAIRS.values()]
        cases += [(METHODS[name].as_optax(),) * 2 for name in ("backtracking", "projected")]
        for ours, theirs in cases:
            expected = run(theirs, whole)[0]
            with jax.set_mesh(mesh):
                params, state = run(ours, jax.device_put(whole, sharding))
            np.testing.assert_allclose(params, expected, rtol=1e-5)
            for leaf in jax.tree.leaves((params, state)):
                assert leaf.ndim == 0 or leaf.sharding.is_equivalent_to(sharding, 2)


@pytest.mark.slow
def test_sharded_parameters():
    code = f"from {__name__} import follow_sgd_when_sharded as check; check()"
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    root = os.path.dirname(os.path.dirname(__file__))
    subprocess.run([sys.executable, "-c", code], env=os.environ | devices, cwd=root, check=True)


def test_value_fn_gets_the_extra_arguments_that_it_names():
    optimizer, x = jaxgd.gd(jaxgd.exact_step()).as_optax(), jnp.ones(1)
    extra = {"value_fn": lambda x, weight: weight * x @ x, "weight": 4.0, "other": "ignored"}
    assert optimizer.update(8 * x, optimizer.init(x), x, **extra)[0] == -1


def test_a_method_says_what_it_lacks():
    polyak, search = (jaxgd.gd(r).as_optax() for r in (jaxgd.polyak(), jaxgd.backtracking()))
    state = TrainState.create(apply_fn=None, params=PARAMS, tx=polyak)
    with pytest.raises(ValueError, match=r"call update\(grads, state, params, value=loss\)"):
        state.apply_gradients(grads=PARAMS)
    with pytest.raises(ValueError, match="value_fn=loss_fn"):
        search.update(PARAMS, search.init(PARAMS), PARAMS, value=1.0)
    with pytest.raises(ValueError, match=r"cannot go inside optax\.masked"):
        train(optax.masked(search, {"w": True, "b": False, "unused": None}), PARAMS)


@pytest.mark.slow
@pytest.mark.promotes("optax")
@pytest.mark.parametrize("search", ["zoom", "backtracking"])
def test_the_evaluations_of_a_line_search_are_counted(search):
    calls = {"value": 0, "gradient": 0}

    def count(name, x):
        jax.debug.callback(lambda _: calls.update({name: calls[name] + 1}), x)
        return x

    seen = jax.custom_vjp(lambda x: count("value", x))
    seen.defvjp(lambda x: (count("value", x), None), lambda _, g: (count("gradient", g),))

    def rosenbrock(p):
        p = seen(p)
        return (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2

    optimizer = optax.lbfgs()
    if search == "backtracking":
        optimizer = optax.lbfgs(linesearch=optax.scale_by_backtracking_linesearch(20))

    x = jnp.array([-1.2, 1])
    solution, state = jaxgd.solve(rosenbrock, optimizer, x0=x, steps=12), optimizer.init(x)
    reported = solution.function_evaluations, solution.gradient_evaluations
    jax.effects_barrier()
    calls.update(value=0, gradient=0)

    @jax.jit
    def step(x, state):
        value, grad = jax.value_and_grad(rosenbrock)(x)
        change, state = optimizer.update(
            grad, state, x, value=value, grad=grad, value_fn=rosenbrock
        )
        return x + change, state

    for _ in range(12):
        x, state = step(x, state)
    jax.effects_barrier()
    assert calls["value"] > 24
    assert list(reported) == [calls["value"] + 1, calls["gradient"] + 1]  # with the last point's
