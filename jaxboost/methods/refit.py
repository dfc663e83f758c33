"""Solving a model's leaves again, with its splits fixed."""

from dataclasses import replace
from typing import Any

from jaxboost.boosting.evaluation import read_rows
from jaxboost.boosting.fit import train
from jaxboost.boosting.init import init
from jaxboost.config import LEAF_NUMBERS, read_params
from jaxboost.losses import as_loss
from jaxboost.model.model import Model
from jaxboost.model.spec import layout_params
from jaxboost.runtime.arrays import is_traced

_OPTIONS = {
    *(*LEAF_NUMBERS, "step", "hessian", "learning_rate", "base_score", "loss_params"),
    *("n_jobs", "kernels", "device", "mesh"),
}


def refit(model: Model, loss: Any, data: Any, **params: Any) -> Model:
    """Solve the intercept and each tree's leaves in turn, for a new loss or new rows.

    A leaf that no row reaches keeps its value. Every row is used, whatever `subsample` was.

    Args:
        data: A `Data`, or a pair `(X, y)`.
        **params: Those of `fit` that act on leaves. They default to the model's own.
    """
    model.require_trees("refit")
    for name in params.keys() - _OPTIONS:
        raise ValueError(f"refit has no use for {name}. It takes {', '.join(sorted(_OPTIONS))}.")
    loss, data = as_loss(loss), read_rows("data", data)
    if not is_traced(model):
        model = replace(model, forest=model.used_trees("refit"))

    settings, n_rounds = model.settings, model.n_rounds
    own = {name: settings[name] for name in LEAF_NUMBERS if settings.get(name) is not None}
    if (rates := settings.get("learning_rate")) is not None:
        own["learning_rate"] = rates[:n_rounds]
    params = own | dict(model.spec.choices) | params | layout_params(model.forest, model.spec)
    if "learning_rate" not in params:
        raise ValueError("This model does not record its learning rate. Pass learning_rate=.")
    options = read_params(params | {"n_estimators": n_rounds, "max_depth": 0, "verbose": 0})
    refitted = train(init(loss, data, {}, options, fixed=model), data)
    return replace(refitted, best_iteration=model.best_iteration)
