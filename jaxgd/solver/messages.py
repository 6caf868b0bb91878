"""What happened to a run, in words, with the likely cause for its problem and its method."""

from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxgd.methods.marquardt import LevenbergMarquardt
from jaxgd.methods.step_rules import Polyak, StepRule
from jaxgd.solver.termination import UNBOUNDED
from jaxgd.status import Cause, Status

if TYPE_CHECKING:
    from jaxgd.solver.solution import Solution

_FINDINGS = {
    Cause.FLAT: (
        "the function is flat there in some unknown, so nothing shows the way to a minimum. "
        "Start nearer to the solution."
    ),
    Cause.SADDLE: "x is a saddle or a maximum. Perturb x0.",
}
_FLOAT64 = 'use float64, with jax.config.update("jax_enable_x64", True)'


def describe(solution: "Solution") -> str:
    """See `Solution.message`."""
    if np.ndim(solution.status):
        statuses, counts = np.unique(solution.status, return_counts=True)
        return ", ".join(f"{n} {Status(s).name}" for s, n in zip(statuses, counts, strict=True))
    if solution.separable:
        return (
            "Not converged: the data is separable, so the loss keeps falling as the "
            "coefficients grow and there is no minimiser. Add a penalty with l2."
        )
    return _Account(solution).message()


class _Account:
    """One run. Its method is unknown once the `Solution` has left `jit`."""

    def __init__(self, solution: "Solution") -> None:
        self.solution, self.cause = solution, Cause(int(solution.cause))
        self.after = f"after {int(solution.steps):,} step{'' if solution.steps == 1 else 's'}"
        self.is_single = solution.grad_norm.dtype != np.float64
        method = None if solution.origin is None else solution.origin[1]
        choosers = StepRule, LevenbergMarquardt
        parts = jax.tree.leaves(method, is_leaf=lambda part: isinstance(part, choosers))
        self.is_polyak = any(isinstance(part, Polyak) for part in parts)
        self.chooses_step = any(
            isinstance(part, choosers) and getattr(part, "adaptive", True) for part in parts
        )

    def message(self) -> str:
        solution, after = self.solution, self.after
        match Status(int(solution.status)):
            case Status.CONVERGED if self.is_single and self._is_at_floor(1):
                return (
                    f"Converged {after}, to the limit of its precision. For more digits {_FLOAT64}."
                )
            case Status.CONVERGED:
                return f"Converged {after}."
            case Status.COMPLETED:
                return f"Completed {after}{self._trend()}."
            case Status.MAX_STEPS:
                return f"Not converged {after}{self._trend()}: {self._why_unfinished()}"
            case Status.STALLED:
                norm = f"{float(solution.grad_norm):.3g}"
                return f"Stalled {after}, with the gradient norm at {norm}: {self._why_stalled()}"
            case Status.DIVERGED if solution.value < -UNBOUNDED:
                return f"Diverged {after}: the value falls without bound, so there is no minimum."
            case Status.DIVERGED:
                return f"Diverged {after}{self._trend()}: {self._overshoots()}"
        if solution.steps == 0:
            return "The start, its value or its gradient is not finite. Check x0 and the data."
        if self.chooses_step:
            return (
                f"A NaN or an infinity appeared {after}: the function or its gradient is not "
                "finite there. Keep x in its domain, with a constraint or a change of variables."
            )
        return (
            f"A NaN or an infinity appeared {after}. Check the hyperparameters, and whether the "
            "step left the function's domain."
        )

    def _why_unfinished(self) -> str:
        solution = self.solution
        if self.cause in _FINDINGS:
            return _FINDINGS[self.cause]
        if self._is_at_floor(1e3):
            return self._rounding()
        if solution.rate == 1 and not self.chooses_step:
            return "it cycles, or the function has no minimum. A smaller step may end a cycle."
        if solution.rate > 1 or (
            solution.grad_norm >= solution.initial_grad_norm > 0 and solution.steps
        ):
            if self.chooses_step and not self.is_polyak:
                return "the gradient has not fallen. Check that the function has a minimum."
            return self._overshoots()
        if self.is_polyak:
            return "if f_min is right, raise max_steps."
        return "raise max_steps" + ("." if self.chooses_step else ", or tune the method.")

    def _why_stalled(self) -> str:
        if self.cause in _FINDINGS:
            return _FINDINGS[self.cause]
        if self.solution.grad_norm == 0:
            return _FINDINGS[Cause.FLAT]
        if self.cause == Cause.ROUNDING or self._is_at_floor(1e3):
            return self._rounding()
        if self.is_polyak:
            return "Polyak's step has vanished, so f_min is likely above the true minimum."
        if self.cause == Cause.NO_STEP or self.chooses_step:
            precision = f" If it is smooth, rounding hides the way: {_FLOAT64}." * self.is_single
            return (
                "no step lowers the value. Check that the function is smooth there and that its "
                f"gradient is right.{precision}"
            )
        return "the step is too small to change x. Use a larger one."

    def _overshoots(self) -> str:
        if self.is_polyak:
            return "Polyak's step is too long, so f_min is likely below the true minimum."
        if self.chooses_step:
            return "the step rule has overshot. Use backtracking(), which cannot."
        return "the step is too long. Use a smaller step."

    def _rounding(self) -> str:
        options = self.solution.options
        if options is not None and not options.tests_error:
            remedy = "Loosen the tolerance" + f", or {_FLOAT64}" * self.is_single
            return f"the gradient is down to its rounding error. {remedy}."
        remedy = (
            f"For more digits {_FLOAT64}" if self.is_single else "Choose less redundant unknowns"
        )
        return f"rounding leaves x in doubt, as the function is all but flat one way. {remedy}."

    def _is_at_floor(self, epsilons: float) -> bool:
        """Whether the gradient has fallen to within so many roundings of its start."""
        solution = self.solution
        eps = np.finfo(solution.grad_norm.dtype).eps
        if solution.options is not None and solution.options.tests_error and epsilons > 1:
            return False  # the default test has measured the rounding, and says so in the cause
        return bool(solution.grad_norm < epsilons * eps * solution.initial_grad_norm)

    def _trend(self) -> str:
        rate = float(self.solution.rate)
        if not np.isfinite(rate):
            return ""
        if abs(rate - 1) <= 4 * np.finfo(self.solution.rate.dtype).eps:
            return ", with steps that neither shrink nor grow"
        decimals = max(2, 1 - int(np.floor(np.log10(abs(rate - 1)))))
        shown = np.format_float_positional(rate, decimals, trim="-")
        return f", {'growing' if rate > 1 else 'shrinking'} {shown}× a step"
