"""One way to train every library, from a raw table to a model.

Parameters have XGBoost's scikit-learn names, and what is not given keeps the library's default.
Each library is imported on use, so that only those which run need to be installed.
"""

import functools
import importlib
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import sparse

PATIENCE = 50


@dataclass(frozen=True)
class Fitted:
    """A library's own model, and a function from `Rows` to its raw scores at the best round."""

    model: Any
    predict_raw: Callable


def package(library):
    """The package behind a name such as "lightgbm-quantised"."""
    return library.partition("-")[0]


def load(library):
    return importlib.import_module(package(library))


def fit(library, task, train, valid=None, **params):
    """Train on `train`. With `valid`, stop `PATIENCE` rounds after the best one."""
    if recode := task.recode.get(library):
        train, valid = recode(train), valid and recode(valid)
    params = task.params.get(package(library), {}) | params
    return _FITS[library](task, train, valid, **params)


def _fit_jaxboost(task, train, valid, **params):
    import jaxboost as jb

    def data(rows):
        return jb.Data(
            rows.X, rows.y, weight=rows.weight, base_margin=rows.margin, group=rows.group
        )

    def predict_raw(rows):
        return model.predict_raw(rows.X if rows.margin is None else data(rows))

    if valid:
        params = {"evals": {"valid": data(valid)}, "early_stopping_rounds": PATIENCE} | params
    loss = jb.Loss(task.loss, n_outputs=task.n_outputs) if task.n_outputs else task.loss
    model = jb.fit(loss, data(train), verbose=False, **params)
    return Fitted(model, predict_raw)


def _fit_jaxboost_newton(task, train, valid, **params):
    return _fit_jaxboost(task, train, valid, step="newton", **params)


def _fit_jaxboost_trees(task, train, valid, **params):
    return _fit_jaxboost(task, train, valid, multi_strategy="one_output_per_tree", **params)


def _fit_xgboost(task, train, valid, *, n_estimators, init_model=None, custom=None, **params):
    import xgboost as xgb

    class Callback(xgb.callback.TrainingCallback):
        def __init__(self, function):
            self.function = function

        def after_iteration(self, model, epoch, evals_log):
            return bool(self.function(epoch))

    callbacks = [Callback(function) for function in params.pop("callbacks", [])]
    if isinstance(params["learning_rate"], list):
        callbacks.append(xgb.callback.LearningRateScheduler(params["learning_rate"]))
        params["learning_rate"] = params["learning_rate"][0]
    if "min_child_samples" in params:  # the same thing under squared loss
        params["min_child_weight"] = params.pop("min_child_samples")
    if "interaction_constraints" in params:
        params["interaction_constraints"] = json.dumps(params["interaction_constraints"])
    binned = params.get("tree_method", "hist") == "hist" and params.get("booster") != "gblinear"

    def matrix(rows, ref=None):
        options = {"weight": rows.weight, "base_margin": rows.margin, "qid": rows.group}
        options |= {"enable_categorical": True, "nthread": params["n_jobs"]}
        if binned:
            max_bin = params.get("max_bin")
            return xgb.QuantileDMatrix(rows.X, rows.y, ref=ref, max_bin=max_bin, **options)
        return xgb.DMatrix(rows.X, rows.y, **options)

    def predict_raw(rows):
        X = xgb.DMatrix(rows.X, base_margin=rows.margin, enable_categorical=True)
        return model.predict(X, output_margin=True)

    data = matrix(train)
    if valid:
        callbacks.append(xgb.callback.EarlyStopping(rounds=PATIENCE, save_best=True))
    model = xgb.train(
        params,
        data,
        n_estimators,
        evals=[(matrix(valid, data), "valid")] if valid else [],
        xgb_model=init_model,
        callbacks=callbacks,
        verbose_eval=False,
        **(custom or {}),
    )
    return Fitted(model, predict_raw)


@functools.cache  # so that, like jaxboost's loop, it compiles only in the first call
def _derivatives(loss):
    @jax.jit
    @jax.vmap
    def derivatives(pred, y):
        hessian = jax.hessian(loss)(pred, y)
        return jax.grad(loss)(pred, y), jnp.diag(hessian) if pred.ndim else hessian

    return derivatives


def _objective(task, rows):
    """A rival's custom objective: the gradient and the Hessian's diagonal as they are."""
    derivatives, y = _derivatives(task.loss), jnp.asarray(rows.y)
    return lambda raw, _: tuple(np.asarray(part) for part in derivatives(raw, y))


