"""What XGBoost's regressor, classifier and ranker share."""

import functools
import os
from typing import Any, ClassVar, Self

import numpy as np

from jaxboost.estimators.inputs import check_features
from jaxboost.estimators.parameters import Parameterised
from jaxboost.xgb.booster import Booster
from jaxboost.xgb.dmatrix import BorrowedMatrix, DMatrix
from jaxboost.xgb.estimators.callables import as_callback, gives_derivatives, split_metrics
from jaxboost.xgb.params import SHARED
from jaxboost.xgb.training import train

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
    objective: Any
    missing: Any
    feature_types: Any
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
        return booster.predict(
            matrix, validate_features=validate, iteration_range=iteration_range, **options
        )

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
