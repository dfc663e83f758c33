"""Gradient-boosted trees for any loss written in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxboost import losses, metrics, plots
from jaxboost.boosting.callbacks import Progress
from jaxboost.boosting.fit import fit
from jaxboost.boosting.training import Training
from jaxboost.data.dataset import Data
from jaxboost.losses import Loss, likelihood
from jaxboost.methods.adaboost import AdaBoost, adaboost
from jaxboost.methods.cv import CrossValidation, cv
from jaxboost.methods.influence import influence
from jaxboost.methods.own_loop import init, step
from jaxboost.methods.refit import refit
from jaxboost.metrics import Metric
from jaxboost.model.model import Model, load

if TYPE_CHECKING:
    from jaxboost.estimators import Classifier, Ranker, Regressor
    from jaxboost.export.xgboost import export_xgboost

__all__ = [
    "AdaBoost",
    "Classifier",
    "CrossValidation",
    "Data",
    "Loss",
    "Metric",
    "Model",
    "Progress",
    "Ranker",
    "Regressor",
    "Training",
    "adaboost",
    "cv",
    "export_xgboost",
    "fit",
    "influence",
    "init",
    "likelihood",
    "load",
    "losses",
    "metrics",
    "plots",
    "refit",
    "step",
]


# These load on first use, as scikit-learn is slow to import.
_LAZY = {
    "Classifier": "estimators",
    "Ranker": "estimators",
    "Regressor": "estimators",
    "export_xgboost": "export.xgboost",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxboost.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
