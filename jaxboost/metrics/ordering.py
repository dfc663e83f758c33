"""Metrics of how well the predictions order a whole set, or each of its groups.

In a group, tied scores count as the mean over all their orders. A group weighs the mean of its
rows' weights, and scores 1 if it has no relevant row. Rows of weight zero are left out.

Each metric adds up what a ranking loses apart from what it earns. A perfect one loses exactly 0, so
it scores exactly 1 however the sums round.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ops import segment_max, segment_sum
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxboost.runtime.arrays import Column, Scalar
from jaxboost.runtime.ffi import is_usable, run
from jaxboost.runtime.numba_jit import U, inline, kernel
from jaxboost.runtime.sorting import FEW_ROWS, argsort, threads_for_sorting
from jaxboost.runtime.threads import share

Rows = Float[Array, "n *k"]
_PAIR_BLOCK = 8192  # fixed, so that sums do not depend on the number of threads
Ids = Int[Array, " n"]


def run_starts(*keys: Shaped[Array, " n"]) -> Bool[Array, " n"]:
    """True where any key differs from the row before."""
    changed = reduce(jnp.logical_or, [key[1:] != key[:-1] for key in keys])
    return jnp.concatenate([jnp.ones(1, bool), changed])


def run_first(start: Bool[Array, " n"]) -> Int[Array, " n"]:
    """The first index of each row's run."""
    return lax.cummax(jnp.where(start, jnp.arange(len(start)), 0))


def run_last(start: Bool[Array, " n"]) -> Int[Array, " n"]:
    """The last index of each row's run."""
    n = len(start)
    return lax.cummin(jnp.where(jnp.roll(start, -1), jnp.arange(n), n), reverse=True)


def _running_total(weight: Column) -> Float[Array, " n+1"]:
    return jnp.pad(jnp.cumsum(weight), (1, 0))


def _midpoint(total: Float[Array, " n+1"], tie_start: Bool[Array, " n"]) -> Column:
    """The weight before each row, with half of the weight that ties with it."""
    return (total[run_first(tie_start)] + total[run_last(tie_start) + 1]) / 2


def _ratio(part: Scalar, whole: Scalar, default: float) -> Scalar:
    return jnp.where(whole > 0, part / jnp.where(whole > 0, whole, 1), default)


def _earned_share(earned: Scalar, lost: Scalar, default: float) -> Scalar:
    earned = jnp.where(earned < 0, 0, earned)  # by rounding
    return jnp.where((lost <= 0) & (earned > 0), 1, _ratio(earned, earned + lost, default))


def _over_classes(
    binary: Callable[[Column, Column, Column], tuple[Scalar, Scalar]],
    prediction: Rows,
    y: Rows,
    weight: Column,
    default: float,
) -> Scalar:
    """The mean over the classes or label columns for which `binary` earns or loses anything."""
    if prediction.ndim == 2 and y.ndim == 1:
        k = prediction.shape[1]
        y = y[:, None] if k == 1 else y[:, None] == jnp.arange(k)
    if prediction.shape != y.shape:
        raise ValueError(
            f"auc and aucpr need a score for each label, but a row has scores of shape "
            f"{prediction.shape[1:]} and labels of shape {y.shape[1:]}."
        )
    scores, labels = (a.reshape(len(weight), -1).T for a in (prediction, y.astype(weight.dtype)))
    share = weight / jnp.max(weight)  # equal weights become ones, which add up exactly
    if len(scores) == 1:  # a batch of one would copy its rows for each kernel
        earned, lost = binary(scores[0], labels[0], share)
    else:
        earned, lost = jax.vmap(binary, (0, 0, None))(scores, labels, share)
    each = _earned_share(earned, lost, 0)
    mean = _earned_share(jnp.sum(each), jnp.sum(1 - each, where=earned + lost > 0), default)
    # Traced labels escape `check_labels`.
    return jnp.where(jnp.all(weight * labels * (1 - labels) >= 0), mean, jnp.nan)


def check_labels(y: np.ndarray, n_outputs: int | None) -> None:
    classes = y.ndim == 1 and (n_outputs or 1) > 1
    valid = (y >= 0) & (y == np.floor(y)) if classes else (y == 0) | (y == 1)
    if not valid.all():
        row = int(np.argwhere(~valid)[0, 0])
        raise ValueError(
            f"auc and aucpr need labels {'0, 1, 2, ...' if classes else 'of 0 and 1'}, but y is "
            f"{y[row]} in row {row}. Recode the labels, or use another eval_metric."
        )


