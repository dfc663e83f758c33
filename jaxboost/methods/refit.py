"""Solving a model's leaves again, with its splits fixed."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxboost.boosting.derivatives import Derivatives, safeguarded, take_outputs
from jaxboost.boosting.evaluation import read_rows
from jaxboost.boosting.init import set_up
from jaxboost.boosting.inputs import features_to_walk
from jaxboost.boosting.state import Problem, State
from jaxboost.boosting.step import Fitted, add_trees, gather_leaves, rules_for, solve_leaves
from jaxboost.boosting.training import leaf_settings
from jaxboost.config import LEAF_NUMBERS, Params, read_params
from jaxboost.data.bins import Matrix
from jaxboost.losses import as_loss
from jaxboost.model.model import Model
from jaxboost.objective.checks import check_progress
from jaxboost.runtime.arrays import is_traced
from jaxboost.runtime.wide import truncate
from jaxboost.tree.forest import Forest, compact
from jaxboost.tree.structure import Outline, widest_bounds

_OPTIONS = {
    *LEAF_NUMBERS,
    "step",
    "hessian",
    "learning_rate",
    "base_score",
    "loss_params",
    "n_jobs",
    "kernels",
    "device",
    "mesh",
}


def refit(model: Model, loss: Any, data: Any, **params: Any) -> Model:
    """Solve the intercept and each tree's leaves in turn, for a new loss or new rows.

    A leaf that no row reaches keeps its value. Every row is used, whatever `subsample` was.

    Args:
        data: A `Data`, or a pair `(X, y)`.
        **params: Those of `fit` that act on leaves. They default to the model's own.
    """
    model.require_trees("refit")
    for name in params.keys() - _OPTIONS:
        raise ValueError(f"refit has no use for {name}. It takes {', '.join(sorted(_OPTIONS))}.")
    loss, data, spec, forest = as_loss(loss), read_rows("data", data), model.spec, model.forest
    if not is_traced(model):
        forest = model.used_trees("refit")
    n_rounds = len(forest.root) // spec.trees_per_round
    setup = set_up(loss, data, {}, _read_options(model, n_rounds, params), fixed=model)
    traced = is_traced(forest)
    room = len(forest.nodes.left) // len(forest.root) if traced else int(forest.size.max(initial=1))
    with setup.placement.active():
        X = features_to_walk(data, spec.schema, setup.placement)
        trees = setup.placement.put(forest)
        state, value = _solve_again(setup.problem, setup.state, X, trees, setup.rates, room)
        value = setup.placement.hand_back(value)
        if not is_traced(value):
            objective, start = setup.problem.objective, setup.state.scores
            check_progress(objective, state.scores, start, data, n_rounds, setup.in_order)

    forest, intercept = forest._replace(nodes=forest.nodes._replace(value=value)), setup.intercept
    if not is_traced(value):
        forest, intercept = compact(forest), np.asarray(intercept)
    learned = setup.state.learned.params
    spec, settings = setup.spec, leaf_settings(setup.problem, setup.rates)
    return replace(
        model,
        forest=forest,
        intercept=intercept,
        history={},
        loss_params=learned if is_traced(learned) else jax.device_get(learned),
        spec=spec,
        settings=settings,
    )


def _read_options(model: Model, n_rounds: int, params: dict[str, Any]) -> Params:
    """The model's own parameters, unless `params` has others."""
    settings, spec = model.settings, model.spec
    given = {name: settings[name] for name in LEAF_NUMBERS if settings.get(name) is not None}
    if "learning_rate" in settings:
        given["learning_rate"] = settings["learning_rate"][:n_rounds]
    given |= dict(spec.choices) | params
    if "learning_rate" not in given:
        raise ValueError("This model does not record its learning rate. Pass learning_rate=.")
    width, k = model.forest.nodes.value.shape[1], len(spec.offset)
    fixed = {
        "n_estimators": n_rounds,
        "max_depth": 0,
        "multi_strategy": "multi_output_tree" if width == k else "one_output_per_tree",
        "num_parallel_tree": spec.trees_per_round * width // k,
    }
    return read_params(given | fixed)


@jax.jit(static_argnames="room")
def _solve_again(
    problem: Problem,
    state: State,
    X: Matrix,
    forest: Forest,
    rates: Float[Array, "rounds k"],
    room: int,
) -> tuple[State, Float[Array, "nodes w"]]:
    """`room` is at least the size of the largest tree."""
    nodes, width, place = forest.nodes, problem.leaf_width, jnp.arange(room)

    def places(number: Array) -> Array:
        return jnp.where(
            place < forest.size[number, None], forest.root[number, None] + place, len(nodes.left)
        )

    def take_tree(number: Array) -> Forest:
        own = jax.tree.map(lambda a: a.at[places(number)].get(mode="fill", fill_value=0), nodes)
        size, output = forest.size[number, None], forest.output[number, None]
        return Forest(own, jnp.zeros(1, jnp.int32), size, output, forest.level_sets)

    def advance(state: State, rate: Array) -> tuple[State, Array]:
        at, first = safeguarded(problem, state, rate), state.round * problem.trees_per_round
        state, trees = add_trees(
            problem, state, at, lambda i: _solve_tree(problem, at, X, take_tree(first + i), rate)
        )
        return state.next_round(), trees.nodes.value

    state, values = lax.scan(advance, state, rates)
    every, values = places(jnp.arange(len(forest.root))).ravel(), values.reshape(-1, width)
    return state, jnp.zeros(nodes.value.shape, values.dtype).at[every].set(values, mode="drop")


def _solve_tree(
    problem: Problem, at: Derivatives, X: Matrix, tree: Forest, rate: Float[Array, " k"]
) -> Fitted:
    nodes, output, (room, width) = tree.nodes, tree.output[0], tree.nodes.value.shape
    leaf = problem.kernels.traverse(*lax.stop_gradient((tree, X)))[0]
    part = at.of_outputs(output, width)
    rules = rules_for(problem, part, output, np.uint32(0))
    direction = jnp.zeros((room, width), jnp.int8)
    if len(rules.monotone):
        ordered = truncate(nodes.threshold) < jnp.inf  # or else it parts only the missing values
        direction = rules.monotone[nodes.feature] * ordered[:, None]
    bounds = widest_bounds(problem.params, room, width)
    outline = Outline(tree.size[0], nodes.left, bounds, direction, jnp.bool_(False))
    leaves = gather_leaves(problem, part, rules, output, leaf, None, room)
    value, poor = solve_leaves(problem, part, leaves, outline, take_outputs(rate, output, width))
    reached = jnp.zeros(room, bool).at[leaf].max(problem.objective.weight > 0)
    value = jnp.where(reached[:, None], value, nodes.value)
    return tree._replace(nodes=nodes._replace(value=value)), leaf, poor
