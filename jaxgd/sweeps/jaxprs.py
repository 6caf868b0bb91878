"""What a traced function holds, in its loops and calls too."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal


def _nested(jaxpr: Any) -> Iterator[Any]:
    yield jaxpr
    for equation in jaxpr.eqns:
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from _nested(inner)


def arrays_made(jaxpr: Any) -> list[Any]:
    """The type of every intermediate result."""
    return [v.aval for part in _nested(jaxpr) for equation in part.eqns for v in equation.outvars]


def constants(jaxpr: Any) -> Iterator[Any]:
    """The data that it closes over, which the text of its code may leave out."""
    for part in _nested(jaxpr):
        yield from getattr(part, "consts", ())
        inputs = (variable for equation in part.eqns for variable in equation.invars)
        yield from (v.val for v in inputs if isinstance(v, Literal) and np.ndim(v.val))
