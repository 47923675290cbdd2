"""Validation and preparation of many datasets: each gets its own answer, whatever its batch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

from fieldfit.config.settings import parse_settings
from fieldfit.errors import InputError
from fieldfit.observations import iter_usable_rows, prepare_batch, validate_sources
from fieldfit_kernels.backend import to_host

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def round_to_figures(values, figure_count):
    return np.array([float(f"{value:.{figure_count}g}") for value in values])


GENERATORS = {
    "continuous": lambda rng, n: rng.normal(size=n),
    "rounded": lambda rng, n: rng.normal(0, 4, n).round() / 4,
    "off_grid": lambda rng, n: np.append(rng.normal(0, 2, n - 3).round(), [0.3, -1.4, 0.55]),
    "one_figure": lambda rng, n: round_to_figures(rng.lognormal(2.3, 0.8, n), 1),
    "censored": lambda rng, n: rng.normal(size=n).clip(-0.5, 1),
    "chain": lambda rng, n: signal.lfilter([1], [1, -0.9], rng.normal(size=n)),
    "missing": lambda rng, n: np.where(rng.random(n) < 0.2, np.nan, rng.normal(size=n)),
    "infinite": lambda rng, n: np.append(rng.normal(size=n - 1).cumsum(), np.inf),
    "constant": lambda rng, n: np.ones(n),
}
SETTINGS = [
    {"y": "y"},
    {"y": "y", "x": "x", "weights": "w"},
    {"y": ["y", "x"], "counts": "n", "correlation_time": 2},
    {"y": "y", "x": "x", "bounds": {"y": (-1, 9)}, "outside": "drop", "periodic": {"x": (0.1, 1)}},
]


def create_table(rng, kind, row_count):
    counts = rng.poisson(2, row_count).astype(float)
    counts[: rng.choice([0, 2])] = np.nan
    return {
        "y": GENERATORS[kind](rng, row_count),
        "x": rng.uniform(0.1, rng.choice([1, 2]), row_count),
        "w": rng.lognormal(0, 3, row_count),
        "n": counts,
    }


def to_sources(tables):
    return [lambda table=table: [table] for table in tables]


def describe_datasets(tables, values, device="cpu"):
    """Return, for each of `tables`, its error message or its results without padding."""
    parsed = parse_settings(values)
    batches, errors = validate_sources(to_sources(tables), parsed, device)
    results = {index: {"error": str(error)} for index, error in errors.items()}
    for batch in batches:
        prepared = prepare_batch(batch, parsed)
        (chunk,), (mask,) = prepared.iter_chunks(), batch.iter_mask_chunks()
        wide_steps = prepared.wide_steps[len(parsed.x)]
        for member, index in enumerate(batch.indices):
            rows, sketch = chunk.get_member(member), prepared.sketch.get_member(member)
            wide = np.empty((3, 0)) if wide_steps is None else wide_steps[member]
            results[index] = {
                "warnings": " ".join(batch.warnings[member]),
                "row_count": batch.row_counts[member],
                "effective_row_count": batch.effective_row_counts[member],
                "has_mask": batch.has_mask,
                "mask_totals": [to_host(a[member]).sum() for a in (mask.exposure, mask.present)],
                "quantiles": batch.quantiles[member],
                "point_masses": prepared.point_masses[member, : prepared.point_mass_counts[member]],
                "steps": prepared.steps[member],
                "wide_steps": wide[:, np.isfinite(wide[0])],
                "ranges": prepared.ranges[member],
                "rows": np.array([*rows.values, rows.counts, rows.weights]),
                "sketch": np.array([*sketch.values, sketch.counts, sketch.weights]),
            }
    return [results[index] for index in range(len(tables))]


@pytest.mark.parametrize("values", SETTINGS, ids=["marginal", "weights", "counts", "bounds"])
@settings(max_examples=3)
@given(seed=st.integers(0, 10**6))
def test_result_does_not_depend_on_the_batch(device, values, seed):
    rng = np.random.default_rng(seed)
    sizes = [(4, 64), (260, 512)]
    tables = [create_table(rng, k, rng.integers(*size)) for k in GENERATORS for size in sizes]
    for table, actual in zip(tables, describe_datasets(tables, values, device), strict=True):
        (expected,) = describe_datasets([table], values)
        assert actual.keys() == expected.keys()
        for key, value in expected.items():
            if isinstance(value, str):
                assert actual[key] == value
            else:
                np.testing.assert_allclose(actual[key], value, 1e-8, 1e-12, err_msg=key)


def test_detection_recovers_how_values_were_recorded(device):
    rng = np.random.default_rng(0)
    tables = [create_table(rng, kind, rng.integers(600, 1000)) for kind in GENERATORS]
    results = dict(zip(GENERATORS, describe_datasets(tables, {"y": "y"}, device), strict=True))
    valid = {kind: result for kind, result in results.items() if "error" not in result}
    steps = {kind: result["steps"][0] for kind, result in valid.items() if result["steps"][0]}
    assert steps == pytest.approx({"rounded": 0.25, "off_grid": 1, "one_figure": 1})
    assert [kind for kind in valid if valid[kind]["wide_steps"].size] == ["one_figure"]
    assert valid["one_figure"]["wide_steps"].T[:2].tolist() == [[10, 9.5, 15], [20, 15, 25]]
    assert [kind for kind in valid if len(valid[kind]["point_masses"])] == ["censored"]
    assert list(valid["censored"]["point_masses"]) == [-0.5, 1]
    assert -0.5 < valid["censored"]["ranges"][0, 0] < valid["censored"]["ranges"][0, 1] < 1


def test_invalid_dataset_fails_alone(device):
    def read_corrupt_file():
        raise InputError("The file cannot be read.")

    columns = [[1, 2, 3], [], [np.nan, np.nan], [1, -np.inf], [2, 2, 2], [1, 7, 9], [4, np.nan, 0]]
    tables = [{"y": np.array(column, float)} for column in columns]
    parsed = parse_settings({"y": "y", "bounds": {"y": (0, 5)}})
    (batch,), errors = validate_sources([*to_sources(tables), read_corrupt_file], parsed, device)
    expected = {
        1: "No usable rows in 'y'.",
        2: "No usable rows in 'y' (missing values: 2 in 'y').",
        3: "Column 'y' holds -inf,",
        4: "Column 'y' is constant: every usable row holds 2.0.",
        5: "bounds['y']=(0.0, 5.0) leaves out 2 of 3 rows, which run from 1.0 to 9.0.",
        7: "The file cannot be read.",
    }
    assert {i: str(error)[: len(expected[i])] for i, error in errors.items()} == expected
    assert batch.indices.tolist() == [0, 6]
    assert batch.ranges.tolist() == [[[1, 3]], [[0, 4]]]
    assert batch.warnings == [(), ("Dropped 1 row with a missing value: 1 in 'y'.",)]


def test_weights_add_up_to_the_effective_row_count(device):
    rng = np.random.default_rng(1)
    tables = [create_table(rng, "continuous", row_count) for row_count in (70, 100, 128)]
    scaled = [table | {"w": table["w"] * 1e-200} for table in tables]
    results = describe_datasets(scaled, {"y": "y", "weights": "w"}, device)
    for table, result in zip(tables, results, strict=True):
        expected = table["w"] * table["w"].sum() / (table["w"] ** 2).sum()
        np.testing.assert_allclose(result["rows"][-1], expected)
        assert result["effective_row_count"] == pytest.approx(expected.sum())


def test_held_out_rows_keep_their_weights_and_skip_empty_sources(device):
    columns = [([1.0, np.nan, 8], [2.0, 1, 3]), ([4.0], [0.0]), ([], []), ([7.0], [5.0])]
    tables = [{"y": np.array(y), "w": np.array(w)} for y, w in columns]
    parsed = parse_settings({"y": "y", "weights": "w", "bounds": {"y": (0, 5)}})
    ((indices, rows),) = iter_usable_rows(to_sources(tables), parsed, device)
    assert indices.tolist() == [0, 3]
    assert to_host(rows.values[0]).tolist() == [[1, 8], [7, 7]]
    assert to_host(rows.weights).tolist() == [[2, 3], [5, 0]]


def test_unequal_sizes_waste_less_than_half_on_padding():
    rng = np.random.default_rng(2)
    sizes = np.geomspace(64, 20_000, 200).astype(int)
    tables = [{"y": rng.normal(size=size)} for size in rng.permutation(sizes)]
    batches, _ = validate_sources(to_sources(tables), parse_settings({"y": "y"}))
    assert len(batches) < 20
    assert sum(rows.weights.size for b in batches for rows in b.iter_chunks()) < 2 * sizes.sum()


def test_device_cost_does_not_grow_with_the_datasets(double):
    rng, parsed, costs = np.random.default_rng(3), parse_settings(SETTINGS[1]), []
    tables = [create_table(rng, kind, rng.integers(260, 512)) for kind in GENERATORS]
    for copy_count in (2, 16):  # a subset of one member takes shortcuts
        with double.count_costs() as cost:
            for batch in validate_sources(to_sources(tables * copy_count), parsed, "gpu")[0]:
                prepare_batch(batch, parsed)
        costs.append((cost.launches, cost.round_trips))
    assert min(costs[0]) > 0
    assert costs[1] == costs[0]
