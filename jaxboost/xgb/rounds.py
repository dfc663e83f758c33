"""Asking the core for trees: the start, a run of rounds, or one round on given derivatives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxboost.boosting.fit import run_in_chunks
from jaxboost.boosting.init import init
from jaxboost.boosting.inputs import read_rates
from jaxboost.boosting.state import Problem
from jaxboost.boosting.training import Training
from jaxboost.boosting.validation import check_same_layout, count_outputs
from jaxboost.config import read_params
from jaxboost.data.bins import Bins
from jaxboost.data.floats import checksum
from jaxboost.losses import Loss
from jaxboost.losses.checks import count_columns
from jaxboost.model.frozen_link import freeze
from jaxboost.model.model import Model
from jaxboost.model.spec import Spec
from jaxboost.objective.bind import bind
from jaxboost.objective.checks import check_newton, total_loss
from jaxboost.objective.derivatives import differentiate
from jaxboost.runtime.arrays import as_real, pad_rows, read_only, real_dtype, require
from jaxboost.runtime.forks import refuse_after_fork
from jaxboost.runtime.numba_jit import U, entry
from jaxboost.runtime.threads import in_threads, thread_count
from jaxboost.runtime.wide import Wide
from jaxboost.tree.forest import Forest, compact, concatenate, no_trees
from jaxboost.tree.protocol import Kernels, Splits
from jaxboost.tree.structure import parts_only_missing
from jaxboost.xgb.dmatrix import DMatrix, Rows
from jaxboost.xgb.metrics import Scores, name_columns, read_metrics
from jaxboost.xgb.objectives import XGBObjective, parabola
from jaxboost.xgb.params import for_fit
from jaxboost.xgb.prediction import with_forest

_BATCH_CELLS = 1 << 20


def labelled(matrix: DMatrix, rows: Rows, objective: XGBObjective, **parts: Any) -> Rows:
    if matrix.label is None:
        raise ValueError("This DMatrix has no labels. Pass label= to it.")
    group = matrix.row_group()
    if group is None and objective.loss.scope == "group":
        group = np.zeros(len(rows), int)
    return rows.with_parts(y=matrix.label, weight=matrix.row_weight(), group=group, **parts)


def training_rows(matrix: DMatrix, rows: Rows, objective: XGBObjective, **parts: Any) -> Rows:
    rows = labelled(matrix, rows, objective, **parts)
    factor = objective.settings.get("scale_pos_weight", 1)
    if factor != 1:
        require(np.asarray(rows.y).ndim == 1, "scale_pos_weight needs one column of labels.")
        rows = rows.weigh_positives(factor)
    if objective.section == "lambdarank_param" and matrix.weight is not None:
        rows.weight = rows.weight / matrix.weight.mean()
    if objective.loss.scope != "group":
        rows.group = None
    return rows


def empty_model(
    params: dict[str, Any], objective: XGBObjective, dtrain: DMatrix, estimate: bool
) -> Model:
    """No trees yet. Without `estimate`, as for a callback, the default `base_score` is 0.5."""
    refuse_after_fork()
    rows = dtrain.rows(dtrain.schema)
    n_outputs: Any = objective.loss.n_outputs
    if estimate:
        rows = training_rows(dtrain, rows, objective)
        n_outputs = count_outputs(objective.loss, rows)
    elif not isinstance(n_outputs, int):
        n_outputs = None if dtrain.label is None else count_columns(dtrain.label)
    require(len(rows), "dtrain has no rows. Training needs at least one.")
    if "base_score" in params or not estimate:
        start = objective.to_raw(params.get("base_score", 0.5))
    else:
        start = _estimate_start(objective, rows, n_outputs)
    k, options = n_outputs or 1, read_params(for_fit(params, dtrain.num_col(), True))
    if np.size(start) not in (1, k):
        raise ValueError(f"base_score must be one number, or one for each of the {k} outputs.")
    width, trees = options.leaf_width(k), options.trees_per_round(k)
    link = freeze(objective.loss.link, n_outputs, {}, None)
    spec = Spec(dtrain.schema, link, n_outputs, (0.0,) * k, False, trees)
    intercept, spec = as_real(np.ravel(start) + np.zeros(k)), replace(spec, n_jobs=options.n_jobs)
    return Model(no_trees(width, real_dtype()), intercept, -1, {}, None, spec)


def _estimate_start(objective: XGBObjective, rows: Rows, n_outputs: int | None) -> Any:
    if objective.start == "search":
        training = init(objective.loss, rows, {}, read_params({}))
        return np.asarray(training.intercept) + training.setup.spec.offset
    if isinstance(objective.start, str):  # "newton"
        bound = bind(objective.loss, rows, n_outputs, rows.padded_rows)
        return _newton_step(bound, as_real(np.zeros((n_outputs or 1, rows.padded_rows))))
    return objective.start(rows.y, rows.weight)


@jax.jit
def _newton_step(bound: Any, scores: Any) -> Any:
    g, h = differentiate(bound, scores, exact=True)
    return -g.sum(axis=1) / jnp.maximum(h.sum(axis=1), 1e-6)


def grow(
    model: Model,
    params: dict[str, Any],
    objective: XGBObjective,
    rows: Rows,
    evals: dict[str, Rows],
    rates: Float[np.ndarray, " rounds"],
) -> Iterator[tuple[Callable[[], Model], Scores]]:
    """After each round, a way to get the model, and the scores. Margins hold the model so far."""
    loss, metrics = objective.loss, read_metrics(params, objective)
    options = for_fit(params, rows.X.shape[1], absolute=objective.name is not None)
    options |= {"step": "newton" if objective.name else "auto", "eval_metric": metrics}
    if objective.name:
        options["hessian"] = "diagonal"
    if objective.name == "count:poisson":
        options |= objective.settings
    training = _resumed(_start(model, loss, rows, evals, options), model, rates)
    columns, n_rounds = name_columns(params, objective, metrics).items(), model.n_rounds
    forests = [model.forest]
    for _, chunk in run_in_chunks(training, rows):
        forests.append(chunk.trees)
        for values, record in zip(chunk.values.tolist(), np.asarray(chunk.record), strict=True):
            n_rounds, sets = n_rounds + 1, zip(evals, values, strict=True)
            scores = {name: {key: own[j] for key, j in columns} for name, own in sets}
            yield partial(_extended, model, forests, n_rounds, record), scores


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
    # Only the derivatives and the rate differ from round to round, so the rows keep the set-up.
    key = repr(options | {"learning_rate": None}), k, real_dtype()
    if rows.bins.get("callback", [None])[0] != key:
        rows.bins["callback"] = key, _start(model, Loss(parabola, k), rows, {}, options)
    training = _resumed(rows.bins["callback"][1], model, np.array([rate]))
    objective, put = training.problem.objective, training.setup.placement.put
    inputs = put({name: pad_rows(a, rows.padded_rows) for name, a in extras.items()})
    batches = (objective.batches[0]._replace(inputs=inputs | {"y": None}),)
    problem = replace(training.problem, objective=replace(objective, batches=batches))
    check_newton(problem.objective, training.state.scores)
    ((_, chunk),) = run_in_chunks(replace(training, problem=problem), rows)
    return with_forest(model, concatenate([model.forest, chunk.trees]))


def _start(model: Model, loss: Loss, rows: Rows, evals: Any, options: dict[str, Any]) -> Training:
    params = read_params(options | {"learning_rate": 0.0, "base_score": 0.0})
    training = init(loss, rows, evals, params)
    if len(training.intercept) != len(model.intercept):
        raise ValueError("The model has other outputs than this objective. Use the same.")
    problem = with_xgboost_thresholds(training.problem, rows, params.n_jobs)
    return replace(training, problem=replace(problem, group=None))  # XGBoost samples single rows


def _resumed(training: Training, model: Model, rates: Float[np.ndarray, " rounds"]) -> Training:
    """Count rounds on from the model's, as the core keys its draws by that count."""
    check_same_layout("The model", model, training.setup.params)
    first = training.setup.placement.put(np.array(model.n_rounds, np.int32))
    rates = read_rates(rates[:, None], 0, len(rates), len(model.intercept))
    state = training.state._replace(round=first)
    if (
        training.setup.params.step == "auto"
        and (stored := model.settings.get("record")) is not None
    ):
        loss = total_loss(training.problem.objective, state.scores)
        record = state.record.resume(stored, loss)
        state = state._replace(record=training.setup.placement.put(record))
    return replace(training, state=state, rates=rates)


