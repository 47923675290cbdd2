"""Conventions of binary formats and of objects: missing values, calendars, groups and shapes."""

import sys
import zipfile
from datetime import datetime

import netCDF4
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import xarray as xr
import zarr
from astropy.io import fits
from astropy.table import MaskedColumn, Table
from numpy.testing import assert_allclose, assert_array_equal

from fieldfit.errors import InputError
from fieldfit.tables import (
    ColumnMetadata,
    ReadOptions,
    get_column_metadata,
    get_group_coordinates,
    iter_chunks,
    read_columns,
    streams,
    xarray_reader,
)


def read(table, name="v", **options):
    return read_columns(table, [name], options=ReadOptions(**options))[name]


def write_netcdf(path, dtype, stored, attributes, file_format="NETCDF4"):
    """Write the raw values `stored`, followed by one unwritten element."""
    with netCDF4.Dataset(path, "w", format=file_format) as file:
        file.createDimension("row", len(stored) + 1)
        variable = file.createVariable("v", dtype, "row")
        variable[:-1] = stored
        variable.setncatts(attributes)
    return path


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("f4", {"valid_range": np.array([1, 60], "f4")}),
        ("f8", {"valid_min": 1.0}),
        ("i4", {"valid_max": np.int32(60)}),
        ("i2", {"scale_factor": np.float32(0.1), "add_offset": np.float32(273.15)}),
        ("i2", {"scale_factor": 0.01, "valid_range": np.array([1, 60], "i2")}),
        ("u2", {"missing_value": np.uint16(60)}),
        ("f4", {"scale_factor": np.float32(0.3)}),
        ("i8", {}),
    ],
)
def test_netcdf_masks_like_the_netcdf_library(dtype, attributes, tmp_path):
    path = write_netcdf(tmp_path / "t.nc", dtype, [0, 1, 60, 61], attributes)
    with netCDF4.Dataset(path) as file, xr.open_dataset(path) as dataset:
        expected = file["v"][:].astype(float).filled(np.nan)
        assert np.isnan(expected[-1])
        for table in (path, dataset, {"v": file["v"]}):
            assert_allclose(read(table), expected, rtol=1e-6)


@pytest.mark.parametrize("row_count", [3, 3000])
@pytest.mark.parametrize("file_format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"])
def test_truncated_classic_netcdf(row_count, file_format, tmp_path, monkeypatch):
    monkeypatch.setattr(xarray_reader, "_MAX_COPIED_FILE_SIZE", 10_000)
    path = write_netcdf(tmp_path / "t.nc", "f8", np.ones(row_count), {}, file_format)
    assert np.nansum(read(path)) == row_count
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(InputError, match="cannot be read"):
        read(path)


def test_attributes_do_not_change_computed_or_undecoded_arrays(tmp_path):
    attributes = {"valid_min": 200.0, "units": "days since 2000-01-01"}
    path = write_netcdf(tmp_path / "t.nc", "f8", [250, 300], attributes)
    with xr.open_dataset(path, decode_times=False) as dataset:
        assert_array_equal(read(dataset["v"][:2] - 250), [0, 50])


@pytest.mark.parametrize(
    ("units", "name", "expected"),
    [("hours since 1-1-1 00:00:0.0", "v.year", 1948), ("hours since 0000-00-00", "v", 17067072)],
)
@pytest.mark.filterwarnings("ignore:Ambiguous reference date")
def test_netcdf_reference_dates_before_the_gregorian_calendar(units, name, expected, tmp_path):
    path = write_netcdf(tmp_path / "t.nc", "f8", [17067072], {"units": units})
    assert_array_equal(read(path, name), [expected, np.nan])


def test_model_calendar_outside_an_index(tmp_path):
    attributes = {"units": "days since 2000-01-01", "calendar": "noleap"}
    path = write_netcdf(tmp_path / "t.nc", "i4", [58, 59, 364], attributes)
    assert_array_equal(read(path, "v.dayofyear"), [59, 60, 365, np.nan])
    assert_array_equal(read(path, "v.month"), [2, 3, 12, np.nan])
    decoded = xr.decode_cf(xr.Dataset({"v": ("row", [58, 59, 364], attributes)}))
    assert_array_equal(read(decoded, "v.dayofyear"), [59, 60, 365])


@pytest.mark.parametrize("name", ["t.nc", "t.zarr"])
def test_groups(name, tmp_path):
    tree = xr.DataTree.from_dict(
        {
            "/": xr.Dataset(coords={"t": [7, 8]}),
            "a": xr.Dataset({"v": ("t", [1, 2]), "w": ("t", [5, 6], {"units": "K"})}),
            "b": xr.Dataset({"v": ("t", [3, 4])}),
        }
    )
    path = tmp_path / name
    tree.to_netcdf(path) if name == "t.nc" else tree.to_zarr(path, consolidated=False)
    assert_array_equal(read(path, "b/v"), [3, 4])
    assert_array_equal(read(path, path="a"), [1, 2])
    assert_array_equal(read(path, "t", path="/b"), [7, 8])
    assert_array_equal(list(read_columns(path, ["t", "w"]).values()), [[7, 8], [5, 6]])
    assert get_column_metadata(path, ["w"]) == {"w": ColumnMetadata("K")}
    with pytest.raises(InputError, match=r"read\.path"):
        read(path)


