"""Groups of rows, padded into a few rectangles for a loss that sees one group at a time."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

_FREE_PADDING = 16_384
_SPARE_ROWS = 1024


class SizeClass(NamedTuple):
    """Groups of like size.

    Attributes:
        rows: Each group's rows, padded with its last.
        real: False for the copies of the last group that pad the class.
    """

    rows: Int[np.ndarray, "groups length"]
    mask: Bool[np.ndarray, "groups length"]
    real: Bool[np.ndarray, " groups"]


def size_classes(group: Any) -> list[SizeClass]:
    """Sizes in a class are within a factor of two.

    But each class compiles the loss again, so small groups share one as far as that takes little
    padding.
    """
    order, sizes = np.argsort(group, kind="stable").astype(np.int32), np.bincount(group)
    starts, classes = np.cumsum(sizes) - sizes, np.ceil(np.log2(np.maximum(sizes, 4)))
    for shared in range(7, 2, -1):
        if np.sum(classes <= shared) * 2**shared <= len(group) + _FREE_PADDING:
            classes = np.maximum(classes, shared)
            break
    return [_pad(order, starts[classes == c], sizes[classes == c]) for c in np.unique(classes)]


def _pad(order: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> SizeClass:
    """Both axes are rounded up, so that slightly different groups reuse a compiled program."""
    longest = int(sizes.max())
    fixed = np.median(sizes) == longest  # by design, so it will not change
    place = np.arange(longest if fixed else _round_up(longest, 8, 1))
    call = np.arange(_round_up(len(sizes), 16, _SPARE_ROWS // len(place)))
    group = np.minimum(call, len(sizes) - 1)[:, None]
    rows = order[starts[group] + np.minimum(place, sizes[group] - 1)]
    return SizeClass(rows, place < sizes[group], call < len(sizes))


def _round_up(size: int, steps: int, least_step: int) -> int:
    """To one of `steps` sizes between two powers of two."""
    step = max(1, least_step, (1 << size.bit_length() - 1) // steps)
    return -(-size // step) * step