def _extended(model: Model, forests: list[Forest], n_rounds: int, record: np.ndarray) -> Model:
    model = replace(model, settings={"record": record})
    return with_forest(model, compact(concatenate(forests), n_rounds * model.spec.trees_per_round))


def with_xgboost_thresholds(problem: Problem, rows: Rows, n_jobs: int | None) -> Problem:
    """Put thresholds, and missing values that training never met, where XGBoost does.

    Neither moves a row that a tree was grown on. `fit` cuts midway through the gap that a node's
    rows leave. XGBoost cuts at a training value, and sends that value right.
    """
    bins: Any = problem.features
    method = problem.params.tree_method
    if method == "exact":  # midpoints in both
        return problem
    key = "upper edges", method, problem.params.max_bin
    counted, threads = rows.counted, thread_count(n_jobs)
    make = lambda: jax.device_put(_upper_edges(_only_counted(rows.X, counted), bins, threads))
    layout = bins.layout._replace(edges=rows.bins.get_or_make(key, checksum(counted), make))
    kernels: Any = _FirstCut(problem.kernels)
    return replace(problem, features=replace(bins, layout=layout), kernels=kernels)


def _only_counted(X: Any, counted: Bool[np.ndarray, " n"] | None) -> Any:
    """With NaN in the rows of weight zero, whose values XGBoost never cuts at."""
    if counted is None:
        return X
    if isinstance(X, np.ndarray):
        return np.where(counted[:, None], X, np.nan)
    X = X.copy()
    X.data[~np.repeat(counted, np.diff(X.indptr))] = np.nan
    return X


