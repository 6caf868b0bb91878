"""Methods made from other methods."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxgd import penalties, sets, trees
from jaxgd.methods.base import Method, Recurrence, Step, Trials
from jaxgd.methods.optax_bridge import as_method
from jaxgd.oracle import Oracle
from jaxgd.preconditioners import Jacobi, Preconditioner, as_preconditioner
from jaxgd.trees import Params


class _Modifier(Method):
    """Whatever it does not change is the inner method's."""

    method: Method = eqx.field(converter=as_method)

    @property
    def own_geometry(self) -> bool:  # type: ignore[override]
        return self.method.own_geometry

    @property
    def has_linear_rate(self) -> bool:  # type: ignore[override]
        return self.method.has_linear_rate

    @property
    def repeats_after(self) -> int | None:
        return self.method.repeats_after

    def check_start(self, x: Params) -> None:
        self.method.check_start(x)

    def start(self, x: Params, given: bool) -> Params:
        return self.method.start(x, given)

    def feasible_set(self) -> sets.Constraint | None:
        return self.method.feasible_set()

    def added_penalty(self) -> penalties.Penalty | None:
        return self.method.added_penalty()

    def preconditioner(self) -> Preconditioner | None:
        return self.method.preconditioner()

    def init(self, x: Params, oracle: Oracle) -> Any:
        return self.method.init(x, oracle)

    def __check_init__(self) -> None:
        constraint, preconditioner = self.feasible_set(), self.preconditioner()
        if self.added_penalty() is not None and (constraint or preconditioner) is not None:
            raise ValueError(
                "a prox settles at the wrong point beside a constraint or a preconditioner; "
                "write the constraint into the prox of a penalties.custom"
            )
        if constraint is None or preconditioner is None:
            return
        if not (preconditioner.is_diagonal and isinstance(constraint, sets.Box)):
            raise ValueError(
                "a preconditioned step followed by a projection settles at the wrong point, "
                "unless the preconditioner is diagonal and the constraint is a box"
            )


class Projected(_Modifier):
    """A method kept inside a convex set: x⁺ = P(x − αg), from P(x₀).

    A projection moves no two points further apart, so gradient descent keeps its guarantees.
    Step rules test the projected point. The run stops on the part of the gradient that the set
    does not block.

    Attributes:
        constraint: one of `jaxgd.sets`, or a function that projects.

    >>> import jaxgd
    >>> method = jaxgd.projected(jaxgd.gd(0.5), jaxgd.sets.box(0, 2))
    >>> print(jaxgd.solve(jaxgd.quadratic([1, 1], [-1, 5]), method).x)
    [0. 2.]
    """

    constraint: sets.Constraint = eqx.field(converter=sets.custom)

    def __check_init__(self) -> None:
        name = type(self.method).__name__
        if self.method.active_set and isinstance(self.constraint, sets.Box):
            return
        if self.method.own_geometry or self.method.feasible_set() is not None:
            raise ValueError(
                f"{name} followed by a projection settles at the wrong point: it has a geometry "
                "or a constraint of its own. lbfgs takes a box, and fista any set"
            )
        if isinstance(self.method, Averaged):
            raise ValueError("project first: averaged(projected(method, constraint))")
        if not self.method.projects and not isinstance(self.constraint, sets.Box):
            raise ValueError(
                f"{name} may scale each entry differently, and a projection onto anything but a "
                "box would then settle at the wrong point; use gd, heavy_ball or nesterov"
            )

    def start(self, x: Params, given: bool) -> Params:
        return self.constraint(x)

    def feasible_set(self) -> sets.Constraint:
        return self.constraint

    def step(self, x: Params, state: Any, oracle: Oracle) -> Step:
        if x is None:
            raise ValueError("a projection needs the parameters: call update(grads, state, params)")
        step = self.method.step(x, state, dataclasses.replace(oracle, constraint=self.constraint))
        if self.method.projects or self.method.active_set:
            return step
        return step._replace(
            increment=None, point=self.constraint(step.applied_to(x)[0]), evaluation=None
        )


class Proximal(_Modifier):
    """A method for f + h, where the convex penalty h need not be smooth: x⁺ = prox(x − αg, α).

    Gradient descent and FISTA keep their guarantees. The run reports f + h, and stops on what
    the penalty leaves of the gradient.

    Attributes:
        penalty: one of `jaxgd.penalties`.

    >>> import jaxgd
    >>> method = jaxgd.proximal(jaxgd.gd(1), jaxgd.penalties.l1(2))
    >>> print(jaxgd.solve(jaxgd.quadratic([1, 1], [1, 5]), method).x)
    [0. 3.]
    """

    penalty: penalties.Penalty

    def __check_init__(self) -> None:
        if not isinstance(self.penalty, penalties.Penalty):
            raise TypeError(
                "penalty must be one of jaxgd.penalties, such as l1(weight) or "
                f"custom(value, prox), not {self.penalty!r}"
            )
        by_orthants = self.method.active_set and isinstance(self.penalty, penalties.ElasticNet)
        # A constraint is refused by the check that all modifiers share, which names the remedy.
        if not (self.method.takes_penalty or by_orthants or self.feasible_set()):
            raise ValueError(
                f"{type(self.method).__name__} followed by a prox settles at the wrong point; use "
                "gd, heavy_ball or fista, or lbfgs with l1 or elastic_net"
            )

    def added_penalty(self) -> penalties.Penalty:
        return self.penalty

    def step(self, x: Params, state: Any, oracle: Oracle) -> Step:
        if x is None:
            raise ValueError("a prox needs the parameters: call update(grads, state, params)")
        function = oracle.known_function
        penalty = self.penalty if function is None else function.adapt(self.penalty)
        return self.method.step(x, state, dataclasses.replace(oracle, penalty=penalty))


