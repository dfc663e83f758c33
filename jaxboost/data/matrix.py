"""Feature values in the form that kernels read."""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxboost.data.padding import pad_rows, padded_size
from jaxboost.data.schema import Schema
from jaxboost.data.wide import Wide
from jaxboost.devices import stays_in_jax
from jaxboost.native import read_only


class Matrix(NamedTuple):
    """Dense or compressed-row features, in float32 or float64.

    Attributes:
        values: `(rows, features)` if dense, `(1, entries)` if sparse.
        row_start: `(rows + 1,)` int32 positions of each row's entries. Empty if dense.
        columns: `(entries,)` int32, ascending within a row. Empty if dense.
        absent: The float32 value of an entry that is not stored: zero or NaN.
    """

    values: Any
    row_start: Any
    columns: Any
    absent: Any


_NO_INDICES = read_only(np.zeros(0, np.int32))


def as_matrix(X: Any, schema: Schema) -> Matrix:
    """View the result of `read_features` as a `Matrix`. It is not moved to the host."""
    absent = np.float32(np.nan if schema.absent_is_missing or schema.missing == 0 else 0)
    if sparse.issparse(X):
        if X.nnz > np.iinfo(np.int32).max:
            raise ValueError(f"X stores {X.nnz:,} entries, and the limit is 2,147,483,647.")
        row_start, columns = (a.astype(np.int32, copy=False) for a in (X.indptr, X.indices))
        return Matrix(read_only(X.data[None]), read_only(row_start), read_only(columns), absent)
    values = X if X.dtype.itemsize >= 4 else X.astype(np.float32)
    values = values if stays_in_jax(values) else read_only(values)
    return Matrix(values, _NO_INDICES, _NO_INDICES, absent)


def to_device(matrix: Matrix, n_rows: int) -> Matrix:
    """The matrix in JAX arrays, with all its precision, padded to `n_rows`."""
    values, row_start, columns, absent = matrix
    if len(row_start):
        size = padded_size(len(columns))
        values, columns = pad_rows(values[0], size, 0)[None], pad_rows(columns, size, 0)
        row_start = pad_rows(row_start, n_rows + 1)
    else:
        values = pad_rows(values, n_rows, 0)
    if isinstance(values, np.ndarray) and values.dtype == np.float64:
        values = Wide.of(values)
    return jax.device_put(Matrix(values, row_start, columns, absent))


def count_rows(matrix: Matrix) -> int:
    if len(matrix.row_start):
        return len(matrix.row_start) - 1
    return len(jax.tree.leaves(matrix.values)[0])
