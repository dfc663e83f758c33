"""The rows of several processes as one set. Features stay where they are, and all else is sent."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from scipy import sparse

from jaxboost.data.dataset import Data, Kept
from jaxboost.data.padding import padded_size
from jaxboost.data.schema import KINDS, MAX_LEVELS, Schema
from jaxboost.devices import stays_in_jax
from jaxboost.processes import gather, require_same, together

_PARTS = ("y", "weight", "base_margin", "extras")


class Pooled(Data):
    """Every process's rows in turn, but only this one's features, in the columns of `schema`.

    Attributes:
        counts: Each process's number of rows.
    """

    def __init__(self, own: Data, schema: Schema, mesh: Any) -> None:
        with together(mesh):
            if not len(own):
                raise ValueError("X has no rows. Each process needs at least one.")
            read = vars(own).get("features", (None, None))
            X = read[0] if read[1] == schema else own.aligned(schema)
        parts = {name: getattr(own, name) for name in _PARTS}
        require_same(mesh, _describe(own, X))

        self.own, self.mesh, self.X, self.missing = own, mesh, own.X, own.missing
        self.features, self.counts = (_in_one_form(X, mesh), schema), gather(mesh, len(own))
        self.n_rows = sum(self.counts)
        self.padded_rows, self.bins, self.shards = padded_size(self.n_rows), Kept(), Kept()
        vars(self).update(jax.tree.map(self._join, parts))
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
    """The columns of all processes' tables, with every level that any of them has."""
    with together(mesh):
        own = rows.features[1]
    facts = {"the number of columns": own.n_features, "the column names": own.names}
    require_same(mesh, facts | {"missing": own.missing})
    if own.names is None:
        return own
    each = gather(mesh, own)
    columns = [
        _unite_column(name, [(schema.kinds[j], schema.levels[j]) for schema in each])
        for j, name in enumerate(own.names)
    ]
    kinds, levels = zip(*columns, strict=True)
    return replace(own, kinds=kinds, levels=levels)


def _unite_column(name: str, found: list[tuple[str, Any]]) -> tuple[str, Any]:
    kinds = sorted({kind for kind, _ in found} - {"empty"}) or ["empty"]
    if len(kinds) > 1:
        raise ValueError(
            f"Column {name!r} of X holds {KINDS[kinds[0]]} in one process and {KINDS[kinds[1]]} in "
            "another. Give it one type."
        )
    if kinds != ["category"]:
        return kinds[0], None
    levels = [level for _, own in found for level in own or ()]
    if len(set(map(type, levels))) > 1:
        raise ValueError(f"Column {name!r} of X has levels of different types. Give it one type.")
    if len(set(levels)) > MAX_LEVELS:
        raise ValueError(
            f"Column {name!r} of X has {len(set(levels)):,} levels in all processes, and the limit "
            f"is {MAX_LEVELS:,}. Merge its rare levels or drop it."
        )
    return "category", tuple(sorted(set(levels)))
