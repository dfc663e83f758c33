"""Features as the linear booster multiplies by them: centred, scaled and followed by a one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy import sparse

from jaxboost.model.spec import fill_missing
from jaxboost.runtime.arrays import (
    AnyArray,
    aligned_zeros,
    as_real,
    is_traced,
    pad_rows,
    padded_size,
    real_dtype,
)

# Only a nearly full column of a sparse matrix can have a mean that dwarfs its spread.
_FULL = 0.9
_BLOCK_CELLS = 1 << 16


class Standardisation(NamedTuple):
    """How the training features were standardised."""

    centre: Float[AnyArray, " f"]
    scale: Float[AnyArray, " f"]
    varies: Bool[AnyArray, " f"]  # a constant column has no coefficient to learn, and a scale of 1
    full: Int[AnyArray, " d"] | None  # the columns that are held dense, or None if X is dense


class DesignMatrix(NamedTuple):
    """A matrix `(rows, features + 1)`. Sparse columns are centred only inside the products."""

    columns: Standardisation
    dense: Float[Array, "n d"]  # the full columns, standardised
    full: Int[AnyArray, " d"] | None
    row: Int[AnyArray, " entries"]  # of the other columns' entries, which are none if X is dense
    column: Int[AnyArray, " entries"]
    values: Float[AnyArray, " entries"]  # scaled
    shift: Float[AnyArray, " f"]  # what centring takes from each of those columns

    def times(self, coef: Float[Array, "k f+1"]) -> Float[Array, "k n"]:
        slopes, bias = coef[:, :-1], coef[:, -1:]
        if self.full is None:
            return _dot(slopes, self.dense.T) + bias
        stored = _sparse_dot(slopes, self.column, self.values, self.row, len(self.dense))
        bias -= _dot(slopes, self.shift[:, None])
        return stored + _dot(slopes[:, self.full], self.dense.T) + bias

    def transpose_times(self, g: Float[Array, "k n"]) -> Float[Array, "k f+1"]:
        sums, total = _dot(g, self.dense), g.sum(axis=1, keepdims=True)
        if self.full is not None:
            stored = _sparse_dot(g, self.row, self.values, self.column, len(self.shift))
            sums = (stored - total * self.shift).at[:, self.full].set(sums)
        return jnp.concatenate([sums, total], axis=1)


def _dot(a: Any, b: Any) -> Array:
    return jnp.matmul(a, b, precision="highest")  # GPUs otherwise round to ten bits


def _sparse_dot(vectors: Array, source: Any, values: Any, target: Any, size: int) -> Array:
    """One output at a time, so that memory follows the entries."""

    def one(vector: Array) -> Array:
        read = vector.at[source].get(mode="promise_in_bounds", wrap_negative_indices=False)
        sums = jnp.zeros(size, vector.dtype).at[target]
        return sums.add(read * values, mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.lax.map(one, vectors)


def measure_columns(features: Any, weight: Any) -> Standardisation:
    """Weighted means and deviations. They only condition the problem, and do not change it."""
    X = fill_missing(features)
    if not is_traced((X, weight)):
        weight = np.ones(X.shape[0]) if weight is None else weight.astype(np.float64)
    elif weight is None or not is_traced(X):
        weight = np.ones(X.shape[0])
    share = weight / weight.sum()
    if is_traced(X):
        X, share = jax.lax.stop_gradient((X, share))
        centre = _dot(share, X)
        mean, square, full = _dot(share, X - centre), _dot(share, (X - centre) ** 2), None
    elif sparse.issparse(X):
        full = np.flatnonzero(np.bincount(X.indices, minlength=X.shape[1]) >= _FULL * len(share))
        mean, square = share @ X, share @ X.astype(np.float64).power(2)
        centre, square, mean = as_real(mean), square - mean**2, np.zeros_like(mean)
        mean[full], square[full] = _moments(X[:, full].toarray(), centre[full], share)
    else:
        centre, full = as_real(sum(share[rows] @ X[rows] for rows in _blocks(X))), None
        mean, square = _moments(X, centre, share)
    xp, rounding = (jnp, 1e-5) if is_traced(X) else (np, 1e-10)
    varies = square - mean**2 > rounding * square
    return Standardisation(centre, as_real(xp.sqrt(xp.where(varies, square, 1))), varies, full)


def _blocks(X: np.ndarray) -> list[slice]:
    """Runs of rows whose float64 copy stays in the cache."""
    step = 1 + _BLOCK_CELLS // (1 + X.shape[1])
    return [slice(start, min(start + step, len(X))) for start in range(0, len(X), step)]


def _moments(X: np.ndarray, centre: np.ndarray, share: np.ndarray) -> np.ndarray:
    moments = np.zeros((2, X.shape[1]))
    for rows in _blocks(X):
        block = np.subtract(X[rows], centre, dtype=np.float64)
        moments += share[rows] @ block, share[rows] @ np.square(block, out=block)
    return moments


def make_design_matrix(features: Any, columns: Standardisation, size: int) -> DesignMatrix:
    """Standardise the result of `read_features`, and pad it to `size` rows."""
    X, (centre, scale, _, full) = fill_missing(features), columns
    index, real = np.zeros(0, np.int32), np.zeros(0, real_dtype())
    if not sparse.issparse(X):
        dense = _standardise(X, centre, scale, size)
        return DesignMatrix(columns, dense, None, index, index, real, real)
    if is_traced(columns):
        return make_design_matrix(X.toarray(), columns, size)
    full, entries = index if full is None else full, X.tocoo()
    rest = np.ones(len(scale), bool)
    rest[full] = False
    kept = rest[entries.col]
    row, column = entries.row[kept].astype(np.int32), entries.col[kept].astype(np.int32)
    stored = row, column, as_real(entries.data[kept] / scale[column])
    return DesignMatrix(
        columns,
        _standardise(X[:, full].toarray(), centre[full], scale[full], size),
        full,
        *(pad_rows(a, padded_size(len(row)), 0) for a in stored),
        as_real(centre / scale * rest),
    )


def _standardise(X: Any, centre: Any, scale: Any, size: int) -> Float[Array, "n d"]:
    if is_traced((X, centre)):
        return pad_rows(as_real((X - centre) / scale), size, 0)
    result = aligned_zeros((size, X.shape[1]), real_dtype())
    for rows in _blocks(X):
        np.divide(X[rows] - centre, scale, out=result[rows])
    return jax.device_put(result, may_alias=True)
