"""A sort for compiled code that is quick on a CPU too, where XLA's own is very slow."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, Shaped, UInt32

from jaxboost.kernels.cpu.radix import SHORT_LIST, order_by_counting, radix_order

FEW_ROWS = 2048  # below this, XLA is as quick as a call into Numba

_SIGN = np.uint32(1 << 31)


def argsort(*keys: Shaped[Array, " n"]) -> Int[Array, " n"]:
    """The stable ascending order by the first key, then the second, and so on. NaN comes last.

    Under `jax.vmap`, the whole batch is one sort.
    """
    return _order(*(word[None] for key in keys for word in _words(lax.stop_gradient(key))))[0]


def _words(key: Shaped[Array, " n"]) -> list[UInt32[Array, " n"]]:
    """Unsigned numbers that sort as the key does, the most significant first."""
    key, real = jnp.asarray(key), jnp.issubdtype(key.dtype, jnp.floating)
    if key.dtype.itemsize < 4:
        key = key.astype(np.float32 if real else np.int32)
    if real:
        key = jnp.where(key == 0, 0, jnp.where(jnp.isnan(key), np.nan, key))  # one zero, one NaN
    high, *low = lax.bitcast_convert_type(key, np.uint32).reshape(len(key), -1).T[::-1]
    if not real:
        return [high ^ _SIGN if key.dtype.kind == "i" else high, *low]
    negative = high >= _SIGN
    return [jnp.where(negative, ~high, high | _SIGN), *(jnp.where(negative, ~w, w) for w in low)]


@jax.custom_batching.custom_vmap
def _order(*words: UInt32[Array, "lists n"]) -> Int[Array, "lists n"]:
    lists, n = shape = words[0].shape

    def portable() -> Array:
        return lax.sort((*words, lax.broadcasted_iota(np.int32, shape, 1)), num_keys=len(words))[-1]

    def on_cpu() -> Array:
        if n <= SHORT_LIST and len(words) == 1:
            return order_by_counting(words[0])
        which = lax.broadcasted_iota(np.uint32, shape, 0)
        keys = [(which.ravel(), (lists - 1).bit_length())] * (lists > 1)
        order = radix_order(keys + [(word.ravel(), 32) for word in words])
        return order.reshape(shape) - n * which.astype(np.int32)

    if lists * n < FEW_ROWS:
        return portable()
    return lax.platform_dependent(cpu=on_cpu, default=portable)


class _MoreLists:
    """An object, as a function would print its address in the jaxprs that programs are keyed on."""

    def __call__(self, size: int, batched: list[bool], *words: Array) -> tuple[Array, bool]:
        shape = (size, *words[0].shape[-2:])
        lists = (jnp.broadcast_to(word, shape).reshape(size * shape[1], shape[2]) for word in words)
        return _order(*lists).reshape(shape), True

    def __repr__(self) -> str:
        return "more_lists"


_order.def_vmap(_MoreLists())
