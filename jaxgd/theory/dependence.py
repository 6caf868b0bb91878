"""Which inputs of a function each of its outputs is computed from, read off its jaxpr."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import Literal

Sources = frozenset[int]


def sources(fn: Callable[[list[Any]], list[Any]], inputs: list[Any]) -> list[Sources]:
    """For each output, the positions of its inputs. Loops and branches may add too many."""
    return _follow(jax.make_jaxpr(fn)(inputs), [frozenset([i]) for i in range(len(inputs))])


def _follow(closed: Any, given: list[Sources]) -> list[Sources]:
    known = dict(zip(closed.jaxpr.invars, given, strict=True))

    def read(variables: Iterable[Any]) -> list[Sources]:
        none: Sources = frozenset()
        return [none if isinstance(v, Literal) else known.get(v, none) for v in variables]

    for equation in closed.jaxpr.eqns:
        incoming = read(equation.invars)
        if equation.primitive.name == "jit":
            outgoing = _follow(equation.params["jaxpr"], incoming)
        else:
            outgoing = [frozenset().union(*incoming)] * len(equation.outvars)
        known.update(zip(equation.outvars, outgoing, strict=True))
    return read(closed.jaxpr.outvars)


def upstream(graph: Sequence[Sources], nodes: Iterable[int]) -> Sources:
    """`nodes` and all that reaches them when the function is applied again and again."""
    found = frozenset(nodes)
    while (wider := found.union(*(graph[node] for node in found))) != found:
        found = wider
    return found
