"""Refusing a model whose scores have run away, or have left the loss's domain."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxboost.data.dataset import Data
from jaxboost.steps.inspection import by_row, describe_row, inspect, total_loss
from jaxboost.steps.objective import Objective

_RUNAWAY = 100  # times the size of the loss at the start
_FAR = 1e6  # times the move that training has made
_FLAT = 1e-3  # times the slope at the start
_HALVINGS = 12


def check_progress(
    objective: Objective,
    scores: Float[Array, "k n"],
    start: Float[Array, "k n"],
    data: Data,
    n_rounds: int,
    in_order: Callable[..., Any],
) -> None:
    """`start` are the scores before the first round. See `Setup.in_order`."""
    total = float(total_loss(objective, scores))
    if np.isfinite(total):
        _refuse_runaway(objective, start, scores, total, n_rounds)
        return
    terms, g = by_row(objective, scores, data, in_order)
    raw, lost = np.asarray(in_order(scores))[:, : len(data)], np.isnan(terms)
    pulling = np.isfinite(g).all(axis=0) & (g != 0).any(axis=0)
    broken = (
        np.isinf(terms) | (lost & (pulling | objective.coupled)) | ~np.isfinite(raw).all(axis=0)
    )
    if lost.any() and not broken.any():
        broken = lost & ~np.asarray(in_order(_saturated(objective, start, scores)))[: len(data)]
    if broken.any():
        row = int(broken.argmax())
        where = f" in {describe_row(data, row)}, at score {raw[:, row]}" * (not objective.coupled)
        raise FloatingPointError(
            f"After {n_rounds} rounds the loss is {terms[row]}{where}: it overflowed or left its "
            "domain. Use a stable formula, map pred into the domain (as with jnp.exp), or lower "
            "learning_rate."
        )
    if total == -np.inf:  # only the sum has overflowed
        _refuse_runaway(objective, start, scores, total, n_rounds)


def _refuse_runaway(
    objective: Objective, start: Array, scores: Array, total: float, n_rounds: int
) -> None:
    """The loss has fallen far below zero, and goes on falling in a straight line."""
    if total >= 0 or total >= -_RUNAWAY * float(objective.weight.sum()):
        return
    first = float(total_loss(objective, start))
    if not total < -_RUNAWAY * abs(first):
        return
    far = start + _FAR * (scores - start)
    if not jnp.isfinite(far).all() or float(total_loss(objective, far)) <= _FAR / 2 * total:
        raise FloatingPointError(
            f"After {n_rounds} rounds the total loss has gone from {first:.3g} to {total:.3g}, and "
            "for some rows it is unbounded below. Check that y is coded as the loss expects, such "
            "as 0 and 1 against -1 and 1, or add a term that grows with pred."
        )


def _saturated(objective: Objective, start: Array, scores: Array) -> Bool[Array, " n"]:
    """Whether each row's loss had levelled out before it turned NaN on the way from the start.

    Such a row is fitted, and its NaN is a harmless 0 × log 0. One that was still steep has fallen
    off the edge of the domain.
    """
    inside, outside = start, scores
    for _ in range(_HALVINGS):
        middle = (inside + outside) / 2
        terms, g = inspect(objective, middle)
        finite = jnp.isfinite(terms) & jnp.isfinite(g).all(axis=0)
        inside, outside = jnp.where(finite, middle, inside), jnp.where(finite, outside, middle)
    first, last = (jnp.abs(inspect(objective, at)[1]).sum(axis=0) for at in (start, inside))
    return last <= _FLAT * jnp.maximum(
        first, first.sum() / objective.weight.sum() * objective.weight
    )
