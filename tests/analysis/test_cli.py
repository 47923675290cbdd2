import csv
import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fieldfit as ff
from fieldfit.analysis.csv_output import write_csv
from fieldfit.sweep.interrupts import SweepAbortedError


@pytest.fixture
def file(tmp_path, table, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table[:150].to_csv("west.csv", index=False)
    return tmp_path / "west.csv"


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-c", "import fieldfit.cli as c; c.main(['-h'])"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in process.stdout for name in ("fit", "run", "status", "score", "report"))
    assert not {"numpy", "pydantic", "rich"} & set(process.stderr.split())


def test_fit_prints_hyperparameters_and_matches_python(file, command):
    status, stdout, _ = command(
        "fit", file, "-y", "b", "-x", "a", "--set", "grid=12", "-o", "f.zarr"
    )
    density = ff.fit(file, y="b", x="a", grid=12)
    assert status == 0
    assert "p(b | a)" in stdout
    assert f"amplitude {density.chosen['prior.amplitude']:.3g}" in stdout
    assert ff.open("f.zarr").density().energy == pytest.approx(density.energy, abs=1e-3)


def test_fit_without_output_leaves_nothing_and_fails_if_unconverged(file, command):
    sets = ["--set", "max_steps=1", "--set", "solver=gradient"]
    status, stdout, _ = command("fit", file, "-y", "b", *sets)
    assert (status, "did not converge" in stdout) == (1, True)
    assert list(file.parent.iterdir()) == [file]


def test_score_warns_of_an_unconverged_fit(file, command, tmp_path):
    sets, store = ["--set", "max_steps=1", "--set", "solver=gradient"], tmp_path / "short.zarr"
    command("fit", file, "-y", "b", *sets, "-o", store)
    assert "did not converge" in command("score", store, file)[2]


def test_run_prints_best_runs_and_sets_exit_status(results, command, tmp_path):
    workflow, store = results.path.with_name("workflow.yaml"), tmp_path / "again.zarr"
    arguments = ["run", workflow, "--set", "prior.amplitude=3", "--set", "folds=null", "-o", store]
    status, stdout, _ = command(*arguments, "--dry-run")
    assert (status, "Runs:" in stdout, store.exists()) == (0, True, False)
    status, stdout, stderr = command(*arguments)
    assert status == 1
    assert [line.split()[0] for line in stdout.splitlines()] == ["dataset", "east", "west", "Saved"]
    assert "6 done, 3 failed" in stderr


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt(), 130), (SweepAbortedError("Full."), 1)]
)
def test_aborted_sweep_sets_exit_status(file, command, monkeypatch, error, status):
    def execute(*_, **__):
        raise error

    monkeypatch.setattr("fieldfit.sweep.run.execute_workflow", execute)
    exit_info, stdout, stderr = command("fit", file, "-y", "b")
    assert (exit_info, stdout, stderr.count("\n")) == (status, "", 1)


def test_status_counts_runs_and_groups_failures(results, command):
    counts = {"pending": 0, "done": 18, "unconverged": 0, "failed": 9}
    assert json.loads(command("status", results.path, "--json")[1]) == counts
    stdout = command("status", results.path)[1]
    assert "9 failed: broken (" in stdout
    assert stdout.count("bounds[") == 1


def test_status_groups_unconverged_runs(sweep, command):
    results = sweep(sweep={"max_steps": [2, 3, 4]}, solver="gradient")
    assert results.table()["message"].nunique() == 3
    assert command("status", results.path)[1].count("step limit") == 1


@pytest.mark.filterwarnings("ignore:The best")
def test_best_as_strict_json(sweep, command):
    results = sweep(sweep={"prior.length": [0.01, 0.3]})
    _, stdout, stderr = command("best", results.path, "--json")
    (row,) = json.loads(stdout, parse_constant=pytest.fail)
    assert row["log_evidence"] == results.table()["log_evidence"].max()
    assert row["cv_log_likelihood"] is None
    assert stderr.startswith("Warning: The best prior.length")


