"""Makes the solver state from which the run of an earlier `Solution` goes on."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgd import checks, tracing, trees
from jaxgd.solver import rate
from jaxgd.solver.batch import Batch, Layout
from jaxgd.solver.loop import SolverState
from jaxgd.solver.run import Iterate, Run
from jaxgd.solver.solution import Solution
from jaxgd.solver.termination import STALL_STEPS, UNJUDGED, Reading
from jaxgd.status import Status

_ROUNDING = 64  # epsilons, by which two compilations of one function may differ
_AFRESH = "To start a new run from where that one ended, pass x0=solution.x instead"


def check(earlier: Any, budget: Any) -> None:
    """Raise unless this is the end of one run, within the budget."""
    if not isinstance(earlier, Solution):
        raise TypeError(
            f"resume must be a Solution, not a {type(earlier).__name__}. Restore a saved one into "
            "a Solution of the same call, which jax.eval_shape gives"
        )
    if jnp.ndim(earlier.steps):
        raise ValueError("resume holds many runs: pass one, or resume them all under jax.vmap")
    if not checks.is_traced(earlier.steps, budget) and int(earlier.steps) > int(budget):
        raise ValueError(
            f"resume has taken {int(earlier.steps):,} steps already. steps and max_steps count "
            f"from the first start, so they must be at least that, not {int(budget):,}"
        )


def continued(run: Run, fresh: SolverState, earlier: Solution) -> SolverState:
    """`fresh` is the state in which this run would start. Its options may be new, and so may the
    values of its hyperparameters."""
    if earlier.progress is None:
        raise ValueError(
            "resume comes from a regression's default solve, which no method can go on with. "
            f"{_AFRESH}"
        )
    saved = earlier.progress.iterate
    for name, part in (("x", "x"), ("method's state", "state"), ("model's state", "model")):
        was, wanted = (_outline(getattr(at, part)) for at in (saved, fresh.iterate))
        if was != wanted:
            raise ValueError(
                f"resume does not fit this run: its {name} is {was}, where {wanted} is needed. "
                f"{_AFRESH}"
            )
    state, is_alien = _continued(run, fresh, earlier.progress, earlier.history)
    if not checks.is_traced(is_alien) and is_alien:
        raise ValueError(f"resume is of another problem: the value at its x differs. {_AFRESH}")
    return state


def _outline(tree: Any) -> str:
    """Its structure, dtypes and shapes."""
    leaves, structure = jax.tree.flatten(tree)
    kinds = [f"{kind.dtype}{list(kind.shape)}" for kind in map(jax.typeof, leaves)]
    return f"{structure} of {', '.join(kinds) or 'nothing'}"


@tracing.jit
def _continued(
    run: Run, fresh: SolverState, saved: SolverState, history: dict[str, Any]
) -> tuple[SolverState, Array]:
    """Also tells whether the problem has changed beyond doubt."""
    verdict, is_alien = saved.verdict, jnp.asarray(False)
    at = Iterate(*map(_where_needed, fresh.iterate, saved.iterate))
    at = _feasible(run, at)
    if not run.is_training:
        at, is_alien = _evaluated(run, at, saved.iterate, verdict.first, verdict.latest)
    if verdict.cause is None or fresh.verdict.cause is None:  # the band was for another goal
        verdict = verdict._replace(low=fresh.verdict.low, cause=fresh.verdict.cause)
    if fresh.verdict.anchor is None or verdict.anchor is None:
        anchor, anchor_step = fresh.verdict.anchor, fresh.verdict.anchor_step
        verdict = verdict._replace(anchor=anchor, anchor_step=anchor_step)
    else:  # the review must find a stall again, unless new hyperparameters have ended it
        has_stalled = (verdict.status == Status.STALLED.value) & _next_step_is_tiny(run, at)
        anchor_step = jnp.where(has_stalled, at.steps - STALL_STEPS, verdict.anchor_step)
        verdict = verdict._replace(anchor_step=anchor_step)
    snapshot = fresh.snapshot
    if snapshot is not None:
        here = snapshot._replace(packed=Batch(run, Layout()).pack(at))
        snapshot = saved.snapshot if _outline(saved.snapshot) == _outline(snapshot) else here
    looks = saved.looks if _outline(saved.looks) == _outline(fresh.looks) else fresh.looks
    records = {name: joined(run, history, name, blank) for name, blank in fresh.records.items()}
    state = SolverState(at, verdict, saved.last, snapshot, fresh.block, records, looks)
    return trees.cast_like(state.with_status(UNJUDGED), fresh), is_alien


def _where_needed(fresh: Any, saved: Any) -> Any:
    return fresh if fresh is None or saved is None else saved


def _feasible(run: Run, at: Iterate) -> Iterate:
    """The run's constraint may be a new one, and its review takes x to be inside."""
    if (constraint := run.method.feasible_set()) is None:
        return at
    inside, rounding = constraint(at.x), trees.epsilon(at.x) ** 0.75 * trees.norm(at.x)
    is_outside = trees.norm(optax.tree.sub(inside, at.x)) > rounding
    return at._replace(x=trees.where(is_outside, trees.cast_like(inside, at.x), at.x))


def _next_step_is_tiny(run: Run, at: Iterate) -> Array:
    eps, length = trees.epsilon(at.x), trees.norm(run.step(at).change)
    return rate.is_tiny(eps, length / rate.least_clear(eps, trees.norm(at.x)))


def _evaluated(
    run: Run, at: Iterate, saved: Iterate, first: Reading, last: Reading
) -> tuple[Iterate, Array]:
    """The saved evaluation keeps the run exact. It is dropped unless it is true of this problem."""
    again = run.evaluated(at.unevaluated())
    value, eps = run.value(run.scored(again)), trees.epsilon(at.x)
    value_error = abs(value - last.value.astype(value.dtype))
    value_size = abs(value) + abs(first.value).astype(value.dtype)
    is_true = value_error <= _ROUNDING * eps * value_size
    if saved.grad is not None:
        error = trees.norm(optax.tree.sub(again.grad, saved.grad))
        is_true &= error <= _ROUNDING * eps * (first.grad_norm + trees.norm(again.grad))

    def chosen(name: str) -> Any:
        needed, old, new = (getattr(iterate, name) for iterate in (at, saved, again))
        return None if needed is None else new if old is None else trees.where(is_true, old, new)

    at = at._replace(value=chosen("value"), grad=chosen("grad"))
    return at, value_error > eps**0.25 * value_size


def joined(run: Run, history: dict[str, Any], name: str, later: Any, before: Any = None) -> Any:
    """The records of one metric: those of the earlier history where it has them, else `later`.

    Args:
        before: only the steps before this one are taken from the earlier history.
    """
    if name not in history:
        return later
    assert run.options.history is not None
    due = jnp.arange(run.options.records, dtype=history["step"].dtype) * run.options.history.every
    places = jnp.searchsorted(history["step"], due).clip(max=len(history["step"]) - 1)
    is_known = history["step"][places] == due
    is_known &= True if before is None else due < before.astype(due.dtype)

    def join(old: Array, new: Array) -> Array:
        mask = is_known.reshape(-1, *[1] * (new.ndim - 1))
        return jnp.where(mask, old[places].astype(new.dtype), new)

    return jax.tree.map(join, history[name], later)
