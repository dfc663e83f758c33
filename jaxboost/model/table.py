"""The trees as a table, a row for each node."""

from typing import Any

import numpy as np

from jaxboost.kernels.forest import Forest
from jaxboost.model.spec import Spec
from jaxboost.model.structure import depths, levels_in


def trees_table(forest: Forest, spec: Spec, names: list[str]) -> dict[str, Any]:
    """`forest` is compact. Columns of numbers are arrays, and the others are lists."""
    nodes, tree = forest.nodes, np.repeat(np.arange(len(forest.root)), forest.size)
    inner, width = nodes.left != 0, nodes.value.shape[1]
    levels: list[list[str] | None] = [None] * len(tree)
    for node in np.flatnonzero(nodes.level_set >= 0):
        codes = levels_in(forest.level_sets[nodes.level_set[node]])
        known = spec.schema.levels and spec.schema.levels[nodes.feature[node]]
        levels[node] = [str(known[code] if known else code) for code in codes]
    value = np.where(inner[:, None], np.nan, nodes.value.astype(np.float64))
    return {
        "tree": tree,
        "round": tree // spec.trees_per_round,
        "output": forest.output[tree],
        "node": np.arange(len(tree)) - forest.root[tree],
        "depth": depths(forest),
        "feature": [names[j] if j >= 0 else None for j in np.where(inner, nodes.feature, -1)],
        "threshold": np.where(inner & (nodes.level_set < 0), np.asarray(nodes.threshold), np.nan),
        "levels": levels,
        "left": np.where(inner, nodes.left, -1),
        "right": np.where(inner, nodes.left + 1, -1),
        "missing": np.where(inner, nodes.left + ~nodes.missing_left, -1),
        "gain": np.where(inner, nodes.gain.astype(np.float64), np.nan),
        "cover": nodes.cover.astype(np.float64),
        **{"value" if width == 1 else f"value_{k}": value[:, k].copy() for k in range(width)},
    }
