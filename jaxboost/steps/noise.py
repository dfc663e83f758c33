"""Cheap random numbers for each row, which need not depend on the order of the rows."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt32

from jaxboost.data.bins import Bins
from jaxboost.kernels.cpu.programs import kept
from jaxboost.kernels.xla.lookup import owners

_GOLDEN = np.uint32(0x9E3779B1)


def _scramble(x: Any) -> UInt32[Array, "..."]:
    x = jnp.asarray(x).astype(jnp.uint32) + _GOLDEN
    for _ in range(2):
        x = (x ^ (x >> 16)) * _GOLDEN
    return x ^ (x >> 15)


@kept()
def row_identities(bins: Bins, y: Float[Array, "n m"]) -> UInt32[Array, " n"]:
    """A hash of each row's bins and targets."""
    cells, bits = bins.cells, lax.bitcast_convert_type(y.astype(jnp.float32), jnp.uint32)
    identity = _scramble(bits + _scramble(jnp.arange(y.shape[1]))).sum(axis=1, dtype=jnp.uint32)
    if bins.sparse:
        stored = jnp.arange(len(cells.entries)) < cells.row_start[-1]
        return identity.at[owners(cells.row_start, len(stored))].add(
            _scramble(cells.entries) * stored
        )

    def add(identity: Array, column: Array) -> tuple[Array, None]:
        return _scramble(identity + column.astype(jnp.uint32)), None

    return lax.scan(add, identity, bins.by_feature)[0]


def by_position(n_rows: int) -> UInt32[Array, " n"]:
    return _scramble(jnp.arange(n_rows))


@kept()
def shaken(
    scores: Float[Array, "k n"], size: Any, identity: UInt32[Array, " n"] | None, seed: Any
) -> Float[Array, "k n"]:
    return scores + size * noise(identity, seed, scores)


def noise(
    identity: UInt32[Array, " n"] | None, seed: Any, like: Float[Array, "k n"]
) -> Float[Array, "k n"]:
    """Uniform between -1 and 1. Without identities, rows are told apart by position."""
    rows = by_position(like.shape[1]) if identity is None else identity
    bits = _scramble(
        rows + _scramble(_scramble(seed) + jnp.arange(len(like), dtype=jnp.uint32))[:, None]
    )
    return ((bits >> 9).astype(like.dtype) + 0.5) / 2**22 - 1
