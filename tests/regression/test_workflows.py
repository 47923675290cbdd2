"""Regressions in stores, sweeps and the command line."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import fieldfit as ff
from fieldfit.cli import app
from fieldfit.sweep import cost


@pytest.fixture(autouse=True)
def run_in_driver(monkeypatch):
    """Make sweeps look too short for workers, which would not see `few_steps`."""
    monkeypatch.setattr(cost, "REGRESSION_CELLS", 1)


def invoke(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_saved_fit_answers_exactly_and_declares_its_rows(density, make_table, tmp_path):
    ff.save(density, store := tmp_path / "fit.zarr")
    results, table = ff.open(store), make_table(20, 1)
    np.testing.assert_array_equal(results.density().logpdf(table), density.logpdf(table))
    np.testing.assert_array_equal(results.mean(table).values[0], density.mean(table))
    assert "density" not in results.dataset
    assert results.dataset["log_evidence"].values.item() == density.log_evidence
    assert "holds the training rows" in invoke("status", store)
    table.to_csv(file := tmp_path / "new.csv", index=False)
    invoke("score", store, file, "-o", tmp_path / "scores.csv")
    scores = pd.read_csv(tmp_path / "scores.csv")["log_density"]
    np.testing.assert_allclose(scores, density.logpdf(table), rtol=1e-5)


def test_lattice_store_declares_no_rows(make_table, tmp_path):
    ff.save(ff.fit(make_table(50), y="y"), tmp_path / "fit.zarr")
    assert "training rows" not in invoke("status", tmp_path / "fit.zarr")


def test_sweep_ranks_both_kinds_by_folds(make_table, tmp_path, few_steps):
    table = make_table(120).assign(fold=np.arange(120) % 2)
    table.to_csv(tmp_path / "data.csv", index=False)
    columns = ["a", "b", "town"]
    workflow = {"data": str(tmp_path / "data.csv"), "y": "y", "folds": "fold"}
    workflow |= {"sweep": {"x": [columns, ["c"]]}, "output": str(tmp_path / "sweep.zarr")}
    results = ff.run(workflow, progress=False)
    halves = [table[table["fold"] == fold] for fold in (0, 1)]
    scores = [ff.fit(a, y="y", x=columns).logpdf(b) for a, b in (halves, halves[::-1])]
    assert results.best()["cv_log_likelihood"].item() == pytest.approx(np.mean(scores), abs=1e-3)
    assert results.density().x == tuple(columns) and "density" in results.dataset
    seconds = results.table()["seconds"]
    assert ff.run(workflow, progress=False).table()["seconds"].equals(seconds)
    results.report(tmp_path / "report.html")
    assert "holds the training rows" in (tmp_path / "report.html").read_text()


def test_grouped_classifiers_are_stored_and_scored(make_table, tmp_path, few_steps):
    table = make_table(120).assign(site=lambda t: np.where(t["c"] > 0, "n", "s"))
    table.to_csv(file := tmp_path / "data.csv", index=False)
    workflow = {"data": str(file), "y": "town", "x": "y", "group_by": "site"}
    results = ff.run(workflow, output=tmp_path / "sites.zarr", progress=False)
    invoke("score", results.path, file, "-o", tmp_path / "scores.csv")
    north = table[table["site"] == "n"]
    expected = ff.fit(north, y="town", x="y").logpdf(north)
    scores = pd.read_csv(tmp_path / "scores.csv")["log_density"]
    np.testing.assert_allclose(scores[north.index], expected, atol=1e-3)
    assert results.plot("n").axes[1].get_ylabel() == "probability of town"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draws": 100}, "draws=100 cannot be combined"),
        ({"sweep": {"resolution": [0, 0.1]}}, "resolution cannot be swept"),
        ({"sweep": {"categorical": [[], ["a"]]}}, "categorical cannot be swept"),
    ],
)
def test_invalid_workflow_is_refused_by_name(make_table, tmp_path, options, message):
    workflow = {"data": make_table(20), "y": "y", "x": ["a", "town"]} | options
    with pytest.raises(ff.InputError, match=message):
        ff.run(workflow, output=tmp_path / "sweep.zarr")
