"""Reading and writing XGBoost's JSON model."""

import copy
import json
import os
from itertools import accumulate, chain, pairwise
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from scipy.special import expit

from jaxboost.config import MAX_FEATURES, MAX_OUTPUTS
from jaxboost.data.schema import Category, Schema
from jaxboost.export import xgboost_trees
from jaxboost.export.xgboost_trees import read_array, read_count, write_floats
from jaxboost.losses.links import LINKS
from jaxboost.model.model import Model
from jaxboost.model.spec import Linear, Spec, layout_params
from jaxboost.model.validation import validate
from jaxboost.runtime.arrays import read_only, require
from jaxboost.runtime.files import write_bytes
from jaxboost.tree.forest import Forest, no_trees

_VERSION = [3, 2, 0]
_RAW_OBJECTIVE = {"name": "reg:squarederror", "reg_loss_param": {"scale_pos_weight": "1"}}
_OBJECTIVES = {
    None: "reg:squarederror reg:linear reg:squaredlogerror reg:absoluteerror reg:quantileerror "
    "reg:pseudohubererror binary:logitraw binary:hinge rank:pairwise rank:ndcg rank:map",
    "sigmoid": "reg:logistic binary:logistic",
    "exp": "count:poisson reg:gamma reg:tweedie survival:cox survival:aft",
    "softmax": "multi:softmax multi:softprob",
}
_LINK_OF = {name: link for link, names in _OBJECTIVES.items() for name in names.split()}
# The raw scores that come back accurately from a float32 on the prediction's scale.
_STORABLE = {"sigmoid": (-13.0, 4.0), "exp": (-80.0, 80.0)}
_LEAST_PROBABILITY = np.float32(1e-6)  # XGBoost clips its base score here

_INT64_ARRAY = 15  # XGBoost's number for that type


def export_xgboost(model: Model, path: str | os.PathLike[str], X: Any = None) -> None:
    """Write a JSON model from which XGBoost predicts this model's raw scores, whatever its loss.

    XGBoost rounds features to float32. It is an error if that changes the score of a row of `X`
    or, with no `X`, if the thresholds show that a column needs more digits.
    """
    write_bytes(path, dumps(to_json(model, X=X)))


def dumps(document: dict[str, Any]) -> bytes:
    """The file's bytes. Text is not escaped, as XGBoost does not decode `\\u`."""
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()


def to_json(
    model: Model,
    objective: dict[str, Any] | None = None,
    attributes: dict[str, Any] | None = None,
    *,
    X: Any = None,
) -> dict[str, Any]:
    """XGBoost's document for the rounds that `model.predict` uses.

    Args:
        objective: XGBoost's `learner.objective` block, for a model trained as XGBoost would, on
            float32 features. With None, XGBoost predicts the raw scores.
        attributes: Stored as text.
        X: Rows whose scores float32 must not change.
    """
    if not isinstance(model, Model):
        raise TypeError(f"Export a Model, such as jb.fit gives, not a {type(model).__name__}.")
    model.require_single("Exporting")
    spec, k, block = model.spec, len(model.spec.offset), objective or _RAW_OBJECTIVE
    link = _link_name(block)
    forest = None if model.linear is not None else model.used_trees("Exporting")
    if forest is not None and X is not None:
        xgboost_trees.check_rows(model, forest, X)
    elif forest is not None and objective is None:
        xgboost_trees.check_thresholds(model, forest)

    # What XGBoost's base score cannot carry goes into the first trees, or the linear bias.
    intercept = np.asarray(model.intercept, np.float64) + spec.offset
    base = np.clip(intercept, *_STORABLE.get(link, (-np.inf, np.inf)))
    if spec.needs_margin and objective is None:  # XGBoost's margin replaces its base score
        base = np.zeros(k)
    if forest is None:
        base = np.full(k, base[0])  # its linear booster reads only the first
        booster, types = _write_linear(model, intercept - base), []
    else:
        base = base if len(forest.root) else intercept
        booster = _write_forest(_shifted(forest, intercept - base), spec)
        types = _feature_types(forest, spec.schema)
    stored = {"sigmoid": expit, "exp": np.exp}.get(link, np.asarray)(base)
    learner = {
        "attributes": {str(name): str(value) for name, value in (attributes or {}).items()},
        "feature_names": list(spec.schema.names or ()),
        "feature_types": types,
        "gradient_booster": booster,
        "learner_model_param": {
            "base_score": json.dumps(write_floats(stored), separators=(",", ":")),
            "boost_from_average": "0",
            "num_class": str(k if link == "softmax" else 0),
            "num_feature": str(spec.schema.n_features),
            "num_target": str(1 if link == "softmax" else k),
        },
        "objective": copy.deepcopy(block),
    }
    return {"learner": learner, "version": list(_VERSION)}


