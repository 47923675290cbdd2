"""Point masses at an end of y, such as dry days: their detection, their bounds and `atoms`."""

import numpy as np
import pytest
from scipy import stats

import fieldfit as ff
from fieldfit.api.density import Density
from fieldfit.config.settings import parse_settings
from fieldfit.fitting.batch import fit_many
from fieldfit.fitting.dataset import DatasetCache


def make_rain(dry_share, rng, row_count=2000):
    """Return amounts rounded to 0.1, with every trace recorded as 0.1."""
    amounts = rng.gamma(0.45, 6, row_count).clip(0.1)
    return np.where(rng.random(row_count) < dry_share, 0, amounts).round(1)


@pytest.mark.parametrize("bounds", [None, {"y": (0, None)}])
@pytest.mark.parametrize("dry_share", [0.15, 0.34, 0.9])
def test_cdf_at_zero_is_the_dry_share(dry_share, bounds):
    rain = make_rain(dry_share, np.random.default_rng(0))
    density = ff.fit(rain, bounds=bounds)
    assert density.cdf([-1e-9, 0]) == pytest.approx([0, np.mean(rain == 0)])
    assert density.probability(0) == pytest.approx(np.mean(rain == 0))
    assert density.quantile(0) == density.sample(5000, seed=0).min() == 0
    assert density.probability(np.arange(5000) / 10).sum() == pytest.approx(1, abs=1e-3)
    assert density.mean() == pytest.approx(rain.mean(), rel=0.1)
    assert density.pdf(-0.01) < 1e-9
    assert np.isfinite(density.logpdf(-5)) == (bounds is None)


def test_dry_share_follows_x():
    rng = np.random.default_rng(1)
    x, given = rng.random(3000), {"x": [0.2, 0.8], "y": 0}
    density = ff.fit({"x": x, "y": make_rain(0.2 + 0.5 * x, rng, 3000)}, x="x", y="y")
    np.testing.assert_allclose(density.cdf(given), [0.3, 0.6], atol=0.04)
    assert density.posterior(100).sample(2000, given, seed=0).min() == 0


def test_every_station_of_a_store_has_its_dry_share(tmp_path):
    rng = np.random.default_rng(2)
    stations = {name: make_rain(share, rng, 600) for name, share in (("a", 0.2), ("b", 0.7))}
    stations["c"] = rng.normal(size=600)
    rows = [f"{name},{value}" for name, values in stations.items() for value in values]
    (tmp_path / "rain.csv").write_text("\n".join(["site,y", *rows]))
    workflow = {"data": tmp_path / "rain.csv", "y": "y", "group_by": "site"}
    results = ff.run(workflow, output=tmp_path / "out.zarr", progress=False)
    expected = [np.mean(values <= 0) for values in stations.values()]
    actual = results.cdf({"y": [0]}).values.ravel()
    np.testing.assert_allclose(actual[:2], expected[:2])
    assert actual[2] == pytest.approx(expected[2], abs=0.03)


@pytest.mark.parametrize("atoms", ["auto", [0]])
def test_counts_rain_and_scores_fit_together_as_they_do_alone(atoms, device):
    rng, settings = np.random.default_rng(8), {"y": "y", "atoms": atoms}
    columns = [
        make_rain(0.4, rng, 300),
        rng.poisson(1, 300).astype(float),
        rng.normal(50, 35, 300).clip(0, 100),
        rng.normal(size=300),
    ]
    parsed, points = parse_settings(settings), [0, 1, 2]
    jobs = [(DatasetCache(lambda y=y: [{"y": y}]), parsed) for y in columns]
    for y, result in zip(columns, fit_many(jobs, device), strict=True):
        expected = ff.fit({"y": y}, device="cpu", **settings).logpdf(points)
        np.testing.assert_allclose(Density(result).logpdf(points), expected, atol=0.01)


def test_atoms_at_both_ends_bound_the_rest():
    scores = np.random.default_rng(3).normal(50, 35, 3000).clip(0, 100)
    density = ff.fit(scores)
    assert density.quantile([0, 1]).tolist() == [0, 100]
    y = np.array([1.0, 50, 99])
    np.testing.assert_allclose(density.pdf(y), stats.norm.pdf(y, 50, 35), rtol=0.2)


@pytest.mark.parametrize(
    "values",
    [np.arange(2400) % 24, stats.expon(0, 2).ppf(np.arange(1, 3000) / 3000).round(1)],
    ids=["hours", "rounded exponential"],
)
def test_zero_of_a_rounded_measurement_is_no_atom(values):
    assert not ff.fit(values).atoms()[0].size


def test_distant_code_does_not_bound_the_rest():
    values = np.append(np.random.default_rng(4).normal(size=500), [-999] * 50)
    assert ff.fit(values).pdf(0) == pytest.approx(0.3989 * 500 / 550, rel=0.1)


def test_declared_atoms_replace_detection():
    values = np.random.default_rng(5).normal(size=1000).astype(np.float32)
    values[:10], values[10:300] = 0.1, 2
    atoms, shares = ff.fit(values, atoms=[0.1, -1]).atoms()
    np.testing.assert_allclose(atoms, [-1, 0.1], rtol=1e-6)
    np.testing.assert_allclose(shares, [0.0005, 0.01], rtol=0.01)
    assert not ff.fit(values, atoms=[]).atoms()[0].size


@pytest.mark.parametrize(
    ("values", "settings", "message"),
    [
        ([0, 1, 1, 0], {"atoms": [0, 1]}, "no continuous part"),
        ([0, 1, 2], {"atoms": [5], "bounds": {"y": (0, 3)}}, "within bounds"),
        (np.eye(2), {"atoms": [0]}, "one y"),
    ],
)
def test_invalid_atoms_are_named(values, settings, message):
    with pytest.raises(ff.InputError, match=message):
        ff.fit(values, **settings)


@pytest.mark.parametrize("periodic", [None, {"y": (-0.5, 39.5)}])
def test_probability_of_a_rounding_step(periodic):
    values = np.random.default_rng(6).normal(20, 6, 3000).round()
    density, k = ff.fit(values, periodic=periodic), np.arange(40)
    expected = np.diff(stats.norm.cdf(np.arange(41) - 0.5, 20, 6))
    np.testing.assert_allclose(density.probability(k), expected, atol=0.005)
    np.testing.assert_allclose(density.probability(k[1:]), np.diff(density.cdf(k + 0.5)), atol=1e-9)
    assert density.probability(1e6) > 0
    assert ff.fit(values + np.linspace(0, 1, 3000)).probability(20) == 0


def test_probability_of_two_rounding_steps():
    values = np.random.default_rng(7).multivariate_normal([0, 0], [[4, 3], [3, 4]], 3000).round()
    k = np.arange(-15, 16)
    masses = ff.fit(values).probability({"y0": k[:, None], "y1": k}).reshape(31, 31)
    assert masses.sum() == pytest.approx(1, abs=2e-3)
    assert masses[15, 15] == pytest.approx((values == 0).all(axis=1).mean(), abs=0.01)
