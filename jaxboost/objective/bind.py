"""Binding a `Loss` to the rows of a `Data`, which is where mistakes in it are found."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from jaxboost.config import MAX_WORKING_BYTES
from jaxboost.data.dataset import Data
from jaxboost.losses.loss import Loss
from jaxboost.objective import signatures
from jaxboost.objective.objective import Batch, Objective
from jaxboost.objective.signatures import named_arguments, shapes
from jaxboost.runtime.arrays import AnyArray, as_real, is_traced, pad_rows, real_dtype
from jaxboost.runtime.jaxprs import Traced, trace, with_key_of, with_numbers_as_constants

_SAMPLE_ROWS, _SAMPLE_GROUPS = 8192, 32
_NOT_A_VECTOR = re.compile("Too many indices|0-d|dimension 0|unsized")
_VECTOR_CURES = {
    "row": "It sees one row: sum over outputs with .sum(), and give jb.Loss(fn, n_outputs=K) if "
    "pred should be a vector.",
    "group": "Reduce over the group, as in jnp.where(mask, terms, 0).sum().",
    "all": "Reduce over the rows with .mean().",
}

_FREE_PADDING = 16_384
_SPARE_ROWS = 1024


def bind(loss: Loss, data: Data, n_outputs: int | None, size: int, params: Any = None) -> Objective:
    """`size` is the number of rows with padding, and `params` are the loss's own parameters."""
    n, scope = len(data), loss.scope
    weight = np.ones(n, real_dtype()) if data.weight is None else as_real(data.weight)
    if not is_traced(weight) and not 1e-25 < weight.max() < 1e25:
        raise ValueError(
            f"The largest weight is {np.max(np.asarray(data.weight)):.3g}, which is too extreme. "
            "Divide the weights by it."
        )
    names = loss_arguments(loss, data, params)
    if scope != "row" and data.weight is not None and "weight" not in names:
        raise ValueError(
            f"weight was given, but a loss with scope={scope!r} must apply it itself. Add a "
            "`weight` argument to the function, or drop the weights."
        )
    if scope == "group" and data.group is None:
        raise ValueError("A loss with scope='group' needs group=, one id for each row.")
    given = data.extras | {"weight": weight}
    arrays = {"y": data.y} | {name: given[name] for name in names if name != "params"}

    make_batch = partial(_trace_batch, loss, data.extras, n_outputs, params, n)
    if scope == "group":
        batches = []
        for rows, mask, real in size_classes(data.group):
            inputs = jax.tree.map(itemgetter(rows), arrays) | {"mask": mask}
            batches.append(make_batch(inputs)._replace(rows=rows, real=real))
    else:
        batches = [make_batch(arrays)]
    if scope == "row":
        inputs = batches[0].inputs
        if data.weight is not None:
            inputs = jax.tree.map(lambda a: _hide_unused(a, weight), inputs)
        inputs = jax.tree.map(lambda a: pad_rows(a, size), inputs)
        batches = [batches[0]._replace(inputs=inputs)]
    whole_size = n if scope == "all" else None
    sample = ()
    if size > 2 * _SAMPLE_ROWS and scope != "all":
        sample = (_sample_rows(weight),) if scope == "row" else _sample_groups(batches)
    weight = pad_rows(weight, size, 0)
    return Objective(tuple(batches), weight, None, params, scope, whole_size, *sample)


def _hide_unused(values: Any, weight: Any) -> Any:
    """A NaN in a row of weight zero would spread through second derivatives, so replace it."""
    xp = jnp if is_traced((values, weight)) else np
    unused = xp.isnan(values).T & (weight == 0)
    return xp.where(unused.T, xp.asarray(values)[weight.argmax()], values)


def _sample_rows(weight: Any) -> Any:
    """One row at random from each of equal runs of the rows that have weight."""
    xp, counted = jnp if isinstance(weight, jax.Array) else np, weight > 0
    total = xp.asarray(xp.count_nonzero(counted), np.int32)
    share = (np.arange(_SAMPLE_ROWS) + np.random.default_rng(0).random(_SAMPLE_ROWS)) / _SAMPLE_ROWS
    rank = (share.astype(np.float32) * total.astype(np.float32)).astype(np.int32)
    rank = xp.minimum(rank, total - 1)
    if xp is np and total == len(weight):
        return rank
    return xp.searchsorted(xp.cumsum(counted, dtype=np.int32), rank, side="right").astype(np.int32)


