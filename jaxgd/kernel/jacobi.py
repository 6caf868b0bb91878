"""The eigenvalues of a small symmetric matrix, from operations that a kernel has.

The default test of convergence needs them. A loop's body is one round of Jacobi rotations, or one
pass of a sort, so the code grows only with the square of the size.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_MOST_SWEEPS = 30  # about seven are usual


def eigh(matrix: Array) -> tuple[Array, Array]:
    """The eigenvectors as columns, and the eigenvalues in rising order, of a lower triangle."""
    size, matrix = len(matrix), _mirrored(matrix)
    even, largest = size + size % 2, abs(matrix).max()
    negligible = float(jnp.finfo(matrix.dtype).eps / even) * largest

    def is_coupled(carry: tuple[Array, Array, Array]) -> Array:
        sweeps, matrix, _ = carry
        couplings = matrix[np.tril_indices(even, -1)]
        return (sweeps < _MOST_SWEEPS) & jnp.any(abs(couplings) > negligible)

    def sweep(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Its rounds bring each row back to its place, so that any padding is last again."""
        matrix, rows = lax.fori_loop(1, even, lambda _, pair: _round(*pair), carry[1:])
        return carry[0] + 1, matrix, rows

    first = jnp.int32(0), jnp.pad(matrix, (0, even - size)), jnp.eye(even, size, dtype=matrix.dtype)
    _, matrix, rows = lax.while_loop(is_coupled, sweep, first)
    table = _sorted(jnp.column_stack([rows, jnp.diagonal(matrix)])[:size])
    table = jnp.where(jnp.isfinite(largest), table, jnp.nan)
    return table[:, :-1].T, table[:, -1]


def _mirrored(matrix: Array) -> Array:
    return jnp.where(np.tri(len(matrix), dtype=bool), matrix, matrix.T)


def _round(matrix: Array, rows: Array) -> tuple[Array, Array]:
    """Uncouple each row of the upper half from its partner in the lower, and change partners."""
    matrix, half = _mirrored(matrix), len(matrix) // 2
    upper, lower = np.arange(half), np.arange(half, 2 * half)
    first, second, coupling = matrix[upper, upper], matrix[lower, lower], matrix[lower, upper]
    ratio = (second / 2 - first / 2) / coupling
    tangent = jnp.where(ratio < 0, -1, 1) / (abs(ratio) + jnp.sqrt(ratio**2 + 1))
    tangent = jnp.where(coupling == 0, 0, tangent)
    cosine = lax.rsqrt(tangent**2 + 1)[:, None]
    sine = tangent[:, None] * cosine

    def rotated(rows: Array) -> Array:
        top, bottom = rows[:half], rows[half:]
        return jnp.concatenate([cosine * top - sine * bottom, sine * top + cosine * bottom])

    # Within each pair the result is known, with less rounding than the products have.
    matrix = rotated(rotated(matrix).T).at[lower, upper].set(0).at[upper, lower].set(0)
    matrix = matrix.at[upper, upper].set(first - tangent * coupling)
    matrix = matrix.at[lower, lower].set(second + tangent * coupling)
    # As in a tournament, the first row stays and the others move on round a circle.
    circle, order = np.r_[upper[1:], lower[::-1]], np.arange(2 * half)
    order[circle] = np.roll(circle, 1)
    return matrix[order][:, order], rotated(rows)[order]


def _sorted(table: Array) -> Array:
    """The rows in the order of their last entries, by a bubble sort."""

    def one_pass(table: Array) -> Array:
        rows = list(table)
        for i in range(len(rows) - 1):
            pair = rows[i], rows[i + 1]
            swap = pair[0][-1] > pair[1][-1]
            rows[i], rows[i + 1] = jnp.where(swap, *pair[::-1]), jnp.where(swap, *pair)
        return jnp.stack(rows)

    return lax.while_loop(lambda table: jnp.any(table[:-1, -1] > table[1:, -1]), one_pass, table)
