"""The invariants of a model from outside. Kernels check no bounds, so they rely on these."""

from typing import Any

import numpy as np

from jaxboost.kernels.forest import Forest
from jaxboost.model.linear import Linear
from jaxboost.model.spec import Spec


def require(condition: Any, problem: str) -> None:
    if not np.all(condition):
        raise ValueError(problem)


def _is_count(value: Any, least: int) -> bool:
    return type(value) is int and value >= least


def validate(
    forest: Forest,
    intercept: Any,
    best_iteration: Any,
    history: Any,
    spec: Spec,
    linear: Linear | None = None,
) -> None:
    """`forest` is compact and in NumPy, with its thresholds as float64."""
    require(
        spec.n_outputs is None or _is_count(spec.n_outputs, 1), "its number of outputs is wrong"
    )
    k = spec.n_outputs or 1
    require(len(spec.offset) == k and intercept.shape == (k,), "its intercept has the wrong shape")
    require(np.isfinite(intercept) & np.isfinite(spec.offset), "its intercept is not finite")
    _validate_arrays(forest)
    _validate_trees(forest, k, spec.schema.n_features)
    require(_is_count(spec.trees_per_round, 1), "its trees per round are wrong")
    n_rounds, extra_trees = divmod(len(forest.root), spec.trees_per_round)
    require(extra_trees == 0, "its last round is incomplete")
    if linear is not None:
        require(n_rounds == 0, "it has both trees and coefficients")
        _validate_linear(linear, k, spec.schema.n_features)
        n_rounds = linear.n_rounds
    require(
        _is_count(best_iteration, -1) and best_iteration < n_rounds,
        "its best round is out of range",
    )
    for values in history.values():
        shapes = [series.shape for series in values.values()]
        require(
            "loss" in values and set(shapes) == {(n_rounds,)}, "its history has the wrong length"
        )


def _validate_linear(linear: Linear, n_outputs: int, n_features: int) -> None:
    require(_is_count(linear.n_rounds, 0), "its number of rounds is wrong")
    for name, shape in {"coef": (n_outputs, n_features), "centre": (n_features,)}.items():
        array = getattr(linear, name)
        fits = array.dtype in (np.float32, np.float64) and array.shape == shape
        require(fits, f"its array {name!r} has the wrong type or shape")
        require(np.isfinite(array), f"its array {name!r} is not finite")


def _validate_arrays(forest: Forest) -> None:
    nodes, real = forest.nodes, (np.float32, np.float64)
    n_nodes, n_trees = len(nodes.left), len(forest.root)
    expected = {
        "left": (nodes.left, [np.int32], 1, n_nodes),
        "feature": (nodes.feature, [np.int32], 1, n_nodes),
        "threshold": (nodes.threshold, [np.float64], 1, n_nodes),
        "missing_left": (nodes.missing_left, [np.bool_], 1, n_nodes),
        "level_set": (nodes.level_set, [np.int32], 1, n_nodes),
        "value": (nodes.value, real, 2, n_nodes),
        "gain": (nodes.gain, real, 1, n_nodes),
        "cover": (nodes.cover, real, 1, n_nodes),
        "root": (forest.root, [np.int32], 1, n_trees),
        "size": (forest.size, [np.int32], 1, n_trees),
        "output": (forest.output, [np.int32], 1, n_trees),
        "level_sets": (forest.level_sets, [np.uint32], 2, len(forest.level_sets)),
    }
    for name, (array, dtypes, ndim, length) in expected.items():
        fits = array.dtype in dtypes and array.ndim == ndim and len(array) == length
        require(fits, f"its array {name!r} has the wrong type or shape")


def _validate_trees(forest: Forest, n_outputs: int, n_features: int) -> None:
    nodes, size = forest.nodes, forest.size.astype(np.int64)
    laid_end_to_end = np.all(forest.root == np.cumsum(size) - size) and size.sum() == len(
        nodes.left
    )
    require(laid_end_to_end and np.all(size > 0), "its trees do not add up to its nodes")
    width = nodes.value.shape[1]
    require(1 <= width <= n_outputs, "its leaves have the wrong width")
    require(
        (forest.output >= 0) & (forest.output <= n_outputs - width),
        "a tree's output is out of range",
    )

    root, inner = np.repeat(forest.root, size), nodes.left != 0
    number, left = np.arange(len(root)) - root, nodes.left.astype(np.int64)
    require(
        ~inner | ((left > number) & (left + 1 < np.repeat(size, size))), "a child is out of range"
    )
    children = (root + left)[inner]
    parents = np.bincount(np.concatenate([children, children + 1]), minlength=len(root))
    require(parents == (number > 0), "a node does not have exactly one parent")
    require((nodes.feature >= 0) & (nodes.feature < n_features), "a feature is out of range")
    require(
        (nodes.level_set >= -1) & (nodes.level_set < len(forest.level_sets)),
        "a set of levels is out of range",
    )
    require(~np.isnan(nodes.threshold), "a threshold is NaN")
    require(np.isfinite(nodes.value), "a leaf value is not finite")
    require(nodes.missing_left.view(np.uint8) <= 1, "a direction is neither left nor right")
