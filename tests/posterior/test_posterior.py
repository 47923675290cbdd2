"""What users ask of a posterior."""

import runpy
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import fieldfit as ff
from fieldfit.posterior import bands, summary
from fieldfit.posterior import draws as module
from fieldfit.posterior.bands import BandAccumulator

ROOT = Path(__file__).parents[2]
GIVEN = ff.Matern(length=0.3, amplitude=2, smoothness=2.5)


@pytest.fixture(scope="module")
def benchmark():
    return runpy.run_path(str(ROOT / "benchmarks" / "draws.py"))


@pytest.fixture(scope="module")
def normal():
    return ff.fit(np.random.default_rng(0).normal(size=200), grid=32, prior=GIVEN)


def test_bands_cover_a_truth_from_the_prior(benchmark):
    rng = np.random.default_rng(0)
    shares = [benchmark["measure_prior_coverage"]((4, 12), 300, rng, 240) for _ in range(50)]
    assert 0.87 < np.mean(shares) < 0.93


def test_default_bands_cover_smooth_truths(benchmark):
    rng = np.random.default_rng(0)
    names = [name for name in benchmark["TRUTHS"] if "given x" not in name] * 3
    names += ["widening, given x"] * 2
    coverages = [benchmark["measure_default_coverage"](name, 500, rng, 240) for name in names]
    assert np.mean(coverages) > 0.8


@pytest.mark.parametrize("frame", ["box", "auto"])
def test_bands_widen_where_x_has_no_data(frame):
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(0, 0.3, 400), rng.uniform(0.7, 1, 400)]
    table = {"x": x, "y": rng.normal(np.sin(6 * x), 0.4)}
    posterior = ff.fit(table, y="y", x="x", grid=32, frame=frame).posterior(400)
    x_values = np.array([0.15, 0.5, 0.85])
    lower, upper = posterior.band(
        {"x": x_values, "y": posterior.quantile(0.5, {"x": x_values})[:, 0]}
    )
    left, gap, right = np.log(upper / lower)
    assert gap > 2 * max(left, right)


def test_location_uncertainty_matches_linear_regression():
    rng = np.random.default_rng(0)
    x, x_values = rng.uniform(-1, 1, 2000), np.array([-0.9, 0.9])
    stiff = ff.Matern(length={"x": 50, "y": 0.5}, amplitude=5, smoothness=4)
    table = {"x": x, "y": rng.normal(30 * x, 1)}
    posterior = ff.fit(table, y="y", x="x", grid=32, prior=stiff).posterior(400)
    lower, upper = posterior.interval(lambda draw: np.diff(draw.mean({"x": x_values})))
    least_squares = 2 * 1.645 * stats.linregress(x, table["y"]).stderr * np.diff(x_values)
    assert 0.85 < (upper - lower) / least_squares < 1.8


@settings(max_examples=10)
@given(
    st.sampled_from([([], ["a"]), (["a"], ["b"]), ([], ["a", "b"]), (["a", "b"], ["c"])]),
    st.sampled_from([{}, {"periodic": {"a": (0, 1)}}, {"bounds": {"a": (0, 1)}}]),
    st.sampled_from(["free", "reflect", "zero"]),
    st.sampled_from(["box", "adaptive"]),
)
def test_the_predictive_density_and_its_band_are_those_of_the_draws(
    columns, limits, boundary, frame
):
    rng = np.random.default_rng(0)
    table = dict(zip("abc", rng.beta(2, 3, (3, 80)), strict=True))
    x, y = columns
    density = ff.fit(table, x=x, y=y, grid=7, prior=GIVEN, boundary=boundary, frame=frame, **limits)
    posterior = density.posterior(200)
    points = dict(zip("abc", rng.uniform(-0.2, 1.2, (3, 30)), strict=True))
    points["a"][0] = np.nan
    each = np.array([draw.pdf(points) for draw in posterior.each()])
    np.testing.assert_allclose(posterior.pdf(points), each.mean(axis=0), rtol=1e-5)
    expected = np.quantile(each, [0.25, 0.75], axis=0, method="median_unbiased")
    np.testing.assert_allclose(posterior.band(points, 0.5), expected, rtol=1e-5)

    draw = posterior.draws.density.isel(chain=1, draw=2)
    cells = {name: draw[name].broadcast_like(draw).values.ravel() for name in x + y}
    tenth = list(posterior.each())[2 * posterior.draws.sizes["chain"] + 1]
    np.testing.assert_allclose(draw.values.ravel(), tenth.pdf(cells), rtol=1e-5)