def _link_name(objective: Any) -> Any:
    name = objective["name"]
    require(name in _LINK_OF, f"the objective {name!r} is not supported")
    return _LINK_OF[name]


def _shifted(forest: Forest, shift: Float[np.ndarray, " k"]) -> Forest:
    """Add `shift` to the raw score, through the leaves of each output's first tree."""
    value = forest.nodes.value.astype(np.float64)
    for output, tree in zip(*np.unique(forest.output, return_index=True), strict=True):
        nodes = np.arange(int(forest.size[tree])) + forest.root[tree]
        value[nodes[forest.nodes.left[nodes] == 0]] += shift[output : output + value.shape[1]]
    return forest._replace(nodes=forest.nodes._replace(value=value))


def _feature_types(forest: Forest, schema: Schema) -> list[str]:
    categorical = schema.n_categories >= 0
    categorical[forest.nodes.feature[forest.nodes.category_set >= 0]] = True
    return np.where(categorical, "c", "float").tolist() if schema.names or categorical.any() else []


def _write_linear(model: Model, shift: Float[np.ndarray, " k"]) -> dict[str, Any]:
    linear: Any = model.linear
    weights = write_floats(np.vstack([np.asarray(linear.coef).T, linear.at_origin() + shift]))
    rounds = int(model.best_iteration) + 1
    return {"name": "gblinear", "model": {"boosted_rounds": rounds, "weights": weights}}


def _write_forest(forest: Forest, spec: Spec) -> dict[str, Any]:
    n_trees, parallel = len(forest.root), layout_params(forest, spec)["num_parallel_tree"]
    block = {
        "cats": write_categories(spec.schema),
        "gbtree_model_param": {"num_parallel_tree": str(parallel), "num_trees": str(n_trees)},
        "iteration_indptr": list(range(0, n_trees + 1, spec.trees_per_round)),
        "tree_info": forest.output.tolist(),
        "trees": xgboost_trees.write_trees(forest, spec.schema),
    }
    return {"name": "gbtree", "model": block}


def from_json(document: Any) -> tuple[Model, dict[str, Any], dict[str, str]]:
    """A validated model, with the document's objective block and its attributes.

    The model uses every round, its intercept is a raw score, and its link is the objective's
    (probabilities for `multi:softmax`, and none for `binary:hinge`).
    """
    try:
        learner = document["learner"]
        attributes = dict(learner.get("attributes", {}))
        texts = [isinstance(part, str) for item in attributes.items() for part in item]
        require(texts, "an attribute is not text")
        return _read_model(learner), copy.deepcopy(learner["objective"]), attributes
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"This XGBoost model cannot be read: {reason}.") from error


def _read_model(learner: Any) -> Model:
    sizes = {"num_target": "1"} | learner["learner_model_param"]
    link = _link_name(learner["objective"])
    k = max(1, *(read_count(sizes, name, 0, MAX_OUTPUTS) for name in ("num_class", "num_target")))
    n_features = read_count(sizes, "num_feature", 1, MAX_FEATURES)
    intercept = _read_base_score(sizes, link, k)
    booster, linear = learner["gradient_booster"], None
    name = booster["name"]
    require(name in ("gbtree", "dart", "gblinear"), f"the booster {name!r} is not supported")
    block = booster["gbtree"]["model"] if name == "dart" else booster["model"]
    schema = read_schema(learner, block, n_features)
    if name == "gblinear":
        weights = read_array(block, "weights", np.float32, (n_features + 1) * k).reshape(-1, k)
        n_rounds, per_round = block.get("boosted_rounds", 1), 1
        linear = Linear(weights[:-1].T.copy(), np.zeros(n_features, np.float32), n_rounds)
        forest, intercept = no_trees(k, np.float32), intercept[0] + weights[-1]
    else:
        # Dropout scales each tree. XGBoost 3.4 keeps the scales with the trees, and 3.2 above them.
        scales = {"weight_drop": np.ones(len(block["trees"]))} | booster | block
        weights = read_array(scales, "weight_drop", np.float32, len(block["trees"]))
        forest = xgboost_trees.read_trees(block, weights, schema, k)
        n_rounds, per_round = _read_rounds(block, forest, k)

    spec = Spec(schema, LINKS.get(link), k if k > 1 else None, (0.0,) * k, False, per_round)
    with np.errstate(over="ignore"):
        intercept = intercept.astype(np.float32)
    validate(forest, intercept, n_rounds - 1, {}, spec, linear)
    forest, intercept, linear = jax.tree.map(read_only, (forest, intercept, linear))
    return Model(forest, intercept, n_rounds - 1, {}, None, spec, linear)


