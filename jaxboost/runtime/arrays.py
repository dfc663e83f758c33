"""Small helpers for arrays, which may be NumPy's, JAX's or traced."""

import math
from collections.abc import Callable
from dataclasses import field
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Bool, Float, Int
from numba.extending import overload, register_jitable

AnyArray = Array | np.ndarray
Scalar = Float[Array, ""]
Vector = Float[Array, " k"]  # of one row's outputs
Column = Float[Array, " n"]  # with a value for each row
outside_transformations = jax.core.eval_context  # what is computed there belongs to none

with outside_transformations():
    _NOT_TRACING = get_opaque_trace_state()

_ALIGNMENT = 64
_LARGE = 1 << 22  # from here on, padding costs more than compiling again, so there is less of it

_OPTIONS: Any = {"_nrt": False, "error_model": "numpy", "forceinline": True}
shared = register_jitable(**_OPTIONS)


def require(condition: Any, problem: str = "") -> None:
    """Raise a ValueError unless it is true throughout."""
    if not np.all(condition):
        raise ValueError(problem)


def static(**options: Any) -> Any:
    """A dataclass field that is part of a pytree's structure, not one of its leaves."""
    return field(metadata={"static": True}, **options)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_transforming() -> bool:
    """Whether this call is inside `jit`, `grad` or the like, even if no argument is traced."""
    return get_opaque_trace_state() != _NOT_TRACING


def numpy_for(tree: Any) -> Any:
    """`jax.numpy` if any leaf is traced, and otherwise NumPy."""
    return jnp if is_traced(tree) else np


def real_dtype() -> np.dtype:
    """float32, or float64 if the user has enabled it."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def as_real(values: Any) -> Any:
    """Cast to `real_dtype`, on the host unless the values are in JAX already."""
    xp = jax.numpy if any(isinstance(a, jax.Array) for a in jax.tree.leaves(values)) else np
    with np.errstate(over="ignore"):  # callers look for the infinities, and can name the row
        return xp.asarray(values, real_dtype())


def read_only(array: Any) -> np.ndarray:
    """A view that Numba types the same way whoever owns the memory, so that it compiles once."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def device_put(tree: Any, *device: Any, **options: Any) -> Any:
    """One call of `jax.device_put` fails on arrays that `vmap` has batched along unlike axes."""
    put = lambda part: jax.device_put(part, *device, **options)
    return jax.tree.map(put, tree) if is_traced(tree) else put(tree)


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


def owners(start: Int[AnyArray, " runs+1"], size: int) -> Int[Array, " size"]:
    """The run that each position of a ragged axis belongs to. Padding goes to the last."""
    positions = jnp.arange(size, dtype=start.dtype)
    runs = jnp.searchsorted(start, positions, side="right", method="scan_unrolled") - 1
    return jnp.minimum(runs, len(start) - 2).astype(jnp.int32)


def select(condition: Any, yes: Any, no: Any) -> Any:
    return jnp.where(condition, yes, no)


@overload(select, jit_options=_OPTIONS)
def _select_scalar(condition, yes, no):  # noqa: ANN001, ANN202 (Numba compares the signatures)
    return lambda condition, yes, no: yes if condition else no


@shared
def clip(x: Any, low: Any, high: Any) -> Any:
    return select(x < low, low, select(x >= high, high, x))


@shared
def ratio(top: Any, bottom: Any) -> Any:
    """`top / bottom`, or zero where `bottom` is not positive."""
    return select(bottom > 0, top, 0.0) / select(bottom > 0, bottom, 1.0)
