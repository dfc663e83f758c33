"""Pictures of a model and of a loss. Each draws on `ax` or a new figure, and returns the axes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.data.dataset import Data
from jaxboost.losses import as_loss
from jaxboost.model.explain import trees_table
from jaxboost.model.model import Model
from jaxboost.objective.bind import bind
from jaxboost.runtime.arrays import as_real
from jaxboost.tree.forest import take_tree

# Names are the user's own text, in which a dollar sign starts no formula.
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_CATEGORIES_SHOWN = 3
_LONGEST_NAME = 24


def plot_importance(
    model: Model, kind: str = "total_gain", *, max_features: int | None = 20, ax: Any = None
) -> Any:
    """Bars for the most important features, by any `kind` of `Model.importances`."""
    amounts = model.importances(kind)
    order = np.argsort(-amounts, kind="stable")[:max_features]
    ax, names = _axes(ax, (6.4, 1.2 + 0.28 * len(order))), model.feature_names
    bars = ax.barh(range(len(order)), amounts[order])
    ax.bar_label(bars, map(_number, amounts[order]), padding=3, fontsize="small")
    ax.set_yticks(range(len(order)), [_short(names[j], 40) for j in order], **_PLAIN)
    ax.set(xlabel=kind.replace("_", " "), ylim=(len(order) - 0.4, -0.6))
    ax.margins(x=0.15)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def plot_history(model: Model, metric: str = "loss", *, ax: Any = None) -> Any:
    """The loss, or another recorded metric, after each round on each set."""
    model.require_single("plot_history")
    curves = {name: values[metric] for name, values in model.history.items() if metric in values}
    if not curves:
        known = sorted({name for values in model.history.values() for name in values})
        cure = f"It has {', '.join(map(repr, known))}." if known else "Pass evals= to fit."
        raise ValueError(f"The model's history has no {metric!r}. {cure}")
    ax, labels, best = _axes(ax, (6.4, 4)), list(curves), int(model.best_iteration)
    marker = "o" if model.n_rounds == 1 else None
    lines = [ax.plot(values, marker=marker)[0] for values in curves.values()]
    if 0 <= best < model.n_rounds - 1:
        lines.append(ax.axvline(best, color="grey", linestyle=":"))
        labels.append(f"best_iteration = {best}")
    for text in ax.legend(lines, labels).get_texts():
        text.set(**_PLAIN)
    ax.set_xlabel("round")
    ax.set_ylabel(metric, **_PLAIN)
    ax.locator_params(axis="x", integer=True)
    return ax


def plot_tree(model: Model, tree: int = 0, *, max_depth: int | None = 4, ax: Any = None) -> Any:
    """One tree from left to right, with each split's "yes" above its "no".

    Splits at `max_depth` stand for all that is below them.
    """
    forest = model.used_trees("plot_tree", None if model.linear else model.n_rounds)
    if not isinstance(tree, int | np.integer) or not 0 <= tree < len(forest.root):
        raise ValueError(f"tree must be from 0 to {len(forest.root) - 1}, not {tree!r}.")
    table = trees_table(take_tree(forest, tree), model.spec, model.feature_names)
    nodes = [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
    answers, height = _lay_out(nodes, max_depth)
    columns, rows = 1 + max(nodes[i]["depth"] for i in height), 1 + max(height.values())
    ax = _axes(ax, (min(2.7 * columns, 200), min(0.6 + 0.48 * rows, 200)))
    kinds = dict(zip(model.feature_names, model.spec.schema.kinds or (), strict=False))

    for i, y in height.items():
        node, x = nodes[i], nodes[i]["depth"]
        for answer, child in zip(("yes", "no"), answers.get(i, ()), strict=False):
            ax.plot([x, x, x + 1], [y, height[child], height[child]], color="0.6", linewidth=1)
            label = answer + ", missing" * bool(child == node["missing"])
            ax.text(x + 0.52, height[child], label, ha="right", va="bottom", size=7, color="0.3")
        if node["left"] < 0:
            text, colour = _describe_leaf(node), "#e3f1dc"
        else:
            text = _describe_split(node, kinds.get(node["feature"]))
            text, colour = (text, "#dce9f6") if i in answers else (f"{text}  [+]", "#eeeeee")
        box = {"boxstyle": "round", "facecolor": colour, "edgecolor": "0.6"}
        ax.text(x, y, text, ha="center", va="center", size=8, bbox=box, **_PLAIN)
    ax.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.4, -0.6))
    ax.set_axis_off()
    return ax


def _lay_out(
    nodes: list[dict[str, Any]], max_depth: int | None
) -> tuple[dict[int, tuple[int, int]], dict[int, float]]:
    """Each opened split's children for yes and no, and the height of each node that is shown."""
    answers, height, waiting = {}, {}, [0]
    while waiting:
        node = nodes[i := waiting.pop()]
        if node["left"] < 0 or node["depth"] == max_depth:
            height[i] = len(height)
            continue
        listed_go_right = node["levels"] is not None and node["missing"] == node["left"]
        yes, no = (node["left"], node["right"])[:: -1 if listed_go_right else 1]
        answers[i] = yes, no
        waiting += [no, yes]
    for i, (yes, no) in reversed(answers.items()):
        height[i] = (height[yes] + height[no]) / 2
    return answers, height


