"""XGBoost's names and defaults over jaxboost: `from jaxboost import xgb`."""

from jaxboost.xgb import callback
from jaxboost.xgb.booster import Booster
from jaxboost.xgb.dmatrix import DMatrix, QuantileDMatrix
from jaxboost.xgb.estimators import XGBClassifier, XGBModel, XGBRanker, XGBRegressor
from jaxboost.xgb.plotting import plot_importance, plot_tree
from jaxboost.xgb.training import cv, train

__all__ = [
    "Booster",
    "DMatrix",
    "QuantileDMatrix",
    "XGBClassifier",
    "XGBModel",
    "XGBRanker",
    "XGBRegressor",
    "callback",
    "cv",
    "plot_importance",
    "plot_tree",
    "train",
]
