"""Quicker ways to the same values and derivatives, found from a loss's traced program."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Shaped

from jaxboost.runtime.jaxprs import ClosedJaxpr, Program, Traced, Variables, interpret

MANY_PAIRS = 1 << 20  # fewer stay in the cache, and are not worth the longer compilation

_RUN = 32  # the longest sum that XLA's CPU backend joins with what it adds up
_ENTRYWISE = {
    *("abs", "add", "add_any", "div", "integer_pow", "max", "min", "mul", "neg", "sign", "sub"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "rsqrt", "sqrt", "square", "tanh"),
    *("and", "eq", "ge", "gt", "le", "lt", "ne", "not", "or", "select_n"),
    *("convert_element_type", "stop_gradient"),
}
_LINEAR_ENTRYWISE = {
    *("add", "add_any", "sub", "neg", "mul", "div", "select_n"),
    *("broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "transpose"),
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


def without_storing_pairs(fn: Callable[[Array], Any], scores: Float[Array, "k n"]) -> Any:
    """What `fn(scores)` returns, up to the order of additions.

    A ranking loss broadcasts a few columns against each other and adds up the result, and so do its
    derivatives. XLA stores such an array if two sums share a division or an exponential, or if a
    sum is long. Here each sum is restated from its own copy of the columns, in short runs, and then
    compiles to one loop that reads only those.
    """
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(scores)
    results = interpret(jaxpr, [scores], _PairSums(scores).visit)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


class _PairSums:
    """Values are known by their `id`, so both tables also keep them alive."""

    def __init__(self, scores: Float[Array, "k n"]) -> None:
        self.scores = lax.stop_gradient(scores)
        self.sources: dict[int, tuple[Any, list[Any], Any]] = {}
        self.copies: dict[int, tuple[Any, Any]] = {}

    def visit(self, equation: Any, inputs: list[Any], result: Any) -> Any:
        name, size = equation.primitive.name, np.size(result)
        if name == "reduce_sum" and id(inputs[0]) in self.sources and equation.params["axes"]:
            return self.add_up(inputs[0], equation.params["axes"])
        if size >= MANY_PAIRS and np.ndim(result) > 1:
            known = all(np.size(a) < size or id(a) in self.sources for a in inputs)
            entrywise = name in _ENTRYWISE and known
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
        return lax.reduce_sum(jnp.moveaxis(_sum_runs(terms), -2, axis), axes)

    def copy(self, column: Any) -> Array:
        """XLA merges equal barriers, so each copy is made from the one before.

        It is tied to the scores, or pairs of targets would be stored before the first round.
        """
        last = self.copies.get(id(column), (column,))[-1]
        fresh = lax.optimization_barrier((last, self.scores))[0]
        self.copies[id(column)] = column, fresh
        return fresh


@jax.custom_jvp
def _sum_runs(terms: Shaped[Array, "... run last"]) -> Shaped[Array, "... last"]:
    """XLA hands a plain sum to a library, which stores its terms. One of two arrays stays fused."""
    both, zeros = (terms, jnp.zeros(terms.shape, bool)), (jnp.zeros((), terms.dtype), False)
    sums = lax.reduce(both, zeros, lambda a, b: (a[0] + b[0], a[1] | b[1]), (terms.ndim - 2,))
    return lax.optimization_barrier(sums)[0]


_sum_runs.defjvps(lambda change, *_: change.sum(axis=-2))


def _in_runs(column: Array, axis: int) -> Float[Array, "... runs run last"]:
    """Move an axis before the last one, and cut it into runs."""
    column = jnp.moveaxis(column, axis, -2)
    *outer, length, last = column.shape
    run = min(length, _RUN)
    column = jnp.pad(column, [(0, 0)] * len(outer) + [(0, -length % run), (0, 0)], "edge")
    return lax.optimization_barrier(column.reshape(*outer, -1, run, last))


class Separable(NamedTuple):
    """The Hessian's exact diagonal in a few passes, for a loss that treats its outputs alike.

    In softmax, multi-label and multi-target losses, a Hessian-vector product works on each entry of
    the vector apart, except where it reduces them to a few numbers, the *hubs*. With the hubs held
    at zero, the product with a vector of ones is a diagonal. Each hub adds a matrix of rank one.
    """

    product: ClosedJaxpr  # flat, of (vector, pred, constants, inputs...)
    hubs: Variables

    def diagonal(self, fn: Traced, pred: Float[Array, " k"], *rest: Any) -> Float[Array, " k"]:
        others = [pred, *fn.constants, *jax.tree.leaves(rest)]
        ones, still = jnp.ones_like(pred), jnp.zeros(len(self.hubs), pred.dtype)

        def run(vector: Array, held: Array | None) -> tuple[Array, list[Array]]:
            hubs = []

            def at_hub(equation: Any, _: Any, value: Array) -> Array:
                if equation.outvars[0] not in self.hubs:
                    return value
                hubs.append(value.reshape(()))
                return value if held is None else jnp.full_like(value, held[len(hubs) - 1])

            return interpret(self.product, [vector, *others], at_hub)[0], hubs

        total = run(ones, still)[0]
        for j in range(len(self.hubs)):
            effect = jax.jvp(lambda held: run(ones, held)[0], (still,), (still.at[j].set(1),))[1]
            total += effect * jax.grad(lambda vector, j=j: run(vector, None)[1][j])(ones)
        return total


@functools.lru_cache(maxsize=64)
def separate(program: Program) -> Separable | None:
    """None if the loss mixes its outputs in another way, or has too many hubs to gain by it."""
    constants, (pred, *rest) = program.input_shapes()

    def product(vector: Array, pred: Array, constants: list[Any], rest: list[Array]) -> Array:
        gradient = jax.grad(lambda pred: Traced(constants, program)(pred, *rest))
        return jax.jvp(gradient, (pred,), (vector,))[1]

    nested = jax.make_jaxpr(product)(pred, pred, constants, rest)
    flat = jax.make_jaxpr(lambda *a: interpret(nested, a))(pred, pred, *constants, *rest)
    hubs = _find_hubs(flat, pred.size)
    return None if hubs is None or 2 * len(hubs) >= pred.size else Separable(flat, hubs)


def _find_hubs(jaxpr: Any, k: int) -> Variables | None:
    needed, equations = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            equations.append(equation)

    by_entry, hubs = {id(jaxpr.invars[0])}, []  # entry i of these has only the vector's, and hubs
    for equation in reversed(equations):
        if by_entry.isdisjoint(map(id, equation.invars)):
            continue
        result = equation.outvars[0].aval
        if len(equation.outvars) == result.size == 1:
            hubs.append(equation.outvars[0])
        elif (
            equation.primitive.name in _LINEAR_ENTRYWISE and result.size == k and k in result.shape
        ):
            by_entry.add(id(equation.outvars[0]))
        else:
            return None
    return set(hubs)
