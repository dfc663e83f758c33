"""Sorting by unsigned keys, and counting the pairs that a score puts in order."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from jaxboost.data.wide import Wide
from jaxboost.kernels.cpu.bridge import empty, run
from jaxboost.kernels.cpu.intrinsics import VECTOR, count_below
from jaxboost.native import U, inline, kernel, share, thread_count

SHORT_LIST = 512

_DIGIT_BITS = 11
_DIGITS = 1 << _DIGIT_BITS
_ROWS_PER_THREAD = 16_384
_BLOCK = 8192  # fixed, so that sums do not depend on the number of threads


def _threads_for(n_rows: int) -> int:
    return max(1, min(thread_count(None), n_rows // _ROWS_PER_THREAD))


def radix_order(keys: list[tuple[UInt32[Array, " n"], int]]) -> Int[Array, " n"]:
    """The stable order by keys and their numbers of bits, the most significant key first."""
    n = len(keys[0][0])
    threads = _threads_for(n)
    room, counts = empty((n,), "int64"), empty((threads, _DIGITS), np.int32)
    items = Wide(np.zeros((0, 2), np.uint32), "int64")  # a row in the low half, its key in the high
    for key, bits in reversed(keys):
        (items,) = run(_attach, threads, (key, items), writes=(room,))
        for shift in np.arange(32, 32 + bits, _DIGIT_BITS, dtype=np.int32):
            (found,) = run(_count, threads, (items, shift), writes=(counts,))
            items, _ = run(_scatter, threads, (items, shift, found), writes=(room, counts))
    return items.words[:, 0].astype(np.int32)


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
    for digit in range(_DIGITS):
        own[digit] = 0
    for i in range(begin, end):
        own[_digit(items[U(i)], shift)] += 1


@kernel
def _scatter(
    thread: int, threads: int, items: Any, shift: int, counts: Any, moved: Any, places: Any
) -> None:
    """A thread's rows follow all those of lower digits, and earlier threads' of the same digit."""
    place, total = places[thread], 0
    for digit in range(_DIGITS):
        place[digit] = 0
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
    threads = _threads_for(keys.size)
    room = (threads, 2 * SHORT_LIST)  # the spare half keeps threads apart
    writes = empty(keys.shape, np.int32), empty(room, np.uint32), empty(room, np.int32)
    return run(_count_places, threads, (keys,), writes=writes)[0]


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
            place = 0
            for vector in range((n + VECTOR - 1) // VECTOR):
                place += count_below(own, vector * VECTOR, own[U(i)])
            order[index, U(place + tied[U(place)])] = i
            tied[U(place)] += 1


def ordered_pairs(
    order: Int[Array, " n"],
    score: Float[Array, " n"],
    positive: Float[Array, " n"],
    negative: Float[Array, " n"],
) -> Float[Array, ""]:
    """The sum of positive × negative over pairs in which the positive scores more; half if tied."""
    sums = jax.ShapeDtypeStruct((3, -(-len(order) // _BLOCK)), positive.dtype)
    reads = order, score, positive, negative
    pairs, above, below = run(_pair_blocks, _threads_for(len(order)), reads, writes=(sums,))[0]
    return pairs.sum() + jnp.sum(above[1:] * jnp.cumsum(below)[:-1])


@inline
def _end_of_tie(order: Any, score: Any, place: int) -> int:
    """The first place from this one on whose score is not that of the place before this one."""
    if place == 0 or place >= len(order):
        return min(place, len(order))
    low, high, tied = place, len(order), score[order[place - 1]]
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if score[order[middle]] == tied else (low, middle)
    return low


@kernel
def _pair_blocks(
    thread: int, threads: int, order: Any, score: Any, positive: Any, negative: Any, sums: Any
) -> None:
    """Each block's pairs and its two totals. Blocks stretch so as to part no tie."""
    first, stop = share(sums.shape[1], thread, threads)
    for block in range(first, stop):
        begin, end = _end_of_tie(order, score, block * _BLOCK), (block + 1) * _BLOCK
        twice = positives = negatives = lower_positives = lower_negatives = 0.0
        last = score[0]
        for i in range(begin, _end_of_tie(order, score, end)):
            row = np.uint32(order[U(i)])
            tied, last = score[row] == last, score[row]
            lower_positives = lower_positives if tied else positives
            lower_negatives = lower_negatives if tied else negatives
            positives += positive[row]
            twice += positive[row] * (lower_negatives + negatives) + negative[row] * (
                positives - lower_positives
            )
            negatives += negative[row]
        sums[0, block], sums[1, block], sums[2, block] = twice / 2, positives, negatives
