"""One jaxgd method trains a Flax model and an Equinox model, each in its library's usual loop."""

from typing import Any

import equinox as eqx
import jax
from _digits import TRAIN, VALIDATION, cross_entropy, flax_network
from _figures import plt, save
from flax.training.train_state import TrainState

import jaxgd

optimizer = jaxgd.nesterov(0.2, 0.9).as_optax()
images, labels = TRAIN
losses: dict[str, list[Any]] = {"Flax": [], "Equinox": []}


@jax.jit
def flax_step(state: TrainState) -> tuple[TrainState, Any]:
    evaluate = jax.value_and_grad(lambda p: cross_entropy(state.apply_fn(p, images), labels))
    loss, grads = evaluate(state.params)
    return state.apply_gradients(grads=grads), loss


@eqx.filter_jit
def equinox_step(model: eqx.nn.MLP, state: Any) -> tuple[eqx.nn.MLP, Any, Any]:
    evaluate = eqx.filter_value_and_grad(lambda m: cross_entropy(jax.vmap(m)(images), labels))
    loss, grads = evaluate(model)
    updates, state = optimizer.update(grads, state)
    return eqx.apply_updates(model, updates), state, loss


apply, params = flax_network(32)
flax_state = TrainState.create(apply_fn=apply, params=params, tx=optimizer)
model = eqx.nn.MLP(64, 10, 32, depth=1, key=jax.random.key(0))
equinox_state = optimizer.init(eqx.filter(model, eqx.is_array))
for _ in range(200):
    flax_state, loss = flax_step(flax_state)
    losses["Flax"].append(loss)
    model, equinox_state, loss = equinox_step(model, equinox_state)
    losses["Equinox"].append(loss)

logits = {
    "Flax": apply(flax_state.params, VALIDATION[0]),
    "Equinox": jax.vmap(model)(VALIDATION[0]),
}
accuracy = {name: (found.argmax(axis=1) == VALIDATION[1]).mean() for name, found in logits.items()}
for name, curve in losses.items():
    plt.semilogy(curve, label=f"{name}: {accuracy[name]:.1%} right on held-out digits")
plt.gca().set(xlabel="step", ylabel="training loss", title="jaxgd.nesterov(0.2, 0.9).as_optax()")
plt.legend()
save("digits_models")
