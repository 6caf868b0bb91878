"""A user's metric, and what it may ask for beside x."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxgd import trees
from jaxgd.methods.base import Method, Step
from jaxgd.oracle import Oracle
from jaxgd.problems.base import Problem
from jaxgd.problems.pytree import Objective
from jaxgd.problems.training import Training
from jaxgd.trees import Params

_OFFERED = "optimizer", "opt_state", "step", "problem"


class _OnProblem(Method):
    """The run's method for a metric. A step that has been traced takes only the run's problem."""

    method: Method
    problem: Problem

    def step(self, x: Params, state: Any, oracle: Oracle) -> Step:
        return self.method.step(x, state, dataclasses.replace(oracle, known_function=self.problem))


class Metric(eqx.Module):
    """A user's metric, as a function of the `reported` parameters and the model's state.

    Attributes:
        kept: the numbers of its problem that it needs and a run does not pass it.
        wants: the names of its further arguments.
    """

    fn: Callable[..., Any]
    kept: Any
    wants: tuple[str, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, fn: Callable[..., Any], problem: Problem, staged: Problem) -> "Metric":
        is_objective = isinstance(problem, Objective)
        carried, outline = trees.split(problem.carried if isinstance(problem, Objective) else ())
        named = _wanted(fn, positional=1 + (staged.model_state is not None))
        wants = [*named, *["problem"] * ("optimizer" in named and "problem" not in named)]

        def metric(kept: Any, params: Params, model: Any, given: dict[str, Any]) -> Any:
            own = Objective(outline.fill(kept[0]), fn, ()) if is_objective else problem
            if "optimizer" in (given := given | kept[1]):
                first = given["problem"].for_step(jnp.int32(0))
                given["optimizer"] = _OnProblem(given["optimizer"], first)
            point = own.restore(params), *([] if model is None else [model])
            return _as_arrays(fn(*point, **{name: given[name] for name in named}))

        # A run may hold a full-batch problem in other variables, or with its factors.
        own_copy = "problem" in wants and not isinstance(staged, Training)
        kept = carried, {"problem": staged} if own_copy else {}
        return cls(jax.tree_util.Partial(metric), kept, tuple(w for w in wants if w not in kept[1]))

    def arguments(self, params: Params, model: Any, **offered: Any) -> tuple[Any, ...]:
        """Those of `fn`."""
        return self.kept, params, model, {name: offered[name] for name in self.wants}


def _wanted(fn: Callable[..., Any], positional: int) -> list[str]:
    """An argument with a default other than None is taken to be bound already."""
    try:
        declared = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):  # some built-in functions have no signature
        return []
    return [
        p.name
        for place, p in enumerate(declared)
        if p.name in _OFFERED and (place >= positional or p.kind is p.KEYWORD_ONLY)
        if p.default is p.empty or p.default is None
    ]


def _as_arrays(result: Any) -> Any:
    if isinstance(result, Mapping):
        return {key: _as_arrays(value) for key, value in result.items()}
    return jnp.asarray(result)


def root(name: str, metrics: Collection[str]) -> str | None:
    """The metric that a name such as "held_out.accuracy" is, or is an entry of."""
    return max((own for own in metrics if f"{name}.".startswith(f"{own}.")), key=len, default=None)


def entry(result: Any, name: str, metric: str) -> Any:
    """The part of a metric's result that the name picks."""
    if name == metric:
        return result
    leaves = {
        f"{metric}.{jax.tree_util.keystr(path, simple=True, separator='.')}": leaf
        for path, leaf in jax.tree.leaves_with_path(result)
    }
    if name not in leaves:
        offers = ", ".join(key.rstrip(".") for key in leaves)
        raise ValueError(f"there is no metric {name!r}, only {offers}")
    return leaves[name]
