"""Reading a pandas, Polars or Arrow table: its columns, their kinds and their categories."""

import collections
import datetime as dt
import decimal
import numbers
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import Float, Int, Shaped
from narwhals.exceptions import DuplicateError

from jaxboost.data.floats import Source, as_floats, blank, fits_float32, stack
from jaxboost.data.schema import KINDS, MAX_CATEGORIES, Category, Schema
from jaxboost.data.spellings import match_categories
from jaxboost.runtime.threads import in_threads

_GLANCE = 4096  # rows that usually settle a question about the whole column

# Digits amid the marks of amounts, dates and times: 1.5e3, "1 234,5", $12, 40%, 2020-01-31T10:00Z.
_QUANTITY = re.compile(r"[\s$€£(+.-]*\d[\d\s.,'/:eET+-]*[\s$€£%)Z]*")
_MANY_CATEGORIES = 32
_NEARLY_ALL, _TELLING_ROWS, _TELLING_CATEGORIES = 0.9, 20, 5

# As read in UTF-8 and in Latin-1. It hides a name's quotes from a CSV reader.
_BYTE_ORDER_MARK = re.compile('^(?:\ufeff|ï»¿)("?)(.*)\\1$', re.DOTALL)
_STORED_INDEX = re.compile(r"__index_level_\d+__")  # how Arrow keeps a filtered pandas index
_ROWS_WORTH_THREADS = 100_000


class Column(NamedTuple):
    """A column of one of the schema's `KINDS`.

    If it has categories, its values index them. A row is missing at -1, or if its category is None.
    """

    kind: str
    values: Shaped[np.ndarray, " rows"]
    categories: Sequence[Any] = ()
    zoned: bool = False  # whether its dates have a time zone

    @property
    def present_categories(self) -> list[Any]:
        return [category for category in self.categories if category is not None]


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
        texts = [str(value) if here else None for value, here in zip(values, present, strict=True)]
        return Column(kind, np.arange(len(values)), texts)
    result = np.full(len(values), np.nan)
    result[present] = list(map(float if kind == "number" else _object_seconds, found))
    zoned = {bool(getattr(value, "tzinfo", None)) for value in found} if kind == "date" else set()
    if len(zoned) > 1:
        raise ValueError(
            f"Column {name!r} of X mixes times with and without a time zone. Give them all one."
        )
    return Column(kind, result, zoned=any(zoned))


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


def read_column(
    series: nw.Series[Any], name: str, missing: float | None, categorical: bool = False
) -> Column:
    """Read a column as the kind that it is, or as "empty" if all of it is missing."""
    dtype = series.dtype
    if dtype.is_nested() or isinstance(dtype, nw.Binary):
        raise unsupported(name, dtype)
    # Integers that stand for categories skip float64, which would merge large ids.
    ids = categorical and (dtype.is_integer() or isinstance(dtype, nw.Object))
    if ids or isinstance(dtype, nw.String | nw.Categorical | nw.Enum):
        declared = categorical or not isinstance(dtype, nw.String)
        column = _read_categories(series, name, missing, declared)
    else:
        column = _read_values(series, dtype, name)
    if column.kind == "category":
        return column
    values = column.values
    if column.kind == "number" and missing is not None:
        values = blank(as_floats(values), missing)
    if all(np.isnan(values[:rows]).all() for rows in (1, _GLANCE, None)):
        return Column("empty", values.astype(np.float32))
    return column._replace(values=values)


def _read_values(series: nw.Series[Any], dtype: Any, name: str) -> Column:
    if isinstance(dtype, nw.Decimal | nw.Int128 | nw.UInt128):
        series = series.cast(nw.String).cast(nw.Float64)  # direct casts round differently
    elif isinstance(dtype, nw.Boolean) and series.null_count():
        series = series.cast(nw.Float32)
    values = series.to_numpy()
    if values.dtype.kind == "O":
        return read_objects(values.tolist(), name)
    if values.dtype.kind in "mM":
        kind = "date" if values.dtype.kind == "M" else "duration"
        return Column(kind, seconds(values), zoned=bool(getattr(dtype, "time_zone", None)))
    if values.dtype.kind not in "biuf":
        raise unsupported(name, values.dtype)
    if dtype.is_integer() and values.dtype == np.float64 and fits_float32(values):
        values = values.astype(np.float32)  # nulls made these integers float64
    return Column("number", values)


