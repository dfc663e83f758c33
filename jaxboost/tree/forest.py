"""Fitted trees as flat arrays."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Int32, UInt32

from jaxboost.runtime.arrays import AnyArray
from jaxboost.runtime.wide import Wide


class Nodes(NamedTuple):
    """The nodes of all trees, end to end.

    A row goes right if its value is above the threshold. In a categorical split, those in the
    node's set of categories go one way, and missing values and all others go the other.
    """

    # The left child, counted from the tree's root and after its parent. The right child follows it.
    left: Int32[AnyArray, " nodes"]  # zero in a leaf, as are `feature` and `gain`
    feature: Int32[AnyArray, " nodes"]
    threshold: Wide
    missing_left: Bool[AnyArray, " nodes"]
    category_set: Int32[AnyArray, " nodes"]  # its row of `Forest.category_sets`, or -1
    value: Float[AnyArray, "nodes width"]  # the learning rate included; zero except in leaves
    gain: Float[AnyArray, " nodes"]
    cover: Float[AnyArray, " nodes"]  # the Hessian of its training rows, summed over outputs


class Forest(NamedTuple):
    """Trees whose values add up to the raw score."""

    nodes: Nodes
    root: Int32[AnyArray, " trees"]  # the position of each tree's first node, ascending
    size: Int32[AnyArray, " trees"]  # the number of nodes in use. Padding may follow them.
    output: Int32[AnyArray, " trees"]  # the first of the `width` outputs that the tree adds to
    category_sets: UInt32[AnyArray, "sets words"]  # category `i` is bit `i % 32` of word `i // 32`


def unstack(stacked: Forest) -> Forest:
    """Turn forests of one shape, stacked on a new first axis, into one that keeps their padding."""
    xp = np if isinstance(stacked.root, np.ndarray) else jnp
    order = xp.arange(len(stacked.root), dtype=np.int32)[:, None]
    own = stacked.nodes.category_set
    own = xp.where(own < 0, -1, own + order * stacked.category_sets.shape[1])
    root = stacked.root + order * own.shape[1]
    shifted = stacked._replace(nodes=stacked.nodes._replace(category_set=own), root=root)
    return jax.tree.map(lambda a: a.reshape(a.shape[0] * a.shape[1], *a.shape[2:]), shifted)


def compact(forest: Forest, n_trees: int | None = None) -> Forest:
    """The first trees as NumPy arrays, without padding or unused category sets."""
    forest = jax.tree.map(np.asarray, forest)
    size = forest.size[:n_trees].copy()
    root = np.cumsum(size, dtype=np.int32) - size
    used = np.repeat(forest.root[:n_trees] - root, size) + np.arange(size.sum())
    nodes = jax.tree.map(lambda a: a[used], forest.nodes)
    categorical = nodes.category_set >= 0
    category_sets = forest.category_sets[nodes.category_set[categorical]]
    category_set = np.where(categorical, np.cumsum(categorical, dtype=np.int32) - 1, -1)
    output = forest.output[:n_trees].copy()
    return Forest(nodes._replace(category_set=category_set), root, size, output, category_sets)


def concatenate(forests: list[Forest]) -> Forest:
    """Join forests of one leaf width, in order."""
    traced = any(isinstance(a, jax.Array) for a in jax.tree.leaves(forests))
    xp = jnp if traced else np
    words = max(forest.category_sets.shape[1] for forest in forests)
    shifted, n_nodes, n_sets = [], 0, 0
    for nodes, root, size, output, sets in forests:
        category_set = xp.where(nodes.category_set < 0, -1, nodes.category_set + n_sets)
        nodes = nodes._replace(category_set=category_set)
        sets = xp.pad(sets, [(0, 0), (0, words - sets.shape[1])])
        shifted.append(Forest(nodes, root + n_nodes, size, output, sets))
        n_nodes, n_sets = n_nodes + len(nodes.left), n_sets + len(sets)
    return jax.tree.map(lambda *parts: xp.concatenate(parts), *shifted)


def no_trees(n_outputs: int, dtype: Any) -> Forest:
    """The forest of a linear model."""
    index, real = np.zeros(0, np.int32), np.zeros(0, dtype)
    value = np.zeros((0, n_outputs), dtype)
    nodes = Nodes(index, index, Wide.of(real), np.zeros(0, bool), index, value, real, real)
    return Forest(nodes, index, index, index, np.zeros((0, 0), np.uint32))


def parents(forest: Forest) -> Int[np.ndarray, " nodes"]:
    """The position of each node's parent, or -1 for a root."""
    inner = np.flatnonzero(forest.nodes.left)
    left = (np.repeat(forest.root, forest.size) + forest.nodes.left)[inner]
    parent = np.full(len(forest.nodes.left), -1)
    parent[left] = parent[left + 1] = inner
    return parent


def categories_in(words: UInt32[AnyArray, " words"]) -> Int[np.ndarray, " categories"]:
    return np.flatnonzero(np.unpackbits(np.array(words, "<u4").view(np.uint8), bitorder="little"))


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
    nodes, root, size, output, category_sets = forest
    return compact(Forest(nodes, root[tree:], size[tree:], output[tree:], category_sets), 1)
