"""A forked process has none of its parent's threads, and JAX would wait for them for ever."""

import os

from jax._src import xla_bridge

_lost_threads = False


def _note_fork() -> None:
    global _lost_threads
    _lost_threads = bool(xla_bridge._backends)  # `backends_are_initialized` would take a lock


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def jax_would_hang() -> bool:
    return _lost_threads


def refuse_after_fork() -> None:
    """Call this before JAX computes anything."""
    if _lost_threads:
        raise RuntimeError(
            "This process was forked after JAX had started, so JAX would hang in it. Start workers "
            "with multiprocessing's 'spawn' or 'forkserver', or do no more than jb.load before the "
            "fork. predict_raw, apply and shap_values of NumPy arrays and tables still work here."
        )
