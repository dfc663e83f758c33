"""Binding the loss and the metrics to each set of rows, with its starting scores."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxboost.boosting import start
from jaxboost.boosting.compatibility import (
    check_eval_set,
)
from jaxboost.boosting.design import Columns, make_design
from jaxboost.boosting.evaluation import (
    Scorer,
    Stopping,
    centre_targets,
    make_scorer,
    naming_set,
    read_metrics,
)
from jaxboost.boosting.inputs import features_to_walk
from jaxboost.config import Params
from jaxboost.data.dataset import Data
from jaxboost.data.schema import Schema
from jaxboost.losses.loss import Loss
from jaxboost.metrics import Metric
from jaxboost.model.linking import trace_link
from jaxboost.model.model import Model
from jaxboost.placement import Placement
from jaxboost.processes import gather, spans_processes
from jaxboost.pytrees import as_real, real_dtype
from jaxboost.steps import diagnostics
from jaxboost.steps.binding import bind
from jaxboost.steps.centring import Shift
from jaxboost.steps.inspection import moved_by
from jaxboost.steps.noise import shaken
from jaxboost.steps.objective import Objective


class Scoring(NamedTuple):
    """What turns any set of rows into an objective and its given scores."""

    loss: Loss
    metrics: list[Metric]
    n_outputs: int | None
    loss_params: Any
    earlier: Model | None
    shift: Shift

    def margins(self, rows: Data) -> Float[Array, "k n"]:
        return start.margins(rows, self.shift, self.earlier, rows.padded_rows)


def choose_scoring(
    loss: Loss, data: Data, n_outputs: int | None, has_evals: bool, params: Params, loss_params: Any
) -> Scoring:
    metrics = read_metrics(params.eval_metric, loss) if has_evals else []
    asked = params.eval_metric is not None
    shift, metrics = centre_targets(loss, metrics, asked, data, n_outputs, loss_params)
    return Scoring(loss, metrics, n_outputs, loss_params, params.init_model, shift)


def bind_training(scoring: Scoring, data: Data) -> Objective:
    loss, _, n_outputs, loss_params, _, shift = scoring
    objective = bind(loss, shift.apply(data), n_outputs, data.padded_rows, loss_params)
    if loss.link is not None:  # a mistake in it should show before training, not after
        raw = np.zeros((1, n_outputs) if n_outputs else 1, real_dtype())
        trace_link(loss.link, raw, data.extras, loss_params)
    return objective


def choose_start(
    scoring: Scoring, objective: Objective, margin: Array, data: Data, params: Params
) -> tuple[Float[Array, " k"], Float[Array, " k"]]:
    """What to add to the margins, which hold an earlier model already, and the new intercept."""
    earlier, shift = scoring.earlier, scoring.shift
    if earlier is not None:
        intercept = earlier.intercept + (np.array(earlier.spec.offset) - shift.offset)
        return as_real(np.zeros(len(margin))), as_real(intercept)
    intercept = start.choose_intercept(
        scoring.loss, params.base_score, objective, margin, data, shift, params.random_state
    )
    if spans_processes(params.mesh):  # unlike processors may round differently
        intercept = gather(params.mesh, np.asarray(intercept))[0]
    return intercept, intercept


def check_first_round(
    objective: Objective, scores: Array, intercept: Array, data: Data, params: Params
) -> tuple[Array, Array]:
    """Check the loss where the first round will differentiate it. Returns jitter and intercept."""
    jitter = start.choose_jitter(objective, scores)
    if objective.coupled:
        scores = shaken(scores, jitter, objective.identity, params.random_state)
    diagnostics.check_start(objective, scores, data)
    if params.step == "newton":
        diagnostics.check_newton(objective, scores)
    return jitter, diagnostics.nan_if_broken(objective, scores, intercept)


def bind_evals(
    scoring: Scoring,
    evals: dict[str, Data],
    training: Data,
    schema: Schema,
    columns: Columns | None,
    added: Float[Array, " k"],
    placement: Placement,
) -> tuple[tuple, tuple[Scorer, ...], tuple[Array, ...]]:
    """Each set's features, scorer and starting scores."""
    loss, metrics, n_outputs, loss_params, _, shift = scoring
    features, scorers, scores = [], [], []
    for name, rows in evals.items():
        with naming_set(name):
            check_eval_set(loss, rows, training, loss_params)
            for metric in metrics:
                if metric.check is not None and isinstance(rows.y, np.ndarray):
                    metric.check(rows.y, n_outputs)
            features.append(
                features_to_walk(rows, schema, placement)
                if columns is None
                else make_design(rows.aligned(schema), columns, rows.padded_rows)
            )
            scorers.append(make_scorer(loss, metrics, shift.apply(rows), n_outputs, loss_params))
            scores.append(moved_by(scoring.margins(rows), added))
            diagnostics.check_start(scorers[-1].objective, scores[-1], rows, training=False)
    return tuple(features), tuple(scorers), tuple(scores)


def read_stopping(metrics: list[Metric], params: Params) -> Stopping:
    watched = len(metrics) if params.eval_metric is not None else 0
    sign = -1 if watched and metrics[-1].maximize else 1
    patience = params.early_stopping_rounds or 2**31 - 1
    return Stopping(*jax.device_put((np.int32(watched), as_real(sign), np.int32(patience))))
