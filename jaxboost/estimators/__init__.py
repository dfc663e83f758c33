"""scikit-learn estimators over `fit`. They translate names, and hold no boosting logic."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Float, Int
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.class_weight import compute_class_weight

from jaxboost.data.dataset import Data
from jaxboost.estimators import labels
from jaxboost.estimators.base import Estimator
from jaxboost.losses import Loss, as_loss, logistic, softmax
from jaxboost.metrics.ordering import ndcg
from jaxboost.runtime.arrays import as_real, pad_rows

__all__ = ["Classifier", "Ranker", "Regressor"]

_ndcg = jax.jit(ndcg, static_argnames="k")


class Regressor(RegressorMixin, Estimator):
    """Boosted trees for targets of shape `(n,)` or `(n, m)`.

    Args:
        objective: A built-in loss's name, a JAX function `loss(pred, y)` of one row, or a `Loss`.
        missing: A number that marks missing cells of X, besides NaN.
        importance_type: The kind of `Model.importances` behind `feature_importances_`.
        **params: Those of `jb.fit`.
    """

    _defaults: ClassVar[dict[str, Any]] = Estimator._defaults | {"objective": "squared"}
    score = Estimator.score  # and not the mixin's, which takes no margin or extras

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class Classifier(ClassifierMixin, Estimator):
    """Boosted trees for labels of any one type. The loss gets each as its index in `classes_`.

    Args:
        objective: A built-in loss's name, a JAX function `loss(pred, y)` of one row, or a `Loss`.
            By default, logistic loss for two classes and softmax for more. With no link, `pred`
            is the log-odds of the second of two classes, or has a logit for each class.
        class_weight: None, `"balanced"` or a dict by label. It multiplies the training weights.
        **params: As for `Regressor`.
    """

    _defaults: ClassVar[dict[str, Any]] = Estimator._defaults | {"class_weight": None}
    class_weight: Mapping[Any, float] | str | None
    score = Estimator.score

    def _learn_targets(self, y: Any) -> None:
        self.classes_ = labels.find_classes(column_or_1d(y, warn=True))
        self.n_classes_ = len(self.classes_)
        if self.n_classes_ < 2:
            raise ValueError(
                f"y has only one class, {self.classes_.tolist()}. A classifier needs at least two."
            )

    def _encode(self, y: Any) -> Int[np.ndarray, " n"]:
        return labels.encode_labels(column_or_1d(y), self.classes_)

    def _reweigh(self, data: Data) -> Data:
        if getattr(self, "class_weight", None) is not None:
            with np.errstate(divide="ignore"):  # a class whose rows all have weight zero
                rows = {"y": self.classes_[data.y], "sample_weight": data.weight}
                factors = compute_class_weight(self.class_weight, classes=self.classes_, **rows)
            weight = np.nan_to_num(factors, posinf=0)[data.y]
            weight = weight if data.weight is None else weight * data.weight
            data.weight = Data(data.X, weight=weight).weight
        return data

    def _loss(self, data: Data) -> Loss:
        if self.objective is None:
            return logistic if self.n_classes_ == 2 else softmax
        return labels.with_probabilities(self._declared_loss(), data, self.n_classes_)

    def predict_proba(
        self, X: Any, *, base_margin: Any = None, extras: Any = None, **named_extras: Any
    ) -> Float[np.ndarray, "n classes"]:
        """The probability of each of `classes_`."""
        rows, model = self._rows(X, base_margin, extras, **named_extras), self.model_
        raw = model.predict_raw(rows, device=self._device)
        return labels.probabilities(
            model.spec.link, raw, rows.extras, model.loss_params, self.n_classes_
        )

    def predict(
        self, X: Any, *, base_margin: Any = None, extras: Any = None, **named_extras: Any
    ) -> np.ndarray:
        """The most probable label."""
        p = self.predict_proba(X, base_margin=base_margin, extras=extras, **named_extras)
        return labels.most_probable(p, self.classes_)

    def decision_function(self, X: Any, *, base_margin: Any = None) -> Float[np.ndarray, "n ..."]:
        """Raw scores: one a row for two classes, and otherwise one for each class.

        A loss with another number of outputs, such as `"ordinal"`, gives log-probabilities.
        """
        rows, k = self._rows(X, base_margin), self.n_classes_
        scores = np.asarray(self.model_.predict_raw(rows, device=self._device), np.float64)
        if scores.ndim == 2 and scores.shape[1] != k:
            p = self.predict_proba(X, base_margin=base_margin)
            scores = np.log(np.maximum(p, np.finfo(float).tiny))
        return scores[:, 1] - scores[:, 0] if scores.shape[1:] == (2,) else scores

    @property
    def coef_(self) -> Float[np.ndarray, "outputs features"]:
        """The coefficients of `booster="gblinear"`: one row for two classes."""
        return np.atleast_2d(super().coef_)

    @property
    def intercept_(self) -> Float[np.ndarray, " outputs"]:
        """The raw scores that the trees, or `X @ coef_.T`, add to."""
        return np.atleast_1d(super().intercept_)


class Ranker(Estimator):
    """Boosted trees whose scores order the rows of each group: `fit(X, y, group=ids)`.

    Args:
        objective: A built-in loss's name, a JAX function `loss(pred, y, mask)` of one group, or a
            `Loss`.
        **params: As for `Regressor`.
    """

    _defaults: ClassVar[dict[str, Any]] = Estimator._defaults | {"objective": "lambdarank"}
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"group": True}
    __metadata_request__score: ClassVar[dict[str, bool]] = {"group": True}

    def _declared_loss(self) -> Loss:
        loss = as_loss(self.objective)
        return Loss(loss.fn, scope="group") if loss.fn is self.objective else loss

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        group: Any = None,
        base_margin: Any = None,
        extras: Any = None,
        **named_extras: Any,
    ) -> float:
        """The mean NDCG of the top 10 rows of each group."""
        scores = self.predict(X, base_margin=base_margin, extras=extras, **named_extras)
        if group is None:
            raise ValueError(
                "score needs group=, one id for each row. A search or a cross-validation passes "
                "it on after sklearn.set_config(enable_metadata_routing=True)."
            )
        rows = Data(X, y, weight=sample_weight, group=group)
        weight = np.ones(len(rows)) if rows.weight is None else rows.weight
        columns = *map(as_real, (scores, rows.y, weight)), rows.group
        return float(_ndcg(*(pad_rows(a, rows.padded_rows, 0) for a in columns), k=10))
