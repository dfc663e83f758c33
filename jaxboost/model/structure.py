"""Reading the structure of a compact forest on the host."""

import numpy as np
from jaxtyping import Int, UInt32

from jaxboost.kernels.forest import Forest


def parents(forest: Forest) -> Int[np.ndarray, " nodes"]:
    """The position of each node's parent, or -1 for a root."""
    inner = np.flatnonzero(forest.nodes.left)
    left = (np.repeat(forest.root, forest.size) + forest.nodes.left)[inner]
    parent = np.full(len(forest.nodes.left), -1)
    parent[left] = parent[left + 1] = inner
    return parent


def levels_in(level_set: UInt32[np.ndarray, " words"]) -> Int[np.ndarray, " levels"]:
    return np.flatnonzero(np.unpackbits(level_set.astype("<u4").view(np.uint8), bitorder="little"))
