"""Rows with all that belongs to them."""

import copy
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Bool
from scipy import sparse

from jaxboost.data.features import read_features, read_marker
from jaxboost.data.schema import Schema
from jaxboost.data.tables import is_missing
from jaxboost.pickles import PicklesByPublicName
from jaxboost.runtime.arrays import as_real, is_traced, padded_size
from jaxboost.runtime.devices import from_dlpack

_RESERVED = {
    "weight": "weight=",
    "group": "group=",
    "y": "y=",
    "mask": "",
    "params": "loss_params=",
}


class Cache(dict[Any, Any]):
    """What was worked out for earlier fits. JAX takes it for a leaf, so its keys need not sort."""

    def get_or_make(self, key: Any, stamp: Any, make: Callable[[], Any]) -> Any:
        """Each key keeps one value, which serves while the `stamp` of its inputs stays the same."""
        entry = self.get(key)
        if entry is None or entry[0] != stamp:
            entry = self[key] = stamp, make()
        return entry[1]

    def __reduce__(self) -> tuple:
        return type(self), ()  # a pickle leaves it out


Kept = Cache  # its name in the pickles of version 0.1.0


class Data(PicklesByPublicName):
    """A table and its per-row arrays, matched by position. It keeps its bins between fits.

    Args:
        X: A NumPy, JAX or DLPack array, a pandas, Polars or Arrow table, or a SciPy matrix.
        y: Targets of shape `(n,)` or `(n, m)`.
        weight: Finite and not negative.
        base_margin: Raw scores that the model adds to, of shape `(n,)` or `(n, outputs)`.
        extras: Arrays that the loss, the link and metrics get by name.
        group: One id for each row, in any order.
        missing: A number that marks missing cells of `X`, besides NaN.
    """

    is_fold = False  # of the training table, so its categories are coded alike
    may_have_changed = False  # in place, since it was last binned
    _weight_before_tracing = None

    def __init__(
        self,
        X: Any,
        y: Any = None,
        *,
        weight: Any = None,
        base_margin: Any = None,
        extras: Mapping[str, Any] | None = None,
        group: Any = None,
        missing: float | None = None,
    ) -> None:
        self.X, self.missing = _own_array("X", X), read_marker(missing)
        shape = getattr(self.X, "shape", ())
        n = self.n_rows = shape[0] if len(shape) == 2 else self.features[0].shape[0]
        self.y = None if y is None else _drop_single_column(per_row("y", y, n))
        self.weight = None if weight is None else _read_weight(weight, n)
        self.base_margin = None if base_margin is None else _read_margin(base_margin, n)
        self.extras = _read_extras(extras, n)
        self.group_ids, self.group = (None, None) if group is None else _read_group(group, n)
        self.padded_rows = padded_size(n)  # folds raise it, to share one compiled program
        self.bins, self.shards = Cache(), Cache()

    @cached_property
    def features(self) -> tuple[Any, Schema]:
        """X as numbers, and its columns, for training."""
        return read_features(self.X, missing=self.missing)

    def aligned(self, schema: Schema) -> Any:
        """X as numbers, in the columns and categories of a model."""
        if self.missing not in (None, schema.missing):
            raise ValueError(
                f"This Data has missing={self.missing}, but training had missing={schema.missing}. "
                "Use the same marker for both."
            )
        return read_features(self.X, schema, same_table=self.is_fold)[0]

    def per_row(self) -> dict[str, Any]:
        """The arrays that may be traced."""
        return {name: vars(self)[name] for name in ("y", "weight", "base_margin", "extras")}

    def replace(self, **parts: Any) -> Self:
        """A copy with other per-row arrays, which are not checked. It shares the bins."""
        other = copy.copy(self)
        vars(other).update(parts)
        return other

    def read_again(self) -> Self:
        """A copy that sees X as it is now, and shares the bins if its values are the same."""
        if isinstance(self.X, jax.Array):
            return self
        other = self.replace(may_have_changed=True)
        vars(other).pop("features", None)
        if (n_rows := getattr(self.X, "shape", [self.n_rows])[0]) != self.n_rows:
            raise ValueError(
                f"X had {self.n_rows:,} rows when this jb.Data was made, and now has {n_rows:,}. "
                "Make a new one."
            )
        return other

    @property
    def known_weight(self) -> np.ndarray | None:
        """The weights, without any factor that is traced."""
        return self._weight_before_tracing if is_traced(self.weight) else self.weight

    @property
    def counted(self) -> Bool[np.ndarray, " n"] | None:
        """False for the rows that are known to have weight zero, or None if there are none."""
        if self.known_weight is None:
            return None
        counted = as_real(np.asarray(self.known_weight)) > 0
        return None if counted.all() or not counted.any() else counted

    def scale_weights(self, factor: Any) -> Self:
        """With each row's weight multiplied by its factor, which may be traced."""
        weight = factor if self.weight is None else self.weight * factor
        return self.replace(weight=weight, _weight_before_tracing=self.known_weight)

    def weigh_positives(self, factor: Any) -> Self:
        """With the weight of the rows whose label is 1 multiplied by `scale_pos_weight`."""
        self.features  # noqa: B018 (read once, so that the copy shares it)
        return self.scale_weights(1 + (factor - 1) * (self.y == 1))

    def map_rows(self, fn: Callable[["Data"], Any]) -> Any:
        """`fn(self)`, for a function of the features with a result for each row."""
        return fn(self)

    def __len__(self) -> int:
        return self.n_rows

    def __repr__(self) -> str:
        parts = [k for k in ("y", "weight", "base_margin", "group") if vars(self)[k] is not None]
        return f"Data({', '.join([f'{self.n_rows:,} rows', *parts, *self.extras])})"


