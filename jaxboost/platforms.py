"""A clear error for a kernel that is lowered for a platform it cannot run on."""

from collections.abc import Callable
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


def only_on(platform: str, message: str) -> Callable[[Any], Any]:
    """An identity function on an array of integers. Lowering it for another platform fails.

    The platform is not known any earlier: a program can be traced on one and lowered for another.
    """

    def refuse(*_: Any) -> Any:
        raise ValueError(message)

    guard = Primitive(f"only_on_{platform}")
    guard.def_impl(lambda array: array)
    guard.def_abstract_eval(lambda array: array)
    batching.primitive_batchers[guard] = lambda arrays, axes: (guard.bind(*arrays), *axes)
    mlir.register_lowering(guard, refuse)
    mlir.register_lowering(guard, lambda _, array: [array], platform=platform)
    return guard.bind
