"""Asking the core for trees: the start, a run of rounds, or one round on given derivatives."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxboost.boosting.fit import record_rounds
from jaxboost.boosting.record import Record
from jaxboost.boosting.setup import count_outputs, set_up
from jaxboost.config import read_params
from jaxboost.kernels.forest import concatenate
from jaxboost.losses import Loss
from jaxboost.losses.checks import count_columns
from jaxboost.model.linear import no_trees
from jaxboost.model.model import Model
from jaxboost.model.spec import Spec
from jaxboost.pytrees import as_real, real_dtype
from jaxboost.steps.binding import bind
from jaxboost.steps.curvature import derivatives
from jaxboost.xgb.derivatives import parabola
from jaxboost.xgb.dmatrix import DMatrix
from jaxboost.xgb.evaluation import Scores, name_columns
from jaxboost.xgb.metrics import read_metrics
from jaxboost.xgb.objectives import Objective
from jaxboost.xgb.params import for_fit
from jaxboost.xgb.prediction import with_forest
from jaxboost.xgb.rows import Rows
from jaxboost.xgb.thresholds import with_xgboost_thresholds


def labelled(matrix: DMatrix, rows: Rows, objective: Objective, **parts: Any) -> Rows:
    if matrix.label is None:
        raise ValueError("This DMatrix has no labels. Pass label= to it.")
    group = matrix.row_group()
    if group is None and objective.loss.scope == "group":
        group = np.zeros(len(rows), int)
    return rows.with_parts(y=matrix.label, weight=matrix.row_weight(), group=group, **parts)


def training_rows(matrix: DMatrix, rows: Rows, objective: Objective, **parts: Any) -> Rows:
    rows = labelled(matrix, rows, objective, **parts)
    factor = objective.settings.get("scale_pos_weight", 1)
    if factor != 1:
        if np.asarray(rows.y).ndim > 1:
            raise ValueError("scale_pos_weight needs one column of labels.")
        rows.weight = np.where(rows.y == 1, factor, 1) * (1 if rows.weight is None else rows.weight)
    if objective.section == "lambdarank_param" and matrix.weight is not None:
        rows.weight = rows.weight / matrix.weight.mean()
    if objective.loss.scope != "group":
        rows.group = None
    return rows


def empty_model(
    params: dict[str, Any], objective: Objective, dtrain: DMatrix, estimate: bool
) -> Model:
    """No trees yet. Without `estimate`, as for a callback, the default `base_score` is 0.5."""
    rows = dtrain.rows(dtrain.schema)
    n_outputs: Any = objective.loss.n_outputs
    if estimate:
        rows = training_rows(dtrain, rows, objective)
        n_outputs = count_outputs(objective.loss, rows)
    elif not isinstance(n_outputs, int):
        n_outputs = None if dtrain.label is None else count_columns(dtrain.label)
    if not len(rows):
        raise ValueError("dtrain has no rows. Training needs at least one.")
    if "base_score" in params or not estimate:
        start = objective.to_raw(params.get("base_score", 0.5))
    else:
        start = _estimate_start(objective, rows, n_outputs)
    k, options = n_outputs or 1, read_params(for_fit(params, dtrain.num_col(), True))
    if np.size(start) not in (1, k):
        raise ValueError(f"base_score must be one number, or one for each of the {k} outputs.")
    width = k if options.multi_strategy == "multi_output_tree" else 1
    trees = options.num_parallel_tree * k // width
    spec = Spec(dtrain.schema, objective.loss.link, n_outputs, (0.0,) * k, False, trees)
    intercept, spec = as_real(np.ravel(start) + np.zeros(k)), replace(spec, n_jobs=options.n_jobs)
    return Model(no_trees(width, real_dtype()), intercept, -1, {}, None, spec)


def _estimate_start(objective: Objective, rows: Rows, n_outputs: int | None) -> Any:
    if objective.start == "search":
        setup = set_up(objective.loss, rows, {}, read_params({}))
        return np.asarray(setup.intercept) + setup.spec.offset
    if objective.start == "newton":
        bound = bind(objective.loss, rows, n_outputs, rows.padded_rows)
        return _newton_step(bound, as_real(np.zeros((n_outputs or 1, rows.padded_rows))))
    return objective.start(rows.y, rows.weight)


@jax.jit
def _newton_step(bound: Any, scores: Any) -> Any:
    g, h = derivatives(bound, scores, exact=True)
    return -g.sum(axis=1) / jnp.maximum(h.sum(axis=1), 1e-6)


def grow(
    model: Model,
    params: dict[str, Any],
    objective: Objective,
    rows: Rows,
    evals: dict[str, Rows],
    rates: Float[np.ndarray, " rounds"],
) -> Iterator[tuple[Callable[[], Model], Scores]]:
    """After each round, a way to get the model, and the scores. Margins hold the model so far."""
    loss, metrics = objective.loss, read_metrics(params, objective)
    exact = objective.name is not None and not objective.kinked
    options = for_fit(params, rows.X.shape[1], absolute=objective.name is not None)
    options |= {"step": "newton" if exact else "auto", "eval_metric": metrics}
    if objective.name:
        options["hessian"] = "diagonal"
    if objective.name == "count:poisson":
        options |= objective.settings
    if objective.kinked:
        loss, options = _in_units_of_labels(loss, rows, options)
    record = _start(model, loss, rows, evals, options, rates)
    columns = name_columns(params, objective, metrics).items()
    rounds = (values for chunk in record_rounds(record, rows) for values in chunk.tolist())
    for count, values in enumerate(rounds, 1):
        scores = {name: {key: values[i][j] for key, j in columns} for i, name in enumerate(evals)}
        yield partial(_extended, model, record, count), scores


def grow_once(
    model: Model, params: dict[str, Any], rows: Rows, grad: Any, hess: Any, rate: float
) -> Model:
    """A round on a callback's derivatives, which runs on the host and so cannot be in the loop."""
    k = model.spec.n_outputs
    shape = (len(rows), k) if k else (len(rows),)
    if not np.size(grad) == np.size(hess) == np.prod(shape):
        raise ValueError(
            f"The gradient and the Hessian must have shape {shape}, "
            f"not {np.shape(grad)} and {np.shape(hess)}."
        )
    extras = {"grad": grad, "hess": hess}
    extras = {name: np.asarray(a, real_dtype()).reshape(shape) for name, a in extras.items()}
    if not all(np.isfinite(a).all() for a in extras.values()):
        raise ValueError("The objective gave a gradient or a Hessian that is NaN or infinite.")
    options = for_fit(params, rows.X.shape[1], True) | {"step": "newton", "hessian": "diagonal"}
    rows = rows.with_parts(extras=extras)
    record = _start(model, Loss(parabola, k), rows, {}, options, np.array([rate]))
    list(record_rounds(record, rows))
    return _extended(model, record, 1)


