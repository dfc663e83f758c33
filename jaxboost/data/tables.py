"""From the columns of a pandas, Polars or Arrow table to numbers."""

import collections
import datetime as dt
import decimal
import math
import numbers
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from jaxtyping import Float, Int, Shaped
from narwhals.exceptions import DuplicateError

from jaxboost.data.schema import KINDS, MAX_LEVELS, Level, Schema

_BYTE_ORDER_MARK = re.compile("^(\ufeff|ï»¿)")  # as read in UTF-8 and in Latin-1
_STORED_INDEX = re.compile(r"__index_level_\d+__")  # how Arrow keeps a filtered pandas index
_FLOAT32_INTEGERS = 2**24  # float32 holds every integer up to here


class Column(NamedTuple):
    """A column of some kind. A category's values index its levels, and are -1 where missing."""

    kind: str
    values: Shaped[np.ndarray, " rows"]
    levels: Sequence[Any] = ()


def as_table(X: Any) -> nw.DataFrame[Any] | None:
    """X as a narwhals table, or None if it is no table."""
    pyarrow = nw.dependencies.get_pyarrow()
    if pyarrow and isinstance(X, pyarrow.RecordBatch):
        X = pyarrow.table(X)
    try:
        table = nw.from_native(X, pass_through=True)
    except DuplicateError:
        _clean_names(getattr(X, "column_names", X.columns))  # raises the clearer error
        raise
    if isinstance(table, nw.LazyFrame):
        raise ValueError("X is a lazy table. Compute it first, as with X.collect().")
    return table if isinstance(table, nw.DataFrame) else None


def table_columns(table: nw.DataFrame[Any]) -> dict[str, nw.Series[Any]]:
    """The feature columns, by name."""
    named = zip(_clean_names(table.columns), table.iter_columns(), strict=True)
    return {name: series for name, series in named if not _STORED_INDEX.fullmatch(name)}


def learn_table(
    table: dict[str, nw.Series[Any]], missing: float | None
) -> tuple[Float[np.ndarray, "rows features"], Schema]:
    """Read a training table, and find its schema."""
    encoded, all_levels, kinds = [], [], []
    for name, series in table.items():
        column = _read_column(series, name, missing)
        levels = _sorted_levels(column, name) if column.kind == "category" else None
        encoded.append(column.values if levels is None else _level_indices(column, levels, name))
        all_levels.append(levels)
        kinds.append(column.kind)
    schema = Schema(len(table), tuple(table), tuple(all_levels), missing, tuple(kinds))
    return _stack(encoded), schema


def align_table(
    table: dict[str, nw.Series[Any]], schema: Schema
) -> Float[np.ndarray, "rows features"]:
    """Read a table as the training columns were read: by name if they had names."""
    names = schema.names or tuple(table)
    if absent := [name for name in names if name not in table]:
        raise ValueError(
            f"X lacks {_listed(absent)}, which the model was trained on. "
            f"It has {_listed(list(table))}. Add or rename columns to match."
        )
    encoded = []
    for j, name in enumerate(names):
        levels = schema.levels[j] if schema.levels else None
        column = _read_column(table[name], name, schema.missing, levels is not None)
        if levels is None:
            encoded.append(_numbers(column, schema.kinds[j] if schema.kinds else "number", name))
        else:
            encoded.append(_level_indices(column, levels, name))
    return _stack(encoded)


def read_objects(values: Sequence[Any], name: str | int) -> Column:
    """Read Python objects, which have to be all text, all numbers, all dates or all durations."""
    present = np.array([not is_missing(value) for value in values], bool)
    found = [value for value, here in zip(values, present, strict=True) if here]
    examples = {type(value): value for value in found}.values()
    kinds = {_kind_of(value, name): value for value in examples}
    if len(kinds) > 1:
        raise ValueError(
            f"Column {name!r} of X mixes types, such as {_listed(list(kinds.values()))}. "
            "Convert it to numbers or to text, with None or NaN where a value is missing."
        )
    kind = next(iter(kinds), "empty")
    if kind == "category":
        return Column(kind, np.where(present, present.cumsum() - 1, -1), list(map(str, found)))
    result = np.full(len(values), np.nan)
    result[present] = list(map(float if kind == "number" else _object_seconds, found))
    return Column(kind, result)


