"""Arguments that are each valid but make no sense together, or that ask for too much memory."""

from typing import Any

import jax
import numpy as np

from jaxboost import config
from jaxboost.boosting.evaluation import Scoring, metric_arguments, read_metrics
from jaxboost.config import Params, read_params, require_at_most
from jaxboost.data.bins import Bins
from jaxboost.data.dataset import Data
from jaxboost.data.schema import Schema
from jaxboost.losses.loss import Loss
from jaxboost.model.frozen_link import link_arguments
from jaxboost.model.model import Model
from jaxboost.objective.bind import loss_arguments
from jaxboost.runtime.arrays import is_traced
from jaxboost.tree.constraints import Constraints
from jaxboost.tree.structure import tree_sizes

_TREE_ONLY = """
    hessian multi_strategy path_smooth random_strength max_depth max_leaves grow_policy tree_method
    max_bin gamma min_child_weight min_child_samples max_delta_step subsample sampling_method
    colsample_bytree colsample_bylevel colsample_bynode num_parallel_tree monotone_constraints
    interaction_constraints
"""


def _refuse(condition: Any, message: str) -> None:
    if condition:
        raise ValueError(message)


def check_combination(loss: Loss, data: Data, evals: dict[str, Data], params: Params) -> None:
    _refuse(len(data) == 0, "X has no rows. Training needs at least one.")
    _refuse(
        params.early_stopping_rounds and not evals,
        "early_stopping_rounds needs a set to watch. Pass evals={'valid': (X_valid, y_valid)}.",
    )
    _refuse(
        params.hessian == "full"
        and (
            loss.scope != "row"
            or params.step == "gradient"
            or params.multi_strategy != "multi_output_tree"
        ),
        "hessian='full' needs a loss of one row, a step other than 'gradient' and "
        "multi_strategy='multi_output_tree'. Use hessian='auto'.",
    )
    _refuse(
        params.sampling_method == "gradient_based" and data.group is not None,
        "sampling_method='gradient_based' draws single rows, and group= asks for whole groups. "
        "Use sampling_method='uniform'.",
    )
    _refuse(
        params.sampling_method == "gradient_based" and params.subsample is None,
        "sampling_method='gradient_based' needs the share of rows to keep, such as subsample=0.2.",
    )
    _refuse(
        params.init_model is not None and params.base_score is not None,
        "init_model already has its base_score. Drop one of the two.",
    )
    own = first_loss_params(params)
    _refuse(
        params.optimizer is not None and own is None,
        "optimizer moves the loss's own parameters, so it needs loss_params=.",
    )
    _refuse(
        params.loss_params is not None and "params" not in loss_arguments(loss, data, own),
        "loss_params was given, but the loss does not take it. Write loss(pred, y, params).",
    )


def first_loss_params(params: Params, fixed: Model | None = None) -> Any:
    """Those given, or else those that an earlier model learned."""
    given = params.loss_params
    return getattr(params.init_model or fixed, "loss_params", None) if given is None else given


def check_linear(schema: Schema, params: Params) -> None:
    defaults = read_params({})
    for name in _TREE_ONLY.split():
        value, default = getattr(params, name), getattr(defaults, name)
        _refuse(
            is_traced(value) or (value is not None if default is None else value != default),
            f"{name} applies only to trees. Drop it, or drop booster='gblinear'.",
        )
    for name, categories in zip(schema.names or (), schema.categories or (), strict=False):
        _refuse(
            categories is not None,
            f"Column {name!r} is categorical, and booster='gblinear' takes only numbers. "
            "One-hot encode it, as with pandas.get_dummies.",
        )


def check_extras_are_used(loss: Loss, data: Data, params: Params) -> None:
    own = first_loss_params(params)
    used = loss_arguments(loss, data, own) + link_arguments(loss.link, data.extras, own)
    if params.eval_metric is not None:
        for metric in read_metrics(params.eval_metric, loss):
            used += metric_arguments(metric, data)
    for name in data.extras:
        _refuse(
            name not in used,
            f"extras has {name!r}, but neither the loss, the link nor a metric takes an argument "
            f"of that name. Write loss(pred, y, {name}), or drop it.",
        )


def check_eval_set(scoring: Scoring, rows: Data, training: Data) -> None:
    loss, metrics, n_outputs, loss_params, _ = scoring
    _refuse(
        (rows.base_margin is None) != (training.base_margin is None),
        "Either both the training rows and this set have a base_margin, or neither does. "
        "Pass the set as jb.Data(X, y, base_margin=...).",
    )
    shapes = [None if data.y is None else ("n", *data.y.shape[1:]) for data in (rows, training)]
    _refuse(shapes[0] != shapes[1], f"y has shape {shapes[0]}, but in training it has {shapes[1]}.")
    for name in loss_arguments(loss, training, loss_params):
        _refuse(
            name in training.extras and name not in rows.extras,
            f"The loss got the extra {name!r} in training. "
            "Pass the set as jb.Data(X, y, extras=...).",
        )
    if loss.check is not None and rows.y is not None and not is_traced(rows.y):
        loss.check(rows.y)
    _check_labels_are_known(loss.n_outputs, rows.y, training.y)
    for metric in metrics:
        if metric.check is not None and isinstance(rows.y, np.ndarray):
            metric.check(rows.y, n_outputs)