def _in_units_of_labels(
    loss: Loss, rows: Rows, options: dict[str, Any]
) -> tuple[Loss, dict[str, Any]]:
    """Each row gets a curvature of 1, as in XGBoost, so that the penalties count rows.

    Slopes of the labels' size then make the Newton step a fair start for the search.
    """
    y = np.asarray(rows.y)
    unit = np.abs(y - np.median(y, axis=0)).mean() or 1.0
    factor, fn = as_real([unit]), loss.fn  # an array, so that a new unit does not recompile
    scaled = replace(
        loss,
        fn=lambda pred, y: factor * fn(pred, y),
        curvature=lambda pred, y: jnp.sum(pred**2) / 2,
    )
    powers = {"gamma": 2, "reg_alpha": 1}
    return scaled, options | {key: options.get(key, 0) * unit**p for key, p in powers.items()}


def _start(
    model: Model, loss: Loss, rows: Rows, evals: Any, options: dict[str, Any], rates: np.ndarray
) -> Record:
    fixed = {"n_estimators": len(rates), "learning_rate": rates[:, None], "base_score": 0.0}
    params = read_params(options | fixed)
    # The core counts this run's rounds from 0, and they must not repeat the earlier draws.
    seed = (int(params.random_state) + 0x9E3779B1 * model.n_rounds) % 2**32
    params = replace(params, random_state=np.uint32(seed))
    setup = set_up(loss, rows, evals, params)
    shape = setup.problem.leaf_width, setup.spec.trees_per_round
    if shape != (model.forest.nodes.value.shape[1], model.spec.trees_per_round):
        raise ValueError(
            "The model has other outputs, or another multi_strategy or num_parallel_tree. "
            "Use the same."
        )
    problem = with_xgboost_thresholds(setup.problem, rows, params.n_jobs)
    problem = replace(problem, group=None)  # XGBoost samples rows, even if they have groups
    return Record(replace(setup, problem=problem), params)


def _extended(model: Model, record: Record, count: int) -> Model:
    return with_forest(model, concatenate([model.forest, record.model(count).forest]))
