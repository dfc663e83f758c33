"""Everything before the first round: bind the loss, bin the table and find the intercept."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxboost.boosting import evaluation, validation
from jaxboost.boosting.contract import Record
from jaxboost.boosting.evaluation import Scorer, Scoring
from jaxboost.boosting.inputs import (
    features_to_walk,
    place_fit,
    read_rates,
    sampling_ids,
    training_features,
)
from jaxboost.boosting.linear import DesignMatrix, make_design_matrix, start_descent
from jaxboost.boosting.state import Problem, State
from jaxboost.boosting.training import Setup, Training
from jaxboost.config import LEAF_CHOICES, Params
from jaxboost.data.bins import Bins
from jaxboost.data.dataset import Data
from jaxboost.distributed import mesh as meshes
from jaxboost.kernels import choose_kernels
from jaxboost.losses.loss import Loss
from jaxboost.model.frozen_link import freeze, trace_link
from jaxboost.model.model import Model
from jaxboost.model.spec import Spec, margin_rows
from jaxboost.objective import checks
from jaxboost.objective.bind import bind
from jaxboost.objective.centring import Shift
from jaxboost.objective.intercept import choose_intercept, choose_perturbation
from jaxboost.objective.loss_params import Learned, read_loss_params, start_learning
from jaxboost.objective.objective import perturb, row_identities
from jaxboost.runtime.arrays import as_real, device_put, numpy_for, pad_rows, real_dtype
from jaxboost.runtime.cached_jit import guard_memory_maps
from jaxboost.runtime.devices import gather, spans_processes
from jaxboost.tree.constraints import read_constraints
from jaxboost.tree.regularisation import summarise_weights


def init(
    loss: Loss, data: Data, evals: dict[str, Data], params: Params, fixed: Model | None = None
) -> Training:
    """With a `fixed` model, the rounds keep its splits and its `loss_params`."""
    guard_memory_maps()
    validation.check_combination(loss, data, evals, params)
    placement, earlier = place_fit(data, evals, params), params.init_model
    with placement.active():
        data = meshes.whole_rows(data, placement.mesh)
        evals = {name: meshes.whole_rows(rows, placement.mesh) for name, rows in evals.items()}
        n_outputs = validation.count_outputs(loss, data)
        if params.scale_pos_weight is not None:
            validation.check_binary_labels(data)
            data = data.weigh_positives(params.scale_pos_weight)
        if earlier is not None:
            validation.check_init_model(earlier, data, n_outputs, params)
        k, first_round = n_outputs or 1, 0 if earlier is None else int(earlier.best_iteration) + 1
        rates = read_rates(params.learning_rate, first_round, params.n_estimators, k)

        own = read_loss_params(validation.first_loss_params(params, fixed))
        metrics = evaluation.read_metrics(params.eval_metric, loss) if evals else []
        asked = params.eval_metric is not None
        shift, metrics = evaluation.centre_targets(loss, metrics, asked, data, n_outputs, own)
        scoring, known = Scoring(loss, metrics, n_outputs, own, shift), earlier or fixed
        spec = Spec(
            schema=data.features[1] if known is None else known.spec.schema,
            link=freeze(loss.link, n_outputs, data.extras, own),
            n_outputs=n_outputs,
            offset=tuple(shift.offset.tolist()),
            needs_margin=data.base_margin is not None,
            trees_per_round=params.trees_per_round(k),
            n_jobs=params.n_jobs,
            choices=tuple((name, getattr(params, name)) for name in LEAF_CHOICES),
        )
        names = tuple(evals), ("loss", *(metric.label for metric in metrics))
        moved = as_real(shift.taken(shift.scores, data)), bool(shift.y.any())
        setup = Setup(params, spec, placement, len(data), first_round, *names, *moved)

        problem = _pose(setup, scoring, data, fixed)
        state, added, intercept = _start(setup, scoring, problem, data)
        evaluation.check_digits(scoring._replace(metrics=[]), data, state.scores)
        for name, rows in evals.items():
            with evaluation.naming_set(name):
                validation.check_eval_set(scoring, rows, data)
                problem, state = _add_eval_set(setup, scoring, problem, state, rows, added)

        put, place = placement.put, None
        if (mesh := placement.mesh) is None:
            problem, state = put((problem, state))
        else:
            put, place = partial(meshes.put_own, mesh), meshes.shard_rows(data, mesh).place
            problem, state = _shard(problem, state, data, list(evals.values()), mesh)
        # The optimiser is traced on the final shapes.
        objective = replace(problem.objective, params=device_put(own))
        update, learned = put(start_learning(params.optimizer, objective, state.scores))
        problem = replace(problem, update_loss_params=None if fixed else update)
        state = state._replace(learned=learned)
        return Training(problem, state, rates, intercept, state.parameters, put(place), setup)


def _pose(setup: Setup, scoring: Scoring, data: Data, fixed: Model | None) -> Problem:
    """The problem of the training rows, with no evaluation set yet."""
    (loss, _, n_outputs, own, shift), params, placement = scoring, setup.params, setup.placement
    objective = bind(loss, shift.apply(data), n_outputs, data.padded_rows, own)
    if loss.link is not None:  # a mistake in it should show before training, not after
        raw = np.zeros((1, n_outputs) if n_outputs else 1, real_dtype())
        trace_link(loss.link, raw, data.extras, own)
    given = params.monotone_constraints, params.interaction_constraints
    constraints = read_constraints(*given, setup.spec.schema, n_outputs or 1)
    if fixed is not None:
        constraints = validation.check_fixed_model(fixed, n_outputs, constraints)
    choice = params.kernels, params.n_jobs, placement.platform
    if placement.mesh is None:
        kernels = choose_kernels(*choice)
    else:
        kernels = meshes.sharded_kernels(*choice, placement.mesh)
    X = training_features(setup, data, kernels, fixed)
    if isinstance(X, Bins):
        validation.check_tree_memory(params, X, n_outputs or 1)
    if isinstance(X, Bins) and objective.coupled:
        y = as_real(np.zeros(len(data)) if data.y is None else data.y).reshape(len(data), -1)
        if placement.mesh is None:
            identity = row_identities(X, pad_rows(y, data.padded_rows))
        else:
            identity = pad_rows(meshes.identify_shards(kernels, X, y, data), data.padded_rows)
        objective = replace(objective, identity=identity)
    weights = summarise_weights(None if data.weight is None else objective.weight, len(data))
    group = sampling_ids(data, params)
    return Problem(objective, X, weights, group, constraints, params, kernels)


def _margins(data: Data, shift: Shift, earlier: Model | None) -> Float[Array, "k n"]:
    """The given part of the raw scores: the margin, and an earlier model. `data` is unshifted."""
    k = len(shift.scores)
    if earlier is not None:
        scores = data.map_rows(earlier.predict_raw)
        scores = numpy_for(scores).asarray(scores).reshape(len(data), k)
        scores = scores - shift.taken(shift.scores, data)
    elif data.base_margin is not None:
        scores = margin_rows(data.base_margin, k).T - shift.taken(shift.margin, data)
    else:
        return as_real(np.zeros((k, data.padded_rows), real_dtype()))
    return pad_rows(as_real(scores), data.padded_rows).T


def _start(
    setup: Setup, scoring: Scoring, problem: Problem, data: Data
) -> tuple[State, Float[Array, " k"], Float[Array, " k"]]:
    """The first state of the training rows, what it adds to their margins, and the intercept."""
    params, earlier, shift = setup.params, setup.params.init_model, scoring.shift
    objective, margin = device_put((problem.objective, _margins(data, shift, earlier)))
    if earlier is None:
        intercept = choose_intercept(scoring.loss, params, objective, margin, data, shift)
        if spans_processes(params.mesh):  # unlike processors may round differently
            intercept = gather(params.mesh, np.asarray(intercept))[0]
        added = intercept
    else:  # the margins hold that model already
        added = as_real(np.zeros(len(margin)))
        intercept = as_real(earlier.intercept + (np.array(earlier.spec.offset) - shift.offset))
    scores = first = checks.moved_by(margin, added)

    # Check the loss where the first round will differentiate it.
    perturbation, descent = choose_perturbation(objective, scores), None
    if objective.coupled:
        first = perturb(scores, perturbation, objective.identity, params.random_state)
    checks.check_start(objective, first, data)
    if params.step == "newton":
        checks.check_newton(objective, first)
    intercept = checks.nan_if_broken(objective, first, intercept)
    if isinstance(X := problem.features, DesignMatrix):
        descent, intercept = start_descent(X.columns, getattr(earlier, "linear", None), intercept)
    record = Record.empty(len(scores), real_dtype())
    if earlier is not None and (stored := earlier.settings.get("record")) is not None:
        record = record.resume(stored, checks.total_loss(objective, scores))
    stopping = evaluation.start_stopping(scoring.metrics, params, setup.first_round)
    rest = record, perturbation, stopping, Learned(None, None), descent
    return State(np.array(setup.first_round, np.int32), scores, (), *rest), added, intercept


def _add_eval_set(
    setup: Setup, scoring: Scoring, problem: Problem, state: State, rows: Data, added: Array
) -> tuple[Problem, State]:
    (loss, metrics, n_outputs, own, shift), schema = scoring, setup.spec.schema
    if isinstance(X := problem.features, DesignMatrix):
        X = make_design_matrix(rows.aligned(schema), X.columns, rows.padded_rows)
    else:
        X = features_to_walk(rows, schema, setup.placement)
    scorer = evaluation.make_scorer(loss, metrics, shift.apply(rows), n_outputs, own)
    scores = checks.moved_by(_margins(rows, shift, setup.params.init_model), added)
    checks.check_start(scorer.objective, scores, rows, training=False)
    evaluation.check_digits(scoring, rows, scores)
    problem = replace(problem, eval_features=(*problem.eval_features, X))
    problem = replace(problem, scorers=(*problem.scorers, scorer))
    return problem, state._replace(eval_scores=(*state.eval_scores, scores))


def _shard(
    problem: Problem, state: State, data: Data, evals: list[Data], mesh: Any
) -> tuple[Problem, State]:
    """A fit that was set up in input order, over a mesh. The features are there already."""
    shards, *sets = (meshes.shard_rows(rows, mesh) for rows in (data, *evals))

    def shard_scorer(scorer: Scorer, own: meshes.Shards) -> Scorer:
        rest = scorer.metrics, pad_rows(own.place, len(scorer.objective.weight))
        return Scorer(meshes.shard_objective(scorer.objective, own), *meshes.put_own(mesh, rest))

    drawn_by = np.arange(len(data), dtype=np.int32) if problem.group is None else problem.group
    problem = meshes.with_rest_whole(
        problem,
        mesh,
        features=problem.features,
        eval_features=problem.eval_features,
        objective=meshes.shard_objective(problem.objective, shards),
        group=None if problem.params.subsample is None else shards.arrange(drawn_by),
        scorers=tuple(map(shard_scorer, problem.scorers, sets)),
    )
    scores = shards.arrange(state.scores, 1)
    others = tuple(own.arrange(a, 1) for own, a in zip(sets, state.eval_scores, strict=True))
    return problem, meshes.with_rest_whole(state, mesh, scores=scores, eval_scores=others)