def _read_base_score(sizes: Any, link: str | None, k: int) -> Float[np.ndarray, " k"]:
    """The raw intercept. Before XGBoost 3.1 the text is one number, and since then a list."""
    numbers = [float(part) for part in sizes["base_score"].strip("[]").split(",")]
    require(len(numbers) in (1, k), "its base score has the wrong length")
    with np.errstate(all="ignore"):  # validation reports it
        score = np.broadcast_to(np.array(numbers, np.float32), k)
        if link == "sigmoid":
            require((score >= 0) & (score <= 1), "its base score is not a probability")
            score = -np.log(1 / np.clip(score, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY) - 1)
        return (np.log(score) if link == "exp" else score).astype(np.float64)


def _read_rounds(block: Any, forest: Forest, k: int) -> tuple[int, int]:
    """The number of rounds, and the trees in each."""
    sizes, n_trees = block["gbtree_model_param"], len(forest.root)
    require(read_count(sizes, "num_trees", 0) == n_trees, "its number of trees is wrong")
    per_round = read_count(sizes, "num_parallel_tree", 1) * k // forest.nodes.value.shape[1]
    if "iteration_indptr" in block:
        steps = np.diff(read_array(block, "iteration_indptr", np.int64))
        require(steps == per_round, "its rounds differ in their number of trees")
    return n_trees // per_round, per_round


def write_categories(schema: Schema) -> dict[str, Any]:
    """The `cats` block, with which XGBoost matches a table's categories by value."""
    if not any(schema.categories or ()):
        return {"enc": [], "feature_segments": [], "sorted_idx": []}
    columns = [categories or () for categories in schema.categories or ()]
    encoded, order = [], []
    for name, categories in zip(schema.names or (), columns, strict=True):
        keys: list[Any] = list(categories)
        if all(isinstance(key, str) for key in keys):
            # XGBoost stores and sorts text as signed bytes.
            keys = [np.frombuffer(key.encode(), np.int8).tolist() for key in keys]
            offsets = [0, *accumulate(map(len, keys))] if keys else []
            encoded.append({"offsets": offsets, "values": list(chain(*keys))})
        elif all(type(key) is int and -(2**63) <= key < 2**63 for key in keys):
            encoded.append({"type": _INT64_ARRAY, "values": keys})
        else:
            raise ValueError(
                f"Column {name!r} has categories such as {categories[-1]!r}, and XGBoost's are "
                "text or int64. Convert the column to one of these, and train again."
            )
        order += sorted(range(len(keys)), key=keys.__getitem__)
    segments = [0, *accumulate(map(len, columns))]
    return {"enc": encoded, "feature_segments": segments, "sorted_idx": order}


def read_schema(learner: Any, trees_block: Any, n_features: int) -> Schema:
    names = learner.get("feature_names", [])
    encoded = trees_block["cats"]["enc"] if "cats" in trees_block else []
    for part in (names, encoded):
        fits = isinstance(part, list) and len(part) in (0, n_features)
        require(fits, f"its names and categories are not those of {n_features} columns")
    categories = tuple(map(_read_categories, encoded))
    if not names and not any(categories):
        return Schema(n_features, absent_is_missing=True)
    names = names or [f"f{j}" for j in range(n_features)]
    categories = categories or (None,) * n_features
    kinds = tuple("number" if column is None else "category" for column in categories)
    schema = Schema(n_features, tuple(names), categories, kinds=kinds, absent_is_missing=True)
    return Schema.from_json(schema.to_json())  # which validates it


def _read_categories(column: Any) -> tuple[Category, ...] | None:
    values = read_array(column, "values", np.int64)
    if "offsets" not in column:
        return tuple(values.tolist()) or None
    offsets, text = read_array(column, "offsets", np.int64), values.astype(np.uint8).tobytes()
    in_order = np.diff(offsets, prepend=0, append=len(text)) >= 0
    require(in_order, "the text of its categories is out of range")
    try:
        return tuple(text[start:stop].decode() for start, stop in pairwise(offsets)) or None
    except UnicodeDecodeError:
        raise ValueError(
            "a category is not UTF-8 (XGBoost 3.2 cuts short those that are not ASCII)"
        ) from None
