"""The grower: which nodes split, in what order and under which constraints."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxboost.config import Params
from jaxboost.data.bins import Bins
from jaxboost.objective.implicit import undifferentiated
from jaxboost.objective.safeguards import Derivatives
from jaxboost.runtime.arrays import AnyArray, ratio
from jaxboost.runtime.devices import COLUMNS, ROWS, WHOLE
from jaxboost.runtime.wide import Wide
from jaxboost.tree import structure
from jaxboost.tree.approx import propose_bins
from jaxboost.tree.constraints import child_bounds
from jaxboost.tree.gain import leaf_value
from jaxboost.tree.protocol import Kernels, Sizes, SplitParams, Splits, Window
from jaxboost.tree.sampling import RowSample, sample_features
from jaxboost.tree.structure import Tree, TreeStructure, leaf_wise


class _Task(NamedTuple):
    """One tree's inputs. Rows that are not `sampled` have zero derivatives."""

    bins: Bins
    g: Float[Array, "k n"]
    h: Float[Array, "k n"]
    sampled: Bool[Array, " n"]
    split_params: SplitParams
    interactions: Bool[Array, "lists features"]
    params: Params
    key: Array


class _Growth(NamedTuple):
    """Nodes are numbered as they are made. Those from `next_node` on have no split yet."""

    tree: TreeStructure
    next_node: Int[Array, ""]
    lists: Bool[Array, "nodes lists"]  # the interaction lists that hold the node's whole path
    above: Int[Array, " nodes"]  # the parent's feature
    work: PyTree  # the kernels' own


def grow(
    kernels: Kernels,
    bins: Bins,
    derivatives: Derivatives,
    sample: RowSample,
    split_params: SplitParams,
    interactions: Bool[AnyArray, "lists features"],
    params: Params,
    key: Array,
) -> Tree:
    """Choose a tree's splits. To a transformation of the fit they are constants."""
    if params.tree_method == "approx":
        mass = ratio(jnp.abs(derivatives.h), split_params.mean_hessian[:, None]).sum(axis=0)
        bins = propose_bins(kernels, bins, lax.stop_gradient(mass), params.max_bin)
    g, h = sample.weigh(derivatives.split_g), sample.weigh(derivatives.h)
    task = _Task(
        bins, g, h, jnp.asarray(sample.chosen), split_params, jnp.asarray(interactions), params, key
    )
    # On one device this is `_grow(kernels, task)`. On a mesh every shard grows the same tree.
    specs = _Task._make([bins.partition_spec(), COLUMNS, COLUMNS, ROWS, *[WHOLE] * 4])
    tree, leaf = undifferentiated(kernels.on_shards(_grow, (specs,), (WHOLE, ROWS)), task)
    forest = structure.to_forest(tree, bins.layout, jnp.asarray(derivatives.output))
    return Tree(forest, leaf, tree.bounds, tree.direction)


def _grow(kernels: Kernels, task: _Task) -> tuple[TreeStructure, Int[Array, " n"]]:
    """The tree's structure and each row's leaf."""
    bins, params = task.bins, task.params
    sizes = structure.tree_sizes(params, bins, len(task.g), kernels.count_shards())
    max_depth = params.max_depth or sizes.nodes
    tree_key, *keys = jax.random.split(task.key, 3)
    features = sample_features(tree_key, params.colsample_bytree, jnp.ones(bins.n_features, bool))

    def unfinished(growth: _Growth) -> Array:
        tree = growth.tree
        shallow = leaf_wise(params) or tree.depth[growth.next_node] < max_depth
        return (growth.next_node < tree.size) & (tree.size < sizes.nodes) & shallow

    def advance(growth: _Growth) -> _Growth:
        tree, first = growth.tree, growth.next_node
        node = first + jnp.arange(sizes.width, dtype=jnp.int32)
        window = Window(
            first=first,
            size=jnp.sum((node < tree.size) & (tree.depth[node] < max_depth), dtype=jnp.int32),
            final=tree.depth[node] + 1 >= max_depth,
            bounds=tree.bounds[node],
            allowed=_allowed(task, growth, node, features, keys),
        )
        # Sum g and h by bin (kernels/xla/histograms.py), and try every cut (kernels/xla/split.py).
        work, histograms = kernels.histograms(bins, growth.work, window)
        work, found = kernels.best_splits(bins, work, histograms, window, task.split_params)
        write = partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        tree = tree._replace(splits=jax.tree.map(write, tree.splits, found))

        # The growth policy: all these nodes may split now, or only the best leaf of the tree.
        if leaf_wise(params):
            node = lax.argmax(jnp.where(tree.left > 0, 0, tree.splits.gain), 0, jnp.int32)[None]
            found = Splits(*(part[node] for part in tree.splits))
        left = _children(task, tree, node, found, sizes)
        work = kernels.partition(bins, work, node, left * (tree.depth[node] + 1 < max_depth), found)
        next_node = jnp.minimum(first + sizes.width, tree.size)
        growth = growth._replace(tree=tree, next_node=next_node, work=work)
        return _split(task, growth, node, left, found)

    growth = lax.while_loop(unfinished, advance, _root(kernels, task, sizes))
    tree = jax.tree.map(lambda a: a[: sizes.nodes] if a.ndim else a, growth.tree)
    tree = structure.place_cuts(tree, bins.layout, exact=params.tree_method == "exact")
    leaf = kernels.find_leaves(bins, growth.work, tree.left, tree.splits)
    return _prune(tree, leaf, params) if params.tree_method == "exact" else (tree, leaf)


