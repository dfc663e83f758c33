"""XGBoost's estimator for labels."""

import json
import os
from typing import Any, ClassVar

import jax
import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin

from jaxboost.estimators.labels import encode_labels, find_classes, most_probable
from jaxboost.estimators.probabilities import probabilities, with_probabilities
from jaxboost.losses import as_loss
from jaxboost.xgb.dmatrix import DMatrix
from jaxboost.xgb.estimators.base import XGBModel


class XGBClassifier(ClassifierMixin, XGBModel):
    """Labels of any one type, or several columns of 0 and 1. See `XGBModel`."""

    _defaults: ClassVar[dict[str, Any]] = XGBModel._defaults | {"objective": "binary:logistic"}

    def _learn_targets(self, y: Any) -> None:
        classes, declared = find_classes(y), max(2, self._num_class())
        if set(classes.tolist()) <= set(range(declared)):
            classes = np.arange(declared).astype(classes.dtype)  # a batch may lack a class
        self.classes_, self.n_classes_ = classes, len(classes)

    def _encode(self, y: Any) -> np.ndarray:
        return encode_labels(y, self.classes_)

    def _objective_params(self, objective: Any, dtrain: DMatrix) -> dict[str, Any]:
        objective, k = objective or "binary:logistic", self.n_classes_
        if not isinstance(objective, str):
            rows = dtrain.rows(dtrain.schema).with_parts(y=np.asarray(dtrain.label, np.int32))
            return {"objective": with_probabilities(as_loss(objective), rows, k)}
        if k > 2 or objective.startswith("multi:"):
            return {"objective": "multi:softprob", "num_class": max(k, self._num_class())}
        return {"objective": objective}

    def _num_class(self) -> int:
        return self.get_xgb_params().get("num_class") or 0

    def predict_proba(
        self,
        X: Any,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: tuple[int, int] | None = None,
    ) -> np.ndarray:
        """A probability for each of `classes_`, or for each column of labels."""
        raw = super().predict(X, True, validate_features, base_margin, iteration_range)
        link = self.booster_.model.spec.link or jax.nn.sigmoid
        if link is jax.nn.sigmoid and raw.ndim == 2:
            return special.expit(raw)
        k = raw.shape[1] if link is jax.nn.softmax else self.n_classes_
        return probabilities(link, raw, {}, None, k).astype(np.float32)

    def predict(
        self,
        X: Any,
        output_margin: bool = False,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: tuple[int, int] | None = None,
    ) -> np.ndarray:
        """The most probable label."""
        if output_margin:
            return super().predict(X, True, validate_features, base_margin, iteration_range)
        p = self.predict_proba(X, validate_features, base_margin, iteration_range)
        spec = self.booster_.model.spec
        if spec.n_outputs and spec.link in (None, jax.nn.sigmoid):  # several columns of labels
            return self.classes_.take(p > 0.5)
        return most_probable(p[:, : self.n_classes_], self.classes_)

    def save_model(self, fname: str | os.PathLike[str]) -> None:
        booster = self.get_booster().copy()
        booster.set_attr(classes=json.dumps(self.classes_.tolist()))
        booster.save_model(fname)

    def load_model(self, fname: Any) -> None:
        super().load_model(fname)
        k, saved = self.booster_.params.get("num_class") or 2, self.booster_.attr("classes")
        self.classes_ = np.array(json.loads(saved)) if saved else np.arange(k)
        self.n_classes_ = len(self.classes_)
