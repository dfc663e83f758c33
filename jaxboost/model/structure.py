"""Reading the structure of a compact forest on the host."""

import numpy as np
from jaxtyping import Int, UInt32

from jaxboost.kernels.forest import Forest, compact


def parents(forest: Forest) -> Int[np.ndarray, " nodes"]:
    """The position of each node's parent, or -1 for a root."""
    inner = np.flatnonzero(forest.nodes.left)
    left = (np.repeat(forest.root, forest.size) + forest.nodes.left)[inner]
    parent = np.full(len(forest.nodes.left), -1)
    parent[left] = parent[left + 1] = inner
    return parent


def levels_in(level_set: UInt32[np.ndarray, " words"]) -> Int[np.ndarray, " levels"]:
    return np.flatnonzero(np.unpackbits(level_set.astype("<u4").view(np.uint8), bitorder="little"))


def along_paths(forest: Forest, combine: np.ufunc, values: np.ndarray) -> np.ndarray:
    """Each node's value combined with those of all the nodes above it."""
    total, above = values.copy(), parents(forest)
    while len(rest := np.flatnonzero(above >= 0)):  # each pass doubles the distance covered
        total[rest] = combine(total[rest], total[above[rest]])
        above[rest] = above[above[rest]]
    return total


def depths(forest: Forest) -> Int[np.ndarray, " nodes"]:
    return along_paths(forest, np.add, np.ones(len(forest.nodes.left), np.int64)) - 1


def take_tree(forest: Forest, tree: int) -> Forest:
    """A compact forest of that one tree."""
    nodes, root, size, output, level_sets = forest
    return compact(Forest(nodes, root[tree:], size[tree:], output[tree:], level_sets), 1)
