"""What a run returns."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jaxgd import tracing
from jaxgd.methods.base import Method
from jaxgd.problems.base import Problem
from jaxgd.solver.messages import describe
from jaxgd.solver.options import Options
from jaxgd.status import Cause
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
        rate: the measured contraction factor per step; NaN unless the steps show a steady one,
            and exactly 1 for a cycle.
        rate_step: where it was measured: at the stop, or earlier to stay above rounding.
        late_step_norm: the root mean square of the lengths of the five steps from `rate_step`.
        early_step_norm: the norm of the first five steps added up, each with half the weight of
            the last; NaN unless the problem is a quadratic.
        initial_grad_norm: the gradient norm at the start.
        function_evaluations: made by the run; measuring the rate and the error is not counted.
        gradient_evaluations: likewise.
        cause: what the run found to stand in its way, as an integer; `message` puts it in words.
        metrics: those asked for with `metrics=` or `until=`, by name.
        history: the records asked for, by name, and under "step" where they were due.
        aux: what a function with `has_aux` returns beside its value at x; otherwise None.
        state: the last state of a model that has one; otherwise None.
        progress: what `solve(resume=)` needs to go on; it is internal.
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
    progress: Any = dataclasses.field(default=None, repr=False)
    origin: tuple[Problem, Method] | None = dataclasses.field(default=None, repr=False)
    options: Options | None = dataclasses.field(default=None, repr=False)

    @property
    def separable(self) -> Array:
        """Whether the run proved that the data is separable, so that there is no minimiser."""
        return self.cause == Cause.SEPARABLE.value

    @property
    def message(self) -> str:
        """What happened and what to do about it. For a batch, how many runs ended each way."""
        return describe(self)

    @property
    def opt_state(self) -> Any:
        """The method's last state. For an optax transformation it is that of optax itself."""
        return None if self.progress is None else self.progress.iterate.method_state

    def __getstate__(self) -> dict[str, Any]:
        """For `pickle`, which may be unable to save the user's functions."""
        lost = [name for name in _DROPPED if tracing.holds_user_code(getattr(self, name))]
        return vars(self) | dict.fromkeys(lost)


_DROPPED = ["origin", "options"]
_ARRAYS = [field.name for field in dataclasses.fields(Solution) if field.name not in _DROPPED]
jax.tree_util.register_dataclass(Solution, _ARRAYS, [], drop_fields=_DROPPED)
