"""What a method's constructor leaves open, and what theory says about setting it."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import optax

from jaxgd import checks, tracing, trees
from jaxgd.methods.base import Method
from jaxgd.methods.optax_bridge import as_method, is_method
from jaxgd.problems.base import Problem
from jaxgd.theory.linearization import recurrence_or_nan
from jaxgd.theory.rates import tuned
from jaxgd.theory.roots import stable_curvature
from jaxgd.theory.stepping import first_position, next_position
from jaxgd.tuning.landmarks import STEP_NAMES, predicted_landmarks


class TunedTransformation(optax.GradientTransformationExtraArgs):
    """An optax transformation that shows its settings, which optax hides in closures.

    Attributes:
        settings: what its constructor was given.
    """

    settings: dict[str, float] | None = None
    _name = ""

    def __repr__(self) -> str:
        if self.settings is None:  # a copy that JAX has made
            return super().__repr__()
        return f"{self._name}({', '.join(f'{k}={v:.6g}' for k, v in self.settings.items())})"


class SearchSpace:
    """A constructor that takes a step size and, perhaps, a momentum."""

    def __init__(self, constructor: Callable[..., Any], problem: Problem) -> None:
        if is_method(constructor) or not callable(constructor):
            raise TypeError(
                "constructor must build a method, as jaxgd.gd and optax.adam do, but it is a "
                f"{type(constructor).__name__}; pass it without calling it"
            )
        self.constructor, self._problem = constructor, problem
        named = checks.parameters(constructor)
        self._names = [name for name, required in named.items() if required]
        if set(self._names) <= {"momentum"}:
            self._names += [name for name in named if name in STEP_NAMES][:1]
        self._steps = [name for name in self._names if name != "momentum"]
        self.has_momentum = "momentum" in self._names

    @property
    def has_step(self) -> bool:
        return len(self._steps) == 1

    @property
    def is_complete(self) -> bool:
        """Whether it needs no argument, and has no fixed step that a search could improve on."""
        declared = inspect.signature(self.constructor).parameters
        defaults = [declared[name].default for name in self._names]
        return not any(d is inspect.Parameter.empty or isinstance(d, int | float) for d in defaults)

    def require_a_step(self) -> None:
        if not self.has_step:
            raise ValueError(
                "a search sets a step size and at most a momentum, but the constructor needs "
                f"{', '.join(self._names) or 'neither'}; fix the others with functools.partial"
            )

    def settings(self, step: Any, momentum: Any = 0.0) -> dict[str, Any]:
        return {name: momentum if name == "momentum" else step for name in self._names}

    def build(self, step: Any, momentum: Any = 0.0) -> Any:
        return self.constructor(**self.settings(step, momentum))

    def chosen(self, step: float, momentum: float = 0.0) -> Any:
        """`build`, for the user to see."""
        method = self.build(step, momentum)
        if not isinstance(method, optax.GradientTransformation):
            return method
        shown = TunedTransformation(*optax.with_extra_args_support(method))
        named = getattr(self.constructor, "func", self.constructor)
        shown.settings, shown._name = self.settings(step, momentum), getattr(named, "__name__", "")
        return shown

    def preconditioner(self) -> Any:
        return as_method(self.build(1.0)).preconditioner() if self.has_step else None

    def _unit_recurrence(self, momentum: Any = 0.0) -> Any:
        return recurrence_or_nan(self.build(1.0, momentum), self._problem.start)

    def closed_form(self, mu: float, L: float) -> Any:
        """The method with the best rate on eigenvalues in [mu, L], if there is a formula."""
        if isinstance(self.constructor, type) and issubclass(self.constructor, Method):
            try:
                return tuned(self.constructor, mu, L)
            except TypeError:
                pass
        self.require_a_step()
        unit = np.array(self._unit_recurrence(), float)[:3]
        half = np.array(recurrence_or_nan(self.build(0.5), self._problem.start), float)[:3]
        if self.has_momentum or not np.allclose(unit, half * [2, 1, 2], rtol=1e-5, atol=0):
            return None
        step = predicted_landmarks(*np.r_[unit, mu, L])[0]
        return self.chosen(float(step)) if np.isfinite(step) else None

    def reach(self) -> Callable[[Any], Any]:
        """From a momentum to the greatest stable step size on a curvature of 1."""

        def linear(momentum: Any) -> Any:
            return stable_curvature(self._unit_recurrence(momentum))

        if (edge := float(linear(0.5))) > 0:
            return linear if self.has_momentum else lambda _: edge
        # No edge is known: let the first step be as long as gradient descent's at its own.
        ratio = float(_first_step_ratio(as_method(self.build(1e-3, 0.5)), self._problem.traced()))
        return lambda _: 2e-3 / ratio if 0 < ratio < np.inf else 2.0


@tracing.jit
def _first_step_ratio(method: Method, problem: Problem) -> Any:
    x = method.start(problem.start, problem.start_given)
    step = next_position(method, problem, first_position(method, problem, x))[1]
    return trees.norm(step) / trees.norm(problem.evaluate(x).grad)
