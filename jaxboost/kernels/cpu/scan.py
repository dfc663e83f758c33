"""The best split of one feature in one node."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Float64, Int, Int32, Int64, UInt32

from jaxboost.runtime.arrays import AnyArray, ratio
from jaxboost.runtime.intrinsics import clear, opaque
from jaxboost.runtime.numba_jit import U, inline, kernel
from jaxboost.runtime.sorting import sort_by
from jaxboost.runtime.wide import sortable
from jaxboost.tree.gain import RARE_CATEGORY, category_effect, criterion, jitter_place, split_score
from jaxboost.tree.protocol import SplitParams

# Places in `BestSplit.split`.
FEATURE, CUT, AFTER, MISSING_LEFT = range(4)

_QUICK_TRIES, _LARGEST = 2, 2**63 - 1


class Scratch(NamedTuple):
    """One thread's memory for one feature."""

    cells: Int64[np.ndarray, " bins*lanes"]  # for listed nodes
    occupied: Int64[np.ndarray, " words"]  # a bit for each of those bins
    bins: Int32[np.ndarray, "3 widest"]  # every bin, the listed bins, and the categories in order
    prefix: Int64[np.ndarray, "lanes widest"]  # running sums
    scores: Float64[np.ndarray, " widest"]
    jittered: Float64[np.ndarray, " widest"]  # with the jitter, and -inf for cuts that are out
    missing: Int64[np.ndarray, " lanes"]  # sums of the rows that go where missing values go


class Node(NamedTuple):
    number: Int[AnyArray, ""]
    total: Int64[np.ndarray, " lanes"]  # in steps of `unit`
    unit: Float64[np.ndarray, " lanes"]
    bounds: Float[AnyArray, "2 k"]


class BestSplit(NamedTuple):
    """The best split so far."""

    score: Float64[np.ndarray, " 1"]  # to beat
    split: Int32[np.ndarray, " 4"]
    left: Int64[np.ndarray, " lanes"]  # the left child's sums
    categories: UInt32[np.ndarray, " words"]


@inline
def terms(params: SplitParams, node: Node, k: int) -> tuple[float, float, float, float]:
    low, high = np.float64(node.bounds[0, k]), np.float64(node.bounds[1, k])
    return np.float64(params.l1), np.float64(params.l2[k]), low, high


@inline
def _is_empty(cells: Any, b: int, n_lanes: int) -> bool:
    found = 0
    for lane in range(n_lanes):
        found |= cells[U(b * n_lanes + lane)]
    return found == 0


@inline
def scan_feature(
    cells: Any,
    bins: Any,
    feature: int,
    n_values: int,
    categorical: bool,
    node: Node,
    params: SplitParams,
    scratch: Scratch,
    best: BestSplit,
) -> None:
    """Try every cut of `bins`, which ascend and index `cells`, and keep any that beats `best`."""
    n_lanes, missing, handicap = len(node.total), scratch.missing, 0.0
    has_missing_bin = len(bins) > 0 and bins[-1] == n_values
    for lane in range(n_lanes):
        missing[lane] = cells[U(n_values * n_lanes + lane)] if has_missing_bin else 0
    bins = bins[: len(bins) - has_missing_bin]
    if categorical:
        bins = scratch.bins[2, : _order_categories(cells, bins, node, params, scratch)]
        handicap = params.category_cost * max(0, len(bins) - 2)
    for lane in range(0, n_lanes, 2):
        even, odd = scratch.prefix[lane], scratch.prefix[lane + 1]
        if n_lanes == 2 and not categorical and len(bins) == n_values:  # as constants, for speed
            _running_sums(cells, bins, True, 2, even, odd)
        else:
            _running_sums(cells[lane:], bins, False, n_lanes, even, odd)

    any_missing = not _is_empty(missing, 0, n_lanes)
    for missing_left in range(1 + any_missing):
        scores = scratch.scores[: len(bins)]
        _score_cuts(feature, missing_left, node, params, scratch, scores)
        to_beat, contenders = best.score[0] + handicap, 0
        for j in range(len(scores)):  # this vectorises, and most features stop at it
            contenders += scores[U(j)] > to_beat
        if not contenders:
            continue
        jitter = params.jitter[: 0 if categorical else len(params.jitter)]
        winner = _choose_cut(bins, feature, missing_left, jitter, node, params, scratch)
        if winner < 0 or scores[winner] <= to_beat:
            continue
        best.score[0] = scores[winner] - handicap
        for lane in range(n_lanes):
            best.left[lane] = scratch.prefix[lane, winner] + missing_left * missing[lane]
        after = winner + 1
        while after < len(bins) and _is_empty(cells, bins[after], n_lanes):
            after += 1
        left_cover, right_cover = _covers(winner, missing_left, node, params, scratch)
        side = missing_left if any_missing else left_cover > right_cover
        best.split[FEATURE], best.split[CUT], best.split[MISSING_LEFT] = feature, bins[winner], side
        best.split[AFTER] = bins[after] if after < len(bins) else n_values
        clear(best.categories)
        if categorical:
            for category in bins[winner + 1 :] if side else bins[: winner + 1]:
                best.categories[category >> 5] |= 1 << (category & 31)


