"""What `ff.fit` and the queries pass between the readers and the model."""

import numpy as np
import pyarrow as pa
import pytest
import xarray as xr

import fieldfit as ff
from fieldfit.config.settings import Settings

QUICK = {"grid": 12, "prior": ff.Matern(0.4, 4, 2.5), "frame": "box"}
VALUES = np.random.default_rng(0).uniform(-3, 3, 200)


def test_help_lists_every_setting():
    listed = {line.partition(" : ")[0] for line in ff.fit.__doc__.splitlines()}
    assert listed >= {"data", "device", *Settings.model_fields}


@pytest.mark.filterwarnings("ignore::fieldfit.DataWarning")
def test_read_options_apply_to_the_fit_and_its_queries(tmp_path):
    path = tmp_path / "speed.csv"
    path.write_text("\n".join(["speed", *map(str, VALUES), "-999"]))
    density = ff.fit(path, read={"missing": [-999], "encoding": "latin-1"}, **QUICK)
    assert density.rows == density.calibration(path).rows == 200
    np.testing.assert_array_equal(density.pdf(path), density.pdf(np.append(VALUES, np.nan)))


def test_declared_period_applies_unless_bounds_are_given(tmp_path):
    path = tmp_path / "COLVAR"
    header = ["#! FIELDS time phi", "#! SET min_phi -pi", "#! SET max_phi pi"]
    path.write_text("\n".join([*header, *(f"{n} {value}" for n, value in enumerate(VALUES))]))
    density = ff.fit(path, y="phi", **QUICK)
    assert density.pdf([1]) == pytest.approx(density.pdf([1 + 2 * np.pi]))
    assert ff.fit(path, y="phi", bounds={"phi": (-4, 4)}, **QUICK).pdf([1 + 2 * np.pi]) == 0


def test_units_reach_the_tabulated_density():
    attributes = {"units": "m/s", "long_name": "wind speed"}
    density = ff.fit(xr.Dataset({"speed": ("row", VALUES, attributes)}), y="speed", **QUICK)
    assert density.to_xarray()["speed"].attrs == attributes


def test_stream_is_not_consumed_by_reading_its_metadata():
    stream = pa.table({"speed": VALUES}).to_reader(max_chunksize=50)
    assert ff.fit(stream, y="speed", **QUICK).rows == 200


def test_query_points_may_form_a_grid_but_data_may_not():
    density = ff.fit({"x": VALUES, "y": VALUES[::-1]}, x="x", y="y", **QUICK)
    table = {"x": VALUES[:, None], "y": VALUES}
    assert density.pdf(table).shape == (200 * 200,)
    for check in (density.calibration, lambda data: density.plot(data=data)):
        with pytest.raises(ff.InputError):
            check(table)
