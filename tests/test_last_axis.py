"""`vmap_last` gives what `jax.vmap` does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgd.tracing.last_axis import vmap_last

RNG = np.random.default_rng(0)
X, RUNS = RNG.normal(size=(4, 4)), 4  # equal lengths, so that only values show a wrong axis


def network(layers, size, seed):
    def loss(layers):
        hidden = jax.nn.relu(X @ layers["first"] + X[:1]) @ layers["second"]
        return jnp.mean(jnp.where(X[0] > 0, hidden, 1 - hidden) ** 2) / size

    return jax.tree.map(lambda w, g: w - size * g, layers, jax.grad(loss)(layers))


def keys_and_loops(layers, size, seed):
    key = jax.random.key(seed)
    noisy = layers["second"] + jax.random.normal(jnp.where(size > 1, key, jax.random.key(9)), (4,))
    halved = jax.lax.while_loop(lambda v: abs(v).max() > size / 8, lambda v: v / 2, noisy)
    return halved, jnp.sort(layers["first"].T.ravel())[seed], jnp.asarray(X)[seed], X[0], 2.0, None


@jax.jit
def mutable_array(layers, size, seed):
    entries = jax.new_ref(layers["second"])
    entries[0] = size
    return entries[...]


@pytest.mark.parametrize("fn", [network, keys_and_loops, mutable_array])
def test_it_agrees_with_vmap(fn):
    layers = {"first": RNG.normal(size=(RUNS, 4, 4)), "second": RNG.normal(size=(4, RUNS))}
    axes = {"first": 0, "second": -1}, -1, 0
    args = layers, np.linspace(0.5, 2, RUNS), np.arange(RUNS)
    found = jax.jit(lambda *args: vmap_last(fn, axes, RUNS, *args))(*args)
    expected = jax.jit(jax.vmap(fn, axes, -1))(*args)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-12, strict=True), found, expected)


def test_the_runs_stay_last_where_vmap_would_move_them():
    def residuals(w):
        return X @ w - X[0]

    def primitives(fn):
        return {equation.primitive.name for equation in jax.make_jaxpr(fn)(np.ones((4, 7))).eqns}

    assert "transpose" in primitives(jax.vmap(residuals, -1, -1))
    assert "transpose" not in primitives(lambda w: vmap_last(residuals, (-1,), 7, w))
