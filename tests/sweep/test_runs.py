"""A sweep stores what `ff.fit` returns."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fieldfit as ff
from fieldfit.analysis import rank
from fieldfit.sweep import preview
from fieldfit.sweep.cluster.config import load_cluster
from fieldfit.sweep.folds import Fold, FoldColumns, Folds
from fieldfit.sweep.run import preview_workflow
from fieldfit.sweep.workflow import load_workflow
from sweeping import SETTINGS, open_with_xarray, run_sweep, write_table, write_workflow

LENGTHS = {"prior.length": [0.02, 0.4, 8]}


def fit_table(table, length=0.3, **overrides):
    return ff.fit(table, **SETTINGS | {"prior": SETTINGS["prior"] | {"length": length}} | overrides)


def test_runs_equal_fits(tmp_path):
    tables = {name: write_table(tmp_path / f"{name}.csv", seed) for seed, name in enumerate("pq")}
    outcome, store = run_sweep(tmp_path, sweep=LENGTHS, tolerance=1e-9)
    stored = open_with_xarray(store.path)
    assert outcome.exit_status == 0
    assert stored.density.dims == ("dataset", "prior_length", "a", "b")
    np.testing.assert_allclose(stored.b, np.arange(-5.5, 6))
    for number, run in store.read_runs().iterrows():
        expected = fit_table(tables[run.dataset], run.prior_length, tolerance=1e-9)
        stored_run = stored.sel(dataset=run.dataset, prior_length=run.prior_length)
        assert (stored_run.status, stored_run.rows, stored_run.device) == (
            "done",
            120,
            expected.device,
        )
        assert stored_run.energy == pytest.approx(expected.energy, abs=1e-7)
        assert stored_run.log_evidence == pytest.approx(expected.log_evidence, abs=0.05)
        centres = {"a": stored.a.values[:, None], "b": stored.b.values}
        np.testing.assert_allclose(
            stored_run.density.values.ravel(), expected.pdf(centres), atol=1e-5
        )
        np.testing.assert_allclose(
            store.read_density(number).pdf(centres), stored_run.density.values.ravel()
        )


@pytest.mark.parametrize("folds", [{"blocks": 3}, "fold"])
def test_cross_validation_equals_fitting_the_folds(tmp_path, folds):
    rows = np.arange(100)
    table = write_table(tmp_path / "d.csv", row_count=100, fold=rows % 7 // 2, w=1 + rows % 5)
    _, store = run_sweep(tmp_path, folds=folds, weights="w", sweep=LENGTHS, tolerance=1e-9)
    parts = (
        [rows[table.fold == n] for n in range(4)] if folds == "fold" else np.array_split(rows, 3)
    )
    for _, run in store.read_runs().iterrows():
        scores = np.empty(100)
        for held_out in parts:
            training_fit = fit_table(
                table.drop(held_out), run.prior_length, weights="w", tolerance=1e-9
            )
            scores[held_out] = training_fit.logpdf(table.iloc[held_out])
        assert run.cv_log_likelihood == pytest.approx(np.average(scores, weights=table.w), abs=1e-5)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.sampled_from(["random", "blocks"]),
    st.integers(2, 6),
    st.lists(st.integers(0, 30), min_size=1, max_size=4),
    st.sampled_from([None, "n"]),
)
def test_folds_hold_out_each_observation_once(kind, count, sizes, counts):
    observed = np.arange(sum(sizes)) * 1.25 if counts else np.ones(sum(sizes))
    parts = np.split(np.arange(len(observed)), np.cumsum(sizes)[:-1])
    chunks = [{"row": part, "n": observed[part]} for part in parts]
    held_out = np.zeros((2, count, len(observed)))
    for is_held_out, number in np.ndindex(2, count):
        fold = Fold(Folds(kind, count), number, len(observed), (), FoldColumns(counts))
        for chunk in fold.iter_chunks(lambda: chunks, bool(is_held_out)):
            held_out[is_held_out, number, chunk["row"]] = chunk["n"]
    np.testing.assert_allclose(held_out[1].sum(axis=0), observed)
    np.testing.assert_allclose(held_out.sum(axis=0), np.tile(observed, (count, 1)))
    assert counts or np.ptp(held_out[1].sum(axis=1)) <= 1


def test_free_settings_share_axes_and_are_stored(tmp_path):
    for scale in (1, 30):
        values = scale * np.random.default_rng(0).normal(size=300)
        pd.DataFrame({"energy": values}).to_csv(tmp_path / f"{scale}.csv", index=False)
    _, store = run_sweep(tmp_path, **dict.fromkeys(("x", "bounds", "grid", "prior")), y="energy")
    stored = open_with_xarray(store.path)
    assert stored.density.dims == ("dataset", "energy_axis")
    np.testing.assert_allclose(stored.density.integrate("energy_axis"), 1, atol=0.01)
    assert stored.prior_amplitude[1] == store.read_density(1).chosen["prior.amplitude"]


@pytest.mark.parametrize(
    ("sweep", "comparison_group_count"),
    [
        ({"y": ["b", "c"], "x": ["a", None]}, 2),
        ({"bounds.b": [[-9, 9], [-8, 8], [-1, 9], [-9, 1]]}, 3),
        ({"correlation_time": [1, 2]}, 2),
        ({"grid": [8, 12], "periodic.a": [[0, 1], [0, 0.5]]}, 1),
    ],
)
def test_only_runs_on_the_same_rows_are_ranked(tmp_path, sweep, comparison_group_count):
    write_table(tmp_path / "d.csv", c=np.random.default_rng(1).normal(size=120))
    outcome, store = run_sweep(tmp_path, sweep=sweep, bounds=None, grid=8, outside="drop")
    assert outcome.exit_status == 0
    assert len(rank.select_best_runs(store.read_runs())) == comparison_group_count
    open_with_xarray(store.path)


def test_keep_best_follows_the_best_run(tmp_path):
    table = write_table(tmp_path / "d.csv")
    assert (
        fit_table(table, 0.4).log_evidence
        > fit_table(table, 8).log_evidence
        > fit_table(table, 99).log_evidence
    )
    for lengths, kept in (([99, 8], [False, True]), ([0.4], [False, False, True])):
        _, store = run_sweep(tmp_path, keep="best", sweep={"prior.length": lengths})
        assert open_with_xarray(store.path).density.notnull().all(["a", "b"]).values.tolist() == [
            kept
        ]
    assert store.read_density(2).energy == pytest.approx(fit_table(table, 0.4).energy, abs=2e-4)
    with pytest.raises(ff.InputError, match="keep: best"):
        store.read_density(1)


def test_keep_none_stores_scores_only(tmp_path):
    write_table(tmp_path / "d.csv")
    stored = open_with_xarray(run_sweep(tmp_path, keep="none", sweep=LENGTHS)[0].path)
    assert stored.density.isnull().all() and stored.log_evidence.notnull().all()


def test_draws_store_a_band_and_diagnostics(tmp_path):
    write_table(tmp_path / "d.csv")
    stored = open_with_xarray(run_sweep(tmp_path, draws=1000)[0].path).squeeze()
    assert stored.status == "done" and stored.r_hat < 1.1 and stored.ess > 100
    assert ((stored.lower < stored.predictive) & (stored.predictive < stored.upper)).all()
    np.testing.assert_allclose(stored.predictive.sum("b"), 1)


def test_chains_that_have_not_mixed_are_unconverged(tmp_path):
    write_table(tmp_path / "d.csv")
    outcome, store = run_sweep(tmp_path, draws=16)
    assert (outcome.exit_status, outcome.counts["unconverged"]) == (1, 1)
    assert "draws" in store.read_scalar("message")[0]


def test_dry_run_counts_and_writes_nothing(tmp_path):
    write_table(tmp_path / "d.csv")
    run_sweep(tmp_path, sweep={"prior.length": [8]})
    workflow = load_workflow(write_workflow(tmp_path, sweep=LENGTHS))
    before = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    assert "3, of which 2 are still to make" in preview_workflow(workflow, load_cluster(None))
    assert {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")} == before


def test_dry_run_scales_the_time_of_a_sample(tmp_path, monkeypatch):
    write_table(tmp_path / "d.csv")
    clock = [0.0]

    def take_two_seconds_a_run(task):
        clock[0] += 2 * len(task.runs)

    monkeypatch.setattr(preview.BatchTask, "__call__", take_two_seconds_a_run)
    monkeypatch.setattr(preview, "time", SimpleNamespace(process_time=lambda: clock[0]))
    workflow = load_workflow(write_workflow(tmp_path, sweep={"seed": {"linear": [1, 6000, 6000]}}))
    cluster = load_cluster({"kind": "slurm", "device": "cpu", "workers": 10})
    assert "Time:     about 20 min" in preview_workflow(workflow, cluster)


def test_small_job_does_not_import_dask(tmp_path):
    write_table(tmp_path / "d.csv")
    script = f"""
import sys
from fieldfit.sweep.run import execute_workflow, load_cluster, load_workflow
outcome = execute_workflow(load_workflow({str(write_workflow(tmp_path))!r}), load_cluster(None))
print(outcome.exit_status, sorted({{"dask", "distributed", "xarray"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "0 []\n"
