"""A booster in XGBoost's layouts: its JSON model, its text dump and its table."""

import json
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxboost.export.xgboost import dumps, from_json, to_json
from jaxboost.model.model import Model
from jaxboost.model.spec import layout_params
from jaxboost.xgb.objectives import XGBObjective, params_from_json, read_objective

# A file holds no code, so a JAX objective is saved as the built-in one that predicts alike.
_PREDICTS_ALIKE: dict[Any, str] = {
    None: "reg:squarederror",
    jax.nn.sigmoid: "binary:logistic",
    jax.nn.softmax: "multi:softprob",
    jnp.exp: "reg:gamma",
}

_COLUMNS = "Feature", "Split", "Yes", "No", "Missing", "Gain", "Cover", "Category"


def document(model: Model, block: Any = None, attributes: Any = None) -> dict[str, Any]:
    schema = model.spec.schema
    if schema.names is None:  # an array's categories are its codes
        model = replace(model, spec=replace(model.spec, schema=replace(schema, categories=None)))
    return to_json(model, block or read_objective({}).to_json(), attributes)


def encode(
    model: Model, objective: XGBObjective, attributes: dict[str, str], kind: str
) -> bytearray:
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
    return model, params_from_json(block) | layout_params(model.forest, model.spec), attributes


def _trees(model: Model) -> list[list[dict[str, Any]]]:
    """The nodes of each tree. `Yes` is the child of lower values, or of the listed categories."""
    if model.forest.nodes.value.shape[1] > 1:
        raise ValueError("XGBoost's dumps have no vector leaves. Use booster.model.trees_table().")
    names, block = model.feature_names, document(model)["learner"]["gradient_booster"]["model"]

    def describe(tree: dict[str, Any], i: int) -> dict[str, Any]:
        left, right = tree["left_children"][i], tree["right_children"][i]
        node = dict.fromkeys(_COLUMNS)
        node |= {"Feature": "Leaf", "Gain": tree["split_conditions"][i]}
        node |= {"Cover": tree["sum_hessian"][i]}
        if left < 0:
            return node
        node |= {"Feature": names[tree["split_indices"][i]], "Gain": tree["loss_changes"][i]}
        node |= {"Missing": left if tree["default_left"][i] else right}
        if not tree["split_type"][i]:
            split = tree["split_conditions"][i] or 0.0  # never -0.0
            return node | {"Split": split, "Yes": left, "No": right}
        at = tree["categories_nodes"].index(i)
        start, size = tree["categories_segments"][at], tree["categories_sizes"][at]
        codes = tree["categories"][start : start + size]
        return node | {"Category": list(map(str, codes)), "Yes": right, "No": left}

    return [[describe(t, i) for i in range(len(t["left_children"]))] for t in block["trees"]]


def dump_table(model: Model) -> Any:
    import pandas  # optional

    rows = []
    for number, nodes in enumerate(_trees(model)):
        target = int(model.forest.output[number])
        for i, node in enumerate(nodes):
            ids = {key: f"{number}-{node[key]}" for key in ("Yes", "No", "Missing") if node[key]}
            place = {"Tree": number, "Target": target, "Node": i, "ID": f"{number}-{i}"}
            rows.append(place | node | ids)
    return pandas.DataFrame(rows)


def dump_texts(model: Model, with_stats: bool) -> list[str]:
    def text(nodes: list[dict[str, Any]]) -> str:
        lines, stack = [], [(0, 0)]
        while stack:
            i, depth = stack.pop()
            node = nodes[i]
            line, stats = f"leaf={node['Gain']:.9g}", f",cover={node['Cover']:.9g}"
            if node["Yes"]:
                codes = node["Category"]
                test = f"<{node['Split']:.9g}" if codes is None else f":{{{','.join(codes)}}}"
                name = json.dumps(node["Feature"], ensure_ascii=False)[1:-1]  # as XGBoost escapes
                line = "[{0}{1}] yes={Yes},no={No},missing={Missing}".format(name, test, **node)
                stats = f",gain={node['Gain']:.9g}{stats}"
                stack += [(child, depth + 1) for child in sorted((node["Yes"], node["No"]))[::-1]]
            lines.append("\t" * depth + f"{i}:{line}{stats * with_stats}\n")
        return "".join(lines)

    return list(map(text, _trees(model)))
