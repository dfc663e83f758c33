"""The CPU kernels' scratch for one tree, and the fixed-point form of the rows' statistics.

A row has one *lane* for each output's gradient, one for each curvature, and two more if rows are
counted. Lanes are rounded to integers, so sums do not depend on their order or on the threads. A
*narrow* row holds two lanes in each 64-bit word, which halves the work; a wide row holds one.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float64, Int32, Int64, UInt32

from jaxboost.data.bins import Bins, Cells, Layout
from jaxboost.kernels.cpu.bins import Bundles
from jaxboost.runtime.ffi import empty
from jaxboost.runtime.intrinsics import clear
from jaxboost.runtime.numba_jit import U, inline, kernel
from jaxboost.runtime.threads import share
from jaxboost.tree.protocol import Sizes

NARROW_BITS = 18
NARROW_ROWS = 8190  # the rows that a narrow sum can take: under 2**(31 - NARROW_BITS)
PACKED_BLOCK = 256  # rows, whose words stay in the cache from lane to lane

# Columns of `Workspace.nodes`.
BEGIN, END, PARENT, SLOT, LEFT = range(5)

_POOL_BYTES = 256 << 20
_HISTOGRAM_BYTES = 32 << 20
_PRECISION_SAMPLE = 2048


class Packed(NamedTuple):
    """Every row's lanes."""

    words: Int64[np.ndarray, " slices*n*width"]  # so that one vector add serves `width` words
    unit: Float64[np.ndarray, " lanes"]  # the value of one integer step, a power of two
    narrow: Bool[np.ndarray, " 1"]


class Workspace(NamedTuple):
    """What changes as the tree grows."""

    rows: UInt32[np.ndarray, " n"]  # ascending within each node, then those left out of the sample
    spare: UInt32[np.ndarray, " n"]  # holds `rows` while they are moved
    # Each node's span of `rows`, its parent, its slot of the pool or -1, and its left child once
    # its rows have been moved.
    nodes: Int32[np.ndarray, "nodes 5"]
    sums: Int64[np.ndarray, "nodes 2 lanes"]  # of each node, and of its best split's left side
    pool: Int64[np.ndarray, "slots bins*lanes"]  # histograms
    free: Int32[np.ndarray, " slots+1"]  # the number of free slots, then a stack of them


class TreeData(NamedTuple):
    """What histograms are built from."""

    layout: Layout
    cells: Cells
    bundles: Bundles
    packed: Packed


def count_lanes(n_outputs: int, sizes: Sizes) -> int:
    return 2 * (n_outputs + sizes.count_rows)


