"""Metrics of how well the predictions order a whole set."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Shaped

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
        y = y[:, None] == jnp.arange(prediction.shape[1])
    if prediction.shape != y.shape:
        raise ValueError(
            f"auc and aucpr need a score for each label, but a row has scores of shape "
            f"{prediction.shape[1:]} and labels of shape {y.shape[1:]}."
        )
    scores, labels = (a.reshape(len(weight), -1).T for a in (prediction, y.astype(weight.dtype)))
    part, whole = jax.vmap(binary, (0, 0, None))(scores, labels, weight / jnp.sum(weight))
    return _ratio(jnp.sum(_ratio(part, whole, 0)), jnp.sum(whole > 0), default)


def auc(prediction: Rows, y: Rows, weight: Column) -> Scalar:
    """The chance that a positive outscores a negative, with a tie as half."""

    def binary(score: Column, y: Column, weight: Column) -> tuple[Scalar, Scalar]:
        order = jnp.argsort(score, stable=False)
        positive, negative = (weight * y)[order], (weight * (1 - y))[order]
        beaten = _midpoint(_running_total(negative), runs.starts(score[order]))
        return jnp.sum(positive * beaten), jnp.sum(positive) * jnp.sum(negative)

    return _over_classes(binary, prediction, y, weight, default=0.5)


def aucpr(prediction: Rows, y: Rows, weight: Column) -> Scalar:
    """Average precision: the area under the precision-recall curve, with no interpolation."""

    def binary(score: Column, y: Column, weight: Column) -> tuple[Scalar, Scalar]:
        order = jnp.argsort(-score, stable=False)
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
    by_time = jnp.lexsort((censored, y[:, 0]))
    time_rank = jnp.cumsum(runs.starts(y[by_time, 0], censored[by_time])) - 1
    time_rank = jnp.zeros_like(time_rank).at[by_time].set(time_rank)
    by_risk = jnp.lexsort((prediction,) if strata is None else (prediction, strata))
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
