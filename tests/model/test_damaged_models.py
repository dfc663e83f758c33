"""Whatever is done to a model, it is refused by a ValueError or it is safe to use."""

import copy
import io
import json
import os
import pickle
import sys
import tracemalloc
import zipfile
from contextlib import suppress
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import jaxboost as jb
from jaxboost import xgb
from jaxboost.export.xgboost import from_json, to_json
from tests.support.model_files import FORMAT_1, TABLE, contents, write
from tests.support.xgboost_models import document

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*`booster=.*` is deprecated")

TRIALS = 200 + 20 * int(os.environ.get("JAXBOOST_RECIPES", 0))
JUNK = [None, -1, 0, 1, 2, 40, 2**31, 2**70, -(2**63), 0.5, 1e300, np.nan, True, [], [[]], [1], {}]
JUNK += ["", "x", "0", "1", "7", "99999999999", "softmax", "continuation", "location_scale_df"]


def rows_for(schema):
    """Known and unknown categories, and ordinary, huge and missing numbers."""
    numbers = np.array([0, 1, 2, 39, -1, 1.7e9 + 1, 1e30, np.nan])
    if schema.names is None:
        return np.resize(numbers, (9, schema.n_features))
    categories = schema.categories or [None] * schema.n_features
    return pd.DataFrame(
        {
            name: numbers if known is None else pd.Series([*known[-7:], *[None] * 8][:8])
            for name, known in zip(schema.names, categories, strict=True)
        }
    )


def use(model):
    data = rows_for(model.spec.schema)
    margin = np.zeros((len(data), len(model.intercept))) if model.spec.needs_margin else None
    data = jb.Data(data, base_margin=margin)
    assert not np.isnan(model.predict_raw(data)).any()
    assert len(model.predict(data)) == len(data)
    assert "rounds" in repr(model)
    if model.linear is None:
        leaves = model.apply(data)
        assert not model.forest.nodes.left[model.forest.root[: leaves.shape[1]] + leaves].any()
        assert np.isfinite(model.shap_values(data)).all()
        assert len(model.importances("weight")) == model.spec.schema.n_features
        assert len(model.trees_table()["node"]) >= leaves.shape[1]
    with suppress(ValueError):  # not all that is valid fits in XGBoost's format
        to_json(model)


def places(block):
    for key in block if isinstance(block, dict) else range(min(len(block), 6)):
        yield block, key
        if isinstance(block[key], dict | list):
            yield from places(block[key])


def edit_json(rng, whole):
    """Replace, drop or copy one entry, at any depth."""
    spots = list(places(whole))
    (block, key), (other, its_key) = (spots[i] for i in rng.integers(len(spots), size=2))
    edit = rng.random()
    if edit < 0.1:
        del block[key]
    else:
        block[key] = copy.deepcopy(other[its_key] if edit < 0.3 else JUNK[rng.integers(len(JUNK))])


def edit_array(rng, array):
    array = np.array(array)
    if rng.random() < 0.7 and array.size:
        values = [-1, 0, 1, 2, 3, 1000, 2**31 - 1, -(2**31), rng.choice(array.ravel())]
        values += [np.nan, np.inf] * (array.dtype.kind == "f")
        array.flat[rng.integers(array.size)] = np.array(rng.choice(values)).astype(array.dtype)
        return array
    with np.errstate(all="ignore"):
        retyped = array.astype(rng.choice(["?", "i1", "i8", "f2", "f8", ">i4"]))
    flat = np.atleast_1d(array)
    shapes = [flat[:-1], flat[::-1], flat[..., :0], array[None], np.tile(array, 2), array.sum()]
    return np.asarray([*shapes, retyped, retyped][rng.integers(8)])


def refusal(load, *arguments):
    """The message, or None if it gave a model, which then has to work."""
    try:
        model = load(*arguments)
    except ValueError as error:
        return str(error)
    use(model)
    return None


def saved(case, folder):
    if case == "format 1":
        return FORMAT_1
    from_json(document(case))[0].save(folder / "whole")
    return folder / "whole"


