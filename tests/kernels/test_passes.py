"""Each pass of the GPU and TPU kernels against NumPy, on the default backend."""

import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxboost as jb
from jaxboost.data.bins import as_matrix, to_device
from jaxboost.data.features import read_features
from jaxboost.kernels import make_bins
from jaxboost.kernels.xla import XlaKernels, fixed_point, partition, predict
from jaxboost.kernels.xla.fixed_point import Int64, histogram_bits
from jaxboost.kernels.xla.histograms import PackedRows, pack_rows
from jaxboost.tree.protocol import Sizes, SplitParams, Splits, Window
from tests.support.cuda_host import CUDA, ON_GPU
from tests.support.tables import categorical

N = 1_000_000 if ON_GPU else 3000
KERNELS = {
    "scatter": XlaKernels(method="scatter"),
    "matmul": XlaKernels(method="matmul"),
    "cuda": CUDA,
}


@pytest.fixture(autouse=True)
def take_several_chunks(monkeypatch):
    monkeypatch.setattr(partition, "_SHORT_CHUNK", 1024)


def as_numpy(sums):
    return np.stack([sums.low, sums.high], axis=-1).view(np.int64)[..., 0]


def table(kind="dense"):
    """The bins, and each cell's place on the axis of all bins. One column is constant."""
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(N, 8)), rng.integers([1, 2, 7], size=(N, 3))])
    X[:, :8] *= rng.random((N, 8)) < 0.6
    X[rng.random(N) < 0.1, 1] = np.nan
    given = sparse.csr_array(X) if kind == "sparse" else X
    bins = make_bins(*read_features(given), 300 if kind == "wide" else 256, XlaKernels(), 1)
    start, n_values, _, _, edges = map(np.asarray, bins.layout)
    place = [
        first + np.where(np.isnan(x), size, np.searchsorted(edges[first : first + size - 1], x))
        for x, first, size in zip(X.T, start, n_values, strict=False)
    ]
    return bins, np.array(place)


def some_spans(bins):
    """Long, empty and single-row spans, on both sides and out of order."""
    rng = np.random.default_rng(1)
    rows = np.zeros((2, bins.n_rows), np.int32)
    rows[:, :N] = rng.permutation(N), rng.permutation(N)
    spans = [(1, N // 3, N // 2), (0, 0, 0), (0, 7, 1), (0, 10, N // 4), (1, N - 65, 65), (1, 9, 0)]
    members = [rows[side, begin : begin + length] for side, begin, length in spans]
    return rows, partition.Spans(*np.int32(spans).T), members


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, kind) for name in KERNELS for kind in ("dense", "wide")] + [("cuda", "sparse")],
)
def test_histograms_are_exact(name, kind):
    (bins, place), rng = table(kind), np.random.default_rng(2)
    rows, spans, members = some_spans(bins)
    bits = histogram_bits(bins.n_rows, None)
    whole = rng.uniform(-1, 1, (bins.n_rows, 3)) * 2.0 ** rng.integers(bits, size=(bins.n_rows, 3))
    whole[:, 2] = -(2.0**bits)
    whole = whole.round().astype(np.float32)

    found = jax.jit(
        lambda bins, whole, *rest: KERNELS[name].build(
            bins, PackedRows(pack_rows(bins), whole), *rest
        )
    )(bins, whole, rows, spans)
    expected = np.zeros((len(members), bins.n_bins, 3), np.int64)
    for sums, own in zip(expected, members, strict=True):
        np.add.at(sums, place[:, own], whole[own].astype(np.int64))
    assert_array_equal(as_numpy(found), expected)


