"""Rounding sizes up, so that data of a slightly different size reuses a compiled program."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_ALIGNMENT = 64
_LARGE = 1 << 22  # from here on, padding costs more than compiling again, so there is less of it


def padded_size(size: int) -> int:
    """At most 1/16 more than `size`, or 272 more for a small one."""
    grain = max(256, 1 << max(0, size.bit_length() - (5 if size < _LARGE else 7)))
    # The offset keeps round sizes off a boundary, and strides off powers of two.
    return max(1, -(-(size - 16) // grain)) * grain + 16


def pad_rows(values: Any, size: int, fill: Any = None) -> Any:
    """Extend the first axis with `fill`, or with copies of the last row."""
    xp = jnp if isinstance(values, jax.Array) else np
    widths = [(0, size - len(values))] + [(0, 0)] * (values.ndim - 1)
    if fill is None:
        return xp.pad(values, widths, mode="edge")
    return xp.pad(values, widths, constant_values=fill)


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that XLA's CPU backend can adopt without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
