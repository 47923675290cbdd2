"""Properties of a fit that hold for any data."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fieldfit as ff
from fieldfit.config.settings import parse_settings
from fieldfit.fitting.batch import fit_many
from fieldfit.fitting.dataset import DatasetCache

SAMPLERS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "skewed": lambda rng, n: np.exp(1.5 * rng.normal(size=n)),
    "heavy": lambda rng, n: rng.standard_cauchy(n),
    "rounded": lambda rng, n: rng.normal(0, 4, n).round(),
    "censored": lambda rng, n: rng.normal(size=n).clip(0),
}


@st.composite
def generate_problems(draw):
    rng, row_count = np.random.default_rng(draw(st.integers(0, 999))), draw(st.integers(12, 400))
    x = SAMPLERS[draw(st.sampled_from(["normal", "skewed"]))](rng, row_count)
    y = SAMPLERS[draw(st.sampled_from(list(SAMPLERS)))](rng, row_count)
    y += draw(st.sampled_from([0, 2])) * np.tanh(x)
    return {"x": x, "y": y}, {"y": "y", "x": draw(st.sampled_from([None, "x"]))}


@settings(max_examples=25)
@given(generate_problems())
def test_density_integrates_to_one(problem):
    table, columns = problem
    density, x = ff.fit(table, **columns), table["x"][0]
    y = np.unique(
        density.quantile(np.linspace(1e-4, 1 - 1e-4, 50), {"x": x} if columns["x"] else None)
    )
    y = np.linspace(y[:-1], y[1:], 2001).T.ravel()
    y = np.sort(np.append(y, np.linspace(-0.01, 0.01, 20_001)))  # where a spike may stand
    assert np.trapezoid(density.pdf({"x": x, "y": y}), y) == pytest.approx(1, abs=0.01)


@settings(max_examples=25)
@given(generate_problems(), st.sampled_from([(1e9, 0), (1e-9, 0), (1, 1e9), (2.54, -7)]))
def test_units_and_row_order_do_not_matter(problem, units):
    (table, columns), (factor, shift) = problem, units
    table = {name: values + shift - shift for name, values in table.items()}  # same rounding
    order = np.random.default_rng(0).permutation(len(table["y"]))
    changed = {name: values[order] * factor + shift for name, values in table.items()}
    expected = ff.fit(table, **columns).logpdf(table)[order] - np.log(factor)
    np.testing.assert_allclose(ff.fit(changed, **columns).logpdf(changed), expected, atol=2e-3)


@settings(max_examples=8)
@given(generate_problems())
def test_round_trip_through_a_store(tmp_path_factory, problem):
    table, columns = problem
    density, path = ff.fit(table, **columns), tmp_path_factory.mktemp("stores") / "one.zarr"
    ff.save(density, path)
    loaded = ff.open(path).density()
    np.testing.assert_array_equal(loaded.logpdf(table), density.logpdf(table))
    assert (loaded.settings, loaded.chosen) == (density.settings, density.chosen)
    assert loaded.log_evidence == density.log_evidence


@settings(max_examples=10)
@given(generate_problems())
def test_settings_give_the_same_fit_and_chosen_the_same_field(problem):
    table, columns = problem
    density = ff.fit(table, **columns)
    np.testing.assert_array_equal(ff.fit(table, **density.settings).pdf(table), density.pdf(table))
    fixed = ff.fit(table, **density.settings | density.chosen)
    assert fixed.chosen == {} or set(fixed.chosen) == {"resolution"}
    if density.chosen["frame"] == "box":
        assert fixed.energy == pytest.approx(density.energy, abs=1e-3)


@settings(max_examples=8)
@given(generate_problems(), st.integers(2, 9))
def test_chunked_rows_give_the_same_fit(problem, count):
    table, columns = problem
    chunks = [
        {name: values[offset::count] for name, values in table.items()} for offset in range(count)
    ]
    density = ff.Density(
        fit_many([(DatasetCache(lambda: chunks), parse_settings(columns))], "cpu")[0]
    )
    np.testing.assert_allclose(
        density.logpdf(table), ff.fit(table, **columns).logpdf(table), atol=2e-3
    )
