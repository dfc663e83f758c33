"""The model file: it keeps everything, stays readable, and is refused when damaged."""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from tests.naive import assert_same_trees

FORMAT_1 = Path(__file__).parent / "stored/format_1.npz"  # `train().save(...)`; never rewrite it

TABLE = pd.DataFrame(
    {"town": np.tile(["Ås", "Bath", None], 80), "time": 1.7e9 + np.tile([0, 1, 2, np.nan], 60)}
)
LABELS = np.where(TABLE.town == "Ås", 0, np.where(TABLE.time > 1.7e9, 1, 2))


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


def contents(path=FORMAT_1):
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    return arrays, json.loads(arrays.pop("metadata").tobytes())


def write(path, arrays, metadata):
    np.savez(path, metadata=np.frombuffer(json.dumps(metadata).encode(), np.uint8), **arrays)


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
