"""Resuming a sweep: which runs are kept, repeated and added, and which changes are refused."""

import errno
import os
import shutil

import numpy as np
import pytest

from fieldfit.errors import DataWarning, InputError
from fieldfit.store.locking import is_being_written, lock_store
from fieldfit.store.reader import Store
from fieldfit.sweep import cost, tasks, validation
from fieldfit.sweep.interrupts import SweepAbortedError
from sweeping import SETTINGS, assert_same_results, open_with_xarray, run_sweep, write_table

SWEEP = {"prior.amplitude": [1, 2, 3, 4]}


@pytest.fixture(autouse=True)
def table(tmp_path):
    return write_table(tmp_path / "d.csv")


class FitSpy(list):
    """The amplitude of each fit that is executed. `before` is called first with each batch's."""

    def before(self, amplitudes):
        pass


@pytest.fixture
def fit_spy(monkeypatch):
    spy, fit_jobs = FitSpy(), tasks.fit_jobs

    def record_fits(jobs, *args, **kwargs):
        amplitudes = [settings.prior.amplitude for _, settings in jobs]
        spy.before(amplitudes)
        spy.extend(amplitudes)
        return fit_jobs(jobs, *args, **kwargs)

    monkeypatch.setattr(tasks, "fit_jobs", record_fits)
    return spy


@pytest.fixture
def single_run_batches(monkeypatch):
    monkeypatch.setitem(cost.MAX_BATCH_CELLS, "cpu", 1)


def test_new_values_and_files_extend_the_store(tmp_path, fit_spy):
    before = open_with_xarray(run_sweep(tmp_path, sweep=SWEEP)[0].path)
    fit_spy.clear()
    run_sweep(tmp_path, sweep=SWEEP, solver="newton")  # a default, written out
    assert fit_spy == []
    write_table(tmp_path / "more/d.csv", seed=1)
    outcome, store = run_sweep(tmp_path, data="**/*.csv", sweep={"prior.amplitude": [0.5, 2.0]})
    after = open_with_xarray(store.path)
    assert sorted(fit_spy) == [0.5, 0.5, 2]
    assert outcome.exit_status == 0
    assert after.dataset.values.tolist() == ["d", "more/d"]
    assert after.prior_amplitude.values.tolist() == [1, 2, 3, 4, 0.5]
    assert (after.status == "done").values.tolist() == [[1, 1, 1, 1, 1], [0, 1, 0, 0, 1]]
    np.testing.assert_array_equal(after.density[:1, :4], before.density)


def test_a_new_group_in_the_same_file_extends_the_store(tmp_path, table, fit_spy):
    table["site"] = ["p", "q", "r"] * 40
    for sites in ("pq", "pqr"):
        table[table.site.isin(list(sites))].to_csv(tmp_path / "d.csv", index=False)
        outcome, _ = run_sweep(tmp_path, group_by="site")
    assert outcome.counts["done"] == len(fit_spy) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": {"a": 7, "b": 13}}, r"grid\.b was 12 and is now 13"),
        ({"prior": SETTINGS["prior"] | {"length": 1}}, r"prior\.length was 0\.3 and is now 1"),
        ({"folds": 3}, "folds was None and is now 3"),
        ({"sweep": {"seed": [1]}}, "swept settings"),
        ({}, "values of 'b' differ"),
    ],
)
def test_other_changes_are_refused_unless_overwriting(tmp_path, table, change, message):
    before = open_with_xarray(run_sweep(tmp_path, sweep=SWEEP)[0].path)
    if not change:
        table.assign(b=-table.b).to_csv(tmp_path / "d.csv", index=False)
    with pytest.raises(InputError, match=message):
        run_sweep(tmp_path, **{"sweep": SWEEP} | change)
    assert open_with_xarray(tmp_path / "out.zarr").identical(before)
    outcome, _ = run_sweep(tmp_path, overwrite=True, **{"sweep": SWEEP} | change)
    assert outcome.exit_status == 0 and not open_with_xarray(outcome.path).equals(before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": "e.csv"}, "Did you mean 'd.csv'"),
        ({"folds": "a", "group_by": "a"}, "fewer than two values"),
        ({"counts": "n"}, "no column 'n'"),
        ({"bounds": {"b": [0, 1]}}, "leaves out"),
        ({"cluster": {"device": "gpu"}}, "device='gpu'"),
    ],
)
def test_invalid_input_creates_and_overwrites_no_store(tmp_path, change, message):
    if "cluster" in change and shutil.which("nvidia-smi"):
        pytest.skip("needs a machine without a GPU")
    with pytest.raises(InputError, match=message):
        run_sweep(tmp_path, output="new/out.zarr", **change)
    assert {file.name for file in tmp_path.iterdir()} == {"d.csv", "workflow.yaml"}
    run_sweep(tmp_path)
    with pytest.raises(InputError, match=message):
        run_sweep(tmp_path, overwrite=True, **change)
    assert Store(tmp_path / "out.zarr").count_statuses()["done"] == 1


