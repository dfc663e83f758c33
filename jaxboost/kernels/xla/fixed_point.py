"""Rounding to whole numbers, whose sums depend on neither their order nor the device."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxboost.kernels.xla import shards
from jaxboost.kernels.xla.integers import Int64, log2_ceil

MAX_ROWS = 2_000_000_000  # positions are int32, and a chunk may reach past the last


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


def find_scale(peak: Float[Array, " lanes"], axis: shards.Axis) -> Scale:
    """From the bits of each lane's largest size, as a device's `2**x` need not be exact."""
    info = jnp.finfo(peak.dtype)
    bias, word = info.maxexp - 1, jnp.dtype(f"int{info.bits}")
    exponent = lax.bitcast_convert_type(peak, word) >> info.nmant
    exponent = jnp.clip(shards.largest(exponent, axis), 1, 2 * bias - 1)
    fields = exponent, 2 * bias - exponent
    return Scale(*(lax.bitcast_convert_type(e << info.nmant, peak.dtype) for e in fields))


def row_bits(n_rows: int, axis: shards.Axis) -> int:
    """The bits by which a sum over the rows of all shards can outgrow its terms."""
    n_rows *= shards.count(axis)
    if n_rows > MAX_ROWS:
        raise ValueError(
            f"The GPU and TPU kernels take at most {MAX_ROWS:,} rows, padding included, and got "
            f"{n_rows:,}. Train on a sample."
        )
    return log2_ceil(n_rows)


def histogram_bits(n_rows: int, axis: shards.Axis) -> int:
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
