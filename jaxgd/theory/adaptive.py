"""The preconditioner that Adam or RMSprop has built up, and the curvature that it can bear.

A state holds the second moment, but not its decay, ε or the learning rate. So all is read from the
optimizer's own step. At a gradient of zero the second moment has no derivative, and the derivative
of the step is that of a linear method with a fixed diagonal preconditioner.
"""

from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from optax import contrib

from jaxgd import trees
from jaxgd.preconditioners import Preconditioner
from jaxgd.trees import Params

Update: TypeAlias = Callable[[Params, Params, Any], tuple[Params, Any]]
"""An optimizer's step: from x, a gradient and a state to the change in x and the next state."""

# The states are known by name, since optax does not export them all.
_SECOND_MOMENTS = {
    "ScaleByAdamState": "nu",
    "ScaleByRmsState": "nu",
    "ScaleByRmsWithCountState": "nu",
    "ScaleByRssState": "sum_of_squares",
}
# Under these, stability depends on more than one step's answer to its gradient.
_UNREADABLE = (
    optax.MultiStepsState,
    optax.LookaheadState,
    contrib.ScheduleFreeState,
    contrib.SAMState,
)
_LARGE = 2.0**40  # a second moment beside which ε is nothing
_LATE = 2**30  # a step by which the corrections for bias have died away


class Frozen(Preconditioner):
    """An optimizer's preconditioner, held as its last step had it. NaN if it has none.

    Attributes:
        weights: for Adam, 1/((1 − β₁ᵗ)(√v̂ + ε)); for a method that rescales nothing, 1.
        threshold: the preconditioned curvature from which that step is unstable.
    """

    weights: Params
    threshold: Array

    is_diagonal: ClassVar[bool] = True

    def apply(self, fitted: Params, grad: Params) -> Params:
        return optax.tree.mul(self.weights, grad)


def freeze(update: Update, x: Params, state: Any) -> Frozen:
    """The preconditioner and the threshold of the step that led to this state."""
    moments = _second_moments(state)
    decays = update(x, optax.tree.zeros_like(x), _map_moments(jnp.ones_like, state))[1]

    def probe(setting: Array) -> Array:
        share_of_x, level = setting
        before = _before_last_step(_at_level(state, level), decays)
        return _inverse_edges(update, trees.scale(share_of_x, x), before)

    settings = np.array([[1, 0], [0, 0], [1, _LARGE], [1, 4 * _LARGE]], trees.real_dtype(x))
    own, at_origin, large, larger = lax.map(probe, settings)
    # Adam divides by the root of its second moment, Adamax by the moment, and SGD by nothing.
    power = jnp.round(jnp.log2(large.max() / larger.max())) / 2
    threshold = 1 / (large.max() * _LARGE**power)
    # A step that depends on x itself, as under a trust ratio, is not a preconditioned one.
    valid = jnp.all((own >= 0) & jnp.isclose(own, at_origin, 1e-3, 0)) & jnp.isfinite(threshold)
    if moments:
        valid &= trees.max_abs(moments) > 0  # before the first step there is no estimate
    threshold = jnp.where(valid, threshold, jnp.nan)
    return Frozen(jax.tree.map(jnp.real, trees.ravel_real(x)[1](own * threshold)), threshold)


def _holds_moment(node: Any) -> bool:
    return isinstance(node, tuple) and any(hasattr(node, name) for name in _SECOND_MOMENTS.values())


def _field(node: Any) -> str:
    """The name of a state's second moment."""
    if (kind := type(node).__name__) not in _SECOND_MOMENTS:
        raise ValueError(
            f"no preconditioner can be read from a {kind}: the state must be like that of "
            "Adam, RMSprop without centring, Adagrad or SGD"
        )
    return _SECOND_MOMENTS[kind]


def _second_moments(state: Any) -> list[Params]:
    def is_leaf(node: Any) -> bool:
        return _holds_moment(node) or isinstance(node, _UNREADABLE)

    return [
        getattr(node, _field(node)) for node in jax.tree.leaves(state, is_leaf) if is_leaf(node)
    ]


def _map_moments(fn: Callable[..., Array], state: Any, *others: Any) -> Any:
    """The state with `fn` of each leaf of its second moments, and of the same leaf of `others`."""

    def change(node: Any, *rest: Any) -> Any:
        if not _holds_moment(node):
            return node
        name = _field(node)
        return node._replace(**{name: jax.tree.map(fn, *(getattr(n, name) for n in (node, *rest)))})

    return jax.tree.map(change, state, *others, is_leaf=_holds_moment)


def _before_last_step(state: Any, decays: Any) -> Any:
    """The state from which a gradient of zero leads to these second moments and these counts.

    `decays` is the state to which that gradient leads from second moments of 1.
    """

    def earlier(path: Any, leaf: Any) -> Any:
        is_count = bool(path) and getattr(path[-1], "name", None) == "count"
        return jnp.maximum(leaf - 1, 0) if is_count else leaf

    def undecayed(moment: Array, decay: Array) -> Array:
        return jnp.maximum(moment / decay, jnp.finfo(moment.dtype).tiny ** 0.9)  # √0 has no slope

    return jax.tree.map_with_path(earlier, _map_moments(undecayed, state, decays))


def _at_level(state: Any, level: Array) -> Any:
    """The state long after its second moments have settled at `level`; as it is if that is 0."""

    def late(node: Any) -> Any:
        if _holds_moment(node) and "count" in node._fields:
            return node._replace(count=jnp.where(level > 0, _LATE, node.count))
        return node

    state = _map_moments(lambda v: jnp.where(level > 0, level.astype(v.dtype), v), state)
    return jax.tree.map(late, state, is_leaf=_holds_moment)


def _inverse_edges(update: Update, x: Params, state: Any) -> Array:
    """For each entry, 1 over the curvature at which −1 becomes a root of its recurrence.

    That is half the answer to a gradient that alternates, which follows from the answer to a single
    one if momentum makes that decay geometrically.
    """
    floats, rest = eqx.partition(jax.tree.map(jnp.asarray, state), eqx.is_inexact_array)
    ones, unravel = trees.ravel_real(x)
    ones, zeros = jnp.ones_like(ones), optax.tree.zeros_like(x)

    def step(grad: Params, floats: Any) -> tuple[Array, Any]:
        change, after = update(x, grad, eqx.combine(floats, rest))
        return -trees.flat(change), trees.cast_like(eqx.filter(after, eqx.is_inexact_array), floats)

    def answer(tangents: Any, impulse: Array) -> tuple[Any, Array]:
        change, tangents = jax.jvp(step, (zeros, floats), (unravel(impulse * ones), tangents))[1]
        return tangents, change

    impulses = jnp.array([1, 0, 0, 0], ones.dtype)
    first, second, third, fourth = lax.scan(answer, optax.tree.zeros_like(floats), impulses)[1]
    momentum = third / jnp.where(second == 0, 1, second)
    # A momentum may be stored with less precision than x.
    stored = max((float(jnp.finfo(a.dtype).eps) for a in jax.tree.leaves(floats)), default=0)
    rounding = 64 * trees.epsilon(x) + 4 * stored
    is_geometric = abs(fourth - momentum * third) <= rounding * abs(first)
    return jnp.where(is_geometric, (first - second / (1 + momentum)) / 2, jnp.nan)
