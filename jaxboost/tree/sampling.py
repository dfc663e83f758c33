"""Drawing rows and features."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.config import Params
from jaxboost.runtime.arrays import AnyArray, ratio

_THRESHOLD_PASSES = 4
_EVEN_SHARE = 0.1  # of the average gradient, added to each so that no weight becomes huge


class RowSample(NamedTuple):
    """The rows that one tree learns from."""

    chosen: Bool[AnyArray, " n"]
    factor: Float[Array, " n"] | None  # on each row's derivatives; None if all rows are used

    def weigh(self, values: Float[Array, "k n"]) -> Float[Array, "k n"]:
        return values if self.factor is None else values * self.factor


def sample_rows(
    key: Array,
    params: Params,
    g: Float[Array, "k n"],
    present: Bool[AnyArray, " n"],
    group: Int[AnyArray, " n"] | None,
) -> RowSample:
    """Draw among the rows that are `present`, each on its own or by `group`."""
    if params.subsample is None:
        return RowSample(present, None)
    draw = _uniform(key, jnp.arange(len(present)) if group is None else group)
    if params.sampling_method == "uniform":
        factor = (draw < params.subsample).astype(g.dtype)
    else:
        chance = _chance_by_gradient(lax.stop_gradient(g), present, params.subsample)
        factor = jnp.where(draw < chance, ratio(1.0, chance), 0)
    return RowSample(present & (factor > 0), lax.stop_gradient(factor))


def _chance_by_gradient(
    g: Float[Array, "k n"], present: Bool[AnyArray, " n"], share: Any
) -> Float[Array, " n"]:
    size, n = jnp.abs(g), present.sum()
    size = ratio(size, size.sum(axis=1, keepdims=True) / n).mean(axis=0) + _EVEN_SHARE * present

    def rescale(_: Any, scale: Array) -> Array:  # rows that are certain leave the rest more draws
        certain = size * scale >= 1
        wanted = ratio(share * n - certain.sum(), jnp.where(certain, 0, size).sum())
        return jnp.maximum(scale, wanted)

    scale = lax.fori_loop(0, _THRESHOLD_PASSES, rescale, jnp.zeros((), g.dtype))
    return jnp.minimum(size * scale, 1)


def _uniform(key: Array, ids: Int[AnyArray, " n"]) -> Float[Array, " n"]:
    """A number from 0 to 1 for each id, which does not depend on where or how often it occurs."""
    words = jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, ids))
    return ((words[:, 0] ^ words[:, 1]) >> 9).astype(jnp.float32) / 2**23


def sample_features(key: Array, fraction: Any, among: Bool[Array, " f"]) -> Bool[Array, " f"]:
    """A share of the features `among`, rounded down as in XGBoost, but at least one."""
    if fraction is None:
        return among
    count = jnp.maximum(1, jnp.floor(fraction * among.sum() * (1 + 1e-6))).astype(jnp.int32)
    draw = jnp.where(among, jax.random.bits(key, among.shape, jnp.uint32) >> 1, jnp.uint32(2**31))
    return among & (draw <= jnp.sort(draw)[count - 1])
