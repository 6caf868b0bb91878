"""How much memory arrays take, and how much is free."""

from typing import Any

import jax
import psutil

NEGLIGIBLE_BYTES = 2**26
"""Up to here, asking what is free costs more than it can save."""


def nbytes(tree: Any) -> int:
    """Of arrays, or of their shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def free_bytes(device: Any = None) -> int:
    """On a device that has memory of its own, or else on the host."""
    stats = None if device is None else device.memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return psutil.virtual_memory().available
