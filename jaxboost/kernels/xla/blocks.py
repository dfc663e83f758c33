"""Working through a long axis in blocks, to bound the temporaries."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

BLOCK_CELLS = 1 << 24


def map_blocks(
    fn: Callable[[Any, int], Any], length: int, block: int, axis: int = 0, used: Any = None
) -> Any:
    """Join along `axis` the pytrees `fn(first, size)`. The last block overlaps the one before.

    Blocks that begin at `used` or later may be left as zeros.
    """
    block = max(1, block)
    if block >= length:
        return fn(0, length)
    one_block = jax.jit(lambda first: fn(first, block))  # so that it is traced once

    def fill(i: Any, whole: Any) -> Any:
        first = jnp.minimum(i * block, length - block).astype(jnp.int32)
        return jax.tree.map(
            lambda a, b: lax.dynamic_update_slice_in_dim(a, b, first, axis), whole, one_block(first)
        )

    whole = jax.tree.map(
        lambda a: jnp.zeros((*a.shape[:axis], length, *a.shape[axis + 1 :]), a.dtype),
        one_block.eval_shape(jnp.int32(0)),
    )
    return lax.fori_loop(0, -(-(length if used is None else used) // block), fill, whole)


def take_block(arrays: Any, first: Any, size: int) -> Any:
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, first, size), arrays)
