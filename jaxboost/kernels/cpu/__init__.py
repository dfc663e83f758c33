"""Threaded Numba kernels, called from inside the compiled loop."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxboost.data.bins import Bins, Cells, Layout, Matrix, count_rows
from jaxboost.kernels.cpu import histograms, partition, predict, split, workspace
from jaxboost.kernels.cpu.bins import Bundles, assign_bins, bundle_features, for_histograms
from jaxboost.runtime.ffi import empty, run
from jaxboost.runtime.wide import Wide
from jaxboost.tree.forest import Forest
from jaxboost.tree.protocol import Kernels, Sizes, SplitParams, Splits, Window

_ROWS_PER_THREAD = 4096
_BINS_PER_THREAD = 1024
_WORTH_SHARING = 8192  # rows to route or bins to scan
# Rows times lanes. Below these, narrow rows save too little to be worth rounding.
_NARROW_FROM, _NARROW_FROM_IF_PRECISE = 1 << 14, 1 << 17


class _State(NamedTuple):
    packed: workspace.Packed
    root_totals: Wide  # `(threads, lanes)`
    work: workspace.Workspace

    def data(self, bins: Bins) -> tuple[workspace.TreeData, int]:
        """And the number of lanes."""
        bins = for_histograms(bins)
        data = workspace.TreeData(bins.layout, bins.cells, bins.index, self.packed)
        return data, self.root_totals.words.shape[1]


@dataclass(frozen=True)
class CpuKernels(Kernels):
    threads: int

    def _threads_for(self, n_rows: int) -> int:
        return max(1, min(self.threads, n_rows // _ROWS_PER_THREAD))

    def assign_bins(self, matrix: Matrix, layout: Layout, n_rows: int, dtype: Any) -> Cells:
        return assign_bins(matrix, layout, n_rows, dtype, self.threads)

    def index(self, layout: Layout, cells: Cells, n_real: int) -> Bundles:
        return bundle_features(layout, cells, n_real, self.threads)

    def start(
        self,
        bins: Bins,
        g: Float[Array, "k n"],
        h: Float[Array, "k n"],
        sampled: Bool[Array, " n"],
        sizes: Sizes,
    ) -> _State:
        bins = for_histograms(bins)
        threads, n_lanes = self._threads_for(bins.n_rows), workspace.count_lanes(len(g), sizes)
        tallies = empty((threads, n_lanes), np.int32), empty((threads,), np.int32)
        peaks, counts = run(workspace.measure, threads, (g, h, sampled), writes=tallies)
        flushes_are_cheap = 8 * _few_rows(bins) < workspace.NARROW_ROWS
        least = _NARROW_FROM_IF_PRECISE if sizes.precise else _NARROW_FROM
        may_narrow = np.bool_(flushes_are_cheap and bins.n_rows * n_lanes >= least)
        scratch = workspace.describe(bins, n_lanes, sizes)
        scratch = run(workspace.choose_units, 1, (g, h, peaks, counts, may_narrow), writes=scratch)
        totals = empty((threads, n_lanes), "int64")
        writes = totals, empty((threads, 2 * workspace.PACKED_BLOCK), "int64")
        *scratch, totals, _ = run(workspace.pack, threads, (g, h, sampled, counts), scratch, writes)
        return _State(scratch[0], totals, scratch[1])

    def histograms(self, bins: Bins, work: _State, window: Window) -> tuple[_State, tuple]:
        """They go to the pool. The second result has their sources, and parts yet to be added."""
        (data, n_lanes), bins, width = work.data(bins), for_histograms(bins), len(window.final)
        reads, source = (window, work.root_totals, _few_rows(bins)), empty((width,), np.int8)
        scratch, source = run(histograms.plan, 1, reads, (work.work,), (source,))

        threads, pooled = self._threads_for(bins.n_rows * n_lanes), len(scratch.pool.words) > 0
        rows = _rows_in(scratch, window.first + np.arange(width), source == histograms.BUILT)
        busy = jnp.where(rows * _cells_per_row(bins) * n_lanes > _WORTH_SHARING * 6, threads, 1)
        n_words = bins.index.n_codes.shape[1] * workspace.padded_words(n_lanes)
        parts = empty((threads, pooled * bins.n_bins * n_lanes), "int64")
        unmerged = histograms.Unmerged(parts, empty((threads,), np.int32))
        writes = empty((threads, pooled * n_words), "int64"), unmerged
        reads = data, window, source
        scratch, _, unmerged = run(histograms.build, busy, reads, (scratch,), writes)
        return work._replace(work=scratch), (source, unmerged)

    def best_splits(
        self, bins: Bins, work: _State, histograms: tuple, window: Window, params: SplitParams
    ) -> tuple[_State, Splits]:
        (data, n_lanes), bins = work.data(bins), for_histograms(bins)
        width, _, k = window.bounds.shape
        threads = min(self.threads, bins.n_bins * k // _BINS_PER_THREAD)
        threads = max(threads, self._threads_for(bins.n_rows * n_lanes))
        reads = data, window, params, *histograms
        writes = split.describe_search(bins, n_lanes, width, threads)
        busy = jnp.where(window.size > _WORTH_SHARING // (bins.n_bins * k), threads, -threads)
        scratch, _, found = run(split.search_features, busy, reads, (work.work,), writes)

        real = window.bounds.dtype
        splits = jax.eval_shape(partial(Splits.none, width, bins.category_words, k, real))
        reads = work.packed.unit, window, params, found, _few_rows(bins)
        scratch, splits = run(split.pick_best, 1, reads, (scratch,), (splits,))
        return work._replace(work=scratch), splits

    def partition(
        self,
        bins: Bins,
        work: _State,
        node: Int[Array, " w"],
        left: Int[Array, " w"],
        splits: Splits,
    ) -> _State:
        threads = self._threads_for(bins.n_rows)
        reads = partition.BinViews.of(bins), node, left, splits
        busy = jnp.where(_rows_in(work.work, node, left > 0) > _WORTH_SHARING, threads, 1)
        writes = empty((threads, len(node)), np.int32), _sides(threads)
        scratch, n_left, _ = run(partition.separate, busy, reads, (work.work,), writes)
        (scratch,) = run(partition.gather, busy, (node, left, n_left), (scratch,))
        return work._replace(work=scratch)

    def find_leaves(
        self, bins: Bins, work: _State, left: Int[Array, " nodes"], splits: Splits
    ) -> Int[Array, " n"]:
        views, scratch = partition.BinViews.of(bins), work.work
        reads = views, left, splits, scratch.rows, scratch.nodes, bins.index.n_real
        threads = self._threads_for(bins.n_rows)
        writes = empty((bins.n_rows,), np.int32), _sides(threads)
        return run(partition.find_leaves, threads, reads, writes=writes)[0]

    def leaf_sums(
        self, leaf: Int[Array, " n"], values: tuple[Float[Array, "k n"], ...], n_nodes: int
    ) -> tuple[Float[Array, "nodes k"], ...]:
        n_blocks, k = partition.count_blocks(len(leaf), n_nodes), len(values[0])
        copies = partition.count_copies(len(leaf), n_nodes)
        blocks = empty((n_blocks, k, copies, n_nodes, len(values)), "float64")
        threads = min(self.threads, n_blocks)
        (blocks,) = run(partition.sum_blocks, threads, (leaf, values), writes=(blocks,))
        out = jax.ShapeDtypeStruct((len(values), n_nodes, k), values[0].dtype)
        threads = self._threads_for(n_blocks * n_nodes * k // 4)
        return tuple(run(partition.add_blocks, threads, (blocks,), writes=(out,))[0])

    def traverse(self, forest: Forest, matrix: Matrix) -> Int[Array, "trees n"]:
        return self._walk(forest, matrix, 0, len(forest.root))[1]

    def predict(self, forest: Forest, matrix: Matrix, n_outputs: int) -> Float[Array, "k n"]:
        return self._walk(forest, matrix, n_outputs, 0)[0]

    def _walk(self, forest: Forest, matrix: Matrix, n_scores: int, n_leaves: int) -> tuple:
        n = count_rows(matrix)
        scores = jax.ShapeDtypeStruct((n_scores, n), forest.nodes.value.dtype)
        writes = scores, empty((n_leaves, n), np.int32)
        threads = self._threads_for(n * len(forest.root))
        return run(predict.walk_task, threads, (forest, matrix), writes=writes)


def _sides(threads: int) -> Any:
    return empty((threads, 2 * partition.BLOCK), np.int32)  # the spare half keeps threads apart


def _cells_per_row(bins: Bins) -> float:
    return len(bins.cells.entries) / bins.n_rows if bins.sparse else bins.n_features


def _few_rows(bins: Bins) -> np.float32:
    """Up to this many rows, listing a node's occupied bins is cheaper than a whole histogram."""
    return np.float32(bins.n_bins / _cells_per_row(bins) / 2)


def _rows_in(
    work: workspace.Workspace, node: Int[Array, " w"], chosen: Bool[Array, " w"]
) -> Int[Array, ""]:
    spans = work.nodes[node]
    return jnp.where(chosen, spans[:, workspace.END] - spans[:, workspace.BEGIN], 0).sum()
