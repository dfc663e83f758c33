"""Columns of numbers from Python objects, dates and durations."""

import datetime as dt
import decimal
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped


class Column(NamedTuple):
    """A column of one of the schema's `KINDS`.

    A category's values index its levels. A row is missing if that is -1, or if its level is None.
    """

    kind: str
    values: Shaped[np.ndarray, " rows"]
    levels: Sequence[Any] = ()

    @property
    def present_levels(self) -> list[Any]:
        return [level for level in self.levels if level is not None]


def read_objects(values: Sequence[Any], name: str | int) -> Column:
    """Read Python objects, which have to be all text, all numbers, all dates or all durations."""
    present = np.array([not is_missing(value) for value in values], bool)
    found = [value for value, here in zip(values, present, strict=True) if here]
    examples = {type(value): value for value in found}.values()
    kinds = {_kind_of(value, name): value for value in examples}
    if len(kinds) > 1:
        raise ValueError(
            f"Column {name!r} of X mixes types, such as {listed(list(kinds.values()))}. "
            "Convert it to numbers or to text, with None or NaN where a value is missing."
        )
    kind = next(iter(kinds), "empty")
    if kind == "category":
        levels = [str(value) if here else None for value, here in zip(values, present, strict=True)]
        return Column(kind, np.arange(len(values)), levels)
    result = np.full(len(values), np.nan)
    result[present] = list(map(float if kind == "number" else _object_seconds, found))
    return Column(kind, result)


def is_missing(value: Any) -> bool:
    if isinstance(value, float | np.generic | decimal.Decimal):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def _kind_of(value: Any, name: str | int) -> str:
    if isinstance(value, str) or type(value).__name__ == "Interval":  # as made by pandas.cut
        return "category"
    if isinstance(value, dt.date | np.datetime64):
        return "date"
    if isinstance(value, dt.timedelta | dt.time | np.timedelta64):
        return "duration"
    if isinstance(value, numbers.Real | decimal.Decimal | np.bool_):
        return "number"
    raise unsupported(name, type(value).__name__)


def seconds(times: Shaped[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Whole seconds and the rest are converted apart, so that every unit rounds alike."""
    times = times.astype(np.promote_types(times.dtype, f"{times.dtype.kind}8[s]"), copy=False)
    tick = np.ones((), times.dtype.str.replace("M", "m"))
    per_second = np.timedelta64(1, "s") // tick
    whole, rest = np.divmod(times.view(np.int64), per_second)
    return np.where(np.isnat(times), np.nan, whole + rest / per_second)


def _object_seconds(value: Any) -> float:
    if isinstance(value, np.generic):
        return float(seconds(np.asarray(value)))
    if isinstance(value, dt.time):
        value = dt.datetime.combine(dt.date(1970, 1, 1), value)
    if isinstance(value, dt.datetime):
        value = value - dt.datetime(1970, 1, 1, tzinfo=value.tzinfo and dt.UTC)
    elif isinstance(value, dt.date):
        value = value - dt.date(1970, 1, 1)
    nanoseconds = value.microseconds * 1000 + getattr(value, "nanoseconds", 0)
    return value.days * 86_400 + value.seconds + nanoseconds / 1e9


def listed(values: Sequence[Any]) -> str:
    more = f" and {len(values) - 8:,} more" if len(values) > 8 else ""
    return ", ".join(map(repr, values[:8])) + more


def unsupported(name: str | int, dtype: Any) -> ValueError:
    return ValueError(
        f"Column {name!r} of X holds values of type {dtype}, which trees cannot split. "
        "Convert it to columns of real numbers, text or dates, or drop it."
    )
