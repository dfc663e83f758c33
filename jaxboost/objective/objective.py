"""A loss bound to its rows. Scores are `(outputs, rows)`, so that XLA vectorises along the rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped, UInt32

from jaxboost.data.bins import Bins
from jaxboost.losses.loss import Scope
from jaxboost.objective.rewrites import MANY_PAIRS, without_gathers, without_storing_pairs
from jaxboost.runtime.arrays import AnyArray, owners, static
from jaxboost.runtime.cached_jit import cached_jit
from jaxboost.runtime.jaxprs import Traced

_OFF_ZERO = 1e-15
_PAIRS_PER_SCORE = 8

_GOLDEN = np.uint32(0x9E3779B1)


class Batch(NamedTuple):
    """Calls of the loss that have one shape: the rows, the groups of one size class, or the set.

    On a mesh, groups' `rows` are `(shards, calls, places)`, counted within the shard; and the whole
    set has its rows' positions there.
    """

    fn: Traced  # `fn(pred, inputs, params)` for one call, with `pred` as `(outputs, ...)`
    curvature: Traced | None  # the function whose Hessian is used, if JAX has one for it
    inputs: dict[str, Shaped[AnyArray, "calls ..."]]  # `y`, and what else the loss names
    # These two are empty for a loss of one row.
    rows: Int[AnyArray, "calls places"] = np.zeros(0, np.int32)  # the row in each place of a group
    real: Bool[AnyArray, " calls"] = np.zeros(0, bool)  # the groups that are not padding


@register_dataclass
@dataclass(frozen=True)
class Objective:
    """The weighted loss of a set of rows as a function of their scores."""

    batches: tuple[Batch, ...]
    weight: Float[AnyArray, " n"]  # zero in padding
    identity: UInt32[AnyArray, " n"] | None  # seeds each row's random numbers
    params: PyTree  # the loss's own parameters
    scope: Scope = static()
    whole_size: int | None = static()  # with `scope="all"`, the number of rows before padding
    # On a large table, rows of positive weight that can stand for all; and if these are whole
    # groups, of one size class, their inputs.
    sample: Int[AnyArray, " m"] | None = None
    sample_inputs: dict[str, Shaped[AnyArray, "groups ..."]] = field(default_factory=dict)

    def sampled(self, *arrays: Float[Array, "k n"], stride: int = 1) -> tuple[Any, ...]:
        """The objective and the arrays on the sample. Scales need no more, and then cost little."""
        if self.sample is None:
            return self, *arrays
        if self.coupled:
            return self._sampled_groups(self.sample), *(a[:, self.sample] for a in arrays)
        (batch,), rows = self.batches, self.sample[::stride]
        batch = batch._replace(inputs=jax.tree.map(lambda a: a[rows], batch.inputs))
        few = replace(self, batches=(batch,), weight=self.weight[rows], sample=None)
        return replace(few, identity=None), *(a[:, rows] for a in arrays)

    def _sampled_groups(self, rows: Int[AnyArray, " m"]) -> "Objective":
        mask = self.sample_inputs["mask"]
        like = next(b for b in self.batches if b.inputs["mask"].shape[1] == mask.shape[1])
        places = jnp.arange(mask.size).reshape(mask.shape)
        batch = Batch(
            like.fn, like.curvature, self.sample_inputs, places, jnp.ones(len(mask), bool)
        )
        identity = None if self.identity is None else self.identity[rows]
        weight = self.weight[rows] * mask.ravel()
        return Objective((batch,), weight, identity, self.params, self.scope, None)

    @property
    def coupled(self) -> bool:
        return self.scope != "row"

    @property
    def has_hessian(self) -> bool:
        return all(batch.curvature is not None for batch in self.batches)

    def terms(self, scores: Float[Array, "k n"], curvature: bool = False) -> Float[Array, " calls"]:
        """The loss of each row, of each size class of groups, or of the whole set."""
        return jnp.concatenate([self._terms(batch, scores, curvature) for batch in self.batches])

    def _terms(self, batch: Batch, scores: Array, curvature: bool) -> Array:
        fn: Any = batch.curvature if curvature else batch.fn
        if self.scope == "all":
            rows = batch.rows if batch.rows.size else slice(self.whole_size)
            return fn(scores[:, rows], batch.inputs, self.params)[None]
        if self.scope == "group":
            return _total_of_groups(fn, batch, scores, self.params)
        fn = partial(without_gathers, fn) if len(scores) > 1 else fn
        values = jax.vmap(fn, (1, 0, None))(off_zero(scores), batch.inputs, self.params)
        return jnp.where(self.weight > 0, self.weight * values, 0)

    def mean(self, scores: Float[Array, "k n"]) -> Float[Array, ""]:
        """The value that is reported."""
        return self.compute(self.terms, scores).sum() / self.total_weight

    @property
    def total_weight(self) -> Any:
        """Of the rows, or of the groups, or 1 for the whole set."""
        if self.scope == "group":
            return sum(batch.real.sum() for batch in self.batches)
        return 1 if self.coupled else self.weight.sum()

    def compute(self, fn: Callable[[Array], Any], scores: Float[Array, "k n"]) -> Any:
        """`fn(scores)`, for a function that works out this loss or its derivatives."""
        has_pairs = self.coupled and any(map(_has_many_pairs, self.batches))
        return without_storing_pairs(fn, scores) if has_pairs else fn(scores)

    def evaluate(
        self, scores: Float[Array, "k n"]
    ) -> tuple[Float[Array, " #n"], Float[Array, "k n"]]:
        """Each row's loss, or their total if rows are coupled; and the gradient, as it comes."""

        def total(scores: Array) -> tuple[Array, Array]:
            terms = self.terms(scores)
            return terms.sum(), terms

        gradient, terms = self.compute(jax.grad(total, has_aux=True), scores)
        return terms.sum(keepdims=True) if self.coupled else terms, gradient


