"""Sweeps of models in float32, beside a loop over optax under `jit` and `vmap`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen

import jaxgd
from benchmarks import functions
from benchmarks.contenders import Answer
from benchmarks.loops import Call, by_hand, fixed_length, train, with_jaxgd

HEADER = functions.HEADER
_VOCABULARY = 32


def _in_float32(*arrays: Any) -> Any:
    jax.config.update("jax_enable_x64", False)
    return jax.device_put(arrays)


def _separable(leaves: list[jax.Array], targets: list[jax.Array]) -> jax.Array:
    return sum(jnp.sum(jnp.sqrt(1 + (x - t) ** 2)) for x, t in zip(leaves, targets, strict=True))


def many_leaves(ours: bool, leaves: int, runs: int = 32, steps: int = 1000) -> Call:
    rng, rates = np.random.default_rng(0), np.geomspace(1e-4, 1e-2, runs)
    x0, targets = _in_float32(*([rng.normal(size=4 + i % 13) for i in range(leaves)] for _ in "xt"))
    if ours:
        problem = jaxgd.objective(_separable, x0, args=(targets,))
        return with_jaxgd(problem, optax.adam, {"learning_rate": rates}, steps=steps)

    def one(rate: jax.Array, x0: Any, targets: Any) -> Answer:
        return fixed_length(optax.adam(rate), partial(_separable, targets=targets), x0, steps)

    return by_hand(one, rates, data=(x0, targets))


def _two_layers(layers: dict[str, jax.Array], X: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean((jnp.tanh(X @ layers["first"]) @ layers["second"] - y) ** 2)


def _rate_per_layer(first: Any, second: Any) -> optax.GradientTransformation:
    rules = {"first": optax.sgd(first), "second": optax.sgd(second)}
    return optax.partition(rules, {name: name for name in rules})


def two_layers(ours: bool, side: int = 48, width: int = 16, steps: int = 500) -> Call:
    """The second layer's step sizes are half stable and half far past the edge."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(64, 8))
    start = {"first": rng.normal(size=(8, width)) / 3, "second": rng.normal(size=width) / width}
    start, X, y = _in_float32(start, X, np.sin(X[:, 0]) + X[:, 1] / 2)
    stable, unstable = np.geomspace(1e-3, 0.1, side // 2), np.geomspace(2, 20, side // 2)
    grid = {"first": np.geomspace(1e-3, 0.3, side), "second": np.r_[stable, unstable]}
    if ours:
        problem = jaxgd.objective(_two_layers, start, args=(X, y))
        return with_jaxgd(problem, _rate_per_layer, grid, steps=steps)

    def one(first: jax.Array, second: jax.Array, start: Any, X: Any, y: Any) -> Answer:
        loss = partial(_two_layers, X=X, y=y)
        return fixed_length(_rate_per_layer(first, second), loss, start, steps)

    axes = (axis.ravel() for axis in np.meshgrid(*grid.values(), indexing="ij"))
    return by_hand(one, *axes, data=(start, X, y))


class Transformer(linen.Module):
    width: int
    depth: int

    @linen.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        places = self.param("places", linen.initializers.normal(), (tokens.shape[1], self.width))
        x = linen.Embed(_VOCABULARY, self.width)(tokens) + places
        for _ in range(self.depth):
            attention = linen.MultiHeadDotProductAttention(num_heads=2)
            x += attention(linen.LayerNorm()(x), mask=linen.make_causal_mask(tokens))
            hidden = linen.gelu(linen.Dense(2 * self.width)(linen.LayerNorm()(x)))
            x += linen.Dense(self.width)(hidden)
        return linen.Dense(_VOCABULARY)(linen.LayerNorm()(x))


def transformer(
    ours: bool,
    width: int = 32,
    depth: int = 3,
    runs: int = 8,
    steps: int = 200,
    batch: int = 16,
    *,
    jit: bool = False,
) -> Call:
    """The peer draws its batches as docs/models.md says that jaxgd does.

    With `jit`, the model's Python code runs in the first call alone, as the peer's always does.
    """
    rng, model = np.random.default_rng(0), Transformer(width, depth)
    starts, strides = rng.integers(_VOCABULARY, size=(2, 20_000, 1))
    (text,) = _in_float32((starts + strides * np.arange(17)) % _VOCABULARY)
    params = jax.jit(model.init)(jax.random.key(0), text[:1, :-1])
    rates, held_out = np.geomspace(1e-4, 1e-3, runs), text[:batch]

    apply = jax.jit(model.apply) if jit else model.apply

    def loss(params: Any, text: jax.Array) -> jax.Array:
        logits = apply(params, text[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()

    if ours:
        problem = jaxgd.objective(loss, params, args=(text,), batch_size=batch)
        metrics = {"held_out": lambda params: loss(params, held_out)}
        grid = {"learning_rate": rates}
        return with_jaxgd(problem, optax.adamw, grid, "held_out", steps=steps, metrics=metrics)

    def one(rate: jax.Array, params: Any, text: jax.Array) -> Answer:
        def grad(params: Any, step: jax.Array) -> Any:
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), 0), step)
            return jax.grad(loss)(params, text[jax.random.randint(key, (batch,), 0, len(text))])

        value = loss(train(optax.adamw(rate), grad, params, steps), held_out)
        return Answer(jnp.isfinite(value), steps, value)

    return by_hand(one, rates, data=(params, text))


def _regression(w: jax.Array, X: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean((X @ w - y) ** 2) / 2


def small_sgd(ours: bool, rows: int, runs: int = 3072, steps: int = 500, batch: int = 8) -> Call:
    rng, sizes = np.random.default_rng(0), np.geomspace(1e-3, 0.3, runs)
    X = rng.normal(size=(rows, 10))
    X, y = _in_float32(X, X @ rng.normal(size=10) + rng.normal(size=rows))
    held_out = partial(_regression, X=X[:64], y=y[:64])
    if ours:
        problem = jaxgd.objective(_regression, np.zeros(10), args=(X, y), batch_size=batch)
        options = {"steps": steps, "metrics": {"held_out": held_out}}
        return with_jaxgd(problem, optax.sgd, {"learning_rate": sizes}, "held_out", **options)

    def one(size: jax.Array, X: jax.Array, y: jax.Array) -> Answer:
        def grad(w: jax.Array, step: jax.Array) -> jax.Array:
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), 0), step)
            chosen = jax.random.randint(key, (batch,), 0, rows)
            return jax.grad(_regression)(w, X[chosen], y[chosen])

        value = held_out(train(optax.sgd(size), grad, jnp.zeros(10), steps))
        return Answer(jnp.isfinite(value), steps, value)

    return by_hand(one, sizes, data=(X, y))


WORKLOADS: dict[str, Callable[[bool], Call]] = {
    "Adam on 60 leaves, 32 rates": partial(many_leaves, leaves=60),
    "Adam on 300 leaves, 12 rates": partial(many_leaves, leaves=300, runs=12, steps=500),
    "a step size for each of two layers, 48 × 48": two_layers,
    "the same, 20 × 20, width 40": partial(two_layers, side=20, width=40, steps=800),
    "transformer of 54 leaves, 8 rates": transformer,
    "transformer of 70 leaves, width 64, 4 rates": partial(
        transformer, width=64, depth=4, runs=4, steps=100, batch=8
    ),
    "SGD on 1,000 rows, 3,072 step sizes": partial(small_sgd, rows=1000),
    "SGD on 1,000,000 rows, 3,072 step sizes": partial(small_sgd, rows=10**6),
}


def rows(only: str = "") -> Iterator[tuple[str, ...]]:
    return functions.side_by_side(WORKLOADS, only)
