"""Users' arrays, checked and brought to one dtype. Concrete data stays on the host."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental import sparse as jax_sparse

from jaxgd import checks
from jaxgd.problems.matrices import Dense, Diagonal, Sparse, Stored

_ALIGNMENT = 64


def common_dtype(*arrays: Any) -> np.dtype:
    """The widest float among the arrays that have one, within JAX's x64 setting."""
    strong = [a for a in arrays if hasattr(a, "dtype") and not getattr(a, "weak_type", False)]
    dtypes = [a.dtype for a in strong if isinstance(a.dtype, np.dtype)]
    widths = [dtype.itemsize for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    wide = max(widths, default=8) > 4
    return jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32)


def array_module(*arrays: Any) -> Any:
    """NumPy, which compiles nothing, unless one of the arrays is traced or on a device."""
    return jnp if any(isinstance(a, jax.Array) for a in jax.tree.leaves(arrays)) else np


def cast(array: Any, dtype: np.dtype) -> Any:
    """The array in this dtype, and on the host unless it is traced."""
    return array.astype(dtype) if checks.is_traced(array) else np.asarray(array, dtype)


def constant(array: Any) -> Any:
    """The array, with no derivative."""
    return jax.lax.stop_gradient(array) if checks.is_traced(array) else array


def column_norms(matrix: Any) -> Any:
    """Right even where the squares would overflow or underflow."""
    xp, largest = array_module(matrix), abs(matrix).max(axis=0)
    units = xp.where(largest > 0, largest, 1)
    return units * xp.sqrt(((matrix / units[None, :]) ** 2).sum(axis=0))


def with_ones(matrix: Any) -> Any:
    """The matrix with a last column of ones."""
    ones = np.ones((matrix.shape[0], 1), matrix.dtype)
    return (scipy.sparse if scipy.sparse.issparse(matrix) else array_module(matrix)).hstack(
        [matrix, ones]
    )


def given_dtype(array: Any, dtype: np.dtype) -> np.dtype:
    """The dtype that keeps every digit of concrete data; `dtype` for traced data."""
    if checks.is_traced(_first_level(array)):
        return dtype
    is_single = getattr(array, "dtype", None) == np.float32
    return np.dtype(np.float32 if is_single else np.float64)


def real_array(name: str, data: Any, dtype: np.dtype, *, finite: bool = True) -> Any:
    """A NumPy array, or a JAX one if the data is traced."""
    try:
        array = jnp.asarray(data) if checks.is_traced(_first_level(data)) else np.asarray(data)
        if jnp.iscomplexobj(array):
            raise TypeError("it is complex")
        with np.errstate(over="ignore"):
            array = array.astype(dtype, copy=False)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of real numbers: {error}") from None
    if array.size == 0:
        raise ValueError(f"{name} is empty: its shape is {array.shape}")
    if finite:
        checks.finite(name, array)
    return array


def _first_level(data: Any) -> Any:
    return data if isinstance(data, list | tuple | jax.Array) else None


def real_vector(name: str, data: Any, length: int, dtype: np.dtype, *, finite: bool = True) -> Any:
    """A vector of the given length. A column is flattened, never broadcast."""
    array = real_array(name, data, dtype, finite=finite)
    if array.shape not in ((length,), (length, 1)) and not array.size == length == 1:
        raise ValueError(f"{name} must have shape ({length},) to fit the matrix, not {array.shape}")
    return array.reshape(length)


def real_matrix(name: str, data: Any, dtype: np.dtype, *, finite: bool = True) -> Any:
    """Like `real_array`, but sparse input stays sparse, as a SciPy COO array."""
    if isinstance(data, jax_sparse.JAXSparse):
        if checks.is_traced(data):
            raise TypeError(f"{name} is sparse and traced: build the problem outside jit and vmap")
        data = _as_scipy(name, data)
    if not scipy.sparse.issparse(data):
        return real_array(name, data, dtype, finite=finite)
    if 0 in data.shape:
        raise ValueError(f"{name} is empty: its shape is {data.shape}")
    matrix = scipy.sparse.coo_array(data)
    values = (
        real_array(f"{name}.data", matrix.data, dtype, finite=finite)
        if matrix.nnz
        else np.zeros(0, dtype)
    )
    return scipy.sparse.coo_array((values, matrix.coords), matrix.shape)


def _as_scipy(name: str, matrix: Any) -> Any:
    """Any of JAX's sparse formats. Entries beyond the shape are its padding."""
    if isinstance(matrix, jax_sparse.CSR | jax_sparse.CSC):
        layout = (
            scipy.sparse.csr_array if isinstance(matrix, jax_sparse.CSR) else scipy.sparse.csc_array
        )
        return layout(
            tuple(map(np.array, (matrix.data, matrix.indices, matrix.indptr))), matrix.shape
        )
    if matrix.ndim != 2:
        raise ValueError(f"{name} must be one sparse matrix, but its shape is {matrix.shape}")
    if isinstance(matrix, jax_sparse.COO):
        indices = np.column_stack([matrix.row, matrix.col])
    else:
        matrix = matrix.to_bcoo() if isinstance(matrix, jax_sparse.BCSR) else matrix
        if matrix.n_batch or matrix.n_dense:
            matrix = matrix.update_layout(n_batch=0, n_dense=0)
        indices = np.asarray(matrix.indices)
    stored = (indices < matrix.shape).all(axis=1)
    entries = np.asarray(matrix.data)[stored], indices[stored].T
    return scipy.sparse.coo_array(entries, matrix.shape).tocsr()


def dense_if_faster(matrix: Any) -> Any:
    """A sparse product costs about ten times as much for each entry that it stores."""
    full = scipy.sparse.issparse(matrix) and 10 * matrix.nnz > math.prod(matrix.shape)
    return matrix.toarray() if full else matrix


def on_device(matrix: Any) -> Stored:
    """The result of `real_matrix`, ready to multiply. A vector is a diagonal."""
    if scipy.sparse.issparse(matrix):
        entries = matrix.tocsr().tocoo()
        rows, columns = (jnp.asarray(index.astype(np.int32)) for index in entries.coords)
        return Sparse(own_copy(entries.data), rows, columns, matrix.shape)
    return (Diagonal if matrix.ndim == 1 else Dense)(own_copy(matrix))


def own_copy(array: Any) -> jax.Array:
    """JAX may share memory with a NumPy array, whose owner may go on to change it."""
    if not isinstance(array, np.ndarray):
        return jnp.asarray(array)
    # XLA adopts memory that is aligned like its own, and would copy any other a second time.
    space = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, space, -space.ctypes.data % _ALIGNMENT)
    copy[...] = array
    with jax.ensure_compile_time_eval():
        return jax.device_put(copy)
