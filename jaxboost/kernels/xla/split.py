"""The best split of each node, from its whole histogram at once."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.data.bins import Bins
from jaxboost.kernels.xla.bins import BLOCK_CELLS, map_blocks, sum_by_feature, take_block
from jaxboost.kernels.xla.fixed_point import Int64
from jaxboost.runtime.arrays import owners, ratio
from jaxboost.tree import gain
from jaxboost.tree.protocol import SplitParams, Splits, Window

ToFloats = Callable[[Int64], Array]
_COPIES = 8  # of a block's histograms, in the temporaries


def best_splits(
    bins: Bins, to_floats: ToFloats, histograms: Int64, window: Window, params: SplitParams
) -> Splits:
    """`histograms` is `(width, bins, lanes)`, and `to_floats` turns its sums into floats."""
    width, n_bins, lanes = histograms.low.shape
    allowed = jnp.broadcast_to(window.allowed, (width, bins.n_features))

    def of_nodes(first: Any, size: int) -> Splits:
        by_node = histograms, window.final, window.bounds, allowed
        histogram, *own = take_block(by_node, first, size)
        return _search(bins, to_floats, histogram, Window(window.first + first, size, *own), params)

    block = BLOCK_CELLS // (_COPIES * n_bins * lanes)
    return map_blocks(of_nodes, width, block, used=window.size)


def _search(
    bins: Bins, to_floats: ToFloats, histogram: Int64, window: Window, params: SplitParams
) -> Splits:
    layout, (width, n_bins, _), k = bins.layout, histogram.low.shape, len(params.l2)
    slot, feature = jnp.arange(width), owners(layout.start, n_bins)
    local = jnp.arange(n_bins, dtype=jnp.int32) - layout.start[feature]
    usable = (local < layout.n_values[feature]) & histogram.nonzero().any(axis=2)
    total = histogram[:, : bins.widest].only(feature[: bins.widest, None] == 0)
    total = total.reduce(lambda limbs: limbs.sum(1, jnp.uint32), min(bins.widest, n_bins))
    if bins.category_words:
        usable, order = _order_categories(
            bins, to_floats(histogram), to_floats(total), usable, params
        )
        histogram, usable = histogram[slot[:, None], order], usable[slot[:, None], order]
        local = local[order]
    # 1. The sums to the left of each cut, and those of the missing values.
    local, cells = jnp.broadcast_to(local, usable.shape), histogram.only(usable[..., None])
    running = cells.cumsum(axis=1)  # it may wrap around between features, and unwraps here
    prefix = running - (running - cells)[:, layout.start[feature]]
    missing = total[:, None] - prefix[:, layout.start[1:] - 1]

    # 2. Score the candidates. Each feature's cuts come twice: missing values right, then left.
    f = jnp.repeat(feature, 2)
    offset = jnp.arange(2 * n_bins) - layout.start[f]
    missing_left = offset >= layout.start[f + 1]
    place = jnp.where(missing_left, offset - jnp.diff(layout.start)[f], offset)  # the cut's bin
    left = prefix[:, place] + missing[:, f].only(missing_left[:, None])
    left, right = to_floats(left), to_floats(total[:, None] - left)
    terms = params.l1, params.l2, window.bounds[:, None, 0], window.bounds[:, None, 1]
    direction = 0
    if len(params.monotone):  # a cut that parts only the missing values has no order to keep
        ordered = (prefix[:, place] + missing[:, f] - total[:, None]).nonzero().any(axis=2)
        direction = params.monotone[f] * ordered[..., None]
    score = gain.split_score(_pair(left, k), _pair(right, k), terms, direction).sum(-1)
    if bins.category_words:
        n_categories = sum_by_feature(bins, usable.astype(jnp.int32)) * layout.categorical
        score -= params.category_cost * jnp.maximum(n_categories - 2, 0)[:, f]
    parent = gain.leaf_score(*_pair(to_floats(total[:, None]), k), *terms).sum(-1)

    # 3. Reject those that are not allowed, and take the best of the rest, or the first of a tie.
    covers = [(_pair(side, k)[1] * params.cover_weight).sum(-1) for side in (left, right)]
    least = jnp.minimum(*covers)
    valid = usable[:, place] & window.allowed[:, f] & (least >= params.min_cover) & (least > 0)
    valid &= jnp.arange(2 * n_bins) < 2 * layout.start[-1]
    if left.shape[-1] > 2 * k:
        valid &= jnp.minimum(left[..., -1], right[..., -1]) >= params.min_rows
    if len(params.jitter):
        at = gain.jitter_place(window.first + slot[:, None], f, local[:, place])
        jittered = jnp.where(valid, score + params.jitter[at] * ~layout.categorical[f], -jnp.inf)
        valid &= _is_highest(jittered, 2 * f + missing_left, 2 * bins.n_features)
    valid &= score > parent + gain.ROUNDING * jnp.abs(parent)
    best = jnp.argmax(jnp.where(valid, score, -jnp.inf), axis=1)

    # 4. Describe the winner.
    found, f, place = valid[slot, best], f[best], place[best]
    any_missing = missing[slot, f].nonzero().any(axis=1)
    side = jnp.where(any_missing, missing_left[best], (covers[0] > covers[1])[slot, best])
    own_bins, beyond = usable & (feature == f[:, None]), jnp.arange(n_bins) > place[:, None]
    after = local[slot, jnp.argmax(own_bins & beyond, axis=1)]
    against = own_bins & (beyond == side[:, None]) & layout.categorical[f, None]
    bit = jnp.where(against, jnp.uint32(1) << (local & 31).astype(jnp.uint32), 0)
    categories = jnp.zeros((width, bins.category_words), jnp.uint32)
    if bins.category_words:
        categories = categories.at[slot[:, None], local >> 5].add(bit, mode="drop")
    sums = jnp.stack([left[slot, best, : 2 * k], right[slot, best, : 2 * k]], axis=1)
    splits = Splits(
        gain=(score - parent)[slot, best],
        feature=f,
        cut=local[slot, place],
        after=jnp.where((own_bins & beyond).any(axis=1), after, layout.n_values[f]),
        missing_left=side,
        categories=categories,
        sums=sums.reshape(width, 2, 2, k),
    )
    return Splits(*(jnp.where(found, part.T, jnp.zeros_like(part.T)).T for part in splits))


def _is_highest(score: Float[Array, "w cuts"], run: Int[Array, " cuts"], n_runs: int) -> Array:
    score = lax.optimization_barrier(score)  # computed twice, it might round two ways
    highest = jnp.full((len(score), n_runs), -jnp.inf, score.dtype).at[:, run].max(score)
    return score == highest[:, run]


def _pair(lanes: Float[Array, "... lanes"], k: int) -> tuple[Array, Array]:
    return lanes[..., :k], lanes[..., k : 2 * k]


def _order_categories(
    bins: Bins,
    cells: Float[Array, "w bins lanes"],
    total: Float[Array, "w lanes"],
    usable: Bool[Array, "w bins"],
    params: SplitParams,
) -> tuple[Bool[Array, "w bins"], Int[Array, "w bins"]]:
    """Drop the rare categories. Sort the rest by the output that they explain best."""
    feature, k = owners(bins.layout.start, bins.n_bins), len(params.l2)
    categorical, (g, h) = bins.layout.categorical[feature], _pair(cells, k)
    usable &= ~categorical | (ratio(h, params.mean_hessian).mean(-1) >= gain.RARE_CATEGORY)
    effect, explained = gain.category_effect(g, h, *_pair(total[:, None], k), params.mean_hessian)
    chosen = _best_output(bins, feature, explained * usable[..., None])
    key = jnp.take_along_axis(effect, chosen[:, feature, None], axis=-1)[..., 0]
    key = jnp.where(categorical, jnp.where(usable, key, jnp.inf), 0)
    return usable, jnp.lexsort((key, jnp.broadcast_to(feature, key.shape)))


def _best_output(
    bins: Bins, feature: Int[Array, " bins"], explained: Float[Array, "w bins k"]
) -> Int[Array, "w features"]:
    """Summed in integers. A GPU adds floats in any order, and shards must break a tie alike."""
    peak = jnp.zeros((len(explained), bins.n_features), explained.dtype)
    peak = peak.at[:, feature].max(explained.max(axis=-1))
    share = ratio(explained, peak[:, feature, None]) * (2**30 // bins.widest)
    return sum_by_feature(bins, share.astype(jnp.int32)).argmax(-1)
