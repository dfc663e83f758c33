"""Features as XGBoost holds them: float32, with absent sparse entries missing."""

import copy
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qs

import numpy as np
from scipy import sparse

from jaxboost.data.dataset import Data
from jaxboost.data.features import read_features
from jaxboost.data.schema import Schema
from jaxboost.native import in_threads, thread_count

_BLOCK_CELLS = 1 << 21


class Rows(Data):
    """A `Data` whose features are in a model's columns and levels already."""

    def __init__(self, X: Any, schema: Schema) -> None:
        super().__init__(X)
        self.features = X, schema
        self.upper_edges: dict[Any, Any] = {}  # beside `bins`, and kept for the same reason

    def aligned(self, schema: Schema) -> Any:
        return self.X

    def with_parts(self, **parts: Any) -> "Rows":
        """A copy with checked targets, weights and so on. It shares the bins."""
        rows, checked = copy.copy(self), Data(self.X, **parts)
        vars(rows).update({name: getattr(checked, name) for name in parts})
        return rows


def read_matrix(data: Any, missing: float | None, copies: bool) -> tuple[Any, Schema]:
    if getattr(data, "ndim", 2) == 1 and not sparse.issparse(data):
        data = data.to_frame() if hasattr(data, "to_frame") else data[:, None]
    found, schema = read_features(data, missing=missing)
    schema = replace(schema, missing=None, kinds=None, absent_is_missing=True)
    if sparse.issparse(found):
        with np.errstate(over="ignore"):
            return found.astype(np.float32, copy=copies), schema
    X = np.asarray(found)
    return (_copy_as_float32(X) if copies or X.dtype != np.float32 else X), schema


def _copy_as_float32(X: np.ndarray) -> np.ndarray:
    result = np.empty_like(X, np.float32)

    def fill(start: int, stop: int) -> None:
        with np.errstate(over="ignore"):
            result[start:stop] = X[start:stop]

    _in_blocks(fill, X)
    return result


def refuse_infinities(X: Any) -> None:
    values = X.data[:, None] if sparse.issparse(X) else X
    if any(_in_blocks(lambda start, stop: np.isinf(values[start:stop]).any(), values)):
        raise ValueError(
            "data holds inf, or a value too large for float32. Replace it, or pass missing=np.inf."
        )


def _in_blocks(work: Callable[[int, int], Any], X: np.ndarray) -> list[Any]:
    return in_threads(work, len(X), 1 + _BLOCK_CELLS // X.shape[1], thread_count(None))


def mark_categories(X: Any, schema: Schema, types: Any) -> Schema:
    """Columns of type "c" hold the codes 0, 1, 2 and so on, unless they have levels already."""
    if len(types) != schema.n_features:
        raise ValueError(f"feature_types has {len(types)} entries for {schema.n_features} columns.")
    levels = list(schema.levels or [None] * len(types))
    for j in (j for j, kind in enumerate(types) if kind == "c" and levels[j] is None):
        codes = X[:, [j]].data if sparse.issparse(X) else X[:, j]
        codes = codes[~np.isnan(codes)]
        if ((codes < 0) | (codes != np.floor(codes)) | (codes >= 65_535)).any():
            raise ValueError(f"Column {j} has type 'c', so it must hold codes from 0 to 65,534.")
        levels[j] = tuple(range(int(codes.max(initial=0)) + 1))
    return replace(schema, levels=tuple(levels)) if "c" in types else schema


def align(X: Any, own: Schema, model: Schema) -> Any:
    """By position. An array's numbers are codes, and a table's levels are matched by value."""
    if sparse.issparse(X) and X.shape[1] < model.n_features:  # a file need not name every column
        X = sparse.csr_array((X.data, X.indices, X.indptr), (X.shape[0], model.n_features))
    if X.shape[1] != model.n_features:
        raise ValueError(
            f"The data has {X.shape[1]} columns, but the model was trained on {model.n_features}."
        )
    known_levels, original = model.levels or [None] * model.n_features, X
    for j, (levels, known) in enumerate(zip(own.levels or (), known_levels, strict=False)):
        if levels == known or sparse.issparse(X) or _are_codes(levels, known, own.names):
            continue
        if np.isnan(X[:, j]).all():
            continue
        if known is None:
            raise ValueError(f"Column {j} is categorical, but held numbers in training.")
        if levels is None or (known and isinstance(levels[0], str) != isinstance(known[0], str)):
            raise ValueError(
                f"Column {j} was categorical in training, with levels such as {list(known[:3])}. "
                "Give it the same type, as with astype('category')."
            )
        code = {level: i for i, level in enumerate(known)}
        lookup = np.array([*(code.get(level, np.nan) for level in levels), np.nan], np.float32)
        X = X.copy() if X is original else X
        X[:, j] = lookup[np.nan_to_num(X[:, j], nan=-1).astype(int)]
    return X


def _are_codes(levels: Any, known: Any, names: Any) -> bool:
    """Whether a column with these levels holds positions among the `known` ones already."""
    # A file does not list the codes of an array, and a number cannot match text by value.
    by_position = names is None or not known or isinstance(known[0], str)
    if levels is None:
        return by_position or known == tuple(range(len(known)))
    return by_position and levels == tuple(range(len(levels)))


def read_file(uri: str | os.PathLike[str]) -> tuple[Any, Any, Any]:
    """Features, labels and query ids from "path?format=libsvm" or "path?format=csv"."""
    from sklearn.datasets import load_svmlight_file  # slow to import

    path, _, query = os.fspath(uri).partition("?")
    options = {key: values[-1] for key, values in parse_qs(query).items()}
    kind, label_column = options.pop("format", "libsvm"), options.pop("label_column", None)
    if options or kind not in ("libsvm", "csv"):
        raise ValueError(
            f"Cannot read {uri!r}. Use 'path?format=libsvm' or 'path?format=csv&label_column=0'."
        )
    if kind == "libsvm":
        X, y, qid = load_svmlight_file(path, zero_based=True, query_id=True)
        return X, y, qid if len(qid) else None
    X = np.genfromtxt(path, delimiter=",", ndmin=2)
    if label_column is None:
        return X, None, None
    return np.delete(X, int(label_column), axis=1), X[:, int(label_column)], None
