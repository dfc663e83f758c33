"""The formulas that judge a split. They take JAX arrays, and scalars inside Numba."""

import math
from typing import Any

from jaxboost.runtime.arrays import clip, ratio, select, shared

# A gain below this share of the parent's score cannot be told from rounding.
ROUNDING = 1e-6
# A level with less than this many average rows' curvature goes where missing values go.
RARE_LEVEL = 5.0
# Levels are ordered as if each had this many more rows at the node's mean.
LEVEL_PRIOR = 20.0
JITTER_SIZE = 1024


@shared
def leaf_value(g: Any, h: Any, l1: Any, l2: Any, low: Any, high: Any) -> Any:
    """The step within bounds that minimises the penalised quadratic model of the loss."""
    return clip(ratio(clip(g, -l1, l1) - g, h + l2), low, high)


@shared
def leaf_score(g: Any, h: Any, l1: Any, l2: Any, low: Any, high: Any) -> Any:
    """Twice the fall in that model: G²/(H+λ) where nothing else binds."""
    value = leaf_value(g, h, l1, l2, low, high)
    return -(2 * (g * value + l1 * abs(value)) + (h + l2) * value * value)


@shared
def free_score(g: Any, h: Any, l2: Any) -> Any:
    """What `leaf_score` comes to with no L1 penalty and no bounds, in a third of the time."""
    return ratio(g * g, h + l2)


@shared
def split_score(left: Any, right: Any, terms: Any, direction: Any) -> Any:
    """Both children's scores for one output, or -inf if they run against a monotone direction.

    `left` and `right` are pairs (g, h), and `terms` is (l1, l2, low, high).
    """
    rise = leaf_value(*right, *terms) - leaf_value(*left, *terms)
    score = leaf_score(*left, *terms) + leaf_score(*right, *terms)
    return select(rise * direction < 0, -math.inf, score)


@shared
def jitter_place(node: Any, feature: Any, cut: Any) -> Any:
    return (node * 421 + feature * 277 + cut) & (JITTER_SIZE - 1)


@shared
def level_effect(g: Any, h: Any, node_g: Any, node_h: Any, average: Any) -> tuple[Any, Any]:
    """A level's shrunk gradient about its node's mean, which orders it, and what that explains."""
    excess = g - h * ratio(node_g, node_h)
    effect = ratio(excess, h + LEVEL_PRIOR * average)
    return effect, effect * excess
