"""Pruned sweeps of 81 settings in float32, beside a hand-written `vmap` of the whole grid."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from sklearn.datasets import load_digits, make_friedman1

import jaxgd
from benchmarks.contenders import Answer
from benchmarks.loops import Call, by_hand, train, with_jaxgd
from benchmarks.networks import Transformer
from benchmarks.timing import measure

HEADER = (
    "Task",
    "jaxgd, pruned",
    "`vmap`",
    "Lead",
    "First call, jaxgd / `vmap`",
    "Best held-out loss, jaxgd / `vmap`",
    "jaxgd's winner under `vmap`",
)
_HELD_OUT, _FIRST_STEPS = 256, 5


class Task(NamedTuple):
    """`loss` takes the parameters and then rows of each array in `data`."""

    loss: Callable[..., jax.Array]
    params: Any
    data: tuple[Any, ...]
    optimizer: Callable[..., optax.GradientTransformation]
    grid: dict[str, np.ndarray]
    batch: int
    steps: int


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _network(seed: int, example: Any, *widths: int) -> tuple[Callable[..., Any], Any]:
    layers = [layer for width in widths for layer in (linen.Dense(width), linen.relu)]
    model = linen.Sequential(layers[:-1])
    return model.apply, model.init(jax.random.key(seed), example)


def transformer(seed: int, steps: int = 240) -> Task:
    """It predicts the next letter of Python's own help texts."""
    letters = re.sub("[^a-z]+", "`", " ".join(topics.values()).lower()).encode()
    text = np.frombuffer(letters, np.uint8)[: len(letters) // 17 * 17].reshape(-1, 17) - ord("`")
    text, model = np.random.default_rng(seed).permutation(text.astype(np.int32)), Transformer(32, 2)

    def loss(params: Any, text: jax.Array) -> jax.Array:
        return _cross_entropy(model.apply(params, text[:, :-1]), text[:, 1:])

    def optimizer(peak: Any, decay: Any) -> optax.GradientTransformation:
        shape = optax.warmup_cosine_decay_schedule(0, 1, steps // 20, steps)
        return optax.adamw(lambda step: peak * shape(step), weight_decay=decay)

    params = jax.jit(model.init)(jax.random.key(seed), text[:1, :-1])
    grid = {"peak": np.geomspace(3e-4, 0.3, 9), "decay": np.geomspace(1e-3, 3, 9)}
    return Task(loss, params, (text,), optimizer, grid, 16, steps)


def digits(seed: int) -> Task:
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(labels))
    apply, params = _network(seed, images, 128, 128, 10)

    def loss(params: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
        return _cross_entropy(apply(params, images), labels)

    grid = {"learning_rate": np.geomspace(1e-3, 1, 9), "momentum": 1 - np.geomspace(1, 0.02, 9)}
    return Task(loss, params, (images[order] / 16, labels[order]), optax.sgd, grid, 32, 400)


def regression(seed: int) -> Task:
    """Friedman's first function, with noise."""
    X, y = make_friedman1(50_000, noise=1.0, random_state=seed)
    apply, params = _network(seed, X[:1], 64, 64, 1)

    def loss(params: Any, X: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.mean((apply(params, X)[:, 0] - y) ** 2)

    def optimizer(peak: Any, b1: Any) -> optax.GradientTransformation:
        return optax.adam(optax.linear_schedule(peak, 0, 800), b1)

    grid = {"peak": np.geomspace(1e-4, 1, 9), "b1": 1 - np.geomspace(1, 0.01, 9)}
    return Task(loss, params, (2 * X - 1, y - y.mean()), optimizer, grid, 64, 800)


TASKS = {
    "a transformer on text, 240 steps: AdamW's peak rate × weight decay": transformer,
    "the same, 1,000 steps": partial(transformer, steps=1000),
    "an MLP on digits, 400 steps: SGD's rate × momentum": digits,
    "an MLP on a regression, 800 steps: Adam's peak rate × β₁": regression,
}


def contender(make: Callable[[int], Task], seed: int, ours: bool, whole: bool = True) -> Call:
    """The peer draws its batches as docs/models.md says that jaxgd does.

    Args:
        whole: if false, all runs take only their first few steps, and none is pruned.
    """
    jax.config.update("jax_enable_x64", False)
    task = make(seed) if whole else make(seed)._replace(steps=_FIRST_STEPS)
    held_out = jax.device_put([array[:_HELD_OUT] for array in task.data])
    data = jax.device_put([array[_HELD_OUT:] for array in task.data])
    if ours:
        problem = jaxgd.objective(task.loss, task.params, args=data, batch_size=task.batch)
        metrics = {"held_out": lambda params: task.loss(params, *held_out)}
        prune = jaxgd.halving("held_out") if whole else None
        options = {"metrics": metrics, "prune": prune, "steps": task.steps}
        return with_jaxgd(problem, task.optimizer, task.grid, "held_out", **options)

    def one(first: jax.Array, second: jax.Array, params: Any, data: Any) -> Answer:
        def grad(params: Any, step: jax.Array) -> Any:
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), 0), step)
            rows = jax.random.randint(key, (task.batch,), 0, len(data[0]))
            return jax.grad(task.loss)(params, *(array[rows] for array in data))

        value = task.loss(train(task.optimizer(first, second), grad, params, task.steps), *held_out)
        return Answer(jnp.isfinite(value), task.steps, value)

    axes = (axis.ravel() for axis in np.meshgrid(*task.grid.values(), indexing="ij"))
    return by_hand(one, *axes, data=(task.params, data))


def rows(only: str = "", seed: int = 7) -> Iterator[tuple[str, ...]]:
    """Training magnifies rounding, so the two sides are held to each other after a few steps."""
    for title, make in TASKS.items():
        if only not in title:
            continue
        early = (contender(make, seed, side, whole=False)().value for side in (True, False))
        np.testing.assert_allclose(*early, rtol=0.01)
        ours, peer = (measure(partial(contender, make, seed, side)) for side in (True, False))
        winner = np.where(ours.answer.converged, ours.answer.value, np.inf).argmin()
        loss, least = peer.answer.value[winner], np.nanmin(peer.answer.value)
        yield (
            title,
            *(f"{timing.warm:.2f} s" for timing in (ours, peer)),
            f"{peer.warm / ours.warm:.1f}×",
            f"{ours.first:.1f} / {peer.first:.1f} s",
            f"{ours.answer.value[winner]:.4g} / {least:.4g}",
            f"{loss / least - 1:+.1%}, rank {1 + np.sum(peer.answer.value < loss)}",
        )
