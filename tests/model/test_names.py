"""Names of columns and categories stay text, whatever they look like and wherever written."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import xgboost
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from jaxboost import xgb

TEXTS = ["007", "1e5", "NaN", "True", "", " ", '"a\\b"', "a\nb\tc\r", "{0}%s", r"$\no_{ $", "é&;|}"]
COLUMN = np.resize(np.arange(len(TEXTS)), 264)


@pytest.fixture(scope="module")
def table():
    """Each column tells one category from the others, and the last holds the categories."""
    flags = {name: 1.0 * (i == COLUMN) * (np.arange(264) < 132) for i, name in enumerate(TEXTS)}
    return pd.DataFrame(flags | {"category": pd.Categorical.from_codes(COLUMN, TEXTS)})


@pytest.fixture(scope="module")
def model(table):
    y = COLUMN + 3 * table[TEXTS].to_numpy() @ np.arange(1, 12)
    plain = {"step": "newton", "base_score": 0.0, "verbose": 0}
    return jb.fit("squared", table, y, n_estimators=10, learning_rate=0.5, **plain)


def test_in_the_file_and_the_table_of_trees(model, table, tmp_path):
    model.save(tmp_path / "model")
    loaded = jb.load(tmp_path / "model")
    assert loaded.feature_names == list(table)
    assert_array_equal(loaded.predict(table), model.predict(table))
    nodes = loaded.trees_table()
    assert set(nodes["feature"]) == {*table, None}
    listed = set().union(*filter(None, nodes["levels"]))
    assert listed <= set(TEXTS)
    assert len(listed) >= len(TEXTS) - 1  # the last can be told by not being listed


def test_in_xgboosts_file_and_dumps(model, table, tmp_path):
    jb.export_xgboost(model, tmp_path / "model.json")
    assert json.loads((tmp_path / "model.json").read_bytes())["learner"]["feature_names"] == [
        *table
    ]
    theirs, ours = (x.Booster(model_file=tmp_path / "model.json") for x in (xgboost, xgb))
    assert theirs.feature_names == ours.feature_names == list(table)
    assert ours.model.spec.schema.categories == model.spec.schema.categories
    assert_allclose(ours.model.predict(table), model.predict(table), rtol=1e-6)
    assert set(ours.trees_to_dataframe()["Feature"]) == {*table, "Leaf"}
    for text, expected in zip(ours.get_dump(), theirs.get_dump(), strict=True):
        assert sorted(re.findall(r".*<", text)) == sorted(re.findall(r".*<", expected))
        assert text.count("\n") == expected.count("\n")


@pytest.mark.filterwarnings("ignore:Glyph")
def test_in_plots(model):
    drawn = []
    for plot in (jb.plots.plot_importance, jb.plots.plot_tree):
        ax = plot(model, ax=Figure().subplots())
        FigureCanvasAgg(ax.figure).draw()  # raises if it takes a name for a formula
        drawn += [text.get_text() for text in (*ax.texts, *ax.get_yticklabels())]
    assert set(TEXTS) <= set(drawn)
    assert any(text.startswith("$\\no_{ $\n") for text in drawn)
