"""From a feature matrix to bins: once for a table, or anew for each round of `"approx"`."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost.data.bins import Bins, Layout
from jaxboost.data.edges import find_layout
from jaxboost.data.matrix import as_matrix
from jaxboost.data.padding import pad_rows, padded_size
from jaxboost.data.schema import Schema
from jaxboost.data.wide import Wide
from jaxboost.kernels.interface import Kernels
from jaxboost.kernels.xla import XlaKernels
from jaxboost.kernels.xla.lookup import bisect, owners
from jaxboost.pytrees import is_traced

APPROX_FINE_BINS = 16_384  # `"approx"` draws each round's quantiles from this many fixed ones


def make_bins(X: Any, schema: Schema, max_bin: int | None, kernels: Kernels, threads: int) -> Bins:
    """Bin the result of `read_features`. With `max_bin=None`, every distinct value is a bin."""
    matrix, n_levels = as_matrix(X, schema.missing), schema.n_levels

    def sketch(values: Any, room: int | None = None) -> Layout:
        layout = find_layout(values, n_levels, max_bin, float(matrix.absent), threads)
        room = room or padded_size(len(layout.edges))
        return layout._replace(edges=Wide.of(pad_rows(layout.edges, room, np.inf)))

    if is_traced(X):  # sizes cannot follow the data, so they are the most that it could need
        widest, binner = max_bin or X.shape[0], XlaKernels()
        matrix = matrix._replace(values=jax.lax.stop_gradient(matrix.values))
        room = widest * schema.n_features
        shapes = sketch(np.zeros((1, schema.n_features), X.dtype), room)
        layout = jax.pure_callback(
            lambda values: sketch(np.asarray(values), room),
            shapes,
            matrix.values,
            vmap_method="sequential",
        )
    else:
        layout, binner = sketch(X if len(matrix.row_start) else matrix.values), kernels
        widest = int(np.diff(layout.start).max())
    widest = max(256, 1 << (widest - 1).bit_length())
    cells = binner.assign_bins(
        matrix, layout, padded_size(X.shape[0]), np.min_scalar_type(widest - 1)
    )
    cells = jax.device_put(cells, may_alias=True)
    level_words = -(-int(n_levels.max() + 1) // 32)
    return jax.device_put(Bins(layout, cells, kernels.index(layout, cells), widest, level_words))


def propose_bins(fine: Bins, h: Float[Array, " n"], max_bin: int, kernels: Kernels) -> Bins:
    """Merge each numeric feature's bins into at most `max_bin` of about equal curvature."""
    layout, feature = fine.layout, owners(fine.layout.start, fine.n_bins)
    position, first = jnp.arange(fine.n_bins, dtype=jnp.int32), layout.start[:-1]
    if fine.sparse:
        entries, rows = fine.cells.entries, owners(fine.cells.row_start, len(fine.cells.entries))
        stored = jnp.where(jnp.arange(len(rows)) < fine.cells.row_start[-1], h[rows], 0)
        mass = jax.ops.segment_sum(stored, entries, fine.n_bins)
        mass = mass.at[first + layout.absent].add(
            h.sum() - jax.ops.segment_sum(mass, feature, len(first))
        )
    else:
        by_feature = jax.lax.map(
            lambda bins: kernels.leaf_sums(bins.astype(jnp.int32), (h[None],), fine.widest)[0][
                :, 0
            ],
            fine.cells.by_feature,
        )
        mass = by_feature[feature, position - first[feature]]

    # Shares are integers, so that one running sum can serve all features exactly.
    is_value = position - first[feature] < layout.n_values[feature]
    share = jnp.where(is_value, jnp.round(jnp.maximum(mass, 0) / h.sum() * 2**30), 0).astype(
        jnp.int32
    )
    before = jnp.cumsum(share) - share
    before -= before[first[feature]]
    total = (before + share)[first + layout.n_values - 1]
    n_cuts = max_bin - (jnp.diff(layout.start) - layout.n_values)
    quantile = jnp.floor((before + share / 2) / (total[feature] + 1.0) * n_cuts[feature])
    quantile = jnp.minimum(quantile, n_cuts[feature] - 1)
    keeps_all = (layout.categorical | (layout.n_values <= n_cuts))[feature]
    opens = (
        (quantile != jnp.roll(quantile, 1)) | keeps_all | ~is_value | (position == first[feature])
    )
    merged = jnp.cumsum(opens & (position < layout.start[-1]), dtype=jnp.int32) - 1

    widest = min(fine.widest, max(max_bin, 32 * fine.level_words))
    coarse = jnp.arange(min(fine.n_bins, widest * fine.n_features), dtype=jnp.int32)
    last = bisect(lambda i: merged[i] <= coarse, 0 * coarse, layout.start[-1] + 0 * coarse) - 1
    start = jnp.append(merged[first], merged[-1] + 1)
    new_layout = layout._replace(
        start=start,
        n_values=merged[first + layout.n_values - 1] + 1 - start[:-1],
        absent=merged[first + layout.absent] - start[:-1],
        edges=layout.edges[last],
    )
    if fine.sparse:
        cells = fine.cells._replace(entries=merged[fine.cells.entries])
    else:
        table = (merged - start[feature]).astype(np.min_scalar_type(widest - 1))
        cells = fine.cells._replace(
            by_feature=table[first[:, None] + fine.cells.by_feature.astype(jnp.int32)]
        )
    return replace(
        fine, layout=new_layout, cells=cells, index=kernels.index(new_layout, cells), widest=widest
    )
