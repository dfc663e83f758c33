"""Between our test, `x <= threshold` in float64, and XGBoost's, `float32(x) < condition`."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxboost.data.dataset import as_data
from jaxboost.data.matrix import Matrix, as_matrix, count_rows
from jaxboost.kernels.cpu.traversal import host_forest, walk_on_host
from jaxboost.kernels.forest import Forest
from jaxboost.model.model import Model
from jaxboost.model.structure import parents
from jaxboost.native import read_only, thread_count

_LARGEST = np.finfo(np.float32).max
_WHOLE_NUMBERS = 2**24  # float32 holds every one up to here
_CURE = "Shift or round the column so that float32 holds it, or cast it to float32, and train again"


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
        return np.where(
            middle.astype(np.float32) < condition, middle, np.nextafter(middle, -np.inf)
        )


def check_thresholds(model: Model, forest: Forest) -> None:
    """With no rows at hand, refuse a column whose thresholds show finer data than float32."""
    nodes = forest.nodes
    threshold = np.asarray(nodes.threshold)
    numeric = (nodes.left != 0) & (nodes.level_set < 0) & np.isfinite(threshold)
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
        rounded = ours._replace(values=read_only(ours.values.astype(np.float32)))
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
