"""From files to datasets: the row file, groups, fingerprints, directories and metadata."""

import hashlib
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import fieldfit as ff
from fieldfit.sweep import datasets, row_file, sources, validation
from sweeping import SETTINGS, open_with_xarray, run_sweep, write_table


def fit_energy(table):
    return ff.fit(table, **SETTINGS).energy


@settings(max_examples=60)
@given(st.lists(st.lists(st.sampled_from(["b", "a", "10", "", "c"]), max_size=12), max_size=5))
def test_row_file_gives_each_group_its_rows_in_order(tmp_path, monkeypatch, chunk_labels):
    monkeypatch.setattr(row_file, "CHUNK_ROW_COUNT", 7)
    labels = np.array([label for chunk in chunk_labels for label in chunk], str)
    ends = np.cumsum([len(chunk) for chunk in chunk_labels], dtype=int)
    key, (names, codes) = sources.GROUP_KEY, np.unique(labels, return_inverse=True)
    chunks = [
        ({"row": rows.astype(float), key: codes[rows]}, {key: names.tolist()})
        for rows in np.split(np.arange(len(labels)), ends)
    ]
    monkeypatch.setattr(sources.DataSource, "iter_encoded_chunks", lambda self: iter(chunks))
    source = sources.DataSource("d", "d.csv", (), ("row",), ("site",), None, None)
    groups = row_file.RowFile(tmp_path).copy_source(source).groups
    factories = datasets.load_datasets([datasets.Dataset(r, r.row_count) for r in groups.values()])
    actual = {
        label: [row for chunk in get_chunks() for row in chunk["row"]]
        for label, get_chunks in zip(groups, factories, strict=True)
    }
    assert actual == {label: np.flatnonzero(labels == label).tolist() for label in set(labels)}


@pytest.mark.parametrize("max_cached_rows", [10**6, 10], ids=["in memory", "streamed"])
def test_groups_keep_their_labels_and_rows(tmp_path, monkeypatch, max_cached_rows):
    monkeypatch.setattr(datasets, "MAX_CACHED_ROWS", max_cached_rows)
    table = write_table(tmp_path / "d.csv", site=["007", "NA", "7", ""] * 30)
    with pytest.warns(ff.DataWarning, match="30 rows with no 'site'"):
        _, store = run_sweep(tmp_path, group_by="site")
    assert store.schema.datasets == ["007", "7", "NA"]
    expected = [fit_energy(table[table.site == site]) for site in store.schema.datasets]
    np.testing.assert_allclose(store.read_scalar("energy"), expected, atol=2e-4)


def test_labels_keep_their_spelling_if_the_column_is_also_fitted(tmp_path):
    write_table(tmp_path / "d.csv", a=["001", "01", "1"] * 40)
    _, store = run_sweep(tmp_path, group_by="a")
    assert store.schema.datasets == ["001", "01", "1"]


def test_pool_is_one_dataset(tmp_path):
    tables = [write_table(tmp_path / f"{seed}.csv", seed) for seed in range(3)]
    _, store = run_sweep(tmp_path, pool=True)
    assert store.read_scalar("energy") == pytest.approx([fit_energy(pd.concat(tables))], abs=2e-4)


def test_datasets_are_named_by_file_and_group(tmp_path):
    for file in ("n/d.csv", "s/d.csv", "e.csv"):
        write_table(tmp_path / file, site="x")
    _, store = run_sweep(tmp_path, data="**/*.csv", group_by="site")
    assert store.schema.datasets == ["e/x", "n/d/x", "s/d/x"]


def test_fingerprint_is_the_sha256_of_each_column(tmp_path):
    table = write_table(tmp_path / "d.csv", site=["p", "q"] * 60, part=["u", "v", "w"] * 40)
    _, store = run_sweep(tmp_path, group_by="site", folds="part")
    rows = table[table.site == "q"]
    contents = {name: rows[name].to_numpy().tobytes() for name in "ab"}
    contents["part"] = "".join(f"{label}\0" for label in rows.part).encode()
    hashes = {name: hashlib.sha256(content).hexdigest()[:32] for name, content in contents.items()}
    assert store.fingerprints["q"] == {
        "origin": "d.csv",
        "group": "q",
        "rows": 60,
        "columns": hashes,
    }


def test_text_is_parsed_once_and_its_copy_is_removed(tmp_path, monkeypatch):
    write_table(tmp_path / "d.csv", site=["p", "q"] * 60)
    monkeypatch.setattr(datasets, "MAX_CACHED_ROWS", 10)
    parsed, iter_chunks = [], sources.iter_encoded_chunks
    monkeypatch.setattr(
        sources, "iter_encoded_chunks", lambda *a: parsed.append(a[0]) or iter_chunks(*a)
    )
    outcome, _ = run_sweep(tmp_path, group_by="site", folds=2, sweep={"seed": [0, 1]})
    assert (outcome.counts["done"], parsed) == (4, [tmp_path / "d.csv"])
    assert sorted(os.listdir(tmp_path)) == ["d.csv", "out.zarr", "workflow.yaml"]  # noqa: PTH208


def test_large_binary_file_is_read_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "MIN_IN_PLACE_BYTES", 0)
    monkeypatch.delattr(row_file.RowFile, "copy_source")
    table = write_table(tmp_path / "d.csv")
    table.to_parquet(tmp_path / "d.parquet")
    _, store = run_sweep(tmp_path, data="d.parquet")
    assert store.read_scalar("energy") == pytest.approx([fit_energy(table)], abs=2e-4)


