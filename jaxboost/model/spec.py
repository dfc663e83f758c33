"""The parts of a model beside its trees: what it takes and gives, and linear coefficients."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float
from scipy import sparse

from jaxboost.data.schema import Schema
from jaxboost.losses.links import PicklesLinkByName
from jaxboost.runtime.arrays import is_traced, static

_BLOCK_CELLS = 1 << 16


@dataclass(frozen=True)
class UnsavedLink:
    """Stands for a custom link that was not passed to `load`."""

    name: str


@dataclass(frozen=True)
class Spec(PicklesLinkByName):
    """What a model takes and gives.

    Attributes:
        n_outputs: None if the raw score is a scalar.
        offset: For each output, a float64 part of the raw score that training left out.
        n_jobs: Threads for prediction. It is not saved.
        choices: The names and values of the parameters that chose how leaves were solved.
    """

    schema: Schema
    link: Any
    n_outputs: int | None
    offset: tuple[float, ...]
    needs_margin: bool
    trees_per_round: int
    n_jobs: int | None = None
    choices: tuple[tuple[str, str], ...] = ()


def margin_rows(margin: Any, k: int) -> Float[Array, "k n"]:
    if margin.shape[1:] != ((k,) if k > 1 else ()):
        expected = f"(n, {k}), a column for each output" if k > 1 else "(n,)"
        raise ValueError(f"base_margin has shape {margin.shape}, but this loss needs {expected}.")
    return margin.T if k > 1 else margin[None]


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
