"""What `objective` makes of a user's start and data."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import objective, solve


def total(x, *data):
    return sum(jnp.sum(leaf) for leaf in jax.tree.leaves((x, data)))


def test_a_list_of_numbers_is_an_array_wherever_it_is():
    start = objective(total, {"w": [0, 0.5], "m": [[1.0], [2]], "sizes": [3, 4]}).start
    assert (start["w"].tolist(), start["m"].tolist()) == ([0, 0.5], [[1], [2]])
    assert start["sizes"] == [None, None]
    assert objective(total, [{"a": 1}, [2, 3]]).start[1].tolist() == [2.0, 3.0]
    # A sweep over starts traces them.
    assert_array_equal(jax.vmap(lambda a: objective(total, [a, 2]).start)(np.ones(1)), [[1, 2]])


def test_the_settings_of_an_equinox_model_are_not_trained():
    model = eqx.nn.Dropout(0.25), jnp.ones(())
    decay = optax.chain(optax.add_decayed_weights(1.0), optax.sgd(0.25))
    dropout, weight = solve(lambda m: m[1] * (1 - m[0].p), decay, x0=model, steps=1).x
    assert (dropout.p, weight) == (0.25, 1 - 0.25 * 1.75)


def test_tables_are_data():
    frame = pd.DataFrame({"a": [1.0, 2], "b": [3.0, 4]})
    assert objective(total, 0.0, (frame, frame.b), batch_size=2)(1.0) == 18


def test_sharpness_sees_the_state_of_the_run():
    problem = objective(lambda w, state: (state * w**2 / 2, state), 1.0, state=1.0)
    assert_allclose(jaxgd.sharpness(problem)(1.0, jnp.array(4.0)), 4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"history": "x", "max_steps": 10**9}, MemoryError, "records need 8.0 PB"),
        ({"metrics": {"state": total}}, ValueError, "'state' is taken"),
    ],
)
def test_results_that_would_be_lost_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        solve(total, jaxgd.gd(1), x0=jnp.zeros(10**6), **options)
