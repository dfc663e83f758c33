"""Each row's gradient and Hessian, with no matrix ever held for every row or across the rows."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxboost.objective.objective import Objective, finite_or_zero, noise, off_zero
from jaxboost.runtime.jaxprs import Program, Traced, interpret

FEW_OUTPUTS = 8  # up to this many, `hessian="auto"` is exact and full
_COUPLED_PROBES = 2  # on a table so large that it has a sample, the nodes' sums need only one
_ZERO = np.uint32(0)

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


def _linearize(objective: Objective, scores: Array) -> tuple[Array, Callable[[Array], Array]]:
    """The gradient of the function whose Hessian is used, and products with that Hessian."""
    gradient = jax.grad(lambda scores: objective.terms(scores, curvature=True).sum())
    return jax.linearize(gradient, scores)


def separable_parts(objective: Objective, k: int) -> Separable | None:
    fn = objective.batches[0].curvature
    return None if fn is None or k == 1 or objective.coupled else separate(fn.program)


def differentiate(
    objective: Objective, scores: Float[Array, "k n"], exact: bool = False, seed: Any = _ZERO
) -> tuple[Float[Array, "k n"], Float[Array, "k n"]]:
    """The gradient, and the Hessian's diagonal or an unbiased estimate of it. Both are finite."""
    k, batch = len(scores), objective.batches[0]
    fn: Any = batch.curvature
    g, rows = None, (off_zero(scores), batch.inputs, objective.params)
    if not objective.has_hessian:
        h = jnp.zeros_like(scores)
    elif parts := separable_parts(objective, k):
        h = objective.weight * jax.vmap(partial(parts.diagonal, fn), (1, 0, None), 1)(*rows)
    elif k == 1 and not objective.coupled:
        hessian = jax.hessian(lambda pred, *rest: fn(pred[None], *rest))
        h = (objective.weight * jax.vmap(hessian, (0, 0, None))(rows[0][0], *rows[1:]))[None]
    else:
        colours = k if exact else min(k, FEW_OUTPUTS)
        slope, h = objective.run(partial(_probe, objective, scores, colours, seed))
        g = slope if fn.program.jaxpr is batch.fn.program.jaxpr else None  # one pass serves both
    return finite_or_zero(objective.evaluate(scores)[1] if g is None else g), finite_or_zero(h)


def _probe(
    objective: Objective, scores: Array, colours: int, seed: Any
) -> tuple[Float[Array, "k n"], Float[Array, "k n"]]:
    """The gradient and the diagonal, from a Hessian-vector product for each colour of outputs.

    Where one covers entries that are coupled, random signs make their cross terms cancel in a
    node's sum.
    """
    (slope, product), k = _linearize(objective, scores), len(scores)
    repeats = _COUPLED_PROBES if objective.coupled and objective.sample is None else 1

    def probe(index: Array, total: Array) -> Array:
        vector = jnp.broadcast_to(jnp.arange(k)[:, None] % colours == index % colours, scores.shape)
        vector = vector.astype(scores.dtype)
        if objective.coupled or colours < k:
            vector *= jnp.sign(noise(objective.identity, seed + index.astype(jnp.uint32), scores))
        return total + finite_or_zero(vector * product(vector))

    if colours * repeats == 1:  # a loop would store all that the gradient's pass had worked out
        return slope, probe(jnp.int32(0), jnp.zeros_like(scores))
    return slope, lax.fori_loop(0, colours * repeats, probe, jnp.zeros_like(scores)) / repeats


def summed_hessians(
    objective: Objective,
    scores: Float[Array, "k n"],
    add_up: Callable[[Array], Float[Array, "nodes k"]],
) -> Float[Array, "nodes k k"]:
    """Each leaf's Hessian, a column at a time."""
    product = _linearize(objective, scores)[1]

    def column(unit: Array) -> Array:
        return add_up(finite_or_zero(product(jnp.broadcast_to(unit[:, None], scores.shape))))

    return lax.map(column, jnp.eye(len(scores), dtype=scores.dtype)).transpose(1, 0, 2)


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
