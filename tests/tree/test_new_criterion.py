"""A new split criterion is one edit, which every back end follows."""

import inspect
import pickle
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from jaxboost.kernels import _BY_NAME
from jaxboost.tree import gain
from tests.support.cuda_host import CUDA
from tests.support.naive import naive_tree
from tests.support.processes import ROOT, run_python
from tests.support.tables import numeric, squared

pytestmark = pytest.mark.slow

X, Y, WEIGHT = numeric()
RULES = {"max_depth": 3, "reg_lambda": 1.0, "min_child_weight": 3.0}
# The Numba kernels scan in one way with an L1 penalty or bounds, and in another without.
LIMITS = {"free": {}, "bounded": {"max_delta_step": 1e6}}
EDITED = """@shared
def criterion(g, h, l2):
    return abs(g) * ratio(g, h + l2) * ratio(g, h + l2)
"""


def cubic(g, h, l2):
    return np.abs(g) ** 3 / (h + l2) ** 2


def grow(kernels, **limits):
    options = {"step": "newton", "base_score": 0.0, "n_estimators": 1, "learning_rate": 1.0}
    options |= RULES | limits | {"device": "cpu" if kernels == "numba" else None}
    with mock.patch.dict(_BY_NAME, cuda=CUDA):
        return jb.fit(squared, X, Y, weight=WEIGHT, kernels=kernels, verbose=0, **options)


def grow_with_every_back_end():
    assert Path(jb.__file__).is_relative_to(Path.cwd())
    models = {
        (kernels, name): grow(kernels, **limits)
        for kernels in ("numba", "xla", "cuda")
        for name, limits in LIMITS.items()
    }
    Path(sys.argv[1]).write_bytes(pickle.dumps(models))


def naive_steps(criterion):
    g, h = -(WEIGHT * Y)[:, None], WEIGHT[:, None]
    return naive_tree(X, g, h, criterion=criterion, **RULES)[:, 0]


def test_every_back_end_grows_the_greedy_tree_of_an_edited_criterion(tmp_path):
    usual = grow("numba")
    assert_allclose(usual.predict(X), naive_steps(None), atol=1e-5)

    # Numba's cache is copied too, and must not serve the code from before the edit.
    passing = shutil.ignore_patterns("*.pyc*", "*.partial")
    shutil.copytree(Path(jb.__file__).parent, tmp_path / "jaxboost", ignore=passing)
    path, original = tmp_path / "jaxboost/tree/gain.py", inspect.getsource(gain.criterion)
    source = path.read_text(encoding="utf-8")
    assert source.count(original) == 1
    path.write_text(source.replace(original, EDITED), encoding="utf-8")
    code = f"from {__name__} import grow_with_every_back_end as run; run()"
    run_python(code, tmp_path / "models", cwd=tmp_path, PYTHONPATH=str(ROOT))

    models, expected = pickle.loads((tmp_path / "models").read_bytes()), naive_steps(cubic)
    assert np.mean(np.abs(expected - usual.predict(X)) > 1e-3) > 0.25
    first = models["numba", "free"].forest.nodes
    for name, model in models.items():
        nodes = model.forest.nodes
        assert_allclose(model.predict(X), expected, atol=1e-5, err_msg=str(name))
        assert_array_equal(nodes.left, first.left, err_msg=str(name))
        assert_array_equal(nodes.feature, first.feature, err_msg=str(name))
        assert_array_equal(nodes.threshold, first.threshold, err_msg=str(name))
        assert_allclose(nodes.gain, first.gain, rtol=1e-3, err_msg=str(name))
