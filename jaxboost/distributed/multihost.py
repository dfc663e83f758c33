"""The rows of several processes as one set. Features stay where they are, and all else is sent."""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float
from scipy import sparse

from jaxboost.data.bins import Layout, as_matrix
from jaxboost.data.dataset import Cache, Data
from jaxboost.data.edges import (
    distinct_on_device,
    find_distinct,
    find_layout,
    join_layouts,
    prefer_distinct,
    sample_rows,
)
from jaxboost.data.missing_bins import add_missing_bins, columns_with_missing
from jaxboost.data.schema import KINDS, MAX_CATEGORIES, Schema
from jaxboost.runtime.arrays import padded_size, require
from jaxboost.runtime.devices import gather, spans_processes, stays_in_jax, with_auto_axes
from jaxboost.runtime.threads import in_threads

_BATCH_CELLS = 1 << 23  # from all processes together
_THREAD_COLUMNS = 16


@contextmanager
def together(mesh: Any) -> Generator[None]:
    """Fail in every process if one fails, so that none is left waiting. The block sends nothing."""
    try:
        yield
    except Exception as error:
        gather(mesh, f"{type(error).__name__}: {error}")
        raise
    for process, failure in enumerate(gather(mesh, None)):
        if failure is not None:
            raise RuntimeError(f"Process {process} failed with {failure}")


def require_one_process(mesh: Mesh | None) -> None:
    if spans_processes(mesh):
        raise ValueError(
            "Only fit and init take a mesh that spans processes. Give this call a mesh of "
            "jax.local_devices(), and all the rows."
        )


def require_same(mesh: Any, facts: dict[str, Any]) -> None:
    """Refuse if the processes differ in any of these, which the keys name."""
    first, *others = gather(mesh, facts)
    for process, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"The processes must agree on {name}, but process 0 has {first.get(name)!r} "
                    f"and process {process} has {other.get(name)!r}."
                )


class MultiHostData(Data):
    """Every process's rows in turn, but only this one's features, in the columns of `schema`."""

    counts: list[int]  # each process's number of rows

    def __init__(self, own: Data, schema: Schema, mesh: Any) -> None:
        with together(mesh):
            require(len(own), "X has no rows. Each process needs at least one.")
            read = vars(own).get("features", (None, None))
            X = read[0] if read[1] == schema else own.aligned(schema)
        require_same(mesh, _describe(own, X))

        self.own, self.mesh, self.X, self.missing = own, mesh, own.X, own.missing
        self.features, self.counts = (_in_one_form(X, mesh), schema), gather(mesh, len(own))
        self.n_rows = sum(self.counts)
        self.padded_rows, self.bins, self.shards = padded_size(self.n_rows), Cache(), Cache()
        vars(self).update(jax.tree.map(self._join, own.per_row()))
        self.group_ids, self.group = (None, None) if own.group is None else self._join_groups()

    def aligned(self, schema: Schema) -> Any:
        return self.features[0]

    def map_rows(self, fn: Callable[[Data], Any]) -> Any:
        return self._join(np.asarray(fn(self.own)))

    def _join(self, values: np.ndarray) -> np.ndarray:
        return np.concatenate(gather(self.mesh, values))

    def _join_groups(self) -> tuple[np.ndarray, np.ndarray]:
        each = gather(self.mesh, self.own.group_ids)
        ids, rank, count = np.unique(np.concatenate(each), return_inverse=True, return_counts=True)
        if np.max(count) > 1:
            shared = ids.tolist()[np.argmax(count)]
            holders = [process for process, own in enumerate(each) if shared in own]
            raise ValueError(
                f"group {shared!r} has rows in processes {holders}. Give all of a group's rows to "
                "one process, and different ids to the groups of different processes."
            )
        first = sum(map(len, each[: jax.process_index()]))
        return ids, self._join(rank[first:][self.own.group].astype(np.int32))


def _describe(rows: Data, X: Any) -> dict[str, Any]:
    arrays = {name: getattr(rows, name) for name in ("y", "weight", "base_margin", "group")}
    arrays |= {f"extras[{name!r}]": values for name, values in rows.extras.items()}
    shapes = {f"the shape of {k}": ("n", *a.shape[1:]) for k, a in arrays.items() if a is not None}
    return shapes | {"whether X is sparse": sparse.issparse(X)}


def _in_one_form(X: Any, mesh: Any) -> Any:
    """The processes run one program, so their features need one precision and one home."""
    forms = set(gather(mesh, (X.dtype.name, stays_in_jax(X))))
    if len(forms) == 1:
        return X
    dtype = np.result_type(*(name for name, _ in forms))
    return X.astype(dtype) if sparse.issparse(X) else np.asarray(X, dtype)


