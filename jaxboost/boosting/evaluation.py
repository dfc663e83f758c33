"""Evaluation sets: their loss and metrics in each round, and the round that was best."""

import traceback
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxboost.data.dataset import Data
from jaxboost.distributed.mesh import WHOLE, ShardedKernels
from jaxboost.losses.loss import Loss
from jaxboost.metrics import Metric, as_metric
from jaxboost.model.predict import apply_link
from jaxboost.objective.bind import bind
from jaxboost.objective.centring import Shift, choose_shift
from jaxboost.objective.objective import Objective
from jaxboost.objective.signatures import (
    choose_dtypes,
    named_arguments,
    require_scalar,
    shapes,
    trace_explained,
)
from jaxboost.runtime.arrays import as_real, pad_rows, real_dtype
from jaxboost.runtime.devices import AXIS
from jaxboost.runtime.jaxprs import Traced


class Scorer(NamedTuple):
    """The loss and the metrics of one set, as functions of its raw scores.

    Attributes:
        place: On a mesh, each input row's position. Metrics see the rows in input order.
    """

    objective: Objective
    metrics: tuple[tuple[Traced, dict[str, Any]], ...]
    place: Any = None

    def values(self, scores: Float[Array, "k n"]) -> Float[Array, " 1+metrics"]:
        in_order = scores if self.place is None else scores[:, self.place]
        metrics = [fn(in_order, inputs, self.objective.params) for fn, inputs in self.metrics]
        return jnp.stack([self.objective.mean(scores), *metrics])


class Stopping(NamedTuple):
    """Early stopping watches `sign` times the value at `column`; lower is better."""

    column: Int[Array, ""]
    sign: Float[Array, ""]
    patience: Int[Array, ""]


class Best(NamedTuple):
    value: Float[Array, ""]
    round: Int[Array, ""]

    def updated(
        self, stopping: Stopping, values: Float[Array, "sets m"], round_index: Array
    ) -> "Best":
        value = stopping.sign * values[-1, stopping.column]
        better = value < self.value
        return Best(
            jnp.where(better, value, self.value), jnp.where(better, round_index, self.round)
        )


def agreed(kernels: Any, values: Float[Array, "sets m"]) -> Float[Array, "sets m"]:
    """The first device's values. GPUs can round a metric differently, but must stop together."""
    if not isinstance(kernels, ShardedKernels):
        return values

    def of_first(own: Array) -> Array:
        return jax.lax.psum(jnp.where(jax.lax.axis_index(AXIS) == 0, own, 0), AXIS)

    return kernels.on_shards(of_first, (WHOLE,), WHOLE)(values)


def has_stopped(stopping: Stopping, n_rounds: Any, best: Best) -> Any:
    return n_rounds - 1 - best.round >= stopping.patience


def read_evals(evals: Any) -> dict[str, Data]:
    if evals is None:
        return {}
    if not isinstance(evals, Mapping) or not all(isinstance(name, str) for name in evals):
        raise TypeError(
            "evals must be a dict from names to sets, such as {'valid': (X_valid, y_valid)}."
        )
    sets = {}
    for name, rows in evals.items():
        with naming_set(name):
            sets[name] = read_rows("the set", rows)
    return sets


def read_rows(name: str, rows: Any) -> Data:
    if not isinstance(rows, Data):
        if not isinstance(rows, tuple | list) or len(rows) != 2:
            raise TypeError(f"{name} must be a pair (X, y), or a jb.Data for anything more.")
        rows = Data(*rows)
    if not len(rows):
        raise ValueError("X has no rows.")
    return rows


@contextmanager
def naming_set(name: str) -> Generator[None]:
    """Say which evaluation set an error is about."""
    try:
        yield
    except (ValueError, TypeError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith("jaxboost."):
            error.add_note(f"In evals[{name!r}].")  # the user's own exception stays as it is
            raise
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"In evals[{name!r}]: {error}") from error


def read_metrics(eval_metric: Any, loss: Loss) -> list[Metric]:
    given = loss.metric if eval_metric is None else eval_metric
    metrics = [
        as_metric(m)
        for m in (given if isinstance(given, list | tuple) else [given])
        if m is not None
    ]
    labels = ["loss", *(metric.label for metric in metrics)]
    for label in labels:
        if labels.count(label) > 1:
            raise ValueError(
                f"eval_metric gives the name {label!r} twice. Use jb.Metric(fn, name=...)."
            )
    return metrics


def centre_targets(
    loss: Loss,
    metrics: list[Metric],
    required: bool,
    data: Data,
    n_outputs: int | None,
    params: Any,
) -> tuple[Shift, list[Metric]]:
    """The shift, and the metrics that it leaves unchanged. Only `required` ones can prevent it."""

    def values_at(rows: Data, scores: np.ndarray) -> Array:
        scorer = make_scorer(loss, metrics, rows, n_outputs, params)
        return scorer.values(as_real(scores[:, None] + np.zeros(rows.padded_rows)))

    needed = np.array([True] + [required] * len(metrics))
    with jax.ensure_compile_time_eval():
        shift, unchanged = choose_shift(data, n_outputs or 1, values_at, needed)
    return shift, list(compress(metrics, unchanged[1:]))


def make_scorer(
    loss: Loss, metrics: list[Metric], data: Data, n_outputs: int | None, params: Any
) -> Scorer:
    size = data.padded_rows
    bound = tuple(_bind_metric(metric, loss, data, n_outputs, size, params) for metric in metrics)
    return Scorer(bind(loss, data, n_outputs, size, params), bound)


def metric_arguments(metric: Metric, data: Data) -> list[str]:
    special = ["weight"] + ["group"] * (data.group is not None)
    return named_arguments(metric.fn, 2, data.extras, special, f"metric {metric.label!r}")


def _bind_metric(
    metric: Metric, loss: Loss, data: Data, n_outputs: int | None, size: int, params: Any
) -> tuple[Traced, dict[str, Any]]:
    names, role = metric_arguments(metric, data), f"metric {metric.label!r}"
    n = size if metric.ignores_zero_weight and "weight" in names else len(data)
    weight = np.ones(len(data)) if data.weight is None else data.weight
    fixed = {"weight": pad_rows(as_real(weight), n, 0)}
    if "group" in names:
        fixed["group"] = pad_rows(data.group, n)

    def value(scores: Array, inputs: dict[str, Any], params: Any) -> Any:
        raw = scores[:, :n].T if n_outputs else scores[0, :n]
        prediction = apply_link(
            loss.link, raw, {name: inputs[name] for name in data.extras}, params
        )
        result = metric.fn(prediction, inputs["y"], **{name: inputs[name] for name in names})
        return result if isinstance(result, tuple) else jnp.asarray(result, scores.dtype)

    scores = jax.ShapeDtypeStruct((n_outputs or 1, size), real_dtype())
    inputs, fn = choose_dtypes(
        jax.tree.map(lambda a: pad_rows(a, n), {"y": data.y, **data.extras}),
        lambda inputs: trace_explained(role, value, scores, shapes(inputs | fixed), shapes(params)),
    )
    require_scalar(fn, role, "It sees the whole set: reduce over the rows with .mean().")
    return fn, inputs | fixed
