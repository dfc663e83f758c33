"""The grower: which nodes split, in what order and under which constraints."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.config import Params
from jaxboost.data.bins import Bins
from jaxboost.tree.constraints import child_bounds
from jaxboost.tree.gain import leaf_value
from jaxboost.tree.protocol import Kernels, Sizes, SplitParams, Splits, Window
from jaxboost.tree.sampling import sample_features
from jaxboost.tree.structure import (
    TreeStructure,
    ancestors,
    child_places,
    leaf_wise,
    parts_only_missing,
    place_cuts,
    sum_above,
    sum_below,
    tree_sizes,
    widest_bounds,
)


class Task(NamedTuple):
    """One tree's inputs. Rows that are not `sampled` have zero derivatives."""

    bins: Bins
    g: Float[Array, "k n"]
    h: Float[Array, "k n"]
    sampled: Bool[Array, " n"]
    rules: SplitParams
    interactions: Bool[Array, "lists features"]
    params: Params
    key: Array


class _Growth(NamedTuple):
    """Nodes are numbered as they are made. Those from `searched` on have no split yet."""

    shape: TreeStructure
    searched: Int[Array, ""]
    lists: Bool[Array, "nodes lists"]  # the interaction lists that hold the node's whole path
    above: Int[Array, " nodes"]  # the parent's feature
    work: Any


def grow(kernels: Kernels, task: Task) -> tuple[TreeStructure, Int[Array, " n"]]:
    """The tree's structure and each row's leaf."""
    bins, params = task.bins, task.params
    sizes = tree_sizes(params, bins, len(task.g), kernels.count_shards())
    max_depth = params.max_depth or sizes.nodes
    tree_key, level_key, node_key = jax.random.split(task.key, 3)
    features = sample_features(tree_key, params.colsample_bytree, jnp.ones(bins.n_features, bool))

    def unfinished(growth: _Growth) -> Array:
        shape = growth.shape
        shallow = leaf_wise(params) or shape.depth[growth.searched] < max_depth
        return (growth.searched < shape.size) & (shape.size < sizes.nodes) & shallow

    def advance(growth: _Growth) -> _Growth:
        shape, first = growth.shape, growth.searched
        node = first + jnp.arange(sizes.width, dtype=jnp.int32)
        window = Window(
            first=first,
            size=jnp.sum((node < shape.size) & (shape.depth[node] < max_depth), dtype=jnp.int32),
            final=shape.depth[node] + 1 >= max_depth,
            bounds=shape.bounds[node],
            allowed=_allowed(task, growth, node, features, level_key, node_key),
        )
        work, found = kernels.search(bins, growth.work, window, task.rules)
        table = jax.tree.map(
            lambda old, new: lax.dynamic_update_slice_in_dim(old, new, first, 0),
            shape.splits,
            found,
        )
        if leaf_wise(params):
            node = lax.argmax(jnp.where(shape.left > 0, 0, table.gain), 0, jnp.int32)[None]
            found = Splits(*(part[node] for part in table))
        left = _children(task, shape, node, found, sizes)
        work = kernels.route(bins, work, node, left * (shape.depth[node] + 1 < max_depth), found)
        growth = growth._replace(
            shape=shape._replace(splits=table),
            searched=jnp.minimum(first + sizes.width, shape.size),
            work=work,
        )
        return _split(task, growth, node, left, found)

    growth = lax.while_loop(unfinished, advance, _root(kernels, task, sizes))
    shape = jax.tree.map(lambda a: a[: sizes.nodes] if a.ndim else a, growth.shape)
    shape = place_cuts(shape, bins.layout, exact=params.tree_method == "exact")
    leaf = kernels.find_leaves(bins, growth.work, shape.left, shape.splits)
    return prune(shape, leaf, params) if params.tree_method == "exact" else (shape, leaf)


def _root(kernels: Kernels, task: Task, sizes: Sizes) -> _Growth:
    room, k, real = sizes.nodes + sizes.width, len(task.g), task.g.dtype  # a window may overhang
    index = jnp.zeros(room, jnp.int32)
    splits = Splits(
        gain=jnp.zeros(room, real),
        feature=index,
        cut=index,
        after=index,
        missing_left=jnp.zeros(room, bool),
        levels=jnp.zeros((room, task.bins.level_words), jnp.uint32),
        sums=jnp.zeros((room, 2, 2, k), real),
    )
    bounds = widest_bounds(task.params, room, k)
    direction = jnp.zeros((room, k), jnp.int8)
    shape = TreeStructure(jnp.int32(1), index, index, bounds, direction, splits, threshold=None)
    work = kernels.start(task.bins, task.g, task.h, task.sampled, sizes)
    return _Growth(shape, jnp.int32(0), jnp.ones((room, len(task.interactions)), bool), index, work)


