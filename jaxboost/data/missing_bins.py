"""Bins for missing values that occur only in rows which had no say in the edges."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool
from scipy import sparse

from jaxboost.data.bins import Layout
from jaxboost.runtime import wide
from jaxboost.runtime.arrays import AnyArray, numpy_for
from jaxboost.runtime.devices import stays_in_jax


def columns_with_missing(X: Any, absent: Any) -> Bool[AnyArray, " f"]:
    """`X` comes from `read_features`, and `absent` is the value of an entry that is not stored."""
    if stays_in_jax(X):
        return jnp.isnan(X).any(axis=0)
    if not sparse.issparse(X):
        return np.isnan(np.asarray(X).max(axis=0))
    stored = np.bincount(X.indices, minlength=X.shape[1])
    stored_nan = np.bincount(X.indices[np.isnan(X.data)], minlength=X.shape[1])
    return (stored_nan > 0) | (np.isnan(absent) & (stored < X.shape[0]))


def add_missing_bins(layout: Layout, wanted: Bool[AnyArray, " f"], absent: Any) -> Layout:
    """The same edges, and a bin for missing values in each `wanted` feature that lacks one."""
    xp = numpy_for((layout, wanted))
    old_start, n_values, wanted = map(xp.asarray, (layout.start, layout.n_values, wanted))
    n_bins = xp.maximum(xp.diff(old_start), n_values + wanted)
    start = xp.pad(n_bins.cumsum(dtype=np.int32), (1, 0))

    edges = layout.edges if isinstance(layout.edges, wide.Wide) else wide.Wide.of(layout.edges)
    position = xp.arange(len(edges.words) + len(n_values))
    feature = xp.searchsorted(start[1:-1], position, side="right")
    within = position - start[feature]
    holds_values = within < n_values[feature]
    source = xp.where(holds_values, old_start[feature] + within, 0)
    words = xp.where(holds_values[:, None], xp.asarray(edges.words)[source], wide.INFINITY.words)

    absent_bin = n_bins - 1 if np.isnan(absent) else layout.absent
    return layout._replace(start=start, absent=absent_bin, edges=wide.Wide(words))
