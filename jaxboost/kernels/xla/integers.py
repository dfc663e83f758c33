"""64-bit integers in pairs of 32-bit words, since JAX is 32-bit by default and a TPU always is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int, UInt32


def log2_ceil(size: float) -> int:
    return (max(1, int(np.ceil(size))) - 1).bit_length()


@register_dataclass
@dataclass(frozen=True)
class Int64:
    """An array in two's complement. Arithmetic wraps around."""

    low: UInt32[Array, "..."]
    high: UInt32[Array, "..."]

    @classmethod
    def zeros(cls, shape: tuple[int, ...]) -> "Int64":
        return cls(jnp.zeros(shape, jnp.uint32), jnp.zeros(shape, jnp.uint32))

    @classmethod
    def shifted(cls, word: Int[Array, "..."], shift: int) -> "Int64":
        """`word * 2**shift`, for a signed or unsigned word."""
        if shift >= 32:
            return cls(jnp.zeros(word.shape, jnp.uint32), word.astype(jnp.uint32) << (shift - 32))
        return cls(word.astype(jnp.uint32) << shift, (word >> (31 - shift) >> 1).astype(jnp.uint32))

    def map(self, move: Callable[..., Array], *others: "Int64") -> "Int64":
        """Apply to both words a function that only moves or selects elements."""
        return jax.tree.map(move, self, *others)

    def __getitem__(self, index: Any) -> "Int64":
        return self.map(lambda word: word[index])

    def __add__(self, other: "Int64") -> "Int64":
        low = self.low + other.low
        return Int64(low, self.high + other.high + (low < other.low))

    def __sub__(self, other: "Int64") -> "Int64":
        return Int64(self.low - other.low, self.high - other.high - (self.low < other.low))

    def only(self, kept: Bool[Array, "..."]) -> "Int64":
        return self.map(lambda word: jnp.where(kept, word, 0))

    def nonzero(self) -> Bool[Array, "..."]:
        return (self.low | self.high) != 0

    def cumsum(self, axis: int) -> "Int64":
        low = jnp.cumsum(self.low, axis, jnp.uint32)
        return Int64(low, jnp.cumsum(self.high + (low < self.low), axis, jnp.uint32))

    def to_float(self, dtype: Any) -> Float[Array, "..."]:
        # With both words signed, a small negative number is not a difference of large ones.
        low = self.low.astype(jnp.int32)
        high = self.high.astype(jnp.int32) + (low < 0)
        return high.astype(dtype) * 2.0**32 + low.astype(dtype)

    def split(self, terms: int) -> UInt32[Array, "... limbs"]:
        """Limbs that are narrow enough for `terms` of them to be added up without carries."""
        bits = 32 - log2_ceil(terms)
        limbs = [(self.low >> shift) & np.uint32(2**bits - 1) for shift in range(0, 32, bits)]
        return jnp.stack([*limbs, self.high], axis=-1)

    @classmethod
    def join(cls, limbs: UInt32[Array, "... limbs"], terms: int) -> "Int64":
        """The inverse of `split`, for its results and for their sums."""
        total = cls.shifted(limbs[..., -1], 32)
        for i, shift in enumerate(range(0, 32, 32 - log2_ceil(terms))):
            total += cls.shifted(limbs[..., i], shift)
        return total

    def reduce(self, add_up: Callable[[Array], Array], terms: int) -> "Int64":
        """Apply a function that adds up at most `terms` elements and keeps a last axis."""
        return Int64.join(add_up(self.split(terms)), terms)
