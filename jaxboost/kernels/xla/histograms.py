"""Sums of gradients and Hessians: over each bin of a node's rows, and over each leaf.

The addition is the first function below, and `window_histograms` is where the grower enters. A
*lane* is one output's g or h. To be exact, values are rounded to integers and cut into *digits*, so
small that their sums over a *tile* of rows fit 32 bits. The tiles' sums are then joined in 64.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxboost.data.bins import Bins
from jaxboost.kernels.xla import fixed_point
from jaxboost.kernels.xla.bins import sum_by_feature
from jaxboost.kernels.xla.fixed_point import CHUNK_CELLS, MATMUL_PLACES, TILE_ROWS, Axis, Int64
from jaxboost.kernels.xla.partition import Chunk, Partition, Spans, chunk_shape, fold_chunks
from jaxboost.runtime.arrays import owners
from jaxboost.tree.protocol import Sizes, Window

_TERMS_PER_BIN = 6  # in a tile, so that clearing and reading its accumulators costs little
_ENTRIES_PER_PASS = 1 << 22

_POOL_BYTES = 256 << 20

_SUM_BITS = 79  # a leaf keeps its digits beside one that is many orders heavier
_LONGEST_TILE = 1 << 20


def _tally_by_scatter(
    place: Int[Array, "tiles rows columns"], digits: Int[Array, "tiles rows lanes d"], size: int
) -> Int[Array, "tiles size lanes d"]:
    """The histogram: `sums[bin] += (g, h)`, as digits. A bin from `size` on is padding."""
    tiles, _, *cell = digits.shape
    first = size * jnp.arange(tiles, dtype=jnp.int32)[:, None, None]
    place = jnp.where(place < size, first + place, tiles * size)
    sums = jnp.zeros((tiles * size, *cell), jnp.int32).at[place]
    sums = sums.add(digits[:, :, None], mode="drop", wrap_negative_indices=False)
    return sums.reshape(tiles, size, *cell)


def _tally_by_matmul(
    place: Int[Array, "tiles rows columns"], digits: Int[Array, "tiles rows lanes d"], size: int
) -> Int[Array, "tiles columns size lanes d"]:
    """The same as a one-hot product, for TPUs. Each column has bins of its own."""
    one_hot = (place[..., None] == jnp.arange(size, dtype=jnp.int32)).astype(jnp.bfloat16)
    sums = jnp.einsum(
        "trcs,trld->tcsld", one_hot, digits.astype(jnp.bfloat16), preferred_element_type=jnp.float32
    )
    return sums.astype(jnp.int32)


class PackedRows(NamedTuple):
    """What histograms read of a row, laid out so that it lies together."""

    words: UInt32[Array, "n words"]  # a dense row's bins, from the lowest bits up. Empty if sparse.
    whole: Float[Array, "n lanes"]  # the gradients, Hessians and perhaps a count, as whole numbers


def pack_rows(bins: Bins) -> UInt32[Array, "n words"]:
    cells = bins.cells.by_feature
    if bins.sparse:
        return jnp.zeros((0, 0), jnp.uint32)
    shifts = _bin_shifts(bins)
    cells = jnp.pad(cells, [(0, -len(cells) % len(shifts)), (0, 0)]).astype(jnp.uint32)
    return (cells.reshape(-1, len(shifts), bins.n_rows) << shifts[:, None]).sum(1, jnp.uint32).T


def _bin_shifts(bins: Bins) -> UInt32[Array, " per_word"]:
    return jnp.arange(0, 32, 8 * bins.cells.by_feature.dtype.itemsize, dtype=jnp.uint32)


def build(
    bins: Bins,
    table: PackedRows,
    bits: int,
    rows: Int[Array, "2 n"],
    spans: Spans,
    method: str | None,
) -> Int64:
    """`(spans, bins, lanes)` sums of `table.whole`, whose size is at most `2**bits`."""
    narrow = not bins.sparse and bins.widest <= MATMUL_PLACES
    return fixed_point.by_method(
        method, narrow, partial(_sum_spans, bins, table, bits, rows, spans)
    )


def _sum_spans(
    bins: Bins, table: PackedRows, bits: int, rows: Int[Array, "2 n"], spans: Spans, method: str
) -> Int64:
    lanes, width = table.whole.shape[1], len(spans.length)
    cells = max(1, len(bins.cells.entries) // bins.n_rows) if bins.sparse else bins.n_features
    per_row = cells * (2 * lanes + (bins.widest if method == "matmul" else 0))
    longest = max(TILE_ROWS, _TERMS_PER_BIN * bins.n_bins // cells)
    tiles, tile = chunk_shape(bins.n_rows, width, longest, CHUNK_CELLS // per_row)
    shifts = fixed_point.digit_shifts(bits, fixed_point.digit_bits(method, tile))
    tiles = max(1, min(tiles, CHUNK_CELLS // (4 * bins.n_bins * lanes * len(shifts))))
    terms = -(-bins.n_rows // tile)

    def add(limbs: Array, read: Callable[[Array], Chunk]) -> Array:
        chunk = read(rows)
        whole = jnp.where(chunk.real[..., None], table.whole[chunk.rows], 0)
        digits = fixed_point.to_digits(whole, shifts)
        if bins.sparse:
            sums = _tally_sparse(bins, chunk, digits, min(tiles * tile * cells, _ENTRIES_PER_PASS))
        else:
            sums = _tally_dense(bins, table, chunk, digits, method)
        slot = jnp.where(chunk.real[:, 0], chunk.slot, width)
        return limbs.at[slot].add(fixed_point.from_digits(sums, shifts).split(terms), mode="drop")

    limbs = Int64.zeros((width, bins.n_bins, lanes)).split(terms)
    return Int64.join(fold_chunks(add, limbs, spans, (tiles, tile)), terms)


def _tally_dense(
    bins: Bins,
    table: PackedRows,
    chunk: Chunk,
    digits: Int[Array, "tiles tile lanes d"],
    method: str,
) -> Int[Array, "tiles bins lanes d"]:
    start, dtype = bins.layout.start, bins.cells.by_feature.dtype
    b = (table.words[chunk.rows][..., None] >> _bin_shifts(bins)).astype(dtype)
    b = b.reshape(*chunk.rows.shape, -1)[..., : bins.n_features].astype(jnp.int32)
    if method == "scatter":
        place = jnp.where(chunk.real[..., None], start[:-1] + b, bins.n_bins)
        return _tally_by_scatter(place, digits, bins.n_bins)
    feature, position = owners(start, bins.n_bins), jnp.arange(bins.n_bins, dtype=jnp.int32)
    sums = _tally_by_matmul(b, digits, bins.widest)
    return sums.at[:, feature, position - start[feature]].get(mode="fill", fill_value=0)


def _tally_sparse(
    bins: Bins, chunk: Chunk, digits: Int[Array, "tiles tile lanes d"], batch: int
) -> Int[Array, "tiles bins lanes d"]:
    """The stored entries are added up, and what they leave of a tile goes to the absent bins."""
    layout, cells, (tiles, tile) = bins.layout, bins.cells, chunk.rows.shape
    rows, by_row = chunk.rows.ravel(), digits.reshape(tiles * tile, *digits.shape[2:])
    length = (cells.row_start[rows + 1] - cells.row_start[rows]) * chunk.real.ravel()
    end = jnp.cumsum(length, dtype=jnp.int32)

    def add(i: Array, sums: Array) -> Array:
        number = i * batch + jnp.arange(batch, dtype=jnp.int32)
        owner = jnp.searchsorted(end, number, side="right", method="scan_unrolled")
        entry = cells.entries[cells.row_start[rows[owner] + 1] - (end[owner] - number)]
        return sums.at[owner // tile, entry].add(by_row[owner], mode="drop")

    sums = jnp.zeros((tiles, bins.n_bins, *digits.shape[2:]), jnp.int32)
    sums = lax.fori_loop(jnp.int32(0), -(-end[-1] // batch), add, sums)
    absent = digits.sum(1, jnp.int32)[:, None] - sum_by_feature(bins, sums)
    return sums.at[:, layout.start[:-1] + layout.absent].add(absent)


class Pool(NamedTuple):
    """Parents' histograms, kept so that only the smaller of two children has to be built.

    A node can use only the slot `node % slots`. If that is taken, both its children are built.
    """

    histograms: Int64  # `(slots, bins, lanes)` sums over all shards
    holder: Int[Array, " slots"]  # the node in each slot, or -1

    def holds(self, node: Int[Array, " w"]) -> Bool[Array, " w"]:
        return (node >= 0) & (self.holder[node % len(self.holder)] == node)

    def release(self, node: Int[Array, " w"], done: Bool[Array, " w"]) -> "Pool":
        slot = jnp.where(done & self.holds(node), node % len(self.holder), len(self.holder))
        return self._replace(holder=self.holder.at[slot].set(-1, mode="drop"))

    def keep(self, node: Int[Array, " w"], histograms: Int64, wanted: Bool[Array, " w"]) -> "Pool":
        """The nodes are consecutive and no more than the slots, so they do not collide."""
        slot = node % len(self.holder)
        slot = jnp.where(wanted & (self.holder[slot] < 0), slot, len(self.holder))
        return Pool(
            self.histograms.map(lambda old, new: old.at[slot].set(new, mode="drop"), histograms),
            self.holder.at[slot].set(node, mode="drop"),
        )


def empty_pool(n_bins: int, lanes: int, sizes: Sizes) -> Pool:
    slots = max(sizes.width, min(sizes.nodes // 2 + 1, _POOL_BYTES // (8 * n_bins * lanes)))
    return Pool(Int64.zeros((slots, n_bins, lanes)), jnp.full(slots, -1, jnp.int32))


def window_histograms(
    pool: Pool, partition: Partition, window: Window, build: Callable[[Spans], Int64], axis: Axis
) -> tuple[Pool, Int64]:
    """The `(width, bins, lanes)` sums over all shards. `build` sums one shard's spans."""
    place = jnp.arange(len(window.final), dtype=jnp.int32)
    node, used, sibling = window.first + place, place < window.size, place ^ 1
    parent = partition.parent[node]
    length = fixed_point.sum_over_shards(partition.spans.length[node], axis)
    larger = (length > length[sibling]) | ((length == length[sibling]) & (place > sibling))
    derived = used & larger & pool.holds(parent)

    built = fixed_point.sum_over_shards(build(partition.spans_of(node, used & ~derived)), axis)
    rest = pool.histograms[parent % len(pool.holder)] - built[sibling]
    histograms = rest.map(lambda a, b: jnp.where(derived[:, None, None], a, b), built)
    return pool.release(parent, used).keep(node, histograms, used & ~window.final), histograms


