"""A dataset is its file and its group, whatever the history of the store."""

import hashlib

import numpy as np
import pytest

import fieldfit as ff
from fieldfit.sweep import plan
from sweeping import open_with_xarray, run_sweep, write_table

SITES = ["p", "q"] * 60


def get_identities(store):
    """Return the file and the group of each dataset, with its status."""
    statuses = zip(store.schema.datasets, store.read_scalar("status"), strict=True)
    fingerprints = store.fingerprints
    return {(fingerprints[n]["origin"], fingerprints[n]["group"]): status for n, status in statuses}


@pytest.mark.parametrize("data", ["*.csv", "y2.csv"], ids=["added", "replaced"])
def test_new_file_with_the_same_groups_extends_the_store(tmp_path, data):
    write_table(tmp_path / "y1.csv", site=SITES)
    first_energies = run_sweep(tmp_path, group_by="site")[1].read_scalar("energy")
    write_table(tmp_path / "y2.csv", seed=1, site=SITES)
    _, store = run_sweep(tmp_path, data=data, group_by="site")
    _, alone = run_sweep(tmp_path, data="y2.csv", group_by="site", output="alone.zarr")
    assert store.schema.datasets == ["p", "q", "y2/p", "y2/q"]
    assert get_identities(store) == {(f, g): "done" for f in ("y1.csv", "y2.csv") for g in "pq"}
    expected = [*first_energies, *alone.read_scalar("energy")]
    np.testing.assert_allclose(store.read_scalar("energy"), expected, atol=2e-4)


@pytest.mark.parametrize("group_by", [None, "site"])
def test_moved_file_keeps_its_runs(tmp_path, group_by):
    write_table(tmp_path / "old/d.csv", site=SITES)
    before = open_with_xarray(run_sweep(tmp_path, data="old/d.csv", group_by=group_by)[0].path)
    (tmp_path / "old").rename(tmp_path / "new")
    _, store = run_sweep(tmp_path, data="new/d.csv", group_by=group_by)
    assert open_with_xarray(store.path).equals(before)
    assert {origin for origin, _ in get_identities(store)} == {"new/d.csv"}


def test_failure_of_a_grouped_file_disappears_when_it_is_corrected(tmp_path):
    write_table(tmp_path / "d.csv", site=SITES)
    (tmp_path / "e.csv").write_text("a,b,site\n0.5,high,p\n")
    assert run_sweep(tmp_path, group_by="site")[0].counts["failed"] == 1
    write_table(tmp_path / "e.csv", site=SITES)
    _, store = run_sweep(tmp_path, group_by="site")
    assert get_identities(store) == {(f, g): "done" for f in ("d.csv", "e.csv") for g in "pq"}
    assert set(store.read_scalar("message")) == {""}


def test_failure_of_a_mistyped_group_disappears_with_the_group(tmp_path):
    table = write_table(tmp_path / "d.csv", site=SITES)
    with (tmp_path / "d.csv").open("a") as file:
        file.write("0.5,99,pp\n")
    assert run_sweep(tmp_path, group_by="site")[0].counts["failed"] == 1
    table.to_csv(tmp_path / "d.csv", index=False)
    outcome, store = run_sweep(tmp_path, group_by="site")
    assert (outcome.exit_status, store.count_statuses()["failed"]) == (0, 0)


def test_failed_file_keeps_its_index_when_its_short_name_changes(tmp_path):
    write_table(tmp_path / "d.csv")
    (tmp_path / "e.csv").write_text("a,b\n0.5,high\n")
    run_sweep(tmp_path, data="**/*.csv")
    for file in ("e.csv", "more/e.csv"):
        write_table(tmp_path / file, seed=len(file))
    _, store = run_sweep(tmp_path, data="**/*.csv")
    assert get_identities(store) == {(f, ""): "done" for f in ("d.csv", "e.csv", "more/e.csv")}


def test_axes_are_extended_and_refined_for_new_datasets(tmp_path):
    rng = np.random.default_rng(0)
    for name, mean, scale in (("first", 0, 1), ("shifted", 50, 1), ("narrow", 0, 0.002)):
        np.save(tmp_path / f"{name}.npy", rng.normal(mean, scale, 300))
        results = ff.run({"data": str(tmp_path / "*.npy"), "y": "y"}, output=tmp_path / "out.zarr")
    stored = open_with_xarray(results.path).density
    np.testing.assert_allclose(stored.integrate("y"), 1, atol=0.03)
    for name, mean in (("first", 0), ("shifted", 50), ("narrow", 0)):
        assert stored.sel(dataset=name).max() > 0.8 * results.density(name).pdf([mean])[0]


def test_new_dataset_with_dates_on_an_axis_of_numbers_is_refused(tmp_path):
    write_table(tmp_path / "d.csv")
    before = open_with_xarray(run_sweep(tmp_path, bounds=None)[0].path)
    write_table(tmp_path / "e.csv", a=[f"{1900 + n}-01-01" for n in range(120)])
    with pytest.raises(ff.InputError, match="'a' holds numbers in the store and dates"):
        run_sweep(tmp_path, bounds=None)
    assert open_with_xarray(tmp_path / "out.zarr").identical(before)


def test_store_that_spells_whole_floats_as_format_1_does_is_resumed(tmp_path, monkeypatch):
    table = write_table(tmp_path / "d.csv", site=7.0, part=[1.0, 2.0, 2.5] * 40)
    table.to_parquet(tmp_path / "d.parquet")
    keys = {"data": "d.parquet", "group_by": "site", "folds": "part"}
    part_hash = hashlib.sha256(b"1.0\x002.0\x002.5\x00" * 40).hexdigest()[:32]

    def create_old_fingerprint(entry, create_fingerprint=plan.create_fingerprint):
        new = create_fingerprint(entry)
        return new | {"group": "7.0", "columns": new["columns"] | {"part": part_hash}}

    with monkeypatch.context() as patch:
        patch.setattr(plan, "create_fingerprint", create_old_fingerprint)
        before = open_with_xarray(run_sweep(tmp_path, **keys)[0].path)
    assert open_with_xarray(run_sweep(tmp_path, **keys)[0].path).equals(before)
