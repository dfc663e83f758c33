"""From a pandas, Polars or Arrow table to a matrix of numbers."""

import collections
import re
from collections.abc import Callable, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import Float
from narwhals.exceptions import DuplicateError

from jaxboost.data.floats import Source, stack
from jaxboost.data.levels import level_indices, sorted_levels, warn_of_quantities
from jaxboost.data.objects import Column, listed
from jaxboost.data.schema import KINDS, Schema
from jaxboost.data.series import read_column
from jaxboost.native import in_threads, thread_count

# As read in UTF-8 and in Latin-1. It hides a name's quotes from a CSV reader.
_BYTE_ORDER_MARK = re.compile('^(?:\ufeff|ï»¿)("?)(.*)\\1$', re.DOTALL)
_STORED_INDEX = re.compile(r"__index_level_\d+__")  # how Arrow keeps a filtered pandas index
_ROWS_WORTH_THREADS = 100_000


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
    levels = tuple(
        sorted_levels(column, name) if column.kind == "category" else None
        for name, column in zip(names, columns, strict=True)
    )
    for name, own in zip(names, levels, strict=True):
        if own and isinstance(table[name].dtype, nw.String | nw.Object):
            warn_of_quantities(own, name)
    schema = Schema(len(table), names, levels, missing, tuple(column.kind for column in columns))
    return _encode(columns, names, schema), schema


def align_table(
    table: dict[str, nw.Series[Any]], schema: Schema
) -> Float[np.ndarray, "rows features"]:
    """Read a table as the training columns were read: by name if they had names."""
    names = schema.names or tuple(table)
    if absent := [name for name in names if name not in table]:
        raise ValueError(
            f"X lacks {listed(absent)}, which the model was trained on. "
            f"It has {listed(list(table))}. Add or rename columns to match."
        )

    def read(j: int) -> Column:
        categorical = schema.levels is not None and schema.levels[j] is not None
        return read_column(table[names[j]], names[j], schema.missing, categorical)

    return _encode(_read_each(table, names, read), names, schema)


def _clean_names(labels: Sequence[Any]) -> list[str]:
    names = [_BYTE_ORDER_MARK.sub(r"\2", str(label)) for label in labels]
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(f"X has several columns named {listed(repeated)}. Rename or drop them.")
    return names


def _read_each(
    table: dict[str, nw.Series[Any]], names: Sequence[str], read: Callable[[int], Column]
) -> list[Column]:
    batch = 1 if len(table[names[0]]) >= _ROWS_WORTH_THREADS else len(names)
    batches = in_threads(
        lambda *ends: list(map(read, range(*ends))), len(names), batch, thread_count(None)
    )
    return [column for columns in batches for column in columns]


def _encode(
    columns: list[Column], names: Sequence[str], schema: Schema
) -> Float[np.ndarray, "rows features"]:
    sources = []
    for j, (name, column) in enumerate(zip(names, columns, strict=True)):
        levels = schema.levels[j] if schema.levels else None
        if column.kind == "empty":
            sources.append(Source(column.values))
        elif levels is None:
            sources.append(_numbers(column, schema.kinds[j] if schema.kinds else "number", name))
        elif column.kind in ("category", "number"):
            sources.append(level_indices(column, levels, name))
        else:
            raise _changed(name, column.kind, "category")
    return stack(sources)


def _numbers(column: Column, trained: str, name: str) -> Source:
    """The values of a column that was of this kind, and not categorical, in training."""
    kind, source = column.kind, Source(column.values)
    if kind == "category" and not isinstance(column.present_levels[0], str):
        kind, source = "number", Source(column.values, np.array([*column.levels, None], float))
    if kind == trained or (trained, kind) == ("empty", "number"):
        return source
    if trained == "empty":  # no tree has split on it, so whatever it holds now is harmless
        return Source(np.full(len(column.values), np.nan, np.float32))
    raise _changed(name, kind, trained)


def _changed(name: str, kind: str, trained: str) -> ValueError:
    return ValueError(
        f"Column {name!r} of X holds {KINDS[kind]}, but held {KINDS[trained]} in training. "
        f"Convert it to {KINDS[trained]}."
    )