def _portable_pairs(order: Array, score: Column, positive: Column, negative: Column) -> Scalar:
    beaten = _midpoint(_running_total(negative[order]), run_starts(score[order]))
    return jnp.sum(positive[order] * beaten)


@jax.custom_jvp
def _pairs(order: Array, score: Column, positive: Column, negative: Column) -> Scalar:
    if len(order) < FEW_ROWS or not is_usable():
        return _portable_pairs(order, score, positive, negative)
    arrays = order, score, positive, negative
    return lax.platform_dependent(*arrays, cpu=ordered_pairs, default=_portable_pairs)


@_pairs.defjvp
def _pairs_jvp(primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    return _pairs(*primals), jax.jvp(_portable_pairs, primals, tangents)[1]


def auc(prediction: Rows, y: Rows, weight: Column) -> Scalar:
    """The chance that a positive outscores a negative, with a tie as half."""

    def binary(score: Column, y: Column, weight: Column) -> tuple[Scalar, Scalar]:
        positive, negative = weight * y, weight * (1 - y)
        lost = _pairs(argsort(score), score.astype(weight.dtype), negative, positive)
        return jnp.sum(positive) * jnp.sum(negative) - lost, lost

    return _over_classes(binary, prediction, y, weight, default=0.5)


def aucpr(prediction: Rows, y: Rows, weight: Column) -> Scalar:
    """Average precision: the area under the precision-recall curve, with no interpolation."""

    def binary(score: Column, y: Column, weight: Column) -> tuple[Scalar, Scalar]:
        order = argsort(-score)
        positive, end = (weight * y)[order], run_last(run_starts(score[order]))
        hits, misses = jnp.cumsum(positive)[end], jnp.cumsum((weight * (1 - y))[order])[end]
        each = _ratio(positive, hits + misses, 0)
        return jnp.sum(each * hits), jnp.sum(each * misses)

    return _over_classes(binary, prediction, y, weight, default=0)


def concordance(
    prediction: Column,
    y: Float[Array, "n 2"],
    weight: Column,
    strata: Shaped[Array, " n"] | None = None,
) -> Scalar:
    """Harrell's C: the chance that an event has a higher risk than a row that outlasts it.

    `y` has columns (time, event). A row censored at the time of an event outlasts it.
    """
    if prediction.ndim != 1 or y.shape[1:] != (2,):
        raise ValueError("concordance needs one risk a row, and y with columns (time, event).")
    n, censored = len(y), y[:, 1] == 0
    by_time = argsort(y[:, 0], censored)
    time_rank = jnp.cumsum(run_starts(y[by_time, 0], censored[by_time])) - 1
    time_rank = jnp.zeros_like(time_rank).at[by_time].set(time_rank)
    by_risk = argsort(prediction) if strata is None else argsort(strata, prediction)
    stratum = jnp.zeros(n, int) if strata is None else strata
    weight = weight / jnp.max(weight)

    # A radix sort by time, from the top bit down, meets each pair once: at the first bit where
    # their ranks differ. It is stable, so rows that agree above that bit stay in order of risk.
    def count_pairs(order: Array, bit: Array) -> tuple[Array, Array]:
        rank, w = time_rank[order], weight[order]
        later = (rank >> bit) % 2 == 1
        block = run_starts(rank >> (bit + 1), stratum[order])
        total = _running_total(jnp.where(later, w, 0))
        tie, end = block | run_starts(prediction[order]), run_last(block)
        middle = _midpoint(total, tie)
        # Running totals round, so whether any such row has as high a risk is found by position.
        last_later = lax.cummax(jnp.where(later & (w > 0), jnp.arange(n), -1))[end]
        lost = jnp.where(last_later >= run_first(tie), total[end + 1] - middle, 0)
        beaten = middle - total[run_first(block)]
        event = jnp.where(later | censored[order], 0, w)
        moved = jnp.cumsum(later)
        place = jnp.where(later, n - moved[-1] + moved - 1, jnp.arange(n) - moved)
        return order.at[place].set(order), jnp.sum(event * jnp.stack([beaten, lost]), axis=1)

    _, pairs = lax.scan(count_pairs, by_risk, jnp.arange(n.bit_length()), reverse=True)
    concordant, discordant = pairs.sum(axis=0)
    return _earned_share(concordant, discordant, 0.5)


def ordered_pairs(
    order: Int[Array, " n"],
    score: Float[Array, " n"],
    positive: Float[Array, " n"],
    negative: Float[Array, " n"],
) -> Float[Array, ""]:
    """The sum of positive × negative over pairs in which the positive scores more; half if tied."""
    sums = jax.ShapeDtypeStruct((3, -(-len(order) // _PAIR_BLOCK)), positive.dtype)
    reads = order, score, positive, negative
    threads = threads_for_sorting(len(order))
    pairs, above, below = run(_pair_blocks, threads, reads, writes=(sums,))[0]
    return pairs.sum() + jnp.sum(above[1:] * jnp.cumsum(below)[:-1])


@inline
def _end_of_tie(order: Any, score: Any, place: int) -> int:
    """The first place from this one on whose score is not that of the place before this one."""
    if place == 0 or place >= len(order):
        return min(place, len(order))
    low, high, tied = place, len(order), score[order[place - 1]]
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if score[order[middle]] == tied else (low, middle)
    return low


@kernel
def _pair_blocks(
    thread: int, threads: int, order: Any, score: Any, positive: Any, negative: Any, sums: Any
) -> None:
    """Each block's pairs and its two totals. Blocks stretch so as to part no tie."""
    first, stop = share(sums.shape[1], thread, threads)
    for block in range(first, stop):
        begin, end = _end_of_tie(order, score, block * _PAIR_BLOCK), (block + 1) * _PAIR_BLOCK
        twice = positives = negatives = lower_positives = lower_negatives = 0.0
        last = score[0]
        for i in range(begin, _end_of_tie(order, score, end)):
            row = np.uint32(order[U(i)])
            tied, last = score[row] == last, score[row]
            lower_positives = lower_positives if tied else positives
            lower_negatives = lower_negatives if tied else negatives
            positives += positive[row]
            as_negative = negative[row] * (positives - lower_positives)
            twice += positive[row] * (lower_negatives + negatives) + as_negative
            negatives += negative[row]
        sums[0, block], sums[1, block], sums[2, block] = twice / 2, positives, negatives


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


def _mean_over_groups(lost: Column, ideal: Column, ids: Ids, weight: Column) -> Scalar:
    group_weight = _sum_by(ids, weight) / jnp.maximum(_sum_by(ids, jnp.ones_like(weight)), 1)
    lost = _ratio(lost, ideal, 0)
    return _earned_share(jnp.sum(group_weight * (1 - lost)), jnp.sum(group_weight * lost), jnp.nan)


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
    worth = discount(jnp.arange(n) - run_first(run_starts(sorted_ids)), k or n)
    tie = run_first(run_starts(sorted_ids, score))
    # A tie's mean is taken from its first gain, so that equal gains stay as they are.
    spread = _sum_by(tie, ranked - ranked[tie])[tie] / _sum_by(tie, jnp.ones_like(ranked))[tie]
    lost = _sum_by(sorted_ids, (ideal - ranked[tie] - spread) * worth)
    return _mean_over_groups(lost, _sum_by(sorted_ids, ideal * worth), ids, weight)


def mean_average_precision(
    prediction: Column, y: Column, weight: Column, group: Ids | None = None, *, k: int | None = None
) -> Scalar:
    """The precision at each relevant row (y > 0) of the top `k`, over the most there could be."""
    ids, n = _ids(prediction, y, weight, group), len(y)
    order = argsort(ids, -prediction)
    sorted_ids, score, hit = ids[order], prediction[order], y[order] > 0
    top, tie_start = run_first(run_starts(sorted_ids)), run_starts(sorted_ids, score)
    low, high = run_first(tie_start), run_last(tie_start) + 1
    hits, row = jnp.pad(jnp.cumsum(hit), (1, 0)), jnp.arange(n)
    tied, tied_hits = high - low, hits[high] - hits[low]
    # If this place holds a hit, each earlier place of its tie holds one with this chance.
    chance = (tied_hits - 1) / jnp.maximum(tied - 1, 1)
    precision = (hits[low] - hits[top] + (row - low) * chance + 1) / (row - top + 1)
    credit = jnp.where(row - top < (k or n), tied_hits / tied * precision, 0)
    most = jnp.minimum(_sum_by(sorted_ids, hit.astype(int)), k or n)
    lost = _sum_by(sorted_ids, (row - top < most[sorted_ids]) - credit)
    return _mean_over_groups(lost, most, ids, weight)
