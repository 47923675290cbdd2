"""Stores that follow their workflow: changed data, added draws, and rankings across x."""

import numpy as np
import pytest
from typer.testing import CliRunner

import fieldfit as ff
from fieldfit.cli import app
from fieldfit.store import maintenance
from fieldfit.sweep import cost, tasks
from sweeping import assert_same_results, open_with_xarray, run_sweep, write_table

SWEEP = {"prior.amplitude": [1, 3]}
BANDS = ["predictive", "lower", "upper"]


@pytest.fixture
def changed_table(tmp_path):
    """Fit three sites, and then change the values of `q` in their file."""
    table = write_table(tmp_path / "d.csv", site=["p", "q", "r"] * 40)
    run_sweep(tmp_path, group_by="site", sweep=SWEEP)
    table.loc[table.site == "q", "b"] += 1
    table.to_csv(tmp_path / "d.csv", index=False)
    return table


def test_update_refits_only_the_changed_datasets(tmp_path, changed_table):
    before, workflow = open_with_xarray(tmp_path / "out.zarr"), str(tmp_path / "workflow.yaml")
    with pytest.raises(ff.InputError, match=r"'q'.*'b' differ.*--update"):
        ff.run(workflow)
    preview = CliRunner().invoke(app, ["run", workflow, "--update", "--dry-run"])
    assert "6, of which 2 are still to make" in preview.output
    assert CliRunner().invoke(app, ["run", workflow, "--update"]).exit_code == 0
    after = open_with_xarray(ff.run(workflow).path)  # the new fingerprint is accepted
    assert after.sel(dataset=["p", "r"]).equals(before.sel(dataset=["p", "r"]))
    run_sweep(tmp_path, group_by="site", sweep=SWEEP, output="fresh.zarr")
    assert_same_results(tmp_path / "out.zarr", tmp_path / "fresh.zarr")


def test_update_leaves_no_run_of_the_old_data(tmp_path, changed_table):
    _, store = run_sweep(tmp_path, group_by="site", sweep={"prior.amplitude": [3]}, update=True)
    stored = open_with_xarray(store.path).sel(dataset="q", prior_amplitude=1)
    assert stored.status == "pending" and stored.density.isnull().all()


def test_interrupted_update_is_completed_by_a_plain_run(tmp_path, changed_table, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tasks, "fit_jobs", interrupt)
        run_sweep(tmp_path, group_by="site", sweep=SWEEP, update=True)
    for output in ("out.zarr", "fresh.zarr"):
        run_sweep(tmp_path, group_by="site", sweep=SWEEP, output=output)
    assert_same_results(tmp_path / "out.zarr", tmp_path / "fresh.zarr")


def test_draws_are_added_from_the_stored_fits_and_can_be_resumed(tmp_path, monkeypatch):
    write_table(tmp_path / "d.csv")
    monkeypatch.setitem(cost.MAX_BATCH_CELLS, "cpu", 1)
    fresh = open_with_xarray(
        run_sweep(tmp_path, sweep=SWEEP, draws=400, output="fresh.zarr")[0].path
    )
    before = open_with_xarray(run_sweep(tmp_path, sweep=SWEEP)[0].path)
    monkeypatch.delattr(tasks, "fit_jobs")
    amplitudes, tabulate_fits = [], maintenance.tabulate_fits

    def interrupt_second_call(arrays, fits, *args):
        amplitudes.extend(fit.settings.prior.amplitude for fit in fits)
        if len(amplitudes) == 2:
            raise KeyboardInterrupt
        return tabulate_fits(arrays, fits, *args)

    monkeypatch.setattr(maintenance, "tabulate_fits", interrupt_second_call)
    with pytest.raises(KeyboardInterrupt):
        run_sweep(tmp_path, sweep=SWEEP, draws=400)
    after = open_with_xarray(run_sweep(tmp_path, sweep=SWEEP, draws=400)[0].path)
    assert amplitudes == [1, 3, 3]
    assert after[["energy", "seconds", "status"]].equals(before[["energy", "seconds", "status"]])
    np.testing.assert_allclose(after[BANDS].to_dataarray(), fresh[BANDS].to_dataarray(), atol=0.05)
    assert (after.ess > 40).all()


def test_draws_can_be_raised_but_not_lowered(tmp_path):
    write_table(tmp_path / "d.csv")
    assert run_sweep(tmp_path, draws=16)[0].counts["unconverged"] == 1
    outcome, store = run_sweep(tmp_path, draws=600)
    assert (outcome.exit_status, store.read_scalar("message")[0]) == (0, "")
    with pytest.raises(ff.InputError, match="draws was 600 and is now 0"):
        run_sweep(tmp_path)


@pytest.mark.parametrize("folds", [None, 3])
def test_predictors_on_the_same_rows_are_ranked_together(tmp_path, folds):
    noise = np.random.default_rng(1).uniform(size=(3, 120))
    noise[1, 0] = noise[2, 1] = np.nan  # the same number of rows, but not the same rows
    write_table(tmp_path / "d.csv", noise=noise[0], first_gap=noise[1], second_gap=noise[2])
    sweep = {"x": [None, "noise", "a", "first_gap", "second_gap"]}
    with pytest.warns(ff.DataWarning, match="Dropped 1 row"):
        outcome, _ = run_sweep(tmp_path, sweep=sweep, bounds=None, grid=12, folds=folds)
    best = ff.open(outcome.path).best().set_index("x")
    assert sorted(best.index) == ["a", "first_gap", "second_gap"]
    assert best.lead["a"] > 0
