"""Exact histograms of the rows in some spans."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jaxboost.data.bins import Bins
from jaxboost.kernels.xla import tallies
from jaxboost.kernels.xla.fixed_point import digit_shifts, from_digits, to_digits
from jaxboost.kernels.xla.integers import Int64
from jaxboost.kernels.xla.lookup import owners, sum_by_feature
from jaxboost.kernels.xla.partition import Chunk, Spans, chunk_shape, fold_chunks

_TERMS_PER_BIN = 6  # in a tile, so that clearing and reading its accumulators costs little
_ENTRIES_PER_PASS = 1 << 22


class Table(NamedTuple):
    """What histograms read of a row, laid out so that it lies together.

    Attributes:
        words: A dense row's bins, packed from the lowest bits up. Empty if sparse.
        whole: The gradients, the curvatures and perhaps a count, as whole numbers.
    """

    words: UInt32[Array, "n words"]
    whole: Float[Array, "n lanes"]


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
    bins: Bins, table: Table, bits: int, rows: Int[Array, "2 n"], spans: Spans, method: str | None
) -> Int64:
    """`(spans, bins, lanes)` sums of `table.whole`, whose size is at most `2**bits`."""
    return tallies.by_method(
        method,
        not bins.sparse and bins.widest <= tallies.MATMUL_PLACES,
        lambda method: _build(bins, table, bits, rows, spans, method),
    )


def _build(
    bins: Bins, table: Table, bits: int, rows: Int[Array, "2 n"], spans: Spans, method: str
) -> Int64:
    lanes, width = table.whole.shape[1], len(spans.length)
    cells = max(1, len(bins.cells.entries) // bins.n_rows) if bins.sparse else bins.n_features
    per_row = cells * (2 * lanes + (bins.widest if method == "matmul" else 0))
    longest = max(tallies.TILE_ROWS, _TERMS_PER_BIN * bins.n_bins // cells)
    tiles, tile = chunk_shape(bins.n_rows, width, longest, tallies.CHUNK_CELLS // per_row)
    shifts = digit_shifts(bits, tallies.digit_bits(method, tile))
    tiles = max(1, min(tiles, tallies.CHUNK_CELLS // (4 * bins.n_bins * lanes * len(shifts))))
    terms = -(-bins.n_rows // tile)

    def add(limbs: Array, read: Callable[[Array], Chunk]) -> Array:
        chunk = read(rows)
        digits = to_digits(jnp.where(chunk.real[..., None], table.whole[chunk.rows], 0), shifts)
        if bins.sparse:
            sums = _tally_sparse(bins, chunk, digits, min(tiles * tile * cells, _ENTRIES_PER_PASS))
        else:
            sums = _tally_dense(bins, table, chunk, digits, method)
        slot = jnp.where(chunk.real[:, 0], chunk.slot, width)
        return limbs.at[slot].add(from_digits(sums, shifts).split(terms), mode="drop")

    limbs = Int64.zeros((width, bins.n_bins, lanes)).split(terms)
    return Int64.join(fold_chunks(add, limbs, spans, (tiles, tile)), terms)


def _tally_dense(
    bins: Bins, table: Table, chunk: Chunk, digits: Int[Array, "tiles tile lanes d"], method: str
) -> Int[Array, "tiles bins lanes d"]:
    start, dtype = bins.layout.start, bins.cells.by_feature.dtype
    b = (table.words[chunk.rows][..., None] >> _bin_shifts(bins)).astype(dtype)
    b = b.reshape(*chunk.rows.shape, -1)[..., : bins.n_features].astype(jnp.int32)
    if method == "scatter":
        place = jnp.where(chunk.real[..., None], start[:-1] + b, bins.n_bins)
        return tallies.scatter(place, digits, bins.n_bins)
    feature, position = owners(start, bins.n_bins), jnp.arange(bins.n_bins, dtype=jnp.int32)
    sums = tallies.matmul(b, digits, bins.widest).at[:, feature, position - start[feature]]
    return sums.get(mode="fill", fill_value=0)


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