@inline
def _running_sums(
    cells: Any, bins: Any, every_bin: bool, n_lanes: int, even: Any, odd: Any
) -> None:
    even_sum = odd_sum = 0
    for j in range(len(bins)):
        cell = (j if every_bin else bins[U(j)]) * n_lanes
        even_sum, odd_sum = even_sum + cells[U(cell)], odd_sum + cells[U(cell + 1)]
        even[U(j)], odd[U(j)] = even_sum, odd_sum


@inline
def _choose_cut(
    bins: Any,
    feature: int,
    missing_left: int,
    jitter: Any,
    node: Node,
    params: SplitParams,
    scratch: Scratch,
) -> int:
    """The first allowed cut with the highest jittered score, or -1. Most of it vectorises."""
    scores, jittered = scratch.scores, scratch.jittered[: len(bins)]
    for j in range(len(bins)):
        jittered[U(j)] = -np.inf
    for lane in range(len(node.total)):  # a cut after an empty bin is no new cut
        prefix = scratch.prefix[lane]
        jittered[0] = scores[0] if prefix[0] else jittered[0]
        for j in range(1, len(bins)):
            fresh, old = scores[U(j)], jittered[U(j)]
            jittered[U(j)] = fresh if prefix[U(j)] != prefix[U(j - 1)] else old
    for j in range(len(bins) if len(jitter) else 0):
        jittered[U(j)] += jitter[U(jitter_place(node.number, feature, bins[U(j)]))]
    winner = _first_highest(jittered)
    for _ in range(_QUICK_TRIES):  # the highest is nearly always allowed
        if winner < 0 or _is_allowed(winner, missing_left, node, params, scratch):
            return winner
        jittered[winner] = -np.inf
        winner = _first_highest(jittered)
    winner, highest = -1, -np.inf
    for j in range(len(bins)):
        if jittered[U(j)] > highest and _is_allowed(j, missing_left, node, params, scratch):
            winner, highest = j, jittered[U(j)]
    return winner


@kernel
def _first_highest(values: Any) -> int:
    """Or -1 if all are -inf. Floats sort as these integers do, and integer maxima vectorise."""
    words, top, place = values.view(np.int64), -(2**63), len(values)
    for j in range(len(words)):
        top = max(top, sortable(words[U(j)], _LARGEST))
    top = sortable(top, _LARGEST)
    for j in range(len(words)):
        place = min(place, j if words[U(j)] == top else len(words))
    return place if values[place] > -np.inf else -1


