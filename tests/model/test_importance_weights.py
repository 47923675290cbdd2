"""Weights that vary along y give the right density wherever there are rows."""

import numpy as np
import pytest
from scipy import special, stats

import fieldfit as ff
from fieldfit.config.settings import parse_settings
from fieldfit.observations import prepare_batch, validate_sources
from fieldfit_kernels.backend import to_host

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def compute_double_well(y):
    """Return a log density that spans 30 decades on (−1.5, 1.5)."""
    grid = np.linspace(-1.5, 1.5, 30_001)
    return -44 * (y**2 - 1) ** 2 - np.log(np.trapezoid(np.exp(-44 * (grid**2 - 1) ** 2), grid))


def fit_double_well(seed, noise=0.0, offset=0.0, device="cpu"):
    rng = np.random.default_rng(seed)
    y = rng.uniform(-1.5, 1.5, 3000)
    table = {"y": y, "l": compute_double_well(y) + noise * rng.normal(size=3000) + offset}
    return ff.fit(table, y="y", log_weights="l", device=device)


@pytest.mark.parametrize("noise", [0, 1])
def test_double_well_over_thirty_decades(device, noise):
    points = np.linspace(-1.45, 1.45, 59)
    actual = fit_double_well(0, noise, device=device).logpdf(points)
    np.testing.assert_allclose(actual, compute_double_well(points), atol=0.3 + 0.3 * noise)


def test_offset_of_log_weights_changes_nothing():
    points = np.linspace(-1.4, 1.4, 15)
    actual, expected = (fit_double_well(1, offset=each).logpdf(points) for each in (-54_321.7, 0))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_bands_cover_the_barrier_and_the_wells():
    points, coverages = np.linspace(-1.4, 1.4, 29), []
    for seed in range(4):
        lower, upper = np.log(fit_double_well(seed).posterior(100).band(points))
        assert np.median(upper - lower) < 0.4
        coverages.append(
            abs(compute_double_well(points) - (lower + upper) / 2) < (upper - lower) / 2
        )
    assert np.mean(coverages) > 0.75


@pytest.mark.parametrize("bounds", [None, {"energy": (100, None)}])
def test_power_law_over_thirty_decades(bounds):
    energies, points = (
        10 ** np.random.default_rng(2).uniform(2, 10, 8000),
        np.logspace(2.2, 9.8, 20),
    )
    table = {"energy": energies, "w": energies**-2.7}
    density = ff.fit(table, y="energy", weights="w", bounds=bounds)
    np.testing.assert_allclose(
        density.logpdf(points), stats.pareto.logpdf(points, 2.7, 0, 100), atol=0.3
    )


def test_conditional_density_with_weights_along_both_axes():
    rng = np.random.default_rng(3)
    x = rng.random(4000)
    y = rng.normal(3 * x, 1.5)
    log_weights = 30 * x + stats.norm.logpdf(y, 3 * x, 0.4) - stats.norm.logpdf(y, 3 * x, 1.5)
    density = ff.fit({"x": x, "y": y, "l": log_weights}, x="x", y="y", log_weights="l")
    points = {"x": np.linspace(0.1, 0.9, 9), "y": np.linspace(-2, 5, 9)}
    expected = stats.norm.logpdf(points["y"], 3 * points["x"], 0.4)
    np.testing.assert_allclose(density.logpdf(points), expected, atol=0.3)


def test_free_energy_surface_on_a_torus():
    def compute_field(a, b):
        return 8 * np.cos(a) + 6 * np.cos(2 * b) + 5 * np.sin(a + b)

    a, b = np.random.default_rng(4).uniform(0, 2 * np.pi, (2, 6000))
    table, periodic = (
        {"a": a, "b": b, "l": compute_field(a, b)},
        dict.fromkeys("ab", (0, 2 * np.pi)),
    )
    density = ff.fit(table, y=["a", "b"], log_weights="l", periodic=periodic)
    grid = np.arange(200) * np.pi / 100
    log_normalizer = special.logsumexp(compute_field(grid[:, None], grid), b=(np.pi / 100) ** 2)
    np.testing.assert_allclose(density.logpdf(table), table["l"] - log_normalizer, atol=0.35)


def test_point_mass_keeps_its_weighted_share():
    y = np.append(np.random.default_rng(5).uniform(0, 20, 2000), np.zeros(500))
    weights = np.where(y == 0, 0.2, np.exp(-y))
    density = ff.fit({"y": y, "w": weights}, y="y", weights="w", bounds={"y": (0, 20)})
    assert density.cdf([0])[0] == pytest.approx(100 / weights.sum())
    assert np.diff(density.logpdf([3, 18]))[0] == pytest.approx(-15, abs=0.3)


def test_only_weights_that_vary_along_y_get_an_exposure_whatever_the_batch(device):
    def prepare(tables, device):
        settings = parse_settings({"x": "x", "y": "y", "log_weights": "l", "correlation_time": 1})
        (batch,), _ = validate_sources([lambda t=t: [t] for t in tables], settings, device)
        return prepare_batch(batch, settings)

    rng, tables = np.random.default_rng(6), []
    for index, size in enumerate((600, 1000, 700, 800)):
        x, noise = rng.random(size), rng.normal(size=size)
        y = np.sin(6 * x) + rng.normal(0, 0.3, size)
        tables.append(
            {"x": x, "y": y, "l": [noise, 9 * np.sin(6 * x), 5 * y, np.cos(5 * y)][index]}
        )
    prepared = prepare(tables, device)
    assert prepared.weight_scale.is_used.tolist() == [False, False, True, True]
    (rows,) = prepared.iter_chunks()
    for table, weights in zip(tables, to_host(rows.weights), strict=True):
        (alone,) = prepare([table], "cpu").iter_chunks()
        np.testing.assert_allclose(weights[: len(table["x"])], alone.weights[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"log_weights": "l", "weights": "l"}, "both given"),
        ({"log_weights": "y"}, "log_weights='y' has another role"),
        ({"log_weights": "l"}, "'l' holds inf"),
    ],
)
def test_invalid_log_weights_raise(settings, message):
    with pytest.raises(ff.InputError, match=message):
        ff.fit({"y": [1.0, 2, 3], "l": [0, -np.inf, np.inf]}, y="y", **settings)
