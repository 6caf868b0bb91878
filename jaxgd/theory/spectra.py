"""The eigenvalues that a method sees in a problem."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd import trees
from jaxgd.preconditioners import Preconditioner, as_preconditioner
from jaxgd.problems.base import MAX_EIGENBASIS_DIM, Modes, Problem
from jaxgd.problems.quadratic import ConstantHessian, modes_of
from jaxgd.trees import Params, matmul


class Spectrum(NamedTuple):
    """The eigenvalues of a Hessian, in increasing order."""

    eigenvalues: Array

    @property
    def min(self) -> Array:
        return self.eigenvalues[0]

    @property
    def max(self) -> Array:
        return self.eigenvalues[-1]

    @property
    def kappa(self) -> Array:
        """The condition number; infinite unless the Hessian is positive definite."""
        return jnp.where(self.min > 0, self.max / self.min, jnp.inf)


def spectrum(problem: Problem, x: Params = None, *, preconditioner: Any = None) -> Spectrum:
    """The eigenvalues of the Hessian H at `x`, or at the start; with a preconditioner, of MH.

    It forms the Hessian, so a problem that is not diagonal may have at most 2,048 unknowns.

    >>> import jaxgd
    >>> print(jaxgd.spectrum(jaxgd.quadratic([[3, 1], [1, 3]])).kappa.round(6))
    2.0
    """
    basis = problem.eigenbasis() if preconditioner is None else None
    if basis is not None:
        return Spectrum(jnp.sort(basis.modes.eigenvalues))
    point = problem.start if x is None else problem.params(x)
    if trees.size(point) > MAX_EIGENBASIS_DIM:
        raise ValueError(
            f"problem has {trees.size(point):,} unknowns; the limit is {MAX_EIGENBASIS_DIM:,}"
        )
    hessian = problem.hessian(point)
    if preconditioner is not None:
        hessian = _congruent(hessian, problem, as_preconditioner(preconditioner))[0]
    return Spectrum(jnp.linalg.eigvalsh(hessian))


def _congruent(
    hessian: Array, problem: Problem, preconditioner: Preconditioner
) -> tuple[Array, Array]:
    """CᵀHC and C, where M = CCᵀ."""
    factor = jnp.linalg.cholesky(preconditioner.matrix(problem.start, problem))
    return matmul(factor.T, matmul(hessian, factor)), factor


def modes_under(
    problem: Problem, preconditioner: Preconditioner | None
) -> tuple[Modes | None, Array | None]:
    """The modes of a run on a quadratic and, if preconditioned, their directions as columns."""
    if preconditioner is None:
        basis = problem.eigenbasis()
        return None if basis is None else basis.modes, None
    if not isinstance(problem, ConstantHessian) or problem.x0.size > MAX_EIGENBASIS_DIM:
        return None, None
    return _preconditioned_modes(problem, preconditioner)


@trees.jit
def _preconditioned_modes(problem: Problem, preconditioner: Preconditioner) -> tuple[Modes, Array]:
    x = problem.start
    hessian, factor = _congruent(problem.hessian(x), problem, preconditioner)
    eigenvalues, rotation = jnp.linalg.eigh(hessian)
    shapes = matmul(factor, rotation)
    gradient, at_zero = (matmul(problem.evaluate(point).grad, shapes) for point in (x, 0 * x))
    modes = modes_of(eigenvalues, gradient, jnp.linalg.solve(shapes, x), trees.norm(at_zero), 1)
    # Rounding works entry by entry, so only what M does beyond rescaling them magnifies it.
    skew = jnp.linalg.cond(factor / jnp.linalg.norm(factor, axis=1, keepdims=True))
    return modes._replace(epsilon=modes.epsilon * skew**2), shapes
