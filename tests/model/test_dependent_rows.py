"""`correlation_time="auto"`: series get wider bands and smoother fits, and other orders do not."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal, stats

import fieldfit as ff
from fieldfit.config.settings import parse_settings
from fieldfit.fitting import correlation
from fieldfit.fitting.batch import fit_many
from fieldfit.fitting.dataset import DatasetCache
from fieldfit.observations import Rows
from fieldfit.observations.correlation_times import estimate_correlation_times, is_listed_by_group
from fieldfit.observations.serial_dependence import (
    find_dependent_members,
)
from same_fit import assert_same_fit

WEATHER = Path(__file__).parents[2] / "workflows/data/nyc_weather_2013.csv"


def make_chain(correlation, row_count, seed=0):
    """Return a stationary AR(1) series with a standard normal marginal."""
    noise = np.random.default_rng(seed).normal(size=row_count)
    noise[1:] *= np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], noise)


def is_dependent(y):
    ones = np.ones((1, len(y)))
    return len(find_dependent_members(Rows((y[None],), ones, ones), 0)) == 1


@pytest.mark.parametrize("correlation", [0.6, 0.95])
def test_coarse_time_matches_that_of_an_ar1_process(correlation):
    times = estimate_correlation_times(make_chain(correlation, 50_000))
    assert times.coarse == pytest.approx((1 + correlation) / (1 - correlation), rel=0.2)
    assert times.fine < times.coarse


def test_bands_cover_the_marginal_of_a_chain():
    y = np.linspace(-1.5, 1.5, 13)
    truth, coverages = stats.norm.pdf(y), []
    for seed in range(6):
        lower, upper = ff.fit(make_chain(0.98, 2000, seed)).posterior(400).band(y)
        coverages.append((lower < truth) & (truth < upper))
    assert np.mean(coverages) > 0.75


@pytest.mark.parametrize("fold", [0, 3])
def test_intervals_cover_held_out_weeks(fold):
    table = pd.read_csv(WEATHER).dropna(subset="temperature_f")
    table["day"] = pd.to_datetime(table.time).dt.day_of_year
    is_held_out = table.day // 7 % 5 == fold
    density = ff.fit(table[~is_held_out], y="temperature_f", x="day")
    assert np.mean(abs(density.cdf(table[is_held_out]) - 0.5) < 0.45) > 0.75


@settings(max_examples=30)
@given(st.integers(0, 999), st.integers(1, 30), st.sampled_from([0.01, 0.3]), st.booleans())
def test_grouped_and_sorted_rows_count_as_independent(seed, group_count, spread, is_sorted):
    rng = np.random.default_rng(seed)
    groups = rng.normal(rng.normal(size=(group_count, 1)), spread, (group_count, 40))
    assert not is_dependent((np.sort(groups) if is_sorted else groups).ravel())


def test_places_listed_by_district_are_not_smoothed_as_a_chain():
    rng = np.random.default_rng(0)
    within_districts = 0.003 * rng.normal(size=(40, 50)).cumsum(axis=1)
    y = (rng.normal(size=(40, 1)) + within_districts).ravel()
    assert is_dependent(y)
    assert ff.fit(y).chosen["correlation_time"] == 1


@pytest.mark.parametrize("transform", [lambda y: y.clip(0), lambda y: 2 * y % (2 * np.pi)])
def test_point_mass_or_wrapped_angle_of_a_chain_is_no_jump(transform):
    assert not is_listed_by_group(transform(make_chain(0.999, 20_000)))


def test_larger_estimated_time_does_not_win_a_sweep_by_its_fewer_rows(tmp_path):
    y = make_chain(0.9, 2000)
    noise = np.random.default_rng(1).normal(size=2000)
    table = {"t": np.arange(2000.0), "informative": y + 0.3 * noise, "y": y}
    workflow = {"data": table, "y": "y", "grid": 32, "sweep": {"x": ["t", "informative"]}}
    results = ff.run(workflow, output=tmp_path / "fits.zarr", progress=False)
    times = results.table().set_index("x").correlation_time
    assert times["t"] > 5 * times["informative"]
    assert results.best().x.tolist() == ["informative"]


def test_independent_noise_along_a_sorted_x_counts_as_independent():
    x = np.linspace(0, 30, 2000)
    y = np.sin(x) + 0.02 * np.random.default_rng(0).normal(size=2000)
    assert is_dependent(y)
    assert ff.fit({"x": x, "y": y}, x="x", y="y").chosen["correlation_time"] == 1


@pytest.mark.parametrize(("frequency", "noise"), [(300, 0.1), (300, 0.03), (600, 0.1), (6, 1e-6)])
def test_curve_finer_than_a_fit_resolves_is_not_taken_for_dependence(frequency, noise):
    rng = np.random.default_rng(0)
    x = np.sort(rng.random(3000))
    table = {"x": x, "y": rng.normal(np.sin(frequency * x), noise)}
    assert ff.fit(table, x="x", y="y", grid=16).chosen["correlation_time"] == 1


def test_dependent_noise_along_a_sorted_x_is_found():
    x = np.linspace(0, 30, 2000)
    density = ff.fit({"x": x, "y": np.sin(x) + 0.3 * make_chain(0.8, 2000)}, x="x", y="y")
    assert density.chosen["correlation_time"] == pytest.approx(9, rel=0.5)


def test_slow_drift_under_independent_noise_widens_only_the_bands():
    y = make_chain(0.99, 20_000) + np.random.default_rng(1).normal(size=20_000)
    fit = ff.fit(y).result
    assert fit.correlation_time == 1
    assert fit.band_factor == pytest.approx(100, rel=0.4)  # Half the variance has a time of 199.


def test_counts_with_a_drifting_rate_get_wider_bands():
    rates = (np.exp(make_chain(0.9, 2000, seed)) for seed in range(5))
    rng = np.random.default_rng(9)
    assert np.median([ff.fit(rng.poisson(rate)).result.band_factor for rate in rates]) > 4


def test_dependent_noise_is_found_under_an_independent_x():
    x = np.random.default_rng(1).normal(size=3000)
    density = ff.fit({"x": x, "y": 20 * x + make_chain(0.95, 3000)}, x="x", y="y")
    assert density.result.correlation_time * density.result.band_factor == pytest.approx(
        39, rel=0.5
    )


def test_chosen_time_reproduces_the_fit_and_a_number_fixes_it(tmp_path):
    chain = make_chain(0.99, 2000)
    density = ff.fit(chain)
    time = density.chosen["correlation_time"]
    assert time > 5 and density.effective_rows == pytest.approx(2000 / time)
    np.testing.assert_allclose(ff.fit(chain, correlation_time=time).pdf(chain), density.pdf(chain))
    assert ff.fit(chain, correlation_time=1).effective_rows == 2000
    ff.save(density, tmp_path / "fit.zarr")
    stored = ff.open(tmp_path / "fit.zarr").density()
    assert stored.chosen["correlation_time"] == time
    assert stored.result.band_factor == density.result.band_factor > 1


def test_time_does_not_depend_on_the_prior():
    table = {"x": np.arange(600.0), "y": make_chain(0.9, 600)}
    given_prior = {"prior": ff.Matern(0.02, 5, 1.5), "grid": 16, "frame": "box"}
    first, second = (ff.fit(table, x="x", y="y", **extra) for extra in ({}, given_prior))
    assert first.chosen["correlation_time"] == second.chosen["correlation_time"] > 2


def test_long_series_is_also_examined_at_even_steps(monkeypatch):
    monkeypatch.setattr(correlation, "MAX_SERIES_LENGTH", 2000)
    chunks = [{"y": part} for part in np.array_split(make_chain(0.998, 100_000), 7)]
    (fit,) = fit_many([(DatasetCache(lambda: chunks), parse_settings({"y": "y"}))], "cpu")
    assert fit.correlation_time * fit.band_factor == pytest.approx(999, rel=0.4)


def test_each_member_of_a_batch_gets_its_own_time(device):
    tables = [
        {"y": make_chain(value, 900 + 50 * seed, seed)} for seed, value in enumerate([0, 0.99, 0.9])
    ]
    parsed = parse_settings({"y": "y"})
    together = fit_many([(DatasetCache([table].copy), parsed) for table in tables], device)
    assert together[0].correlation_time == 1 < together[1].correlation_time
    for table, actual in zip(tables, together, strict=True):
        assert_same_fit(actual, ff.fit(table, y="y", device="cpu").result, table)
