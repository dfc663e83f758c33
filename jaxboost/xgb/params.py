"""XGBoost's parameter names and defaults, and what they are called in `fit`."""

import ast
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import jax

from jaxboost.runtime.devices import find_device

ALIASES = {
    "eta": "learning_rate",
    "lambda": "reg_lambda",
    "alpha": "reg_alpha",
    "min_split_loss": "gamma",
    "seed": "random_state",
    "nthread": "n_jobs",
}
# These mean the same in `fit`, and have the same default unless one is given here. The last two
# are not XGBoost's, and are off by default with Newton steps.
SHARED = """
    learning_rate max_depth max_leaves max_bin grow_policy tree_method gamma min_child_weight
    max_delta_step subsample sampling_method colsample_bytree colsample_bylevel colsample_bynode
    reg_alpha reg_lambda num_parallel_tree monotone_constraints interaction_constraints
    multi_strategy random_state n_jobs path_smooth random_strength
""".split()  # noqa: SIM905
DEFAULTS: dict[str, Any] = {"learning_rate": 0.3, "multi_strategy": "one_output_per_tree"}
_IN_UNITS_OF_CURVATURE = {"reg_lambda": 1.0, "min_child_weight": 1.0}
_GENERAL = """
    objective eval_metric base_score num_class disable_default_eval_metric verbosity device
    validate_parameters num_feature seed_per_iteration max_cached_hist_node use_rmm
""".split()  # noqa: SIM905
# Features that we lack, with the values that leave them off.
_LACKING = {
    "booster": ["gbtree"],
    "process_type": ["default"],
    "boost_from_average": [1],
    "rate_drop": [0],
    "skip_drop": [0],
    "one_drop": [0],
    "sample_type": ["uniform"],
    "normalize_type": ["tree"],
    "refresh_leaf": [1],
    "default_direction": ["learn"],
    "lambdarank_pair_method": ["topk"],
    "lambdarank_unbiased": [0],
    "lambdarank_bias_norm": [1],
    "updater": [],
    "max_cat_to_onehot": [],
    "max_cat_threshold": [],
    "feature_weights": [],
}


def read(params: Any) -> dict[str, Any]:
    """A dict or a list of pairs, with one name for each parameter and text parsed."""
    found: dict[str, Any] = {}
    for key, value in params.items() if isinstance(params, Mapping) else params or ():
        if value is None or (isinstance(value, str) and not value):
            continue
        if key == "eval_metric":
            metrics = list(value) if isinstance(value, list | tuple) else [value]
            found[key] = list(dict.fromkeys(found.get(key, []) + metrics))
        else:
            found[ALIASES.get(key, key)] = _parse(value) if isinstance(value, str) else value
    for key, allowed in _LACKING.items():
        if key in found and found[key] not in allowed:
            cure = f"Use {allowed[0]!r}" if allowed else "Drop it"
            raise ValueError(f"jaxboost.xgb does not support {key}={found[key]!r}. {cure}.")
    return found


def _parse(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def usable_device(params: dict[str, Any]) -> Any:
    """The device that was asked for. If it is not there, None: XGBoost warns and carries on."""
    try:
        return find_device(params["device"]) if "device" in params else None
    except ValueError:
        return None


def on_device(params: dict[str, Any]) -> Any:
    """A context in which predictions run on that device."""
    device = usable_device(params)
    return nullcontext() if device is None else jax.default_device(device)


def warn_about_unused(params: dict[str, Any], objective_keys: Any) -> set[str]:
    """Returns the keys that it found, so that none is reported twice."""
    unused = params.keys() - {*SHARED, *_GENERAL, *_LACKING, *objective_keys}
    if "device" in params and usable_device(params) is None:
        unused.add("device")
    if unused and params.get("verbosity") != 0 and params.get("validate_parameters", True):
        names = ", ".join(f'"{key}"' for key in sorted(unused))
        warnings.warn(f"Parameters: {{ {names} }} are not used.", stacklevel=5)
    return unused


def for_fit(params: dict[str, Any], n_features: int, absolute: bool) -> dict[str, Any]:
    """Unless the curvature has `absolute` units, XGBoost's default penalties mean nothing."""
    given: dict[str, Any] = DEFAULTS | (_IN_UNITS_OF_CURVATURE if absolute else {})
    given |= {key: params[key] for key in SHARED if key in params}
    given["device"] = usable_device(params)
    if given.get("tree_method") == "auto":
        given["tree_method"] = "hist"
    if given.get("n_jobs") in (0, -1):
        del given["n_jobs"]
    signs = given.get("monotone_constraints")
    if isinstance(signs, int | list | tuple):  # "(1)" parses as a number
        signs = [signs] if isinstance(signs, int) else list(signs)
        given["monotone_constraints"] = signs + [0] * (n_features - len(signs))
    return given