def as_floats(values: Shaped[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Real numbers as float32 where that is sure to lose nothing, else as float64."""
    if values.dtype.kind in "iu" and values.itemsize > 2:
        narrow = _fits_float32(values)
    else:
        narrow = values.itemsize <= 4
    return values.astype(np.float32 if narrow else np.float64, copy=False)


def can_hold(dtype: np.dtype, missing: float | None) -> bool:
    """Whether there is a marker, and this float type can hold it without overflow."""
    return missing is not None and not float(np.finfo(dtype).max) < abs(missing) < math.inf


def blank(values: Float[np.ndarray, "*shape"], missing: float | None) -> np.ndarray:
    """`values` with NaN in place of `missing`, copied only if it occurs."""
    if not can_hold(values.dtype, missing):
        return values
    hits = values == missing  # in the values' precision, so -999.9 is found in float32 too
    return np.where(hits, np.nan, values) if hits.any() else values


def _clean_names(labels: Sequence[Any]) -> list[str]:
    names = [_BYTE_ORDER_MARK.sub("", str(label)) for label in labels]
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(f"X has several columns named {_listed(repeated)}. Rename or drop them.")
    return names


def _read_column(
    series: nw.Series[Any], name: str, missing: float | None, categorical: bool = False
) -> Column:
    """Read a column as the kind that it is, or as "empty" if all of it is missing."""
    dtype = series.dtype
    if dtype.is_nested() or dtype == nw.Binary:
        raise _unsupported(name, dtype)
    # Integers that stand for levels skip float64, which would merge large ids.
    ids = categorical and (dtype.is_integer() or dtype == nw.Object)
    if ids or dtype in (nw.String, nw.Categorical, nw.Enum):
        column = _read_categories(series, name, missing)
    else:
        column = _read_values(series, name)
    if column.kind == "category":
        return column
    values = blank(column.values, missing) if column.kind == "number" else column.values
    if np.isnan(values[:1]).all() and np.isnan(values).all():
        return Column("empty", values.astype(np.float32))
    return Column(column.kind, values)


def _read_values(series: nw.Series[Any], name: str) -> Column:
    dtype = series.dtype
    if dtype in (nw.Decimal, nw.Int128, nw.UInt128):
        series = series.cast(nw.String).cast(nw.Float64)  # direct casts round differently
    elif dtype == nw.Boolean and series.null_count():
        series = series.cast(nw.Float32)
    values = series.to_numpy()
    if values.dtype.kind == "O":
        return read_objects(values.tolist(), name)
    if values.dtype.kind in "mM":
        return Column("date" if values.dtype.kind == "M" else "duration", _seconds(values))
    if values.dtype.kind not in "biuf":
        raise _unsupported(name, values.dtype)
    if dtype.is_integer() and values.dtype == np.float64 and _fits_float32(values):
        values = values.astype(np.float32)  # nulls made these integers float64
    return Column("number", as_floats(values))


def _read_categories(series: nw.Series[Any], name: str, missing: float | None) -> Column:
    try:
        codes, distinct = _factorize(series)
    except TypeError as error:
        raise _unsupported(name, "list, dict or the like") from error
    # A category can declare levels that no row has. Code -1 reads the slot appended for it.
    used = np.zeros(len(distinct) + 1, bool)
    used[codes] = True
    distinct = [value if here else None for value, here in zip(distinct, used, strict=False)]
    column = read_objects(distinct, name)
    if column.kind == "category":
        return column._replace(values=np.append(column.values, -1)[codes])
    if column.kind != "number":
        return column._replace(values=np.append(column.values, np.nan)[codes])
    present = ~np.isnan(blank(column.values, missing))
    levels = [distinct[i] for i in np.flatnonzero(present)]
    if not levels:
        return Column("empty", np.full(len(codes), np.nan))
    indices = np.append(np.where(present, present.cumsum() - 1, -1), -1)
    return Column("category", indices[codes], _plain_numbers(levels))


def _factorize(series: nw.Series[Any]) -> tuple[Int[np.ndarray, " rows"], list[Any]]:
    """Each row's index into a list of values, or -1. Narwhals has no such operation."""
    native = series.to_native()
    if series.implementation.is_pandas_like():
        codes, distinct = native.factorize()
        return codes, distinct.tolist()
    if series.implementation.is_pyarrow():
        encoded = native.dictionary_encode()
        if any(chunk.dictionary.null_count for chunk in encoded.chunks):  # Arrow cannot merge these
            encoded = encoded.cast(encoded.type.value_type).dictionary_encode()
        encoded = encoded.combine_chunks()
        return encoded.indices.cast("int64").fill_null(-1).to_numpy(), encoded.dictionary.tolist()
    if series.dtype == nw.Object:  # Polars cannot compare objects
        return np.arange(len(series)), series.to_list()
    distinct = series.drop_nulls().unique()
    indices = list(range(len(distinct)))
    codes = series.replace_strict(distinct.to_list(), indices, default=-1, return_dtype=nw.Int32)
    return codes.to_numpy(), distinct.to_list()


def _plain_numbers(values: list[Any]) -> list[Level]:
    """The values as one built-in type, which a model file can name."""
    for plain, family in ((bool, bool | np.bool_), (int, numbers.Integral)):
        if all(isinstance(value, family) for value in values):
            return list(map(plain, values))
    return list(map(float, values))


def _sorted_levels(column: Column, name: str) -> tuple[Level, ...]:
    levels = set(column.levels)
    if len(levels) > MAX_LEVELS:
        raise ValueError(
            f"Column {name!r} of X has {len(levels):,} levels, and the limit is {MAX_LEVELS:,}. "
            "Convert it if it holds numbers or dates; otherwise merge its rare levels or drop it."
        )
    return tuple(sorted(levels))


def _level_indices(
    column: Column, levels: Sequence[Level], name: str
) -> Float[np.ndarray, " rows"]:
    """Each row's index into `levels`; NaN if its value is missing or not among them."""
    if column.kind == "empty":
        return column.values
    if column.kind == "number":
        if column.values.dtype == np.float32 and levels and isinstance(levels[0], float):
            levels = np.array(levels, np.float32).tolist()  # so that a float32 0.1 finds 0.1
        distinct, codes = np.unique(column.values, return_inverse=True)
        column = Column("category", codes, distinct.tolist())
    if column.kind != "category":
        raise _changed(name, column.kind, "category")
    found, known = column.levels, levels
    if known and isinstance(found[0], str) != isinstance(known[0], str):
        # CSV readers and Polars categories turn 7 into "7" and back.
        found, known = list(map(_parse, found)), list(map(_parse, known))
        parsed = [level for level in known if level is not None]
        if None in found or not parsed or len(set(parsed)) < len(parsed):
            raise ValueError(
                f"Column {name!r} of X holds {_listed(column.levels)}, but its levels in training "
                f"were {_listed(levels)}. Give it the type that it had in training."
            )
    index = {level: i for i, level in enumerate(known)}
    lookup = [index.get(value, np.nan) for value in found]
    return np.array([*lookup, np.nan], np.float32)[column.values]


def _parse(level: Level) -> Level | None:
    """The number that a level spells, if any."""
    if not isinstance(level, str):
        return level
    for parse in (int, float):
        try:
            return parse(level)
        except ValueError:
            continue
    return {"true": True, "false": False}.get(level.lower())


def _numbers(column: Column, kind: str, name: str) -> Float[np.ndarray, " rows"]:
    """The values of a column that was of this kind, and not categorical, in training."""
    if column.kind == "category" and not isinstance(column.levels[0], str):
        column = Column("number", np.array([*column.levels, np.nan], float)[column.values])
    if column.kind in (kind, "empty") or (kind, column.kind) == ("empty", "number"):
        return column.values
    if kind == "empty":  # no tree has split on it, so whatever it holds now is harmless
        return np.full(len(column.values), np.nan, np.float32)
    raise _changed(name, column.kind, kind)


def _stack(columns: list[np.ndarray]) -> Float[np.ndarray, "rows features"]:
    dtype = np.result_type(*{column.dtype for column in columns})
    matrix = np.empty((len(columns[0]), len(columns)), dtype, order="F")
    for j, column in enumerate(columns):
        matrix[:, j] = column
    return matrix


def _fits_float32(integers: np.ndarray) -> bool:
    low, high = np.nanmin(integers, initial=0), np.nanmax(integers, initial=0)
    return int(low) >= -_FLOAT32_INTEGERS and int(high) <= _FLOAT32_INTEGERS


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
    raise _unsupported(name, type(value).__name__)


def _seconds(times: Shaped[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Whole seconds and the rest are converted apart, so that every unit rounds alike."""
    times = times.astype(np.promote_types(times.dtype, f"{times.dtype.kind}8[s]"), copy=False)
    tick = np.ones((), times.dtype.str.replace("M", "m"))
    per_second = np.timedelta64(1, "s") // tick
    whole, rest = np.divmod(times.view(np.int64), per_second)
    return np.where(np.isnat(times), np.nan, whole + rest / per_second)


def _object_seconds(value: Any) -> float:
    if isinstance(value, np.generic):
        return float(_seconds(np.asarray(value)))
    if isinstance(value, dt.time):
        value = dt.datetime.combine(dt.date(1970, 1, 1), value)
    if isinstance(value, dt.datetime):
        value = value - dt.datetime(1970, 1, 1, tzinfo=value.tzinfo and dt.UTC)
    elif isinstance(value, dt.date):
        value = value - dt.date(1970, 1, 1)
    nanoseconds = value.microseconds * 1000 + getattr(value, "nanoseconds", 0)
    return value.days * 86_400 + value.seconds + nanoseconds / 1e9


def _listed(values: Sequence[Any]) -> str:
    more = f" and {len(values) - 8:,} more" if len(values) > 8 else ""
    return ", ".join(map(repr, values[:8])) + more


def _changed(name: str, kind: str, trained: str) -> ValueError:
    return ValueError(
        f"Column {name!r} of X holds {KINDS[kind]}, but held {KINDS[trained]} in training. "
        f"Convert it to {KINDS[trained]}."
    )


def _unsupported(name: str | int, dtype: Any) -> ValueError:
    return ValueError(
        f"Column {name!r} of X holds values of type {dtype}, which trees cannot split. "
        "Convert it to columns of real numbers, text or dates, or drop it."
    )
