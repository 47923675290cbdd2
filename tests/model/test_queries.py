"""Every query against numerical integration of `pdf`, in every kind of frame."""

import numpy as np
import pytest
from scipy import integrate, stats

import fieldfit as ff
from fieldfit.distributions.batch import tabulate_many

RNG = np.random.default_rng(0)
X = RNG.gamma(3, 1, 600)
NOISE = RNG.normal(size=600)
CASES = {
    "box": (X + NOISE, {"frame": "box"}),
    "location_scale": (3 * X + X * NOISE / 4, {"frame": "adaptive"}),
    "logarithmic": (np.exp(X / 3 + NOISE / 2), {"frame": "adaptive"}),
    "bounded": (abs(X + NOISE), {"frame": "adaptive", "bounds": {"y": (0, 30)}}),
    "periodic": (X + NOISE, {"periodic": {"y": (-1, 4)}, "grid": 9}),
    "rounded": ((3 * X + NOISE).round(), {"bounds": {"y": (-3, None)}}),
}
GIVEN = {"x": [0.7, 2.5, 6.0, 20.0]}  # the last is beyond the rows


@pytest.fixture(scope="module", params=CASES)
def density(request):
    y, settings = CASES[request.param]
    return ff.fit({"x": X, "y": y}, y="y", x="x", **settings)


def evaluate_curve(density, x):
    low, high = density.result.settings.get_limits("y")
    y = np.unique(np.sinh(np.linspace(-12, 12, 200_001)).clip(low, high))
    return y, density.pdf({"x": x, "y": y})


def test_pdf_integrates_to_the_cdf(density):
    for x in GIVEN["x"]:
        y, pdf = evaluate_curve(density, x)
        cumulative = integrate.cumulative_trapezoid(pdf, y, initial=0)
        assert cumulative[-1] == pytest.approx(1, abs=1e-4)
        np.testing.assert_allclose(density.cdf({"x": x, "y": y}), cumulative, atol=1e-4)


def test_quantile_inverts_cdf(density):
    levels = np.array([1e-6, 0.01, 0.3, 0.5, 0.9, 0.99999])
    quantiles = density.quantile(levels, GIVEN)
    assert quantiles.shape == (4, 6)
    actual_levels = density.cdf({"x": np.array(GIVEN["x"])[:, None], "y": quantiles})
    np.testing.assert_allclose(actual_levels, np.tile(levels, 4), atol=1e-8)


def test_mean_matches_numerical_integral(density):
    for x, mean in zip(GIVEN["x"], density.mean(GIVEN), strict=True):
        y, pdf = evaluate_curve(density, x)
        expected = np.trapezoid(y * pdf, y)
        if density.result.settings.periodic:
            angle = np.angle(np.trapezoid(np.exp(2j * np.pi * (y + 1) / 5) * pdf, y))
            expected = angle % (2 * np.pi) * 5 / (2 * np.pi) - 1
        assert mean == pytest.approx(expected, rel=3e-3, abs=3e-3)


def test_samples_follow_the_cdf(density):
    draws = density.sample(3000, GIVEN, seed=1)
    assert draws.shape == (4, 3000)
    np.testing.assert_array_equal(draws, density.sample(3000, GIVEN, seed=1))
    for x, values in zip(GIVEN["x"], draws, strict=True):
        assert stats.kstest(values, lambda y, x=x: density.cdf({"x": x, "y": y})).pvalue > 1e-3


def test_table_holds_cell_averages(density):
    axes = density.result.build_grid()
    if not axes["y"].is_lattice:
        cdf = density.cdf({"x": axes["x"].centres[:, None], "y": axes["y"].edges})
        expected = np.diff(cdf.reshape(len(axes["x"].centres), -1)) / np.diff(axes["y"].edges)
    else:
        expected = density.pdf({"x": axes["x"].centres[:, None], "y": axes["y"].centres})
    np.testing.assert_allclose(
        tabulate_many([density.distribution], axes)[0].ravel(), expected.ravel(), atol=1e-9
    )


def test_nonfinite_point_affects_only_its_own_result(density):
    x, y = [2, np.nan, 2, 2, 2, np.inf], [2, 2, np.nan, -1e200, np.inf, 2]
    log_densities = density.logpdf({"x": x, "y": y})
    assert log_densities[0] == density.logpdf({"x": 2, "y": 2})[0]
    assert np.isnan(log_densities[1:3]).all()
    assert np.isfinite(log_densities[3]) == (density.result.settings.bounds is None)
    assert log_densities[5] == density.logpdf({"x": 1e200, "y": 2})[0] > -np.inf
    assert np.isnan(density.quantile([0.5], {"x": [1, np.nan]})).tolist() == [[False], [True]]


@pytest.mark.parametrize("frame", ["box", "adaptive"])
@pytest.mark.parametrize("x", [None, "x"])
def test_joint_queries_match_numerical_integrals(frame, x):
    table = {"x": X, "a": X + NOISE, "b": 2 * NOISE + np.random.default_rng(1).normal(size=600)}
    density = ff.fit(table, y=["a", "b"], x=x, frame=frame)
    given = {"x": 3.0} if x else None
    line = 3 * np.sinh(np.linspace(-4, 4, 601))
    a, b = np.meshgrid(line + 3, line, indexing="ij")
    mass = density.pdf({"x": 3.0, "a": a, "b": b}).reshape(a.shape)
    mass *= np.outer(np.gradient(line), np.gradient(line))
    assert mass.sum() == pytest.approx(1, abs=2e-3)
    expected = [(mass * a).sum(), (mass * b).sum()]
    np.testing.assert_allclose(density.mean(given).ravel(), expected, atol=0.02)
    draws = density.sample(40_000, given, seed=0).reshape(-1, 2)
    inside = (draws[:, 0] - 3 > draws[:, 1]).mean()
    assert inside == pytest.approx(mass[a - 3 > b].sum() + np.trace(mass) / 2, abs=0.01)
    tabulated = density.to_xarray()["density"].integrate(["a", "b"])
    assert float(tabulated.median()) == pytest.approx(1, abs=0.02)
    with pytest.raises(ff.InputError, match="one y"):
        density.quantile([0.5], given)


def test_queries_accept_and_return_dates():
    days = np.datetime64("2020-01-01") + RNG.normal(100, 10, 2000).astype("m8[D]")
    density = ff.fit({"day": days}, y="day")
    assert abs(density.quantile([0.5])[0] - np.datetime64("2020-04-10")) < np.timedelta64(2, "D")
    assert density.pdf({"day": ["2020-04-10"]})[0] == pytest.approx(0.0399, rel=0.1)
    with pytest.raises(ff.InputError, match="held dates"):
        density.pdf({"day": [3.0]})
