"""Small helpers for values that may or may not be inside a JAX transformation."""

from dataclasses import field
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    _NOT_TRACING = get_opaque_trace_state()


def static(**options: Any) -> Any:
    """A dataclass field that is part of a pytree's structure, not one of its leaves."""
    return field(metadata={"static": True}, **options)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_transforming() -> bool:
    """Whether this call is inside `jit`, `grad` or the like, even if no argument is traced."""
    return get_opaque_trace_state() != _NOT_TRACING


def real_dtype() -> np.dtype:
    """float32, or float64 if the user has enabled it."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def as_real(values: Any) -> Any:
    """Cast to `real_dtype`, on the host unless the values are in JAX already."""
    xp = jax.numpy if any(isinstance(a, jax.Array) for a in jax.tree.leaves(values)) else np
    with np.errstate(over="ignore"):  # callers look for the infinities, and can name the row
        return xp.asarray(values, real_dtype())
