"""The binned training table."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from jax.tree_util import register_dataclass

from jaxboost.pytrees import static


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
