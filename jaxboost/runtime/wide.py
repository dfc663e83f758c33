"""64-bit numbers that survive JAX's 32-bit default."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, UInt32

from jaxboost.runtime.arrays import AnyArray, select, shared, static

_SIGN = np.uint32(1 << 31)
_HIGH_INFINITY = np.uint32(0x7FF00000)
_UNDER_ZERO = np.uint32(0x7FEFFFFF)  # the high key of the negative normal number nearest to zero
_BIAS_GAP = 1023 - 127


@register_dataclass
@dataclass(frozen=True)
class Wide:
    """A float64 or int64 array held as its bits: `words[..., 0]` low and `words[..., 1]` high."""

    words: UInt32[AnyArray, "... 2"]
    dtype: str = static(default="float64")

    @classmethod
    def of(cls, values: Any) -> "Wide":
        return cls(np.ascontiguousarray(values, np.float64)[..., None].view(np.uint32))

    def __getitem__(self, index: Any) -> Any:  # a Numba kernel sees a plain array instead
        return Wide(self.words[index], self.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.words.shape[:-1]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(np.ascontiguousarray(self.words).view(self.dtype)[..., 0], dtype, copy=copy)


INFINITY = Wide.of(np.array([np.inf]))


class Key(NamedTuple):
    """A float64 as a pair of integers that sort as it does."""

    high: UInt32[Array, "..."]
    low: UInt32[Array, "..."]


def widen(values: Any) -> Wide:
    """The same numbers as float64 bits. A subnormal float32 becomes zero, as it does in XLA."""
    if isinstance(values, Wide):
        return values
    bits = lax.bitcast_convert_type(values, jnp.uint32)
    if values.dtype == np.float64:
        return Wide(bits)
    exponent = (bits >> 23) & 0xFF
    size = ((bits & ~_SIGN) >> 3) + np.uint32(_BIAS_GAP << 20)
    size = jnp.where(exponent == 0xFF, size | _HIGH_INFINITY, size)
    words = jnp.stack([bits << 29, (bits & _SIGN) | size], axis=-1)
    return Wide(jnp.where(exponent[..., None] == 0, 0, words))


def is_nan(values: Wide) -> Bool[Array, "..."]:
    size = values.words[..., 1] & ~_SIGN
    return (size > _HIGH_INFINITY) | ((size == _HIGH_INFINITY) & (values.words[..., 0] != 0))


def truncate(values: Wide) -> Float[Array, "..."]:
    """The nearest float32 towards zero, or an infinity if there is none or the value is NaN."""
    low, high = values.words[..., 0], values.words[..., 1]
    exponent = (high >> 20) & 0x7FF
    size = (((high & ~_SIGN) - np.uint32(_BIAS_GAP << 20)) << 3) | (low >> 29)
    size = jnp.where(exponent >= _BIAS_GAP + 0xFF, 0x7F800000, size)
    size = jnp.where(exponent <= _BIAS_GAP, 0, size)
    return lax.bitcast_convert_type((high & _SIGN) | size, jnp.float32)


@shared
def sortable(bits: Any, largest: Any) -> Any:
    """A float's bits, as a signed integer up to `largest`, changed to sort as it does; or back."""
    return select(bits < 0, bits ^ largest, bits)


def sortable_words(high: UInt32[AnyArray, "..."], *low: UInt32[AnyArray, "..."]) -> list[Array]:
    """The same for a float in unsigned words, the most significant first."""
    negative = high >= _SIGN
    return [jnp.where(negative, ~high, high | _SIGN), *(jnp.where(negative, ~w, w) for w in low)]


def to_key(values: Wide) -> Key:
    low, high = values.words[..., 0], values.words[..., 1]
    return Key(*sortable_words(jnp.where((high == _SIGN) & (low == 0), 0, high), low))  # one zero


def from_key(key: Key) -> Wide:
    negative = key.high < _SIGN
    low, high = jnp.where(negative, ~key.low, key.low), key.high ^ _SIGN
    return Wide(jnp.stack([low, jnp.where(negative, ~key.high, high)], axis=-1))


def less(a: Key, b: Key) -> Bool[Array, "..."]:
    return (a.high < b.high) | ((a.high == b.high) & (a.low < b.low))


def below_midpoint(lower: Wide, upper: Wide) -> Wide:
    """The largest number under the midpoint, which is taken in float32 where that can hold it."""
    a, b = to_key(lower), to_key(upper)
    rounded = to_key(widen((truncate(lower) + truncate(upper)) / 2))
    high, low = _halve(a)
    other_high, other_low = _halve(b)
    total = low + other_low
    exact = Key(high + other_high + (total < low), total)
    # One step under zero is -0.0, which equals it, and then come subnormals, which XLA flushes.
    under = rounded.high - (rounded.low == 0)
    rounded = Key(jnp.where(under == ~_SIGN, _UNDER_ZERO, under), rounded.low - 1)
    fits = ~less(rounded, a) & less(rounded, b)
    middle = Key(*(jnp.where(fits, x, y) for x, y in zip(rounded, exact, strict=True)))
    too_low = less(middle, a)
    return from_key(Key(*(jnp.where(too_low, x, y) for x, y in zip(a, middle, strict=True))))


def _halve(key: Key) -> Key:
    return Key(key.high >> 1, (key.low >> 1) | (key.high << 31))
