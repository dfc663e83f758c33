"""A model's trees in XGBoost's layouts."""

import json
from typing import Any

from jaxboost.model.model import Model
from jaxboost.xgb.files import document

_COLUMNS = "Feature", "Split", "Yes", "No", "Missing", "Gain", "Cover", "Category"


def _trees(model: Model) -> list[list[dict[str, Any]]]:
    """The nodes of each tree. `Yes` is the child of lower values, or of the listed levels."""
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


def table(model: Model) -> Any:
    import pandas  # optional

    rows = []
    for number, nodes in enumerate(_trees(model)):
        target = int(model.forest.output[number])
        for i, node in enumerate(nodes):
            ids = {key: f"{number}-{node[key]}" for key in ("Yes", "No", "Missing") if node[key]}
            place = {"Tree": number, "Target": target, "Node": i, "ID": f"{number}-{i}"}
            rows.append(place | node | ids)
    return pandas.DataFrame(rows)


def texts(model: Model, with_stats: bool) -> list[str]:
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
