"""Whatever is passed as X gives the right numbers, or an error that names the column."""

import datetime as dt
import io
import json
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy import inf, nan
from numpy.testing import assert_array_equal

from jaxboost.data import floats, tables
from jaxboost.data.features import read_features
from jaxboost.data.schema import Schema

LIBRARIES = {
    "pandas": lambda table: table.to_pandas(),
    "pandas-nullable": lambda table: table.to_pandas().convert_dtypes(),
    "pandas-arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas-objects": lambda table: pd.DataFrame(table.to_pydict(), dtype=object),
    "polars": pl.from_arrow,
    "arrow": lambda table: table,
    "arrow-chunks": lambda table: pa.concat_tables([table[:1], table[1:]]),
}


@pytest.fixture(params=LIBRARIES)
def table(request):
    return lambda **columns: LIBRARIES[request.param](pa.table(columns))


def read(X, schema=None, missing=None):
    matrix, _ = read_features(X, schema, missing)
    return matrix


def schema_of(X, missing=None):
    return read_features(X, missing=missing)[1]


def categories(values):
    return pa.array(values).dictionary_encode()


def test_every_column_type(table):
    X = table(
        text=["b", None, "a"],
        category=categories(["z", "y", None]),
        flag=[True, None, False],
        id=[2**24 + 1, None, -3],
        real=[inf, None, -inf],
        price=[Decimal("0.10"), Decimal("1234567.89"), None],
        day=[dt.date(1970, 1, 2), None, dt.date(1969, 12, 31)],
        wait=[dt.timedelta(seconds=1.5), dt.timedelta(seconds=-0.25), None],
        clock=[dt.time(1), None, dt.time(0, 0, 2)],
        nothing=[None, None, None],
    )
    matrix, schema = read_features(X)
    expected = [
        [1, 1, 1, 2**24 + 1, inf, 0.1, 86_400, 1.5, 3600, nan],
        [nan, 0, nan, nan, nan, 1234567.89, nan, -0.25, nan, nan],
        [0, nan, 0, -3, -inf, nan, -86_400, nan, 2, nan],
    ]
    assert_array_equal(matrix, expected)
    assert np.asarray(matrix).flags.f_contiguous
    assert schema.categories == (("a", "b"), ("y", "z"), *[None] * 8)
    assert_array_equal(schema.n_categories, [2, 2, *[-1] * 8])
    assert_array_equal(read(X, schema), expected)
    assert_array_equal(read(X[1:2], schema), expected[1:2])
    assert read(X[:0], schema).shape == read(X[:0]).shape == (0, 10)


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_an_instant_is_one_number_in_any_unit_and_zone(table, unit, zone):
    times = pa.array([1_700_000_000_123, None, -1_100], pa.timestamp("ms"))
    matrix = read(table(t=times.cast(pa.timestamp(unit, zone))))
    assert_array_equal(matrix[:, 0], [1_700_000_000 + 0.123, nan, -2 + 0.9])


@pytest.mark.parametrize("library", ["pandas-arrow", "polars", "arrow"])
def test_a_table_is_float32_only_if_that_loses_nothing(library):
    small = pa.table({"i": [1, None], "f": np.ones(2, "f4"), "b": [True, None], "s": ["a", "b"]})
    assert read(LIBRARIES[library](small)).dtype == np.float32
    large = small.append_column("id", [[2**24 + 1, None]])
    assert read(LIBRARIES[library](large))[0, -1].item() == 2**24 + 1


