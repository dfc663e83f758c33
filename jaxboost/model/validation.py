"""The invariants of a model. Kernels check no bounds, so they rely on these."""

from typing import Any

import jax
import numpy as np

from jaxboost.config import MAX_FEATURES, MAX_OUTPUTS
from jaxboost.data.schema import MAX_CATEGORIES, Schema
from jaxboost.losses.links import LINKS, link_name
from jaxboost.model.spec import Linear, Spec
from jaxboost.runtime.arrays import require
from jaxboost.tree.forest import Forest, compact

_REAL = np.float32, np.float64
_MOST_WORDS = MAX_CATEGORIES // 32 + 1


def _is_count(value: Any, least: int) -> bool:
    return type(value) is int and value >= least


def validate(
    forest: Forest,
    intercept: Any,
    best_iteration: Any,
    history: Any,
    spec: Spec,
    linear: Linear | None = None,
    **_: Any,
) -> None:
    """All of a model that a file holds. `forest` is compact."""
    k, n_features = spec.n_outputs or 1, spec.schema.n_features
    fits = spec.n_outputs is None or _is_count(spec.n_outputs, 1)
    require(fits and k <= MAX_OUTPUTS, f"its outputs are not from 1 to {MAX_OUTPUTS:,}")
    require(n_features <= MAX_FEATURES, f"it has over {MAX_FEATURES:,} features")
    fits = len(spec.offset) == k and intercept.shape == (k,) and intercept.dtype in _REAL
    require(fits, "its intercept has the wrong type or shape")
    require(np.isfinite(intercept) & np.isfinite(spec.offset), "its intercept is not finite")
    _validate_link(spec)
    _validate_arrays(forest)
    _validate_trees(forest, k, spec.schema)
    require(_is_count(spec.trees_per_round, 1), "its trees per round are wrong")
    n_rounds, extra_trees = divmod(len(forest.root), spec.trees_per_round)
    require(extra_trees == 0, "its last round is incomplete")
    if linear is not None:
        require(n_rounds == 0, "it has both trees and coefficients")
        _validate_linear(linear, k, n_features)
        n_rounds = linear.n_rounds
    fits = _is_count(best_iteration, -1) and best_iteration < n_rounds
    require(fits, "its best round is out of range")
    for values in history.values():
        shapes = [series.shape for series in values.values()]
        fits = "loss" in values and set(shapes) == {(n_rounds,)}
        require(fits, "its history has the wrong length")


def checked_trees(forest: Forest, spec: Spec, n_trees: int | None = None) -> Forest:
    """`compact`, for a forest in memory, whose arrays anyone may have replaced."""
    try:
        forest = jax.tree.map(np.asarray, forest)
        _validate_arrays(forest)
        ends = forest.root.astype(np.int64) + forest.size
        apart = (forest.root >= np.append(0, ends[:-1])) & (ends <= len(forest.nodes.left))
        require(apart & (forest.size > 0), "its trees do not add up to its nodes")
        require((n_trees or 0) in range(len(ends) + 1), "its best round is out of range")
        trees = compact(forest, n_trees)
        _validate_trees(trees, len(spec.offset), spec.schema)
    except ValueError as error:
        raise ValueError(f"This model cannot be used: {error}.") from None
    return trees


def _validate_link(spec: Spec) -> None:
    if name := link_name(spec.link):
        raw = jax.ShapeDtypeStruct((spec.n_outputs,) if spec.n_outputs else (), np.float32)
        try:
            jax.eval_shape(LINKS[name], raw)
        except (TypeError, ValueError, IndexError):
            raise ValueError(f"its link, {name}, does not suit its outputs") from None


def _validate_linear(linear: Linear, n_outputs: int, n_features: int) -> None:
    require(_is_count(linear.n_rounds, 0), "its number of rounds is wrong")
    for name, shape in {"coef": (n_outputs, n_features), "centre": (n_features,)}.items():
        array = getattr(linear, name)
        fits = array.dtype in _REAL and array.shape == shape
        require(fits, f"its array {name!r} has the wrong type or shape")
        require(np.isfinite(array), f"its array {name!r} is not finite")


