"""What `step_size` may be, and the rules that need no search.

A method offers a path, which says where a step of each size would lead, and a step rule picks the
size. So each rule is written once for plain, projected and mirror steps.
"""

import abc
import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgd import checks, tracing, trees
from jaxgd.methods.base import Step, Trials
from jaxgd.oracle import Evaluation, Oracle
from jaxgd.trees import Params, Scalar


class Path(abc.ABC):
    """Where a step of each size would lead, from the oracle's point."""

    oracle: Oracle

    @abc.abstractmethod
    def trial(self, size: Scalar) -> tuple[Params, Params]:
        """The point that this step size gives, and the change that leads to it."""

    @abc.abstractmethod
    def allowance(self, size: Array, change: Params) -> Array:
        """By how much f may exceed its linear model there: D(x⁺, x)/α in the method's geometry."""

    @abc.abstractmethod
    def polyak_size(self, gap: Array) -> Array:
        """The step size that suits a convex function this far above its minimum."""


@dataclass(frozen=True)
class Ray(Path):
    """x − α·direction, followed by the oracle's projection or prox.

    Attributes:
        armijo: the share of the decrease of the linear model that a step must achieve.
        along_gradient: the direction is `oracle.grad`.
    """

    x: Params
    direction: Params
    oracle: Oracle
    armijo: float = 0.5
    along_gradient: bool = False

    def trial(self, size: Scalar) -> tuple[Params, Params]:
        change = trees.scale(-size, self.direction)
        if self.x is None:  # optax's `update` was given no parameters
            return None, change
        point = optax.tree.add(self.x, change)
        if not self.oracle.is_restricted:
            return point, change
        point = self.oracle.prox(point, size)
        return point, optax.tree.sub(point, self.x)

    def allowance(self, size: Array, change: Params) -> Array:
        plain = self.along_gradient and self.oracle.unconditioned_grad is None
        if plain and self.oracle.is_restricted:
            return trees.dot(change, change) / (2 * size)
        return (self.armijo - 1) * trees.dot(self.oracle.true_grad, change)

    def polyak_size(self, gap: Array) -> Array:
        if self.oracle.penalty is not None:
            raise ValueError("polyak takes no penalty: use backtracking()")
        slope = trees.dot(self.oracle.true_grad, self.direction)
        return jnp.where(slope > 0, gap / slope, 0)


class Choice(NamedTuple):
    """A step size, with the rule's next state and what a `Step` passes on."""

    size: Any
    state: Any = ()
    failed: Array | None = None
    evaluation: Evaluation | None = None
    trials: Trials | None = None

    @property
    def has_failed(self) -> Array:
        return jnp.asarray(False) if self.failed is None else self.failed

    def or_failed(self, failed: Array) -> "Choice":
        return self._replace(failed=failed if self.failed is None else failed | self.failed)

    def as_step(self, state: Any, increment: Params = None, point: Params = None) -> Step:
        return Step(increment, state, point, self.failed, self.evaluation, self.trials)

    def along(self, ray: Ray, state: Any) -> Step:
        if self.failed is not None:  # a step of zero stays put, even along a direction of NaN
            still = optax.tree.zeros_like(ray.direction)
            ray = dataclasses.replace(
                ray, direction=trees.where(self.size == 0, still, ray.direction)
            )
        point, change = ray.trial(self.size)
        if not ray.oracle.is_restricted:
            return self.as_step(state, increment=change)
        return self.as_step(state, point=point)


class StepRule(eqx.Module):
    """Chooses a size at every step.

    Attributes:
        adaptive: it looks at the function, and so needs a path that leads downhill.
    """

    adaptive: ClassVar[bool] = True

    def init(self, x: Params) -> Any:
        return ()

    @abc.abstractmethod
    def choose(self, path: Path, state: Any) -> Choice: ...

    def choose_afresh(self, ray: Ray, state: Any) -> Choice:
        """`choose` for a direction that is scaled already, such as Newton's.

        A search then starts from its `initial` every time. A schedule still counts its steps.
        """
        return self.choose(ray, self.init(ray.x) if self.adaptive else state)


