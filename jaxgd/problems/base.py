"""What every problem provides."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import optax
from jax import Array

from jaxgd import trees
from jaxgd.krylov import Correction
from jaxgd.oracle import Evaluation, Function
from jaxgd.trees import Params

MAX_EIGENBASIS_DIM = 2048
"""Beyond this many unknowns an eigendecomposition costs more than most sweeps."""


class Modes(NamedTuple):
    """All that theory needs to know about a quadratic and its start.

    Attributes:
        eigenvalues: of the Hessian.
        gradient: the starting gradient along each eigenvector; 0 for an absent mode.
        start_norm: ‖x₀‖.
        data_norm: the size of the constant term of the gradient, which scales its rounding.
        epsilon: the machine epsilon of the problem's dtype.
        coupled: the Hessian is not diagonal, so rounding leaks into absent modes.
        error: how far the modes are from the problem itself; see `quadratic.mode_error`.
    """

    eigenvalues: Any
    gradient: Any
    start_norm: Any
    data_norm: Any
    epsilon: Any
    coupled: Any
    error: Any


class Eigenbasis(NamedTuple):
    """A quadratic rewritten as a diagonal one in z, where x = vectors @ z."""

    problem: "Problem"
    vectors: Array | None  # None: it was diagonal already
    modes: Modes


class Attainment(NamedTuple):
    """What a point shows about whether there is a minimiser at all."""

    likely: Array  # there is one, unless `escape` is a direction that no restriction blocks
    escape: Params  # a direction in which f falls for ever; zero if none was found


class Problem(Function):
    """A function with a starting point. `problem(x)` is its value.

    Attributes:
        x0: the start.
        minimiser: the solution, where it is known; the metrics "distance" and "gap" need it.
        rotation: of a problem in an eigenbasis, the way back to the unknowns that the default
            test judges one by one.
        start_given: false if x0 is only a default, which a method may replace.
        may_lack_minimiser: a small gradient proves nothing until `attainment` agrees.
        takes_minimiser: `minimiser` was given by the user, so it is taken to allow for any
            constraint or penalty.
    """

    x0: Params
    minimiser: Params = eqx.field(default=None, kw_only=True)
    rotation: Array | None = eqx.field(default=None, kw_only=True)
    start_given: bool = eqx.field(default=True, kw_only=True, static=True)

    may_lack_minimiser: ClassVar[bool] = False
    takes_minimiser: ClassVar[bool] = False

    @property
    def is_convex(self) -> bool:
        """Whether the function is known to be convex wherever its Hessian is semidefinite."""
        return self.is_quadratic or self.may_lack_minimiser

    def __call__(self, x: Params) -> Array:
        return self.value(self.params(x))

    def params(self, x: Params) -> Params:
        """The part of x that is optimised, in the form that `value` and `evaluate` take."""
        return x

    @property
    def start(self) -> Params:
        """The `params` of `x0`."""
        return self.x0

    def reported(self, params: Params) -> Params:
        """`params` in the user's units."""
        return params

    def restore(self, params: Params) -> Params:
        """`reported` parameters with the parts of x that are not optimised."""
        return params

    def auxiliary(self, params: Params) -> Any:
        """What the function returns beside its value, if anything."""
        return None

    def evaluate_with_aux(self, x: Params) -> tuple[Evaluation, Any]:
        return self.evaluate(x), None

    @property
    def changes_units(self) -> bool:
        """Whether `reported` does anything."""
        return False

    def attainment(self, x: Params, correction: Callable[[Array], Correction]) -> Attainment:
        """`correction(wanted)` gives the Newton correction at x, at no cost unless `wanted`."""
        raise NotImplementedError

    @property
    def is_deterministic(self) -> bool:
        """False if the value depends on random keys, so that no gradient can show a minimiser."""
        return True

    @property
    def model_state(self) -> Any:
        """What a model carries along without its being optimised, if anything."""
        return None

    def for_step(self, step: Array) -> "Problem":
        """The function that this step sees."""
        return self

    @property
    def batch_size(self) -> int | None:
        """The rows that a step sees, if it sees only some."""
        return None

    @property
    def source(self) -> Any:
        """The `batches.Source` from which the host must feed a run, if any."""
        return None

    def sampled(self) -> Self:
        """The problem as a run is judged on it: on a sample, if it has much data."""
        return self

    def traced(self, x: Params = None) -> "Problem":
        """The same problem with the user's functions traced, for `params` like x or the start.

        It does not `restore` the parts of x that are not optimised.
        """
        return self

    def starting_at(self, x0: Params) -> Self:
        """The same problem with another start."""
        return dataclasses.replace(self, x0=x0, start_given=True)

    def with_minimiser(self) -> Self:
        """The same problem with `minimiser` filled in."""
        if self.minimiser is None:
            raise ValueError(
                'the metric "distance" or "gap" needs a known solution: pass minimiser= to '
                "jaxgd.objective"
            )
        return self

    def gap(self, x: Params) -> Array:
        """f(x) − f(x*). On a quadratic it is ½eᵀHe for the error e, where nothing cancels."""
        best = self.params(self.minimiser)
        if not self.is_quadratic:
            return self.value(x) - self.value(best)
        error = optax.tree.sub(x, best)
        return trees.dot(error, self.hvp(x, error)) / 2

    @property
    def is_diagonal(self) -> bool:
        """Whether this is a quadratic with a diagonal Hessian, whose steps cost next to nothing."""
        return False

    def eigenbasis(self) -> Eigenbasis | None:
        """The diagonal form of a quadratic of moderate size; None for any other problem."""
        return None


def require_problem(problem: Any) -> Problem:
    """For an argument that a plain function cannot stand for."""
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a jaxgd problem, such as an objective, not {problem!r}")
    return problem
