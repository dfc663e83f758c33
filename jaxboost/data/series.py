"""Reading one column of a pandas, Polars or Arrow table."""

import numbers
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import Int

from jaxboost.data.floats import as_floats, blank, fits_float32
from jaxboost.data.objects import Column, read_objects, seconds, unsupported
from jaxboost.data.schema import Level

_GLANCE = 4096  # rows that usually settle a question about the whole column


def read_column(
    series: nw.Series[Any], name: str, missing: float | None, categorical: bool = False
) -> Column:
    """Read a column as the kind that it is, or as "empty" if all of it is missing."""
    dtype = series.dtype
    if dtype.is_nested() or isinstance(dtype, nw.Binary):
        raise unsupported(name, dtype)
    # Integers that stand for levels skip float64, which would merge large ids.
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
    return Column(column.kind, values)


def _read_values(series: nw.Series[Any], dtype: Any, name: str) -> Column:
    if isinstance(dtype, nw.Decimal | nw.Int128 | nw.UInt128):
        series = series.cast(nw.String).cast(nw.Float64)  # direct casts round differently
    elif isinstance(dtype, nw.Boolean) and series.null_count():
        series = series.cast(nw.Float32)
    values = series.to_numpy()
    if values.dtype.kind == "O":
        return read_objects(values.tolist(), name)
    if values.dtype.kind in "mM":
        return Column("date" if values.dtype.kind == "M" else "duration", seconds(values))
    if values.dtype.kind not in "biuf":
        raise unsupported(name, values.dtype)
    if dtype.is_integer() and values.dtype == np.float64 and fits_float32(values):
        values = values.astype(np.float32)  # nulls made these integers float64
    return Column("number", values)


def _read_categories(
    series: nw.Series[Any], name: str, missing: float | None, declared: bool
) -> Column:
    """Numbers are levels only if `declared`: objects that start with gaps pass for text."""
    try:
        codes, distinct = _factorize(series)
    except TypeError as error:
        raise unsupported(name, "list, dict or the like") from error
    # A category can declare levels that no row has. Code -1 marks the slot appended for it.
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


def _plain_numbers(values: list[Any]) -> list[Level]:
    """The values as one built-in type, which a model file can name."""
    for plain, family in ((bool, bool | np.bool_), (int, numbers.Integral)):
        if all(isinstance(value, family) for value in values):
            return list(map(plain, values))
    return list(map(float, values))