def test_group_coordinates_are_those_constant_within_groups(tmp_path):
    coordinates = {"latitude": [40.5, 41.5, np.nan], "state": ["NJ", "NY", "NY"]}
    xr.Dataset(
        {"v": (("station", "time"), np.zeros((3, 2)))},
        {name: ("station", values) for name, values in coordinates.items()}
        | {"station": ["007", "7", "8"], "lead": ("time", [1, 2]), "id": ("station", [1, 2, 3])},
    ).to_netcdf(path := tmp_path / "t.nc")
    assert get_group_coordinates(path, "station") == {
        "latitude": {"007": 40.5, "7": 41.5},
        "state": {"007": "NJ", "7": "NY", "8": "NY"},
        "id": {"007": 1, "7": 2, "8": 3},
    }
    assert "id" not in get_group_coordinates(path, "state")
    assert get_group_coordinates({"g": ["a"], "v": [1]}, "g") == {}


def test_plain_hdf5_and_zarr(tmp_path):
    events = np.array([(0.5, 3), (1.5, 4)], [("energy", "f8"), ("n", "i8")])
    with netCDF4.Dataset(path := tmp_path / "t.h5", "w") as file:
        group = file.createGroup("run")
        dimension = group.createDimension("phony_dim_0", 2)  # as NetCDF presents plain HDF5
        group.createVariable("v", "u2", dimension)[:] = [1, 65535]
        event_type = group.createCompoundType(events.dtype, "event")
        group.createVariable("events", event_type, dimension)[:] = events
    assert_array_equal(list(read_columns(path, ["v", "energy"]).values()), [[1, 65535], [0.5, 1.5]])
    zarr.save(tmp_path / "group.zarr", v=np.array([1.0, 0.0]))
    zarr.save(tmp_path / "array.zarr", np.array([1.0, 0.0]))
    assert_array_equal(read(tmp_path / "group.zarr"), [1, 0])
    assert_array_equal(read(tmp_path / "array.zarr", "y"), [1, 0])


def test_parquet_int96_dates_outside_the_nanosecond_range(tmp_path):
    dates = [datetime(1500, 3, 1), datetime(9999, 12, 31)]
    table = pa.table({"v": dates})
    pq.write_table(table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=True)
    assert read(tmp_path / "t.parquet").tolist() == dates


def test_parquet_page_checksum(tmp_path):
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    pq.write_table(pa.table({"v": [1.0, 2.5, 3.0]}), path := tmp_path / "t.parquet", **options)
    old, new = np.float64(2.5).tobytes(), np.float64(9).tobytes()
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(InputError, match="checksum"):
        read(path)


def test_periods_become_their_start(tmp_path):
    frame = pd.DataFrame({"v": pd.PeriodIndex(["2013-05", None], freq="M")})
    frame.to_parquet(path := tmp_path / "t.parquet")
    expected = np.array(["2013-05-01", "NaT"], "M8[us]")
    assert_array_equal(read(frame), expected)
    assert_array_equal(read(path), expected)
    # The form in which Arrow gives the column before pandas has registered its type.
    metadata = {"ARROW:extension:name": "pandas.period", "ARROW:extension:metadata": '{"freq":"M"}'}
    schema = pa.schema([pa.field("v", pa.int64(), metadata=metadata)])
    assert_array_equal(read(pa.table([[43 * 12 + 4, None]], schema=schema)), expected)


def test_partitioned_parquet_keeps_keys_as_written(tmp_path):
    frame = pd.DataFrame({"site": ["007", "7", "a/b"], "v": [1.0, 2.0, 3.0]})
    frame.to_parquet(tmp_path, partition_cols=["site"])
    (tmp_path / "_SUCCESS").touch()
    columns = read_columns(tmp_path, ["v"], ["site"])
    assert list(zip(columns["site"], columns["v"], strict=True)) == [
        ("007", 1),
        ("7", 2),
        ("a/b", 3),
    ]
    assert len(read_columns(tmp_path, [], ["site"])["site"]) == 3


def test_json_lines_may_change_type_and_omit_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_SIZE", 20)
    (path := tmp_path / "t.jsonl").write_text(
        '{"v": 1}\n' * 5 + '{"w": 0}\n' * 4 + '{"v": NaN}\n' + '{"v": 2.5}'
    )
    assert_array_equal(read(path), [1] * 5 + [np.nan] * 5 + [2.5])


