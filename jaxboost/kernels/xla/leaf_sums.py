"""Sums over the rows of each leaf."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxboost.kernels.xla import shards, tallies
from jaxboost.kernels.xla.fixed_point import digit_shifts, find_scale, row_bits, to_digits
from jaxboost.kernels.xla.integers import Int64, log2_ceil

_SUM_BITS = 79  # a leaf keeps its digits beside one that is many orders heavier
_LONGEST_TILE = 1 << 20


def leaf_sums(
    leaf: Int[Array, " n"],
    values: Float[Array, "lanes n"],
    n_nodes: int,
    method: str | None,
    axis: shards.Axis,
) -> Float[Array, "nodes lanes"]:
    finite, bits = jnp.isfinite(values), _SUM_BITS - row_bits(len(leaf), axis)
    scale = find_scale(jnp.where(finite, jnp.abs(values), 0).max(axis=1), axis)
    whole = scale.to_whole(jnp.where(finite, values, 0).T, bits)
    sums = tallies.by_method(
        method,
        n_nodes <= tallies.MATMUL_PLACES,
        lambda method: _add_whole(leaf, whole, bits, n_nodes, method, axis),
    )
    others = lax.cond(
        finite.all(),
        lambda: jnp.zeros_like(sums),
        lambda: jax.ops.segment_sum(jnp.where(finite, 0, values).T, leaf, n_nodes),
    )
    return scale.from_whole(sums, bits) + shards.total(others, axis)


def _add_whole(
    leaf: Int[Array, " n"],
    whole: Float[Array, "n lanes"],
    bits: int,
    n_nodes: int,
    method: str,
    axis: shards.Axis,
) -> Float[Array, "nodes lanes"]:
    """Each digit is added up exactly, and only then do the digits meet, as floats."""
    n, lanes = whole.shape
    tile = min(max(tallies.TILE_ROWS, 2 << log2_ceil(n_nodes)), _LONGEST_TILE)
    shifts = digit_shifts(bits, tallies.digit_bits(method, tile))
    per_row = 4 * lanes * len(shifts) + (n_nodes if method == "matmul" else 0)
    chunk = min(n, max(1, tallies.CHUNK_CELLS // (per_row * tile)) * tile)
    tile = min(tile, n)
    tiles = -(-chunk // tile)

    def add_chunk(i: Array, sums: Int64) -> Int64:
        first = jnp.minimum(i * chunk, n - chunk)  # the last one overlaps the one before
        place, rows = (lax.dynamic_slice_in_dim(a, first, chunk) for a in (leaf, whole))
        place = jnp.where(first + jnp.arange(chunk) < i * chunk, n_nodes, place)
        place = jnp.pad(place, (0, tiles * tile - chunk), constant_values=n_nodes)
        rows = jnp.pad(rows, [(0, tiles * tile - chunk), (0, 0)]).reshape(tiles, tile, lanes)
        tally = tallies.matmul if method == "matmul" else tallies.scatter
        by_tile = tally(place.reshape(tiles, tile, 1), to_digits(rows, shifts), n_nodes)
        by_tile = Int64.shifted(by_tile.reshape(tiles, n_nodes, lanes, -1), 0)
        return sums + by_tile.reduce(lambda limbs: limbs.sum(0, jnp.uint32), tiles)

    sums = lax.fori_loop(0, -(-n // chunk), add_chunk, Int64.zeros((n_nodes, lanes, len(shifts))))
    sums = shards.total(sums, axis).to_float(whole.dtype)
    return (sums * jnp.array([2.0**shift for shift in shifts], whole.dtype)).sum(axis=-1)
