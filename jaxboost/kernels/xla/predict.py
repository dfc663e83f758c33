"""Walking rows down fitted trees: a block of rows through many trees at once."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxboost.data.bins import Matrix, count_rows
from jaxboost.kernels.xla.bins import (
    BLOCK_CELLS,
    descend,
    find_entry,
    has_category,
    map_blocks,
    take_block,
)
from jaxboost.runtime import wide
from jaxboost.tree.forest import Forest

_TREES_AT_ONCE = 256


def traverse(forest: Forest, matrix: Matrix) -> Int[Array, "trees n"]:
    def of_trees(first_tree: Any, n_trees: int) -> Array:
        root = take_block(forest.root, first_tree, n_trees)
        return map_blocks(
            lambda first, size: _walk(forest, _take_rows(matrix, first, size), root).T,
            n,
            # One tree's temporaries are no larger than a few copies of its result.
            n if n_trees == 1 else BLOCK_CELLS // n_trees,
            axis=1,
        )

    n = count_rows(matrix)
    if not n * len(forest.root):
        return jnp.zeros((len(forest.root), n), jnp.int32)
    return map_blocks(of_trees, len(forest.root), _TREES_AT_ONCE)


def predict(forest: Forest, matrix: Matrix, n_outputs: int) -> Float[Array, "k n"]:
    value, n_trees, n = forest.nodes.value, len(forest.root), count_rows(matrix)
    if not n * n_trees:
        return jnp.zeros((n_outputs, n), value.dtype)
    n_groups = -(-n_trees // _TREES_AT_ONCE)
    tree = jnp.arange(n_groups * -(-n_trees // n_groups)).reshape(n_groups, -1)
    root, output = (jnp.take(a, tree, mode="clip") for a in (forest.root, forest.output))

    def of_rows(first: Any, size: int) -> Array:
        rows = _take_rows(matrix, first, size)

        def add_trees(scores: Array, group: tuple[Array, Array, Array]) -> tuple[Array, None]:
            root, output, real = group
            values = jnp.where(real[:, None], value[root + _walk(forest, rows, root)], 0)
            if value.shape[1] == n_outputs:
                return scores + values.sum(axis=1).T, None
            # A product, because a GPU's scatter would add in a different order on every run.
            target = output[:, None] + jnp.arange(value.shape[1])
            one_hot = jax.nn.one_hot(target, n_outputs, dtype=value.dtype)
            return scores + jnp.einsum("ntw,twk->kn", values, one_hot, precision="highest"), None

        scores = jnp.zeros((n_outputs, size), value.dtype)
        return lax.scan(add_trees, scores, (root, output, tree < n_trees))[0]

    # A walk holds five words for each row and tree, so that many values take no more.
    block = BLOCK_CELLS // (tree.shape[1] * -(-value.shape[1] // 5))
    return map_blocks(of_rows, n, block, axis=1)


def _take_rows(matrix: Matrix, first: Any, size: int) -> Matrix:
    if len(matrix.row_start):
        return matrix._replace(row_start=take_block(matrix.row_start, first, size + 1))
    return matrix._replace(values=take_block(matrix.values, first, size))


def _walk(forest: Forest, matrix: Matrix, root: Int[Array, " trees"]) -> Int[Array, "n trees"]:
    nodes = jax.tree.map(jnp.asarray, forest.nodes)

    def read(feature: Array) -> wide.Wide:
        if not len(matrix.row_start):
            return wide.widen(jax.vmap(lambda row, column: row[column])(matrix.values, feature))
        begin, end = matrix.row_start[:-1, None], matrix.row_start[1:, None]
        at, stored = find_entry(matrix.columns, begin, end, feature, feature + 1)
        x, absent = wide.widen(matrix.values[0, at]), wide.widen(matrix.absent)
        return wide.Wide(jnp.where(stored[..., None], x.words, absent.words))

    def goes_right(node: Array) -> Array:
        x, missing_left = read(nodes.feature[root + node]), nodes.missing_left[root + node]
        above = wide.less(wide.to_key(nodes.threshold[root + node]), wide.to_key(x))
        right = jnp.where(wide.is_nan(x), ~missing_left, above)
        if not forest.category_sets.size:
            return right
        category_set = nodes.category_set[root + node]
        code = wide.truncate(x).astype(jnp.int32)
        against = has_category(forest.category_sets, category_set, code)
        return jnp.where(category_set < 0, right, against == missing_left)

    at_roots = jnp.zeros((count_rows(matrix), len(root)), jnp.int32)
    return descend(at_roots, lambda node: nodes.left[root + node], goes_right)
