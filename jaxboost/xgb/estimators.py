"""XGBoost's scikit-learn estimators, over `train`."""

import functools
import inspect
import json
import os
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin, RegressorMixin

from jaxboost.data.tables import as_table
from jaxboost.estimators import labels
from jaxboost.estimators.base import check_features
from jaxboost.estimators.parameters import Parameterised
from jaxboost.losses import Loss, as_loss
from jaxboost.metrics import Metric
from jaxboost.xgb.booster import Booster
from jaxboost.xgb.dmatrix import BorrowedMatrix, DMatrix
from jaxboost.xgb.params import SHARED
from jaxboost.xgb.training import train

__all__ = ["XGBClassifier", "XGBModel", "XGBRanker", "XGBRegressor"]

_FOR_TRAIN = [*SHARED, "base_score", "booster", "scale_pos_weight", "verbosity", "device"]
_FOR_ESTIMATOR = "n_estimators eval_metric early_stopping_rounds callbacks importance_type"


class XGBModel(Parameterised):
    """The base of XGBoost's estimators.

    A parameter of None means XGBoost's default, and other keywords go to `train` as parameters.
    `objective` is a name, a JAX function `loss(pred, y)` of one row, a `Loss`, or XGBoost's
    callback `objective(y_true, raw_scores)`, which gives the gradient and the Hessian.
    """

    _defaults: ClassVar[dict[str, Any]] = {
        "objective": "reg:squarederror",
        **dict.fromkeys([*_FOR_TRAIN, *_FOR_ESTIMATOR.split(), "feature_types"]),
        "missing": np.nan,
        "enable_categorical": True,
    }
    _result = "booster_"
    objective: str | Callable[..., Any] | None
    missing: float | None
    feature_types: Sequence[str] | None
    importance_type: str | None
    kwargs: dict[str, Any]
    booster_: Booster

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_defaults" not in vars(cls):
            return
        strict = cls.__init__

        @functools.wraps(strict)
        def __init__(self: Any, *first: Any, **params: Any) -> None:
            if kwargs := {key: params.pop(key) for key in list(params) if key not in cls._defaults}:
                self.kwargs = kwargs
            strict(self, *first, **params)

        setattr(cls, "__init__", __init__)  # noqa: B010

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return super().get_params(deep) | vars(self).get("kwargs", {})

    def set_params(self, **params: Any) -> Self:
        named = super().get_params()
        if kwargs := {key: params.pop(key) for key in list(params) if key not in named}:
            self.kwargs = vars(self).get("kwargs", {}) | kwargs
        return super().set_params(**params)

    def get_xgb_params(self) -> dict[str, Any]:
        """The parameters for `train`."""
        own = {name: getattr(self, name) for name in ["objective", *_FOR_TRAIN, "eval_metric"]}
        return own | {k: v for k, v in vars(self).get("kwargs", {}).items() if v is not None}

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        base_margin: Any = None,
        eval_set: Any = None,
        verbose: bool | int | None = True,
        xgb_model: Any = None,
        sample_weight_eval_set: Any = None,
        base_margin_eval_set: Any = None,
        eval_metric: Any = None,
        early_stopping_rounds: int | None = None,
        callbacks: Any = None,
        group: Any = None,
        qid: Any = None,
        eval_group: Any = None,
        eval_qid: Any = None,
    ) -> Self:
        """Train a new booster, or add rounds to a copy of `xgb_model`.

        `eval_metric`, `early_stopping_rounds` and `callbacks` override the constructor's.
        """
        earlier = xgb_model.get_booster() if isinstance(xgb_model, XGBModel) else xgb_model
        vars(self).pop("booster_", None)
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        self._learn_targets(y)
        parts = {"weight": sample_weight, "base_margin": base_margin, "group": group, "qid": qid}
        dtrain = self._matrix(X, y, **parts)
        lists = sample_weight_eval_set, base_margin_eval_set, eval_group, eval_qid
        evals = self._evals(list(eval_set or ()), dict(zip(parts, lists, strict=True)))

        params, settings, history = self.get_xgb_params(), vars(self), {}
        objective, obj = self.objective, None
        if gives_derivatives(objective):
            objective, obj = None, as_callback(objective, sample_weight)
        params |= self._objective_params(objective, dtrain)
        params["eval_metric"], custom = split_metrics(eval_metric or params["eval_metric"])
        self.booster_ = train(
            params,
            dtrain,
            100 if settings["n_estimators"] is None else settings["n_estimators"],
            evals,
            obj,
            early_stopping_rounds=early_stopping_rounds or settings["early_stopping_rounds"],
            evals_result=history,
            verbose_eval=verbose,
            xgb_model=earlier,
            callbacks=callbacks or settings["callbacks"],
            custom_metric=custom,
        )
        self.evals_result_ = history
        return self

    def _evals(self, sets: list[Any], lists: dict[str, Any]) -> list[tuple[DMatrix, str]]:
        """Each of `lists` is None, or has one part of a `DMatrix` for each set."""
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in sets):
            raise ValueError("eval_set must be a list of pairs, such as [(X_valid, y_valid)].")
        lists = {key: given for key, given in lists.items() if given is not None}
        if any(len(given) != len(sets) for given in lists.values()):
            raise ValueError(f"Each list for eval_set must have {len(sets)} entries, as it has.")
        return [
            (self._matrix(*pair, **{key: lists[key][i] for key in lists}), f"validation_{i}")
            for i, pair in enumerate(sets)
        ]

    def _learn_targets(self, y: Any) -> None:
        """Note what `_encode` needs."""

    def _encode(self, y: Any) -> Any:
        return y

    def _objective_params(self, objective: Any, dtrain: DMatrix) -> dict[str, Any]:
        return {"objective": objective or self._defaults["objective"]}

    def _matrix(self, X: Any, y: Any = None, **parts: Any) -> DMatrix:
        X, y = check_features(X, self), None if y is None else self._encode(y)
        return BorrowedMatrix(X, y, missing=self.missing, feature_types=self.feature_types, **parts)

    def _predict(
        self, X: Any, validate: bool, base_margin: Any, iteration_range: Any, **options: Any
    ) -> np.ndarray:
        booster, matrix = self.get_booster(), self._matrix(X, base_margin=base_margin)
        if matrix.num_col() != self.n_features_in_:
            raise ValueError(
                f"X has {matrix.num_col()} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        if iteration_range is None or iteration_range[1] == 0:
            iteration_range = 0, getattr(booster, "best_iteration", -1) + 1
        validate = validate and matrix.feature_names is not None
        options |= {"validate_features": validate, "iteration_range": iteration_range}
        return booster.predict(matrix, **options)

    def predict(
        self,
        X: Any,
        output_margin: bool = False,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: tuple[int, int] | None = None,
    ) -> np.ndarray:
        """By default, from the rounds up to `best_iteration`."""
        arguments = X, validate_features, base_margin, iteration_range
        return self._predict(*arguments, output_margin=output_margin)

    def apply(self, X: Any, iteration_range: tuple[int, int] | None = None) -> np.ndarray:
        """The leaf that each row reaches in each tree."""
        return self._predict(X, True, None, iteration_range, pred_leaf=True)

    def get_booster(self) -> Booster:
        """The trained `Booster`."""
        return self._trained()

    def evals_result(self) -> dict[str, dict[str, list[float]]]:
        """Each round's metrics, by set ("validation_0" and so on) and by name."""
        if not vars(self).get("evals_result_"):
            raise ValueError("There are no results, as fit had no eval_set.")
        return self.evals_result_

    @property
    def best_iteration(self) -> int:
        """The round that early stopping chose, counted from 0."""
        return self.get_booster().best_iteration

    @property
    def best_score(self) -> float:
        """The watched metric at `best_iteration`."""
        return self.get_booster().best_score

    @property
    def n_features_in_(self) -> int:
        """The columns that training had."""
        return self.get_booster().num_features()

    @property
    def feature_names_in_(self) -> np.ndarray:
        """Their names, if X was a table."""
        if (names := self.get_booster().feature_names) is None:
            raise AttributeError("feature_names_in_ is only defined when X has column names.")
        return np.array(names, object)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's share of `importance_type`, which is "gain" by default."""
        values = self.get_booster().model.importances(self.importance_type or "gain")
        values = values.astype(np.float32)
        return values / (values.sum() or 1)

    @property
    def intercept_(self) -> np.ndarray:
        """The `base_score`, on the scale that it is given on."""
        booster = self.get_booster()
        return booster.objective.from_raw(booster.model.intercept).astype(np.float32)

    def save_model(self, fname: str | os.PathLike[str]) -> None:
        """Write XGBoost's JSON."""
        self.get_booster().save_model(fname)

    def load_model(self, fname: Any) -> None:
        """Restore the trees and the objective, but no other parameter."""
        self.booster_ = Booster(model_file=fname)
        self.objective = self.booster_.objective.name


class XGBRegressor(RegressorMixin, XGBModel):
    """Regression, with one column of targets or several. See `XGBModel`."""

    _defaults: ClassVar[dict[str, Any]] = XGBModel._defaults


class XGBClassifier(ClassifierMixin, XGBModel):
    """Labels of any one type, or several columns of 0 and 1. See `XGBModel`."""

    _defaults: ClassVar[dict[str, Any]] = XGBModel._defaults | {"objective": "binary:logistic"}

    def _learn_targets(self, y: Any) -> None:
        classes, declared = labels.find_classes(y), max(2, self._num_class())
        if set(classes.tolist()) <= set(range(declared)):
            classes = np.arange(declared).astype(classes.dtype)  # a batch may lack a class
        self.classes_, self.n_classes_ = classes, len(classes)

    def _encode(self, y: Any) -> np.ndarray:
        return labels.encode_labels(y, self.classes_)

    def _objective_params(self, objective: Any, dtrain: DMatrix) -> dict[str, Any]:
        objective, k = objective or "binary:logistic", self.n_classes_
        if not isinstance(objective, str):
            rows = dtrain.rows(dtrain.schema).with_parts(y=np.asarray(dtrain.label, np.int32))
            return {"objective": labels.with_probabilities(as_loss(objective), rows, k)}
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
        return labels.probabilities(link, raw, {}, None, k).astype(np.float32)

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
        return labels.most_probable(p[:, : self.n_classes_], self.classes_)

    def save_model(self, fname: str | os.PathLike[str]) -> None:
        booster = self.get_booster().copy()
        booster.set_attr(classes=json.dumps(self.classes_.tolist()))
        booster.save_model(fname)

    def load_model(self, fname: Any) -> None:
        super().load_model(fname)
        k, saved = self.booster_.params.get("num_class") or 2, self.booster_.attr("classes")
        self.classes_ = np.array(json.loads(saved)) if saved else np.arange(k)
        self.n_classes_ = len(self.classes_)


class XGBRanker(XGBModel):
    """Ranking within the groups of `group`, `qid`, or a column of `X` named "qid"."""

    _defaults: ClassVar[dict[str, Any]] = XGBModel._defaults | {"objective": "rank:ndcg"}

    def _matrix(self, X: Any, y: Any = None, **parts: Any) -> DMatrix:
        if (table := as_table(X)) is not None and "qid" in table.columns:
            X, parts["qid"] = table.drop("qid").to_native(), table["qid"].to_numpy()
        if y is not None and parts.get("group") is None and parts.get("qid") is None:
            raise ValueError(
                "Ranking needs group or qid, and eval_group or eval_qid for each set of eval_set."
            )
        return super()._matrix(X, y, **parts)

    def score(self, X: Any, y: Any) -> float:
        """The last metric, on a table that has a column named "qid"."""
        booster = self.get_booster()
        booster = booster[: getattr(booster, "best_iteration", booster.num_boosted_rounds()) + 1]
        return list(booster.scores({"": self._matrix(X, y)})[""].values())[-1]


def gives_derivatives(objective: Any) -> bool:
    """A JAX loss can be traced on one row, and then gives one value."""
    if not callable(objective) or isinstance(objective, Loss):
        return False
    for pred, y in (0.0, 0.0), (np.zeros(2, np.float32), 0):
        try:
            return isinstance(jax.eval_shape(lambda *a: objective(*a), pred, y), tuple | list)
        except Exception:  # whatever NumPy code raises when it is given a tracer
            continue
    return True


def as_callback(objective: Any, weight: Any) -> Any:
    named = {} if weight is None else {"sample_weight": np.asarray(weight)}
    if named and "sample_weight" not in inspect.signature(objective).parameters:
        raise ValueError("sample_weight was given, so the objective must take it by that name.")
    return lambda raw, matrix: objective(matrix.label, raw, **named)


def split_metrics(given: Any) -> tuple[list[Any], Any]:
    """Those that the core computes, and a `custom_metric` for functions of `(y_true, y_pred)`."""
    metrics = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    functions = [metric for metric in metrics if not isinstance(metric, str | Metric)]

    def custom(prediction: np.ndarray, matrix: DMatrix) -> list[tuple[str, float]]:
        named = {} if matrix.weight is None else {"sample_weight": matrix.row_weight()}
        label = lambda fn: getattr(fn, "__name__", "metric")
        return [(label(fn), fn(matrix.label, prediction, **named)) for fn in functions]

    return [m for m in metrics if m not in functions], custom if functions else None
