"""JAX optimizers, fast sweeps over their settings, and rates checked against eigenvalues."""

from jaxgd import sets, theory
from jaxgd.methods.base import Method, Recurrence, Step, Trials
from jaxgd.methods.chebyshev import chebyshev
from jaxgd.methods.gradient import gd
from jaxgd.methods.line_search import backtracking, doubling
from jaxgd.methods.mirror import eg_pm, entropic, hadamard
from jaxgd.methods.modifiers import averaged, preconditioned, projected
from jaxgd.methods.momentum import heavy_ball, nesterov
from jaxgd.methods.newton import newton
from jaxgd.methods.step_rules import exact_step, horizon_step, polyak
from jaxgd.oracle import Evaluation, Oracle
from jaxgd.problems.base import Problem
from jaxgd.problems.least_squares import least_squares, linear_system
from jaxgd.problems.logistic import logistic
from jaxgd.problems.objective import objective
from jaxgd.problems.quadratic import conditioned_quadratic, quadratic
from jaxgd.problems.standardize import standardize
from jaxgd.solver.options import History
from jaxgd.solver.solution import Solution
from jaxgd.solver.solve import solve
from jaxgd.status import Status
from jaxgd.sweeps.sweep import sweep
from jaxgd.testing import (
    assert_average_gap,
    assert_bregman_decrease,
    assert_contraction,
    assert_descent_lemma,
    assert_smooth,
)
from jaxgd.theory import predict_rate, tuned
from jaxgd.theory.spectra import spectrum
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
    "assert_average_gap",
    "assert_bregman_decrease",
    "assert_contraction",
    "assert_descent_lemma",
    "assert_smooth",
    "averaged",
    "backtracking",
    "chebyshev",
    "conditioned_quadratic",
    "doubling",
    "eg_pm",
    "entropic",
    "exact_step",
    "gd",
    "hadamard",
    "heavy_ball",
    "horizon_step",
    "landmarks",
    "least_squares",
    "linear_system",
    "logistic",
    "nesterov",
    "newton",
    "objective",
    "polyak",
    "preconditioned",
    "predict_rate",
    "projected",
    "quadratic",
    "sets",
    "solve",
    "spectrum",
    "standardize",
    "sweep",
    "theory",
    "tuned",
]
