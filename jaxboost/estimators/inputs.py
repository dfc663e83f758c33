"""From the arguments of an estimator's methods to what `Data` takes."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from sklearn.utils import check_array

from jaxboost.data.dataset import Data
from jaxboost.data.tables import as_table, table_columns, without_stored_index
from jaxboost.devices import from_dlpack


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
