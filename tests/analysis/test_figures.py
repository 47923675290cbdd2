import io

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.patches import StepPatch
from matplotlib.text import Text

import fieldfit as ff
from fieldfit.plots.data.builder import build_plot_data
from fieldfit.plots.thumbnail import render_thumbnail

PRIOR = ff.Matern(0.4, 4, 2.5)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def get_texts(figure):
    return {text.get_text() for text in figure.findobj(Text)}


def integrate_histogram(ax, transform=lambda edges: edges):
    heights, edges, _ = ax.findobj(StepPatch)[0].get_data()
    return np.nansum(heights * np.diff(transform(edges)))


def test_curve_is_the_pdf_over_a_histogram_of_the_rows(rng):
    values = rng.normal(5, 2, 20_000)
    density, (figure, ax) = ff.fit({"speed": values}, y="speed"), pyplot.subplots()
    assert density.plot(ax) is figure
    y, curve = ax.lines[0].get_data()
    np.testing.assert_allclose(curve, density.pdf(y))
    heights, edges, _ = ax.findobj(StepPatch)[0].get_data()
    expected = np.histogram(values, edges)[0] / len(values) / np.diff(edges)
    np.testing.assert_allclose(heights, expected, atol=0.015)
    assert ax.get_xlabel() == "speed"


def test_on_a_log_axis_area_is_still_probability(rng):
    ax = ff.fit(rng.lognormal(0, 1.5, 2000)).plot().axes[0]
    y, curve = ax.lines[0].get_data()
    assert ax.get_xscale() == "log"
    assert np.trapezoid(curve, np.log10(y)) == pytest.approx(1, abs=0.01)
    assert integrate_histogram(ax, np.log10) == pytest.approx(1, abs=0.01)


def test_one_far_outlier_does_not_set_the_axis_range(rng):
    assert ff.fit(np.append(rng.normal(size=5000), 1e4)).plot().axes[0].get_xlim()[1] < 10


@pytest.mark.parametrize("with_rows", [False, True])
def test_a_point_mass_is_a_stem_and_takes_its_share(rng, with_rows):
    rain = np.append(np.zeros(600), rng.gamma(3, 1, 400))
    figure = ff.fit(rain, bounds={"y": (0, None)}).plot(data=rain if with_rows else None)
    figure.draw_without_rendering()
    ax = figure.axes[0]
    curve, stem = ax.lines
    assert np.trapezoid(*curve.get_data()[::-1]) == pytest.approx(0.4, abs=0.01)
    assert integrate_histogram(ax) == pytest.approx(0.4, abs=0.01)
    axis_value = ax.child_axes[0].get_ylim()[1] * stem.get_ydata()[0] / ax.get_ylim()[1]
    assert axis_value == pytest.approx(0.6)


