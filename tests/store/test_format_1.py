"""Stores of format 1 give the answers that their own release gave, through the public API.

`write_format_1_fixtures.py` describes the archive that these tests read.
"""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib import pyplot

import fieldfit as ff

LEVELS = [0.05, 0.3, 0.5, 0.9]
OTHER_PARAMETRIZATIONS = ["sqrt_parametrization", "log_parametrization"]
SOFTMAX_CASES = [
    *("default", "point_masses", "point_masses_with_x", "mask", "rounding", "uneven_rounding"),
    *("date_x", "date_y", "periodic", "location_scale_frame", "logarithmic_frame"),
    *("cluster_frame", "two_x", "two_y", "x_and_two_y", "weights", "laplacian_prior"),
]
CASES = [*SOFTMAX_CASES, *OTHER_PARAMETRIZATIONS, "unconverged"]

pytestmark = pytest.mark.filterwarnings("ignore::fieldfit.ConvergenceWarning")


def load_case(fixtures, case):
    density = ff.open(fixtures / "saved" / f"{case}.zarr").density()
    return density, json.loads((fixtures / "saved" / f"{case}.json").read_text())


def to_array(values):
    array = np.array(values)
    return array.astype("datetime64[us]") if array.dtype.kind == "U" else array


def get_points(answers):
    """Return the recorded query points, and the rows of x that were `given`."""
    points = {name: to_array(values) for name, values in answers["points"].items()}
    return points, {name: points[name][:4] for name in answers["x"]} or None


def to_floats(values):
    """Convert dates to days since 1970."""
    array = to_array(values)
    if array.dtype.kind == "M":
        return (array - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
    return array


def assert_close(actual, expected):
    np.testing.assert_allclose(to_floats(actual), to_floats(expected), rtol=0, atol=1e-6)


def assert_contains(actual, expected):
    """Compare nested settings. `actual` may have keys that format 1 did not know."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    else:
        assert json.loads(json.dumps(actual, default=str)) == expected


def assert_gives_answers(density, answers):
    points, given = get_points(answers)
    assert_close(density.logpdf(points), answers["logpdf"])
    assert_close(density.mean(given), answers["mean"])
    assert_close(density.field, answers["field"])
    assert_close(density.multiplier, answers["multiplier"])
    assert_close(density.history["energy"], answers["history_energy"])
    for name in ("energy", "log_evidence", "effective_rows"):
        assert_close(getattr(density, name), answers[name])
    for name in ("converged", "steps", "rows"):
        assert getattr(density, name) == answers[name]
    assert_contains(density.chosen, answers["chosen"])
    assert_contains(density.settings, answers["settings"])
    if len(answers["y"]) == 1:
        assert_close(density.cdf(points), answers["cdf"])
        assert_close(density.quantile(LEVELS, given), answers["quantile"])
        values, masses = density.atoms(given)
        assert values.size == len(answers["atom_values"])
        assert_close(values, answers["atom_values"])
        assert_close(masses, answers["atom_masses"])


def assert_sweep_gives_answers(directory):
    """Check the runs that were finished when the fixture was written."""
    results = ff.open(directory / "out.zarr")
    answers = json.loads((directory / "answers.json").read_text())
    expected = pd.DataFrame(answers["table"])
    dims = list(expected.columns[:2])
    expected = expected[expected["status"] != "pending"].set_index(dims)
    actual = results.table().set_index(dims).loc[expected.index, expected.columns]
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, check_index_type=False)
    for run in answers["densities"]:
        assert_gives_answers(results.density(run["dataset"], **run["selection"]), run["answers"])


def snapshot_files(directory):
    """Return the modification time of everything in `directory`, and each file's content."""
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in (directory, *directory.rglob("*"))
    }


def test_every_case_in_the_archive_is_tested(fixtures):
    assert {path.stem for path in (fixtures / "saved").glob("*.zarr")} == set(CASES)


@pytest.mark.parametrize("case", CASES)
def test_saved_density_gives_recorded_answers(fixtures, case):
    assert_gives_answers(*load_case(fixtures, case))


