"""What the plots draw, read back from their axes."""

import subprocess
import sys
from dataclasses import replace

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from scipy.special import expit, softmax

import jaxboost as jb
from jaxboost.export.xgboost import from_json
from tests.support.xgboost_models import AMOUNT, TABLE, document, fit

matplotlib.use("agg")
FORMULA = r"$\nonsense_{ $"  # fails to draw if it is taken for mathematics


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def model():
    table = TABLE.rename(columns={"größe": FORMULA})
    return fit(table.assign(town=table.town.cat.rename_categories(lambda name: f"$^^{name[5:]}$")))


def curves(ax):
    return {line.get_label(): line.get_ydata() for line in ax.lines}


def test_importance_bars_are_sorted_and_named(model):
    ax = Figure().subplots()
    assert jb.plots.plot_importance(model, "weight", ax=ax) is ax
    assert not pyplot.get_fignums()
    names, widths = (
        [t.get_text() for t in ax.get_yticklabels()],
        [b.get_width() for b in ax.patches],
    )
    expected = dict(zip(model.feature_names, model.importances("weight"), strict=True))
    assert dict(zip(names, widths, strict=True)) == expected
    assert widths == sorted(widths, reverse=True)
    ax = jb.plots.plot_importance(model, max_features=2)
    assert [bar.get_width() for bar in ax.patches] == sorted(model.importances("total_gain"))[:0:-1]
    jb.plots.plot_importance(model).figure.canvas.draw()


def test_following_the_drawn_tree_reaches_the_prediction():
    table = TABLE.assign(
        town=TABLE.town.where(TABLE.town.cat.codes < 3)
    )  # short lists of categories
    model = fit(table, AMOUNT + 5 * (table.town.cat.codes == 1))
    ax = jb.plots.plot_tree(model, 1, max_depth=None)
    texts = {text.get_position(): text.get_text() for text in ax.texts}
    branches = {}
    for line in ax.lines:
        start, _, end = map(tuple, line.get_xydata())
        branches.setdefault(start, []).append((texts[start[0] + 0.52, end[1]], end))
    assert any(" in\n" in text for text in texts.values())

    steps = model.predict_raw(table, n_rounds=2) - model.predict_raw(table, n_rounds=1)
    for row, step in zip(table.astype(object).to_dict("records"), steps, strict=True):
        at = min(branches)
        while at in branches:
            name, test = texts[at].split("\n")
            x = row[name.removesuffix(" in")]
            if name.endswith(" in"):
                yes = str(x) in test.split(", ")
            else:
                yes = test == "is present" or x <= float(test[2:])
            answer = "missing" if x != x else "yes" if yes else "no"
            (at,) = [end for label, end in branches[at] if answer in label]
        assert float(texts[at].split("\n")[0]) == pytest.approx(step, rel=0.01)


def test_trees_are_cut_off_and_keep_names_plain(model):
    ax = jb.plots.plot_tree(model, max_depth=1)
    assert sum(text.get_text().endswith("[+]") for text in ax.texts) == 2
    ax = jb.plots.plot_tree(model)
    ax.figure.canvas.draw()
    assert any(FORMULA in text.get_text() for text in ax.texts)
    leaves = jb.plots.plot_tree(from_json(document("vector"))[0]).texts
    assert {text.get_text().count(", ") for text in leaves if "cover" in text.get_text()} == {2}
    with pytest.raises(ValueError, match="from 0 to 7"):
        jb.plots.plot_tree(model, 8)


def test_history_has_a_line_for_each_set(model):
    values = np.arange(16.0).reshape(2, 8)
    history = {"_train": {"loss": values[0]}, FORMULA: {"loss": values[1], "mae": -values[1]}}
    model = replace(model, history=history, best_iteration=5)
    ax = jb.plots.plot_history(model)
    ax.figure.canvas.draw()
    np.testing.assert_array_equal([line.get_ydata() for line in ax.lines[:2]], values)
    assert ax.lines[2].get_xdata()[0] == 5
    assert [text.get_text() for text in ax.get_legend().get_texts()][:2] == list(history)
    np.testing.assert_array_equal(
        jb.plots.plot_history(model, "mae").lines[0].get_ydata(), -values[1]
    )
    with pytest.raises(ValueError, match=r"no 'auc'\. It has 'loss', 'mae'"):
        jb.plots.plot_history(model, "auc")


def test_loss_curves_are_the_known_derivatives():
    ax = jb.plots.plot_loss("logistic", [1, 1, 1, 0])
    s, found = ax.lines[-1].get_xdata(), curves(ax)
    assert s[0] < np.log(3) < s[-1]
    np.testing.assert_allclose(found["loss"], np.logaddexp(0, s) - 0.75 * s, atol=1e-5)
    np.testing.assert_allclose(found["gradient"], expit(s) - 0.75, atol=1e-5)
    np.testing.assert_allclose(found["curvature"], expit(s) * expit(-s), atol=1e-5)

    found = curves(jb.plots.plot_loss("softmax", 2, scores=s, output=1))
    np.testing.assert_allclose(
        found["gradient"], softmax(np.outer(s, [0, 1, 0]), 1)[:, 1], atol=1e-5
    )
    ax = jb.plots.plot_loss(lambda pred, y, cost: cost * abs(pred - y), 5e3, extras={"cost": 2})
    assert set(curves(ax)["gradient"][[0, -1]]) == {-2, 2}


def test_matplotlib_is_needed_only_to_draw(model, monkeypatch):
    script = "import sys, jaxboost; jaxboost.plots; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="install matplotlib"):
        jb.plots.plot_importance(model)
