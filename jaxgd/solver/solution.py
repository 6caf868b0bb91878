"""What a run returns."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxgd.methods.base import Method
from jaxgd.problems.base import Problem
from jaxgd.solver.options import Options
from jaxgd.solver.termination import UNBOUNDED
from jaxgd.status import Cause, Status
from jaxgd.trees import Params


@dataclasses.dataclass(frozen=True)
class Solution:
    """The end of a run: a pytree of arrays.

    Attributes:
        x: the last point.
        value: the value there.
        grad_norm: the gradient norm there.
        steps: how many were taken.
        status: a `Status`, as an integer.
        rate: the measured contraction factor per step; NaN if rounding hides it.
        rate_step: where it was measured: at the stop, or earlier to stay above rounding.
        late_step_norm: the root mean square of the lengths of the five steps from `rate_step`.
        early_step_norm: likewise from the start; NaN unless the problem is a quadratic.
        initial_grad_norm: the gradient norm at the start.
        function_evaluations: made by the run; measuring the rate and the error is not counted.
        gradient_evaluations: likewise.
        cause: what the run found to stand in its way, as an integer; `message` puts it in words.
        metrics: those asked for with `metrics=` or `until=`, by name.
        history: the records asked for, by name, and under "step" where they were due.
        aux: what a function with `has_aux` returns beside its value at x; otherwise None.
        state: the last state of a model that has one; otherwise None.
        origin: the problem and the method, for `assert_contraction`. It is no part of the
            pytree, so it is lost on the way out of `jit` and `vmap`.
        options: what was to stop the run. It is lost likewise.
    """

    x: Params
    value: Array
    grad_norm: Array
    steps: Array
    status: Array
    rate: Array
    rate_step: Array
    late_step_norm: Array
    early_step_norm: Array
    initial_grad_norm: Array
    function_evaluations: Array
    gradient_evaluations: Array
    cause: Array
    metrics: dict[str, Array]
    history: dict[str, Any]
    aux: Any = None
    state: Any = None
    origin: tuple[Problem, Method] | None = dataclasses.field(default=None, repr=False)
    options: Options | None = dataclasses.field(default=None, repr=False)

    @property
    def separable(self) -> Array:
        """Whether the run proved that the data is separable, so that there is no minimiser."""
        return self.cause == Cause.SEPARABLE.value

    @property
    def message(self) -> str:
        """What happened and what to do about it. For a batch, how many runs ended each way."""
        if np.ndim(self.status):
            statuses, counts = np.unique(self.status, return_counts=True)
            return ", ".join(f"{n} {Status(s).name}" for s, n in zip(statuses, counts, strict=True))
        if self.separable:
            return (
                "Not converged: the data is separable, so the loss keeps falling as the "
                "coefficients grow and there is no minimiser. Add a penalty with l2."
            )
        return self._outcome() + self._precision_note()

    def _outcome(self) -> str:
        after = f"after {int(self.steps):,} step{'' if self.steps == 1 else 's'}"
        match Status(int(self.status)):
            case Status.CONVERGED:
                return f"Converged {after}."
            case Status.COMPLETED:
                return f"Completed {after}{self._trend()}."
            case Status.MAX_STEPS:
                remedy = "Raise max_steps or tune the method."
                if self.rate >= 1:
                    remedy = "Use a smaller step, or check that the function has a minimum."
                return f"Not converged {after}{self._trend()}. {remedy}"
            case Status.STALLED:
                return (
                    f"Stalled {after}: x has stopped changing, or no acceptable step was found, "
                    f"with the gradient norm at {float(self.grad_norm):.3g}. The step is too "
                    "small (for a Polyak step, f_min may be wrong), the tolerance too tight, "
                    "or x is a saddle: perturb x0."
                )
            case Status.DIVERGED if self.value < -UNBOUNDED:
                return f"Diverged {after}: the value falls without bound, so there is no minimum."
            case Status.DIVERGED:
                return f"Diverged {after}{self._trend()}. Use a smaller step."
            case Status.NON_FINITE if self.steps == 0:
                return "The start, its value or its gradient is not finite. Check x0 and the data."
            case Status.NON_FINITE:
                return (
                    f"A NaN or an infinity appeared {after}. Check the hyperparameters, and "
                    "whether the step left the function's domain."
                )

    def _trend(self) -> str:
        rate = float(self.rate)
        if not np.isfinite(rate):
            return ""
        if abs(rate - 1) <= 4 * np.finfo(self.rate.dtype).eps:
            return ", with steps that neither shrink nor grow"
        decimals = max(2, 1 - int(np.floor(np.log10(abs(rate - 1)))))
        shown = np.format_float_positional(rate, decimals, trim="-")
        return f", {'growing' if rate > 1 else 'shrinking'} {shown}× a step"

    def _precision_note(self) -> str:
        if self.grad_norm.dtype == np.float64:
            return ""
        left = self.grad_norm / (np.finfo(np.float32).eps * self.initial_grad_norm)
        limited = {
            Status.STALLED: left < 1e5,
            Status.MAX_STEPS: left < 1e3,
            Status.CONVERGED: left < 1,
        }
        if not limited.get(Status(int(self.status)), False):
            return ""
        return (
            " The run reached the limit of its precision; for more digits use float64, with "
            'jax.config.update("jax_enable_x64", True).'
        )


_DROPPED = ["origin", "options"]
_ARRAYS = [field.name for field in dataclasses.fields(Solution) if field.name not in _DROPPED]
jax.tree_util.register_dataclass(Solution, _ARRAYS, [], drop_fields=_DROPPED)
