"""Figures on a log scale, of images, of counts, and of heaped rainfall."""

import numpy as np
import pytest
from matplotlib.patches import StepPatch
from scipy.signal import find_peaks

import fieldfit as ff

PRIOR = ff.Matern(0.4, 4, 2.5)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_log_scale_of_a_gaussian_is_a_parabola(rng):
    posterior = ff.fit(rng.normal(size=5000)).posterior(200)
    ax = posterior.plot(scale="log").axes[0]
    y, curve = ax.lines[0].get_data()
    np.testing.assert_allclose(curve[abs(y) < 2], y[abs(y) < 2] ** 2 / 2, atol=0.15)
    limits = posterior.logpdf(y).max() - np.log(posterior.band(y))
    drawn = ax.collections[0].get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose(np.unique(drawn), np.unique(limits))
    with pytest.raises(ff.InputError, match="scale='db'"):
        posterior.plot(scale="db")


def test_uncertainty_map_is_the_deviation_of_the_draws(rng):
    posterior = ff.fit(rng.normal(size=(400, 2)), grid=16, prior=PRIOR).posterior(400)
    surface, uncertainty = (ax.collections[0] for ax in posterior.plot(scale="log").axes)
    assert surface.get_array().min() == 0
    assert surface.get_array().mask[0, 0]
    point = uncertainty.get_coordinates()[120:122, 120:122].mean(axis=(0, 1))
    expected = np.std([draw.logpdf(point) for draw in posterior.each()])
    assert uncertainty.get_array()[120, 120] == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize(("x", "y"), [("a", "c"), (["a", "b"], "c"), ("a", ["b", "c"])])
@pytest.mark.filterwarnings("error")
def test_log_scale_serves_every_shape(rng, x, y):
    table = dict(zip("abc", rng.normal(size=(3, 200)), strict=True))
    figure = ff.fit(table, x=x, y=y, grid=8, prior=PRIOR).plot(scale="log")
    figure.draw_without_rendering()
    assert all(ax.has_data() for ax in figure.axes)


def test_store_is_drawn_on_a_log_scale(sweep):
    ax = sweep(x=None, bounds={"b": [-8, 8]}, grid=32).plot(scale="log").axes[0]
    assert ax.lines[0].get_ydata().min() == 0


def test_image_is_drawn_as_imshow_draws_it(rng):
    row, column = np.indices((12, 20))
    counts = rng.poisson(5 + 200 * np.exp(-((row - 3) ** 2 + (column - 15) ** 2) / 6))
    ax = ff.fit(counts, counts="counts").plot().axes[0]
    pixels = ax.images[0].get_array()
    assert np.unravel_index(pixels.argmax(), pixels.shape) == (3, 15)
    assert (ax.get_xlim(), ax.get_ylim(), ax.get_aspect()) == ((-0.5, 19.5), (11.5, -0.5), 1)


@pytest.mark.parametrize("scale", ["linear", "log"])
@pytest.mark.parametrize("shape", [(20, 20), (18, 20), (8, 24)])
def test_labels_of_an_image_stay_inside_the_figure(rng, shape, scale):
    figure = ff.fit(rng.poisson(20, shape), counts="counts", prior=PRIOR).plot(scale=scale)
    figure.draw_without_rendering()
    content = figure.get_tightbbox()
    assert (content.min >= 0).all()
    assert (content.max <= figure.get_size_inches()).all()


def test_counts_are_drawn_over_their_frequencies(rng):
    values = rng.poisson(1.5, 300)
    ax = ff.fit(values).plot().axes[0]
    heights, edges, _ = ax.findobj(StepPatch)[0].get_data()
    np.testing.assert_allclose(heights, np.histogram(values, edges)[0] / 300, atol=1e-9)
    assert ax.get_ylabel() == "probability"


def test_histogram_of_weighted_rows_is_weighted(rng):
    y = rng.uniform(-6, 6, 5000)
    density = ff.fit({"y": y, "w": np.exp(-(y**2) / 2)}, y="y", weights="w")
    heights, edges, _ = density.plot().findobj(StepPatch)[0].get_data()
    expected = np.histogram(y, edges, weights=np.exp(-(y**2) / 2), density=True)[0]
    np.testing.assert_allclose(heights, expected, atol=0.05)


def test_heaped_rainfall_is_a_curve_that_keeps_its_mass(rng):
    amounts = rng.gamma(0.7, 8, 20_000)
    amounts = np.where(rng.random(20_000) < 0.3, amounts.round(), amounts.round(1))
    density = ff.fit(np.where(rng.random(20_000) < 0.5, 0, amounts))
    assert len(find_peaks(density.pdf(np.arange(1, 200) / 10), prominence=0.01)[0]) > 5
    ax = density.plot().axes[0]
    y, curve = ax.lines[0].get_data()
    assert len(find_peaks(curve, prominence=0.02 * curve.max())[0]) <= 2
    assert ax.get_xscale() == "log"
    assert np.trapezoid(curve, np.log10(y)) == pytest.approx(1 - density.atoms()[1].sum(), abs=0.01)
