"""From whatever users pass as X to a matrix of floats."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float, Shaped

from jaxboost.data import tables
from jaxboost.data.floats import as_floats, blank, can_hold
from jaxboost.data.schema import KINDS, Schema
from jaxboost.data.tables import read_objects
from jaxboost.runtime.arrays import AnyArray, is_traced

Features = Float[AnyArray, "rows features"] | scipy.sparse.csr_array

_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))


def read_features(
    X: Any, schema: Schema | None = None, missing: float | None = None, same_table: bool = False
) -> tuple[Features, Schema]:
    """Read X as float32 or float64, without changing it and, where possible, without a copy.

    NaN is missing, and a categorical cell is the index of its category.

    Args:
        X: A NumPy or JAX array, nested lists, a SciPy sparse matrix, or a table.
        schema: The training columns to align X to. With none, it is found from X.
        missing: A number that also means missing. A schema brings its own.
        same_table: X and the training rows are parts of one table, so they are coded alike.

    Returns:
        The matrix and its schema. Sparse input gives a canonical CSR array whose absent entries
        stay absent. JAX input gives a JAX array, unless it holds integers too large for float32.
        All else gives a NumPy array in C or Fortran order.
    """
    missing = read_marker(missing) if schema is None else schema.missing
    if isinstance(X, np.ndarray | list | tuple):
        matrix = _read_array(X, missing)
    elif isinstance(X, jax.Array):
        matrix = _read_jax(X, missing)
    elif scipy.sparse.issparse(X):
        matrix = _read_sparse(X, missing)
    elif (table := tables.as_table(X)) is not None:
        columns = tables.table_columns(table)
        _check_shape((len(table), len(columns)))
        if schema is None:
            return tables.learn_table(columns, missing)
        if schema.names is None:
            _check_width(len(columns), schema)
        return tables.align_table(columns, schema, same_table), schema
    else:
        matrix = _read_array(X, missing)

    if schema is None:
        return matrix, Schema(matrix.shape[1], missing=missing)
    _check_no_categories(schema)
    _check_width(matrix.shape[1], schema)
    return matrix, schema


def _read_array(X: Any, missing: float | None) -> Float[np.ndarray, "rows features"]:
    if isinstance(X, np.ma.MaskedArray):
        mask = np.ma.getmaskarray(X)
        return np.where(mask, np.nan, _read_array(X.filled(0), missing))
    try:
        array = np.asarray(X)
    except ValueError as error:
        raise ValueError("The rows of X differ in length. Fill the gaps with NaN.") from error
    if array.ndim == 0:
        raise ValueError(f"X must be an array, a table or a sparse matrix, not {type(X).__name__}.")
    _check_shape(array.shape)
    if array.dtype not in _FLOATS:
        if array.dtype.kind in "OSUT":
            array = _read_objects(np.asarray(X, dtype=object))
        else:
            _check_real(array.dtype)
            array = as_floats(array)
    flags = array.flags
    if not (flags.forc and flags.aligned):
        array = array.copy(order="K")
    return blank(array, missing)


def _read_objects(array: Shaped[np.ndarray, "rows features"]) -> Float[np.ndarray, "rows features"]:
    matrix = np.empty(array.shape, order="F")
    for j, values in enumerate(array.T):
        column = read_objects(values.tolist(), j)
        if column.kind not in ("number", "empty"):
            raise ValueError(
                f"Column {j} of X holds {KINDS[column.kind]}, but an array must hold numbers. "
                "Convert it, or pass X as a pandas, Polars or Arrow table."
            )
        matrix[:, j] = column.values
    return matrix


def _read_jax(X: Shaped[Array, "rows features"], missing: float | None) -> Features:
    _check_shape(X.shape)
    _check_real(X.dtype)
    if jnp.issubdtype(X.dtype, jnp.integer) and X.dtype.itemsize > 2:
        if is_traced(X):
            X = X.astype(float)
        elif as_floats(np.array([X.min(initial=0), X.max(initial=0)])).dtype == np.float64:
            return blank(np.asarray(X, np.float64), missing)
        else:
            X = X.astype(jnp.float32)
    elif X.dtype not in _FLOATS:
        X = X.astype(jnp.float32)
    return jnp.where(missing == X, jnp.nan, X) if can_hold(X.dtype, missing) else X


def _read_sparse(X: Any, missing: float | None) -> scipy.sparse.csr_array:
    _check_shape(X.shape)
    _check_real(X.dtype)
    try:
        matrix = scipy.sparse.csr_array(X)  # a new object, which may share the buffers of X
        matrix.check_format()  # kernels do not check bounds
    except ValueError as error:
        raise ValueError(f"X is not a valid sparse matrix: {error}. Build it anew.") from error
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    matrix.data = blank(np.ascontiguousarray(as_floats(matrix.data)), missing)
    return matrix


def read_marker(missing: Any) -> float | None:
    """The number that marks missing cells, or None if only NaN does."""
    if missing is not None and not isinstance(missing, numbers.Real):
        raise ValueError(f"missing must be a number or None, not {missing!r}.")
    return None if missing is None or math.isnan(missing) else float(missing)


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        flat = "Reshape it to (-1, 1) if it is one column, or to (1, -1) if it is one row."
        cure = flat if len(shape) < 2 else "Reshape it to (len(X), -1)."
        raise ValueError(f"X must have shape (rows, columns), not {shape}. {cure}")
    if shape[1] == 0:
        raise ValueError("X has no columns. Give it at least one.")


def _check_real(dtype: np.dtype) -> None:
    if dtype.kind not in "biuf" and not np.can_cast(dtype, np.float32):  # as bfloat16 can
        raise ValueError(
            f"X has dtype {dtype}, but an array must hold real numbers. "
            "Convert it, or pass dates and text in a pandas, Polars or Arrow table."
        )


def _check_width(width: int, schema: Schema) -> None:
    if width != schema.n_features:
        raise ValueError(
            f"X has {width} columns, but the model was trained on {schema.n_features}. "
            "Pass the same columns, in the same order."
        )


def _check_no_categories(schema: Schema) -> None:
    if schema.names and schema.categories and any(schema.categories):
        name = schema.names[np.argmax(schema.n_categories > 0)]
        raise ValueError(
            f"X is an array, but the model was trained on a table whose column {name!r} is "
            "categorical. Pass X as a table with the same columns, to match categories by value."
        )
