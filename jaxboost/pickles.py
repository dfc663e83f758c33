"""Pickles that open in every later release, however the modules are arranged.

A pickle names each class by its module. Ours give the class's public name to `new` instead, so that
function must stay here. Those of version 0.1.0 have the modules of that time, which are redirected.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

import numpy as np

_PUBLIC = "jaxboost", "jaxboost.losses", "jaxboost.xgb", "jaxboost.xgb.callback"
_MOVED = {
    "boosting.adaboost": "methods.adaboost",
    "boosting.cross_validation": "methods.cv",
    "boosting.round": "pickles",
    "data.wide": "runtime.wide",
    "estimators.classifier": "estimators",
    "estimators.ranker": "estimators",
    "estimators.regressor": "estimators",
    "kernels.cpu.columns": "kernels.cpu.bins",
    "kernels.cpu.sparsity": "kernels.cpu.bins",
    "kernels.forest": "tree.forest",
    "losses.density": "losses.likelihoods",
    "losses.distributions": "losses.likelihoods",
    "losses.positive": "losses.regression",
    "metrics.metric": "metrics",
    "metrics.ranking": "metrics.ordering",
    "model.linear": "model.spec",
    "placement": "runtime.devices",
    "xgb.estimators.base": "xgb.estimators",
    "xgb.estimators.classifier": "xgb.estimators",
    "xgb.estimators.ranker": "xgb.estimators",
    "xgb.estimators.regressor": "xgb.estimators",
    "xgb.rows": "xgb.dmatrix",
}
# These are only in the bins that a `Data` had cached, which are made again.
_DISCARDED = {"Columns", "ByColumn", "Unusual", "Placement"}


def new(package: str, name: str) -> Any:
    return object.__new__(getattr(importlib.import_module(package), name))


class PicklesByPublicName:
    """A user's own subclass is pickled as usual."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        usual, name = super().__reduce_ex__(protocol), type(self).__name__
        for package in _PUBLIC:
            if getattr(sys.modules.get(package), name, None) is type(self):
                return new, (package, name), *usual[2:]
        return usual


class Outcome:
    """What `jb.step` gave in version 0.1.0, which did not record the best round so far."""

    def __new__(cls, trees: Any, values: Any, rate: Any, *parameters: Any) -> Any:
        result = importlib.import_module("jaxboost.boosting.state").RoundResult
        return result(trees, values, rate, parameters, np.full(rate.shape[:-1], -1, np.int32))


class _Discarded:
    def __new__(cls, *_: Any) -> "_Discarded":
        return object.__new__(cls)


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # tools that look through all modules should import nothing
            raise AttributeError(name)
        home = "jaxboost." + _MOVED[self.__name__.removeprefix("jaxboost.")]
        return _Discarded if name in _DISCARDED else getattr(importlib.import_module(home), name)


sys.modules.update({f"jaxboost.{old}": _MovedModule(f"jaxboost.{old}") for old in _MOVED})
