"""The fitted tails: the model against SciPy's distributions, and extreme quantiles of fits."""

import numpy as np
import pytest
from scipy import stats

import fieldfit as ff
from fieldfit.frames.estimation.tail_shape import fit_tail_model
from fieldfit.frames.tail_model import compute_hazard
from fieldfit.observations import compute_marginal
from fieldfit_kernels.backend import to_host

TRUTHS = {"normal": stats.norm(), "gamma": stats.gamma(0.5), "pareto": stats.pareto(3)}


@pytest.mark.parametrize(
    ("truth", "shape"),
    [(stats.genpareto(0.4), 0.4), (stats.expon(), 0.0), (stats.weibull_min(2), np.log(0.5) / 3)],
)
def test_hazard_matches_the_distributions_of_its_family(xp, truth, shape):
    threshold, anchor = truth.isf(np.exp(-3) / np.array([1, 5]))
    values = truth.isf(np.logspace(-2, -9, 8))
    distances = xp.asarray((values - threshold) / (anchor - threshold))
    actual = compute_hazard(distances, xp.full(1, shape), xp.full(1, 3.0))
    np.testing.assert_allclose(to_host(actual), -truth.logsf(values) - 3, 1e-6)


def test_shape_is_recovered_on_either_side_whatever_the_batch(xp):
    levels = (np.arange(4000) + 0.5) / 4000
    values = np.array([stats.genpareto(0.5).ppf(levels), -stats.genpareto(0.2).ppf(levels), levels])
    weights = np.ones(values.shape)
    weights[2, 10:] = 0
    model = fit_tail_model(compute_marginal(xp.asarray(values), xp.asarray(weights)))
    np.testing.assert_allclose(to_host(model.shape)[[0, 1], [1, 0]], [0.5, 0.2], atol=0.04)
    assert not to_host(model.row_count)[2].any()
    alone = fit_tail_model(compute_marginal(values[1:2], weights[1:2]))
    np.testing.assert_allclose([to_host(field)[1:2] for field in model], alone, 1e-9)


@pytest.mark.parametrize("name", TRUTHS)
def test_quantile_beyond_the_rows_is_right(name):
    truth = TRUTHS[name]
    fits = [ff.fit(truth.rvs(5000, random_state=seed)) for seed in range(500, 511)]
    estimate = np.median([fit.quantile(1 - 1e-5) for fit in fits])
    assert estimate == pytest.approx(truth.isf(1e-5), rel=0.35)
    assert np.isfinite(fits[0].logpdf([-1e12, 1e12])).all()


def test_lower_conditional_tail_is_fitted(device):
    rng = np.random.default_rng(0)
    x = rng.random(3000)
    density = ff.fit({"x": x, "y": 9 * x + rng.normal(size=3000)}, x="x", y="y", device=device)
    actual = density.quantile(1e-5, {"x": [0.3, 0.7]}).ravel() - [2.7, 6.3]
    np.testing.assert_allclose(actual, stats.norm.ppf(1e-5), 0.25)


@pytest.mark.parametrize("name", TRUTHS)
def test_draws_cover_a_quantile_beyond_the_rows(name):
    truth, covered_count = TRUTHS[name], 0
    for seed in range(500, 508):
        posterior = ff.fit(truth.rvs(2000, random_state=seed)).posterior(200)
        lower, upper = posterior.interval(lambda draw: draw.quantile(1 - 1e-5))
        covered_count += lower[0] < truth.isf(1e-5) < upper[0] < 8 * lower[0]
    assert covered_count >= 5


@pytest.mark.parametrize("seed", range(6))
def test_density_has_no_step_at_the_extreme_rows(seed):
    rows = stats.gumbel_r(40, 10).rvs(120, random_state=seed)
    density = ff.fit(rows)
    for extreme in (rows.min(), rows.max()):
        slopes = np.diff(density.logpdf(extreme + 0.25 * np.arange(-12, 13)))
        assert abs(np.diff(slopes)).max() < 0.1


@pytest.mark.parametrize("sign", [1, -1])
def test_bounded_side_of_a_conditional_density_gets_no_tail(sign):
    rng = np.random.default_rng(0)
    x = rng.random(4000)
    table = {"x": x, "y": sign * stats.weibull_min(1.6, scale=1 + 3 * x).rvs(random_state=rng)}
    bounds = {"y": (0, None) if sign > 0 else (None, 0)}
    density = ff.fit(table, y="y", x="x", bounds=bounds, frame="adaptive")
    y = sign * stats.weibull_min(1.6, scale=2.5).ppf(0.05)
    assert density.cdf({"x": 0.5, "y": y}) == pytest.approx(0.5 - sign * 0.45, abs=0.015)
