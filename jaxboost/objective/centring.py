"""Targets far from zero, such as timestamps, whose variation float32 cannot hold."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxboost.data.dataset import Data
from jaxboost.runtime.arrays import is_traced, real_dtype

# In float32 steps per typical deviation of y: centre if there are fewer, and refuse if it cannot.
COARSE, _UNUSABLE = 10_000, 100
_SAMPLE_ROWS = 4096

ValuesAt = Callable[[Data, Float[np.ndarray, "n k"]], Float[Array, " values"]]


class Shift(NamedTuple):
    """What is taken from the targets and from the raw scores in training, in float64.

    That is a constant or, `by_row`, each row's own margin.
    """

    y: Float[np.ndarray, "..."]
    scores: Float[np.ndarray, " k"]
    margin: Float[np.ndarray, " k"]
    by_row: bool = False  # then the three are 1 where the margin is taken off, and 0 elsewhere

    def apply(self, data: Data) -> Data:
        if not self.y.any():
            return data
        y, margin = data.y - self.taken(self.y, data), data.base_margin
        if margin is not None:
            margin = margin - self.taken(self.margin.squeeze(), data)
        return data.replace(y=y, base_margin=margin)

    def taken(self, part: Float[np.ndarray, "..."], data: Data) -> Float[np.ndarray, "..."]:
        """How much one of the three fields takes from these rows."""
        if not self.by_row:
            return part
        # With one target for each output, each has its own margin. Otherwise all have the first.
        margin = np.asarray(data.base_margin).reshape(len(data), -1)
        if self.y.shape == margin.shape[1:]:
            return margin * part
        return np.multiply.outer(margin[:, 0], part)

    @property
    def offset(self) -> Float[np.ndarray, " k"]:
        """What prediction adds back."""
        return self.scores - self.margin


def choose_shift(
    data: Data, k: int, coupled: bool, values_at: ValuesAt, needed: Bool[np.ndarray, " values"]
) -> tuple[Shift, Bool[np.ndarray, " values"]]:
    """Centre the targets if they need it, and say which values that leaves unchanged.

    `values_at(data, scores)` evaluates the loss and the metrics. Centring must not change those
    that are `needed`.
    """
    none = Shift(np.zeros(()), np.zeros(k), np.zeros(k)), np.ones_like(needed)
    if data.y is None or is_traced(data.y) or real_dtype() == np.float64:
        return none
    margin = None if is_traced(data.base_margin) else data.base_margin
    data = data.replace(weight=data.known_weight, base_margin=margin)
    rows = _sample(data)
    if not len(rows):
        return none
    y = np.asarray(data.y)[rows].astype(np.float64)
    median, spread = _middle(y)
    # What the trees have to fit is y's variation or, if that is less, its distance from the margin.
    detail = spread
    if margin is not None:
        whole = Shift(np.ones(median.shape), np.ones(k), np.ones(k), by_row=True)
        gap, gap_spread = _middle(y - whole.taken(whole.y, data)[rows])
        gap_spread = np.maximum(gap_spread, np.abs(gap) / 100)
        detail = np.where(gap_spread > 0, np.minimum(spread, gap_spread), spread)
    size = np.maximum(np.abs(median), spread)
    steps = float32_steps(detail, size)
    coarse = steps <= COARSE
    if not coarse.any():
        return none

    # Targets that come in float32 lose no digit if they have to stay beside their margin.
    least = spread if np.can_cast(np.asarray(data.y).dtype, np.float32) else detail

    def candidates() -> Iterator[Shift]:
        # The score follows y in all outputs (quantiles, several targets) or in the first (a
        # location). A loss that compares rows, such as Cox's, may need it in none.
        followers = [np.zeros(k)] * coupled + [np.ones(k)] + [np.eye(1, k)[0]] * (k > 1)
        if (detail < spread)[coarse].any():
            for outputs in followers[coupled:]:
                moved = outputs * _per_output(coarse * 1.0, k)
                yield Shift(np.asarray(coarse * 1.0), moved, moved, by_row=True)
        if float32_steps(least, spread).min() < _UNUSABLE:
            return
        # Columns move apart (several targets) or together (the ends of an interval).
        centres = [median * coarse] + [median[coarse].mean() * coarse] * int(coarse.sum() > 1)
        middle = np.zeros(k) + (0 if margin is None else np.median(margin[rows], axis=0))
        for centre, outputs in product(centres, followers):
            yield Shift(np.asarray(centre), outputs * _per_output(centre, k), middle)

    for shift in candidates():
        unchanged = _unchanged(shift, data, detail, 50 * steps.min() / 2**23, values_at)
        if unchanged[needed].all():
            return shift, unchanged
    if float32_steps(least, size).min() < _UNUSABLE:
        around = "its base_margin, at a size of " * bool((least < spread).any())
        raise ValueError(
            f"y varies by about {least} around {around}{median}, which float32 cannot hold, and "
            "centring it would change this loss or metric. Enable x64 with "
            "jax.config.update('jax_enable_x64', True)."
        )
    return none


def float32_steps(spread: Any, size: Any) -> np.ndarray:
    """About how many float32 numbers of that size a distance spans; infinite if it is zero."""
    return np.where(spread > 0, spread / np.maximum(size, 1e-200) * 2**23, np.inf)


def _sample(data: Data) -> np.ndarray:
    """Evenly spaced rows that count and have finite targets."""
    rows = range(len(data)) if (counted := data.counted) is None else np.flatnonzero(counted)
    rows = np.asarray(rows[:: max(1, len(rows) // _SAMPLE_ROWS)])
    return rows[np.isfinite(np.asarray(data.y)[rows]).reshape(len(rows), -1).all(axis=1)]


def _middle(values: Float[np.ndarray, "n ..."]) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median, and its mean distance from that."""
    median = np.median(values, axis=0)
    return median, np.abs(values - median).mean(axis=0)


def _unchanged(
    shift: Shift, data: Data, spread: np.ndarray, safe_share: float, values_at: ValuesAt
) -> Bool[np.ndarray, " values"]:
    """Compare the values with and without the shift, at scores that are scattered as y is."""
    k = len(shift.scores)
    scale = np.where(shift.scores != 0, _per_output(spread, k), 0.1)
    scatter = scale * np.random.default_rng(0).normal(size=(len(data), k))

    def values(share_left: float) -> np.ndarray:
        y = data.y - (1 - share_left) * shift.taken(shift.y, data)
        scores = scatter + share_left * shift.taken(shift.scores, data)
        return np.asarray(values_at(data.replace(y=y, base_margin=None), scores))

    try:
        with jax.enable_x64(True):
            centred, original = values(0), values(1)
    except TypeError:  # the loss is tied to float32, so undo only as much as that can hold
        centred, original = values(0), values(safe_share)
    return np.isfinite(centred) & np.isclose(centred, original, rtol=1e-3, atol=0)


def _per_output(values: np.ndarray, k: int) -> Float[np.ndarray, " k"]:
    if values.ndim != 1:
        return np.full(k, values.mean())
    return np.pad(values, (0, max(0, k - values.size)))[:k]
