"""What plain xarray reads on a store's x and y axes, and how those adapt to the runs."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import fieldfit as ff
from fieldfit.distributions.grid import OutputGridAxis
from fieldfit.store import refinement
from fieldfit.store.refinement import bisect_cells, extend_axes, extend_edges, refine_axes
from storing import create_schema, create_store, load_dataset, resume_store, write_fits


def fit_normal(mean, deviation, seed=0):
    return ff.fit({"v": np.random.default_rng(seed).normal(mean, deviation, 500)}, y="v").result


@pytest.fixture(scope="module")
def standard():
    return fit_normal(0, 1)


@pytest.fixture
def store(tmp_path, standard):
    writer = create_store(tmp_path / "s.zarr", create_schema(["standard"], standard))
    write_fits(writer, [standard])
    return writer.path


def add_dataset(path, name, fit, is_surveyed=True):
    writer = resume_store(path, [name])
    if is_surveyed:
        extend_axes(writer, [(writer.schema.views[0], fit.build_grid())])
    write_fits(writer, [fit], start=len(writer.schema.datasets) - 1)
    refine_axes(writer)
    return load_dataset(path)


@pytest.mark.parametrize("is_surveyed", [True, False])
@pytest.mark.parametrize(("mean", "deviation"), [(50, 1), (0, 0.002), (-1e4, 0.01), (0, 300)])
def test_added_dataset_is_covered_and_resolved(store, standard, mean, deviation, is_surveyed):
    old_edges, added = load_dataset(store).v_bounds.values, fit_normal(mean, deviation, seed=1)
    stored = add_dataset(store, "added", added, is_surveyed)
    assert np.isin(old_edges, stored.v_bounds).all()
    assert stored.sizes["v"] < 2000
    assert (stored.covered_mass > 0.99).all()
    np.testing.assert_allclose(stored.density.integrate("v"), 1, atol=0.05)
    peaks = [ff.Density(standard).pdf([0.0])[0], ff.Density(added).pdf([mean])[0]]
    np.testing.assert_allclose(stored.density.max("v"), peaks, rtol=0.15)


def test_similar_dataset_leaves_the_axes_alone(store):
    before, after = load_dataset(store), add_dataset(store, "added", fit_normal(0.2, 0.7, seed=1))
    np.testing.assert_array_equal(after.density[:1], before.density)


def test_x_axis_is_extended_for_an_added_dataset(tmp_path):
    x, noise = np.random.default_rng(0).uniform(size=(2, 200))
    near, far = (
        ff.fit({"x": x + shift, "v": x + noise}, x="x", y="v", grid=8, frame="box").result
        for shift in (0, 20)
    )
    write_fits(create_store(tmp_path / "s.zarr", create_schema(["near"], near)), [near])
    stored = add_dataset(tmp_path / "s.zarr", "far", far)
    assert stored.x.sel(x=slice(20, 21)).size >= 16
    table = stored.density.sel(dataset="far").sel(x=20.8, method="nearest")
    expected = ff.Density(far).mean({"x": [float(table.x)]})[0]
    assert (table * table.v).integrate("v") == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("columns", [{"x": "a", "y": "v"}, {"y": ["a", "v"]}])
def test_narrow_ridge_is_resolved(tmp_path, columns):
    rng = np.random.default_rng(0)
    a = 10 * rng.uniform(size=1000)
    density = ff.fit({"a": a, "v": 10 * a + rng.normal(0, 0.15, 1000)}, **columns)
    ff.save(density, tmp_path / "s.zarr")
    table = load_dataset(tmp_path / "s.zarr").density[0].sel(a=5, method="nearest")
    centre = float(table.a)
    assert table.max() > 0.8 * density.pdf({"a": [centre], "v": [10 * centre]})[0]


def test_refinement_stops_at_the_size_limit(store, monkeypatch):
    monkeypatch.setattr(refinement, "MAX_STORE_CELLS", 2 * 530)
    stored = add_dataset(store, "added", fit_normal(0, 1e-6), is_surveyed=False)
    assert 512 < stored.sizes["v"] <= 530
    assert (stored.covered_mass > 0.99).all()


def test_covered_mass_is_the_smallest_probability_on_the_cells(tmp_path):
    x, noise = np.random.default_rng(0).normal(size=(2, 300))
    density = ff.fit({"x": x, "v": x + noise}, x="x", y="v", grid=12)
    axes = {"x": OutputGridAxis(np.arange(-1.5, 2)), "v": OutputGridAxis(np.array([-2, 0, 0.5]))}
    writer = create_store(tmp_path / "s.zarr", create_schema(["p"], density.result, axes))
    write_fits(writer, [density.result])
    low, high = (density.cdf({"x": [-1, 0, 1], "v": [end] * 3}) for end in (-2, 0.5))
    stored = load_dataset(writer.path)
    assert stored.covered_mass.item() == pytest.approx(min(high - low))
    assert stored.v_bounds.values.tolist() == [[-2, 0], [0, 0.5]]


def test_point_masses_are_variables_and_no_unresolved_peaks(tmp_path):
    rng = np.random.default_rng(0)
    x, values = rng.uniform(size=400), rng.normal(1, 1.5, 400)
    densities = [
        ff.fit({"x": x, "v": (values + x).clip(*limits)}, x="x", y="v", frame="box")
        for limits in ((0, None), (-9, 9), (0, 3))
    ]
    fits = [density.result for density in densities]
    writer = create_store(tmp_path / "s.zarr", create_schema(["one", "none", "two"], fits[1]))
    for number, fit in enumerate(fits):
        write_fits(writer, [fit], start=number)
    stored = load_dataset(writer.path)
    np.testing.assert_array_equal(stored.atom_value, [[0, np.nan], [np.nan, np.nan], [0, 3]])
    for number, atom_count in enumerate((1, 0, 2)):
        expected = densities[number].atoms({"x": stored.x.values})[1]
        np.testing.assert_allclose(stored.atom_mass[number, :, :atom_count], expected)
        assert stored.atom_mass[number, :, atom_count:].isnull().all()
    assert (stored.covered_mass > 0.98).all()
    assert (writer.scalar_table.scalars["unresolved_mass"] < 0.1).all()


def test_units_and_dataset_coordinates_reach_xarray(tmp_path, standard):
    schema = create_schema(["p", "q"], standard)
    schema.column_attributes = {
        "v": {"units": "m s-1", "long_name": "wind speed"},
        "latitude": {"units": "degrees_north"},
        "age": {"units": "days since calving"},
    }
    schema.add_dataset_coordinate("latitude", {"q": 52.5})
    schema.add_dataset_coordinate("age", {"p": 1, "q": 2})
    schema.add_dataset_coordinate("status", {"p": "open"})
    create_store(tmp_path / "s.zarr", schema)
    resume_store(tmp_path / "s.zarr", ["r"])
    density = load_dataset(tmp_path / "s.zarr").density
    assert (density.v.units, density.v.long_name) == ("m s-1", "wind speed")
    assert (density.units, density.latitude.units) == ("1/(m s-1)", "degrees_north")
    np.testing.assert_array_equal(density.latitude, [np.nan, 52.5, np.nan])
    np.testing.assert_array_equal(density.age, [1, 2, np.nan])
    assert density.status_coordinate.values.tolist() == ["open", "", ""]


@given(
    widths=st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=12),
    low=st.floats(-1e9, 1),
    high=st.floats(-1, 1e9),
    seed=st.integers(0, 99),
)
def test_extension_and_bisection_keep_every_edge(widths, low, high, seed):
    edges = np.cumsum([0, *widths])
    extended = extend_edges(edges, low, high)
    assert (extended[0], extended[-1]) == (min(low, 0), max(high, edges[-1]))
    assert len(extended) <= len(edges) + 2 * 41
    is_selected = np.random.default_rng(seed).uniform(size=len(extended) - 1) < 0.3
    bisected = bisect_cells(extended, is_selected)
    assert np.isin(edges, extended).all() and np.isin(extended, bisected).all()
    assert (np.diff(bisected) > 0).all()


def test_saved_density_has_the_units_of_its_source(tmp_path):
    values = np.random.default_rng(0).normal(size=50)
    source = xr.Dataset({"v": ("row", values, {"units": "K", "long_name": "temperature"})})
    ff.save(ff.fit(source, y="v"), tmp_path / "first.zarr")
    ff.save(ff.open(tmp_path / "first.zarr").density(), tmp_path / "second.zarr")
    stored = load_dataset(tmp_path / "second.zarr")
    assert (stored.v.units, stored.v.long_name) == ("K", "temperature")
