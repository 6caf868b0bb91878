"""The method that `solve` picks."""

import numpy as np

from jaxgd import checks, penalties, sets
from jaxgd.methods.base import Method
from jaxgd.methods.conjugate import ConjugateGradients
from jaxgd.methods.fista import Fista
from jaxgd.methods.lagged_newton import LaggedNewton
from jaxgd.methods.lbfgs import LBFGS
from jaxgd.methods.modifiers import Preconditioned
from jaxgd.methods.newton import Newton
from jaxgd.oracle import MAX_FACTORED_DIM
from jaxgd.preconditioners import Jacobi
from jaxgd.problems.base import Problem
from jaxgd.problems.logistic import Logistic
from jaxgd.problems.matrices import Operator
from jaxgd.problems.quadratic import Quadratic
from jaxgd.problems.training import Training
from jaxgd.problems.vector import VectorProblem

# Methods are immutable, and building one takes longer than a small solve.
_LBFGS, _FISTA, _NEWTON, _CG = LBFGS(), Fista(), Newton(), ConjugateGradients()
_JACOBI_CG, _LAGGED_NEWTON = Preconditioned(_CG, Jacobi()), LaggedNewton()


def default_method(problem: Problem, restriction: object = None) -> Method:
    """The best method for a problem, which is yet to be given its constraint or penalty."""
    if isinstance(problem, Training):
        raise TypeError("training has no default method: pass one, such as optax.adam(1e-3)")
    if restriction is not None:
        return _LBFGS if isinstance(restriction, sets.Box | penalties.ElasticNet) else _FISTA
    if isinstance(problem, Logistic) and problem.x0.size <= MAX_FACTORED_DIM:
        # With no ridge the data may be separable, and it takes exact Newton steps to prove that.
        ridged = not checks.is_traced(problem.ridge) and np.asarray(problem.ridge).any()
        return _LAGGED_NEWTON if ridged else _NEWTON
    if isinstance(problem, Quadratic):
        if isinstance(problem.matrix, Operator):
            return _CG
        if not problem.is_diagonal and problem.x0.size > MAX_FACTORED_DIM:
            return _JACOBI_CG
    return _NEWTON if isinstance(problem, VectorProblem) else _LBFGS
