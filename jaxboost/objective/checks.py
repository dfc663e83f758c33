"""Finding losses and targets that would give a wrong or broken model, and saying why."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxboost.data.dataset import Data
from jaxboost.objective.derivatives import differentiate
from jaxboost.objective.masks import refuse_unmasked_padding
from jaxboost.objective.objective import Objective
from jaxboost.runtime.arrays import is_traced, is_transforming
from jaxboost.runtime.cached_jit import cached_jit
from jaxboost.runtime.jaxprs import Traced

_ENDLESS_SCORE = 1e22
_ENDLESS_FALL = 1e15

_MOST_LABELS = 1000  # beyond ten for each output, before y is taken for an amount

_RUNAWAY = 100  # times the size of the loss at the start
_FAR = 1e6  # times the move that training has made
_FLAT = 1e-3  # times the slope at the start
_HALVINGS = 12


@cached_jit()
def evaluate_rows(
    objective: Objective, scores: Float[Array, "k n"]
) -> tuple[Float[Array, " #n"], Float[Array, "k n"]]:
    """`Objective.evaluate`, with no gradient in rows of weight zero."""
    terms, g = objective.evaluate(scores)
    return terms, jnp.where(objective.weight == 0, 0, g)


@cached_jit()
def total_loss(objective: Objective, scores: Float[Array, "k n"]) -> Float[Array, ""]:
    return objective.compute(objective.terms, scores).sum()


@cached_jit()
def moved_by(scores: Float[Array, "k n"], constant: Float[Array, " k"]) -> Float[Array, "k n"]:
    """One kept program, where the bare operations would compile in every process."""
    return scores + constant[:, None]


def by_row(
    objective: Objective, scores: Array, data: Data, in_order: Callable[..., Any] = np.asarray
) -> tuple[np.ndarray, np.ndarray]:
    terms, g = evaluate_rows(objective, scores)
    terms, g = jax.device_get((terms if objective.coupled else in_order(terms), in_order(g)))
    return np.broadcast_to(terms[: len(data)], len(data)), g[:, : len(data)]


def known_inputs(data: Data) -> dict[str, Any]:
    """The targets and extras whose values can be read."""
    parts = {"y": data.y, **data.extras}
    return {name: a for name, a in parts.items() if a is not None and not is_traced(a)}


def describe_row(data: Data, row: int) -> str:
    values = ", ".join(f"{name} = {a[row]}" for name, a in known_inputs(data).items())
    return f"row {row} ({values})" if values else f"row {row}"


def check_start(
    objective: Objective, scores: Float[Array, "k n"], data: Data, training: bool = True
) -> None:
    """An evaluation set needs no gradient, and a correlation has no value before the first tree."""
    if is_transforming() and is_traced(evaluate_rows(objective, scores)):
        return

    def find_broken(objective: Objective) -> Bool[np.ndarray, " n"]:
        terms, g = by_row(objective, scores, data)
        return ~np.isfinite(terms) | (training & ~np.isfinite(g).all(axis=0))

    terms, g = by_row(objective, scores, data)
    finite, smooth = np.isfinite(terms), np.isfinite(g).all(axis=0)
    if not (finite & smooth).all():
        blame_non_finite(objective, data, find_broken)
    if not finite.all() and (training or not objective.coupled):
        row = int(np.argmin(finite))
        where = "" if objective.coupled else f" in {describe_row(data, row)}"
        raise ValueError(
            f"The loss is {terms[row]}{where} at the starting score {np.asarray(scores)[:, row]}: "
            "it overflowed, divided by zero or left its domain. Fix or rescale the target, use a "
            "stable formula (such as jnp.logaddexp), or give base_score=."
        )
    if training and not smooth.all():
        raise ValueError(
            "The loss is finite but its gradient is NaN or infinite in "
            f"{describe_row(data, int(np.argmin(smooth)))}. jnp.where differentiates both "
            "branches, so make the unused one safe as well: "
            "jnp.where(ok, jnp.log(jnp.where(ok, x, 1)), 0). sqrt and norm fail likewise at 0."
        )
    if training:
        refuse_extreme_size(data, terms, scores, objective.coupled)
    refuse_hidden_nan(objective, scores, data, g)
    refuse_unmasked_padding(objective, scores, evaluate_rows)
    refuse_bad_indices(objective, scores, data, (terms != 0) | (g != 0).any(axis=0))


def nan_if_broken(objective: Objective, scores: Array, intercept: Array) -> Float[Array, " k"]:
    """A transformation can raise no error over a value, so there a broken start predicts NaN."""
    if not is_traced((objective, scores)):
        return intercept
    terms, g = evaluate_rows(*jax.lax.stop_gradient((objective, scores)))
    return intercept + jnp.where(jnp.isfinite(terms).all() & jnp.isfinite(g).all(), 0, jnp.nan)


def check_bounded(objective: Objective, margin: Array, intercept: Float[Array, " k"]) -> None:
    if is_traced((objective, margin, intercept)) or not np.asarray(intercept).any():
        return
    lowest = np.asarray(evaluate_rows(objective, moved_by(margin, intercept))[0], np.float64).sum()
    if not lowest < 0:
        return
    at_zero = np.nansum(np.abs(np.asarray(evaluate_rows(objective, margin)[0], np.float64)))
    scale = max(at_zero, np.asarray(objective.weight).sum())
    if np.abs(intercept).max() > _ENDLESS_SCORE or lowest < -_ENDLESS_FALL * scale:
        raise ValueError(
            f"The loss is unbounded below: it was still falling at the constant score {intercept}. "
            "Training minimises it, so check its sign, or add a term that grows with pred."
        )


def check_newton(objective: Objective, scores: Array) -> None:
    if not objective.has_hessian:
        raise ValueError(
            "JAX has no Hessian for this loss, which step='newton' needs. Use step='auto'."
        )
    curved = _has_curvature(objective, scores)
    if not (is_traced(curved) or curved) and np.asarray(evaluate_rows(objective, scores)[1]).any():
        raise ValueError(
            "The loss has no positive curvature in any row, so step='newton' cannot move. "
            "Use step='auto'."
        )


@cached_jit()
def _has_curvature(objective: Objective, scores: Array) -> Array:
    return (differentiate(objective, scores)[1] > 0).any()


def _any_in_row(flags: np.ndarray) -> Bool[np.ndarray, " n"]:
    return np.asarray(flags.reshape(len(flags), -1).any(axis=1))


def _filled(objective: Objective, is_gap: Callable[..., Any], pick: np.ufunc) -> Objective:
    """With each gap in the inputs filled by its column's least or greatest finite value."""

    def fill(values: Any) -> Any:
        values = np.asarray(values)
        if values.dtype.kind != "f":
            return values
        rows = (0, 1) if objective.scope == "group" else 0
        stand_in = pick.reduce(np.where(np.isfinite(values), values, np.nan), axis=rows)
        return np.where(is_gap(values), np.nan_to_num(stand_in, nan=1), values)

    batches = [b._replace(inputs=jax.tree.map(fill, b.inputs)) for b in objective.batches]
    return replace(objective, batches=tuple(batches))


