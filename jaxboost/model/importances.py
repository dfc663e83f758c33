"""How much the trees use each feature."""

import numpy as np
from jaxtyping import Float

from jaxboost.kernels.forest import Forest

KINDS = ("weight", "gain", "cover", "total_gain", "total_cover")


def importances(forest: Forest, n_features: int, kind: str) -> Float[np.ndarray, " features"]:
    """`forest` is compact. A feature with no split gets zero."""
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(map(repr, KINDS))}, not {kind!r}.")
    nodes = forest.nodes
    inner = nodes.left != 0
    count = np.bincount(nodes.feature[inner], minlength=n_features).astype(np.float64)
    if kind == "weight":
        return count
    amount = nodes.gain if kind.endswith("gain") else nodes.cover
    total = np.bincount(nodes.feature[inner], amount[inner], n_features).astype(np.float64)
    return total if kind.startswith("total") else total / np.maximum(count, 1)
