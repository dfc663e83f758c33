"""Restating a traced loss so that XLA runs it quickly. Values and derivatives stay as they are."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxboost.runtime.jaxprs import Traced, interpret

MANY_PAIRS = 1 << 20  # fewer stay in the cache, and are not worth the longer compilation

_RUN = 32  # the longest sum that XLA's CPU backend joins with what it adds up
_ENTRYWISE = {
    *("abs", "add", "add_any", "div", "integer_pow", "max", "min", "mul", "neg", "sign", "sub"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "rsqrt", "sqrt", "square", "tanh"),
    *("and", "eq", "ge", "gt", "le", "lt", "ne", "not", "or", "select_n"),
    *("convert_element_type", "stop_gradient"),
}


def without_gathers(fn: Traced, pred: Float[Array, " k"], *rest: Any) -> Float[Array, ""]:
    """`fn(pred, *rest)`, with a mask wherever it takes one entry of a vector like `pred`."""

    def mask(equation: Any, inputs: list[Any], result: Any) -> Any:
        if equation.primitive.name != "dynamic_slice" or result.shape != (1,):
            return result
        vector, index = inputs
        if (vector.shape, vector.dtype) != (pred.shape, pred.dtype):
            return result
        chosen = jnp.arange(len(pred)) == jnp.clip(jnp.asarray(index, int), 0, len(pred) - 1)
        return jnp.where(chosen, vector, 0).sum(keepdims=True)

    return interpret(jax.make_jaxpr(fn)(pred, *rest), jax.tree.leaves((pred, rest)), mask)[0]


def without_storing_pairs(fn: Callable[[], Any]) -> Any:
    """What `fn()` returns, up to the order of additions."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), interpret(closed, (), _Sums().visit))


class _Sums:
    """Values are known by their `id`, so both tables also keep them alive."""

    def __init__(self) -> None:
        self.sources: dict[int, tuple[Any, list[Any], Any]] = {}
        self.copies: dict[int, tuple[Any, Any]] = {}

    def visit(self, equation: Any, inputs: list[Any], result: Any) -> Any:
        name, size = equation.primitive.name, np.size(result)
        if name == "reduce_sum" and id(inputs[0]) in self.sources and equation.params["axes"]:
            return self.add_up(inputs[0], equation.params["axes"])
        if size >= MANY_PAIRS and np.ndim(result) > 1:
            entrywise = name in _ENTRYWISE and all(
                np.size(a) < size or id(a) in self.sources for a in inputs
            )
            kept = list(equation.params.get("broadcast_dimensions", ()))
            grown = name == "broadcast_in_dim" and np.size(inputs[0]) < size
            if entrywise or (grown and kept == sorted(kept)):
                self.sources[id(result)] = equation, inputs, result
        return result

    def add_up(self, pairs: Array, axes: tuple[int, ...]) -> Array:
        # A first axis of groups is better left to the threads.
        axis = min(axes, key=lambda a: (pairs.shape[a] == 1, a == 0, a))
        length, restated = pairs.shape[axis], {}
        *outer, last = pairs.shape[:axis] + pairs.shape[axis + 1 :]
        shape = (*outer, -(-length // _RUN), min(length, _RUN), last)

        def restate(value: Any) -> Any:
            if np.ndim(value) and id(value) not in restated:
                restated[id(value)] = jnp.broadcast_to(work_out(value), shape)
            return restated.get(id(value), value)

        def work_out(value: Any) -> Array:
            if value.shape != pairs.shape:
                return _in_runs(self.copy(value), axis)
            equation, inputs, _ = self.sources[id(value)]
            if equation.primitive.name != "broadcast_in_dim":
                return equation.primitive.bind(*map(restate, inputs), **equation.params)
            new = set(range(pairs.ndim)).difference(equation.params["broadcast_dimensions"])
            return _in_runs(jnp.expand_dims(self.copy(inputs[0]), sorted(new)), axis)

        inside = np.arange(shape[-3] * shape[-2]).reshape(-1, shape[-2], 1) < length
        terms = restate(pairs) if inside.all() else jnp.where(inside, restate(pairs), 0)
        runs = lax.optimization_barrier(lax.reduce_sum(terms, (len(shape) - 2,)))
        return lax.reduce_sum(jnp.moveaxis(runs, -2, axis), axes)

    def copy(self, column: Any) -> Array:
        """XLA merges equal barriers, so each copy is made from the one before."""
        fresh = lax.optimization_barrier(self.copies.get(id(column), (column,))[-1])
        self.copies[id(column)] = column, fresh
        return fresh


def _in_runs(column: Array, axis: int) -> Float[Array, "... runs run last"]:
    """Move an axis before the last one, and cut it into runs."""
    column = jnp.moveaxis(column, axis, -2)
    *outer, length, last = column.shape
    run = min(length, _RUN)
    column = jnp.pad(column, [(0, 0)] * len(outer) + [(0, -length % run), (0, 0)], "edge")
    return lax.optimization_barrier(column.reshape(*outer, -1, run, last))
