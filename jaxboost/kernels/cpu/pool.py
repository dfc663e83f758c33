"""Where each node's histogram comes from: its rows, or its parent's less its sibling's."""

from typing import Any

from jaxboost.kernels.cpu.workspace import BEGIN, END, PARENT, SLOT, Work
from jaxboost.native import U, inline, kernel

# A listed node has no histogram: the search visits its rows. As it does so, it takes them from a
# deducted sibling's, which starts as their parent's.
LISTED, BUILT, SUBTRACTED, DEDUCTED = range(4)


@inline
def node_size(nodes: Any, node: int) -> int:
    return nodes[node, END] - nodes[node, BEGIN]


@inline
def take_slot(free: Any) -> int:
    free[0] -= 1
    return free[free[0] + 1]


@inline
def release_slot(work: Work, node: int) -> None:
    if work.nodes[node, SLOT] >= 0:
        work.free[0] += 1
        work.free[work.free[0]], work.nodes[node, SLOT] = work.nodes[node, SLOT], -1


@kernel
def plan(
    thread: int,
    threads: int,
    first: int,
    count: int,
    root_totals: Any,
    few_rows: float,
    work: Work,
    source: Any,
) -> None:
    """Give the window's nodes their totals, their sources and their slots of the pool."""
    nodes, sums = work.nodes, work.sums
    for i in range(len(source)):
        source[i] = LISTED
    if first == 0:
        for lane in range(sums.shape[2]):
            sums[0, 0, lane] = 0
            for part in range(len(root_totals)):
                sums[0, 0, lane] += root_totals[part, lane]
        if count and work.free[0] and node_size(nodes, 0) > few_rows:
            source[0], nodes[0, SLOT] = BUILT, take_slot(work.free)
        return
    for left in range(first, first + count, 2):
        parent = nodes[left, PARENT]
        for lane in range(sums.shape[2]):
            sums[left, 0, lane] = sums[parent, 1, lane]
            sums[left + 1, 0, lane] = sums[parent, 0, lane] - sums[parent, 1, lane]
        right_smaller = node_size(nodes, left + 1) < node_size(nodes, left)
        small, large = left + right_smaller, left + 1 - right_smaller
        kept = nodes[parent, SLOT] >= 0
        listed = kept and node_size(nodes, small) <= few_rows
        if node_size(nodes, large) <= few_rows or work.free[0] < 2 - kept - listed:
            release_slot(work, parent)
            continue
        if not listed:
            source[small - first], nodes[small, SLOT] = BUILT, take_slot(work.free)
        source[large - first] = DEDUCTED if listed else SUBTRACTED if kept else BUILT
        nodes[large, SLOT] = nodes[parent, SLOT] if kept else take_slot(work.free)
        nodes[parent, SLOT] = -1


@kernel
def complete(
    work: Work, node: int, source: int, partial: Any, partial_node: Any, begin: int, end: int
) -> None:
    """Finish words `begin` to `end` of a node's histogram, after those of a built sibling."""
    histogram = work.pool[work.nodes[node, SLOT], begin:end]
    if source == SUBTRACTED:
        sibling = work.pool[work.nodes[node + 1 if node % 2 else node - 1, SLOT], begin:end]
        for i in range(len(histogram)):
            histogram[U(i)] -= sibling[U(i)]
    for thread in range(len(partial_node)):
        if partial_node[thread] == node:
            part = partial[thread, begin:end]
            for i in range(len(histogram)):
                histogram[U(i)] += part[U(i)]