def _read_categories(
    series: nw.Series[Any], name: str, missing: float | None, declared: bool
) -> Column:
    """Numbers are categories only if `declared`: objects that start with gaps pass for text."""
    try:
        codes, distinct = _factorize(series)
    except TypeError as error:
        raise unsupported(name, "list, dict or the like") from error
    # A column can declare categories that no row has. Code -1 marks the slot appended for it.
    used = np.zeros(len(distinct) + 1, bool)
    used[codes[:_GLANCE]] = True
    if not used[:-1].all():
        used[codes] = True
    distinct = [value if here else None for value, here in zip(distinct, used, strict=False)]
    column = read_objects(distinct, name)
    if column.kind == "category":
        return column._replace(values=codes)
    if column.kind != "number" or not declared:
        return column._replace(values=np.append(column.values, np.nan)[codes])
    present = ~np.isnan(blank(column.values, missing))
    if not present.any():
        return Column("empty", np.full(len(codes), np.nan))
    plain = iter(_plain_numbers([distinct[i] for i in np.flatnonzero(present)]))
    return Column("category", codes, [next(plain) if here else None for here in present])


def _factorize(series: nw.Series[Any]) -> tuple[Int[np.ndarray, " rows"], list[Any]]:
    """Each row's index into a list of values, or -1. Narwhals has no such operation."""
    native = series.to_native()
    if series.implementation.is_pandas_like():
        if native.dtype.name == "category":
            return native.array.codes, native.array.categories.tolist()
        codes, distinct = native.factorize()
        return codes, distinct.tolist()
    if series.implementation.is_pyarrow():
        encoded = native.dictionary_encode()
        if any(chunk.dictionary.null_count for chunk in encoded.chunks):  # Arrow cannot merge these
            encoded = encoded.cast(encoded.type.value_type).dictionary_encode()
        encoded = encoded.combine_chunks()
        codes = encoded.indices.cast("int32").fill_null(-1)
        return codes.to_numpy(), encoded.dictionary.tolist()
    if series.dtype == nw.Object:  # Polars cannot compare objects
        return np.arange(len(series)), series.to_list()
    distinct = series.drop_nulls().unique()
    if isinstance(series.dtype, nw.Categorical | nw.Enum):  # their own codes can have gaps
        own = distinct.to_native().to_physical().to_numpy().astype(int)
        lookup = np.full(own.max(initial=0) + 2, -1, np.int32)
        lookup[own] = np.arange(len(own))
        codes = series.to_native().to_physical().cast(int).fill_null(-1).to_numpy()
        return lookup[codes], distinct.to_list()
    indices = list(range(len(distinct)))
    codes = series.replace_strict(distinct.to_list(), indices, default=-1, return_dtype=nw.Int32)
    return codes.to_numpy(), distinct.to_list()


def _plain_numbers(values: list[Any]) -> list[Category]:
    """The values as one built-in type, which a model file can name."""
    for plain, family in ((bool, bool | np.bool_), (int, numbers.Integral)):
        if all(isinstance(value, family) for value in values):
            return list(map(plain, values))
    return list(map(float, values))


def sorted_categories(column: Column, name: str) -> tuple[Category, ...]:
    categories = set(column.present_categories)
    if len(categories) > MAX_CATEGORIES:
        raise ValueError(
            f"Column {name!r} of X has {len(categories):,} categories, and the limit is "
            f"{MAX_CATEGORIES:,}. Convert it if it holds numbers or dates; otherwise merge its "
            "rare categories or drop it."
        )
    return tuple(sorted(categories))