def test_categories_are_the_sorted_values_that_occur():
    values, declared = ["c", "a", "c"], ["unused", "c", "a"]
    for X in (
        pd.DataFrame({"x": pd.Categorical(values, declared, ordered=True)}),
        pl.DataFrame({"x": pl.Series(values, dtype=pl.Enum(declared))}),
        pa.table(pl.DataFrame({"x": pl.Series(values, dtype=pl.Enum(declared))})),
        pa.record_batch({"x": pa.DictionaryArray.from_arrays([1, 2, 1], declared)}),
        pa.table({"x": pa.array(values, pa.string_view())}),
        pl.DataFrame({"x": pl.Series(values, dtype=pl.Object)}),
        pa.table({"x": pa.chunked_array([categories(["c"]), categories(["a", "c"])])}),
    ):
        matrix, schema = read_features(X)
        assert schema.categories == (("a", "c"),)
        assert_array_equal(matrix[:, 0], [1, 0, 1])
        assert_array_equal(read(X, schema), matrix)


@pytest.mark.parametrize("encode", [pa.array, categories])
def test_categories_match_by_value_and_unseen_ones_are_missing(table, encode):
    schema = schema_of(pd.DataFrame({"x": pd.Categorical(["a", "b", "c"])}))
    assert_array_equal(read(table(x=encode(["c", "new", "a"])), schema)[:, 0], [2, nan, 0])
    assert_array_equal(read(table(x=encode(["b"])), schema), [[1]])


@pytest.mark.parametrize("categories", [[10, 30], [10.0, 30.0], ["10", "30"]])
@pytest.mark.parametrize("values", [[30, 5, None], [30.0, 5.5, nan], ["30", "5", None]])
def test_categories_match_across_types(table, categories, values):
    schema = schema_of(pd.DataFrame({"x": pd.Categorical(categories)}))
    assert_array_equal(read(table(x=values), schema)[:, 0], [1, nan, nan])


def test_float_categories_match_in_float32():
    schema = schema_of(pd.DataFrame({"x": pd.Categorical([0.1, 0.2])}))
    assert_array_equal(read(pd.DataFrame({"x": [0.2]}, dtype="float32"), schema), [[1]])


def test_nulls_inside_arrow_dictionaries_are_missing():
    chunks = [pa.array([category, None]).dictionary_encode("encode") for category in "ba"]
    assert_array_equal(read(pa.table({"x": pa.chunked_array(chunks)}))[:, 0], [1, nan, 0, nan])


def test_extreme_timestamps_do_not_overflow():
    matrix = read(pd.DataFrame({"t": [pd.Timestamp.min, pd.Timestamp.max]}))
    assert matrix[:, 0] == pytest.approx([-(2**63) / 1e9, 2**63 / 1e9])


def test_large_ids_stay_distinct_categories():
    schema = schema_of(pa.table({"x": categories([2**60, 2**60 + 1])}))
    assert_array_equal(read(pl.DataFrame({"x": [2**60 + 1, None]}), schema)[:, 0], [1, nan])


@pytest.mark.parametrize("dtype", [pa.null(), pa.float64(), pa.int64(), pa.string()])
def test_an_all_missing_column_may_have_any_type(table, dtype):
    full = table(text=["a"], number=[1.5], day=[dt.date(2020, 1, 1)])
    empty = table(**dict.fromkeys(["text", "number", "day"], pa.nulls(1, dtype)))
    assert_array_equal(read(empty, schema_of(full)), [[nan, nan, nan]])
    assert_array_equal(read(full, schema_of(empty)), [[nan, 1.5, nan]])


def test_columns_match_by_name(table):
    schema = schema_of(table(a=[1], b=[2]))
    assert_array_equal(read(table(extra=[[0]], b=categories([4]), a=[3]), schema), [[3, 4]])
    with pytest.raises(ValueError, match=r"X lacks 'b'.*has 'a', 'B'"):
        read(table(a=[1], B=[2]), schema)


def test_arrays_match_by_position(table):
    assert_array_equal(read([[3, 4]], schema_of(table(a=[1], b=[2]))), [[3, 4]])
    assert_array_equal(read(table(b=[3], a=[4]), schema_of([[1, 2]])), [[3, 4]])
    with pytest.raises(ValueError, match="column 'b' is categorical"):
        read([[3, 4]], schema_of(table(a=[1], b=["x"])))
    for X in (table(a=[1]), np.ones((1, 1))):
        with pytest.raises(ValueError, match="X has 1 columns, but the model was trained on 2"):
            read(X, schema_of([[1, 2]]))