def blame_non_finite(
    objective: Objective, data: Data, find_broken: Callable[[Objective], Bool[np.ndarray, " n"]]
) -> None:
    """Raise if a NaN or an infinity in the inputs is what breaks the loss."""
    broken, used = find_broken(objective), objective.batches[0].inputs
    for is_gap in (np.isnan, np.isinf, lambda values: ~np.isfinite(values)):
        for name, values in known_inputs(data).items():
            suspects = broken & _any_in_row(is_gap(values))
            if name not in used or not suspects.any():
                continue
            # Coupled rows all break together, so only a cure shows the cause.
            if objective.coupled and find_broken(_filled(objective, is_gap, np.fmax)).any():
                continue
            row, label = suspects.argmax(), name if name == "y" else f"extras[{name!r}]"
            raise ValueError(
                f"{label} is {values[row]} in row {row}, and the loss does not cope with it. Drop "
                "the row, give it weight 0, or replace the value inside the loss before using it."
            )


def refuse_extreme_size(
    data: Data, terms: Float[np.ndarray, " n"], scores: Float[Array, "k n"], coupled: bool
) -> None:
    """A split's gain has the units of the loss, so none is made where that under- or overflows."""
    limits, y = np.finfo(terms.dtype), known_inputs(data).get("y")
    least, most = 1e4 * float(limits.tiny), float(limits.max) / 8
    sizes = np.zeros(0) if y is None else np.abs(y[:: max(1, len(y) // 4096)], dtype=np.float64)
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    weight = 1 if data.weight is None or is_traced(data.weight) else data.weight.max()
    with np.errstate(all="ignore"):
        total = np.abs(terms[:1] if coupled else terms).sum(dtype=np.float64)
        extreme = total > most
        if len(sizes):  # y alone does not tell: the loss may be linear in it, or take its logarithm
            small, large = sizes.max() ** 2 * weight < least, np.median(sizes) ** 2 > most / 8
            extreme |= sizes.max() < least or (small and total < least * len(terms))
            extreme |= large and np.abs(np.asarray(scores)).max() > most**0.25
    if extreme:
        raise ValueError(
            f"The targets, or the total loss of {total:.3g}, are too small or too large for "
            f"{terms.dtype}. Rescale y, the weights or the loss towards 1, or enable x64 with "
            "jax.config.update('jax_enable_x64', True)."
        )


def refuse_hidden_nan(
    objective: Objective, scores: Float[Array, "k n"], data: Data, g: Float[np.ndarray, "k rows"]
) -> None:
    """A comparison with NaN is false, so a loss that branches takes it for a real target."""
    y = known_inputs(data).get("y")
    if y is None or y.dtype.kind != "f":
        return
    has_gradient = _any_in_row(np.isnan(y)) & (g != 0).any(axis=0)
    if not has_gradient.any():
        return

    def has_gradient_of(pick: np.ufunc) -> Bool[np.ndarray, " n"]:
        other = np.asarray(evaluate_rows(_filled(objective, np.isnan, pick), scores)[1])
        return (other[:, : len(y)] == g).all(axis=0)

    low, high = has_gradient_of(np.fmin), has_gradient_of(np.fmax)
    # One column among several is unused in a row where neither value makes a difference.
    hidden = has_gradient & (low | high if y.ndim == 1 else low ^ high)
    if hidden.any():
        row = hidden.argmax()
        raise ValueError(
            f"y is {y[row]} in row {row}, and the loss takes the NaN for a real target, as every "
            "comparison with it is false. Drop the row, give it weight 0, or test jnp.isnan(y)."
        )


def refuse_bad_indices(
    objective: Objective, scores: Float[Array, "k n"], data: Data, counted: Bool[np.ndarray, " n"]
) -> None:
    """JAX clamps or wraps an index that is out of range, which would train on the wrong label."""
    batch, y, k = objective.batches[0], known_inputs(data).get("y"), len(scores)
    if objective.coupled or y is None or k == 1 or not batch.fn.uses("gather", "dynamic_slice"):
        return
    rows = np.flatnonzero(counted)
    labels = np.where(y[rows] == np.trunc(y[rows]), y[rows], 0)  # a fraction is no label
    rows = rows[np.sort(np.unique(labels, axis=0 if y.ndim > 1 else None, return_index=True)[1])]
    inputs, scores_on_host = jax.device_get((batch.inputs, scores))
    for row in rows[: 10 * k + _MOST_LABELS]:
        # Outputs that differ show which of them was read.
        pred = scores_on_host[:, row] + np.linspace(0, 0.1, k, dtype=scores.dtype)
        own = jax.tree.map(lambda a, row=row: np.asarray(a[row]), inputs)
        if not _is_out_of_range(batch.fn, pred, own, objective.params):
            continue
        others = (own | {"y": np.full_like(own["y"], label)} for label in (0, 1))
        if all(_is_out_of_range(batch.fn, pred, other, objective.params) for other in others):
            raise IndexError(
                f"The loss reads past the end of an array in {describe_row(data, row)}, whatever y "
                f"is. With n_outputs={k}, pred has entries 0 to {k - 1}. Raise n_outputs, or fix "
                "the index."
            )
        raise ValueError(
            f"y is {y[row]} in row {row}, and the loss uses it as an index out of range. With "
            f"{k} outputs, labels must run from 0 to {k - 1}."
        )


def _is_out_of_range(fn: Traced, pred: np.ndarray, inputs: dict[str, Any], params: Any) -> bool:
    error, value = _checked(fn, pred, inputs, params)
    if error.get() is not None:
        return True
    # A negative index counts from the end, which is no error to JAX.
    y = inputs["y"]
    wrapped = inputs | {"y": np.where(y < 0, y + len(pred), y).astype(y.dtype)}
    return bool((y < 0).any() and _checked(fn, pred, wrapped, params)[1] == value)


_checked = cached_jit()(Traced.check_indices)


def check_progress(
    objective: Objective,
    scores: Float[Array, "k n"],
    start: Float[Array, "k n"],
    data: Data,
    n_rounds: int,
    in_order: Callable[..., Any],
) -> None:
    """`start` are the scores before the first round. See `Training.in_order`."""
    total = float(total_loss(objective, scores))
    if np.isfinite(total):
        _refuse_runaway(objective, start, scores, total, n_rounds)
        return
    terms, g = by_row(objective, scores, data, in_order)
    raw, lost = np.asarray(in_order(scores))[:, : len(data)], np.isnan(terms)
    has_gradient = np.isfinite(g).all(axis=0) & (g != 0).any(axis=0)
    broken = np.isinf(terms) | ~np.isfinite(raw).all(axis=0)
    broken |= lost & (has_gradient | objective.coupled)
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


def check_curvature(cover: Any, n_rounds: int) -> None:
    if not np.isfinite(cover).all():
        raise FloatingPointError(
            f"Within {n_rounds} rounds the loss's curvature overflowed, as when a likelihood's "
            "scale shrinks to zero on tied targets. Bound that scale, or train for fewer rounds."
        )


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
        terms, g = evaluate_rows(objective, middle)
        finite = jnp.isfinite(terms) & jnp.isfinite(g).all(axis=0)
        inside, outside = jnp.where(finite, middle, inside), jnp.where(finite, outside, middle)
    first, last = (jnp.abs(evaluate_rows(objective, at)[1]).sum(axis=0) for at in (start, inside))
    typical = first.sum() / objective.weight.sum() * objective.weight
    return last <= _FLAT * jnp.maximum(first, typical)
