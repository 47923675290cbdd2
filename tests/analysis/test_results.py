import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats

import fieldfit as ff
from fieldfit.analysis.ranking import compute_paired_error
from fieldfit.store.reader import Store

LENGTHS, AMPLITUDES = [0.01, 0.3, 20], [0.05, 3, 60]
pytestmark = pytest.mark.filterwarnings("ignore:The best")


def build_prior(row):
    return ff.Matern(row["prior_length"], row["prior_amplitude"], 2.5)


def test_dataset_is_lazy_and_sorted(results):
    dataset = results.dataset
    assert dataset["density"].chunks is not None
    assert dataset["dataset"].values.tolist() == ["broken", "east", "west"]
    assert dataset["prior_length"].values.tolist() == LENGTHS
    plain = xr.open_zarr(results.path).sel(dataset="east", prior_length=20, prior_amplitude=3)
    xr.testing.assert_equal(dataset.isel(dataset=1, prior_length=2, prior_amplitude=1), plain)


def test_table_is_the_stores_scalars(results):
    table = results.table().set_index(["dataset", "prior_length", "prior_amplitude"])
    expected = results.dataset.drop_dims(["a", "b"]).to_dataframe()[table.columns]
    pd.testing.assert_frame_equal(table, expected, check_dtype=False, check_index_type=False)


def test_lead_and_its_error_equal_folds_fitted_one_by_one(results, table, settings):
    east, runs = table[table["site"] == "east"], results.table().query("dataset == 'east'")
    top = [row for _, row in runs.nlargest(2, "cv_log_likelihood").iterrows()]
    differences = np.zeros(len(east))
    for fold in range(4):
        held = (east["fold"] == fold).to_numpy()
        fits = [ff.fit(east[~held], **settings | {"prior": build_prior(row)}) for row in top]
        differences[held] = fits[0].logpdf(east[held]) - fits[1].logpdf(east[held])
    best = results.best().set_index("dataset")
    assert best.index.tolist() == ["east", "west"]
    assert best.loc["east", "cv_log_likelihood"] == top[0]["cv_log_likelihood"]
    assert best.loc["east", "lead"] == pytest.approx(differences.mean(), abs=1e-3)
    error = stats.sem(pd.Series(differences).groupby(east["fold"].to_numpy()).mean())
    assert best.loc["east", "lead_error"] == pytest.approx(error, rel=0.05)


@given(st.lists(st.tuples(st.floats(-9, 9), st.floats(-9, 9)), min_size=2, max_size=12))
def test_error_of_equal_folds_is_that_of_a_paired_t_test(pairs):
    one, other = np.array(pairs).T
    error = compute_paired_error(
        *(np.c_[scores, np.full(len(pairs), 7)] for scores in (one, other))
    )
    assert error == pytest.approx(np.std(one - other, ddof=1) / len(pairs) ** 0.5, abs=1e-9)


def test_evidence_ranks_without_folds_and_edge_optimum_warns(sweep, recwarn):
    results = sweep(sweep={"prior.length": [0.01, 0.03]})
    with pytest.warns(ff.DataWarning, match="prior.length of rows .* 0.03 is the largest"):
        best = results.best()
    assert best["lead"].item() == pytest.approx(np.ptp(results.table()["log_evidence"]))
    assert best["lead_error"].isna().all()

    results = sweep(sweep={"prior.length": [0.01, 0.03, 0.3, 50]})
    recwarn.clear()
    assert results.best()["prior_length"].item() == 0.3
    assert not recwarn


def test_density_selects_best_value_of_omitted_settings(results, table, settings):
    runs = results.table().query("dataset == 'west' and prior_length == 20")
    row = runs.loc[runs["cv_log_likelihood"].idxmax()]
    direct = ff.fit(table[table["site"] == "west"], **settings | {"prior": build_prior(row)})
    for name in ("prior_length", "prior.length"):
        assert results.density("west", **{name: np.int64(20)}).energy == row["energy"]
    assert row["energy"] == pytest.approx(direct.energy, abs=1e-3)


def test_swept_value_matches_its_rounded_form(sweep):
    results = sweep(sweep={"prior.length": {"log": [0.1, 1, 3]}})
    assert results.density(prior_length=0.3162).result.settings.prior.length == pytest.approx(
        0.1**0.5
    )


@pytest.mark.parametrize(
    ("dataset", "swept", "message"),
    [
        (None, {}, "several datasets"),
        ("eats", {}, "Did you mean 'east'"),
        ("east", {"prior_lenght": 1}, "Did you mean 'prior_length'"),
        ("east", {"prior_length": 0.4}, "not in the sweep"),
        ("broken", {}, "is done"),
        ("broken", {"prior_length": 20, "prior_amplitude": 3}, "failed: .*bounds"),
    ],
)
def test_unavailable_run_raises_with_cause(results, dataset, swept, message):
    with pytest.raises(ff.InputError, match=message):
        results.density(dataset, **swept)


