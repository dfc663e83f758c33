"""XGBoost's two plots, by its argument names."""

from typing import Any

from jaxboost import plots
from jaxboost.model.model import Model
from jaxboost.xgb.booster import Booster
from jaxboost.xgb.estimators import XGBModel


def plot_importance(
    booster: Booster | XGBModel,
    ax: Any = None,
    *,
    height: float | None = None,
    xlim: tuple[float, float] | None = None,
    ylim: tuple[float, float] | None = None,
    title: str | None = "Feature importance",
    xlabel: str | None = "Importance score",
    ylabel: str | None = "Features",
    importance_type: str = "weight",
    max_num_features: int | None = None,
    grid: bool = True,
    show_values: bool = True,
    values_format: str | None = None,
    **bar_style: Any,
) -> Any:
    """Bars for the features that some split uses. Returns the matplotlib axes."""
    model = _model_of(booster)
    used = int((model.importances("weight") > 0).sum())
    if not used:
        raise ValueError("No tree has a split, so there is no importance to plot.")
    n_texts, shown = 0 if ax is None else len(ax.texts), min(used, max_num_features or used)
    ax = plots.plot_importance(model, importance_type, max_features=shown, ax=ax)
    for bar in ax.containers[-1]:
        bar.set(**bar_style)
        if height is not None:
            bar.set(y=bar.get_center()[1] - height / 2, height=height)
    for bar, label in zip(ax.containers[-1], ax.texts[n_texts:], strict=True):
        label.set_visible(show_values)
        if values_format is not None:
            label.set_text(values_format.format(v=bar.get_width()))
    ax.set(title=title or "", xlabel=xlabel, ylabel=ylabel, xlim=xlim, ylim=ylim, axisbelow=True)
    ax.grid(grid)
    return ax


def plot_tree(
    booster: Booster | XGBModel,
    *,
    num_trees: int | None = None,
    tree_idx: int = 0,
    rankdir: str | None = None,
    ax: Any = None,
) -> Any:
    """One tree, always from left to right. `num_trees` is the old name of `tree_idx`."""
    tree = tree_idx if num_trees is None else num_trees
    return plots.plot_tree(_model_of(booster), tree, max_depth=None, ax=ax)


def _model_of(booster: Any) -> Model:
    if not isinstance(booster, Booster | XGBModel):
        raise TypeError(f"Pass a Booster or a fitted estimator, not {type(booster).__name__}.")
    return (booster if isinstance(booster, Booster) else booster.get_booster()).model
