"""Cross-validation is not misled by copies of rows, by an exposure or by implied bounds."""

import numpy as np
import pytest
from scipy import stats

import fieldfit as ff


def run_sweep(tmp_path, table, **keys):
    return ff.run({"data": table, "y": "y"} | keys, output=tmp_path / "out.zarr", progress=False)


def get_scores(results):
    return results.dataset["cv_log_likelihood"].values.ravel()


@pytest.mark.parametrize("counts", [None, "n"])
def test_copies_do_not_favour_a_rough_prior(tmp_path, counts):
    rng = np.random.default_rng(0)
    values = rng.normal(size=150)
    table = {"y": values, "n": np.full(150, 8)} if counts else {"y": rng.permutation([*values] * 8)}
    keys = {"prior": {"amplitude": 3, "smoothness": 1.5}, "sweep": {"prior.length": [0.01, 0.5]}}
    rough, smooth = get_scores(run_sweep(tmp_path, table, counts=counts, folds=4, **keys))
    assert smooth > rough
    assert smooth == pytest.approx(stats.norm.logpdf(values).mean(), abs=0.05)


def create_spectrum():
    y = np.arange(100) / 10 + 20
    exposure = np.where((y > 24) & (y < 26), 0, np.linspace(1, 10, 100))
    recorded = stats.norm.pdf(y, 24, 2) * exposure
    recorded /= recorded.sum()
    return {
        "y": y,
        "n": np.random.default_rng(1).poisson(20_000 * recorded),
        "e": exposure,
    }, recorded


def test_score_under_an_exposure_is_that_of_the_recorded_rows(tmp_path):
    table, recorded = create_spectrum()
    results = run_sweep(tmp_path, table, counts="n", exposure="e", folds=3)
    expected = table["n"] @ np.log(np.where(recorded > 0, recorded * 10, 1)) / table["n"].sum()
    assert get_scores(results) == pytest.approx([expected], abs=0.002)
    stored = results.dataset["density"].squeeze()
    np.testing.assert_allclose(stored[stored.dims[0]], table["y"])
    np.testing.assert_allclose(stored, results.density().pdf(table), rtol=1e-5)


def test_calibration_allows_for_the_exposure():
    table, _ = create_spectrum()
    shares = ff.fit(table, y="y", counts="n", exposure="e").calibration(table).shares
    np.testing.assert_allclose(shares, 1 / len(shares), rtol=0.1)


def test_end_block_of_a_histogram_has_a_finite_score(tmp_path):
    table = {"y": np.arange(30) / 2 + 50, "n": np.full(30, 4)}
    assert np.isfinite(get_scores(run_sweep(tmp_path, table, counts="n", folds={"blocks": 3})))
