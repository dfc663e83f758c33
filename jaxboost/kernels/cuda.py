"""Kernels for NVIDIA GPUs: the portable ones, with their two passes over a node's rows replaced."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxboost.data.bins import Bins
from jaxboost.kernels.xla import XlaKernels
from jaxboost.kernels.xla.bins import sends_right
from jaxboost.kernels.xla.fixed_point import Int64
from jaxboost.kernels.xla.histograms import PackedRows
from jaxboost.kernels.xla.partition import Spans
from jaxboost.runtime import ptx
from jaxboost.runtime.numba_jit import inline
from jaxboost.runtime.ptx import Grid, add_atomically, as_uint64, wait
from jaxboost.tree.protocol import Splits

_ROWS_PER_THREAD = 4  # at least, or clearing and flushing the sums would take most of the time

_MOVES_PER_THREAD = 8
# In shared memory: the tile's left and right counts, the places claimed for them, and its rows.
_COUNTS, _CLAIMS, _ROWS = 0, 2, 4


@dataclass(frozen=True)
class CudaKernels(XlaKernels):
    """A sparse table, or one with over 1,024 bins in a feature, is left to the portable passes."""

    method: str | None = "scatter"
    # The grid to aim for. Every GPU can launch 256 threads with 48 KiB, whatever their registers,
    # and an H100 holds half of these blocks at once.
    limit: Grid = Grid(blocks=1056, threads=256, shared_words=12_288)
    launch: Callable[..., tuple] = ptx.launch

    def build(self, bins: Bins, table: PackedRows, rows: Int[Array, "2 n"], spans: Spans) -> Int64:
        if not words_per_group(bins, self.limit):
            return super().build(bins, table, rows, spans)
        return build(self.launch, self.limit, bins, table, rows, spans)

    def separate(
        self, bins: Bins, rows: Int[Array, "2 n"], spans: Spans, splits: Splits
    ) -> tuple[Int[Array, "2 n"], Int[Array, " w"]]:
        if not words_per_group(bins, self.limit):
            return super().separate(bins, rows, spans, splits)
        return separate(self.launch, self.limit, bins, rows, spans, splits)


def words_per_group(bins: Bins, limit: Grid) -> int:
    """How many words of a row have features whose sums fit in shared memory. It may be none."""
    return 0 if bins.sparse else min(limit.shared_words // _shared_per_word(bins), limit.threads)


def _features_per_word(bins: Bins) -> int:
    return 4 // bins.cells.by_feature.dtype.itemsize


def _shared_per_word(bins: Bins) -> int:
    return 4 * bins.widest * _features_per_word(bins)


def build(
    launch: Any, limit: Grid, bins: Bins, table: PackedRows, rows: Int[Array, "2 n"], spans: Spans
) -> Int64:
    (n, n_words), lanes, width = table.words.shape, table.whole.shape[1], len(spans.length)
    groups = -(-n_words // words_per_group(bins, limit))
    group_words, tasks = -(-n_words // groups), groups * -(-lanes // 2)
    parts = max(1, min(limit.blocks // tasks, n // (_ROWS_PER_THREAD * limit.threads)))
    grid = Grid(parts * tasks, limit.threads, group_words * _shared_per_word(bins))
    sizes = n, n_words, lanes, width, bins.n_features, bins.n_bins, bins.widest
    sizes = *sizes, _features_per_word(bins), group_words
    sums = jnp.zeros((width, bins.n_bins, lanes, 2), jnp.uint32)
    (sums,) = launch(add_rows, grid, sizes, (bins.layout.start, *table, rows, *spans), (sums,))
    return Int64(sums[..., 0], sums[..., 1])


@inline
def _add(shared: Any, cell: int, n_cells: int, value: Any) -> None:
    low = np.uint32(value)
    carry = np.uint32(add_atomically(shared, cell, low) + low) < low
    high = np.uint32((value >> 32) + carry)
    if high:
        add_atomically(shared, cell + n_cells, high)


def add_rows(
    thread: int,
    threads: int,
    block: int,
    blocks: int,
    barrier: Any,
    shared: Any,
    sizes: Any,
    start: Any,
    words: Any,
    whole: Any,
    rows: Any,
    side: Any,
    begin: Any,
    length: Any,
    sums: Any,
) -> None:
    """A block takes one group of features, two lanes, and an equal share of the rows of all spans.

    Shared memory adds only 32 bits at a time, so a sum is two words, with a carry between them.
    """
    n, n_words, lanes, width, n_features = sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]
    n_bins, widest, per_word, group_words = sizes[5], sizes[6], sizes[7], sizes[8]
    groups = (n_words + group_words - 1) // group_words
    tasks, bin_bits = groups * ((lanes + 1) // 2), 32 // per_word
    # Neighbouring blocks read the same rows, and so find them in the cache.
    part, parts, lane = block // tasks, blocks // tasks, block % tasks // groups * 2
    first_word = block % groups * group_words
    own_words, own_lanes = min(group_words, n_words - first_word), min(2, lanes - lane)
    n_cells = own_words * per_word * widest

    # A thread keeps to one word of its rows, so a warp's additions spread over several features.
    word, stride = thread % own_words, threads // own_words
    own_features = min(per_word, n_features - (first_word + word) * per_word)
    offset = thread // own_words if thread < stride * own_words else n

    total = 0
    for slot in range(width):
        total += length[slot]
    share = max((total + parts - 1) // parts, _ROWS_PER_THREAD * threads)
    skip = part * share
    for slot in range(width):
        low, high = max(skip, 0), min(skip + share, length[slot])
        skip -= length[slot]
        if low >= high:
            continue
        cell = np.int64(thread)
        while cell < 4 * n_cells:  # Numba would vectorise a `range`, for the host
            shared[cell] = 0
            cell += threads
        wait(barrier)

        first = side[slot] * n + begin[slot]
        place = first + low + offset
        while place < first + high:
            row = rows[place]
            place += stride
            packed = words[row * n_words + first_word + word]
            one = np.int64(whole[row * lanes + lane])
            other = np.int64(whole[row * lanes + lane + own_lanes - 1])
            for i in range(4):
                if i < own_features:
                    b = packed >> i * bin_bits & (1 << bin_bits) - 1
                    cell = (word * per_word + i) * widest + b
                    _add(shared, cell, n_cells, one)
                    if own_lanes == 2:
                        _add(shared, cell + 2 * n_cells, n_cells, other)
        wait(barrier)

        item: Any = np.int64(thread)
        while item < 2 * n_cells:
            cell, second = item >> 1, item & 1
            source = 2 * n_cells * second + cell
            value = np.uint64(shared[source]) | np.uint64(shared[source + n_cells]) << np.uint64(32)
            if value:  # so never for padding
                feature, b = divmod(np.uint32(cell), np.uint32(widest))
                at = slot * n_bins + start[first_word * per_word + feature] + b
                add_atomically(as_uint64(sums), at * lanes + lane + second, value)
            item += threads
        wait(barrier)


def separate(
    launch: Any, limit: Grid, bins: Bins, rows: Int[Array, "2 n"], spans: Spans, splits: Splits
) -> tuple[Int[Array, "2 n"], Int[Array, " w"]]:
    width, tile = len(spans.length), _MOVES_PER_THREAD * limit.threads
    grid = Grid(min(limit.blocks, bins.n_rows // tile + width), limit.threads, _ROWS + tile)
    every_bin = jnp.arange(bins.widest, dtype=jnp.int32)
    right = sends_right(bins, splits, jnp.arange(width)[:, None], every_bin).astype(jnp.uint8)
    sizes = bins.n_rows, width, bins.widest
    reads = bins.cells.by_feature, splits.feature, right, *spans
    moved = jnp.zeros((width, 2), jnp.int32)
    rows, moved = launch(move_rows, grid, sizes, reads, (rows, moved))
    return rows, moved[:, 1]


def move_rows(
    thread: int,
    threads: int,
    block: int,
    blocks: int,
    barrier: Any,
    shared: Any,
    sizes: Any,
    by_feature: Any,
    feature: Any,
    right: Any,
    side: Any,
    begin: Any,
    length: Any,
    rows: Any,
    moved: Any,
) -> None:
    """A block sorts a tile of rows in shared memory, and claims places at both ends of their span.

    So the order of a node's rows differs from run to run, which integer sums cannot notice.
    """
    n, width, widest, tile = sizes[0], sizes[1], sizes[2], _MOVES_PER_THREAD * threads
    first = block * tile  # blocks take the tiles of all spans in turn
    for slot in range(width):
        source, target = side[slot] * n + begin[slot], (1 - side[slot]) * n + begin[slot]
        column, count = feature[slot] * n, length[slot]
        while first < count:
            size = min(tile, count - first)
            if thread < 2:
                shared[_COUNTS + thread] = 0
            wait(barrier)

            for i in range(thread, size, threads):
                row = rows[source + first + i]
                if right[slot * widest + by_feature[column + row]]:
                    shared[_ROWS + size - 1 - add_atomically(shared, _COUNTS + 1, 1)] = row
                else:
                    shared[_ROWS + add_atomically(shared, _COUNTS, 1)] = row
            wait(barrier)

            if thread < 2:
                claim = add_atomically(moved, 2 * slot + thread, shared[_COUNTS + thread])
                shared[_CLAIMS + thread] = claim
            wait(barrier)

            for i in range(thread, size, threads):
                is_left = i < shared[_COUNTS]
                shift = shared[_CLAIMS] if is_left else count - shared[_CLAIMS + 1] - size
                rows[target + shift + i] = shared[_ROWS + i]
            wait(barrier)
            first += blocks * tile
        first -= (count + tile - 1) // tile * tile