StepSize: TypeAlias = Scalar | StepRule


class Constant(StepRule):
    size: Scalar

    adaptive: ClassVar[bool] = False

    def choose(self, path: Path | None, state: Any) -> Choice:
        return Choice(self.size)


class Schedule(StepRule):
    at: optax.Schedule = eqx.field(converter=trees.as_pytree)

    adaptive: ClassVar[bool] = False

    def init(self, x: Params) -> Array:
        return jnp.int32(0)

    def choose(self, path: Path | None, state: Array) -> Choice:
        return Choice(self.at(state), optax.safe_increment(state))

    def traced(self, x: Params) -> "Schedule":
        return Schedule(tracing.trace(self.at, jax.ShapeDtypeStruct((), jnp.int32)))


def as_step_size(step_size: Any) -> StepSize:
    """A number stays a bare leaf; an optax schedule becomes a rule."""
    if isinstance(step_size, StepRule):
        return step_size
    if isinstance(step_size, type):
        raise TypeError(f"step_size is the class {step_size.__name__}; call it to make a rule")
    return Schedule(step_size) if callable(step_size) else checks.scalar("step_size", step_size)


def rule(step_size: StepSize) -> StepRule:
    return step_size if isinstance(step_size, StepRule) else Constant(step_size)


def is_constant(step_size: StepSize) -> bool:
    return not isinstance(step_size, StepRule)


class Polyak(StepRule):
    """Polyak's step for a convex function with known minimum: α = scale·(f − f*)/‖g‖².

    The distance to every minimiser shrinks at each step, on non-smooth functions too. At or
    below `f_min`, and where the gradient vanishes, the step is zero.

    >>> import jaxgd
    >>> print(jaxgd.solve(lambda x: abs(x - 3), jaxgd.gd(jaxgd.polyak(0)), x0=1.0, steps=1).x)
    3.0
    """

    f_min: Scalar = eqx.field(default=0.0, converter=partial(checks.scalar, "f_min"))
    scale: Scalar = eqx.field(default=1.0, converter=partial(checks.scalar, "scale"))

    def choose(self, path: Path, state: Any) -> Choice:
        value, real = path.oracle.here.value, path.oracle.real
        gap = jnp.maximum(value - jnp.asarray(self.f_min, value.dtype), 0)
        return Choice(path.polyak_size(real(self.scale) * real(gap)))


class ExactStep(StepRule):
    """The step to the lowest point of a quadratic along the direction d: α = gᵀd/dᵀHd.

    With gradient descent the gap shrinks by at least ((κ − 1)/(κ + 1))² a step. It fails where
    the curvature is not positive.

    >>> import jaxgd
    >>> print(jaxgd.solve(jaxgd.quadratic([4], [8]), jaxgd.gd(jaxgd.exact_step()), steps=1).x)
    [2.]
    """

    def choose(self, path: Path, state: Any) -> Choice:
        if not isinstance(path, Ray) or path.oracle.is_restricted:
            raise ValueError("exact_step needs a straight path: use backtracking() or doubling()")
        length = trees.norm(path.direction)
        unit = trees.scale(1 / jnp.where(length > 0, length, 1), path.direction)
        curvature = trees.dot(unit, path.oracle.function.hvp(path.x, unit))
        size = trees.dot(path.oracle.true_grad, unit) / curvature / length
        return Choice(jnp.where(curvature > 0, size, 0), failed=(curvature <= 0) & (length > 0))


def horizon_step(R: Scalar, G: Scalar, T: int) -> Scalar:
    """R/(G√T): with it, T steps of `averaged(gd(...))` leave a gap of at most RG/√T.

    That holds on any convex function with ‖x₀ − x*‖ ≤ R and subgradients of norm at most G.
    """
    R, G = checks.at_least("R", R, 0), checks.positive("G", G)
    return R / (G * checks.whole_number("T", T, 1) ** 0.5)


polyak = Polyak
exact_step = ExactStep
