"""Targets and extras that a loss cannot use: NaN, infinities, extreme sizes and bad indices."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental import checkify
from jaxtyping import Array, Bool, Float

from jaxboost.data.dataset import Data
from jaxboost.kernels.cpu.programs import kept
from jaxboost.pytrees import is_traced
from jaxboost.steps.inspection import inspect, known_inputs
from jaxboost.steps.objective import Objective
from jaxboost.steps.tracing import Traced, uses_primitive

_MOST_LABELS = 1000  # beyond ten for each output, before y is taken for an amount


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
    objective: Objective,
    data: Data,
    find_broken: Callable[[Objective], Bool[np.ndarray, " n"]],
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
    pulling = _any_in_row(np.isnan(y)) & (g != 0).any(axis=0)
    if not pulling.any():
        return

    def pulls_like(pick: np.ufunc) -> Bool[np.ndarray, " n"]:
        other = np.asarray(inspect(_filled(objective, np.isnan, pick), scores)[1])
        return (other[:, : len(y)] == g).all(axis=0)

    low, high = pulls_like(np.fmin), pulls_like(np.fmax)
    # One column among several is unused in a row where neither value makes a difference.
    hidden = pulling & (low | high if y.ndim == 1 else low ^ high)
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
    if objective.coupled or y is None or k == 1:
        return
    if not uses_primitive(batch.fn.program.jaxpr, {"gather", "dynamic_slice"}):
        return
    rows = np.flatnonzero(counted)
    labels = np.where(y[rows] == np.trunc(y[rows]), y[rows], 0)  # a fraction is no label
    rows = rows[np.sort(np.unique(labels, axis=0 if y.ndim > 1 else None, return_index=True)[1])]
    inputs, scores_on_host = jax.device_get((batch.inputs, scores))
    for row in rows[: 10 * k + _MOST_LABELS]:
        # Outputs that differ show which of them was read.
        pred = scores_on_host[:, row] + np.linspace(0, 0.1, k, dtype=scores.dtype)
        own = jax.tree.map(lambda a, row=row: np.asarray(a[row]), inputs)
        if _is_out_of_range(batch.fn, pred, own, objective.params):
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


@kept()
def _checked(fn: Traced, pred: Array, inputs: Any, params: Any) -> tuple[checkify.Error, Array]:
    return checkify.checkify(fn, errors=checkify.index_checks)(pred, inputs, params)