def test_overwrite_refuses_other_files(tmp_path, table):
    table.to_xarray().to_zarr(tmp_path / "foreign.zarr", consolidated=False)
    before = set(tmp_path.rglob("*"))
    for output in ("foreign.zarr", "d.csv", "."):
        with pytest.raises(InputError, match="never overwritten"):
            run_sweep(tmp_path, output=output, overwrite=True)
    assert before <= set(tmp_path.rglob("*"))


def test_a_second_driver_is_refused(tmp_path):
    with lock_store(tmp_path / "out.zarr"), pytest.raises(InputError, match="Another process"):
        assert is_being_written(tmp_path / "out.zarr")
        run_sweep(tmp_path)
    assert not is_being_written(tmp_path / "out.zarr")


@pytest.mark.parametrize("is_lost", [True, False])
@pytest.mark.parametrize(
    ("chunk", "redone"),
    [
        ("density/c.0.0.0.0", []),  # tabulated again from the stored fits
        ("energy/c.0.0", [1, 2, 3, 4]),
        ("status/c.0.0", [1, 2, 3, 4]),
    ],
)
def test_lost_and_damaged_chunks_are_redone(
    tmp_path, single_run_batches, fit_spy, chunk, redone, is_lost
):
    path = run_sweep(tmp_path, sweep=SWEEP)[0].path
    shutil.copytree(path, tmp_path / "intact.zarr")
    content = bytearray((path / chunk).read_bytes())
    content[20] ^= 1
    (path / chunk).unlink() if is_lost else (path / chunk).write_bytes(content)
    fit_spy.clear()
    run_sweep(tmp_path, sweep=SWEEP)
    assert fit_spy == redone
    assert_same_results(path, tmp_path / "intact.zarr")


def test_invalid_file_fails_only_its_runs_until_it_is_corrected(tmp_path, fit_spy, capsys):
    (tmp_path / "e.csv").write_text("a,b\n0.5,high\n")
    outcome, store = run_sweep(tmp_path, sweep=SWEEP)
    assert (outcome.exit_status, outcome.counts["done"], outcome.counts["failed"]) == (1, 4, 4)
    assert "'high'" in store.read_scalar("message")[1, 0]
    assert "e (prior.amplitude=1) failed" in capsys.readouterr().err
    write_table(tmp_path / "e.csv")
    outcome, store = run_sweep(tmp_path, sweep=SWEEP)
    assert (outcome.exit_status, len(fit_spy)) == (0, 8)
    assert set(store.read_scalar("message").ravel()) == {""}


def test_file_that_becomes_unreadable_keeps_its_finished_runs(tmp_path):
    for name in "de":
        write_table(tmp_path / f"{name}.csv", site="p")
    run_sweep(tmp_path, group_by="site")
    (tmp_path / "e.csv").write_text("")
    with pytest.warns(DataWarning, match="e.csv can no longer be read"):
        _, store = run_sweep(tmp_path, group_by="site")
    assert (store.schema.datasets, store.count_statuses()["done"]) == (["d/p", "e/p"], 2)


