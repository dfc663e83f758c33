"""Sums over the rows of each leaf, in float64 and in an order that no thread count changes."""

from typing import Any

from jaxboost.native import U, kernel, share


def count_blocks(n_rows: int, n_nodes: int) -> int:
    """Each block of rows has its own sums. Together they take less room than the rows."""
    return max(1, min(128, n_rows // max(8192, 32 * n_nodes)))


@kernel
def sum_blocks(thread: int, threads: int, leaf: Any, values: tuple, sums: Any) -> None:
    """`values` are arrays of one shape `(k, rows)`, and `sums` is `(blocks, k, nodes, arrays)`."""
    for block in range(*share(len(sums), thread, threads)):
        begin, end = share(len(leaf), block, len(sums))
        for k in range(sums.shape[1]):
            out = sums[block, k].reshape(sums.shape[2] * len(values))
            for i in range(len(out)):
                out[U(i)] = 0.0
            for row in range(begin, end):
                at = leaf[U(row)] * len(values)
                if len(values) == 2:  # with all loads first, this is one vector add
                    a = out[U(at)] + values[0][U(k), U(row)]
                    b = out[U(at + 1)] + values[-1][U(k), U(row)]
                    out[U(at)], out[U(at + 1)] = a, b
                    continue
                for index in range(len(values)):
                    out[U(at + index)] += values[index][U(k), U(row)]


@kernel
def add_blocks(thread: int, threads: int, sums: Any, out: Any) -> None:
    """`out` is `(arrays, nodes, k)`."""
    begin, end = share(out.shape[1], thread, threads)
    for k in range(out.shape[2]):
        for node in range(begin, end):
            for index in range(len(out)):
                total = 0.0
                for block in range(len(sums)):
                    total += sums[U(block), U(k), U(node), U(index)]
                out[index, node, k] = total
