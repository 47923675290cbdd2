"""What a store holds after a crash, a power cut or damage, and how it is repaired."""

import os
import shutil
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import fieldfit as ff
from fieldfit.distributions.grid import OutputGridAxis
from fieldfit.store.maintenance import remove_unused_files, replace_axes
from fieldfit.store.reader import Store
from fieldfit.store.records import RunRecord
from fieldfit.store.scalar_table import ScalarTable
from storing import create_schema, create_store, list_files, load_dataset, resume_store, write_fits

CELL_COUNTS = pytest.mark.parametrize("cell_count", [32, 4096], ids=["shared", "unshared"])


class SimulatedCrash(BaseException):
    pass


@pytest.fixture(scope="module")
def fits():
    """Three fits with a point mass at 0."""
    values = np.random.default_rng(0).normal(0.5, 1, size=(3, 200)).clip(0)
    return [ff.fit({"v": row}, y="v", bounds={"v": (0, None)}, grid=24).result for row in values]


def create_axes(cell_count):
    return {"v": OutputGridAxis(np.linspace(0, 8, cell_count + 1))}


def create_filled_store(path, fits, cell_count=32):
    writer = create_store(path, create_schema(["p", "q", "r"], fits[0], create_axes(cell_count)))
    write_fits(writer, fits)
    return writer


