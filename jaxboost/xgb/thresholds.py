"""Putting thresholds, and missing values that training never met, where XGBoost does.

Neither moves a row that a tree was grown on. `fit` cuts midway through the gap that a node's rows
leave. XGBoost cuts at a training value, and sends that value right.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxboost.boosting.problem import Problem
from jaxboost.data.bins import Bins
from jaxboost.data.wide import Wide
from jaxboost.kernels.interface import Splits
from jaxboost.native import U, entry, in_threads, read_only, thread_count
from jaxboost.tree.shape import parts_only_missing
from jaxboost.xgb.rows import Rows

_BATCH_CELLS = 1 << 20


def with_xgboost_thresholds(problem: Problem, rows: Rows, n_jobs: int | None) -> Problem:
    method, bins = problem.params.tree_method, problem.bins
    if method == "exact":  # midpoints in both
        return problem
    key = method, problem.params.max_bin
    if key not in rows.upper_edges:
        edges = _upper_edges(rows.X, bins, thread_count(n_jobs))
        rows.upper_edges[key] = jax.device_put(edges)
    layout = bins.layout._replace(edges=rows.upper_edges[key])
    kernels: Any = _FirstCut(problem.kernels)
    return replace(problem, bins=replace(bins, layout=layout), kernels=kernels)


def _upper_edges(X: Any, bins: Bins, threads: int) -> Wide:
    """Each edge moved up to just below the least value of the next bin."""
    layout, cells = jax.device_get((bins.layout, bins.cells._replace(by_feature=bins.by_feature)))
    edges = np.array(layout.edges)

    def least_in(start: int, stop: int) -> Float[np.ndarray, " bins"]:
        least = np.full(len(edges), np.inf, np.float32)
        if bins.sparse:
            stored = slice(X.indptr[start], X.indptr[stop])
            np.fmin.at(least, cells.entries[stored], X.data[stored])
        else:
            arrays = map(read_only, (X, cells.by_feature, layout.start))
            _lower_to_values(*arrays, start, stop, least)
        return least

    batch = max(_BATCH_CELLS // X.shape[1], -(-X.shape[0] // threads))
    above = np.min(in_threads(least_in, X.shape[0], batch, threads), axis=0)[1:].astype(np.float64)
    feature = np.repeat(np.arange(bins.n_features), np.diff(layout.start))
    n_cuts = np.where(layout.categorical, 0, layout.n_values - 1)
    cuts = np.flatnonzero(np.arange(len(feature)) < (layout.start[:-1] + n_cuts)[feature])
    # Just below zero is a subnormal number, which XLA would take for zero.
    edges[cuts] = np.where(above == 0, -np.finfo(float).tiny, np.nextafter(above, -np.inf))[cuts]
    return Wide.of(edges)


@entry
def _lower_to_values(
    X: Float[np.ndarray, "n f"],
    by_feature: Int[np.ndarray, "f n"],
    first_bin: Int[np.ndarray, " f+1"],
    start: int,
    stop: int,
    least: Float[np.ndarray, " bins"],
) -> None:
    """Lower each bin's entry to the values of these rows, in blocks that stay in the cache."""
    for first in range(start, stop, 128):
        for j in range(X.shape[1]):
            own = least[first_bin[j] :]
            for i in range(first, min(first + 128, stop)):
                cell, value = by_feature[U(j), U(i)], X[U(i), U(j)]
                if value < own[cell]:
                    own[cell] = value


@dataclass(frozen=True)
class _FirstCut:
    """Kernels that settle on the first of equal cuts that XGBoost's scan meets.

    It scans upwards with missing values on the right, and downwards with them on the left.
    """

    inner: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def search(self, bins: Bins, *arguments: Any) -> tuple[Any, Splits]:
        work, found = self.inner.search(bins, *arguments)
        layout, feature = bins.layout, found.feature
        kept = layout.categorical[feature] | parts_only_missing(found, layout)
        has_missing = jnp.diff(layout.start)[feature] > layout.n_values[feature]
        missing_left = found.missing_left & (has_missing | kept)
        cut = jnp.where(missing_left & ~kept, found.after - 1, found.cut)
        after = jnp.where(kept, found.after, cut + 1)
        return work, found._replace(cut=cut, after=after, missing_left=missing_left)
