"""Parents' histograms, kept so that only the smaller of two children has to be built."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxboost.kernels.interface import Sizes, Window
from jaxboost.kernels.xla import shards
from jaxboost.kernels.xla.integers import Int64
from jaxboost.kernels.xla.partition import Partition, Spans

_POOL_BYTES = 256 << 20


class Pool(NamedTuple):
    """A node can use only the slot `node % slots`. If that is taken, both its children are built.

    Attributes:
        histograms: `(slots, bins, lanes)` sums over all shards.
        holder: The node in each slot, or -1.
    """

    histograms: Int64
    holder: Int[Array, " slots"]

    def holds(self, node: Int[Array, " w"]) -> Bool[Array, " w"]:
        return (node >= 0) & (self.holder[node % len(self.holder)] == node)

    def release(self, node: Int[Array, " w"], done: Bool[Array, " w"]) -> "Pool":
        slot = jnp.where(done & self.holds(node), node % len(self.holder), len(self.holder))
        return self._replace(holder=self.holder.at[slot].set(-1, mode="drop"))

    def keep(self, node: Int[Array, " w"], histograms: Int64, wanted: Bool[Array, " w"]) -> "Pool":
        """The nodes are consecutive and no more than the slots, so they do not collide."""
        slot = node % len(self.holder)
        slot = jnp.where(wanted & (self.holder[slot] < 0), slot, len(self.holder))
        return Pool(
            self.histograms.map(lambda old, new: old.at[slot].set(new, mode="drop"), histograms),
            self.holder.at[slot].set(node, mode="drop"),
        )


def empty_pool(n_bins: int, lanes: int, sizes: Sizes) -> Pool:
    slots = max(sizes.width, min(sizes.nodes // 2 + 1, _POOL_BYTES // (8 * n_bins * lanes)))
    return Pool(Int64.zeros((slots, n_bins, lanes)), jnp.full(slots, -1, jnp.int32))


def window_histograms(
    pool: Pool,
    partition: Partition,
    window: Window,
    build: Callable[[Spans], Int64],
    axis: shards.Axis,
) -> tuple[Pool, Int64]:
    """The `(width, bins, lanes)` sums over all shards. `build` sums one shard's spans."""
    place = jnp.arange(len(window.final), dtype=jnp.int32)
    node, used, sibling = window.first + place, place < window.size, place ^ 1
    parent, length = partition.parent[node], shards.total(partition.spans.length[node], axis)
    larger = (length > length[sibling]) | ((length == length[sibling]) & (place > sibling))
    derived = used & larger & pool.holds(parent)

    built = shards.total(build(partition.spans_of(node, used & ~derived)), axis)
    rest = pool.histograms[parent % len(pool.holder)] - built[sibling]
    histograms = rest.map(lambda a, b: jnp.where(derived[:, None, None], a, b), built)
    return pool.release(parent, used).keep(node, histograms, used & ~window.final), histograms
