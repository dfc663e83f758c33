"""Rows kept in order of their node, and visited a chunk at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxboost.data.bins import Bins
from jaxboost.kernels.xla.bins import bin_of, sends_right
from jaxboost.kernels.xla.fixed_point import log2_ceil
from jaxboost.tree.protocol import Splits

_ROUTE_TILE = 1024
_SHORT_CHUNK, _LONG_CHUNK = 1 << 16, 1 << 21


class Spans(NamedTuple):
    """Some nodes' rows are `Partition.rows[side, begin : begin + length]`."""

    side: Int[Array, " nodes"]
    begin: Int[Array, " nodes"]
    length: Int[Array, " nodes"]


class Partition(NamedTuple):
    """A node's children take its span on the other side of `rows`, so nothing is copied back."""

    rows: Int[Array, "2 n"]  # those that are not sampled are in no span
    spans: Spans
    parent: Int[Array, " nodes"]  # -1 for the root

    def spans_of(self, node: Int[Array, " w"], wanted: Bool[Array, " w"]) -> Spans:
        """A span that is not `wanted` comes out empty."""
        side, begin, length = (part[node] for part in self.spans)
        return Spans(side, begin, jnp.where(wanted, length, 0))


class Chunk(NamedTuple):
    """Tiles of rows, each from one span."""

    slot: Int[Array, " tiles"]  # the span of each tile
    place: Int[Array, "tiles tile"]  # each row's position in its span
    real: Bool[Array, "tiles tile"]  # whether that is inside it. Other `rows` are merely in range.
    rows: Int[Array, "tiles tile"]


def at_root(sampled: Bool[Array, " n"], n_nodes: int) -> Partition:
    n, seen = len(sampled), jnp.cumsum(sampled, dtype=jnp.int32)
    rows = jnp.zeros((2, n), jnp.int32).at[0, jnp.where(sampled, seen - 1, n)]
    rows = rows.set(jnp.arange(n, dtype=jnp.int32), mode="drop")
    zeros = jnp.zeros(n_nodes, jnp.int32)
    return Partition(rows, Spans(zeros, zeros, zeros.at[0].set(seen[-1])), zeros - 1)


def chunk_shape(n_rows: int, n_spans: int, tile: int, most_rows: int) -> tuple[int, int]:
    """The tiles in a chunk and the rows in a tile, within the limits given.

    Every chunk costs a GPU a round trip to the host, and a few rows cost as much as a whole chunk.
    """
    rows = max(1, min(max(n_rows // 8, _SHORT_CHUNK), _LONG_CHUNK, most_rows))
    tile = min(1 << log2_ceil(min(tile, max(64, n_rows // 16))), 1 << (rows.bit_length() - 1))
    return min(rows // tile, -(-n_rows // tile) + n_spans // 2), tile


def fold_chunks(
    step: Callable[[Any, Callable[[Array], Chunk]], Any],
    first: Any,
    spans: Spans,
    shape: tuple[int, int],
) -> Any:
    """Call `state = step(state, read)` for each chunk. `read(Partition.rows)` gives the chunk."""
    tiles, tile = shape
    n_tiles = -(-spans.length // tile)
    end = jnp.cumsum(n_tiles, dtype=jnp.int32)

    def visit(i: Array, state: Any) -> Any:
        number = i * tiles + jnp.arange(tiles, dtype=jnp.int32)
        slot = jnp.sum(number[:, None] >= end[:-1], axis=1, dtype=jnp.int32)
        side, begin, length = (part[slot, None] for part in spans)
        place = (number - (end - n_tiles)[slot])[:, None] * tile + jnp.arange(tile, dtype=jnp.int32)
        real = place < length
        at = side, jnp.where(real, begin + place, 0)
        return step(state, lambda rows: Chunk(slot, place, real, rows[at]))

    return lax.fori_loop(jnp.int32(0), -(-end[-1] // tiles), visit, first)


def separate(
    bins: Bins, rows: Int[Array, "2 n"], spans: Spans, splits: Splits
) -> tuple[Int[Array, "2 n"], Int[Array, " w"]]:
    """Move each span to the other side, left rows first. Also count the right ones.

    Right rows fill it from the end, so one pass is enough.
    """
    shape = chunk_shape(bins.n_rows, len(spans.length), _ROUTE_TILE, _LONG_CHUNK)

    def move(state: tuple[Array, Array], read: Callable[[Array], Chunk]) -> tuple[Array, Array]:
        rows, n_right = state
        slot, place, real, row = lax.optimization_barrier(read(rows))  # or XLA may copy `rows`
        index = slot[:, None]
        right = real & sends_right(bins, splits, index, bin_of(bins, splits.feature[index], row))
        in_tile = jnp.cumsum(right, axis=1, dtype=jnp.int32)
        in_chunk = jnp.cumsum(in_tile[:, -1], dtype=jnp.int32) - in_tile[:, -1]
        in_span = n_right[slot] + in_chunk - in_chunk[jnp.argmax(index == slot, axis=1)]
        seen = in_span[:, None] + in_tile
        target = spans.begin[index] + jnp.where(right, spans.length[index] - seen, place - seen)
        rows = rows.at[1 - spans.side[index], jnp.where(real, target, bins.n_rows)]
        return rows.set(row, mode="drop"), n_right.at[slot].add(in_tile[:, -1])

    return fold_chunks(move, (rows, jnp.zeros_like(spans.length)), spans, shape)


def with_children(
    partition: Partition, node: Int[Array, " w"], left: Int[Array, " w"], n_right: Int[Array, " w"]
) -> Partition:
    """Record the spans that `separate` has made. Places where `left` is zero are skipped."""
    side, begin, length = partition.spans_of(node, left > 0)
    children = jnp.where(left > 0, jnp.stack([left, left + 1]), len(partition.parent))
    n_left = length - n_right
    new = 1 - side, jnp.stack([begin, begin + n_left]), jnp.stack([n_left, n_right]), node
    *spans, parent = (
        table.at[children].set(values, mode="drop")
        for table, values in zip((*partition.spans, partition.parent), new, strict=True)
    )
    return Partition(partition.rows, Spans(*spans), parent)
