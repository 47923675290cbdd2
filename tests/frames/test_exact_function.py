"""y = f(x) with noise far below what a table of the location resolves."""

import numpy as np
import pytest
from numpy.polynomial import chebyshev

import fieldfit as ff
from fieldfit.frames.polynomial import TERM_DEGREES, Polynomial
from fieldfit.store.codec import decode_fit, encode_fit

FUNCTIONS = {
    "line": lambda x: 3 - x,
    "sine": lambda x: np.sin(9 * x),
    "exp": lambda x: np.exp(3 * x),
}
GAUSSIAN_WIDTH = 3.29


def assert_calibrated(density, given, truth, noise):
    lower, upper = density.quantile([0.05, 0.95], given).T
    assert ((lower < truth) & (truth < upper)).all()
    np.testing.assert_allclose(np.log2((upper - lower) / (GAUSSIAN_WIDTH * noise)), 0, atol=1)


def test_series_matches_numpy_in_the_stored_order():
    rng = np.random.default_rng(0)
    assert TERM_DEGREES[2][:6] == [(0, 0), (0, 1), (1, 0), (0, 2), (1, 1), (2, 0)]
    coefficients, (a, b) = rng.normal(size=len(TERM_DEGREES[2])), rng.uniform(-1, 1, (2, 9))
    table = np.zeros((20, 20))
    table[*np.transpose(TERM_DEGREES[2])] = coefficients
    series = Polynomial(np.array([5.0, 0]), np.array([2.0, 1]), coefficients)
    np.testing.assert_allclose(series.evaluate([5 + 2 * a, b]), chebyshev.chebval2d(a, b, table))


@pytest.mark.parametrize("noise", [1e-3, 1e-6, 1e-9])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_interval_has_the_width_of_the_noise(name, noise):
    rng, function = np.random.default_rng(0), FUNCTIONS[name]
    x, given = rng.beta(2, 3, 1000), np.array([0.1, 0.4, 0.7])
    density = ff.fit({"x": x, "y": function(x) + noise * rng.normal(size=1000)}, x="x", y="y")
    assert_calibrated(density, {"x": given}, function(given), noise)


def test_outliers_do_not_widen_the_interval_and_a_store_keeps_it(device):
    rng = np.random.default_rng(0)
    x, given = rng.random(600), np.array([0.2, 0.5, 0.8])
    y = np.sin(5 * x) + rng.normal(size=600) * np.where(np.arange(600) % 100, 1e-6, 0.1)
    density = ff.fit({"x": x, "y": y}, x="x", y="y", device=device)
    restored = ff.Density(decode_fit(encode_fit(density.result)))
    assert_calibrated(restored, {"x": given}, np.sin(5 * given), 1e-6)


def test_function_of_two_x():
    rng = np.random.default_rng(0)
    (a, b), given = rng.random((2, 1000)), np.array([0.3, 0.6])
    y = np.sin(3 * a) * np.exp(b) + 1e-6 * rng.normal(size=1000)
    density = ff.fit({"a": a, "b": b, "y": y}, x=["a", "b"], y="y")
    assert_calibrated(density, {"a": given, "b": given}, np.sin(3 * given) * np.exp(given), 1e-6)


def test_draws_keep_the_width_of_the_noise():
    rng = np.random.default_rng(0)
    x = rng.random(500)
    density = ff.fit({"x": x, "y": x**2 + 1e-6 * rng.normal(size=500)}, x="x", y="y")
    assert_calibrated(density.posterior(100), {"x": [0.5]}, 0.25, 1e-6)


def test_function_without_noise_has_a_finite_density():
    x = np.random.default_rng(0).random(300)
    density = ff.fit({"x": x, "y": np.sin(3 * x)}, x="x", y="y")
    assert density.result.report.converged
    np.testing.assert_allclose(density.quantile([0.05, 0.95], {"x": [0.5]}), np.sin(1.5), atol=1e-9)
    assert np.isfinite(density.logpdf({"x": [0.5, 0.5], "y": [np.sin(1.5), 0]})).all()