class PreconditionedState(NamedTuple):
    fitted: Params
    pending: Array | None  # optax's `init` cannot see the loss, so the first step fits
    method: Any


class Preconditioned(_Modifier):
    """A method that is given M·g in place of g, where M approximates the inverse Hessian.

    On a quadratic it behaves as on one with the eigenvalues of MH, which predictions use. The run
    still stops on ‖g‖.

    Attributes:
        M: "jacobi" for the inverse of the Hessian's diagonal at the start; a vector or a pytree
            for a diagonal; a symmetric positive definite matrix; or a function g ↦ Mg.

    >>> import jaxgd
    >>> method = jaxgd.preconditioned(jaxgd.gd(1), "jacobi")
    >>> print(jaxgd.solve(jaxgd.quadratic([1, 1024], [1, 1024]), method).steps)
    1
    """

    M: Preconditioner = eqx.field(default="jacobi", converter=as_preconditioner)

    def __check_init__(self) -> None:
        if self.method.own_geometry or self.method.preconditioner() is not None:
            raise ValueError(f"{type(self.method).__name__} rescales the gradient already")
        if isinstance(self.method, Averaged):
            raise ValueError("precondition first: averaged(preconditioned(method, M))")

    @property
    def projects(self) -> bool:  # type: ignore[override]
        return self.method.projects

    def preconditioner(self) -> Preconditioner:
        return self.M

    def recurrence(self) -> Recurrence | None:
        return self.method.recurrence()

    def recurrences(self, count: int) -> Recurrence | None:
        return self.method.recurrences(count)

    def init(self, x: Params, oracle: Oracle) -> PreconditionedState:
        inner = self.method.init(x, oracle)
        if isinstance(self.M, Jacobi) and oracle.known_function is None:
            return PreconditionedState(optax.tree.ones_like(x), jnp.asarray(True), inner)
        return PreconditionedState(self.M.fit(x, lambda: oracle.function), None, inner)

    def step(self, x: Params, state: PreconditionedState, oracle: Oracle) -> Step:
        fitted, pending, inner = state
        if pending is not None:
            fitted = lax.cond(
                pending, lambda: self.M.fit(x, lambda: oracle.function), lambda: state.fitted
            )
            pending = jnp.asarray(False)
        apply = partial(self.M.apply, fitted)
        scaled = dataclasses.replace(
            oracle, grad=apply(oracle.grad), unconditioned_grad=oracle.true_grad, precondition=apply
        )
        step = self.method.step(x, inner, scaled)
        return step._replace(state=PreconditionedState(fitted, pending, step.state))


class AveragedState(NamedTuple):
    iterate: Params
    steps: Array
    method: Any


class Averaged(_Modifier):
    """The mean of a method's iterates: after T steps, x is the mean of x₀ … x_{T−1}.

    With `gd(horizon_step(R, G, T))`, projected or not, the gap on a convex function is at most
    RG/√T. A step costs two gradients: one at the iterate, and one at the mean to judge it.

    >>> import jaxgd
    >>> print(jaxgd.solve(lambda x: x**2 / 2, jaxgd.averaged(jaxgd.gd(0.5)), x0=4.0, steps=2).x)
    3.0
    """

    @property
    def repeats_after(self) -> int:
        """The mean follows no schedule, whatever the iterates do."""
        return 1

    def init(self, x: Params, oracle: Oracle) -> AveragedState:
        constraint = self.feasible_set()
        x = x if constraint is None else constraint(x)
        return AveragedState(x, jnp.int32(0), self.method.init(x, oracle))

    def step(self, x: Params, state: AveragedState, oracle: Oracle) -> Step:
        iterate, count = state.iterate, optax.safe_increment(state.steps)
        value, grad = oracle.function.evaluate(iterate)
        step = self.method.step(
            iterate,
            state.method,
            dataclasses.replace(oracle, grad=grad, known_value=value, unconditioned_grad=None),
        )
        share = 1 / count.astype(trees.real_dtype(x))
        return Step(
            increment=trees.scale(share, optax.tree.sub(iterate, x)),
            state=AveragedState(step.applied_to(iterate)[0], count, step.state),
            failed=step.failed,
            trials=jax.tree.map(lambda n: n + 1, step.trials or Trials()),
        )


projected = Projected
proximal = Proximal
preconditioned = Preconditioned
averaged = Averaged
