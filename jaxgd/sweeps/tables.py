"""Many problems or methods as one pytree, in which only the leaves that vary are stacked.

Data that all of them share therefore exists once, and runs that share a matrix go through one
matrix product.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd import checks, trees


class Column(NamedTuple):
    """A leaf that varies, with a row for each setting."""

    rows: Any


def _is_column(node: Any) -> bool:
    return isinstance(node, Column)


def unzip(table: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The table's columns, and a function that makes one object from a value for each."""
    nodes, treedef = jax.tree.flatten(table, is_leaf=_is_column)

    def assemble(values: list[Any]) -> Any:
        supply = iter(values)
        return jax.tree.unflatten(
            treedef, [next(supply) if _is_column(node) else node for node in nodes]
        )

    return [node.rows for node in nodes if _is_column(node)], assemble


def map_rows(fn: Callable[[Any], Any], table: Any) -> Any:
    """The table of `fn(row)`. It runs eagerly, so a new `fn` recompiles nothing."""
    columns, assemble = unzip(table)
    if not columns:
        return fn(table)
    results = []

    def varying(values: list[Any]) -> list[Any]:
        result = fn(assemble(values))
        results.append(jax.tree.map(lambda x: Column(0) if checks.is_traced(x) else x, result))
        return list(filter(checks.is_traced, jax.tree.leaves(result)))

    stacked = jax.vmap(varying)(columns)
    return unzip(results[0])[1]([Column(rows) for rows in stacked])


def row(table: Any, index: Any) -> Any:
    columns, assemble = unzip(table)
    return assemble([rows[index] for rows in columns])


def on_host(table: Any, count: int) -> Any:
    """Every numeric leaf as a NumPy array with `count` rows; shared ones are not copied."""

    def stacked(node: Any) -> Any:
        if _is_column(node):
            return np.asarray(node.rows)
        return np.broadcast_to(node, (count, *np.shape(node))) if trees.is_number(node) else node

    return jax.tree.map(stacked, table, is_leaf=_is_column)
