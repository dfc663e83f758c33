"""What the grower asks of a platform: the passes over rows and bins, and nothing else."""

from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.data.bins import Bins, Cells, Layout, Matrix
from jaxboost.tree.forest import Forest


class SplitParams(NamedTuple):
    """What makes a split good and allowed, for every node of a tree.

    Attributes:
        l1: The L1 penalty.
        l2: `(outputs,)` L2 penalties.
        average: `(outputs,)` curvature of an average row.
        cover_weight: `(outputs,)`. A child's curvatures, weighted so, must add up to `min_cover`.
        min_rows: The fewest rows in a child. Ignored unless rows are counted.
        level_cost: The gain that a categorical split gives up for each level beyond two.
        jitter: `(JITTER_SIZE,)` or empty. It is added to the scores of a numeric feature's cuts to
            choose among them. Features are then compared on their chosen cuts' true scores.
        monotone: `(features, outputs)` of -1, 0 or 1, with no rows if nothing is constrained.
    """

    l1: Any
    l2: Any
    average: Any
    cover_weight: Any
    min_cover: Any
    min_rows: Any
    level_cost: Any
    jitter: Any
    monotone: Any


class Window(NamedTuple):
    """Consecutive nodes to search: the root alone, or whole pairs of siblings.

    Attributes:
        first: The first node.
        size: How many of the `width` places are in use.
        final: `(width,)` bool, whether the node's children will go unsearched.
        bounds: `(width, 2, outputs)` least and greatest leaf values.
        allowed: `(width, features)` bool, or one row for all nodes.
    """

    first: Any
    size: Any
    final: Any
    bounds: Any
    allowed: Any


class Splits(NamedTuple):
    """The best split of each of some nodes. Where there is none, the gain is zero.

    Attributes:
        gain: `(nodes,)`.
        feature: `(nodes,)` int32.
        cut: `(nodes,)` int32, the last bin that goes left.
        after: `(nodes,)` int32, the next bin that holds rows of the node, or `n_values`.
        missing_left: `(nodes,)` bool. With no missing rows to learn from, the heavier side.
        levels: `(nodes, words)` uint32 set of the levels that go against missing values.
        sums: `(nodes, 2, 2, outputs)`: for the left and right child, gradient and curvature.
    """

    gain: Any
    feature: Any
    cut: Any
    after: Any
    missing_left: Any
    levels: Any
    sums: Any


class Sizes(NamedTuple):
    """Static limits of one tree.

    Attributes:
        nodes: Room for nodes.
        width: The most nodes in one call.
        count_rows: Whether histograms count rows too.
        precise: Whether near ties should fall as they do in XGBoost, at some cost in time.
    """

    nodes: int
    width: int
    count_rows: bool
    precise: bool


class Kernels(Protocol):
    """Hashable, so that it can be a static argument. `work` is its own scratch for one tree."""

    def assign_bins(self, matrix: Matrix, layout: Layout, n_rows: int, dtype: Any) -> Cells:
        """Bin a matrix, padded to `n_rows`."""

    def count_shards(self) -> int:
        """How many shards of rows grow the tree together. The arguments hold one of them."""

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

    def search(
        self, bins: Bins, work: Any, window: Window, rules: SplitParams
    ) -> tuple[Any, Splits]:
        """Find the best split of each node in the window."""

    def route(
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
