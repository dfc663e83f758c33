"""XGBoost's container of rows. Features are float32, and absent sparse entries are missing."""

import copy
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qs

import numpy as np
from scipy import sparse

from jaxboost.data.dataset import Data, per_row
from jaxboost.data.features import read_features
from jaxboost.data.schema import Schema
from jaxboost.pickles import PicklesByPublicName
from jaxboost.runtime.threads import in_threads

_BLOCK_CELLS = 1 << 21


class Rows(Data):
    """A `Data` whose features are in a model's columns and categories already."""

    def __init__(self, X: Any, schema: Schema) -> None:
        super().__init__(X)
        self.features = X, schema

    def aligned(self, schema: Schema) -> Any:
        return self.X

    def with_parts(self, **parts: Any) -> "Rows":
        """A copy with checked targets, weights and so on. It shares the bins."""
        checked = Data(self.X, **parts)
        return self.replace(**{name: getattr(checked, name) for name in parts})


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
    return in_threads(work, len(X), 1 + _BLOCK_CELLS // X.shape[1])


def mark_categories(X: Any, schema: Schema, types: Any) -> Schema:
    """Columns of type "c" hold the codes 0, 1, 2 and so on, unless they have categories already."""
    if len(types) != schema.n_features:
        raise ValueError(f"feature_types has {len(types)} entries for {schema.n_features} columns.")
    categories = list(schema.categories or [None] * len(types))
    for j in (j for j, kind in enumerate(types) if kind == "c" and categories[j] is None):
        codes = X[:, [j]].data if sparse.issparse(X) else X[:, j]
        codes = codes[~np.isnan(codes)]
        if ((codes < 0) | (codes != np.floor(codes)) | (codes >= 65_535)).any():
            raise ValueError(f"Column {j} has type 'c', so it must hold codes from 0 to 65,534.")
        categories[j] = tuple(range(int(codes.max(initial=0)) + 1))
    return replace(schema, categories=tuple(categories)) if "c" in types else schema


def align(X: Any, own: Schema, model: Schema) -> Any:
    """By position. An array's numbers are codes, and a table's categories are matched by value."""
    if sparse.issparse(X) and X.shape[1] < model.n_features:  # a file need not name every column
        X = sparse.csr_array((X.data, X.indices, X.indptr), (X.shape[0], model.n_features))
    if X.shape[1] != model.n_features:
        raise ValueError(
            f"The data has {X.shape[1]} columns, but the model was trained on {model.n_features}."
        )
    trained, original = model.categories or [None] * model.n_features, X
    for j, (found, known) in enumerate(zip(own.categories or (), trained, strict=False)):
        if found == known or sparse.issparse(X) or _are_codes(found, known, own.names):
            continue
        if np.isnan(X[:, j]).all():
            continue
        if known is None:
            raise ValueError(f"Column {j} is categorical, but held numbers in training.")
        if found is None or (known and isinstance(found[0], str) != isinstance(known[0], str)):
            raise ValueError(
                f"Column {j} was categorical in training, with values like {list(known[:3])}. "
                "Give it the same type, as with astype('category')."
            )
        code = {category: i for i, category in enumerate(known)}
        lookup = np.array([*(code.get(category, np.nan) for category in found), np.nan], np.float32)
        X = X.copy() if X is original else X
        X[:, j] = lookup[np.nan_to_num(X[:, j], nan=-1).astype(int)]
    return X


def _are_codes(categories: Any, known: Any, names: Any) -> bool:
    """Whether a column with these categories holds positions among the `known` ones already."""
    # A file does not list the codes of an array, and a number cannot match text by value.
    by_position = names is None or not known or isinstance(known[0], str)
    if categories is None:
        return by_position or known == tuple(range(len(known)))
    return by_position and categories == tuple(range(len(categories)))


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


class DMatrix(PicklesByPublicName):
    """Features in float32, with their labels, weights, margins and query groups.

    Args:
        data: An array, a table, a sparse matrix, or the path of an svmlight or CSV file.
        weight: One for each row or, with `group` or `qid`, one for each group.
        group: The sizes of consecutive groups.
        qid: Each row's group, in ascending order.
        silent, nthread, enable_categorical: Accepted, and never needed.
    """

    _copies = True  # so that later changes to `data` do not reach it

    def __init__(
        self,
        data: Any,
        label: Any = None,
        *,
        weight: Any = None,
        base_margin: Any = None,
        missing: float | None = None,
        silent: bool = False,
        feature_names: Any = None,
        feature_types: Any = None,
        nthread: int | None = None,
        group: Any = None,
        qid: Any = None,
        enable_categorical: bool = True,
    ) -> None:
        self.label = self.weight = self.base_margin = self.sizes = None
        if isinstance(data, str | os.PathLike):
            data, file_label, file_qid = read_file(data)
            label = file_label if label is None else label
            qid = file_qid if qid is None and group is None else qid
        self.X, self.schema = read_matrix(data, missing, self._copies)
        if self._copies or label is not None:  # XGBoost predicts in place on anything
            refuse_infinities(self.X)
        self._rows: Rows | None = None
        self.set_info(label=label, weight=weight, base_margin=base_margin, group=group, qid=qid)
        self.set_info(feature_names=feature_names, feature_types=feature_types)

    def set_info(
        self,
        *,
        label: Any = None,
        weight: Any = None,
        base_margin: Any = None,
        group: Any = None,
        qid: Any = None,
        feature_names: Any = None,
        feature_types: Any = None,
    ) -> None:
        """Set the parts that are given."""
        n = self.num_row()
        if label is not None:
            self.label = _floats("label", label, n)
            if not np.isfinite(self.label).all():
                raise ValueError("label holds NaN or inf. Drop those rows.")
        if weight is not None:
            self.weight = _floats("weight", weight, len(weight))
        if base_margin is not None:
            flat = np.ndim(base_margin) == 1 and n and len(base_margin) % n == 0
            margin = np.reshape(np.asarray(base_margin), (n, -1)) if flat else base_margin
            self.base_margin = _floats("base_margin", margin, n) if np.size(margin) else None
        if qid is not None:
            ids = np.ravel(qid)
            if (ids[1:] < ids[:-1]).any():
                raise ValueError("qid must be in ascending order. Sort the rows by it.")
            group = np.unique(ids, return_counts=True)[1]
        if group is not None:
            sizes = np.ravel(group).astype(np.int64)
            if sizes.sum() != n or (sizes < 1).any():
                raise ValueError(f"Groups must not be empty, and must cover the {n:,} rows.")
            self.sizes = sizes
        if feature_names is not None:
            self.feature_names = feature_names
        if feature_types is not None:
            self.schema = mark_categories(self.X, self.schema, list(feature_types))

    def set_label(self, label: Any) -> None:
        """One label for each row, or a row of them."""
        self.set_info(label=label)

    def set_weight(self, weight: Any) -> None:
        """One weight for each row or, with groups, for each group."""
        self.set_info(weight=weight)

    def set_base_margin(self, margin: Any) -> None:
        """Raw scores that replace the intercept. An empty array removes them."""
        self.set_info(base_margin=margin)

    def set_group(self, group: Any) -> None:
        """The sizes of consecutive groups."""
        self.set_info(group=group)

    def get_label(self) -> np.ndarray:
        """A flat copy, which is empty if there are no labels."""
        return _flat(self.label)

    def get_weight(self) -> np.ndarray:
        """A flat copy, which is empty if there are no weights."""
        return _flat(self.weight)

    def get_base_margin(self) -> np.ndarray:
        """A flat copy, which is empty if there is no margin."""
        return _flat(self.base_margin)

    def get_group(self) -> np.ndarray:
        """The groups' sizes, or an empty array."""
        return _flat(self.sizes).astype(np.uint32)

    def num_row(self) -> int:
        """The number of rows."""
        return self.X.shape[0]

    def num_col(self) -> int:
        """The number of features."""
        return self.X.shape[1]

    def num_nonmissing(self) -> int:
        """The number of cells that hold a value."""
        return int((~np.isnan(self.X.data if sparse.issparse(self.X) else self.X)).sum())

    @property
    def feature_names(self) -> list[str] | None:
        """None for an array that was given no names."""
        return None if self.schema.names is None else list(self.schema.names)

    @feature_names.setter
    def feature_names(self, names: Any) -> None:
        self.schema = renamed(self.schema, names)

    def slice(self, rindex: Any, allow_groups: bool = False) -> "DMatrix":
        """The rows at these positions. Each run of rows from one group stays a group."""
        if self.sizes is not None and not allow_groups:
            raise ValueError("This DMatrix has groups. Pass allow_groups=True to slice it.")
        rows, part = np.asarray(rindex, np.intp), copy.copy(self)
        part.X, part._rows = self.X[rows], None
        part.label, part.weight, part.base_margin = (
            None if values is None else values[rows]
            for values in (self.label, self.row_weight(), self.base_margin)
        )
        if self.sizes is not None:
            starts = np.flatnonzero(np.diff(self.row_group()[rows], prepend=-1))
            part.sizes = np.diff(starts, append=len(rows))
            part.weight = None if part.weight is None else part.weight[starts]
        return part

    def row_group(self) -> Any:
        return None if self.sizes is None else np.repeat(np.arange(len(self.sizes)), self.sizes)

    def row_weight(self) -> Any:
        if self.weight is None or self.sizes is None:
            return None if self.weight is None else per_row("weight", self.weight, self.num_row())
        if len(self.weight) != len(self.sizes):
            raise ValueError(
                f"weight has {len(self.weight):,} entries. With groups, give one for each of the "
                f"{len(self.sizes):,} groups."
            )
        return np.repeat(self.weight, self.sizes)

    def rows(self, schema: Schema) -> Rows:
        """The features as a model with this schema reads them."""
        rows = self._rows
        if rows is None or rows.features[1] != schema:
            rows = self._rows = Rows(align(self.X, self.schema, schema), schema)
        return rows


class QuantileDMatrix(DMatrix):
    """A `DMatrix`, which keeps its bins anyway. Training's `max_bin` is the one that counts."""

    def __init__(self, *args: Any, ref: Any = None, max_bin: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


class BorrowedMatrix(DMatrix):
    """A matrix that lives for one call, and so can share the caller's features."""

    _copies = False


def renamed(schema: Schema, names: Any) -> Schema:
    names = None if names is None else tuple(map(str, names))
    if names is not None and not len(names) == len(set(names)) == schema.n_features:
        raise ValueError(f"feature_names must be {schema.n_features} different names.")
    return replace(schema, names=names)


def require_dmatrix(name: str, value: Any) -> None:
    if not isinstance(value, DMatrix):
        raise TypeError(f"{name} must be a jaxboost.xgb.DMatrix, not {type(value).__name__}.")


def _floats(name: str, values: Any, n_rows: int) -> np.ndarray:
    values = np.array(per_row(name, values, n_rows), np.float32)
    return values[:, 0] if values.shape[1:] == (1,) else values


def _flat(values: Any) -> np.ndarray:
    return np.zeros(0, np.float32) if values is None else values.flatten()