def _fit_xgboost_custom(task, train, valid, **params):
    losses = jax.jit(jax.vmap(task.loss))

    def metric(raw, _):
        value = np.mean(np.asarray(losses(raw, valid.y)), dtype=float)
        return "loss", float(np.nan_to_num(value, nan=1e300, posinf=1e300))

    params |= {"objective": "reg:squarederror", "base_score": float(task.start)}
    params = {k: v for k, v in params.items() if k not in ("quantile_alpha", "huber_slope")}
    custom = {"obj": _objective(task, train), "custom_metric": metric if valid else None}
    return _fit_xgboost(task, train, valid, custom=custom, disable_default_eval_metric=1, **params)


def _plain(X):
    """LightGBM and CatBoost take SciPy's older sparse class."""
    return sparse.csr_matrix(X) if sparse.issparse(X) else X


def _fit_lightgbm(task, train, valid, *, n_estimators, **params):
    import lightgbm as lgb

    if train.y.ndim == 2:  # it takes one target at a time
        params["n_estimators"] = n_estimators
        fits = [_fit_lightgbm(task, replace(train, y=y), None, **params) for y in train.y.T]
        return Fitted(fits, lambda rows: np.column_stack([f.predict_raw(rows) for f in fits]))

    def dataset(rows):
        sizes = None if rows.group is None else np.unique(rows.group, return_counts=True)[1]
        return lgb.Dataset(
            _plain(rows.X), rows.y, weight=rows.weight, init_score=rows.margin, group=sizes
        )

    def predict_raw(rows):
        raw = model.predict(_plain(rows.X), raw_score=True, num_threads=params["n_jobs"])
        return raw if rows.margin is None else raw + rows.margin

    params.pop("grow_policy", None)  # it is always leaf-wise
    leaves = params.pop("max_leaves", None) or 2 ** params["max_depth"]
    if "eval_metric" in params:
        params["metric"] = params.pop("eval_metric")
    model = lgb.train(
        params | {"num_leaves": leaves, "verbose": -1},
        dataset(train),
        n_estimators,
        valid_sets=[dataset(valid)] if valid else None,
        callbacks=[lgb.early_stopping(PATIENCE, verbose=False)] if valid else None,
    )
    return Fitted(model, predict_raw)


def _fit_lightgbm_quantised(task, train, valid, **params):
    return _fit_lightgbm(task, train, valid, use_quantized_grad=True, **params)


def _fit_lightgbm_custom(task, train, valid, **params):
    params["objective"] = _objective(task, train)
    return _fit_lightgbm(task, train, valid, **params)


def _fit_catboost(task, train, valid, *, n_jobs, max_bin=None, **params):
    import catboost as cb

    def pool(rows):
        X, names = _plain(rows.X), []
        if isinstance(X, pd.DataFrame):  # as codes, because CatBoost refuses a missing level
            names = list(X.select_dtypes("category"))
            X = X.assign(**{name: X[name].cat.codes for name in names})
        options = {"weight": rows.weight, "baseline": rows.margin, "group_id": rows.group}
        return cb.Pool(X, rows.y, cat_features=names, thread_count=n_jobs, **options)

    def predict_raw(rows):
        X = pool(replace(rows, y=None))
        return model.predict(X, prediction_type="RawFormulaVal", thread_count=n_jobs)

    if params.get("grow_policy") == "lossguide":
        params |= {"grow_policy": "Lossguide", "max_depth": params["max_depth"] or 64}
    if params.get("eval_metric") == "auc":
        params["eval_metric"] = "AUC"
    if max_bin:
        params["border_count"] = max_bin - 1
    model = cb.CatBoost(params | {"thread_count": n_jobs, "allow_writing_files": False})
    stopping = {"eval_set": pool(valid), "early_stopping_rounds": PATIENCE} if valid else {}
    model.fit(pool(train), logging_level="Silent", **stopping)
    return Fitted(model, predict_raw)


_FITS = {
    "jaxboost": _fit_jaxboost,
    "jaxboost-newton": _fit_jaxboost_newton,
    "jaxboost-trees": _fit_jaxboost_trees,
    "xgboost": _fit_xgboost,
    "xgboost-custom": _fit_xgboost_custom,
    "lightgbm": _fit_lightgbm,
    "lightgbm-quantised": _fit_lightgbm_quantised,
    "lightgbm-custom": _fit_lightgbm_custom,
    "catboost": _fit_catboost,
}
