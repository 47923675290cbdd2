"""The queries of a regression agree with each other and with the truth."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy import integrate, stats

import fieldfit as ff

X = ["a", "b", "c", "town"]
ROW = {"a": 0.3, "b": -0.5, "c": 1.0, "town": "York"}


def test_held_out_score_and_coverage_are_near_the_truth(density, make_table):
    table = make_table(1500, 1)
    truth = stats.norm.logpdf(table["y"], table["location"], 0.5).mean()
    assert truth - 0.12 < density.logpdf(table).mean() < truth
    assert density.calibration(table).coverage(0.9) == pytest.approx(0.9, abs=0.04)
    assert np.std(density.mean(table) - table["location"]) < 0.22


@pytest.mark.parametrize("changes", [{}, {"town": "Hull"}, {"a": np.nan}])
def test_queries_match_integrals_of_the_pdf(density, changes):
    row, y = ROW | changes, np.linspace(-15, 15, 3001)
    pdf = density.pdf(row | {"y": y})
    cdf = integrate.cumulative_trapezoid(pdf, y, initial=0)
    np.testing.assert_allclose(density.cdf(row | {"y": y}), cdf, atol=1e-3)
    assert density.mean(row)[0] == pytest.approx(integrate.trapezoid(y * pdf, y), abs=3e-3)
    crps = integrate.trapezoid((cdf - (y >= 1.005)) ** 2, y)
    assert density.crps(row | {"y": 1.005})[0] == pytest.approx(crps, rel=0.01)
    levels = np.array([1e-6, 0.05, 0.5, 0.999])
    quantiles = density.quantile(levels, row)[0]
    np.testing.assert_allclose(density.cdf(row | {"y": quantiles}), levels, rtol=1e-7)
    samples = density.sample(500, row, seed=0)[0]
    assert stats.kstest(samples, lambda values: np.interp(values, y, cdf)).pvalue > 0.01


@settings(max_examples=3)
@given(st.lists(st.integers(0, 39), min_size=1, max_size=10))
def test_answer_does_not_depend_on_the_other_rows(density, make_table, rows):
    table = make_table(40, 2)
    table.loc[::7, "town"], table.loc[::9, "a"] = "Hull", np.nan
    for query in (density.logpdf, density.mean, lambda points: density.quantile([0.2], points)):
        np.testing.assert_allclose(query(table.iloc[rows]), query(table)[rows], rtol=1e-8)


def test_unseen_missing_value_is_marginalised(density):
    lower, upper = density.quantile([0.16, 0.84], ROW | {"a": np.nan})[0]
    assert (upper - lower) / 2 == pytest.approx(np.hypot(1.5, 0.5), rel=0.25)


def test_extreme_and_missing_queries(density):
    log_densities = density.logpdf(ROW | {"y": [1e12, np.inf, np.nan]})
    assert np.isfinite(log_densities[0]) and log_densities[1] == -np.inf
    assert np.isnan(log_densities[2])
    assert np.isfinite(density.mean(ROW | {"a": [np.inf, -1e300]})).all()
    assert density.mean({name: [] for name in X}).shape == (0,)


def test_relevance_matches_the_gaussian_divergence(density):
    # Shuffling a term of variance v shifts the mean by a variance of 2v, which costs v / σ².
    relevance = density.relevance
    assert list(relevance.sort_values().index) == ["c", "b", "town", "a"]
    assert relevance["c"] < 0.05
    assert relevance["b"] == pytest.approx(0.5 / 0.25, rel=0.4)


def test_posterior_intervals_cover_the_true_mean(density, make_table):
    posterior, table = density.posterior(200), make_table(60, 3)
    lower, upper = posterior.interval(lambda draw: draw.quantile(0.5, table)[:, 0])
    assert ((lower < table["location"]) & (table["location"] < upper)).mean() > 0.75
    assert np.median(upper - lower) < 0.8
    points = ROW | {"y": [0.0, 0.5, 1.0]}
    densities = [draw.pdf(points) for draw in posterior.each()]
    np.testing.assert_allclose(posterior.band(points), np.quantile(densities, [0.05, 0.95], axis=0))
    np.testing.assert_allclose(np.mean(densities, axis=0), density.pdf(points), rtol=0.15)
    figure = posterior.plot(Figure().add_subplot(), given=ROW)
    assert figure.axes[0].get_legend().get_texts()[-1].get_text() == "90% band"


def test_figure_shows_relevance_and_the_main_effects(density):
    axes = density.plot(Figure().add_subplot()).axes
    assert [ax.get_xlabel() for ax in axes[1:]] == ["a", "town", "b"]
    slope = np.polyfit(*axes[1].lines[0].get_data(), 1)[0]
    assert slope == pytest.approx(1.5, abs=0.15)


@pytest.mark.parametrize("member", ["field", "multiplier", "to_xarray"])
def test_lattice_members_are_refused_by_name(density, member):
    with pytest.raises(ff.InputError, match=f"`{member}` needs a lattice"):
        getattr(density, member)()


def test_summary_mentions_the_training_rows(density):
    assert "holds the training rows" in repr(density)
    assert density.rows == 400 and density.chosen == {} and density.categories is None
