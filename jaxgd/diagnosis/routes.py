"""The variables that descent can be run in, and how the problem looks in each."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxgd.diagnosis.survey import Survey


class Route(NamedTuple):
    """Descent on the problem, standardized if so named, in its variables divided by `scales`."""

    name: Literal["as given", "standardized", "Jacobi"]
    scales: np.ndarray
    eigenvalues: np.ndarray  # at the solution, increasing, less the flat directions
    L: float  # the greatest curvature, at the start or at the solution
    modal_errors: np.ndarray | None = None  # of the start, along each eigenvector
    error: np.ndarray | None = None  # the start less the nearest minimiser

    @property
    def mu(self) -> float:
        return float(self.eigenvalues[0])


def routes(found: Survey, unknowns: int) -> Iterator[Route]:
    """As given first. There are none without a minimum to go to."""
    ones, start, bowl = np.ones(unknowns), found.start, found.bowl
    if start is None and found.obstacle is None and found.eigenvalues[0] > 0:
        yield Route("as given", ones, found.eigenvalues, float(found.eigenvalues[-1]))
    if start is None or bowl is None or not bowl.root.rank:
        return

    def route(name: Any, scales: np.ndarray, basis: np.ndarray) -> Route:
        left, values, right = bowl.root.in_basis(basis).decomposed()
        errors = bowl.residual @ left / values
        L = float(max(values[0] ** 2, start.in_basis(basis).eigenvalues()[-1]))
        return Route(name, scales, values[::-1] ** 2, L, errors[::-1], scales * (errors @ right))

    yield route("as given", ones, np.diag(ones))
    if found.basis is not None:
        yield route("standardized", ones, found.basis)
    if found.eigenvalues[0] >= 0 and start.rank:  # else the diagonal at the start is no guide
        sizes = np.linalg.norm(start.matrix, axis=0)
        scales = 1 / np.where(sizes > 0, sizes, sizes.max())
        yield route("Jacobi", scales, np.diag(scales))
