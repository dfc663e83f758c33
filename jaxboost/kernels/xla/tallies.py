"""The two ways to add up digits by place. Each tile of rows has accumulators of its own.

So a sum has few enough terms to stay exact, and a crowded place has many copies for a GPU's
atomic additions to spread over.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxboost.kernels.xla.integers import log2_ceil

MATMUL_PLACES = 1024  # a one-hot product over more places than this is slower than any scatter
CHUNK_CELLS = 1 << 27  # the most terms, or elements of a one-hot matrix, in one pass
TILE_ROWS = 2048


def by_method(method: str | None, matmul_applies: bool, fn: Callable[[str], Any]) -> Any:
    """Call `fn` with the method that was asked for, or with that of the platform."""
    if method == "scatter" or not matmul_applies:
        return fn("scatter")
    if method == "matmul":
        return fn("matmul")
    return lax.platform_dependent(tpu=partial(fn, "matmul"), default=partial(fn, "scatter"))


def digit_bits(method: str, tile: int) -> int:
    """The width of a signed digit whose sums over a tile are exact.

    A TPU multiplies bfloat16, which holds whole numbers up to 2**8, and adds in float32, which
    holds them up to 2**24.
    """
    return 31 - log2_ceil(tile) if method == "scatter" else min(9, 25 - log2_ceil(tile))


def scatter(
    place: Int[Array, "tiles rows columns"], digits: Int[Array, "tiles rows lanes d"], size: int
) -> Int[Array, "tiles size lanes d"]:
    """Add each row's digits at each of its places. Those from `size` on are left out."""
    tiles, _, *cell = digits.shape
    first = size * jnp.arange(tiles, dtype=jnp.int32)[:, None, None]
    place = jnp.where(place < size, first + place, tiles * size)
    sums = jnp.zeros((tiles * size, *cell), jnp.int32).at[place]
    sums = sums.add(digits[:, :, None], mode="drop", wrap_negative_indices=False)
    return sums.reshape(tiles, size, *cell)


def matmul(
    place: Int[Array, "tiles rows columns"], digits: Int[Array, "tiles rows lanes d"], size: int
) -> Int[Array, "tiles columns size lanes d"]:
    """As `scatter`, but each column has places of its own."""
    one_hot = (place[..., None] == jnp.arange(size, dtype=jnp.int32)).astype(jnp.bfloat16)
    sums = jnp.einsum(
        "trcs,trld->tcsld", one_hot, digits.astype(jnp.bfloat16), preferred_element_type=jnp.float32
    )
    return sums.astype(jnp.int32)
