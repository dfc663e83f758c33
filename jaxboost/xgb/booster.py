"""XGBoost's mutable model, over an immutable `Model`."""

import copy
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from jaxboost.model.frozen_link import freeze, original
from jaxboost.model.model import Model
from jaxboost.pickles import PicklesByPublicName
from jaxboost.runtime.files import write_bytes
from jaxboost.xgb import files, metrics, prediction, rounds
from jaxboost.xgb import params as parameters
from jaxboost.xgb.dmatrix import BorrowedMatrix, DMatrix, Rows, renamed, require_dmatrix
from jaxboost.xgb.metrics import Scores
from jaxboost.xgb.objectives import read_objective


class Booster(PicklesByPublicName):
    """Parameters, attributes and trees. `train` makes one, and `model` is its `jb.Model`."""

    def __init__(
        self, params: Any = None, cache: Sequence[DMatrix] | None = None, model_file: Any = None
    ) -> None:
        self.params: dict[str, Any] = {}
        self._attributes: dict[str, str] = {}
        self._model: Any = None  # or a function that gives it, so that rounds cost no copying
        self._raw = prediction.RawScores()
        self._warned: set[str] = set()
        if isinstance(model_file, Booster):
            vars(self).update(vars(model_file.copy()))
        elif model_file is not None:
            self.load_model(model_file)
        self.set_param(params or {})

    def set_param(self, params: Any, value: Any = None) -> None:
        """Takes a dict, a list of pairs, or a name and a value."""
        new = parameters.read({params: value} if isinstance(params, str) else params)
        merged = self.params | new
        self.objective, self.params = read_objective(merged), merged
        unseen = {key: v for key, v in merged.items() if key not in self._warned}
        self._warned |= parameters.warn_about_unused(unseen, self.objective.settings)
        link = self.objective.loss.link
        if self._model is not None and original(self.model.spec.link) is not link:
            self._respecify(link=freeze(link, self.model.spec.n_outputs, {}, None))

    @property
    def model(self) -> Model:
        """Every round so far, as a `jb.Model`."""
        if self._model is None:
            raise ValueError("This Booster has no model yet. Train it, or call load_model.")
        if callable(self._model):
            self._model = self._model()
        return self._model

    def _respecify(self, **changes: Any) -> None:
        self._model = replace(self.model, spec=replace(self.model.spec, **changes))

    # Training

    def start(self, dtrain: DMatrix, estimate: bool = True) -> None:
        """Take the columns and the intercept from these rows, unless there is a model already."""
        require_dmatrix("dtrain", dtrain)
        if self._model is None:
            self._model = rounds.empty_model(self.params, self.objective, dtrain, estimate)

    @property
    def learning_rate(self) -> float:
        return self.params.get("learning_rate", parameters.DEFAULTS["learning_rate"])

    def run(
        self, dtrain: DMatrix, evals: dict[str, DMatrix], rates: Sequence[float]
    ) -> Iterator[Scores]:
        """Add a round for each rate in one compiled loop, and yield the sets' scores after each."""
        sets = {name: self._scored(matrix) for name, matrix in evals.items()}
        arguments = self.params, self.objective, self._scored(dtrain, rounds.training_rows), sets
        for model, scores in rounds.grow(self.model, *arguments, np.asarray(rates)):
            self._model = model
            yield scores

    def reset(self) -> "Booster":
        """Let go of the training data."""
        self._model, self._raw = self._model and self.model, prediction.RawScores()
        return self

    def update(self, dtrain: DMatrix, iteration: int = 0, fobj: Any = None) -> None:
        """Add one round. `fobj(raw_scores, dtrain)` gives the gradient and the Hessian."""
        self.start(dtrain, estimate=fobj is None)
        if fobj is None:
            next(self.run(dtrain, {}, [self.learning_rate]))
            return
        result = fobj(self.predict(dtrain, output_margin=True), dtrain)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                "A callback objective must return (gradient, hessian). Give a JAX loss as "
                "params['objective'], in a jb.Loss if it has several outputs."
            )
        self.boost(dtrain, iteration, *result)

    def boost(self, dtrain: DMatrix, iteration: int, grad: Any, hess: Any) -> None:
        """Add one round on these derivatives."""
        self.start(dtrain, estimate=False)
        rows, rate = self._rows(dtrain), self.learning_rate
        self._model = rounds.grow_once(self.model, self.params, rows, grad, hess, rate)

    # Evaluation

    def scores(self, evals: dict[str, DMatrix]) -> Scores:
        """Each set's built-in metrics."""
        score = partial(metrics.score_rows, self.model, self.params, self.objective)
        return {name: score(partial(self._scored, matrix)) for name, matrix in evals.items()}

    def custom_scores(self, matrix: DMatrix, feval: Any, output_margin: bool) -> dict[str, float]:
        return metrics.read_custom(feval(self.predict(matrix, output_margin), matrix))

    def maximizes(self, metric: str) -> bool:
        """Whether early stopping takes a larger value of this metric for a better one."""
        return metrics.is_maximized(metric, self.params)

    def _scored(self, matrix: DMatrix, label: Callable[..., Rows] = rounds.labelled) -> Rows:
        """The rows with their labels, and the raw scores so far as their margin."""
        rows = self._rows(matrix)
        with parameters.on_device(self.params):
            margin = self._raw.of(self.model, matrix)
        return label(matrix, rows, self.objective, base_margin=margin)

    def eval_set(
        self, evals: Any, iteration: int = 0, feval: Any = None, output_margin: bool = True
    ) -> str:
        """The line that training would print for these pairs of a `DMatrix` and its name."""
        line = f"[{iteration}]"
        for matrix, name in evals:
            values = self.scores({name: matrix})[name]
            values |= self.custom_scores(matrix, feval, output_margin) if feval else {}
            line += "".join(f"\t{name}-{metric}:{value}" for metric, value in values.items())
        return line

    def eval(self, data: DMatrix, name: str = "eval", iteration: int = 0) -> str:
        """The line that training would print for this set."""
        return self.eval_set([(data, name)], iteration)

    # Prediction

    def predict(
        self,
        data: DMatrix,
        output_margin: bool = False,
        *,
        pred_leaf: bool = False,
        pred_contribs: bool = False,
        approx_contribs: bool = False,
        pred_interactions: bool = False,
        validate_features: bool = True,
        training: bool = False,
        iteration_range: tuple[int, int] = (0, 0),
        strict_shape: bool = False,
    ) -> np.ndarray:
        """In float32, and by default from every round, even those after `best_iteration`."""
        if approx_contribs or pred_interactions:
            raise ValueError(
                "jaxboost.xgb has no approx_contribs or pred_interactions. Use pred_contribs."
            )
        rows, model = self._rows(data, validate_features), self.model
        used = prediction.read_range(iteration_range, model)
        with parameters.on_device(self.params):
            if pred_leaf:
                return prediction.leaves(model, rows, used, strict_shape)
            if pred_contribs:
                return prediction.contributions(model, data, used, strict_shape)
            result = self._raw.of(model, data, used)
            if not output_margin:
                result = prediction.transform(model, self.objective, result)
        result = result.astype(np.float32)
        return result[:, None] if strict_shape and result.ndim == 1 else result

    def inplace_predict(
        self,
        data: Any,
        iteration_range: tuple[int, int] = (0, 0),
        predict_type: str = "value",
        missing: float | None = None,
        validate_features: bool = True,
        base_margin: Any = None,
        strict_shape: bool = False,
    ) -> np.ndarray:
        """`predict`, on anything that a `DMatrix` takes. An array needs no feature names."""
        if predict_type not in ("value", "margin"):
            raise ValueError(f"predict_type must be 'value' or 'margin', not {predict_type!r}.")
        matrix = BorrowedMatrix(data, missing=missing, base_margin=base_margin)
        validate = validate_features and matrix.feature_names is not None
        options: Any = {"iteration_range": iteration_range, "strict_shape": strict_shape}
        return self.predict(matrix, predict_type == "margin", validate_features=validate, **options)

    def _rows(self, matrix: DMatrix, validate: bool = True) -> Rows:
        require_dmatrix("data", matrix)
        if validate and self.feature_names not in (None, matrix.feature_names):
            raise ValueError(
                f"feature_names mismatch: the model has {self.feature_names}, and the data has "
                f"{matrix.feature_names}. Use the same names in the same order."
            )
        return matrix.rows(self.model.spec.schema)

    # Description

    def num_boosted_rounds(self) -> int:
        """The rounds so far, even those after `best_iteration`."""
        return 0 if self._model is None else self.model.n_rounds

    def num_features(self) -> int:
        """The columns that training had."""
        return self.model.spec.schema.n_features

    @property
    def feature_names(self) -> list[str] | None:
        """None if the training data had no names."""
        names = None if self._model is None else self.model.spec.schema.names
        return None if names is None else list(names)

    @feature_names.setter
    def feature_names(self, names: Any) -> None:
        self._respecify(schema=renamed(self.model.spec.schema, names))

    def attr(self, key: str) -> str | None:
        """One attribute, or None if it is not set."""
        return self._attributes.get(key)

    def attributes(self) -> dict[str, str]:
        """A copy of all the attributes. Files keep them."""
        return dict(self._attributes)

    def set_attr(self, **values: Any) -> None:
        """Values are kept as text, and None deletes one."""
        merged = self._attributes | values
        self._attributes = {key: str(value) for key, value in merged.items() if value is not None}

    @property
    def best_iteration(self) -> int:
        """The round that early stopping chose, counted from 0."""
        return int(self._from_early_stopping("best_iteration"))

    @property
    def best_score(self) -> float:
        """The watched metric at `best_iteration`."""
        return float(self._from_early_stopping("best_score"))

    def _from_early_stopping(self, name: str) -> str:
        if name not in self._attributes:
            raise AttributeError(f"{name} is only defined when early stopping is used.")
        return self._attributes[name]

    def get_score(self, importance_type: str = "weight") -> dict[str, float]:
        """By feature name, for the features that some split uses."""
        values, counts = map(self.model.importances, (importance_type, "weight"))
        names = self.model.feature_names
        return {names[j]: float(values[j]) for j in np.flatnonzero(counts)}

    def get_fscore(self) -> dict[str, float]:
        """The number of splits on each feature."""
        return self.get_score()

    def trees_to_dataframe(self) -> Any:
        """A pandas table with a row for each node."""
        return files.dump_table(self.model)

    def get_dump(self, *, with_stats: bool = False) -> list[str]:
        """Each tree as text."""
        return files.dump_texts(self.model, with_stats)

    def dump_model(self, fout: str | os.PathLike[str], *, with_stats: bool = False) -> None:
        """Write `get_dump` to a file."""
        trees = enumerate(self.get_dump(with_stats=with_stats))
        Path(fout).write_text("".join(f"booster[{i}]:\n{text}" for i, text in trees), "utf-8")

    # Copies and files

    def save_raw(self, raw_format: str = "json") -> bytearray:
        """The bytes that `save_model` writes."""
        return files.encode(self.model, self.objective, self._attributes, raw_format)

    def save_model(self, fname: str | os.PathLike[str]) -> None:
        """Write XGBoost's JSON."""
        write_bytes(fname, self.save_raw("ubj" if Path(fname).suffix == ".ubj" else "json"))

    def load_model(self, fname: str | os.PathLike[str] | bytes | bytearray) -> None:
        """Read XGBoost's JSON from a path or from bytes."""
        content = fname if isinstance(fname, bytes | bytearray) else Path(fname).read_bytes()
        self._model, params, self._attributes = files.decode(content)
        self._raw = prediction.RawScores()
        self._warned |= params.keys()
        self.params = {key: value for key, value in self.params.items() if key != "num_class"}
        self.set_param(params)

    def copy(self) -> "Booster":
        """A booster that can train on without changing this one."""
        return copy.copy(self)

    def __copy__(self) -> "Booster":
        other = object.__new__(type(self))
        own = {"_raw": prediction.RawScores(), "_warned": set(self._warned)}
        vars(other).update(vars(self) | own)  # the rest is replaced, and never changed in place
        return other

    def __getitem__(self, index: int | slice) -> "Booster":
        """Some of the rounds, as a new model."""
        used, part = range(self.num_boosted_rounds())[index], self.copy()
        used = used if isinstance(used, range) else range(used, used + 1)
        part._model = prediction.take_rounds(self.model, used)
        part.set_attr(best_iteration=None, best_score=None)
        return part

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps((self._model and self.model, self.params, self._attributes))

    def __setstate__(self, state: bytes) -> None:
        Booster.__init__(self)
        self._model, params, self._attributes = pickle.loads(state)
        self._warned = set(params)
        self.set_param(params)