@inline
def _score_cuts(
    feature: int, missing_left: int, node: Node, params: SplitParams, scratch: Scratch, scores: Any
) -> None:
    n_outputs, last = len(params.l2), len(scores) - 1
    scores = scratch.scores[: (len(scores) + 7) & -8]  # whole vectors leave no slow remainder
    clear(scores)
    for k in range(n_outputs):
        c = n_outputs + k
        direction = np.float64(params.monotone[feature, k]) if len(params.monotone) else 0.0
        g, g_total, g_unit = scratch.prefix[k], node.total[k], node.unit[k]
        h, h_total, h_unit = scratch.prefix[c], node.total[c], node.unit[c]
        g_extra, h_extra = missing_left * scratch.missing[k], missing_left * scratch.missing[c]
        l1, l2, low, high = limits = terms(params, node, k)
        if l1 == 0 and direction == 0 and low == -np.inf and high == np.inf:
            for j in range(len(scores)):
                g_left, h_left = g[U(j)] + g_extra, h[U(j)] + h_extra
                g_right, h_right = g_total - g_left, h_total - h_left
                score = criterion(g_left * g_unit, h_left * h_unit, l2)
                scores[U(j)] += score + criterion(g_right * g_unit, h_right * h_unit, l2)
            continue
        for j in range(len(scores)):
            g_left, h_left = g[U(j)] + g_extra, h[U(j)] + h_extra
            left = g_left * g_unit, h_left * h_unit
            right = (g_total - g_left) * g_unit, (h_total - h_left) * h_unit
            # From the node's last occupied bin on, a cut parts only the missing values.
            ordered = (g[U(j)] != g[last]) | (h[U(j)] != h[last])
            scores[U(j)] += split_score(left, right, limits, direction if ordered else 0.0)


@inline
def _covers(
    j: int, missing_left: int, node: Node, params: SplitParams, scratch: Scratch
) -> tuple[float, float]:
    left = right = 0.0
    for k in range(len(params.l2)):
        lane = len(params.l2) + k
        h = scratch.prefix[lane, j] + missing_left * scratch.missing[lane]
        left += h * node.unit[lane] * params.cover_weight[k]
        right += (node.total[lane] - h) * node.unit[lane] * params.cover_weight[k]
    return left, right


@inline
def _is_allowed(
    j: int, missing_left: int, node: Node, params: SplitParams, scratch: Scratch
) -> bool:
    lane = 2 * len(params.l2)
    if lane < len(node.total):
        n_left = scratch.prefix[lane, j] + missing_left * scratch.missing[lane]
        if min(n_left, node.total[lane] - n_left) < params.min_rows:
            return False
    least = min(_covers(j, missing_left, node, params, scratch))
    return least >= params.min_cover and least > 0


@inline
def _effect(
    cells: Any, category: int, k: int, node: Node, params: SplitParams
) -> tuple[float, float]:
    own, c, cell = U(k), U(len(params.l2) + k), U(category * len(node.total))
    g, h = cells[cell + own] * node.unit[own], cells[cell + c] * node.unit[c]
    node_g, node_h = node.total[own] * node.unit[own], node.total[c] * node.unit[c]
    return category_effect(g, h, node_g, node_h, np.float64(params.mean_hessian[own]))


@kernel
def _order_categories(
    cells: Any, bins: Any, node: Node, params: SplitParams, scratch: Scratch
) -> int:
    """Pool rare categories with missing values. List the rest, by the output they best explain."""
    n_lanes, n_outputs, m = len(node.total), len(params.l2), 0
    rows = scratch.scores[: len(bins)]
    clear(rows)
    for k in range(n_outputs):
        curvature, unit = cells[n_outputs + k :], node.unit[n_outputs + k]
        average = np.float64(params.mean_hessian[k])
        for j in range(len(bins)):
            rows[U(j)] += ratio(curvature[U(bins[U(j)] * n_lanes)] * unit, average)
    listed, least = scratch.bins[2], RARE_CATEGORY * n_outputs
    for j in range(len(bins)):
        listed[U(m)] = bins[U(j)]
        m += rows[U(j)] >= least
    for lane in range(n_lanes if m < len(bins) else 0):
        pooled = 0
        for j in range(len(bins)):
            pooled += cells[U(bins[U(j)] * n_lanes + lane)] & opaque((rows[U(j)] >= least) - 1)
        scratch.missing[lane] += pooled
    categories, chosen, most = listed[:m], 0, 0.0
    for k in range(n_outputs if n_outputs > 1 else 0):
        explained = 0.0
        for category in categories:
            explained += _effect(cells, category, k, node, params)[1]
        if explained > most:
            chosen, most = k, explained
    for j in range(m):
        scratch.scores[U(j)] = _effect(cells, categories[U(j)], chosen, node, params)[0]
    sort_by(categories, scratch.scores, scratch.prefix[0], scratch.prefix[1])
    return m
