"""Reading ragged and sparse arrays."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, UInt32


def bisect(
    is_below: Callable[[Int[Array, " n"]], Bool[Array, " n"]],
    low: Int[Array, " n"],
    high: Int[Array, " n"],
) -> Int[Array, " n"]:
    """In each range, the first position that is not below its target, or `high`."""

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        below = is_below(middle) & (low < high)
        return jnp.where(below, middle + 1, low), jnp.where(below, high, middle)

    return lax.while_loop(lambda bounds: jnp.any(bounds[0] < bounds[1]), halve, (low, high))[0]


def find_entry(
    row_start: Int[Array, " n+1"],
    entries: Int[Array, " entries"],
    low: Int[Array, " n"],
    high: Int[Array, " n"],
) -> tuple[Int[Array, " n"], Bool[Array, " n"]]:
    """The position of each row's entry from `low` to below `high`, and whether it has one."""
    at = bisect(lambda i: entries[i] < low, row_start[:-1], row_start[1:])
    return at, (at < row_start[1:]) & (entries[at] < high)


def owners(start: Int[Array, " runs+1"], size: int) -> Int[Array, " size"]:
    """The run that each position of a ragged axis belongs to. Padding goes to the last."""
    runs = jnp.searchsorted(start, jnp.arange(size, dtype=start.dtype), side="right") - 1
    return jnp.minimum(runs, len(start) - 2).astype(jnp.int32)


def has_level(
    sets: UInt32[Array, "sets words"], index: Int[Array, " n"], level: Int[Array, " n"]
) -> Bool[Array, " n"]:
    bit = sets[index, level >> 5] >> (level & 31).astype(jnp.uint32) & 1
    return (level >= 0) & (level < 32 * sets.shape[1]) & (bit == 1)
