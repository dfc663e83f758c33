"""One tree's structure while it is in training, in bins and padded; and sums along its paths."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxboost.config import Params
from jaxboost.data.bins import Bins, Layout
from jaxboost.runtime import wide
from jaxboost.runtime.arrays import bisect
from jaxboost.tree.forest import Forest, Nodes
from jaxboost.tree.protocol import Sizes, Splits

_WINDOW = 64
_WINDOW_CELLS = 1 << 24


class Outline(NamedTuple):
    """What solving the leaves needs of a `Shape`.

    Attributes:
        ordered: Whether `bounds` hold the monotone constraints, or only `max_delta_step`.
    """

    size: Int[Array, ""]
    left: Int[Array, " nodes"]
    bounds: Float[Array, "nodes 2 k"]
    direction: Int[Array, "nodes k"]
    ordered: Bool[Array, ""]


class TreeStructure(NamedTuple):
    """A tree without its leaf values.

    Attributes:
        size: The number of nodes in use.
        left: Each node's left child, which is odd; or zero for a leaf or for padding.
        bounds: The least and greatest value of each node.
        direction: The sign that each output's rise from left to right must have, or zero.
        splits: Each node's best split. It is in force only where `left` is not zero.
        threshold: Each split's float64 threshold, once the tree has stopped growing.
    """

    size: Int[Array, ""]
    left: Int[Array, " nodes"]
    depth: Int[Array, " nodes"]
    bounds: Float[Array, "nodes 2 k"]
    direction: Int[Array, "nodes k"]
    splits: Splits
    threshold: Any

    @property
    def outline(self) -> Outline:
        return Outline(self.size, self.left, self.bounds, self.direction, jnp.bool_(True))


def widest_bounds(params: Params, n_nodes: int, k: int) -> Float[Array, "nodes 2 k"]:
    limit = jnp.where(params.max_delta_step > 0, params.max_delta_step, jnp.inf)
    return jnp.broadcast_to(jnp.stack([-limit, limit])[:, None], (n_nodes, 2, k))


def leaf_wise(params: Params) -> bool:
    """Without a limit on leaves, the order of growth changes nothing, and by level is faster."""
    return params.grow_policy == "lossguide" and params.max_leaves > 0


def tree_sizes(params: Params, bins: Bins, n_outputs: int, shards: int = 1) -> Sizes:
    n_rows = bins.n_rows * shards
    leaves = min(2 ** min(params.max_depth or 31, 31), params.max_leaves or 2**31, n_rows)
    pairs = min(_WINDOW, leaves // 2, _WINDOW_CELLS // (bins.n_bins * n_outputs)) // 2
    width = 2 if leaf_wise(params) else 2 * max(1, pairs)
    return Sizes(
        2 * leaves - 1, width, params.min_child_samples is not None, params.step == "newton"
    )


def parts_only_missing(splits: Splits, layout: Layout) -> Bool[Array, " nodes"]:
    return splits.after >= layout.n_values[splits.feature]


def place_cuts(shape: TreeStructure, layout: Layout, exact: bool) -> TreeStructure:
    """Put each threshold midway through the gap that the node's rows leave around it."""
    splits = shape.splits
    first, n_values = layout.start[splits.feature], layout.n_values[splits.feature]
    only_missing = parts_only_missing(splits, layout)
    if exact:
        threshold = wide.below_midpoint(
            layout.edges[first + splits.cut], layout.edges[first + splits.after]
        )
        key = wide.to_key(threshold)
        goes_left = lambda i: ~wide.less(key, wide.to_key(layout.edges[i]))  # noqa: E731
        cut = bisect(goes_left, first + splits.cut, first + splits.after) - first - 1
    else:
        cut = (splits.cut + splits.after - 1) // 2
        threshold = layout.edges[first + cut]
    words = jnp.where(
        only_missing[:, None], wide.widen(jnp.float32(jnp.inf)).words, threshold.words
    )
    cut = jnp.where(only_missing, n_values - 1, cut)
    return shape._replace(splits=splits._replace(cut=cut), threshold=wide.Wide(words))


def to_forest(
    shape: TreeStructure,
    layout: Layout,
    value: Float[Array, "nodes k"],
    leaf_cover: Float[Array, "nodes k"],
    output: Int[Array, ""],
) -> Forest:
    splits, inner = shape.splits, shape.left > 0
    categorical = inner & layout.categorical[splits.feature]
    nodes = Nodes(
        left=shape.left,
        feature=splits.feature * inner,
        threshold=wide.Wide(shape.threshold.words * (inner & ~categorical)[:, None]),
        missing_left=splits.missing_left & inner,
        level_set=jnp.where(categorical, jnp.arange(len(inner), dtype=jnp.int32), -1),
        value=jnp.where(inner[:, None], 0, value),
        gain=jnp.where(inner, splits.gain, 0),
        cover=jnp.where(inner, splits.sums[:, :, 1].sum(axis=(1, 2)), leaf_cover.sum(axis=1)),
    )
    return Forest(nodes, jnp.zeros(1, jnp.int32), shape.size[None], output[None], splits.levels)


def child_places(left: Int[Array, " w"], n_nodes: int) -> Int[Array, "w 2"]:
    """Both children of each node. A leaf gets an index past the end, which a scatter drops."""
    return jnp.where(left[:, None] > 0, left[:, None] + jnp.arange(2), n_nodes)


def parent_places(left: Int[Array, " nodes"]) -> Int[Array, " nodes"]:
    """Each node's parent. The root and padding get an index past the end."""
    n = len(left)
    node = jnp.arange(n, dtype=left.dtype)
    return jnp.full_like(left, n).at[child_places(left, n)].set(node[:, None], mode="drop")


def ancestors(left: Int[Array, " nodes"], max_depth: int) -> list[Int[Array, " nodes"]]:
    """Each node's ancestor 1, 2, 4, ... levels up. A `max_depth` of 0 is no limit."""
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