@pytest.mark.parametrize("case", ["format 1", "table", "linear"])
def test_an_edited_file(case, tmp_path):
    rng, path, refused = np.random.default_rng(0), tmp_path / "model.npz", 0
    whole = contents(saved(case, tmp_path))
    for _ in range(TRIALS):
        arrays, metadata = copy.deepcopy(whole)
        for _ in range(rng.choice([1, 1, 2])):
            if rng.random() < 0.6:
                name = rng.choice(sorted(arrays))
                arrays[name] = edit_array(rng, arrays[name])
            else:
                edit_json(rng, metadata)
        write(path, arrays, metadata)
        if message := refusal(jb.load, path):
            assert str(path) in message
            refused += 1
    assert TRIALS / 4 < refused < TRIALS


def test_damaged_bytes_never_give_another_model(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "model"
    expected = jb.load(FORMAT_1).predict(TABLE)
    for _ in range(TRIALS):
        raw = bytearray(FORMAT_1.read_bytes())
        raw[rng.integers(len(raw))] ^= 1 << int(rng.integers(8))
        path.write_bytes(raw)
        if refusal(jb.load, path) is None:
            assert_array_equal(jb.load(path).predict(TABLE), expected)


def read_as_booster(content):
    return xgb.Booster(model_file=bytearray(content)).model


@pytest.mark.parametrize("case", ["table", "codes", "vector", "pruned", "dart", "quantiles"])
def test_an_edited_xgboost_file(case):
    rng, whole, refused = np.random.default_rng(1), json.dumps(document(case)), 0
    for _ in range(TRIALS):
        edited = json.loads(whole)
        edit_json(rng, edited)
        raw = bytearray(json.dumps(edited).encode())
        if rng.random() < 0.2:
            raw[rng.integers(len(raw))] ^= 1 << int(rng.integers(8))
        refused += refusal(read_as_booster, raw) is not None
    assert TRIALS / 4 < refused < TRIALS


@pytest.mark.parametrize("first_use", ["predict", "apply", "shap_values", "save", "in jax"])
def test_a_model_edited_in_memory(first_use, tmp_path):
    rng, whole, refused = np.random.default_rng(2), from_json(document("codes"))[0], 0
    rows = rows_for(whole.spec.schema)

    def check(model):
        if first_use == "in jax":
            jax.eval_shape(model.predict_raw, rows)
        else:
            getattr(model, first_use)(tmp_path / "model" if first_use == "save" else rows)
        return model

    for _ in range(TRIALS // 4):
        arrays, structure = jax.tree.flatten(whole.forest)
        at = rng.integers(len(arrays))
        arrays[at] = edit_array(rng, arrays[at])
        if message := refusal(check, replace(whole, forest=structure.unflatten(arrays))):
            assert "This model cannot be" in message or "jax.vmap" in message
            refused += 1
    assert refused > TRIALS / 16


def test_an_unpickled_model_is_checked_anew():
    model = jb.load(FORMAT_1)
    model.predict(TABLE)
    with pytest.raises(ValueError, match="read-only"):
        model.forest.nodes.left[0] = 10**9
    nodes = model.forest.nodes._replace(left=model.forest.nodes.left * 10**8)
    vars(model)["forest"] = model.forest._replace(nodes=nodes)
    copy = pickle.loads(pickle.dumps(model))
    with pytest.raises(ValueError, match="a child is out of range"):
        copy.predict(TABLE)


def test_a_broken_model_does_not_replace_a_file(tmp_path):
    model = jb.load(FORMAT_1)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="intercept is not finite"):
        replace(model, intercept=model.intercept * np.nan).save(tmp_path / "model")
    assert_array_equal(jb.load(tmp_path / "model").intercept, model.intercept)


def with_member(name, content, compression=zipfile.ZIP_STORED, **declared):
    """The format-1 file with one member replaced, and lies about it in the archive's directory."""
    out = io.BytesIO()
    with zipfile.ZipFile(FORMAT_1) as source, zipfile.ZipFile(out, "w") as archive:
        for other in sorted(set(source.namelist()) - {name}):
            archive.writestr(other, source.read(other))
        archive.writestr(name, content, compression)
        for field, value in declared.items():
            setattr(archive.getinfo(name), field, value)
    return out.getvalue()


def header(shape, dtype):
    out = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        out, {"descr": dtype, "fortran_order": False, "shape": shape}
    )
    return out.getvalue()


