"""The coefficients of the linear booster."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float
from scipy import sparse

from jaxboost.data.wide import Wide
from jaxboost.kernels.forest import Forest, Nodes
from jaxboost.pytrees import is_traced, static

_BLOCK_CELLS = 1 << 16


@register_dataclass
@dataclass(frozen=True)
class Linear:
    """Adds `coef @ (x - centre)` to the raw score.

    Attributes:
        coef: `(outputs, features)`, as they stood after the model's `best_iteration`.
        centre: `(features,)`, near the training means, so that large features do not cancel.
        n_rounds: The rounds that were trained.
    """

    coef: Any
    centre: Any
    n_rounds: int = static()

    def scores(self, features: Any) -> Float[Array | np.ndarray, "k n"]:
        """`features` come from `read_features`. On the host, sums are taken in float64."""
        X = fill_missing(features)
        if sparse.issparse(X) and is_traced(self):
            X = X.tocoo()
            sums = jax.ops.segment_sum((self.coef[:, X.col] * X.data).T, X.row, X.shape[0])
            return (sums + self.at_origin()).T
        if is_traced((self, X)):
            centre = self.centre if is_traced((self.centre, X)) else np.asarray(self.centre)
            return jnp.matmul(self.coef, (X - centre).T, precision="highest")
        coef, centre = np.asarray(self.coef, np.float64), np.asarray(self.centre, np.float64)
        if sparse.issparse(X):
            return (X @ coef.T + self.at_origin()).T
        blocks = np.array_split(X, 1 + X.size // _BLOCK_CELLS)
        return np.concatenate([coef @ (block - centre).T for block in blocks], axis=1)

    def at_origin(self) -> Float[Array | np.ndarray, " k"]:
        """The score of a row of zeros."""
        centre = self.centre if is_traced(self) else np.asarray(self.centre, np.float64)
        coef = self.coef if is_traced(self) else np.asarray(self.coef)
        return -(coef * centre[..., None, :]).sum(axis=-1)


def fill_missing(X: Any) -> Any:
    """Features with zero for NaN: on the host unless they are traced, and copied only if needed."""
    if is_traced(X):
        return jnp.where(jnp.isnan(X), 0, X)
    values = X.data if sparse.issparse(X) else np.asarray(X)
    if not np.isfinite(values).all():
        if np.isinf(values).any():
            at = np.argwhere(np.isinf(values))[0]
            row, column = (a[at[0]] for a in X.tocoo().coords) if sparse.issparse(X) else at
            raise ValueError(
                f"X is infinite in row {row}, column {column}, and booster='gblinear' multiplies "
                "by it. Clip the value, or replace it with NaN, which counts as zero."
            )
        values = np.nan_to_num(values)
    if sparse.issparse(X):
        return sparse.csr_array((values, X.indices, X.indptr), X.shape)
    return values


def no_trees(n_outputs: int, dtype: Any) -> Forest:
    """The forest of a linear model."""
    index, real = np.zeros(0, np.int32), np.zeros(0, dtype)
    value = np.zeros((0, n_outputs), dtype)
    nodes = Nodes(index, index, Wide.of(real), np.zeros(0, bool), index, value, real, real)
    return Forest(nodes, index, index, index, np.zeros((0, 0), np.uint32))
