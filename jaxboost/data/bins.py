"""The two forms in which kernels read a table: its values, and its bins."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Bool, Float, Float32, Int32, PyTree, UInt
from scipy import sparse

from jaxboost.data.schema import Schema
from jaxboost.runtime.arrays import AnyArray, device_put, pad_rows, padded_size, read_only, static
from jaxboost.runtime.devices import COLUMNS, ROWS, WHOLE, stays_in_jax
from jaxboost.runtime.wide import Wide


class Matrix(NamedTuple):
    """Dense or compressed-row features, in float32 or float64."""

    values: Float[AnyArray, "n f"] | Wide  # `(1, entries)` if sparse
    row_start: Int32[AnyArray, " n+1"]  # the positions of each row's entries. Empty if dense.
    columns: Int32[AnyArray, " entries"]  # ascending within a row. Empty if dense.
    absent: Float32[AnyArray, ""] | np.float32  # the value of an entry that is not stored: 0 or NaN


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
    return device_put(Matrix(values, row_start, columns, absent))


def count_rows(matrix: Matrix) -> int:
    if len(matrix.row_start):
        return len(matrix.row_start) - 1
    return matrix.values.shape[0]


class Layout(NamedTuple):
    """Where each feature's bins lie in one ragged axis of all bins.

    A numeric value belongs to the first bin whose edge is not below it, and a category to the bin
    of its own index. A feature with missing values has one more bin, its last.
    """

    start: Int32[AnyArray, " f+1"]  # each feature's first bin
    n_values: Int32[AnyArray, " f"]  # its number of bins that hold values
    categorical: Bool[AnyArray, " f"]
    absent: Int32[AnyArray, " f"]  # its bin for an entry that a sparse matrix does not store
    # `(bins,)`, padded. A feature's last is infinite, but the edges of exact bins are their values.
    edges: Wide


class Cells(NamedTuple):
    """Each row's bins. Either the first array is empty or the other two are."""

    by_feature: UInt[AnyArray, "f n"]  # counted from the feature's first bin
    row_start: Int32[AnyArray, " n+1"]  # the positions of each row's entries
    entries: Int32[AnyArray, " entries"]  # on the axis of all bins, so ascending within a row


@register_dataclass
@dataclass(frozen=True)
class Bins:
    """A table as the grower sees it."""

    layout: Layout
    cells: Cells
    index: PyTree  # whatever else the kernels derive from the cells, once for all trees
    widest: int = static()  # no feature has more bins than this
    category_words: int = static()  # the 32-bit words in a set of categories; zero with none

    def partition_spec(self) -> Any:
        """Where each of its arrays has its rows, on a mesh."""
        return replace(self, layout=WHOLE, cells=Cells._make([COLUMNS, ROWS, ROWS]), index=ROWS)

    @property
    def sparse(self) -> bool:
        return len(self.cells.row_start) > 0

    @property
    def by_feature(self) -> Any:
        """`Cells.by_feature`, which has no features if `index` holds the only copy."""
        own = self.cells.by_feature
        return own if len(own) or self.sparse else self.index.by_feature(self.n_features)

    @property
    def n_rows(self) -> int:
        return len(self.cells.row_start) - 1 if self.sparse else self.cells.by_feature.shape[1]

    @property
    def n_features(self) -> int:
        return len(self.layout.n_values)

    @property
    def n_bins(self) -> int:
        return self.layout.edges.shape[0]