def as_training_data(X: Any, y: Any = None, **parts: Any) -> Data:
    data = as_data(X, y, **parts)
    return data.read_again() if data is X else data


def as_data(X: Any, y: Any = None, **parts: Any) -> Data:
    if not isinstance(X, Data):
        return Data(X, y, **parts)
    for name, part in {"y": y, **parts}.items():
        if part is not None:
            raise ValueError(f"X is a jb.Data, so give {name} to jb.Data(...) and not beside it.")
    return X


def _own_array(name: str, values: Any) -> Any:
    if isinstance(values, jax.Array) and not is_traced(values) and not values.is_fully_addressable:
        if values.is_fully_replicated:
            return values.addressable_data(0)
        raise ValueError(
            f"{name} has rows in other processes. Each process passes only its own rows, and "
            "mesh= to train."
        )
    return from_dlpack(values)


def per_row(name: str, values: Any, n_rows: int) -> Any:
    """A numeric array with one entry for each row: in NumPy, unless it is traced."""
    values = jax.numpy.asarray(values) if is_traced(values) else _to_numbers(name, values)
    if values.ndim == 0 or len(values) != n_rows:
        raise ValueError(
            f"{name} has shape {values.shape}, but X has {n_rows:,} rows. Give one entry a row, "
            f"and split {name} together with X."
        )
    return values


def _to_numbers(name: str, values: Any) -> np.ndarray:
    values = _own_array(name, values)
    if sparse.issparse(values):
        values = values.toarray()
    if isinstance(values, np.ma.MaskedArray) and values.mask.any():
        values = values.astype(float).filled(np.nan)
    try:
        array = np.asarray(values)
        if array.dtype == object:
            array = _unbox(array)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    example = f" such as {array.flat[0]!r}" if array.size else ""
    raise ValueError(
        f"{name} must hold numbers, not {array.dtype} values{example}. "
        "Encode labels as 0, 1, 2, ..."
    )


def _unbox(objects: np.ndarray) -> np.ndarray:
    """Python objects as numbers, with NaN for None and its kin. Text stays, even digits."""
    if any(isinstance(item, str) for item in objects.flat):
        return objects
    if all(isinstance(item, int) and abs(item) < 2**63 for item in objects.flat):
        return objects.astype(np.int64)  # floats would merge long ids
    numbers = [np.nan if is_missing(item) else float(item) for item in objects.flat]
    return np.reshape(numbers, objects.shape)


def _drop_single_column(values: Any) -> Any:
    return values[:, 0] if values.shape[1:] == (1,) else values


def _refuse_rows(name: str, values: Any, bad: Any, rule: str) -> None:
    if bad.any():
        row = int(np.argwhere(bad)[0, 0])
        raise ValueError(f"{name} is {values[row]} in row {row}. {rule}")


def _read_weight(weight: Any, n_rows: int) -> Any:
    weight = _drop_single_column(per_row("weight", weight, n_rows))
    if weight.ndim != 1:
        raise ValueError(f"weight has shape {weight.shape}. Give one number for each row.")
    if not is_traced(weight):
        bad = ~(np.isfinite(weight) & (weight >= 0))
        rule = "Weights must be finite and not negative: use 0 to ignore a row."
        _refuse_rows("weight", weight, bad, rule)
        if n_rows and not weight.any():
            raise ValueError(
                "weight is zero in every row, from row 0 on. Give some row a positive weight."
            )
    return weight


def _read_margin(margin: Any, n_rows: int) -> Any:
    margin = _drop_single_column(per_row("base_margin", margin, n_rows))
    if not is_traced(margin):
        rule = "Margins must be finite: drop rows whose exposure is zero before taking its log."
        _refuse_rows("base_margin", margin, ~np.isfinite(margin), rule)
    return margin


def _read_extras(extras: Any, n_rows: int) -> dict[str, Any]:
    if extras is None:
        return {}
    if not isinstance(extras, Mapping) or not all(isinstance(name, str) for name in extras):
        raise TypeError("extras must be a dict from names to arrays, such as {'exposure': e}.")
    for name in extras.keys() & _RESERVED.keys():
        instead = f", or pass it as {_RESERVED[name]}" if _RESERVED[name] else ""
        raise ValueError(f"extras cannot use the name {name!r}. Rename it{instead}.")
    return {name: per_row(f"extras[{name!r}]", values, n_rows) for name, values in extras.items()}


def _read_group(group: Any, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids in order, and each row's position among them."""
    if is_traced(group):
        raise TypeError("group cannot be traced: it sets the shape of the program. Close over it.")
    ids = _drop_single_column(np.asarray(_own_array("group", group)))
    if ids.shape != (n_rows,):
        raise ValueError(
            f"group has shape {ids.shape}, but X has {n_rows:,} rows. Give one id a row; for "
            "group sizes, that is np.repeat(np.arange(len(sizes)), sizes)."
        )
    if ids.dtype.kind == "f":
        _refuse_rows("group", ids, np.isnan(ids), "Every row needs a group.")
    try:
        distinct, position = np.unique(ids, return_inverse=True)
        return distinct, position.astype(np.int32)
    except TypeError:
        raise ValueError(
            "group has missing or mixed ids. Give every row a number, or a string."
        ) from None
