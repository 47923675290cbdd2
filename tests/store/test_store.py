"""Saving and reading a store, and what is refused."""

import errno
import fcntl
import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import fieldfit as ff
from fieldfit.store.locking import get_sibling_path, is_being_written, lock_store
from fieldfit.store.maintenance import open_writer
from fieldfit.store.reader import Store
from fieldfit.store.records import RunRecord
from fieldfit.store.scalar_table import ScalarTable
from fieldfit.store.schema import StoreSchema
from storing import ATTRIBUTES, load_dataset

pytestmark = pytest.mark.filterwarnings("error:::xarray", "error::zarr.errors.ZarrUserWarning")


@pytest.fixture(scope="module")
def density():
    return ff.fit(np.random.default_rng(0).normal(size=50))


@pytest.fixture
def saved(tmp_path, density):
    ff.save(density, tmp_path / "saved.zarr")
    return tmp_path / "saved.zarr"


def edit_attributes(store, **changes):
    root = json.loads((store / "zarr.json").read_text())
    root["attributes"] |= changes
    (store / "zarr.json").write_text(json.dumps(root))


@settings(max_examples=8)
@given(
    seed=st.integers(0, 99),
    y=st.sampled_from(["energy", "a/b", "..", "größe", "zarr.json", "wind speed", "edge"]),
    x=st.sampled_from([None, "dataset", "when"]),
    frame=st.sampled_from(["box", "adaptive"]),
)
def test_saved_density_is_read_back_exactly(tmp_path, seed, y, x, frame):
    rng = np.random.default_rng(seed)
    days = rng.integers(0, 999, 80)
    table = {y: rng.gamma(2, size=80), "dataset": days, "when": days.astype("M8[D]")}
    fitted = ff.fit(table, y=y, x=x, frame=frame, grid=12)
    ff.save(fitted, tmp_path / "s.zarr", overwrite=True)
    restored, stored = ff.open(tmp_path / "s.zarr").density(), load_dataset(tmp_path / "s.zarr")
    np.testing.assert_array_equal(restored.logpdf(table), fitted.logpdf(table))
    assert (restored.settings, restored.chosen) == (fitted.settings, fitted.chosen)
    assert (stored.energy, stored.log_evidence) == (fitted.energy, fitted.log_evidence)
    *x_dims, y_dim = stored.density.dims[1:]
    edges = stored[stored[y_dim].attrs["bounds"]].values
    row = {x: stored[x_dims[0]].values[3].repeat(len(edges))} if x else {}
    masses = fitted.cdf(row | {y: edges[:, 1]}) - fitted.cdf(row | {y: edges[:, 0]})
    actual = stored.density[0].isel(dict.fromkeys(x_dims, 3))
    np.testing.assert_allclose(actual, masses / np.diff(edges)[:, 0], rtol=1e-6, atol=1e-12)
    assert x != "when" or stored.when.dtype.kind == stored.when_bounds.dtype.kind == "M"
    assert [file.name for file in tmp_path.iterdir()] == ["s.zarr"]


def test_saved_table_equals_that_of_the_density(saved, density):
    np.testing.assert_array_equal(load_dataset(saved).density[0], density.to_xarray().density)


def test_store_opens_without_its_consolidated_metadata(saved):
    xr.testing.assert_identical(xr.open_zarr(saved, consolidated=False), xr.open_zarr(saved))


def test_save_replaces_only_a_store_and_only_with_overwrite(saved, density):
    with pytest.raises(ff.InputError, match="overwrite=True"):
        ff.save(density, saved)
    with pytest.raises(ff.InputError, match="never overwritten"):
        ff.save(density, saved.parent, overwrite=True)
    assert Store(saved).count_statuses()["done"] == 1


def test_newer_format_is_refused(saved):
    edit_attributes(saved, format_version=3, package_version="9.0")
    with pytest.raises(ff.InputError, match=r"format 3, written by fieldfit 9\.0.*Upgrade"):
        Store(saved)