def warn_of_quantities(categories: Sequence[Category], name: str) -> None:
    """One "?" makes a CSV reader load numbers as text. Digits with leading zeros are ids."""
    texts = [category for category in categories if isinstance(category, str)]
    ids = all(map(str.isdigit, texts)) and any(text[0] == "0" and text != "0" for text in texts)
    if len(texts) < _MANY_CATEGORIES or ids:
        return
    others = [text for text in texts if not _QUANTITY.fullmatch(text)]
    if len(others) <= len(texts) // 10:
        example = next(text for text in reversed(texts) if _QUANTITY.fullmatch(text))
        besides = f" It also holds {listed(others)}." if others else ""
        warnings.warn(
            f"Column {name!r} of X is text, so its {len(texts):,} values are categories with no "
            f"order, but they look like numbers or dates, such as {example!r}.{besides} Convert "
            "it to numbers or dates, or to a category type if that is meant.",
            stacklevel=2,
        )


def category_indices(
    column: Column, categories: Sequence[Category], name: str, same_table: bool
) -> Source:
    """Each row's index into `categories`; NaN if its value is missing or not among them."""
    if column.kind == "number":
        if column.values.dtype == np.float32 and categories and isinstance(categories[0], float):
            categories = np.array(categories, np.float32).tolist()  # so a float32 0.1 finds 0.1
        distinct, codes = np.unique(column.values, return_inverse=True)
        column = Column("category", codes, distinct.tolist())
    found, known = column.present_categories, categories
    if known and isinstance(found[0], str) != isinstance(known[0], str):
        # CSV readers and Polars categories turn 7 into "7" and back.
        found, known = list(map(_parse, found)), list(map(_parse, known))
        parsed = [category for category in known if category is not None]
        if None in found or not parsed or len(set(parsed)) < len(parsed):
            raise ValueError(
                f"Column {name!r} of X holds {listed(column.present_categories)}, but its "
                f"categories in training were {listed(categories)}. Give it the type it had then."
            )
    lookup = np.full(len(column.categories) + 1, np.nan, np.float32)
    present = [i for i, category in enumerate(column.categories) if category is not None]
    lookup[present] = np.array(match_categories(found, known), float)
    if not same_table:
        _refuse_recoding(column, lookup, categories, name)
    return Source(column.values, lookup)


def _refuse_recoding(
    column: Column, lookup: np.ndarray, known: Sequence[Category], name: str
) -> None:
    """New categories are missing, but a column of little else has been coded in another way.

    A few rows, a few new categories, or ids that hardly repeat are no evidence of that.
    """
    if not known or np.isnan(lookup).sum() < 3:  # its last entry is for missing values
        return
    rows = np.bincount(column.values[column.values >= 0], minlength=len(column.categories))
    found = {i: c for i, c in enumerate(column.categories) if c is not None and c == c}
    unseen = [i for i in found if np.isnan(lookup[i])]
    n_distinct, n_rows = len({found[i] for i in unseen}), rows[unseen].sum()
    if (
        n_rows >= max(_TELLING_ROWS, _NEARLY_ALL * rows[list(found)].sum())
        and n_distinct >= _NEARLY_ALL * len(set(found.values()))
        and np.clip(len(known) / 2, 2, _TELLING_CATEGORIES) <= n_distinct < _NEARLY_ALL * n_rows
    ):
        raise ValueError(
            f"Column {name!r} of X holds {listed(sorted({found[i] for i in unseen}))}, but its "
            f"categories in training were {listed(known)}, so nearly every row would count as "
            "missing. Code it as in training. If these are new categories, replace them with None, "
            "or train without the column."
        )


def _parse(category: Category) -> Category | None:
    """The number that a category spells, if any."""
    if not isinstance(category, str):
        return category
    for parse in (int, float):
        try:
            return parse(category)
        except ValueError:
            continue
    return {"true": True, "false": False}.get(category.lower())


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
    named: Any = zip(_clean_names(table.columns), table.iter_columns(), strict=True)
    return {name: series for name, series in named if not _STORED_INDEX.fullmatch(name)}


def without_stored_index(table: nw.DataFrame[Any]) -> Any:
    """The user's own kind of table, with only the feature columns."""
    stored = [name for name in table.columns if _STORED_INDEX.fullmatch(str(name))]
    return (table.drop(stored) if stored else table).to_native()