@pytest.mark.parametrize("data", ["parts.parquet", "*.parquet", "**/*.parquet"])
def test_partitioned_directory_is_one_source(tmp_path, data):
    table = write_table(tmp_path / "d.csv", site=["p", "q"] * 60)
    table.to_parquet(tmp_path / "parts.parquet", partition_cols=["site"])
    _, store = run_sweep(tmp_path, data=data, group_by="site")
    assert store.schema.datasets == ["p", "q"]
    expected = [fit_energy(table[table.site == site]) for site in "pq"]
    np.testing.assert_allclose(store.read_scalar("energy"), expected, atol=2e-4)


def test_read_setting_applies_and_may_be_added_to_correct_a_file(tmp_path):
    write_table(tmp_path / "d.csv")
    table = write_table(tmp_path / "e.csv", seed=1)
    with (tmp_path / "e.csv").open("a") as file:
        file.write("0.5,absent\n0.5,absent\n")
    pd.concat([pd.read_csv(tmp_path / "e.csv"), table]).to_csv(tmp_path / "e.csv", index=False)
    assert run_sweep(tmp_path)[0].counts["failed"] == 1
    with pytest.warns(ff.DataWarning, match="Dropped 2 rows"):
        _, store = run_sweep(tmp_path, read={"missing": "absent"})
    assert store.read_scalar("rows").tolist() == [120, 240]


def test_declared_period_applies(tmp_path):
    angles = np.random.default_rng(0).vonmises(np.pi, 2, 200)
    header = "#! FIELDS time psi\n#! SET min_psi -pi\n#! SET max_psi pi\n"
    (tmp_path / "COLVAR").write_text(header + "".join(f"{t} {v}\n" for t, v in enumerate(angles)))
    workflow = {"data": str(tmp_path / "COLVAR"), "y": "psi"}
    density = ff.run(workflow, output=tmp_path / "out.zarr", progress=False).density()
    np.testing.assert_allclose(density.pdf([1.0]), density.pdf([1.0 + 2 * np.pi]))
    assert density.pdf([1.0]) > 0


def test_units_and_group_coordinates_reach_the_store(tmp_path):
    speed = np.random.default_rng(0).gamma(3, size=(2, 80))
    xr.Dataset(
        {"speed": (("station", "sample"), speed, {"units": "m s-1", "long_name": "Wind speed"})},
        {"station": ["north", "east"], "latitude": ("station", [61.5, 40.25])},
    ).to_netcdf(tmp_path / "d.nc")
    workflow = {"data": str(tmp_path / "d.nc"), "y": "speed", "group_by": "station"}
    stored = open_with_xarray(ff.run(workflow, output=tmp_path / "out.zarr", progress=False).path)
    assert (stored.speed.units, stored.speed.long_name) == ("m s-1", "Wind speed")
    assert stored.latitude.sel(dataset=["north", "east"]).values.tolist() == [61.5, 40.25]


def test_grid_grouped_by_two_coordinates_unstacks_to_a_map(tmp_path):
    latitudes, longitudes = [10.5, -2.0], [100, 20, 3]
    means = np.add.outer(latitudes, longitudes) / 10
    values = means + np.random.default_rng(0).normal(0, 0.5, (200, 2, 3))
    coordinates = {"lat": ("lat", latitudes, {"units": "degrees_north"}), "lon": longitudes}
    xr.Dataset({"t": (("step", "lat", "lon"), values)}, coordinates).to_netcdf(tmp_path / "d.nc")
    workflow = {"data": str(tmp_path / "d.nc"), "y": "t", "group_by": ["lat", "lon"]}
    stored = open_with_xarray(ff.run(workflow, output=tmp_path / "out.zarr", progress=False).path)
    assert "10.5/100" in stored.dataset and stored.lat.units == "degrees_north"
    grid = stored.density.set_index(dataset=["lat", "lon"]).unstack()
    actual = (grid * grid.t).integrate("t").sel(lat=latitudes, lon=longitudes)
    np.testing.assert_allclose(actual, values.mean(axis=0), atol=0.05)


def test_groups_of_several_columns_stay_distinct(tmp_path):
    first, second = ["a/b", "a", "a", "007"] * 30, ["c", "b/c", "", "c"] * 30
    write_table(tmp_path / "d.csv", first=first, second=second)
    with pytest.warns(ff.DataWarning, match="30 rows with no 'first' or no 'second'"):
        stored = open_with_xarray(run_sweep(tmp_path, group_by=["first", "second"])[0].path)
    labels = zip(stored["first"].values, stored["second"].values, strict=True)
    assert sorted(labels) == [("007", "c"), ("a", "b/c"), ("a/b", "c")]
    assert stored.rows.values.tolist() == [30] * 3 and len(set(stored.dataset.values)) == 3


@pytest.mark.parametrize(
    "convert",
    [pd.DataFrame, pa.Table.from_pandas, pd.DataFrame.to_xarray, lambda t: t.to_dict("list")],
    ids=["pandas", "arrow", "xarray", "mapping"],
)
def test_table_in_memory_is_swept_and_updated(tmp_path, convert):
    table = write_table(tmp_path / "d.csv", site=["p", "q"] * 60)
    for shift in (0, 1):
        table.loc[table.site == "q", "b"] += shift
        workflow = SETTINGS | {"data": convert(table), "group_by": "site"}
        results = ff.run(workflow, output=tmp_path / "out.zarr", update=True, progress=False)
        expected = [fit_energy(table[table.site == site]) for site in "pq"]
        np.testing.assert_allclose(results.table().energy, expected, atol=2e-4)


def test_array_in_memory_needs_no_column_names(tmp_path):
    values = np.random.default_rng(0).normal(size=100)
    results = ff.run({"data": values}, output=tmp_path / "out.zarr", progress=False)
    assert results.table()[["dataset", "rows"]].values.tolist() == [["data", 100]]
