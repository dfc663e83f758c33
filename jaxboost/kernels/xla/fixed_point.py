"""Exact sums: values are rounded to integers, whose sums depend on neither order nor device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int, UInt32

Axis = str | tuple[str, ...] | None

MAX_ROWS = 2_000_000_000  # positions are int32, and a chunk may reach past the last

MATMUL_PLACES = 1024  # a one-hot product over more places than this is slower than any scatter
CHUNK_CELLS = 1 << 27  # the most terms, or elements of a one-hot matrix, in one pass
TILE_ROWS = 2048  # each tile has its own accumulators, which keeps sums exact and spreads atomics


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


def count_shards(axis: Axis) -> int:
    return 1 if axis is None else lax.axis_size(axis)


def max_over_shards(values: Array, axis: Axis) -> Array:
    return values if axis is None else lax.pmax(values, axis)


def sum_over_shards(values: Any, axis: Axis) -> Any:
    if axis is None:
        return values
    if isinstance(values, Int64):
        return values.reduce(lambda limbs: lax.psum(limbs, axis), count_shards(axis))
    return lax.psum(values, axis)


class Scale(NamedTuple):
    """For each lane, the power of two that is over half of its largest value, and the inverse."""

    power: Float[Array, " lanes"]
    inverse: Float[Array, " lanes"]

    def to_whole(self, values: Float[Array, "... lanes"], bits: int) -> Float[Array, "... lanes"]:
        """Whole numbers of size at most `2**bits`."""
        # Clipping also keeps XLA from multiplying the two factors first, which could overflow.
        return jnp.round(jnp.clip(values * self.inverse, -2, 2) * 2.0 ** (bits - 1))

    def from_whole(self, sums: Float[Array, "... lanes"], bits: int) -> Float[Array, "... lanes"]:
        return sums * 2.0 ** (1 - bits) * self.power


def find_scale(peak: Float[Array, " lanes"], axis: Axis) -> Scale:
    """From the bits of each lane's largest size, as a device's `2**x` need not be exact."""
    info = jnp.finfo(peak.dtype)
    bias, word = info.maxexp - 1, jnp.dtype(f"int{info.bits}")
    exponent = lax.bitcast_convert_type(peak, word) >> info.nmant
    exponent = jnp.clip(max_over_shards(exponent, axis), 1, 2 * bias - 1)
    fields = exponent, 2 * bias - exponent
    return Scale(*(lax.bitcast_convert_type(e << info.nmant, peak.dtype) for e in fields))


def row_bits(n_rows: int, axis: Axis) -> int:
    """The bits by which a sum over the rows of all shards can outgrow its terms."""
    n_rows *= count_shards(axis)
    if n_rows > MAX_ROWS:
        raise ValueError(
            f"The GPU and TPU kernels take at most {MAX_ROWS:,} rows, padding included, and got "
            f"{n_rows:,}. Train on a sample."
        )
    return log2_ceil(n_rows)


def histogram_bits(n_rows: int, axis: Axis) -> int:
    """A row's precision: what an int64 can hold, but only two digits where speed matters."""
    growth = row_bits(n_rows, axis)
    return 62 - growth if growth < 20 else min(39, 62 - growth)


def digit_shifts(bits: int, digit_bits: int) -> range:
    return range(0, bits + 1, digit_bits)


def to_digits(whole: Float[Array, "..."], shifts: range) -> Int[Array, "... digits"]:
    """Signed digits, lowest first, of size at most `2**(shifts.step - 1)`."""
    digits = []
    for shift in reversed(shifts):
        digits.insert(0, jnp.round(whole * 2.0**-shift))
        whole -= digits[0] * 2.0**shift
    return jnp.stack(digits, axis=-1).astype(jnp.int32)


def from_digits(sums: Int[Array, "... digits"], shifts: range) -> Int64:
    terms: Any = [Int64.shifted(sums[..., i], shift) for i, shift in enumerate(shifts)]
    return sum(terms[1:], terms[0])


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
