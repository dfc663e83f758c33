"""Targets far from zero, such as timestamps, whose variation float32 cannot hold."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxboost.data.dataset import Data
from jaxboost.pytrees import is_traced, real_dtype

# In float32 steps per typical deviation of y: centre if there are fewer, and refuse if it cannot.
_COARSE, _UNUSABLE = 10_000, 100


class Shift(NamedTuple):
    """What is taken from the targets and from the raw scores in training, in float64."""

    y: Float[np.ndarray, "..."]
    scores: Float[np.ndarray, " k"]
    margin: Float[np.ndarray, " k"]

    def apply(self, data: Data) -> Data:
        if not self.scores.any():
            return data
        shifted = copy.copy(data)
        shifted.y = data.y - self.y
        if data.base_margin is not None:
            shifted.base_margin = data.base_margin - self.margin.squeeze()
        return shifted

    @property
    def offset(self) -> Float[np.ndarray, " k"]:
        """What prediction adds back."""
        return self.scores - self.margin


def choose_shift(data: Data, k: int, values_at: Callable[[Data, np.ndarray], np.ndarray]) -> Shift:
    """Centre the targets if they need it and if that changes nothing.

    `values_at(data, scores)` evaluates the loss and the metrics at a constant raw score.
    """
    none = Shift(np.zeros(()), np.zeros(k), np.zeros(k))
    if data.y is None or is_traced((data.y, data.base_margin)) or real_dtype() == np.float64:
        return none
    y = np.asarray(data.y[:: max(1, len(data) // 4096)], np.float64)
    y = y[np.isfinite(y).reshape(len(y), -1).all(axis=1)]
    if not len(y):
        return none
    centre = np.median(y, axis=0)
    spread = np.abs(y - centre).mean(axis=0)
    steps = np.where(spread > 0, spread / np.maximum(np.abs(centre), 1e-300) * 2**23, np.inf).min()
    if steps > _COARSE:
        return none

    def values(move: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        moved = copy.copy(data)
        moved.y, moved.base_margin = data.y - centre + move, None
        return values_at(moved, outputs * _per_output(move + 0.3 * spread, k))

    # The score follows y in all outputs (quantiles, several targets) or in the first (a location).
    for outputs in np.unique([np.ones(k), np.eye(k)[0]], axis=0)[::-1]:
        near, far = values(3 * spread, outputs), values(50 * spread, outputs)
        if np.isfinite(near).all() and np.allclose(near, far, rtol=1e-3, atol=0):
            margin = (
                np.zeros(k)
                if data.base_margin is None
                else np.median(data.base_margin, axis=0) + np.zeros(k)
            )
            return Shift(centre, outputs * _per_output(centre, k), margin)
    if steps < _UNUSABLE:
        raise ValueError(
            f"y varies by about {spread} around {centre}, which float32 cannot hold, and centring it "
            "would change this loss or metric. Enable x64 with jax.config.update('jax_enable_x64', True)."
        )
    return none


def _per_output(values: np.ndarray, k: int) -> Float[np.ndarray, " k"]:
    return (
        np.pad(values, (0, max(0, k - values.size)))[:k]
        if values.ndim == 1
        else np.full(k, values.mean())
    )
