"""Arrays, frames and binary files."""

from compression import zstd

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from numpy.testing import assert_array_equal

from fieldfit.errors import InputError
from fieldfit.tables import (
    array_reader,
    arrow_reader,
    get_default_columns,
    iter_chunks,
    read_columns,
)
from reading import read_frame

TIME = np.array(["2013-01-31T06", "NaT", "2013-12-31T18"], "M8[us]")
TABLE = {"time": TIME, "speed": np.array([1.5, np.nan, 3]), "site": np.array(["007", "NA", "7"])}


def make_records():
    return np.rec.fromarrays(list(TABLE.values()), names=list(TABLE))


def make_dataset():
    return xr.Dataset({name: ("row", values) for name, values in TABLE.items()})


OBJECTS = {
    "mapping": lambda: TABLE,
    "lists": lambda: {name: values.tolist() for name, values in TABLE.items()},
    "frame": lambda: pd.DataFrame(TABLE),
    "indexed frame": lambda: pd.DataFrame(TABLE).set_index("time"),
    "nullable frame": lambda: pd.DataFrame(TABLE).convert_dtypes().astype({"site": "category"}),
    "Arrow frame": lambda: pd.DataFrame(TABLE).convert_dtypes(dtype_backend="pyarrow"),
    "Arrow": lambda: pa.table(TABLE),
    "Polars": lambda: pl.DataFrame(TABLE).cast({"site": pl.Categorical}),
    "lazy Polars": lambda: pl.LazyFrame(TABLE),
    "dataset": make_dataset,
    "records": make_records,
}
FILES = {
    "t.csv": lambda path: pd.DataFrame(TABLE).to_csv(path),
    "t.tsv.gz": lambda path: pd.DataFrame(TABLE).to_csv(path, sep="\t", index=False),
    **{
        f"t.csv.{suffix}": lambda path: pd.DataFrame(TABLE).to_csv(path)
        for suffix in ("bz2", "xz", "zip")
    },
    "t.csv.zst": lambda path: path.write_bytes(
        zstd.compress(pd.DataFrame(TABLE).to_csv().encode())
    ),
    "t.xlsx": lambda path: pd.DataFrame(TABLE).to_excel(path, index=False),
    "t.jsonl": lambda path: pd.DataFrame(TABLE).to_json(
        path, orient="records", lines=True, date_format="iso"
    ),
    "t.feather": lambda path: pd.DataFrame(TABLE).to_feather(path),
    "t.parquet": lambda path: pd.DataFrame(TABLE).to_parquet(path),
    "t.nc": lambda path: make_dataset().to_netcdf(path),
    "classic.nc": lambda path: make_dataset().to_netcdf(path, format="NETCDF3_CLASSIC"),
    "t.npy": lambda path: np.save(path, make_records()),
    "t.npz": lambda path: np.savez_compressed(path, **TABLE),
}


@pytest.mark.parametrize("kind", [*OBJECTS, *FILES])
def test_every_format_gives_the_same_columns(kind, tmp_path):
    if kind in FILES:
        FILES[kind](table := tmp_path / kind)
    else:
        table = OBJECTS[kind]()
    columns = read_columns(table, ["time", "time.dayofyear", "Speed"], ["site"])
    assert_array_equal(columns["time"], TIME, strict=True)
    assert_array_equal(columns["time.dayofyear"], [31, np.nan, 365])
    assert_array_equal(columns["Speed"], [1.5, np.nan, 3], strict=True)
    assert_array_equal(columns["site"], ["007", "NA", "7"])
    assert read_frame(table, ["speed"])["site"].tolist() == ["007", "NA", "7"]


def test_bare_arrays():
    pairs = np.array([[1, 2], [3, 4], [5, 6]])
    assert get_default_columns(pairs) == ("y0", "y1")
    assert_array_equal(read_columns(pairs, ["y1"])["y1"], [2, 4, 6])
    for single in ([1, 2], np.array([[1], [2]]), pd.Series([1, 2]), xr.DataArray([1, 2])):
        assert get_default_columns(single) == ("y",)
        assert_array_equal(read_columns(single, ["y"])["y"], [1, 2])


def test_frame_omits_columns_that_would_add_rows():
    table = {"x": [[0], [1]], "y": [0, 1, 2], "n": [[1, 2, 3], [4, 5, 6]], "edges": [0, 1, 2, 3]}
    expected = {"x": [0, 0, 0, 1, 1, 1], "y": [0, 1, 2, 0, 1, 2], "n": [1, 2, 3, 4, 5, 6]}
    assert read_frame(table, ["x", "y"]).to_dict("list") == expected


def test_image_with_a_masked_pixel():
    image = np.ma.masked_equal([[5, 0, 7], [-1, 9, 4]], -1)
    columns = read_columns(image, [*get_default_columns(image), "counts"])
    assert_array_equal(columns["y0"], [0, 0, 0, 1, 1, 1])
    assert_array_equal(columns["y1"], [0, 1, 2, 0, 1, 2])
    assert_array_equal(columns["counts"], [5, 0, 7, np.nan, 9, 4])


def test_zoned_dates_are_utc_and_durations_are_hours():
    frame = pd.DataFrame({"t": pd.to_datetime(["2013-01-01 19:00"]).tz_localize("America/Lima")})
    frame["wait"] = pd.Timedelta(minutes=90)
    columns = read_columns(frame, ["t", "wait"])
    assert (columns["t"][0], columns["wait"][0]) == (np.datetime64("2013-01-02"), 1.5)