@pytest.mark.parametrize(
    ("name", "kind"), [("scatter", "dense"), ("cuda", "dense"), ("cuda", "wide")]
)
def test_rows_go_to_their_side_and_nothing_else_moves(name, kind):
    bins, place = table(kind)
    rows, spans, members = some_spans(bins)
    feature, cut = np.int32([1, 0, 0, 10, 8, 0]), np.int32([90, 0, 9, 1, 0, 0])
    splits = Splits(None, feature, cut, None, np.ones(6, bool), None, None)
    moved, n_right = jax.jit(KERNELS[name].separate)(bins, rows, spans, splits)

    moved, layout = np.array(moved), jax.device_get(bins.layout)
    for i, (side, begin, length) in enumerate(zip(*spans, strict=True)):
        b = place[feature[i], members[i]] - layout.start[feature[i]]
        right = (b > cut[i]) & (b < layout.n_values[feature[i]])
        assert n_right[i] == right.sum()
        span = moved[1 - side, begin : begin + length]
        halves = np.split(span, [length - right.sum()])
        assert_array_equal(np.sort(halves[0]), np.sort(members[i][~right]))
        assert_array_equal(np.sort(halves[1]), np.sort(members[i][right]))
        span[:] = rows[1 - side, begin : begin + length]
    assert_array_equal(moved, rows)


def find_splits(kernels, bins, work, window, params):
    work, histograms = kernels.histograms(bins, work, window)
    return kernels.best_splits(bins, work, histograms, window, params)


def grow_to_depth_two(kernels, bins, g, h):
    """The root's split, its children's, and the sums over the two leaves."""
    zero, ones = jnp.zeros(()), jnp.ones(1)
    rules = SplitParams(zero, ones, ones, ones, zero, zero, zero, jnp.zeros(0), jnp.zeros((0, 1)))
    bounds = jnp.broadcast_to(jnp.array([[-jnp.inf], [jnp.inf]]), (2, 2, 1))
    window = partial(
        Window, final=jnp.zeros(2, bool), bounds=bounds, allowed=jnp.ones((1, 1), bool)
    )

    def split(work, first):
        work, found = find_splits(kernels, bins, work, window(first, first + 1), rules)
        left = jnp.int32([1, 0]) * (first == 0)
        return kernels.partition(bins, work, first + jnp.arange(2), left, found), found

    work = kernels.start(bins, g, h, h[0] > 0, Sizes(7, 2, count_rows=True, precise=False))
    work, found = jax.lax.scan(split, work, jnp.arange(2, dtype=jnp.int32))
    leaf = kernels.find_leaves(bins, work, jnp.int32([1, 0, 0]), Splits(*(a[0] for a in found)))
    return found, kernels.leaf_sums(leaf, (g, h), 3)


def test_shards_that_differ_find_the_splits_of_all_their_rows(monkeypatch):
    """The shards are a named axis of `vmap`. Each alone would build a different child."""
    (bins, place), rng = table(), np.random.default_rng(3)
    order = np.argsort(place[0], kind="stable")
    cells = np.asarray(bins.cells.by_feature)[:, order]
    g = np.where(np.arange(N) < 0.72 * N, 1, -900) + rng.normal(size=(1, N))
    g = np.float32(g + 90.0 * cells[9])
    h = np.float32(rng.random((1, N)) < 0.9)

    def search(kernels, cells, g, h):
        return grow_to_depth_two(
            kernels, replace(bins, cells=bins.cells._replace(by_feature=cells)), g, h
        )

    arrays = cells, g * h, h
    whole = jax.jit(partial(search, XlaKernels()))(*arrays)
    monkeypatch.setattr(
        "jaxboost.kernels.xla.bins.BLOCK_CELLS", 1
    )  # and the search takes a node at a time
    by_shard = jax.jit(jax.vmap(partial(search, replace(CUDA, axis="rows")), axis_name="rows"))(
        *(np.stack(np.split(a, 2, axis=1)) for a in arrays)
    )
    assert (whole[0].gain[1] > 0).all()
    for one, both in zip(jax.tree.leaves(whole), jax.tree.leaves(by_shard), strict=True):
        assert_array_equal(both[0], both[1])
        assert_allclose(both[0], one, rtol=1e-4 if one is whole[0].gain else 0, atol=0)


def test_the_search_scatters_no_float_sums():
    """A GPU would add them in any order, and two shards could then choose different splits."""
    frame, y, _ = categorical(k=2)
    bins = make_bins(*read_features(frame), 256, XlaKernels(), 1)
    zero, ones = jnp.zeros(()), jnp.ones(2)
    rules = SplitParams(zero, ones, ones, ones, zero, zero, zero, jnp.zeros(0), jnp.zeros((0, 2)))
    window = Window(0, 1, jnp.zeros(2, bool), jnp.zeros((2, 2, 2)), jnp.ones((1, 1), bool))

    def search(g):
        work = XlaKernels().start(bins, g, g, g[0] > 0, Sizes(7, 2, False, False))
        return find_splits(XlaKernels(), bins, work, window, rules)

    program = str(jax.make_jaxpr(search)(np.zeros((y.shape[1], bins.n_rows), np.float32)))
    assert set(re.findall(r":(\w+)\[[\d,]*\] = scatter-add", program)) == {"i32", "u32"}


