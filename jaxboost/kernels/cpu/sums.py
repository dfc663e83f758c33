"""Sums over the rows of each leaf, in float64 and in an order that no thread count changes."""

from typing import Any

from jaxboost.kernels.cpu.intrinsics import add_pair, flat
from jaxboost.native import U, kernel, share

_ROWS_PER_SUM = 32


def count_blocks(n_rows: int, n_nodes: int) -> int:
    """Each block of rows has its own sums. Together they take less room than the rows."""
    return max(1, min(128, n_rows // max(8192, _ROWS_PER_SUM * n_nodes)))


def count_copies(n_rows: int, n_nodes: int) -> int:
    """Rows take turns at copies of the sums, so that in a large leaf no add waits for the last."""
    return 4 if n_rows >= _ROWS_PER_SUM * n_nodes else 1


@kernel
def sum_blocks(thread: int, threads: int, leaf: Any, values: tuple, sums: Any) -> None:
    """`values` are arrays `(k, rows)`, and `sums` is `(blocks, k, copies, nodes, arrays)`.

    The first copy ends up with the block's sums.
    """
    copies, size = sums.shape[2], sums.shape[3] * len(values)
    for block in range(*share(len(sums), thread, threads)):
        begin, end = share(len(leaf), block, len(sums))
        for k in range(sums.shape[1]):
            out = flat(sums[block, k])
            for i in range(len(out)):
                out[U(i)] = 0.0
            for row in range(begin, end):
                at = (row & (copies - 1)) * size + leaf[U(row)] * len(values)
                if len(values) == 2:
                    add_pair(out, at, values[0][U(k), U(row)], values[-1][U(k), U(row)])
                    continue
                for index in range(len(values)):
                    out[U(at + index)] += values[index][U(k), U(row)]
            for copy in range(1, copies):
                for i in range(size):
                    out[U(i)] += out[U(copy * size + i)]


@kernel
def add_blocks(thread: int, threads: int, sums: Any, out: Any) -> None:
    """`out` is `(arrays, nodes, k)`."""
    begin, end = share(out.shape[1], thread, threads)
    for k in range(out.shape[2]):
        for node in range(begin, end):
            for index in range(len(out)):
                total = 0.0
                for block in range(len(sums)):
                    total += sums[U(block), U(k), 0, U(node), U(index)]
                out[index, node, k] = total
