"""The quickstart and every Python block of the manual run."""

import re
import runpy
from contextlib import chdir

import numpy as np
import pytest
from sklearn.metrics import mean_pinball_loss

from tests.support.processes import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_users_run")]


BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if "```python" in page.read_text(encoding="utf-8")
]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path):
    with chdir(tmp_path):
        yield


def test_quickstart_stops_early_with_a_bound_that_beats_a_constant():
    names = runpy.run_path(str(ROOT / "examples/quickstart.py"), run_name="__main__")
    model, y = names["model"], names["y_test"]
    bound, constant = model.predict(names["X_test"]), np.full(len(y), np.quantile(names["y"], 0.9))
    assert model.best_iteration + 1 < model.n_rounds < 1000
    assert 0.8 < np.mean(y <= bound) < 0.97
    assert mean_pinball_loss(y, bound, alpha=0.9) < 0.9 * mean_pinball_loss(y, constant, alpha=0.9)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_blocks_run_in_order(page):
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "A block is indented or is never closed."
    for block in blocks:
        # Blank lines in front make a traceback point at the page's own line.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, str(page), "exec"), namespace)


def test_the_page_of_parameters_is_current():
    script = runpy.run_path(str(ROOT / "docs/write_parameters.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["text"]()