def _root(kernels: Kernels, task: _Task, sizes: Sizes) -> _Growth:
    padded, k, real = sizes.nodes + sizes.width, len(task.g), task.g.dtype  # a window may overhang
    index = jnp.zeros(padded, jnp.int32)
    splits = Splits.none(padded, task.bins.category_words, k, real)
    bounds = structure.widest_bounds(task.params, padded, k)
    direction = jnp.zeros((padded, k), jnp.int8)
    threshold = Wide(jnp.zeros((padded, 2), jnp.uint32))
    tree = TreeStructure(jnp.int32(1), index, index, bounds, direction, splits, threshold)
    work = kernels.start(task.bins, task.g, task.h, task.sampled, sizes)
    lists = jnp.ones((padded, len(task.interactions)), bool)
    return _Growth(tree, jnp.int32(0), lists, index, work)


def _allowed(
    task: _Task, growth: _Growth, node: Int[Array, " w"], features: Bool[Array, " f"], keys: list
) -> Bool[Array, "#w f"]:
    """The features that each node may split on."""

    def narrow(allowed: Array, key: Array, by: Array, fraction: Any) -> Array:
        if fraction is None:
            return allowed
        return jax.vmap(
            lambda i, among: sample_features(jax.random.fold_in(key, i), fraction, among)
        )(by, jnp.broadcast_to(allowed, (len(node), len(features))))

    depth, (depth_key, node_key) = growth.tree.depth[node], keys
    allowed = narrow(features[None], depth_key, depth, task.params.colsample_bylevel)
    allowed = narrow(allowed, node_key, node, task.params.colsample_bynode)
    if not len(task.interactions):
        return allowed
    listed = (growth.lists[node, :, None] & task.interactions).any(axis=1)
    again = growth.above[node, None] == jnp.arange(len(features))  # one in no list follows itself
    return allowed & (listed | again | (node[:, None] == 0))


def _children(
    task: _Task, tree: TreeStructure, node: Int[Array, " w"], found: Splits, sizes: Sizes
) -> Int[Array, " w"]:
    """The new left child of each node that is to split, and zero for the others."""
    least = 0 if task.params.tree_method == "exact" else task.params.gamma
    wanted = (found.gain > 0) & (found.gain >= least) & (tree.left[node] == 0)
    end = tree.size + 2 * jnp.cumsum(wanted, dtype=jnp.int32)
    return jnp.where(wanted & (end <= sizes.nodes), end - 2, 0)


def _split(
    task: _Task, growth: _Growth, node: Int[Array, " w"], left: Int[Array, " w"], found: Splits
) -> _Growth:
    tree, split_params = growth.tree, task.split_params
    children = structure.child_places(left, len(tree.left))

    def inherit(table: Array, values: Array) -> Array:
        return table.at[children].set(values, mode="drop")

    if len(split_params.monotone):
        bounds, g, h = tree.bounds[node], found.sums[:, :, 0], found.sums[:, :, 1]
        values = leaf_value(g, h, split_params.l1, split_params.l2, -jnp.inf, jnp.inf)
        ordered = (left > 0) & ~structure.parts_only_missing(found, task.bins.layout)
        direction = split_params.monotone[found.feature] * ordered[:, None]
        tree = tree._replace(
            bounds=inherit(tree.bounds, child_bounds(bounds, values, direction)),
            direction=tree.direction.at[node].add(direction),
        )
    if len(task.interactions):
        lists = growth.lists[node] & task.interactions.T[found.feature]
        growth = growth._replace(
            lists=inherit(growth.lists, lists[:, None]),
            above=inherit(growth.above, found.feature[:, None]),
        )
    tree = tree._replace(
        size=tree.size + 2 * jnp.sum(left > 0, dtype=jnp.int32),
        left=lax.dynamic_update_slice_in_dim(tree.left, tree.left[node] + left, node[0], 0),
        depth=inherit(tree.depth, tree.depth[node, None] + 1),
    )
    return growth._replace(tree=tree)


def _prune(
    tree: TreeStructure, leaf: Int[Array, " n"], params: Params
) -> tuple[TreeStructure, Int[Array, " n"]]:
    """Keep the splits that reach `gamma` and all those above them, and renumber the nodes."""
    left, node = tree.left, jnp.arange(len(tree.left), dtype=jnp.int32)
    jumps = structure.ancestors(left, params.max_depth)
    strong = (left > 0) & (tree.splits.gain >= params.gamma)
    kept = structure.sum_below(jumps, strong.astype(jnp.int32)) > 0
    alive = (node == 0) | (kept[jumps[0]] & (node < tree.size))

    number, size = jnp.cumsum(alive, dtype=jnp.int32) - 1, alive.sum(dtype=jnp.int32)
    home = structure.sum_above(jumps, number * (alive & ~kept))  # each path has one new leaf
    (survivors,) = jnp.nonzero(alive, size=len(left))
    tree = tree._replace(size=size, left=jnp.where(kept, number[left], 0))
    tree = jax.tree.map(lambda a: a[survivors] if a.ndim else a, tree)
    return tree._replace(left=tree.left * (node < size)), home[leaf]
