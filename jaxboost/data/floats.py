"""Numbers as floats, in the narrowest type that loses nothing. Large passes run on all cores."""

import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped
from scipy import sparse

from jaxboost.runtime.threads import in_threads

_FLOAT32_INTEGERS = 2**24  # float32 holds every integer up to here
_TILE_ROWS, _TILE_CELLS = 1 << 16, 1 << 19


class Source(NamedTuple):
    """A column of numbers, or of indices into `lookup`, where -1 is its last entry."""

    values: Shaped[np.ndarray, " rows"]
    lookup: Float[np.ndarray, " entries"] | None = None


def stack(sources: list[Source]) -> Float[np.ndarray, "rows features"]:
    """The columns side by side: float32 where that is sure to lose nothing, else float64."""
    if (view := _as_one_array(sources)) is not None:
        return view
    types = {(values if lookup is None else lookup).dtype for values, lookup in sources}
    shape = len(sources[0].values), len(sources)
    if not any(dtype.kind == "f" and dtype.itemsize > 4 for dtype in types):
        matrix = np.empty(shape, np.float32, order="F")
        if _fill(matrix, sources):
            return matrix
    matrix = np.empty(shape, np.float64, order="F")
    _fill(matrix, sources)
    return matrix


def as_floats(values: Shaped[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Real numbers in the type that `stack` chooses."""
    if values.dtype in (np.float32, np.float64):
        return values
    order = "F" if np.isfortran(values) else "C"
    return stack([Source(values.ravel(order))]).reshape(values.shape, order=order)


def fits_float32(integers: np.ndarray) -> bool:
    low, high = np.nanmin(integers, initial=0), np.nanmax(integers, initial=0)
    return int(low) >= -_FLOAT32_INTEGERS and int(high) <= _FLOAT32_INTEGERS


def can_hold(dtype: np.dtype, missing: float | None) -> bool:
    """Whether there is a marker, and this float type can hold it without overflow."""
    return missing is not None and not float(np.finfo(dtype).max) < abs(missing) < math.inf


def blank(values: Float[np.ndarray, "*shape"], missing: float | None) -> np.ndarray:
    """`values` with NaN in place of `missing`, copied only if it occurs."""
    if not can_hold(values.dtype, missing):
        return values

    def over_rows(work: Callable[[slice], Any]) -> list[Any]:
        batch = max(1, _TILE_CELLS // max(1, math.prod(values.shape[1:])))
        return in_threads(lambda *ends: work(slice(*ends)), len(values), batch)

    # The comparison is in the values' precision, so -999.9 is found in float32 too.
    if not any(over_rows(lambda rows: (values[rows] == missing).any())):
        return values
    result = np.empty_like(values)

    def write(rows: slice) -> None:
        result[rows] = np.where(values[rows] == missing, np.nan, values[rows])

    over_rows(write)
    return result


def checksum(X: Any) -> tuple[Any, ...] | None:
    """A summary of the values in a NumPy array or a CSR matrix. All else gives None."""
    if sparse.issparse(X):
        return tuple(map(checksum, (X.data, X.indices, X.indptr)))
    if not isinstance(X, np.ndarray):
        return None
    cells = X.ravel("K")
    sums = in_threads(lambda start, stop: zlib.crc32(cells[start:stop]), len(cells), _TILE_CELLS)
    return X.strides, *sums


def _fill(matrix: Float[np.ndarray, "rows features"], sources: list[Source]) -> bool:
    """Write each cell once. Gives up, and returns False, at an integer that would be rounded."""
    height = max(1, min(len(matrix), _TILE_ROWS))
    rounded: list[int] = []

    def fill(first: int, stop: int) -> None:
        for piece in range(first, stop):
            if rounded:
                return
            band, j = divmod(piece, len(sources))
            rows, (values, lookup) = slice(band * height, (band + 1) * height), sources[j]
            if lookup is not None:
                lookup.astype(matrix.dtype).take(values[rows], out=matrix[rows, j], mode="wrap")
                continue
            matrix[rows, j] = values[rows]
            long = values.dtype.kind in "iu" and values.itemsize > 2
            if long and matrix.dtype == np.float32 and not fits_float32(values[rows]):
                rounded.append(j)

    pieces = -(-len(matrix) // height) * len(sources)
    in_threads(fill, pieces, _TILE_CELLS // height)
    return not rounded


def _as_one_array(sources: list[Source]) -> Float[np.ndarray, "rows features"] | None:
    """The array whose columns these are, if there is one, as in a pandas table of one type."""
    first = sources[0].values
    owner = first.base
    if not isinstance(owner, np.ndarray) or first.dtype not in (np.float32, np.float64):
        return None
    for whole in (owner, owner.T):
        if (
            whole.shape == (len(first), len(sources))
            and whole.flags.forc
            and whole.flags.aligned
            and all(
                lookup is None and _place(values) == _place(column)
                for (values, lookup), column in zip(sources, whole.T, strict=True)
            )
        ):
            return whole
    return None


def _place(values: np.ndarray) -> tuple:
    return values.ctypes.data, values.strides, values.dtype
