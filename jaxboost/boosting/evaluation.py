"""Evaluation sets: their loss and metrics in each round, and the round that was best."""

import traceback
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxboost.config import Params
from jaxboost.data.dataset import Data
from jaxboost.losses.loss import Loss
from jaxboost.metrics import Metric, as_metric
from jaxboost.model.predict import apply_link
from jaxboost.objective import signatures
from jaxboost.objective.bind import bind
from jaxboost.objective.centring import Shift, choose_shift
from jaxboost.objective.checks import by_row
from jaxboost.objective.objective import Objective
from jaxboost.objective.rounding import Results, refuse_rounding
from jaxboost.objective.signatures import named_arguments, shapes
from jaxboost.runtime.arrays import (
    AnyArray,
    as_real,
    is_traced,
    numpy_for,
    outside_transformations,
    pad_rows,
    real_dtype,
    require,
)
from jaxboost.runtime.jaxprs import Traced


class Scoring(NamedTuple):
    """What turns any set of rows into an objective."""

    loss: Loss
    metrics: list[Metric]
    n_outputs: int | None
    loss_params: PyTree
    shift: Shift


class Scorer(NamedTuple):
    """The loss and the metrics of one set, as functions of its raw scores."""

    objective: Objective
    metrics: tuple[tuple[Traced, dict[str, AnyArray]], ...]  # each with its inputs
    place: Int[AnyArray, " n"] | None = None  # of each input row, on a mesh

    def values(self, scores: Float[Array, "k n"], params: PyTree) -> Float[Array, " 1+metrics"]:
        """`params` are the loss's own."""
        in_order = scores if self.place is None else scores[:, self.place]
        metrics = [fn(in_order, inputs, params) for fn, inputs in self.metrics]
        return jnp.stack([replace(self.objective, params=params).mean(scores), *metrics])


class Stopping(NamedTuple):
    """Early stopping, inside the compiled loop or on the host."""

    patience: Int[AnyArray, ""] | int
    column: Int[AnyArray, ""] | int  # of the value that is watched
    sign: Float[AnyArray, ""] | float  # that makes a lower one better
    best_value: Float[AnyArray, ""] | float  # times that sign
    best_round: Int[AnyArray, ""] | int

    def after(self, round_index: Any, values: Float[Any, " m"], min_delta: float = 0) -> "Stopping":
        value, where = self.sign * values[self.column], numpy_for((self, values)).where
        better = value < self.best_value - min_delta
        return self._replace(
            best_value=where(better, value, self.best_value),
            best_round=where(better, round_index, self.best_round),
        )

    def has_stopped(self, n_rounds: Any) -> Bool[AnyArray, ""]:
        waited = n_rounds - 1 - self.best_round
        return numpy_for((self, waited)).greater_equal(waited, self.patience)


def start_stopping(metrics: list[Metric], params: Params, first_round: int) -> Stopping:
    column = len(metrics) if params.eval_metric is not None else 0
    sign = -1 if column and metrics[-1].maximize else 1
    counts = params.early_stopping_rounds or 2**31 - 1, column, first_round - 1
    patience, column, last = (np.array(count, np.int32) for count in counts)
    return Stopping(patience, column, as_real(sign), as_real(np.inf), last)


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
    require(len(rows), "X has no rows.")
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
    given = given if isinstance(given, list | tuple) else [given]
    metrics = [as_metric(metric) for metric in given if metric is not None]
    labels = ["loss", *(metric.label for metric in metrics)]
    for label in labels:
        if labels.count(label) > 1:
            raise ValueError(
                f"eval_metric gives the name {label!r} twice. Use jb.Metric(fn, name=...)."
            )
    return metrics


def centre_targets(
    loss: Loss, metrics: list[Metric], required: bool, data: Data, k: int | None, params: Any
) -> tuple[Shift, list[Metric]]:
    """The shift, and the metrics that it leaves unchanged. Only `required` ones can prevent it."""

    def values_at(rows: Data, scores: np.ndarray) -> Array:
        rows = rows.replace(extras=_untraced(rows.extras))
        scorer, own = _untraced((make_scorer(loss, metrics, rows, k, params), params))
        at = pad_rows(as_real(scores), rows.padded_rows).T
        if (values := scorer.values(at, own))[0] != 0:
            return values
        # A loss that `stop_gradient` keeps at zero shows only in its gradient what a shift does.
        g = jax.grad(lambda at: scorer.values(at, own)[0])(at)
        return values.at[0].set(jnp.maximum(g, 0).sum())

    needed = np.array([True] + [required] * len(metrics))
    with jax.ensure_compile_time_eval():
        shift, unchanged = choose_shift(data, k or 1, loss.scope != "row", values_at, needed)
    return shift, list(compress(metrics, unchanged[1:]))


def _untraced(tree: PyTree) -> PyTree:
    """With arbitrary numbers for traced arrays. If centring suits those, it suits any."""

    def stand_in(array: Any) -> Any:
        if not is_traced(array):
            return array
        if jnp.issubdtype(array.dtype, jnp.floating):
            return np.random.default_rng(0).uniform(0.2, 0.8, array.shape).astype(array.dtype)
        return jnp.ones(array.shape, array.dtype)

    return jax.tree.map(stand_in, tree)


def check_digits(scoring: Scoring, data: Data, scores: Float[Array, "k n"]) -> None:
    """Refuse targets and extras that need more than float32 near these scores."""
    loss, metrics, n_outputs, params, shift = scoring
    if not data.extras and loss.scope == "row" and (data.y is None or data.y.ndim == 1):
        return  # y meets only the score, and centring has seen to that
    data = shift.apply(data).replace(weight=data.known_weight)
    counted = slice(None) if data.counted is None else data.counted

    def compute(arrays: dict[str, Any]) -> Results:
        rows = data.replace(y=arrays["y"], extras={name: arrays[name] for name in data.extras})
        rows.y, rows.extras = _untraced((rows.y, rows.extras))
        scorer, own = _untraced((make_scorer(loss, metrics, rows, n_outputs, params), params))
        # Equal scores would hide the order of rows from a ranking.
        at = np.asarray(_untraced(scores), np.float32)
        at = as_real(at + np.random.default_rng(0).random(at.shape, np.float32) / 100)
        terms, g = by_row(scorer.objective, at, rows)
        # A row's own loss is continuous at a kink. A sum over rows would hide a few wrong ones.
        per_row = [terms] if loss.scope == "row" else list(g)
        values = [np.atleast_1d(fn(at, inputs, own)) for fn, inputs in scorer.metrics]
        return [result[counted] for result in per_row] + values

    with outside_transformations():
        refuse_rounding({"y": data.y, **data.extras}, compute)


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
        extras = {name: inputs[name] for name in data.extras}
        prediction = apply_link(loss.link, raw, extras, params)
        result = metric.fn(prediction, inputs["y"], **{name: inputs[name] for name in names})
        return result if isinstance(result, tuple) else jnp.asarray(result, scores.dtype)

    scores = jax.ShapeDtypeStruct((n_outputs or 1, size), real_dtype())
    inputs, fn = signatures.choose_dtypes(
        jax.tree.map(lambda a: pad_rows(a, n), {"y": data.y, **data.extras}),
        lambda inputs: signatures.trace_explained(
            role, value, scores, shapes(inputs | fixed), shapes(params)
        ),
    )
    signatures.require_scalar(fn, role, "It sees the whole set: reduce over the rows with .mean().")
    return fn, inputs | fixed
