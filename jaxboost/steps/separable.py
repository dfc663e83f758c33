"""The Hessian's exact diagonal in a few passes, for losses that treat their outputs alike.

In softmax, multi-label and multi-target losses, a Hessian-vector product works on each entry of the
vector apart, except where it reduces them to a few numbers, the *hubs*. With the hubs held at zero,
the product with a vector of ones is a diagonal. Each hub adds a matrix of rank one to that.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxboost.steps.interpreter import interpret
from jaxboost.steps.tracing import Program, Traced

_ENTRYWISE = {
    *("add", "add_any", "sub", "neg", "mul", "div", "select_n"),
    *("broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "transpose"),
}


class Separable(NamedTuple):
    """The product as a flat jaxpr of `(vector, pred, constants, inputs...)`, and its hubs."""

    product: Any
    hubs: set[Any]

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
    jaxpr = program.jaxpr
    (pred, *rest), constants = (
        [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in variables]
        for variables in (jaxpr.invars, jaxpr.constvars)
    )

    def product(vector: Array, pred: Array, constants: list[Array], rest: list[Array]) -> Array:
        gradient = jax.grad(lambda pred: jax.core.eval_jaxpr(jaxpr, constants, pred, *rest)[0])
        return jax.jvp(gradient, (pred,), (vector,))[1]

    nested = jax.make_jaxpr(product)(pred, pred, constants, rest)
    flat = jax.make_jaxpr(lambda *a: interpret(nested, a))(pred, pred, *constants, *rest)
    hubs = _find_hubs(flat.jaxpr, pred.size)
    return None if hubs is None or 2 * len(hubs) >= pred.size else Separable(flat, hubs)


def _find_hubs(jaxpr: Any, k: int) -> set[Any] | None:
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
        elif equation.primitive.name in _ENTRYWISE and result.size == k and k in result.shape:
            by_entry.add(id(equation.outvars[0]))
        else:
            return None
    return set(hubs)
