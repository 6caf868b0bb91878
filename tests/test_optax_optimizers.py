"""optax's optimizers as methods. Expected paths come from the loops that optax's manual shows."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from optax import contrib

from jaxgd import Status, objective, sweep

pytestmark = pytest.mark.promotes("optax", ranks=True)

RNG = np.random.default_rng(0)
STEPS, RATES = 13, np.array([0.02, 0.05])
X, Y = RNG.normal(size=(STEPS, 5, 3)), RNG.normal(size=(STEPS, 5, 2))
START = {"w": RNG.normal(size=(3, 2)), "b": RNG.normal(size=2)}
SIGNS = {"learning_rate", "max_learning_rate", "fast_optimizer", "base_optimizer", "optimizer"}


def loss(params, X, y):
    return jnp.mean((X @ params["w"] + params["b"] - y) ** 2)


def batch(step, key=None):
    return jnp.asarray(X)[step % STEPS], jnp.asarray(Y)[step % STEPS]


OPTIMIZERS = {
    name: build
    for module in (optax, contrib)
    for name, build in vars(module).items()
    if inspect.isfunction(build) or isinstance(build, partial)
    if not name.startswith(("_", "scale_by"))
    if SIGNS & set(inspect.signature(build).parameters)
}
RECIPES = {
    "dpsgd": lambda rate: contrib.dpsgd(rate, 1.0, 0.1, key=0),
    "galore": lambda rate: contrib.galore(rate, rank=1, update_proj_gap=4),
    "lookahead": lambda rate: optax.lookahead(optax.sgd(rate), 3, 0.5),
    "mechanize": lambda rate: contrib.mechanize(optax.sgd(rate), s_init=0.1),
    "noisy_sgd": lambda rate: optax.noisy_sgd(rate, key=0),
    "sam": lambda rate: contrib.sam(optax.sgd(rate), optax.sgd(0.01)),
    "sam, opaque": lambda rate: contrib.sam(optax.sgd(rate), optax.sgd(0.01), opaque_mode=True),
    "schedule_free": lambda rate: contrib.schedule_free(optax.sgd(rate), rate),
    "selective_transform": lambda rate: optax.selective_transform(
        optax.sgd(rate), freeze_mask={"w": False, "b": True}
    ),
    "MultiSteps": lambda rate: optax.MultiSteps(optax.sgd(rate), 3),
    "reduce_on_plateau": lambda rate: optax.chain(
        optax.sgd(rate), contrib.reduce_on_plateau(patience=1)
    ),
}
REFUSALS = {"dpsgd": "needs the gradient of each example"}


def extra_arguments(name, value, grad, fn):
    if name == "lbfgs":
        return {"value": value, "grad": grad, "value_fn": fn}
    if name in ("polyak_sgd", "momo", "momo_adam", "reduce_on_plateau"):
        return {"value": value}
    if name == "sam, opaque":
        return {"grad_fn": jax.grad(lambda params, _: fn(params))}
    return {"obj_fn": fn} if name == "sophia" else {}


def plain_loop(name, optimizer):
    """The weights that the optimizer's manual says to evaluate."""
    is_paired = name == "lookahead"

    def step(carry, data):
        params, state = carry
        fn = partial(loss, X=data[0], y=data[1])
        value, grad = jax.value_and_grad(fn)(params.fast if is_paired else params)
        extra = extra_arguments(name, value, grad, fn)
        updates, state = optimizer.update(grad, state, params, **extra)
        return (optax.apply_updates(params, updates), state), None

    params = jax.tree.map(jnp.asarray, START)
    params = optax.LookaheadParams.init_synced(params) if is_paired else params
    carry = params, optimizer.init(params)
    # Some states change their dtypes in the first step, which a scan does not allow.
    after = jax.eval_shape(step, carry, batch(0))[0]
    carry = jax.tree.map(lambda leaf, like: jnp.asarray(leaf).astype(like.dtype), carry, after)
    params, state = jax.lax.scan(step, carry, (X, Y))[0]
    if name.startswith("schedule_free"):
        return contrib.schedule_free_eval_params(state, params)
    return params.slow if is_paired else params


@pytest.fixture
def unoptimized_code():
    """It compiles in half the time."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def test_the_list_of_optimizers_is_found():
    assert {"adam", "nadam", "polyak_sgd", "lookahead", "muon", "sam", "dog"} <= set(OPTIMIZERS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`optimistic_adam` is deprecated")
@pytest.mark.parametrize("name", OPTIMIZERS | RECIPES)
def test_every_optimizer_follows_its_plain_loop_or_is_refused(name, unoptimized_code):
    build = (OPTIMIZERS | RECIPES)[name]
    problem = objective(loss, START, batches=batch, evaluation_rows=5 * STEPS)
    arguments = problem, lambda size: build(size), {"size": RATES}
    if name in REFUSALS:
        with pytest.raises(ValueError, match=REFUSALS[name]):
            sweep(*arguments, steps=STEPS)
        return
    runs = sweep(*arguments, steps=STEPS, keep_params=True)
    expected = jax.jit(jax.vmap(lambda rate: plain_loop(name, build(rate))))(RATES)
    assert (runs.status == Status.COMPLETED).all()
    assert (expected["w"] != START["w"]).any()
    for part, start in START.items():
        assert_allclose(runs[f"x.{part}"] - start, expected[part] - start, rtol=1e-5)
    errors = X @ np.asarray(expected["w"][1]) + np.asarray(expected["b"][1]) - Y
    assert_allclose(runs.value[1], np.mean(errors**2), rtol=1e-6)
