"""The Newton step of each leaf."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.kernels.gain import clip, leaf_value
from jaxboost.kernels.interface import Kernels, Rules
from jaxboost.kernels.linear_maps import leaf_sums
from jaxboost.steps.curvature import summed_hessians
from jaxboost.steps.objective import Objective

_SMALLEST_EIGENVALUE = 1e-3  # of a Hessian scaled to a unit diagonal

_product = partial(jnp.matmul, precision="highest")


class Leaves(NamedTuple):
    """The rows of one tree's leaves, and the loss around their scores.

    Attributes:
        output: The first output that the tree adds to.
        draw: What row sampling multiplies each row by, or None.
        g: The gradient of the tree's outputs, sampling included.
        total_g: Its sum over each leaf.
        total_h: The same for the curvature.
        most_pull: In a line search, the L2 penalty's slope grows no further than this.
    """

    objective: Objective
    scores: Float[Array, "k n"]
    output: Int[Array, ""]
    leaf: Int[Array, " n"]
    draw: Any
    g: Float[Array, "w n"]
    total_g: Float[Array, "nodes w"]
    total_h: Float[Array, "nodes w"]
    rules: Rules
    most_pull: Float[Array, " w"]

    def add_up(
        self, kernels: Kernels, *values: Float[Array, "m n"]
    ) -> tuple[Float[Array, "nodes m"], ...]:
        if self.draw is not None:
            values = tuple(jnp.where(self.draw > 0, a * self.draw, 0) for a in values)
        return leaf_sums(kernels, self.leaf, values, len(self.total_g))


def spread(
    value: Float[Array, "nodes w"], leaf: Int[Array, " n"], output: Any, k: int
) -> Float[Array, "k n"]:
    """What a tree adds to each row's scores."""
    value = lax.optimization_barrier(value)  # or XLA works it out again for every row
    update = value.T.at[:, leaf].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return update if len(update) == k else jnp.where(jnp.arange(k)[:, None] == output, update, 0)


def diagonal_step(leaves: Leaves) -> Float[Array, "nodes w"]:
    return leaf_value(
        leaves.total_g, leaves.total_h, leaves.rules.l1, leaves.rules.l2, -jnp.inf, jnp.inf
    )


def full_step(
    kernels: Kernels, leaves: Leaves, learning: Bool[Array, " k"]
) -> Float[Array, "nodes k"]:
    """Solve with each leaf's summed Hessian, repaired where it is singular or indefinite."""
    rules, eye = leaves.rules, jnp.eye(len(learning), dtype=bool)
    hessian = summed_hessians(
        leaves.objective, leaves.scores, lambda rows: leaves.add_up(kernels, rows)[0]
    )
    # With a unit diagonal, the repair does not depend on the outputs' units.
    size = leaves.total_h + rules.l2
    scale = jnp.where((size > 0) & learning, lax.rsqrt(jnp.where(size > 0, size, 1)), 0)
    matrix = jnp.where(eye, 1, hessian * scale[:, :, None] * scale[:, None, :])
    matrix = jnp.where(jnp.isfinite(matrix), matrix, 0)
    pull = clip(leaves.total_g, -rules.l1, rules.l1) - leaves.total_g
    return scale * (_repaired_inverse(matrix) * (scale * pull)[:, None]).sum(axis=-1)


def _inverted(eigenvalues: Array) -> Array:
    return 1 / jnp.maximum(jnp.abs(eigenvalues), _SMALLEST_EIGENVALUE)


@jax.custom_jvp
def _repaired_inverse(matrix: Float[Array, "nodes k k"]) -> Float[Array, "nodes k k"]:
    eigenvalues, vectors = jnp.linalg.eigh(matrix)
    return _product(vectors * _inverted(eigenvalues)[:, None], vectors.mT)


@_repaired_inverse.defjvp
def _repaired_inverse_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """By divided differences, as `eigh` has no derivative where eigenvalues repeat."""
    eigenvalues, vectors = jnp.linalg.eigh(primals[0])
    values, slopes = jax.jvp(_inverted, (eigenvalues,), (jnp.ones_like(eigenvalues),))
    gap = eigenvalues[:, :, None] - eigenvalues[:, None]
    close = jnp.abs(gap) < 1e-2 * _SMALLEST_EIGENVALUE
    divided = (values[:, :, None] - values[:, None]) / jnp.where(close, 1, gap)
    change = _product(_product(vectors.mT, tangents[0]), vectors)
    change *= jnp.where(close, slopes[:, None], divided)
    return _repaired_inverse(*primals), _product(_product(vectors, change), vectors.mT)
