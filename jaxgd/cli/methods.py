"""The methods that the commands offer. `jaxgd` loads lazily, so the tables cost no import."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jaxgd


class Candidate(NamedTuple):
    build: Callable[[float, float], Any]  # from the extreme eigenvalues μ and L
    needs: Literal["nothing", "curvature", "quadratic"] = "nothing"


COMPARED = {
    "gd": Candidate(lambda mu, L: jaxgd.tuned(jaxgd.gd, mu, L), "curvature"),
    "backtracking": Candidate(lambda mu, L: jaxgd.gd(jaxgd.backtracking())),
    "nesterov": Candidate(
        lambda mu, L: jaxgd.tuned(jaxgd.nesterov, mu, L, textbook=True), "curvature"
    ),
    "heavy_ball": Candidate(lambda mu, L: jaxgd.tuned(jaxgd.heavy_ball, mu, L), "quadratic"),
    "chebyshev": Candidate(lambda mu, L: jaxgd.chebyshev(mu, L), "quadratic"),
    "fista": Candidate(lambda mu, L: jaxgd.fista()),
    "cg": Candidate(lambda mu, L: jaxgd.cg(), "quadratic"),
    "lbfgs": Candidate(lambda mu, L: jaxgd.lbfgs()),
    "newton": Candidate(lambda mu, L: jaxgd.newton()),
}
"""What `compare` runs. A row here is all that a new method needs."""

SWEPT = {"gd": "Gradient descent", "heavy_ball": "Heavy ball", "nesterov": "Nesterov"}
"""The constructors that `sweep` offers, and their titles."""