def test_untidy_tables_give_the_clean_result():
    clean = pd.DataFrame({"0": [1, 3], "1": ["b", "a"]})
    filtered = clean.set_axis([7, 2])
    for X in (
        clean.rename(columns={"0": "\ufeff0"}),
        clean.rename(columns={"0": "ï»¿0"}),
        clean.set_axis([0, 1], axis=1),
        clean.set_axis([1, 1]),
        clean.astype({"0": pd.SparseDtype(int)}),
        filtered,
        pa.Table.from_pandas(filtered),
    ):
        assert_array_equal(read(X), [[1, 1], [3, 0]])
        assert schema_of(X) == schema_of(clean)


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_a_spreadsheets_csv_gives_the_clean_names(encoding):
    saved = '"age","job"\r\n1,"b"\r\n3,"a"\r\n'.encode("utf-8-sig")
    X = pd.read_csv(io.StringIO(saved.decode(encoding)))
    assert schema_of(X) == schema_of(pd.DataFrame({"age": [1, 3], "job": ["b", "a"]}))


@pytest.mark.parametrize(
    "spell", ["{}.5", "{},25", "${},000", "{}%", "19{}-01-31", "31/01/19{} 10:00", " {}"]
)
def test_numbers_and_dates_loaded_as_text_are_pointed_out(table, spell):
    values = [spell.format(i) for i in range(10, 60)]
    with pytest.warns(UserWarning, match=r"Column 'x' of X is text.* It also holds '\?'"):
        read(table(x=[*values, "?"]))
    assert schema_of(pd.DataFrame({"x": pd.Categorical(values)})).n_categories[0] == 50


def test_ids_as_text_are_categories_with_no_warning():
    X = pd.DataFrame({"zip": [f"{i:05}" for i in range(50)], "area": [f"R{i}" for i in range(50)]})
    assert_array_equal(schema_of(X).n_categories, [50, 50])


def test_amounts_of_digits_alone_are_pointed_out(table):
    with pytest.warns(UserWarning, match=r"Column 'x' of X is text.* look like numbers"):
        read(table(x=[str(37 * i) for i in range(50)]))


@pytest.mark.parametrize(
    ("trained", "given", "expected"),
    [
        (["a", "b"], [" a", "B", "c"], [0, 1, nan]),
        (["7", "8", "other"], ["7.0", "08", "7.5"], [0, 1, nan]),
        (["7.0", "8.0"], ["8", "-8"], [1, nan]),
        (["Malm\u00f6", "\u00c5s"], ["A\u030as", "Malmo\u0308", "Malmo"], [1, 0, nan]),
        (["1.1", "1.2"], ["1.10"], [nan]),
        (["A", "a", "b"], ["B", " A", "a "], [nan, 0, 1]),
        (["01", "1", "2"], ["1.0", "2.0", "01"], [nan, nan, 0]),
    ],
)
def test_a_respelt_category_matches_unless_training_told_such_apart(trained, given, expected):
    schema = schema_of(pd.DataFrame({"x": trained}))
    assert_array_equal(read(pd.DataFrame({"x": given}), schema)[:, 0], expected)


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (["female", "male"], ["F", "M", None]),
        (["high", "low", "mid"], ["0", "1", "2"]),
        ([10, 20, 30], [0, 1, 2]),
        ([10, 20, 30], [0.0, 1.0, 2.0, nan]),
        (range(100, 200), range(101)),
    ],
)
def test_a_column_that_is_coded_in_another_way_is_refused(table, trained, given):
    schema = schema_of(pd.DataFrame({"x": pd.Categorical(trained)}))
    with pytest.raises(ValueError, match=r"Column 'x' of X holds .* nearly every row"):
        read(table(x=list(given) * 20), schema)


