"""Portable kernels in plain JAX. They run on any backend, and are the others' reference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.data import wide
from jaxboost.data.bins import Bins, Cells, Layout
from jaxboost.data.matrix import Matrix, count_rows, to_device
from jaxboost.kernels.forest import Forest
from jaxboost.kernels.interface import Rules, Sizes, Splits, Window
from jaxboost.kernels.xla import histograms
from jaxboost.kernels.xla.lookup import bisect, find_entry, has_level
from jaxboost.kernels.xla.search import best_splits

_LEAF_SUM_BITS = 80  # a leaf keeps its digits beside one that is many orders heavier


class _State(NamedTuple):
    limbs: histograms.Limbs
    node: Int[Array, " n"]


@dataclass(frozen=True)
class XlaKernels:
    """See `Kernels` for what each method does.

    Attributes:
        axis: The mesh axis or axes that the rows are sharded over, when the grower and `leaf_sums`
            run on one shard inside `jax.shard_map`. Sums then cover the rows of all shards.
        method: "scatter" or "matmul". By default it follows the platform.
    """

    axis: str | tuple[str, ...] | None = None
    method: str | None = None

    def assign_bins(self, matrix: Matrix, layout: Layout, n_rows: int, dtype: Any) -> Cells:
        return _assign_bins(to_device(matrix, n_rows), layout, np.dtype(dtype))

    def count_shards(self) -> int:
        return 1 if self.axis is None else lax.axis_size(self.axis)

    def index(self, layout: Layout, cells: Cells) -> None:
        return None

    def start(
        self,
        bins: Bins,
        g: Float[Array, "k n"],
        h: Float[Array, "k n"],
        sampled: Bool[Array, " n"],
        sizes: Sizes,
    ) -> _State:
        lanes = jnp.concatenate([g, h, sampled[None]] if sizes.count_rows else [g, h])
        return _State(
            histograms.cut_into_limbs(lanes, self.axis), jnp.zeros(bins.n_rows, jnp.int32)
        )

    def search(
        self, bins: Bins, work: _State, window: Window, rules: Rules
    ) -> tuple[_State, Splits]:
        width, slot = len(window.final), work.node - window.first
        slot = jnp.where((slot >= 0) & (slot < window.size), slot, width)
        histogram, total = histograms.build(bins, work.limbs.digits, slot, width)
        histogram, total = self._over_shards((histogram, total))
        return work, best_splits(bins, work.limbs, histogram, total, window, rules)

    def route(
        self,
        bins: Bins,
        work: _State,
        node: Int[Array, " w"],
        left: Int[Array, " w"],
        splits: Splits,
    ) -> _State:
        place = jnp.argmax(work.node[:, None] == node, axis=1)
        child = left[place] + _goes_right(bins, splits, place)
        moves = (node[place] == work.node) & (left[place] > 0)
        return work._replace(node=jnp.where(moves, child, work.node))

    def find_leaves(
        self, bins: Bins, work: _State, left: Int[Array, " nodes"], splits: Splits
    ) -> Int[Array, " n"]:
        # From the root: cuts have moved within their gaps, past rows that were not sampled.
        root = jnp.zeros_like(work.node)
        return _descend(root, lambda node: left[node], lambda node: _goes_right(bins, splits, node))

    def leaf_sums(
        self, leaf: Int[Array, " n"], values: tuple[Float[Array, "k n"], ...], n_nodes: int
    ) -> tuple[Float[Array, "nodes k"], ...]:
        limbs = histograms.cut_into_limbs(jnp.concatenate(values), self.axis, _LEAF_SUM_BITS)
        sums = limbs.value(self._over_shards(jax.ops.segment_sum(limbs.digits, leaf, n_nodes)))
        return tuple(jnp.split(sums, len(values), axis=1))

    def _over_shards(self, sums: Any) -> Any:
        return sums if self.axis is None else lax.psum(sums, self.axis)

    def traverse(self, forest: Forest, matrix: Matrix) -> Int[Array, "trees n"]:
        return lax.map(lambda root: _walk(forest, matrix, root), forest.root)

    def predict(self, forest: Forest, matrix: Matrix, n_outputs: int) -> Float[Array, "k n"]:
        def add_tree(scores: Array, tree: tuple[Array, Array]) -> tuple[Array, None]:
            root, output = tree
            value = forest.nodes.value[root + _walk(forest, matrix, root)].T
            return scores.at[output + jnp.arange(len(value))].add(value), None

        scores = jnp.zeros((n_outputs, count_rows(matrix)), forest.nodes.value.dtype)
        return lax.scan(add_tree, scores, (forest.root, forest.output))[0]


@jax.jit(static_argnums=2)
def _assign_bins(matrix: Matrix, layout: Layout, dtype: np.dtype) -> Cells:
    def assign(values: wide.Wide, feature: Array) -> Array:
        key, first = (
            wide.to_key(values),
            jnp.broadcast_to(layout.start[feature], values.words.shape[:-1]),
        )
        end = first + layout.n_values[feature]
        at = bisect(lambda i: wide.less(wide.to_key(layout.edges[i]), key), first, end - 1)
        return jnp.where(wide.is_nan(values), end, at)

    values, nothing = wide.widen(matrix.values), jnp.zeros(0, jnp.int32)
    if len(matrix.row_start):
        return Cells(jnp.zeros((0, 0), dtype), matrix.row_start, assign(values[0], matrix.columns))
    by_row = assign(values, jnp.arange(len(layout.n_values))) - layout.start[:-1]
    return Cells(by_row.T.astype(dtype), nothing, nothing)


def _goes_right(bins: Bins, splits: Splits, index: Int[Array, " n"]) -> Bool[Array, " n"]:
    layout, cells = bins.layout, bins.cells
    feature, missing_left = splits.feature[index], splits.missing_left[index]
    if bins.sparse:
        first = layout.start[feature]
        at, stored = find_entry(cells.row_start, cells.entries, first, layout.start[feature + 1])
        b = jnp.where(stored, cells.entries[at] - first, layout.absent[feature])
    else:
        b = cells.by_feature[feature, jnp.arange(bins.n_rows)].astype(jnp.int32)
    right = jnp.where(b == layout.n_values[feature], ~missing_left, b > splits.cut[index])
    if not bins.level_words:
        return right
    return jnp.where(
        layout.categorical[feature], has_level(splits.levels, index, b) == missing_left, right
    )


def _descend(
    node: Int[Array, " n"], left_of: Callable[[Array], Array], goes_right: Callable[[Array], Array]
) -> Int[Array, " n"]:
    return lax.while_loop(
        lambda node: jnp.any(left_of(node) > 0),
        lambda node: jnp.where(left_of(node) > 0, left_of(node) + goes_right(node), node),
        node,
    )


def _walk(forest: Forest, matrix: Matrix, root: Int[Array, ""]) -> Int[Array, " n"]:
    nodes, n = forest.nodes, count_rows(matrix)

    def goes_right(node: Array) -> Array:
        feature, missing_left = nodes.feature[root + node], nodes.missing_left[root + node]
        if len(matrix.row_start):
            at, stored = find_entry(matrix.row_start, matrix.columns, feature, feature + 1)
            x, absent = wide.widen(matrix.values[0, at]), wide.widen(matrix.absent)
            x = wide.Wide(jnp.where(stored[:, None], x.words, absent.words))
        else:
            x = wide.widen(matrix.values[jnp.arange(n), feature])
        above = wide.less(wide.to_key(nodes.threshold[root + node]), wide.to_key(x))
        right = jnp.where(wide.is_nan(x), ~missing_left, above)
        if not forest.level_sets.size:
            return right
        level_set = nodes.level_set[root + node]
        against = has_level(forest.level_sets, level_set, wide.truncate(x).astype(jnp.int32))
        return jnp.where(level_set < 0, right, against == missing_left)

    return _descend(jnp.zeros(n, jnp.int32), lambda node: nodes.left[root + node], goes_right)
