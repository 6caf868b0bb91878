"""The protocol that every method follows."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import optax
from jax import Array

from jaxgd import trees
from jaxgd.oracle import Evaluation, Oracle
from jaxgd.penalties import Penalty
from jaxgd.preconditioners import Preconditioner
from jaxgd.sets import Constraint
from jaxgd.trees import Params, Scalar

_PROMISES = ("rotation_equivariant", "geometric_modes", "projects", "takes_penalty", "active_set")


class Trials(NamedTuple):
    """How often a step evaluated the function and its gradient."""

    values: Array | int = 0
    gradients: Array | int = 0


class Step(NamedTuple):
    """The outcome of one step. Give `increment` or `point`.

    Attributes:
        increment: what to add to x.
        state: the method's state for the next step.
        point: the next x, for methods where adding an increment would lose it to rounding.
        failed: true if no acceptable step was found; the run then ends as `STALLED`.
        evaluation: the value and gradient at the next x, if the step has them already.
        trials: the evaluations made by the step, that one included; the engine adds its own.
    """

    increment: Params = None
    state: Any = ()
    point: Params = None
    failed: Array | None = None
    evaluation: Evaluation | None = None
    trials: Trials | None = None

    def applied_to(self, x: Params) -> tuple[Params, Params]:
        """The next x, and the change that leads to it before it is rounded into x."""
        if self.point is None:
            change = trees.cast_like(self.increment, x)
            return optax.tree.add(x, change), change
        point = trees.cast_like(self.point, x)
        return point, optax.tree.sub(point, x)


class Recurrence(NamedTuple):
    """A method in closed form: x⁺ = x − gain·g + lag·g⁻ + momentum·(x − x⁻).

    At the start x⁻ = x and g⁻ = 0. With `chebyshev` = 1 these are the limits that Chebyshev's
    coefficients tend to, which determine all the earlier ones.

    Under a schedule each step has its own, which acts on optax's buffer t:
    t = g + momentum·t⁻ and x⁺ = x − gain·t + lag·t⁻. With constants the two forms agree.
    """

    gain: Any
    momentum: Any = 0.0
    lag: Any = 0.0
    chebyshev: Any = 0.0


class Method(trees.Module):
    """An update rule: an immutable pytree whose fields are its hyperparameters.

    `init` and `step` always see one run; `solve`, `sweep` and `as_optax` do the rest.

    >>> import jax, jax.numpy as jnp, jaxgd
    >>> class SignDescent(jaxgd.Method):
    ...     step_size: float
    ...     def step(self, x, state, oracle):
    ...         down = jax.tree.map(lambda g: -self.step_size * jnp.sign(g), oracle.grad)
    ...         return jaxgd.Step(increment=down)
    >>> print(jaxgd.solve(lambda x: x**2, SignDescent(0.25), x0=1.0, tol=1e-6).steps)
    4

    The first five attributes are promises about `step`. A subclass that rewrites `step` has them
    reset to false, unless it sets them itself.

    Attributes:
        rotation_equivariant: rotating the problem rotates the iterates and changes nothing
            else, so a dense quadratic may be run in its eigenbasis.
        geometric_modes: on a quadratic, every step multiplies each eigenmode by a constant,
            so ‖g‖ is log-convex in the step and cannot dip unseen between two checks.
        projects: `step` applies `oracle.constraint`, and has the right fixed point with any.
        takes_penalty: likewise for `oracle.penalty`, through `oracle.prox`.
        active_set: `step` handles a box and an elastic net itself, and nothing else.
        own_geometry: it rescales the gradient in a way that no modifier may disturb.
        has_linear_rate: false spares the steps that measuring a rate takes.
    """

    rotation_equivariant: ClassVar[bool] = False
    geometric_modes: ClassVar[bool] = False
    projects: ClassVar[bool] = False
    takes_penalty: ClassVar[bool] = False
    active_set: ClassVar[bool] = False
    own_geometry: ClassVar[bool] = False
    has_linear_rate: ClassVar[bool] = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for promise in _PROMISES:
            if "step" in vars(cls) and promise not in vars(cls):
                setattr(cls, promise, False)

    def check_start(self, x: Params) -> None:
        """Raise if the method cannot start from this point, which the user gave."""

    def start(self, x: Params, given: bool) -> Params:
        """Where to start, given the problem's x₀ and whether the user chose it."""
        return x

    def feasible_set(self) -> Constraint | None:
        """The set that the iterates stay in. It decides what counts as stationary."""
        return None

    def added_penalty(self) -> Penalty | None:
        """What the method adds to the objective. It too decides what counts as stationary."""
        return None

    def preconditioner(self) -> Preconditioner | None:
        """The M whose product with the Hessian `recurrence` acts on."""
        return None

    def init(self, x: Params, oracle: Oracle) -> Any:
        """The state before the first step."""
        return ()

    @abc.abstractmethod
    def step(self, x: Params, state: Any, oracle: Oracle) -> Step:
        """One update."""

    def checked_step(self, x: Params, state: Any, oracle: Oracle) -> Step:
        """`step`, with a clear error if it returns the wrong thing."""
        step = self.step(x, state, oracle)
        if not isinstance(step, Step) or (step.increment is None) == (step.point is None):
            raise TypeError(
                f"{type(self).__name__}.step must return a jaxgd.Step "
                "with either an increment or a point"
            )
        return step

    def recurrence(self) -> Recurrence | None:
        """The closed form, if there is one.

        Write it without calling the code of `step`, or one bug will sit on both sides of
        `assert_contraction`. A sweep calls it with an array in every hyperparameter.
        """
        return None

    def recurrences(self, count: int) -> Recurrence | None:
        """Under a schedule, the closed forms of the first `count` steps, along a last axis."""
        return None

    @property
    def repeats_after(self) -> int | None:
        """The period of its schedule: 1 without a schedule, and None if it never repeats."""
        return 1

    @property
    def is_linear(self) -> bool:
        """Whether it has a `recurrence`."""
        return self.recurrence() is not None

    @classmethod
    def tuned(cls, mu: Scalar, L: Scalar) -> Self:
        """The fastest setting for a quadratic with eigenvalues in [mu, L]."""
        raise TypeError(f"{cls.__name__} has no closed-form tuning")

    def as_optax(self) -> optax.GradientTransformationExtraArgs:
        """This method as an optax transformation.

        Its `update` takes `value` and `value_fn` for methods that need them, and ignores
        any other extra argument.
        """
        from jaxgd.methods.optax_bridge import to_optax  # noqa: PLC0415 (it subclasses Method)

        return to_optax(self)