@pytest.mark.parametrize(
    "given",
    [list("uvwxyz"), ["new"] * 100, ["y", "z"] * 50, [f"id {i}" for i in range(100)]],
    ids=["few rows", "one category", "few categories", "unique ids"],
)
def test_categories_that_may_well_be_new_are_missing(table, given):
    assert np.isnan(read(table(x=given), schema_of(table(x=list("abcdefgh"))))).all()


def test_times_need_a_zone_if_and_only_if_training_had_one(table):
    naive, tokyo, lima = (
        table(t=pa.array([1_700_000_000, None], pa.timestamp("s", zone)))
        for zone in (None, "Asia/Tokyo", "America/Lima")
    )
    stored = Schema.from_json(schema_of(tokyo).to_json())
    assert_array_equal(read(lima, stored)[:, 0], [1_700_000_000, nan])
    with pytest.raises(ValueError, match="Column 't' of X has no time zone, but had one"):
        read(naive, stored)
    with pytest.raises(ValueError, match="Column 't' of X has a time zone, but had none"):
        read(tokyo, schema_of(naive))
    unrecorded = {key: value for key, value in stored.to_json().items() if key != "zoned"}
    assert_array_equal(*(read(X, Schema.from_json(unrecorded)) for X in (naive, tokyo)))


@pytest.mark.parametrize(("last", "dtype"), [(2**24, np.float32), (2**24 + 1, np.float64)])
def test_a_table_read_in_pieces_on_threads(table, last, dtype, monkeypatch):
    monkeypatch.setattr("jaxboost.runtime.threads.thread_count", lambda _: 3)
    monkeypatch.setattr(tables, "_ROWS_WORTH_THREADS", 0)
    monkeypatch.setattr(floats, "_TILE_ROWS", 700)
    monkeypatch.setattr(floats, "_TILE_CELLS", 1400)
    ids, codes = np.append(np.arange(5000), last), np.append(np.arange(5000) % 2, 2)
    late = np.where(codes == 2, 1, nan).astype(np.float32)
    X = table(id=ids, category=categories(np.array(["a", "b", "c"])[codes]), late=late)
    expected = np.column_stack([ids, codes, late])
    assert_array_equal(read(X), expected)
    assert_array_equal(read(X, missing=4999), np.where(expected == 4999, nan, expected))
    assert read(ids.reshape(3, -1).T).dtype == dtype
    assert_array_equal(read(ids.reshape(3, -1).T), ids.reshape(3, -1).T)


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_pandas_table_of_one_float_type_is_not_copied(order):
    values = np.arange(9.0).reshape(3, 3).copy(order)
    values.flags.writeable = False
    X = pd.DataFrame(values, copy=False)
    assert np.shares_memory(read(X), values)
    assert_array_equal(read(X), values)
    assert_array_equal(read(X[::-1]), values[::-1])
    assert_array_equal(read(X, schema_of(X[[2, 0, 1]])), values[:, [2, 0, 1]])


def test_intervals_are_categories():
    X = pd.DataFrame({"x": pd.cut([1, 7, 20], [0, 5, 10])})
    assert_array_equal(read(X)[:, 0], [0, 1, nan])


def test_the_missing_marker_is_remembered(table):
    X = table(a=[-9, 1], b=[2.5, -9.0])
    schema = schema_of(X, missing=-9)
    assert_array_equal(read(X, schema), [[nan, 2.5], [1, nan]])
    assert_array_equal(read([[-9, 0]], schema), [[nan, 0]])
    assert schema_of(pa.table({"x": categories([-9, 4])}), missing=-9).categories == ((4,),)


@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_the_marker_is_compared_in_the_precision_of_the_data(array):
    X = array([[-999.9, inf]], np.float32)
    assert_array_equal(read(X, missing=-999.9), [[nan, inf]])
    assert_array_equal(read(X, missing=1e300), X)
    assert X[0, 0] == np.float32(-999.9)
    assert schema_of(X, missing=nan) == schema_of(X)


