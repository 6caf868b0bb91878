"""What a method's state shows of the optax transformations in it, wherever they are nested."""

from typing import Any, NamedTuple

import jax
import optax
from jax.flatten_util import ravel_pytree
from optax import contrib

from jaxgd.trees import Params


class WithSlowWeights(NamedTuple):
    """The state of an optimizer with `optax.lookahead` in it. x is the fast weights."""

    state: Any
    slow: Params


def find(state: Any, *kinds: type) -> list[Any]:
    """The outermost parts of a state that are of these kinds."""
    parts = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kinds))
    return [part for part in parts if isinstance(part, kinds)]


def as_in_optax(state: Any) -> Any:
    """The state that the user's own loop would hold."""
    return state.state if isinstance(state, WithSlowWeights) else state


def skips_bad_gradients(state: Any) -> bool:
    """Whether the optimizer survives a gradient that is not finite."""
    accumulators = find(state, optax.MultiStepsState)
    guards = find(state, optax.ApplyIfFiniteState, optax.ZeroNansState)
    return bool(guards) or any(jax.tree.leaves(part.skip_state) for part in accumulators)


def may_wait(state: Any) -> bool:
    """Whether the optimizer leaves x as it is for some steps on purpose."""
    conditions = optax.ConditionallyMaskState, optax.ConditionallyTransformState
    return bool(find(state, optax.MultiStepsState, optax.ApplyEvery, *conditions))


def has_schedule(state: Any) -> bool:
    injected = find(state, optax.InjectStatefulHyperparamsState)
    scheduled = find(state, optax.ScaleByScheduleState)
    return bool(scheduled) or any(part.hyperparams_states for part in injected)


def result_at(x: Params, state: Any) -> Params:
    """The weights to evaluate, if they are not those at which gradients are taken; else None."""
    found = find(state, WithSlowWeights, contrib.ScheduleFreeState)
    for part in found:
        x = part.slow if isinstance(part, WithSlowWeights) else _averaged(x, part)
    return x if found else None


def _averaged(x: Params, state: contrib.ScheduleFreeState) -> Params:
    """Inside `optax.partition` the state covers only some leaves, and inside `optax.flatten`
    it has them as one vector."""
    if isinstance(state.z, jax.Array):
        vector, unravel = ravel_pytree(x)
        state = state._replace(z=unravel(state.z.ravel().astype(vector.dtype)))

    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    def leaf(z: Any, y: Any) -> Any:
        if is_masked(z):
            return y
        return contrib.schedule_free_eval_params(state._replace(z=z), y).astype(y.dtype)

    return jax.tree.map(leaf, state.z, x, is_leaf=is_masked)