def leaf_sums(
    leaf: Int[Array, " n"],
    values: Float[Array, "lanes n"],
    n_nodes: int,
    method: str | None,
    axis: Axis,
) -> Float[Array, "nodes lanes"]:
    finite, bits = jnp.isfinite(values), _SUM_BITS - fixed_point.row_bits(len(leaf), axis)
    scale = fixed_point.find_scale(jnp.where(finite, jnp.abs(values), 0).max(axis=1), axis)
    whole = scale.to_whole(jnp.where(finite, values, 0).T, bits)
    add_up = partial(_add_whole, leaf, whole, bits, n_nodes, axis=axis)
    sums = fixed_point.by_method(method, n_nodes <= MATMUL_PLACES, add_up)
    others = lax.cond(
        finite.all(),
        lambda: jnp.zeros_like(sums),
        lambda: jax.ops.segment_sum(jnp.where(finite, 0, values).T, leaf, n_nodes),
    )
    return scale.from_whole(sums, bits) + fixed_point.sum_over_shards(others, axis)


def _add_whole(
    leaf: Int[Array, " n"],
    whole: Float[Array, "n lanes"],
    bits: int,
    n_nodes: int,
    method: str,
    axis: Axis,
) -> Float[Array, "nodes lanes"]:
    """Each digit is added up exactly, and only then do the digits meet, as floats."""
    n, lanes = whole.shape
    tile = min(max(TILE_ROWS, 2 << fixed_point.log2_ceil(n_nodes)), _LONGEST_TILE)
    shifts = fixed_point.digit_shifts(bits, fixed_point.digit_bits(method, tile))
    per_row = 4 * lanes * len(shifts) + (n_nodes if method == "matmul" else 0)
    chunk = min(n, max(1, CHUNK_CELLS // (per_row * tile)) * tile)
    tile = min(tile, n)
    tiles = -(-chunk // tile)

    def add_chunk(i: Array, sums: Int64) -> Int64:
        first = jnp.minimum(i * chunk, n - chunk)  # the last one overlaps the one before
        place, rows = (lax.dynamic_slice_in_dim(a, first, chunk) for a in (leaf, whole))
        place = jnp.where(first + jnp.arange(chunk) < i * chunk, n_nodes, place)
        place = jnp.pad(place, (0, tiles * tile - chunk), constant_values=n_nodes)
        rows = jnp.pad(rows, [(0, tiles * tile - chunk), (0, 0)]).reshape(tiles, tile, lanes)
        tally = _tally_by_matmul if method == "matmul" else _tally_by_scatter
        by_tile = tally(place.reshape(tiles, tile, 1), fixed_point.to_digits(rows, shifts), n_nodes)
        by_tile = Int64.shifted(by_tile.reshape(tiles, n_nodes, lanes, -1), 0)
        return sums + by_tile.reduce(lambda limbs: limbs.sum(0, jnp.uint32), tiles)

    sums = lax.fori_loop(0, -(-n // chunk), add_chunk, Int64.zeros((n_nodes, lanes, len(shifts))))
    sums = fixed_point.sum_over_shards(sums, axis).to_float(whole.dtype)
    return (sums * jnp.array([2.0**shift for shift in shifts], whole.dtype)).sum(axis=-1)
