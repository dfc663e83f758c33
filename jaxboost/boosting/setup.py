"""From what a user passes to `fit`, to what the compiled loop takes."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.tree_util import register_dataclass

from jaxboost.boosting.compatibility import (
    check_combination,
    check_fixed_model,
    check_init_model,
    check_linear,
    first_loss_params,
)
from jaxboost.boosting.design import Columns, Design, make_design, measure_columns
from jaxboost.boosting.evaluation import (
    Best,
)
from jaxboost.boosting.housekeeping import make_room_to_compile
from jaxboost.boosting.linear import Descent, start_descent
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.rates import read_rates
from jaxboost.boosting.round import State
from jaxboost.boosting.scoring import (
    bind_evals,
    bind_training,
    check_first_round,
    choose_scoring,
    choose_start,
    read_stopping,
)
from jaxboost.config import LEAF_CHOICES, Params
from jaxboost.data.bins import Bins
from jaxboost.data.dataset import Data
from jaxboost.data.padding import pad_rows
from jaxboost.data.schema import Schema
from jaxboost.kernels import choose_kernels
from jaxboost.kernels.interface import Kernels
from jaxboost.losses.loss import Loss
from jaxboost.model.model import Model
from jaxboost.model.spec import Spec
from jaxboost.native import thread_count
from jaxboost.pytrees import as_real, is_traced, real_dtype, static
from jaxboost.steps import safeguards
from jaxboost.steps.inspection import moved_by
from jaxboost.steps.learning import read_loss_params, start_learning
from jaxboost.steps.noise import row_identities
from jaxboost.steps.objective import Objective
from jaxboost.tree.approx import APPROX_FINE_BINS
from jaxboost.tree.binning import make_bins
from jaxboost.tree.constraints import read_constraints

MAX_OUTPUTS = 10_000


@register_dataclass
@dataclass(frozen=True)
class Setup:
    """A fit before its first round.

    Attributes:
        rates: `(rounds, outputs)`.
        shift: `(outputs,)`, what centring the targets has taken from the scores.
        labels: Each evaluation set's name, and the names of its columns of `Outcome.values`.
    """

    problem: Problem
    state: State
    rates: Any
    intercept: Any
    shift: Any
    spec: Spec = static()
    labels: tuple[tuple[str, tuple[str, ...]], ...] = static()


def set_up(
    loss: Loss, data: Data, evals: dict[str, Data], params: Params, fixed: Model | None = None
) -> Setup:
    """With the `fixed` splits of a model, X is read in its columns and is not binned."""
    make_room_to_compile()
    check_combination(loss, data, evals, params)
    n_outputs, earlier = count_outputs(loss, data), params.init_model
    data, k = _weigh_positives(data, params.scale_pos_weight), n_outputs or 1
    if earlier is not None:
        check_init_model(earlier, data, n_outputs, params)
    first_round: Any = np.int32(0 if earlier is None else earlier.best_iteration + 1)
    rates = read_rates(params.learning_rate, int(first_round), params.n_estimators, k)
    own = first_loss_params(params, fixed)
    scoring = choose_scoring(loss, data, n_outputs, bool(evals), params, read_loss_params(own))
    objective = bind_training(scoring, data)

    known = earlier or fixed
    schema = data.features[1] if known is None else known.spec.schema
    constraints = read_constraints(
        params.monotone_constraints, params.interaction_constraints, schema, k
    )
    if fixed is not None:
        constraints = check_fixed_model(fixed, n_outputs, constraints)
    kernels, bins, columns, design = choose_kernels(params.kernels, params.n_jobs), None, None, None
    if params.booster == "gblinear":
        columns, design = _standardise(data, schema, params)
    elif fixed is None:
        bins = _bins(data, schema, params, kernels)
        objective = _identify_rows(objective, bins, data)

    objective, margin = jax.device_put((objective, scoring.margins(data)))
    added, intercept = choose_start(scoring, objective, margin, data, params)
    scores = moved_by(margin, added)
    jitter = check_first_round(objective, scores, data, params)
    features, scorers, eval_scores = bind_evals(scoring, evals, data, schema, columns, added)
    update, learned = start_learning(params.optimizer, objective, scores)
    descent = None
    if columns is not None:
        descent, intercept = _start_linear(columns, earlier, intercept)

    problem = Problem(
        bins=bins,
        objective=objective,
        group=None if data.group is None else pad_rows(data.group, data.padded_rows),
        constraints=constraints,
        eval_features=features,
        scorers=scorers,
        stopping=read_stopping(scoring.metrics, params),
        first_round=first_round,
        params=params,
        kernels=kernels,
        n_outputs=k,
        columns=columns,
        design=design,
        update=update,
    )
    guards, best = safeguards.unmeasured(k, real_dtype()), Best(as_real(np.inf), first_round - 1)
    peak = as_real(np.zeros(k))
    state = State(first_round, scores, eval_scores, guards, peak, jitter, best, learned, descent)
    offset, needs_margin = tuple(scoring.shift.offset.tolist()), data.base_margin is not None
    choices = tuple((name, getattr(params, name)) for name in LEAF_CHOICES)
    spec = Spec(
        schema,
        loss.link,
        n_outputs,
        offset,
        needs_margin,
        problem.trees_per_round,
        params.n_jobs,
        choices,
    )
    labels = tuple(
        (name, ("loss", *(metric.label for metric in scoring.metrics))) for name in evals
    )
    shift = as_real(scoring.shift.scores)
    return Setup(*jax.device_put((problem, state)), rates, intercept, shift, spec, labels)


def _identify_rows(objective: Objective, bins: Bins, data: Data) -> Objective:
    if not objective.coupled:
        return objective
    y = np.zeros(len(data)) if data.y is None else data.y
    y = pad_rows(as_real(y).reshape(len(data), -1), data.padded_rows)
    return replace(objective, identity=row_identities(bins, y))


def _standardise(data: Data, schema: Schema, params: Params) -> tuple[Columns, Design]:
    check_linear(schema, params)
    X = data.features[0] if params.init_model is None else data.aligned(schema)
    columns = measure_columns(X, data.weight)
    return columns, make_design(X, columns, data.padded_rows)


def _start_linear(columns: Columns, earlier: Any, intercept: Any) -> tuple[Descent, Any]:
    """The first coefficients, and the intercept about the centre of these rows."""
    if earlier is None:
        return start_descent(as_real(np.zeros((len(intercept), len(columns.scale) + 1)))), intercept
    coef = as_real(earlier.linear.coef * columns.scale)
    moved = earlier.linear.coef @ (columns.centre - earlier.linear.centre)
    return start_descent(pad_rows(coef.T, len(coef.T) + 1, 0).T), as_real(intercept + moved)


def count_outputs(loss: Loss, data: Data) -> int | None:
    count: Any = loss.n_outputs
    y: Any = data.y
    if loss.check is not None and not is_traced(data.y):
        if data.y is None:
            raise ValueError("This loss needs targets: pass y.")
        loss.check(data.y)
    try:
        n_outputs = count(y) if callable(count) else count
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError):
        raise TypeError(
            "This loss counts its outputs from y, which is traced. State the number: "
            "dataclasses.replace(loss, n_outputs=K)."
        ) from None
    if n_outputs is not None and n_outputs > MAX_OUTPUTS:
        raise ValueError(
            f"The loss has {n_outputs:,} outputs, and the limit is {MAX_OUTPUTS:,}. "
            "Are the labels 0, 1, 2, ...?"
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
    key = max_bin, type(kernels), schema, data.padded_rows
    if key in data.bins:
        return data.bins[key]
    X = data.features[0] if params.init_model is None else data.aligned(schema)
    arguments = X, schema, max_bin, kernels, thread_count(params.n_jobs), data.padded_rows
    if is_traced(X):
        return make_bins(*arguments)
    with jax.ensure_compile_time_eval():  # so that what is kept belongs to no transformation
        data.bins[key] = make_bins(*arguments)
    return data.bins[key]