@pytest.mark.parametrize("case", CASES)
def test_density_saved_again_gives_recorded_answers(fixtures, case, tmp_path):
    density, answers = load_case(fixtures, case)
    ff.save(density, tmp_path / "copy.zarr")
    assert_gives_answers(ff.open(tmp_path / "copy.zarr").density(), answers)


@pytest.mark.parametrize("case", CASES)
def test_saved_density_can_be_plotted(fixtures, case):
    figure = load_case(fixtures, case)[0].plot()
    assert any(axes.has_data() for axes in figure.axes)
    pyplot.close(figure)


@pytest.mark.parametrize("case", CASES)
def test_samples_have_recorded_distribution(fixtures, case):
    density, answers = load_case(fixtures, case)
    samples = to_floats(density.sample(4000, get_points(answers)[1], seed=0))
    if len(answers["y"]) == 1:
        quantiles = to_floats(answers["quantile"])[..., None]
        assert ((samples[..., None, :] < quantiles - 1e-9).mean(-1) < np.add(LEVELS, 0.03)).all()
        assert ((samples[..., None, :] <= quantiles + 1e-9).mean(-1) > np.add(LEVELS, -0.03)).all()
    else:
        standard_error = samples.std(-2) / np.sqrt(4000)
        assert (abs(samples.mean(-2) - answers["mean"]) < 5 * standard_error).all()


@pytest.mark.parametrize("case", SOFTMAX_CASES)
def test_posterior_matches_recorded_band(fixtures, case):
    density, answers = load_case(fixtures, case)
    points = {name: values[:-2] for name, values in get_points(answers)[0].items()}
    posterior = density.posterior(draws=100, seed=1)
    lower, upper = np.array(answers["band"])[:, :-2]
    error = posterior.pdf(points) - np.exp(answers["predictive_logpdf"][:-2])
    assert np.median(abs(error) / (upper - lower)) < 0.1
    width = np.subtract(*posterior.band(points)[::-1])
    assert 0.7 < np.median(width / (upper - lower)) < 1.4


@pytest.mark.parametrize("name", ["interrupted", "grouped"])
def test_sweep_gives_recorded_answers(fixtures, name):
    assert_sweep_gives_answers(fixtures / "sweeps" / name)


def test_reading_writes_nothing(fixtures, tmp_path):
    before = snapshot_files(fixtures)
    for path in ("saved/point_masses.zarr", "sweeps/grouped/out.zarr"):
        results = ff.open(fixtures / path)
        assert np.isfinite(results.mean().values).any()
        assert results.dataset["density"].max() > 0
        pyplot.close(results.plot())
    results = ff.open(fixtures / "sweeps/interrupted/out.zarr")
    assert results.table()["status"].value_counts()["pending"] == 2
    results.report(tmp_path / "report.html")
    assert snapshot_files(fixtures) == before


def test_interrupted_sweep_is_finished(fixtures, tmp_path):
    directory = shutil.copytree(fixtures / "sweeps/interrupted", tmp_path / "sweep")
    before = xr.open_zarr(directory / "out.zarr", chunks=None).load()
    results = ff.run(directory / "workflow.yaml", progress=False)
    assert set(results.table()["status"]) <= {"done", "unconverged"}
    assert_sweep_gives_answers(directory)
    after = xr.open_zarr(directory / "out.zarr", chunks=None).load()
    was_finished = before["status"] != "pending"
    for name in ("density", "predictive", "lower", "upper"):
        assert np.isfinite(after[name]).all()
        xr.testing.assert_equal(after[name].where(was_finished), before[name].where(was_finished))


def test_grouped_sweep_is_extended(fixtures, tmp_path):
    directory = shutil.copytree(fixtures / "sweeps/grouped", tmp_path / "sweep")
    workflow = json.loads((directory / "workflow.yaml").read_text())
    workflow["sweep"]["grid"].append(4)  # too coarse to win, so the stored densities stay
    (directory / "workflow.yaml").write_text(json.dumps(workflow))
    results = ff.run(directory / "workflow.yaml", progress=False)
    assert results.table()["status"].tolist() == ["done"] * 9
    assert_sweep_gives_answers(directory)
