"""Column names and levels in XGBoost's JSON model."""

from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from jaxboost.data.schema import Level, Schema
from jaxboost.model.validation import require
from jaxboost.xgb.json_fields import read_array

_INT64_ARRAY = 15  # XGBoost's number for that type


def write_levels(schema: Schema) -> dict[str, Any]:
    """The `cats` block, with which XGBoost matches a table's levels by value."""
    if not any(schema.levels or ()):
        return {"enc": [], "feature_segments": [], "sorted_idx": []}
    columns = [levels or () for levels in schema.levels or ()]
    encoded, order = [], []
    for name, levels in zip(schema.names or (), columns, strict=True):
        keys: list[Any] = list(levels)
        if all(isinstance(key, str) for key in keys):
            # XGBoost stores and sorts text as signed bytes.
            keys = [np.frombuffer(key.encode(), np.int8).tolist() for key in keys]
            offsets = [0, *accumulate(map(len, keys))] if keys else []
            encoded.append({"offsets": offsets, "values": list(chain(*keys))})
        elif all(type(key) is int and -(2**63) <= key < 2**63 for key in keys):
            encoded.append({"type": _INT64_ARRAY, "values": keys})
        else:
            raise ValueError(
                f"Column {name!r} has levels such as {levels[-1]!r}, and XGBoost's are text or "
                "int64. Convert the column to one of these, and train again."
            )
        order += sorted(range(len(keys)), key=keys.__getitem__)
    segments = [0, *accumulate(map(len, columns))]
    return {"enc": encoded, "feature_segments": segments, "sorted_idx": order}


def read_schema(learner: Any, trees_block: Any, n_features: int) -> Schema:
    names = learner.get("feature_names", [])
    encoded = trees_block["cats"]["enc"] if "cats" in trees_block else []
    for part in (names, encoded):
        fits = isinstance(part, list) and len(part) in (0, n_features)
        require(fits, f"its names and levels are not those of {n_features} columns")
    levels = tuple(map(_read_levels, encoded))
    if not names and not any(levels):
        return Schema(n_features, absent_is_missing=True)
    names, levels = names or [f"f{j}" for j in range(n_features)], levels or (None,) * n_features
    kinds = tuple("number" if column is None else "category" for column in levels)
    schema = Schema(n_features, tuple(names), levels, kinds=kinds, absent_is_missing=True)
    return Schema.from_json(schema.to_json())  # which validates it


def _read_levels(column: Any) -> tuple[Level, ...] | None:
    values = read_array(column, "values", np.int64)
    if "offsets" not in column:
        return tuple(values.tolist()) or None
    offsets, text = read_array(column, "offsets", np.int64), values.astype(np.uint8).tobytes()
    in_order = np.diff(offsets, prepend=0, append=len(text)) >= 0
    require(in_order, "the text of its levels is out of range")
    try:
        return tuple(text[start:stop].decode() for start, stop in pairwise(offsets)) or None
    except UnicodeDecodeError:
        raise ValueError(
            "a level is not UTF-8 (XGBoost 3.2 cuts short those that are not ASCII)"
        ) from None
