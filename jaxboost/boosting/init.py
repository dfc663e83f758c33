"""From what a user passes to `fit`, to what the compiled loop takes."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float

from jaxboost.boosting.design_matrix import (
    DesignMatrix,
    Standardisation,
    make_design_matrix,
    measure_columns,
)
from jaxboost.boosting.evaluation import (
    Best,
    Scorer,
    Stopping,
    centre_targets,
    make_scorer,
    naming_set,
    read_metrics,
)
from jaxboost.boosting.inputs import (
    features_to_walk,
    kernels_for,
    place_fit,
    read_rates,
    training_bins,
    whole_rows,
)
from jaxboost.boosting.linear import Descent, start_descent
from jaxboost.boosting.state import Problem, State
from jaxboost.boosting.validation import (
    check_combination,
    check_eval_set,
    check_fixed_model,
    check_init_model,
    check_linear,
    check_sizes,
    check_tree_memory,
    first_loss_params,
)
from jaxboost.config import LEAF_CHOICES, Params
from jaxboost.data.bins import Bins
from jaxboost.data.dataset import Data
from jaxboost.data.schema import Schema
from jaxboost.distributed.mesh import (
    Shards,
    identify_shards,
    in_input_order,
    put_own,
    shard_objective,
    shard_rows,
    with_rest_whole,
)
from jaxboost.losses.loss import Loss
from jaxboost.metrics import Metric
from jaxboost.model.model import Model
from jaxboost.model.predict import trace_link
from jaxboost.model.spec import Spec, margin_rows
from jaxboost.objective import checks, safeguards
from jaxboost.objective.bind import bind
from jaxboost.objective.centring import Shift
from jaxboost.objective.checks import moved_by
from jaxboost.objective.intercept import choose_intercept, choose_jitter
from jaxboost.objective.loss_params import Learned, read_loss_params, start_learning
from jaxboost.objective.objective import Objective, perturb, row_identities
from jaxboost.runtime.arrays import as_real, is_traced, pad_rows, real_dtype, static
from jaxboost.runtime.cached_jit import guard_memory_maps
from jaxboost.runtime.devices import Placement, gather, spans_processes
from jaxboost.tree.constraints import read_constraints


class Scoring(NamedTuple):
    """What turns any set of rows into an objective and its given scores."""

    loss: Loss
    metrics: list[Metric]
    n_outputs: int | None
    loss_params: Any
    earlier: Model | None
    shift: Shift

    def margins(self, rows: Data) -> Float[Array, "k n"]:
        return margins(rows, self.shift, self.earlier, rows.padded_rows)


@register_dataclass
@dataclass(frozen=True)
class Setup:
    """A fit before its first round.

    Attributes:
        rates: `(rounds, outputs)`.
        shift: `(outputs,)`, what centring the targets has taken from the scores.
        labels: Each evaluation set's name, and the names of its columns of `Outcome.values`.
        place: On a mesh, each input row's position.
    """

    problem: Problem
    state: State
    rates: Any
    intercept: Any
    shift: Any
    place: Any
    spec: Spec = static()
    labels: tuple[tuple[str, tuple[str, ...]], ...] = static()
    placement: Placement = static()

    def in_order(self, values: Float[Array, "... m"]) -> Float[Array, "... n"]:
        """Values that the loop holds for each training row, in input order. Padding may follow."""
        mesh = self.placement.mesh
        return values if mesh is None else in_input_order(values, self.place, mesh)


def set_up(
    loss: Loss, data: Data, evals: dict[str, Data], params: Params, fixed: Model | None = None
) -> Setup:
    """With the `fixed` splits of a model, X is read in its columns and is not binned."""
    guard_memory_maps()
    check_combination(loss, data, evals, params)
    placement, earlier = place_fit(data, evals, params), params.init_model
    with placement.active():
        data = whole_rows(data, placement)
        evals = {name: whole_rows(rows, placement) for name, rows in evals.items()}
        n_outputs, data = count_outputs(loss, data), _weigh_positives(data, params.scale_pos_weight)
        if earlier is not None:
            check_init_model(earlier, data, n_outputs, params)
        first_round = 0 if earlier is None else int(earlier.best_iteration) + 1
        rates = read_rates(params.learning_rate, first_round, params.n_estimators, n_outputs or 1)
        own = read_loss_params(first_loss_params(params, fixed))
        scoring = choose_scoring(loss, data, n_outputs, bool(evals), params, own)
        known = earlier or fixed
        schema = data.features[1] if known is None else known.spec.schema

        problem = _pose(scoring, data, schema, np.int32(first_round), params, fixed, placement)
        state, added, intercept = _start(problem, scoring, data, params)
        features, scorers, scores = bind_evals(
            scoring, evals, data, schema, problem.columns, added, placement
        )
        problem = replace(problem, eval_features=features, scorers=scorers)
        state = state._replace(eval_scores=scores)
        problem, state, place = _place(problem, state, data, evals, params, placement)

    names = ("loss", *(metric.label for metric in scoring.metrics))
    labels, shift = tuple((name, names) for name in evals), as_real(scoring.shift.scores)
    spec = _describe(problem, scoring, data, schema, params)
    return Setup(problem, state, rates, intercept, shift, place, spec, labels, placement)


def _pose(
    scoring: Scoring,
    data: Data,
    schema: Schema,
    first_round: Any,
    params: Params,
    fixed: Model | None,
    placement: Placement,
) -> Problem:
    """The problem of the training rows, with no evaluation set yet."""
    objective, k = bind_training(scoring, data), scoring.n_outputs or 1
    constraints = read_constraints(
        params.monotone_constraints, params.interaction_constraints, schema, k
    )
    if fixed is not None:
        constraints = check_fixed_model(fixed, scoring.n_outputs, constraints)
    kernels, bins, columns, design = kernels_for(params, placement), None, None, None
    if params.booster == "gblinear":
        columns, design = _standardise(data, schema, params)
    elif fixed is None:
        bins = training_bins(data, schema, params, kernels, placement)
        check_tree_memory(params, bins, k)
        if objective.coupled:
            objective = replace(objective, identity=_identify_rows(bins, data, kernels, placement))
    return Problem(
        bins=bins,
        objective=objective,
        n_rows=as_real(len(data) if data.weight is None else (objective.weight > 0).sum()),
        group=None if data.group is None else pad_rows(data.group, data.padded_rows),
        constraints=constraints,
        eval_features=(),
        scorers=(),
        stopping=read_stopping(scoring.metrics, params),
        first_round=first_round,
        params=params,
        kernels=kernels,
        n_outputs=k,
        columns=columns,
        design=design,
    )


def _start(
    problem: Problem, scoring: Scoring, data: Data, params: Params
) -> tuple[State, Float[Array, " k"], Float[Array, " k"]]:
    """The first state of the training rows, what it adds to their margins, and the intercept."""
    objective, margin = jax.device_put((problem.objective, scoring.margins(data)))
    added, intercept = choose_start(scoring, objective, margin, data, params)
    scores, descent = moved_by(margin, added), None
    jitter, intercept = check_first_round(objective, scores, intercept, data, params)
    if problem.columns is not None:
        descent, intercept = _start_linear(problem.columns, params.init_model, intercept)
    first, k = problem.first_round, problem.n_outputs
    guards, best = safeguards.unmeasured(k, real_dtype()), Best(as_real(np.inf), first - 1)
    peak, learned = as_real(np.zeros(k)), Learned(None, None)
    return State(first, scores, (), guards, peak, jitter, best, learned, descent), added, intercept


def _place(
    problem: Problem,
    state: State,
    data: Data,
    evals: dict[str, Data],
    params: Params,
    placement: Placement,
) -> tuple[Problem, State, Any]:
    """Both where they will run, and `Setup.place`. The optimiser is traced on the final shapes."""
    put, place, mesh, own = placement.put, None, placement.mesh, problem.objective.params
    if mesh is None:
        problem, state = put((problem, state))
    else:
        put, place = partial(put_own, mesh), shard_rows(data, mesh).place
        problem, state = shard_fit(problem, state, data, list(evals.values()), mesh)
    objective = replace(problem.objective, params=jax.device_put(own))
    update, learned = put(start_learning(params.optimizer, objective, state.scores))
    return replace(problem, update=update), state._replace(learned=learned), put(place)


def _describe(
    problem: Problem, scoring: Scoring, data: Data, schema: Schema, params: Params
) -> Spec:
    return Spec(
        schema,
        scoring.loss.link,
        scoring.n_outputs,
        tuple(scoring.shift.offset.tolist()),
        data.base_margin is not None,
        problem.trees_per_round,
        params.n_jobs,
        tuple((name, getattr(params, name)) for name in LEAF_CHOICES),
    )


def _identify_rows(bins: Bins, data: Data, kernels: Any, placement: Placement) -> Any:
    y = as_real(np.zeros(len(data)) if data.y is None else data.y).reshape(len(data), -1)
    if placement.mesh is None:
        return row_identities(bins, pad_rows(y, data.padded_rows))
    identity = identify_shards(kernels, bins, y, shard_rows(data, placement.mesh))
    return pad_rows(identity, data.padded_rows)


def _standardise(
    data: Data, schema: Schema, params: Params
) -> tuple[Standardisation, DesignMatrix]:
    check_linear(schema, params)
    X = data.features[0] if params.init_model is None else data.aligned(schema)
    columns = measure_columns(X, data.weight)
    return columns, make_design_matrix(X, columns, data.padded_rows)


def _start_linear(columns: Standardisation, earlier: Any, intercept: Any) -> tuple[Descent, Any]:
    """The first coefficients, and the intercept about the centre of these rows."""
    if earlier is None:
        return start_descent(as_real(np.zeros((len(intercept), len(columns.scale) + 1)))), intercept
    coef = as_real(earlier.linear.coef * columns.scale)
    moved = (earlier.linear.coef * (columns.centre - earlier.linear.centre)).sum(axis=-1)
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
    check_sizes(data, int(n_outputs or 1))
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
    intercept = choose_intercept(
        scoring.loss, params.base_score, objective, margin, data, shift, params.random_state
    )
    if spans_processes(params.mesh):  # unlike processors may round differently
        intercept = gather(params.mesh, np.asarray(intercept))[0]
    return intercept, intercept


def check_first_round(
    objective: Objective, scores: Array, intercept: Array, data: Data, params: Params
) -> tuple[Array, Array]:
    """Check the loss where the first round will differentiate it. Returns jitter and intercept."""
    jitter = choose_jitter(objective, scores)
    if objective.coupled:
        scores = perturb(scores, jitter, objective.identity, params.random_state)
    checks.check_start(objective, scores, data)
    if params.step == "newton":
        checks.check_newton(objective, scores)
    return jitter, checks.nan_if_broken(objective, scores, intercept)


def bind_evals(
    scoring: Scoring,
    evals: dict[str, Data],
    training: Data,
    schema: Schema,
    columns: Standardisation | None,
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
                else make_design_matrix(rows.aligned(schema), columns, rows.padded_rows)
            )
            scorers.append(make_scorer(loss, metrics, shift.apply(rows), n_outputs, loss_params))
            scores.append(moved_by(scoring.margins(rows), added))
            checks.check_start(scorers[-1].objective, scores[-1], rows, training=False)
    return tuple(features), tuple(scorers), tuple(scores)


def read_stopping(metrics: list[Metric], params: Params) -> Stopping:
    watched = len(metrics) if params.eval_metric is not None else 0
    sign = -1 if watched and metrics[-1].maximize else 1
    patience = params.early_stopping_rounds or 2**31 - 1
    return Stopping(*jax.device_put((np.int32(watched), as_real(sign), np.int32(patience))))


def margins(data: Data, shift: Shift, init_model: Model | None, size: int) -> Float[Array, "k n"]:
    """The given part of the raw scores: the margin, and an earlier model. `data` is unshifted."""
    k = len(shift.scores)
    if init_model is not None:
        scores = data.map_rows(init_model.predict_raw)
        scores = (scores if is_traced(scores) else np.asarray(scores)).reshape(len(data), k)
        scores = scores - shift.scores
    elif data.base_margin is not None:
        scores = margin_rows(data.base_margin, k).T - shift.margin
    else:
        return as_real(np.zeros((k, size), real_dtype()))
    return pad_rows(as_real(scores), size).T


def shard_fit(
    problem: Problem, state: State, data: Data, evals: list[Data], mesh: Mesh
) -> tuple[Problem, State]:
    """The bins and the evaluation sets' features are on the mesh already."""
    shards, sets = shard_rows(data, mesh), [shard_rows(rows, mesh) for rows in evals]
    drawn_by = np.arange(len(data), dtype=np.int32) if problem.group is None else problem.group
    problem = with_rest_whole(
        problem,
        mesh,
        bins=problem.bins,
        eval_features=problem.eval_features,
        objective=shard_objective(problem.objective, shards),
        group=None if problem.params.subsample is None else shards.arrange(drawn_by),
        scorers=tuple(map(_shard_scorer, problem.scorers, sets)),
    )
    scores, *others = (
        own.arrange(values, 1)
        for own, values in zip([shards, *sets], [state.scores, *state.eval_scores], strict=True)
    )
    return problem, with_rest_whole(state, mesh, scores=scores, eval_scores=tuple(others))


def _shard_scorer(scorer: Scorer, shards: Shards) -> Scorer:
    place = pad_rows(shards.place, len(scorer.objective.weight))
    metrics, place = put_own(shards.mesh, (scorer.metrics, place))
    return Scorer(shard_objective(scorer.objective, shards), metrics, place)
