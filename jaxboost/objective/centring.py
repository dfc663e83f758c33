"""Targets far from zero, such as timestamps, whose variation float32 cannot hold."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxboost.data.dataset import Data
from jaxboost.runtime.arrays import is_traced, real_dtype

# In float32 steps per typical deviation of y: centre if there are fewer, and refuse if it cannot.
_COARSE, _UNUSABLE = 10_000, 100


class Shift(NamedTuple):
    """What is taken from the targets and from the raw scores in training, in float64."""

    y: Float[np.ndarray, "..."]
    scores: Float[np.ndarray, " k"]
    margin: Float[np.ndarray, " k"]

    def apply(self, data: Data) -> Data:
        if not self.y.any():
            return data
        margin = None if data.base_margin is None else data.base_margin - self.margin.squeeze()
        return data.replace(y=data.y - self.y, base_margin=margin)

    @property
    def offset(self) -> Float[np.ndarray, " k"]:
        """What prediction adds back."""
        return self.scores - self.margin


def choose_shift(
    data: Data,
    k: int,
    values_at: Callable[[Data, np.ndarray], Float[Array, " values"]],
    needed: Bool[np.ndarray, " values"],
) -> tuple[Shift, Bool[np.ndarray, " values"]]:
    """Centre the targets if they need it, and say which values that leaves unchanged.

    `values_at(data, scores)` evaluates the loss and the metrics at a constant raw score. Centring
    must not change those that are `needed`.
    """
    none = Shift(np.zeros(()), np.zeros(k), np.zeros(k)), np.ones_like(needed)
    if data.y is None or is_traced((data.y, data.base_margin)) or real_dtype() == np.float64:
        return none
    weight = None if is_traced(data.weight) else data.weight
    y = data.y if weight is None else data.y[weight > 0]
    y = np.asarray(y[:: max(1, len(y) // 4096)], np.float64)
    y = y[np.isfinite(y).reshape(len(y), -1).all(axis=1)]
    if not len(y):
        return none
    median = np.median(y, axis=0)
    spread = np.abs(y - median).mean(axis=0)
    steps = np.where(spread > 0, spread / np.maximum(np.abs(median), 1e-200) * 2**23, np.inf)
    coarse = steps <= _COARSE
    if not coarse.any():
        return none

    def values(centre: np.ndarray, move: np.ndarray, outputs: np.ndarray) -> Array:
        moved = data.replace(y=data.y - centre + move, weight=weight, base_margin=None)
        return values_at(moved, outputs * _per_output(move + 0.3 * spread, k))

    # Columns move apart (several targets) or together (the ends of an interval).
    uneven = 1 + np.arange(spread.size).reshape(spread.shape) / spread.size
    ways = [(median * coarse, spread * uneven * coarse)]
    if coarse.sum() > 1:
        ways.append((median[coarse].mean() * coarse, spread[coarse].mean() * coarse))
    # The score follows y in all outputs (quantiles, several targets) or in the first (a location).
    followers = np.unique([np.ones(k), np.eye(1, k)[0]], axis=0)[::-1]
    for (centre, unit), outputs in product(ways, followers):
        near, far = values(centre, 3 * unit, outputs), values(centre, 50 * unit, outputs)
        if is_traced(near):  # through an extra, or a value that the loss closes over
            return none
        unchanged = np.isfinite(near) & np.isclose(near, far, rtol=1e-3, atol=0)
        if unchanged[needed].all():
            margin = 0 if data.base_margin is None else np.median(data.base_margin, axis=0)
            return Shift(centre, outputs * _per_output(centre, k), margin + np.zeros(k)), unchanged
    if steps.min() < _UNUSABLE:
        raise ValueError(
            f"y varies by about {spread} around {median}, which float32 cannot hold, and centring "
            "it would change this loss or metric. Enable x64 with "
            "jax.config.update('jax_enable_x64', True)."
        )
    return none


def _per_output(values: np.ndarray, k: int) -> Float[np.ndarray, " k"]:
    if values.ndim != 1:
        return np.full(k, values.mean())
    return np.pad(values, (0, max(0, k - values.size)))[:k]
