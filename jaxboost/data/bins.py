"""The two forms in which kernels read a table: its values, and its bins."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import register_dataclass
from scipy import sparse

from jaxboost.data.schema import Schema
from jaxboost.runtime.arrays import pad_rows, padded_size, read_only, static
from jaxboost.runtime.devices import stays_in_jax
from jaxboost.runtime.wide import Wide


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


class Layout(NamedTuple):
    """Where each feature's bins lie in one ragged axis of all bins.

    A numeric value belongs to the first bin whose edge is not below it, and a level to the bin
    of its own index. A feature with missing values has one more bin, its last.

    Attributes:
        start: `(features + 1,)` int32, each feature's first bin.
        n_values: `(features,)` int32, its number of bins that hold values.
        categorical: `(features,)` bool.
        absent: `(features,)` int32, its bin for an entry that a sparse matrix does not store.
        edges: `(bins,)` float64, padded. A feature's last edge is infinite, except with exact
            bins, whose edges are the values themselves.
    """

    start: Any
    n_values: Any
    categorical: Any
    absent: Any
    edges: Any


class Cells(NamedTuple):
    """Each row's bins. Either the first array is empty or the other two are.

    Attributes:
        by_feature: `(features, rows)` unsigned, counted from the feature's first bin.
        row_start: `(rows + 1,)` int32 positions of each row's entries.
        entries: `(entries,)` int32 on the axis of all bins, so ascending within a row.
    """

    by_feature: Any
    row_start: Any
    entries: Any


@register_dataclass
@dataclass(frozen=True)
class Bins:
    """A table as the grower sees it.

    Attributes:
        index: Whatever else the kernels derive from the cells, once for all trees.
        widest: No feature has more bins than this.
        level_words: The 32-bit words in a set of levels. Zero with no categorical feature.
    """

    layout: Layout
    cells: Cells
    index: Any
    widest: int = static()
    level_words: int = static()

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
        return len(self.layout.edges.words)
