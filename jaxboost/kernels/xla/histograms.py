"""Exact histograms in 32-bit integers: each number is cut into limbs whose sums cannot overflow."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxboost.data.bins import Bins
from jaxboost.kernels.xla.lookup import owners

_SUM_BITS = 60  # shared between the number of rows and each row's precision, as in an int64


class Limbs(NamedTuple):
    """`digits[row, lane] @ place[lane]` is the row's value in that lane."""

    digits: Int[Array, "n lanes limbs"]
    place: Float[Array, "lanes limbs"]

    def value(self, sums: Int[Array, "... lanes limbs"]) -> Float[Array, "... lanes"]:
        return (sums * self.place).sum(-1)


def cut_into_limbs(values: Float[Array, "lanes n"], axis: Any, sum_bits: int = _SUM_BITS) -> Limbs:
    n_rows, peak = values.shape[1], jnp.abs(values).max(axis=1)
    if axis is not None:
        n_rows, peak = n_rows * lax.axis_size(axis), lax.pmax(peak, axis)
    row_bits = math.ceil(math.log2(n_rows))
    bits = 30 - row_bits
    exponent = jnp.frexp(peak)[1]
    rest, digits = jnp.ldexp(values.T, -exponent), []
    for _ in range(math.ceil((sum_bits - row_bits) / bits)):
        digits.append(jnp.round(rest * 2.0**bits))
        rest = rest * 2.0**bits - digits[-1]
    powers = exponent[:, None] - bits * jnp.arange(1, len(digits) + 1)
    place = jnp.ldexp(jnp.ones(powers.shape, values.dtype), powers)
    return Limbs(jnp.stack(digits, -1).astype(jnp.int32), place)


def build(
    bins: Bins, digits: Int[Array, "n lanes limbs"], slot: Int[Array, " n"], width: int
) -> tuple[Int[Array, "width bins lanes limbs"], Int[Array, "width lanes limbs"]]:
    """Each slot's histogram and total. Rows whose slot is `width` are left out."""
    layout, cells = bins.layout, bins.cells
    total = jnp.zeros((width, *digits.shape[1:]), jnp.int32).at[slot].add(digits, mode="drop")
    histogram = jnp.zeros((width, bins.n_bins, *digits.shape[1:]), jnp.int32)
    if not bins.sparse:
        index = layout.start[:-1, None] + cells.by_feature.astype(jnp.int32)
        return histogram.at[slot, index].add(digits, mode="drop"), total
    row = owners(cells.row_start, len(cells.entries))
    stored = jnp.arange(len(row)) < cells.row_start[-1]
    histogram = histogram.at[jnp.where(stored, slot[row], width), cells.entries].add(
        digits[row], mode="drop"
    )
    absent = total[:, None] - sum_by_feature(bins, histogram)
    return histogram.at[:, layout.start[:-1] + layout.absent].add(absent), total


def sum_by_feature(bins: Bins, cells: Array) -> Array:
    """Reduce the second axis from bins to features."""
    sums = jnp.zeros((len(cells), bins.n_features, *cells.shape[2:]), cells.dtype)
    return sums.at[:, owners(bins.layout.start, bins.n_bins)].add(cells)
