"""Data that is difficult for density estimators gets the right answer or a clear error."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
from scipy import signal, stats

import fieldfit as ff


@pytest.fixture
def rng():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield np.random.default_rng(7)


def count_peaks(values, prominence=0.002):
    return len(signal.find_peaks(values, prominence=prominence * values.max())[0])


@pytest.mark.parametrize("outlier", [3e6, 1e20, -9.97e36])
def test_an_outlier_leaves_the_bulk_resolved(rng, outlier):
    density, y = ff.fit(np.append(rng.normal(size=500), outlier)), np.linspace(-3, 3, 61)
    np.testing.assert_allclose(density.pdf(y), stats.norm.pdf(y), atol=0.08)
    assert np.isfinite(density.logpdf([3e6, -1e12])).all()
    assert (abs(density.to_xarray()["y"]) < 3).sum() > 40
    assert abs(density.mean()) < 2 * abs(outlier) / 501


@pytest.mark.parametrize("outlier", [1e20, -9.97e36])
def test_an_outlier_in_x_leaves_the_bulk_resolved(rng, outlier):
    x = rng.uniform(size=500)
    table = {"x": np.append(x, outlier), "y": np.append(rng.normal(5 * x), 0)}
    medians = ff.fit(table, x="x", y="y").quantile(0.5, {"x": [0.2, 0.5, 0.8]})
    np.testing.assert_allclose(medians[:, 0], [1, 2.5, 4], atol=0.3)


def test_height_and_slope_at_a_bound(rng):
    density = ff.fit(np.append(rng.exponential(size=20_000), 0), bounds={"y": (0, None)})
    assert density.rows == 20_001
    below, at_bound, above = density.pdf([-1e-9, 0, 0.3])
    assert below == 0
    assert at_bound == pytest.approx(1, rel=0.05)
    assert np.log(above / at_bound) / 0.3 == pytest.approx(-1, rel=0.15)


@pytest.mark.parametrize("expected", [stats.norm(20, 3), stats.gamma(4, scale=2), stats.poisson(3)])
def test_rounded_values_give_a_smooth_curve(rng, expected):
    density = ff.fit(
        expected.rvs(50_000, random_state=rng).round(),
        discrete=[] if expected.dist.name == "poisson" else "auto",
    )
    assert density.chosen["resolution"] == {"y": 1}
    curve = density.pdf(np.linspace(*expected.ppf([0.01, 0.99]), 2000))
    assert count_peaks(curve) == 1
    assert (
        count_peaks(abs(np.diff(curve[::40])), 0.1) <= 2
    )  # a step function has a peak for each step
    edges = np.arange(0.5, 30)
    np.testing.assert_allclose(density.cdf(edges), expected.cdf(edges), atol=0.015)


@pytest.mark.parametrize("off_grid_count", [2, 20, 500])
def test_off_grid_values_cause_no_oscillation(rng, off_grid_count):
    rows = np.append(rng.normal(0, 3, 50_000).round(), rng.normal(0, 3, off_grid_count).round(1))
    y = np.linspace(-5, 5, 81)
    np.testing.assert_allclose(ff.fit(rows).pdf(y), stats.norm.pdf(y, 0, 3), rtol=0.05)


def test_significant_figures_cause_no_oscillation(rng):
    expected, y = stats.lognorm(0.6, scale=10), np.linspace(4, 25, 200)
    density = ff.fit([float(f"{value:.2g}") for value in expected.rvs(20_000, rng)])
    np.testing.assert_allclose(density.pdf(y), expected.pdf(y), rtol=0.1)


@pytest.mark.parametrize("positive", [[5.3], [5.3, 12.1], [0.2, 1, 2, 9.5]])
def test_point_mass_with_few_other_rows(positive):
    rows = np.append(np.zeros(30), positive)
    density = ff.fit(rows, bounds={"y": (0, None)})
    assert density.cdf([0]) == pytest.approx(30 / len(rows))
    assert density.mean() == pytest.approx(rows.mean(), rel=0.2)


def test_point_mass_and_continuous_part_separate(rng):
    positive = rng.gamma(2, 3, 150)
    density = ff.fit(np.append(np.zeros(850), positive))
    continuous = ff.fit(positive, bounds={"y": (0, None)})  # the point mass implies this bound
    assert np.diff(density.cdf([-1e-9, 0]))[0] == pytest.approx(0.85)
    y = np.linspace(0.1, 30, 50)
    np.testing.assert_allclose(density.pdf(y), 0.15 * continuous.pdf(y), rtol=1e-6)
    np.testing.assert_allclose(
        density.quantile([0.1, 0.8, 0.925]), [0, 0, *continuous.quantile(0.5)]
    )
    assert density.mean() == pytest.approx(0.15 * continuous.mean())
    assert (density.sample(4000, seed=0) == 0).mean() == pytest.approx(0.85, abs=0.02)


def test_a_point_mass_follows_x(rng):
    x = rng.random(4000)
    y = np.where(rng.random(4000) < 0.1 + 0.8 * x, 0, rng.gamma(2, 3, 4000))
    density = ff.fit({"x": x, "y": y}, y="y", x="x", bounds={"y": (0, None)})
    zero_probability = density.cdf({"x": [0.1, 0.5, 0.9], "y": 0})
    np.testing.assert_allclose(zero_probability, [0.18, 0.5, 0.82], atol=0.04)


def test_a_narrow_peak_beside_a_wide_one(rng):
    density = ff.fit(np.append(rng.normal(0, 1, 2000), rng.normal(3, 0.02, 2000)))
    np.testing.assert_allclose(density.pdf([0, 3]), [0.1995, 9.976], rtol=0.1)


@pytest.mark.parametrize(
    ("means", "scales", "periodic"),
    [([0, 1000], [0.001, 100], None), ([0, 1e5], [1, 1], None), ([0, 90], [0.01, 9], (0, 360))],
)
def test_peaks_far_narrower_than_the_range(rng, means, scales, periodic):
    rows = rng.normal(means, scales, (2000, 2)).ravel()
    density = ff.fit(rows, periodic=periodic and {"y": periodic})
    y = np.array(means) + np.outer([-1, 0, 1], scales)
    expected = stats.norm.pdf(y, means, scales) / 2
    np.testing.assert_allclose(density.pdf(y.ravel()), expected.ravel(), rtol=0.15)


def test_clock_times_around_midnight(rng):
    density = ff.fit(rng.normal(0, 1, 500) % 24, periodic={"y": (0, 24)})
    assert count_peaks(density.pdf(np.linspace(-12, 12, 500))) == 1
    assert abs((density.mean() + 12) % 24 - 12) < 0.15


@pytest.mark.parametrize("x", [None, "x"])
def test_counts_repeat_rows_and_zeros_remove_them(rng, x):
    table = {"x": rng.random(200), "y": rng.gamma(3, size=200)}
    counts = rng.integers(0, 4, 200)
    repeated = {name: v.repeat(counts) for name, v in table.items()}
    expected = ff.fit(repeated, y="y", x=x, correlation_time=1)
    counted = ff.fit(table | {"n": counts}, y="y", x=x, counts="n", correlation_time=1)
    np.testing.assert_allclose(counted.pdf(table), expected.pdf(table), rtol=1e-5)

    expected = ff.fit({name: v[counts > 0] for name, v in table.items()}, y="y", x=x)
    weighted = ff.fit(table | {"w": 1e-30 * (counts > 0)}, y="y", x=x, weights="w")
    np.testing.assert_allclose(weighted.pdf(table), expected.pdf(table), rtol=1e-5)


def test_importance_weights_add_up_to_the_effective_rows(rng):
    y = rng.normal(0, 2, 20_000)
    weights = stats.norm.pdf(y, 1, 1) / stats.norm.pdf(y, 0, 2)
    density = ff.fit({"y": y, "w": weights}, y="y", weights="w")
    assert density.effective_rows == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
    np.testing.assert_allclose(density.quantile([0.16, 0.5, 0.84]), [0, 1, 2], atol=0.05)


def test_weights_that_span_twelve_orders_along_x(rng):
    x = rng.random(4000)
    table = {"x": x, "y": rng.normal(np.sin(6 * x), 0.2), "w": 10 ** (12 * x)}
    density, points = ff.fit(table, y="y", x="x", weights="w"), np.linspace(0.05, 0.95, 7)
    np.testing.assert_allclose(density.mean({"x": points}), np.sin(6 * points), atol=0.05)


def test_masked_region_is_interpolated(rng):
    row, column = np.indices((40, 40))
    rate = 60 * np.exp(-((row - 20) ** 2 + (column - 18) ** 2) / 200)
    image = rng.poisson(rate).astype(float)
    image[16:24, 12:20] = np.nan
    density = ff.fit(image, counts="counts")
    points = [[20, 16], [17, 13], [10, 25]]
    expected = [rate[tuple(point)] / rate.sum() for point in points]
    np.testing.assert_allclose(density.pdf(points), expected, rtol=0.08)


@pytest.mark.parametrize("function", [np.sin, np.exp, np.sign, lambda x: 2 * x])
def test_an_exact_function(rng, function):
    x = rng.uniform(-3, 3, 400)
    density = ff.fit({"x": x, "y": function(x)}, y="y", x="x")
    y = np.unique(density.quantile(np.linspace(1e-3, 1 - 1e-3, 2001), {"x": 1.0}))
    assert np.trapezoid(density.pdf({"x": 1.0, "y": y}), y) == pytest.approx(1, abs=0.01)
    assert density.quantile([0.5], {"x": 1.0})[0, 0] == pytest.approx(function(1.0), abs=0.15)


@pytest.mark.parametrize("rows", [[0.3], [0.3, 0.3], [0.0, 1.0], [0.2, 0.7]])
def test_one_or_two_rows_within_bounds(rng, rows):
    y = np.linspace(0, 1, 5001)
    pdf = ff.fit(rows, bounds={"y": (0, 1)}).pdf(y)
    assert np.trapezoid(pdf, y) == pytest.approx(1, abs=1e-4)
    assert pdf.min() > 0


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        ({"speed": [2.0] * 9}, {}, "'speed' is constant"),
        ({"speed": [1, 2, 3], "hour": 4}, {"x": "hour"}, "'hour' is constant"),
        ({"speed": [np.nan] * 3}, {}, "No usable rows in 'speed'"),
        ({"speed": []}, {}, "No usable rows in 'speed'"),
        ({"speed": [1, 2], "w": [1, -1]}, {"weights": "w"}, "'w' holds negative weights"),
        ({"speed": [1, 2, np.inf]}, {}, "'speed' holds inf"),
        ({"speed": [1, 2, 9]}, {"bounds": {"speed": (0, 5)}}, "leaves out 1 of 3 rows"),
        ({"speed": [1, 2]}, {"grid": 10**12}, "Reduce grid"),
        ({"speed": [1, 2]}, {"resolution": -1}, "resolution=-1.*greater than"),
        ({"speed": [1, 2]}, {"device": "tpu"}, "'auto', 'cpu' or 'gpu'"),
    ],
)
def test_invalid_input_raises(table, settings, message):
    with pytest.raises(ff.InputError, match=message):
        ff.fit(table, y="speed", **settings)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_a_lattice_beyond_the_memory_limit_raises():
    program = """
import resource, fieldfit as ff
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
ff.fit([[0, 1], [1, 0], [2, 2]], grid=5000, device="cpu")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "InputError: grid=5000 needs about" in result.stderr


def test_rows_are_dropped_with_a_count():
    table = {"y": [1, 2, np.nan, 3, 9, 2.5], "x": [1, np.nan, np.nan, 2, 3, 4]}
    with pytest.warns(ff.DataWarning, match="Dropped 2 rows"):
        density = ff.fit(table, y="y", x="x", bounds={"y": (0, 5)}, outside="drop")
    assert density.rows == 3


def test_the_callers_arrays_are_not_changed(rng):
    table = {"x": rng.normal(0, 9, 300), "y": rng.normal(size=300), "w": rng.random(300)}
    for column in table.values():
        column.flags.writeable = False
    density = ff.fit(table, y="y", x="x", weights="w", periodic={"x": (0, 1)})
    assert np.isfinite(density.logpdf(table)).all()