def _describe_split(node: dict[str, Any], kind: str | None) -> str:
    name, categories, threshold = _short(node["feature"]), node["levels"], node["threshold"]
    if categories is not None:
        more = f" +{hidden}" if (hidden := len(categories) - _CATEGORIES_SHOWN) > 0 else ""
        return f"{name} in\n{_short(', '.join(categories[:_CATEGORIES_SHOWN]))}{more}"
    if threshold == np.inf:
        return f"{name}\nis present"
    if kind == "date":
        return f"{name}\n≤ {np.datetime64(int(threshold // 1), 's')}".replace("T00:00:00", "")
    # XGBoost's thresholds lie just under a value that goes right, and rounding hides that.
    shown = float(f"{threshold:.7g}") if abs(threshold) > 1e-44 else 0.0
    return f"{name}\n{'<' if shown > threshold else '≤'} {shown:.7g}{' s' * (kind == 'duration')}"


def _describe_leaf(node: dict[str, Any]) -> str:
    values = [f"{value:+.3g}" for name, value in node.items() if name.startswith("value")]
    return f"{', '.join(values[:3])}{', …' * (len(values) > 3)}\ncover {_number(node['cover'])}"


def plot_loss(
    loss: Any, y: Any, *, scores: Any = None, output: int = 0, extras: Any = None, ax: Any = None
) -> Any:
    """The loss, its gradient and its curvature as the raw score moves, before any safeguard.

    Args:
        loss: As for `fit`.
        y: One target; or several rows of them, which share the score and are averaged.
        scores: Where to evaluate. By default, a range around the best score.
        output: The output that moves, if there are several. The others stay at zero.
        extras: As for `fit`, with a value for each row of `y`.
    """
    loss, y = as_loss(loss), np.atleast_1d(y)
    extras = {name: np.atleast_1d(values) for name, values in (extras or {}).items()}
    group = np.zeros(len(y), int) if loss.scope == "group" else None
    data: Any = Data(np.zeros((len(y), 1)), y, extras=extras, group=group)
    if loss.check is not None:
        loss.check(data.y)
    k: Any = loss.n_outputs(data.y) if callable(loss.n_outputs) else loss.n_outputs
    if output not in range(k or 1):
        raise ValueError(f"output must be from 0 to {(k or 1) - 1}, not {output!r}.")
    objective = bind(loss, data, k, len(y))

    def mean_loss(score: Any, curvature: bool = False) -> Any:
        raw = jnp.zeros((k or 1, len(y)), score.dtype).at[output].set(score)
        return objective.terms(raw, curvature=curvature).sum() / objective.total_weight

    curves = {"loss": mean_loss, "gradient": jax.grad(mean_loss)}
    if objective.has_hessian:
        curves["curvature"] = jax.hessian(lambda score: mean_loss(score, curvature=True))
    evaluate = jax.jit(lambda at: jax.lax.map(lambda s: [fn(s) for fn in curves.values()], at))
    scores = as_real(np.ravel(_around_best(evaluate, data.y) if scores is None else scores))

    ax = _axes(ax, (6.4, 4))
    ax.axhline(0, color="0.8", linewidth=0.8)
    for name, values, style in zip(curves, evaluate(scores), ("-", "--", ":"), strict=False):
        ax.plot(scores, values, style, label=name)
    ax.set_xlabel(f"raw score of output {output}" if k else "raw score")
    ax.set_title(f"y = {y[0]}" if len(y) == 1 else f"mean over {len(y):,} rows")
    ax.legend()
    return ax


def _around_best(evaluate: Any, y: np.ndarray, size: int = 401) -> np.ndarray:
    """A range about the best of some guesses: the targets' quantiles, and their logs."""
    y = y[np.isfinite(y)].astype(float)
    levels = np.quantile(y, np.linspace(0, 1, size // 2))
    guesses = np.r_[levels, 0, np.log(np.where(levels > 0, levels, 1))]
    best = np.argmin(np.nan_to_num(evaluate(as_real(guesses))[0], nan=np.inf))
    reach = max(3, 2 * y.std()) if best < len(levels) else 3
    return guesses[best] + np.linspace(-reach, reach, size)


def _axes(ax: Any, size: tuple[float, float]) -> Any:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib.") from error
    return pyplot.subplots(figsize=size, layout="constrained")[1]


def _short(text: str, length: int = _LONGEST_NAME) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"