def _validate_arrays(forest: Forest) -> None:
    nodes = forest.nodes
    per_node, per_tree = np.shape(nodes.left)[:1], np.shape(forest.root)[:1]
    expected = {
        "left": (nodes.left, [np.int32], 1, per_node),
        "feature": (nodes.feature, [np.int32], 1, per_node),
        "threshold": (np.asarray(nodes.threshold), [np.float64], 1, per_node),
        "missing_left": (nodes.missing_left, [np.bool_], 1, per_node),
        "level_set": (nodes.category_set, [np.int32], 1, per_node),
        "value": (nodes.value, _REAL, 2, per_node),
        "gain": (nodes.gain, _REAL, 1, per_node),
        "cover": (nodes.cover, _REAL, 1, per_node),
        "root": (forest.root, [np.int32], 1, per_tree),
        "size": (forest.size, [np.int32], 1, per_tree),
        "output": (forest.output, [np.int32], 1, per_tree),
        "level_sets": (forest.category_sets, [np.uint32], 2, np.shape(forest.category_sets)[:1]),
    }
    for name, (array, dtypes, ndim, length) in expected.items():
        fits = array.dtype in dtypes and array.ndim == ndim and array.shape[:1] == length
        require(fits, f"its array {name!r} has the wrong type or shape")
    n_sets, words = forest.category_sets.shape
    require(words <= _MOST_WORDS, f"a set has over {MAX_CATEGORIES:,} categories")
    in_range = (nodes.category_set >= -1) & (nodes.category_set < n_sets * (words > 0))
    require(in_range, "a set of categories is out of range")


def _validate_trees(forest: Forest, n_outputs: int, schema: Schema) -> None:
    nodes, size = forest.nodes, forest.size.astype(np.int64)
    end_to_end = np.all(forest.root == np.cumsum(size) - size) and size.sum() == len(nodes.left)
    require(end_to_end and np.all(size > 0), "its trees do not add up to its nodes")
    width = nodes.value.shape[1]
    require(width in (1, n_outputs), "its leaves have the wrong width")
    in_range = (forest.output >= 0) & (forest.output <= n_outputs - width)
    require(in_range, "a tree's output is out of range")

    root, inner = np.repeat(forest.root, size), nodes.left != 0
    number, left = np.arange(len(root)) - root, nodes.left.astype(np.int64)
    in_range = (left > number) & (left + 1 < np.repeat(size, size))
    require(~inner | in_range, "a child is out of range")
    children = (root + left)[inner]
    parents = np.bincount(np.concatenate([children, children + 1]), minlength=len(root))
    require(parents == (number > 0), "a node does not have exactly one parent")
    require((nodes.feature >= 0) & (nodes.feature < schema.n_features), "a feature is out of range")
    require(~np.isnan(np.asarray(nodes.threshold)), "a threshold is NaN")
    require(np.isfinite(nodes.value), "a leaf value is not finite")
    require(np.isfinite(nodes.cover), "a cover is not finite")
    require(nodes.missing_left.view(np.uint8) <= 1, "a direction is neither left nor right")
    _validate_categories(forest, schema)


def _validate_categories(forest: Forest, schema: Schema) -> None:
    at = np.flatnonzero(forest.nodes.category_set >= 0)
    require(forest.nodes.left[at] != 0, "a leaf has a set of categories")
    sets = forest.nodes.category_set[at]
    require(len(np.unique(sets)) == len(sets), "two splits share a set of categories")
    if schema.categories is None or not len(at):
        return
    words = forest.category_sets[sets]
    last = words.shape[1] - 1 - (words[:, ::-1] != 0).argmax(axis=1)
    top = words[np.arange(len(at)), last]
    needed = np.where(top > 0, 32 * last + np.frexp(top)[1], 0)
    known = schema.n_categories[forest.nodes.feature[at]]
    require((known < 0) | (needed <= known), "a split has a category that its column lacks")
