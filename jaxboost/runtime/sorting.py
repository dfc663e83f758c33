"""Sorts that are quick on a CPU, where XLA's own is very slow: for JAX code, and for kernels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, Shaped, UInt32

from jaxboost.runtime.ffi import empty, is_usable, run
from jaxboost.runtime.intrinsics import VECTOR, clear, count_below, opaque
from jaxboost.runtime.numba_jit import U, inline, kernel
from jaxboost.runtime.threads import share, thread_count
from jaxboost.runtime.wide import Wide, sortable, sortable_words

FEW_ROWS = 2048  # below this, XLA is as quick as a call into Numba

_SIGN = np.uint32(1 << 31)

SHORT_LIST = 512

_DIGIT_BITS = 11
_DIGITS = 1 << _DIGIT_BITS
_ROWS_PER_THREAD = 16_384

_RUN = 4 * VECTOR  # items that are sorted by counting, before any are merged
_ITEM_BITS = 16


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
    if real:
        return sortable_words(high, *low)
    return [high ^ _SIGN if key.dtype.kind == "i" else high, *low]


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

    if lists * n < FEW_ROWS or not is_usable():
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


def threads_for_sorting(n_rows: int) -> int:
    return max(1, min(thread_count(None), n_rows // _ROWS_PER_THREAD))


def radix_order(keys: list[tuple[UInt32[Array, " n"], int]]) -> Int[Array, " n"]:
    """The stable order by keys and their numbers of bits, the most significant key first."""
    n = len(keys[0][0])
    threads = threads_for_sorting(n)
    moved, counts = empty((n,), "int64"), empty((threads, _DIGITS), np.int32)
    items = Wide(np.zeros((0, 2), np.uint32), "int64")  # a row in the low half, its key in the high
    for key, bits in reversed(keys):
        (items,) = run(_attach, threads, (key, items), writes=(moved,))
        for shift in np.arange(32, 32 + bits, _DIGIT_BITS, dtype=np.int32):
            (found,) = run(_count, threads, (items, shift), writes=(counts,))
            items, _ = run(_scatter, threads, (items, shift, found), writes=(moved, counts))
    return jnp.asarray(items.words[:, 0], np.int32)


@inline
def _digit(item: int, shift: int) -> Any:
    return (U(item) >> U(shift)) & U(_DIGITS - 1)


@kernel
def _attach(thread: int, threads: int, key: Any, earlier: Any, items: Any) -> None:
    begin, end = share(len(items), thread, threads)
    for i in range(begin, end):
        row = earlier[U(i)] & 0xFFFFFFFF if len(earlier) else i
        items[U(i)] = U(key[U(row)]) << U(32) | U(row)


@kernel
def _count(thread: int, threads: int, items: Any, shift: int, counts: Any) -> None:
    begin, end = share(len(items), thread, threads)
    own = counts[thread]
    clear(own)
    for i in range(begin, end):
        own[_digit(items[U(i)], shift)] += 1


@kernel
def _scatter(
    thread: int, threads: int, items: Any, shift: int, counts: Any, moved: Any, places: Any
) -> None:
    """A thread's rows follow all those of lower digits, and earlier threads' of the same digit."""
    place, total = places[thread], 0
    clear(place)
    for other in range(threads):
        for digit in range(_DIGITS):
            place[digit] += counts[other, digit]
    for digit in range(_DIGITS):
        place[digit], total = total, total + place[digit]
    for other in range(thread):
        for digit in range(_DIGITS):
            place[digit] += counts[other, digit]
    begin, end = share(len(items), thread, threads)
    for i in range(begin, end):
        item = items[U(i)]
        at = place[_digit(item, shift)]
        place[_digit(item, shift)] = at + 1
        moved[np.uint32(at)] = item


def order_by_counting(keys: UInt32[Array, "lists n"]) -> Int[Array, "lists n"]:
    """The stable order of each short list."""
    threads = threads_for_sorting(keys.size)
    shape = (threads, 2 * SHORT_LIST)  # the spare half keeps threads apart
    writes = empty(keys.shape, np.int32), empty(shape, np.uint32), empty(shape, np.int32)
    return run(_count_places, threads, (keys,), writes=writes)[0]


@inline
def _count_lower(keys: Any, first: int, last: int, key: Any) -> int:
    """It reads whole vectors, so no key just after `last` may be lower."""
    count = 0
    for vector in range((last - first + VECTOR - 1) // VECTOR):
        count += count_below(keys, first + vector * VECTOR, key)
    return count


@kernel
def _count_places(thread: int, threads: int, keys: Any, order: Any, lists: Any, ties: Any) -> None:
    """A key's place is the number of lower ones, counted in vectors, plus its earlier ties."""
    own, tied, n = lists[thread], ties[thread], keys.shape[1]
    for i in range(n, n + VECTOR):
        own[U(i)] = 0xFFFFFFFF
    for index in range(*share(len(keys), thread, threads)):
        for i in range(n):
            own[U(i)], tied[U(i)] = keys[index, U(i)], 0
        for i in range(n):
            place = _count_lower(own, 0, n, own[U(i)])
            order[index, U(place + tied[U(place)])] = i
            tied[U(place)] += 1


@inline
def sort_by(items: Any, keys: Any, buffer: Any, other: Any) -> None:
    """Sort ascending 16-bit `items` by float64 `keys`, to 36 bits of mantissa, and stably.

    The last two are int64 buffers, and `VECTOR` longer than `items`.
    """
    n, bits = len(items), keys.view(np.int64)
    source, target = buffer.view(np.uint64), other.view(np.uint64)
    for i in range(n):  # unsigned words that sort as the keys do, with the item in the low bits
        keys[U(i)] += 0.0  # -0.0 becomes 0.0
        word = sortable(bits[U(i)], 2**63 - 1) ^ -(2**63)
        target[U(i)] = word >> _ITEM_BITS << _ITEM_BITS | items[U(i)]
    for i in range(n, n + VECTOR):
        target[U(i)] = U(2**64 - 1)
    for first in range(0, n, _RUN):
        last = min(first + _RUN, n)
        for i in range(first, last):
            source[U(first + _count_lower(target, first, last, target[U(i)]))] = target[U(i)]
    run = _RUN
    while run < n:
        for first in range(0, n, 2 * run):
            _merge(source, first, min(first + run, n), min(first + 2 * run, n), target)
        source, target, run = target, source, 2 * run
    for i in range(n):
        items[U(i)] = source[U(i)] & U(2**_ITEM_BITS - 1)


@inline
def _merge(source: Any, first: int, middle: int, last: int, target: Any) -> None:
    left, right = first, middle
    while left < middle and right < last:
        a, b = source[U(left)], source[U(right)]
        target[U(left + right - middle)], takes_right = min(a, b), opaque(b < a)
        left, right = left + 1 - takes_right, right + takes_right
    for i in range(left, middle):
        target[U(i + last - middle)] = source[U(i)]
    for i in range(right, last):
        target[U(i)] = source[U(i)]
