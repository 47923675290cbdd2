"""The candidate frames of a batch: which ones a dataset gets, whatever its neighbours."""

import numpy as np
import pytest

from fieldfit.config.settings import parse_settings
from fieldfit.frames.batching import unstack_frames
from fieldfit.frames.candidates import build_frame_candidates
from fieldfit.frames.estimation import location_scale
from fieldfit.observations import prepare_batch, validate_sources
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import to_host
from fieldfit_kernels.lattice import Lattice

RECIPES = {
    "normal": lambda u, e: 2 * u + e,
    "skewed": lambda u, e: np.exp(u + e),
    "negatively_skewed": lambda u, e: -np.exp(e),
    "rounded": lambda u, e: (3 * e + 5 * u).round(),
    "two_digits": lambda u, e: np.array([float(f"{v:.1e}") for v in np.exp(2.3 + e / 6)]),
    "atom": lambda u, e: np.maximum(e + u, 0),
    "clusters": lambda u, e: 100 * (e > 0) + e / 100,
    "oscillating": lambda u, e: np.sin(130 * u) + e / 10,
    "outlier": lambda u, e: np.append(e[1:], 1e30),
}
SETTINGS = {
    "marginal": {"y": "y"},
    "conditional": {"x": "a", "y": "y"},
    "adaptive_bounded": {"x": "a", "y": "y", "frame": "adaptive", "bounds": {"y": (-200, None)}},
    "periodic_weighted": {"x": "a", "y": "y", "periodic": {"a": (0, 1)}, "weights": "w"},
    "joint": {"y": ["b", "y"]},
    "two_x": {"x": ["a", "b"], "y": "y"},
}


def create_table(recipe, row_count, seed=0, x_power=1):
    rng = np.random.default_rng(seed)
    (u, w), (b, e) = rng.random((2, row_count)), rng.normal(size=(2, row_count))
    return {"a": u**x_power, "b": b, "w": w, "y": RECIPES[recipe](u, e)}


def build_candidates(tables, values, device="cpu"):
    """Yield the source indices and the `TransformedRows` of each kind."""
    settings = parse_settings(values)
    batches, errors = validate_sources([lambda t=t: [t] for t in tables], settings, device)
    assert not errors
    for batch in batches:
        for rows in build_frame_candidates(prepare_batch(batch, settings), settings):
            yield batch.indices[rows.members], rows


def create_lattice(frame, cell_count=6):
    edges = ["periodic" if each.is_periodic else "reflect" for each in frame.transforms]
    return Lattice((), tuple(Axis(cell_count, edge) for edge in edges))


def summarize_candidates(tables, values, device="cpu"):
    """Return, for each table, a vector of numbers for each of its frames."""
    summaries = [[] for _ in tables]
    for indices, rows in build_candidates(tables, values, device):
        binned = rows.bin_rows(create_lattice(rows.frame))
        counts, log_jacobians = to_host(binned.counts), to_host(binned.log_jacobian)
        for member, frame in enumerate(unstack_frames(rows.frame)):
            points = [np.linspace(0.1, 0.9, 5)] * len(frame.transforms)
            scalars = [log_jacobians[member], rows.cost[member], *rows.step_widths[member]]
            summary = np.hstack([counts[member].ravel(), scalars, *frame.inverse(points)])
            summaries[indices[member]].append(summary)
    return summaries


def assert_same_summaries(actual, expected, atol=1e-3):
    for index, frames in enumerate(zip(actual, expected, strict=True)):
        np.testing.assert_allclose(*frames, 1e-5, atol, err_msg=f"dataset {index}", strict=True)


def list_kinds(table, **values):
    kinds = []
    for _, rows in build_candidates([table], values):
        frame = unstack_frames(rows.frame)[0]
        y = frame.transforms[-1]
        parts = {"log": y.log_span, "regression": y.location_scale is not None}
        parts["cluster"] = rows.cost[0] == 6
        kinds.append("+".join([frame.name, *(name for name in parts if parts[name])]))
    return kinds


@pytest.mark.parametrize("case", SETTINGS)
def test_frames_do_not_depend_on_the_batch(device, case):
    values = SETTINGS[case]
    recipes = list(RECIPES)[:: 3 if case == "two_x" else 1]
    base_row_count = 150 if case == "two_x" else 520
    tables = [
        create_table(recipe, base_row_count + 9 * seed, seed, x_power=1 + 3 * (seed % 2))
        for seed, recipe in enumerate(recipes)
    ]
    expected = [summarize_candidates([table], values)[0] for table in tables]
    assert_same_summaries(summarize_candidates(tables, values, device), expected)


@pytest.mark.parametrize("frame", ["auto", "adaptive"])
def test_small_datasets_do_not_depend_on_the_batch(device, frame):
    values = SETTINGS["conditional"] | {"frame": frame}
    tables = [create_table("skewed", count, count) for count in (5, 7, 8, 19, 20, 26, 41, 60)]
    expected = [summarize_candidates([table], values)[0] for table in tables]
    assert all(expected)
    assert_same_summaries(summarize_candidates(tables, values, device), expected)


