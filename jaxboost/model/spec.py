"""The parts of a model beside its trees: what it takes and gives, and linear coefficients."""

from collections.abc import Callable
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
from jaxboost.runtime.arrays import AnyArray, is_traced, static
from jaxboost.tree.forest import Forest

_BLOCK_CELLS = 1 << 16


@dataclass(frozen=True)
class UnsavedLink:
    """Stands for a custom link that was not passed to `load`."""

    name: str


@dataclass(frozen=True)
class Spec(PicklesLinkByName):
    """What a model takes and gives."""

    schema: Schema
    link: Callable[..., Any] | UnsavedLink | None
    n_outputs: int | None  # None if the raw score is a scalar
    offset: tuple[float, ...]  # for each output, a float64 part of the score that training left out
    needs_margin: bool
    trees_per_round: int
    n_jobs: int | None = None  # for prediction. It is not saved.
    choices: tuple[tuple[str, str], ...] = ()  # the parameters that chose how leaves were solved


def margin_rows(margin: Any, k: int) -> Float[Array, "k n"]:
    if margin.shape[1:] != ((k,) if k > 1 else ()):
        expected = f"(n, {k}), a column for each output" if k > 1 else "(n,)"
        raise ValueError(f"base_margin has shape {margin.shape}, but this loss needs {expected}.")
    return margin.T if k > 1 else margin[None]


@register_dataclass
@dataclass(frozen=True)
class Linear:
    """The linear booster, which adds `coef @ (x - centre)` to the raw score."""

    coef: Float[AnyArray, "k f"]  # as they stood after the model's `best_iteration`
    centre: Float[AnyArray, " f"]  # near the training means, so that large features do not cancel
    n_rounds: int = static()  # that were trained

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


def layout_params(forest: Forest, spec: Spec) -> dict[str, Any]:
    """The parameters that give rounds of this model's trees, with its leaf width."""
    width = forest.nodes.value.shape[1]
    return {
        "multi_strategy": "multi_output_tree" if width > 1 else "one_output_per_tree",
        "num_parallel_tree": spec.trees_per_round * width // len(spec.offset),
    }
