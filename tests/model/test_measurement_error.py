"""Rows with Gaussian measurement errors, alone and together with censoring."""

import numpy as np
import pytest
from scipy import stats

import fieldfit as ff
from fieldfit.config.settings import parse_settings
from fieldfit.fitting.batch import fit_many
from fieldfit.fitting.dataset import DatasetCache
from fieldfit.observations import Rows
from fieldfit.observations.error_groups import ErrorGroups

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def create_peaks(seed, row_count, errors=(0.5, 0.5)):
    """Return two peaks at ±1 of width 0.4, with errors that are uniform between `errors`."""
    rng = np.random.default_rng(seed)
    deviations = rng.uniform(*errors, row_count)
    true_values = rng.normal(rng.choice([-1, 1], row_count), 0.4)
    return {"y": rng.normal(true_values, deviations), "sd": deviations}


def create_assay(seed, row_count):
    """Return y ~ N(3x, 0.5²), with errors by row, and censored below 0.5 after the error."""
    rng = np.random.default_rng(seed)
    x, deviations = rng.uniform(0, 1, row_count), rng.uniform(0.2, 0.8, row_count)
    y = rng.normal(rng.normal(3 * x, 0.5), deviations)
    return {"x": x, "y": y.clip(0.5), "sd": deviations, "flag": -1.0 * (y < 0.5)}


ASSAY_SETTINGS = {"y": "y", "x": "x", "censored": "flag", "error": {"y": "sd"}}


@pytest.mark.parametrize(("errors", "setting"), [((0.5, 0.5), 0.5), ((0.1, 0.9), "sd")])
def test_blurred_peaks_are_recovered(errors, setting):
    density = ff.fit(create_peaks(0, 20_000, errors), y="y", error={"y": setting})
    points = np.linspace(-5, 5, 1001)
    expected = stats.norm([[-1], [1]], 0.4).pdf(points).mean(axis=0)
    assert np.trapezoid(abs(density.pdf(points) - expected), points) < 0.12


def test_point_sources_in_an_image_separate():
    row, column = np.indices((32, 32))
    peaks = stats.norm([[[13]], [[19]]], 3).pdf(row).sum(axis=0) * stats.norm(16, 3).pdf(column)
    assert peaks[16, 16] > peaks[13, 16]
    counts = np.random.default_rng(0).poisson(1 + 3000 * peaks)
    density = ff.fit(counts, counts="counts", error={"y0": 3, "y1": 3})
    left, middle, right = density.pdf({"y0": [13, 16, 19], "y1": 16})
    assert middle < 0.7 * min(left, right)


def test_errors_combine_with_censoring_and_x():
    density = ff.fit(create_assay(1, 4000), **ASSAY_SETTINGS)
    given = np.array([0.3, 0.6, 0.9])
    quantiles = density.quantile(stats.norm.cdf([-1, 0, 1]), {"x": given})
    np.testing.assert_allclose(quantiles, 3 * given[:, None] + [-0.5, 0, 0.5], atol=0.1)


def test_bounds_apply_to_the_true_values():
    rng = np.random.default_rng(2)
    recorded = rng.normal(rng.exponential(1, 10_000), 0.4)
    density = ff.fit(recorded, error={"y": 0.4}, bounds={"y": (0, None)})
    points = np.array([0, 0.2, 0.5, 1, 3])
    np.testing.assert_allclose(density.cdf(points), stats.expon.cdf(points), atol=0.03)
    with pytest.raises(ff.InputError, match="leaves out 1 of 10,001 rows"):
        ff.fit(np.append(recorded, -9), error={"y": 0.4}, bounds={"y": (0, None)})


def test_error_wraps_around_a_period():
    rng = np.random.default_rng(3)
    angles = rng.normal(rng.normal(0, 20, 5000), 25)
    density = ff.fit(angles, error={"y": 25}, periodic={"y": (0, 360)})
    assert density.cdf(20) + 1 - density.cdf(340) == pytest.approx(0.683, abs=0.05)


def test_error_on_one_of_two_y_leaves_the_other():
    rng = np.random.default_rng(4)
    table = {"a": rng.normal(0, np.sqrt(2), 4000), "b": rng.normal(0, 10, 4000)}
    samples = ff.fit(table, y=["a", "b"], error={"a": 1}).sample(20_000, seed=0)
    np.testing.assert_allclose(samples.std(axis=0), [1, 10], rtol=0.07)