def _allowed(
    task: Task,
    growth: _Growth,
    node: Int[Array, " w"],
    features: Bool[Array, " f"],
    level_key: Array,
    node_key: Array,
) -> Bool[Array, "#w f"]:
    """The features that each node may split on."""

    def narrow(allowed: Array, key: Array, by: Array, fraction: Any) -> Array:
        if fraction is None:
            return allowed
        return jax.vmap(
            lambda i, among: sample_features(jax.random.fold_in(key, i), fraction, among)
        )(by, jnp.broadcast_to(allowed, (len(node), len(features))))

    allowed = narrow(
        features[None], level_key, growth.shape.depth[node], task.params.colsample_bylevel
    )
    allowed = narrow(allowed, node_key, node, task.params.colsample_bynode)
    if not len(task.interactions):
        return allowed
    listed = (growth.lists[node, :, None] & task.interactions).any(axis=1)
    again = growth.above[node, None] == jnp.arange(len(features))  # one in no list follows itself
    return allowed & (listed | again | (node[:, None] == 0))


def _children(
    task: Task, shape: TreeStructure, node: Int[Array, " w"], found: Splits, sizes: Sizes
) -> Int[Array, " w"]:
    """The new left child of each node that is to split, and zero for the others."""
    least = 0 if task.params.tree_method == "exact" else task.params.gamma
    wanted = (found.gain > 0) & (found.gain >= least) & (shape.left[node] == 0)
    end = shape.size + 2 * jnp.cumsum(wanted, dtype=jnp.int32)
    return jnp.where(wanted & (end <= sizes.nodes), end - 2, 0)


def _split(
    task: Task, growth: _Growth, node: Int[Array, " w"], left: Int[Array, " w"], found: Splits
) -> _Growth:
    shape, rules = growth.shape, task.rules
    children = child_places(left, len(shape.left))

    def inherit(table: Array, values: Array) -> Array:
        return table.at[children].set(values, mode="drop")

    if len(rules.monotone):
        bounds, g, h = shape.bounds[node], found.sums[:, :, 0], found.sums[:, :, 1]
        values = leaf_value(g, h, rules.l1, rules.l2, -jnp.inf, jnp.inf)
        ordered = (left > 0) & ~parts_only_missing(found, task.bins.layout)
        direction = rules.monotone[found.feature] * ordered[:, None]
        shape = shape._replace(
            bounds=inherit(shape.bounds, child_bounds(bounds, values, direction)),
            direction=shape.direction.at[node].add(direction),
        )
    if len(task.interactions):
        lists = growth.lists[node] & task.interactions.T[found.feature]
        growth = growth._replace(
            lists=inherit(growth.lists, lists[:, None]),
            above=inherit(growth.above, found.feature[:, None]),
        )
    shape = shape._replace(
        size=shape.size + 2 * jnp.sum(left > 0, dtype=jnp.int32),
        left=lax.dynamic_update_slice_in_dim(shape.left, shape.left[node] + left, node[0], 0),
        depth=inherit(shape.depth, shape.depth[node, None] + 1),
    )
    return growth._replace(shape=shape)


def prune(
    shape: TreeStructure, leaf: Int[Array, " n"], params: Params
) -> tuple[TreeStructure, Int[Array, " n"]]:
    """Keep the splits that reach `gamma` and all those above them, and renumber the nodes."""
    left, node = shape.left, jnp.arange(len(shape.left), dtype=jnp.int32)
    jumps = ancestors(left, params.max_depth)
    strong = (left > 0) & (shape.splits.gain >= params.gamma)
    kept = sum_below(jumps, strong.astype(jnp.int32)) > 0
    alive = (node == 0) | (kept[jumps[0]] & (node < shape.size))

    number, size = jnp.cumsum(alive, dtype=jnp.int32) - 1, alive.sum(dtype=jnp.int32)
    home = sum_above(jumps, number * (alive & ~kept))  # each path has one of the new leaves
    (survivors,) = jnp.nonzero(alive, size=len(left))
    shape = shape._replace(size=size, left=jnp.where(kept, number[left], 0))
    shape = jax.tree.map(lambda a: a[survivors] if a.ndim else a, shape)
    return shape._replace(left=shape.left * (node < size)), home[leaf]
