"""Parsing of settings, their cache keys and their rendered documentation."""

import numpy as np
import pytest

from fieldfit.config.documentation import format_parameters
from fieldfit.config.priors import Laplacian, Matern
from fieldfit.config.settings import Settings, parse_settings
from fieldfit.errors import InputError

BASE = {"x": "a", "y": "b", "bounds": {"a": (0, 1), "b": (0, 2)}}


@pytest.mark.parametrize(
    ("change", "has_same_rows", "has_same_frames"),
    [
        ({"bounds": {"b": np.array([0, 2]), "a": [0.0, 1.0]}}, True, True),
        ({"seed": 3, "tolerance": 0.1, "prior": {"length": 0.2}, "read": None}, True, True),
        ({"resolution": {"b": 0.1}}, True, False),
        ({"frame": "box"}, True, False),
        ({"grid": 32}, True, False),  # with both bounds, it keeps the axis linear
        ({"bounds": {"a": (0, 1)}}, False, False),
        ({"read": {"missing": -999}}, False, False),
        ({"weights": "w"}, False, False),
        ({"correlation_time": 2}, False, False),
        ({"prior": Matern(0.2, 1, 2.5)}, False, False),  # it admits a constant y
    ],
)
def test_keys_differ_only_if_rows_or_frames_may(change, has_same_rows, has_same_frames):
    base, changed = parse_settings(BASE), parse_settings(BASE | change)
    assert (changed.rows_key in {base.rows_key}) == has_same_rows
    assert (changed.frames_key in {base.frames_key}) == has_same_frames


def test_declared_periods_yield_to_given_limits():
    given = {"x": ["a", "b"], "y": "c", "bounds": {"a": (0, 1)}, "periodic": {"b": (0, 24)}}
    settings = parse_settings(given | {"prior": Laplacian([0, 1]), "read": {"comment": "!"}})
    assert settings.add_periods(dict.fromkeys("abd", (-3, 3))) is settings
    updated = settings.add_periods(dict.fromkeys("abcd", (-3, 3)))
    assert updated.model_dump() == settings.model_dump() | {
        "periodic": {"b": (0, 24), "c": (-3, 3)}
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"read": {"delimter": ";"}}, "'read.delimter'. Did you mean 'delimiter'"),
        ({"read": {"delimiter": "ab"}}, "read.delimiter='ab' is not valid"),
        ({"read": 3}, "read=3 is not valid.*Write it as in"),
        ({"prior": {"lenght": 1}}, "'prior.lenght'. Did you mean 'length'"),
        ({"prior": {"length": {"c": 1}}}, "prior.length names 'c'"),
        ({"periodic": {"a": (0, 1)}}, "'a' is in both bounds and periodic"),
        ({"bounds": {"a": (1, 1)}}, r"bounds\['a'\]=\(1.0, 1.0\) is empty"),
    ],
)
def test_error_names_the_setting(change, message):
    with pytest.raises(InputError, match=message):
        parse_settings(BASE | change)


def test_date_bounds_are_days_since_1970():
    settings = parse_settings({"y": "t", "bounds": {"t": (np.datetime64("1970-01-03T12"), None)}})
    assert settings.get_limits("t") == (2.5, np.inf)


@pytest.mark.parametrize(
    ("model", "text"),
    [(Settings, format_parameters()), (Matern, Matern.__doc__), (Laplacian, Laplacian.__doc__)],
    ids=["Settings", "Matern", "Laplacian"],
)
def test_every_parameter_is_documented(model, text):
    documented = [line.split()[0] for line in text.splitlines() if " : " in line]
    assert documented == [name for name in model.model_fields if name != "kind"]
