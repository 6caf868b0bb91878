"""How the error x − x*, the gap f − f* and the gradient of a quadratic bound one another."""

from typing import Any

from jaxgd import checks
from jaxgd.theory.rates import as_eigenvalues, namespace
from jaxgd.trees import Scalar


def gap_bounds(error_norm: Any, mu: Scalar, L: Scalar) -> tuple[Any, Any]:
    """The least and greatest gap at a given distance from the minimiser: μ‖e‖²/2 and L‖e‖²/2."""
    mu, L = checks.curvature_range(mu, L)
    return mu * error_norm**2 / 2, L * error_norm**2 / 2


def error_bound(grad_norm: Any, mu: Scalar) -> Any:
    """A certificate: the distance to the minimiser is at most ‖g‖/μ."""
    return grad_norm / checks.at_least("mu", mu, 0, strictly=True)


def gap_after(gap: Any, rate: Any, steps: Any) -> Any:
    """The most that gradient descent with contraction factor `rate` leaves of a gap."""
    return gap * rate ** (2 * steps)


def descent_angle(eigenvalues: Any, error: Any) -> Any:
    """The angle in radians between −g and the way to the minimiser, given the modal errors."""
    xp = namespace(eigenvalues, error)
    error = xp.asarray(error, float)
    grad = as_eigenvalues(eigenvalues) * error
    grad, error = grad / xp.linalg.norm(grad), error / xp.linalg.norm(error)
    return 2 * xp.arctan2(xp.linalg.norm(grad - error), xp.linalg.norm(grad + error))
