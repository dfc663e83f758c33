"""Keeping a long-lived process from running out of memory maps.

XLA's CPU backend (jax 0.10 to 0.12) maps each kernel of a program on its own, up to a thousand maps
for a training loop, and JAX keeps every program. Linux allows a process 65,530 maps by default, and
XLA crashes at the limit, which a few dozen losses or table shapes would reach.
"""

import time
from pathlib import Path

import jax

_MAPS, _LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_CROWDED = 0.6
_SECONDS_BETWEEN_COUNTS = 1.0  # counting takes milliseconds, and compiling a loop takes longer
_last_count = time.monotonic()


def make_room_to_compile() -> None:
    """Drop JAX's compiled programs if they crowd the process. They compile again when needed."""
    global _last_count
    if time.monotonic() - _last_count < _SECONDS_BETWEEN_COUNTS or not _LIMIT.exists():
        return
    _last_count = time.monotonic()
    if _MAPS.read_bytes().count(b"\n") > _CROWDED * int(_LIMIT.read_text()):
        jax.clear_caches()
