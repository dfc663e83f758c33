"""The model file: it keeps everything, stays readable, and is refused when damaged."""

import errno
import os
import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from tests.support.model_files import FORMAT_1, LABELS, TABLE, contents, write
from tests.support.naive import assert_same_trees
from tests.support.plain import X, fit, noise, squared
from tests.support.processes import run_python

pytestmark = pytest.mark.usefixtures("as_users_run")


Y = X[:, 0] + noise() / 10


def train():
    evals = {"valid": (TABLE[:100], LABELS[:100])}
    return jb.fit(
        "softmax", TABLE, LABELS, evals=evals, n_estimators=8, learning_rate=0.7, verbose=0
    )


def test_a_model_survives_its_file_and_pickling(tmp_path):
    model = train()
    model.save(tmp_path / "model")
    for copy in (jb.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_same_trees(copy, model)
        assert_array_equal(copy.predict(TABLE), model.predict(TABLE))
        assert (copy.spec, copy.best_iteration) == (model.spec, model.best_iteration)
        jax.tree.map(assert_array_equal, copy.history, model.history)


def test_format_1_still_loads():
    model = jb.load(FORMAT_1)
    probabilities = model.predict(TABLE)
    assert_allclose(probabilities, np.eye(3)[LABELS], atol=0.1)
    loss = -np.log(probabilities[np.arange(100), LABELS[:100]]).mean()
    assert_allclose(model.history["valid"]["loss"][-1], loss, rtol=1e-3)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    arrays, metadata = contents()
    write(tmp_path / "model.npz", arrays, metadata | {"version": 1000})
    with pytest.raises(ValueError, match=r"version 1000.*Upgrade"):
        jb.load(tmp_path / "model.npz")


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(FORMAT_1.read_bytes()[:-100]),
        lambda path: path.write_text('{"learner": {}}'),
        lambda path: path.write_bytes(pickle.dumps({"a": 1})),
        lambda path: np.savez(path, a=np.zeros(3)),
        lambda path: np.savez(path, metadata=np.array([{}])),
    ],
    ids=["empty", "truncated", "json", "pickle", "other arrays", "object arrays"],
)
def test_a_foreign_file_is_refused(tmp_path, make):
    make(tmp_path / "model.npz")
    with pytest.raises(ValueError, match="not a whole jaxboost model file"):
        jb.load(tmp_path / "model.npz")


def test_a_model_outlives_its_loss(tmp_path):
    power = 2
    loss = jb.Loss(lambda pred, y: (pred - y) ** power, link=lambda raw: raw * power)
    model = jb.fit(loss, X, Y, n_estimators=5, verbose=0)
    model.save(tmp_path / "model")
    np.save(tmp_path / "X.npy", X)
    code = """
    import sys, numpy as np, jaxboost as jb
    model, X = jb.load(sys.argv[1] + "/model"), np.load(sys.argv[1] + "/X.npy")
    np.save(sys.argv[1] + "/raw.npy", model.predict_raw(X))
    """
    run_python(code, tmp_path)
    assert_array_equal(np.load(tmp_path / "raw.npy"), model.predict_raw(X))
    with pytest.raises(ValueError, match=r"custom link.*jb\.load\(path, link="):
        jb.load(tmp_path / "model").predict(X)
    assert_array_equal(jb.load(tmp_path / "model", link=loss.link).predict(X), model.predict(X))


def test_a_full_disk_leaves_the_earlier_file(tmp_path, monkeypatch):
    def fill_up(file, **_):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model = fit(squared, X, Y)
    model.save(tmp_path / "model")
    monkeypatch.setattr(np, "savez", fill_up)
    with pytest.raises(OSError, match="Could not save the model"):
        fit(squared, X, -Y).save(tmp_path / "model")
    assert_same_trees(jb.load(tmp_path / "model"), model)
    assert os.listdir(tmp_path) == ["model"]