def test_runs_of_other_columns_are_never_ranked_together(sweep, table):
    keys = {"x": None, "bounds": None, "grid": 16}
    results = sweep(table[:150], sweep={"y": ["a", "b"], "prior.length": [0.2, 0.4]}, **keys)
    assert results.best()["y"].tolist() == ["a", "b"]
    with pytest.raises(ff.InputError, match=r"Give a value for y\."):
        results.density()
    assert results.density(y="b").y == ("b",)
    means = results.mean().mean("prior_length").squeeze()
    np.testing.assert_allclose(means, table[:150][["a", "b"]].mean(), atol=0.1)


def test_an_unconverged_run_is_not_best_and_warns(sweep):
    results = sweep(sweep={"max_steps": [1, 50]}, tolerance=1e-10, prior={"amplitude": 30})
    assert results.best()["max_steps"].tolist() == [50]
    with pytest.warns(ff.ConvergenceWarning):
        assert not results.density(max_steps=1).converged


def test_store_queries_match_density_queries(results):
    points, x = {"a": [0.2, 0.9, 0.5], "b": [1.0, 2.0, np.nan]}, {"a": [0.1, 0.7]}
    queries = {"pdf": [points], "cdf": [points], "quantile": [[0.1, 0.5], x], "mean": [x]}
    run = {"prior_length": 20, "prior_amplitude": 60}
    for method, arguments in queries.items():
        values = getattr(results, method)(*arguments)
        expected = getattr(results.density("west", **run), method)(*arguments)
        np.testing.assert_array_equal(values.sel(dataset="west", **run), expected)
        assert values.sel(dataset="broken").isnull().all()
        assert values["prior_amplitude"].values.tolist() == AMPLITUDES
    assert results.quantile(0.5, x).dims[3:] == ("a", "quantile")
    assert results.pdf(points)["b"].dims == ("point",)


def test_only_the_selected_runs_are_read(results, monkeypatch):
    read, original = [], Store.read_density
    values = results.mean({"a": 0.5})
    monkeypatch.setattr(Store, "read_density", lambda s, n: read.append(n) or original(s, n))
    values.sel(dataset="east", prior_length=0.3).compute()
    assert len(read) == len(AMPLITUDES)


@pytest.mark.parametrize(
    ("method", "arguments"), [("mean", []), ("quantile", [2, {"a": 1}]), ("pdf", [{"a": [1]}])]
)
def test_invalid_query_raises_eagerly(results, method, arguments):
    with pytest.raises(ff.InputError):
        getattr(results, method)(*arguments)


def test_queries_support_dates_and_two_y(tmp_path):
    rng = np.random.default_rng(0)
    days = np.datetime64("2020-03-01") + rng.normal(0, 2000, 200).astype("m8[h]")
    fits = [ff.fit({"day": days}, y="day"), ff.fit(rng.normal([0, 5], size=(200, 2)), grid=12)]
    for number, density in enumerate(fits):
        ff.save(density, tmp_path / f"{number}.zarr")
        mean = ff.open(tmp_path / f"{number}.zarr").mean()
        np.testing.assert_array_equal(mean.values[0], density.mean())
    assert mean["column"].values.tolist() == ["y0", "y1"]


def test_rankings_need_no_density(results, tmp_path, command):
    shutil.copytree(results.path, copy := tmp_path / "copy.zarr")
    for directory in ("density", "details/pack"):
        shutil.rmtree(copy / directory)
    for name in ("status", "best"):
        assert command(name, copy, "--json") == command(name, results.path, "--json")


def test_repr_summarizes_store_and_escapes_names(results, hostile_names):
    assert "p(b | a)" in repr(results)
    assert "18 done, 9 failed" in repr(results)
    assert "8 × 24 cells" in repr(results.density("east"))
    for value in (hostile_names[0], hostile_names[0].density("=1+1")):
        assert "\x1b" not in repr(value)
        assert "&lt;i&gt;" in value._repr_html_()
        assert "<script>" not in value._repr_html_()


@pytest.mark.filterwarnings("ignore::fieldfit.DataWarning")
def test_ranking_across_x_allows_for_different_correlation_times(tmp_path):
    rng = np.random.default_rng(0)
    cause = signal.lfilter([0.3], [1, -0.95], rng.normal(size=2000))
    table = {"cause": cause, "unrelated": rng.random(2000), "y": rng.normal(30 * cause, 10)}
    workflow = {"data": table, "y": "y", "grid": 16, "sweep": {"x": ["cause", "unrelated"]}}
    results = ff.run(workflow, output=tmp_path / "out.zarr", progress=False)
    runs = results.table().set_index("x")
    assert runs["log_evidence"].idxmax() == runs["effective_rows"].idxmin() == "unrelated"
    assert results.best()["x"].tolist() == ["cause"]