def test_masked_bins_are_not_drawn_as_empty():
    counts = np.where(np.arange(40) // 10 == 1, np.nan, 50)
    table = {"bin": np.arange(40) + 0.5, "n": counts}
    density = ff.fit(table, y="bin", counts="n", bounds={"bin": (0, 40)}, grid=40, frame="box")
    heights = density.plot().findobj(StepPatch)[0].get_data().values
    assert np.isnan(heights).any()
    np.testing.assert_allclose(heights[~np.isnan(heights)], 1 / 40, rtol=0.02)


def test_drawn_band_equals_posterior_band(rng):
    posterior = ff.fit(rng.normal(size=100), prior=PRIOR, grid=32).posterior(400)
    ax = posterior.plot().axes[0]
    lower, upper = posterior.band(ax.lines[0].get_xdata())
    band_heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose(np.unique(band_heights), np.unique([lower, upper]))


def test_conditional_has_its_quantiles_over_dates(rng):
    days = np.datetime64("2020-01-01") + np.arange(300).astype("m8[D]")
    density = ff.fit({"day": days, "y": rng.normal(np.arange(300) / 50)}, x="day", y="y")
    figure = density.plot()
    for line, level in zip(figure.axes[0].lines, [0.05, 0.25, 0.5, 0.75, 0.95], strict=True):
        x, y = line.get_data()
        np.testing.assert_allclose(density.cdf({"day": x, "y": y}), level, atol=1e-6)
    figure.draw_without_rendering()
    assert "Jul" in get_texts(figure)
    assert "day = 2020-03-01" in get_texts(density.plot(given={"day": ["2020-03-01"]}))
    with pytest.raises(ff.InputError, match="Give 1 to 12"):
        density.plot(given={"day": days})


def test_contours_enclose_their_labelled_mass(rng):
    density = ff.fit(rng.normal(size=(5000, 2)), grid=32, prior=PRIOR)
    plot_data = build_plot_data(density.result)
    inside = plot_data["slices"] * (plot_data["slices"] > plot_data["contours"])
    np.testing.assert_allclose(inside.integrate(["y0", "y1"])[0], plot_data["mass"], atol=0.012)


def test_maps_are_blank_away_from_the_rows(rng):
    a = rng.uniform(size=500)
    table = {"a": a, "b": a + rng.normal(0, 0.03, 500), "y": rng.normal(5 * a)}
    density = ff.fit(table, x=["a", "b"], y="y", grid=24, prior=PRIOR)
    median = density.plot().axes[0].collections[0].get_array()
    assert median.mask[0, -1]
    assert median[len(median) // 2, len(median) // 2] == pytest.approx(2.5, abs=0.4)


@pytest.mark.parametrize(
    ("x", "y", "panels"),
    [
        ("angle", "rain", 1),
        ("u", "angle", 1),
        (["u", "day"], "rain", 5),
        (["u", "v"], "angle", 2),
        (["u", "v"], "day", 4),
        ([], ["day", "u"], 1),
        ("day", ["u", "angle"], 6),
        (["u", "v"], ["day", "angle"], 9),
    ],
)
@pytest.mark.filterwarnings("error")
def test_every_shape_fills_the_axes_it_is_given(rng, x, y, panels):
    u, v, angle, days = rng.uniform(0, 360, (4, 200))
    table = {"u": u, "v": v, "angle": angle, "day": np.datetime64("2020") + days.astype("m8[D]")}
    table["rain"] = rng.normal(size=200).clip(0)
    periodic = {"angle": (0, 360)} if "angle" in np.append(x, y) else None
    density = ff.fit(table, x=x, y=y, grid=6, prior=PRIOR, frame="box", periodic=periodic)
    figure, (other, ax) = pyplot.subplots(1, 2)
    assert density.plot(ax) is figure
    assert len(figure.axes) == 1 + panels
    assert not other.has_data()
    assert all(panel.get_position().x0 > 0.5 for panel in figure.axes[1:])
    assert render_thumbnail(build_plot_data(density.result, resolution=24))[0].startswith(
        b"\x89PNG"
    )


def get_markers(ax):
    return {each.get_label(): each.get_offsets().tolist() for each in ax.collections}


@pytest.mark.filterwarnings("ignore:The best")
def test_heat_map_of_scores_marks_the_best_and_the_failed(results):
    ax = results.plot_scores("east").axes[0]
    scores = results.dataset["cv_log_likelihood"].sel(dataset="east").values
    np.testing.assert_allclose(ax.images[0].get_array().T, scores.max() - scores)
    assert get_markers(ax) == {"best": np.argwhere(scores == scores.max()).tolist()}
    assert len(get_markers(results.plot_scores("broken").axes[0])["failed"]) == 9
    assert "median held-out log density, below the best" in get_texts(results.plot_scores())


def test_curve_of_scores_marks_an_unconverged_run(sweep):
    results = sweep(sweep={"solver": ["newton", "gradient"]}, max_steps=8, folds=2)
    markers = get_markers(results.plot_scores().axes[0])
    assert (markers["best"], markers["unconverged"][0][0]) == ([[1, 0]], 0)


def test_a_setting_with_no_effect_is_left_out_of_the_heat_map(sweep):
    swept = {"seed": [0, 1], "prior.length": [0.02, 0.3], "prior.amplitude": [0.1, 3]}
    figure = sweep(sweep=swept, keep="none").plot()
    assert {"prior.length\n(each cell at its best seed)", "prior.amplitude"} <= get_texts(figure)


def test_stored_band_is_drawn(sweep):
    results = sweep(draws=400, x=None, bounds={"b": [-8, 8]}, grid=48)
    band_heights = results.plot().axes[0].collections[0].get_paths()[0].vertices[:, 1]
    assert band_heights.max() == pytest.approx(results.dataset["upper"].values.max(), rel=0.02)


@pytest.mark.filterwarnings("ignore:Glyph")
def test_hostile_names_stay_text(hostile_names):
    file = io.StringIO()
    with pyplot.rc_context({"svg.fonttype": "none"}):
        hostile_names[0].plot("$\\frac$ [red]\x1b[2J").savefig(file, format="svg")
    for name in ("$x_1$ &lt;i&gt;", "=Ωжλ $\\bad{$", "$\\frac$ [red]\\x1b[2J"):
        assert f">{name}" in file.getvalue()
