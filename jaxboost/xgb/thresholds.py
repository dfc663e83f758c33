"""Putting thresholds, and missing values that training never met, where XGBoost does.

Neither moves a row that a tree was grown on. `fit` cuts midway through the gap that a node's rows
leave. XGBoost cuts at a training value, and sends that value right.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxboost.boosting.problem import Problem
from jaxboost.data.bins import Bins, Layout
from jaxboost.data.wide import Wide
from jaxboost.kernels.interface import Splits
from jaxboost.tree.shape import parts_only_missing
from jaxboost.xgb.rows import Rows


def with_xgboost_thresholds(problem: Problem, rows: Rows) -> Problem:
    method, bins = problem.params.tree_method, problem.bins
    if method == "exact":  # midpoints in both
        return problem
    key = method, problem.params.max_bin
    if key not in rows.upper_edges:
        rows.upper_edges[key] = jax.device_put(_upper_edges(rows.X, jax.device_get(bins.layout)))
    layout = bins.layout._replace(edges=rows.upper_edges[key])
    kernels: Any = _FirstCut(problem.kernels)
    return replace(problem, bins=replace(bins, layout=layout), kernels=kernels)


def _upper_edges(X: Any, layout: Layout) -> Wide:
    """Each edge moved up to just below the least value of the next bin."""
    edges, X = np.array(layout.edges), X.tocsc() if sparse.issparse(X) else X
    for j in np.flatnonzero(~layout.categorical & (layout.n_values > 1)):
        column = X.data[X.indptr[j] : X.indptr[j + 1]] if sparse.issparse(X) else X[:, j]
        values = np.sort(column).astype(np.float64)
        own = edges[layout.start[j] : layout.start[j] + layout.n_values[j] - 1]
        upper = values[np.searchsorted(values, own, "right")]
        # Just below zero is a subnormal number, which XLA would take for zero.
        own[:] = np.where(upper == 0, -np.finfo(float).tiny, np.nextafter(upper, -np.inf))
    return Wide.of(edges)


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
