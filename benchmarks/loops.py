"""The loops that a user would write around optax, and the same sweep asked of jaxgd."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.contenders import Answer, peer_jit
from jaxgd import Status, sweep  # by name, or the first call would pay for importing them

Call = Callable[[], Answer]


def with_jaxgd(problem: Any, method: Any, grid: Any, score: str = "value", **options: Any) -> Call:
    """The whole public call. `score` is the variable that the peer must agree on."""

    def call() -> Answer:
        runs = sweep(problem, method, grid, progress=False, **options)
        status, steps, value = (runs[name].values.ravel() for name in ("status", "steps", score))
        return Answer(status <= Status.COMPLETED, steps, value)

    return call


def by_hand(one: Callable[..., Answer], *axes: Any, data: tuple[Any, ...] = ()) -> Call:
    """`jit(vmap(one))` over the axes, with them and the data already on the device."""
    compiled = peer_jit(jax.vmap(one, (0,) * len(axes) + (None,) * len(data)))
    arguments = jax.device_put((*axes, *data))
    return lambda: jax.device_get(compiled(*arguments))


def sgd_update(step_size: Any) -> Callable[[Any, Any], Any]:
    sgd = optax.sgd(step_size)
    return lambda x, grad: optax.apply_updates(x, sgd.update(grad, sgd.init(x))[0])


def until(loss: Any, x0: Any, update: Any, measured: Any, target: Any, budget: int) -> Answer:
    """`update(x, grad)` until `measured(x, value, grad)` reaches the target, or blows up."""

    def step(carry: Any) -> Any:
        count, x, *_ = carry
        value, grad = jax.value_and_grad(loss)(x)
        return count + 1, update(x, grad), measured(x, value, grad), value

    start = measured(x0, *jax.value_and_grad(loss)(x0))

    def running(carry: Any) -> jax.Array:
        return (carry[0] <= budget) & (carry[2] > target(start)) & (carry[2] < 1e6 * start)

    count, _, last, value = jax.lax.while_loop(running, step, (0, x0, start, loss(x0)))
    return Answer(last <= target(start), count - 1, value)


def train(optimizer: Any, grad: Callable[[Any, Any], Any], x0: Any, steps: int) -> Any:
    """The point after a fixed number of steps along `grad(x, step)`, with no check of any kind."""

    def step(count: jax.Array, carry: Any) -> Any:
        x, state = carry
        update, state = optimizer.update(grad(x, count), state, x)
        return optax.apply_updates(x, update), state

    return jax.lax.fori_loop(0, steps, step, (x0, optimizer.init(x0)))[0]


def fixed_length(optimizer: Any, loss: Any, x0: Any, steps: int) -> Answer:
    value = loss(train(optimizer, lambda x, _: jax.grad(loss)(x), x0, steps))
    return Answer(jnp.isfinite(value), steps, value)
