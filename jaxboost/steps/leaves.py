"""The Newton step of each leaf."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.kernels.gain import clip, leaf_value
from jaxboost.kernels.interface import Kernels, Rules
from jaxboost.kernels.linear_maps import leaf_sums
from jaxboost.steps.curvature import summed_hessians
from jaxboost.steps.objective import Objective

_SMALLEST_EIGENVALUE = 1e-3  # of a Hessian scaled to a unit diagonal


class Leaves(NamedTuple):
    """The rows of one tree's leaves, and the loss around their scores.

    Attributes:
        output: The first output that the tree adds to.
        draw: What row sampling multiplies each row by, or None.
        g: The gradient of the tree's outputs, sampling included.
        total_g: Its sum over each leaf.
        total_h: The same for the curvature.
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

    def add_up(self, kernels: Kernels, values: Float[Array, "m n"]) -> Float[Array, "nodes m"]:
        values = values if self.draw is None else jnp.where(self.draw > 0, values * self.draw, 0)
        return leaf_sums(kernels, self.leaf, (values,), len(self.total_g))[0]


def spread(
    value: Float[Array, "nodes w"], leaf: Int[Array, " n"], output: Any, k: int
) -> Float[Array, "k n"]:
    """What a tree adds to each row's scores."""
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
        leaves.objective, leaves.scores, lambda rows: leaves.add_up(kernels, rows)
    )
    # With a unit diagonal, the repair does not depend on the outputs' units.
    size = leaves.total_h + rules.l2
    scale = jnp.where((size > 0) & learning, lax.rsqrt(jnp.where(size > 0, size, 1)), 0)
    matrix = jnp.where(eye, 1, hessian * scale[:, :, None] * scale[:, None, :])
    matrix = jnp.where(jnp.isfinite(matrix), matrix, 0)
    eigenvalues, vectors = jnp.linalg.eigh(lax.stop_gradient(matrix))
    raised = jnp.maximum(jnp.abs(eigenvalues), _SMALLEST_EIGENVALUE) - eigenvalues
    matrix += (vectors[:, :, None] * vectors[:, None] * raised[:, None, None]).sum(-1)
    pull = clip(leaves.total_g, -rules.l1, rules.l1) - leaves.total_g
    return scale * jnp.linalg.solve(matrix, (scale * pull)[..., None])[..., 0]
