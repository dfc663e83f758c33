"""Derivatives for the two kernels that are linear in their real inputs."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxboost.data.matrix import Matrix
from jaxboost.kernels.forest import Forest
from jaxboost.kernels.interface import Kernels


@partial(jax.custom_jvp, nondiff_argnums=(0, 3))
def leaf_sums(
    kernels: Kernels, leaf: Int[Array, " n"], values: tuple[Float[Array, "k n"], ...], n_nodes: int
) -> tuple[Float[Array, "nodes k"], ...]:
    return kernels.leaf_sums(leaf, values, n_nodes)


@leaf_sums.defjvp
def _leaf_sums_jvp(kernels: Kernels, n_nodes: int, primals: tuple, tangents: tuple) -> Any:
    leaf, values = primals
    changes = tuple(jax.ops.segment_sum(tangent.T, leaf, n_nodes) for tangent in tangents[1])
    return leaf_sums(kernels, leaf, values, n_nodes), changes


@partial(jax.custom_jvp, nondiff_argnums=(0, 3))
def predict(
    kernels: Kernels, forest: Forest, matrix: Matrix, n_outputs: int
) -> Float[Array, "k n"]:
    return kernels.predict(forest, matrix, n_outputs)


@predict.defjvp
def _predict_jvp(kernels: Kernels, n_outputs: int, primals: tuple, tangents: tuple) -> Any:
    forest, matrix = primals
    scores = predict(kernels, forest, matrix, n_outputs)
    leaves = forest.root[:, None] + kernels.traverse(*lax.stop_gradient(primals))
    change = tangents[0].nodes.value
    outputs = forest.output[:, None] + jnp.arange(change.shape[1])
    return scores, jnp.zeros_like(scores).at[outputs].add(change[leaves].transpose(0, 2, 1))
