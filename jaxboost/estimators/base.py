"""What the regressor, the classifier and the ranker share."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import Float
from sklearn.base import is_classifier
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_array
from sklearn.utils.metadata_routing import MetadataRequest
from sklearn.utils.validation import validate_data

from jaxboost.boosting.evaluation import naming_set
from jaxboost.boosting.fit import fit
from jaxboost.boosting.validation import check_extras_are_used
from jaxboost.config import PARAMETERS, describe_unknown, read_params
from jaxboost.data.dataset import Data
from jaxboost.data.tables import as_table, table_columns, without_stored_index
from jaxboost.estimators.parameters import Parameterised
from jaxboost.losses import Loss, as_loss
from jaxboost.model.model import Model
from jaxboost.runtime.devices import from_dlpack

_PER_ROW = ["sample_weight", "base_margin", "group", "extras"]


class Estimator(Parameterised):
    """An adapter with other names overrides `_defaults`, `_train` and `_declared_loss`."""

    _defaults: ClassVar[dict[str, Any]] = {
        "objective": None,
        **{name: entry.default for name, entry in PARAMETERS.items()},
        "missing": None,
        "importance_type": "total_gain",
    }
    _result = "model_"
    objective: Loss | Callable[..., Any] | str  # or None, for a classifier's default
    missing: float | None
    importance_type: str
    model_: Model
    n_features_in_: int

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        base_margin: Any = None,
        group: Any = None,
        extras: Any = None,
        eval_set: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        **named_extras: Any,
    ) -> Self:
        """Train a new model, which becomes `model_`.

        Args:
            group: One id for each row.
            extras: Per-row arrays for the loss, as a table or a dict. Each can also be a keyword.
            eval_set: A list of `(X, y)`, `(X, y, {"sample_weight": ..., ...})` or `Data`, or a dict
                of them by name. The last one drives early stopping.
            X_val, y_val: One more such set, in the form that a `Pipeline` can transform.
        """
        vars(self).pop("model_", None)  # a failed fit must not leave old trees with new labels
        for name in named_extras.keys() & self._defaults.keys():
            raise TypeError(f"{name} is a parameter. Give it to {type(self).__name__}(...).")
        if getattr(vars(self).get("mesh"), "is_multi_process", False):
            raise ValueError(
                "An estimator reads classes and their weights from its own rows, so its mesh "
                "cannot span processes. Use jb.fit."
            )
        X = check_features(X, self)
        validate_data(self, X, y, skip_check_array=True)
        self._learn_targets(y)
        data = self._data(X, y, sample_weight, base_margin, group, extras, **named_extras)
        sets, evals = name_sets(eval_set), {}
        if X_val is not None or y_val is not None:
            sets["validation"] = X_val, y_val, {}
        for name, (X_set, y_set, parts) in sets.items():
            with naming_set(name):
                evals[name] = self._data(self._features(X_set), y_set, **parts)
        self.model_ = self._train(self._reweigh(data), evals)
        return self

    def _learn_targets(self, y: Any) -> None:
        """Note what `_encode` needs."""

    def _encode(self, y: Any) -> Any:
        return y

    def _reweigh(self, data: Data) -> Data:
        """The training rows with their final weights."""
        return data

    def _declared_loss(self) -> Loss:
        return as_loss(self.objective)

    def _loss(self, data: Data) -> Loss:
        """The objective, completed to suit the training rows."""
        return self._declared_loss()

    def _train(self, data: Data, evals: dict[str, Data]) -> Model:
        """The labels are encoded, and class weights are applied."""
        loss, params = self._loss(data), {name: getattr(self, name) for name in PARAMETERS}
        if params["early_stopping_rounds"] and not evals:
            raise ValueError(
                "early_stopping_rounds needs a set to watch. Pass eval_set=[(X_valid, y_valid)]."
            )
        if data.extras:
            try:
                check_extras_are_used(loss, data, read_params(params))
            except ValueError as error:
                error.add_note(f"Other keywords of fit: {', '.join(_PER_ROW)} and eval_set.")
                raise
        # In parts, as fit would take a checksum of a Data's X in case its bins are used again.
        parts: dict[str, Any] = data.per_row() | {"group": data.group, "missing": data.missing}
        return fit(loss, data.X, evals=evals, **parts, **params)

    def _data(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        base_margin: Any = None,
        group: Any = None,
        extras: Any = None,
        **named_extras: Any,
    ) -> Data:
        for name in named_extras.keys() & {"weight", "groups", "qid", "evals"}:
            raise TypeError(describe_unknown(name, [*_PER_ROW, "eval_set"]))
        return Data(
            X,
            None if y is None else self._encode(y),
            weight=sample_weight,
            base_margin=base_margin,
            extras=merge_extras(extras, named_extras),
            group=group,
            missing=self.missing,
        )

    def _features(self, X: Any) -> Any:
        """scikit-learn is slow to compare columns, so it is asked only to explain a difference."""
        table = None if isinstance(X, np.ndarray) else as_table(X)
        names = vars(self).get("feature_names_in_")
        if table is None:
            X = check_features(X, self)
            same = names is None and X.shape[1:] == (self.n_features_in_,)
        else:
            same = names is not None and table.columns == names.tolist()
        if same:
            return X
        return validate_data(self, check_features(X, self), reset=False, skip_check_array=True)

    def _rows(self, X: Any, base_margin: Any = None, extras: Any = None, **named: Any) -> Data:
        """Rows to predict."""
        link = self._trained().spec.link
        taken = extras_named_by(link, 1) if named else []
        for name in named.keys() - taken:
            raise TypeError(describe_unknown(name, ["base_margin", "extras", *taken]))
        return Data(self._features(X), base_margin=base_margin, extras=merge_extras(extras, named))

    def predict(
        self, X: Any, *, base_margin: Any = None, extras: Any = None, **named_extras: Any
    ) -> Float[np.ndarray, "n ..."]:
        """Predictions through the link, which gets the extras that it names."""
        rows = self._rows(X, base_margin, extras, **named_extras)
        predictions = self.model_.predict(rows, device=self._device)
        return jax.tree.map(lambda a: np.asarray(a, np.float64), predictions)

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        base_margin: Any = None,
        extras: Any = None,
        **named_extras: Any,
    ) -> float:
        """R² of the predictions or, for a classifier, the share of labels that are predicted."""
        predictions = self.predict(X, base_margin=base_margin, extras=extras, **named_extras)
        measure = accuracy_score if is_classifier(self) else r2_score
        return measure(y, predictions, sample_weight=sample_weight)

    def apply(self, X: Any) -> np.ndarray:
        """The leaf that each row reaches in each tree: `(n, trees)`."""
        return np.asarray(self._trained().apply(self._features(X), device=self._device))

    @property
    def _device(self) -> Any:
        return vars(self).get("device")

    @property
    def feature_importances_(self) -> Float[np.ndarray, " features"]:
        """Each feature's share of `importance_type`. All are zero if no tree has a split."""
        model = self._trained()
        if model.linear is not None:
            raise AttributeError("booster='gblinear' has no feature_importances_. Use coef_.")
        values = np.asarray(model.importances(self.importance_type), np.float64)
        return values / (values.sum() or 1)

    @property
    def coef_(self) -> Float[np.ndarray, "*outputs features"]:
        """The coefficients of `booster="gblinear"`."""
        return np.asarray(self._trained().coef, np.float64)

    @property
    def intercept_(self) -> Any:
        """The raw score that the trees, or `X @ coef_.T`, add to."""
        return np.asarray(self._trained().base_score, np.float64)[()]

    @property
    def best_iteration_(self) -> int:
        """The last round that predictions use, counted from 0."""
        return int(self._trained().best_iteration)

    @property
    def evals_result_(self) -> dict[str, dict[str, Any]]:
        """`evals_result_[set][name]` has the value after each round."""
        return self._trained().history

    def get_metadata_routing(self) -> MetadataRequest:
        """The extras that the objective names are requested with no `set_fit_request`."""
        request = super().get_metadata_routing()
        if not callable(getattr(self, "objective", None)):
            return request
        loss = self._declared_loss()
        for_link = extras_named_by(loss.link, 1)
        for name in extras_named_by(loss.fn, 2 + (loss.scope == "group")) + for_link:
            request.fit.add_request(param=name, alias=True)
        for method in ("predict", "predict_proba", "score"):
            for name in for_link * hasattr(self, method):
                getattr(request, method).add_request(param=name, alias=True)
        return request