def test_callers_arrays_are_not_changed():
    values = np.ma.masked_equal([3.0, -1.0, 2.0], -1)
    dates = np.ma.array(TIME.copy(), mask=[True, False, False])
    read_columns({"v": values, "t": dates}, ["v", "t", "t.hour"])
    frame = read_frame({"v": values.data})
    frame.iloc[0, 0] = 0
    assert_array_equal(values.data, [3, -1, 2])
    assert_array_equal(dates.data, TIME)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=4), st.integers(1, 9))
def test_chunks_concatenate_to_the_broadcast_rows(tmp_path_factory, shapes, size):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=shape) for shape in shapes.input_shapes)
    np.savez(path := tmp_path_factory.getbasetemp() / "chunks.npz", a=a, b=b)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(array_reader, "CHUNK_ROW_COUNT", size)
        chunks = list(iter_chunks(path, ["a", "b"], allow_cross_join=True))
    assert all(len(chunk["a"]) <= size for chunk in chunks)
    rows = [row for chunk in chunks for row in zip(chunk["a"], chunk["b"], strict=True)]
    assert rows == list(np.broadcast(a, b))


def test_parquet_is_read_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_reader, "CHUNK_ROW_COUNT", 4)
    frame = pd.DataFrame({"n": pd.array([*range(9), None]), "s": [*"123456789", "x"]})
    frame.to_parquet(path := tmp_path / "t.parquet")
    chunks = [chunk["n"] for chunk in iter_chunks(path, ["n"])]
    assert list(map(len, chunks)) == [4, 4, 2]
    assert_array_equal(np.concatenate(chunks), [*range(9), np.nan])
    assert read_frame(path)["n"].equals(frame["n"])
    with pytest.raises(InputError, match=r"t\.parquet, row 10, column 's'"):
        read_columns(path, ["s"])


def test_netcdf_groups_over_a_dimension(tmp_path, monkeypatch):
    monkeypatch.setattr(array_reader, "CHUNK_ROW_COUNT", 2)
    xr.Dataset(
        {
            "rain": (("station", "time"), [[1, 2, np.nan], [4, 5, 6]]),
            "wind": (("time", "station"), [[10, 40], [20, 50], [30, 60]]),
            "corners": (("station", "corner"), np.zeros((2, 2))),
        },
        {"station": ["007", "NA"], "time": pd.date_range("2013-02-01", periods=3)},
    ).to_netcdf(path := tmp_path / "t.nc", encoding={"rain": {"dtype": "int16", "_FillValue": -99}})
    columns = read_columns(path, ["rain", "wind", "time.dayofyear"], ["station"])
    assert_array_equal(columns["station"], ["007"] * 3 + ["NA"] * 3)
    assert_array_equal(columns["time.dayofyear"], [32, 33, 34] * 2)
    assert_array_equal(columns["rain"], [1, 2, np.nan, 4, 5, 6])
    assert_array_equal(columns["wind"], [10, 20, 30, 40, 50, 60])
    frame = read_frame(path, ["wind"])
    assert set(frame) == {"station", "time", "rain", "wind"}
    assert_array_equal(frame["wind"], columns["wind"])


@pytest.mark.parametrize(
    ("attributes", "name", "expected"),
    [
        ({"units": "days since 2000-01-01", "calendar": "360_day"}, "time.month", [1, 3]),
        ({"units": "minutes since 2000-01-01", "calendar": "noleap"}, "time.time", [0, 1]),
        ({"units": "months since 1960-01-01"}, "time", [0, 60]),
    ],
)
def test_netcdf_model_times_and_unwritten_cells(attributes, name, expected, tmp_path):
    import netCDF4

    with netCDF4.Dataset(path := tmp_path / "t.nc", "w") as file:
        file.createDimension("time", 2)
        file.createVariable("time", "i4", "time").setncatts(attributes)
        file["time"][:] = [0, 60]
        file.createVariable("v", "f4", "time")[0] = 1.5
    columns = read_columns(path, [name, "v"])
    assert_array_equal(columns[name], expected)
    assert_array_equal(columns["v"], [1.5, np.nan])


class Touch:
    """Leaves a file behind if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(("name", "write"), [("t.npy", np.save), ("t.npz", np.savez)])
def test_numpy_files_run_no_code(name, write, tmp_path):
    write(tmp_path / name, np.array([Touch(tmp_path / "ran")]))
    with pytest.raises(InputError, match=name):
        read_columns(tmp_path / name, ["y"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", [name for name in FILES if name != "t.csv"])
def test_truncated_files_are_refused(name, tmp_path):
    FILES[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=name):
        read_columns(path, ["time", "speed"])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"a": [1, 2], "b": [1, 2, 3]}, "same length"),
        ({"a": np.zeros(10**5), "b": np.zeros((10**5, 1))}, "10,000,000,000 rows"),
        ({"a": [[1], [2, 3]], "b": 1}, "unequal length"),
        ({"a": [1j], "b": 1}, "column 'a'"),
        (np.zeros((4, 3)), r"shape \(4, 3\)"),
        (None, "not a table"),
    ],
)
def test_bad_tables(table, message):
    with pytest.raises(InputError, match=message):
        read_columns(table, ["a", "b"])
