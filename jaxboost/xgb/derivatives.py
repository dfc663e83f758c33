"""Objectives that XGBoost defines by a gradient and a Hessian, which no function has both of."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxboost.losses import Loss
from jaxboost.losses.numerics import log_running_sum
from jaxboost.metrics import runs
from jaxboost.metrics.ranking import discount, gain

Column = Float[Array, " n"]
Scalar = Float[Array, ""]


def parabola(step: Array, y: Any, grad: Array, hess: Array) -> Scalar:
    """The loss that has these derivatives where `step` is zero."""
    return jnp.sum(step * (grad + hess * step / 2))


def risk_sets(score: Column, y: Column) -> tuple[Array, Column]:
    """The rows from the latest time back, and the log of the total risk at each one's time."""
    order = jnp.argsort(-jnp.abs(y))
    tie_start = runs.starts(jnp.abs(y)[order])
    first = jnp.arange(len(y)) == 0
    return order, log_running_sum(score[order], first)[runs.last(tie_start)]


def _cox(pred: Column, y: Column, weight: Column) -> Scalar:
    """A negative time is censored. Weights scale a row's derivatives, and not its risk."""
    score = lax.stop_gradient(pred)
    # Reversed twice, so that time ascends and tied rows stay in the order of the input.
    order, log_risk = risk_sets(score[::-1], y[::-1])
    order, log_risk = (len(y) - 1 - order)[::-1], log_risk[::-1]
    event, first = y[order] > 0, jnp.arange(len(y)) == 0

    def share(power: int) -> Column:
        events_so_far = log_running_sum(jnp.where(event, -power * log_risk, -1e30), first)
        return jnp.zeros_like(score).at[order].set(jnp.exp(power * score[order] + events_so_far))

    grad, hess = share(1) - (y > 0), share(1) - share(2)
    return parabola(pred - score, y, weight * grad, weight * hess)


cox = Loss(_cox, link=jnp.exp, scope="all")


def lambdamart(
    ndcg: bool, top: int, exp_gain: bool, by_total: bool, by_gap: bool, check: Any
) -> Loss:
    """Pairs each of a group's `top` rows with all below it, weighted by changes in NDCG or not."""

    def fn(pred: Column, y: Column, mask: Bool[Array, " n"], weight: Column) -> Scalar:
        n, k = len(pred), min(len(pred), top)
        order = jnp.argsort(jnp.where(mask, -lax.stop_gradient(pred), jnp.inf))
        score, y, mask, place = lax.stop_gradient(pred)[order], y[order], mask[order], jnp.arange(n)
        sign, gap = jnp.sign(y[:k, None] - y), score[:k, None] - score
        size = jnp.abs(sign) * ((place[:k, None] < place) & mask)
        if ndcg:
            gains = jnp.where(mask, gain(y, y.max()) if exp_gain else y, 0)
            worth = discount(place, n).astype(score.dtype)
            ideal = jnp.sum(lax.top_k(gains, k)[0] * worth[:k])
            swap = jnp.abs(gains[:k, None] - gains) * (worth[:k, None] - worth)
            size *= swap / jnp.where(ideal > 0, ideal, 1)
        if by_gap:
            size /= jnp.where(jnp.all(gap[0] == 0, where=mask), 1, jnp.abs(gap) + 0.01)
        wrong = jax.nn.sigmoid(-sign * gap)
        pull, bend = size * wrong, 2 * size * wrong * (1 - wrong)
        grad = (sign * pull).sum(axis=0).at[:k].add(-(sign * pull).sum(axis=1))
        hess = bend.sum(axis=0).at[:k].add(bend.sum(axis=1))
        total = 2 * pull.sum() + 1e-30
        scale = weight[0] * (jnp.log1p(total) / (total * jnp.log(2)) if by_total else 1)
        return parabola(pred[order] - score, y, scale * grad, scale * hess)

    return Loss(fn, scope="group", check=check)