def test_score_gives_each_row_its_own_groups_density(results, table, command, tmp_path):
    rows = table.sample(frac=1, random_state=0).assign(code="007", note='a "b", c')
    rows.iloc[0, 1] = np.nan
    rows.to_csv(tmp_path / "rows.csv", index=False)
    status, stdout, stderr = command("score", results.path, tmp_path / "rows.csv")
    scored = pd.read_csv(io.StringIO(stdout), dtype={"code": str}).set_index(rows.index)
    assert (status, "150 rows got no score" in stderr) == (0, True)
    pd.testing.assert_frame_equal(scored.drop(columns="log_density"), rows)
    for site, own in scored.groupby("site"):
        expected = np.nan if site == "broken" else results.density(site).logpdf(own)
        np.testing.assert_allclose(own["log_density"], expected)


def test_score_with_a_chosen_run_keeps_earlier_scores(results, file, command):
    command("score", results.path, file, "-o", "once.csv")
    chosen = ["--dataset", "east", "--set", "prior.length=20"]
    assert command("score", results.path, "once.csv", "-o", "twice.csv", *chosen)[:2] == (0, "")
    once, twice = pd.read_csv("once.csv"), pd.read_csv("twice.csv")
    np.testing.assert_allclose(twice["former_log_density"], once["log_density"])
    expected = results.density("east", prior_length=20).logpdf(file)
    np.testing.assert_allclose(twice["log_density"], expected)


def test_score_of_a_typed_file(results, table, command, tmp_path):
    rows = table[:3].astype({"site": "category"}).assign(day=pd.Timestamp("2020-01-02"), ok=True)
    rows.assign(mixed=[[1], [2, 3], None]).to_parquet(tmp_path / "rows.parquet")
    scored = pd.read_csv(io.StringIO(command("score", results.path, tmp_path / "rows.parquet")[1]))
    assert pd.to_datetime(scored["day"]).tolist() == rows["day"].tolist()
    np.testing.assert_allclose(scored["log_density"], results.density("west").logpdf(rows))


@given(st.lists(st.text('=+-@1.e,"\n\r\t a東', max_size=4), min_size=1, max_size=4))
def test_csv_keeps_text_and_starts_no_formula(texts):
    file = io.BytesIO()
    write_csv([pd.DataFrame([[*texts, "-1.5e3"]], columns=[*texts, "n"])], file)
    header, cells = csv.reader(io.StringIO(file.getvalue().decode(), newline=""))
    assert cells[-1] == "-1.5e3"
    for text, cell in zip(texts * 2, header[:-1] + cells[:-1], strict=True):
        assert cell in (text, f"'{text}")
        assert not cell.startswith(("=", "@", "-a", "+a", "-1+", "\t", "\r"))


def test_hostile_names_stay_text(hostile_names, command, tmp_path):
    results, rows = hostile_names
    stdout = command("best", results.path)[1]
    assert all(name in stdout for name in ("<script>", "東京", "$\\frac$ [red]\\x1b[2J"))
    rows.to_csv(tmp_path / "rows.csv", index=False)
    scored = pd.read_csv(io.StringIO(command("score", results.path, tmp_path / "rows.csv")[1]))
    assert scored.columns[1] == f"'{rows.columns[1]}"
    assert "'=1+1" in set(scored["site"])
    assert scored["log_density"].notna().all()


def test_predict_gives_each_row_its_own_groups_answers(
    results, table, command, tmp_path, monkeypatch
):
    monkeypatch.setattr("fieldfit.tables.arrow_reader.CHUNK_ROW_COUNT", 64)
    rows = table[:300].drop(columns="b").sample(frac=1, random_state=0)
    rows.to_parquet(tmp_path / "rows.parquet", index=False, row_group_size=64)
    options = ["--quantile", "0.05", "--quantile", "0.5", "--mean", "--above", "1"]
    status, stdout, _ = command("predict", results.path, tmp_path / "rows.parquet", *options)
    predicted = pd.read_csv(io.StringIO(stdout))
    added = ["quantile_0.05", "quantile_0.5", "mean", "probability_above_1"]
    assert (status, list(predicted)) == (0, [*rows, *added])
    np.testing.assert_allclose(predicted["a"], rows["a"])
    for site, own in predicted.groupby("site"):
        density = results.density(site)
        answers = (
            density.quantile([0.05, 0.5], own),
            density.mean(own),
            1 - density.cdf(own.assign(b=1)),
        )
        np.testing.assert_allclose(own[added], np.column_stack(answers))


