"""Metrics of how well the predictions order a whole set."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Shaped

from jaxboost.kernels.cpu.radix import ordered_pairs
from jaxboost.kernels.sorting import FEW_ROWS, argsort
from jaxboost.metrics import runs

Rows = Float[Array, "n *k"]
Column = Float[Array, " n"]
Scalar = Float[Array, ""]


def _running_total(weight: Column) -> Float[Array, " n+1"]:
    return jnp.pad(jnp.cumsum(weight), (1, 0))


def _midpoint(total: Float[Array, " n+1"], tie_start: Bool[Array, " n"]) -> Column:
    """The weight before each row, with half of the weight that ties with it."""
    return (total[runs.first(tie_start)] + total[runs.last(tie_start) + 1]) / 2


def _ratio(part: Scalar, whole: Scalar, default: float) -> Scalar:
    return jnp.where(whole > 0, part / jnp.where(whole > 0, whole, 1), default)


def _over_classes(
    binary: Callable[[Column, Column, Column], tuple[Scalar, Scalar]],
    prediction: Rows,
    y: Rows,
    weight: Column,
    default: float,
) -> Scalar:
    """The mean of a binary ratio over the classes or label columns for which it is defined."""
    if prediction.ndim == 2 and y.ndim == 1:
        k = prediction.shape[1]
        y = y[:, None] if k == 1 else y[:, None] == jnp.arange(k)
    if prediction.shape != y.shape:
        raise ValueError(
            f"auc and aucpr need a score for each label, but a row has scores of shape "
            f"{prediction.shape[1:]} and labels of shape {y.shape[1:]}."
        )
    scores, labels = (a.reshape(len(weight), -1).T for a in (prediction, y.astype(weight.dtype)))
    share = weight / jnp.sum(weight)
    if len(scores) == 1:  # a batch of one would copy its rows for each kernel
        part, whole = binary(scores[0], labels[0], share)
    else:
        part, whole = jax.vmap(binary, (0, 0, None))(scores, labels, share)
    mean = _ratio(jnp.sum(_ratio(part, whole, 0)), jnp.sum(whole > 0), default)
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
    beaten = _midpoint(_running_total(negative[order]), runs.starts(score[order]))
    return jnp.sum(positive[order] * beaten)


@jax.custom_jvp
def _pairs(order: Array, score: Column, positive: Column, negative: Column) -> Scalar:
    if len(order) < FEW_ROWS:
        return _portable_pairs(order, score, positive, negative)
    return lax.platform_dependent(
        order, score, positive, negative, cpu=ordered_pairs, default=_portable_pairs
    )


@_pairs.defjvp
def _pairs_jvp(primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    return _pairs(*primals), jax.jvp(_portable_pairs, primals, tangents)[1]


def auc(prediction: Rows, y: Rows, weight: Column) -> Scalar:
    """The chance that a positive outscores a negative, with a tie as half."""

    def binary(score: Column, y: Column, weight: Column) -> tuple[Scalar, Scalar]:
        positive, negative = weight * y, weight * (1 - y)
        pairs = _pairs(argsort(score), score.astype(weight.dtype), positive, negative)
        return pairs, jnp.sum(positive) * jnp.sum(negative)

    return _over_classes(binary, prediction, y, weight, default=0.5)


def aucpr(prediction: Rows, y: Rows, weight: Column) -> Scalar:
    """Average precision: the area under the precision-recall curve, with no interpolation."""

    def binary(score: Column, y: Column, weight: Column) -> tuple[Scalar, Scalar]:
        order = argsort(-score)
        positive, end = (weight * y)[order], runs.last(runs.starts(score[order]))
        precision = _ratio(jnp.cumsum(positive), jnp.cumsum(weight[order]), 0)[end]
        return jnp.sum(positive * precision), jnp.sum(positive)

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
    time_rank = jnp.cumsum(runs.starts(y[by_time, 0], censored[by_time])) - 1
    time_rank = jnp.zeros_like(time_rank).at[by_time].set(time_rank)
    by_risk = argsort(prediction) if strata is None else argsort(strata, prediction)
    stratum = jnp.zeros(n, int) if strata is None else strata
    weight = weight / jnp.sum(weight)

    # A radix sort by time, from the top bit down, meets each pair once: at the first bit where
    # their ranks differ. It is stable, so rows that agree above that bit stay in order of risk.
    def count_pairs(order: Array, bit: Array) -> tuple[Array, Array]:
        rank, w = time_rank[order], weight[order]
        later = (rank >> bit) % 2 == 1
        block = runs.starts(rank >> (bit + 1), stratum[order])
        total = _running_total(jnp.where(later, w, 0))
        before = total[runs.first(block)]
        beaten = _midpoint(total, block | runs.starts(prediction[order])) - before
        met = total[runs.last(block) + 1] - before
        event = jnp.where(later | censored[order], 0, w)
        moved = jnp.cumsum(later)
        place = jnp.where(later, n - moved[-1] + moved - 1, jnp.arange(n) - moved)
        return order.at[place].set(order), jnp.sum(event * jnp.stack([beaten, met]), axis=1)

    _, pairs = lax.scan(count_pairs, by_risk, jnp.arange(n.bit_length()), reverse=True)
    concordant, comparable = pairs.sum(axis=0)
    return _ratio(concordant, comparable, 0.5)
