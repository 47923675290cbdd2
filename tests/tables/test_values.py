"""How cells are spelled, and the parts of dates."""

from datetime import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fieldfit.errors import InputError
from fieldfit.tables import read_columns


def read(*cells):
    return read_columns({"v": list(cells)}, ["v"])["v"]


@pytest.mark.parametrize(
    "missing", ["", " ", "NA", "N/A", "#N/A", "n/a", "NaN", "NULL", "None", "-", "?", ".", None]
)
def test_missing_values(missing):
    assert_array_equal(read(missing, "1.5"), [np.nan, 1.5])
    assert_array_equal(read(missing, "2013-05-31"), np.array(["NaT", "2013-05-31"], "M8[us]"))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1e-3", "+2", " .5 ", "-inf"], [0.001, 2, 0.5, -np.inf]),
        (["1.5D+02", "−3"], [150, -3]),
        (["1,234.5", "2,000"], [1234.5, 2000]),
        (["1.234,5", "2.000"], [1234.5, 2000]),
        (["1 234,5", "1'000"], [1234.5, 1000]),
        (["TRUE", "false"], [1, 0]),
        (["23:30", "0:15:00", "12:30 AM", "1:45 pm"], [23.5, 0.25, 0.5, 13.75]),
    ],
)
def test_numbers(cells, expected):
    assert_array_equal(read(*cells), expected)


@pytest.mark.parametrize(
    "cell",
    [
        "2013-05-31T18:30:00Z",
        "2013-05-31 18:30",
        "2013-06-01T00:00:00+05:30",
        "2013-05-31 14:30:00 -0400",
        "2013-05-31 18:30:00 UTC",
        "2013-05-31 20:30 UTC+2",
        "31 May 2013 13:00 GMT-05:30",
        "5/31/13 8:30 PM UTC+02",
        "2013/5/31 18:30",
        "20130531T183000",
        "31/05/2013 18:30",
        "5/31/13 6:30 PM",
        "31.05.2013 18:30",
        "31-May-2013 18:30",
        "May 31, 2013 18:30",
        "Fri, 31 May 2013 18:30:00 GMT",
    ],
)
def test_dates(cell):
    assert read(cell)[0] == np.datetime64("2013-05-31T18:30")


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    st.lists(st.datetimes(datetime(1970, 1, 1), datetime(2060, 1, 1)), max_size=5),
    st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m-%d-%Y", "%d %b %Y", "%Y/%m/%d"]),
)
def test_one_unambiguous_date_resolves_the_order(dates, form):
    dates = [*dates, datetime(2013, 5, 31)]
    written = [date.strftime(f"{form} %H:%M:%S.%f") for date in dates]
    assert read(*written).tolist() == dates


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.datetimes())
def test_parts_match_the_calendar(date):
    expected = {part: getattr(date, part) for part in ("year", "month", "day", "hour", "minute")}
    expected |= {"dayofyear": date.timetuple().tm_yday, "dayofweek": date.weekday()}
    columns = read_columns({"t": np.array([date], "M8[us]")}, [f"t.{part}" for part in expected])
    assert [column[0] for column in columns.values()] == list(expected.values())


def test_parts_as_labels_and_missing_dates():
    table = {"t": pd.to_datetime(["2013-12-01 06:30", None, "2013-03-01 00:00"])}
    columns = read_columns(table, ["t.time"], ["t.season", "t.month"])
    assert_array_equal(columns["t.time"], [6.5, np.nan, 0])
    assert_array_equal(columns["t.season"], ["DJF", "", "MAM"])
    assert_array_equal(columns["t.month"], ["12", "", "3"])


@pytest.mark.parametrize(
    ("name", "message"), [("t.hour", "needs dates"), ("t.huor", "Did you mean 't.hour'")]
)
def test_wrong_part(name, message):
    with pytest.raises(InputError, match=message):
        read_columns({"t": [1, 2]}, [name])


@pytest.mark.parametrize(
    ("cell", "hour"),
    [(20130531, 0), ("2013053118", 18), (201305311830, 18.5), (20130531183000.0, 18.5)],
)
def test_compact_dates_have_parts(cell, hour):
    columns = read_columns({"t": [cell]}, ["t", "t.dayofyear", "t.time"])
    assert [column[0] for column in columns.values()] == [float(cell), 151, hour]


def test_exact_name_wins():
    table = {"T": [1], "t": [2], "t.hour": [3]}
    assert [v[0] for v in read_columns(table, ["T", "t", "t.hour"]).values()] == [1, 2, 3]


def test_accents_name_one_group_however_they_are_stored():
    assert set(read_columns({"g": ["\u00e9", "e\u0301 "]}, [], ["g"])["g"]) == {"\u00e9"}


def test_overlong_label():
    with pytest.raises(InputError, match="column 'g', has a label of 500 characters"):
        read_columns({"g": ["a", "b" * 500]}, [], ["g"])
