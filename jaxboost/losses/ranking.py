"""Losses that order the rows of each group by relevance. Rows of weight zero are left out."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.losses import checks
from jaxboost.losses.loss import Loss
from jaxboost.metrics.ordering import discount, gain
from jaxboost.runtime.arrays import Column, Scalar
from jaxboost.runtime.sorting import argsort

Mask = Bool[Array, " n"]

# These two keep the work linear in the size of a group.
_BLOCK = 512
_TOP = 32

_BAND = 32.0  # of scores; the square of its exp fits in float32


def _check_relevance(y: np.ndarray) -> None:
    checks.finite_column(y)
    checks.require(y, y >= 0, "Relevance must be 0 or more, with 0 for an irrelevant row.")


def _pairwise(pred: Column, y: Column, mask: Mask, weight: Column) -> Scalar:
    """RankNet: the mean logistic loss of the pairs whose labels differ."""
    # A large group is dealt at random into blocks, and only rows of one block are compared.
    n, size = len(pred), min(len(pred), _BLOCK)
    deal = np.random.default_rng(0).permutation(n) if n > size else slice(None)
    pred, y, weight = (
        jnp.pad(column[deal], (0, -n % size)).reshape(-1, size).T
        for column in (pred, y, jnp.where(mask, weight, 0))
    )

    @jax.checkpoint  # or the gradient would store every pair
    def against_block(row: tuple[Array, Array, Array]) -> tuple[Scalar, Array]:
        own_pred, own_y, own_weight = row
        beats = (own_y > y) & (own_weight > 0) & (weight > 0)
        loss = (own_weight + weight) / 2 * jax.nn.softplus(pred - own_pred)
        return jnp.sum(loss, where=beats), jnp.sum(beats)

    loss, pairs = lax.map(against_block, (pred, y, weight), batch_size=16)
    return jnp.sum(loss) / jnp.maximum(jnp.sum(pairs), 1)


def _odds_of_swapping(pred: Column, top: Int[Array, " k"]) -> Float[Array, "k n"]:
    """exp(pred − pred[top]) where that is at most 1, with no exponential for each pair."""
    band = jnp.round(lax.stop_gradient(pred) / _BAND)
    within, apart = pred - _BAND * band, band[top, None] - band
    between = jnp.where(apart == 0, 1, (apart == 1) * math.exp(-_BAND))
    return jnp.exp(-within[top, None]) * (jnp.exp(within) * between)


def _lambdarank(pred: Column, y: Column, mask: Mask, weight: Column) -> Scalar:
    """1 − NDCG in value, with the derivatives of a pairwise loss weighted by changes in NDCG."""
    mask, k = mask & (weight > 0), min(len(pred), _TOP)
    score = lax.stop_gradient(pred)
    top = argsort(jnp.where(mask, -score, jnp.inf))[:k]
    top_worth = discount(jnp.arange(k), k).astype(pred.dtype)
    worth = jnp.zeros_like(score).at[top].set(top_worth)
    gains = jnp.where(mask, gain(y, jnp.max(y, where=mask, initial=0)), 0)
    ideal = jnp.sum(gains[argsort(-gains)[:k]] * top_worth)
    gains = gains / jnp.where(ideal > 0, ideal, 1)

    # Each of the top k rows is paired with every row below it.
    gap, gain_gap = score[top, None] - score, gains[top, None] - gains
    swap = jnp.abs(gain_gap) * jnp.maximum(top_worth[:, None] - jnp.where(mask, worth, 1), 0)
    # As in LightGBM and XGBoost, close pairs count more and a group's total gradient is damped.
    differ = jnp.any(mask & (score != score[top[0]]))
    swap /= jnp.where(differ, 0.01, 1) + jnp.abs(gap)
    odds, in_order = _odds_of_swapping(pred, top), gain_gap > 0
    wrong = jnp.where(in_order, odds, 1) / (1 + odds)
    total = 2 * jnp.sum(lax.stop_gradient(swap * wrong)) + 1e-10
    logistic = jnp.log(1 + odds) + jnp.where(in_order, 0, pred[top, None] - pred)
    surrogate = jnp.sum(swap * (weight[top, None] / 2 + weight / 2) * logistic)
    surrogate *= jnp.log1p(total) / (total * jnp.log(2))

    # Tied rows share their gains, so the order of the input earns nothing.
    tied = (gap == 0) & mask
    shared = jnp.sum(tied * gains, axis=1) / jnp.maximum(jnp.sum(tied, axis=1), 1)
    ndcg = jnp.where(ideal > 0, jnp.sum(shared * top_worth, where=mask[top]), 1)
    group_weight = jnp.sum(weight, where=mask) / jnp.maximum(jnp.sum(mask), 1)
    return group_weight * (1 - ndcg) + (surrogate - lax.stop_gradient(surrogate))


def _listwise(pred: Column, y: Column, mask: Mask, weight: Column) -> Scalar:
    """The cross-entropy between the softmax of the scores and each row's share of the relevance."""
    mask = mask & (weight > 0)
    total = jnp.sum(y, where=mask)
    log_p = jax.nn.log_softmax(jnp.where(mask, pred, -1e30))
    return -jnp.sum(weight * y * log_p, where=mask) / jnp.where(total > 0, total, 1)


pairwise = Loss(_pairwise, scope="group", check=_check_relevance, metric="ndcg@10")
lambdarank = Loss(_lambdarank, scope="group", check=_check_relevance, metric="ndcg@10")
listwise = Loss(_listwise, scope="group", check=_check_relevance, metric="ndcg@10")
