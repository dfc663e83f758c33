"""The formulas of a split's gain and a leaf's value. They take JAX arrays, and scalars in Numba.

`g` and `h` are the sums of the gradient and the Hessian over a node's rows, for one output.
"""

import math
from typing import Any

from jaxboost.runtime.arrays import clip, ratio, select, shared

# A gain below this share of the parent's score cannot be told from rounding.
ROUNDING = 1e-6
# A category with less than this many average rows' curvature goes where missing values go.
RARE_CATEGORY = 1.5
# Categories are ordered as if each had this many more rows at the node's mean.
CATEGORY_PRIOR = 20.0
JITTER_SIZE = 1024


@shared
def criterion(g: Any, h: Any, l2: Any) -> Any:
    """A node's score, G²/(H+λ). A split's gain is its children's scores less its own.

    This is the only place where any back end judges a split.
    """
    return g * ratio(g, h + l2)  # g * g could overflow in float32


@shared
def leaf_value(g: Any, h: Any, l1: Any, l2: Any, low: Any, high: Any) -> Any:
    """The Newton step -G/(H+λ), with G soft-thresholded by `l1`, and clipped to the bounds."""
    return clip(ratio(clip(g, -l1, l1) - g, h + l2), low, high)


@shared
def leaf_score(g: Any, h: Any, l1: Any, l2: Any, low: Any, high: Any) -> Any:
    """Twice the fall in the objective at the leaf's value w: -(2Gw + (H+λ)w² + 2·l1·|w|).

    It is written through `criterion`, which it equals if there is no L1 penalty and no bound.
    """
    value = leaf_value(g, h, l1, l2, low, high)
    free_g = -value * (h + l2)
    return criterion(free_g, h, l2) - 2 * (value * (g - free_g) + l1 * abs(value))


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
def category_effect(g: Any, h: Any, node_g: Any, node_h: Any, average: Any) -> tuple[Any, Any]:
    """A category's shrunk gradient about its node's mean, which orders it, and what it explains."""
    excess = g - h * ratio(node_g, node_h)
    effect = ratio(excess, h + CATEGORY_PRIOR * average)
    return effect, effect * excess