def test_predict_without_x_repeats_one_answer(file, command):
    command("fit", file, "-y", "b", "-o", "marginal.zarr")
    predicted = pd.read_csv(io.StringIO(command("predict", "marginal.zarr", file, "--mean")[1]))
    np.testing.assert_allclose(predicted["mean"], np.full(150, predicted["b"].mean()), atol=0.05)


def test_score_uses_the_datasets_of_the_scored_file(table, settings, command, tmp_path):
    """The first file's group keeps its short name when a second file with that group is added."""
    for name, site in (("first", "west"), ("second", "east")):
        table[table["site"] == site].assign(site="A").to_csv(tmp_path / f"{name}.csv", index=False)
    workflow = settings | {"group_by": "site", "output": str(tmp_path / "out.zarr")}
    for files in (["first.csv"], ["first.csv", "second.csv"]):
        ff.run(workflow | {"data": [str(tmp_path / f) for f in files]}, progress=False)
    scored = pd.read_csv(
        io.StringIO(command("score", workflow["output"], tmp_path / "second.csv")[1])
    )
    expected = ff.fit(tmp_path / "second.csv", **settings).logpdf(scored)
    np.testing.assert_allclose(scored["log_density"], expected, atol=0.01)

    other = (tmp_path / "second.csv").rename(tmp_path / "other.csv")
    status, _, stderr = command("score", workflow["output"], other)
    assert status == 2 and "--dataset" in stderr


def test_plot_is_named_after_the_store(results, file, command):
    assert command("plot", results.path, "--dataset", "east")[:2] == (0, "out-plot.png\n")
    assert Image.open("out-plot.png").convert("L").getextrema() == (0, 255)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit nothing.csv -y b", "nothing.csv"),
        ("fit west.csv -y bb", "'bb'"),
        ("fit west.csv", "'y'"),
        ("fit west.csv -y b --set grd=3", "Did you mean 'grid'"),
        ("fit west.csv -y b --device tpu", "tpu"),
        ("run nothing.yaml", "nothing.yaml"),
        ("status west.csv", "not a fieldfit store"),
        ("best nothing.zarr", "does not exist"),
        ("score STORE nothing.csv", "nothing.csv"),
        ("score STORE west.csv -o west.csv", "would replace"),
        ("score STORE west.csv --dataset north", "no dataset 'north'"),
        ("score STORE west.csv --set grid", "KEY=VALUE"),
        ("score STORE west.csv -o west.csv/scores.csv", "Cannot write"),
        ("predict STORE west.csv", "nothing to predict"),
        ("predict STORE west.csv --quantile 50", "--quantile 50"),
        ("predict STORE west.csv --above high", "--above high"),
        ("fit west.csv -y b --set where=bb>0", "no column 'bb'"),
        ("fit west.csv -y c --set derive.c=ln(b)", "logarithm"),
        ("plot STORE -o west.csv", ".png"),
        ("plot STORE --dataset broken", "failed"),
        ("plot STORE --dataset broken --set prior.length=0.3", "prior.length=0.3"),
        ("report STORE -o .", "Cannot write"),
    ],
)
def test_bad_input_prints_one_line_and_writes_no_file(results, file, command, arguments, message):
    before = file.read_bytes()
    words = [results.path if word == "STORE" else word for word in arguments.split()]
    status, stdout, stderr = command(*words)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr
    assert list(file.parent.iterdir()) == [file]
    assert file.read_bytes() == before
