"""`tree_method="approx"`: curvature-weighted quantiles, proposed anew for each tree."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxboost.data.bins import Bins
from jaxboost.runtime.arrays import AnyArray, bisect, owners
from jaxboost.runtime.devices import ROWS
from jaxboost.tree.protocol import Kernels

APPROX_FINE_BINS = 16_384  # each tree's quantiles are drawn from this many fixed ones


def propose_bins(kernels: Kernels, fine: Bins, h: Float[Array, " n"], max_bin: int) -> Bins:
    """Merge each numeric feature's bins into at most `max_bin` of about equal curvature."""
    widest, rows = min(fine.widest, max(max_bin, 32 * fine.category_words)), fine.partition_spec()
    merge = partial(_merged_bins, max_bin=max_bin, widest=widest)
    return kernels.on_shards(merge, (rows, ROWS), replace(rows, widest=widest))(fine, h)


def _merged_bins(kernels: Kernels, fine: Bins, h: Array, max_bin: int, widest: int) -> Bins:
    layout, first = fine.layout, fine.layout.start[:-1]
    feature = owners(layout.start, fine.n_bins)
    mass = _weigh_bins(fine, feature, h, kernels)
    total = mass.sum(where=jnp.arange(len(mass)) < layout.start[1])
    merged = _merge(fine, feature, mass / total, max_bin)

    coarse = jnp.arange(min(fine.n_bins, widest * fine.n_features), dtype=jnp.int32)
    last = bisect(lambda i: merged[i] <= coarse, 0 * coarse, layout.start[-1] + 0 * coarse) - 1
    start = jnp.append(merged[first], merged[-1] + 1)
    layout = layout._replace(
        start=start,
        n_values=merged[first + layout.n_values - 1] + 1 - start[:-1],
        absent=merged[first + layout.absent] - start[:-1],
        edges=layout.edges[last],
    )
    if fine.sparse:
        cells = fine.cells._replace(entries=merged[fine.cells.entries])
    else:
        table = (merged - start[feature]).astype(np.min_scalar_type(widest - 1))
        position = first[:, None] + fine.by_feature.astype(jnp.int32)
        cells = fine.cells._replace(by_feature=table[position])
    index = kernels.index(layout, cells, fine.n_rows)
    return replace(fine, layout=layout, cells=cells, index=index, widest=widest)


def _weigh_bins(
    bins: Bins, feature: Int[Array, " bins"], h: Float[Array, " n"], kernels: Kernels
) -> Float[Array, " bins"]:
    cells, first = bins.cells, bins.layout.start[:-1]

    def weigh(owner: AnyArray, values: Array, size: int) -> Array:  # over all shards, if any
        return kernels.leaf_sums(jnp.asarray(owner, jnp.int32), (values[None],), size)[0][:, 0]

    if bins.sparse:
        rows = owners(cells.row_start, len(cells.entries))
        stored = jnp.where(jnp.arange(len(rows)) < cells.row_start[-1], h[rows], 0)
        mass = weigh(cells.entries, stored, bins.n_bins)
        total = weigh(0 * cells.row_start[1:], h, 1)
        # Not `segment_sum`, whose rounding on GPUs could give each shard other bins.
        absent = total - weigh(feature, mass, len(first)) / kernels.count_shards()
        return mass.at[first + bins.layout.absent].add(absent)

    by_feature = jax.lax.map(lambda column: weigh(column, h, bins.widest), bins.by_feature)
    return by_feature[feature, jnp.arange(bins.n_bins) - first[feature]]


def _merge(
    bins: Bins, feature: Int[Array, " bins"], fraction: Float[Array, " bins"], max_bin: int
) -> Int[Array, " bins"]:
    """The coarse bin that each fine one joins, on the axis of all bins."""
    layout, first = bins.layout, bins.layout.start[:-1]
    position = jnp.arange(bins.n_bins, dtype=jnp.int32)
    is_value = position - first[feature] < layout.n_values[feature]
    # Shares are integers, so that one running sum can serve all features exactly.
    share = jnp.where(is_value & (fraction > 0), jnp.round(fraction * 2**30), 0).astype(jnp.int32)
    before = jnp.cumsum(share, dtype=jnp.int32) - share
    before -= before[first[feature]]
    total = (before + share)[first + layout.n_values - 1]
    n_cuts = max_bin - (jnp.diff(layout.start) - layout.n_values)
    quantile = jnp.floor((before + share / 2) / (total[feature] + 1.0) * n_cuts[feature])
    quantile = jnp.minimum(quantile, n_cuts[feature] - 1)
    keeps_all = (layout.categorical | (layout.n_values <= n_cuts))[feature]
    opens = keeps_all | ~is_value | (position == first[feature])
    opens |= quantile != jnp.roll(quantile, 1)
    return jnp.cumsum(opens & (position < layout.start[-1]), dtype=jnp.int32) - 1
