import numpy as np
import pytest

import fieldfit as ff


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture(scope="module")
def normal_density():
    return ff.fit(np.random.default_rng(0).normal(size=20_000))


def test_shares_are_a_histogram_of_cdf_values(normal_density, rng):
    rows = rng.normal(0.5, 1, 700)
    check, values = normal_density.calibration(np.append(rows, np.nan)), normal_density.cdf(rows)
    np.testing.assert_allclose(check.shares, np.histogram(values, 20, (0, 1))[0] / 700, atol=1e-9)
    assert check.coverage(0.8) == pytest.approx(np.mean(abs(values - 0.5) < 0.4))
    bars = [bar.get_height() for bar in check.plot().axes[0].containers[0]]
    np.testing.assert_allclose(bars, 20 * check.shares)
    assert "700 rows: poor fit" in repr(check)


@pytest.mark.parametrize(
    ("centre", "width", "verdict"),
    [(0, 1, "no sign"), (0.3, 1, "low"), (-0.3, 1, "high"), (0, 0.7, "wide"), (0, 2, "tails")],
)
def test_verdict_names_the_fault(normal_density, rng, centre, width, verdict):
    assert verdict in normal_density.calibration(rng.normal(centre, width, 2000)).verdict


def test_p_value_of_a_correct_fit_is_uniform(normal_density, rng):
    p_values = [normal_density.calibration(rng.normal(size=150)).p_value for _ in range(200)]
    assert 0.03 < np.mean(np.less(p_values, 0.1)) < 0.17


@pytest.mark.parametrize(
    ("generate_rows", "settings"),
    [
        (lambda rng: rng.normal(size=4000).clip(0), {"bounds": {"y": (0, None)}}),
        (lambda rng: rng.poisson(4, 4000), {}),
        (
            lambda rng: (rng.vonmises(0, 2, 4000) * 2).round() * 30,
            {"periodic": {"y": (0, 360)}},
        ),
        (lambda rng: rng.normal(size=(4000, 2)), {"grid": 32}),
    ],
    ids=["point mass", "whole numbers", "rounded angles", "two y"],
)
def test_correct_fits_are_flat_and_shifted_rows_are_not(rng, generate_rows, settings):
    density = ff.fit(generate_rows(rng), **settings)
    check = density.calibration(rows := generate_rows(rng))
    np.testing.assert_allclose(check.shares, 0.05, atol=0.015)
    assert check.verdict == "no sign of a poor fit"
    assert density.calibration(rows + rows.std()).p_value < 1e-6


def test_counts_equal_repeated_rows(rng):
    table = {"x": rng.uniform(size=200), "y": rng.normal(size=200)}
    counts = rng.integers(0, 4, 200)
    density = ff.fit(table | {"n": counts}, x="x", y="y", counts="n", grid=12)
    repeated = {name: values.repeat(counts) for name, values in table.items()}
    counted, expanded = (
        density.calibration(t) for t in (table | {"n": counts}, repeated | {"n": 1})
    )
    np.testing.assert_allclose(
        [*counted.shares, counted.p_value], [*expanded.shares, expanded.p_value]
    )


def test_image_is_checked_with_its_counts(rng):
    first, second = rng.poisson(np.outer(np.arange(1, 10), np.ones(14)), (2, 9, 14))
    density = ff.fit(first, counts="counts")
    assert density.calibration(second).p_value > 0.01 > density.calibration(second[::-1]).p_value


def test_no_rows_is_an_error(normal_density):
    with pytest.raises(ff.InputError, match="nothing to check"):
        normal_density.calibration([np.nan])
