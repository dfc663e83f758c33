"""What a model remembers of its training columns."""

import dataclasses
import difflib
import math
import numbers
from typing import Any, Self

import numpy as np
from jaxtyping import Int

from jaxboost.runtime.arrays import require

MAX_CATEGORIES = 65_535

# What a table's column can hold, in the words that errors use.
KINDS = {
    "number": "numbers",
    "category": "text or categories",
    "date": "dates",
    "duration": "durations",
    "empty": "no values",
}

Category = str | int | float | bool

_CATEGORY_PARSERS = {"str": str, "int": int, "float": float, "bool": lambda text: text == "True"}


@dataclasses.dataclass(frozen=True)
class Schema:
    """The columns of X. `names`, `categories` and `kinds` are None unless X was a table."""

    n_features: int
    names: tuple[str, ...] | None = None
    categories: tuple[tuple[Category, ...] | None, ...] | None = None  # of one type in each column
    missing: float | None = None  # the number that marks a missing cell, besides NaN
    kinds: tuple[str, ...] | None = None  # see `KINDS`. Times are seconds, and dates from 1970 UTC.
    absent_is_missing: bool = False  # and not zero, for an entry that a sparse matrix lacks
    zoned: tuple[bool, ...] | None = None  # which columns of dates had a time zone, if recorded

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of version 0.1.0, like model files, call the categories `levels`."""
        vars(self).update({"categories" if k == "levels" else k: v for k, v in state.items()})

    @property
    def n_categories(self) -> Int[np.ndarray, " features"]:
        """Each column's number of categories, or -1 if it is not categorical."""
        if self.categories is None:
            return np.full(self.n_features, -1)
        return np.array([-1 if own is None else len(own) for own in self.categories])

    def position(self, column: str | int) -> int:
        """The position of a column, given by its name or by its position."""
        if isinstance(column, str):
            if self.names is None:
                raise ValueError(f"X has no column names, so give {column!r} by its position.")
            if column not in self.names:
                close = difflib.get_close_matches(column, self.names, n=1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                raise ValueError(f"X has no column {column!r}.{hint}")
            return self.names.index(column)
        if isinstance(column, bool) or not isinstance(column, numbers.Integral):
            raise ValueError(f"Give a column of X by its name or position, not as {column!r}.")
        if not 0 <= column < self.n_features:
            named = str(column) in (self.names or ())
            hint = f" For the column of that name, write '{column}'." if named else ""
            raise ValueError(
                f"X has no column at position {column}: "
                f"positions run from 0 to {self.n_features - 1}.{hint}"
            )
        return int(column)

    def to_json(self) -> dict[str, Any]:
        """A dict for strict JSON. Values are text, as JSON has no infinity and no exact int64."""
        optional = {"absent_is_missing": self.absent_is_missing, "zoned": list(self.zoned or ())}
        return {
            "n_features": self.n_features,
            "names": self.names and list(self.names),
            "levels": self.categories
            and [_write_categories(categories) for categories in self.categories],
            "missing": None if self.missing is None else repr(float(self.missing)),
            "kinds": self.kinds and list(self.kinds),
        } | {key: value for key, value in optional.items() if value}

    @classmethod
    def from_json(cls, data: Any) -> Self:
        """The inverse of `to_json`. Raises ValueError for anything that it could not write."""
        try:
            schema = cls(
                n_features=data["n_features"],
                names=data["names"] and tuple(data["names"]),
                categories=data["levels"] and tuple(map(_read_categories, data["levels"])),
                missing=None if data["missing"] is None else float(data["missing"]),
                kinds=data["kinds"] and tuple(data["kinds"]),
                absent_is_missing="absent_is_missing" in data,
                zoned=tuple(map(bool, data["zoned"])) if "zoned" in data else None,
            )
            _validate(schema)
            require(schema.to_json() == data, "a field is unknown or has the wrong type")
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"The model's list of columns is damaged: {error!r}") from error
        return schema


def _write_categories(categories: tuple[Category, ...] | None) -> dict[str, Any] | None:
    if categories is None:
        return None
    kind = type(categories[0]) if categories else str
    return {"type": kind.__name__, "values": list(map(str, categories))}


def _read_categories(data: Any) -> tuple[Category, ...] | None:
    return None if data is None else tuple(map(_CATEGORY_PARSERS[data["type"]], data["values"]))


def _validate(schema: Schema) -> None:
    n = schema.n_features
    require(type(n) is int and 0 < n < 2**31, "n_features is not a positive integer")
    require(schema.missing is None or not math.isnan(schema.missing), "missing is NaN")
    for field in (schema.names, schema.categories, schema.kinds, schema.zoned):
        fits = field is None or (isinstance(field, tuple) and len(field) == n)
        require(fits, f"names, categories, kinds and zones need {n} entries")
    if schema.names is not None:
        require(all(isinstance(name, str) for name in schema.names), "a name is not text")
        require(len(set(schema.names)) == n, "a name is repeated")
    for own in filter(None, schema.categories or ()):
        require(len(own) <= MAX_CATEGORIES, f"a column has over {MAX_CATEGORIES:,} categories")
        distinct = {category for category in own if category == category}
        require(len(distinct) == len(own), "a category is repeated or NaN")
    for j, kind in enumerate(schema.kinds or ()):
        listed = schema.categories is not None and schema.categories[j] is not None
        require(kind in KINDS and (kind == "category") == listed, "a column's kind is wrong")
