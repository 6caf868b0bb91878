"""When a run stops and what it reports."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import equinox as eqx
import numpy as np

from jaxgd import capacity, checks, trees
from jaxgd.solver.metrics import root
from jaxgd.trees import Params, Scalar

DEFAULT_MAX_STEPS = 10_000
_FIXED_METRICS = "value", "grad_norm", "distance", "function_evaluations", "gradient_evaluations"
BUILT_IN_METRICS = (*_FIXED_METRICS, "gap", "batch_loss", "aux")
"""A metric of the user's may take the name of any of the last three."""
_RESERVED = (*_FIXED_METRICS, "x", "step", "state")

_OwnMetrics: TypeAlias = Mapping[str, Callable[..., Any]]
Metrics: TypeAlias = _OwnMetrics | Iterable[str | _OwnMetrics] | None


@dataclasses.dataclass(frozen=True, init=False)
class History:
    """What to record along a run, and how often.

    Args:
        names: any of "x", the built-in metrics and your own; "value" and "grad_norm" by default.
        every: records are made at steps 0, `every`, 2·`every`, and so on.
    """

    names: tuple[str, ...]
    every: int

    def __init__(self, *names: str, every: int = 1) -> None:
        object.__setattr__(self, "names", names or ("value", "grad_norm"))
        object.__setattr__(self, "every", checks.whole_number("every", every, 1))


HistoryLike: TypeAlias = History | bool | int | str | Iterable[str] | None


def _as_history(history: HistoryLike) -> History | None:
    if history is None or isinstance(history, History):
        return history
    if isinstance(history, bool):
        return History() if history else None
    if isinstance(history, int | np.integer):
        return History(every=int(history))
    if isinstance(history, Mapping) or not isinstance(history, Iterable):
        raise TypeError(
            "history must be True, a number of steps between records, names, or "
            f'jaxgd.History("value", "x", every=10), not {history!r}'
        )
    return History(history) if isinstance(history, str) else History(*history)


class Options(trees.Module):
    """The checked options of `solve` and `sweep`. Numbers are leaves and never recompile."""

    max_steps: Any
    tol: Scalar | None
    atol: Scalar | None
    until: dict[str, Scalar]
    own_metrics: dict[str, Callable[..., Any]]
    reported: tuple[str, ...] = eqx.field(static=True)
    fixed_length: bool = eqx.field(static=True)
    history: History | None = eqx.field(static=True)
    records: int = eqx.field(static=True)
    keep_params: bool = eqx.field(static=True)

    @property
    def tests_error(self) -> bool:
        """Whether convergence is left to the default test, on the estimated error in x."""
        return self.tol is None and not self.until and not self.fixed_length

    @property
    def records_a_reading(self) -> bool:
        """Whether the history holds the value or the gradient norm, which a review finds."""
        return self.history is not None and bool({"value", "grad_norm"} & set(self.history.names))

    def without_functions(self) -> "Options":
        """Without the user's metrics, which a `Run` holds apart: they depend on its problem."""
        return dataclasses.replace(self, own_metrics={}) if self.own_metrics else self

    def recorded_bytes(self, x: Params) -> int:
        """About what one run returns on request, taking each metric for one number."""
        names = () if self.history is None else self.history.names
        points = self.keep_params + self.records * ("x" in names)
        return (
            points * capacity.nbytes(x) + self.records * len(names) * trees.real_dtype(x).itemsize
        )

    def uses(self, name: str) -> bool:
        return name in self.reported or (self.history is not None and name in self.history.names)


def parse_options(
    *,
    tol: Scalar | None,
    atol: Scalar | None,
    max_steps: Any,
    steps: Any,
    metrics: Metrics,
    until: Mapping[str, Scalar] | None,
    history: HistoryLike,
    keep_params: bool = True,
) -> Options:
    until = dict(until or {})
    if steps is not None:
        others = {"tol": tol, "atol": atol, "max_steps": max_steps, "until": until or None}
        if clash := [name for name, value in others.items() if value is not None]:
            raise ValueError(
                f"steps fixes the length of a run, so it cannot go with {clash[0]}; "
                "use max_steps for a budget"
            )
    length = steps if steps is not None else DEFAULT_MAX_STEPS if max_steps is None else max_steps
    length = checks.whole_number("max_steps" if steps is None else "steps", length, 0)
    if tol is not None or atol is not None:
        tol = checks.at_least("tol", 0 if tol is None else tol, 0)
        atol = checks.at_least("atol", 0 if atol is None else atol, 0)

    given = [metrics] if isinstance(metrics, str | Mapping) else list(metrics or ())
    own = {name: fn for item in given if isinstance(item, Mapping) for name, fn in item.items()}
    for name, fn in own.items():
        if name in _RESERVED:
            raise ValueError(f"metrics: the name {name!r} is taken; choose another")
        if not callable(fn):
            raise TypeError(f"metrics[{name!r}] must be a function of x, not {fn!r}")
    asked = [name for item in given for name in (item if isinstance(item, Mapping) else [item])]
    history = _as_history(history)
    known = functools.partial(_known, [*BUILT_IN_METRICS, *own])
    known("metrics", asked)
    known("until", until)
    records = 0
    if history is not None:
        known("history", set(history.names) - {"x"})
        if checks.is_traced(length):
            raise ValueError("history needs a fixed size: max_steps or steps cannot be traced")
        records = length // history.every + 1
    return Options(
        max_steps=_as_count(length),
        tol=tol,
        atol=atol,
        until={name: _threshold(name, value) for name, value in until.items()},
        own_metrics=own,
        reported=tuple(dict.fromkeys([*asked, *until])),
        fixed_length=steps is not None,
        history=history,
        records=records,
        keep_params=bool(keep_params),
    )


def _as_count(length: Any) -> Any:
    if checks.is_traced(length):
        return length.clip(0, checks.LARGEST_COUNT).astype(np.int32)
    return np.int32(length)


def _known(choices: list[str], argument: str, names: Iterable[str]) -> None:
    for name in names:
        if not isinstance(name, str) or root(name, choices) is None:
            raise ValueError(f"{argument}: there is no metric {name!r}, only {', '.join(choices)}")


def _threshold(name: str, value: Any) -> Scalar:
    value = checks.scalar(f"until[{name!r}]", value)
    checks.finite(f"until[{name!r}]", value)
    return value
