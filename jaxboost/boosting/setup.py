"""From what a user passes to `fit`, to what the compiled loop takes."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxboost.boosting import evaluation, start
from jaxboost.boosting.compatibility import check_combination, check_eval_set, check_init_model
from jaxboost.boosting.evaluation import Best, Stopping, make_scorer, naming_set
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.round import State
from jaxboost.config import Params
from jaxboost.data.bins import Bins
from jaxboost.data.dataset import Data
from jaxboost.data.matrix import as_matrix, to_device
from jaxboost.data.padding import pad_rows, padded_size
from jaxboost.data.schema import Schema
from jaxboost.kernels import choose_kernels
from jaxboost.kernels.interface import Kernels
from jaxboost.losses.loss import Loss
from jaxboost.model.linking import trace_link
from jaxboost.model.spec import Spec
from jaxboost.native import thread_count
from jaxboost.pytrees import as_real, is_traced, real_dtype
from jaxboost.step import diagnostics, safeguards
from jaxboost.step.binding import bind
from jaxboost.step.noise import noise, row_identities
from jaxboost.tree.approx import APPROX_FINE_BINS
from jaxboost.tree.binning import make_bins
from jaxboost.tree.constraints import read_constraints

MAX_OUTPUTS = 10_000


class Setup(NamedTuple):
    """`labels` names each set's columns of `Outcome.values`."""

    problem: Problem
    state: State
    intercept: Any
    spec: Spec
    labels: dict[str, list[str]]


def set_up(loss: Loss, data: Data, evals: dict[str, Data], params: Params) -> Setup:
    check_combination(loss, data, evals, params)
    n_outputs, earlier = _count_outputs(loss, data), params.init_model
    k, size, loss_params = n_outputs or 1, padded_size(len(data)), None
    metrics = evaluation.read_metrics(params.eval_metric, loss) if evals else []
    data = _weigh_positives(data, params.scale_pos_weight)
    if earlier is not None:
        check_init_model(earlier, data, n_outputs, params)

    shift, metrics = evaluation.centre_targets(
        loss, metrics, params.eval_metric is not None, data, n_outputs, loss_params
    )
    objective = bind(loss, shift.apply(data), n_outputs, size, loss_params)
    if loss.link is not None:
        trace_link(
            loss.link, np.zeros((1, k) if n_outputs else 1, real_dtype()), data.extras, loss_params
        )

    schema = data.features[1] if earlier is None else earlier.spec.schema
    constraints = read_constraints(
        params.monotone_constraints, params.interaction_constraints, schema, k
    )
    kernels = choose_kernels(params.kernels, params.n_jobs)
    bins = _bins(data, schema, params, kernels)
    if objective.coupled:
        y = np.zeros(len(data)) if data.y is None else data.y
        identity = row_identities(bins, pad_rows(as_real(y).reshape(len(data), -1), size))
        objective = replace(objective, identity=identity)

    objective, margin = jax.device_put((objective, start.margins(data, shift, earlier, size)))
    if earlier is None:
        added = intercept = start.choose_intercept(
            loss, params.base_score, objective, margin, data, shift, params.random_state
        )
    else:
        added = np.zeros(k, real_dtype())
        intercept = as_real(earlier.intercept + (np.array(earlier.spec.offset) - shift.offset))
    scores = margin + added[:, None]
    jitter = start.choose_jitter(objective, scores)
    first = (
        scores + jitter * noise(objective.identity, params.random_state, scores)
        if objective.coupled
        else scores
    )
    diagnostics.check_start(objective, first, data)
    if params.step == "newton":
        diagnostics.check_newton(objective, first)

    eval_features, scorers, eval_scores = [], [], []
    for name, rows in evals.items():
        with naming_set(name):
            check_eval_set(loss, rows, data)
            eval_size = padded_size(len(rows))
            eval_features.append(
                to_device(as_matrix(rows.aligned(schema), schema.missing), eval_size)
            )
            scorers.append(make_scorer(loss, metrics, shift.apply(rows), n_outputs, loss_params))
            eval_scores.append(start.margins(rows, shift, earlier, eval_size) + added[:, None])
            diagnostics.check_start(scorers[-1].objective, eval_scores[-1], rows, training=False)

    watched = len(metrics) if params.eval_metric is not None else 0
    sign = -1 if watched and metrics[-1].maximize else 1
    stopping = Stopping(
        np.int32(watched), as_real(sign), np.int32(params.early_stopping_rounds or 2**31 - 1)
    )
    first_round = np.int32(0 if earlier is None else earlier.best_iteration + 1)
    group = None if data.group is None else pad_rows(data.group, size)
    problem = Problem(
        bins,
        objective,
        group,
        constraints,
        tuple(eval_features),
        tuple(scorers),
        stopping,
        first_round,
        params,
        kernels,
        k,
    )
    guards, best = (
        safeguards.unmeasured(k, real_dtype()),
        Best(as_real(np.inf), first_round - np.int32(1)),
    )
    state = State(first_round, scores, tuple(eval_scores), guards, jitter, best)
    needs_margin = data.base_margin is not None
    offset = tuple(shift.offset.tolist())
    spec = Spec(
        schema, loss.link, n_outputs, offset, needs_margin, problem.trees_per_round, params.n_jobs
    )
    labels = {name: ["loss", *(metric.label for metric in metrics)] for name in evals}
    return Setup(*jax.device_put((problem, state)), intercept, spec, labels)


def _count_outputs(loss: Loss, data: Data) -> int | None:
    if loss.check is not None and not is_traced(data.y):
        if data.y is None:
            raise ValueError("This loss needs targets: pass y.")
        loss.check(data.y)
    try:
        n_outputs = loss.n_outputs(data.y) if callable(loss.n_outputs) else loss.n_outputs
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError):
        raise TypeError(
            "This loss counts its outputs from y, which is traced. State the number: "
            "dataclasses.replace(loss, n_outputs=K)."
        ) from None
    if n_outputs is not None and n_outputs > MAX_OUTPUTS:
        raise ValueError(
            f"The loss has {n_outputs:,} outputs, and the limit is {MAX_OUTPUTS:,}. Are the labels 0, 1, 2, ...?"
        )
    return None if n_outputs is None else int(n_outputs)


def _weigh_positives(data: Data, factor: Any) -> Data:
    if factor is None:
        return data
    if (
        data.y is None
        or data.y.ndim != 1
        or not (is_traced(data.y) or np.isin(data.y, (0, 1)).all())
    ):
        raise ValueError(
            "scale_pos_weight needs labels y of 0 and 1. Use weight= for other targets."
        )
    data.features  # noqa: B018 (read once, so that the copy shares it)
    weighted = copy.copy(data)
    weighted.weight = (1 if data.weight is None else data.weight) * (
        1 + (factor - 1) * (data.y == 1)
    )
    return weighted


def _bins(data: Data, schema: Schema, params: Params, kernels: Kernels) -> Bins:
    max_bin = {
        "hist": params.max_bin,
        "approx": max(params.max_bin, APPROX_FINE_BINS),
        "exact": None,
    }[params.tree_method]
    key = max_bin, type(kernels), schema
    if key in data.bins:
        return data.bins[key]
    X = data.features[0] if params.init_model is None else data.aligned(schema)
    if is_traced(X):
        return make_bins(X, schema, max_bin, kernels, thread_count(params.n_jobs))
    with jax.ensure_compile_time_eval():  # so that what is kept belongs to no transformation
        data.bins[key] = make_bins(X, schema, max_bin, kernels, thread_count(params.n_jobs))
    return data.bins[key]
