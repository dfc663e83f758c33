"""A sort for use inside a kernel. It allocates nothing, and no branch depends on the keys."""

from typing import Any

import numpy as np

from jaxboost.kernels.cpu.intrinsics import VECTOR, count_below, opaque
from jaxboost.native import U, inline

_RUN = 4 * VECTOR  # items that are sorted by counting, before any are merged
_ITEM_BITS = 16


@inline
def sort_by(items: Any, keys: Any, room: Any, more_room: Any) -> None:
    """Sort ascending 16-bit `items` by float64 `keys`, to 36 bits of mantissa, and stably.

    Both rooms are int64, and `VECTOR` longer than `items`.
    """
    n, bits = len(items), keys.view(np.int64)
    source, target = room.view(np.uint64), more_room.view(np.uint64)
    for i in range(n):  # unsigned words that sort as the keys do, with the item in the low bits
        keys[U(i)] += 0.0  # -0.0 becomes 0.0
        word = bits[U(i)] ^ (bits[U(i)] >> 63 | -(2**63))
        target[U(i)] = word >> _ITEM_BITS << _ITEM_BITS | items[U(i)]
    for i in range(n, n + VECTOR):
        target[U(i)] = U(2**64 - 1)
    for first in range(0, n, _RUN):
        last = min(first + _RUN, n)
        for i in range(first, last):
            place = first
            for at in range(first, last, VECTOR):
                place += count_below(target, at, target[U(i)])
            source[U(place)] = target[U(i)]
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
