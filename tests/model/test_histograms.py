"""Histograms and images imply their bounds and grid, and may have an exposure."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fieldfit as ff
from fieldfit.config.settings import parse_settings
from fieldfit.observations import validate_sources

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def create_sky(seed, shape=(48, 60)):
    """Return a table with 30 counts a pixel under a tenfold exposure, and the true density."""
    row, column = np.indices(shape).astype(float)
    sky = 1 + 2 * np.exp(-((row - 20) ** 2 + (column - 35) ** 2) / 150) + row / 60
    exposure = 10 ** (column / shape[1]) * np.where(row % 16 < 8, 1, 0.7)
    exposure[:, [7, 33, 34]] = 0
    counts = np.random.default_rng(seed).poisson(30 * sky * exposure / (sky * exposure).mean())
    table = {"row": row, "column": column, "n": counts, "time": exposure}
    return {name: values.ravel() for name, values in table.items()}, sky / sky.sum()


def fit_sky(table, **settings):
    return ff.fit(table, y=["row", "column"], counts="n", exposure="time", **settings)


@pytest.mark.parametrize(("shape", "rate"), [((40, 56), 20), ((100, 70), 1000), ((64, 64), 0.5)])
def test_flat_image_is_flat_on_its_pixels(shape, rate):
    density = ff.fit(np.random.default_rng(0).poisson(rate, shape), counts="counts")
    tabulated = density.to_xarray()["density"]
    for dim, size in zip(tabulated.dims, shape, strict=True):
        np.testing.assert_allclose(tabulated[dim], np.arange(size), atol=1e-9)
    np.testing.assert_allclose(tabulated * np.prod(shape), 1, atol=0.1 if rate > 1 else 0.25)
    assert density.chosen["grid"] == {"y0": shape[0], "y1": shape[1]}


def test_empty_bins_at_the_ends_belong_to_the_histogram():
    counts, edges = np.histogram(np.random.default_rng(1).normal(size=5000), 45, (-7, 8))
    centres = (edges[1:] + edges[:-1]) / 2
    density = ff.fit({"y": centres.round(3), "n": counts}, y="y", counts="n")
    tabulated = density.to_xarray()["density"]
    np.testing.assert_allclose(tabulated["y"], centres, atol=1e-3)
    np.testing.assert_allclose(tabulated, np.diff(stats.norm.cdf(edges)) * 3, atol=0.02)
    assert density.effective_rows == 5000
    assert density.pdf([-7.1, 8.1]).tolist() == [0, 0]


def test_given_settings_take_precedence():
    table = {"y": np.arange(20) / 2 + 100, "n": np.full(20, 50)}
    assert ff.fit(table, y="y", counts="n", grid=5).to_xarray()["y"].values[0] == 100.75
    assert ff.fit(table, y="y", counts="n", bounds={"y": (0, None)}).pdf([111])[0] > 0


def test_only_regular_bins_are_detected(device):
    x, y = (values.ravel() for values in np.indices((6, 10)).astype(float))
    columns = [(x, y), (x**2, y), (x, y**2), (np.arange(60.0), y), (x[:50], y[:50] / 2)]
    sources = [lambda x=x, y=y: [{"x": x, "y": y, "n": y % 3}] for x, y in columns]
    settings = parse_settings({"x": "x", "y": "y", "counts": "n"})
    (batch,), _ = validate_sources(sources, settings, device)
    assert batch.regular_bins == [
        {"x": (-0.5, 5.5, 6), "y": (-0.5, 9.5, 10)},
        {"y": (-0.5, 9.5, 10)},
        {},
        {},
        {"x": (-0.5, 4.5, 5), "y": (-0.25, 4.75, 10)},
    ]


def test_sky_is_recovered_under_any_scale_of_the_exposure(device):
    table, expected = create_sky(2)
    actual = fit_sky(table, device=device).pdf(table)
    assert np.sqrt(np.mean((actual / expected.ravel() - 1) ** 2)) < 0.04
    scaled = fit_sky(table | {"time": table["time"] * 3.7e-12}, device=device)
    np.testing.assert_allclose(scaled.pdf(table), actual, rtol=1e-6)


def test_bands_cover_the_sky():
    table, expected = create_sky(3)
    lower, upper = fit_sky(table).posterior(100).band(table)
    assert np.mean((lower < expected.ravel()) & (expected.ravel() < upper)) > 0.8
    assert np.median(upper / lower) < 1.1


def test_observations_of_one_pixel_add_their_exposures():
    table, _ = create_sky(4, (24, 36))
    whole = pd.DataFrame(table)
    is_split = whole["row"] < 9
    second = whole[is_split].assign(n=whole["n"] // 2, time=whole["time"] / 2)
    split = pd.concat([whole, second.assign(n=0, time=0), second])
    split.iloc[: len(whole), 2:] -= second[["n", "time"]].reindex(whole.index, fill_value=0)
    np.testing.assert_allclose(fit_sky(split).pdf(table), fit_sky(whole).pdf(table), rtol=1e-6)


def test_exposure_of_logarithmic_bins():
    edges = np.geomspace(1, 30, 41)
    centres, exposure = (edges[1:] + edges[:-1]) / 2, np.linspace(1, 10, 40)
    counts = np.random.default_rng(5).poisson(3e4 * exposure * np.diff(-1 / edges))
    table = {"y": centres, "n": counts, "e": exposure}
    density = ff.fit(table, y="y", counts="n", exposure="e", bounds={"y": (1, 30)})
    np.testing.assert_allclose(
        np.diff(density.cdf(edges[::8])), np.diff(-30 / 29 / edges[::8]), rtol=0.1
    )


@pytest.mark.parametrize(
    ("exposure", "counts", "message"),
    [
        ([1, 1, -2, 1], "n", "'e' holds negative exposures"),
        ([1, 0, 0, 1], "n", "'n' has counts in 1 row where the exposure 'e' is 0"),
        ([1, 1, 1, 1], None, "exposure='e' needs counts"),
    ],
)
def test_invalid_exposure_raises(exposure, counts, message):
    table = {"y": [0.5, 1.5, 2.5, 3.5], "n": [3, 0, 5, 2], "e": exposure}
    with pytest.raises(ff.InputError, match=message):
        ff.fit(table, y="y", counts=counts, exposure="e")