def peak_bytes_of_refusal(load, argument, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            load(argument)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def zeros():
    return header((1 << 23,), "<i4") + bytes(1 << 25)


TOO_DEEP = "Stack overflow" if sys.version_info >= (3, 14) else "recursion"  # Python's own words


def nested():
    return header((10**5,), "|u1") + b"[" * 10**5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: with_member("left.npy", zeros(), zipfile.ZIP_DEFLATED), "compressed"),
        (lambda: with_member("left.npy", zeros(), zipfile.ZIP_BZIP2, file_size=200), "compressed"),
        (lambda: with_member("left.npy", b"", file_size=2**30, compress_size=2**30), "overstates"),
        (lambda: with_member("left.npy", header((2**40,), "<i4")), "reshape"),
        (lambda: with_member("level_sets.npy", header((0, 2**40), "<u4")), "65,535 categories"),
        (lambda: with_member("level_sets.npy", header((2**40, 0), "<u4")), "set of categories"),
        (lambda: with_member("metadata.npy", nested()), TOO_DEEP),
    ],
    ids=["bomb", "understated bomb", "overstated", "header", "wide", "long", "nested"],
)
def test_no_size_in_our_file_is_believed(make, message, tmp_path):
    (tmp_path / "model").write_bytes(make())
    assert peak_bytes_of_refusal(jb.load, tmp_path / "model", message) < 1 << 23


def first_tree(learner):
    return learner["gradient_booster"]["model"]["trees"][0]


def share_categories(learner):
    tree = first_tree(learner)
    n_lists = len(tree["categories_nodes"])
    tree["categories_segments"] = [0] * n_lists
    tree["categories_sizes"] = [len(tree["categories"])] * n_lists


def share_vectors(learner):
    tree = first_tree(learner)
    tree["right_children"] = np.where(np.less(tree["left_children"], 0), 0, tree["right_children"])
    tree["right_children"] = tree["right_children"].tolist()


@pytest.mark.parametrize(
    ("case", "edit", "message"),
    [
        ("squared", lambda x: x["learner_model_param"].update(num_feature="2000000000"), "feature"),
        ("squared", lambda x: x["learner_model_param"].update(num_class="2000000000"), "class"),
        ("squared", lambda x: first_tree(x)["tree_param"].update(num_nodes="2000000000"), "entr"),
        (
            "codes",
            share_categories,
            "list of categories",
        ),  # either would let n entries ask for n² cells
        ("vector", share_vectors, "share a vector"),
    ],
)
def test_no_size_in_an_xgboost_file_is_believed(case, edit, message):
    edited = document(case)
    edit(edited["learner"])
    assert peak_bytes_of_refusal(read_as_booster, json.dumps(edited).encode(), message) < 1 << 23


def test_endless_nesting_in_an_xgboost_file():
    with pytest.raises(ValueError, match="not a whole JSON model"):
        read_as_booster(b"[" * 10**6)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_runs_no_code(tmp_path):
    arrays, metadata = contents()
    write(tmp_path / "model.npz", arrays | {"left": np.array([Trap(tmp_path / "ran")])}, metadata)
    with pytest.raises(ValueError, match="does not hold numbers"):
        jb.load(tmp_path / "model.npz")
    assert not (tmp_path / "ran").exists()
    with np.load(tmp_path / "model.npz", allow_pickle=True) as archive:
        archive["left"]
    assert (tmp_path / "ran").exists()


def save_booster(model, path):
    xgb.Booster(model_file=bytearray(json.dumps(to_json(model)).encode())).save_model(path)


@pytest.mark.parametrize("save", [jb.Model.save, jb.export_xgboost, save_booster])
def test_a_write_that_fails_midway_leaves_the_earlier_file(save, tmp_path):
    resource = pytest.importorskip("resource")
    model, path = from_json(document("squared"))[0], tmp_path / "model.json"
    path.write_bytes(b"earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"Could not save the model.*model\.json"):
            save(model, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == b"earlier"
    assert os.listdir(tmp_path) == ["model.json"]
    with pytest.raises(OSError, match="replace a folder"):
        save(model, tmp_path)
