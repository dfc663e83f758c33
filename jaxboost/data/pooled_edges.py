"""The bin edges that one process would find if it had the rows of all."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse

from jaxboost.data.bins import Layout
from jaxboost.data.device_edges import distinct_on_device
from jaxboost.data.edges import (
    find_distinct,
    find_layout,
    join_layouts,
    prefer_distinct,
    sample_rows,
)
from jaxboost.data.matrix import as_matrix
from jaxboost.data.pooling import Pooled
from jaxboost.devices import stays_in_jax
from jaxboost.native import in_threads
from jaxboost.placement import with_auto_axes
from jaxboost.processes import gather

_BATCH_CELLS = 1 << 23  # from all processes together
_THREAD_COLUMNS = 16


def find_pooled_layout(data: Pooled, max_bin: Any, threads: int) -> Layout:
    """What `find_layout` would read is gathered, a few columns at a time."""
    (X, schema), mesh = data.features, data.mesh
    absent, n_levels = float(as_matrix(X, schema).absent), schema.n_levels
    X = X.tocsc() if sparse.issparse(X) else with_auto_axes(X)
    rows = None if sparse.issparse(X) else sample_rows(len(data), max_bin)
    if rows is not None:
        distinct, has_missing = _list_values(X, max_bin, threads)
        rows = rows - sum(data.counts[: jax.process_index()])
        X = X[rows[(rows >= 0) & (rows < len(X))]]

    def sketch(own: slice) -> Layout:
        parts, missing = gather(mesh, jax.device_get(X[:, own])), None
        table = sparse.vstack(parts) if sparse.issparse(X) else np.concatenate(parts)
        if rows is not None:
            lists, flags = zip(*gather(mesh, (distinct[own], has_missing[own])), strict=True)
            merged, missing = find_distinct(np.hstack(lists).T.copy(), max_bin)[0], np.any(flags, 0)
            table = prefer_distinct(table.transpose, merged, max_bin - missing).T
        return find_layout(table, n_levels[own], max_bin, absent, threads, missing)

    width = max(1, _BATCH_CELLS * X.shape[1] // (1 + sum(gather(mesh, X.size))))
    return join_layouts([sketch(slice(j, j + width)) for j in range(0, X.shape[1], width)])


def _list_values(
    X: Any, limit: Any, threads: int
) -> tuple[Float[np.ndarray, "f limit+1"], Bool[np.ndarray, " f"]]:
    """`find_distinct`, wherever X lies."""
    if stays_in_jax(X):
        return jax.device_get((distinct_on_device(X, limit + 1), jnp.isnan(X).any(axis=0)))
    parts = in_threads(
        lambda start, stop: find_distinct(np.asarray(X)[:, start:stop], limit),
        X.shape[1],
        _THREAD_COLUMNS,
        threads,
    )
    distinct, has_missing = map(np.concatenate, zip(*parts, strict=True))
    return distinct, has_missing