def _upper_edges(X: Any, bins: Bins, threads: int) -> Wide:
    """Each edge moved up to just below the least value of the next bin."""
    layout, cells = jax.device_get((bins.layout, bins.cells._replace(by_feature=bins.by_feature)))
    edges = np.array(layout.edges)

    def least_in(start: int, stop: int) -> Float[np.ndarray, " bins"]:
        least = np.full(len(edges), np.inf, np.float32)
        if bins.sparse:
            stored = slice(X.indptr[start], X.indptr[stop])
            np.fmin.at(least, cells.entries[stored], X.data[stored])
        else:
            arrays = map(read_only, (X, cells.by_feature, layout.start))
            _lower_to_values(*arrays, start, stop, least)
        return least

    batch = max(_BATCH_CELLS // X.shape[1], -(-X.shape[0] // threads))
    above = np.min(in_threads(least_in, X.shape[0], batch, threads), axis=0)[1:].astype(np.float64)
    feature = np.repeat(np.arange(bins.n_features), np.diff(layout.start))
    n_cuts = np.where(layout.categorical, 0, layout.n_values - 1)
    cuts = np.flatnonzero(np.arange(len(feature)) < (layout.start[:-1] + n_cuts)[feature])
    # Just below zero is a subnormal number, which XLA would take for zero.
    edges[cuts] = np.where(above == 0, -np.finfo(float).tiny, np.nextafter(above, -np.inf))[cuts]
    return Wide.of(edges)


@entry
def _lower_to_values(
    X: Float[np.ndarray, "n f"],
    by_feature: Int[np.ndarray, "f n"],
    first_bin: Int[np.ndarray, " f+1"],
    start: int,
    stop: int,
    least: Float[np.ndarray, " bins"],
) -> None:
    """Lower each bin's entry to the values of these rows, in blocks that stay in the cache."""
    for first in range(start, stop, 128):
        for j in range(X.shape[1]):
            own = least[first_bin[j] :]
            for i in range(first, min(first + 128, stop)):
                cell, value = by_feature[U(j), U(i)], X[U(i), U(j)]
                if value < own[cell]:
                    own[cell] = value


@dataclass(frozen=True)
class _FirstCut:
    """Kernels that settle on the first of equal cuts that XGBoost's scan meets.

    It scans upwards with missing values on the right, and downwards with them on the left.
    """

    inner: Kernels

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    on_shards = Kernels.on_shards

    def best_splits(self, bins: Bins, *arguments: Any) -> tuple[Any, Splits]:
        work, found = self.inner.best_splits(bins, *arguments)
        layout, feature = bins.layout, found.feature
        kept = layout.categorical[feature] | parts_only_missing(found, layout)
        has_missing = jnp.diff(layout.start)[feature] > layout.n_values[feature]
        missing_left = found.missing_left & (has_missing | kept)
        cut = jnp.where(missing_left & ~kept, found.after - 1, found.cut)
        after = jnp.where(kept, found.after, cut + 1)
        return work, found._replace(cut=cut, after=after, missing_left=missing_left)
