"""Whole-number y: detection, the mass function's queries, draws, sweeps and stores."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import fieldfit as ff
from fieldfit.distributions.batch import stack_distributions, tabulate_many
from fieldfit.distributions.grid import OutputGridAxis
from fieldfit.fitting.count_bins import choose_bins
from fieldfit_kernels.backend import to_host

INTEGERS = np.arange(30_000)
RNG = np.random.default_rng(7)
X = RNG.uniform(0, 1, 1500)
TABLE = {"x": X, "y": RNG.poisson(np.exp(3 * X - 2)), "z": RNG.poisson(1 + X)}


@pytest.fixture(scope="module")
def conditional():
    return ff.fit(TABLE, x="x", y="y")


@pytest.mark.parametrize("bounds", [None, {"y": (0, None)}])
@pytest.mark.parametrize("rate", [0.02, 0.3, 4])
def test_poisson_counts_have_their_mean_and_probabilities(rate, bounds):
    y = np.random.default_rng(1).poisson(rate, 5000)
    density = ff.fit(y, bounds=bounds)
    assert density.mean() == pytest.approx(y.mean(), rel=0.02)
    expected = stats.poisson(rate).pmf(range(4))
    np.testing.assert_allclose(density.probability([0, 1, 2, 3]), expected, atol=0.015)
    assert ff.fit(np.append(y, 3), bounds=bounds).pdf(0) == pytest.approx(density.pdf(0), rel=0.02)


@pytest.mark.parametrize(
    ("values", "settings", "expected"),
    [
        (RNG.integers(0, 2, 100), {}, True),
        (RNG.binomial(4, 0.8, 300) + 1, {}, True),
        (RNG.normal(170, 8, 500).round(), {}, False),
        (RNG.normal(10, 2, 500).round(), {}, False),
        (RNG.normal(0, 2, 500).round(), {}, False),
        (RNG.poisson(1, 300) * 5, {}, False),
        (np.array([1, 2, 3, 5]), {}, False),
        (RNG.poisson(2, 300), {"resolution": 1}, False),
        (RNG.poisson(2, 300), {"discrete": []}, False),
        (RNG.poisson(50, 300), {"discrete": ["y"]}, True),
    ],
)
def test_only_small_or_declared_counts_are_discrete(values, settings, expected):
    samples = ff.fit(values, **settings).sample(100, seed=0)
    assert (samples == samples.round()).all() == expected


@pytest.mark.parametrize(
    ("truth", "bounds"),
    [
        (stats.poisson(3), (0, None)),
        (stats.nbinom(0.3, 0.01), (0, None)),
        (stats.poisson(1000), (0, None)),
        (stats.binom(400, 0.5), (3, 400)),
        (stats.binom(10, 0.7), (0, 10)),
    ],
)
def test_queries_agree_with_sums_over_the_integers(truth, bounds):
    density = ff.fit(truth.rvs(1000, random_state=2), discrete=["y"], bounds={"y": bounds})
    masses = density.probability(INTEGERS)
    assert masses.sum() == pytest.approx(1)
    assert stats.entropy(truth.pmf(INTEGERS[:1500]), masses[:1500] + 1e-300) < 0.04
    assert density.mean() == pytest.approx(masses @ INTEGERS)
    np.testing.assert_allclose(density.cdf(INTEGERS + 0.9), masses.cumsum(), atol=1e-12)
    levels = np.array([1e-7, 0.01, 0.4, 0.97, 1 - 1e-7])
    np.testing.assert_array_equal(
        density.quantile(levels), np.searchsorted(masses.cumsum(), levels)
    )
    likely = INTEGERS[masses > 1e-6]
    np.testing.assert_array_equal(density.quantile(density.cdf(likely)), likely)
    assert density.quantile([0, 1]).tolist() == [bounds[0], bounds[1] or np.inf]
    frequencies = np.bincount(density.sample(20_000, seed=0).astype(int), minlength=len(masses))
    assert abs(frequencies.cumsum() / 20_000 - masses.cumsum()).max() < 0.015
    assert density.probability([-1, 5.5, np.inf]).tolist() == [0, 0, 0]
    assert np.isfinite(density.logpdf(bounds[1] or 1e9))
    table = density.to_xarray()["density"]
    np.testing.assert_allclose(table.integrate("y"), 1, atol=masses.max())


@settings(max_examples=60)
@given(st.lists(st.integers(0, 10**7), min_size=5, max_size=5), st.integers(4, 128), st.booleans())
def test_bins_partition_the_support(values, max_count, is_bounded):
    quantiles = np.sort(values).astype(float)
    high = quantiles[-1] + 1 if is_bounded else np.inf
    bins = choose_bins(quantiles, (0, high), max_count)
    assert 2 <= len(bins) <= max_count
    assert (bins.sizes >= 1).all()
    np.testing.assert_array_equal(np.append(0, bins.sizes.cumsum()), [*bins.starts, high + 1])


def test_counts_follow_x(conditional):
    x, k = np.array([0.1, 0.5, 0.9]), np.arange(40)
    masses = conditional.probability({"x": x[:, None], "y": k}).reshape(3, -1)
    np.testing.assert_allclose(masses, stats.poisson(np.exp(3 * x[:, None] - 2)).pmf(k), atol=0.04)
    np.testing.assert_allclose(conditional.mean({"x": x}), masses @ k, rtol=1e-4)
    expected = [np.searchsorted(row.cumsum(), [0.5, 0.95]) for row in masses]
    np.testing.assert_array_equal(conditional.quantile([0.5, 0.95], {"x": x}), expected)
    table = conditional.to_xarray()["density"].sel(y=2)
    np.testing.assert_allclose(table, conditional.probability({"x": table.x.values, "y": 2}))
    assert conditional.field["y"].values[:3] == pytest.approx([0, 1, 2])


def test_two_counts_have_a_joint_mass_function():
    density, k = ff.fit(TABLE, y=["y", "z"], discrete=["y", "z"]), np.arange(60)
    masses = density.probability({"y": k[:, None], "z": k}).reshape(60, 60)
    assert masses.sum() == pytest.approx(1)
    assert masses[0, 1] == pytest.approx(np.mean((TABLE["y"] == 0) & (TABLE["z"] == 1)), abs=0.02)
    np.testing.assert_allclose(density.mean(), [masses.sum(1) @ k, masses.sum(0) @ k], rtol=1e-5)
    np.testing.assert_allclose(density.to_xarray()["density"][:4, :5], masses[:4, :5])
    samples = density.sample(3000, seed=0)
    assert density.calibration({"y": samples[:, 0], "z": samples[:, 1]}).p_value > 0.01


def test_frequency_table_equals_its_rows():
    values, counts = np.unique(TABLE["z"], return_counts=True)
    counted, expanded = ff.fit({"y": values, "n": counts}, y="y", counts="n"), ff.fit(TABLE["z"])
    np.testing.assert_allclose(counted.probability(values), expanded.probability(values), rtol=1e-3)


def test_batch_matches_single_distributions(conditional, device, xp):
    (values,) = conditional.distribution.parameters
    members = [conditional.distribution.replace_parameters(v) for v in (values, values[::-1])]
    grid = {"x": OutputGridAxis(np.linspace(0, 1, 4)), "y": OutputGridAxis(np.arange(31) - 0.5)}
    columns = [grid["x"].centres.repeat(30), np.tile(grid["y"].centres, 3)]
    expected = np.array([member.logpdf(columns) for member in members])
    batch = stack_distributions(members, device)
    actual = batch.logpdf([xp.asarray(np.array([column] * 2)) for column in columns])
    np.testing.assert_allclose(to_host(actual), expected)
    tables = tabulate_many(members, grid, device)
    np.testing.assert_allclose(tables.reshape(2, -1), np.exp(expected), atol=1e-12)


def test_band_of_a_probability_is_the_binomial_interval():
    posterior = ff.fit(np.repeat([0, 1], [300, 100]), bounds={"y": (0, 1)}).posterior(1000)
    expected = stats.beta(100, 300).ppf([0.05, 0.95])
    np.testing.assert_allclose(np.ravel(posterior.band([1])), expected, atol=0.008)
    np.testing.assert_allclose(posterior.interval(lambda draw: draw.mean()), expected, atol=0.008)


def test_sweep_stores_and_scores_probabilities(tmp_path):
    rates, rng = {"rare": 0.002, "common": 2.0}, np.random.default_rng(3)
    rows = [f"{name},{y}" for name, rate in rates.items() for y in rng.poisson(rate, 300)]
    (tmp_path / "rows.csv").write_text("\n".join(["site,y", *rows]))
    workflow = {"data": tmp_path / "rows.csv", "y": "y", "group_by": "site", "discrete": ["y"]}
    results = ff.run(workflow | {"folds": 2, "draws": 200}, output=tmp_path / "a", progress=False)
    for name, rate in rates.items():
        run = results.dataset.sel(dataset=name)
        np.testing.assert_allclose(
            run["density"], results.density(name).probability(run["y"].values)
        )
        assert run["cv_log_likelihood"] == pytest.approx(-stats.poisson(rate).entropy(), abs=0.1)
        assert run["lower"][0] < run["density"][0] < run["upper"][0]


@pytest.mark.parametrize(
    ("values", "settings", "message"),
    [
        ([0, 1.5, 2], {}, "whole numbers"),
        ([-1, 0, 2], {}, "least possible value"),
        ([0, 1, 2], {"periodic": {"y": (0, 3)}}, "periodic"),
        ([0, 1, 2], {"discrete": ["z"]}, "every column"),
    ],
)
def test_invalid_discrete_column_is_named(values, settings, message):
    with pytest.raises(ff.InputError, match=message):
        ff.fit(values, **{"discrete": ["y"]} | settings)