@pytest.mark.parametrize("name", ["scatter", "matmul"])
def test_leaf_sums_keep_light_leaves_and_confine_an_overflow(name, monkeypatch):
    monkeypatch.setattr(fixed_point, "CHUNK_CELLS", 1 << 19)
    n, rng = 20_001, np.random.default_rng(4)
    leaf = rng.integers(4, size=n, dtype=np.int32)
    values = rng.uniform(-1, 3, (4, n)) * np.array([1e6, 1e-6, 1, 1])[leaf]
    values = np.float32(values * [[1], [1e-24], [1e24], [0]])
    values[0, np.argmax(leaf == 3)] = np.inf
    (found,) = jax.jit(KERNELS[name].leaf_sums, static_argnums=2)(leaf, (values,), 5)
    assert_allclose(found.T, [np.bincount(leaf, lane, 5) for lane in values], rtol=1e-6)


def test_pairs_of_words_count_as_int64_does():
    x, y = np.random.default_rng(5).integers(-(2**53), 2**53, (2, 500)) >> np.arange(500) % 54
    a, b = (Int64(*jnp.asarray(v.view(np.uint32).reshape(-1, 2).T)) for v in (x, y))

    @jax.jit
    def compute(a, b):
        totals = [a.reduce(lambda limbs: limbs.sum(0, jnp.uint32), t) for t in (500, 2**25)]
        return (a + b, a - b, a.cumsum(0), *totals), a.to_float(jnp.float32)

    found, floats = compute(a, b)
    for one, expected in zip(found, (x + y, x - y, x.cumsum(), x.sum(), x.sum()), strict=True):
        assert_array_equal(as_numpy(one), expected)
    assert_allclose(floats, x, rtol=2e-7)


def test_too_many_rows_are_refused():
    def add_up(n):
        rows = jax.ShapeDtypeStruct((n,), np.int32), (jax.ShapeDtypeStruct((1, n), np.float32),)
        return jax.eval_shape(lambda *rows: XlaKernels().leaf_sums(*rows, 3), *rows)[0]

    assert add_up(2_000_000_000).shape == (3, 1)
    with pytest.raises(ValueError, match="at most 2,000,000,000 rows"):
        add_up(2**31 - 1)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_blocks_of_rows_and_trees_add_up_to_the_whole(container, monkeypatch):
    rng = np.random.default_rng(6)
    X = rng.normal(size=(203, 5)) * (rng.random((203, 5)) < 0.6)
    model = jb.fit("squared", X, X[:, 0] + X[:, 1] ** 2, n_estimators=7, max_depth=3, verbose=0)
    forest = jax.device_put(model.forest._replace(output=np.arange(7, dtype=np.int32) % 3))
    leaves = model.apply(X).T
    values = model.forest.nodes.value[model.forest.root[:, None] + leaves, 0]
    features, schema = read_features(container(X))
    cells = make_bins(features, schema, 16, XlaKernels(), 1).cells

    monkeypatch.setattr("jaxboost.kernels.xla.bins.BLOCK_CELLS", 150)
    monkeypatch.setattr(predict, "_TREES_AT_ONCE", 3)
    matrix = to_device(as_matrix(features, schema), len(X))
    assert_array_equal(jax.jit(predict.traverse)(forest, matrix), leaves)
    scores = jax.jit(predict.predict, static_argnums=2)(forest, matrix, 3)
    assert_allclose(scores, [values[k::3].sum(axis=0) for k in range(3)], atol=1e-6)
    # Another number of rows compiles binning anew.
    in_blocks = make_bins(features, schema, 16, XlaKernels(), 1, size=300).cells
    assert_array_equal(in_blocks.by_feature[:, : len(X)], cells.by_feature[:, : len(X)])
    assert_array_equal(in_blocks.entries, cells.entries)