def check_features(X: Any, estimator: Any) -> Any:
    """scikit-learn's errors for an array of the wrong shape. Nothing is converted or copied."""
    if isinstance(X, Data):
        raise TypeError("An estimator takes X and y apart. Pass a jb.Data to jb.fit instead.")
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "biuf":
        return X  # the check takes as long as predicting hundreds of rows
    X = from_dlpack(X)
    if isinstance(X, jax.Array | np.ma.MaskedArray):
        return X
    if (table := as_table(X)) is not None:
        return without_stored_index(table)
    return check_array(
        X, accept_sparse=True, dtype=None, ensure_all_finite=False, estimator=estimator
    )


def merge_extras(extras: Any, named: dict[str, Any]) -> dict[str, Any]:
    """Extras come by keyword or as a table, which scikit-learn splits into folds, or as a dict."""
    if (table := as_table(extras)) is not None:
        extras = {name: column.to_numpy() for name, column in table_columns(table).items()}
    if not isinstance(extras, Mapping | None):
        raise TypeError("extras must be a table, or a dict from names to arrays.")
    for name in named.keys() & (extras or {}).keys():
        raise TypeError(f"{name!r} is given both by keyword and in extras. Drop one.")
    return {**(extras or {}), **named}


def extras_named_by(fn: Any, n_positional: int) -> list[str]:
    with suppress(TypeError, ValueError):  # it has no signature
        return [
            parameter.name
            for parameter in list(inspect.signature(fn).parameters.values())[n_positional:]
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            and parameter.name not in ("weight", "params")
        ]
    return []


def name_sets(eval_set: Any) -> dict[str, tuple[Any, Any, Mapping[str, Any]]]:
    """Each evaluation set as X, y and the other arguments of `fit` that belong to its rows."""
    if not isinstance(eval_set, Mapping):
        sets = [] if eval_set is None else eval_set
        if not isinstance(sets, list | tuple) or (sets and hasattr(sets[0], "shape")):
            sets = [sets]
        eval_set = {f"validation_{i}": rows for i, rows in enumerate(sets)}
    return {name: _split_set(rows) for name, rows in eval_set.items()}


def _split_set(rows: Any) -> tuple[Any, Any, Mapping[str, Any]]:
    match rows:
        case Data():
            parts = {name: getattr(rows, name) for name in ("base_margin", "extras", "group")}
            return rows.X, rows.y, parts | {"sample_weight": rows.weight}
        case (X, y):
            return X, y, {}
        case (X, y, Mapping() as parts):
            return X, y, parts
    raise TypeError(
        "Each set of eval_set must be (X, y), (X, y, {'sample_weight': ..., ...}) or a jb.Data."
    )