def test_exact_function_gets_a_step_and_its_neighbour_none():
    noisy, values = create_table("normal", 200), SETTINGS["conditional"]
    tables = [noisy, noisy | {"y": np.sin(3 * noisy["a"])}]
    with_step = [
        (indices.tolist(), rows.frame.transforms[1].location_scale is not None)
        for indices, rows in build_candidates(tables, values)
        if rows.step_widths.any()
    ]
    assert with_step and all(entry == ([1], True) for entry in with_step)
    # The regression of an exact function is ill-conditioned: rounding moves a hundredth of a row.
    expected = [summarize_candidates([table], values)[0] for table in tables]
    assert_same_summaries(summarize_candidates(tables, values), expected, atol=0.05)


def test_frames_do_not_depend_on_the_memory_available(monkeypatch):
    tables = [create_table(recipe, 600) for recipe in ("oscillating", "normal", "skewed")]
    expected = summarize_candidates(tables, SETTINGS["conditional"])
    monkeypatch.setattr(location_scale, "get_batch_bytes", lambda device: 1)
    assert_same_summaries(summarize_candidates(tables, SETTINGS["conditional"]), expected)


def test_launches_do_not_grow_with_the_members(double):
    tables, costs = [create_table(recipe, 100) for recipe in ("normal", "skewed")], []
    for copy_count in (1, 8):
        settings = parse_settings(SETTINGS["conditional"])
        sources = [lambda table=table: [table] for table in tables * copy_count]
        batch = prepare_batch(validate_sources(sources, settings, "gpu")[0][0], settings)
        with double.count_costs() as cost:
            for rows in build_frame_candidates(batch, settings):
                rows.bin_rows(create_lattice(rows.frame))
        costs.append(cost)
    assert costs[1].launches < 1.05 * costs[0].launches
    assert costs[1].round_trips < 1.05 * costs[0].round_trips


@pytest.mark.parametrize(
    ("recipe", "row_count", "values", "expected"),
    [
        ("normal", 7, {}, ["box"]),
        ("normal", 7, {"frame": "adaptive"}, ["box"]),
        ("normal", 2000, {}, ["box", "adaptive"]),
        ("normal", 2000, {"frame": "box"}, ["box"]),
        ("normal", 2000, {"grid": 8, "bounds": {"y": (-9, 9)}}, ["box"]),
        ("normal", 2000, {"x": "a", "frame": "adaptive"}, ["adaptive", "adaptive+regression"]),
        ("skewed", 500, {}, ["box", "adaptive", "adaptive+log"]),
        ("negatively_skewed", 500, {}, ["box", "adaptive", "adaptive+log"]),
    ],
)
def test_dataset_gets_the_frames_that_suit_it(recipe, row_count, values, expected):
    assert list_kinds(create_table(recipe, row_count), y="y", **values) == expected


def test_cluster_frame_gives_each_cluster_its_part_of_the_axis():
    table = create_table("clusters", 500)
    assert list_kinds(table, y="y")[-1] == "adaptive+cluster"
    *_, (_, rows) = build_candidates([table], {"y": "y"})
    (positions,), _ = unstack_frames(rows.frame)[0].forward([table["y"]])
    for in_cluster in (table["y"] < 50, table["y"] > 50):
        assert np.ptp(positions[in_cluster]) > 0.05


def test_rank_transform_spreads_uneven_x():
    table = create_table("normal", 1000, x_power=6)
    (_, box), (_, ranked), *_ = build_candidates([table], SETTINGS["conditional"])
    box_median, ranked_median = (
        np.median(unstack_frames(rows.frame)[0].forward([table["a"]])[0]) for rows in (box, ranked)
    )
    assert box_median < 0.03 and 0.15 < ranked_median < 0.5


def test_box_counts_and_jacobian_match_a_histogram(device):
    rng, cell_count = np.random.default_rng(0), 6
    tables = [{"y": rng.integers(0, cell_count, count) + 0.5} for count in (90, 100, 110)]
    values = {"y": "y", "bounds": {"y": (0, cell_count)}, "frame": "box", "resolution": 0}
    for indices, rows in build_candidates(tables, values, device):
        requested = np.array([len(indices) - 1, 0, len(indices) - 1])
        binned = rows.bin_rows(create_lattice(rows.frame), requested)
        expected = np.array([np.bincount(tables[i]["y"].astype(int)) for i in indices[requested]])
        np.testing.assert_allclose(to_host(binned.counts), expected)
        expected_jacobians = -np.log(cell_count) * expected.sum(axis=1)
        np.testing.assert_allclose(to_host(binned.log_jacobian), expected_jacobians)
        assert binned.observation.log_exposure is None


def test_exposure_is_the_unmasked_fraction_of_each_cell(device):
    y = np.repeat(np.arange(6) + 0.5, 2)
    masks = np.isin(np.arange(12), [2, 6, 7]), np.arange(12) == 0
    tables = [{"y": y, "n": np.where(mask, np.nan, 3)} for mask in masks]
    values = {"y": "y", "counts": "n", "bounds": {"y": (0, 6)}, "resolution": 0}
    exposures = {}
    for indices, rows in build_candidates(tables, values, device):
        assert rows.frame.name == "box"
        observation = rows.bin_rows(create_lattice(rows.frame)).observation
        exposure = np.exp(to_host(observation.log_exposure))
        exposures |= dict(zip(indices.tolist(), exposure, strict=True))
    expected = [[1, 0.5, 1, 0, 1, 1], [0.5, 1, 1, 1, 1, 1]]
    np.testing.assert_allclose([exposures[0], exposures[1]], expected, atol=1e-8)
