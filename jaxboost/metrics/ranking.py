"""Means over groups of how well each is ranked.

Tied scores count as the mean over all their orders. A group weighs the mean of its rows' weights,
and scores 1 if it has no relevant row. Rows of weight zero are left out.
"""

import jax.numpy as jnp
from jax.ops import segment_max, segment_sum
from jaxtyping import Array, Float, Int

from jaxboost.kernels.sorting import argsort
from jaxboost.metrics import runs

Column = Float[Array, " n"]
Ids = Int[Array, " n"]
Scalar = Float[Array, ""]


def gain(y: Column, best: Column | Scalar) -> Column:
    """2^y − 1, over 2^best so that it cannot overflow. NDCG is a ratio, so that cancels."""
    return jnp.exp2(y - best) - jnp.exp2(-best)


def discount(position: Ids, k: int) -> Column:
    return jnp.where(position < k, 1 / jnp.log2(position + 2.0), 0)


def _ids(prediction: Column, y: Column, weight: Column, group: Ids | None) -> Ids:
    """Group ids, with rows of weight zero moved to id n, which the sums by group drop."""
    if prediction.ndim != 1 or y.ndim != 1:
        raise ValueError("ndcg and map need one score and one relevance label a row.")
    return jnp.where(weight > 0, 0 if group is None else group, len(y))


def _sum_by(ids: Ids, values: Column) -> Column:
    return segment_sum(values, ids, len(ids))


def _mean_over_groups(score: Column, ideal: Column, ids: Ids, weight: Column) -> Scalar:
    group_weight = _sum_by(ids, weight) / jnp.maximum(_sum_by(ids, jnp.ones_like(weight)), 1)
    ratio = jnp.where(ideal > 0, score / jnp.where(ideal > 0, ideal, 1), 1)
    return jnp.sum(group_weight * ratio) / jnp.sum(group_weight)


def ndcg(
    prediction: Column, y: Column, weight: Column, group: Ids | None = None, *, k: int | None = None
) -> Scalar:
    """Discounted cumulative gain of the top `k` rows, over the best that is possible."""
    ids, n = _ids(prediction, y, weight, group), len(y)
    y = y.astype(weight.dtype)
    gains = gain(y, segment_max(y, ids, n + 1)[ids])
    order = argsort(ids, -prediction)
    sorted_ids, score, ranked = ids[order], prediction[order], gains[order]
    ideal = gains[argsort(ids, -gains)]
    worth = discount(jnp.arange(n) - runs.first(runs.starts(sorted_ids)), k or n)
    tie = runs.first(runs.starts(sorted_ids, score))
    shared = _sum_by(tie, ranked)[tie] / _sum_by(tie, jnp.ones_like(ranked))[tie]
    return _mean_over_groups(
        _sum_by(sorted_ids, shared * worth), _sum_by(sorted_ids, ideal * worth), ids, weight
    )


def mean_average_precision(
    prediction: Column, y: Column, weight: Column, group: Ids | None = None, *, k: int | None = None
) -> Scalar:
    """The precision at each relevant row (y > 0) of the top `k`, over the most there could be."""
    ids, n = _ids(prediction, y, weight, group), len(y)
    order = argsort(ids, -prediction)
    sorted_ids, score, hit = ids[order], prediction[order], y[order] > 0
    top, tie_start = runs.first(runs.starts(sorted_ids)), runs.starts(sorted_ids, score)
    low, high = runs.first(tie_start), runs.last(tie_start) + 1
    hits, row = jnp.pad(jnp.cumsum(hit), (1, 0)), jnp.arange(n)
    tied, tied_hits = high - low, hits[high] - hits[low]
    # If this place holds a hit, each earlier place of its tie holds one with this chance.
    chance = (tied_hits - 1) / jnp.maximum(tied - 1, 1)
    precision = (hits[low] - hits[top] + (row - low) * chance + 1) / (row - top + 1)
    credit = jnp.where(row - top < (k or n), tied_hits / tied * precision, 0)
    most = jnp.minimum(_sum_by(sorted_ids, hit.astype(weight.dtype)), k or n)
    return _mean_over_groups(_sum_by(sorted_ids, credit), most, ids, weight)
