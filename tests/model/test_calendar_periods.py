"""Calendar columns are periodic where their rows cover the whole cycle."""

import numpy as np
import pytest

import fieldfit as ff
from fieldfit.config.settings import parse_settings
from fieldfit.fitting.batch import fit_many
from fieldfit.fitting.dataset import DatasetCache


def make_table(hour_offsets):
    rng = np.random.default_rng(0)
    times = np.datetime64("2013-01-01T00") + rng.choice(hour_offsets, 400).astype("timedelta64[h]")
    return {"time": times, "y": rng.normal(size=400)}


YEAR, SUMMER = make_table(np.arange(8760)), make_table(np.arange(3600, 5800))


@pytest.mark.parametrize(
    ("table", "x", "settings", "is_periodic"),
    [
        (YEAR, "time.dayofyear", {}, True),
        (YEAR, "time.month", {}, True),
        (SUMMER, "time.hour", {}, True),
        (make_table(np.arange(0, 8760, 6)), "time.hour", {}, True),
        (YEAR | {"Month": np.arange(400) % 12 + 1}, "Month", {}, True),
        (SUMMER, "time.dayofyear", {}, False),
        (SUMMER, "time.month", {}, False),
        (make_table(np.arange(8, 18)), "time.hour", {}, False),
        (YEAR | {"month": np.arange(400) % 36}, "month", {}, False),
        (YEAR, "time.dayofyear", {"periodic": {}}, False),
        (YEAR, "time.dayofyear", {"bounds": {"time.dayofyear": (1, 365)}}, False),
    ],
)
def test_column_is_periodic_only_over_a_whole_cycle(table, x, settings, is_periodic):
    density = ff.fit(table, x=x, y="y", grid=8, **settings)
    assert density.result.distribution.is_periodic == (is_periodic, False)
    assert (x in (density.settings.get("periodic") or ())) == is_periodic


def test_peak_at_midnight_is_one_peak():
    hours = np.random.default_rng(0).normal(0, 3, 3000).round() % 24
    density = ff.fit({"hour": hours}, y="hour")
    before, after = density.pdf({"hour": [23, 1]})
    assert before == pytest.approx(after, rel=0.15)
    assert density.pdf({"hour": [25]}) == pytest.approx(after)


def test_each_dataset_decides_alone_and_is_read_once():
    reads, rng = [], np.random.default_rng(0)
    tables = [{"month": rng.integers(1, end, 200) * 1.0, "y": rng.random(200)} for end in (13, 7)]
    parsed = parse_settings({"x": "month", "y": "y", "grid": 8})
    jobs = [
        (DatasetCache(lambda table=table: reads.append(1) or [table]), parsed) for table in tables
    ]
    assert [fit.settings.is_periodic("month") for fit in fit_many(jobs, "cpu")] == [True, False]
    assert len(reads) == 2