def learn_table(
    table: dict[str, nw.Series[Any]], missing: float | None
) -> tuple[Float[np.ndarray, "rows features"], Schema]:
    """Read a training table, and find its schema."""
    names = tuple(table)
    columns = _read_each(table, names, lambda j: read_column(table[names[j]], names[j], missing))
    categories = tuple(
        sorted_categories(column, name) if column.kind == "category" else None
        for name, column in zip(names, columns, strict=True)
    )
    for name, own in zip(names, categories, strict=True):
        if own and isinstance(table[name].dtype, nw.String | nw.Object):
            warn_of_quantities(own, name)
    kinds = tuple(column.kind for column in columns)
    zoned = tuple(column.zoned for column in columns) if "date" in kinds else None
    schema = Schema(len(table), names, categories, missing, kinds, zoned=zoned)
    return _encode(columns, names, schema, same_table=True), schema


def align_table(
    table: dict[str, nw.Series[Any]], schema: Schema, same_table: bool
) -> Float[np.ndarray, "rows features"]:
    """Read a table as the training columns were read: by name if they had names."""
    names = schema.names or tuple(table)
    if absent := [name for name in names if name not in table]:
        raise ValueError(
            f"X lacks {listed(absent)}, which the model was trained on. "
            f"It has {listed(list(table))}. Add or rename columns to match."
        )

    def read(j: int) -> Column:
        categorical = schema.categories is not None and schema.categories[j] is not None
        return read_column(table[names[j]], names[j], schema.missing, categorical)

    return _encode(_read_each(table, names, read), names, schema, same_table)


def _clean_names(labels: Sequence[Any]) -> list[str]:
    names = [_BYTE_ORDER_MARK.sub(r"\2", str(label)) for label in labels]
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(f"X has several columns named {listed(repeated)}. Rename or drop them.")
    return names


def _read_each(
    table: dict[str, nw.Series[Any]], names: Sequence[str], read: Callable[[int], Column]
) -> list[Column]:
    batch = 1 if len(table[names[0]]) >= _ROWS_WORTH_THREADS else len(names)
    batches = in_threads(lambda *ends: list(map(read, range(*ends))), len(names), batch)
    return [column for columns in batches for column in columns]


def _encode(
    columns: list[Column], names: Sequence[str], schema: Schema, same_table: bool
) -> Float[np.ndarray, "rows features"]:
    sources = []
    for j, (name, column) in enumerate(zip(names, columns, strict=True)):
        categories = schema.categories[j] if schema.categories else None
        if column.kind == "empty":
            sources.append(Source(column.values))
        elif categories is None:
            sources.append(_numbers(column, schema.kinds[j] if schema.kinds else "number", name))
            if schema.zoned and schema.kinds and schema.kinds[j] == "date":
                _check_zone(column, schema.zoned[j], name)
        elif column.kind in ("category", "number"):
            sources.append(category_indices(column, categories, name, same_table))
        else:
            raise _changed(name, column.kind, "category")
    return stack(sources)


def _numbers(column: Column, trained: str, name: str) -> Source:
    """The values of a column that was of this kind, and not categorical, in training."""
    kind, source = column.kind, Source(column.values)
    if kind == "category" and not isinstance(column.present_categories[0], str):
        kind, source = "number", Source(column.values, np.array([*column.categories, None], float))
    if kind == trained or (trained, kind) == ("empty", "number"):
        return source
    if trained == "empty":  # no tree has split on it, so whatever it holds now is harmless
        return Source(np.full(len(column.values), np.nan, np.float32))
    raise _changed(name, kind, trained)


def _check_zone(column: Column, zoned_in_training: bool, name: str) -> None:
    if column.zoned != zoned_in_training:
        now, then = ("a", "none") if column.zoned else ("no", "one")
        cure = "Remove it" if column.zoned else "Say which zone these times are in"
        raise ValueError(
            f"Column {name!r} of X has {now} time zone, but had {then} in training, so its times "
            f"could be hours off. {cure}, as with .dt.tz_localize in pandas."
        )


def _changed(name: str, kind: str, trained: str) -> ValueError:
    return ValueError(
        f"Column {name!r} of X holds {KINDS[kind]}, but held {KINDS[trained]} in training. "
        f"Convert it to {KINDS[trained]}."
    )