def test_log_likelihood_is_that_of_the_recorded_value():
    density = ff.fit(create_assay(5, 1000), **ASSAY_SETTINGS)
    rows = {"x": 0.5, "y": [1.0, 2.5, 0.5, 2.0], "sd": [0.2, 0.9, 0.5, 0.3], "flag": [0, 0, -1, 1]}
    nodes = np.linspace(-4, 7, 4001)
    noise = stats.norm(nodes[:, None], rows["sd"])
    kernels = np.c_[noise.pdf(rows["y"])[:, :2], noise.cdf(0.5)[:, 2], noise.sf(2.0)[:, 3]]
    expected = np.trapezoid(density.pdf({"x": 0.5, "y": nodes}) * kernels.T, nodes)
    np.testing.assert_allclose(density.log_likelihood(rows), np.log(expected), atol=0.03)


def test_log_likelihood_needs_an_error_only_for_observed_rows():
    density = ff.fit(create_assay(5, 200), **ASSAY_SETTINGS)
    observed, censored = density.log_likelihood({"x": 0.5, "y": 1, "sd": np.nan, "flag": [0, -1]})
    assert np.isnan(observed)
    assert censored == pytest.approx(np.log(density.cdf({"x": 0.5, "y": 1})[0]))


def test_calibration_compares_recorded_rows():
    density = ff.fit(create_assay(6, 3000), **ASSAY_SETTINGS)
    held_out = create_assay(7, 3000)
    assert density.calibration(held_out).verdict == "no sign of a poor fit"
    understated = density.calibration(held_out | {"sd": held_out["sd"] / 10})
    assert understated.coverage(0.9) < 0.82


def test_bands_widen_where_the_blur_hides_detail():
    table, points = create_peaks(8, 2000), np.linspace(-1.5, 1.5, 7)
    posteriors = (ff.fit(table, y="y", error=e).posterior(400) for e in ({"y": 0.5}, None))
    blurred, plain = (np.subtract(*each.band(points)[::-1]).mean() for each in posteriors)
    assert blurred > 2 * plain


def test_error_wider_than_all_the_rows_is_refused():
    with pytest.raises(ff.InputError, match=r"error\['y'\] is at least 500, but all the rows lie"):
        ff.fit(create_peaks(9, 100), y="y", error={"y": 500})


def test_rare_large_errors_get_their_own_group(xp):
    errors = np.r_[np.linspace(0.1, 0.3, 990), np.full(10, 5.0)]
    ones = xp.ones((1, 1000))
    rows = Rows((ones,), ones, ones, errors=(xp.asarray(errors[None]),))
    groups = ErrorGroups.from_rows(rows, 6)
    widths = groups.deviations[0, :, 0][groups.assign_rows(rows.errors)[0]]
    np.testing.assert_allclose(widths.tolist(), errors, rtol=0.3)


def test_fit_does_not_depend_on_its_batch(device):
    tables = [create_assay(seed, count) for seed, count in enumerate([150, 200, 240])]
    settings = parse_settings(ASSAY_SETTINGS)
    jobs = [(DatasetCache([table].copy), settings) for table in tables]
    plain_job = DatasetCache([tables[0]].copy), parse_settings({"y": "y", "x": "x"})
    together = fit_many([plain_job, *jobs], device)[1:]
    points = [np.array([0.2, 0.5, 0.8]), np.array([0.5, 1.8, 2.0])]
    for table, fit in zip(tables, together, strict=True):
        alone = ff.fit(table, device="cpu", **ASSAY_SETTINGS).distribution
        np.testing.assert_allclose(fit.distribution.cdf(points), alone.cdf(points), atol=2e-3)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ({"y": -1}, "error.y=-1 is not valid"),
        ({"y": "sd"}, "Column 'sd' holds negative errors, down to -99"),
        ({"x": 1}, "error names 'x', which is not a y"),
        ({"y": "y"}, "repeats the column 'y'"),
        (0.5, r"error=0.5 is not valid.* Write it as in \{'flux': 0.5\}"),
    ],
)
def test_impossible_error_names_the_column(error, message):
    table = {"x": [1, 2, 3], "y": [2, 5, 3], "sd": [1, -99, 1]}
    with pytest.raises(ff.InputError, match=message):
        ff.fit(table, y="y", x="x", error=error)
