"""A small Flax transformer that predicts the next letter of Python's own help texts."""

import re
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import optax
from flax import linen

_CONTEXT, _ALPHABET = 16, 27

# The character before "a" stands for a space and for all that is not a letter.
_letters = re.sub("[^a-z]+", "`", " ".join(topics.values()).lower()).encode()
_codes = np.frombuffer(_letters, np.uint8).astype(np.int32) - ord("`")
_rows = _codes[: len(_codes) - len(_codes) % (_CONTEXT + 1)].reshape(-1, _CONTEXT + 1)
HELD_OUT, TRAIN = np.split(np.random.default_rng(0).permutation(_rows), [128])


class Transformer(linen.Module):
    width: int = 32
    depth: int = 1

    @linen.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        places = self.param("places", linen.initializers.normal(), (1, _CONTEXT, self.width))
        x = linen.Embed(_ALPHABET, self.width)(tokens) + places
        for _ in range(self.depth):
            attention = linen.MultiHeadDotProductAttention(num_heads=2)
            x += attention(linen.LayerNorm()(x), mask=linen.make_causal_mask(tokens))
            hidden = linen.gelu(linen.Dense(2 * self.width)(linen.LayerNorm()(x)))
            x += linen.Dense(self.width)(hidden)
        return linen.Dense(_ALPHABET)(linen.LayerNorm()(x))


@jax.jit
def init(seed: Any) -> Any:
    return Transformer().init(jax.random.key(seed), TRAIN[:1, :-1])


def loss(params: Any, text: jax.Array) -> jax.Array:
    logits = Transformer().apply(params, text[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()
