"""Numbers from .npz, Matrix Market and LIBSVM files."""

import io
import re
import zipfile
from typing import Any, NamedTuple

import numpy as np
import scipy.io
import scipy.sparse

from jaxgd.cli.tables import Table, Wanted, find_name

_FORTRAN_EXPONENT = re.compile(rb"[dD](?=[-+]?\d)")
_ABOVE_ENTRIES = re.compile(rb"(\s*%.*\n)*\s*.*")  # the comments and the line of sizes
_MOST_ROWS = 2**24


class System(NamedTuple):
    A: Any
    b: np.ndarray | None = None


def read_matrix_market(content: bytes) -> System:
    content = _FORTRAN_EXPONENT.sub(b"e", content).rstrip() + b"\n"
    rows, columns, count, layout, field, symmetry = scipy.io.mminfo(io.BytesIO(content))
    if rows != columns:
        raise ValueError(f"the matrix must be square, not {rows} × {columns}")
    if rows > _MOST_ROWS:
        raise ValueError(f"the matrix has {rows:,} rows; the limit is {_MOST_ROWS:,}")
    if field == "complex" or not count:
        raise ValueError(f"the matrix is {'complex' if count else 'empty'}; a real one is needed")
    A = scipy.io.mmread(io.BytesIO(content), spmatrix=False)
    # SciPy reads as much of a line as makes sense and drops the rest, so NumPy checks them all.
    lines = _ABOVE_ENTRIES.sub(b"", content, 1)
    entries = np.loadtxt(io.BytesIO(lines), comments="%", ndmin=2)
    width = 2 * (layout == "coordinate") + (field != "pattern")
    if entries.shape[1] != width or ("integer" in field and re.search(b"[.eE]", lines)):
        raise ValueError(f"the entries are not what the first line says, {layout} and {field}")
    if layout == "coordinate" and symmetry != "general":
        below = entries[:, 0] - entries[:, 1]
        if below.min() < 0 < below.max() and A.tocsr().nnz < A.nnz:
            raise ValueError(
                f"a {symmetry} file lists one triangle, but this has both, which would double the "
                "entries; write 'general' on its first line"
            )
    return System(A)


def read_libsvm(content: bytes, wanted: Wanted) -> Table:
    from sklearn.datasets import load_svmlight_file  # noqa: PLC0415 (an optional package)

    if wanted.target or wanted.features:
        raise ValueError("a LIBSVM file has no names, so leave out --target and --features")
    X, y = load_svmlight_file(io.BytesIO(content), zero_based=True)
    first = int(X.indices.min() > 0)
    return Table(X[:, first:], y, [f"feature {i}" for i in range(first, X.shape[1])], "the label")


def read_npz(content: bytes, wanted: Wanted) -> Table | System:
    """Arrays X and y, or those named; else A and perhaps b, or one matrix that SciPy saved."""
    if wanted.decimal or wanted.encoding:
        raise ValueError("--decimal and --encoding go with a table in text")
    if not zipfile.is_zipfile(io.BytesIO(content)):
        raise ValueError("this is not an .npz archive; write it with numpy.savez")
    target, features = wanted.target, wanted.features
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        names = arrays.files
        if target is None and {"format", "shape", "data"} <= set(names):
            return System(scipy.sparse.load_npz(io.BytesIO(content)))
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