def _has_many_pairs(batch: Batch) -> bool:
    size, calls = math.prod(batch.fn.largest_array()), len(batch.real) or 1
    pred = batch.fn.program.input_shapes()[1][0]
    return size >= _PAIRS_PER_SCORE * pred.size and size * calls >= MANY_PAIRS


def _total_of_groups(fn: Traced, batch: Batch, scores: Array, params: Any) -> Float[Array, " 1"]:
    if batch.rows.ndim == 2:
        pred = scores[:, batch.rows]
    else:  # each shard reads only its own scores, so that none has to be sent
        by_shard = scores.reshape(len(scores), len(batch.rows), -1)
        pred = jax.vmap(lambda own, rows: own[:, rows], (1, 0), 1)(by_shard, batch.rows)
        pred = pred.reshape(len(scores), len(batch.real), -1)
    pred = jnp.where(batch.inputs["mask"] & batch.real[:, None], pred, lax.stop_gradient(pred))
    values = jax.vmap(fn, (1, 0, None))(pred, batch.inputs, params)
    return jnp.where(batch.real, values, 0).sum(keepdims=True)


def off_zero(scores: Array) -> Array:
    """The usual stable formulas, built from abs and max, differentiate wrongly at exactly zero."""
    return scores + jnp.where(scores == 0, _OFF_ZERO, 0).astype(scores.dtype)


def finite_or_zero(values: AnyArray) -> Array:
    """Replace NaN and infinities with zero. A saturated row often has a derivative of 0 × inf."""
    return jnp.where(jnp.isfinite(values), values, 0)


def _scramble(x: Any) -> UInt32[Array, "..."]:
    x = jnp.asarray(x).astype(jnp.uint32) + _GOLDEN
    for _ in range(2):
        x = (x ^ (x >> 16)) * _GOLDEN
    return x ^ (x >> 15)


@cached_jit()
def row_identities(bins: Bins, y: Float[Array, "n m"]) -> UInt32[Array, " n"]:
    """A hash of each row's bins and targets."""
    cells, bits = bins.cells, lax.bitcast_convert_type(y.astype(jnp.float32), jnp.uint32)
    identity = _scramble(bits + _scramble(jnp.arange(y.shape[1]))).sum(axis=1, dtype=jnp.uint32)
    if bins.sparse:
        stored = jnp.arange(len(cells.entries)) < cells.row_start[-1]
        rows = owners(cells.row_start, len(stored))
        return identity.at[rows].add(_scramble(cells.entries) * stored)

    def add(identity: Array, column: Array) -> tuple[Array, None]:
        return _scramble(identity + column.astype(jnp.uint32)), None

    return lax.scan(add, identity, bins.by_feature)[0]


def by_position(n_rows: int) -> UInt32[Array, " n"]:
    return _scramble(jnp.arange(n_rows))


@cached_jit()
def perturb(
    scores: Float[Array, "k n"], size: Any, identity: UInt32[AnyArray, " n"] | None, seed: Any
) -> Float[Array, "k n"]:
    """Add noise of that size to the scores."""
    return scores + size * noise(identity, seed, scores)


def noise(
    identity: UInt32[AnyArray, " n"] | None, seed: Any, like: Float[Array, "k n"]
) -> Float[Array, "k n"]:
    """Uniform between -1 and 1. Without identities, rows are told apart by position."""
    rows = by_position(like.shape[1]) if identity is None else identity
    outputs = _scramble(_scramble(seed) + jnp.arange(len(like), dtype=jnp.uint32))
    bits = _scramble(rows + outputs[:, None])
    return ((bits >> 9).astype(like.dtype) + 0.5) / 2**22 - 1