def test_interval_of_mean_matches_student_t():
    rows = np.random.default_rng(0).beta(4, 4, 400)
    lower, upper = ff.fit(rows, bounds={"y": (0, 1)}).posterior().interval(lambda p: p.mean())
    expected = stats.t.interval(0.9, len(rows) - 1, rows.mean(), stats.sem(rows))
    np.testing.assert_allclose([lower, upper], expected, atol=0.3 * stats.sem(rows))


def test_a_point_mass_has_a_beta_posterior():
    rows = np.r_[np.zeros(60), np.random.default_rng(0).gamma(2, size=140)]
    posterior = ff.fit(rows).posterior()
    limits = np.ravel(posterior.interval(lambda draw: draw.atoms()[1]))
    np.testing.assert_allclose(limits, stats.beta.interval(0.9, 60, 140), atol=0.008)
    assert posterior.atoms()[1] == pytest.approx(0.3, abs=0.005)


def test_conditional_point_mass_shares_are_sampled(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.random(600)
    table = {"x": x, "y": np.where(rng.random(600) < x, 0, rng.gamma(2, size=600))}
    ff.save(ff.fit(table, y="y", x="x", grid=16), tmp_path / "fit.zarr")
    posterior = ff.open(tmp_path / "fit.zarr").density().posterior(300)
    x_values = np.array([0.2, 0.8])
    lower, upper = np.squeeze(posterior.interval(lambda draw: draw.atoms({"x": x_values})[1], 0.99))
    assert (
        (lower < x_values) & (x_values < upper) & (upper - lower > 0.05) & (upper - lower < 0.4)
    ).all()
    points = {"x": [0.2, 0.8, 0.5], "y": [0, 0, 1]}
    expected = posterior.interval(lambda draw: draw.pdf(points))
    np.testing.assert_allclose(posterior.band(points), expected, rtol=0.02)


def test_seed_determines_draws(device):
    density = ff.fit(np.random.default_rng(0).normal(size=200), grid=12, device=device)
    with pytest.warns(ff.ConvergenceWarning):
        first, again, other = (density.posterior(8, seed).draws for seed in (1, 1, 2))
    assert first.identical(again) and not first.equals(other)


def test_round_trips_do_not_grow_with_draws(double):
    density = ff.fit(np.random.default_rng(0).normal(size=50), grid=8, prior=GIVEN, device="gpu")
    round_trips = []
    for draws in (120, 160):
        with double.count_costs() as cost:
            density.posterior(draws)
        round_trips.append(cost.round_trips)
    assert round_trips[1] == round_trips[0] > 0


@pytest.mark.parametrize("name", ["chain", "draw", "density", "lower", "prior_amplitude"])
def test_a_column_may_have_the_name_of_a_result(name):
    posterior = ff.fit({name: np.random.default_rng(0).normal(size=50)}, y=name).posterior(120)
    assert posterior.draws.density.ndim == 3
    dataset = posterior.to_xarray()
    assert dataset["lower"].dims == tuple(dataset.attrs["y"])
    assert (dataset["lower"] < dataset["upper"]).all()


def test_accumulated_band_matches_quantiles():
    deviations = np.array([1e-4, 0.1, 1, 3])
    tables = np.exp(np.random.default_rng(0).normal(size=(4000, 4)) * deviations)
    accumulator = BandAccumulator(len(tables))
    for block in np.array_split(np.c_[tables, np.zeros(4000)], 70):
        accumulator.add_tables(block)
    result = accumulator.compute_tables()
    np.testing.assert_allclose(result["predictive"][:4], tables.mean(axis=0))
    for name, level in (("lower", 0.05), ("upper", 0.95)):
        np.testing.assert_allclose((tables < result[name][:4]).mean(axis=0), level, atol=0.004)
        assert result[name][4] == 0


def test_a_sweep_stores_the_band_of_the_posterior(tmp_path):
    rows = np.random.default_rng(0).beta(2, 4, 200)
    np.save(tmp_path / "rows.npy", rows)
    settings_of_run = {"grid": 16, "bounds": {"y": [0, 1]}, "frame": "box"}
    workflow = {"data": str(tmp_path / "rows.npy"), "draws": 1000, **settings_of_run}
    stored = ff.run(workflow, output=tmp_path / "out.zarr", progress=False).dataset.squeeze()
    posterior, x_values = (
        ff.fit(rows, **settings_of_run).posterior(1000, seed=1),
        stored["y"].values,
    )
    lower, upper = posterior.band(x_values)
    for name, values in {
        "lower": lower,
        "predictive": posterior.pdf(x_values),
        "upper": upper,
    }.items():
        assert (abs(stored[name].values - values) < 0.25 * (upper - lower)).all()


def test_summary_does_not_depend_on_batch(device):
    rng = np.random.default_rng(0)
    samples = [rng.normal(size=40), rng.gamma(2, size=3000), rng.normal(rng.choice([0, 3], 500))]
    settings = {"grid": 96, "bounds": {"y": (-5, 15)}, "frame": "box", "device": "cpu"}
    fits = [ff.fit(rows, **settings).result for rows in samples]
    grid = fits[0].build_grid()
    batch = dict(summary.summarize_posteriors(fits, 32, grid, device))
    for index, fit in enumerate(fits):
        ((_, alone),) = summary.summarize_posteriors([fit], 32, grid, device)
        for name, expected in alone.tables.items():
            np.testing.assert_allclose(batch[index].tables[name], expected, rtol=1e-3, atol=1e-6)


def test_the_memory_of_a_sweep_does_not_grow_with_its_draws(monkeypatch):
    monkeypatch.setattr(summary, "MAX_TRACE_COUNT", 128)
    monkeypatch.setattr(bands, "BUFFER_LENGTH_LIMITS", (100, 100))
    rows = np.random.default_rng(0).beta(2, 4, 200)
    density = ff.fit(rows, grid=4096, prior=GIVEN, bounds={"y": (0, 1)}, boundary="reflect")
    peaks = []
    for draws in (256, 1024):
        tracemalloc.start()
        list(
            summary.summarize_posteriors(
                [density.result], draws, density.result.build_grid(), "cpu"
            )
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"draws": 0}, "draws=0 is not valid"),
        ({"draws": 10.5}, "whole number"),
        ({"draws": 10**12}, "from 1 to 10,000,000"),
        ({"seed": -1}, "seed=-1"),
    ],
)
def test_bad_arguments_are_refused(normal, arguments, message):
    with pytest.raises(ff.InputError, match=message):
        normal.posterior(**arguments)


def test_draws_beyond_memory_are_refused(normal, monkeypatch):
    monkeypatch.setattr(module, "get_available_memory", lambda: 2**30)
    with pytest.raises(ff.InputError, match=r"GiB.*Reduce draws"):
        normal.posterior(10**7)


def test_a_level_is_a_probability(normal):
    with pytest.raises(ff.InputError, match="level=90"):
        normal.posterior(200).band([0.0], 90)


def test_other_parametrizations_are_refused():
    density = ff.fit(np.random.default_rng(0).normal(size=50), prior=GIVEN, parametrization="log")
    with pytest.raises(ff.InputError, match=r"parametrization='softmax'.*'log'"):
        density.posterior()
