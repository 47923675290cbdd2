"""Default fits of a handful of rows, and of densities that diverge at an undeclared bound."""

import numpy as np
import pytest
from scipy import stats

import fieldfit as ff


def estimate_divergence(truth, row_count, seed, sign=1):
    rows, new_rows = truth.rvs(row_count, random_state=seed), truth.rvs(4000, random_state=99)
    return np.mean(truth.logpdf(new_rows) - ff.fit(sign * rows).logpdf(sign * new_rows))


@pytest.mark.parametrize(("shape", "sign"), [(0.1, 1), (0.1, -1), (0.03, 1), (0.3, 1)])
def test_divergent_density_is_fitted_without_bounds(shape, sign):
    assert estimate_divergence(stats.gamma(shape), 5000, 0, sign) < 0.1


@pytest.mark.parametrize("truth", [stats.norm(), stats.gamma(2)], ids=["normal", "gamma"])
def test_interval_from_three_rows_covers_new_rows(truth):
    ends = [
        ff.fit(truth.rvs(3, random_state=seed)).quantile([0.05, 0.95]) for seed in range(100, 130)
    ]
    assert 0.75 < np.diff(truth.cdf(ends)).mean() < 0.95


def test_logarithm_does_not_put_a_spike_on_the_extreme_of_few_rows():
    assert np.mean([estimate_divergence(stats.norm(), 8, seed) for seed in range(20)]) < 0.4
