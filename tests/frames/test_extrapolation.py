"""p(y|x) where x is beyond the range of the rows."""

import numpy as np
import pytest
from scipy.integrate import cumulative_trapezoid

import fieldfit as ff
from fieldfit.distributions.batch import tabulate_many
from fieldfit.distributions.grid import OutputGridAxis

BOUNDS = {"unbounded": None, "positive": {"y": (-5, None)}, "interval": {"y": (-5, 60)}}


def create_line(row_count=500, seed=0, slope=2.0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, row_count)
    return {"x": x, "y": slope * x + rng.normal(size=row_count)}


@pytest.mark.parametrize("row_count", [15, 500])
@pytest.mark.parametrize(("x", "edge"), [(100, 10), (15, 10), (-40, 0)])
@pytest.mark.parametrize("slope", [2, -30])
def test_interval_covers_a_trend_that_continues_and_one_that_stops(slope, x, edge, row_count):
    density = ff.fit(create_line(row_count, slope=slope), x="x", y="y")
    ((lower, upper),) = density.quantile([0.05, 0.95], {"x": [x]})
    assert lower < min(slope * x, slope * edge) and max(slope * x, slope * edge) < upper
    assert upper - lower < (4 if row_count > 100 else 8) * abs(slope * (x - edge))


def test_spread_grows_from_the_edge_without_a_trend():
    table = create_line(slope=0)
    x = table["x"].max() + np.array([0, 1e-6, 10, 100, 1e6])
    widths = np.diff(ff.fit(table, x="x", y="y").quantile([0.05, 0.95], {"x": x})).ravel()
    assert widths[1] == pytest.approx(widths[0], 1e-5)
    assert (widths[2:] > 1.3 * widths[1:-1]).all()


def test_two_x_extend_by_their_own_trends():
    table = create_line(1000) | {"b": np.random.default_rng(1).random(1000)}
    table["y"] = table["y"] + 30 * np.sin(4 * table["b"])
    density = ff.fit(table, x=["x", "b"], y="y")
    ((lower, upper),) = density.quantile([0.05, 0.95], {"x": [60], "b": [0.4]})
    assert lower < 20 + 30 and upper > 120 + 30


@pytest.mark.parametrize("row_count", [15, 500])
@pytest.mark.parametrize("bounds", BOUNDS)
def test_queries_agree_beyond_the_rows(bounds, row_count):
    density = ff.fit(create_line(row_count), x="x", y="y", bounds=BOUNDS[bounds])
    levels, given = np.linspace(0.001, 0.999, 4000), {"x": [25.0]}
    (y,) = density.quantile(levels, given)
    points = {"x": np.full(len(y), 25.0), "y": y}
    np.testing.assert_allclose(density.cdf(points), levels, atol=1e-8)
    integrals = cumulative_trapezoid(density.pdf(points), y, initial=0.0)
    np.testing.assert_allclose(integrals, levels - levels[0], atol=2e-3)
    assert density.mean(given)[0] == pytest.approx(y.mean(), 0.05)
    assert y[200] < 20 and y[-200] > 50
    assert np.isfinite(density.logpdf({"x": [25, 1e100], "y": [-5.0, 59.0]})).all()


def test_two_y_are_sampled_from_their_density():
    table = create_line() | {"z": np.random.default_rng(1).normal(size=500)}
    density = ff.fit(table | {"z": table["z"] - table["y"]}, x="x", y=["y", "z"])
    y, z = density.sample(4000, {"x": [30.0]}, seed=0)[0].T
    assert np.quantile(z, 0.05) < -60 and np.quantile(z, 0.95) > -20
    grid = np.meshgrid(np.arange(0.25, 70, 0.5), np.arange(-69.75, 0, 0.5))
    points = {"x": np.full(grid[0].size, 30.0), "y": grid[0].ravel(), "z": grid[1].ravel()}
    expected = np.mean((abs(y - 35) < 35) & (abs(z + 35) < 35))
    assert density.pdf(points).sum() / 4 == pytest.approx(expected, abs=0.03)


def test_tables_of_a_batch_match_the_cdf(device):
    fits = [ff.fit(create_line(seed=seed, slope=2 + seed), x="x", y="y") for seed in range(2)]
    edges = np.linspace(-50, 150, 41)
    grid = {"x": OutputGridAxis(np.array([0.0, 10, 50])), "y": OutputGridAxis(edges)}
    tables = tabulate_many([fit.result.distribution for fit in fits], grid, device)
    for fit, table in zip(fits, tables, strict=True):
        levels = [fit.cdf({"x": np.full(41, x), "y": edges}) for x in (5.0, 30.0)]
        np.testing.assert_allclose(table, np.diff(levels) / 5, atol=1e-9)