@pytest.mark.parametrize(
    ("trained", "given", "message"),
    [
        ([1.5], ["1.5"], "holds text or categories, but held numbers"),
        ([dt.date(2020, 1, 1)], ["2020-01-01"], "holds text or categories, but held dates"),
        ([dt.date(2020, 1, 1)], [18262], "holds numbers, but held dates"),
        (["a"], [dt.date(2020, 1, 1)], "holds dates"),
        (["a", "b"], [1], "holds 1, but its categories in training were 'a', 'b'"),
        (["01", "1"], [1], "holds 1, but its categories"),
    ],
)
def test_a_changed_type_is_refused(table, trained, given, message):
    with pytest.raises(ValueError, match=f"Column 'x' of X {message}"):
        read(table(x=given), schema_of(table(x=trained)))


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (pd.DataFrame({"x": [1, "?"]}), "Column 'x' of X mixes types"),
        (pd.DataFrame({"x": ["a"] * 500 + [1]}), "Column 'x' of X mixes types"),
        (pd.DataFrame({"x": ["a"] * 500 + [[1]]}), "Column 'x' of X .* list"),
        (pd.DataFrame({"x": [[1], [2]]}), "Column 'x' of X .* list"),
        (pd.DataFrame({"x": [pd.Timestamp(0), pd.Timestamp(0, tz="UTC")]}), "'x' of X mixes times"),
        (pd.DataFrame({"x": [1j]}), "Column 'x' of X .* complex"),
        (pl.DataFrame({"x": [[1]]}), "Column 'x' of X .* List"),
        (pa.table({"x": [{"a": 1}]}), "Column 'x' of X .* Struct"),
        (pl.DataFrame({"x": range(65_536)}).cast(pl.String), "'x' of X has 65,536 categories"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "several columns named 'a'"),
        (pd.DataFrame({1: [1], "1": [2]}), "several columns named '1'"),
        (pa.table([[1], [2]], names=["a", "a"]), "several columns named 'a'"),
        (pl.LazyFrame({"x": [1]}), "collect"),
        (pd.DataFrame(index=[0]), "X has no columns"),
        (np.ones((2, 0)), "X has no columns"),
        (pd.Series([1, 2]), r"X must have shape .* \(-1, 1\)"),
        (jnp.ones(2), "X must have shape"),
        (scipy.sparse.coo_array([1, 2]), "X must have shape"),
        (scipy.sparse.csr_array(([1.0], [5], [0, 1]), (1, 2)), "not a valid sparse matrix"),
        (np.ones((1, 1), complex), "X has dtype complex"),
        ([[1, "a"]], "Column 1 of X holds text"),
        ([[1, 2], [3]], "rows of X differ"),
        ({"x": [1]}, "not dict"),
    ],
)
def test_bad_input_is_named(X, message):
    with pytest.raises(ValueError, match=message):
        read(X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", ["C", "F"])
def test_float_arrays_are_not_copied(dtype, order):
    X = np.ones((3, 2), dtype, order=order)
    X.flags.writeable = False
    assert read(X) is X
    assert read(X, missing=-1) is X


@pytest.mark.parametrize(
    ("X", "expected", "dtype"),
    [
        (np.array([[True, False]]), [[1, 0]], np.float32),
        (np.array([[2**24, -1]]), [[2**24, -1]], np.float32),
        (np.array([[-(2**24) - 1]], np.int32), [[-(2**24) - 1]], np.float64),
        (np.array([[2**63]], np.uint64), [[2.0**63]], np.float64),
        (np.array([[0.5]], np.float16), [[0.5]], np.float32),
        (np.array([[0.5]], jnp.bfloat16), [[0.5]], np.float32),
        (np.array([[0.1]], ">f8"), [[0.1]], np.float64),
        (np.arange(8.0).reshape(2, 4)[::-1, ::2], [[4, 6], [0, 2]], np.float64),
        (np.broadcast_to(1.0, (2, 2)), [[1, 1], [1, 1]], np.float64),
        (np.ma.masked_equal([[1, 2]], 2), [[1, nan]], np.float32),
        (np.ones((1, 1)).view(np.matrix), [[1]], np.float64),
        ([[1, None, pd.NA, Decimal("0.1")]], [[1, nan, nan, 0.1]], np.float64),
        (np.ones((0, 2), int), np.ones((0, 2)), np.float32),
        (jnp.array([[2**24 + 1]]), [[2**24 + 1]], np.float64),
    ],
)
def test_other_arrays_are_converted(X, expected, dtype):
    matrix = read(X)
    assert type(matrix) is np.ndarray
    assert matrix.dtype == dtype
    assert matrix.flags.forc
    assert_array_equal(matrix, expected)


@pytest.mark.parametrize("dtype", [bool, jnp.int32, jnp.bfloat16, jnp.float32])
def test_jax_arrays_stay_in_jax(dtype):
    X = jnp.array([[1, 0]], dtype)
    for matrix in (read(X, missing=0), jax.jit(lambda X: read(X, missing=0))(X)):
        assert isinstance(matrix, jax.Array)
        assert_array_equal(matrix, [[1, nan]])


def test_sparse_input_becomes_canonical_and_is_left_alone():
    X = scipy.sparse.csr_matrix(([1.0, 7, 2, 0], [2, 0, 2, 1], [0, 3, 4]), shape=(2, 3))
    for given in (X, X.tocoo(), X.tocsc(), X.copy().astype(int)):
        matrix = read(given, missing=7)
        assert isinstance(matrix, scipy.sparse.csr_array)
        assert_array_equal(matrix.indices, [0, 2, 1])
        assert_array_equal(matrix.data, [nan, 3, 0])
    assert_array_equal(read(X, missing=0).data, [7, 3, nan])
    assert_array_equal(X.data, [1, 7, 2, 0])
    assert_array_equal(X.indices, [2, 0, 2, 1])


def test_sparse_input_is_never_made_dense():
    X = scipy.sparse.coo_array(([1], ([5], [7])), shape=(10**5, 10**9))
    assert read(X, missing=0).nnz == 1


def every_category_type():
    categories = {"s": ["1", "é"], "i": [1, 2**62], "f": [0.1, inf], "b": [False, True]}
    return schema_of(pd.DataFrame(categories).astype("category").assign(x=1.0), missing=-inf)


def test_a_schema_survives_strict_json():
    for schema in (every_category_type(), Schema(3), Schema(1, missing=0.0)):
        loaded = Schema.from_json(json.loads(json.dumps(schema.to_json(), allow_nan=False)))
        assert repr(loaded) == repr(schema)  # unlike ==, this tells 1 from 1.0 and True
        assert hash(loaded) == hash(schema)


@pytest.mark.parametrize(
    "edit",
    [
        {"n_features": 4},
        {"n_features": 5.0},
        {"names": "abcde"},
        {"names": ["a"] * 5},
        {"names": [1, 2, 3, 4, 5]},
        {"names": 0},
        {"missing": "nan"},
        {"missing": []},
        {"kinds": ["number"] * 5},
        {"levels": [{"type": "int", "values": ["1", "1"]}] * 4 + [None]},
        {"levels": [{"type": "int", "values": ["a"]}] * 4 + [None]},
        {"levels": [{"type": "list", "values": []}] * 4 + [None]},
        {"zoned": [True]},
        {"unknown": 1},
    ],
)
def test_a_damaged_schema_is_refused(edit):
    with pytest.raises(ValueError, match="damaged"):
        Schema.from_json(every_category_type().to_json() | edit)


def test_position():
    schema = Schema(2, ("age", "2020"))
    assert [schema.position(column) for column in ("2020", 0, 1)] == [1, 0, 1]
    for column, message in [("agee", "mean 'age'"), (2020, "write '2020'"), (-1, "from 0 to 1")]:
        with pytest.raises(ValueError, match=message):
            schema.position(column)
    with pytest.raises(ValueError, match="no column names"):
        Schema(2).position("age")