def unite_schemas(rows: Data, mesh: Any) -> Schema:
    """The columns of all processes' tables, with every category that any of them has."""
    with together(mesh):
        own = rows.features[1]
    facts = {"the number of columns": own.n_features, "the column names": own.names}
    require_same(mesh, facts | {"missing": own.missing})
    if own.names is None:
        return own
    each = gather(mesh, own)
    columns = [
        _unite_column(name, [(schema.kinds[j], schema.categories[j]) for schema in each])
        for j, name in enumerate(own.names)
    ]
    kinds, categories = zip(*columns, strict=True)
    zones = [schema.zoned for schema in each if schema.zoned]
    zoned = tuple(map(any, zip(*zones, strict=True))) or None
    return replace(own, kinds=kinds, categories=categories, zoned=zoned)


def _unite_column(name: str, found: list[tuple[str, Any]]) -> tuple[str, Any]:
    kinds = sorted({kind for kind, _ in found} - {"empty"}) or ["empty"]
    if len(kinds) > 1:
        raise ValueError(
            f"Column {name!r} of X holds {KINDS[kinds[0]]} in one process and {KINDS[kinds[1]]} in "
            "another. Give it one type."
        )
    if kinds != ["category"]:
        return kinds[0], None
    categories = [category for _, own in found for category in own or ()]
    if len(set(map(type, categories))) > 1:
        raise ValueError(
            f"Column {name!r} of X has categories of different types. Give it one type."
        )
    if len(set(categories)) > MAX_CATEGORIES:
        raise ValueError(
            f"Column {name!r} of X has {len(set(categories)):,} categories in all processes, and "
            f"the limit is {MAX_CATEGORIES:,}. Merge its rare categories or drop it."
        )
    return "category", tuple(sorted(set(categories)))


def find_multihost_layout(
    data: MultiHostData, max_bin: Any, threads: int, counted: Bool[np.ndarray, " n"] | None
) -> Layout:
    """As `sketch`, on the rows of all processes."""
    (X, schema), mesh = data.features, data.mesh
    X, absent = with_auto_axes(X), float(as_matrix(X, schema).absent)
    if counted is None:
        return _gather_layout(X, schema, absent, mesh, max_bin, threads)
    own = np.flatnonzero(counted[sum(data.counts[: jax.process_index()]) :][: X.shape[0]])
    rows = X[own] if len(own) else jax.device_get(X[:0])
    layout = _gather_layout(rows, schema, absent, mesh, max_bin, threads)
    missing = gather(mesh, np.asarray(columns_with_missing(X, absent)))
    return add_missing_bins(layout, np.any(missing, axis=0), absent)


def _gather_layout(
    X: Any, schema: Schema, absent: float, mesh: Any, max_bin: Any, threads: int
) -> Layout:
    """What `find_layout` would read is gathered, a few columns at a time."""
    counts, n_categories = gather(mesh, X.shape[0]), schema.n_categories
    X = X.tocsc() if sparse.issparse(X) else X
    rows = None if sparse.issparse(X) else sample_rows(sum(counts), max_bin)
    if rows is not None:
        distinct, has_missing = _list_values(X, max_bin, threads)
        rows = rows - sum(counts[: jax.process_index()])
        X = X[rows[(rows >= 0) & (rows < len(X))]]

    def sketch(own: slice) -> Layout:
        parts, missing = gather(mesh, jax.device_get(X[:, own])), None
        table = sparse.vstack(parts) if sparse.issparse(X) else np.concatenate(parts)
        if rows is not None:
            lists, flags = zip(*gather(mesh, (distinct[own], has_missing[own])), strict=True)
            merged, missing = find_distinct(np.hstack(lists).T.copy(), max_bin)[0], np.any(flags, 0)
            table = prefer_distinct(table.transpose, merged, max_bin - missing).T
        return find_layout(table, n_categories[own], max_bin, absent, threads, missing)

    width = max(1, _BATCH_CELLS * X.shape[1] // (1 + sum(gather(mesh, X.size))))
    return join_layouts([sketch(slice(j, j + width)) for j in range(0, X.shape[1], width)])


def _list_values(
    X: Any, limit: Any, threads: int
) -> tuple[Float[np.ndarray, "f limit+1"], Bool[np.ndarray, " f"]]:
    """`find_distinct`, wherever X lies."""
    if stays_in_jax(X):
        return jax.device_get((distinct_on_device(X, limit + 1), jnp.isnan(X).any(axis=0)))
    find = lambda start, stop: find_distinct(np.asarray(X)[:, start:stop], limit)
    parts = in_threads(find, X.shape[1], _THREAD_COLUMNS, threads)
    distinct, has_missing = map(np.concatenate, zip(*parts, strict=True))
    return distinct, has_missing