def test_array_path_outside_the_store_is_refused(saved):
    layout = Store(saved).schema.model_dump()
    layout["views"][0]["arrays"]["density"] = "../elsewhere"
    edit_attributes(saved, layout=json.dumps(layout))
    with pytest.raises(ff.InputError, match="damaged"):
        Store(saved)


def test_corrupt_chunk_is_never_read_as_numbers(saved):
    for path in (saved / "energy/c.0", *saved.rglob("*.pack")):
        path.write_bytes(path.read_bytes()[:-1])
    for read in (Store(saved).read_runs, lambda: Store(saved).read_density(0)):
        with pytest.raises(ff.InputError, match="damaged"):
            read()
    with pytest.raises(ValueError, match="checksum"):
        load_dataset(saved)


def test_scalars_of_many_chunks_survive_an_extension(tmp_path):
    path = tmp_path / "s.zarr"
    schema = StoreSchema.create(["p", "q", "r"], {"seed": list(range(3001))}, has_draws=False)
    writer = open_writer(path, ScalarTable(schema), ATTRIBUTES)
    writer.record_batch(
        [
            (index, RunRecord({"status": "done", "energy": index[0] * 1e4 + index[1]}))
            for index in np.ndindex(schema.shape)
        ]
    )
    writer.flush()
    schema.extend(["s"], {"seed": [0.5]})
    open_writer(path, ScalarTable(schema, Store(path)), ATTRIBUTES)
    expected = np.full((4, 3002), np.nan)
    expected[:3, :3001] = np.add.outer([0, 1e4, 2e4], range(3001))
    stored = load_dataset(path)
    np.testing.assert_array_equal(stored.energy, expected)
    np.testing.assert_array_equal(stored.status, np.where(np.isnan(expected), "pending", "done"))
    assert stored.seed.values[-2:].tolist() == [3000, 0.5]


@pytest.mark.parametrize(("x", "y"), [("T", "t"), ("Density", "Energy"), ("\u00e9", "e\u0301")])
def test_directory_names_are_distinct_on_macos(tmp_path, x, y):
    table = dict(zip((x, y), np.random.default_rng(0).normal(size=(2, 40)), strict=True))
    ff.save(ff.fit(table, x=x, y=y, grid=6, frame="box"), tmp_path / "s.zarr")
    names = [path.name for path in (tmp_path / "s.zarr").iterdir()]
    assert len({unicodedata.normalize("NFC", name).lower() for name in names}) == len(names)
    stored = load_dataset(tmp_path / "s.zarr")
    assert [stored[dim].attrs["column"] for dim in stored.density.dims[1:]] == [x, y]


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_lock_works_without_flock(tmp_path, density, monkeypatch):
    def raise_enosys(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_enosys)
    path = tmp_path / "s.zarr"
    with lock_store(path):
        assert is_being_written(path)
        with pytest.raises(ff.InputError, match="Another process"):
            ff.save(density, path)
    assert not get_sibling_path(path, "lock").exists()
    ff.save(density, path)
    assert Store(path).count_statuses()["done"] == 1


def test_tables_of_format_1_follow_from_its_fits(tmp_path):
    """Commit db140f9 wrote this store. Never regenerate it."""
    store = Store(shutil.copytree(Path(__file__).with_name("format_1.zarr"), tmp_path / "s.zarr"))
    stored = load_dataset(store.path)
    assert store.count_statuses() == {"pending": 0, "done": 2, "unconverged": 0, "failed": 0}
    edges = np.array(store.schema.axes["y"].edges)
    for number in range(2):
        density = store.read_density(number)
        x, y = np.meshgrid(stored.x.values, edges, indexing="ij")
        levels = density.cdf({"x": x.ravel(), "y": y.ravel()})
        expected = np.diff(levels.reshape(-1, len(edges))) / np.diff(edges)
        np.testing.assert_allclose(stored.density[0, number], expected, rtol=1e-6, atol=1e-12)
        assert density.energy == stored.energy[0, number]
