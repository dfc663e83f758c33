"""Portable kernels in plain JAX. They run on any backend, and are the others' reference."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxboost.data.bins import Bins, Cells, Layout, Matrix
from jaxboost.kernels.xla import fixed_point, histograms, partition, predict
from jaxboost.kernels.xla.bins import assign_bins, bin_of, descend, sends_right
from jaxboost.kernels.xla.fixed_point import Axis, Int64, Scale
from jaxboost.kernels.xla.histograms import PackedRows, Pool
from jaxboost.kernels.xla.partition import Partition, Spans
from jaxboost.kernels.xla.split import best_splits
from jaxboost.tree.forest import Forest
from jaxboost.tree.protocol import Kernels, Sizes, SplitParams, Splits, Window


class _State(NamedTuple):
    scale: Scale
    table: PackedRows
    partition: Partition
    pool: Pool


@dataclass(frozen=True)
class XlaKernels(Kernels):
    # The mesh axis or axes that the rows are sharded over, when the grower and `leaf_sums` run on
    # one shard inside `jax.shard_map`. Sums then cover the rows of all shards.
    axis: Axis = None
    method: str | None = None  # "scatter" or "matmul". By default it follows the platform.

    def assign_bins(self, matrix: Matrix, layout: Layout, n_rows: int, dtype: Any) -> Cells:
        return assign_bins(matrix, layout, n_rows, dtype)

    def count_shards(self) -> int:
        return fixed_point.count_shards(self.axis)

    def index(self, layout: Layout, cells: Cells, n_real: int) -> None:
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
        scale = fixed_point.find_scale(jnp.abs(lanes).max(axis=1), self.axis)
        whole = scale.to_whole(lanes.T, fixed_point.histogram_bits(bins.n_rows, self.axis))
        table = PackedRows(histograms.pack_rows(bins), whole)
        root = partition.at_root(sampled, sizes.nodes + sizes.width)
        return _State(scale, table, root, histograms.empty_pool(bins.n_bins, len(lanes), sizes))

    def histograms(self, bins: Bins, work: _State, window: Window) -> tuple[_State, Int64]:
        build = partial(self.build, bins, work.table, work.partition.rows)
        pool, sums = histograms.window_histograms(
            work.pool, work.partition, window, build, self.axis
        )
        return work._replace(pool=pool), sums

    def best_splits(
        self, bins: Bins, work: _State, histograms: Int64, window: Window, params: SplitParams
    ) -> tuple[_State, Splits]:
        bits = fixed_point.histogram_bits(bins.n_rows, self.axis)

        def to_floats(sums: Int64) -> Array:
            return work.scale.from_whole(sums.to_float(work.scale.power.dtype), bits)

        return work, best_splits(bins, to_floats, histograms, window, params)

    def partition(
        self,
        bins: Bins,
        work: _State,
        node: Int[Array, " w"],
        left: Int[Array, " w"],
        splits: Splits,
    ) -> _State:
        spans = work.partition.spans_of(node, left > 0)
        rows, n_right = self.separate(bins, work.partition.rows, spans, splits)
        moved = partition.with_children(work.partition._replace(rows=rows), node, left, n_right)
        return work._replace(partition=moved, pool=work.pool.release(node, left == 0))

    def find_leaves(
        self, bins: Bins, work: _State, left: Int[Array, " nodes"], splits: Splits
    ) -> Int[Array, " n"]:
        rows = jnp.arange(bins.n_rows, dtype=jnp.int32)
        return descend(
            jnp.zeros_like(rows),
            lambda node: left[node],
            lambda node: sends_right(bins, splits, node, bin_of(bins, splits.feature[node], rows)),
        )

    def leaf_sums(
        self, leaf: Int[Array, " n"], values: tuple[Float[Array, "k n"], ...], n_nodes: int
    ) -> tuple[Float[Array, "nodes k"], ...]:
        sums = histograms.leaf_sums(leaf, jnp.concatenate(values), n_nodes, self.method, self.axis)
        return tuple(jnp.split(sums, len(values), axis=1))

    def traverse(self, forest: Forest, matrix: Matrix) -> Int[Array, "trees n"]:
        return predict.traverse(forest, matrix)

    def predict(self, forest: Forest, matrix: Matrix, n_outputs: int) -> Float[Array, "k n"]:
        return predict.predict(forest, matrix, n_outputs)

    def build(self, bins: Bins, table: PackedRows, rows: Int[Array, "2 n"], spans: Spans) -> Int64:
        """One shard's `(spans, bins, lanes)` sums. A tuned platform replaces this pass."""
        bits = fixed_point.histogram_bits(bins.n_rows, self.axis)
        return histograms.build(bins, table, bits, rows, spans, self.method)

    def separate(
        self, bins: Bins, rows: Int[Array, "2 n"], spans: Spans, splits: Splits
    ) -> tuple[Int[Array, "2 n"], Int[Array, " w"]]:
        """See `partition.separate`. A tuned platform replaces this pass."""
        return partition.separate(bins, rows, spans, splits)
