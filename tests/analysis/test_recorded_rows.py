"""Censoring and measurement errors in sweeps, stores, the command line and figures."""

import io

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fieldfit as ff
from fieldfit.plots.data.builder import build_plot_data

SETTINGS = {"y": "y", "censored": "flag", "error": {"y": "sd"}}


def create_rows(seed, row_count=600):
    """Return standard normal values with errors by row, censored above 1 after the error."""
    rng = np.random.default_rng(seed)
    deviations = rng.uniform(0.3, 0.9, row_count)
    y = rng.normal(rng.normal(size=row_count), deviations)
    return pd.DataFrame({"y": y.clip(max=1), "sd": deviations, "flag": y > 1})


def compute_true_log_likelihoods(rows):
    recorded = stats.norm(0, np.hypot(1, rows["sd"]))
    return np.where(rows["flag"], recorded.logsf(rows["y"]), recorded.logpdf(rows["y"]))


def list_legend_labels(figure):
    return {text.get_text() for text in figure.axes[0].get_legend().get_texts()}


def test_folds_score_what_was_recorded_and_the_store_keeps_the_model(tmp_path):
    rows = create_rows(0)
    workflow = {"data": rows, "folds": 3, "draws": 200} | SETTINGS
    results = ff.run(workflow, output=tmp_path / "out.zarr", progress=False)
    score = results.dataset["cv_log_likelihood"].values.item()
    assert score == pytest.approx(compute_true_log_likelihoods(rows).mean(), abs=0.02)
    stored, direct = results.density(), ff.fit(rows, **SETTINGS)
    np.testing.assert_allclose(stored.log_likelihood(rows), direct.log_likelihood(rows), atol=0.01)
    assert stored.log_evidence == pytest.approx(direct.log_evidence, abs=0.3)
    lower, upper = stored.posterior(200).band([0.0])
    assert lower < stats.norm.pdf(0) < upper


def test_sweep_ranks_the_widths_of_an_error(tmp_path):
    rng = np.random.default_rng(1)
    table = {"y": rng.normal(rng.choice([-1, 1], 2000), 0.3)}
    workflow = {"data": table, "y": "y", "sweep": {"error.y": [0.2, 0.6]}}
    results = ff.run(workflow, output=tmp_path / "out.zarr", progress=False)
    narrow, wide = results.dataset["log_evidence"].values.ravel()
    assert narrow > wide + 100


def test_held_out_image_is_blurred_and_then_exposed(tmp_path):
    rng, (row, column) = np.random.default_rng(2), np.indices((16, 16)).reshape(2, -1)
    seconds = np.where(column < 8, 8.0, 1.0)
    table = {"row": row, "column": column, "seconds": seconds}
    training, held_out = (table | {"n": rng.poisson(5 * seconds)} for _ in range(2))
    settings = {"y": "column", "x": "row", "counts": "n", "exposure": "seconds"}
    settings |= {"error": {"column": 2}}
    assert ff.fit(training, **settings).calibration(held_out).verdict == "no sign of a poor fit"
    workflow = {"data": training, "folds": 3} | settings
    score = ff.run(workflow, output=tmp_path / "out.zarr", progress=False).dataset
    expected = -stats.entropy(seconds[:16])
    assert score["cv_log_likelihood"].values.item() == pytest.approx(expected, abs=0.02)


def test_command_line_fits_and_scores_recorded_rows(command, tmp_path):
    create_rows(3).to_csv(tmp_path / "a.csv", index=False)
    create_rows(4).to_csv(tmp_path / "b.csv", index=False)
    options = ["-y", "y", "--set", "censored=flag", "--set", "error.y=sd"]
    assert command("fit", tmp_path / "a.csv", *options, "-o", tmp_path / "a.zarr")[0] == 0
    scored = pd.read_csv(io.StringIO(command("score", tmp_path / "a.zarr", tmp_path / "b.csv")[1]))
    errors = scored["log_density"] - compute_true_log_likelihoods(scored)
    assert errors.abs().median() < 0.1
    assert abs(errors.mean()) < 0.02


def test_curve_is_drawn_over_the_recorded_rows():
    rows = create_rows(5, 3000)
    density = ff.fit(rows, **SETTINGS)
    plot_data = build_plot_data(density.result)
    masses = plot_data["limit_histograms"].values @ np.diff(plot_data["edge"])
    np.testing.assert_allclose(masses, [0, rows["flag"].mean()], atol=0.01)
    expected = stats.norm(0, np.hypot(1, rows[["sd"]])).pdf(plot_data["y0"].values).mean(axis=0)
    np.testing.assert_allclose(plot_data["recorded"], expected, atol=0.03)
    labels = {"recorded", "above limit", "fit", "fit with the errors"}
    assert list_legend_labels(density.plot()) == labels


def test_conditional_figure_marks_the_limits():
    rows = create_rows(6).assign(x=np.random.default_rng(0).random(600))
    density = ff.fit(rows, x="x", y="y", censored="flag")
    plot_data = build_plot_data(density.result)
    limits = plot_data["row_y0"].values[plot_data["row_side"] == 1]
    assert len(limits) == pytest.approx(rows["flag"].sum(), abs=1)
    assert np.median(limits) == pytest.approx(1, abs=0.1)
    assert {"recorded", "above limit"} <= list_legend_labels(density.plot())


def test_image_is_drawn_beside_its_counts():
    counts = np.random.default_rng(7).poisson(20, (12, 14))
    figure = ff.fit(counts, counts="counts", error={"y0": 1, "y1": 1}).plot()
    images = {ax.get_title("left"): ax.images[0].get_array() for ax in figure.axes if ax.images}
    assert list(images) == ["recorded", "inferred"]
    np.testing.assert_allclose(images["recorded"], counts / counts.sum(), atol=1e-9)
