"""What the grower asks of a back end: the passes over rows and bins, and nothing else."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxboost.data.bins import Bins, Cells, Layout, Matrix
from jaxboost.runtime.arrays import AnyArray
from jaxboost.tree.forest import Forest


class SplitParams(NamedTuple):
    """What makes a split good and allowed, for every node of a tree."""

    l1: Float[AnyArray, ""]
    l2: Float[AnyArray, " k"]
    mean_hessian: Float[AnyArray, " k"]  # of a row
    cover_weight: Float[AnyArray, " k"]  # a child's Hessians, weighted so, must reach `min_cover`
    min_cover: Float[AnyArray, ""]
    min_rows: Float[AnyArray, ""]  # in a child. It is ignored unless rows are counted.
    category_cost: Float[AnyArray, ""]  # taken from a split's gain for each category beyond two
    # Noise on the scores of a numeric feature's cuts, to choose among them; or empty. Features are
    # then compared on their chosen cuts' true scores.
    jitter: Float[AnyArray, " JITTER_SIZE"]
    monotone: Int[AnyArray, "features k"]  # -1, 0 or 1, with no rows if nothing is constrained


class Window(NamedTuple):
    """Consecutive nodes that are searched at once: the root alone, or whole pairs of siblings."""

    first: Int[Array, ""]
    size: Int[Array, ""] | int  # how many of the `width` places are in use
    final: Bool[Array, " width"]  # whether the node's children will go unsearched
    bounds: Float[Array, "width 2 k"]  # the least and greatest leaf values
    allowed: Bool[Array, "#width features"]


class Splits(NamedTuple):
    """The best split of each of some nodes. Where there is none, the gain is zero."""

    gain: Float[Array, " nodes"]
    feature: Int[Array, " nodes"]
    cut: Int[Array, " nodes"]  # the last bin that goes left
    after: Int[Array, " nodes"]  # the next bin that holds rows of the node, or `n_values`
    missing_left: Bool[Array, " nodes"]  # with no missing rows to learn from, the heavier side
    categories: UInt32[Array, "nodes words"]  # the set that goes against missing values
    sums: Float[Array, "nodes 2 2 k"]  # for the left and right child, gradient and Hessian

    @classmethod
    def none(cls, n: int, words: int, k: int, dtype: Any) -> "Splits":
        index, categories = jnp.zeros(n, jnp.int32), jnp.zeros((n, words), jnp.uint32)
        sums = jnp.zeros((n, 2, 2, k), dtype)
        return cls(jnp.zeros(n, dtype), index, index, index, jnp.zeros(n, bool), categories, sums)


class Sizes(NamedTuple):
    """Static limits of one tree."""

    nodes: int
    width: int  # of a `Window`
    count_rows: bool  # whether histograms count rows too
    precise: bool  # whether near ties should fall as they do in XGBoost, at some cost in time


class Kernels(Protocol):
    """A back end. It is hashable, so as to be static, and `work` is its own state for one tree.

    Each package under `kernels/` has a file for each pass: `bins`, `histograms`, `split`,
    `partition` and `predict`. Those of `kernels/xla` are plain JAX, and the ones to read first.
    """

    def assign_bins(self, matrix: Matrix, layout: Layout, n_rows: int, dtype: Any) -> Cells:
        """Bin a matrix, padded to `n_rows`."""

    def index(self, layout: Layout, cells: Cells, n_real: int) -> Any:
        """Derive `Bins.index`."""

    def start(
        self,
        bins: Bins,
        g: Float[Array, "k n"],
        h: Float[Array, "k n"],
        sampled: Bool[Array, " n"],
        sizes: Sizes,
    ) -> Any:
        """Put the sampled rows in the root. `g` and `h` are finite, and zero in other rows."""

    def histograms(self, bins: Bins, work: Any, window: Window) -> tuple[Any, Any]:
        """For each node, add up `g` and `h` over its rows in each bin. Returns `work` and those."""

    def best_splits(
        self, bins: Bins, work: Any, histograms: Any, window: Window, params: SplitParams
    ) -> tuple[Any, Splits]:
        """Try every cut of each node's histogram, and keep the best: see `SplitParams.jitter`."""

    def partition(
        self, bins: Bins, work: Any, node: Int[Array, " w"], left: Int[Array, " w"], splits: Splits
    ) -> Any:
        """Move the rows of nodes to their children. Places where `left` is zero are skipped."""

    def find_leaves(
        self, bins: Bins, work: Any, left: Int[Array, " nodes"], splits: Splits
    ) -> Int[Array, " n"]:
        """The leaf of every row, sampled or not, in the finished tree."""

    def leaf_sums(
        self, leaf: Int[Array, " n"], values: tuple[Float[Array, "k n"], ...], n_nodes: int
    ) -> tuple[Float[Array, "nodes k"], ...]:
        """Add up each array over the rows of each leaf, with no loss of precision."""

    def traverse(self, forest: Forest, matrix: Matrix) -> Int[Array, "trees n"]:
        """The leaf that each row reaches in each tree, counted from the tree's root."""

    def predict(self, forest: Forest, matrix: Matrix, n_outputs: int) -> Float[Array, "k n"]:
        """The sum of the trees' values."""

    def count_shards(self) -> int:
        """How many shards of rows grow the tree together. The arguments hold one of them."""
        return 1

    def on_shards(self, fn: Callable[..., Any], takes: tuple, gives: Any) -> Callable[..., Any]:
        """`fn(kernels, *args)` as a function of `args`. On a mesh it runs once for each shard.

        `takes` and `gives` say where the arguments and the result have their rows.
        """
        return partial(fn, self)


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
def sum_trees(
    kernels: Kernels, forest: Forest, matrix: Matrix, n_outputs: int
) -> Float[Array, "k n"]:
    return kernels.predict(forest, matrix, n_outputs)


@sum_trees.defjvp
def _sum_trees_jvp(kernels: Kernels, n_outputs: int, primals: tuple, tangents: tuple) -> Any:
    forest, matrix = primals
    scores = sum_trees(kernels, forest, matrix, n_outputs)
    leaves = forest.root[:, None] + kernels.traverse(*lax.stop_gradient(primals))
    change = tangents[0].nodes.value
    outputs = forest.output[:, None] + jnp.arange(change.shape[1])
    return scores, jnp.zeros_like(scores).at[outputs].add(change[leaves].transpose(0, 2, 1))
