"""A booster as the bytes of XGBoost's JSON model."""

import json
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxboost.model.model import Model
from jaxboost.xgb.json_model import dumps, from_json, to_json
from jaxboost.xgb.objectives import Objective, params_from_json, read_objective

# A file holds no code, so a JAX objective is saved as the built-in one that predicts alike.
_PREDICTS_ALIKE: dict[Any, str] = {
    None: "reg:squarederror",
    jax.nn.sigmoid: "binary:logistic",
    jax.nn.softmax: "multi:softprob",
    jnp.exp: "reg:gamma",
}


def document(model: Model, block: Any = None, attributes: Any = None) -> dict[str, Any]:
    schema = model.spec.schema
    if schema.names is None:  # an array's levels are its codes
        model = replace(model, spec=replace(model.spec, schema=replace(schema, levels=None)))
    return to_json(model, block or read_objective({}).to_json(), attributes)


def encode(model: Model, objective: Objective, attributes: dict[str, str], kind: str) -> bytearray:
    if kind != "json":
        raise ValueError(f"jaxboost.xgb writes JSON, and not {kind!r}. Use a name ending in .json.")
    if objective.name is None:
        link = objective.loss.link
        if link not in _PREDICTS_ALIKE:
            raise ValueError(
                "XGBoost's files cannot hold this objective's link. Pickle the booster, or write "
                "its raw scores with jb.export_xgboost(booster.model, path)."
            )
        n_classes = model.spec.n_outputs if link is jax.nn.softmax else 0
        objective = read_objective({"objective": _PREDICTS_ALIKE[link], "num_class": n_classes})
    return bytearray(dumps(document(model, objective.to_json(), attributes)))


def decode(content: bytes | bytearray) -> tuple[Model, dict[str, Any], dict[str, str]]:
    """The model, the parameters that training on would have to share, and the attributes."""
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError):
        raise ValueError(
            "This is not a whole JSON model. If XGBoost wrote it as UBJSON, its default, save it "
            "again under a name ending in .json."
        ) from None
    model, block, attributes = from_json(parsed)
    if model.linear is not None:
        raise ValueError("jaxboost.xgb does not support booster='gblinear'.")
    width = model.forest.nodes.value.shape[1]
    params = params_from_json(block) | {
        "multi_strategy": "multi_output_tree" if width > 1 else "one_output_per_tree",
        "num_parallel_tree": model.spec.trees_per_round * width // len(model.intercept),
    }
    return model, params, attributes
