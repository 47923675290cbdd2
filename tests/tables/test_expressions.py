"""`where` and `derive`, against pandas and NumPy."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import fieldfit as ff
from fieldfit.tables import TableOptions, read_columns

CSV = """station,time,b,B,rain mm,flag
001,2020-01-15,1,10.5,0.0,ok
1,2020-02-15,2,20.5,2.5,ok
001,2020-03-15,3,,4.0,bad
002,2021-01-15,14,40.5,8.0,
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "rows.csv").write_text(CSV)
    return tmp_path / "rows.csv"


def read(table, name, where=None, **derive):
    options = TableOptions(where=where, derive=tuple(derive.items()))
    return read_columns(table, [name], (), options)[name].tolist()


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("station = '001'", [1, 3]),
        ("station = 1", [1, 2, 3]),
        ("flag <> 'bad'", [1, 2]),
        ("flag IS NULL OR B IS NULL", [3, 14]),
        ("B > 15 AND b < 10", [2]),
        ("time >= '2020-02-15' AND year(time) = 2020", [2, 3]),
        ("time.month = 1", [1, 14]),
        ('"rain mm" > 3 -- a comment', [3, 14]),
        ("flag LIKE 'o%' AND '東' = '東' AND b > 1", [2]),
        ("b // 10 = 1", [14]),
        ("false", []),
    ],
)
def test_where_keeps_the_matching_rows(file, where, expected):
    assert read(file, "b", where) == expected


def test_derived_columns_chain_and_are_undefined_only_on_excluded_rows(file):
    derive = {"log_rain": 'ln("rain mm")', "twice": "2 * log_rain"}
    actual = read(file, "twice", 'twice > 2 AND "rain mm" > 0', **derive)
    assert actual == pytest.approx(2 * np.log([4, 8]))
    with pytest.raises(ff.InputError, match=r"derive\.twice.*logarithm of zero.*where"):
        read(file, "twice", **derive)


@settings(max_examples=20)
@given(st.lists(st.tuples(st.floats(-9, 9) | st.just(np.nan), st.integers(0, 5)), min_size=1))
def test_expressions_match_pandas(rows):
    frame = pd.DataFrame(rows, columns=["u", "v"])
    actual = read(frame, "w", "u < v AND v % 2 = 1", w="u / v + 0.5")
    assert actual == pytest.approx(frame.query("u < v and v % 2 == 1").eval("u / v + 0.5").tolist())


def test_expressions_broadcast_over_a_grid():
    grid = xr.Dataset({"t": (("time", "lat"), [[1.0, 2], [3, 4]])}, {"lat": [-10, 20]})
    assert read(grid, "w", "lat > 0", w="t + lat") == [22, 24]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("b >", "is not valid"),
        ("b > 0; SELECT 1", "is not valid"),
        ("true) OR (true", "is not valid"),
        ("b, B", "not a single expression"),
        ("b > (SELECT 1 FROM read_csv('rows.csv'))", "holds a subquery"),
        ("b > avg(b)", "calls avg"),
        ("b > geomean(b)", "failed"),
        ("b > lag(b) OVER ()", "holds a window"),
        ("random() < 0.5", "calls random"),
        ("read_text('rows.csv') IS NULL", "calls read_text"),
        ("flag = ok", "no column 'ok'"),
        ("flag + 1 > 0", "'flag'"),
    ],
)
def test_invalid_expression_is_refused_with_its_reason(file, where, message):
    with pytest.raises(ff.InputError, match=f"where=.*{message}"):
        read(file, "b", where)


def test_derived_name_must_be_new(file):
    with pytest.raises(ff.InputError, match="has already"):
        read(file, "b", b="2 * B")


def test_fit_equals_fit_of_prepared_table_and_queries_take_either_form(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"u": rng.normal(size=300), "v": rng.lognormal(size=300)})
    prepared = frame.assign(w=np.log(frame["v"]))[frame["u"] > 0]
    density = ff.fit(frame, y="w", where="u > 0", derive={"w": "ln(v)"})
    ff.save(density, tmp_path / "fit.zarr")
    expected = ff.fit(prepared, y="w").logpdf([0.0, 1.0])
    for each in (density, ff.open(tmp_path / "fit.zarr").density()):
        np.testing.assert_allclose(each.logpdf({"w": [0, 1]}), expected, atol=1e-3)
        np.testing.assert_allclose(each.logpdf({"v": np.exp([0, 1])}), expected, atol=1e-3)


def test_workflow_groups_by_a_derived_column(tmp_path):
    frame = pd.DataFrame({"year": np.arange(1990, 2020).repeat(5)})
    frame.assign(v=np.random.default_rng(0).normal(size=150)).to_csv(
        tmp_path / "d.csv", index=False
    )
    workflow = {"data": str(tmp_path / "d.csv"), "y": "v", "group_by": "decade"}
    workflow |= {"where": "year < 2005", "derive": {"decade": "year // 10 * 10"}}
    runs = ff.run(workflow, output=tmp_path / "out.zarr", progress=False).table()
    assert runs[["dataset", "rows"]].values.tolist() == [["1990", 50], ["2000", 25]]
