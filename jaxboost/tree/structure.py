"""One tree's structure while it is in training, in bins and padded; and sums along its paths."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

from jaxboost.config import Params
from jaxboost.data.bins import Bins, Layout, Matrix
from jaxboost.runtime import wide
from jaxboost.runtime.arrays import AnyArray, bisect, static
from jaxboost.tree.forest import Forest, Nodes
from jaxboost.tree.protocol import Kernels, Sizes, Splits

_WINDOW = 64
_WINDOW_CELLS = 1 << 24


class TreeStructure(NamedTuple):
    """A tree as it grows: splits on bins, and no leaf values."""

    size: Int[Array, ""]  # the number of nodes in use
    left: Int[Array, " nodes"]  # each node's left child, which is odd; zero in a leaf or padding
    depth: Int[Array, " nodes"]
    bounds: Float[Array, "nodes 2 k"]  # each node's least and greatest value
    direction: Int[Array, "nodes k"]  # the sign that the rise from left to right must have, or zero
    splits: Splits  # each node's best, which is in force only where `left` is not zero
    threshold: wide.Wide  # each split's, once the tree has stopped growing


class Tree(NamedTuple):
    """A tree whose leaves are to be solved, with `bounds` and `direction` as above."""

    forest: Forest  # of this one tree
    leaf: Int[Array, " n"]  # of each training row
    bounds: Float[Array, "nodes 2 k"]
    direction: Int[Array, "nodes k"]
    refitted: bool = False  # then it has earlier values, and `bounds` are only `max_delta_step`


@register_dataclass
@dataclass(frozen=True)
class FixedSplits:
    """A model's trees and a table's features, which `refit` uses in place of the grower."""

    forest: Forest
    X: Matrix
    max_nodes: int = static()

    def tree(
        self, kernels: Kernels, number: Int[AnyArray, ""], monotone: AnyArray, params: Params
    ) -> Tree:
        forest, place = jax.tree.map(jnp.asarray, self.forest), jnp.arange(self.max_nodes)
        if not len(forest.root):  # no round will run, but one is traced
            blank = jax.tree.map(lambda a: jnp.zeros((1, *a.shape[1:]), a.dtype), forest)
            forest = blank._replace(category_sets=forest.category_sets)
        size, output = forest.size[number, None], forest.output[number, None]
        own = jnp.where(place < size, forest.root[number] + place, len(forest.nodes.left))
        nodes = jax.tree.map(lambda a: a.at[own].get(mode="fill", fill_value=0), forest.nodes)
        categorical = (nodes.left > 0) & (nodes.category_set >= 0)
        sets = forest.category_sets[nodes.category_set if len(forest.category_sets) else slice(0)]
        nodes = nodes._replace(category_set=jnp.where(categorical, place, -1).astype(jnp.int32))
        tree = Forest(nodes, jnp.zeros(1, jnp.int32), size, output, sets)
        width = nodes.value.shape[1]
        direction = jnp.zeros((self.max_nodes, width), jnp.int8)
        if len(monotone):  # a split at infinity parts only the missing values, which have no order
            ordered = wide.truncate(nodes.threshold) < jnp.inf
            direction = monotone[nodes.feature] * ordered[:, None]
        leaf = kernels.traverse(*lax.stop_gradient((tree, self.X)))[0]
        return Tree(tree, leaf, widest_bounds(params, self.max_nodes, width), direction, True)


def widest_bounds(params: Params, n_nodes: int, k: int) -> Float[Array, "nodes 2 k"]:
    limit = jnp.where(params.max_delta_step > 0, params.max_delta_step, jnp.inf)
    return jnp.broadcast_to(jnp.stack([-limit, limit])[:, None], (n_nodes, 2, k))


def leaf_wise(params: Params) -> bool:
    """Without a limit on leaves, the order of growth changes nothing, and by depth is faster."""
    return params.grow_policy == "lossguide" and params.max_leaves > 0


def tree_sizes(params: Params, bins: Bins, n_outputs: int, shards: int = 1) -> Sizes:
    n_rows = bins.n_rows * shards
    leaves = min(2 ** min(params.max_depth or 31, 31), params.max_leaves or 2**31, n_rows)
    pairs = min(_WINDOW, leaves // 2, _WINDOW_CELLS // (bins.n_bins * n_outputs)) // 2
    width = 2 if leaf_wise(params) else 2 * max(1, pairs)
    count_rows = params.min_child_samples is not None
    return Sizes(2 * leaves - 1, width, count_rows, precise=params.step == "newton")


def parts_only_missing(splits: Splits, layout: Layout) -> Bool[Array, " nodes"]:
    return splits.after >= layout.n_values[splits.feature]


def place_cuts(tree: TreeStructure, layout: Layout, exact: bool) -> TreeStructure:
    """Put each threshold midway through the gap that the node's rows leave around it."""
    splits = tree.splits
    first, n_values = layout.start[splits.feature], layout.n_values[splits.feature]
    only_missing = parts_only_missing(splits, layout)
    if exact:
        low, high = first + splits.cut, first + splits.after
        threshold = wide.below_midpoint(layout.edges[low], layout.edges[high])
        key = wide.to_key(threshold)
        goes_left = lambda i: ~wide.less(key, wide.to_key(layout.edges[i]))
        cut = bisect(goes_left, low, high) - first - 1
    else:
        cut = (splits.cut + splits.after - 1) // 2
        threshold = layout.edges[first + cut]
    words = jnp.where(only_missing[:, None], wide.INFINITY.words, threshold.words)
    cut = jnp.where(only_missing, n_values - 1, cut)
    return tree._replace(splits=splits._replace(cut=cut), threshold=wide.Wide(words))


