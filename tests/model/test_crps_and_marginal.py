"""`crps` and `marginal`, against numerical integrals of the same fit's `cdf` and `pdf`."""

import numpy as np
import pytest
from scipy import integrate

import fieldfit as ff

RNG = np.random.default_rng(0)
X, NOISE, OTHER = RNG.uniform(0, 2, 800), *RNG.normal(size=(2, 800))


@pytest.mark.parametrize("x", [None, "x"])
@pytest.mark.parametrize(
    "y",
    [X + NOISE, np.exp(NOISE), (X + NOISE).clip(0, 2), RNG.poisson(X / 4)],
    ids=["normal", "skewed", "atoms", "counts"],
)
def test_crps_is_the_integral_of_the_squared_cdf_error(y, x):
    density = ff.fit({"x": X, "y": y}, x=x, y="y", grid=24)
    observed, grid = np.array([-6, 0, 0.7, 1, 3, 40]), (np.arange(-20_000, 200_000) + 0.5) / 1000
    cdf = density.cdf({"x": 1.2, "y": grid})
    expected = [((cdf - (grid >= value)) ** 2).sum() / 1000 for value in observed]
    np.testing.assert_allclose(density.crps({"x": 1.2, "y": observed}), expected, rtol=2e-3)
    assert np.isnan(density.crps({"x": 1.2, "y": np.nan}))


def test_circular_crps_matches_sampled_arcs():
    density = ff.fit(RNG.vonmises(0, 2, 500) * 180 / np.pi, periodic={"y": (0, 360)})
    first, second = density.sample(200_000, seed=0).reshape(2, -1)

    def compute_mean_arc(a, b):
        return np.minimum(abs(a - b), 360 - abs(a - b)).mean()

    expected = [compute_mean_arc(first, y) - compute_mean_arc(first, second) / 2 for y in (5, 200)]
    np.testing.assert_allclose(density.crps([5, 200]), expected, atol=0.5)


@pytest.mark.parametrize(
    ("noise_scale", "settings"),
    [
        (1, {"frame": "box"}),
        (0.5, {"frame": "adaptive"}),
        (0.02, {}),
        (0.5, {"frame": "adaptive", "x": "x"}),
    ],
)
def test_marginal_is_the_integral_over_the_other_y(noise_scale, settings):
    table = {"x": X, "a": X + NOISE, "b": 2 * X + NOISE + noise_scale * OTHER}
    table["b"] -= X * (noise_scale < 0.1)
    density = ff.fit(table, y=["a", "b"], **settings)
    grid, values = np.linspace(-8, 12, 8001), np.linspace(-0.5, 3, 9)
    for kept, other in ("ab", "ba"):
        joint = density.pdf({"x": 0.9, kept: values[:, None], other: grid}).reshape(9, -1)
        marginal = density.marginal(kept)
        actual = marginal.pdf({"x": 0.9, kept: values})
        np.testing.assert_allclose(actual, integrate.trapezoid(joint, grid), rtol=0.025)
        given = {"x": 0.9} if density.x else None
        expected = density.mean(given).ravel()["ab".index(kept)]
        assert marginal.mean(given) == pytest.approx(expected, abs=0.01)
        assert marginal.calibration(table).p_value > 0.01
        assert marginal.to_xarray()["density"].dims[-1] == kept


def test_marginal_of_two_counts_is_discrete():
    table = {"a": RNG.poisson(1 + X), "b": RNG.poisson(X)}
    density, k = ff.fit(table, y=["a", "b"], discrete=["a", "b"]), np.arange(60)
    joint = density.probability({"a": k[:, None], "b": k}).reshape(60, 60)
    np.testing.assert_allclose(density.marginal("b").probability(k), joint.sum(axis=0), atol=1e-9)


def test_posterior_marginal_has_the_standard_error_of_the_mean():
    table = {"a": NOISE, "b": NOISE + OTHER / 2}
    posterior = ff.fit(table, y=["a", "b"], grid=16).posterior(400).marginal("b")
    lower, upper = posterior.interval(lambda draw: draw.mean(), 0.68)
    assert (upper - lower) / 2 == pytest.approx(table["b"].std() / 800**0.5, rel=0.3)
    assert posterior.draws["density"].dims == ("chain", "draw", "b")


def test_marginal_names_a_wrong_column():
    with pytest.raises(ff.InputError, match="Give one of"):
        ff.fit(np.c_[NOISE, OTHER], grid=8).marginal("z")
    with pytest.raises(ff.InputError, match="needs two y"):
        ff.fit(NOISE).marginal("y")
