"""From a feature matrix to bins."""

from typing import Any

import jax
import numpy as np

from jaxboost.data.bins import Bins, Layout
from jaxboost.data.edges import find_layout
from jaxboost.data.matrix import as_matrix
from jaxboost.data.padding import pad_rows, padded_size
from jaxboost.data.schema import Schema
from jaxboost.data.wide import Wide
from jaxboost.kernels.interface import Kernels
from jaxboost.kernels.xla import XlaKernels
from jaxboost.pytrees import is_traced


def make_bins(
    X: Any,
    schema: Schema,
    max_bin: int | None,
    kernels: Kernels,
    threads: int,
    size: int | None = None,
) -> Bins:
    """Bin the result of `read_features`. With `max_bin=None`, every distinct value is a bin.

    `size` is the number of rows with padding.
    """
    matrix, n_levels = as_matrix(X, schema), schema.n_levels

    def sketch(values: Any, room: int | None = None) -> Layout:
        layout = find_layout(values, n_levels, max_bin, float(matrix.absent), threads)
        room = room or padded_size(len(layout.edges))
        return layout._replace(edges=Wide.of(pad_rows(layout.edges, room, np.inf)))

    if is_traced(X):  # sizes cannot follow the data, so they are the most that it could need
        widest, binner = max_bin or X.shape[0], XlaKernels()
        matrix = matrix._replace(values=jax.lax.stop_gradient(matrix.values))
        room = widest * schema.n_features
        shapes = sketch(np.zeros((1, schema.n_features), X.dtype), room)
        layout = jax.pure_callback(
            lambda values: sketch(np.asarray(values), room),
            shapes,
            matrix.values,
            vmap_method="sequential",
        )
    else:
        layout, binner = sketch(X if len(matrix.row_start) else matrix.values), kernels
        widest = int(np.diff(layout.start).max())
    widest = max(256, 1 << (widest - 1).bit_length())
    cells = binner.assign_bins(
        matrix, layout, size or padded_size(X.shape[0]), np.min_scalar_type(widest - 1)
    )
    cells = jax.device_put(cells, may_alias=True)
    level_words = -(-int(n_levels.max() + 1) // 32)
    return jax.device_put(Bins(layout, cells, kernels.index(layout, cells), widest, level_words))
