"""The variables that descent can be run in, and how the problem looks in each."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxgd.diagnosis.survey import Survey
from jaxgd.problems.base import Problem


class Route(NamedTuple):
    """Descent on `problem` in the variables x/scales."""

    name: str
    problem: Problem
    scales: np.ndarray
    eigenvalues: np.ndarray  # at the solution, increasing, less the flat directions
    L: float  # the greatest curvature, at the start or at the solution
    errors: np.ndarray | None = None  # of the start, along each eigenvector
    minimiser: np.ndarray | None = None  # the nearest one

    @property
    def mu(self) -> float:
        return float(self.eigenvalues[0])


def routes(problem: Problem, found: Survey) -> Iterator[Route]:
    """As given first. There are none without a minimum to go to."""
    ones, start, bowl = np.ones(problem.x0.size), found.start, found.bowl
    if start is None and found.eigenvalues[0] > 0:
        yield Route("as given", problem, ones, found.eigenvalues, float(found.eigenvalues[-1]))
    if start is None or bowl is None or not bowl.root.rank:
        return

    def route(name: str, problem: Problem, scales: np.ndarray, basis: np.ndarray) -> Route:
        left, values, right = bowl.root.in_basis(basis).decomposed()
        errors = bowl.residual @ left / values
        minimiser = np.asarray(problem.x0, float) - scales * (errors @ right)
        L = max(values[0] ** 2, start.in_basis(basis).eigenvalues()[-1])
        return Route(name, problem, scales, values[::-1] ** 2, float(L), errors[::-1], minimiser)

    yield route("as given", problem, ones, np.diag(ones))
    if found.standard is not None:
        yield route("standardized", found.standard[0], ones, found.standard[1])
    if found.eigenvalues[0] >= 0 and start.rank:  # else the diagonal at the start is no guide
        sizes = np.linalg.norm(start.matrix, axis=0)
        scales = 1 / np.where(sizes > 0, sizes, sizes.max())
        yield route("Jacobi", problem, scales, np.diag(scales))