def padded_words(n_lanes: int) -> int:
    return n_lanes if n_lanes <= 4 else -(-n_lanes // 8) * 8


def describe(bins: Bins, n_lanes: int, sizes: Sizes) -> tuple[Packed, Workspace]:
    n, histogram_bytes = bins.n_rows, 8 * bins.n_bins * n_lanes
    slots = min(sizes.nodes // 2 + 1, _POOL_BYTES // histogram_bytes)
    slots = slots if histogram_bytes <= _HISTOGRAM_BYTES else 0
    packed = Packed(
        words=empty((n * padded_words(n_lanes),), "int64"),
        unit=empty((n_lanes,), "float64"),
        narrow=empty((1,), bool),
    )
    return packed, Workspace(
        rows=empty((n,), np.uint32),
        spare=empty((n,), np.uint32),
        nodes=empty((sizes.nodes, 5), np.int32),
        sums=empty((sizes.nodes, 2, n_lanes), "int64"),
        pool=empty((slots, bins.n_bins * n_lanes), "int64"),
        free=empty((slots + 1,), np.int32),
    )


@inline
def word_layout(n_lanes: int, narrow: bool) -> tuple[int, int]:
    """A row's number of words, and how many make a vector."""
    n_words = n_lanes // 2 if narrow else n_lanes
    return n_words, n_words if n_words <= 2 else 4 if n_words <= 4 else 8


@inline
def word_offset(word: int, length: int) -> int:
    """Where the first item's `word` lies in a flat `(slices, length, width)` array."""
    return (word >> 3) * 8 * length + (word & 7)


@inline
def add_word(cells: Any, cell: int, word: int, value: Any, narrow: bool) -> None:
    """Add the one or two lanes in a word to the cell that begins at `cell`."""
    if narrow:
        low: Any = np.int64(np.int32(value))
        cells[U(cell + 2 * word)] += low
        cells[U(cell + 2 * word + 1)] += (value - low) >> 32
    else:
        cells[U(cell + word)] += value


@inline
def _largest_word(words: Any, step: int) -> Any:
    """Without their signs, floats sort as their top words do, and integer maxima vectorise."""
    top = np.int32(0)
    for i in range(len(words) // step):
        top = max(top, np.int32(words[U(i * step + step - 1)] & 0x7FFFFFFF))
    return top


@kernel
def measure(
    thread: int, threads: int, g: Any, h: Any, sampled: Any, peaks: Any, counts: Any
) -> None:
    """Each thread's power of two above all of each lane, and its number of sampled rows."""
    begin, end = share(len(sampled), thread, threads)
    for lane in range(2 * len(g)):
        values = (g[lane] if lane < len(g) else h[lane - len(g)])[begin:end]
        if values.itemsize == 4:
            peaks[thread, lane] = (_largest_word(values.view(np.int32), 1) >> 23) - 126
        else:
            peaks[thread, lane] = (_largest_word(values.view(np.int32), 2) >> 20) - 1022
    counts[thread] = _count(sampled[begin:end])


@inline
def _count(flags: Any) -> int:
    count, ones = 0, flags.view(np.uint8)
    for i in range(len(ones)):
        count += ones[U(i)]
    return count


@kernel
def choose_units(
    thread: int,
    threads: int,
    g: Any,
    h: Any,
    peaks: Any,
    counts: Any,
    may_narrow: bool,
    packed: Packed,
    work: Workspace,
) -> None:
    """Choose narrow rows unless over 1% of the values would round coarsely. Set up the root."""
    n_outputs, n = g.shape
    coarse = present = 0
    for lane in range(2 * n_outputs):
        exponent = -900
        for other in range(len(peaks)):
            exponent = max(exponent, peaks[other, lane])
        packed.unit[lane] = 2.0 ** np.float64(exponent - NARROW_BITS)
    for first in (0, n_outputs):
        values = h if first else g
        for row in range(0, n if may_narrow else 0, max(1, n // _PRECISION_SAMPLE) | 1):
            steps = 0.0
            for k in range(n_outputs):
                steps = max(steps, abs(values[k, row]) / packed.unit[first + k])
            present += steps > 0
            coarse += 0 < steps < 8
    packed.narrow[0] = may_narrow and 100 * coarse <= present
    wide_bits = 61 - math.ceil(math.log2(n))
    for lane in range(len(packed.unit)):
        if lane >= 2 * n_outputs:
            packed.unit[lane] = 1.0
        elif not packed.narrow[0]:
            packed.unit[lane] *= 2.0 ** np.float64(NARROW_BITS - wide_bits)

    root = work.nodes[0]
    root[BEGIN], root[END], root[PARENT], root[SLOT], root[LEFT] = 0, 0, -1, -1, 0
    for count in counts:
        root[END] += count
    work.free[0] = len(work.pool)
    for slot in range(len(work.pool)):
        work.free[len(work.pool) - slot] = slot


@inline
def _pack_lanes(
    low: Any, high: Any, units: Any, narrow: bool, out: Any, width: int, totals: Any, buffer: Any
) -> None:
    """Round two lanes of a run of rows into one word each, or into two adjacent words.

    Only a loop that leaves no gaps vectorises, so words that have to be spread go through `buffer`.
    """
    own = 1 if narrow else 2
    words = out if width == own else buffer
    low_scale, high_scale, low_total, high_total = 1 / units[0], 1 / units[1], totals[0], totals[1]
    for i in range(len(low)):
        a = np.int64(np.rint(low[U(i)] * low_scale))
        b: Any = np.int64(np.rint(high[U(i)] * high_scale))
        low_total, high_total = low_total + a, high_total + b
        if narrow:
            words[U(i)] = a + (b << 32)
        else:
            words[U(2 * i)], words[U(2 * i + 1)] = a, b
    totals[0], totals[1] = low_total, high_total
    for word in range(own * (width > own)):
        for i in range(len(low)):
            out[U(i * width + word)] = buffer[U(i * own + word)]


@kernel
def pack(
    thread: int,
    threads: int,
    g: Any,
    h: Any,
    sampled: Any,
    counts: Any,
    packed: Packed,
    work: Workspace,
    totals: Any,
    buffers: Any,
) -> None:
    """Round each thread's rows, add them up, and list them."""
    (n_outputs, n), narrow = g.shape, packed.narrow[0]
    begin, end = share(n, thread, threads)
    _, width = word_layout(len(packed.unit), narrow)
    clear(totals[thread])
    buffer, size = buffers[thread], max(1, end - begin) if len(packed.unit) == 2 else PACKED_BLOCK
    for first in range(begin, end, size):
        rows = slice(first, min(first + size, end))
        for lane in range(0, len(packed.unit), 2):
            out = packed.words[word_offset(lane // 2 if narrow else lane, n) + first * width :]
            units, total = packed.unit[lane:], totals[thread, lane:]
            if lane == 2 * n_outputs:
                _pack_lanes(sampled[rows], sampled[rows], units, narrow, out, width, total, buffer)
                continue
            low = (g[lane] if lane < n_outputs else h[lane - n_outputs])[rows]
            high = (g[lane + 1] if lane + 1 < n_outputs else h[lane + 1 - n_outputs])[rows]
            if narrow:  # as a constant, this lets the loop vectorise
                _pack_lanes(low, high, units, True, out, width, total, buffer)
            else:
                _pack_lanes(low, high, units, False, out, width, total, buffer)

    inside = 0
    for other in range(thread):
        inside += counts[other]
    outside = work.nodes[0, END] + begin - inside
    leading = counts[thread] * (_count(sampled[begin : begin + counts[thread]]) == counts[thread])
    for i in range(leading):  # with no sampling, only padding follows these
        work.rows[U(inside + i)] = begin + i
    inside += leading
    for row in range(begin + leading, end):
        taken = sampled[U(row)]
        work.rows[U(inside if taken else outside)] = row
        inside, outside = inside + taken, outside + 1 - taken


@inline
def node_size(nodes: Any, node: int) -> int:
    return nodes[node, END] - nodes[node, BEGIN]
