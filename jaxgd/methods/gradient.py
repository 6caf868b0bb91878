"""Gradient descent."""

from typing import Any, ClassVar, Self

import equinox as eqx

from jaxgd.methods.base import Method, Recurrence, Step
from jaxgd.methods.schedules import common_period, first_values
from jaxgd.methods.step_rules import Ray, StepSize, as_step_size, is_constant, rule
from jaxgd.oracle import Oracle
from jaxgd.trees import Params, Scalar


class GradientDescent(Method):
    """Gradient descent: x⁺ = x − α∇f(x).

    On a quadratic it is stable for α < 2/L and, tuned, contracts by (κ − 1)/(κ + 1).

    >>> import jaxgd
    >>> print(jaxgd.solve(lambda t: 2 * (t - 3) ** 2, jaxgd.gd(1 / 8), x0=-1.0, steps=3).x)
    2.5
    """

    step_size: StepSize = eqx.field(converter=as_step_size)

    projects: ClassVar[bool] = True
    takes_penalty: ClassVar[bool] = True

    @property
    def rotation_equivariant(self) -> bool:  # type: ignore[override]
        """A rule that looks at the function amplifies rounding, which an eigenbasis changes."""
        return not rule(self.step_size).adaptive

    @property
    def geometric_modes(self) -> bool:  # type: ignore[override]
        return is_constant(self.step_size)

    def init(self, x: Params, oracle: Oracle) -> Any:
        return rule(self.step_size).init(x)

    def step(self, x: Params, state: Any, oracle: Oracle) -> Step:
        ray = Ray(x, oracle.grad, oracle, along_gradient=True)
        choice = rule(self.step_size).choose(ray, state)
        return choice.along(ray, choice.state)

    def recurrence(self) -> Recurrence | None:
        return Recurrence(gain=self.step_size) if is_constant(self.step_size) else None

    def recurrences(self, count: int) -> Recurrence | None:
        values = first_values(count, self.step_size)
        return None if values is None else Recurrence(*values)

    @property
    def repeats_after(self) -> int | None:
        return common_period(self.step_size)

    @classmethod
    def tuned(cls, mu: Scalar, L: Scalar) -> Self:
        return cls(2 / (L + mu))


gd = GradientDescent