def _check_labels_are_known(count_outputs: Any, y: Any, training_y: Any) -> None:
    if callable(count_outputs) and np.ndim(y) == 1 and not is_traced((y, training_y)):
        _refuse(
            (count_outputs(y) or 1) > (count_outputs(training_y) or 1),
            f"y is {y.max()} in row {y.argmax()}, above every label in training. Drop the row, or "
            "make room for its class with dataclasses.replace(loss, n_outputs=...).",
        )


def check_init_model(model: Any, data: Data, n_outputs: int | None, params: Params) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"init_model must be a Model, such as jb.load(path) gives, not {model!r}.")
    if is_traced(model):
        raise TypeError(
            "init_model cannot be traced: it sets the shape of the program. Close over it, or "
            "continue with jb.init and jb.step."
        )
    spec = model.spec
    _refuse(
        spec.n_outputs != n_outputs,
        f"init_model has {spec.n_outputs or 'scalar'} outputs, "
        f"and this loss has {n_outputs or 'scalar'}.",
    )
    booster = "gbtree" if model.linear is None else "gblinear"
    _refuse(booster != params.booster, f"init_model has booster={booster!r}. Use the same.")
    check_same_layout("init_model", model, params)
    _refuse(
        spec.needs_margin != (data.base_margin is not None),
        "Either both init_model and these rows have a base_margin, or neither does.",
    )


def check_same_layout(name: str, model: Model, params: Params) -> None:
    k, width = len(model.spec.offset), model.forest.nodes.value.shape[1]
    _refuse(
        (width, model.spec.trees_per_round) != (params.leaf_width(k), params.trees_per_round(k)),
        f"{name} was trained with another multi_strategy or num_parallel_tree. Use the same.",
    )


def check_fixed_model(model: Model, n_outputs: int | None, constraints: Constraints) -> Constraints:
    """The constraints that a model's leaves must keep when they are solved again."""
    _refuse(
        model.spec.n_outputs != n_outputs,
        f"The model has {model.spec.n_outputs or 'scalar'} outputs, "
        f"and this loss has {n_outputs or 'scalar'}.",
    )
    if (monotone := model.settings.get("monotone")) is None:
        return constraints
    _refuse(
        monotone.shape not in ((0, n_outputs or 1), (model.spec.schema.n_features, n_outputs or 1)),
        "The model's monotone signs do not match its features.",
    )
    return constraints._replace(monotone=monotone.astype(np.int8))


def check_sizes(data: Data, n_outputs: int) -> None:
    labels = "Are the labels 0, 1, 2, ...?"
    require_at_most(n_outputs, config.MAX_OUTPUTS, "The loss has {} outputs", labels)
    for width in getattr(data.X, "shape", ())[1:]:
        require_at_most(width, config.MAX_FEATURES, "X has {} columns", "Drop the empty ones.")
    cure = "Train on fewer rows." + f" {labels}" * (n_outputs > 1)
    require_at_most(len(data) * n_outputs, config.MAX_SCORES, "Rows times outputs come to {}", cure)


def check_tree_memory(params: Params, bins: Bins, n_outputs: int) -> None:
    """A tree in training has space for every node that it could have."""
    width = params.leaf_width(n_outputs)
    nodes, words = tree_sizes(params, bins, width).nodes, bins.category_words
    growing = 100 + 80 * width + 12 * words + 24 * width**2 * (params.hessian == "full")
    finished = 12 * (8 + width + words) * params.trees_per_round(n_outputs)
    searching = 64 * bins.widest * width
    needed = nodes * (growing + finished) + searching
    if needed > config.MAX_WORKING_BYTES:
        cures = {
            "lower max_depth, or set max_leaves": nodes * (growing + finished) > searching,
            "use hessian='diagonal'": params.hessian == "full" and width > 1,
            "use multi_strategy='one_output_per_tree'": searching > config.MAX_WORKING_BYTES / 2,
            "merge rare categories": words > width,
            "lower num_parallel_tree": params.num_parallel_tree > 1,
        }
        raise ValueError(
            f"A round of trees with up to {nodes:,} nodes and {n_outputs:,} outputs could need "
            f"{needed / 2**30:,.0f} GiB, and the limit is {config.MAX_WORKING_BYTES >> 30}. "
            f"To need less: {'; '.join(cure for cure, helps in cures.items() if helps)}."
        )


def count_outputs(loss: Loss, data: Data) -> int | None:
    """The length of a row's score, or None if it is a scalar. It also checks the targets."""
    count: Any = loss.n_outputs
    y: Any = data.y
    if loss.check is not None and not is_traced(data.y):
        if data.y is None:
            raise ValueError("This loss needs targets: pass y.")
        loss.check(data.y)
    try:
        n_outputs = count(y) if callable(count) else count
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError):
        raise TypeError(
            "This loss counts its outputs from y, which is traced. State the number: "
            "dataclasses.replace(loss, n_outputs=K)."
        ) from None
    check_sizes(data, int(n_outputs or 1))
    return None if n_outputs is None else int(n_outputs)


def check_binary_labels(data: Data) -> None:
    y = data.y
    _refuse(
        y is None or y.ndim != 1 or not (is_traced(y) or np.isin(y, (0, 1)).all()),
        "scale_pos_weight needs labels y of 0 and 1. Use weight= for other targets.",
    )