def to_forest(tree: TreeStructure, layout: Layout, output: Int[Array, ""]) -> Forest:
    """Its leaves have no value or cover yet."""
    splits, inner = tree.splits, tree.left > 0
    categorical = inner & layout.categorical[splits.feature]
    nodes = Nodes(
        left=tree.left,
        feature=splits.feature * inner,
        threshold=wide.Wide(tree.threshold.words * (inner & ~categorical)[:, None]),
        missing_left=splits.missing_left & inner,
        category_set=jnp.where(categorical, jnp.arange(len(inner), dtype=jnp.int32), -1),
        value=jnp.zeros_like(tree.bounds[:, 0]),
        gain=jnp.where(inner, splits.gain, 0),
        cover=jnp.where(inner, splits.sums[:, :, 1].sum(axis=(1, 2)), 0),
    )
    return Forest(nodes, jnp.zeros(1, jnp.int32), tree.size[None], output[None], splits.categories)


def child_places(left: Int[AnyArray, " w"], n_nodes: int) -> Int[Array, "w 2"]:
    """Both children of each node. A leaf gets an index past the end, which a scatter drops."""
    return jnp.where(left[:, None] > 0, left[:, None] + jnp.arange(2), n_nodes)


def parent_places(left: Int[AnyArray, " nodes"]) -> Int[Array, " nodes"]:
    """Each node's parent. The root and padding get an index past the end."""
    n = len(left)
    node = jnp.arange(n, dtype=left.dtype)
    return jnp.full_like(left, n).at[child_places(left, n)].set(node[:, None], mode="drop")


def ancestors(left: Int[AnyArray, " nodes"], max_depth: int) -> list[Int[Array, " nodes"]]:
    """Each node's ancestor 1, 2, 4, ... steps up. A `max_depth` of 0 is no limit."""
    jumps = [parent_places(left)]
    while 2 ** len(jumps) <= min(max_depth or len(left), len(left) // 2):
        jumps.append(jumps[-1].at[jumps[-1]].get(mode="fill", fill_value=len(left)))
    return jumps


def sum_above(jumps: list[Array], values: Array) -> Array:
    """The sum over each node and its ancestors."""
    for jump in jumps:
        values += values.at[jump].get(mode="fill", fill_value=0)
    return values


def sum_below(jumps: list[Array], values: Array) -> Array:
    """The sum over each node and its descendants."""
    for jump in jumps:
        values = values.at[jump].add(values, mode="drop")
    return values