@contextmanager
def crash_after(rename_count):
    """Fail every rename but the first `rename_count`, and yield a list of those that failed."""
    replace, counter, failed = os.replace, count(), []

    def replace_or_crash(source, target):
        if next(counter) >= rename_count:
            failed.append(target)
            raise SimulatedCrash
        replace(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", replace_or_crash)
        patch.setattr(os, "fsync", lambda descriptor: None)
        try:
            yield failed
        except SimulatedCrash:
            return


def iter_crashed_copies(path, operation, step):
    """Yield copies of a store on which `operation` crashed later and later, and then finished."""
    for rename_count in count(0, step):
        copy = shutil.copytree(path, path.with_name(f"{rename_count}.zarr"))
        with crash_after(rename_count) as failed:
            operation(copy)
        yield copy
        if not failed:
            return


@CELL_COUNTS
def test_everything_is_durable_before_it_is_declared(tmp_path, fits, monkeypatch, cell_count):
    """A power cut keeps only synced contents, and only the entries of synced directories."""
    synced_inodes, volatile_entries, declarations = set(), set(), []
    fsync, replace, mkdir = os.fsync, os.replace, os.mkdir

    def track_fsync(descriptor):
        inode = os.fstat(descriptor).st_ino
        entries = [entry for entry in list(volatile_entries) if entry[0] == inode]
        fsync(descriptor)
        synced_inodes.add(inode)
        volatile_entries.difference_update(entries)

    def track_replace(source, target):
        synced_inodes.remove(source.stat().st_ino)
        is_root = target.name == "zarr.json" and "s.zarr" in target.parent.name
        if is_root or (target.parent.name in ("status", "kept") and target.name != "zarr.json"):
            declarations.append((target.parent.name, set(volatile_entries)))
        replace(source, target)
        volatile_entries.add((target.parent.stat().st_ino, target.name))

    def track_mkdir(path, *arguments):
        mkdir(path, *arguments)
        volatile_entries.add((Path(path).parent.stat().st_ino, Path(path).name))

    for name, tracker in (("fsync", track_fsync), ("replace", track_replace)):
        monkeypatch.setattr(os, name, tracker)
    monkeypatch.setattr(os, "mkdir", track_mkdir)
    create_filled_store(tmp_path / "s.zarr", fits, cell_count)
    assert [name for name, _ in declarations][-3:] == ["s.zarr", "kept", "status"]
    assert not any(entries for _, entries in declarations) and not volatile_entries


def test_fsyncs_do_not_grow_with_a_batch_of_small_tables(tmp_path, fits, monkeypatch):
    writer = create_store(tmp_path / "s", create_schema(list(map(str, range(400))), fits[0]))
    write_fits(writer, fits[:1])
    calls = []
    monkeypatch.setattr(os, "fsync", calls.append)
    write_fits(writer, fits[:1], start=1)
    single_count = len(calls)
    write_fits(writer, fits * 100, start=2)
    assert len(calls) - single_count < single_count + 10
    assert Store(tmp_path / "s").count_statuses()["done"] == 302


def test_crash_while_writing_leaves_complete_or_pending_runs(tmp_path, fits):
    expected = load_dataset(create_filled_store(tmp_path / "expected.zarr", fits).path)
    create_store(tmp_path / "s.zarr", create_schema(["p", "q", "r"], fits[0], create_axes(32)))

    def write_runs(path):
        write_fits(resume_store(path), fits)

    for path in iter_crashed_copies(tmp_path / "s.zarr", write_runs, step=13):
        if Store(path).count_statuses()["pending"]:
            write_runs(path)
        xr.testing.assert_equal(load_dataset(path), expected)
        assert [Store(path).read_density(n).energy for n in range(3)] == [*expected.energy.values]
        assert sum(name.endswith(".pack") for name in list_files(path)) == 1


def test_crash_while_replacing_axes_leaves_the_old_or_the_new_store(tmp_path, fits):
    old = load_dataset(create_filled_store(tmp_path / "s.zarr", fits).path)
    new = load_dataset(create_filled_store(tmp_path / "new.zarr", fits, 4096).path)

    def change_axes(path):
        replace_axes(resume_store(path), create_axes(4096))

    sizes = set()
    for path in iter_crashed_copies(tmp_path / "s.zarr", change_axes, step=8):
        stored = load_dataset(path)
        sizes.add(stored.sizes["v"])
        xr.testing.assert_allclose(stored, old if stored.sizes["v"] == 32 else new, rtol=1e-12)
        change_axes(path)
        xr.testing.assert_allclose(load_dataset(path), new, rtol=1e-12)
        assert len(list_files(path)) == len(list_files(tmp_path / "new.zarr"))
    assert sizes == {32, 4096}


def test_crash_while_upgrading_format_1_loses_nothing(fixtures, tmp_path):
    original = shutil.copytree(fixtures / "sweeps/interrupted/out.zarr", tmp_path / "s.zarr")
    expected, field = load_dataset(original), Store(original).read_density(3).field
    versions = set()
    for path in iter_crashed_copies(original, resume_store, step=17):
        versions.add(Store(path).format_version)
        for _ in ("crashed", "resumed"):
            xr.testing.assert_equal(load_dataset(path)[list(expected)], expected)
            xr.testing.assert_equal(Store(path).read_density(3).field, field)
            resume_store(path)
        stored = load_dataset(path)
        assert ((stored.covered_mass > 0.9) == (stored.status != "pending")).all()
        assert not (path / "details/state").exists()
    assert versions == {1, 2}


def test_open_format_1_store_follows_its_upgrade(fixtures, tmp_path):
    path = shutil.copytree(fixtures / "sweeps/interrupted/out.zarr", tmp_path / "s.zarr")
    store = Store(path)
    energy = store.read_density(0).energy
    assert resume_store(path).schema.default_settings["correlation_time"] == 1
    assert store.read_density(0).energy == energy


@pytest.mark.parametrize("content", [None, b"", b'{"attributes": {"format_ver', bytes(64)])
def test_lost_root_is_restored(tmp_path, fits, content):
    path = create_filled_store(tmp_path / "s.zarr", fits).path
    expected = load_dataset(path)
    (path / "zarr.json").unlink() if content is None else (path / "zarr.json").write_bytes(content)
    assert ff.open(path).density("q").energy == fits[1].report.energy
    with pytest.raises(ff.InputError, match="Run its workflow again"):
        ff.open(path).dataset.load()
    resume_store(path)
    xr.testing.assert_identical(load_dataset(path), expected)


def test_format_1_store_without_a_root_can_be_overwritten(fixtures, tmp_path, fits):
    path = shutil.copytree(fixtures / "saved/default.zarr", tmp_path / "s.zarr")
    (path / "zarr.json").write_bytes(b"")
    with pytest.raises(ff.InputError, match="--overwrite"):
        ff.open(path)
    ff.save(ff.Density(fits[0]), path, overwrite=True)
    assert ff.open(path).density().energy == fits[0].report.energy


@CELL_COUNTS
@pytest.mark.parametrize("name", ["density", "atom_mass"])
def test_corrupt_table_is_restored_from_the_fits(tmp_path, fits, name, cell_count):
    path = create_filled_store(tmp_path / "s.zarr", fits, cell_count).path
    expected = load_dataset(path)
    next((path / name).glob("c.*")).write_bytes(b"corrupt")
    assert not resume_store(path).scalar_table.lost
    xr.testing.assert_allclose(load_dataset(path), expected, rtol=1e-12)


@CELL_COUNTS
def test_corrupt_fit_costs_one_run(tmp_path, fits, cell_count):
    path = create_filled_store(tmp_path / "s.zarr", fits, cell_count).path
    (pack,) = path.rglob("*.pack")
    content = bytearray(pack.read_bytes())
    content[len(content) // 2] ^= 1
    pack.write_bytes(content)
    assert resume_store(path).scalar_table.lost == [(1,)]
    stored = load_dataset(path)
    assert stored.status.values.tolist() == ["done", "pending", "done"]
    assert stored.density.isnull().all("v").values.tolist() == [False, True, False]


@CELL_COUNTS
def test_discarded_runs_lose_their_arrays_and_keep_their_scores(tmp_path, fits, cell_count):
    writer = create_filled_store(tmp_path / "s.zarr", fits, cell_count)
    writer.discard([(0,), (2,)])
    remove_unused_files(writer.path)
    stored = load_dataset(writer.path)
    for values in (stored.density.max("v"), stored.atom_mass[:, 0], stored.covered_mass):
        assert values.notnull().values.tolist() == [False, True, False]
    assert stored.energy.notnull().all() and Store(writer.path).read_density(1).rows == 200
    writer.discard([(1,)])
    remove_unused_files(writer.path)
    assert not list(writer.path.rglob("*.pack"))


def test_reassigned_dataset_starts_as_pending(tmp_path, fits):
    writer = create_store(tmp_path / "s.zarr", create_schema(["a/p", "b"], fits[0]))
    write_fits(writer, fits[:1])
    writer.record_batch([((1,), RunRecord.from_failure("unreadable"))])
    writer.flush()
    writer.schema.reassign_dataset("b", "b/p")
    table = ScalarTable(writer.schema, Store(writer.path))
    assert (table.scalars["status"].tolist(), table.lost) == (["done", "pending"], [])
