"""The trees of XGBoost's JSON model, none of whose fields can be trusted.

We test `x <= threshold` in float64, and XGBoost `float32(x) < condition`. It sends a split's listed
categories right, wherever missing values go; our set holds those that go against missing values.
"""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxboost.data.bins import Matrix, as_matrix, count_rows
from jaxboost.data.dataset import as_data
from jaxboost.data.schema import MAX_CATEGORIES, Schema
from jaxboost.kernels.cpu.predict import host_forest, walk_on_host
from jaxboost.model.model import Model
from jaxboost.runtime.arrays import AnyArray, read_only, require
from jaxboost.runtime.threads import thread_count
from jaxboost.runtime.wide import Wide
from jaxboost.tree.forest import Forest, Nodes, categories_in, no_trees, parents

_NO_PARENT = 2**31 - 1
# A model trained on category codes does not say how many there were, so its sets get spare bits.
_LEAST_CODES = 1024

_LARGEST = np.finfo(np.float32).max
_WHOLE_NUMBERS = 2**24  # float32 holds every one up to here
_CURE = "Shift or round the column so that float32 holds it, or cast it to float32, and train again"


def read_count(block: Any, name: str, least: int, most: int = 2**31 - 1) -> int:
    """XGBoost writes its parameters as text."""
    text = block[name]
    fits = isinstance(text, str) and text.isdecimal() and least <= int(text) <= most
    require(fits, f"its {name!r} is {text!r}, not a number from {least} to {most} as text")
    return int(text)


def read_array(block: Any, name: str, dtype: Any, length: int | None = None) -> np.ndarray:
    """A list of numbers as `np.int64` or `np.float32`."""
    array = np.asarray(block[name])
    kinds = "bi" if dtype == np.int64 else "if"
    numbers = array.ndim == 1 and (array.dtype.kind in kinds + "u" or not array.size)
    require(numbers, f"its {name!r} is not a list of the right kind of number")
    require(length in (None, len(array)), f"its {name!r} has {len(array)} entries, not {length}")
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def write_floats(values: Any) -> list[float]:
    """Numbers as XGBoost will hold them, flattened."""
    if not np.all(np.abs(values) <= np.finfo(np.float32).max):
        raise ValueError(
            "The model has a value beyond float32, in which XGBoost stores them all. "
            "Rescale y or the weights, and train again."
        )
    return np.asarray(values, np.float32).ravel().tolist()


def write_trees(forest: Forest, schema: Schema) -> list[dict[str, Any]]:
    """`forest` is compact."""
    parent, n_categories, trees = parents(forest), schema.n_categories, []
    conditions = to_conditions(np.asarray(forest.nodes.threshold))
    for number, (root, size) in enumerate(zip(forest.root, forest.size, strict=True)):
        own = slice(root, root + size)
        tree = Nodes._make(part[own] for part in forest.nodes)
        leaf, width = tree.left == 0, tree.value.shape[1]
        block = {
            "id": number,
            "tree_param": {
                "num_deleted": "0",
                "num_feature": str(schema.n_features),
                "num_nodes": str(size),
                "size_leaf_vector": str(width),
            },
            "parents": [_NO_PARENT if width == 1 else -1, *(parent[own][1:] - root).tolist()],
            "left_children": np.where(leaf, -1, tree.left).tolist(),
            "right_children": np.where(leaf, -1, tree.left + 1).tolist(),
            "split_indices": tree.feature.tolist(),
            "split_conditions": write_floats(np.where(leaf, tree.value[:, 0], conditions[own])),
            "default_left": tree.missing_left.astype(int).tolist(),
            "base_weights": write_floats(tree.value),
            "loss_changes": write_floats(tree.gain),
            "sum_hessian": write_floats(tree.cover),
            **_write_categories(tree, forest.category_sets, n_categories),
        }
        if width > 1:  # a leaf's right child is then its row of `leaf_weights`
            block["right_children"] = np.where(leaf, leaf.cumsum() - 1, tree.left + 1).tolist()
            block["leaf_weights"] = write_floats(tree.value[leaf])
        trees.append(block)
    return trees


