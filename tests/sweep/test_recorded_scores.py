"""Runs that differ in what a recorded value stands for are scored on the same intervals."""

import numpy as np
import pytest
from scipy import stats

import fieldfit as ff

RNG = np.random.default_rng(0)
ROUNDED = RNG.normal(0, 2, 1000).round()
ENTROPY = stats.entropy(np.diff(stats.norm.cdf(np.arange(-12.5, 13), 0, 2)))


def run_sweep(tmp_path, y, **keys):
    workflow = {"data": {"y": y}, "y": "y"} | keys
    return ff.run(workflow, output=tmp_path / "out.zarr", progress=False)


@pytest.mark.filterwarnings("ignore::fieldfit.DataWarning")
@pytest.mark.parametrize("folds", [None, 3])
def test_true_resolution_wins(tmp_path, folds):
    results = run_sweep(tmp_path, ROUNDED, sweep={"resolution": [0, 1, 4]}, folds=folds)
    assert results.best().reset_index()["resolution"].tolist() == [1]
    scores = results.dataset["cv_log_likelihood" if folds else "log_evidence"].values.ravel()
    scores = scores if folds else scores / len(ROUNDED)
    assert scores[1] == pytest.approx(-ENTROPY, abs=0.05)
    assert scores.max() < -ENTROPY + 0.05
    assert results.density(resolution=0).log_evidence == results.dataset["log_evidence"][0, 0]


@pytest.mark.filterwarnings("ignore::fieldfit.DataWarning")
def test_atom_is_scored_by_its_share(tmp_path):
    amounts = RNG.gamma(3, 1, 1000).clip(0.5).round(0) + 2
    rain = np.where(RNG.random(1000) < 0.5, 0, amounts)
    results = run_sweep(tmp_path, rain, sweep={"discrete": [[], ["y"]]}, folds=3)
    expected = -stats.entropy(np.unique(rain, return_counts=True)[1])
    np.testing.assert_allclose(results.dataset["cv_log_likelihood"].values, expected, atol=0.04)
    np.testing.assert_allclose(results.probability({"y": [0]}), np.mean(rain == 0), atol=0.01)
    assert (results.crps({"y": [0]}) > 0.5).all()
