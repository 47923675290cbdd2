"""Features that are tested apart elsewhere, used together."""

from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread
from scipy import signal, stats

import fieldfit as ff
from fieldfit import cli
from fieldfit.plots.data.builder import build_plot_data
from fieldfit.plots.thumbnail import render_thumbnail

pytestmark = pytest.mark.filterwarnings("ignore::fieldfit.ConvergenceWarning")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def run_command(*arguments):
    with pytest.raises(SystemExit) as raised:
        cli.main(list(map(str, arguments)))
    return raised.value.code


def test_derive_works_on_a_data_frame(rng):
    table = pd.DataFrame({"size": rng.lognormal(3, 1, 500)})
    density = ff.fit(table, y="log_size", derive={"log_size": "ln(size)"})
    assert density.mean() == pytest.approx(np.log(table["size"]).mean(), abs=0.02)


@pytest.mark.parametrize("x", [None, "day"])
def test_rows_all_on_a_declared_atom_give_it_probability_one(x, device):
    table = {"day": np.arange(50.0), "rain": np.zeros(50)}
    density = ff.fit(table, y="rain", x=x, atoms=[0], device=device)
    points, given = {"day": 7, "rain": [-0.01, 0, 5]}, {"day": [7]} if x else None
    for distribution in density, density.posterior(32):
        np.testing.assert_allclose(distribution.cdf(points), [0, 1, 1], atol=1e-9)
        assert distribution.quantile(0.99, given).item() == 0
        assert np.isfinite(distribution.logpdf(points)).all()
    assert density.rows == 50
    assert not build_plot_data(density.result)["density" if x else "slices"].any()
    density.plot(Figure().add_subplot())


@pytest.mark.parametrize("stations", [["dry"], ["dry", "wet"]])
def test_sweep_fits_a_station_without_rain(rng, tmp_path, stations):
    station = np.repeat(stations, 100)
    rain = np.where(station == "wet", np.tile([0, 1], len(station) // 2), 0)
    table = {"station": station, "rain": rain * rng.gamma(2, 3, len(rain))}
    workflow = {"data": table, "group_by": "station", "y": "rain", "atoms": [0], "folds": 2}
    results = ff.run(workflow, output=tmp_path / "rain.zarr", progress=False)
    assert set(results.table()["status"]) == {"done"}
    np.testing.assert_allclose(results.cdf([0]).values[:, 0], [1, 0.5][: len(stations)])
    assert results.dataset["covered_mass"].sel(dataset="dry") == pytest.approx(1)
    results.report(tmp_path / "report.html")


@pytest.mark.parametrize("settings", [{"error": {"y": 0.1}}, {"censored": "is_above"}])
def test_bands_of_indirect_rows_widen_with_their_dependence(rng, settings):
    all_series = signal.lfilter([0.436], [1, -0.9], rng.normal(size=(200, 2000)))
    expected = (all_series <= 0).mean(axis=1).std()
    limit = 1 if "censored" in settings else np.inf
    table = {"y": all_series[0].clip(max=limit), "is_above": all_series[0] > limit}
    posterior = ff.fit(table, y="y", **settings).posterior(200)
    assert np.std([draw.cdf(0) for draw in posterior.each()]) == pytest.approx(expected, rel=0.3)


def test_marginal_keeps_the_error_of_its_column(rng):
    table = {"a": rng.normal(0, np.sqrt(2), 2000), "b": rng.normal(0, np.sqrt(2), 2000)}
    density = ff.fit(table, y=["a", "b"], error={"a": 1.0}, grid=32)
    for name in table:
        marginal = density.marginal(name)
        recorded = marginal.log_likelihood({name: [0.0]})
        assert recorded == pytest.approx(stats.norm.logpdf(0, scale=np.sqrt(2)), abs=0.08)
        marginal.plot(Figure().add_subplot())
    assert density.marginal("a").logpdf([0]) == pytest.approx(stats.norm.logpdf(0), abs=0.15)


def test_marginal_is_calibrated_against_exposed_rows(rng):
    row, column = np.indices((8, 12)).reshape(2, -1)
    table = {"row": row, "column": column, "seconds": np.where(column == 3, 0, 10 + 5 * column)}
    fitted, held_out = (table | {"photons": rng.poisson(table["seconds"])} for _ in range(2))
    sky = ff.fit(fitted, y=["row", "column"], counts="photons", exposure="seconds")
    assert sky.marginal("column").calibration(held_out).p_value > 0.01


def test_thumbnail_of_an_image_has_row_zero_at_the_top(rng):
    row, column = np.indices((12, 20))
    image = rng.poisson(5 + 200 * np.exp(-((row - 2) ** 2 + (column - 15) ** 2) / 4))
    png, _ = render_thumbnail(build_plot_data(ff.fit(image, counts="counts").result))
    pixels = imread(BytesIO(png))[..., :3]
    contrast = abs(pixels - pixels[-1, 0]).sum(axis=-1)
    assert contrast.shape == image.shape
    assert np.unravel_index(contrast.argmax(), image.shape) == (2, 15)


def test_plot_command_takes_a_scale(rng, tmp_path):
    ff.save(ff.fit(rng.normal(size=200)), store := tmp_path / "fit.zarr")
    for scale in "linear", "log":
        assert run_command("plot", store, "--scale", scale, "-o", tmp_path / f"{scale}.png") == 0
    assert (tmp_path / "linear.png").read_bytes() != (tmp_path / "log.png").read_bytes()
    assert run_command("plot", store, "--scale", "ln", "-o", tmp_path / "ln.png") == 2


@pytest.mark.parametrize(("y", "value"), [("colour", "red"), ("count", "0"), ("is_red", "true")])
def test_predict_gives_the_probability_of_one_value(tmp_path, y, value):
    station = np.repeat(["north", "south"], 200)
    is_red = np.random.default_rng(0).random(400) < np.where(station == "north", 0.2, 0.7)
    table = pd.DataFrame({"station": station, "is_red": is_red, "count": 1 - is_red})
    table.assign(colour=np.where(is_red, "red", "blue")).to_csv(rows := tmp_path / "rows.csv")
    store, output = tmp_path / "fit.zarr", tmp_path / "predicted.csv"
    ff.run({"data": str(rows), "y": y, "group_by": "station"}, output=store, progress=False)
    assert run_command("predict", store, rows, "--equal", value, "-o", output) == 0
    expected = table.groupby("station")["is_red"].transform("mean")
    np.testing.assert_allclose(pd.read_csv(output)[f"probability_of_{value}"], expected, atol=0.03)


def test_predict_finds_the_dataset_of_a_list_of_group_columns(rng, tmp_path):
    table = pd.DataFrame({"lat": np.repeat([40.5, 41], 200), "lon": np.tile([10, 11], 200)})
    table["y"] = rng.normal(10 * table["lat"] + table["lon"])
    table.to_csv(rows := tmp_path / "rows.csv")
    store, output = tmp_path / "fit.zarr", tmp_path / "predicted.csv"
    workflow = {"data": table, "y": "y", "derive": {"is_east": "lon > 10"}}
    ff.run(workflow | {"group_by": ["lat", "is_east"]}, output=store, progress=False)
    assert run_command("predict", store, rows, "--mean", "-o", output) == 0
    expected = table.groupby(["lat", "lon"])["y"].transform("mean")
    np.testing.assert_allclose(pd.read_csv(output)["mean"], expected, atol=0.05)
