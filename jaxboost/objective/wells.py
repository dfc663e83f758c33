"""Looking by value for a better constant than descent found, beyond a hill, a plain or a jump."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxboost.objective.objective import Objective, finite_or_zero
from jaxboost.runtime.cached_jit import cached_jit

_ROWS, _ROWS_AS_PLACES = 256, 16
_SIZES = 2.0 ** np.concatenate([np.arange(-12, -2), np.arange(-2, 5, 0.125), np.arange(5, 11)])
_DEEPER = 1e-3  # as a share of the loss's size, which is far more than rounding


@cached_jit()
def deeper_well(
    objective: Objective, margin: Float[Array, "k n"], constant: Float[Array, " k"]
) -> Float[Array, " k"]:
    """A constant that does better on a few rows, or else the same one.

    Each output in turn tries numbers of every size, and those of the rows' own inputs. A find must
    lie under the tangent, so a convex loss has none. It must also have higher ground on both sides,
    so a bounded loss is not led to where it is flat.
    """
    objective, margin = objective.sampled(margin)
    rows = np.arange(0, margin.shape[1], max(1, margin.shape[1] // _ROWS))
    objective, margin = replace(objective, sample=rows).sampled(margin)
    k, inputs = len(constant), objective.batches[0].inputs
    counted = jnp.argsort(objective.weight == 0)[:_ROWS_AS_PLACES]
    own = [a[counted].reshape(len(counted), -1) for a in jax.tree.leaves(inputs)]
    spread = [a[np.arange(len(a)), np.arange(len(a)) * a.shape[1] // len(a)] for a in own]
    places = jnp.concatenate([_SIZES, -_SIZES, *spread], dtype=constant.dtype)

    # One line of places for each output. If each has a target of its own, all move to it as well.
    lines = jnp.where(np.eye(k, dtype=bool)[:, None], places[:, None], constant)
    if k > 1 and (y := inputs["y"]) is not None and y.shape[1:] == (k,):
        typical = jnp.nanmedian(jnp.where(objective.weight[:, None] > 0, y, jnp.nan), axis=0)
        lines = jnp.concatenate([lines, (typical + places[:, None])[None]])

    def total(constant: Array) -> Array:
        return objective.terms(margin + constant[:, None]).sum()

    terms, g = objective.evaluate(margin + constant[:, None])
    values = lax.map(jax.vmap(total), lines)
    # A loss near zero may be all that is left of large terms, as in a confident softmax.
    rounding = _DEEPER * jnp.maximum(jnp.abs(terms).sum(), _typical_size(values))
    tangent = ((lines - constant) * finite_or_zero(g).sum(axis=1)).sum(axis=2)
    deeper = jnp.isfinite(values) & (values < terms.sum() + jnp.minimum(tangent, 0) - rounding)
    lowest = jnp.where(deeper, values, jnp.inf)
    depth, best = lowest.min(axis=1, keepdims=True), lowest.argmin(axis=1)

    higher, side = jnp.isfinite(values) & (values > depth + rounding), places - places[best, None]
    walled = (higher & (side < 0)).any(axis=1) & (higher & (side > 0)).any(axis=1)
    line = jnp.where(walled, depth[:, 0], jnp.inf).argmin()
    return jnp.where(walled[line], lines[line, best[line]], constant)


def _typical_size(values: Float[Array, "lines places"]) -> Float[Array, ""]:
    return jnp.median(finite_or_zero(jnp.abs(values)), axis=1).max()
