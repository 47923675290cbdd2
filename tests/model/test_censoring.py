"""Rows whose true value lies beyond a recorded limit."""

import numpy as np
import pytest
from scipy import stats

import fieldfit as ff
from fieldfit.observations import Rows
from fieldfit.observations.imputation import impute_marginal

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
WEIBULL = stats.weibull_min(1.5)


def create_study(seed, row_count=3000, end=None):
    """Return Weibull times of which 40% are censored, at random or at the `end` of the study."""
    rng = np.random.default_rng(seed)
    times, limits = WEIBULL.rvs(row_count, rng), end or rng.exponential(1.6, row_count)
    return {"time": np.minimum(times, limits), "alive": times > limits}


def fit_study(table, **settings):
    return ff.fit(table, y="time", censored="alive", **settings)


@pytest.mark.parametrize("end", [None, 0.95])
def test_right_censored_times_give_the_true_cdf(end):
    density = fit_study(create_study(0, end=end))
    times = np.linspace(0, end or 3, 100)
    np.testing.assert_allclose(density.cdf(times), WEIBULL.cdf(times), atol=0.03)
    assert not density.distribution.atom_values.size
    assert density.effective_rows == 3000


@pytest.mark.parametrize(("to_data", "low"), [(np.positive, None), (np.exp, 0)])
def test_detection_limits_by_row_give_the_conditional_medians(to_data, low):
    rng = np.random.default_rng(1)
    x, limits = rng.uniform(0, 1, 2000), rng.normal(-0.3, 0.4, 2000)
    y = rng.normal(2 * x - 1, 0.6)
    table = {"x": x, "y": to_data(np.maximum(y, limits)), "flag": -1 * (y < limits)}
    density = ff.fit(table, y="y", x="x", censored="flag", bounds={"y": (low, None)})
    given = np.array([0.1, 0.3, 0.5, 0.9])  # at the first, three quarters are censored
    medians = density.quantile(0.5, {"x": given}).ravel()
    assert (to_data(2 * given - 1.12) < medians).all()
    assert (medians < to_data(2 * given - 0.88)).all()


def test_rows_that_are_all_limits_on_both_sides_give_the_cdf():
    rng = np.random.default_rng(2)
    visits = rng.uniform(-3, 3, 4000)
    table = {"y": visits, "side": np.sign(rng.normal(size=4000) - visits)}
    points = np.linspace(-2, 2, 9)
    density = ff.fit(table, y="y", censored="side")
    np.testing.assert_allclose(density.cdf(points), stats.norm.cdf(points), atol=0.05)


def test_column_without_a_censored_row_changes_nothing():
    table = create_study(3, 500) | {"alive": np.zeros(500)}
    censored, plain = fit_study(table, frame="box"), ff.fit(table, y="time", frame="box")
    np.testing.assert_allclose(censored.cdf([0.3, 1]), plain.cdf([0.3, 1]), atol=0.005)
    assert censored.log_evidence == pytest.approx(plain.log_evidence, abs=0.5)


def test_evidence_counts_no_jacobian_for_a_limit():
    table = create_study(4, 400)
    in_hours = table | {"time": 24 * table["time"]}
    change = fit_study(table).log_evidence - fit_study(in_hours).log_evidence
    assert change == pytest.approx((~table["alive"]).sum() * np.log(24), abs=0.01)


def test_evidence_trails_the_true_likelihood_as_without_censoring():
    table = create_study(5)
    terms = np.where(table["alive"], WEIBULL.logsf(table["time"]), WEIBULL.logpdf(table["time"]))
    times = WEIBULL.rvs(3000, np.random.default_rng(5))  # the same, before censoring
    expected = ff.fit(times).log_evidence - WEIBULL.logpdf(times).sum()
    assert fit_study(table).log_evidence - terms.sum() == pytest.approx(expected, abs=6)


def test_weights_undo_a_biased_selection():
    table, rng = create_study(6, 8000), np.random.default_rng(0)
    inclusion = np.where(table["alive"], 0.25, 1)
    is_kept = rng.random(8000) < inclusion
    table = {name: values[is_kept] for name, values in (table | {"w": 1 / inclusion}).items()}
    density = fit_study(table, weights="w", bounds={"time": (0, None)})
    np.testing.assert_allclose(density.cdf([0, 0.5, 1, 2]), WEIBULL.cdf([0, 0.5, 1, 2]), atol=0.03)


def test_life_table_is_not_bounded_by_its_bins():
    table = create_study(7, end=0.95)
    pairs, counts = np.unique([table["time"] // 0.1, table["alive"]], axis=1, return_counts=True)
    is_whole_bin = (pairs[0] < 9) | (pairs[1] == 1)
    counts[-1] += counts[~is_whole_bin].sum()  # the study ends with its last whole bin
    times = np.where(pairs[1] == 1, 0.9, (pairs[0] + 0.5) / 10)
    binned = {"time": times, "alive": pairs[1], "n": counts * is_whole_bin}
    density = fit_study(binned, counts="n")
    np.testing.assert_allclose(density.cdf([0.4, 0.8]), WEIBULL.cdf([0.4, 0.8]), atol=0.03)


def test_imputed_marginal_follows_the_true_values(xp):
    table = create_study(8)
    ones, values = xp.ones((1, 3000)), xp.asarray(table["time"][None])
    rows = Rows((values,), ones, ones, sides=xp.asarray(1.0 * table["alive"][None]))
    quantiles = impute_marginal(rows, (-np.inf, np.inf)).compute_quantiles([0.25, 0.5, 0.9])
    np.testing.assert_allclose(quantiles.tolist()[0], WEIBULL.ppf([0.25, 0.5, 0.9]), rtol=0.06)


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({}, {"y": ["time", "age"]}, "censored='alive' needs one y"),
        ({}, {"periodic": {"time": (0, 9)}}, "censored='alive' needs one y that is not periodic"),
        ({}, {"discrete": "time"}, "censored='alive' cannot be combined with discrete"),
        ({}, {"atoms": [0]}, "censored='alive' cannot be combined with atoms"),
        ({}, {"parametrization": "sqrt"}, "cannot be combined with parametrization='sqrt'"),
        ({}, {"x": "alive"}, "repeats the column 'alive'"),
        ({"alive": [1, 2, 2, 1]}, {}, "Column 'alive' holds 2, and censored needs 0"),
        ({"alive": [1, 1, 1, 1]}, {}, "Column 'alive' censors every row on the same side"),
        ({}, {"bounds": {"time": (0, 4)}}, r"Column 'alive' puts 1 row beyond bounds\['time'\]"),
    ],
)
def test_impossible_censoring_names_the_column(change, settings, message):
    table = {"time": [1, 2, 3, 4], "age": [5, 3, 4, 1], "alive": [0, 0, 0, 1]} | change
    with pytest.raises(ff.InputError, match=message):
        ff.fit(table, **{"y": "time", "censored": "alive"} | settings)