def _write_categories(
    tree: Nodes, category_sets: AnyArray, n_categories: Int[np.ndarray, " features"]
) -> dict[str, list[int]]:
    at, listed = np.flatnonzero(tree.category_set >= 0), []
    for node in at:
        categories = categories_in(category_sets[tree.category_set[node]])
        count = n_categories[tree.feature[node]]
        count = 32 * category_sets.shape[1] if count < 0 else count
        if not tree.missing_left[node]:
            categories = np.setdiff1d(np.arange(count), categories)
        listed.append(categories.tolist() or [int(count)])  # XGBoost refuses an empty list
    sizes = np.array([len(categories) for categories in listed], int)
    return {
        "split_type": (tree.category_set >= 0).astype(int).tolist(),
        "categories": [category for categories in listed for category in categories],
        "categories_nodes": at.tolist(),
        "categories_segments": (sizes.cumsum() - sizes).tolist(),
        "categories_sizes": sizes.tolist(),
    }


def read_trees(block: Any, weights: np.ndarray, schema: Schema, n_outputs: int) -> Forest:
    """A compact forest, which has yet to be validated."""
    output = read_array(block, "tree_info", np.int64, len(block["trees"]))
    require((output >= 0) & (output < n_outputs), "a tree's output is out of range")
    if not len(output):
        return no_trees(1, np.float32)
    trees, listed = [], []
    for number, (tree, weight) in enumerate(zip(block["trees"], weights, strict=True)):
        require(tree["id"] == number, "its trees are out of order")
        trees.append(_read_tree(tree, weight, schema.n_features, listed))
    widths = {tree.value.shape[1] for tree in trees}
    require(widths in ({1}, {n_outputs}), "its trees differ in the width of their leaves")
    nodes = jax.tree.map(lambda *parts: np.concatenate(parts), *trees)
    size = np.array([len(tree.left) for tree in trees], np.int32)
    root = size.cumsum(dtype=np.int32) - size
    return Forest(nodes, root, size, output.astype(np.int32), _category_sets(nodes, listed, schema))