def _sample_groups(batches: list[Batch]) -> tuple[Any, ...]:
    """The rows and inputs of evenly spaced groups of the fullest size class, if it has enough."""
    batch = max(batches, key=lambda batch: batch.inputs["mask"][batch.real].sum())
    n_groups, wanted = batch.real.sum(), max(_SAMPLE_GROUPS, _SAMPLE_ROWS // batch.rows.shape[1])
    if n_groups < 2 * wanted:
        return ()
    chosen = np.arange(wanted) * n_groups // wanted
    return batch.rows[chosen].ravel(), jax.tree.map(itemgetter(chosen), batch.inputs)


def rebind(objective: Objective, loss: Loss, n_outputs: int | None) -> Objective:
    """Another loss of the same scope, on the same rows. Its numbers may change in every round."""
    if loss.scope != objective.scope:
        raise ValueError(f"The loss must have the first one's scope, {objective.scope!r}.")
    extras = objective.batches[0].inputs.keys() - {"y", "mask"}
    retrace = partial(_trace_batch, loss, extras, n_outputs, objective.params, objective.whole_size)
    retrace = partial(retrace, fold_numbers=False)
    batches = [retrace(b.inputs)._replace(rows=b.rows, real=b.real) for b in objective.batches]
    return replace(objective, batches=tuple(batches))


def loss_arguments(loss: Loss, data: Data, params: Any) -> list[str]:
    special = ["weight"] * (loss.scope != "row") + ["params"] * (params is not None)
    return named_arguments(loss.fn, 2 + (loss.scope == "group"), data.extras, special, "loss")


def _trace_batch(
    loss: Loss,
    extras: Collection[str],
    n_outputs: int | None,
    params: Any,
    n_rows: int | None,
    inputs: dict[str, Any],
    fold_numbers: bool = True,
) -> Batch:
    drop = int(loss.scope != "all")
    pred_rows = inputs["mask"].shape[1:] if loss.scope == "group" else () if drop else (n_rows,)
    pred = jax.ShapeDtypeStruct((n_outputs or 1, *pred_rows), real_dtype())
    special = ["weight"] * ("weight" in inputs) + ["params"] * (params is not None)

    def attempt(fn: Callable[..., Any], inputs: dict[str, Any]) -> Traced:
        names = named_arguments(fn, 2 + (loss.scope == "group"), extras, special, "loss")
        call = _adapt(fn, loss, names, n_outputs)
        fn = signatures.trace_explained("loss", call, pred, shapes(inputs, drop), shapes(params))
        return fn if fold_numbers else with_numbers_as_constants(fn)

    try:
        inputs, fn = signatures.choose_dtypes(inputs, lambda inputs: attempt(loss.fn, inputs))
    except (TypeError, IndexError, ValueError) as error:
        if inputs["y"] is None:
            error.add_note("No y was given, so the loss got None. If it needs targets, pass y.")
        elif n_outputs is None and _NOT_A_VECTOR.search(str(error)):
            error.add_note("Each row has one score. For K of them, use jb.Loss(fn, n_outputs=K).")
        if n_outputs and re.search(rf"out of bounds.* size {n_outputs}\b", str(error)):
            raise IndexError(
                f"The loss reads past the end of an array: {error}. With n_outputs={n_outputs}, "
                f"pred has entries 0 to {n_outputs - 1}. Raise n_outputs, or fix the index."
            ) from error
        raise
    signatures.require_scalar(fn, "loss", _VECTOR_CURES[loss.scope])
    if loss.scope != "row":
        _check_memory(fn, inputs["mask"].shape[:1] if loss.scope == "group" else ())
    arguments = pred, shapes(inputs, drop), shapes(params)
    curvature = fn if loss.curvature is None else attempt(loss.curvature, inputs)
    fn: Any = with_key_of(_trace_gradient, fn, *arguments)
    return Batch(fn, with_key_of(_trace_hessian, curvature, *arguments), inputs)


def _check_memory(fn: Traced, calls: tuple[int, ...]) -> None:
    shape = calls + fn.largest_array()
    size = math.prod(shape) * real_dtype().itemsize
    if size > MAX_WORKING_BYTES:
        raise ValueError(
            f"The loss makes an array of shape {shape}, which is {size / 2**30:,.0f} GiB, and the "
            f"limit is {MAX_WORKING_BYTES >> 30}. If it compares all pairs of rows, sort and use "
            "jnp.cumsum, or compare one block at a time with jax.lax.map and jax.checkpoint."
        )


def _adapt(fn: Callable[..., Any], loss: Loss, names: list[str], n_outputs: int | None) -> Any:
    """From the form that `Batch` describes to the user's."""

    def call(pred: Any, inputs: dict[str, Any], params: Any) -> Any:
        given = inputs | {"params": params}
        mask = [inputs["mask"]] if loss.scope == "group" else []
        named = {name: given[name] for name in names}
        value = fn(pred.T if n_outputs else pred[0], inputs["y"], *mask, **named)
        if isinstance(value, AnyArray | np.generic | float | int) and np.size(value) == 1:
            return jnp.asarray(value, pred.dtype).reshape(())
        return value

    return call


def _trace_gradient(fn: Traced, pred: Any, inputs: Any, params: Any) -> Traced:
    def change(direction: Any, pred: Any, constants: Any, *rest: Any) -> Any:
        return jax.vjp(lambda p: Traced(constants, fn.program)(p, *rest), pred)[1](direction)

    if not fn.depends_on_first_argument():
        raise ValueError(
            "The loss ignores its first argument, so there is nothing to learn. "
            "It is called as loss(pred, y): use pred."
        )
    derivative = trace(change, fn.program.results, pred, shapes(fn.constants), inputs, params)
    if not derivative.depends_on_first_argument():
        raise ValueError(
            "The loss has no gradient: pred reaches it only through comparisons, rounding or "
            "stop_gradient. Train on a continuous stand-in, and pass this one as eval_metric=."
        )
    return derivative


def _trace_hessian(fn: Traced, pred: Any, inputs: Any, params: Any) -> Traced | None:
    def second(pred: Any, constants: Any, *rest: Any) -> Any:
        gradient = jax.grad(lambda p: Traced(constants, fn.program)(p, *rest))
        return jax.jvp(gradient, (pred,), (pred,))

    try:
        derivative = trace(second, pred, shapes(fn.constants), inputs, params)
    except (NotImplementedError, TypeError, ValueError):  # each is how some operation refuses
        return None
    return None if derivative.uses("custom_lin") else derivative  # a reverse rule refuses later


class SizeClass(NamedTuple):
    """Groups of like size."""

    rows: Int[np.ndarray, "groups length"]  # each group's, padded with its last
    mask: Bool[np.ndarray, "groups length"]
    real: Bool[np.ndarray, " groups"]  # False for the copies of the last group that pad the class


def size_classes(group: Any) -> list[SizeClass]:
    """Sizes in a class are within a factor of two.

    But each class compiles the loss again, so small groups share one as far as that takes little
    padding.
    """
    order, sizes = np.argsort(group, kind="stable").astype(np.int32), np.bincount(group)
    starts, classes = np.cumsum(sizes) - sizes, np.ceil(np.log2(np.maximum(sizes, 4)))
    for shared in range(7, 2, -1):
        if np.sum(classes <= shared) * 2**shared <= len(group) + _FREE_PADDING:
            classes = np.maximum(classes, shared)
            break
    return [_pad(order, starts[classes == c], sizes[classes == c]) for c in np.unique(classes)]


def _pad(order: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> SizeClass:
    """Both axes are rounded up, so that slightly different groups reuse a compiled program."""
    longest = int(sizes.max())
    fixed = np.median(sizes) == longest  # by design, so it will not change
    place = np.arange(longest if fixed else _round_up(longest, 8, 1))
    call = np.arange(_round_up(len(sizes), 16, _SPARE_ROWS // len(place)))
    group = np.minimum(call, len(sizes) - 1)[:, None]
    rows = order[starts[group] + np.minimum(place, sizes[group] - 1)]
    return SizeClass(rows, place < sizes[group], call < len(sizes))


def _round_up(size: int, steps: int, least_step: int) -> int:
    """To one of `steps` sizes between two powers of two."""
    step = max(1, least_step, (1 << size.bit_length() - 1) // steps)
    return -(-size // step) * step
