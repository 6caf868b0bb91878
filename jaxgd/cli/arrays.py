"""Numbers from .npz and Matrix Market files."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.io
import scipy.sparse

from jaxgd.cli.tables import Table, find_name

_MOST_ROWS = 2**24


class System(NamedTuple):
    A: Any
    b: np.ndarray | None = None


def read_matrix_market(path: Path) -> System:
    rows, columns = scipy.io.mminfo(path)[:2]
    if rows != columns:
        raise ValueError(f"the matrix must be square, not {rows} × {columns}")
    if rows > _MOST_ROWS:
        raise ValueError(f"the matrix has {rows:,} rows; the limit is {_MOST_ROWS:,}")
    return System(scipy.io.mmread(path, spmatrix=False))


def read_npz(path: Path, target: str | None, features: Sequence[str] | None) -> Table | System:
    """Arrays X and y, or those named; else A and perhaps b, or one matrix that SciPy saved."""
    if not zipfile.is_zipfile(path):
        raise ValueError("this is not an .npz archive; write it with numpy.savez")
    with np.load(path, allow_pickle=False) as arrays:
        names = arrays.files
        if target is None and {"format", "shape", "data"} <= set(names):
            return System(scipy.sparse.load_npz(path))
        if target is None and "A" in names and "y" not in names:
            return System(arrays["A"], arrays.get("b"))
        target = names[find_name(names, target or "y", "array")]
        chosen = [names[find_name(names, name, "array")] for name in features or ["X"]]
        y, blocks = arrays[target], [arrays[name] for name in chosen]
    columns = []
    for name, block in zip(chosen, blocks, strict=True):
        if block.ndim not in (1, 2) or block.shape[:1] != y.shape[:1]:
            raise ValueError(
                f"{name!r} must have a row for each entry of {target!r}, but their shapes are "
                f"{block.shape} and {y.shape}"
            )
        columns += [name] if block.ndim == 1 else [f"{name}[{i}]" for i in range(block.shape[1])]
    return Table(np.column_stack(blocks), y, columns, target)