def _read_tree(tree: Any, weight: float, n_features: int, listed: list[np.ndarray]) -> Nodes:
    """The categories that each categorical split sends right are appended to `listed`."""
    size = read_count(tree["tree_param"], "num_nodes", 1)
    width = max(1, read_count(tree["tree_param"], "size_leaf_vector", 0))
    left = read_array(tree, "left_children", np.int64, size)
    right = read_array(tree, "right_children", np.int64, size)
    order = _reachable(left, right)
    place = np.zeros(size, np.int32)
    place[order] = np.arange(len(order))
    inner = left[order] != -1

    def field(name: str, dtype: Any) -> np.ndarray:
        return read_array(tree, name, dtype, size)[order]

    feature, kind = field("split_indices", np.int64) * inner, field("split_type", np.int64) * inner
    require((feature >= 0) & (feature < n_features), "a feature is out of range")
    require((kind == 0) | (kind == 1), "a split is neither numeric nor categorical")
    category_set = np.where(kind == 1, len(listed) + kind.cumsum() - 1, -1)
    listed += _read_categories(tree, order[kind == 1])

    condition = field("split_conditions", np.float32)
    if width == 1:
        leaf_values = condition[~inner, None]
    else:
        table, row = read_array(tree, "leaf_weights", np.float32), right[order[~inner]]
        require((row >= 0) & (row < len(table) // width), "a leaf's vector is out of range")
        require(len(np.unique(row)) == len(row), "two leaves share a vector")
        leaf_values = table.reshape(-1, width)[row]
    value = np.zeros((len(order), width), np.float32)
    with np.errstate(over="ignore", invalid="ignore"):  # validation reports it
        value[~inner] = leaf_values * weight
    gain, cover = field("loss_changes", np.float32), field("sum_hessian", np.float32)
    require(np.isfinite([gain, cover]), "a gain or a cover is not finite")
    return Nodes(
        left=place[left[order] * inner],
        feature=feature.astype(np.int32),
        threshold=Wide.of(np.where(inner & (kind == 0), to_thresholds(condition), 0.0)),
        missing_left=inner & (field("default_left", np.int64) != 0),
        category_set=category_set.astype(np.int32),
        value=value,
        gain=gain * inner,
        cover=cover,
    )


def _reachable(left: Int[np.ndarray, " n"], right: Int[np.ndarray, " n"]) -> Int[np.ndarray, " m"]:
    """The nodes that pruning left, with siblings side by side and after their parent."""
    lefts, rights, order, seen = left.tolist(), right.tolist(), [0], {0}
    for node in order:
        for child in (lefts[node], rights[node]) if lefts[node] != -1 else ():
            if not 0 <= child < len(lefts) or child in seen:
                raise ValueError("a child is out of range or has two parents")
            order.append(child)
            seen.add(child)
    by_depth = np.array(order)
    inner = by_depth[left[by_depth] != -1]
    in_place = (left[inner] > inner) & (right[inner] == left[inner] + 1)
    return np.sort(by_depth) if in_place.all() else by_depth  # keep XGBoost's numbers if we can


def _read_categories(tree: Any, wanted: Int[np.ndarray, " splits"]) -> list[np.ndarray]:
    if not len(wanted):
        return []
    codes, at = (read_array(tree, name, np.int64) for name in ("categories", "categories_nodes"))
    start = read_array(tree, "categories_segments", np.int64, len(at))
    size = read_array(tree, "categories_sizes", np.int64, len(at))
    known = (codes >= 0) & (codes <= MAX_CATEGORIES)
    require(known, f"a category is not from 0 to {MAX_CATEGORIES:,}")
    inside = (start >= 0) & (size >= 0) & (size <= len(codes) - start)
    require(inside & (size.sum() <= len(codes)), "a list of categories is out of range")
    require(np.isin(wanted, at), "a categorical split has no categories")
    lists = {node: codes[a : a + n] for node, a, n in zip(at, start, size, strict=True)}
    return [lists[node] for node in wanted]


def _category_sets(nodes: Nodes, listed: list[np.ndarray], schema: Schema) -> np.ndarray:
    at = np.flatnonzero(nodes.category_set >= 0)
    if not len(at):
        return np.zeros((0, 0), np.uint32)
    codes = max(_LEAST_CODES, 1 << int(np.concatenate(listed).max(initial=0)).bit_length())
    counts = schema.n_categories[nodes.feature[at]] if schema.categories else np.full(len(at), -1)
    counts = np.where(counts < 0, codes, counts)
    sets = np.zeros((len(at), -(-counts.max() // 32)), np.uint32)
    for out, categories, count, node in zip(sets, listed, counts, at, strict=True):
        member = np.zeros(32 * len(out), bool)
        member[:count] = np.isin(np.arange(count), categories) == nodes.missing_left[node]
        out[:] = np.packbits(member, bitorder="little").view("<u4")
    return sets


def to_conditions(threshold: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """The least float32 above each threshold, so that every float32 value goes the same way."""
    threshold = np.clip(threshold, -_LARGEST, _LARGEST)
    nearest = threshold.astype(np.float32)
    return np.where(nearest > threshold, nearest, np.nextafter(nearest, _LARGEST))


def to_thresholds(condition: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """The greatest float64 that rounds to under each condition, so that every value does."""
    with np.errstate(over="ignore"):
        below = np.nextafter(condition, np.float32(-np.inf))
        middle = (below.astype(np.float64) + condition) / 2
        rounds_under = middle.astype(np.float32) < condition
        return np.where(rounds_under, middle, np.nextafter(middle, -np.inf))


def check_thresholds(model: Model, forest: Forest) -> None:
    """With no rows at hand, refuse a column whose thresholds show finer data than float32."""
    nodes = forest.nodes
    threshold = np.asarray(nodes.threshold)
    numeric = (nodes.left != 0) & (nodes.category_set < 0) & np.isfinite(threshold)
    feature, threshold = np.unique([nodes.feature[numeric], threshold[numeric]], axis=1)
    condition = to_conditions(threshold)

    # Between two thresholds of a column lies a training value, which float32 must move past one.
    merged = np.append((np.diff(feature) == 0) & (condition[1:] == condition[:-1]), False)
    # A threshold between float32 values is one of them or their midpoint, or lies just under that.
    half_step = np.ldexp(1.0, np.frexp(threshold)[1] - 25)
    with np.errstate(all="ignore"):  # a threshold beyond float32 is refused below in any case
        on_grid = [t % half_step == 0 for t in (threshold, np.nextafter(threshold, np.inf))]
    coarse = (np.abs(threshold) > _WHOLE_NUMBERS) & ~(on_grid[0] | on_grid[1])
    for at in np.flatnonzero(merged[: len(feature)] | coarse | (np.abs(threshold) > _LARGEST))[:1]:
        raise ValueError(
            f"Column {model.feature_names[int(feature[at])]!r} is split at {threshold[at]}, where "
            f"XGBoost's float32 cannot tell its values apart. {_CURE}; or pass X, and only a "
            "change in the scores of those rows is refused."
        )


def check_rows(model: Model, forest: Forest, X: Any) -> None:
    """Refuse if any row would score differently as XGBoost reads it."""
    schema = model.spec.schema
    ours = as_matrix(jax.device_get(as_data(X).aligned(schema)), schema)
    with np.errstate(over="ignore"):
        rounded = ours._replace(values=read_only(np.array(ours.values, np.float32)))
    if change := _first_change(model, forest, ours, rounded):
        raise ValueError(f"{change} once it is rounded to float32, as XGBoost does. {_CURE}.")
    unstored_missing = rounded._replace(absent=np.float32(np.nan))
    if len(ours.row_start) and (change := _first_change(model, forest, rounded, unstored_missing)):
        raise ValueError(
            f"{change} in XGBoost, to which an entry that a sparse matrix does not store is "
            "missing, not zero. Pass dense rows, here and to XGBoost, or train with missing=0."
        )


def _first_change(model: Model, forest: Forest, *matrices: Matrix) -> str | None:
    """Say which column first makes a row score differently in two matrices."""
    n_trees, threads = len(forest.root), thread_count(model.spec.n_jobs)
    trees, no_leaves = host_forest(forest), np.empty((0, 0), np.int32)
    scores = np.empty((2, len(model.spec.offset), count_rows(matrices[0])))
    for matrix, out in zip(matrices, scores, strict=True):
        walk_on_host(trees, matrix, n_trees, out, no_leaves, threads)
    changed = np.flatnonzero((scores[0] != scores[1]).any(axis=0))
    if not len(changed):
        return None

    row, leaves = changed[0], np.empty((2, n_trees, 1), np.int32)
    for matrix, out in zip(matrices, leaves, strict=True):
        part = "row_start" if len(matrix.row_start) else "values"
        rows = getattr(matrix, part)[row : row + 1 + (part == "row_start")]
        walk_on_host(trees, matrix._replace(**{part: rows}), n_trees, np.empty((0, 0)), out, 1)
    tree = np.argmax(leaves[0] != leaves[1])
    (a, b), parent = forest.root[tree] + leaves[:, tree, 0], parents(forest)
    while a != b:  # up to the split at which the two paths part
        a, b = min(a, b), parent[max(a, b)]
    name = model.feature_names[forest.nodes.feature[a]]
    return f"Column {name!r} changes the score of row {row} (one of {len(changed):,} that change)"
