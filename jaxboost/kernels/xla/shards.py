"""Reductions over the shards of the rows. With `axis=None` there is only one."""

from typing import Any

from jax import lax
from jaxtyping import Array

from jaxboost.kernels.xla.integers import Int64

Axis = str | tuple[str, ...] | None


def count(axis: Axis) -> int:
    return 1 if axis is None else lax.axis_size(axis)


def largest(values: Array, axis: Axis) -> Array:
    return values if axis is None else lax.pmax(values, axis)


def total(values: Any, axis: Axis) -> Any:
    if axis is None:
        return values
    if isinstance(values, Int64):
        return values.reduce(lambda limbs: lax.psum(limbs, axis), count(axis))
    return lax.psum(values, axis)
