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

import jaxgd
from jaxgd import Status, objective, solve, sweep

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


def plain_loop(name, optimizer, batches=(X, Y)):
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
    params, state = jax.lax.scan(step, carry, batches)[0]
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


@pytest.mark.parametrize(
    "guarded",
    [
        optax.apply_if_finite(optax.sgd(0.1), 5),
        optax.chain(optax.zero_nans(), optax.sgd(0.1)),
        optax.MultiSteps(optax.sgd(0.1), 1, should_skip_update_fn=optax.skip_not_finite),
    ],
    ids=["apply_if_finite", "zero_nans", "skip_not_finite"],
)
def test_a_guarded_optimizer_trains_past_a_batch_whose_loss_is_nan(guarded, unoptimized_code):
    def masked(w, y, mask):
        return jnp.sum(mask * (w - y) ** 2) / jnp.sum(mask)

    y = np.arange(8.0).reshape(4, 2)
    batches = [(rows, np.full(2, float(place > 0))) for place, rows in enumerate(y)]
    run, w = solve(objective(masked, 0.0, batches=batches), guarded, steps=11), 0
    for step in range(11):
        w -= 0.2 * (w - y[step % 4].mean()) * (step % 4 > 0)
    assert (run.status, run.steps) == (Status.COMPLETED, 11)
    assert_allclose([run.x, run.value], [w, np.mean((w - y[1:]) ** 2)])


def test_most_of_the_sample_may_be_such_batches(unoptimized_code):
    batches = [(np.full(32, 1.0 if place == 7 else np.nan),) for place in range(8)]
    problem = objective(lambda w, y: jnp.mean((w - y) ** 2), 0.0, batches=batches)
    run = solve(problem, optax.apply_if_finite(optax.sgd(0.25), 10), steps=16)
    assert (run.status, run.x) == (Status.COMPLETED, 0.75)


def test_a_nan_that_the_guard_lets_through_ends_the_run(unoptimized_code):
    problem = objective(lambda w, y: jnp.mean(w / y * y), 0.0, (np.zeros(4),), batch_size=2)
    run = solve(problem, optax.apply_if_finite(optax.sgd(0.1), 2), steps=50)
    assert run.status == Status.NON_FINITE
    assert run.steps <= 3


LATE = optax.linear_schedule(0, 0.5, 1, transition_begin=99)
BOWL = objective(lambda x: jnp.sum((x - np.array([1.0, 2])) ** 2) / 2, np.zeros(2))


@pytest.mark.parametrize(
    ("optimizer", "steps"),
    [
        (optax.MultiSteps(optax.sgd(0.5), 64), 640),
        (optax.chain(optax.sgd(0.5 / 64), optax.apply_every(64)), 640),
        (optax.sgd(LATE), 110),
        (optax.inject_hyperparams(optax.sgd)(LATE), 110),
        (jaxgd.gd(LATE), 110),
    ],
    ids=["MultiSteps", "apply_every", "schedule", "injected schedule", "gd"],
)
def test_an_optimizer_that_waits_has_not_stalled(optimizer, steps, unoptimized_code):
    run = solve(BOWL, optimizer, tol=1e-3)
    assert (run.status, run.steps) == (Status.CONVERGED, steps)


@pytest.mark.parametrize("name", ["schedule_free_sgd", "lookahead"])
def test_all_that_is_reported_is_of_the_weights_to_evaluate(name, unoptimized_code):
    optimizer = (OPTIMIZERS | RECIPES)[name](0.05)
    problem, metrics = objective(loss, START, (X[0], Y[0])), {"b": lambda params: params["b"]}
    history = jaxgd.History("value", "b", every=STEPS)
    run = solve(problem, optimizer, steps=STEPS, metrics=metrics, history=history)
    expected = plain_loop(name, optimizer, (X[[0] * STEPS], Y[[0] * STEPS]))
    for b in (run.x["b"], run.metrics["b"], run.history["b"][-1]):
        assert_allclose(b, expected["b"], rtol=1e-5)
    assert_allclose([run.value, run.history["value"][-1]], loss(expected, X[0], Y[0]), rtol=1e-5)


def test_a_schedule_free_optimizer_is_found_inside_wrappers(unoptimized_code):
    inner = contrib.schedule_free_sgd(0.05)
    wrapped = optax.apply_if_finite(optax.flatten(inner), 1)
    run = solve(objective(loss, START, batches=batch), wrapped, steps=STEPS)
    assert_allclose(run.x["w"], plain_loop("schedule_free_sgd", inner)["w"], rtol=1e-5)


def test_a_search_after_a_preconditioner_gets_the_plain_gradient(unoptimized_code):
    """From 1 on x²/2, the direction −100 first meets Armijo's test at a step of 2⁻⁷. With a slope
    a hundred times too steep no step would."""
    search = optax.scale_by_backtracking_linesearch(20, slope_rtol=0.5, decrease_factor=0.5)
    method = jaxgd.preconditioned(optax.chain(optax.sgd(1.0), search), np.array([100.0]))
    x, half_square = jnp.ones(1), lambda x: jnp.sum(x**2) / 2
    assert_allclose(solve(half_square, method, x0=x, steps=1).x, 1 - 100 / 128)

    own = jaxgd.gd(jaxgd.backtracking()).as_optax()
    chain, given = optax.chain(optax.scale(100.0), own), {"value": 0.5, "value_fn": half_square}
    update = chain.update(x, chain.init(x), x, grad=x, **given)[0]
    method = jaxgd.preconditioned(jaxgd.gd(jaxgd.backtracking()), np.array([100.0]))
    assert_allclose(x + update, solve(half_square, method, x0=x, steps=1).x)
    assert abs(x + update) < 0.9
