"""Moving rows to their children in one launch.

A block sorts a tile of rows in shared memory, and claims room for them at the two ends of their
span. So the order of a node's rows differs from run to run, which integer sums cannot notice.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxboost.data.bins import Bins
from jaxboost.kernels.cuda.bridge import Grid, add_atomically, wait
from jaxboost.kernels.interface import Splits
from jaxboost.kernels.xla.lookup import sends_right
from jaxboost.kernels.xla.partition import Spans

_ROWS_PER_THREAD = 8
# In shared memory: the tile's left and right counts, the places claimed for them, and its rows.
_COUNTS, _CLAIMS, _ROWS = 0, 2, 4


def separate(
    launch: Any, limit: Grid, bins: Bins, rows: Int[Array, "2 n"], spans: Spans, splits: Splits
) -> tuple[Int[Array, "2 n"], Int[Array, " w"]]:
    width, tile = len(spans.length), _ROWS_PER_THREAD * limit.threads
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
    n, width, widest, tile = sizes[0], sizes[1], sizes[2], _ROWS_PER_THREAD * threads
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