def test_workbook_sheets(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as writer:
        pd.DataFrame({"v": [1, 2], "w": [5, "x"]}).to_excel(writer, sheet_name="A", startrow=2)
        pd.DataFrame({"v": [3.5, 4], "u": [7, 8]}).to_excel(writer, sheet_name="B", index=False)
    assert_array_equal(read(path, "u"), [7, 8])
    assert_array_equal(read(path, path="B"), [3.5, 4])
    with pytest.raises(InputError, match=r"'A', 'B'. Set read\.path"):
        read(path)
    with pytest.raises(InputError, match="sheet 'A', row 5, column 'w'"):
        read(path, "w")


def test_zip_members(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "t.zip", "w") as archive:
        archive.writestr("a.csv", "v\n1\n")
        archive.writestr("b.csv", "v\n2\n")
    assert_array_equal(read(path, path="b.csv"), [2])
    with pytest.raises(InputError, match=r"read\.path"):
        read(path)


def test_fits_and_ecsv(tmp_path):
    table = Table([MaskedColumn([1, 2], "v", mask=[False, True], unit="km")])
    image = fits.PrimaryHDU(np.array([[1, 2, 3], [4, 5, 0]], "u2"))
    image.header["BLANK"] = -(2**15)
    fits.HDUList([image, fits.table_to_hdu(table)]).writeto(path := tmp_path / "t.fits.gz")
    table.write(tmp_path / "t.ecsv")
    for source in (path, tmp_path / "t.ecsv", table):
        assert_array_equal(read(source), [1, np.nan])
        assert get_column_metadata(source, ["v"])["v"].units == "km"
    assert_array_equal(read(path, path=1), [1, np.nan])
    columns = read_columns(path, ["y1", "counts"])
    assert_array_equal(list(columns.values()), [[0, 1, 2] * 2, [1, 2, 3, 4, 5, np.nan]])


def test_missing_extra_is_named(tmp_path, monkeypatch):
    pd.DataFrame({"v": [1]}).to_excel(path := tmp_path / "t.xlsx")
    monkeypatch.delitem(sys.modules, "fieldfit.tables.workbook_reader", raising=False)
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(InputError, match=r"fieldfit\[excel\]"):
        read(path)


def test_lazy_frame_computes_only_requested_columns():
    frame = pl.LazyFrame({"v": [1, None], "text": ["a", "b"]})
    assert_array_equal(read(frame.with_columns(pl.col("text").cast(int))), [1, np.nan])


def test_sparse_columns():
    frame = pd.DataFrame({"v": pd.arrays.SparseArray([0, 2, 0]), "w": [np.nan, 1, np.nan]})
    assert_array_equal(read(frame), [0, 2, 0])
    assert_array_equal(read(frame.astype("Sparse[float]"), "w"), [np.nan, 1, np.nan])
    assert_array_equal(read(scipy.sparse.csr_array(np.eye(3)), "counts"), np.eye(3).ravel())


def test_series_in_a_mapping_are_aligned_by_index():
    x = pd.Series([1.0, 2.0, 3.0], index=["a", "b", "c"])
    columns = read_columns({"x": x, "y": 10 * x[:0:-1], "unused": x[[*"aa"]]}, ["x", "y"])
    assert_array_equal(list(columns.values()), [[1, 2, 3], [np.nan, 20, 30]])
    for table in ({"x": x, "y": x[[*"aab"]]}, {"x": x, "y": x[::-1], "w": np.ones(3)}):
        with pytest.raises(InputError, match="different indexes"):
            read_columns(table, list(table))


@pytest.mark.parametrize(
    "table",
    [
        {"x": np.zeros((3, 1)), "y": np.zeros(3)},
        {"x": np.zeros(3), "y": np.zeros(3), "weights": np.ones((3, 1))},
        xr.Dataset({"x": ("i", np.zeros(3)), "y": ("j", np.zeros(3))}),
    ],
)
def test_cross_join_is_refused_for_data_and_allowed_for_queries(table):
    with pytest.raises(InputError, match="9 rows"):
        next(iter_chunks(table, list(table)))
    assert len(read_columns(table, list(table))["y"]) == 9


def test_column_is_read_as_number_and_as_label(tmp_path):
    (path := tmp_path / "t.csv").write_text("g,v\n001,1\n1,2\n1.0,3\n")
    columns = read_columns(path, ["g"], {"group": "g"})
    assert_array_equal(columns["g"], [1, 1, 1])
    assert_array_equal(columns["group"], ["001", "1", "1.0"])


@pytest.mark.parametrize("dtype", [float, np.float32, object])
def test_whole_float_has_the_label_of_the_integer(dtype):
    table = {"g": np.array([1.0, 2.5, np.nan, 100.0], dtype)}
    assert_array_equal(read_columns(table, [], ["g"])["g"], ["1", "2.5", "", "100"])
