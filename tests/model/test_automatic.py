"""The accuracy of the frames, priors and grids that model selection chooses."""

import numpy as np
import pytest
from scipy import stats

import fieldfit as ff


def sample_bimodal(row_count, seed=0):
    rng = np.random.default_rng(seed)
    return np.where(
        rng.random(row_count) < 0.3, rng.normal(-2, 0.4, row_count), rng.normal(1, 1, row_count)
    )


def test_error_falls_with_row_count():
    y = np.linspace(-6, 7, 4001)
    truth = 0.3 * stats.norm.pdf(y, -2, 0.4) + 0.7 * stats.norm.pdf(y, 1)
    for row_count in (100, 1000, 10_000, 100_000, 1_000_000):
        error = np.trapezoid(
            truth * (np.log(truth) - ff.fit(sample_bimodal(row_count)).logpdf(y)), y
        )
        assert 0 < error < 3 * row_count**-0.8


def test_heteroscedastic_trend_selects_an_adaptive_frame():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 10, 6000)
    y = rng.normal(x**2, x / 5)
    density = ff.fit({"x": x[:1000], "y": y[:1000]}, y="y", x="x")
    assert density.chosen["frame"] == "adaptive"
    loss = stats.norm.logpdf(y, x**2, x / 5) - density.logpdf({"x": x, "y": y})
    assert loss[1000:].mean() < 0.04


def test_chosen_prior_has_more_evidence_than_perturbed_ones():
    y = sample_bimodal(3000)
    density = ff.fit(y, frame="box")
    prior = density.chosen["prior"]
    for change in ({"length": 5 * prior["length"]["y"]}, {"amplitude": prior["amplitude"] / 5}):
        other = ff.fit(y, frame="box", grid=density.chosen["grid"], prior=prior | change)
        assert other.log_evidence < density.log_evidence - 2


def test_given_settings_are_not_selected():
    density = ff.fit(sample_bimodal(300), prior=ff.Matern(length=0.2), grid=50, frame="box")
    assert set(density.hyperparameters) == {
        "prior.amplitude",
        "prior.smoothness",
        "prior.trend",
        "resolution.y",
        "correlation_time",
    }
    assert density.chosen["prior.length"] == {"y": 0.2}
    assert density.field.shape == (50,)


def test_doubling_the_default_grid_changes_little():
    rng = np.random.default_rng(0)
    table = {"x": rng.random(8000), "y": sample_bimodal(8000)}
    table["y"] *= 1 + table["x"]
    train, test = ({k: v[part::2] for k, v in table.items()} for part in (0, 1))
    default = ff.fit(train, y="y", x="x")
    doubled = ff.fit(
        train, y="y", x="x", grid={k: 2 * n for k, n in default.chosen["grid"].items()}
    )
    assert doubled.logpdf(test).mean() == pytest.approx(default.logpdf(test).mean(), abs=0.005)


def test_two_y_given_two_x_is_accurate():
    rng = np.random.default_rng(0)
    a, b, c, d = rng.normal(size=(4, 4000))
    table = {"a": a, "b": b, "c": a + c, "d": b - c + d}
    density = ff.fit({k: v[:2000] for k, v in table.items()}, y=["c", "d"], x=["a", "b"])
    loss = stats.norm.logpdf(c) + stats.norm.logpdf(d) - density.logpdf(table)
    assert loss[2000:].mean() < 0.06


def test_grid_between_bounds_has_equal_cells():
    values = np.random.default_rng(0).gamma(2, 1.5, 600)
    density = ff.fit(values, grid=16, bounds={"y": (0, 32)})
    np.testing.assert_allclose(density.field["y"], np.arange(1, 32, 2))
    np.testing.assert_allclose(density.to_xarray()["density"], density.pdf(np.arange(1, 32, 2)))
