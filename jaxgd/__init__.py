"""JAX optimizers, fast sweeps over their settings, and rates checked against eigenvalues."""

from jaxgd import theory
from jaxgd.methods.base import Method, Recurrence, Step, Trials
from jaxgd.methods.gradient import gd
from jaxgd.methods.momentum import heavy_ball, nesterov
from jaxgd.oracle import Evaluation, Oracle
from jaxgd.problems.base import Problem
from jaxgd.problems.least_squares import least_squares
from jaxgd.problems.objective import objective
from jaxgd.problems.quadratic import conditioned_quadratic, quadratic
from jaxgd.solver.options import History
from jaxgd.solver.solution import Solution
from jaxgd.solver.solve import solve
from jaxgd.status import Status
from jaxgd.sweeps.sweep import sweep
from jaxgd.testing import assert_contraction
from jaxgd.theory import predict_rate, tuned
from jaxgd.tuning import landmarks

__all__ = [
    "Evaluation",
    "History",
    "Method",
    "Oracle",
    "Problem",
    "Recurrence",
    "Solution",
    "Status",
    "Step",
    "Trials",
    "assert_contraction",
    "conditioned_quadratic",
    "gd",
    "heavy_ball",
    "landmarks",
    "least_squares",
    "nesterov",
    "objective",
    "predict_rate",
    "quadratic",
    "solve",
    "sweep",
    "theory",
    "tuned",
]
