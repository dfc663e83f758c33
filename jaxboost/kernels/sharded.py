"""The portable kernels, run on each shard of rows that lie on a mesh."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxboost.data.bins import Bins, Cells
from jaxboost.data.matrix import Matrix
from jaxboost.data.shards import along
from jaxboost.kernels.forest import Forest

WHOLE, ROWS, COLUMNS = along(None), along(0), along(1)
CELLS = Cells(COLUMNS, ROWS, ROWS)


def spec_of(bins: Bins) -> Bins:
    return replace(bins, layout=WHOLE, cells=CELLS, index=ROWS)


@dataclass(frozen=True)
class ShardedKernels:
    """The passes that a round makes outside the grower. They take and give arrays of all rows.

    Attributes:
        local: The kernels of one shard, which add up their sums over the mesh.
    """

    local: Any
    mesh: Mesh

    def on_shards(self, fn: Callable[..., Any], takes: tuple, gives: Any) -> Callable[..., Any]:
        return jax.shard_map(fn, mesh=self.mesh, in_specs=takes, out_specs=gives, check_vma=False)

    def leaf_sums(
        self, leaf: Int[Array, " n"], values: tuple[Float[Array, "k n"], ...], n_nodes: int
    ) -> tuple[Float[Array, "nodes k"], ...]:
        return self.on_shards(
            lambda *arrays: self.local.leaf_sums(*arrays, n_nodes), (ROWS, COLUMNS), WHOLE
        )(leaf, values)

    def traverse(self, forest: Forest, matrix: Matrix) -> Int[Array, "trees n"]:
        takes = WHOLE, Matrix(ROWS, ROWS, ROWS, WHOLE)
        return self.on_shards(self.local.traverse, takes, COLUMNS)(forest, matrix)
