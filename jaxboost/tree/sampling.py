"""Drawing rows and features."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.config import Params
from jaxboost.runtime.arrays import ratio

_THRESHOLD_PASSES = 4
_EVEN_SHARE = 0.1  # of the average gradient, added to each so that no weight becomes huge


def sample_rows(
    key: Array,
    params: Params,
    g: Float[Array, "k n"],
    present: Bool[Array, " n"],
    group: Int[Array, " n"] | None,
) -> Float[Array, " n"]:
    """What to multiply each row's derivatives by: zero if it is left out."""
    draw = _uniform(key, jnp.arange(len(present)) if group is None else group)
    if params.sampling_method == "uniform":
        return (draw < params.subsample).astype(g.dtype)
    size, n = jnp.abs(g), present.sum()
    size = ratio(size, size.sum(axis=1, keepdims=True) / n).mean(axis=0) + _EVEN_SHARE * present

    def rescale(_: Any, scale: Array) -> Array:  # rows that are certain leave the rest more draws
        certain = size * scale >= 1
        wanted = ratio(params.subsample * n - certain.sum(), jnp.where(certain, 0, size).sum())
        return jnp.maximum(scale, wanted)

    chance = size * lax.fori_loop(0, _THRESHOLD_PASSES, rescale, jnp.zeros((), g.dtype))
    chance = jnp.minimum(chance, 1)
    return jnp.where(draw < chance, ratio(1.0, chance), 0)


def _uniform(key: Array, ids: Int[Array, " n"]) -> Float[Array, " n"]:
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
