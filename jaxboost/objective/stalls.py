"""Saying why, when a fit has not lowered its loss although a tree might have."""

import warnings

import numpy as np
from jaxtyping import Array, Float

from jaxboost.data.dataset import Data
from jaxboost.objective.checks import evaluate_rows, total_loss
from jaxboost.objective.objective import Objective, perturb

_PROBE = 0.01  # in reaches


def explain_stall(
    objective: Objective, scores: Float[Array, "k n"], reach: Float[np.ndarray, " k"], data: Data
) -> None:
    """Warn, unless these scores may simply be the best that the features allow."""
    terms, g = evaluate_rows(objective, scores)
    if not g.any():
        varies = data.y is None or (data.y != data.y[0]).any()
        if varies and terms.any():
            _warn(
                "its gradient is zero in every row, as when a sigmoid has saturated. Give a "
                "base_score at which it has a slope, or rescale y."
            )
        return
    # Off the scores themselves, where many rows may sit on a kink.
    scores = perturb(scores, reach[:, None], None, 0)
    g = evaluate_rows(objective, scores)[1]
    move = _PROBE * reach[:, None] * np.sign(g)
    rise = total_loss(objective, scores + move) - total_loss(objective, scores - move)
    if rise < -(g * move).sum():
        _warn(
            "its values rise where its gradient says that they fall. Check the sign of its custom "
            "derivative rule. step='newton' follows the derivatives whatever the values do."
        )


def _warn(reason: str) -> None:
    warnings.warn(f"Training did not lower the loss: {reason}", RuntimeWarning, stacklevel=5)
