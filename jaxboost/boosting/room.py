"""Refusing a fit that is too large, before any memory is taken for it."""

from jaxboost.config import Params
from jaxboost.data.bins import Bins
from jaxboost.data.dataset import Data
from jaxboost.limits import (
    MAX_FEATURES,
    MAX_OUTPUTS,
    MAX_SCORES,
    MAX_WORKING_BYTES,
    require_at_most,
)
from jaxboost.tree.shape import tree_sizes


def check_sizes(data: Data, n_outputs: int) -> None:
    labels = "Are the labels 0, 1, 2, ...?"
    require_at_most(n_outputs, MAX_OUTPUTS, "The loss has {} outputs", labels)
    for width in getattr(data.X, "shape", ())[1:]:
        require_at_most(width, MAX_FEATURES, "X has {} columns", "Drop the empty ones.")
    require_at_most(
        len(data) * n_outputs,
        MAX_SCORES,
        "Rows times outputs come to {}",
        f"Train on fewer rows. {labels}" if n_outputs > 1 else "Train on fewer rows.",
    )


def check_room_for_trees(params: Params, bins: Bins, n_outputs: int) -> None:
    """A tree in training has room for every node that it could have."""
    width = n_outputs if params.multi_strategy == "multi_output_tree" else 1
    nodes, words = tree_sizes(params, bins, width).nodes, bins.level_words
    growing = 100 + 80 * width + 12 * words + 24 * width**2 * (params.hessian == "full")
    finished = 12 * (8 + width + words) * params.num_parallel_tree * n_outputs // width
    searching = 64 * bins.widest * width
    needed = nodes * (growing + finished) + searching
    if needed > MAX_WORKING_BYTES:
        cures = {
            "lower max_depth, or set max_leaves": nodes * (growing + finished) > searching,
            "use hessian='diagonal'": params.hessian == "full" and width > 1,
            "use multi_strategy='one_output_per_tree'": searching > MAX_WORKING_BYTES / 2,
            "merge rare levels": words > width,
            "lower num_parallel_tree": params.num_parallel_tree > 1,
        }
        raise ValueError(
            f"A round of trees with up to {nodes:,} nodes and {n_outputs:,} outputs could need "
            f"{needed / 2**30:,.0f} GiB, and the limit is {MAX_WORKING_BYTES >> 30}. To need less: "
            f"{'; '.join(cure for cure, helps in cures.items() if helps)}."
        )