def test_a_dataset_beyond_the_axes_extends_them(tmp_path, table):
    run_sweep(tmp_path, bounds=None)
    table.assign(b=table.b + 50).to_csv(tmp_path / "far.csv", index=False)
    _, store = run_sweep(tmp_path, bounds=None)
    assert (store.read_scalar("covered_mass") > 0.99).all()
    near, far = (store.read_density(number).quantile(0.5, {"a": [0.5]}) for number in range(2))
    np.testing.assert_allclose(far - near, 50, atol=0.05)


def test_exception_fails_only_its_run_and_memory_error_splits_the_batch(tmp_path, fit_spy):
    def before(amplitudes):
        if len(amplitudes) > 2:
            raise MemoryError
        if 3 in amplitudes:
            raise ZeroDivisionError("by design")

    fit_spy.before = before
    _, store = run_sweep(tmp_path, sweep=SWEEP)
    assert store.read_scalar("status").tolist() == [["done", "done", "failed", "done"]]
    assert store.read_scalar("message")[0, 2] == "ZeroDivisionError: by design"


def test_the_step_limit_is_a_status(tmp_path):
    outcome, store = run_sweep(tmp_path, solver="gradient", sweep={"max_steps": [1]})
    assert (outcome.exit_status, outcome.counts["unconverged"]) == (1, 1)
    assert "max_steps" in store.read_scalar("message")[0, 0]


def test_an_interrupt_loses_nothing(tmp_path, single_run_batches, fit_spy):
    def before(amplitudes):
        if 3 in amplitudes:
            del fit_spy.before
            raise KeyboardInterrupt

    fit_spy.before = before
    with pytest.raises(KeyboardInterrupt):
        run_sweep(tmp_path, sweep=SWEEP)
    assert run_sweep(tmp_path, sweep=SWEEP)[0].exit_status == 0
    assert fit_spy == [1, 2, 3, 4]


@pytest.mark.parametrize("allowed_write_count", [0, 1, 2, 7, 14, 16, 19, 25])
def test_full_disk_aborts_the_sweep_at_any_write(
    tmp_path, monkeypatch, single_run_batches, allowed_write_count
):
    allowed_writes, replace = iter(range(allowed_write_count)), os.replace

    def replace_until_full(source, target):
        if "out.zarr" in target.parts[:-1] and next(allowed_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(SweepAbortedError, match="No space left"):
        patch.setattr(os, "replace", replace_until_full)
        run_sweep(tmp_path, sweep=SWEEP)
    stopped = open_with_xarray(tmp_path / "out.zarr")
    assert set(stopped.status.values.ravel()) <= {"done", "pending"}
    assert (stopped.energy.notnull() | (stopped.status == "pending")).all()
    run_sweep(tmp_path, sweep=SWEEP)
    run_sweep(tmp_path, sweep=SWEEP, output="uninterrupted.zarr")
    assert_same_results(tmp_path / "out.zarr", tmp_path / "uninterrupted.zarr")


def test_copied_file_is_fitted_as_it_was_validated(tmp_path, single_run_batches, fit_spy):
    write_table(tmp_path / "e.csv")
    fit_spy.before = lambda _: write_table(tmp_path / "e.csv", row_count=50)
    _, store = run_sweep(tmp_path)
    assert store.read_scalar("rows").tolist() == [120, 120]


def test_file_that_changes_while_it_is_read_in_place_is_not_fitted(
    tmp_path, table, monkeypatch, single_run_batches, fit_spy
):
    monkeypatch.setattr(validation, "MIN_IN_PLACE_BYTES", 0)
    for name in "de":
        table.to_parquet(tmp_path / f"{name}.parquet")
    fit_spy.before = lambda _: table[:50].to_parquet(tmp_path / "e.parquet")
    _, store = run_sweep(tmp_path, data="*.parquet")
    assert store.read_scalar("status").tolist() == ["done", "failed"]
    assert "changed while" in store.read_scalar("message")[1]
